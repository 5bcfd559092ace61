//! The thread that does the coordinator's I/O: its port, and the links of those who call.

use std::collections::BTreeMap;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, TcpListener};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, sockopt};

use super::coordinator::{Caller, Coordinator, OWN};
use super::messages::{Peer, ToCoordinator, ToMember};
use crate::relay::heartbeat::Heartbeat;
use crate::sys::poll::Wait;
use crate::wire::link::Link;

/// Beyond this many callers that have not joined, the one that has had longest is dropped.
const MOST_STRANGERS: usize = 256;
/// The descriptors that a launcher needs for its own job.
const OWN_FILES: u64 = 256;
/// How long the other launchers get to take the last message.
const LAST_MESSAGE: Duration = Duration::from_secs(5);

pub(super) struct Listener {
    port: u16,
    socket: Option<TcpListener>,
    peers: BTreeMap<Caller, Peer>,
    last_caller: Caller,
    /// Whether a caller could not be taken, so that the port is left alone until the next tick.
    is_full: bool,
}

impl Listener {
    /// Listens on every address, as torchrun does, since the others may know this host by any.
    pub(super) fn open(port: u16, nodes: u32) -> io::Result<Self> {
        // The ranks inherit the limit, so it is raised only as far as a large job needs.
        let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
        let needed = u64::from(nodes) + MOST_STRANGERS as u64 + OWN_FILES;
        setrlimit(Resource::RLIMIT_NOFILE, soft.max(needed.min(hard)), hard)?;
        Ok(Self {
            port,
            socket: Some(bind(port)?),
            peers: BTreeMap::new(),
            last_caller: OWN,
            is_full: false,
        })
    }

    /// Runs the coordinator to its end. `own` is the link to this process's own launcher.
    pub(super) fn serve(mut self, mut coordinator: Coordinator, own: Link, liveness: Duration) {
        self.peers.insert(OWN, Peer::new(own));
        let mut heartbeat = Heartbeat::new(Instant::now(), liveness);
        // The own launcher's link may end before it has joined.
        while self.peers.contains_key(&OWN) && !coordinator.is_over() {
            let mut wait = self.watch();
            wait.until(Some(heartbeat.next()));
            wait.until(coordinator.deadline(Instant::now()));
            for source in wait.run() {
                match source {
                    Some(caller) => self.read(caller, &mut coordinator),
                    None => self.accept(&coordinator),
                }
            }
            let now = Instant::now();
            if heartbeat.tick(now) {
                self.is_full = false;
                self.peers.retain(|&caller, peer| {
                    let is_alive = peer.tick(&heartbeat, &ToMember::Ping);
                    if !is_alive {
                        coordinator.handle_lost(now, caller);
                    }
                    is_alive
                });
            }
            coordinator.advance(now);
            // The port is free before any rank hears that it may start. If a rank of the last round
            // still has it, the next turn tries again.
            self.socket = match coordinator.takes_calls() {
                true => self.socket.take().or_else(|| bind(self.port).ok()),
                false => None,
            };
            while let Some((caller, message)) = coordinator.poll() {
                if let Some(peer) = self.peers.get_mut(&caller) {
                    peer.link.send(&message);
                }
            }
            self.peers.values_mut().for_each(|peer| peer.link.flush());
        }
        self.peers
            .retain(|&caller, _| coordinator.is_member(caller));
        self.await_hang_ups();
    }

    fn watch(&self) -> Wait<Option<Caller>> {
        let mut wait = Wait::new();
        for (&caller, peer) in &self.peers {
            peer.link.watch(&mut wait, Some(caller));
        }
        if let Some(socket) = self.socket.as_ref().filter(|_| !self.is_full) {
            wait.readable(socket, None);
        }
        wait
    }

    fn read(&mut self, caller: Caller, coordinator: &mut Coordinator) {
        let Some(peer) = self.peers.get_mut(&caller) else {
            return;
        };
        let messages = peer.receive::<ToCoordinator>();
        // Answers must not pile up for one who keeps asking and never reads.
        let is_useless =
            messages.is_err() || peer.link.has_backlog() && !coordinator.is_member(caller);
        for message in messages.into_iter().flatten() {
            coordinator.handle(caller, message);
        }
        if is_useless {
            self.peers.remove(&caller);
            coordinator.handle_lost(Instant::now(), caller);
        }
    }

    fn accept(&mut self, coordinator: &Coordinator) {
        // The number is bounded, so that a flood cannot push out a caller before it is heard.
        let calls = self.socket.iter().flat_map(TcpListener::incoming);
        for call in calls.take(MOST_STRANGERS / 8) {
            match call.and_then(Link::over_tcp) {
                Ok(link) => {
                    self.last_caller += 1;
                    self.peers.insert(self.last_caller, Peer::new(link));
                }
                Err(error) => {
                    self.is_full = !crate::sys::is_transient(&error);
                    break;
                }
            }
        }
        let callers = self.peers.keys().rev().copied();
        let strangers = callers.filter(|&it| it != OWN && !coordinator.is_member(it));
        for caller in Vec::from_iter(strangers.skip(MOST_STRANGERS)) {
            self.peers.remove(&caller);
        }
    }

    /// A closed socket would answer a heartbeat with a reset, and drop what it has yet to deliver.
    fn await_hang_ups(mut self) {
        self.socket = None;
        let deadline = Instant::now() + LAST_MESSAGE;
        while !self.peers.is_empty() && Instant::now() < deadline {
            let mut wait = self.watch();
            wait.until(Some(deadline));
            wait.run().for_each(drop);
            self.peers.retain(|_, peer| {
                peer.link.flush();
                peer.receive::<ToCoordinator>().is_ok()
            });
        }
    }
}

/// Takes the port for IPv4 and, where the kernel has it, IPv6.
fn bind(port: u16) -> io::Result<TcpListener> {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let (fd, address): (_, std::net::SocketAddr) =
        match socket::socket(AddressFamily::Inet6, SockType::Stream, flags, None) {
            Err(Errno::EAFNOSUPPORT) => (
                socket::socket(AddressFamily::Inet, SockType::Stream, flags, None)?,
                (Ipv4Addr::UNSPECIFIED, port).into(),
            ),
            opened => {
                let fd = opened?;
                socket::setsockopt(&fd, sockopt::Ipv6V6Only, &false)?;
                (fd, (Ipv6Addr::UNSPECIFIED, port).into())
            }
        };
    // With this, rank 0 can take the port while the launchers' links to it stay.
    socket::setsockopt(&fd, sockopt::ReuseAddr, &true)?;
    socket::bind(fd.as_raw_fd(), &socket::SockaddrStorage::from(address))?;
    socket::listen(&fd, Backlog::MAXCONN)?;
    Ok(fd.into())
}
