//! What each collective last met: the communicator, so that a call on it need not look that up, and
//! a count and a type that it passed on there, so that a repetition need not look up the type either.
//!
//! The host's shortest calls do so little that each look-up shows in their time. Only a program whose
//! MPI calls come one at a time gets entries here.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use prun_coll::Kind;

use crate::call::Call;
use crate::comms::{Terms, VACANT};
use crate::host::Handle;
use crate::rules::Sizes;
use crate::turns;

/// What no valid call has.
const NO_COUNT: usize = usize::MAX;

#[repr(align(64))]
struct Last {
    comm: AtomicUsize,
    sizes: AtomicU64,
    rank: AtomicUsize,
    size: AtomicUsize,
    count: AtomicUsize,
    datatype: AtomicUsize,
}

static LAST: [Last; Kind::COUNT] = [const {
    Last {
        comm: AtomicUsize::new(VACANT),
        sizes: AtomicU64::new(Sizes::NONE.0),
        rank: AtomicUsize::new(0),
        size: AtomicUsize::new(0),
        count: AtomicUsize::new(NO_COUNT),
        datatype: AtomicUsize::new(0),
    }
}; Kind::COUNT];

/// Whether the call has the communicator that was last noted for its collective.
#[inline(always)]
pub(crate) fn knows_comm(call: &Call) -> bool {
    call.comm == LAST[call.kind as usize].comm.load(Relaxed)
}

/// Those of the noted communicator.
#[inline(always)]
pub(crate) fn terms(call: &Call) -> Terms {
    let last = &LAST[call.kind as usize];
    // Even a relaxed load is not optimized away, so only what the collective needs is loaded.
    let load = |is_needed, word: &AtomicUsize| if is_needed { word.load(Relaxed) } else { 0 };
    Terms {
        sizes: Sizes(last.sizes.load(Relaxed)),
        rank: load(call.needs_rank(), &last.rank),
        size: load(call.needs_size(), &last.size),
    }
}

/// Whether what was noted is enough to pass the call on.
///
/// # Safety
/// The program has kept MPI's rules for pointers, and the call has the noted communicator.
#[inline(always)]
pub(crate) unsafe fn passes(call: &Call) -> bool {
    let (last, Terms { sizes, rank, size }) = (&LAST[call.kind as usize], terms(call));
    sizes == Sizes::NONE
        // SAFETY: the caller's promise.
        || unsafe { call.elements(rank, size) }.is_some_and(|(count, datatype, _)| {
            count == last.count.load(Relaxed) && datatype == last.datatype.load(Relaxed)
        })
}

#[inline(always)]
pub(crate) fn note_comm(call: &Call, terms: Terms) {
    if turns::are_contended() {
        return;
    }
    let last = &LAST[call.kind as usize];
    last.sizes.store(terms.sizes.0, Relaxed);
    if call.needs_rank() {
        last.rank.store(terms.rank, Relaxed);
    }
    if call.needs_size() {
        last.size.store(terms.size, Relaxed);
    }
    last.count.store(NO_COUNT, Relaxed);
    last.comm.store(call.comm, Relaxed);
}

/// Notes that these are passed on with the noted communicator, whatever the operation.
#[inline(always)]
pub(crate) fn note_passed(kind: Kind, count: usize, datatype: Handle) {
    let last = &LAST[kind as usize];
    last.count.store(count, Relaxed);
    last.datatype.store(datatype, Relaxed);
}

/// For when a communicator is freed, since its handle may come back as another's.
pub(crate) fn clear() {
    for last in &LAST {
        last.comm.store(VACANT, Relaxed);
    }
}
