//! Liveness by counting ticks.
//!
//! Time is counted only while this process runs: however long it was stopped, that is one tick. So
//! two ends that are suspended together never take each other for dead.

use std::time::{Duration, Instant};

const TICKS: u32 = 10;
/// Leaves a tenth of the time limit, or more, for ending the job.
const SILENT_TICKS: u32 = TICKS - 1;
const SHORTEST_TICK: Duration = Duration::from_millis(10);

/// The clock on which heartbeats are sent and silence is counted.
#[derive(Debug)]
pub(crate) struct Pulse {
    period: Duration,
    next: Instant,
}

impl Pulse {
    pub(crate) fn new(now: Instant, liveness: Duration) -> Self {
        let period = (liveness / TICKS).max(SHORTEST_TICK);
        Self {
            period,
            next: crate::after(now, period),
        }
    }

    pub(crate) fn next(&self) -> Instant {
        self.next
    }

    /// Whether a tick is due, which this call takes.
    pub(crate) fn tick(&mut self, now: Instant) -> bool {
        let due = now >= self.next;
        if due {
            self.next = crate::after(now, self.period);
        }
        due
    }

    /// What is said of a peer that has been given up.
    pub(crate) fn verdict(&self) -> String {
        let silence = crate::words::seconds(self.period * (SILENT_TICKS - 1));
        format!(
            "no answer for {silence}; it is down, cut off or its agent is stopped (--liveness-timeout sets the wait)"
        )
    }
}

/// How long one peer has been silent.
#[derive(Debug, Default)]
pub(crate) struct Silence(u32);

impl Silence {
    pub(crate) fn heard(&mut self) {
        self.0 = 0;
    }

    /// Counts a tick, and says whether the peer is now given up.
    pub(crate) fn too_long(&mut self) -> bool {
        self.0 = self.0.saturating_add(1);
        self.0 >= SILENT_TICKS
    }
}
