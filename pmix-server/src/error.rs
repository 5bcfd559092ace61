//! Defines the crate's errors.

/// Says why a server could not start or take a namespace.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The description of a namespace contradicts itself or exceeds a limit.
    #[error("invalid job description: {0}")]
    Invalid(String),
    /// A system call failed.
    #[error("cannot {action}: {source}")]
    Io {
        /// The action that failed.
        action: &'static str,
        /// The system's error.
        source: std::io::Error,
    },
    /// libpmix is missing or too old.
    #[error("this program needs PMIx, but {0}")]
    Libpmix(#[from] LibpmixError),
    /// libpmix refused the call for an action (the first field), for a reason (the second).
    #[error("libpmix could not {0}: {1}")]
    PmixCall(&'static str, String),
    /// Another server of this process has started libpmix.
    #[error("libpmix has already been started in this process")]
    PmixStarted,
    /// libpmix listens at an address that other hosts could reach.
    #[error("libpmix does not listen on 127.0.0.1; check the PMIX_MCA_ptl settings")]
    PmixAddress,
    /// A folder for libpmix's session files could not be made.
    #[error("cannot create the directory {0}: {1}; make room there, or set another TMPDIR")]
    Folder(std::path::PathBuf, std::io::Error),
}

impl Error {
    pub(crate) fn io(action: &'static str) -> impl FnOnce(std::io::Error) -> Self {
        move |source| Self::Io { action, source }
    }
}

/// Says why a libpmix cannot serve. It is shown as its cause and then the remedy.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}; {}", self.cause(), Self::REMEDY)]
pub enum LibpmixError {
    /// The dynamic loader refused it, with this message.
    NotLoaded(String),
    /// It has this version, or lacks the function that this message names.
    TooOld(String),
}

impl LibpmixError {
    /// The remedy for either cause.
    pub const REMEDY: &str = "install libpmix 4.2 or later (Debian, Ubuntu: libpmix2 or \
        libpmix2t64; RHEL, Fedora: pmix), or add its directory to LD_LIBRARY_PATH";

    /// Returns the message without the remedy.
    pub fn cause(&self) -> String {
        match self {
            Self::NotLoaded(detail) => format!("libpmix cannot be loaded ({detail})"),
            Self::TooOld(detail) => format!("libpmix is too old ({detail})"),
        }
    }
}
