//! Persistent collectives. The program's request is a persistent receive, and starting it also posts
//! our call.
//!
//! MPI lets ranks start a communicator's persistent collectives in different orders, while a team's
//! calls run in one. So each has a team to itself. Making the request may block, and so can form it.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::io;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::call::Call;
use crate::completion::{Completion, Receive};
use crate::host::{Handle, SUCCESS};
use crate::layer;
use crate::nonblocking::{self, Admitted};
use crate::operation::Operation;
use crate::report::Taken;
use crate::teams::Lease;
use crate::turns::{Guarded, Turn};

struct Persistent {
    operation: Rc<RefCell<Operation>>,
    receive: Rc<Receive>,
    lease: Lease,
    /// Our copies of the program's derived types, if each start packs by them.
    types: Vec<Handle>,
}

static ALL: Guarded<BTreeMap<Handle, Persistent>> = Guarded::new(BTreeMap::new());
/// Whether that holds any, for a look without a turn.
static EXIST: AtomicBool = AtomicBool::new(false);

#[inline(always)]
pub(crate) fn exist() -> bool {
    EXIST.load(Relaxed)
}

/// Makes a persistent call, and puts its request into `request`. `None` leaves it to the host.
///
/// # Safety
/// The program has kept MPI's rules for pointers and threads.
pub(crate) unsafe fn init(call: &Call, request: *mut Handle) -> Option<c_int> {
    // SAFETY: the caller's promise.
    let Admitted {
        layer,
        functions,
        comm,
        work,
    } = unsafe { nonblocking::admit(call, request) }?;
    let lease = layer.lease_team(call, comm, 0).ok()?;
    let mut operation = Operation::new(work, lease.team.clone(), &layer.types);
    let make = || -> io::Result<()> {
        let (packs, work, mut types) = (operation.packs(), &mut operation.work, Vec::new());
        for region in [&mut work.source, &mut work.target].into_iter().flatten() {
            if packs && !region.datatype.predefined {
                region.datatype = layer.types.copy(region.datatype)?;
                types.push(region.datatype.handle);
            }
        }
        let (alone, target) = (layer.types.alone, operation.target_with_gaps());
        // SAFETY: the caller's promise, and `admit` has limited the target's size.
        let (receive, handle) = unsafe {
            let receive = functions
                .completions
                .receive(alone, target, true, request)?;
            (receive, layer.host.handle_at(request, 0))
        };
        let operation = Rc::new(RefCell::new(operation));
        let made = Persistent {
            operation,
            receive,
            lease,
            types,
        };
        ALL.get(&mut Turn::take()).insert(handle, made);
        EXIST.store(true, Relaxed);
        Ok(())
    };
    Some(make().map_or_else(|error| layer.fail(call, &error), |()| SUCCESS))
}

/// Starts requests through `host`, and then posts the calls of those that are ours.
///
/// # Safety
/// The program has kept MPI's rules, and `exist` is true.
#[inline(never)]
pub(crate) unsafe fn start(count: c_int, requests: *mut Handle, host: impl Fn() -> c_int) -> c_int {
    let code = host();
    let layer = layer::current().filter(|_| code == SUCCESS);
    let Some((layer, functions)) = layer.and_then(|it| Some((it, it.nonblocking.as_ref()?))) else {
        return code;
    };
    for index in 0..count as usize {
        // SAFETY: the host has accepted the array.
        let handle = unsafe { layer.host.handle_at(requests, index) };
        let found = ALL
            .get(&mut Turn::take())
            .get(&handle)
            .map(|it| (it.operation.clone(), it.receive.clone()));
        let Some((operation, receive)) = found else {
            continue;
        };
        let (kind, completion) = (operation.borrow().work.kind, Completion::Message(receive));
        // SAFETY: the program leaves the buffers alone until the request is complete.
        let posted = unsafe { functions.post(layer, operation, completion, Taken::Persistent) };
        if let Err(error) = posted {
            // The call's own communicator may have been freed.
            return (layer.host).raise(layer.host.world, layer.explain(kind, &error));
        }
    }
    SUCCESS
}

/// Forgets a request that the program is about to free, if it is ours.
///
/// # Safety
/// `request` is null or holds a handle, and `exist` is true.
#[inline(never)]
pub(crate) unsafe fn forget(request: *mut Handle) {
    let Some(layer) = layer::current().filter(|_| !request.is_null()) else {
        return;
    };
    let turn = &mut Turn::take();
    // SAFETY: the caller's promise.
    let handle = unsafe { layer.host.handle_at(request, 0) };
    if let Some(Persistent { lease, types, .. }) = ALL.get(turn).remove(&handle) {
        lease.give_back(turn);
        for mut datatype in types {
            // SAFETY: our own type.
            unsafe { (layer.host.mpi.type_free)(&mut datatype) };
        }
    }
    EXIST.store(!ALL.get(turn).is_empty(), Relaxed);
}

/// Drops the teams of the requests that a program has not freed by `MPI_Finalize`.
pub(crate) fn drop_all(turn: &mut Turn) {
    EXIST.store(false, Relaxed);
    ALL.get(turn).clear();
}
