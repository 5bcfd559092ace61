//! A standing pool: daemons that stay on the hosts, and fork a fresh agent for each job.
//!
//! ```text
//! prun ── socket ── master ── ssh or TCP ── node daemon ── agent ── ranks
//! ```
//!
//! The master deals out cores and carries bytes. A job keeps its own root and agents and their
//! protocol, so a pool replaces only the logins and the survey of the hosts. A job on one other
//! host needs no head here: that host's agent is its head.

mod address;
mod admission;
mod callers;
mod control;
mod founding;
mod hosts;
mod jobs;
mod lease;
mod ledger;
pub(crate) mod master;
mod messages;
pub(crate) mod node;
#[cfg(test)]
mod simulation;
mod status;

use std::path::PathBuf;

use prun_binding::HostList;

use crate::{Failure, Remote};
pub(crate) use lease::Lease;
pub use status::{PoolHost, PoolJob, PoolShare, PoolStatus};

const LONGEST_NAME: usize = 40;

/// The variables that hold a scheduler's job id, each with the start of that job's pool's name.
const ALLOCATIONS: [(&str, &str); 4] = [
    ("SLURM_JOB_ID", "slurm"),
    ("PBS_JOBID", "pbs"),
    ("LSB_JOBID", "lsf"),
    ("JOB_ID", "sge"),
];

/// The name of one of this user's pools on this host. The pool may or may not be running.
///
/// A pool keeps daemons on its hosts, so that jobs need no login or `srun`. Jobs side by side get
/// disjoint cores, and wait in order when the pool is full.
///
/// ```no_run
/// use prun::pool::{Pool, PoolOptions};
/// use prun::{Job, Program};
///
/// prun::run_agent_if_asked();
/// let pool = Pool::named("sweep")?;
/// let mut options = PoolOptions::default();
/// options.hosts = "n[1-4]".parse()?;
/// pool.start(&options)?;
///
/// let mut job = Job::of(Program::new("./simulate"), 2);
/// job.pool = Some(pool.clone());
/// let all: Result<Vec<_>, _> = (0..100).map(|_| job.start()).collect();
/// for running in all? {
///     assert_eq!(running.wait().status(), 0);
/// }
/// pool.stop()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pool {
    name: String,
}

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

impl Pool {
    /// The pool of this name: at most 40 letters, digits, `-`, `_` and `.`.
    pub fn named(name: &str) -> Result<Self, Failure> {
        if name.is_empty() || name.len() > LONGEST_NAME || !name.chars().all(is_name_char) {
            return Err(Failure::request(format!(
                "{name:?} cannot be the name of a pool; use 1 to {LONGEST_NAME} letters, digits, '-', '_' and '.'"
            )));
        }
        Ok(Self { name: name.into() })
    }

    /// The pool's name.
    pub fn name(&self) -> &str {
        &self.name
    }
}

/// Each allocation has a pool of its own, such as `slurm-1234`. Outside any it is `default`.
impl Default for Pool {
    fn default() -> Self {
        // Other software sets JOB_ID too.
        let counts = |kind: &str| kind != "sge" || std::env::var_os("PE_HOSTFILE").is_some();
        let of_allocation = ALLOCATIONS.iter().find_map(|&(variable, kind)| {
            let id = std::env::var(variable).ok()?;
            (!id.is_empty() && counts(kind)).then(|| format!("{kind}-{id}"))
        });
        let name = of_allocation.unwrap_or_else(|| "default".into());
        let tame = |c| if is_name_char(c) { c } else { '_' };
        Self {
            name: name.chars().map(tame).take(LONGEST_NAME).collect(),
        }
    }
}

fn is_name_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.')
}
