//! The socket at which a job's root, or one of its agents, takes questions from this user's other processes.

use std::collections::BTreeMap;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use nix::sys::socket::{Shutdown, shutdown};

use super::Inspector;
use super::client::KIND;
use crate::sys::abstract_socket;
use crate::sys::poll::Wait;
use crate::wire::frame;
use crate::wire::link::Link;
use crate::wire::query::{Caller, Origin, Question, Reply};

/// Further callers wait their turn.
const MOST_CALLERS: usize = 16;
/// How long the listener is left alone after it failed, as it does without a free descriptor.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

static JOBS: AtomicU64 = AtomicU64::new(0);

pub(crate) struct QueryServer {
    inspector: Inspector,
    /// This is held until the server opens, which for a pool's job is when it has room.
    unopened: Option<Arc<()>>,
    /// A job runs all the same where the kernel refuses one.
    listener: Option<UnixListener>,
    paused_until: Option<Instant>,
    callers: BTreeMap<Caller, Link>,
    next: Caller,
}

impl QueryServer {
    /// Makes a server that takes no questions until it is [opened](Self::open).
    pub(crate) fn new() -> Self {
        let id = match (std::process::id(), JOBS.fetch_add(1, Ordering::Relaxed)) {
            (pid, 0) => pid.to_string(),
            (pid, earlier) => format!("{pid}.{}", earlier + 1),
        };
        let (salt, unopened) = (getrandom::u64().unwrap_or_default(), Arc::new(()));
        let inspector = Inspector::new(id, salt, Arc::downgrade(&unopened));
        Self::closed(inspector, Some(unopened))
    }

    /// Opens an agent's server, unless another agent of the job has done so on this host.
    pub(crate) fn of_agent(origin: &Origin) -> Option<Self> {
        let mut server = Self::closed(Inspector::through_agent(origin)?, None);
        server.open();
        server.listener.is_some().then_some(server)
    }

    fn closed(inspector: Inspector, unopened: Option<Arc<()>>) -> Self {
        Self {
            inspector,
            unopened,
            listener: None,
            paused_until: None,
            callers: BTreeMap::new(),
            next: 0,
        }
    }

    pub(crate) fn open(&mut self) {
        self.listener = abstract_socket::listen(KIND, &self.inspector.name).ok();
        self.unopened = None;
    }

    pub(crate) fn inspector(&self) -> Inspector {
        self.inspector.clone()
    }

    /// `tag` is given the caller that is ready, or none for the listener.
    pub(crate) fn watch<T: Copy>(&self, wait: &mut Wait<T>, tag: impl Fn(Option<Caller>) -> T) {
        let pause = self.paused_until.filter(|end| *end > Instant::now());
        wait.until(pause);
        if let (Some(listener), None) = (&self.listener, pause)
            && self.callers.len() < MOST_CALLERS
        {
            wait.readable(listener, tag(None));
        }
        for (&caller, link) in &self.callers {
            link.watch(wait, tag(Some(caller)));
        }
    }

    pub(crate) fn accept(&mut self) {
        let stream = self.listener.as_ref().and_then(abstract_socket::accept);
        match stream.and_then(|stream| Link::new(stream.into(), None).ok()) {
            Some(link) => {
                self.callers.insert(self.next, link);
                self.next += 1;
            }
            None => self.paused_until = Some(Instant::now() + ACCEPT_PAUSE),
        }
    }

    /// Writes what waits for a caller, and reads its question if that has come.
    pub(crate) fn serve(&mut self, caller: Caller, buffer: &mut [u8]) -> Option<Question> {
        let link = self.callers.get_mut(&caller)?;
        link.flush();
        match link.read(buffer).map(|bytes| link.decode(bytes).pop()) {
            Ok(None) => None,
            Ok(Some(Ok(question))) => Some(question),
            Ok(Some(Err(_))) | Err(_) => {
                self.callers.remove(&caller);
                None
            }
        }
    }

    pub(crate) fn reply(&mut self, caller: Caller, reply: &Reply) {
        self.send_frame(caller, frame::encode(reply));
    }

    /// Sends a reply that the root has encoded.
    pub(crate) fn send_frame(&mut self, caller: Caller, frame: Vec<u8>) {
        if let Some(link) = self.callers.get_mut(&caller) {
            link.send_bytes(frame.into());
            link.flush();
        }
    }
}

impl Drop for QueryServer {
    /// A forked copy of this process may hold the listener too, and would never answer.
    fn drop(&mut self) {
        if let Some(listener) = &self.listener {
            let _ = shutdown(listener.as_raw_fd(), Shutdown::Both);
            // Those who have called already are hung up on.
            while abstract_socket::accept(listener).is_some() {}
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::ErrorKind;

    use super::*;

    #[test]
    fn a_job_that_waits_is_not_taken_for_one_that_has_ended() {
        let query_server = QueryServer::new();
        let inspector = query_server.inspector();
        let refusal = || inspector.summary().unwrap_err().kind();
        assert_eq!(refusal(), ErrorKind::WouldBlock);
        drop(query_server);
        assert_eq!(refusal(), ErrorKind::NotFound);
    }
}
