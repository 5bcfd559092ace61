//! For `prunctl doctor`, which reads its options, variables and files as `prun` does.

use std::ffi::OsString;

use prun::Job;

use crate::error::Result;
use crate::job;
use crate::line::Words;
use crate::settings::{Settings, Surroundings};

/// The job that these options of prun describe, with this program or none, and lines that the user
/// should read. The error is the report of a bad option or file.
pub fn read(
    options: Vec<OsString>,
    program: Option<&OsString>,
) -> std::result::Result<(Job, Vec<String>), String> {
    let (mut job, notes) = gather(options).map_err(|error| error.report)?;
    match program {
        Some(program) => job.programs[0].path = program.into(),
        None => job.programs.clear(),
    }
    Ok((job, notes))
}

fn gather(mut words: Vec<OsString>) -> Result<(Job, Vec<String>)> {
    words.push("true".into());
    let line = Words::of_command("prun".into(), words).read()?;
    let around = Surroundings(std::env::vars_os().collect());
    let mut settings = Settings::gather(line, &around)?;
    let mut notes = std::mem::take(&mut settings.notes);
    Ok((job::build(&settings, &around, &mut notes)?, notes))
}
