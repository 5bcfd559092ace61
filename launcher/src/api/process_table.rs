//! The processes that a job has started, as debuggers want them listed.

use std::ffi::OsStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::Exit;

/// The process that was started for a rank. Under a wrapper script it is the script's.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RankProcess {
    /// The rank in its job.
    pub rank: u32,
    /// The rank's host.
    pub host: Arc<str>,
    /// The process id on that host.
    pub pid: u32,
    /// The path of the program on that host.
    pub executable: Arc<OsStr>,
    /// How it ended, if it has.
    pub exit: Option<Exit>,
}
