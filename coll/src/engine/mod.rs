//! One rank's side of a team: its queue of calls, and the waiting.
//!
//! A team's calls run one after another in the order in which they were posted, which is the same
//! on all members. So messages need no sequence numbers and the shared rounds are numbered alike
//! everywhere. Calls on different teams overlap: whoever waits advances every team of its thread.

mod agreement;
mod blocking;
mod bulk;
mod executor;
mod faults;
mod memory;
mod setup;
mod stages;
mod widening;

use std::cell::{Cell, RefCell, RefMut};
use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::rc::{Rc, Weak};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use prun_transport::{Tag, Waiter, Worker};

pub(crate) use blocking::Signature;
pub(crate) use executor::Memory;
use executor::{Executor, Poll};
use memory::NodeMemory;
pub(crate) use setup::Gather;
use stages::Stage;

use crate::plan::{Plan, Problem, Shape};
use crate::reduce::{Accumulator, Datatype, Reducer};
use crate::tuning::Table;
use crate::tuning::chooser::Chooser;
use crate::tuning::settings::Config;
use crate::{Error, ErrorKind, Kind, Result};

/// The tag context of all teams' messages.
const CONTEXT: u32 = 0xffff_c011;
/// Plans kept for each collective, and the longest that is worth keeping.
const CACHED_PLANS: usize = 32;
const CACHED_STEPS: usize = 1 << 15;
/// How often a blocked team looks for faults.
const WATCH_PERIOD: Duration = Duration::from_millis(5);
/// How long a call stands still before the idle hook runs, where ranks own cores and where not.
const HOOK_AFTER: [Duration; 2] = [Duration::from_micros(10), Duration::from_micros(300)];

thread_local! {
    /// This thread's teams that have calls queued. It has no destructor, which would run before
    /// exit handlers and static destructors make their last calls; teams clear it as they go.
    static BUSY: RefCell<ManuallyDrop<Vec<Weak<Engine>>>> =
        const { RefCell::new(ManuallyDrop::new(Vec::new())) };
}

#[derive(Clone, Copy)]
enum Channel {
    Data,
    Notices,
}

/// What stays the same for a team's life.
pub(crate) struct Members {
    pub(crate) worker: Rc<Worker>,
    pub(crate) rank: usize,
    /// Each member's rank in the worker's job.
    pub(crate) job_ranks: Vec<usize>,
    pub(crate) shape: Shape,
    /// The name of the lane from the first member to its farthest. Other pairs may have others.
    pub(crate) lane: String,
    pub(crate) config: Rc<Config>,
    /// The job's tuning table, for all shapes.
    pub(crate) table: Rc<Table>,
    /// Differs between any two teams that have a member in common.
    id: u64,
    node: NodeMemory,
    pub(crate) idle_hook: Cell<Option<fn()>>,
}

impl Members {
    fn tag(&self, channel: Channel) -> Tag {
        Tag::new(CONTEXT, self.id << 1 | channel as u64)
    }
}

/// A checked call, ready to run.
#[derive(Clone)]
pub(crate) struct Call {
    pub(crate) problem: Problem,
    pub(crate) memory: Memory,
    pub(crate) reducer: Reducer,
    pub(crate) datatype: Datatype,
    /// The operation's name, for the checking mode; empty unless the call reduces.
    pub(crate) op: &'static str,
    /// Set if the reduction accumulates in a wider type.
    pub(crate) accumulator: Option<Accumulator>,
}

struct State {
    executor: Executor,
    queue: VecDeque<Call>,
    /// How far the first call in the queue has come.
    stage: Option<Stage>,
    widening: widening::Widening,
    finished: u64,
    /// The latest used first.
    plans: [Vec<(Problem, Rc<Plan>)>; Kind::COUNT],
    known: [Option<Rc<blocking::Known>>; blocking::REMEMBERED],
    chooser: Chooser,
    watch: faults::Watch,
    failure: Option<Error>,
}

pub(crate) struct Engine {
    pub(crate) members: Members,
    state: RefCell<State>,
}

impl Drop for Engine {
    fn drop(&mut self) {
        BUSY.with_borrow_mut(|busy| {
            busy.retain(|team| team.strong_count() > 0);
            busy.shrink_to_fit();
        });
    }
}

/// Fails the team if a user's operation panics, so that no message outlives its buffer.
struct Unwinding<'a>(&'a Engine);

impl Drop for Unwinding<'_> {
    fn drop(&mut self) {
        let rank = self.0.members.rank;
        self.0.give_up(Error::new(
            ErrorKind::Other,
            vec![rank],
            format!("rank {rank} panicked in a collective"),
        ));
    }
}

impl Engine {
    fn new(members: Members) -> Rc<Self> {
        let chooser = Chooser::new(&members);
        let (executor, queue, plans, known, watch) = Default::default();
        let state = State {
            executor,
            queue,
            stage: None,
            widening: Default::default(),
            finished: 0,
            plans,
            known,
            chooser,
            watch,
            failure: None,
        };
        Rc::new(Self {
            members,
            state: RefCell::new(state),
        })
    }

    #[inline(always)]
    fn state(&self) -> Result<RefMut<'_, State>> {
        let nested =
            |_| Error::argument("a team cannot be used from inside one of its collectives");
        self.state.try_borrow_mut().map_err(nested)
    }

    /// Fails the team, because this rank cannot do its part.
    pub(crate) fn give_up(&self, error: Error) -> Error {
        match self.state() {
            Ok(mut state) => faults::fail(&self.members, &mut state, None, error),
            Err(_) => error,
        }
    }

    /// Lends out the chooser, and forgets the plans that it chose before.
    pub(crate) fn with_chooser<R>(&self, body: impl FnOnce(&mut Chooser) -> R) -> Result<R> {
        let mut state = self.state()?;
        if !state.queue.is_empty() {
            return Err(Error::argument(
                "algorithms cannot be changed while collectives are in flight",
            ));
        }
        (state.plans, state.known) = Default::default();
        Ok(body(&mut state.chooser))
    }

    /// Queues a call, starts it if it is the first, and gives its ticket.
    ///
    /// # Safety
    /// The call's memory is valid until `outcome` of the ticket is `Some`.
    pub(crate) unsafe fn post(self: &Rc<Self>, call: Call) -> Result<u64> {
        let mut state = self.state()?;
        if let Some(error) = &state.failure {
            return Err(error.clone());
        }
        state.queue.push_back(call);
        let ticket = state.finished + state.queue.len() as u64;
        drop(state);
        if self.advance(false) {
            let me = Rc::downgrade(self);
            BUSY.with_borrow_mut(|busy| {
                if !busy.iter().any(|other| other.ptr_eq(&me)) {
                    busy.push(me);
                }
            });
        }
        Ok(ticket)
    }

    /// How a posted call ended; `None` while it may still use its memory.
    pub(crate) fn outcome(&self, ticket: u64) -> Option<Result<()>> {
        let state = self.state.try_borrow().ok()?;
        if state.finished >= ticket {
            Some(Ok(()))
        } else {
            state.failure.clone().map(Err)
        }
    }

    /// Makes some progress on every team, without blocking.
    pub(crate) fn test(&self, ticket: u64) -> Result<bool> {
        if self.outcome(ticket).is_none() {
            let due = self.state()?.watch.is_due();
            if !self.members.worker.progress() && self.members.shape.crowded {
                std::thread::yield_now();
            }
            advance_all(due);
        }
        self.outcome(ticket).transpose().map(|done| done.is_some())
    }

    pub(crate) fn wait(&self, ticket: u64) -> Result<()> {
        let mut patience = Patience::new(&self.members);
        loop {
            if let Some(outcome) = self.outcome(ticket) {
                return outcome;
            }
            let position = self
                .state()
                .map(|state| state.finished << 32 ^ state.executor.next as u64)?;
            advance_all(patience.pause(position));
        }
    }

    /// Takes the queue as far as it goes. Says whether calls remain.
    fn advance(&self, watch: bool) -> bool {
        let unwinding = Unwinding(self);
        let remain = self.state.try_borrow_mut().map_or(true, |mut state| {
            let trouble = match stages::advance(&self.members, &mut state) {
                Ok(Poll::Done) => return false,
                Ok(blocked) => watch
                    .then(|| faults::watch(&self.members, &mut state, blocked))
                    .flatten(),
                Err(error) => Some(error),
            };
            let kind = state.queue.front().map(|call| call.problem.kind);
            trouble
                .map(|error| faults::fail(&self.members, &mut state, kind, error))
                .is_none()
        });
        std::mem::forget(unwinding);
        remain
    }
}

/// Advances this thread's busy teams, and has them look for faults if `watch`.
fn advance_all(watch: bool) {
    // The list is not held meanwhile, since a user's operation may post on another team.
    let mut index = 0;
    while let Some(entry) = BUSY.with_borrow(|busy| busy.get(index).cloned()) {
        if entry.upgrade().is_some_and(|engine| engine.advance(watch)) {
            index += 1;
        } else {
            BUSY.with_borrow_mut(|busy| busy.retain(|other| !other.ptr_eq(&entry)));
        }
    }
}

#[inline(always)]
fn cached<'a>(plans: &'a mut [(Problem, Rc<Plan>)], problem: &Problem) -> Option<&'a Rc<Plan>> {
    let place = plans.iter().position(|(known, _)| known == problem)?;
    // Entries near the front stay put, so that a few alternating calls move nothing.
    if place < 8 {
        return Some(&plans[place].1);
    }
    plans[..=place].rotate_right(1);
    Some(&plans[0].1)
}

/// Shows the node that this rank has begun the call after `finished`.
#[inline(always)]
fn enter(team: &Members, finished: u64) {
    if !team.node.ranks.is_empty() {
        team.node
            .counters(team.node.me)
            .entered
            .store(finished + 1, Relaxed);
    }
}

/// The transport's way of waiting, started afresh whenever the call moves on.
struct Patience<'a> {
    team: &'a Members,
    waiter: Waiter<'a>,
    /// Since when the call has stood still, if there is an idle hook.
    still_since: Option<Instant>,
    position: u64,
    pauses: u32,
    watched: Duration,
}

impl<'a> Patience<'a> {
    fn new(team: &'a Members) -> Self {
        Self {
            team,
            waiter: team.worker.waiter(),
            still_since: None,
            position: u64::MAX,
            pauses: 0,
            watched: Duration::ZERO,
        }
    }

    /// Says whether it is time to look for faults.
    fn pause(&mut self, position: u64) -> bool {
        if std::mem::replace(&mut self.position, position) != position {
            self.waiter.reset();
            (self.watched, self.still_since) = (Duration::ZERO, None);
        }
        // It fails only for ranks named to it; `faults::watch` looks after those.
        let _ = self.waiter.pause(&[]);
        self.pauses = self.pauses.wrapping_add(1);
        if let Some(hook) = self.team.idle_hook.get()
            && self.pauses.is_multiple_of(8)
        {
            let now = Instant::now();
            let still = now - *self.still_since.get_or_insert(now);
            if still >= HOOK_AFTER[usize::from(self.team.shape.crowded)] {
                hook();
            }
        }
        let due =
            self.pauses.is_multiple_of(16) && self.waiter.elapsed() >= self.watched + WATCH_PERIOD;
        if due {
            self.watched = self.waiter.elapsed();
        }
        due
    }
}
