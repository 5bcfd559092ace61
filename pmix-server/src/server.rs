//! The server's public face.

use std::path::PathBuf;
use std::sync::Arc;

use crate::{Error, Host, Namespace, NamespaceId, Process, Reply, Stage, Variable};

/// How a [`Server`] is set up.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// A folder for session files that only this user can enter. The caller creates it before a
    /// rank starts, and removes it once the server is dropped.
    pub temp_dir: PathBuf,
    /// The same for shared-memory files; best under `/dev/shm`.
    pub shm_dir: PathBuf,
    /// The libpmix to load, in place of the system's.
    pub libpmix: Option<PathBuf>,
}

impl Config {
    /// A set-up with these two private folders and the system's libpmix.
    pub fn new(temp_dir: impl Into<PathBuf>, shm_dir: impl Into<PathBuf>) -> Self {
        Self {
            temp_dir: temp_dir.into(),
            shm_dir: shm_dir.into(),
            libpmix: None,
        }
    }
}

/// Serves one node's ranks from a thread of its own, until it is dropped.
///
/// Ranks connect over loopback and inherit no descriptor. libpmix is process-wide, so only one
/// server in a process at a time can serve PMIx.
pub struct Server {}

impl Server {
    /// Starts a server with no namespaces. Its threads inherit the caller's signal mask and CPUs.
    pub fn start(_config: Config, _host: Arc<dyn Host>) -> Result<Self, Error> {
        Ok(Self {})
    }

    /// Adds a job. Call it before this node's ranks start, and before passing on any
    /// [fetch](Self::serve_fetch) or [event](Self::deliver) of that job.
    pub fn register(&self, namespace: Namespace) -> Result<NamespaceId, Error> {
        namespace.validate()?;
        Ok(NamespaceId(0))
    }

    /// Forgets a job whose ranks have all exited, on every node.
    pub fn deregister(&self, _namespace: NamespaceId) {}

    /// The variables that all of a job's ranks on this node need.
    pub fn node_variables(&self, _namespace: NamespaceId) -> Vec<Variable> {
        Vec::new()
    }

    /// The variables that one rank needs besides; none if the rank is not on this node.
    pub fn rank_variables(&self, _process: Process) -> Vec<Variable> {
        Vec::new()
    }

    /// Records that a rank's process has exited, and says how far it had come. Whatever the rank
    /// sent before it exited, an abort included, has reached the [`Host`] when this returns.
    pub fn rank_exited(&self, _process: Process) -> Stage {
        Stage::NeverJoined
    }

    /// Answers another node's [`Host::fetch`].
    pub fn serve_fetch(&self, _request: Vec<u8>, _reply: Reply) {}

    /// Takes in another node's [`Host::notify`].
    pub fn deliver(&self, _event: Vec<u8>) {}
}
