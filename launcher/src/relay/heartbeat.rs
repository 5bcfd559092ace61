//! Liveness by counting ticks.
//!
//! Time is counted only while this process runs: however long it was stopped, that is one tick. So
//! two ends that are suspended together never take each other for dead.

use std::time::{Duration, Instant};

use crate::text::seconds;

/// A time limit is cut into at least this many ticks.
const FEWEST_TICKS: u32 = 10;
const SHORTEST_TICK: Duration = Duration::from_millis(10);
/// Heartbeats are never further apart, whatever the time limit.
pub(crate) const LONGEST_TICK: Duration = Duration::from_secs(3);
/// A peer that has been silent for this long has missed three heartbeats. That is no reason to end
/// a job, but a job that is ending anyway does not wait for it.
pub(crate) const OVERDUE: Duration = LONGEST_TICK.saturating_mul(3);
/// The user is told of a host that has been silent for this long.
pub(crate) const NOTABLE: Duration = Duration::from_secs(30);
/// One read of this many bytes shows that a link carries data, and not only heartbeats.
pub(crate) const BULK: usize = 1000;

/// The clock on which heartbeats are sent and silence is counted.
#[derive(Debug)]
pub(crate) struct Heartbeat {
    liveness: Duration,
    period: Duration,
    next: Instant,
}

impl Heartbeat {
    pub(crate) fn new(now: Instant, liveness: Duration) -> Self {
        let period = (liveness / FEWEST_TICKS).clamp(SHORTEST_TICK, LONGEST_TICK);
        Self {
            liveness: liveness.max(period * FEWEST_TICKS),
            period,
            next: crate::sys::poll::after(now, period),
        }
    }

    pub(crate) fn next(&self) -> Instant {
        self.next
    }

    /// Whether a tick is due, which this call takes.
    pub(crate) fn tick(&mut self, now: Instant) -> bool {
        let due = now >= self.next;
        if due {
            self.next = crate::sys::poll::after(now, self.period);
        }
        due
    }
}

/// How long one peer has been silent.
#[derive(Debug, Default)]
pub(crate) struct Silence {
    /// The time since the first tick that followed its last bytes.
    length: Option<Duration>,
    /// The part of that time in which its kernel still acknowledged what was sent.
    acknowledged: Duration,
    /// The length at the last report.
    reported: Option<Duration>,
}

impl Silence {
    /// Ends the silence. Gives its length if it had been reported.
    pub(crate) fn heard(&mut self) -> Option<Duration> {
        let past = std::mem::take(self);
        past.reported.map(|_| past.length())
    }

    /// The peer's host is there, though the peer may be suspended.
    pub(crate) fn acknowledged(&mut self) {
        self.acknowledged = self.length();
    }

    /// Counts a tick.
    pub(crate) fn count(&mut self, heartbeat: &Heartbeat) {
        let longer = |length: Duration| length.saturating_add(heartbeat.period);
        self.length = Some(self.length.map_or(Duration::ZERO, longer));
    }

    pub(crate) fn length(&self) -> Duration {
        self.length.unwrap_or_default()
    }

    pub(crate) fn is_overdue(&self) -> bool {
        self.length() >= OVERDUE
    }

    /// Whether the peer has reached the time limit.
    pub(crate) fn is_too_long(&self, heartbeat: &Heartbeat) -> bool {
        self.length() - self.acknowledged >= heartbeat.liveness
    }

    /// Gives the length once when the peer is overdue, and once more when that is notable.
    pub(crate) fn take_report(&mut self) -> Option<Duration> {
        let length = self.length();
        let is_passed = |&mark: &Duration| self.reported < Some(mark) && mark <= length;
        let is_due = [OVERDUE, NOTABLE].iter().any(is_passed);
        is_due.then(|| *self.reported.insert(length))
    }

    /// What is said of a peer that is given up now.
    pub(crate) fn verdict(&self, heartbeat: &Heartbeat) -> String {
        let (length, why) = match self.is_too_long(heartbeat) {
            true => (
                heartbeat.liveness,
                "it is down, cut off or its daemon is stopped (--liveness-timeout sets the wait)",
            ),
            false => (self.length(), "its ranks may still be running"),
        };
        format!("no answer for {}; {why}", seconds(length))
    }
}
