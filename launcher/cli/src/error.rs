//! Why the command ends early.

use nix::errno::Errno;
use prun::binding::text::FileError;
use std::io;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// A message that is printed once, after the command's name, and the exit status that goes with it.
#[derive(Debug, thiserror::Error)]
#[error("{report}")]
pub struct Error {
    /// The exit status.
    pub status: u8,
    /// The message, which is empty where there is nothing to say.
    pub report: String,
}

impl Error {
    /// Makes an error with this exit status.
    pub fn new(status: u8, report: impl ToString) -> Self {
        let report = report.to_string();
        Self { status, report }
    }

    /// Reports a bad command line, file or setting.
    pub fn usage(report: impl ToString) -> Self {
        Self::new(2, report)
    }

    /// Reports a failure of prun itself, or of a host.
    pub fn own(report: impl ToString) -> Self {
        Self::new(125, report)
    }

    /// Reports a write that failed. A reader that has left, as `head` does, gets no message.
    pub(crate) fn writing(target: impl std::fmt::Display, error: &io::Error) -> Self {
        let (status, why) = match (error.kind(), error.raw_os_error()) {
            (io::ErrorKind::BrokenPipe, _) => return Self::new(128 + libc::SIGPIPE as u8, ""),
            (_, Some(errno)) => (125, Errno::from_raw(errno).desc().into()),
            (io::ErrorKind::TimedOut, None) => (124, error.to_string()),
            (_, None) => (125, error.to_string()),
        };
        Self::new(status, format!("cannot write to {target}: {why}"))
    }

    /// Adds an indented line.
    pub(crate) fn and(mut self, line: impl AsRef<str>) -> Self {
        self.report = format!("{}\n  {}", self.report, line.as_ref());
        self
    }
}

impl From<FileError> for Error {
    fn from(error: FileError) -> Self {
        Self::usage(error)
    }
}

impl From<prun::Failure> for Error {
    fn from(failure: prun::Failure) -> Self {
        Self::new(failure.status(), failure)
    }
}
