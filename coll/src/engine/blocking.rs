//! Blocking calls. One that has been made before skips its checks, the choice and the queue.

use std::mem::Discriminant;
use std::rc::Rc;
use std::time::Instant;

use super::backoff::{Backoff, LAST_RANK_SPINS};
use super::executor::Poll;
use super::{Engine, Memory, State, Task, Unwinding, advance_all, faults};
use crate::plan::Plan;
use crate::{Datatype, Kind, Op, Result};

/// Calls that a team remembers; a power of two.
pub(super) const CACHED_TASKS: usize = 32;

/// All that distinguishes a call with a built-in operation, but its addresses and its blocks.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Signature {
    pub(crate) kind: Kind,
    pub(crate) in_place: bool,
    pub(crate) root: usize,
    pub(crate) lens: [usize; 2],
    pub(crate) op: Option<Discriminant<Op>>,
    pub(crate) datatype: Datatype,
}

impl Signature {
    /// It has two places, since a program often alternates a sum with a maximum of the same size.
    #[inline(always)]
    fn places(&self) -> [usize; 2] {
        let size = self.lens[1].wrapping_mul(0x9e37_79b9) >> 24;
        let first = size
            .wrapping_add(self.root)
            .wrapping_add(self.kind as usize * 7)
            % CACHED_TASKS;
        [first, first ^ (CACHED_TASKS / 2)]
    }
}

pub(crate) struct CachedTask {
    signature: Signature,
    pub(crate) task: Task,
    plan: Rc<Plan>,
}

impl Engine {
    /// The call with this signature, if it can run at once.
    #[inline(always)]
    pub(crate) fn cached_task(&self, signature: &Signature) -> Option<Rc<CachedTask>> {
        let state = self.state.try_borrow().ok()?;
        let at = |place: usize| {
            state.cached[place]
                .as_ref()
                .filter(|cached| cached.signature == *signature)
        };
        let [first, second] = signature.places();
        let cached = at(first).or_else(|| at(second))?;
        state.queue.is_empty().then(|| cached.clone())
    }

    /// Runs a call that `cached_task` has just given, on other memory of the same lengths.
    ///
    /// # Safety
    /// The memory is valid until this returns or unwinds.
    #[inline(always)]
    pub(crate) unsafe fn run_cached(&self, cached: &CachedTask, memory: &Memory) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.execute(&cached.plan, &cached.task, memory) }
    }

    /// Runs a call to its end.
    ///
    /// # Safety
    /// The call's memory is valid until this returns or unwinds.
    #[inline(never)]
    pub(crate) unsafe fn run(
        self: &Rc<Self>,
        task: Task,
        signature: Option<Signature>,
    ) -> Result<()> {
        let mut state = self.state()?;
        let is_free =
            state.queue.is_empty() && !self.info.config.check && task.accumulator.is_none();
        // A failed team has no plans, and neither has a call that needs more than one stage.
        let plan = state.plans[task.args.kind as usize].get(&task.args);
        let plan = plan.filter(|_| is_free);
        if let (Some(plan), Some(signature)) = (&plan, signature) {
            let cached = CachedTask {
                signature,
                task: task.clone(),
                plan: plan.clone(),
            };
            let [first, second] = signature.places();
            let earlier = state.cached[first].replace(Rc::new(cached));
            if earlier.as_ref().is_some_and(|it| it.signature != signature) {
                state.cached[second] = earlier;
            }
        }
        drop(state);
        if let Some(plan) = plan {
            // SAFETY: the caller's promise.
            return unsafe { self.execute(&plan, &task, &task.memory) };
        }
        let unwinding = Unwinding(self);
        // SAFETY: the call has left the queue when `wait` returns, or the guard has run.
        let result = unsafe { self.post(task) }.and_then(|ticket| self.wait(ticket));
        std::mem::forget(unwinding);
        result
    }

    /// Runs a plan while the queue is empty.
    #[inline(always)]
    unsafe fn execute(&self, plan: &Plan, task: &Task, memory: &Memory) -> Result<()> {
        let (team, unwinding) = (&self.info, Unwinding(self));
        let result = self.state().and_then(|mut state| {
            team.node.enter(state.finished + 1);
            let spins = team.topology.crowded && team.is_last_on_core(state.finished + 1);
            state.executor.begin(plan, memory);
            // SAFETY: the caller's promise; on unwinding the guard ends all use of the memory.
            unsafe {
                match state.executor.advance(team, plan, memory, &task.reducer) {
                    Ok(Poll::Done) => {}
                    polled => self.resume(&mut state, plan, task, memory, polled, spins)?,
                }
            }
            state.finished += 1;
            Ok(())
        });
        std::mem::forget(unwinding);
        result
    }

    /// Finishes a plan that had to wait. With `spins`, it keeps its core for a moment first.
    #[inline(never)]
    unsafe fn resume(
        &self,
        state: &mut State,
        plan: &Plan,
        task: &Task,
        memory: &Memory,
        mut polled: Result<Poll>,
        spins: bool,
    ) -> Result<()> {
        let (team, began) = (&self.info, spins.then(Instant::now));
        while began.is_some_and(|began| began.elapsed() < LAST_RANK_SPINS)
            && matches!(polled, Ok(Poll::Flag(_)))
        {
            // SAFETY: the caller began this plan with this memory.
            polled = unsafe { state.executor.advance(team, plan, memory, &task.reducer) };
        }
        let mut backoff = Backoff::new(team);
        loop {
            let trouble = match polled {
                Ok(Poll::Done) => return Ok(()),
                Err(error) => Some(error),
                Ok(blocked) => {
                    let awaits_message = matches!(blocked, Poll::Message(_));
                    let duties = backoff.pause(state.executor.next as u64, awaits_message);
                    if duties.request_wake {
                        team.request_wake(blocked);
                    }
                    advance_all(duties);
                    (duties.watch.then(|| faults::watch(team, state, blocked))).flatten()
                }
            };
            if let Some(error) = trouble {
                return Err(faults::fail(team, state, Some(task.args.kind), error));
            }
            // SAFETY: the caller began this plan with this memory.
            polled = unsafe { state.executor.advance(team, plan, memory, &task.reducer) };
        }
    }
}
