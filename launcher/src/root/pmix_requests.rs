//! What ranks ask of the root, and what they are told of each other's ends.

use std::collections::BTreeSet;
use std::time::Instant;

use prun_pmix_server::{Answer, Loss, Peer, Refusal, Request, Stage};

use super::Root;
use super::finalized_ranks::{FinalizedRanks, loss};
use crate::Exit;
use crate::wire::node_event::{Asker, Cause, RankFailure};
use crate::wire::{Down, JobEvent, JobId, Proc};

/// Losses that the nodes have yet to hear of.
#[derive(Default)]
pub(super) struct Losses {
    /// Failed ranks whose exit is still to come.
    failing: BTreeSet<Proc>,
    untold: Vec<(Proc, Loss)>,
    /// Until a rank has joined nobody listens, and a job of many failing commands costs nothing.
    pub(super) handled: bool,
    pub(super) finalized: FinalizedRanks,
}

impl Root {
    pub(super) fn handle_request(&mut self, now: Instant, asker: Asker, request: Request) {
        let job = self.progress.job(asker.proc.job);
        let plan = job.and_then(|job| job.plan.clone());
        let Some(plan) = plan.filter(|_| self.progress.has_rank(asker.proc)) else {
            return self.answer(asker, Answer::Refused(Refusal::NotFound));
        };
        match self.names.handle(now, asker, &plan.job().name, request) {
            None => {}
            Some(Request::Spawn(spawn)) => self.spawns.enqueue(asker, spawn),
            Some(Request::Signal {
                targets,
                signal,
                dismiss,
            }) => {
                let answer = self.signal_peers(&targets, signal, dismiss);
                self.answer(asker, answer.unwrap_or(Answer::Refused(Refusal::NotFound)));
            }
            Some(_) => self.answer(asker, Answer::Refused(Refusal::Unsupported)),
        }
    }

    pub(super) fn answer(&mut self, asker: Asker, answer: Answer) {
        self.send(asker.answer(answer));
    }

    fn signal_peers(&mut self, targets: &[Peer], signal: i32, dismiss: bool) -> Option<Answer> {
        let id_of = |peer: &Peer| {
            let mut jobs = self.progress.known();
            jobs.find(|(.., plan)| plan.job().name == peer.job)
                .map(|(id, ..)| (id, peer.rank))
        };
        let targets: Vec<_> = targets.iter().map(id_of).collect::<Option<_>>()?;
        // Slurm takes any task's death for a failure, so none of a step can be dismissed.
        if dismiss && self.spec.tasks.is_none() {
            targets
                .iter()
                .for_each(|&(job, rank)| self.dismiss(job, rank));
        }
        self.send(Down::JobEvent(JobEvent::Signal(signal, targets)));
        Some(Answer::Done)
    }

    pub(super) fn dismiss(&mut self, job: JobId, rank: Option<u32>) {
        if let Some(job) = self.progress.job(job) {
            let ranks = rank.map_or(0..job.exits.len() as u32, |rank| {
                rank..rank.saturating_add(1)
            });
            job.dismissed.extend(ranks);
        }
    }

    /// Whether a rank has ended as it was told to. One that lives on can still fail.
    pub(super) fn is_dismissal(&mut self, failure: &RankFailure) -> bool {
        let obeys = match failure.cause {
            Cause::Exit(Exit::Signal(signal)) => {
                [libc::SIGTERM, libc::SIGKILL].contains(&signal.into())
            }
            Cause::Abort { .. } => false,
            _ => true,
        };
        self.progress.job(failure.proc.job).is_some_and(|job| {
            let is_undone = job.running == 0;
            job.dismissed.contains(&failure.proc.rank) && (obeys || is_undone)
        })
    }

    /// A rank has failed, and the others live on.
    pub(super) fn expect_loss(&mut self, failure: &RankFailure) {
        if !matches!(failure.cause, Cause::Abort { .. }) {
            self.losses.failing.insert(failure.proc);
        }
    }

    pub(super) fn handle_exit(&mut self, proc: Proc, exit: Exit, mut stage: Stage) {
        if (exit, stage) == (Exit::Code(0), Stage::Joined) && self.spec.job.allow_no_finalize {
            stage = Stage::Finalized;
        }
        let joined = stage != Stage::NeverJoined;
        let was_last = self.progress.exited(proc, exit, joined);
        self.losses.handled |= joined;
        self.names.handle_exit(proc);
        self.spawns.handle_exit();
        if proc.job == 0 {
            self.feeds.exited(proc.rank);
        }
        // No collective is to wait for a spawned program that turned out to be no client.
        let job = self.progress.job(proc.job);
        let is_no_client =
            !joined && exit == Exit::Code(0) && job.is_some_and(|job| !job.terms.awaited);
        if self.losses.failing.remove(&proc) || is_no_client {
            self.lose(proc, exit, stage);
        } else if stage == Stage::Finalized {
            self.losses.finalized.add(proc, exit);
        }
        if was_last {
            let lack = match stage {
                _ if !self.spec.job.mpi_profile || self.has_failed() => None,
                _ if !self.losses.handled => Some("no rank called MPI_Init"),
                Stage::Joined if exit == Exit::Code(0) => Some("MPI_Finalize was not called"),
                _ => None,
            };
            if let Some(lack) = lack {
                let note = format!("--mpi-profile has nothing to show, since {lack}");
                self.tell(crate::Event::Note(note));
            }
            self.end_job(proc.job);
        }
    }

    pub(super) fn lose(&mut self, proc: Proc, exit: Exit, stage: Stage) {
        self.losses.untold.push((proc, loss(exit, stage)));
        self.tell_losses(stage != Stage::NeverJoined);
    }

    pub(super) fn announce_finalized(&mut self, now: Instant) {
        let due = self.losses.finalized.poll(now, self.progress.any_joined());
        if !due.is_empty() {
            self.losses.untold.extend(due);
            self.tell_losses(true);
        }
    }

    pub(super) fn tell_losses(&mut self, any_joined: bool) {
        self.losses.handled |= any_joined;
        if !self.losses.handled || self.stopping {
            return;
        }
        for (proc, loss) in std::mem::take(&mut self.losses.untold) {
            let job = self.progress.job(proc.job).filter(|job| job.plan.is_some());
            if job.is_some_and(|job| job.losses.insert(proc.rank, loss).is_none()) {
                self.send(Down::JobEvent(JobEvent::Lost(proc, loss)));
            }
        }
    }

    pub(super) fn end_job(&mut self, id: JobId) {
        self.names.handle_job_end(id);
        let Some(job) = self.progress.job(id).filter(|_| id > 0) else {
            return;
        };
        let status = job.status;
        if job.terms.notify {
            self.send(Down::JobEvent(JobEvent::Ended(id, status)));
        }
        if let Some(old) = self.progress.retire(id) {
            for (proc, loss) in self.losses.finalized.take_job(old) {
                self.send(Down::JobEvent(JobEvent::Lost(proc, loss)));
            }
            self.send(Down::JobEvent(JobEvent::Forget(old)));
        }
    }
}
