//! The events on their way from a job's thread to its owner.
//!
//! It is a channel that can also be waited for with `poll`, so that one thread can follow many jobs.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Instant;

use nix::sys::eventfd::EventFd;

use crate::{Event, NoEvent};

#[derive(Debug, Default)]
pub(super) struct Queue {
    state: Mutex<State>,
    changed: Condvar,
    /// This is readable exactly while the state [has events](State::has_events). Few owners ask for it.
    flag: OnceLock<EventFd>,
}

#[derive(Debug, Default)]
struct State {
    events: VecDeque<Event>,
    ended: bool,
}

impl State {
    fn has_events(&self) -> bool {
        self.ended || !self.events.is_empty()
    }
}

impl Queue {
    pub(super) fn open() -> (EventSender, Arc<Self>) {
        let queue = Arc::new(Self::default());
        (EventSender(queue.clone()), queue)
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes a change that leaves an event.
    fn add(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.lock();
        let had_events = state.has_events();
        change(&mut state);
        if !had_events {
            let _ = self.flag.get().map(|flag| flag.write(1));
            drop(state);
            self.changed.notify_one();
        }
    }

    /// Takes the oldest event. Without a deadline it waits for one, or for the end.
    pub(super) fn take(&self, deadline: Option<Instant>) -> Result<Event, NoEvent> {
        let mut state = self.lock();
        while !state.has_events() {
            state = match deadline.map(|at| at.saturating_duration_since(Instant::now())) {
                Some(left) if left.is_zero() => return Err(NoEvent::Yet),
                Some(left) => {
                    let waited = self.changed.wait_timeout(state, left);
                    waited.unwrap_or_else(PoisonError::into_inner).0
                }
                None => (self.changed.wait(state)).unwrap_or_else(PoisonError::into_inner),
            };
        }
        let event = state.events.pop_front().ok_or(NoEvent::Ended)?;
        if !state.has_events() {
            let _ = self.flag.get().map(EventFd::read);
        }
        Ok(event)
    }

    /// Whether the job is over, so that no event is still to be added.
    pub(super) fn has_ended(&self) -> bool {
        self.lock().ended
    }

    pub(super) fn len(&self) -> usize {
        self.lock().events.len()
    }

    pub(super) fn descriptor(&self) -> io::Result<BorrowedFd<'_>> {
        let state = self.lock();
        if let Some(flag) = self.flag.get() {
            return Ok(flag.as_fd());
        }
        let flag = EventFd::from_value_and_flags(state.has_events().into(), super::EVENT_FD_FLAGS)?;
        Ok(self.flag.get_or_init(|| flag).as_fd())
    }
}

/// The job's end of the queue. Dropping it says that the job is over.
#[derive(Debug)]
pub(crate) struct EventSender(Arc<Queue>);

impl EventSender {
    pub(crate) fn send(&self, event: Event) {
        self.0.add(|state| state.events.push_back(event));
    }
}

impl Drop for EventSender {
    fn drop(&mut self) {
        self.0.add(|state| state.ended = true);
    }
}
