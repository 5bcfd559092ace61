//! `--max-restarts`, which decides when a failed job is run again, and prepares that run.

use crate::error::Error;
use crate::options::Id;
use crate::sources::Settings;
use crate::stdin_replay::{Replay, Spool};
use nix::unistd::{Whence, lseek};
use prun::binding::HostList;
use prun::options::Value;
use prun::rendezvous::ORPHAN_TIMEOUT;
use prun::{Failure, FailureKind, Job, Outcome, Readers};
use std::collections::HashSet;
use std::io::{self, IsTerminal};
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// This variable tells the ranks how many runs came before theirs.
const COUNT: &str = "PRUN_RESTART_COUNT";
const MAX_PAUSE: Duration = Duration::from_secs(86_400);

/// Returns the most restarts that the job may have.
pub(crate) fn limit(settings: &Settings) -> Result<u32, Error> {
    let count = |value: Value| value.number("a number of restarts, such as 3");
    Ok(settings.read(Id::MaxRestarts, count)?.unwrap_or(0))
}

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

    /// The number of runs that have failed.
    pub(crate) fn done(&self) -> u32 {
        self.done
    }

    fn set_count(&self, job: &mut Job) {
        let torch = [
            ("TORCHELASTIC_RESTART_COUNT", self.done),
            ("TORCHELASTIC_MAX_RESTARTS", self.max),
        ];
        let torch = torch.into_iter().filter(|_| job.torch);
        for (name, count) in torch.chain([(COUNT, self.done)]) {
            let set = &mut job.environment.set;
            set.retain(|(other, _)| other != name);
            set.push((name.into(), count.to_string().into()));
        }
    }

    /// Makes the job ready for a run that the launchers of all nodes have agreed on.
    pub(crate) fn follow(&mut self, done: u32, max: u32, job: &mut Job) {
        (self.done, self.max) = (done, max);
        job.timeout = (self.timeout).map(|limit| limit.saturating_sub(self.began.elapsed()));
        self.set_count(job);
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
        if job.torch {
            forget_lost_store(outcome, &mut job.environment);
        }
        // A pool leaves out the hosts that it has lost by itself.
        let lost = &mut job.placement.lost_hosts;
        if job.pool.is_none() {
            lost.extend(really_lost(outcome.lost_hosts()));
        }
        if !lost.is_empty() {
            line += &format!(" without {}", names(lost));
        }
        if has_lost_ranks {
            line += if lost.is_empty() { "" } else { "," };
            line += &format!(" in {} s, when the lost ranks have ended", pause.as_secs());
        }
        if let Some(left) = job.timeout {
            line += &format!(", with {:.1} s of the time limit left", left.as_secs_f64());
        }
        Some(line)
    }

    /// If a run was refused for want of the lost hosts, asks for them again, since they may be back,
    /// and returns the text that says so. No rank has started, so no restart is used up.
    pub(crate) fn readmit_hosts(&self, failure: Option<&Failure>, job: &mut Job) -> Option<String> {
        let lost = &mut job.placement.lost_hosts;
        let failure = failure.filter(|it| it.kind() == FailureKind::Request && !lost.is_empty())?;
        let lost = names(&std::mem::take(lost));
        Some(format!(
            "the job does not fit on the remaining hosts, so prun tries {lost} again\n  {failure}"
        ))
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

/// When a node fails, newer releases of Slurm end prun's daemons on all nodes of the job, so that all
/// seem lost. But Slurm takes only the failed ones out of the job.
fn really_lost(lost: &[String]) -> Vec<String> {
    let nodes_of_job = || {
        let id = std::env::var_os("SLURM_JOB_ID").filter(|_| lost.len() > 1)?;
        let mut squeue = Command::new("squeue");
        squeue.args(["--noheader", "--format=%N", "--jobs"]).arg(id);
        let listed = squeue.output().ok().filter(|it| it.status.success())?;
        let listed = String::from_utf8_lossy(&listed.stdout);
        let nodes = Vec::from_iter(listed.split_whitespace()).join(",");
        let nodes: HostList = nodes.parse().ok()?;
        Some(HashSet::<String>::from_iter(nodes.names().map(Into::into)))
    };
    let kept = nodes_of_job().unwrap_or_default();
    let failed = Vec::from_iter(lost.iter().filter(|it| !kept.contains(*it)).cloned());
    match failed.is_empty() {
        true => lost.to_vec(),
        false => failed,
    }
}

/// Lets prun choose `MASTER_ADDR` if rank 0's host may be among the lost. With the address that was
/// given for it, the next run would wait for a store that nobody opens. Before the launch, rank 0's
/// host is not known here.
fn forget_lost_store(outcome: &Outcome, environment: &mut prun::Environment) {
    let first = outcome.ranks.first();
    let is_first = |host: &String| first.is_none_or(|rank| *rank.host == **host);
    if outcome.lost_hosts().iter().any(is_first) {
        environment.set.retain(|(name, _)| name != "MASTER_ADDR");
        environment.export.retain(|name| name != "MASTER_ADDR");
    }
}

fn names(hosts: &[String]) -> String {
    const MOST_SHOWN: usize = 8;
    match hosts.split_at(hosts.len().min(MOST_SHOWN)) {
        (all, []) => all.join(", "),
        (first, rest) => format!("{} and {} more", first.join(", "), rest.len()),
    }
}
