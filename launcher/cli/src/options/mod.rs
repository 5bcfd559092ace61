//! The command's options. Each is one row of [`table`], from which its flags, its `PRUN_*`
//! variable, its config key and its help all come. A job's options take their syntax, help and
//! effect from [`prun::options`]. [`other_launchers`] rewrites other launchers' spellings into
//! these, with [`intel_pinning`] and [`pals_binding`] for their values that place ranks.

pub(crate) mod help;
pub(crate) mod intel_pinning;
pub(crate) mod other_launchers;
mod pals_binding;
mod table;

pub(crate) use table::{Group, Id, OPTIONS};

use prun::options::{Syntax, Value, ValueError};
use std::fmt::Display;

/// The programs of `A : B` that an option on the command line is for.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub(crate) enum Scope {
    Job,
    /// The option is for the program that it stands before.
    Program,
    /// Before the first program the option is for all, and elsewhere for the next one.
    Leading,
}

/// One row of the table.
#[derive(Clone, Copy, Debug)]
pub(crate) struct OptionSpec {
    pub(crate) id: Id,
    pub(crate) group: Group,
    /// The long option, which is also the config key.
    pub(crate) name: &'static str,
    /// Further names with just the same meaning.
    pub(crate) aliases: &'static [&'static str],
    pub(crate) syntax: Syntax,
    /// The value is `NAME VALUE`, or the one word `NAME=VALUE`.
    pub(crate) pair: bool,
    pub(crate) scope: Scope,
    pub(crate) help: &'static str,
    /// The name of the library's option that receives the value.
    pub(crate) sets: Option<&'static str>,
    /// The one-screen help shows the option.
    pub(crate) common: bool,
    /// Values add up, where otherwise the last one counts.
    pub(crate) repeats: bool,
    /// The option has no `PRUN_*` variable and no config key.
    pub(crate) line_only: bool,
    /// Other launchers' variables that set it.
    pub(crate) variables: &'static [&'static str],
    /// Open MPI's and PRRTE's MCA keys that set it.
    pub(crate) mca: &'static [&'static str],
}

impl OptionSpec {
    pub(crate) fn names(&self) -> impl Iterator<Item = &'static str> + use<> {
        std::iter::once(self.name).chain(self.aliases.iter().copied())
    }

    /// Returns `PRUN_MAP_BY` for `--map-by`.
    pub(crate) fn variable(&self) -> String {
        format!("PRUN_{}", self.name.to_ascii_uppercase().replace('-', "_"))
    }

    /// Whether torchrun has the option too.
    pub(crate) fn is_torchruns(&self) -> bool {
        self.group == Group::Torchrun || [Id::Nnodes, Id::MaxRestarts].contains(&self.id)
    }

    pub(crate) fn needs_value(&self) -> bool {
        matches!(self.syntax, Syntax::Required(_))
    }
}

impl Id {
    pub(crate) fn spec(self) -> &'static OptionSpec {
        &OPTIONS[self as usize]
    }
}

/// What the name of an option stands for.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Meaning {
    Own(Id),
    /// The name is `no-NAME`.
    Negated(Id),
    Foreign(other_launchers::Rewrite),
}

/// Looks up an option by its name without dashes.
pub(crate) fn find(name: &str) -> Option<Meaning> {
    let own = |name| (OPTIONS.iter()).find(|row| row.name == name || row.aliases.contains(&name));
    if let Some(row) = own(name) {
        return Some(Meaning::Own(row.id));
    }
    if let Some(rewrite) = other_launchers::find(other_launchers::OPTIONS, name) {
        return Some(Meaning::Foreign(rewrite));
    }
    let row = own(name.strip_prefix("no-")?)?;
    (!row.needs_value() && !row.line_only).then_some(Meaning::Negated(row.id))
}

/// Returns the one option of torchrun's whose name starts like this, as Python's argparse would.
pub(crate) fn find_abbreviated(start: &str) -> Option<Id> {
    let is_meant =
        |row: &&OptionSpec| row.is_torchruns() && row.names().any(|name| name.starts_with(start));
    let mut rows = OPTIONS.iter().filter(is_meant);
    let first = rows.next()?;
    rows.next().is_none().then_some(first.id)
}

/// Lists every name that [`find`] knows, less the `no-` forms.
pub(crate) fn names() -> impl Iterator<Item = &'static str> {
    let foreign = other_launchers::OPTIONS
        .iter()
        .flat_map(|(names, _)| *names);
    (OPTIONS.iter().flat_map(OptionSpec::names)).chain(foreign.copied())
}

/// Writes a name as the help does: `-n` or `--map-by`.
pub(crate) fn dashed(name: &str) -> String {
    format!("{}{name}", if name.len() == 1 { "-" } else { "--" })
}

/// Writes the note for an option that is accepted and does nothing.
pub(crate) fn no_effect(option: impl Display, why: &str) -> String {
    format!("{option} has no effect: {why}")
}

/// Reads the name of one of `choices`, or its start, as Open MPI 5 does in lists.
pub(crate) fn abbreviated<T: Copy>(
    value: Value,
    choices: &[(&'static str, T)],
) -> Result<T, ValueError> {
    let start = value.text()?.to_ascii_lowercase();
    let found = (choices.iter()).find(|(name, _)| !start.is_empty() && name.starts_with(&start));
    found.map_or_else(|| value.choice(choices), |&(_, choice)| Ok(choice))
}

/// The settings that a foreign value stands for, and notes on the parts that have no counterpart.
#[derive(Debug, Default)]
pub(crate) struct Translation {
    pub(crate) settings: Vec<(Id, String)>,
    pub(crate) notes: Vec<String>,
}

impl Translation {
    fn of(id: Id, value: impl Into<String>) -> Self {
        Self::from_iter([(id, value.into())])
    }
}

impl FromIterator<(Id, String)> for Translation {
    fn from_iter<T: IntoIterator<Item = (Id, String)>>(settings: T) -> Self {
        let (settings, notes) = (Vec::from_iter(settings), Vec::new());
        Self { settings, notes }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::HashSet;

    #[test]
    fn no_name_has_two_meanings() {
        let keys = OPTIONS
            .iter()
            .flat_map(|row| row.mca.iter().chain(row.variables).copied());
        let mut seen = HashSet::new();
        let settings = other_launchers::SETTINGS.iter();
        let keys = keys.chain(settings.flat_map(|(names, _)| names.iter().copied()));
        for name in names().chain(keys) {
            assert!(seen.insert(name), "{name} is defined twice");
        }
    }

    #[test]
    fn the_command_can_set_every_option_of_a_job() {
        // The command works these out itself, or takes a list in their place.
        let others = [
            "agent",
            "terminal",
            "report-usage",
            "ssh-arg",
            "preload-file",
        ];
        for name in prun::options::OPTIONS.iter().map(|row| row.name) {
            let has_row = OPTIONS.iter().any(|row| row.name == name);
            assert_eq!(has_row, !others.contains(&name), "{name}");
        }
    }

    #[test]
    fn no_variable_is_one_that_ranks_are_given() {
        // A prun started by a rank would read it as a setting.
        for name in [
            "PRUN_RANK",
            "PRUN_SIZE",
            "PRUN_LOCAL_RANK",
            "PRUN_LOCAL_SIZE",
        ] {
            assert!(OPTIONS.iter().all(|row| row.variable() != name));
        }
    }
}
