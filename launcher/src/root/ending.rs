//! What ends a job early, and the way from there to its last stage.

use std::time::{Duration, Instant};

use super::report::Reason;
use super::{Action, Root, Stage, Timer};
use crate::wire::Down;
use crate::wire::news::{Cause, RankFailure, Step, Trouble};
use crate::{Exit, Failure, Phase};

/// How long the other hosts get to fail too, once one has failed to start.
const OTHER_HOSTS: Duration = Duration::from_secs(5);
/// How long ranks on other hosts get to find a library missing too.
const OTHER_RANKS: Duration = Duration::from_millis(500);
/// How long ranks may be in MPI when another has ended without joining, before that counts as a hang.
pub(crate) const DESERTION: Duration = Duration::from_secs(2);
/// How long after SIGKILL the ranks of a host are waited for.
const AFTER_KILL: Duration = Duration::from_secs(5);

impl Root {
    /// The link to the head has ended or is of no more use.
    pub(crate) fn handle_lost(&mut self, now: Instant, detail: String) {
        if !matches!(self.stage, Stage::Over) {
            self.report.add_trouble(
                now,
                Trouble {
                    node: self.spec.head(),
                    step: Step::Lost,
                    detail,
                },
            );
            self.finish(now);
        }
    }

    pub(super) fn watch_for_desertion(&mut self, now: Instant) {
        match self.progress.deserter() {
            Some(_) => self.set(Timer::Desertion, now, DESERTION),
            _ => self.timers[Timer::Desertion as usize] = None,
        }
    }

    pub(super) fn handle_trouble(&mut self, now: Instant, trouble: Trouble) {
        let Some(trouble) = self.blame_spawn(trouble) else {
            return;
        };
        let (node, lost) = (trouble.node, trouble.step == Step::Lost);
        self.report.add_trouble(now, trouble);
        match self.stage {
            Stage::Agents if !lost => {
                self.family.muster.give_up(node);
                self.set(Timer::Stop, now, OTHER_HOSTS);
                self.place_if_mustered(now);
            }
            _ => self.stop(now, libc::SIGTERM),
        }
    }

    pub(super) fn handle_failure(&mut self, now: Instant, failure: RankFailure) {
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
        let blame = &self.report.blame;
        if blame.any_aborted() || !self.spec.job.keep_going {
            let pause = if lacks_library {
                OTHER_RANKS
            } else {
                blame.patience()
            };
            self.set(Timer::Stop, now, pause);
        }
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
        if !std::mem::replace(&mut self.stopping, true) || signal == libc::SIGKILL {
            let grace = if signal == libc::SIGKILL {
                Duration::ZERO
            } else {
                self.spec.job.grace
            };
            tracing::info!("sending {} to the ranks", crate::words::signal_name(signal));
            self.send(Down::Stop { signal, grace });
            self.set(Timer::GiveUp, now, grace.saturating_add(AFTER_KILL));
        }
    }

    pub(super) fn finish(&mut self, now: Instant) {
        match std::mem::replace(&mut self.stage, Stage::Over) {
            Stage::Over => return,
            Stage::Agents => self.report.awaited = self.family.muster.awaited().collect(),
            Stage::Run if !self.progress.all_ended() => self.end_phase(now, Phase::Run),
            Stage::Preload | Stage::Run => {}
        }
        self.release();
        self.actions.push_back(Action::HangUp);
    }
}
