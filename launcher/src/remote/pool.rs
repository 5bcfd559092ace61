//! Links to the agents of a pool, which pass through its master.

use std::io;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use nix::unistd::Pid;

use super::{Connection, Parent};
use crate::sys::poll::Wait;
use crate::sys::spawn::Mask;
use crate::sys::{self, abstract_socket};
use crate::wire::link::Link;
use crate::wire::node_event::{NodeEvent, Step};
use crate::wire::pool::{Hello, MASTER_TIMEOUT, Ticket};
use crate::wire::{Down, Node, Start};

/// The kind of socket at which a master listens.
pub(crate) const SOCKET_KIND: &str = "pool";
/// What is said of a connection to the master that closes without a reason.
const ENDED: &str = "its pool has ended";
const FULL_QUEUE_PAUSE: Duration = Duration::from_millis(20);

/// A non-blocking connection to a master.
pub(crate) fn call(pool: &str, hello: Hello) -> io::Result<UnixStream> {
    let deadline = Instant::now() + MASTER_TIMEOUT;
    loop {
        match abstract_socket::call(SOCKET_KIND, pool) {
            Err(error) if sys::is_transient(&error) && Instant::now() < deadline => {
                std::thread::sleep(FULL_QUEUE_PAUSE);
            }
            result => {
                let stream = result?;
                abstract_socket::send_all(&stream, &hello.to_bytes(), deadline)?;
                return Ok(stream);
            }
        }
    }
}

/// A link to a new agent for one of a job's nodes.
pub(super) fn call_agent(ticket: &Ticket, node: Node) -> io::Result<Connection> {
    connection(call(&ticket.pool, Hello::Channel(ticket.job, node))?)
}

pub(crate) fn connection(stream: UnixStream) -> io::Result<Connection> {
    let mut connection = Connection::without_process(Link::new(stream.into(), None)?);
    connection.note(ENDED.as_bytes());
    Ok(connection)
}

/// Keeps a job's cores on this host for as long as its head lives, which may be longer than its root.
pub(crate) struct CoreLease {
    node: Node,
    /// The connection, or why there is none.
    stream: io::Result<UnixStream>,
    broken: bool,
    grace: Duration,
}

impl CoreLease {
    /// Confines this process, which must have one thread, to the job's cores, if it has any here.
    pub(crate) fn take(start: &Start) -> Option<Self> {
        let (route, node) = (&start.settings.route, start.node);
        let ticket = route.ticket().filter(|ticket| ticket.home && start.head)?;
        let cpus: Mask = ticket.known.inventory.topology.cpus().iter().collect();
        let confined = cpus.apply(Pid::from_raw(0));
        let stream = confined
            .map_err(|errno| sys::cannot("use the cores that the pool gave", errno))
            .and_then(|()| {
                let called = call(&ticket.pool, Hello::Channel(ticket.job, node));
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
            let error = self.stream.as_ref().err();
            let why = error.map_or(ENDED.into(), ToString::to_string);
            let host_error = NodeEvent::host_error(self.node, Step::Lost, why);
            parent.handle_event(now, vec![host_error]);
            parent.handle_order(Down::Stop {
                signal: libc::SIGTERM,
                grace: self.grace,
            });
        }
    }
}
