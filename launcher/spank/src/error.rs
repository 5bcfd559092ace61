//! What keeps the plugin from serving a step.

use std::ffi::OsString;
use std::path::PathBuf;
use std::{fmt, io};

use crate::sys::reason;

pub(crate) enum Error {
    /// plugstack.conf has this argument, which the plugin does not take.
    BadArgument(OsString),
    NoAgentPath,
    NotRunnable(PathBuf, io::Error),
    /// The first field says what could not be done.
    Io(String, io::Error),
    AgentSilent(PathBuf),
    AgentEnded(PathBuf),
    VariableRefused(OsString),
    /// The agent cannot reach the root, and has sent this reason.
    CutOff(OsString),
    Panic,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::BadArgument(word) => write!(
                f,
                "plugstack.conf gives the plugin {word:?}; it takes default, agent=/FULL/PATH, ports=FIRST-LAST and timeout=SECONDS"
            ),
            Self::NoAgentPath => f.write_str(
                "the plugin cannot find its own directory; name prun with agent= in plugstack.conf",
            ),
            Self::NotRunnable(path, error) => write!(
                f,
                "cannot run the daemon {}: {}; install prun there, or name it with agent= in plugstack.conf",
                path.display(),
                reason(error)
            ),
            Self::Io(what, error) => write!(f, "cannot {what}: {}", reason(error)),
            Self::AgentSilent(path) => write!(f, "the daemon {} does not answer", path.display()),
            Self::AgentEnded(path) => write!(
                f,
                "the daemon {} ended before the tasks started",
                path.display()
            ),
            Self::VariableRefused(name) => write!(f, "Slurm refused to set {}", name.display()),
            Self::CutOff(why) => write!(f, "{}", why.display()),
            Self::Panic => f.write_str("the plugin failed"),
        }
    }
}
