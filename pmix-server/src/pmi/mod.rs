//! Serves PMI-1 and PMI-2, the text protocols of MPICH, Intel MPI and Slurm's libpmi2.
//!
//! [`wire`] frames them, [`engine`] answers them without doing any I/O, and [`sockets`] joins the
//! engines to their ports and to the host.

mod engine;
mod process_mapping;
mod sockets;
mod spawn_and_names;
#[cfg(test)]
mod tests;
mod wire;

pub(crate) use sockets::{Command, Sockets};
