//! Checks hosts for what would make jobs fail or crawl.

// `collect` reaches the hosts and asks their agents, and `checks` judges the answers.
mod checks;
mod collect;

use crate::spec::{Goal, Spec};
use crate::{Failure, Job};

/// No tree of agents is deeper than this.
const LEVELS: u32 = 4;
const MARGIN: std::time::Duration = std::time::Duration::from_secs(20);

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
    let mut job = job.clone();
    // The head must be the very binary that other hosts are to run, and so no fork of this process.
    (job.pool, job.owns_process) = (None, false);
    // Agents have their own deadlines, and the head tries again what those below could not.
    job.timeout = Some((job.remote.start_timeout.saturating_mul(LEVELS)).saturating_add(MARGIN));
    let spec = Spec::resolve(&job, Goal::Check)?;
    Ok(checks::evaluate(&spec, &collect::all(&spec)?))
}
