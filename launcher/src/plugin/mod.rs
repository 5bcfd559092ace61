//! The processes behind `srun --prun`, which the plugin in `launcher/spank` starts.
//!
//! Slurm starts the tasks, and ends each node's agent with its last task. So the agents are leaves
//! around one root beside srun, which keeps what their ranks committed.

mod bind;
mod door;
mod hub;
mod judge;
mod messages;
mod node;
#[allow(dead_code, reason = "the plugin uses the rest")]
mod record;
mod roll;
mod root;
#[cfg(test)]
mod tests;

use std::ffi::OsString;
use std::io;

pub(crate) use record::FLAG;
use record::{Role, VERSION};

/// Runs with the arguments after [`FLAG`]. The plugin has blocked all signals.
pub(crate) fn run(args: &[OsString]) -> io::Result<i32> {
    let words: Vec<_> = args.iter().filter_map(|arg| arg.to_str()).collect();
    // Both hold a socket for each of many peers, and start no program.
    crate::agent::raise_open_files();
    let done = match words[..] {
        [VERSION, Role::ROOT, seconds, first, last] => {
            match (seconds.parse(), first.parse(), last.parse()) {
                (Ok(seconds), Ok(first), Ok(last)) => root::run(seconds, first..=last),
                _ => Err(io::ErrorKind::InvalidInput.into()),
            }
        }
        [VERSION, Role::NODE] => node::run(),
        [VERSION, Role::SWEEP] => node::sweep(),
        _ => Err(io::Error::other(
            "this prun and libprun_spank.so are of different releases",
        )),
    };
    done.map_err(|error| io::Error::other(format!("prun: {error}")))?;
    Ok(0)
}
