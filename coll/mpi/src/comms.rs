//! What is known of each communicator.
//!
//! A record hangs on its communicator as an attribute, since handles are used again. A table in
//! front saves asking the host. Records are recycled and never freed, so a thread may look at the
//! handle of any that it finds there; the rest belongs to the one thread that MPI lets call
//! collectives on that communicator.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{io, ptr};

use prun_coll::Kind;

use crate::host::{Handle, Host, SUCCESS, checked};
use crate::rules::{Sizes, Why};
use crate::shortcut;
use crate::teams::Lease;
use crate::turns::{Guarded, Turn};

const SLOTS: usize = 1 << 10;
pub(crate) const VACANT: Handle = Handle::MAX;

static TABLE: [AtomicPtr<Comm>; SLOTS] = [const { AtomicPtr::new(ptr::null_mut()) }; SLOTS];
static RECORDS: Mutex<Records> = Mutex::new(Records {
    all: Vec::new(),
    freed: Vec::new(),
    spare: Vec::new(),
});

struct Records {
    all: Vec<&'static Comm>,
    /// Those whose communicator has gone, with a team and without.
    freed: Vec<&'static Comm>,
    spare: Vec<&'static Comm>,
}

fn records() -> MutexGuard<'static, Records> {
    RECORDS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// What all members know alike, but for `rank`.
#[derive(Clone, Copy)]
pub(crate) struct Facts {
    pub(crate) rank: usize,
    /// 0 for an intercommunicator.
    pub(crate) size: usize,
    /// Why its collectives are passed on, unless they are chosen by name.
    pub(crate) barred: Option<Why>,
}

/// What settles, beside its own arguments, whether a call of one collective is passed on.
#[derive(Clone, Copy)]
pub(crate) struct Terms {
    /// Those at which it is ours.
    pub(crate) sizes: Sizes,
    pub(crate) rank: usize,
    pub(crate) size: usize,
}

pub(crate) struct Comm {
    /// Stored with `Release` once the rest is filled in, and loaded with `Acquire`.
    handle: AtomicUsize,
    pub(crate) facts: Cell<Facts>,
    /// The sizes at which each collective is ours.
    pub(crate) takes: [Cell<Sizes>; Kind::COUNT],
    /// Calls that would have been ours had there been a team; `None` once there is one.
    pub(crate) wanted: Cell<Option<u32>>,
    /// Calls that were ours.
    pub(crate) taken: Cell<u32>,
    pub(crate) lease: Guarded<Option<Lease>>,
}

// SAFETY: see the head of this file.
unsafe impl Sync for Comm {}

#[inline(always)]
fn slot(comm: Handle) -> &'static AtomicPtr<Comm> {
    &TABLE[comm.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (usize::BITS - SLOTS.ilog2())]
}

/// The record of a communicator that was used lately.
#[inline(always)]
pub(crate) fn recent(comm: Handle) -> Option<&'static Comm> {
    // SAFETY: the table holds only null and records, which are never freed.
    let record = unsafe { slot(comm).load(Acquire).as_ref() }?;
    (record.handle.load(Acquire) == comm).then_some(record)
}

extern "C" fn forget(_: Handle, _: c_int, record: usize, _: usize) -> c_int {
    // SAFETY: the attribute's value is a record.
    let record: &'static Comm = unsafe { &*ptr::with_exposed_provenance(record) };
    record.handle.store(VACANT, Release);
    shortcut::clear();
    // The host may call this from a thread of its own, which must leave teams alone.
    match record.wanted.get() {
        Some(_) => records().spare.push(record),
        None => records().freed.push(record),
    }
    SUCCESS
}

/// Gives back the teams of communicators that have been freed.
pub(crate) fn reclaim_teams(turn: &mut Turn) {
    let Records { freed, spare, .. } = &mut *records();
    for record in freed.drain(..) {
        if let Some(lease) = record.lease.get(turn).take() {
            lease.give_back(turn);
        }
        spare.push(record);
    }
}

/// Drops every communicator's team.
pub(crate) fn drop_teams(turn: &mut Turn) {
    for record in &records().all {
        *record.lease.get(turn) = None;
    }
}

pub(crate) struct Comms {
    host: &'static Host,
    key: c_int,
}

impl Comms {
    pub(crate) fn new(host: &'static Host) -> io::Result<Self> {
        let key = host.comm_key(forget)?;
        Ok(Self { host, key })
    }

    /// The record of any communicator; `describe` is asked at its first collective.
    pub(crate) fn find(
        &self,
        comm: Handle,
        describe: impl FnOnce() -> io::Result<(Facts, [Sizes; Kind::COUNT])>,
    ) -> io::Result<&'static Comm> {
        let (mpi, mut address, mut found) = (&self.host.mpi, 0, 0);
        // SAFETY: the program's communicator, our key, and two results.
        checked(unsafe { (mpi.comm_get_attr)(comm, self.key, &mut address, &mut found) })?;
        if found == 0 {
            let (facts, takes) = describe()?;
            let record = blank(facts);
            (record.takes.iter().zip(takes)).for_each(|(cell, sizes)| cell.set(sizes));
            record.handle.store(comm, Release);
            address = ptr::from_ref(record).expose_provenance();
            // SAFETY: as above.
            checked(unsafe { (mpi.comm_set_attr)(comm, self.key, address) })?;
        }
        let record = ptr::with_exposed_provenance_mut(address);
        slot(comm).store(record, Release);
        // SAFETY: the attribute's value is a record.
        Ok(unsafe { &*record })
    }
}

fn blank(facts: Facts) -> &'static Comm {
    let mut records = records();
    let record = records.spare.pop().unwrap_or_else(|| {
        let record = &*Box::leak(Box::new(Comm {
            handle: AtomicUsize::new(VACANT),
            facts: Cell::new(facts),
            takes: Default::default(),
            wanted: Cell::new(None),
            taken: Cell::new(0),
            lease: Guarded::new(None),
        }));
        records.all.push(record);
        record
    });
    record.facts.set(facts);
    record.wanted.set(Some(0));
    record
}
