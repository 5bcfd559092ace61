//! Why the command ends early.

use nix::errno::Errno;
use prun::binding::text::FileError;

pub(crate) type Result<T> = std::result::Result<T, Error>;

/// A report, printed once after `prun: `, and the exit status that goes with it.
#[derive(Debug)]
pub(crate) struct Error {
    pub(crate) status: u8,
    /// Empty where there is nothing to say.
    pub(crate) report: String,
}

impl Error {
    /// A bad command line or file.
    pub(crate) fn usage(report: impl Into<String>) -> Self {
        Self {
            status: 2,
            report: report.into(),
        }
    }

    /// A failure of prun itself.
    pub(crate) fn own(report: impl Into<String>) -> Self {
        Self {
            status: 125,
            report: report.into(),
        }
    }

    /// A write that failed. A reader that has left, as `head` does, is worth no message.
    pub(crate) fn writing(target: impl std::fmt::Display, error: &std::io::Error) -> Self {
        match error.kind() {
            std::io::ErrorKind::BrokenPipe => Self {
                status: 128 + libc::SIGPIPE as u8,
                report: String::new(),
            },
            std::io::ErrorKind::TimedOut if error.raw_os_error().is_none() => Self {
                status: 124,
                report: format!("cannot write to {target}: {error}"),
            },
            _ => Self::own(match error.raw_os_error().map(Errno::from_raw) {
                Some(errno) => format!("cannot write to {target}: {}", errno.desc()),
                None => format!("cannot write to {target}: {error}"),
            }),
        }
    }

    /// Adds an indented line.
    pub(crate) fn and(mut self, line: impl AsRef<str>) -> Self {
        self.report = format!("{}\n  {}", self.report, line.as_ref());
        self
    }
}

impl From<FileError> for Error {
    fn from(error: FileError) -> Self {
        Self::usage(error.to_string())
    }
}

impl From<prun::Failure> for Error {
    fn from(failure: prun::Failure) -> Self {
        Self {
            status: failure.status(),
            report: failure.to_string(),
        }
    }
}
