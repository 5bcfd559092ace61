//! The processes behind `srun --prun`, which the plugin in `launcher/spank` starts.
//!
//! Slurm starts the tasks, and ends each node's agent with its last task. So the agents cannot relay
//! for each other. They call a process beside srun, which then runs them as an ordinary job.

pub(crate) mod rendezvous;
mod srun_side;

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Seek};

use crate::agent::{self, session_dirs::SessionDirs};
use crate::wire::spank_record::{self, Role, VERSION};

/// Runs with the arguments after [`spank_record::FLAG`]. The plugin has blocked all signals.
pub(crate) fn run(args: &[OsString]) -> io::Result<i32> {
    let words: Vec<_> = args.iter().filter_map(|arg| arg.to_str()).collect();
    // Each role may hold a socket for each of many peers.
    agent::raise_open_files();
    let done = match words[..] {
        [VERSION, Role::ROOT, seconds, first, last] => {
            match (seconds.parse(), format!("{first}-{last}").parse()) {
                (Ok(seconds), Ok(ports)) => srun_side::run(seconds, &ports).map(|()| 0),
                _ => Err(io::ErrorKind::InvalidInput.into()),
            }
        }
        [VERSION, Role::NODE] => agent::serve_slurm_tasks(),
        [VERSION, Role::SWEEP] => remove_leftovers().map(|()| 0),
        _ => Err(io::Error::other(
            "this prun and libprun_spank.so are of different releases",
        )),
    };
    done.map_err(|error| io::Error::other(format!("prun: {error}")))
}

/// Removes the files of an agent that Slurm has killed.
fn remove_leftovers() -> io::Result<()> {
    let mut note = File::from(crate::sys::inherited(0)?);
    note.rewind()?;
    if let [temp, shm] = &spank_record::read(note)?.1[..] {
        let folders = SessionDirs {
            temp: temp.into(),
            shm: shm.into(),
        };
        folders.remove_segments();
        folders.remove();
    }
    Ok(())
}
