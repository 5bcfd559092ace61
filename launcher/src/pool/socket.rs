//! A pool's socket, and a blocking connection to its master.
//!
//! The socket has no file, so it goes with its master, and a name means a pool on one host only.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::{Duration, Instant};

use nix::sys::socket::{self, sockopt};
use serde::Serialize;

use super::Pool;
use super::messages::Answer;
use crate::Failure;
use crate::remote::pool::{SOCKET_KIND as KIND, call};
use crate::sys::poll::{Wait, await_readable};
use crate::sys::{self, abstract_socket};
use crate::text::{list, seconds};
use crate::wire::PROTOCOL;
use crate::wire::frame::{self, Decoder, FrameError};
use crate::wire::pool::{Hello, MASTER_TIMEOUT};

impl Pool {
    /// This user's pools that are running on this host, by name.
    pub fn running() -> Vec<Self> {
        let names = abstract_socket::names(KIND).unwrap_or_default();
        let ours = names
            .iter()
            .filter(|name| abstract_socket::call(KIND, name).is_ok());
        ours.filter_map(|name| Self::named(name).ok()).collect()
    }

    /// Connects to the pool, if it is running.
    pub(super) fn find(&self, hello: Hello) -> Result<Option<MasterConnection>, Failure> {
        match call(&self.name, hello) {
            Ok(stream) => Ok(Some(MasterConnection {
                pool: self.clone(),
                stream,
                decoder: Decoder::default(),
                answers: VecDeque::new(),
            })),
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => Ok(None),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => Err(self.failure(TAKEN)),
            Err(error) => Err(self.failure(format!("cannot be reached: {}", sys::reason(&error)))),
        }
    }

    /// Connects to a pool that must be running.
    pub(super) fn call(&self, hello: Hello) -> Result<MasterConnection, Failure> {
        self.find(hello)?.ok_or_else(|| {
            let others = match list(Self::running().iter().map(Self::name)) {
                names if names.is_empty() => names,
                names => format!(", and --pool-name chooses one that runs: {names}"),
            };
            let advice = format!("`prunctl pool start` starts it{others}");
            self.failure(format!("is not running on this host\n  {advice}"))
        })
    }

    pub(super) fn failure(&self, what: impl std::fmt::Display) -> Failure {
        Failure::host(format!("the pool {} {what}", self.name))
    }
}

const TAKEN: &str = "cannot be used, since another user holds its socket; choose another name";

/// Opens the pool's socket. The error's text follows "the pool NAME".
pub(super) fn listen(name: &str) -> io::Result<UnixListener> {
    abstract_socket::listen(KIND, name).map_err(|error| {
        io::Error::other(match error.kind() {
            ErrorKind::AddrInUse => match abstract_socket::call(KIND, name) {
                Err(error) if error.kind() == ErrorKind::PermissionDenied => TAKEN.into(),
                _ => "is running already; stop it first, or give the new one another --name".into(),
            },
            _ => format!("cannot listen: {}", sys::reason(&error)),
        })
    })
}

/// The process at the other end of a socket; 0 if it is out of sight.
pub(super) fn peer(socket: impl AsFd) -> i32 {
    socket::getsockopt(&socket, sockopt::PeerCredentials).map_or(0, |peer| peer.pid())
}

/// A caller's end of a connection to a master.
#[derive(Debug)]
pub(super) struct MasterConnection {
    pub(super) pool: Pool,
    pub(super) stream: UnixStream,
    decoder: Decoder,
    answers: VecDeque<Result<Answer, FrameError>>,
}

impl MasterConnection {
    pub(super) fn send(&self, message: &impl Serialize) {
        // If the master is gone, the wait for its answer says so.
        let deadline = Instant::now() + MASTER_TIMEOUT;
        let _ = abstract_socket::send_all(&self.stream, &frame::encode(message), deadline);
    }

    /// Waits for an answer, unless the deadline or `other` comes first. A refusal is a failure.
    pub(super) fn receive(
        &mut self,
        deadline: Option<Instant>,
        other: Option<&dyn AsFd>,
    ) -> Result<Option<Answer>, Failure> {
        let mut buffer = [0; 16 << 10];
        loop {
            match self.answers.pop_front().transpose() {
                Ok(None) => {}
                Ok(Some(Answer::Refused(what))) => return Err(self.pool.failure(what)),
                Ok(Some(Answer::OtherVersion(version))) => {
                    return Err(self.pool.failure(format!(
                        "runs prun {version}, and this is {PROTOCOL}\n  stop it, and start it again"
                    )));
                }
                Ok(answer) => return Ok(answer),
                Err(_) => return Err(self.unexpected()),
            }
            let mut wait = Wait::new();
            wait.readable(&self.stream, true);
            other.iter().for_each(|fd| wait.readable(fd.as_fd(), false));
            wait.until(deadline);
            match wait.run().next() {
                Some(true) => match self.stream.read(&mut buffer) {
                    Ok(count @ 1..) => self.answers.extend(self.decoder.feed(&buffer[..count])),
                    Err(error) if sys::is_transient(&error) => {}
                    _ => return Err(self.pool.failure("has ended")),
                },
                None if deadline.is_none_or(|deadline| Instant::now() < deadline) => {}
                _ => return Ok(None),
            }
        }
    }

    /// Waits for an answer that the master has at hand.
    pub(super) fn answer(&mut self, limit: Duration) -> Result<Answer, Failure> {
        self.receive(Some(Instant::now() + limit), None)?
            .ok_or_else(|| {
                self.pool.failure(format!(
                    "is stale: its master, process {1}, gave no answer in {0}\n  `prunctl pool stop` ends it",
                    seconds(limit),
                    peer(&self.stream)
                ))
            })
    }

    pub(super) fn unexpected(&self) -> Failure {
        self.pool.failure("sent an unexpected message")
    }

    /// Whether the master closes the connection within this time. What it still sends is dropped.
    pub(super) fn closes_within(&mut self, limit: Duration) -> bool {
        let deadline = crate::sys::poll::after(Instant::now(), limit);
        let mut buffer = [0; 16 << 10];
        while await_readable(&self.stream, Some(deadline)) {
            match self.stream.read(&mut buffer) {
                Ok(0) => return true,
                Err(error) if !sys::is_transient(&error) => return true,
                _ => {}
            }
        }
        false
    }
}
