//! Where a job's root takes questions from this user's other processes.

use std::collections::BTreeMap;
use std::os::unix::net::UnixListener;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use super::Inspector;
use super::caller::KIND;
use super::messages::{Question, Reply};
use crate::sys::poll::Wait;
use crate::sys::rendezvous;
use crate::wire::link::Link;

/// Further callers wait their turn.
const MOST_CALLERS: usize = 16;
/// How long the listener is left alone after it failed, as it does without a free descriptor.
const REST: Duration = Duration::from_millis(100);

static JOBS: AtomicU64 = AtomicU64::new(0);

/// Names one connection.
pub(crate) type Caller = u64;

pub(crate) struct Desk {
    inspector: Inspector,
    /// A job runs all the same where the kernel refuses one.
    listener: Option<UnixListener>,
    resting_until: Option<Instant>,
    callers: BTreeMap<Caller, Link>,
    next: Caller,
}

impl Desk {
    /// A desk that takes no questions until it is [opened](Self::open).
    pub(crate) fn new() -> Self {
        let id = match (std::process::id(), JOBS.fetch_add(1, Ordering::Relaxed)) {
            (pid, 0) => pid.to_string(),
            (pid, earlier) => format!("{pid}.{}", earlier + 1),
        };
        let inspector = Inspector::new(id, getrandom::u64().unwrap_or_default());
        Self {
            listener: None,
            inspector,
            resting_until: None,
            callers: BTreeMap::new(),
            next: 0,
        }
    }

    pub(crate) fn open(&mut self) {
        self.listener = rendezvous::listen(KIND, &self.inspector.name()).ok();
    }

    pub(crate) fn inspector(&self) -> Inspector {
        self.inspector.clone()
    }

    /// `tag` is given the caller that is ready, or none for the listener.
    pub(crate) fn watch<T: Copy>(&mut self, wait: &mut Wait<T>, tag: impl Fn(Option<Caller>) -> T) {
        self.resting_until.take_if(|end| *end <= Instant::now());
        wait.until(self.resting_until);
        if let (Some(listener), None) = (&self.listener, self.resting_until)
            && self.callers.len() < MOST_CALLERS
        {
            wait.readable(listener, tag(None));
        }
        for (&caller, link) in &self.callers {
            link.watch(wait, tag(Some(caller)));
        }
    }

    pub(crate) fn accept(&mut self) {
        let stream = self.listener.as_ref().and_then(rendezvous::accept);
        match stream.and_then(|stream| Link::new(stream.into(), None).ok()) {
            Some(link) => {
                self.callers.insert(self.next, link);
                self.next += 1;
            }
            None => self.resting_until = Some(Instant::now() + REST),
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
        if let Some(link) = self.callers.get_mut(&caller) {
            link.send(reply);
            link.flush();
        }
    }
}
