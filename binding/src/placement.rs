//! Defines the result of placing a job: each rank's host and binding.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{CpuSet, Host, MemoryMode, Topology};

/// The host and the binding of every rank of a job.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Placement {
    /// The hosts, in the order of `Plan::hosts`. Some may have no rank.
    pub hosts: Vec<PlacedHost>,
    /// The ranks, in rank order.
    pub ranks: Vec<Rank>,
    /// MPI's universe size: the slots of all hosts named, and at least the number of ranks.
    pub total_slots: u32,
    /// The remarks for the user, of one line each.
    pub notes: Vec<String>,
}

/// One host of a [`Placement`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PlacedHost {
    /// The host's name and login.
    pub host: Host,
    /// The host's hardware.
    pub topology: Arc<Topology>,
    /// The host's ranks, in rising order. A rank's position here is its local rank.
    pub ranks: Vec<u32>,
    /// The number of slots that the host has.
    pub slots: u32,
    /// Whether ranks must share CPUs, so that they should yield while they wait.
    pub crowded: bool,
}

/// One rank of a [`Placement`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rank {
    /// The position of the rank's program in the request.
    pub app: u32,
    /// The position of the rank's host in [`Placement::hosts`].
    pub host: u32,
    /// The rank's position among the ranks of that host.
    pub local_rank: u32,
    /// The rank's binding. Ranks in equal places on equal hosts share one.
    pub binding: Arc<Binding>,
}

/// The CPUs, memory policy and variables to apply to a process before it starts.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Binding {
    /// The threads that the process may run on. Without any it is unbound.
    pub cpus: Option<CpuSet>,
    /// The memory policy. Without one the process keeps what it inherits.
    pub memory: Option<MemoryBinding>,
    /// The environment variables that name the process's GPUs and network cards.
    pub variables: Vec<(String, String)>,
}

/// The arguments of `set_mempolicy`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MemoryBinding {
    /// The way in which the nodes are used.
    pub mode: MemoryMode,
    /// The kernel's numbers of the NUMA nodes: at least one, and just one when preferred.
    pub nodes: Vec<u32>,
}

impl std::fmt::Display for MemoryBinding {
    /// Writes the policy as `/proc/self/numa_maps` does, such as `interleave:0-3`.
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

impl Placement {
    /// Says in a line where a rank may run, given the CPUs that the kernel allows it.
    pub fn describe_binding(&self, rank: usize, cpus: Option<&CpuSet>) -> String {
        let placed = &self.ranks[rank];
        let host = &self.hosts[placed.host as usize];
        let place = match (cpus, &placed.binding.cpus) {
            (None, _) => "is not bound".into(),
            (Some(cpus), None) => format!("is not bound: cpus {cpus}"),
            (Some(cpus), Some(_)) => {
                format!("is bound to cpus {cpus} ({})", host.topology.describe(cpus))
            }
        };
        format!("rank {rank} on {} {place}", host.host.name)
    }
}
