//! One thread at a time inside `prun-coll`.
//!
//! Threads may run collectives on different communicators at once, and each may be waiting for a
//! rank that first needs the other. So a thread gives up its turn whenever it waits, and turns are
//! served in order.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};

static CONTENDED: AtomicBool = AtomicBool::new(true);
static NEXT: AtomicU32 = AtomicU32::new(0);
/// Raised with `Release` at the end of a turn, and read with `Acquire` at the start of the next.
static SERVING: AtomicU32 = AtomicU32::new(0);

/// Makes turns free. Taking a ticket would wait for the last call's flags to reach the other cores.
///
/// # Safety
/// No turn is held, and from now on the program's MPI calls come one at a time.
pub(crate) unsafe fn trust_the_program() {
    CONTENDED.store(false, Relaxed);
}

/// Whether several threads may be in MPI at once.
#[inline(always)]
pub(crate) fn are_contended() -> bool {
    CONTENDED.load(Relaxed)
}

#[inline(always)]
fn begin() {
    if !are_contended() {
        return;
    }
    let ticket = NEXT.fetch_add(1, Relaxed);
    while SERVING.load(Acquire) != ticket {
        std::thread::yield_now();
    }
}

#[inline(always)]
fn end() {
    if are_contended() {
        SERVING.store(SERVING.load(Relaxed).wrapping_add(1), Release);
    }
}

/// This thread's turn. It must not ask for another, or call the host, while it has one.
pub(crate) struct Turn(PhantomData<*const ()>);

impl Turn {
    #[inline(always)]
    pub(crate) fn take() -> Self {
        begin();
        Self(PhantomData)
    }
}

impl Drop for Turn {
    #[inline(always)]
    fn drop(&mut self) {
        end();
    }
}

/// Lets other threads have their turns during `body`.
///
/// # Safety
/// This thread has the turn, and holds no reference into a [`Guarded`] that others may use.
pub(crate) unsafe fn aside<R>(body: impl FnOnce() -> R) -> R {
    end();
    let result = body();
    begin();
    result
}

/// What may be touched only during a turn, such as teams, which share counts of references.
pub(crate) struct Guarded<T>(UnsafeCell<T>);

// SAFETY: a turn excludes all other threads, and `prun-coll` keeps nothing in a thread between
// blocking calls.
unsafe impl<T> Sync for Guarded<T> {}
// SAFETY: as above; these are never dropped.
unsafe impl<T> Send for Guarded<T> {}

impl<T> Guarded<T> {
    pub(crate) const fn new(value: T) -> Self {
        Self(UnsafeCell::new(value))
    }

    #[inline(always)]
    pub(crate) fn get<'a>(&'a self, _: &'a mut Turn) -> &'a mut T {
        // SAFETY: there is one turn, and it is borrowed for as long as the result.
        unsafe { &mut *self.0.get() }
    }
}
