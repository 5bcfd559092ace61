//! What a job's root and head know of its pool.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::unistd::Pid;
use prun_binding::{CpuSet, Inventory};
use serde::{Deserialize, Serialize};

use super::address;
use super::messages::{Hello, JobNumber};
use crate::agent::Mode;
use crate::remote::{Connection, Parent};
use crate::sys::poll::Wait;
use crate::sys::spawn::Mask;
use crate::wire::link::Link;
use crate::wire::news::{Network, News, Step};
use crate::wire::{Down, Node, Start};

/// What is said of a connection to the master that closes without a reason.
const ENDED: &str = "its pool has ended";

/// What an agent starts on other hosts.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) enum Route {
    /// Agents, by a login or srun.
    #[default]
    Agents,
    /// A pool's daemons, in the same way.
    Daemons,
    /// Agents, through a pool.
    Pool(Arc<Ticket>),
}

impl Route {
    /// What follows the mode on the command line of what is started.
    pub(crate) fn argument(&self) -> Option<&'static str> {
        matches!(self, Self::Daemons).then_some(Mode::POOL)
    }

    pub(crate) fn ticket(&self) -> Option<&Ticket> {
        match self {
            Self::Pool(ticket) => Some(ticket),
            Self::Agents | Self::Daemons => None,
        }
    }

    /// Whether the job's one host is another, whose agent is its head.
    pub(crate) fn is_direct(&self) -> bool {
        self.ticket().is_some_and(|ticket| ticket.link.is_some())
    }

    /// The root's link to that head.
    pub(crate) fn direct_link(&self) -> Option<io::Result<Connection>> {
        let link = self.ticket()?.link.as_ref()?;
        Some(link.try_clone().and_then(connection))
    }
}

/// What a survey of a host has found.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Known {
    pub(crate) inventory: Inventory,
    pub(crate) network: Network,
}

impl Known {
    /// What a job that has these CPUs would have found.
    pub(super) fn only(mut self, cpus: &CpuSet) -> Option<Self> {
        self.inventory.topology = Arc::new(self.inventory.topology.only(cpus).ok()?);
        Some(self)
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Ticket {
    pub(super) pool: String,
    pub(super) job: JobNumber,
    /// Whether the job has cores on this host, on which its head starts the ranks.
    pub(super) home: bool,
    /// The job's part of that host, or else of its first.
    pub(super) known: Known,
    /// By node, if the job asked for GPUs.
    pub(super) gpus: Vec<Vec<u32>>,
    #[serde(skip)]
    pub(super) link: Option<UnixStream>,
}

impl Ticket {
    /// The job's part of this process's host.
    pub(crate) fn known(&self, node: Node) -> Known {
        let mut known = super::node::known().unwrap_or_else(|| self.known.clone());
        if let Some(gpus) = self.gpus.get(node as usize) {
            known.inventory.keep_gpus(gpus);
        }
        known
    }

    /// A link to a new agent for one of the job's nodes.
    pub(crate) fn call(&self, node: Node) -> io::Result<Connection> {
        connection(address::call(&self.pool, Hello::Seat(self.job, node))?)
    }
}

fn connection(stream: UnixStream) -> io::Result<Connection> {
    let mut connection = Connection::without_process(Link::new(stream.into(), None)?);
    connection.note(ENDED.as_bytes());
    Ok(connection)
}

/// Keeps a job's cores on this host for as long as its head lives, which may be longer than its root.
pub(crate) struct Hold {
    node: Node,
    /// The connection, or why there is none.
    stream: io::Result<UnixStream>,
    broken: bool,
    grace: Duration,
}

impl Hold {
    /// Confines this process, which must have one thread, to the job's cores, if it has any here.
    pub(crate) fn take(start: &Start) -> Option<Self> {
        let (route, node) = (&start.settings.remote.route, start.node);
        let ticket = route.ticket().filter(|ticket| ticket.home && start.head)?;
        let cpus: Mask = ticket.known.inventory.topology.cpus().iter().collect();
        let confined = cpus.apply(Pid::from_raw(0));
        let stream = confined
            .map_err(|errno| crate::agent::cannot("use the cores that the pool gave", errno))
            .and_then(|()| {
                let called = address::call(&ticket.pool, Hello::Seat(ticket.job, node));
                called.map_err(|_| io::Error::other(ENDED))
            });
        Some(Self {
            node,
            stream,
            broken: false,
            grace: start.settings.grace,
        })
    }

    pub(crate) fn watch<T>(&self, wait: &mut Wait<T>, tag: T) {
        match &self.stream {
            Ok(stream) if !self.broken => wait.readable(stream, tag),
            _ => {}
        }
    }

    pub(crate) fn is_missing(&self) -> bool {
        self.stream.is_err()
    }

    /// Ends the job, though its root may be stopped: the pool has ended, or never gave the cores.
    pub(crate) fn handle_broken(&mut self, now: Instant, parent: &mut impl Parent) {
        if !std::mem::replace(&mut self.broken, true) {
            let why = self
                .stream
                .as_ref()
                .map_or_else(ToString::to_string, |_| ENDED.into());
            let trouble = News::trouble(self.node, Step::Lost, why);
            parent.handle_news(now, vec![trouble]);
            parent.handle_order(Down::Stop {
                signal: libc::SIGTERM,
                grace: self.grace,
            });
        }
    }
}
