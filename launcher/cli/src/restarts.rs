//! `--max-restarts`, which decides when a failed job is run again, and prepares that run.

use crate::error::Error;
use crate::stdin_replay::{Replay, Spool};
use nix::unistd::{Whence, lseek};
use prun::{Failure, FailureKind, Job, Outcome, Readers};
use std::io::{self, IsTerminal};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// This variable tells the ranks how many runs came before theirs.
const COUNT: &str = "PRUN_RESTART_COUNT";
/// Ranks that are cut off from prun are ended by their own host, within this time and their grace.
const ORPHAN_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_PAUSE: Duration = Duration::from_secs(86_400);

pub(crate) struct Restarts {
    max: u32,
    done: u32,
    /// The exit status of the run before the last restart.
    status: Option<u8>,
    began: Instant,
    /// The earliest time at which the next run may begin.
    next: Instant,
    timeout: Option<Duration>,
    input: Input,
}

/// How a later run gets the input again.
enum Input {
    /// No later run needs the input, or the user types it.
    Unchanged,
    /// The input is a file, and this was its first offset.
    Rewound(libc::off_t),
    Kept(Spool),
    Replaying(Replay),
}

impl Restarts {
    pub(crate) fn new(max: u32, job: &mut Job) -> Self {
        let restarts = Self {
            max,
            done: 0,
            status: None,
            began: Instant::now(),
            next: Instant::now(),
            timeout: job.timeout,
            input: match lseek(io::stdin(), 0, Whence::SeekCur) {
                _ if max == 0 || job.input.readers == Readers::Ranks(Vec::new()) => {
                    Input::Unchanged
                }
                Ok(start) => Input::Rewound(start),
                Err(_) if io::stdin().is_terminal() => Input::Unchanged,
                Err(_) => Input::Kept(Spool::default()),
            },
        };
        if max > 0 {
            restarts.set_count(job);
        }
        restarts
    }

    /// Gives the run that is about to start all of the input.
    pub(crate) fn begin_run(&mut self, job: &mut Job) -> io::Result<()> {
        match &mut self.input {
            Input::Rewound(start) => drop(lseek(io::stdin(), *start, Whence::SeekSet)?),
            Input::Kept(spool) => {
                let (replay, pipe) = Replay::start(std::mem::take(spool))?;
                job.input.source = Some(Arc::new(pipe));
                self.input = Input::Replaying(replay);
            }
            Input::Unchanged | Input::Replaying(_) => {}
        }
        Ok(())
    }

    /// Stops feeding the run, and fails if it did not get all of its input.
    pub(crate) fn end_run(&mut self) -> io::Result<()> {
        let outcome;
        (self.input, outcome) = match std::mem::replace(&mut self.input, Input::Unchanged) {
            Input::Replaying(replay) => {
                let (spool, outcome) = replay.finish();
                (Input::Kept(spool), outcome)
            }
            other => (other, Ok(())),
        };
        outcome
    }

    /// Says why no further run could have all of the input, if that is so.
    pub(crate) fn replay_error(&self) -> Option<String> {
        let Input::Kept(Spool {
            error: Some(error), ..
        }) = &self.input
        else {
            return None;
        };
        Some(format!(
            "cannot restart: the input could not be kept in $TMPDIR ({error}); give it as a file"
        ))
    }

    fn set_count(&self, job: &mut Job) {
        let torch = job.torch.then_some("TORCHELASTIC_RESTART_COUNT");
        for name in [COUNT].into_iter().chain(torch) {
            let set = &mut job.environment.set;
            set.retain(|(other, _)| other != name);
            set.push((name.into(), self.done.to_string().into()));
        }
    }

    /// If another run could overcome this failure and one is left, makes the job ready for it and
    /// returns the line that says so.
    pub(crate) fn prepare(&mut self, outcome: &Outcome, job: &mut Job) -> Option<String> {
        let failure = outcome.failure.as_ref()?;
        let has_lost_ranks = outcome.has_lost_ranks();
        let to_notice = match failure.kind() {
            FailureKind::Host => Duration::ZERO,
            // A job that is ending gives a silent host up long before that host gives up the job.
            _ => job.remote.liveness,
        };
        let to_end = ORPHAN_TIMEOUT.saturating_add(job.grace);
        let pause = match has_lost_ranks {
            true => to_end.saturating_add(to_notice).min(MAX_PAUSE),
            false => Duration::ZERO,
        };
        self.next = Instant::now() + pause;
        // The time limit is for all runs together.
        let used = self.next - self.began;
        job.timeout = self.timeout.map(|limit| limit.saturating_sub(used));
        let is_transient = matches!(failure.kind(), FailureKind::Rank(_) | FailureKind::Host);
        if !is_transient || self.done == self.max || job.timeout == Some(Duration::ZERO) {
            return None;
        }
        self.done += 1;
        self.status = Some(failure.status());
        self.set_count(job);
        let mut line = format!("restart {} of {}", self.done, self.max);
        if has_lost_ranks {
            line += &format!(" in {} s, when the lost ranks have ended", pause.as_secs());
        }
        if let Some(left) = job.timeout {
            line += &format!(", with {:.1} s of the time limit left", left.as_secs_f64());
        }
        Some(line)
    }

    /// Reports a restart whose request is refused, with the status of the run before it.
    pub(crate) fn refusal(&self, failure: &Failure) -> Option<Error> {
        let status = (self.status).filter(|_| failure.kind() == FailureKind::Request)?;
        Some(Error::new(status, format!("cannot restart: {failure}")))
    }

    /// Waits until the run that was prepared may begin, or a signal has ended the job.
    pub(crate) fn wait(&self) {
        while Instant::now() < self.next && !crate::signals::stop_requested() {
            std::thread::sleep(Duration::from_millis(50));
        }
    }
}
