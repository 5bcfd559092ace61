//! A recent call of each collective that was passed on, so that its repetition is passed on at once.
//!
//! The host's shortest calls take under 200 ns, of which looking up the communicator and the type
//! would be a twentieth. Only a program whose MPI calls come one at a time gets entries here.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use prun_coll::Kind;

use crate::call::Call;
use crate::comms::{Facts, VACANT};
use crate::turns;

const NOTE_EVERY: usize = 64;

#[repr(align(64))]
struct Passed {
    comm: AtomicUsize,
    rank: AtomicUsize,
    size: AtomicUsize,
    count: AtomicUsize,
    datatype: AtomicUsize,
    misses: AtomicUsize,
}

static LAST: [Passed; Kind::COUNT] = [const {
    Passed {
        comm: AtomicUsize::new(VACANT),
        rank: AtomicUsize::new(0),
        size: AtomicUsize::new(0),
        count: AtomicUsize::new(0),
        datatype: AtomicUsize::new(0),
        misses: AtomicUsize::new(0),
    }
}; Kind::COUNT];

/// Whether the call has the communicator, the count and the type that were last noted.
///
/// # Safety
/// The program has kept MPI's rules for pointers.
#[inline(always)]
pub(crate) unsafe fn is_noted(call: &Call) -> bool {
    let last = &LAST[call.kind as usize];
    let is_alike = || {
        // SAFETY: the caller's promise, and these are the communicator's rank and size.
        let elements = unsafe { call.elements(last.rank.load(Relaxed), last.size.load(Relaxed)) };
        elements.is_some_and(|(count, datatype, _)| {
            count == last.count.load(Relaxed) && datatype == last.datatype.load(Relaxed)
        })
    };
    call.comm == last.comm.load(Relaxed) && (!call.kind.is_sized() || is_alike())
}

/// Whether to note a call that is passed on and has missed. Noting each would slow a program whose
/// calls always change.
#[inline(always)]
pub(crate) fn is_due(kind: Kind) -> bool {
    let misses = &LAST[kind as usize].misses;
    !turns::are_contended() && {
        let earlier = misses.load(Relaxed);
        misses.store(earlier.wrapping_add(1), Relaxed);
        earlier.is_multiple_of(NOTE_EVERY)
    }
}

/// Notes that this collective is passed on whenever it has this communicator, count and type.
///
/// # Safety
/// The program has kept MPI's rules for pointers, and `facts` are the communicator's.
pub(crate) unsafe fn note(call: &Call, facts: Facts) {
    // SAFETY: the caller's promise.
    let elements = unsafe { call.elements(facts.rank, facts.size) };
    if elements.is_some() || !call.kind.is_sized() {
        let (last, (count, datatype, _)) =
            (&LAST[call.kind as usize], elements.unwrap_or_default());
        last.rank.store(facts.rank, Relaxed);
        last.size.store(facts.size, Relaxed);
        last.count.store(count, Relaxed);
        last.datatype.store(datatype, Relaxed);
        last.comm.store(call.comm, Relaxed);
    }
}

/// For when a communicator is freed, since its handle may come back as another's.
pub(crate) fn clear() {
    for last in &LAST {
        last.comm.store(VACANT, Relaxed);
    }
}
