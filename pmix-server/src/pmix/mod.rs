//! Serves PMIx through the ranks' own libpmix, or else the host's.
//!
//! Ranks connect to a port of ours, and the [`proxy`] passes their bytes on to libpmix. So libpmix
//! need not be loaded until a rank speaks, and never sees another user's connection.

mod direct_modex;
mod events;
mod ffi;
mod globals;
mod info;
mod job_info;
mod launch_directives;
mod libpmix_server;
mod library;
mod proxy;
mod ranks_libpmix;
mod service;
mod shortcuts;
#[cfg(test)]
mod tests;
mod topology;
mod upcalls;

pub(crate) use direct_modex::Fetch;
pub(crate) use libpmix_server::uri;
pub(crate) use library::SONAME;
pub use library::{pmix_version, pmix_version_for};
pub(crate) use service::{Command, Service};
pub(crate) use shortcuts::late_start::OLDEST_VERSION;
pub(crate) use shortcuts::shared_store::INDEX_SIZE;
