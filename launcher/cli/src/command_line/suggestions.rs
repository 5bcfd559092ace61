//! Suggests the command line that a faulty one was meant to be.

use super::scanner::{
    Grammar, ParsedOption, Section, SyntaxError, known_option, option_parts, scan,
};
use crate::options::other_launchers::Rewrite;
use crate::options::{self, Id, Meaning};
use crate::quoting::{self, quote};
use nix::unistd::{AccessFlags, access};
use prun::binding::text::{is_invisible, nearest};
use prun::options::{OptionError, Value, ValueError, split_words};
use prun::{Job, Program};
use std::ffi::{OsStr, OsString};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// The options of srun that have a counterpart here.
const COUNTERPARTS: [(&str, &str); 7] = [
    ("ntasks", "np"),
    ("ntasks-per-node", "npernode"),
    ("ntasks-per-socket", "npersocket"),
    ("cpus-per-task", "cpus-per-rank"),
    ("gpus-per-task", "gpus-per-rank"),
    ("nodelist", "host"),
    ("chdir", "wdir"),
];

/// Options that few programs but a launcher have.
const LAUNCHER_ONLY_OPTIONS: [&str; 8] = [
    "x",
    "np",
    "H",
    "hostfile",
    "machinefile",
    "map-by",
    "bind-to",
    "allow-run-as-root",
];

pub(super) fn replaced(
    words: &[OsString],
    range: Range<usize>,
    with: impl IntoIterator<Item = impl Into<OsString>>,
) -> Vec<OsString> {
    let mut words = words.to_vec();
    words.splice(range, with.into_iter().map(Into::into));
    words
}

/// Matches the hyphens, dashes and minus signs that word processors and web pages put for `-`.
fn is_typographic_dash(c: char) -> bool {
    matches!(
        c,
        '\u{2010}'..='\u{2015}' | '\u{2212}' | '\u{fe58}' | '\u{fe63}' | '\u{ff0d}'
    )
}

/// Returns the first character in an option's name that no keyboard put there, and the words meant.
fn normalized(word: &OsStr) -> Option<(char, Vec<String>)> {
    let text = word.to_str().filter(|text| !text.is_ascii())?;
    let (name, value) = text.split_at(text.find('=').unwrap_or(text.len()));
    let odd = |c: char| is_typographic_dash(c) || is_invisible(c) || c.is_whitespace() && c != ' ';
    let character = name.chars().find(|&c| odd(c))?;
    let plain = |c| if is_typographic_dash(c) { '-' } else { c };
    let visible = name.chars().filter(|&c| !is_invisible(c));
    let name: String = visible.map(plain).collect();
    let mut words: Vec<String> = name.split_whitespace().map(str::to_owned).collect();
    words.last_mut()?.push_str(value);
    if words[0].starts_with("---") {
        words[0] = format!("--{}", words[0].trim_start_matches('-'));
    }
    words[0].starts_with('-').then_some((character, words))
}

/// Finds a pasted `–mca`, which would otherwise be taken for the program.
pub(super) fn typography(words: &[OsString], at: usize) -> Option<SyntaxError> {
    let (character, _) = normalized(&words[at])?;
    let what = match character {
        c if is_typographic_dash(c) => "a typographic dash where a plain - belongs",
        c if is_invisible(c) => "an invisible character",
        _ => "a no-break space where a plain space belongs",
    };
    let (word, code) = (quote(&words[at]), character as u32);
    let message = format!("{word} has {what} (U+{code:04X})");
    // A pasted line has more than one, as a rule.
    let mut corrected = words[..at].to_vec();
    for (index, word) in words.iter().enumerate().skip(at) {
        match normalized(word) {
            Some((_, meant)) if index == at || known_option(meant[0].as_ref()).is_some() => {
                corrected.extend(meant.into_iter().map(OsString::from));
            }
            _ => corrected.push(word.clone()),
        }
    }
    Some(SyntaxError::new(at, message).corrected(corrected))
}

pub(super) fn unknown_option(words: &[OsString], at: usize) -> SyntaxError {
    let word = &words[at];
    let unknown = format!("unknown option {}", quote(word));
    // A script may have quoted "-n 4" as one word.
    if let Some(Ok(parts)) = word.to_str().map(split_words)
        && parts.len() > 1
        && known_option(parts[0].0.as_ref()).is_some()
    {
        let corrected = replaced(words, at..at + 1, parts.into_iter().map(|(part, _)| part));
        return SyntaxError::new(at, format!("{unknown}: it is several words in one"))
            .corrected(corrected);
    }
    // A compiler would take -xNAME=1.
    if let [b'-', b'x', variable @ ..] = word.as_bytes()
        && variable.first().is_some_and(u8::is_ascii_uppercase)
    {
        let apart = ["-x".as_ref(), OsStr::from_bytes(variable)];
        let error = SyntaxError::new(at, "-x needs a space before its variable".into());
        return error.corrected(replaced(words, at..at + 1, apart));
    }
    let meant = option_parts(word).and_then(|(name, value)| {
        let name = name.trim_matches(|c: char| c == '-' || c.is_whitespace());
        let counterpart = COUNTERPARTS.iter().find(|(theirs, _)| *theirs == name);
        // One letter is as near to any other.
        let alike =
            options::names().filter(|known| name.len() > 1 || known.eq_ignore_ascii_case(name));
        // An option of torchrun's would change the meaning of the whole line, so it comes last.
        let rows = options::OPTIONS
            .iter()
            .filter(|row| row.group == options::Group::Torchrun);
        let torchruns = Vec::from_iter(rows.flat_map(|row| row.names()));
        let (last, first): (Vec<_>, Vec<_>) = alike.partition(|known| torchruns.contains(known));
        let near = || nearest(name, first).or_else(|| nearest(name, last));
        let meant = counterpart.map_or_else(near, |(_, ours)| Some(*ours))?;
        Some((meant, value))
    });
    let Some((name, value)) = meant else {
        return SyntaxError::new(at, format!("{unknown}; --help-all lists the options"));
    };
    let option = options::dashed(name);
    if let Some(Meaning::Foreign(Rewrite::Refused(why))) = options::find(name) {
        return SyntaxError::new(at, format!("{unknown}; in place of {option}, {why}"));
    }
    let error = SyntaxError::new(at, format!("{unknown}; did you mean {option}?"));
    let meant = std::iter::once(option.as_ref()).chain(value);
    error.corrected(replaced(words, at..at + 1, meant))
}

/// Returns a corrected line once prun would accept it, which may take further corrections. A line
/// that would only be refused again is no advice. Lines of files need not have a program.
pub(super) fn accepted(
    mut words: Vec<OsString>,
    grammar: Grammar,
    needs_program: bool,
) -> Option<Vec<OsString>> {
    const MAX_CORRECTIONS: usize = 8;
    let is_complete = |section: &Section| {
        let is_enough = |found: &ParsedOption| {
            [Id::App, Id::Help, Id::HelpAll, Id::Version].contains(&found.id)
        };
        let has_program = !section.command.is_empty() || section.found.iter().any(is_enough);
        (has_program || !needs_program) && section.found.iter().all(has_valid_value)
    };
    for _ in 0..MAX_CORRECTIONS {
        match scan(&words, grammar) {
            Ok(sections) => return sections.iter().all(is_complete).then_some(words),
            Err(error) => words = error.corrected?,
        }
    }
    None
}

/// Says whether a job takes an option's value. What a hostfile holds is not the line's fault.
fn has_valid_value(found: &ParsedOption) -> bool {
    let Some(name) = found.id.spec().sets else {
        return true;
    };
    let mut job = Job::of(Program::default(), 1);
    let result = match job.set(name, &found.value) {
        Err(OptionError::ForProgram(_)) => job.set_for_program(0, name, &found.value),
        result => result,
    };
    match result {
        Err(OptionError::Value(.., cause)) => matches!(*cause, ValueError::Hostfile(_)),
        _ => true,
    }
}

/// A word that was taken for the program, but seems to belong to the option before it.
pub(super) struct MisplacedValue {
    pub(super) error: SyntaxError,
    /// The next word is beyond doubt meant for prun. Otherwise this one may yet be a program that
    /// only the other hosts have.
    pub(super) certain: bool,
}

/// Finds the `ucx` in `-mca pml ob1 ucx -mca btl self ./app`.
pub(super) fn misplaced_value(words: &[OsString], section: &Section) -> Option<MisplacedValue> {
    let at = section.command.start;
    let [word, next, ..] = &words[section.command.clone()] else {
        return None;
    };
    let before = section.found.last().filter(|found| found.words.end == at)?;
    let next_option = known_option(next);
    if is_program(word) || word != "=" && next_option.is_none() && !is_program(next) {
        return None;
    }
    let is_mca = [Id::Mca, Id::GlobalMca, Id::PrteMca, Id::PmixMca].contains(&before.id);
    let is_ours =
        |name: &str| name.ends_with("mca") || is_mca && LAUNCHER_ONLY_OPTIONS.contains(&name);
    let certain = word == "=" || next_option.is_some_and(is_ours);
    let name = Value(word).assignment().map(|(name, _)| name);
    let in_variable = |byte: &u8| matches!(byte, b'A'..=b'Z' | b'0'..=b'9' | b'_');
    let is_variable = name.unwrap_or(word).as_bytes().iter().all(in_variable);
    let joined = |last: usize, separator: &str| {
        let parts = words[at - 1..=last].iter().map(|part| part.as_bytes());
        let parts = parts.flat_map(|part| part.split(|&byte| byte == b',' && separator == ","));
        let parts: Vec<_> = parts.filter(|part| !part.is_empty()).collect();
        let value = parts.join(separator.as_bytes());
        replaced(words, at - 1..last + 1, [OsStr::from_bytes(&value)])
    };
    let (advice, corrected) = match before.id {
        _ if word == "=" => ("write NAME=VALUE without spaces", joined(at + 1, "")),
        Id::Export if before.value.as_bytes().ends_with(b"=") => {
            ("write NAME=VALUE without spaces", joined(at, ""))
        }
        id if is_variable && (name.is_some() || id == Id::Export) => (
            "each variable needs its own -x",
            replaced(words, at..at, ["-x"]),
        ),
        _ if word.as_bytes().contains(&b'/') => return None,
        _ if is_mca => ("keep one value, or join them with a comma", joined(at, ",")),
        Id::Host | Id::Hosts | Id::CpuList | Id::Forward | Id::PreloadFiles => {
            ("join a list with commas and no spaces", joined(at, ","))
        }
        _ if certain => ("leave it out", replaced(words, at..at + 1, [""; 0])),
        _ => return None,
    };
    let corrected = accepted(corrected, Grammar::Mpiexec, true)?;
    let (option, word) = (quoting::join(&words[before.words.clone()]), quote(word));
    let message = match certain {
        true => format!("`{option}` is complete, so {word} would be the program; {advice}"),
        false => format!("if {word} is not meant to be the program, {advice}"),
    };
    let error = SyntaxError::new(at, message).corrected(corrected);
    Some(MisplacedValue { error, certain })
}

/// Says whether this host has a program of this name.
fn is_program(name: &OsStr) -> bool {
    let runs = |path: &Path| path.is_file() && access(path, AccessFlags::X_OK).is_ok();
    let folders = std::env::var_os("PATH").unwrap_or_default();
    runs(name.as_ref()) || std::env::split_paths(&folders).any(|folder| runs(&folder.join(name)))
}
