//! What the callers' threads, the server's thread and libpmix's thread share.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock};

use crate::collectives::{Collective, Gathered, Ticket};
use crate::job::Jobs;
use crate::{Answer, Config, Host, NamespaceId, Notice, Reply, lock, pmix};

/// Work for the server's thread.
pub(crate) enum Command {
    /// This node's members are all in a collective.
    Enter(Collective),
    /// The host answered a fence.
    Fenced(Ticket, Option<Vec<u8>>),
    Announce(Notice),
    PmiBarrier(NamespaceId, Option<Gathered>),
    /// The host answered the PMI request with this number.
    PmiAnswer(NamespaceId, u64, Option<Answer>),
    Pmix(pmix::Command),
    Stop,
}

pub(crate) struct Context {
    pub(crate) config: Config,
    pub(crate) host: Arc<dyn Host>,
    pub(crate) jobs: Jobs,
    /// The members of the PMIx groups that ranks of this node are in, by name.
    pub(crate) groups: Mutex<BTreeMap<Vec<u8>, Vec<pmix::Proc>>>,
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
            groups: Mutex::default(),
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
    pub(crate) fn reply<T>(
        self: &Arc<Self>,
        command: impl FnOnce(Option<T>) -> Command + Send + 'static,
    ) -> Reply<T> {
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
