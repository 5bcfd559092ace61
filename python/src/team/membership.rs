//! This process's place in its job, from joining to the exit.
//!
//! Teams and requests share one worker and are not thread-safe, while Python may use or drop an
//! object on any thread. So they all live here behind one lock, and Python's objects hold only their
//! numbers. The lock is taken and given back while the GIL is released: a daemon thread that is
//! stopped for good on its way back into the interpreter then holds nothing that the exit needs.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};
use std::time::{Duration, Instant};

use prun_coll::{ErrorKind, Team, raw};
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;

use super::arguments::Arrays;
use super::signals::{self, thread_id};

pyo3::import_exception!(prun._errors, CollectiveError);

/// The number of a team or of a request.
pub(super) type Id = u64;

const WORLD: Id = 0;
/// How long the exit waits for another thread to give up its collective.
const EXIT_PATIENCE: Duration = Duration::from_secs(5);

enum State {
    Outside,
    Joined(Job),
    Left,
}

pub(super) struct Job {
    requests: BTreeMap<Id, raw::Request>,
    teams: BTreeMap<Id, Team>,
    /// The thread that posted the requests. Only it can advance them.
    poster: libc::pid_t,
    next_id: Id,
}

// SAFETY: every `Rc` that these values share is in here, and so moves with them. The collectives keep
// state in a thread only while its requests are in flight, and `locked` then admits no other thread.
unsafe impl Send for Job {}

static STATE: Mutex<State> = Mutex::new(State::Outside);
/// Whether this process is a forked copy of one that had joined.
static IS_FORK: AtomicBool = AtomicBool::new(false);

/// Teams and requests that Python has dropped, the latter with the arrays that they may still use.
static DROPPED: Mutex<Vec<(Id, Option<Arrays>)>> = Mutex::new(Vec::new());
static ANY_DROPPED: AtomicBool = AtomicBool::new(false);

/// Keeps a team alive.
pub(super) struct TeamHandle {
    id: Id,
    pub(super) rank: usize,
    pub(super) size: usize,
}

impl TeamHandle {
    fn new(id: Id, team: &Team) -> Self {
        let (rank, size) = (team.rank(), team.size());
        Self { id, rank, size }
    }
}

impl Drop for TeamHandle {
    fn drop(&mut self) {
        if self.id != WORLD {
            free_later(self.id, None);
        }
    }
}

impl Job {
    #[inline]
    pub(super) fn team(&self, handle: &TeamHandle) -> &Team {
        &self.teams[&handle.id]
    }

    fn new_id(&mut self) -> Id {
        self.next_id += 1;
        self.next_id - 1
    }

    pub(super) fn add_team(&mut self, team: Team) -> TeamHandle {
        team.set_interrupt_hook(Some(signals::interruption));
        let handle = TeamHandle::new(self.new_id(), &team);
        self.teams.insert(handle.id, team);
        handle
    }

    pub(super) fn add_request(&mut self, request: raw::Request) -> Id {
        let id = self.new_id();
        self.requests.insert(id, request);
        self.poster = thread_id();
        id
    }

    /// Advances a request by `step`. Once it has ended, forgets it and gives its result.
    pub(super) fn advance(
        &mut self,
        id: Id,
        step: impl FnOnce(&mut raw::Request) -> prun_coll::Result<()>,
    ) -> Option<prun_coll::Result<()>> {
        let Some(request) = self.requests.get_mut(&id) else {
            return Some(Ok(()));
        };
        let result = step(request);
        (!request.is_in_flight()).then(|| {
            self.requests.remove(&id);
            result
        })
    }

    fn is_open_to_this_thread(&self) -> bool {
        self.requests.is_empty() || self.poster == thread_id()
    }
}

#[cold]
pub(super) fn exception(error: prun_coll::Error) -> PyErr {
    let kind = match error.kind() {
        ErrorKind::Argument => return PyValueError::new_err(error.to_string()),
        ErrorKind::Setting => "setting",
        ErrorKind::MemberLost => "member_lost",
        ErrorKind::Mismatch => "mismatch",
        ErrorKind::Timeout => "timeout",
        ErrorKind::Device => "device",
        _ => "other",
    };
    CollectiveError::new_err((error.to_string(), kind, error.ranks().to_vec()))
}

/// Carries values into `Python::detach`, which asks for `Send` only to keep Python's objects out.
struct SameThread<T>(T);

// SAFETY: `detach` runs its closure on the calling thread, and no closure given to `locked` uses
// a Python object without attaching first.
unsafe impl<T> Send for SameThread<T> {}

impl<T> SameThread<T> {
    fn into_inner(self) -> T {
        self.0
    }
}

fn try_lock() -> Option<MutexGuard<'static, State>> {
    match STATE.try_lock() {
        Ok(state) => Some(state),
        Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        Err(TryLockError::WouldBlock) => None,
    }
}

/// Runs `body` without the GIL. A second caller is refused and not queued, since the ranks' threads
/// would queue in different orders and so wait for each other.
#[inline]
fn locked<T: Send>(py: Python<'_>, body: impl FnOnce(&mut State) -> PyResult<T>) -> PyResult<T> {
    let refuse = |why| Err(PyRuntimeError::new_err(why));
    if IS_FORK.load(Relaxed) {
        return refuse("a forked child is not a rank, and cannot use its parent's teams");
    }
    let body = SameThread(body);
    py.detach(|| match try_lock().as_deref_mut() {
        None => {
            refuse("another collective is running; only one thread at a time may use the teams")
        }
        Some(State::Joined(job)) if !job.is_open_to_this_thread() => {
            refuse("another thread has requests in flight, and must wait for them first")
        }
        Some(state) => signals::watching(|| body.into_inner()(state)),
    })
}

fn has_left() -> PyErr {
    PyRuntimeError::new_err("this process has left its job")
}

/// Runs `body` on the job, without the GIL.
#[inline]
pub(super) fn with_job<T: Send>(
    py: Python<'_>,
    body: impl FnOnce(&mut Job) -> PyResult<T>,
) -> PyResult<T> {
    if ANY_DROPPED.load(Relaxed) {
        free_dropped(py)?;
    }
    locked(py, |state| match state {
        State::Joined(job) => body(job),
        _ => Err(has_left()),
    })
}

fn dropped() -> MutexGuard<'static, Vec<(Id, Option<Arrays>)>> {
    DROPPED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Leaves a team or a request for a later call to free, since a destructor may run in the middle of
/// a collective and must not wait.
pub(super) fn free_later(id: Id, arrays: Option<Arrays>) {
    dropped().push((id, arrays));
    ANY_DROPPED.store(true, Relaxed);
}

#[cold]
fn free_dropped(py: Python<'_>) -> PyResult<()> {
    ANY_DROPPED.store(false, Relaxed);
    let (all, mut freed) = (std::mem::take(&mut *dropped()), Vec::new());
    let ids: Vec<_> = all.iter().map(|(id, _)| *id).collect();
    let result = locked(py, |state| {
        freed.extend(ids.into_iter().map(|id| match state {
            State::Joined(job) => {
                job.teams.remove(&id);
                job.advance(id, |it| it.test().map(drop)).is_some()
            }
            _ => true,
        }));
        Ok(())
    });
    for (index, (id, arrays)) in all.into_iter().enumerate() {
        if freed.get(index) != Some(&true) {
            free_later(id, arrays);
        }
    }
    result
}

/// Gives the team of all ranks, which `form` makes unless this process has joined before.
pub(super) fn join(py: Python<'_>, form: impl FnOnce() -> PyResult<Team>) -> PyResult<TeamHandle> {
    locked(py, |state| match state {
        State::Joined(job) => Ok(TeamHandle::new(WORLD, &job.teams[&WORLD])),
        State::Left => Err(has_left()),
        State::Outside => {
            let mut job = Job {
                requests: BTreeMap::new(),
                teams: BTreeMap::new(),
                poster: 0,
                next_id: WORLD,
            };
            let world = job.add_team(form()?);
            *state = State::Joined(job);
            // SAFETY: both functions suit their occasions, and Python never unloads a module.
            unsafe {
                libc::pthread_atfork(None, None, Some(note_fork));
                on_exit(leave_at_exit, std::ptr::null_mut());
            }
            Ok(world)
        }
    })
}

pub(super) fn leave(py: Python<'_>) -> PyResult<()> {
    locked(py, |state| {
        if let State::Joined(_) = state {
            *state = State::Left;
        }
        Ok(())
    })?;
    free_dropped(py)
}

unsafe extern "C" {
    /// glibc's `atexit` that also passes the exit status.
    fn on_exit(function: extern "C" fn(c_int, *mut c_void), context: *mut c_void) -> c_int;
}

extern "C" fn note_fork() {
    IS_FORK.store(true, Relaxed);
}

/// Runs after the interpreter has ended, so `atexit` handlers and finalisers can still use teams.
/// A rank that cannot finish its collectives does not leave, and so counts as lost.
extern "C" fn leave_at_exit(status: c_int, _: *mut c_void) {
    if IS_FORK.load(Relaxed) {
        return;
    }
    signals::interrupt_other_threads();
    let deadline = Instant::now() + EXIT_PATIENCE;
    let mut state = loop {
        match try_lock() {
            Some(state) => break state,
            None if Instant::now() > deadline => return,
            None => std::thread::sleep(Duration::from_millis(1)),
        }
    };
    // A rank that has failed must not wait for the others, which may be waiting for it elsewhere.
    let can_finish =
        |job: &Job| job.requests.is_empty() || status == 0 && job.is_open_to_this_thread();
    if matches!(&*state, State::Joined(job) if can_finish(job)) {
        *state = State::Left;
    }
}
