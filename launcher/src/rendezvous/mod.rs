//! Lets launchers that were started one on each node, as torchrun's are, run one job together.
//!
//! Each launcher runs its own node's ranks as an ordinary job, from its own command line and
//! environment. They only agree on numbers: which ranks each has, where PyTorch's store is, and when
//! all are to start again. One of them also runs the [`coordinator`], which decides that.
//!
//! torchrun's line carries no secret, so anyone may call the coordinator. Hence no message holds a
//! command, a variable, a path or a rank's output, and text from a peer is only ever shown.

mod coordinator;
mod listener;
mod member;
mod messages;

use std::io;
use std::net::{ToSocketAddrs, UdpSocket};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use nix::sys::signal::{SigSet, SigmaskHow};

use crate::running::cannot_start;
use crate::sys::poll::after;
use crate::wire::link::Link;
use crate::{Control, Exit, Failure, FailureKind, Job, Outcome};
use coordinator::{Coordinator, Terms};
use listener::Listener;
use member::{Member, Shared};
pub use messages::Round;
use messages::{End, Join, ToCoordinator};

/// Ranks that are cut off from their launcher are ended by their own host, within this time and
/// their grace period.
pub const ORPHAN_TIMEOUT: Duration = Duration::from_secs(5);
/// How often a waiting launcher looks whether it has had a signal.
const SIGNAL_CHECK: Duration = Duration::from_millis(50);
/// How long a launcher that leaves waits for its last message to go out.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(1);

/// Notices are not read while ranks run. A coordinator sends a few then, and whatever sends more
/// than this is left unread.
const MOST_NOTICES: usize = 64;

/// Where the launchers meet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    /// A name or an address, without brackets.
    pub host: String,
    /// The TCP port.
    pub port: u16,
}

impl Endpoint {
    /// Whether this text could name a host, by torchrun's rule.
    pub fn is_host_name(text: &str) -> bool {
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "_.:-".contains(c);
        (1..=prun_binding::limits::HOST_NAME_BYTES).contains(&text.len())
            && text.chars().all(is_allowed)
    }

    fn is_this_host(&self, own_name: &str) -> bool {
        let mut addresses = (&*self.host, 0).to_socket_addrs().into_iter().flatten();
        self.host.eq_ignore_ascii_case(own_name) || addresses.any(|it| UdpSocket::bind(it).is_ok())
    }
}

impl std::fmt::Display for Endpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.host.contains(':') {
            true => write!(f, "[{}]:{}", self.host, self.port),
            false => write!(f, "{}:{}", self.host, self.port),
        }
    }
}

/// How one launcher takes part.
#[derive(Clone, Debug)]
pub struct Options {
    /// Where the coordinator listens.
    pub endpoint: Endpoint,
    /// The job's name, which all launchers must give alike.
    pub id: String,
    /// The fewest and the most nodes, which all must give alike.
    pub nodes: (u32, u32),
    /// This node's place in the order of the nodes.
    pub node_rank: Option<u32>,
    /// Whether no two nodes may have the same place.
    pub is_static: bool,
    /// Whether this launcher is the coordinator. By default the first on the endpoint's host is.
    pub is_coordinator: Option<bool>,
    /// Ranks of one role are numbered among themselves too.
    pub role: String,
    /// The silence after which another launcher counts as lost.
    pub liveness: Duration,
    /// The coordinator's value counts for this field and the following ones.
    pub max_restarts: u32,
    /// Where ranks reach the coordinator's host, if not by the endpoint's name.
    pub master_addr: Option<String>,
    /// The port of PyTorch's store, if not a free one. It may be the endpoint's, which is then
    /// closed while ranks run.
    pub master_port: Option<u16>,
    /// How long the job waits for its fewest nodes.
    pub join_timeout: Duration,
    /// How long it then waits for further ones.
    pub last_call: Duration,
}

/// What a launcher is to do next.
#[derive(Debug)]
pub enum Notice {
    /// Show this line.
    Note(String),
    /// Show this line, which says why the job will be run again.
    Again(String),
    /// Run this node's ranks.
    Start(Round),
    /// End: the whole job has, in this way. The outcome has no ranks.
    Over(Outcome),
}

/// A launcher's part in a rendezvous. Dropping it tells the others that it has left.
pub struct Rendezvous {
    notices: Receiver<Notice>,
    shared: Arc<Shared>,
    coordinator: Option<JoinHandle<()>>,
    deadline: Option<Instant>,
    _spare_port: Option<OwnedFd>,
}

impl Rendezvous {
    /// Starts to take part with a job of this many `ranks`, whose time limit holds here too.
    pub fn join(options: &Options, job: &Job, ranks: u32) -> Result<Self, Failure> {
        let host = nix::unistd::gethostname().unwrap_or_default();
        let host = host.to_string_lossy().into_owned();
        let (sender, notices) = mpsc::sync_channel(MOST_NOTICES);
        let mut rendezvous = Self {
            notices,
            shared: Arc::new(Shared::new().map_err(cannot_start)?),
            coordinator: None,
            deadline: job.timeout.map(|limit| after(Instant::now(), limit)),
            _spare_port: None,
        };
        let own_link = match listen(options, &host)? {
            Some(listener) => {
                let link = rendezvous.coordinate(listener, options, job);
                Some(link.map_err(cannot_start)?)
            }
            None => None,
        };
        let member = Member {
            endpoint: options.endpoint.clone(),
            join: Join {
                version: crate::wire::PROTOCOL.into(),
                id: options.id.clone(),
                nodes: options.nodes,
                node_rank: options.node_rank,
                role: options.role.clone(),
                host,
                ranks,
            },
            join_timeout: options.join_timeout,
            liveness: options.liveness,
            shared: rendezvous.shared.clone(),
            notices: sender,
        };
        spawn("prun-member", || member.run(own_link)).map_err(cannot_start)?;
        Ok(rendezvous)
    }

    /// Starts the coordinator's thread, and gives this launcher's own link to it.
    fn coordinate(&mut self, listener: Listener, options: &Options, job: &Job) -> io::Result<Link> {
        let master_port = match options.master_port {
            Some(port) => port,
            None => {
                let (socket, port) = crate::agent::host_inventory::spare_port()?;
                self._spare_port = Some(socket);
                port
            }
        };
        let terms = Terms {
            options: options.clone(),
            master_port,
            orphan_pause: ORPHAN_TIMEOUT.saturating_add(job.grace),
        };
        let (ours, theirs) = UnixStream::pair()?;
        let (ours, theirs) = (
            Link::new(ours.into(), None)?,
            Link::new(theirs.into(), None)?,
        );
        let (coordinator, liveness) = (Coordinator::new(Instant::now(), terms), options.liveness);
        let serve = move || listener.serve(coordinator, theirs, liveness);
        self.coordinator = Some(spawn("prun-rendezvous", serve)?);
        Ok(ours)
    }

    /// Waits for the next notice. `stop_signal` gives the signal that has asked for the job's end.
    pub fn next(&self, stop_signal: impl Fn() -> Option<i32>) -> Notice {
        let over = |kind, status, what: &str| {
            let report = format!("{what} while this launcher waited for the others");
            Notice::Over(Outcome::of(Some(Failure::new(kind, status, report))))
        };
        loop {
            if let Some(signal) = stop_signal() {
                let what = format!(
                    "the job was stopped by {}",
                    crate::text::signal_name(signal)
                );
                return over(
                    FailureKind::Stopped,
                    Exit::Signal(signal as u8).status(),
                    &what,
                );
            }
            if self.deadline.is_some_and(|due| due <= Instant::now()) {
                return over(FailureKind::Timeout, 124, "timeout: the time limit passed");
            }
            match self.notices.recv_timeout(SIGNAL_CHECK) {
                Ok(notice) => return notice,
                Err(RecvTimeoutError::Timeout) => {}
                Err(_) => return over(FailureKind::Host, 125, "prun's own thread failed"),
            }
        }
    }

    /// Has the run that has just started ended when the job fails elsewhere, or is to grow.
    pub fn watch(&self, control: Control) {
        self.shared.watch(control);
    }

    /// Tells the others how this node's run has ended.
    pub fn report(&self, outcome: &Outcome) {
        let end = outcome.failure.as_ref().map_or(End::Succeeded, |failure| {
            let rank = match failure.kind() {
                FailureKind::Stopped => return End::Stopped,
                FailureKind::Rank(id) => Some(id.rank),
                _ => None,
            };
            let status = failure.status();
            End::Failed { rank, status }
        });
        self.shared.send(ToCoordinator::Ended(end));
    }
}

impl Drop for Rendezvous {
    fn drop(&mut self) {
        self.shared.send(ToCoordinator::Leave);
        // The member's thread may be stuck in looking up a name, so it is not joined.
        while self.notices.recv_timeout(LEAVE_TIMEOUT).is_ok() {}
        let _ = self.coordinator.take().map(JoinHandle::join);
    }
}

/// Opens the endpoint's port, if this launcher is to be the coordinator.
fn listen(options: &Options, host: &str) -> Result<Option<Listener>, Failure> {
    let endpoint = &options.endpoint;
    if !(options.is_coordinator).unwrap_or_else(|| endpoint.is_this_host(host)) {
        return Ok(None);
    }
    let is_needed = options.is_coordinator.is_some();
    match Listener::open(endpoint.port, options.nodes.1) {
        Ok(listener) => Ok(Some(listener)),
        // Another launcher on this host has come first.
        Err(error) if error.kind() == io::ErrorKind::AddrInUse && !is_needed => Ok(None),
        Err(error) => Err(Failure::host(format!(
            "cannot listen at {endpoint} for the other launchers: {}\n  \
             choose another port on every node, and give only one of them node rank 0",
            crate::sys::reason(&error)
        ))),
    }
}

/// Starts a thread that takes no signal, not even SIGPIPE.
fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let thread = thread::Builder::new().name(name.into()).spawn(work);
    mask.thread_set_mask()?;
    thread
}
