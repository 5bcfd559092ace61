//! How a job ended.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::words::signal_name;

/// The end of a job.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// The first thing that went wrong, if anything did.
    pub failure: Option<Failure>,
    /// How each rank ended; `None` for one that never started or whose host was lost.
    pub exits: Vec<Option<Exit>>,
}

impl Outcome {
    /// The job's exit status.
    pub fn status(&self) -> u8 {
        self.failure.as_ref().map_or(0, Failure::status)
    }
}

/// How a process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    /// It exited with this code.
    Code(u8),
    /// This signal killed it.
    Signal(u8),
}

impl Exit {
    /// The status as a shell shows it.
    pub fn status(self) -> u8 {
        match self {
            Self::Code(code) => code,
            Self::Signal(signal) => signal | 128,
        }
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Code(code) => write!(f, "exited with status {code}"),
            Self::Signal(signal) => write!(f, "was killed by {}", signal_name(signal.into())),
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
    Rank(u32),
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

    /// The exit status that stands for it: a rank's own, 128 plus a signal, 2 for a bad request,
    /// 124 for a timeout, 125 for a host, and 126 or 127 as in a shell.
    pub fn status(&self) -> u8 {
        self.status
    }
}
