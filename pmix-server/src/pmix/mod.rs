//! PMIx, served by the system's libpmix.
//!
//! Ranks connect to a port of ours, and the [`relay`] passes their bytes on to libpmix. So libpmix
//! need not be loaded until a rank speaks, and never sees another user's connection.

mod callbacks;
mod clients;
mod describe;
mod events;
mod ffi;
mod finish;
mod gate;
mod gathering;
mod info;
mod library;
mod losses;
mod queries;
mod relay;
mod requests;
mod running;
mod segments;
mod service;
mod spawn;
mod store;
#[cfg(test)]
mod tests;
mod topology;
mod watch;

pub(crate) use ffi::Proc;
pub(crate) use library::SONAME;
pub use library::pmix_version;
pub(crate) use running::{Command, Fetch};
pub(crate) use service::Service;
pub(crate) use store::INDEX_SIZE;
