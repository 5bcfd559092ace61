//! Decides whether a rank that exits with 0, and has not finalised, fails the job.
//!
//! Many MPICH programs never call `MPI_Finalize`, since hydra reports success for them. It does so by
//! killing the other ranks, whatever they were doing. Here the job succeeds if the others end soon
//! by themselves. If they go on, they may be waiting for the rank that has left, and the job fails.

use std::time::{Duration, Instant};

use prun_pmix_server::Client;

use super::{Root, Timer};
use crate::Exit;
use crate::wire::node_event::{Cause, RankFailure};

/// How long the other ranks may run on after the latest such exit.
const UNFINALIZED_DELAY: Duration = Duration::from_secs(5);

impl Root {
    /// Returns the failure, unless it is none or may yet turn out to be none.
    pub(super) fn sift_unfinalized(
        &mut self,
        now: Instant,
        failure: RankFailure,
    ) -> Option<RankFailure> {
        match failure.cause {
            Cause::Unfinalized(_) if self.spec.job.allow_no_finalize => None,
            Cause::Unfinalized(Client::Pmi) if !self.is_dismissal(&failure) => {
                if self.spec.job.keep_going {
                    self.expect_loss(&failure);
                }
                self.unfinalized.push(failure);
                self.timers[Timer::Unfinalized as usize] = None;
                self.set(Timer::Unfinalized, now, UNFINALIZED_DELAY);
                None
            }
            // A status is the program's own verdict.
            Cause::Exit(Exit::Code(_)) | Cause::Exception { .. } => Some(failure),
            // An abort or a crash is how an MPI reacts to a peer that has left.
            _ => {
                self.blame_unfinalized(now);
                Some(failure)
            }
        }
    }

    /// The other ranks have had their time.
    pub(super) fn handle_unfinalized_delay(&mut self, now: Instant) {
        if self.progress.running() > 0 {
            self.blame_unfinalized(now);
        }
    }

    fn blame_unfinalized(&mut self, now: Instant) {
        for failure in std::mem::take(&mut self.unfinalized) {
            self.handle_failure(now, failure);
        }
    }
}
