//! Starts a [`Job`]: by itself, or in its pool.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use prun_binding::Inventory;

use crate::pool::Lease;
use crate::running::cannot_start;
use crate::running::driver::Driver;
use crate::spec::{Goal, Spec};
use crate::{Event, Failure, InputWriter, Job, Plan, Running};

impl Job {
    /// Starts the job. What goes wrong from here on is told by [`Running::wait`].
    pub fn start(&self) -> Result<Running, Failure> {
        self.begin(Goal::Run, None)
    }

    /// Starts the job with what is written to the [`InputWriter`] in place of [`Input::source`].
    pub fn start_with_input(&self) -> Result<(Running, InputWriter), Failure> {
        let (writer, source) = InputWriter::new().map_err(cannot_start)?;
        Ok((self.begin(Goal::Run, Some(source.into()))?, writer))
    }

    /// Places the job without running it. The hosts are asked for their topologies.
    pub fn plan(&self) -> Result<Plan, Failure> {
        let mut running = self.begin(Goal::Plan, None)?;
        let mut plan = None;
        while let Some(event) = running.next_event() {
            if let Event::Placed(placed) = event {
                plan = Some(placed);
            }
        }
        match (running.wait().failure, plan) {
            (Some(failure), _) => Err(failure),
            (None, Some(plan)) => Ok(Arc::unwrap_or_clone(plan)),
            (None, None) => Err(Failure::host("the job ended before it was placed")),
        }
    }

    /// Places the job as if every host had this hardware. No host is looked up or contacted.
    pub fn plan_on(&self, inventory: &Inventory) -> Result<Plan, Failure> {
        let (spec, _) = self.resolve(Goal::Plan)?;
        Plan::new(&spec, &spec.request.all_like(inventory), None)
    }

    fn resolve(&self, goal: Goal) -> Result<(Spec, Option<Lease>), Failure> {
        match &self.pool {
            Some(pool) => Lease::open(pool, self, goal).map(|(spec, lease)| (spec, Some(lease))),
            None => Ok((Spec::resolve(self, goal)?, None)),
        }
    }

    /// `input` is the socket behind an [`InputWriter`].
    fn begin(&self, goal: Goal, input: Option<Arc<OwnedFd>>) -> Result<Running, Failure> {
        let (mut spec, lease) = self.resolve(goal)?;
        if input.is_some() {
            // Ranks get pipes as in any other job: a socket cannot be opened as /dev/stdin.
            (spec.job.input.source, spec.may_share_input) = (input.clone(), false);
        }
        Running::start(input, |channels| match lease {
            Some(lease) => lease.enqueue(spec, channels),
            None => Driver::start(spec, None, channels).map(Driver::into_task),
        })
    }
}
