//! Why a collective failed.

use std::fmt;

/// The result of anything in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The class of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The call was refused before it began; the team is still usable.
    Argument,
    /// A setting is malformed, or differs between ranks.
    Setting,
    /// A member died, left or cannot be reached.
    MemberLost,
    /// Members disagree about the collective, its count, root, type or operation.
    Mismatch,
    /// `PRUN_COLL_TIMEOUT` passed without progress.
    Timeout,
    /// The GPU driver refused a copy.
    Device,
    /// Anything else that went wrong, here or on another member.
    Other,
}

/// A failure. Unless its kind is [`ErrorKind::Argument`], every later collective on the team
/// fails in the same way; [`Team::subset`](crate::Team::subset) can make a new team of the rest.
#[derive(Clone)]
pub struct Error(Box<(ErrorKind, Vec<usize>, String)>);

impl Error {
    #[cold]
    pub(crate) fn new(kind: ErrorKind, ranks: Vec<usize>, message: impl Into<String>) -> Self {
        Self(Box::new((kind, ranks, message.into())))
    }

    pub(crate) fn argument(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Argument, Vec::new(), message)
    }

    pub(crate) fn setting(message: impl ToString) -> Self {
        Self::new(ErrorKind::Setting, Vec::new(), message.to_string())
    }

    pub(crate) fn other(message: impl ToString) -> Self {
        Self::new(ErrorKind::Other, Vec::new(), message.to_string())
    }

    /// Its class.
    pub fn kind(&self) -> ErrorKind {
        self.0.0
    }

    /// The members that are lost, absent or in disagreement, by their ranks in the team.
    pub fn ranks(&self) -> &[usize] {
        &self.0.1
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.2)
    }
}

// A `main` that returns this error prints it with `Debug`.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.2)
    }
}

impl std::error::Error for Error {}

impl From<prun_transport::Error> for Error {
    fn from(error: prun_transport::Error) -> Self {
        match error {
            prun_transport::Error::Setting { .. } => Self::setting(error),
            _ => Self::other(error),
        }
    }
}

/// "rank 3", or "ranks 0-2, 5".
pub(crate) fn name_ranks(ranks: &[usize]) -> String {
    let run = |run: &[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    let runs: Vec<_> = ranks.chunk_by(|a, b| a + 1 == *b).map(run).collect();
    let more = if runs.len() > 16 { " and more" } else { "" };
    let plural = if ranks.len() == 1 { "" } else { "s" };
    format!(
        "rank{plural} {}{more}",
        runs[..runs.len().min(16)].join(", ")
    )
}
