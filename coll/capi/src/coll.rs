//! The collectives of `prun/coll.h`. Each works out how long its buffers must be; that they are,
//! like everything about its pointers, is the caller's promise.

use std::ffi::c_int;

use prun_coll::raw::{self, Buffers};
use prun_coll::{Blocks, Collective, Datatype, Op, Team};

use crate::arguments::{Out, deliver, given, natural};
use crate::status::{Failure, Result, status};
use crate::team::operation;

const IN_PLACE: usize = usize::MAX;

#[inline]
fn datatype(code: c_int) -> Result<Datatype> {
    use Datatype::*;
    const ALL: [Datatype; 18] = [
        I8, I16, I32, I64, U8, U16, U32, U64, F16, Bf16, F32, F64, ComplexF32, ComplexF64,
        IndexedI32, IndexedI64, IndexedF32, IndexedF64,
    ];
    let known = if code < 0 {
        Some(Opaque(code.unsigned_abs() as usize))
    } else {
        ALL.get((code as usize).wrapping_sub(1)).copied()
    };
    known.ok_or_else(|| Failure::argument(format!("{code} is not a datatype")))
}

/// # Safety
/// `counts` and `offsets` are null or have an entry for each rank.
unsafe fn blocks(team: &Team, counts: *const usize, offsets: *const usize) -> Result<Blocks> {
    let [counts, offsets] = [counts, offsets].map(|list| {
        // SAFETY: the caller's promise.
        (!list.is_null()).then(|| unsafe { std::slice::from_raw_parts(list, team.size()) })
    });
    let counts = given(counts, "the list of counts")?;
    Ok(offsets.map_or_else(
        || Blocks::new(counts),
        |offsets| Blocks::at(offsets.iter().copied().zip(counts.iter().copied())),
    ))
}

/// A collective, and the elements of its input and output.
type Shaped = (Collective, usize, usize);

/// # Safety
/// The buffers are as long as `describe` says.
#[inline(always)]
unsafe fn start(
    team: Option<&Team>,
    input: *const u8,
    output: *mut u8,
    code: c_int,
    request: Out<raw::Request>,
    describe: impl FnOnce(&Team) -> Result<Shaped>,
) -> c_int {
    let prepare = || {
        let team = given(team, "the team")?;
        let (collective, input_len, output_len) = describe(team)?;
        let buffers = match input.addr() {
            IN_PLACE => Buffers::in_place(datatype(code)?, output, input_len.max(output_len)),
            _ => Buffers::new(datatype(code)?, input, input_len, output, output_len),
        };
        Ok((team, collective, buffers))
    };
    status(|| match request {
        None => prepare().and_then(|(team, collective, buffers)| {
            // SAFETY: the caller's promise.
            Ok(unsafe { raw::run(team, &collective, &buffers) }?)
        }),
        _ => deliver(request, || {
            let (team, collective, buffers) = prepare()?;
            Ok(Some(raw::Request::new(team, &collective, &buffers)?))
        }),
    })
}

/// Elements in a buffer with a block for every rank, which only a root has, if there is one.
fn whole(team: &Team, count: usize, root: Option<usize>) -> usize {
    if root.is_none_or(|root| root == team.rank()) {
        count.saturating_mul(team.size())
    } else {
        0
    }
}

/// Exports a function for each entry. Its block gives the `Shaped` call.
macro_rules! collectives {
    ($($name:ident($team:ident, $input:ident, $output:ident, $code:ident; $($argument:ident: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($team: Option<&Team>, $($argument: $type,)* request: Out<raw::Request>) -> c_int {
            // SAFETY: the header states what the caller promises about each pointer.
            unsafe { start($team, $input, $output, $code, request, |#[allow(unused)] $team| Ok($body)) }
        }
    )*};
}

type In = *const u8;
type To = *mut u8;
type List = *const usize;

#[unsafe(no_mangle)]
extern "C" fn prun_barrier(team: Option<&Team>, request: Out<raw::Request>) -> c_int {
    // SAFETY: a barrier has no buffers.
    unsafe {
        start(
            team,
            std::ptr::null(),
            std::ptr::null_mut(),
            -1,
            request,
            |_| Ok((Collective::Barrier, 0, 0)),
        )
    }
}

collectives! {
    prun_bcast(team, input, output, code; input: In, output: To, count: usize, code: c_int, root: c_int) {
        (Collective::Bcast { root: natural(root, "the root")? }, count, count)
    }
    prun_reduce(team, input, output, code; input: In, output: To, count: usize, code: c_int, op: *const Op, root: c_int) {
        (Collective::Reduce { op: operation(op)?, root: natural(root, "the root")? }, count, count)
    }
    prun_allreduce(team, input, output, code; input: In, output: To, count: usize, code: c_int, op: *const Op) {
        (Collective::Allreduce { op: operation(op)? }, count, count)
    }
    prun_gather(team, input, output, code; input: In, output: To, count: usize, code: c_int, root: c_int) {
        let root = natural(root, "the root")?;
        (Collective::Gather { root }, count, whole(team, count, Some(root)))
    }
    prun_gatherv(team, input, output, code; input: In, count: usize, output: To, counts: List, offsets: List, code: c_int, root: c_int) {
        let root = natural(root, "the root")?;
        let blocks = if root == team.rank() { blocks(team, counts, offsets)? } else { Blocks::default() };
        let (own, all) = (if root == team.rank() && input.addr() == IN_PLACE { 0 } else { count }, blocks.end());
        (Collective::Gatherv { root, blocks }, own, all)
    }
    prun_scatter(team, input, output, code; input: In, output: To, count: usize, code: c_int, root: c_int) {
        let root = natural(root, "the root")?;
        (Collective::Scatter { root }, whole(team, count, Some(root)), count)
    }
    prun_scatterv(team, input, output, code; input: In, counts: List, offsets: List, output: To, count: usize, code: c_int, root: c_int) {
        let root = natural(root, "the root")?;
        let blocks = if root == team.rank() { blocks(team, counts, offsets)? } else { Blocks::default() };
        let (own, all) = (if root == team.rank() && input.addr() == IN_PLACE { 0 } else { count }, blocks.end());
        (Collective::Scatterv { root, blocks }, all, own)
    }
    prun_allgather(team, input, output, code; input: In, output: To, count: usize, code: c_int) {
        (Collective::Allgather, count, whole(team, count, None))
    }
    prun_allgatherv(team, input, output, code; input: In, output: To, counts: List, offsets: List, code: c_int) {
        let blocks = blocks(team, counts, offsets)?;
        let all = blocks.end();
        (Collective::Allgatherv { blocks }, *counts.add(team.rank()), all)
    }
    prun_alltoall(team, input, output, code; input: In, output: To, count: usize, code: c_int) {
        (Collective::Alltoall, whole(team, count, None), whole(team, count, None))
    }
    prun_alltoallv(team, input, output, code; input: In, input_counts: List, input_offsets: List, output: To, counts: List, offsets: List, code: c_int) {
        let received = blocks(team, counts, offsets)?;
        let sent = if input.addr() == IN_PLACE { received.clone() } else { blocks(team, input_counts, input_offsets)? };
        let (input_len, output_len) = (sent.end(), received.end());
        (Collective::Alltoallv { sent, received }, input_len, output_len)
    }
    prun_reduce_scatter(team, input, output, code; input: In, output: To, count: usize, code: c_int, op: *const Op) {
        (Collective::ReduceScatter { op: operation(op)? }, whole(team, count, None), count)
    }
    prun_reduce_scatterv(team, input, output, code; input: In, counts: List, offsets: List, output: To, code: c_int, op: *const Op) {
        let blocks = blocks(team, counts, offsets)?;
        let all = blocks.end();
        (Collective::ReduceScatterv { op: operation(op)?, blocks }, all, *counts.add(team.rank()))
    }
    prun_scan(team, input, output, code; input: In, output: To, count: usize, code: c_int, op: *const Op) {
        (Collective::Scan { op: operation(op)? }, count, count)
    }
    prun_exscan(team, input, output, code; input: In, output: To, count: usize, code: c_int, op: *const Op) {
        (Collective::Exscan { op: operation(op)? }, count, count)
    }
}
