//! Teams, and their blocking collectives.

use std::fmt;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use prun_transport::Worker;

use super::raw::{Buffers, run_on_host};
use crate::engine::{Engine, InterruptHook, OobAllgather};
use crate::tuning::settings::Config;
use crate::{Collective, Element, Error, Op, Result};

/// Ranks that run collectives together. It belongs to the thread that made it.
///
/// Making a team is itself collective over its members. Dropping one is not, and never blocks.
#[derive(Clone)]
pub struct Team(pub(crate) Rc<Engine>);

impl fmt::Debug for Team {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Team(rank {} of {})", self.rank(), self.size())
    }
}

impl Team {
    /// Joins the job that started this process, or makes a job of one, and gives all its ranks.
    /// A process joins once; further teams come from this one.
    pub fn world() -> Result<Team> {
        Team::new(Worker::join()?)
    }

    /// All ranks of a worker's job.
    pub fn new(worker: impl Into<Rc<Worker>>) -> Result<Team> {
        let worker = worker.into();
        let config = Rc::new(Config::load(&worker)?);
        let (ranks, rank) = ((0..worker.size()).collect(), worker.rank());
        Engine::form(worker, ranks, rank, config, None, None).map(Team)
    }

    /// As [`Team::new`], but the ranks meet through `allgather`, which is as in
    /// [`Team::over_allgather`]. So no connection is made until a collective needs it.
    pub fn new_over(
        worker: impl Into<Rc<Worker>>,
        allgather: impl FnMut(&[u8], &mut [u8]) -> io::Result<()>,
    ) -> Result<Team> {
        let worker = worker.into();
        let mut gather = gathering(worker.size(), allgather);
        let config = Config::load(&worker);
        let refused = gather(&[config.is_err().into()])?;
        let config = Rc::new(config?);
        if let Some(rank) = refused.iter().position(|&refused| refused != 0) {
            return Err(Error::setting(format!("rank {rank} has a bad setting")));
        }
        let (ranks, rank) = ((0..worker.size()).collect(), worker.rank());
        Engine::form(worker, ranks, rank, config, None, Some(&mut gather)).map(Team)
    }

    /// A team made over another runtime's allgather, with no launcher. `allgather(own, all)` puts
    /// every rank's `own`, all of one length, into `all` in rank order.
    pub fn over_allgather(
        rank: usize,
        size: usize,
        allgather: impl FnMut(&[u8], &mut [u8]) -> io::Result<()>,
    ) -> Result<Team> {
        Team::new(Worker::join_with(rank, size, allgather)?)
    }

    /// Teams of the members that give the same `colour`, ordered by `key` and then by rank. All
    /// members call this; those that give `None` get none.
    pub fn split(&self, colour: Option<u64>, key: i64) -> Result<Option<Team>> {
        let own = [colour.is_some() as i64, colour.unwrap_or(0) as i64, key];
        let mut all = vec![own; self.size()];
        self.run_in_place(&Collective::Allgather, &mut all)?;
        let mut ranks: Vec<_> = (0..self.size())
            .filter(|&rank| all[rank][..2] == own[..2])
            .collect();
        ranks.sort_by_key(|&rank| all[rank][2]);
        colour.map(|_| self.subset(&ranks)).transpose()
    }

    /// The team of these members, in this order. Only they call this, so it also works after
    /// others have been lost.
    pub fn subset(&self, ranks: &[usize]) -> Result<Team> {
        self.form_subset(ranks, None)
    }

    /// As [`Team::subset`], but the members meet through an `allgather` among themselves.
    pub fn subset_over(
        &self,
        ranks: &[usize],
        allgather: impl FnMut(&[u8], &mut [u8]) -> io::Result<()>,
    ) -> Result<Team> {
        self.form_subset(ranks, Some(&mut gathering(ranks.len(), allgather)))
    }

    fn form_subset(&self, ranks: &[usize], oob: Option<OobAllgather>) -> Result<Team> {
        let info = &self.0.info;
        let mut seen = vec![false; self.size()];
        for &rank in ranks {
            match seen.get_mut(rank) {
                Some(seen) if !*seen => *seen = true,
                Some(_) => {
                    return Err(Error::argument(format!(
                        "the subset names rank {rank} twice"
                    )));
                }
                None => {
                    return Err(Error::argument(format!(
                        "the subset names rank {rank}, but the team has {} ranks",
                        self.size()
                    )));
                }
            }
        }
        let Some(rank) = ranks.iter().position(|&rank| rank == self.rank()) else {
            return Err(Error::argument(format!(
                "rank {} is not in the subset that it asks for",
                self.rank()
            )));
        };
        let job_ranks = ranks.iter().map(|&rank| info.job_ranks[rank]).collect();
        let table = Some(info.table.clone());
        Engine::form(
            info.worker.clone(),
            job_ranks,
            rank,
            info.config.clone(),
            table,
            oob,
        )
        .map(Team)
    }

    /// Sets a function that this team's waits call every few microseconds once they have stood
    /// still for a moment, such as the progress call of another library. It may use other teams.
    /// It does not shorten the worker's sleeps.
    pub fn set_idle_hook(&self, hook: Option<fn()>) {
        self.0.info.idle_hook.set(hook);
    }

    /// Sets this team's timeout in place of `PRUN_COLL_TIMEOUT`. Errors call it by `name`.
    #[doc(hidden)] // For PyTorch, where each group and each call may have a timeout.
    pub fn set_timeout(&self, timeout: Duration, name: &'static str) {
        self.0.info.own_timeout.set(Some((timeout, name)));
    }

    /// Sets a function that a blocked call asks every few milliseconds whether to give up. Its
    /// answer completes the sentence "rank 3 ...", with which the team then fails on all members.
    #[doc(hidden)] // For Python, whose signal handlers may raise exceptions.
    pub fn set_interrupt_hook(&self, hook: Option<InterruptHook>) {
        self.0.info.interrupt_hook.set(hook);
    }

    /// This member's number, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.0.info.rank
    }

    /// The number of members.
    #[inline]
    pub fn size(&self) -> usize {
        self.0.info.job_ranks.len()
    }

    /// The worker underneath, for point-to-point messages.
    pub fn worker(&self) -> &Rc<Worker> {
        &self.0.info.worker
    }

    /// Each member's rank in the worker's job.
    pub fn job_ranks(&self) -> &[usize] {
        &self.0.info.job_ranks
    }

    /// Runs any collective to its end.
    #[inline]
    pub fn run<T: Element>(
        &self,
        collective: &Collective,
        input: &[T],
        output: &mut [T],
    ) -> Result<()> {
        // SAFETY: both buffers are borrowed for the whole call.
        unsafe { run_on_host(self, collective, &Buffers::of(input, output)) }
    }

    /// Runs any collective to its end, with one buffer as input and output.
    #[inline]
    pub fn run_in_place<T: Element>(&self, collective: &Collective, data: &mut [T]) -> Result<()> {
        // SAFETY: the buffer is borrowed for the whole call.
        unsafe { run_on_host(self, collective, &Buffers::of_one(data)) }
    }

    /// Returns once every member has called it.
    pub fn barrier(&self) -> Result<()> {
        self.run_in_place::<u8>(&Collective::Barrier, &mut [])
    }

    /// Gives every member the root's `data`.
    pub fn bcast<T: Element>(&self, data: &mut [T], root: usize) -> Result<()> {
        self.run_in_place(&Collective::Bcast { root }, data)
    }

    /// Gives every member the inputs combined element by element.
    pub fn allreduce<T: Element>(&self, input: &[T], output: &mut [T], op: Op) -> Result<()> {
        self.run(&Collective::Allreduce { op }, input, output)
    }

    /// [`Team::allreduce`] with one buffer.
    pub fn allreduce_in_place<T: Element>(&self, data: &mut [T], op: Op) -> Result<()> {
        self.run_in_place(&Collective::Allreduce { op }, data)
    }

    /// Gives every member all inputs, in rank order.
    pub fn allgather<T: Element>(&self, input: &[T], output: &mut [T]) -> Result<()> {
        self.run(&Collective::Allgather, input, output)
    }
}

fn gathering(
    size: usize,
    mut allgather: impl FnMut(&[u8], &mut [u8]) -> io::Result<()>,
) -> impl FnMut(&[u8]) -> Result<Vec<u8>> {
    move |own| {
        let mut all = vec![0; size * own.len()];
        allgather(own, &mut all)
            .map_err(|error| Error::other(format!("the allgather failed: {error}")))?;
        Ok(all)
    }
}
