//! Describes an environment variable that the server wants a rank to have.

use std::ffi::OsString;

/// Variables that only inform are left out beyond this length, to leave room for the arguments.
const MAX_INFORMATIVE: usize = 4096;

/// An environment variable for a rank.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Variable {
    /// The variable's name.
    pub name: String,
    /// The variable's value.
    pub value: OsString,
    /// Whether wire-up depends on it. If not, it is a default that the user's own value overrides.
    pub forced: bool,
}

impl Variable {
    pub(crate) fn forced(name: impl Into<String>, value: impl Into<OsString>) -> Self {
        Self {
            name: name.into(),
            value: value.into(),
            forced: true,
        }
    }

    pub(crate) fn number(name: &str, value: impl ToString) -> Self {
        Self::forced(name, value.to_string())
    }

    pub(crate) fn default(name: &str, value: impl Into<OsString>) -> Self {
        Self {
            forced: false,
            ..Self::forced(name, value)
        }
    }

    pub(crate) fn informative(name: &str, value: impl Into<OsString>) -> Option<Self> {
        Some(Self::forced(name, value)).filter(|variable| variable.value.len() <= MAX_INFORMATIVE)
    }
}
