//! What the user asks for, before anything is known about the hosts.

use std::path::PathBuf;

use crate::{BindTo, CpuList, Dialect, HostList, MapBy, MemoryPolicy, RankBy};

/// One of the programs that make up a job.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Program {
    /// `-n`. Without it the program fills the slots.
    pub count: Option<u32>,
    /// Its own `-H`.
    pub hosts: HostList,
    /// Its own `--hostfile`.
    pub hostfile: HostList,
}

impl Program {
    /// A program of `count` ranks on the job's hosts.
    pub fn with_count(count: u32) -> Self {
        Self {
            count: Some(count),
            ..Self::default()
        }
    }
}

/// What the user asks for. Start from [`Request::default`], then call [`Request::plan`].
///
/// An empty [`HostList`] means that the option was not given.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Request {
    /// The programs, in rank order. None at all stands for one that fills the slots.
    pub programs: Vec<Program>,
    /// `-H`, for programs that name no hosts. Failing that, they use the first program's.
    pub hosts: HostList,
    /// `--hostfile`, for programs that have none. `-H` picks hosts out of it.
    pub hostfile: HostList,
    /// `--rankfile`.
    pub rankfile: Option<PathBuf>,
    /// What a scheduler granted. No rank goes outside it.
    pub allocation: HostList,
    /// The name of this machine, which is the host when none is named. Empty means `localhost`.
    pub local_host: String,
    /// `--nolocal`: keep ranks off this machine.
    pub no_local: bool,
    /// Whose defaults and order to use.
    pub dialect: Dialect,
    /// `--map-by`.
    pub map_by: MapBy,
    /// `--rank-by`.
    pub rank_by: Option<RankBy>,
    /// `--bind-to`.
    pub bind_to: Option<BindTo>,
    /// Where the ranks' memory comes from.
    pub memory: Option<MemoryPolicy>,
    /// `-N`, `-ppn`, `--npernode`.
    pub ranks_per_host: Option<u32>,
    /// `--cpus-per-rank`, the same as `PE=n`.
    pub cpus_per_rank: Option<u32>,
    /// `--cpu-list`, `--cpu-set`.
    pub cpu_list: Option<CpuList>,
    /// `--oversubscribe` (true) or `--nooversubscribe` (false).
    pub oversubscribe: Option<bool>,
    /// `--use-hwthread-cpus`.
    pub hwthreads: bool,
    /// `--gpus-per-rank`.
    pub gpus_per_rank: Option<u32>,
    /// `--nearest-nic`.
    pub nearest_nic: bool,
    /// The variables that the user set with `-x`. Placement leaves them alone.
    pub fixed_variables: Vec<String>,
    /// What messages put before `map-by` and `bind-to`, such as `prun-` for `--prun-map-by`.
    pub option_prefix: &'static str,
}
