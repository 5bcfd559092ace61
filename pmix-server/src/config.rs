//! Names the folders and the libpmix that a server uses.

use std::path::PathBuf;

use crate::Tool;

/// The settings of a [`Server`](crate::Server).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// A folder for session files that only this user can enter. If it is missing, the server makes
    /// it when the first rank needs it, so nobody else must know its name. The caller removes it
    /// once the server is dropped.
    pub temp_dir: PathBuf,
    /// An equally private folder for shared-memory files, best under `/dev/shm`. The caller makes and
    /// removes it.
    pub shm_dir: PathBuf,
    /// The libpmix to load. By default it is the ranks' own, or the system's if that cannot serve.
    pub libpmix: Option<PathBuf>,
    /// Makes this a server for one tool in place of ranks. Its jobs' ranks are served elsewhere, and
    /// [`Host::processes`](crate::Host::processes) lists them.
    pub tool: Option<Tool>,
}

impl Config {
    /// Makes settings with these two private folders and the default libpmix.
    pub fn new(temp_dir: impl Into<PathBuf>, shm_dir: impl Into<PathBuf>) -> Self {
        Self {
            temp_dir: temp_dir.into(),
            shm_dir: shm_dir.into(),
            libpmix: None,
            tool: None,
        }
    }
}
