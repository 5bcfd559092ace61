//! One rank's side of a team: its queue of calls, and the waiting.
//!
//! A team's calls run one after another in the order in which they were posted, which is the same
//! on all members. So messages need no sequence numbers and the shared rounds are numbered alike
//! everywhere. Calls on different teams overlap: whoever waits advances every team of its thread.

mod agreement;
mod backoff;
mod binding;
mod blocking;
mod bulk;
mod executor;
mod faults;
mod plan_cache;
mod segment;
mod setup;
mod stages;
mod widening;

use std::cell::{Cell, RefCell, RefMut};
use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::rc::{Rc, Weak};
use std::time::Duration;

use prun_transport::{Tag, Worker};

use backoff::{Backoff, Duties};
pub(crate) use blocking::Signature;
pub(crate) use executor::Memory;
use executor::{Executor, Poll};
use plan_cache::PlanCache;
use segment::TeamSegment;
pub(crate) use setup::OobAllgather;
use stages::Stage;

use crate::plan::{CollArgs, Topology};
use crate::reduce::{Accumulator, Datatype, Reducer};
use crate::tuning::Table;
use crate::tuning::selector::Selector;
use crate::tuning::settings::Config;
use crate::{Error, ErrorKind, Kind, Result};

/// The tag context of all teams' messages.
const CONTEXT: u32 = 0xffff_c011;
/// How often a blocked team looks for faults.
const WATCH_PERIOD: Duration = Duration::from_millis(5);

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

/// Says why this rank gives up a blocked call, if it does.
pub(crate) type InterruptHook = fn() -> Option<&'static str>;

/// What stays the same for a team's life.
pub(crate) struct TeamInfo {
    pub(crate) worker: Rc<Worker>,
    pub(crate) rank: usize,
    /// Each member's rank in the worker's job.
    pub(crate) job_ranks: Vec<usize>,
    pub(crate) topology: Topology,
    pub(crate) config: Rc<Config>,
    /// The job's tuning table, for all shapes.
    pub(crate) table: Rc<Table>,
    /// Differs between any two teams that have a member in common.
    id: u64,
    node: TeamSegment,
    pub(crate) idle_hook: Cell<Option<fn()>>,
    /// A timeout in place of the configured one, and what the caller's users know it as.
    pub(crate) own_timeout: Cell<Option<(Duration, &'static str)>>,
    pub(crate) interrupt_hook: Cell<Option<InterruptHook>>,
}

impl TeamInfo {
    /// How long a call may stand still, and the name of that limit.
    fn timeout(&self) -> Option<(Duration, &'static str)> {
        let configured = self.config.timeout.map(|it| (it, "PRUN_COLL_TIMEOUT"));
        self.own_timeout.get().or(configured)
    }

    fn tag(&self, channel: Channel) -> Tag {
        Tag::new(CONTEXT, self.id << 1 | channel as u64)
    }
}

/// A checked call, ready to run.
#[derive(Clone)]
pub(crate) struct Task {
    pub(crate) args: CollArgs,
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
    queue: VecDeque<Task>,
    /// How far the first call in the queue has come.
    stage: Option<Stage>,
    widening: widening::Widening,
    finished: u64,
    /// What the first call in the queue last waited for.
    blocked: Poll,
    plans: [PlanCache; Kind::COUNT],
    /// Those of service collectives, and of calls whose counts have come through one.
    service_plans: PlanCache,
    cached: [Option<Rc<blocking::CachedTask>>; blocking::CACHED_TASKS],
    selector: Selector,
    watch: faults::Watch,
    failure: Option<Error>,
}

pub(crate) struct Engine {
    pub(crate) info: TeamInfo,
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
        let rank = self.0.info.rank;
        self.0.abort(Error::new(
            ErrorKind::Other,
            vec![rank],
            format!("rank {rank} panicked in a collective"),
        ));
    }
}

impl Engine {
    fn new(info: TeamInfo) -> Rc<Self> {
        let log = (info.rank == 0 && !info.config.quiet).then(|| info.worker.clone());
        let state = State {
            executor: Default::default(),
            queue: Default::default(),
            stage: None,
            widening: Default::default(),
            finished: 0,
            blocked: Poll::Done,
            plans: Default::default(),
            service_plans: Default::default(),
            cached: Default::default(),
            selector: Selector::new(&info.topology, &info.config, &info.table, log),
            watch: Default::default(),
            failure: None,
        };
        Rc::new(Self {
            info,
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
    pub(crate) fn abort(&self, error: Error) -> Error {
        match self.state() {
            Ok(mut state) => faults::fail(&self.info, &mut state, None, error),
            Err(_) => error,
        }
    }

    /// Lends out the selector, and forgets the plans that it has selected.
    pub(crate) fn with_selector<R>(&self, body: impl FnOnce(&mut Selector) -> R) -> Result<R> {
        let mut state = self.state()?;
        if !state.queue.is_empty() {
            return Err(Error::argument(
                "algorithms cannot be changed while collectives are in flight",
            ));
        }
        (state.plans, state.service_plans, state.cached) = Default::default();
        Ok(body(&mut state.selector))
    }

    /// Queues a call, starts it if it is the first, and gives its ticket.
    ///
    /// # Safety
    /// The call's memory is valid until `outcome` of the ticket is `Some`.
    pub(crate) unsafe fn post(self: &Rc<Self>, task: Task) -> Result<u64> {
        let mut state = self.state()?;
        if let Some(error) = &state.failure {
            return Err(error.clone());
        }
        state.queue.push_back(task);
        let ticket = state.finished + state.queue.len() as u64;
        drop(state);
        if self.advance(Duties::default()) {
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
            let watch = self.state()?.watch.is_due();
            if !self.info.worker.progress() && self.info.topology.crowded {
                std::thread::yield_now();
            }
            let duties = Duties {
                watch,
                request_wake: false,
            };
            // An MPI program may wait on one thread for a call that it has started on another.
            let is_this = |team: &Weak<Self>| std::ptr::eq(team.as_ptr(), self);
            if !BUSY.with_borrow(|busy| busy.iter().any(is_this)) {
                self.advance(duties);
            }
            advance_all(duties);
        }
        self.outcome(ticket).transpose().map(|done| done.is_some())
    }

    /// Advances this team alone, and takes it off this thread's list. Says whether it has moved.
    pub(crate) fn step(&self, request_wake: bool) -> Result<bool> {
        BUSY.with_borrow_mut(|busy| busy.retain(|team| !std::ptr::eq(team.as_ptr(), self)));
        let position = || self.state().map(|it| (it.finished, it.executor.next));
        let before = position()?;
        let watch = self.state()?.watch.is_due();
        self.advance(Duties {
            watch,
            request_wake,
        });
        Ok(position()? != before)
    }

    pub(crate) fn wait(&self, ticket: u64) -> Result<()> {
        let mut backoff = Backoff::new(&self.info);
        loop {
            if let Some(outcome) = self.outcome(ticket) {
                return outcome;
            }
            let state = self.state()?;
            let position = state.finished << 32 ^ state.executor.next as u64;
            let awaits_message = matches!(state.blocked, Poll::Message(_));
            drop(state);
            advance_all(backoff.pause(position, awaits_message));
        }
    }

    /// Takes the queue as far as it goes. Says whether calls remain.
    fn advance(&self, duties: Duties) -> bool {
        let unwinding = Unwinding(self);
        let remain = self.state.try_borrow_mut().map_or(true, |mut state| {
            if duties.request_wake {
                self.info.request_wake(state.blocked);
            }
            let polled = stages::advance(&self.info, &mut state);
            state.blocked = *polled.as_ref().unwrap_or(&Poll::Done);
            let trouble = match polled {
                Ok(Poll::Done) => return false,
                Ok(blocked) => (duties.watch)
                    .then(|| faults::watch(&self.info, &mut state, blocked))
                    .flatten(),
                Err(error) => Some(error),
            };
            let kind = state.queue.front().map(|task| task.args.kind);
            trouble
                .map(|error| faults::fail(&self.info, &mut state, kind, error))
                .is_none()
        });
        std::mem::forget(unwinding);
        remain
    }
}

/// Advances this thread's busy teams.
fn advance_all(duties: Duties) {
    // The list is not held meanwhile, since a user's operation may post on another team.
    let mut index = 0;
    while let Some(entry) = BUSY.with_borrow(|busy| busy.get(index).cloned()) {
        if entry.upgrade().is_some_and(|engine| engine.advance(duties)) {
            index += 1;
        } else {
            BUSY.with_borrow_mut(|busy| busy.retain(|other| !other.ptr_eq(&entry)));
        }
    }
}
