//! Where every rank runs.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{CpuSet, Host, MemoryMode, Topology};

/// Where every rank of a job runs.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Placement {
    /// The hosts, in the order of `Plan::hosts`. Some may have no rank.
    pub hosts: Vec<PlacedHost>,
    /// The ranks, in rank order.
    pub ranks: Vec<Rank>,
    /// MPI's universe size: the slots of all hosts named, and at least the number of ranks.
    pub total_slots: u32,
    /// What the user should be told, a line each.
    pub notes: Vec<String>,
}

/// One host of a [`Placement`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PlacedHost {
    /// Its name and login.
    pub host: Host,
    /// Its hardware.
    pub topology: Arc<Topology>,
    /// The ranks on it, in rising order. A rank's position here is its local rank.
    pub ranks: Vec<u32>,
    /// The slots that it has.
    pub slots: u32,
    /// Whether ranks must share CPUs, so that they should yield while they wait.
    pub crowded: bool,
}

/// One rank of a [`Placement`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rank {
    /// Its program's position in the request.
    pub app: u32,
    /// Its host's position in [`Placement::hosts`].
    pub host: u32,
    /// Its position among the ranks of that host.
    pub local_rank: u32,
    /// What it is bound to. Ranks in equal places on equal hosts share one.
    pub binding: Arc<Binding>,
}

/// What to apply to a process before it starts.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Binding {
    /// The threads that it may run on. Without any it is unbound.
    pub cpus: Option<CpuSet>,
    /// Its memory policy. Without one it keeps what it inherits.
    pub memory: Option<MemoryBinding>,
    /// The environment variables that name its GPUs and network cards.
    pub variables: Vec<(String, String)>,
}

/// The arguments of `set_mempolicy`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MemoryBinding {
    /// How the nodes are used.
    pub mode: MemoryMode,
    /// The kernel's numbers of the NUMA nodes: at least one, and just one when preferred.
    pub nodes: Vec<u32>,
}

impl std::fmt::Display for MemoryBinding {
    /// As `/proc/self/numa_maps` writes it, such as `interleave:0-3`.
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mode = match self.mode {
            MemoryMode::Bind => "bind",
            MemoryMode::Interleave => "interleave",
            MemoryMode::Preferred => "prefer",
        };
        let nodes: CpuSet = self.nodes.iter().copied().collect();
        write!(f, "{mode}:{nodes}")
    }
}
