//! For `prunctl pool`, which reads its options, variables and files as `prun` does.

use std::ffi::OsString;

use prun::pool::{Pool, PoolOptions};

use crate::error::Result;
use crate::job;
use crate::line::Words;
use crate::settings::{Settings, Surroundings};

/// What some of prun's options say of a pool.
#[derive(Debug)]
pub struct Wanted {
    /// The pool that `prun --pool` would use.
    pub pool: Pool,
    /// How to start it.
    pub options: PoolOptions,
    /// Lines that the user should read.
    pub notes: Vec<String>,
}

/// Reads these options. The error is the report of a bad option or file.
pub fn read(options: Vec<OsString>) -> std::result::Result<Wanted, String> {
    gather(options).map_err(|error| error.report)
}

fn gather(mut words: Vec<OsString>) -> Result<Wanted> {
    words.push("true".into());
    let line = Words::of_command("prun".into(), words).read()?;
    let around = Surroundings(std::env::vars_os().collect());
    let mut settings = Settings::gather(line, &around)?;
    let mut notes = std::mem::take(&mut settings.notes);
    let options = job::pool_options(&settings, &around, &mut notes)?;
    Ok(Wanted {
        pool: job::named_pool(&settings)?,
        options,
        notes,
    })
}
