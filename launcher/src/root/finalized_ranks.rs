//! Ranks that have finalised and exited, of which the nodes must hear lest a fence waits for ever.
//!
//! At the end of a job all ranks do that at once, and telling every node of each would cost the
//! square of its size. So they are told only if other ranks are still in MPI or PMIx a while later.

use std::time::{Duration, Instant};

use prun_pmix_server::{Loss, Stage};

use crate::Exit;
use crate::wire::{JobId, Proc};

const DELAY: Duration = Duration::from_secs(1);

pub(super) fn loss(exit: Exit, stage: Stage) -> Loss {
    Loss {
        status: exit.status().into(),
        signalled: matches!(exit, Exit::Signal(_)),
        stage,
    }
}

#[derive(Default)]
pub(crate) struct FinalizedRanks {
    untold: Vec<(Proc, Loss)>,
    due: Option<Instant>,
}

impl FinalizedRanks {
    pub(crate) fn add(&mut self, proc: Proc, exit: Exit) {
        self.untold.push((proc, loss(exit, Stage::Finalized)));
    }

    /// Takes the ranks of a job that the nodes are about to forget, and so cannot hear of later.
    pub(super) fn take_job(&mut self, job: JobId) -> Vec<(Proc, Loss)> {
        self.untold
            .extract_if(.., |(proc, _)| proc.job == job)
            .collect()
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.due
    }

    /// Takes the ranks that the nodes are to hear of now. `any_joined` says whether any rank is
    /// between init and finalize.
    pub(crate) fn poll(&mut self, now: Instant, any_joined: bool) -> Vec<(Proc, Loss)> {
        let matters = any_joined && !self.untold.is_empty();
        self.due = matters.then(|| self.due.unwrap_or(now + DELAY));
        match self.due.take_if(|due| *due <= now) {
            Some(_) => std::mem::take(&mut self.untold),
            None => Vec::new(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_are_told_only_while_ranks_stay_joined() {
        let (mut finalized, now) = (FinalizedRanks::default(), Instant::now());
        finalized.add(Proc { job: 0, rank: 1 }, Exit::Code(0));
        let told = [true, false, true, true, true].into_iter().zip(0..);
        let told = told.map(|(joined, step)| finalized.poll(now + DELAY * step, joined).len());
        assert_eq!(told.collect::<Vec<_>>(), [0, 0, 0, 1, 0]);
        assert_eq!(finalized.deadline(), None);
    }
}
