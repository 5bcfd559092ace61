//! One level-triggered wait on a set of descriptors, each with a tag.

use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant};

/// The descriptors for one wait. A hang-up or an error counts as ready.
pub(crate) struct Wait<T> {
    fds: Vec<libc::pollfd>,
    tags: Vec<T>,
    deadline: Option<Instant>,
}

impl<T> Wait<T> {
    pub(crate) fn new() -> Self {
        Self {
            fds: Vec::new(),
            tags: Vec::new(),
            deadline: None,
        }
    }

    pub(crate) fn readable(&mut self, fd: impl AsFd, tag: T) {
        self.add(fd, libc::POLLIN, tag);
    }

    pub(crate) fn writable(&mut self, fd: impl AsFd, tag: T) {
        self.add(fd, libc::POLLOUT, tag);
    }

    /// Waits for the other end to close, whatever is left to read.
    pub(crate) fn hung_up(&mut self, fd: impl AsFd, tag: T) {
        self.add(fd, libc::POLLRDHUP, tag);
    }

    fn add(&mut self, fd: impl AsFd, events: libc::c_short, tag: T) {
        let fd = fd.as_fd().as_raw_fd();
        self.fds.push(libc::pollfd {
            fd,
            events,
            revents: 0,
        });
        self.tags.push(tag);
    }

    /// Ends the wait no later than this.
    pub(crate) fn until(&mut self, deadline: Option<Instant>) {
        self.deadline = self.deadline.into_iter().chain(deadline).min();
    }

    /// Blocks, and gives the tags of what is ready: none after a deadline or an interruption.
    pub(crate) fn run(mut self) -> impl Iterator<Item = T> {
        let millis = self.deadline.map_or(-1, |deadline| {
            let left = deadline.saturating_duration_since(Instant::now());
            libc::c_int::try_from(left.as_nanos().div_ceil(1_000_000)).unwrap_or(libc::c_int::MAX)
        });
        let count = self.fds.len() as libc::nfds_t;
        // SAFETY: the pointer and the count describe `fds`.
        unsafe { libc::poll(self.fds.as_mut_ptr(), count, millis) };
        let all = self.fds.into_iter().zip(self.tags);
        all.filter(|(fd, _)| fd.revents != 0).map(|(_, tag)| tag)
    }
}

/// Waits until a descriptor is readable or the deadline has passed, and says which.
pub(crate) fn await_readable(fd: impl AsFd, deadline: Option<Instant>) -> bool {
    await_ready(fd, libc::POLLIN, deadline)
}

/// Waits until a descriptor is writable or the deadline has passed, and says which.
pub(crate) fn await_writable(fd: impl AsFd, deadline: Option<Instant>) -> bool {
    await_ready(fd, libc::POLLOUT, deadline)
}

fn await_ready(fd: impl AsFd, events: libc::c_short, deadline: Option<Instant>) -> bool {
    loop {
        let mut wait = Wait::new();
        wait.add(&fd, events, ());
        wait.until(deadline);
        if wait.run().next().is_some() {
            return true;
        }
        if deadline.is_some_and(|deadline| deadline <= Instant::now()) {
            return false;
        }
    }
}

/// Whether the other end has closed, whatever is left to read.
pub(crate) fn has_hung_up(fd: impl AsFd) -> bool {
    await_ready(fd, libc::POLLRDHUP, Some(Instant::now()))
}

/// A deadline. Users may ask for more time than a clock can hold; a century is as good.
pub(crate) fn after(now: Instant, wait: Duration) -> Instant {
    now + wait.min(Duration::from_secs(100 * 365 * 86_400))
}
