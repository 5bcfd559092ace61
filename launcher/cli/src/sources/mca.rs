//! Open MPI's MCA parameters. Some are for the launcher; the rest belong to the ranks' library.

use super::with_effect;
use crate::command_line;
use crate::error::Result;
use crate::options::{Id, OPTIONS};
use crate::setting::{Location, Origin, Setting, SettingsFile};
use prun::binding::text::{is_invisible, nearest};
use prun::options::{Value, is_word_separator, split_mca_line};
use std::ffi::{OsStr, OsString};
use std::rc::Rc;

/// The MCA frameworks of Open MPI's own launcher, with which their keys start.
const LAUNCHER_FRAMEWORKS: [&str; 12] = [
    "errmgr", "ess", "grpcomm", "iof", "odls", "oob", "orte", "plm", "prte", "ras", "rmaps",
    "routed",
];

/// Returns the settings that `key` stands for, or `None` if prun does not act on it.
pub(super) fn settings(
    key: &str,
    value: &OsStr,
    origin: &Origin,
    notes: &mut Vec<String>,
) -> Result<Option<Vec<Setting>>> {
    let text = value.to_string_lossy();
    let one = |id, value: &str| vec![origin.with_value(id, value)];
    let row = OPTIONS.iter().find(|row| row.mca.contains(&key));
    Ok(Some(match (key, row.map(|row| row.id)) {
        ("rmaps", _) if text == "seq" => one(Id::MapBy, "seq"),
        ("ras", _) => {
            let is_scheduler = |name| ["slurm", "tm", "pbs", "lsf", "gridengine"].contains(&name);
            let excluded = text.strip_prefix('^').unwrap_or_default();
            let ignored = excluded.split(',').any(is_scheduler);
            one(Id::NoAllocation, if ignored { "yes" } else { "no" })
        }
        ("mca_base_env_list", _) => {
            let items = Value(value).list(b';');
            items
                .map(|it| origin.with_value(Id::Export, it.0))
                .collect()
        }
        // `ssh : rsh` lists fallbacks.
        (_, Some(Id::Ssh)) if text == "ssh:rsh" => one(Id::Ssh, "ssh"),
        (_, Some(Id::Ssh)) if text.contains(" : ") => {
            one(Id::Ssh, text.split(" : ").next().unwrap_or_default())
        }
        // `^slurm` only rules a launcher out.
        (_, Some(Id::Launcher)) if text.starts_with('^') => {
            let without_slurm = text.contains("slurm");
            one(Id::Launcher, if without_slurm { "ssh" } else { "auto" })
        }
        // Open MPI 4's component of this name runs ssh.
        (_, Some(Id::Launcher)) if Value(value).is("rsh") => one(Id::Launcher, "ssh"),
        // This is how Open MPI 5 allows oversubscription by default, whatever the mapping.
        (_, Some(Id::MapBy)) if Value(value).is(":oversubscribe") => one(Id::Oversubscribe, "yes"),
        // These are the values with which Open MPI lists a parameter that is not set.
        (_, Some(Id::PerNode | Id::PerSocket | Id::CpusPerRank)) if text == "0" => Vec::new(),
        (_, Some(Id::DefaultHostfile)) if text == "none" => Vec::new(),
        (_, Some(_)) if text.is_empty() => Vec::new(),
        (_, Some(id)) => vec![origin.with_value(id, value)],
        (_, None) => return with_effect(key, value, origin, notes),
    }))
}

/// Says why a key that prun does not act on does nothing, unless it is one for the ranks.
pub(super) fn why_unused(id: Id, key: &str) -> Option<String> {
    let part = key.split('_').next().unwrap_or(key);
    if id != Id::PrteMca && !LAUNCHER_FRAMEWORKS.contains(&part) {
        return None;
    }
    if part == "oob" || key.starts_with("prte_if_") {
        let why = "prun's own traffic follows ssh or srun; --iface chooses the ranks' network";
        return Some(why.into());
    }
    let known = OPTIONS.iter().flat_map(|row| row.mca.iter().copied());
    let near = nearest(key, known).filter(|near| near.len().abs_diff(key.len()) <= 2);
    let hint = near.map_or(String::new(), |near| format!(" (did you mean {near}?)"));
    let why = "it configures a part of Open MPI's launcher that prun does not have";
    Some(format!("{why}{hint}"))
}

/// Reads the launcher's settings out of an `mca-params.conf`. The ranks' library reads that file
/// too, and is the one to report lines that it does not understand.
pub(super) fn parameter_file(
    file: &Rc<SettingsFile>,
    notes: &mut Vec<String>,
) -> Result<Vec<Setting>> {
    let mut found = Vec::new();
    let lines = file.lines();
    for setting in lines.filter_map(|(start, line)| parameter(file, start, line)?.ok()) {
        let (_, value) = Value(&setting.value).assignment().unwrap_or_default();
        let origin = &setting.origin;
        found.extend(settings(&origin.name, value, origin, notes)?.unwrap_or_default());
    }
    Ok(found)
}

/// Reads `NAME = VALUE`, the one form in `mca-params.conf`.
fn parameter(file: &Rc<SettingsFile>, start: usize, line: &str) -> Option<Result<Setting>> {
    let (key, value) = split_mca_line(line, |c| c.is_whitespace() || is_invisible(c))?;
    let mut hashes = value.match_indices('#');
    let comment = hashes.find(|(at, _)| value[..*at].ends_with(is_word_separator));
    let bare = value[..comment.map_or(value.len(), |(at, _)| at)].trim_matches(is_word_separator);
    let at = start + line.len() - value.trim_start_matches(is_word_separator).len();
    let span = at..at + bare.len();
    let origin = Origin::new(key, Location::File(file.clone(), span.clone()));
    let unquoted = |mark| bare.strip_prefix(mark)?.strip_suffix(mark);
    let bare = unquoted('"').or_else(|| unquoted('\'')).unwrap_or(bare);
    let pair = |value: OsString| [key.as_ref(), &*value].join(OsStr::new("="));
    Some((file.exact(span, bare)).map(|value| origin.with_value(Id::Mca, pair(value))))
}

/// Reads the parameters and variables of a `--tune` file.
pub(super) fn tune_file(file: &Rc<SettingsFile>) -> Result<Vec<Setting>> {
    const ALLOWED: [Id; 5] = [Id::Mca, Id::GlobalMca, Id::PrteMca, Id::PmixMca, Id::Export];
    const EXPECTED: &str = "expected --mca NAME VALUE, -x NAME=VALUE or NAME = VALUE";
    let mut found = Vec::new();
    for (start, text) in file.lines() {
        if let Some(setting) = parameter(file, start, text) {
            found.push(setting?);
            continue;
        }
        let mut words = command_line::Arguments::of_file(file);
        words.push_line(start, text)?;
        words.join_assignments();
        found.extend(words.only_options(&ALLOWED, EXPECTED)?);
    }
    Ok(found)
}
