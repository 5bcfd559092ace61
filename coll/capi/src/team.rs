//! Teams, operations and requests: the handles of `prun/coll.h`.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use prun_coll::{Op, Team, raw};

use crate::WorkerHandle;
use crate::arguments::{Allgather, Out, deliver, exchange, given, natural, release};
use crate::status::{Result, answer, status};

#[unsafe(no_mangle)]
extern "C" fn prun_team_world(out: Out<Team>) -> c_int {
    status(|| deliver(out, || Ok(Some(Team::world()?))))
}

#[unsafe(no_mangle)]
extern "C" fn prun_team_of_worker(worker: Option<&WorkerHandle>, out: Out<Team>) -> c_int {
    status(|| {
        deliver(out, || {
            Ok(Some(Team::new(given(worker, "the worker")?.clone())?))
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn prun_team_over_allgather(
    rank: c_int,
    size: c_int,
    allgather: Option<Allgather>,
    context: *mut c_void,
    out: Out<Team>,
) -> c_int {
    let make = || {
        // SAFETY: the header asks the caller for just such a function and context.
        let exchange = unsafe { exchange(allgather, context, "the caller's allgather") }?;
        Ok(Some(Team::over_allgather(
            natural(rank, "the rank")?,
            natural(size, "the size")?,
            exchange,
        )?))
    };
    status(|| deliver(out, make))
}

#[unsafe(no_mangle)]
extern "C" fn prun_team_split(
    parent: Option<&Team>,
    colour: c_int,
    key: c_int,
    out: Out<Team>,
) -> c_int {
    status(|| {
        deliver(out, || {
            Ok(given(parent, "the team")?.split(colour.try_into().ok(), key.into())?)
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn prun_team_subset(
    parent: Option<&Team>,
    ranks: *const c_int,
    count: c_int,
    out: Out<Team>,
) -> c_int {
    let make = || {
        given((!ranks.is_null()).then_some(()), "the list of ranks")?;
        // SAFETY: the caller gives `count` ranks.
        let ranks = unsafe { std::slice::from_raw_parts(ranks, natural(count, "the count")?) };
        let ranks: Vec<_> = ranks
            .iter()
            .map(|&rank| natural(rank, "a rank"))
            .collect::<Result<_>>()?;
        Ok(Some(given(parent, "the team")?.subset(&ranks)?))
    };
    status(|| deliver(out, make))
}

#[unsafe(no_mangle)]
extern "C" fn prun_team_rank(team: Option<&Team>) -> c_int {
    answer(|| Ok(given(team, "the team")?.rank()))
}

#[unsafe(no_mangle)]
extern "C" fn prun_team_size(team: Option<&Team>) -> c_int {
    answer(|| Ok(given(team, "the team")?.size()))
}

#[unsafe(no_mangle)]
extern "C" fn prun_team_free(team: Option<Box<Team>>) {
    release(team);
}

type Combine = unsafe extern "C" fn(*mut u8, *const u8, *const u8, usize, *mut c_void);

#[unsafe(no_mangle)]
unsafe extern "C" fn prun_op_create(
    combine: Option<Combine>,
    context: *mut c_void,
    element: usize,
    commutes: c_int,
    out: Out<Op>,
) -> c_int {
    let make = || {
        let combine = given(combine, "the function")?;
        // SAFETY: the caller's function, on `count` elements of the size that it gave.
        let call =
            move |to, left, right, count| unsafe { combine(to, left, right, count, context) };
        Ok(Some(Op::from_raw(element, commutes != 0, call)))
    };
    status(|| deliver(out, make))
}

/// In the order of the header, whose handles for them are 1, 2 and so on.
const BUILT_IN: [Op; 13] = {
    use Op::*;
    [
        Sum, Product, Min, Max, Average, LogicalAnd, LogicalOr, LogicalXor, BitAnd, BitOr, BitXor,
        MinLoc, MaxLoc,
    ]
};

fn built_in(op: *const Op) -> Option<&'static Op> {
    let all: &'static [Op] = const { &BUILT_IN };
    all.get(op.addr().wrapping_sub(1))
}

/// # Safety
/// `op` is null, built in, or from `prun_op_create`.
#[inline]
pub(crate) unsafe fn operation(op: *const Op) -> Result<Op> {
    match built_in(op) {
        Some(op) => Ok(op.clone()),
        // SAFETY: the caller's promise, and it is not built in.
        None => given(unsafe { op.as_ref() }, "the operation").cloned(),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn prun_op_free(op: *mut Op) {
    if !op.is_null() && built_in(op).is_none() {
        // SAFETY: it came from `prun_op_create`.
        release(Some(unsafe { Box::from_raw(op) }));
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn prun_coll_post(request: Option<&mut raw::Request>) -> c_int {
    // SAFETY: the header asks the caller to keep the buffers and leave them alone.
    status(|| Ok(unsafe { given(request, "the request")?.post() }?))
}

#[unsafe(no_mangle)]
extern "C" fn prun_coll_test(
    request: Option<&mut raw::Request>,
    done: Option<&mut MaybeUninit<c_int>>,
) -> c_int {
    status(|| {
        let (request, done) = (
            given(request, "the request")?,
            given(done, "the place for the result")?,
        );
        let tested = request.test();
        done.write((!request.is_in_flight()).into());
        Ok(tested.map(drop)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn prun_coll_wait(request: Option<&mut raw::Request>) -> c_int {
    status(|| Ok(given(request, "the request")?.wait()?))
}

#[unsafe(no_mangle)]
extern "C" fn prun_coll_free(request: Option<Box<raw::Request>>) {
    release(request);
}
