//! Answers one node's ranks in PMIx, PMI-1 and PMI-2.
//!
//! A launcher starts one [`Server`] on each node, [registers](Server::register) a [`Namespace`]
//! with it, and starts the ranks itself with the [variables](Server::node_variables) that the
//! server names. Each rank's MPI library then speaks whichever protocol it was built for.
//! Whatever crosses nodes goes through the launcher's [`Host`] as opaque bytes, and what only
//! a launcher can do, such as starting another job, as a [`Request`].
//!
//! Those bytes, and the serialised form of this crate's types, are understood only by the same
//! version of it.

mod abort_pause;
mod collectives;
mod config;
mod context;
mod enclosing_job;
mod environment;
mod error;
mod host;
mod job;
pub mod linkage;
mod loopback;
mod namespace;
mod pmi;
mod pmix;
mod queue;
mod rank_map;
mod request;
mod server;
#[cfg(test)]
mod tests;
mod tool;
mod tool_port;
mod util;
mod variable;

pub use config::Config;
pub use enclosing_job::{belongs_to_enclosing_job, names_foreign_pmi_library};
pub use environment::prepare_process;
pub use error::{Error, LibpmixError};
pub use host::{ABORT_PAUSE, Fence, Host, Nodes, Reply};
pub use namespace::{App, Client, Loss, Namespace, NamespaceId, Notice, Process, Stage};
pub use pmix::{pmix_version, pmix_version_for};
pub use rank_map::RankMap;
pub use request::{
    Answer, DataRange, Peer, Persistence, Published, Refusal, Request, Spawn, SpawnProgram,
};
pub use server::Server;
pub use tool::{LaunchDirectives, ProcessInfo, Tool};
pub use tool_port::ToolPort;
pub use variable::Variable;
