//! The variables by which each MPI library finds the server and learns about its job.

use std::ffi::{OsStr, OsString};

/// An environment variable for a rank.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Variable {
    /// Its name.
    pub name: String,
    /// Its value.
    pub value: OsString,
    /// Whether wire-up depends on it. If not, it is a default that the user's own value overrides.
    pub forced: bool,
}

/// Whether a variable that a launcher inherited ties a process to the job that the launcher
/// itself runs in. Such variables must not reach the ranks of a new job.
pub fn belongs_to_enclosing_job(name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(b"PMI_")
}
