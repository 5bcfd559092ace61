//! Under Slurm a signal may come three ways, and each rank is to get it once.
//!
//! Slurm signals a step's tasks, which here are the keepers; with some kinds of process tracking it
//! signals every process of the step, ranks and agent included; and it may signal `prun`, which
//! forwards. So a signal to pass on waits a moment, and is dropped if the agent got it from Slurm.

use std::collections::HashMap;
use std::time::{Duration, Instant};

const WAIT: Duration = Duration::from_millis(200);
/// Two signals of one kind within this time are taken for one.
const SAME: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct SignalDedup {
    delivered: HashMap<i32, Instant>,
    waiting: Vec<(i32, Instant)>,
}

impl SignalDedup {
    /// Slurm has sent this to every process.
    pub(super) fn delivered(&mut self, now: Instant, signal: i32) {
        self.waiting.retain(|&(waiting, _)| waiting != signal);
        self.delivered.insert(signal, now);
    }

    /// The ranks are to have this, unless they have had it.
    pub(super) fn request(&mut self, now: Instant, signal: i32) {
        if self
            .delivered
            .get(&signal)
            .is_none_or(|&then| now >= then + SAME)
        {
            self.waiting.push((signal, now + WAIT));
        }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.waiting.first().map(|&(_, due)| due)
    }

    /// A signal to send now.
    pub(super) fn poll(&mut self, now: Instant) -> Option<i32> {
        let &(signal, _) = self.waiting.first().filter(|&&(_, due)| due <= now)?;
        self.delivered(now, signal);
        Some(signal)
    }
}

/// Tells the end of a job from a mere SIGTERM, such as `sbatch --signal=TERM@120` asks for: only
/// when it is ending a job does Slurm send SIGCONT as well, in either order.
#[derive(Default)]
pub(super) struct Cancellation {
    terminated: Option<Instant>,
    continued: Option<Instant>,
}

impl Cancellation {
    /// Takes a signal from Slurm, and says whether it shows that Slurm is ending the job.
    pub(super) fn is_shown_by(&mut self, now: Instant, signal: i32) -> bool {
        let (this, other) = match signal {
            libc::SIGTERM => (&mut self.terminated, self.continued),
            libc::SIGCONT => (&mut self.continued, self.terminated),
            _ => return false,
        };
        *this = Some(now);
        other.is_some_and(|then| now < then + SAME)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signal_is_sent_once_and_not_at_all_if_slurm_sent_it() {
        let (mut dedup, start) = (SignalDedup::default(), Instant::now());
        [10, 10, 15]
            .into_iter()
            .for_each(|signal| dedup.request(start, signal));
        dedup.delivered(start, 15);
        assert_eq!(dedup.poll(start), None);
        assert_eq!(
            [dedup.poll(start + WAIT), dedup.poll(start + WAIT)],
            [Some(10), None]
        );
        dedup.request(start + 2 * WAIT, 10);
        assert_eq!(dedup.deadline(), None);
        dedup.request(start + 2 * SAME, 10);
        assert_eq!(dedup.poll(start + 3 * SAME), Some(10));
    }
}
