//! The thread that keeps one launcher in touch with the coordinator, also while its ranks run.

use std::io;
use std::net::{TcpStream, ToSocketAddrs};
use std::sync::mpsc::SyncSender;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use nix::sys::eventfd::{EfdFlags, EventFd};

use super::coordinator::SLOW_START;
use super::messages::{Join, Peer, Round, ToCoordinator, ToMember, harmless};
use super::{Endpoint, Notice};
use crate::relay::heartbeat::Heartbeat;
use crate::sys::poll::{Wait, after, await_readable};
use crate::text::seconds;
use crate::wire::link::Link;
use crate::{Control, Failure, FailureKind, Outcome};

/// How long one call may take to connect, and again to be answered.
const CALL_TIMEOUT: Duration = Duration::from_secs(5);
/// The pause between calls doubles from the first of these to the second.
const PAUSES: [Duration; 2] = [Duration::from_millis(10), Duration::from_millis(500)];

/// What the launcher's main thread and the member's have in common.
pub(super) struct Shared {
    state: Mutex<State>,
    /// This descriptor is readable when there is a message to send.
    wakeup: EventFd,
}

#[derive(Default)]
struct State {
    outbox: Vec<ToCoordinator>,
    /// This round's run, once it has started.
    run: Option<Control>,
    must_stop: bool,
}

impl Shared {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self {
            state: Mutex::default(),
            wakeup: EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC)?,
        })
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn send(&self, message: ToCoordinator) {
        self.lock().outbox.push(message);
        let _ = self.wakeup.write(1);
    }

    pub(super) fn watch(&self, run: Control) {
        self.change(|state| state.run = Some(run));
    }

    /// The order to stop may come before the run has started.
    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.lock();
        change(&mut state);
        let must_stop = state.must_stop;
        if let Some(run) = state.run.take_if(|_| must_stop) {
            drop(state);
            run.stop(libc::SIGTERM);
        }
    }
}

pub(super) struct Member {
    pub(super) endpoint: Endpoint,
    pub(super) join: Join,
    pub(super) join_timeout: Duration,
    pub(super) liveness: Duration,
    pub(super) shared: Arc<Shared>,
    pub(super) notices: SyncSender<Notice>,
}

impl Member {
    /// Takes part until the job is over. The coordinator's own launcher has its link already.
    pub(super) fn run(self, link: Option<Link>) {
        let joined = match link {
            Some(mut link) => {
                link.send(&ToCoordinator::Join(self.join.clone()));
                Ok((Peer::new(link), Vec::new()))
            }
            None => self.call_until_answered(),
        };
        let ended = joined.and_then(|(peer, messages)| self.follow(peer, messages));
        self.shared.change(|state| state.must_stop = true);
        self.tell(Notice::Over(Outcome::of(ended.err())));
    }

    fn tell(&self, notice: Notice) {
        let _ = self.notices.send(notice);
    }

    /// The coordinator may not have started yet, and its name may not even be known.
    fn call_until_answered(&self) -> Result<(Peer, Vec<ToMember>), Failure> {
        let (endpoint, began) = (&self.endpoint, Instant::now());
        let (mut pause, mut is_noted) = (PAUSES[0], false);
        loop {
            let why = match self.call() {
                Ok(answered) => return Ok(answered),
                Err(error) => crate::sys::reason(&error),
            };
            if Instant::now() >= after(began, self.join_timeout) {
                return Err(Failure::host(format!(
                    "cannot reach the launcher at {endpoint} in {}: {why}\n  \
                     start one on that host; --rdzv-conf join_timeout=SECONDS sets the wait",
                    seconds(self.join_timeout)
                )));
            }
            if began.elapsed() >= SLOW_START && !std::mem::replace(&mut is_noted, true) {
                let note = format!("still trying to connect to the launcher at {endpoint}: {why}");
                self.tell(Notice::Note(note));
            }
            // Before it has joined, all that a launcher can have to say is that it leaves.
            if await_readable(&self.shared.wakeup, Some(Instant::now() + pause)) {
                return Err(Failure::host("this launcher has left"));
            }
            pause = (pause * 2).min(PAUSES[1]);
        }
    }

    /// Gives the link with the first messages on it.
    fn call(&self) -> io::Result<(Peer, Vec<ToMember>)> {
        let mut stream = Err(io::ErrorKind::AddrNotAvailable.into());
        for address in (&*self.endpoint.host, self.endpoint.port).to_socket_addrs()? {
            stream = stream.or_else(|_| TcpStream::connect_timeout(&address, CALL_TIMEOUT));
        }
        let mut peer = Peer::new(Link::over_tcp(stream?)?);
        peer.link.send(&ToCoordinator::Join(self.join.clone()));
        peer.link.flush();
        let deadline = Instant::now() + CALL_TIMEOUT;
        while Instant::now() < deadline && await_readable(&peer.link, Some(deadline)) {
            let Ok(messages) = peer.receive() else { break };
            if messages.iter().any(|it| *it != ToMember::Ping) {
                return Ok((peer, messages));
            }
        }
        Err(io::Error::other(
            "the program on that port is not prun, or its job has already started",
        ))
    }

    /// Returns when the job is over, or this launcher has left.
    fn follow(&self, mut peer: Peer, mut messages: Vec<ToMember>) -> Result<(), Failure> {
        let lost =
            |why: &str| Failure::host(format!("lost the launcher at {}: {why}", self.endpoint));
        let mut heartbeat = Heartbeat::new(Instant::now(), self.liveness);
        loop {
            for message in messages {
                match message {
                    ToMember::Refused(why) => {
                        let (endpoint, why) = (&self.endpoint, harmless(&why));
                        let report = format!("the launcher at {endpoint} refuses this one: {why}");
                        return Err(Failure::request(report));
                    }
                    ToMember::Note(note) => self.tell(Notice::Note(harmless(&note))),
                    ToMember::Again(line) => self.tell(Notice::Again(harmless(&line))),
                    ToMember::Start(round) if self.is_sound(&round) => {
                        self.shared
                            .change(|state| (state.run, state.must_stop) = (None, false));
                        self.tell(Notice::Start(round));
                    }
                    ToMember::Start(_) => return Err(lost("it sent an invalid message")),
                    ToMember::Stop => self.shared.change(|state| state.must_stop = true),
                    ToMember::Over(None) => return Ok(()),
                    ToMember::Over(Some(fault)) => {
                        let (status, report) = (fault.status.max(1), harmless(&fault.text));
                        return Err(Failure::new(FailureKind::Host, status, report));
                    }
                    ToMember::Welcome | ToMember::Ping => {}
                }
            }
            let _ = self.shared.wakeup.read();
            let outbox = std::mem::take(&mut self.shared.lock().outbox);
            outbox.iter().for_each(|message| peer.link.send(message));
            if heartbeat.tick(Instant::now()) && !peer.tick(&heartbeat, &ToCoordinator::Ping) {
                return Err(lost(&format!("no answer for {}", seconds(self.liveness))));
            }
            peer.link.flush();
            if outbox.contains(&ToCoordinator::Leave) {
                return Ok(());
            }
            let mut wait = Wait::new();
            peer.link.watch(&mut wait, ());
            wait.readable(&self.shared.wakeup, ());
            wait.until(Some(heartbeat.next()));
            wait.run().for_each(drop);
            messages = peer.receive().map_err(|_| lost("the connection closed"))?;
        }
    }

    /// The one text that reaches the ranks must be a host's name.
    fn is_sound(&self, round: &Round) -> bool {
        let end = round.share.first_rank.checked_add(self.join.ranks);
        end.is_some_and(|end| end <= round.share.size)
            && round
                .master_addr
                .as_deref()
                .is_none_or(Endpoint::is_host_name)
    }
}
