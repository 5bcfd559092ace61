//! How the failure policy differs where the ranks are the tasks of a step under the srun plugin.
//!
//! A step in which no task is in MPI is Slurm's affair, however its tasks end. So is one that Slurm
//! is ending itself, unless a rank aborts. Agents report only those tasks as failed that end between
//! init and finalize.

use std::time::{Duration, Instant};

use super::failure_report::{Reason, describe_rank};
use super::{Root, Timer};
use crate::wire::node_event::{Cause, HostError, RankFailure};

/// A death that Slurm may have caused ends the step only after this, since word of that comes later.
pub(crate) const CANCELLATION_LAG: Duration = Duration::from_secs(1);

/// Whether a task may have this status from one of the signals by which Slurm ends a step.
pub(crate) fn may_be_slurms(status: u8) -> bool {
    [libc::SIGINT, libc::SIGKILL, libc::SIGTERM].contains(&(i32::from(status) - 128))
}

fn is_abort(failure: &RankFailure) -> bool {
    matches!(failure.cause, Cause::Abort { .. })
}

fn may_be_slurms_doing(failure: &RankFailure) -> bool {
    !is_abort(failure) && may_be_slurms(describe_rank(failure, "").0)
}

impl Root {
    /// Whether a rank has failed in a way that stands, whatever Slurm does about it.
    fn has_own_failure(&self) -> bool {
        let root_cause = &self.report.root_cause;
        root_cause.any_aborted()
            || root_cause
                .culprit()
                .is_some_and(|it| !may_be_slurms_doing(it))
    }

    pub(super) fn handle_task_failure(&mut self, now: Instant, failure: RankFailure) {
        if self.cancelled && !self.has_own_failure() {
            if !is_abort(&failure) {
                return;
            }
            self.report.excuse();
        }
        let is_doubtful = may_be_slurms_doing(&failure);
        self.report.add_failure(now, failure);
        let pause = if is_doubtful {
            CANCELLATION_LAG
        } else {
            self.report.root_cause.patience()
        };
        self.set(Timer::Stop, now, pause);
    }

    /// Slurm has sent SIGTERM, and chooses how long the tasks have to save their work.
    pub(super) fn handle_step_cancelled(&mut self, now: Instant) {
        if !self.stopping && !self.has_own_failure() {
            self.timers[Timer::Stop as usize] = None;
            self.timers[Timer::MissingRank as usize] = None;
            self.report.excuse();
            self.report.set(now, Reason::Cancelled);
        }
        self.stop_spawned_ranks(now);
    }

    /// Slurm may have signalled this step alone, and then the ranks in further steps would stay.
    /// An agent that Slurm has signalled ignores the order.
    pub(super) fn stop_spawned_ranks(&mut self, now: Instant) {
        let is_cancelled = matches!(self.report.reason(), Some(Reason::Cancelled));
        let have_tasks_ended = self.progress.job(0).is_some_and(|job| job.running == 0);
        if self.spec.tasks.is_some()
            && is_cancelled
            && have_tasks_ended
            && self.progress.launches() > 1
        {
            self.set(Timer::Stop, now, CANCELLATION_LAG);
        }
    }

    pub(super) fn handle_step_node_lost(&mut self, now: Instant, host_error: HostError) {
        // Slurm may answer a task's failure by killing the step, agents and all.
        if !self.cancelled && !self.has_own_failure() {
            self.report.add_host_error(now, host_error);
            self.watch_for_missing_rank(now);
        }
    }

    /// Whether ranks are in MPI while the step goes on without one of its nodes.
    pub(super) fn lacks_node(&self) -> bool {
        let is_lost = matches!(self.report.reason(), Some(Reason::Hosts));
        self.spec.tasks.is_some() && is_lost && self.progress.any_joined()
    }

    /// Drops a failure that was Slurm's doing or harmed nobody. Says whether what is left is a lost
    /// node, which is the cause only if tasks have failed too.
    pub(super) fn conclude_step(&mut self) -> bool {
        if self.spec.tasks.is_none() || self.stopping || self.progress.launches() == 0 {
            return false;
        }
        match self.report.reason() {
            // Without the head the agents end their tasks, which is none of Slurm's doing.
            Some(Reason::Hosts) if self.losses.handled => {
                return !self.report.host_errors().contains_key(&self.spec.head());
            }
            Some(Reason::Hosts) => self.report.excuse(),
            Some(Reason::Rank) if !self.has_own_failure() => self.report.excuse(),
            _ => {}
        }
        false
    }
}
