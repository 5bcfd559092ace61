//! Non-blocking calls, and the list of all calls that the host's progress advances.
//!
//! They are taken only from programs that call MPI from one thread, so turns cost nothing here and
//! the host may be called during one.

use std::cell::RefCell;
use std::ffi::c_int;
use std::rc::Rc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;
use std::{io, ptr};

use prun_coll::{Kind, Team};

use crate::call::Call;
use crate::choice::Mode;
use crate::comms::{Comm, Route};
use crate::completion::{Completion, Completions};
use crate::host::{Handle, Host, SUCCESS};
use crate::layer::{self, Layer};
use crate::operation::Operation;
use crate::progress::Progress;
use crate::report::{self, Taken};
use crate::rules::{self, Sizes};
use crate::turns::{Guarded, Turn};
use crate::work::Work;

/// A call that only moves data is taken if no buffer of it is larger than this. A rank
/// whose type has gaps keeps a packed copy of its result until its next such call.
const MOST_MOVED: usize = 256 << 20;

/// What the host must have for these calls, and where they gain over its own.
pub(crate) struct Functions {
    progress: Progress,
    pub(crate) completions: Completions,
    /// For each collective, the sizes at which these forms gain.
    gains: [Sizes; Kind::COUNT],
}

impl Functions {
    pub(crate) fn find(host: &'static Host, version: &str) -> Option<Self> {
        let mut gains = [Sizes::NONE; Kind::COUNT];
        Kind::all().for_each(|kind| gains[kind as usize] = rules::with_request(kind, version));
        Some(Self {
            gains,
            progress: Progress::find(host, version)?,
            completions: Completions::find(host)?,
        })
    }

    /// Those of a blocking call's sizes at which these forms are taken.
    #[inline(always)]
    fn sizes(&self, layer: &Layer, kind: Kind, route: Route) -> Sizes {
        match layer.chosen.always {
            true => route.taken,
            false => route.taken.within(self.gains[kind as usize]),
        }
    }
}

struct Pending {
    operation: Rc<RefCell<Operation>>,
    team: Team,
    /// `None` once the program's request is complete. The latest call then stays here as long as the
    /// worker, which all teams share, owes a peer something.
    completion: Option<Completion>,
}

static PENDING: Guarded<Vec<Pending>> = Guarded::new(Vec::new());
/// Its length, for a look without a turn.
static COUNT: AtomicUsize = AtomicUsize::new(0);

/// Whether the host's progress will go on advancing our worker.
#[inline(always)]
pub(crate) fn are_pending() -> bool {
    COUNT.load(Relaxed) > 0
}

/// Forgets what a program has left unfinished in `MPI_Finalize`, since dropping it would wait.
pub(crate) fn abandon(turn: &mut Turn) {
    let mut all = std::mem::take(PENDING.get(turn));
    all.retain(|pending| pending.completion.is_some());
    std::mem::forget(all);
    COUNT.store(0, Relaxed);
}

/// Whether `admit` would refuse the call, as far as that shows at once.
///
/// # Safety
/// The program has kept MPI's rules for pointers.
#[inline(always)]
pub(crate) unsafe fn surely_passes(call: &Call) -> bool {
    let found = layer::current().and_then(|it| Some((it, it.nonblocking.as_ref()?)));
    // SAFETY: the caller's promise.
    found.is_none_or(|(layer, functions)| unsafe {
        layer::surely_misses(layer, call, |route| {
            functions.sizes(layer, call.kind, route)
        })
    })
}

/// A call with a request that all members take, provided that it gets a team.
pub(crate) struct Admitted {
    pub(crate) layer: &'static Layer,
    pub(crate) functions: &'static Functions,
    pub(crate) comm: &'static Comm,
    pub(crate) work: Work,
}

/// Admits a call where the blocking one is known to be faster, and a request keeps that gain.
///
/// # Safety
/// The program has kept MPI's rules for pointers and threads.
#[inline(always)]
pub(crate) unsafe fn admit(call: &Call, request: *mut Handle) -> Option<Admitted> {
    let layer = layer::current().filter(|it| it.mode != Mode::Verify && !request.is_null())?;
    let functions = layer.nonblocking.as_ref()?;
    // SAFETY: the caller's promise.
    unsafe {
        let screened = layer.screen(call).ok()?;
        let (comm, facts) = (screened.comm, screened.comm.facts.get());
        let bytes = call.bytes(&layer.types, facts.rank, facts.size)?;
        let blocks = if call.kind == Kind::Bcast {
            1
        } else {
            facts.size
        };
        let route = comm.routes[call.kind as usize].get();
        if !functions.sizes(layer, call.kind, route).has(bytes)
            || facts.shape.ok()?.nodes > 1 && !functions.progress.can_span_nodes()
            || !call.kind.reduces() && bytes.saturating_mul(blocks) > MOST_MOVED
        {
            return None;
        }
        Some(Admitted {
            layer,
            functions,
            comm,
            work: layer.work(call, comm, screened.reduction)?,
        })
    }
}

/// Starts a non-blocking call, and puts its request into `request`. `None` leaves it to the host.
///
/// # Safety
/// The program has kept MPI's rules for pointers and threads.
pub(crate) unsafe fn start(call: &Call, request: *mut Handle) -> Option<c_int> {
    // SAFETY: the caller's promise.
    let Admitted {
        layer,
        functions,
        comm,
        work,
    } = unsafe { admit(call, request) }?;
    // Forming a team would block, so only a blocking call does that.
    let team = comm.lease.get(&mut Turn::take()).as_ref()?.team.clone();
    let operation = Operation::new(work, team, &layer.types);
    let (completions, alone) = (&functions.completions, layer.types.alone);
    // SAFETY: the caller's promise, and `admit` has limited the target's size.
    let started = unsafe {
        let completion = match operation.target_with_gaps() {
            None => completions.generalized(request),
            target => (completions.receive(alone, target, false, request)).map(Completion::Message),
        };
        let operation = Rc::new(RefCell::new(operation));
        completion.and_then(|it| functions.post(layer, operation, it, Taken::NonBlocking))
    };
    Some(started.map_or_else(|error| layer.fail(call, &error), |()| SUCCESS))
}

impl Functions {
    /// Posts a call, which the host's progress then takes to its completion.
    ///
    /// # Safety
    /// As for `Operation::post`.
    pub(crate) unsafe fn post(
        &self,
        layer: &Layer,
        operation: Rc<RefCell<Operation>>,
        completion: Completion,
        route: Taken,
    ) -> io::Result<()> {
        let began = (layer.mode != Mode::Quiet).then(Instant::now);
        let mut posted = operation.borrow_mut();
        if posted.packs() {
            self.completions.free_sent();
        }
        // SAFETY: the caller's promise.
        unsafe { posted.post(&layer.types) }?;
        let (team, kind, bytes) = (posted.team.clone(), posted.work.kind, posted.work.bytes());
        drop(posted);
        let turn = &mut Turn::take();
        PENDING.get(turn).push(Pending {
            operation,
            team,
            completion: Some(completion),
        });
        COUNT.store(PENDING.get(turn).len(), Relaxed);
        began.inspect(|began| report::count(kind, Ok(route), bytes, began.elapsed()));
        self.progress.attach(advance, are_pending)
    }

    /// Advances what is pending, and gives how many requests it has completed.
    fn advance_all(&self, layer: &Layer) -> c_int {
        let (turn, mut completed) = (&mut Turn::take(), 0);
        // A team's calls end in order, so none is worth testing behind one that has not.
        let (mut blocked, mut later) = (ptr::null(), PENDING.get(turn).len());
        PENDING.get(turn).retain_mut(|pending| {
            later -= 1;
            let (worker, team) = (pending.team.worker(), pending.team.job_ranks().as_ptr());
            if pending.completion.is_none() {
                worker.progress();
                return later == 0 && !worker.is_settled();
            }
            let mut operation = pending.operation.borrow_mut();
            let ended = (team != blocked).then(|| operation.test(&layer.types));
            let Some((outcome, data)) = ended.flatten() else {
                blocked = team;
                return true;
            };
            let explain = |error| layer.explain(operation.work.kind, &error);
            let code = outcome.map_or_else(explain, |()| SUCCESS);
            if let Some(completion) = pending.completion.take() {
                (self.completions).complete(layer.types.alone, completion, code, data);
            }
            completed += 1;
            later == 0 && !worker.is_settled()
        });
        COUNT.store(PENDING.get(turn).len(), Relaxed);
        completed
    }
}

/// The host calls this whenever it makes progress. A blocking call of ours advances all teams
/// itself.
extern "C" fn advance() -> c_int {
    let layer = layer::current().filter(|_| are_pending());
    let Some((layer, functions)) = layer.and_then(|it| Some((it, it.nonblocking.as_ref()?))) else {
        return 0;
    };
    layer::unless_inside(|| functions.advance_all(layer)).unwrap_or(0)
}
