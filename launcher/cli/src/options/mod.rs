//! What prun can be told. Each setting is defined once, in [`table`]; its flags, its `PRUN_*`
//! variable, its config key and its help all come from that row. [`foreign`] rewrites other
//! launchers' spellings into those settings.

pub(crate) mod foreign;
pub(crate) mod help;
mod table;

pub(crate) use table::{Id, SETTINGS};

/// The words that follow an option.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub(crate) enum Takes {
    /// None, though `--name=no` and `--no-name` switch it off.
    Nothing,
    /// One, which the help calls by this name.
    Value(&'static str),
    /// None, or one after `=` that the help calls by this name. Without it the value is `yes`.
    Optional(&'static str),
    /// `NAME VALUE`, or one word `NAME=VALUE`.
    Pair,
}

/// Which programs of `A : B` a setting on the command line is for.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub(crate) enum Scope {
    Job,
    /// The program that it stands before.
    Program,
    /// All of them where it stands before the first, else the one that it stands before.
    Leading,
}

/// One row of the table.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Setting {
    pub(crate) id: Id,
    pub(crate) heading: &'static str,
    /// The long option and the config key.
    pub(crate) name: &'static str,
    /// Further names with just the same meaning.
    pub(crate) aliases: &'static [&'static str],
    pub(crate) takes: Takes,
    pub(crate) scope: Scope,
    pub(crate) help: &'static str,
    /// Shown by the one-screen help.
    pub(crate) common: bool,
    /// Values add up, where otherwise the last one stands.
    pub(crate) repeats: bool,
    /// Has a `PRUN_*` variable and a config key.
    pub(crate) stored: bool,
    /// Other launchers' variables that set it.
    pub(crate) variables: &'static [&'static str],
    /// Open MPI's and PRRTE's MCA keys that set it.
    pub(crate) mca: &'static [&'static str],
}

impl Setting {
    const fn flag(name: &'static str, help: &'static str) -> Self {
        Self {
            // The table fills in the first two.
            id: Id::Help,
            heading: "",
            name,
            aliases: &[],
            takes: Takes::Nothing,
            scope: Scope::Job,
            help,
            common: false,
            repeats: false,
            stored: true,
            variables: &[],
            mca: &[],
        }
    }

    const fn value(name: &'static str, value: &'static str, help: &'static str) -> Self {
        Self {
            takes: Takes::Value(value),
            ..Self::flag(name, help)
        }
    }

    const fn optional(name: &'static str, value: &'static str, help: &'static str) -> Self {
        Self {
            takes: Takes::Optional(value),
            ..Self::flag(name, help)
        }
    }

    const fn pair(name: &'static str, help: &'static str) -> Self {
        Self {
            takes: Takes::Pair,
            ..Self::flag(name, help)
        }
        .repeats()
        .line_only()
    }

    const fn also(self, aliases: &'static [&'static str]) -> Self {
        Self { aliases, ..self }
    }

    const fn scope(self, scope: Scope) -> Self {
        Self { scope, ..self }
    }

    const fn common(self) -> Self {
        Self {
            common: true,
            ..self
        }
    }

    const fn repeats(self) -> Self {
        Self {
            repeats: true,
            ..self
        }
    }

    const fn line_only(self) -> Self {
        Self {
            stored: false,
            ..self
        }
    }

    const fn variables(self, variables: &'static [&'static str]) -> Self {
        Self { variables, ..self }
    }

    const fn mca(self, mca: &'static [&'static str]) -> Self {
        Self { mca, ..self }
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &'static str> + use<> {
        std::iter::once(self.name).chain(self.aliases.iter().copied())
    }

    /// `PRUN_MAP_BY` for `--map-by`.
    pub(crate) fn variable(&self) -> String {
        format!("PRUN_{}", self.name.to_ascii_uppercase().replace('-', "_"))
    }
}

impl Id {
    pub(crate) fn setting(self) -> &'static Setting {
        &SETTINGS[self as usize]
    }
}

/// What the name of an option stands for.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Meaning {
    Own(Id),
    /// `--no-NAME`.
    Off(Id),
    Foreign(&'static foreign::Rewrite),
}

/// Looks up an option by its name without dashes.
pub(crate) fn find(name: &str) -> Option<Meaning> {
    let own = |name| {
        SETTINGS
            .iter()
            .find(|row| row.name == name || row.aliases.contains(&name))
    };
    if let Some(row) = own(name) {
        return Some(Meaning::Own(row.id));
    }
    if let Some((_, rewrite)) = foreign::OPTIONS
        .iter()
        .find(|(names, _)| names.contains(&name))
    {
        return Some(Meaning::Foreign(rewrite));
    }
    let row = own(name.strip_prefix("no-")?)?;
    (matches!(row.takes, Takes::Nothing | Takes::Optional(_)) && row.stored)
        .then_some(Meaning::Off(row.id))
}

/// Every name that [`find`] knows, less the `no-` forms.
pub(crate) fn names() -> impl Iterator<Item = &'static str> {
    let foreign = foreign::OPTIONS
        .iter()
        .flat_map(|(names, _)| names.iter().copied());
    SETTINGS.iter().flat_map(Setting::names).chain(foreign)
}

/// A name as the help writes it: `-n` or `--map-by`.
pub(crate) fn dashed(name: &str) -> String {
    format!("{}{name}", if name.len() == 1 { "-" } else { "--" })
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::HashSet;

    #[test]
    fn no_name_has_two_meanings() {
        let keys = SETTINGS
            .iter()
            .flat_map(|row| row.mca.iter().chain(row.variables).copied());
        let mut seen = HashSet::new();
        for name in names().chain(keys) {
            assert!(seen.insert(name), "{name} is defined twice");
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
            assert!(SETTINGS.iter().all(|row| row.variable() != name));
        }
    }
}
