//! The time that this process spends inside MPI's functions.

use std::cell::Cell;
use std::cmp::Reverse;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{LazyLock, Mutex, PoisonError};
use std::time::{Duration, Instant};

/// A loop that only polls, as with `MPI_Test`, waits also between its calls. So a gap between two
/// polls that is shorter than this many nanoseconds counts as time in MPI.
const POLL_GAP: u64 = 1000;

static IS_ON: AtomicBool = AtomicBool::new(false);
static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
/// The functions that have been called.
static CALLED: Mutex<Vec<&'static Tally>> = Mutex::new(Vec::new());
/// The threads that are inside MPI.
static INSIDE: AtomicUsize = AtomicUsize::new(0);
/// The times at which the last thread left MPI, less those at which the first entered. So it is the
/// time with any thread inside, whenever none is, and threads need no lock to keep it.
static TOTAL: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// One function of MPI may be built on others, and only the outermost counts.
    static IS_INSIDE: Cell<bool> = const { Cell::new(false) };
    /// When this thread's last call returned, if that was a poll.
    static POLLED_AT: Cell<Option<u64>> = const { Cell::new(None) };
}

#[inline(always)]
pub(crate) fn is_on() -> bool {
    IS_ON.load(Relaxed)
}

pub(super) fn switch(on: bool) {
    IS_ON.store(on, Relaxed);
}

fn now() -> u64 {
    EPOCH.elapsed().as_nanos() as u64
}

/// The time during which any thread was inside MPI. None may be now.
pub(super) fn total() -> Duration {
    Duration::from_nanos(TOTAL.load(Relaxed))
}

/// The functions that took longest, with their times summed over threads.
pub(super) fn longest(count: usize) -> Vec<(String, Duration)> {
    let called = CALLED.lock().unwrap_or_else(PoisonError::into_inner);
    let time = |tally: &Tally| Duration::from_nanos(tally.nanoseconds.load(Relaxed));
    let mut all = Vec::from_iter(called.iter().map(|it| (it.name.to_owned(), time(it))));
    all.sort_by_key(|&(_, time)| Reverse(time));
    all.truncate(count);
    all
}

/// The time in one function.
pub(crate) struct Tally {
    name: &'static str,
    /// Whether the function returns at once, and is called in a loop in order to wait.
    polls: bool,
    is_listed: AtomicBool,
    nanoseconds: AtomicU64,
}

impl Tally {
    pub(crate) const fn new(name: &'static str, polls: bool) -> Self {
        Self {
            name,
            polls,
            is_listed: AtomicBool::new(false),
            nanoseconds: AtomicU64::new(0),
        }
    }

    #[inline(always)]
    pub(crate) fn time<T>(&'static self, call: impl FnOnce() -> T) -> T {
        let _visit = self.enter();
        call()
    }

    #[inline(never)]
    fn enter(&'static self) -> Option<Visit> {
        if IS_INSIDE.replace(true) {
            return None;
        }
        if !self.is_listed.load(Relaxed) && !self.is_listed.swap(true, Relaxed) {
            (CALLED.lock().unwrap_or_else(PoisonError::into_inner)).push(self);
        }
        let now = now();
        let polled = (POLLED_AT.get()).filter(|&then| self.polls && now - then < POLL_GAP);
        let since = polled.unwrap_or(now);
        if INSIDE.fetch_add(1, Relaxed) == 0 {
            TOTAL.fetch_sub(since, Relaxed);
        }
        Some(Visit { tally: self, since })
    }
}

/// A thread's stay in one call. It also ends if an error handler of the program's throws.
struct Visit {
    tally: &'static Tally,
    since: u64,
}

impl Drop for Visit {
    #[inline(never)]
    fn drop(&mut self) {
        let now = now();
        (self.tally.nanoseconds).fetch_add(now - self.since, Relaxed);
        if INSIDE.fetch_sub(1, Relaxed) == 1 {
            TOTAL.fetch_add(now, Relaxed);
        }
        POLLED_AT.set(self.tally.polls.then_some(now));
        IS_INSIDE.set(false);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn nested_and_concurrent_calls_count_once() {
        static OUTER: Tally = Tally::new("outer", false);
        static INNER: Tally = Tally::new("inner", false);
        let (began, both, pause) = (Instant::now(), Barrier::new(2), Duration::from_millis(20));
        let call = || {
            OUTER.time(|| {
                both.wait();
                INNER.time(|| std::thread::sleep(pause));
            })
        };
        std::thread::scope(|scope| {
            scope.spawn(call);
            call();
        });
        assert!((pause..=began.elapsed()).contains(&total()));
        let calls = longest(5);
        assert_eq!((calls.len(), calls[0].0.as_str()), (1, "outer"));
        assert!(calls[0].1 >= 2 * pause);
    }
}
