//! A standing pool: daemons that stay on the hosts, and fork a fresh agent for each job.
//!
//! ```text
//! prun ── socket ── master ── ssh or TCP ── node daemon ── agent ── ranks
//! ```
//!
//! The master allocates cores and relays bytes. A job keeps its own root and agents and their
//! protocol, so a pool replaces only the logins and the survey of the hosts. A job on one other
//! host needs no head here: that host's agent is its head.

mod allocator;
mod clients;
mod control;
pub(crate) mod daemon;
mod daemon_links;
mod lease;
pub(crate) mod master;
mod messages;
mod queue;
mod queue_wait;
#[cfg(test)]
mod simulation;
mod socket;
mod start;
mod status;

use std::path::PathBuf;

use prun_binding::HostList;

use crate::Remote;
pub use crate::api::pool_name::Pool;
pub(crate) use lease::Lease;
pub use status::{PoolHost, PoolJob, PoolShare, PoolStatus};

/// The hosts of a new pool, and how they are reached.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct PoolOptions {
    /// The hosts; by default the allocation's, or else this one. One without stated slots has a
    /// slot for each core.
    pub hosts: HostList,
    /// A hostfile's hosts, from which `hosts` then picks.
    pub hostfile: HostList,
    /// Leaves this host out.
    pub no_local: bool,
    /// Takes no hosts from the scheduler's job that this process runs in.
    pub ignore_allocation: bool,
    /// How the hosts are reached. All are reached from this one, whatever the fan-out.
    pub remote: Remote,
    /// The `prun` binary, as in [`Job::agent`](crate::Job::agent).
    pub agent: Option<PathBuf>,
}
