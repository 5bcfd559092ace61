//! The connections that the master has accepted.

use std::collections::HashMap;
use std::io;
use std::os::unix::net::UnixListener;

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};

use super::messages::{Answer, Ask};
use crate::sys::abstract_socket;
use crate::sys::poll::Wait;
use crate::wire::link::{Link, Shared};
use crate::wire::pool::{Hello, JobNumber};
use crate::wire::{PROTOCOL, frame};

/// An id is never used twice. A caller that leads to an agent has its channel's id.
pub(super) type CallerId = u64;

/// How many calls are taken before the other descriptors have their turn.
const ACCEPTED_AT_ONCE: usize = 32;

#[derive(Clone, Copy)]
pub(super) enum Source {
    Listener,
    Parked,
    Caller(CallerId),
}

pub(super) enum Role {
    /// The caller has sent this much of its hello.
    New(Vec<u8>),
    Asking,
    /// The caller is of another version. If it came to stop the pool, it takes a close for the end.
    Foreign,
    /// The connection stands for a job, and carries nothing until it is closed.
    Lease(JobNumber),
    /// The connection keeps a job's cores on this host.
    Hold(JobNumber),
    Channel,
    /// The caller has hung up, or has nothing to say, and waits for the master to close.
    Silent,
    /// The connection is closed once its backlog has gone out.
    Leaving,
}

/// What a caller has done.
pub(super) enum Received<'a> {
    Hello(Hello),
    Ask(Ask),
    Data(&'a [u8]),
    /// The caller has hung up in this role, and is silent now.
    End(Role),
}

struct Caller {
    link: Link,
    role: Role,
}

pub(super) struct Callers {
    listener: UnixListener,
    active: HashMap<CallerId, Caller>,
    /// The jobs that wait may be thousands, so they are behind one descriptor.
    parked: HashMap<CallerId, Caller>,
    parked_epoll: Epoll,
    last: CallerId,
    /// Beyond this many, descriptors would run out.
    pub(super) most: usize,
}

impl Callers {
    pub(super) fn new(listener: UnixListener, most: usize) -> io::Result<Self> {
        Ok(Self {
            listener,
            active: HashMap::new(),
            parked: HashMap::new(),
            parked_epoll: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?,
            last: 0,
            most,
        })
    }

    fn len(&self) -> usize {
        self.active.len() + self.parked.len()
    }

    pub(super) fn watch<T: Copy + From<Source>>(&self, wait: &mut Wait<T>) {
        for (&id, caller) in &self.active {
            match caller.role {
                Role::Silent => {}
                Role::Leaving => wait.writable(&caller.link, Source::Caller(id).into()),
                _ => caller.link.watch(wait, Source::Caller(id).into()),
            }
        }
        wait.readable(&self.parked_epoll.0, Source::Parked.into());
        if self.len() < self.most {
            wait.readable(&self.listener, Source::Listener.into());
        }
    }

    /// The callers that may have something to say.
    pub(super) fn ready(&mut self, source: Source) -> Vec<CallerId> {
        match source {
            Source::Caller(id) => vec![id],
            Source::Listener => (0..ACCEPTED_AT_ONCE).map_while(|_| self.accept()).collect(),
            Source::Parked => {
                let mut events = [EpollEvent::empty(); 64];
                let count = self.parked_epoll.wait(&mut events, EpollTimeout::ZERO);
                let ids = events[..count.unwrap_or(0)].iter().map(EpollEvent::data);
                ids.inspect(|&id| self.unpark(id)).collect()
            }
        }
    }

    fn accept(&mut self) -> Option<CallerId> {
        let stream =
            (self.len() < self.most).then(|| abstract_socket::accept(&self.listener))??;
        let caller = Caller {
            link: Link::new(stream.into(), None).ok()?,
            role: Role::New(Vec::new()),
        };
        self.last += 1;
        self.active.insert(self.last, caller);
        Some(self.last)
    }

    pub(super) fn read<'a>(&mut self, id: CallerId, buffer: &'a mut [u8]) -> Option<Received<'a>> {
        let caller = self.active.get_mut(&id)?;
        // What follows a hello is not for the master.
        let room = match &caller.role {
            Role::Silent | Role::Leaving => return None,
            Role::New(hello) => Hello::SIZE - hello.len(),
            _ => buffer.len(),
        };
        match (caller.link.read(&mut buffer[..room]), &mut caller.role) {
            (Ok([]), _) => return None,
            (Ok(bytes), Role::New(hello)) => {
                hello.extend(bytes);
                if hello.len() < Hello::SIZE {
                    return None;
                }
                let hello = Hello::from_bytes(hello);
                if hello.is_none() {
                    self.set_role(id, Role::Foreign);
                    self.send(id, &Answer::OtherVersion(PROTOCOL.into()));
                }
                return hello.map(Received::Hello);
            }
            (Ok(bytes), Role::Asking) => {
                if let Ok(ask) = caller.link.decode(bytes).pop()? {
                    return Some(Received::Ask(ask));
                }
            }
            (Ok(bytes), Role::Channel) => return Some(Received::Data(bytes)),
            _ => {}
        }
        let role = std::mem::replace(&mut caller.role, Role::Silent);
        Some(Received::End(role))
    }

    pub(super) fn pid(&self, id: CallerId) -> i32 {
        let caller = self.active.get(&id);
        caller.map_or(0, |caller| super::socket::peer(&caller.link))
    }

    pub(super) fn set_role(&mut self, id: CallerId, role: Role) {
        self.unpark(id);
        if let Some(caller) = self.active.get_mut(&id) {
            caller.role = role;
        }
    }

    pub(super) fn send(&mut self, id: CallerId, answer: &Answer) {
        self.send_bytes(id, frame::encode(answer).into());
    }

    pub(super) fn send_bytes(&mut self, id: CallerId, bytes: Shared) {
        self.unpark(id);
        if let Some(caller) = self.active.get_mut(&id) {
            caller.link.send_bytes(bytes);
        }
    }

    /// Closes a connection once what is queued for it has gone out, unless it has hung up.
    pub(super) fn close(&mut self, id: CallerId) {
        self.unpark(id);
        match self.active.get_mut(&id) {
            Some(caller) if matches!(caller.role, Role::Silent) => drop(self.active.remove(&id)),
            Some(caller) => caller.role = Role::Leaving,
            None => {}
        }
    }

    /// Sends a last message, and closes the connection.
    pub(super) fn dismiss(&mut self, id: CallerId, answer: &Answer) {
        self.send(id, answer);
        self.close(id);
    }

    pub(super) fn park(&mut self, id: CallerId) {
        let Some(caller) = self.active.get_mut(&id) else {
            return;
        };
        caller.link.flush();
        let event = EpollEvent::new(EpollFlags::EPOLLIN, id);
        if !caller.link.has_backlog() && self.parked_epoll.add(&caller.link, event).is_ok() {
            self.parked.extend(self.active.remove_entry(&id));
        }
    }

    fn unpark(&mut self, id: CallerId) {
        if let Some(caller) = self.parked.remove(&id) {
            let _ = self.parked_epoll.delete(&caller.link);
            self.active.insert(id, caller);
        }
    }

    pub(super) fn flush(&mut self) {
        self.active.retain(|_, caller| {
            caller.link.flush();
            caller.link.has_backlog() || !matches!(caller.role, Role::Leaving)
        });
    }

    /// Tells the heads on this host that the pool ends.
    pub(super) fn break_holds(&mut self) {
        let callers = self.active.values_mut();
        let holds = callers.filter(|caller| matches!(caller.role, Role::Hold(_)));
        holds.for_each(|hold| hold.link.hang_up());
    }

    pub(super) fn any_hold(&self) -> bool {
        let mut callers = self.active.values();
        callers.any(|caller| matches!(caller.role, Role::Hold(_)))
    }
}
