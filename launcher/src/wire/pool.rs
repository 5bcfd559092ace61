//! What a job's root and agents know of its pool, and how they call the pool's master.

use std::sync::Arc;
use std::time::Duration;

use prun_binding::{CpuSet, Inventory};
use serde::{Deserialize, Serialize};

use super::invocation::Mode;
use super::node_event::Network;
use super::{Node, PROTOCOL};

/// A job's number in its pool.
pub(crate) type JobNumber = u64;

/// How long a caller waits for an answer that the master has at hand. Thousands may call at once.
pub(crate) const MASTER_TIMEOUT: Duration = Duration::from_secs(30);

/// What an agent starts on other hosts.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) enum Route {
    /// It starts agents, by a login or with srun.
    #[default]
    Agents,
    /// It starts a pool's daemons, in the same way.
    Daemons,
    /// It asks a pool for agents.
    Pool(Arc<Ticket>),
}

impl Route {
    /// What follows the mode on the command line of what is started.
    pub(crate) fn argument(&self) -> Option<&'static str> {
        matches!(self, Self::Daemons).then_some(Mode::POOL)
    }

    pub(crate) fn ticket(&self) -> Option<&Ticket> {
        match self {
            Self::Pool(ticket) => Some(ticket),
            Self::Agents | Self::Daemons => None,
        }
    }

    /// Whether the job's one host is another, whose agent is its head.
    pub(crate) fn is_direct(&self) -> bool {
        self.ticket().is_some_and(|ticket| ticket.direct)
    }
}

/// A host's hardware and network.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct HostFacts {
    pub(crate) inventory: Inventory,
    pub(crate) network: Network,
}

impl HostFacts {
    /// What a job that has these CPUs would have found.
    pub(crate) fn only(mut self, cpus: &CpuSet) -> Option<Self> {
        self.inventory.topology = Arc::new(self.inventory.topology.restrict(cpus).ok()?);
        Some(self)
    }
}

/// What a pool has granted to a job.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Ticket {
    pub(crate) pool: String,
    pub(crate) job: JobNumber,
    /// Whether the job has cores on this host, on which its head starts the ranks.
    pub(crate) home: bool,
    /// The job's part of that host, or else of its first.
    pub(crate) known: HostFacts,
    /// Each node's GPUs, if the job asked for any.
    pub(crate) gpus: Vec<Vec<u32>>,
    /// Whether the root's connection to the master has become its link to the head.
    pub(crate) direct: bool,
}

impl Ticket {
    /// A node's hardware with the job's GPUs alone. Without `found`, the node is the ticket's own.
    pub(crate) fn narrow(&self, node: Node, found: Option<HostFacts>) -> HostFacts {
        let mut known = found.unwrap_or_else(|| self.known.clone());
        if let Some(gpus) = self.gpus.get(node as usize) {
            known.inventory.keep_gpus(gpus);
        }
        known
    }
}

/// What a new pool's master is told besides the hosts to reach.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct PoolSetup {
    pub(crate) name: String,
    /// Every host's name, by node.
    pub(crate) hosts: Vec<String>,
    pub(crate) in_slurm: bool,
}

/// What a caller says first. It has one size in all versions, since other protocols follow it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Hello {
    /// The master answers with what the pool has, and the caller then asks for its share.
    Job,
    /// A job's head wants the agent of this node of the job. For the head's own node there is none,
    /// and the connection only keeps the cores.
    Channel(JobNumber, Node),
    Status,
    /// The connection closes when the pool has ended.
    Stop,
}

impl Hello {
    pub(crate) const SIZE: usize = 64;

    pub(crate) fn to_bytes(self) -> Vec<u8> {
        let mut bytes = postcard::to_stdvec(&(PROTOCOL, self)).unwrap_or_default();
        bytes.resize(Self::SIZE, 0);
        bytes
    }

    /// Gives `None` if the caller is of another version.
    pub(crate) fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (protocol, hello) = postcard::from_bytes::<(&str, Self)>(bytes).ok()?;
        (protocol == PROTOCOL).then_some(hello)
    }
}
