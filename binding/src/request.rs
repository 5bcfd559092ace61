//! Defines what the user asks for, before anything is known about the hosts.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use crate::{
    BindTo, CpuList, CpuSet, DefaultSlots, Dialect, HostList, MapBy, MemoryPolicy, RankBy,
};

/// One of the programs that make up a job.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Program {
    /// The number of ranks, from `-n`. Without it the program fills the slots.
    pub count: Option<u32>,
    /// The hosts of the program's own `-H`.
    pub hosts: HostList,
    /// The hosts of the program's own `--hostfile`.
    pub hostfile: HostList,
}

impl Program {
    /// Returns a program of `count` ranks on the job's hosts.
    pub fn with_count(count: u32) -> Self {
        Self {
            count: Some(count),
            ..Self::default()
        }
    }
}

/// The user's options. Start from [`Request::default`], then call [`Request::plan`].
///
/// An empty [`HostList`] means that the option was not given.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Request {
    /// The programs, in rank order. An empty list stands for one program that fills the slots.
    pub programs: Vec<Program>,
    /// The hosts of `-H`, for programs that name none. Failing that, they use the first program's.
    pub hosts: HostList,
    /// The hosts of `--hostfile`, for programs that have none. `-H` picks hosts out of them.
    pub hostfile: HostList,
    /// The file of `--rankfile`.
    pub rankfile: Option<PathBuf>,
    /// The hosts that a scheduler granted. No rank goes outside them. Their slots are a limit,
    /// unless the list was made by [`HostList::with_granted_cpus`].
    pub allocation: HostList,
    /// The fewest and the most hosts to use, from `--nnodes`. The first of a list are taken.
    pub host_count: Option<RangeInclusive<u32>>,
    /// Hosts that have failed, and are left out of every list.
    pub lost_hosts: Vec<String>,
    /// The slots of a host that would otherwise have one for each CPU, from `--default-slots`.
    pub default_slots: Option<DefaultSlots>,
    /// The name of this machine, which is the host when none is named. Empty means `localhost`.
    pub local_host: String,
    /// Whether `--nolocal` keeps ranks off this machine.
    pub no_local: bool,
    /// The launcher whose defaults and order to use.
    pub dialect: Dialect,
    /// The mapping policy of `--map-by`.
    pub map_by: MapBy,
    /// The ranking order of `--rank-by`.
    pub rank_by: Option<RankBy>,
    /// The binding policy of `--bind-to`.
    pub bind_to: Option<BindTo>,
    /// The policy for the ranks' memory.
    pub memory: Option<MemoryPolicy>,
    /// The value of `-N`, `-ppn` or `--npernode`.
    pub ranks_per_host: Option<u32>,
    /// Whether that count has the meaning of hydra's `-ppn`. It then replaces the hosts' slots, and
    /// a job with more ranks goes round the hosts again.
    pub hosts_take_turns: bool,
    /// The value of `--cpus-per-rank`, which means the same as `PE=n`.
    pub cpus_per_rank: Option<u32>,
    /// The value of PALS's `--depth`: the hardware threads of each rank, or the number of objects
    /// that it is bound to.
    pub depth: Option<u32>,
    /// The hardware threads of `--exclude-cpus`, by the kernel's numbers.
    pub excluded_cpus: CpuSet,
    /// The CPUs of `--cpu-list` or `--cpu-set`.
    pub cpu_list: Option<CpuList>,
    /// The choice between `--oversubscribe` (true) and `--nooversubscribe` (false).
    pub oversubscribe: Option<bool>,
    /// Whether `--use-hwthread-cpus` makes each hardware thread count as a CPU.
    pub hwthreads: bool,
    /// The value of `--gpus-per-rank`.
    pub gpus_per_rank: Option<u32>,
    /// Whether `--nearest-nic` gives each rank the network card nearest to it.
    pub nearest_nic: bool,
    /// The variables that the user set with `-x`. Placement leaves them alone.
    pub fixed_variables: Vec<String>,
    /// The text that messages put before `map-by` and `bind-to`, as `prun-` in `--prun-map-by`.
    pub option_prefix: &'static str,
}
