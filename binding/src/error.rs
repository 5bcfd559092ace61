//! Defines the errors of this crate.

use crate::text::FileError;

/// The result of this crate's functions.
pub type Result<T> = std::result::Result<T, Error>;

/// The reason why a request was refused. All but [`Error::Hardware`] are the user's to put right.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file cannot be read, or one of its lines is wrong.
    #[error(transparent)]
    File(#[from] FileError),

    /// A value is malformed or beyond a limit, or two options contradict each other.
    #[error("{0}")]
    Invalid(String),

    /// The request makes sense, but these hosts cannot meet it.
    #[error("{asked}, but {found}; {remedy}")]
    #[non_exhaustive]
    Unmet {
        /// The part of the request that cannot be met.
        asked: String,
        /// The resources that the hosts have.
        found: String,
        /// The option that would make the request fit.
        remedy: String,
    },

    /// This machine's topology cannot be read.
    #[error("cannot read this machine's topology: {0}")]
    Hardware(String),
}

impl Error {
    pub(crate) fn unmet(
        asked: impl Into<String>,
        found: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Self {
        Self::Unmet {
            asked: asked.into(),
            found: found.into(),
            remedy: remedy.into(),
        }
    }
}
