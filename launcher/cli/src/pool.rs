//! For `prunctl pool`, which reads its options, variables and files as `prun` does.

use std::ffi::OsString;

use prun::pool::{Pool, PoolOptions};

use crate::job;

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
pub fn read(options: Vec<OsString>) -> Result<Wanted, String> {
    let ((options, pool), notes) = crate::read_lent(options, |settings, around, notes| {
        let options = job::pool_options(settings, around, notes)?;
        Ok((options, job::named_pool(settings)?))
    })?;
    Ok(Wanted {
        pool,
        options,
        notes,
    })
}
