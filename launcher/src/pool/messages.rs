//! The messages that a pool's master exchanges with its callers and its node daemons.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use prun_binding::{CpuSet, GpuGrant, Inventory, Topology};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::PoolStatus;
use super::allocator::Demand;
use crate::wire::node_event::{Network, NodeEvent};
use crate::wire::pool::JobNumber;
use crate::wire::{Node, Settings};

/// A stream of bytes between a caller and one agent.
pub(super) type ChannelId = u64;

/// A message from the master to a caller.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Answer {
    /// This names the master's protocol. It comes first, so that every version can read it.
    OtherVersion(String),
    /// The text follows "the pool NAME".
    Refused(String),
    Offer(Offer),
    /// This many jobs wait ahead.
    Queued(u32),
    Granted(Grant),
    Status(PoolStatus),
    /// The running jobs have at most this grace period.
    Stopping(Duration),
}

/// All that a pool has, whether free or not.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Offer {
    /// Whether the pool runs in a Slurm allocation.
    pub(super) in_slurm: bool,
    /// Whether its daemons are a step of that allocation.
    pub(super) in_step: bool,
    pub(super) prefix: Option<PathBuf>,
    pub(super) topologies: Vec<Arc<Topology>>,
    pub(super) hosts: Vec<Offered>,
}

impl Offer {
    pub(super) fn inventory(&self, host: u32) -> Option<Inventory> {
        let host = self.hosts.get(host as usize)?;
        Some(Inventory::new(
            self.topologies.get(host.topology as usize)?.clone(),
            host.gpus.clone(),
        ))
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Offered {
    pub(super) name: String,
    pub(super) slots: u32,
    pub(super) topology: u32,
    pub(super) gpus: GpuGrant,
    /// Whether it is the master's host and has no daemon, so that a job's head starts the ranks.
    pub(super) home: bool,
    pub(super) lost: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Ask {
    pub(super) demand: Demand,
    pub(super) program: String,
    pub(super) ranks: u32,
    pub(super) grace: Duration,
    /// Whether the job can do without a head on this host.
    pub(super) may_go_direct: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Grant {
    pub(super) job: JobNumber,
    /// The job's share of each of its hosts, by node.
    pub(super) shares: Vec<HostShare>,
    /// The interfaces of the job's share of the master's host, or else of the first.
    pub(super) network: Network,
    /// Whether this connection now leads to the agent of the job's one host.
    pub(super) direct: bool,
}

/// What a job has of one host.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct HostShare {
    /// The entry of [`Demand::among`] that it stands for.
    pub(super) entry: u32,
    pub(super) host: u32,
    pub(super) slots: u32,
    pub(super) cpus: CpuSet,
    /// The positions of its GPUs among those that the pool has there.
    pub(super) gpus: Vec<u32>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum ToNode {
    Setup {
        node: Node,
        settings: Arc<Settings>,
        /// Whether the daemon has the variables of whoever started the pool, and not a login's.
        inherits: bool,
    },
    /// Gives the channel an agent, which is confined to these CPUs.
    Open(ChannelId, CpuSet),
    Data(ChannelId, ByteBuf),
    /// Ends the agent's link.
    Close(ChannelId),
    Ping,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum FromNode {
    /// What the survey found.
    Surveyed(NodeEvent),
    /// The bytes are whole frames.
    Data(ChannelId, ByteBuf),
    /// The agent and all that it started are gone. An abnormal end comes with its reason.
    Closed(ChannelId, Option<String>),
    /// The daemon ends, for this reason.
    Leaving(String),
    Ping,
}
