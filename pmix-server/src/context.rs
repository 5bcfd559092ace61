//! Holds what the callers' threads, the server's thread and libpmix's thread share.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use crate::abort_pause::AbortPause;
use crate::collectives::Collective;
use crate::job::Jobs;
use crate::queue::Sender;
use crate::{Config, Host};

pub(crate) struct Context {
    pub(crate) config: Config,
    pub(crate) host: Arc<dyn Host>,
    pub(crate) jobs: Jobs,
    /// The queue for collectives that all of this node's members have entered.
    pub(crate) collectives: Sender<Collective>,
    pub(crate) abort_pause: Arc<AbortPause>,
    /// The URI at which the attached tool has called.
    pub(crate) tool_uri: OnceLock<String>,
    topology: OnceLock<Option<String>>,
    topology_file: OnceLock<Option<PathBuf>>,
}

impl Context {
    pub(crate) fn new(
        config: Config,
        host: Arc<dyn Host>,
        collectives: Sender<Collective>,
    ) -> Self {
        Self {
            config,
            host,
            jobs: Jobs::default(),
            collectives,
            abort_pause: Arc::default(),
            tool_uri: OnceLock::new(),
            topology: OnceLock::new(),
            topology_file: OnceLock::new(),
        }
    }

    pub(crate) fn topology(&self) -> Option<&str> {
        self.topology
            .get_or_init(|| self.host.topology_xml())
            .as_deref()
    }

    pub(crate) fn topology_file(&self) -> Option<PathBuf> {
        let write = || {
            let folder = Some(&self.config.shm_dir).filter(|it| self.host.ranks_see(it))?;
            let path = folder.join("topology.xml");
            std::fs::write(&path, self.topology()?).ok()?;
            Some(path)
        };
        self.topology_file.get_or_init(write).clone()
    }
}
