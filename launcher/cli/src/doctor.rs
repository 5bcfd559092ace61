//! For `prunctl doctor`, which reads its options, variables and files as `prun` does.

use std::ffi::OsString;

use prun::Job;

use crate::job;

/// The job that these options of prun describe, with this program or none, and lines that the user
/// should read. The error is the report of a bad option or file.
pub fn read(
    options: Vec<OsString>,
    program: Option<&OsString>,
) -> Result<(Job, Vec<String>), String> {
    let (mut job, notes) = crate::read_lent(options, job::build)?;
    match program {
        Some(program) => job.programs[0].path = program.into(),
        None => job.programs.clear(),
    }
    Ok((job, notes))
}
