//! How a job ended.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::crash::Crash;
use crate::{Exit, RankId};

/// The end of a job.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// What went wrong, if anything did. Of several failures it is the likeliest cause.
    pub failure: Option<Failure>,
    /// The job's ranks, so that a rank is its own index, and then those of the jobs that it spawned.
    /// Empty if the job ended before it was launched.
    pub ranks: Vec<RankResult>,
    pub(crate) lost_ranks: bool,
    pub(crate) lost_hosts: Vec<String>,
    /// Whether the failure is a host that a Slurm step has gone on without.
    pub(crate) tolerated: bool,
}

impl Outcome {
    /// The end of a job that had no ranks.
    pub(crate) fn of(failure: Option<Failure>) -> Self {
        Self {
            failure,
            ranks: Vec::new(),
            lost_ranks: false,
            lost_hosts: Vec::new(),
            tolerated: false,
        }
    }

    /// Whether a host was lost before it had said that its ranks had ended, so that they may still run.
    pub fn has_lost_ranks(&self) -> bool {
        self.lost_ranks
    }

    /// The other hosts that were lost or could not be reached. A further run can leave them out,
    /// through [`Request::lost_hosts`](crate::binding::Request::lost_hosts).
    pub fn lost_hosts(&self) -> &[String] {
        &self.lost_hosts
    }

    /// The job's exit status.
    pub fn status(&self) -> u8 {
        self.failure.as_ref().map_or(0, Failure::status)
    }
}

/// What became of one rank.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RankResult {
    /// Which.
    pub id: RankId,
    /// Where it was placed.
    pub host: Arc<str>,
    /// `None` if it never started, or its host was lost.
    pub exit: Option<Exit>,
    /// Only with [`Job::report_usage`](crate::Job::report_usage).
    pub usage: Option<Box<Usage>>,
}

/// What a rank used, with the children that it waited for.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Usage {
    /// When it started, by its host's clock, as the time since 1970.
    pub started: Duration,
    /// How long it ran.
    pub elapsed: Duration,
    /// Its CPU time outside the kernel.
    pub user: Duration,
    /// Its CPU time inside the kernel.
    pub system: Duration,
    /// The most resident memory that one of its processes had, in bytes. The kernel starts this
    /// count at the few megabytes of the agent.
    pub peak_memory: u64,
}

impl Usage {
    pub(crate) fn new(elapsed: Duration, used: &libc::rusage) -> Self {
        let time = |time: libc::timeval| {
            Duration::from_secs(time.tv_sec as u64) + Duration::from_micros(time.tv_usec as u64)
        };
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self {
            started: now.saturating_sub(elapsed),
            elapsed,
            user: time(used.ru_utime),
            system: time(used.ru_stime),
            peak_memory: used.ru_maxrss as u64 * 1024,
        }
    }
}

/// Why a job could not start, or ended early. `Display` gives the report: one line that says what
/// happened, then indented details, with no final newline.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{report}")]
pub struct Failure {
    kind: FailureKind,
    status: u8,
    report: String,
    pub(crate) crash: Option<Box<(RankId, Crash)>>,
}

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FailureKind {
    /// The job cannot be run as described; nothing was started.
    Request,
    /// A host, or prun itself, failed.
    Host,
    /// A program could not be found or executed.
    Program,
    /// This rank failed or aborted the job.
    Rank(RankId),
    /// The job ran past its time limit.
    Timeout,
    /// The job's owner, or Slurm, stopped it.
    Stopped,
}

impl Failure {
    pub(crate) fn new(kind: FailureKind, status: u8, report: impl Into<String>) -> Self {
        Self {
            kind,
            status,
            report: report.into(),
            crash: None,
        }
    }

    pub(crate) fn request(report: impl fmt::Display) -> Self {
        Self::new(FailureKind::Request, 2, report.to_string())
    }

    pub(crate) fn host(report: impl Into<String>) -> Self {
        Self::new(FailureKind::Host, 125, report)
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> FailureKind {
        self.kind
    }

    /// The crash that the report describes, and its rank. That is as a rule the rank that has failed.
    pub fn crash(&self) -> Option<(RankId, &Crash)> {
        self.crash.as_deref().map(|(rank, crash)| (*rank, crash))
    }

    /// The exit status that stands for it: a rank's own, 128 plus a signal, 2 for a bad request,
    /// 124 for a timeout, 125 for a host, and 126 or 127 as in a shell.
    pub fn status(&self) -> u8 {
        self.status
    }
}
