//! The layer that `prun --accelerate` preloads. It runs an MPI program's collectives on
//! `prun-coll`, and leaves all else to the program's own MPI, the host. For `--mpi-profile` it times
//! the calls that can wait.
//!
//! Three rules keep it from hanging a job:
//!
//! - All ranks of a communicator take a call, or none does. So the choice rests only on what MPI
//!   requires to be equal on all ranks, and on what they have agreed through the host. What is
//!   local, such as a datatype's layout or where a buffer lies, is dealt with and never declined.
//! - A rank that waits here keeps the host making progress, and owes nothing when it returns.
//! - One thread at a time is inside `prun-coll`, and none holds that turn while it calls the host.
//!
//! Nothing runs until the process calls an MPI function.

#[cfg(not(all(target_pointer_width = "64", target_endian = "little")))]
compile_error!("handles of every ABI are passed as 64-bit little-endian words");

mod agreement;
mod call;
mod choice;
mod comms;
mod completion;
mod datatypes;
mod entry;
mod host;
mod layer;
mod machine;
mod narrow;
mod nonblocking;
mod operation;
mod packed;
mod persistent;
mod profile;
mod progress;
mod race;
mod region;
mod report;
mod routes;
mod rules;
mod start;
mod symbols;
mod table;
mod teams;
mod turns;
mod verify;
mod work;

use std::fmt;
use std::io::Write;

/// One write, so that ranks' lines do not mix; and no panic if stderr is closed.
fn say(message: fmt::Arguments<'_>) {
    let _ = std::io::stderr().write_all(format!("prun: {message}\n").as_bytes());
}
