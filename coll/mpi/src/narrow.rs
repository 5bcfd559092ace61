//! Passing a call with large counts on to a host that has only MPI 3's spelling of it.

use std::ffi::c_int;

use prun_coll::Kind;

use crate::call::Call;
use crate::host::{ERR_COUNT, Host};

/// Gives `pass` the call with ints in its arrays, unless a number that matters does not fit one.
///
/// # Safety
/// The program has kept MPI's rules for pointers.
pub(crate) unsafe fn pass_on(mut call: Call, pass: &dyn Fn(&Call) -> c_int) -> c_int {
    let Some(host) = Host::get() else {
        return ERR_COUNT;
    };
    let (comm, kind, wide) = (call.comm & host.handle_bits, call.kind, call);
    let place = host.may_be_comm(comm).then(|| host.place(comm).ok());
    // The host refuses such a call before it looks at any count.
    let Some((rank, size, remote)) = place.flatten() else {
        return pass(&call);
    };
    let is_root = call.root == remote.map_or(rank as c_int, |_| host.root);
    let (own_in, own_out) = (
        call.sendbuf.addr() == host.in_place,
        call.recvbuf.addr() == host.in_place,
    );
    // Of an intercommunicator, the root's group has no blocks of its own.
    let has_block = call.root >= 0;
    let (sends, receives) = match kind {
        Kind::Gather | Kind::Gatherv => (has_block && !own_in, is_root),
        Kind::Scatter | Kind::Scatterv => (is_root, has_block && !own_out),
        _ => (!own_in, true),
    };
    let len = remote
        .filter(|_| kind != Kind::ReduceScatterv)
        .unwrap_or(size);
    let fits = |number: i64| c_int::try_from(number).ok();
    let mut kept: Vec<Vec<c_int>> = Vec::new();
    for (matters, count, arrays) in [
        (
            sends,
            call.sendcount,
            [&mut call.sendcounts, &mut call.sdispls],
        ),
        (
            receives,
            call.recvcount,
            [&mut call.recvcounts, &mut call.rdispls],
        ),
    ] {
        if matters && fits(count).is_none() {
            return host.raise(comm, ERR_COUNT);
        }
        for start in arrays.into_iter().filter(|_| matters) {
            // SAFETY: an array that matters has a number for each rank; the others here are null.
            let Some(array) = (unsafe { wide.array(*start, len) }) else {
                continue;
            };
            let Some(mut numbers) = array.iter().map(fits).collect::<Option<Vec<_>>>() else {
                return host.raise(comm, ERR_COUNT);
            };
            *start = numbers.as_mut_ptr().cast();
            kept.push(numbers);
        }
    }
    pass(&call)
}
