//! What the callers' threads, the server's thread and libpmix's thread share.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock};

use crate::job::Jobs;
use crate::{Config, Host, NamespaceId, Reply, lock, pmix};

/// Work for the server's thread.
pub(crate) enum Command {
    /// The host answered a PMI barrier.
    PmiFence(NamespaceId, Option<Vec<u8>>),
    Pmix(pmix::Command),
    Stop,
}

pub(crate) struct Context {
    pub(crate) config: Config,
    pub(crate) host: Arc<dyn Host>,
    pub(crate) jobs: Jobs,
    /// `None` once the server has stopped.
    commands: Mutex<Option<Vec<Command>>>,
    waker: mio::Waker,
    topology: OnceLock<Option<String>>,
    topology_file: OnceLock<Option<PathBuf>>,
}

impl Context {
    pub(crate) fn new(config: Config, host: Arc<dyn Host>, waker: mio::Waker) -> Self {
        Self {
            config,
            host,
            jobs: Jobs::default(),
            commands: Mutex::new(Some(Vec::new())),
            waker,
            topology: OnceLock::new(),
            topology_file: OnceLock::new(),
        }
    }

    /// Hands `command` to the server's thread, or drops it if that has stopped.
    pub(crate) fn post(&self, command: Command) {
        if let Some(commands) = lock(&self.commands).as_mut() {
            commands.push(command);
            // Writing to an open eventfd does not fail.
            let _ = self.waker.wake();
        }
    }

    pub(crate) fn take_commands(&self) -> Vec<Command> {
        lock(&self.commands)
            .as_mut()
            .map(std::mem::take)
            .unwrap_or_default()
    }

    pub(crate) fn refuse_commands(&self) {
        // Dropping a command may fail a reply, which may post: so not under the lock.
        let left = lock(&self.commands).take();
        drop(left);
    }

    /// A reply that becomes a command. It does not keep the server alive.
    pub(crate) fn reply(
        self: &Arc<Self>,
        command: impl FnOnce(Option<Vec<u8>>) -> Command + Send + 'static,
    ) -> Reply {
        let context = Arc::downgrade(self);
        Reply::new(move |data| {
            if let Some(context) = context.upgrade() {
                context.post(command(data));
            }
        })
    }

    pub(crate) fn topology(&self) -> Option<&str> {
        self.topology
            .get_or_init(|| self.host.topology_xml())
            .as_deref()
    }

    pub(crate) fn topology_file(&self) -> Option<PathBuf> {
        let write = || {
            let path = self.config.shm_dir.join("topology.xml");
            std::fs::write(&path, self.topology()?).ok()?;
            Some(path)
        };
        self.topology_file.get_or_init(write).clone()
    }
}
