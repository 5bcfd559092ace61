//! Decides when a step must end, and why.
//!
//! A step in which no task joins is Slurm's affair, however its tasks end. So is one that Slurm is
//! ending itself, unless a rank aborts.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::record::OWN_FAILURE;
use crate::root::{Blame, DESERTION, describe_rank};
use crate::wire::launch::JobInfo;
use crate::wire::news::{Cause, RankFailure};

/// A death that Slurm may have caused is judged only after this, since word of that comes later.
pub(super) const SETTLE: Duration = Duration::from_secs(1);

/// The verdict is given once, so even a clear one waits this long for word of an earlier kill.
pub(super) const LAG: Duration = Duration::from_millis(200);

/// Why a step ends.
#[derive(Clone)]
pub(super) struct Verdict {
    pub(super) status: u8,
    pub(super) text: String,
    /// Whether every task has an agent that can end it, or will end by itself.
    pub(super) in_reach: bool,
}

impl Verdict {
    pub(super) fn new(status: u8, text: String) -> Self {
        Self {
            status,
            text,
            in_reach: true,
        }
    }

    pub(super) fn out_of_reach(text: String) -> Self {
        Self {
            status: OWN_FAILURE,
            text,
            in_reach: false,
        }
    }
}

/// Whether a task may have this status from one of the signals by which Slurm ends a step.
fn may_be_slurms(status: u8) -> bool {
    [libc::SIGINT, libc::SIGKILL, libc::SIGTERM].contains(&(i32::from(status) - 128))
}

#[derive(Default)]
pub(super) struct Judge {
    /// From the start of the tasks on.
    pub(super) job: Option<Arc<JobInfo>>,
    /// The first node whose agent went without a farewell. What fails after that follows from it.
    lost: Option<Verdict>,
    blame: Blame,
    /// When the step is to end over one of these two.
    due: Option<Instant>,
    /// How many nodes have ranks between init and finalize, and whether any ever had.
    wired: i64,
    any_joined: bool,
    /// The first rank or node to go missing, which those ranks would wait for; and until when.
    absence: Option<Verdict>,
    absence_due: Option<Instant>,
    /// Slurm is ending the step, and chooses how long tasks have to save their work.
    terminated: bool,
}

impl Judge {
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.due.into_iter().chain(self.absence_due).min()
    }

    pub(super) fn poll(&mut self, now: Instant) -> Option<Verdict> {
        let is_due = |due: &mut Instant| *due <= now;
        self.due
            .take_if(is_due)
            .or_else(|| self.absence_due.take_if(is_due))?;
        self.cause().or_else(|| self.absence.take())
    }

    /// What is likelier to be the cause than anything that goes wrong from now on.
    pub(super) fn cause(&self) -> Option<Verdict> {
        let culprit = || Some(self.describe(self.blame.culprit()?));
        self.lost.clone().or_else(culprit)
    }

    fn may_be_slurms_doing(&self, failure: &RankFailure) -> bool {
        !matches!(failure.cause, Cause::Abort { .. })
            && may_be_slurms(self.describe(failure).status)
    }

    /// A failure that stands, whatever Slurm does about it.
    fn own_failure(&self) -> Option<&RankFailure> {
        (self.blame.culprit()).filter(|failure| !self.may_be_slurms_doing(failure))
    }

    /// Whether any rank is between init and finalize.
    pub(super) fn has_joined_ranks(&self) -> bool {
        self.wired > 0
    }

    pub(super) fn is_terminated(&self) -> bool {
        self.terminated
    }

    fn describe(&self, failure: &RankFailure) -> Verdict {
        let host = self.job.as_ref().and_then(|job| {
            let node = job.ranks.node_of(failure.proc.rank)?;
            job.hosts.get(node as usize)
        });
        let (status, lines) = describe_rank(failure, host.map_or("", String::as_str));
        Verdict::new(status, lines.concat())
    }

    fn end_by(&mut self, due: Instant) {
        self.due = Some(self.due.map_or(due, |earlier| earlier.min(due)));
    }

    fn watch_absence(&mut self, now: Instant) {
        let matters = self.absence.is_some() && self.has_joined_ranks() && !self.terminated;
        self.absence_due = matters.then(|| self.absence_due.unwrap_or(now + DESERTION));
    }

    /// Something will not come that ranks in MPI may wait for.
    fn handle_absence(&mut self, now: Instant, verdict: Verdict) {
        self.absence.get_or_insert(verdict);
        self.watch_absence(now);
    }

    pub(super) fn handle_wired(&mut self, now: Instant, change: i32) {
        self.wired += i64::from(change);
        self.any_joined |= change > 0;
        self.watch_absence(now);
    }

    pub(super) fn handle_lost(&mut self, now: Instant, host: &str) {
        if self.terminated {
            return;
        }
        let text = format!("{host}: lost: its agent was killed, or the node is down");
        // Slurm may answer a task's failure by killing the step, agents and all.
        let verdict = match self.own_failure() {
            Some(failure) => Verdict {
                in_reach: false,
                ..self.describe(failure)
            },
            None => Verdict::out_of_reach(text),
        };
        let verdict = self.lost.get_or_insert(verdict).clone();
        match self.job {
            Some(_) => self.handle_absence(now, verdict),
            None => self.end_by(now + SETTLE),
        }
    }

    /// A rank ended without ever joining.
    pub(super) fn handle_outsider(&mut self, now: Instant, failure: &RankFailure) {
        let Verdict { status, text, .. } = self.describe(failure);
        let text = format!(
            "{text} without calling MPI_Init, and the other ranks would wait for it for ever"
        );
        self.handle_absence(now, Verdict::new(status.max(1), text));
    }

    /// A rank aborted, or ended between init and finalize.
    pub(super) fn handle_failure(&mut self, now: Instant, failure: RankFailure) {
        let is_abort = matches!(failure.cause, Cause::Abort { .. });
        if self.terminated && !is_abort {
            return;
        }
        let is_doubtful = self.may_be_slurms_doing(&failure);
        self.blame.add(now, failure);
        let wait = if is_doubtful {
            SETTLE
        } else {
            self.blame.patience().max(LAG)
        };
        self.end_by(now + wait);
    }

    /// Slurm has sent SIGTERM.
    pub(super) fn handle_terminated(&mut self, now: Instant) {
        (self.terminated, self.lost) = (true, None);
        if self.own_failure().is_none() {
            self.blame.excuse_deaths();
        }
        self.due = self.due.filter(|_| self.blame.culprit().is_some());
        self.watch_absence(now);
    }

    /// srun is about to exit with this status. What is not given here was Slurm's doing, or is in
    /// its report.
    pub(super) fn handle_over(&mut self, status: u8) -> Option<Verdict> {
        (self.due, self.absence_due) = (None, None);
        // Tasks that lose their server may crash of it, and only their agent could have told us.
        let orphans_failed =
            self.lost.is_some() && self.any_joined && status != 0 && !may_be_slurms(status);
        let has_failed = self.own_failure().is_some() || self.blame.any_aborted();
        self.cause().filter(|_| orphans_failed || has_failed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Exit;
    use crate::wire::Proc;

    fn after(cause: Cause) -> (Judge, Instant) {
        let (mut judge, now) = (Judge::default(), Instant::now());
        judge.handle_wired(now, 1);
        let failure = RankFailure {
            proc: Proc { job: 0, rank: 1 },
            pid: 1,
            cause,
            last_words: Default::default(),
        };
        judge.handle_failure(now, failure);
        (judge, now)
    }

    fn status(verdict: Option<Verdict>) -> Option<u8> {
        verdict.map(|verdict| verdict.status)
    }

    #[test]
    fn a_failure_stands_though_srun_ends_before_it_is_judged() {
        assert_eq!(status(after(Cause::Unfinalized).0.handle_over(0)), Some(1));
        let mut exited = after(Cause::Exit(Exit::Code(7))).0;
        assert_eq!(status(exited.handle_over(139)), Some(7));
        let mut terminated = after(Cause::Exit(Exit::Signal(15))).0;
        assert_eq!(status(terminated.handle_over(143)), None);
    }

    #[test]
    fn slurms_answer_to_a_failure_does_not_replace_it() {
        for (exit, on_sigterm, on_sigkill) in
            [(Exit::Code(7), Some(7), 7), (Exit::Signal(9), None, 125)]
        {
            let (mut judge, now) = after(Cause::Exit(exit));
            judge.handle_terminated(now);
            assert_eq!(status(judge.poll(now + SETTLE)), on_sigterm);

            let (mut judge, now) = after(Cause::Exit(exit));
            judge.handle_lost(now, "n1");
            let verdict = judge.poll(now + SETTLE).unwrap();
            assert_eq!((verdict.status, verdict.in_reach), (on_sigkill, false));
        }
    }
}
