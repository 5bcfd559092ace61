//! Open MPI's MCA parameters. Some steer the launcher; the rest belong to the ranks' library.

use super::given::{File, Given, Origin, Place};
use super::values;
use crate::error::Result;
use crate::line;
use crate::options::{Id, SETTINGS};
use crate::words::is_separator;
use prun::binding::text::is_invisible;
use std::ffi::{OsStr, OsString};
use std::rc::Rc;

/// What the keys of Open MPI's own launcher start with.
const LAUNCHER_PARTS: [&str; 12] = [
    "errmgr", "ess", "grpcomm", "iof", "odls", "oob", "orte", "plm", "prte", "ras", "rmaps",
    "routed",
];

/// The settings that `key` stands for, or `None` if prun does not act on it.
pub(super) fn settings(key: &str, value: &OsStr, origin: &Origin) -> Result<Option<Vec<Given>>> {
    let give = |id| origin.gives(id, value);
    let when = |wanted: bool, id, result: &str| -> Result<Vec<Given>> {
        let applies = give(id).read(values::switch)? == wanted;
        Ok(applies
            .then(|| origin.gives(id, result))
            .into_iter()
            .collect())
    };
    Ok(Some(match key {
        "mpi_paffinity_alone" | "opal_paffinity_alone" => when(true, Id::BindTo, "core")?,
        "rmaps_base_no_oversubscribe" => when(true, Id::Oversubscribe, "no")?,
        "orte_abort_on_non_zero_status" => when(false, Id::KeepGoing, "yes")?,
        "rmaps" if value == "seq" => vec![give(Id::MapBy)],
        "ras" => {
            let names = value.to_string_lossy();
            let is_ruled_out = |name| ["slurm", "tm", "pbs", "lsf", "gridengine"].contains(&name);
            let ignored = names
                .strip_prefix('^')
                .is_some_and(|names| names.split(',').any(is_ruled_out));
            vec![origin.gives(Id::NoAllocation, if ignored { "yes" } else { "no" })]
        }
        "mca_base_env_list" => values::list(value, b';')
            .map(|item| origin.gives(Id::Export, item))
            .collect(),
        _ => match SETTINGS
            .iter()
            .find(|row| row.mca.contains(&key))
            .map(|row| row.id)
        {
            // `ssh : rsh` lists fallbacks.
            Some(Id::Ssh) => {
                let given = give(Id::Ssh);
                let text = given.text()?;
                let first = if text == "ssh:rsh" {
                    "ssh"
                } else {
                    text.split(" : ").next().unwrap_or("")
                };
                vec![origin.gives(Id::Ssh, first)]
            }
            // `^slurm` only rules a launcher out.
            Some(Id::Launcher) if value.as_encoded_bytes().starts_with(b"^") => {
                let without_slurm = value.to_string_lossy().contains("slurm");
                vec![origin.gives(Id::Launcher, if without_slurm { "ssh" } else { "auto" })]
            }
            // Open MPI 5's way to allow it by default, whatever the mapping.
            Some(Id::MapBy) if value.eq_ignore_ascii_case(":oversubscribe") => {
                vec![origin.gives(Id::Oversubscribe, "yes")]
            }
            Some(id) => vec![give(id)],
            None => return Ok(None),
        },
    }))
}

/// Why a key that prun does not act on will do nothing, if it is not one for the ranks either.
pub(super) fn why_idle(id: Id, key: &str) -> Option<String> {
    let part = key.split('_').next().unwrap_or(key);
    if id != Id::PrteMca && !LAUNCHER_PARTS.contains(&part) {
        return None;
    }
    if part == "oob" || key.starts_with("prte_if_") {
        return Some(
            "prun's own traffic takes the route of ssh or srun (--iface chooses the ranks')".into(),
        );
    }
    let known = SETTINGS.iter().flat_map(|row| row.mca.iter().copied());
    let near = values::nearest(key, known).filter(|near| near.len().abs_diff(key.len()) <= 2);
    let hint = near
        .map(|near| format!(" (did you mean {near}?)"))
        .unwrap_or_default();
    Some(format!(
        "it steers a part of Open MPI's launcher that prun does not have{hint}"
    ))
}

/// `NAME = VALUE`, the one form in `mca-params.conf`.
pub(super) fn parameter(file: &Rc<File>, start: usize, line: &str) -> Option<Result<Given>> {
    let (key, value) = line.split_once('=')?;
    let key = key.trim_matches(|c: char| c.is_whitespace() || is_invisible(c));
    if key.is_empty()
        || !key
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
    {
        return None;
    }
    let comment = value
        .match_indices('#')
        .find(|(at, _)| value[..*at].ends_with(is_separator));
    let bare = value[..comment.map_or(value.len(), |(at, _)| at)].trim_matches(is_separator);
    let at = start + line.len() - value.trim_start_matches(is_separator).len();
    let span = at..at + bare.len();
    let origin = Origin {
        name: key.into(),
        place: Place::File(file.clone(), span.clone()),
    };
    let unquoted = |mark| bare.strip_prefix(mark)?.strip_suffix(mark);
    let bare = unquoted('"').or_else(|| unquoted('\'')).unwrap_or(bare);
    let pair = |value: OsString| [key.as_ref(), &*value].join(OsStr::new("="));
    Some((file.exact(span, bare)).map(|value| origin.gives(Id::Mca, pair(value))))
}

/// The parameters and variables of a `--tune` file.
pub(super) fn tune_file(file: &Rc<File>) -> Result<Vec<Given>> {
    const ALLOWED: [Id; 5] = [Id::Mca, Id::GlobalMca, Id::PrteMca, Id::PmixMca, Id::Export];
    const EXPECTED: &str = "expected --mca NAME VALUE, -x NAME=VALUE or NAME = VALUE";
    let mut found = Vec::new();
    for (start, text) in file.lines() {
        if let Some(given) = parameter(file, start, text) {
            found.push(given?);
            continue;
        }
        let mut words = line::Words::of_file(file);
        words.push_line(start, text)?;
        words.close_up_assignments();
        found.extend(words.only_options(&ALLOWED, EXPECTED)?);
    }
    Ok(found)
}
