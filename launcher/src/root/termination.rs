//! What ends a job early, and the way from there to its last stage.

use std::time::{Duration, Instant};

use super::failure_report::Reason;
use super::queries::Asker;
use super::{Action, Root, Stage, Timer};
use crate::relay::heartbeat::{LONGEST_TICK, NOTABLE, OVERDUE};
use crate::spec::Goal;
use crate::text::{list, seconds};
use crate::wire::node_event::{Cause, HostError, NODE_FAILURE, RankFailure, Step, failed_nodes};
use crate::wire::query::Question;
use crate::wire::{Down, JobEvent, Node};
use crate::{Event, Exit, Failure, Phase};

/// How long the other hosts get to fail too, once one has failed to start.
const OTHER_HOSTS: Duration = Duration::from_secs(5);
/// How long ranks on other hosts get to find a library missing too.
const OTHER_RANKS: Duration = Duration::from_millis(500);
/// How long a rank that has aborted gets to exit with its own code, before all are signalled.
const OWN_EXIT: Duration = Duration::from_millis(100);
/// How long ranks may be in MPI when another has ended without joining, before that counts as a hang.
pub(crate) const MISSING_RANK_DELAY: Duration = Duration::from_secs(2);
/// How long after SIGKILL the ranks of a host are waited for.
const AFTER_KILL: Duration = Duration::from_secs(5);
/// The same where SIGKILL cuts short an ending that was under way, as a second Ctrl-C does.
const AFTER_SECOND_ORDER: Duration = Duration::from_secs(1);
/// How long an ending job waits at least, from its start and from any output. A host that is silent
/// is found out within that time, and so named as such.
const LEAST_WAIT: Duration = OVERDUE.saturating_add(LONGEST_TICK.saturating_mul(2));

impl Root {
    /// Counts the head's silence, as an agent counts a child's. A pool's job may have its head on
    /// another host.
    pub(super) fn watch_head(&mut self, now: Instant) {
        self.head.count(&self.heartbeat);
        let is_dropped = self.stopping && self.head.is_overdue();
        let is_lost = is_dropped || self.head.is_too_long(&self.heartbeat);
        if self.head.take_report().is_some() || is_lost {
            let (head, length) = (self.spec.head(), self.head.length());
            self.report.silences.handle_silent(now, head, length);
        }
        if is_lost {
            self.handle_lost(now, self.head.verdict(&self.heartbeat));
        }
    }

    /// Tells the user of the hosts that have fallen silent or are back. Of a job that has failed,
    /// the report does.
    pub(super) fn tell_silences(&mut self, now: Instant, anyway: bool) {
        let changes = self.report.silences.take_changes(now, anyway);
        let Some(changes) = changes.filter(|_| !self.report.has_failed()) else {
            return;
        };
        let name = |node| self.spawns.host_name(&self.spec, node);
        let mut notes = Vec::new();
        if !changes.silent.is_empty() {
            let hosts = list(changes.silent.into_iter().map(name));
            notes.push(format!(
                "{hosts}: silent for {}; the job goes on, and waits for an answer",
                seconds(NOTABLE)
            ));
        }
        if let Some(longest) = changes.back.iter().map(|&(_, length)| length).max() {
            let hosts = list(changes.back.into_iter().map(|(node, _)| name(node)));
            notes.push(format!("{hosts}: back after about {}", seconds(longest)));
        }
        (notes.into_iter()).for_each(|note| self.tell(Event::Note(note)));
    }

    /// The word that ranks have ended may be behind output that is still moving.
    pub(super) fn postpone_giving_up(&mut self, now: Instant) {
        if let (Some(due), false) = (&mut self.timers[Timer::GiveUp as usize], self.killed) {
            *due = crate::sys::poll::after(now, LEAST_WAIT).max(*due);
        }
    }

    /// The link to the head has ended or is of no more use.
    pub(crate) fn handle_lost(&mut self, now: Instant, detail: String) {
        if !matches!(self.stage, Stage::Over) {
            self.report.add_host_error(
                now,
                HostError {
                    node: self.spec.head(),
                    step: Step::Lost,
                    detail,
                },
            );
            self.finish(now);
        }
    }

    pub(super) fn watch_for_missing_rank(&mut self, now: Instant) {
        self.stop_spawned_ranks(now);
        let is_missing = self.progress.missing_rank().is_some() || self.lacks_node();
        match is_missing && !(self.cancelled && self.spec.tasks.is_some()) {
            true => self.set(Timer::MissingRank, now, MISSING_RANK_DELAY),
            false => self.timers[Timer::MissingRank as usize] = None,
        }
    }

    /// These hosts have not answered the doctor in this time.
    pub(super) fn give_up_on(
        &mut self,
        now: Instant,
        nodes: impl IntoIterator<Item = Node>,
        limit: Duration,
    ) {
        for node in nodes {
            let detail = format!(
                "no answer in {}, from it or the host that logged in to it",
                seconds(limit)
            );
            self.handle_host_error(
                now,
                HostError {
                    node,
                    step: Step::Lost,
                    detail,
                },
            );
        }
    }

    pub(super) fn handle_host_error(&mut self, now: Instant, host_error: HostError) {
        let Some(host_error) = self.attribute_to_spawn(host_error) else {
            return;
        };
        if host_error.step == Step::Pool {
            return self.handle_error(now, Failure::host(host_error.detail));
        }
        let (node, lost) = (host_error.node, host_error.step.is_loss());
        if lost && self.spec.tasks.is_some() && matches!(self.stage, Stage::Run) {
            return self.handle_step_node_lost(now, host_error);
        }
        self.report.add_host_error(now, host_error);
        match self.stage {
            _ if self.spec.goal == Goal::Check => {
                self.spawns.host_inventory.give_up(node);
                self.place_if_all_reported(now);
            }
            Stage::Agents if !lost => {
                self.spawns.host_inventory.give_up(node);
                self.set(Timer::Stop, now, OTHER_HOSTS);
                self.place_if_all_reported(now);
            }
            _ => self.stop(now, libc::SIGTERM),
        }
    }

    /// Slurm's word that a node has failed is proof, so its silence is not waited out.
    pub(super) fn handle_srun_said(&mut self, now: Instant, said: String) {
        let failed = failed_nodes(&said);
        self.report.srun_said = Some(said);
        let hosts = (0..).zip(self.spawns.host_names(&self.spec));
        for (node, _) in hosts.filter(|(_, name)| failed.contains(name)) {
            let (step, detail) = (Step::NodeFailure, NODE_FAILURE.into());
            self.handle_host_error(now, HostError { node, step, detail });
        }
    }

    pub(super) fn handle_failure(&mut self, now: Instant, failure: RankFailure) {
        if matches!(failure.cause, Cause::Abort { .. }) && !self.report.root_cause.any_aborted() {
            self.start_query(now, Asker::Abort, Question::Dying);
        }
        if self.spec.tasks.is_some() && failure.proc.job == 0 {
            return self.handle_task_failure(now, failure);
        }
        let dismissed = self.is_dismissal(&failure);
        if dismissed || self.spec.job.keep_going {
            self.expect_loss(&failure);
        }
        if dismissed {
            return;
        }
        // The loader's status for a missing library.
        let lacks_library =
            matches!(failure.cause, Cause::Exit(Exit::Code(127))) && self.spec.hosts().len() > 1;
        self.report.add_failure(now, failure);
        let root_cause = &self.report.root_cause;
        if root_cause.any_aborted() || !self.spec.job.keep_going {
            let pause = if lacks_library {
                OTHER_RANKS
            } else {
                root_cause.patience()
            };
            self.set(Timer::Stop, now, pause);
        }
    }

    /// No death has caused the abort, so the job can end at once.
    pub(super) fn let_abort_stand(&mut self, now: Instant, is_rank_held: bool) {
        tracing::debug!("no other rank is dying, so the abort is the job's cause of failure");
        if is_rank_held {
            self.send(Down::JobEvent(JobEvent::AbortStands));
        }
        let pause = if is_rank_held {
            OWN_EXIT
        } else {
            Duration::ZERO
        };
        self.set(Timer::Stop, now, pause);
    }

    pub(crate) fn handle_stop(&mut self, now: Instant, signal: i32) {
        if !matches!(self.stage, Stage::Over) {
            self.report.set(now, Reason::Stopped(signal));
            self.stop(now, signal);
        }
    }

    /// Something went wrong in this process.
    pub(crate) fn handle_error(&mut self, now: Instant, failure: Failure) {
        self.fail(now, Reason::Own(failure));
    }

    pub(super) fn fail(&mut self, now: Instant, reason: Reason) {
        self.report.set(now, reason);
        self.stop(now, libc::SIGTERM);
    }

    pub(super) fn stop(&mut self, now: Instant, signal: i32) {
        if !matches!(self.stage, Stage::Run) {
            return self.finish(now);
        }
        if signal == libc::SIGKILL {
            self.killed = true;
            if self.stopping {
                self.set(Timer::GiveUp, now, AFTER_SECOND_ORDER);
            }
        }
        if !std::mem::replace(&mut self.stopping, true) || signal == libc::SIGKILL {
            let grace = if signal == libc::SIGKILL {
                Duration::ZERO
            } else {
                self.spec.job.grace
            };
            tracing::info!("sending {} to the ranks", crate::text::signal_name(signal));
            self.send(Down::Stop { signal, grace });
            self.set(Timer::GiveUp, now, grace.saturating_add(AFTER_KILL));
            self.postpone_giving_up(now);
        }
    }

    pub(super) fn finish(&mut self, now: Instant) {
        match std::mem::replace(&mut self.stage, Stage::Over) {
            Stage::Over => return,
            Stage::Agents => self.report.awaited = self.spawns.host_inventory.awaited().collect(),
            Stage::Run if !self.progress.all_ended() => self.end_phase(now, Phase::Run),
            Stage::Check | Stage::Opening | Stage::Preload | Stage::Run => {}
        }
        self.release();
        self.tell_silences(now, true);
        // Under the srun plugin, only a rank's failure is sure to be reported.
        match self.report.reason() {
            Some(Reason::Rank) => {}
            Some(_) if self.spec.tasks.is_none() => {}
            _ => self.tell_crash(None),
        }
        self.actions.push_back(Action::HangUp);
    }
}
