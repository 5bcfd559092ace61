//! Serves PMIx tools such as `pps` and mpir-shim, each from a process of its own.
//!
//! That process loads the tool's own libpmix, and gets its answers from the job's root as `prunctl`
//! does. So a tool can neither crash the server of the ranks nor decide which libpmix they get.
//! A tool either calls at the [`Rendezvous`] of a running job, or is a [`LaunchingTool`].

mod launching_tool;
mod rendezvous;
mod server;
mod server_process;

pub use launching_tool::LaunchingTool;
pub(super) use rendezvous::Rendezvous;
pub(crate) use server::serve;
