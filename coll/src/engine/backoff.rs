//! How a blocked collective waits.

use std::time::{Duration, Instant};

use prun_transport::Waiter;

use super::{TeamInfo, WATCH_PERIOD};

/// How long a call stands still before the idle hook runs, where ranks own cores and where not.
const HOOK_AFTER: [Duration; 2] = [Duration::from_micros(10), Duration::from_micros(300)];
/// How often a rank that shares its core only yields while it waits for shared memory. After a
/// switch its caches are cold, so a look at the transport would cost a third as much again.
const PLAIN_YIELDS: u32 = 4;
/// How long the last rank on a core waits for the other cores before it yields. That is about two
/// context switches.
pub(super) const LAST_RANK_SPINS: Duration = Duration::from_micros(5);

impl TeamInfo {
    /// Counts a blocking call on shared cores, and says whether the other ranks on this one have all
    /// begun it. They then wait too, so a yield would only pass the core round. Ranks outside the
    /// team might have work to do, so this is only for a team of a whole job on one node.
    #[inline(never)]
    pub(super) fn is_last_on_core(&self, call: u64) -> bool {
        // SAFETY: it has no arguments, and touches no memory of ours.
        let cpu = unsafe { libc::sched_getcpu() };
        self.node.ranks.len() == self.worker.size() && self.node.take_turn(cpu as usize, call)
    }
}

/// What blocked teams do after a pause, beside going on.
#[derive(Clone, Copy, Default)]
pub(super) struct Duties {
    /// Look for faults.
    pub(super) watch: bool,
    /// Ask to be woken, since the thread has begun to sleep.
    pub(super) request_wake: bool,
}

/// The transport's way of waiting, started afresh whenever the call moves on.
pub(super) struct Backoff<'a> {
    team: &'a TeamInfo,
    waiter: Waiter<'a>,
    /// Since when the call has stood still, if there is an idle hook.
    still_since: Option<Instant>,
    position: u64,
    pauses: u32,
    yields: u32,
    watched: Duration,
}

impl<'a> Backoff<'a> {
    pub(super) fn new(team: &'a TeamInfo) -> Self {
        Self {
            team,
            waiter: team.worker.waiter(),
            still_since: None,
            position: u64::MAX,
            pauses: 0,
            yields: 0,
            watched: Duration::ZERO,
        }
    }

    /// `position` changes when the call has moved on.
    #[inline]
    pub(super) fn pause(&mut self, position: u64, awaits_message: bool) -> Duties {
        if std::mem::replace(&mut self.position, position) != position {
            self.waiter.reset();
            (self.watched, self.still_since, self.yields) = (Duration::ZERO, None, 0);
        }
        if self.team.topology.crowded && !awaits_message && self.yields < PLAIN_YIELDS {
            self.yields += 1;
            std::thread::yield_now();
            return Duties::default();
        }
        // It fails only for ranks named to it; `faults::watch` looks after those.
        let _ = self.waiter.pause(&[]);
        self.pauses = self.pauses.wrapping_add(1);
        if let Some(hook) = self.team.idle_hook.get()
            && self.pauses.is_multiple_of(8)
        {
            let now = Instant::now();
            let still = now - *self.still_since.get_or_insert(now);
            if still >= HOOK_AFTER[usize::from(self.team.topology.crowded)] {
                hook();
            }
        }
        let watch =
            self.pauses.is_multiple_of(16) && self.waiter.elapsed() >= self.watched + WATCH_PERIOD;
        if watch {
            self.watched = self.waiter.elapsed();
        }
        Duties {
            watch,
            request_wake: self.waiter.is_asleep(),
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::tests::{barrier_request, job};

    #[test]
    fn a_rank_that_falls_asleep_asks_the_late_one_to_wake_it() {
        job(2, |world| {
            // Rank 1 waits for a flag, in a blocking call and in a request, and then for a free
            // slot.
            for scene in 0..3 {
                let team = world.subset(&[0, 1]).unwrap();
                let mut request = barrier_request(&team);
                while team.rank() == 0 && !team.0.info.node.has_sleepers() {
                    std::thread::yield_now();
                }
                match scene {
                    0 => team.barrier().unwrap(),
                    1 => request.post().and_then(|()| request.wait()).unwrap(),
                    _ => (0..40).for_each(|_| team.bcast(&mut [0u8], 1).unwrap()),
                }
            }
        });
    }

    #[test]
    fn a_rank_that_moves_on_wakes_its_sleepers() {
        job(2, |team| {
            // Rank 1 only reads, and so only releases. No rank waits for it, but for this request.
            let node = &team.0.info.node;
            (team.rank() == 1).then(|| node.request_wake(1));
            team.bcast(&mut [0u8], 0).unwrap();
            assert!(team.rank() == 0 || !node.has_sleepers());
        });
    }
}
