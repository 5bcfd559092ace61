//! Ends a blocked collective for a signal handler's exception, such as Ctrl-C's, and for the exit.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use pyo3::prelude::*;

/// How often a blocked call takes the GIL to run signal handlers. Another thread may be holding it.
const PERIOD: Duration = Duration::from_millis(50);

static IS_EXITING: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// Whether this thread is in a call that can raise an exception.
    static IS_WATCHING: Cell<bool> = const { Cell::new(false) };
    static LAST_LOOK: Cell<Option<Instant>> = const { Cell::new(None) };
    static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) };
}

pub(super) fn thread_id() -> libc::pid_t {
    // SAFETY: the call takes no arguments. glibc has a wrapper for it only from 2.30 on.
    unsafe { libc::syscall(libc::SYS_gettid) as libc::pid_t }
}

/// Runs `body`. If a signal handler raises an exception meanwhile, that becomes the result.
#[inline]
pub(super) fn watching<T>(body: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
    IS_WATCHING.set(true);
    let result = body();
    IS_WATCHING.set(false);
    RAISED.take().map_or(result, Err)
}

/// Makes the calls that daemon threads are blocked in fail, since the process is exiting.
pub(super) fn interrupt_other_threads() {
    IS_EXITING.store(true, Relaxed);
}

/// The teams' interrupt hook.
pub(super) fn interruption() -> Option<&'static str> {
    if !IS_WATCHING.get() {
        return None;
    }
    if IS_EXITING.load(Relaxed) {
        return Some("has exited while one of its threads was in a collective");
    }
    // Python runs signal handlers only in the main thread.
    let is_due = LAST_LOOK.get().is_none_or(|then| then.elapsed() >= PERIOD);
    if !is_due || thread_id().cast_unsigned() != std::process::id() {
        return None;
    }
    LAST_LOOK.set(Some(Instant::now()));
    let raised = Python::try_attach(|py| py.check_signals().err())??;
    RAISED.set(Some(raised));
    Some("was interrupted by a signal")
}
