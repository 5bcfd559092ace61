//! When a failed job is run again, and how.

use crate::error::Error;
use nix::unistd::{Whence, lseek};
use prun::{Failure, FailureKind, Job, Outcome, Readers};
use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

/// Tells the ranks how many runs came before theirs.
const COUNT: &str = "PRUN_RESTART_COUNT";
/// Ranks that are cut off from prun are ended by their own host, within this time.
const STRAGGLERS: Duration = Duration::from_secs(5);

pub(crate) struct Restarts {
    most: u32,
    done: u32,
    /// That of the run which the last restart follows.
    status: Option<u8>,
    began: Instant,
    /// When the next run may begin.
    next: Instant,
    timeout: Option<Duration>,
    /// Where standard input stood at first, if it is a file.
    input_start: Option<libc::off_t>,
}

impl Restarts {
    pub(crate) fn new(most: u32, job: &mut Job) -> Self {
        let restarts = Self {
            most,
            done: 0,
            status: None,
            began: Instant::now(),
            next: Instant::now(),
            timeout: job.timeout,
            input_start: (most > 0)
                .then(|| lseek(io::stdin(), 0, Whence::SeekCur).ok())
                .flatten(),
        };
        if most > 0 {
            restarts.set_count(job);
        }
        restarts
    }

    fn set_count(&self, job: &mut Job) {
        let torch = job.torch.then_some("TORCHELASTIC_RESTART_COUNT");
        for name in [COUNT].into_iter().chain(torch) {
            job.environment.set.retain(|(other, _)| other != name);
            job.environment
                .set
                .push((name.into(), self.done.to_string().into()));
        }
    }

    /// If another run could mend this failure and one is left, makes the job ready for it and
    /// gives the line that says so.
    pub(crate) fn prepare(&mut self, outcome: &Outcome, job: &mut Job) -> Option<String> {
        let failure = outcome.failure.as_ref()?;
        let all_ended = outcome.ranks.iter().all(|rank| rank.exit.is_some());
        let any_cut_off = failure.kind() == FailureKind::Host && !all_ended;
        self.next = Instant::now()
            + if any_cut_off {
                STRAGGLERS
            } else {
                Duration::ZERO
            };
        // The time limit is for all runs together.
        job.timeout = self
            .timeout
            .map(|limit| limit.saturating_sub(self.next - self.began));
        let may_pass = matches!(failure.kind(), FailureKind::Rank(_) | FailureKind::Host);
        if !may_pass || self.done == self.most || job.timeout == Some(Duration::ZERO) {
            return None;
        }
        self.done += 1;
        self.status = Some(failure.status());
        self.set_count(job);
        let rewind = |start| lseek(io::stdin(), start, Whence::SeekSet).is_ok();
        let is_read = job.input.readers != Readers::Ranks(Vec::new());
        let input = match self.input_start.is_some_and(rewind) {
            false if is_read && !io::stdin().is_terminal() => {
                "\n  the input is a pipe, so what earlier runs took of it is not read again"
            }
            _ => "",
        };
        let left = job
            .timeout
            .map(|left| format!(", with {:.1} s of the time limit left", left.as_secs_f64()));
        let pause = match any_cut_off {
            true => format!(
                " in {} s, when the lost ranks have ended",
                STRAGGLERS.as_secs()
            ),
            false => String::new(),
        };
        Some(format!(
            "restart {} of {}{pause}{}{input}",
            self.done,
            self.most,
            left.unwrap_or_default()
        ))
    }

    /// A request that was good for an earlier run is refused for what became of that run.
    pub(crate) fn refusal(&self, failure: &Failure) -> Option<Error> {
        let status = self.status?;
        (failure.kind() == FailureKind::Request).then(|| Error {
            status,
            report: format!("cannot restart: {failure}"),
        })
    }

    /// Waits until the run that was prepared may begin, or a signal has ended the job.
    pub(crate) fn wait(&self) {
        while Instant::now() < self.next && !crate::signals::told_to_end() {
            std::thread::sleep(Duration::from_millis(50));
        }
    }
}
