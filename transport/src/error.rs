//! What can go wrong.

use std::io;

use crate::{Rank, Status};

/// The result of a call into the transport.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The peer died, left the job, or cannot be reached.
    #[error("rank {rank} on {host} {cause}")]
    PeerLost {
        /// The peer.
        rank: Rank,
        /// Its host.
        host: String,
        /// What was seen, as the rest of a sentence.
        cause: String,
    },
    /// The message was longer than the buffer, which holds its beginning.
    #[error("rank {} sent {} bytes with tag {}, but the buffer holds {capacity}",
        status.source, status.len, status.tag.value)]
    Truncated {
        /// The message, with its full length.
        status: Status,
        /// The length of the buffer.
        capacity: usize,
    },
    /// The operation was cancelled before it took effect.
    #[error("the operation was cancelled")]
    Cancelled,
    /// The job has no such rank.
    #[error("there is no rank {rank} in a job of {size}")]
    NoSuchRank {
        /// The rank asked for.
        rank: Rank,
        /// The size of the job.
        size: usize,
    },
    /// A one-sided access was outside its region, misaligned, or to a region that is gone.
    #[error("access to the memory of rank {rank} was refused: {cause}")]
    Refused {
        /// The owner of the region.
        rank: Rank,
        /// What was wrong with the access.
        cause: String,
    },
    /// A setting has a value that cannot be used.
    #[error("{origin}: {problem}")]
    Setting {
        /// The variable or file, and the value.
        origin: String,
        /// What is wrong, and what would do.
        problem: String,
    },
    /// The rank could not join its job.
    #[error("cannot join the job: {0}")]
    Join(String),
    /// An argument cannot be used.
    #[error("{0}")]
    Invalid(String),
    /// The system refused a resource.
    #[error("cannot {action}: {cause}")]
    System {
        /// What was tried.
        action: String,
        /// The system's answer.
        cause: String,
    },
}

impl Error {
    pub(crate) fn system(action: impl Into<String>, cause: impl Into<io::Error>) -> Self {
        Error::System {
            action: action.into(),
            cause: explain(&cause.into()),
        }
    }
}

/// The system's message, with the way out where there is a usual one.
pub(crate) fn explain(error: &io::Error) -> String {
    match error.raw_os_error() {
        Some(libc::EMFILE) => format!("{error}; raise the limit with `ulimit -n`"),
        _ => error.to_string(),
    }
}
