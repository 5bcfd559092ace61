//! Which of several failed ranks is the cause, and which only followed.
//!
//! A dying rank's sockets close before its agent hears of its end, so word of a peer's reaction may
//! come first. Libraries react in every way: Open MPI 5 aborts, MPICH 5 gets SIGSEGV. So the way in
//! which a rank ends says little, and the first rank to be gone is blamed. Three things follow:
//!
//! - A rank that has aborted and is still there has caused nothing, and gives way to one that dies.
//!   The PMIx server keeps it there for [`ABORT_PAUSE`], since the library would exit at once.
//!   The pause ends sooner if every node answers that none of its ranks is dying.
//! - SIGKILL is no reaction to a peer, so any other failure gives way to it.
//! - Python takes long to exit, so of recorded exceptions the one that was raised first is blamed.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use prun_pmix_server::ABORT_PAUSE;

use crate::Exit;
use crate::wire::Proc;
use crate::wire::node_event::{Cause, RankFailure};

/// How long after the first failure its cause may still be heard of.
pub(crate) const DOUBT: Duration = ABORT_PAUSE.saturating_add(Duration::from_millis(250));

#[derive(Default)]
pub(crate) struct RootCause {
    first_heard: Option<Instant>,
    /// Every rank that failed of its own accord.
    failed: BTreeSet<Proc>,
    abort: Option<RankFailure>,
    /// The death that is blamed in place of the abort, if there is one.
    death: Option<RankFailure>,
    any_gone: bool,
}

fn is_kill(failure: &RankFailure) -> bool {
    match failure.cause {
        Cause::Exit(exit) => exit == Exit::Signal(libc::SIGKILL as u8),
        Cause::OutOfMemory => true,
        Cause::Unfinalized(_) | Cause::Abort { .. } | Cause::Exception { .. } => false,
    }
}

fn was_raised_before(failure: &RankFailure, other: &RankFailure) -> bool {
    match (&failure.cause, &other.cause) {
        (Cause::Exception { raised, .. }, Cause::Exception { raised: then, .. }) => raised < then,
        _ => false,
    }
}

impl RootCause {
    /// Takes an abort or a death. A rank that aborts is heard of twice.
    pub(crate) fn add(&mut self, now: Instant, failure: RankFailure) {
        let in_time = now <= *self.first_heard.get_or_insert(now) + DOUBT;
        let is_new = self.failed.insert(failure.proc);
        if let Cause::Abort { .. } = failure.cause {
            self.abort.get_or_insert(failure);
            return;
        }
        let is_first_gone = !std::mem::replace(&mut self.any_gone, true);
        let is_first_kill = is_kill(&failure) && !self.death.as_ref().is_some_and(is_kill);
        let is_earlier = (self.death.as_ref()).is_some_and(|it| was_raised_before(&failure, it));
        if is_new && (is_earlier || in_time && (is_first_gone || is_first_kill)) {
            self.death = Some(failure);
        }
    }

    /// Takes any rank's exit, and says whether it is the first of a rank that has aborted. MPICH 5's
    /// `MPI_Abort` returns, so the rank may go on to exit with 0, which is no failure of its own.
    pub(crate) fn add_exit(&mut self, proc: Proc) -> bool {
        self.failed.contains(&proc) && !std::mem::replace(&mut self.any_gone, true)
    }

    /// The deaths so far were another's doing.
    pub(crate) fn excuse_deaths(&mut self) {
        self.death = None;
    }

    pub(crate) fn culprit(&self) -> Option<&RankFailure> {
        self.death.as_ref().or(self.abort.as_ref())
    }

    /// The ranks that failed too.
    pub(crate) fn others(&self) -> impl Iterator<Item = Proc> {
        let culprit = self.culprit().map(|failure| failure.proc);
        (self.failed.iter().copied()).filter(move |&proc| Some(proc) != culprit)
    }

    pub(crate) fn any_aborted(&self) -> bool {
        self.abort.is_some()
    }

    /// How long to wait before the ranks are ended, which would hide a death that is still unheard.
    pub(crate) fn patience(&self) -> Duration {
        if self.any_gone { Duration::ZERO } else { DOUBT }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SEGV: Cause = Cause::Exit(Exit::Signal(11));
    const KILL: Cause = Cause::Exit(Exit::Signal(9));
    const EXIT: Cause = Cause::Exit(Exit::Code(7));
    const ABORT: Cause = Cause::Abort {
        code: 14,
        message: String::new(),
    };

    /// The rank that is blamed, of those that are heard to fail at these milliseconds.
    fn cause(failures: &[(u64, u32, Cause)]) -> u32 {
        let (start, mut root_cause) = (Instant::now(), RootCause::default());
        for (millis, rank, cause) in failures.iter().cloned() {
            let failure = RankFailure {
                proc: Proc { job: 0, rank },
                pid: 1,
                cause,
                stderr_tail: Default::default(),
            };
            root_cause.add(start + Duration::from_millis(millis), failure);
        }
        root_cause.culprit().unwrap().proc.rank
    }

    #[test]
    fn an_abort_gives_way_to_a_death_only_while_its_rank_is_there() {
        let unfinalized = Cause::Unfinalized(prun_pmix_server::Client::Pmix);
        for death in [SEGV, EXIT, unfinalized] {
            let death = |millis| (millis, 8, death.clone());
            let abort = |rank| (0, rank, ABORT);
            assert_eq!(cause(&[abort(1), abort(2), death(9), (9, 3, SEGV)]), 8);
            assert_eq!(cause(&[abort(1), (1, 1, EXIT), death(9)]), 1);
            assert_eq!(cause(&[abort(1), abort(2), (1, 2, EXIT), death(9)]), 1);
            assert_eq!(cause(&[abort(1), death(5000)]), 1);
            assert_eq!(cause(&[death(0), abort(1), (1, 1, EXIT)]), 8);
        }
    }

    #[test]
    fn the_wait_for_a_cause_ends_when_the_rank_that_aborted_exits() {
        let (mut root_cause, rank) = (RootCause::default(), |rank| Proc { job: 0, rank });
        let abort = RankFailure {
            proc: rank(1),
            pid: 1,
            cause: ABORT,
            stderr_tail: Default::default(),
        };
        root_cause.add(Instant::now(), abort);
        assert!(!root_cause.add_exit(rank(2)) && root_cause.patience() == DOUBT);
        assert!(root_cause.add_exit(rank(1)) && root_cause.patience().is_zero());
    }

    #[test]
    fn of_exceptions_the_first_that_was_raised_is_blamed_however_late_it_is_heard() {
        let raised = |millis| Cause::Exception {
            exit: Exit::Code(1),
            raised: Duration::from_millis(millis),
            message: String::new(),
        };
        let failures = [
            (0, 1, raised(20)),
            (5000, 2, raised(10)),
            (5001, 3, raised(15)),
        ];
        assert_eq!(cause(&failures), 2);
        assert_eq!(cause(&[(0, 1, SEGV), (1, 2, raised(10))]), 1);
        assert_eq!(cause(&[(0, 1, raised(10)), (1, 2, KILL)]), 2);
    }

    #[test]
    fn of_deaths_the_first_is_blamed_unless_another_was_killed() {
        assert_eq!(cause(&[(0, 1, EXIT), (1, 2, SEGV)]), 1);
        assert_eq!(cause(&[(0, 1, SEGV), (1, 2, KILL), (2, 3, KILL)]), 2);
        assert_eq!(cause(&[(0, 1, EXIT), (1, 2, Cause::OutOfMemory)]), 2);
        assert_eq!(cause(&[(0, 1, ABORT), (1, 1, EXIT), (2, 2, KILL)]), 2);
        assert_eq!(cause(&[(0, 1, ABORT), (1, 2, ABORT), (2, 2, KILL)]), 1);
        assert_eq!(cause(&[(0, 1, SEGV), (5000, 2, KILL)]), 1);
    }
}
