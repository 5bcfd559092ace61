//! Checks hosts for what would make jobs fail or crawl.

// `visit` reaches the hosts and asks, `host` answers on each, and `checks` judges the answers.
mod checks;
mod command;
pub(crate) mod host;
pub(crate) mod messages;
pub(crate) mod program;
mod visit;

use crate::spec::{Goal, Spec};
use crate::{Failure, Job, Program};

/// What `prun --version` says.
const PRUN: &str = concat!("prun ", env!("CARGO_PKG_VERSION"));
/// Names the libpmix that a job loads in place of the system's.
const LIBPMIX: &str = "PRUN_LIBPMIX";

/// What one check says of some hosts.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Finding {
    /// The check's name, such as `login`.
    pub check: &'static str,
    /// How much it matters.
    pub level: Level,
    /// The hosts of which it holds, in the job's order.
    pub hosts: Vec<String>,
    /// What was found.
    pub text: String,
    /// How to mend it; for every level but [`Level::Ok`].
    pub remedy: Option<String>,
}

/// How much a finding matters. `Display` names it in a word.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Level {
    /// All is well.
    Ok,
    /// Jobs are not harmed.
    Note,
    /// Some jobs will fail or be slow.
    Warning,
    /// Jobs will fail.
    Problem,
}

impl std::fmt::Display for Level {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::Ok => "ok",
            Self::Note => "note",
            Self::Warning => "warning",
            Self::Problem => "problem",
        })
    }
}

/// Reaches the job's hosts as the job would without a pool, and checks each. The first program, if
/// there is one, is looked at but not run. A host that cannot be reached is one more finding.
pub fn examine(job: &Job) -> Result<Vec<Finding>, Failure> {
    let (mut job, has_program) = (job.clone(), !job.programs.is_empty());
    if !has_program {
        job.programs.push(Program::default());
    }
    job.pool = None;
    // An agent is silent while it examines its host. A longer silence is a finding.
    job.remote.liveness = 2 * host::PATIENCE;
    let spec = Spec::resolve(&job, Goal::Plan)?;
    let visits = visit::all(&spec, has_program)?;
    Ok(checks::judge(&spec, &visits))
}
