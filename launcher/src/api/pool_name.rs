//! The name by which a job finds its pool.

use crate::Failure;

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
    pub(crate) name: String,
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
