//! The crate's error type.

/// Why a server could not start or take a namespace.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The description of a namespace contradicts itself or exceeds a limit.
    #[error("invalid job description: {0}")]
    Invalid(String),
    /// A system call failed.
    #[error("cannot {action}: {source}")]
    Io {
        /// What was being done.
        action: &'static str,
        /// What the system said.
        source: std::io::Error,
    },
    /// libpmix is missing, too old, or refused a call.
    #[error("{0}")]
    Pmix(String),
}

impl Error {
    pub(crate) fn io(action: &'static str) -> impl FnOnce(std::io::Error) -> Self {
        move |source| Self::Io { action, source }
    }
}
