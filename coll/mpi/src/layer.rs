//! The way of a call: to the host, or to us.

use std::ffi::c_int;
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use std::time::Instant;
use std::{io, ptr};

use prun_coll::raw::{self, Buffers};
use prun_coll::{Collective, ErrorKind, Kind};

use crate::call::Call;
use crate::choice::{Chosen, Mode};
use crate::comms::{self, Comm, Comms, Facts, Route};
use crate::datatypes::{Datatypes, Predefined, Reduction};
use crate::host::{Handle, Host, SUCCESS, Vendor};
use crate::packed::Truncated;
use crate::report::Taken;
use crate::rules::{Sizes, Why};
use crate::table::Table;
use crate::teams::Lease;
use crate::turns::{self, Turn};
use crate::verify::Expected;
use crate::work::Work;
use crate::{nonblocking, report, teams};

/// The host makes progress once in so many calls that are ours, since a rank may poll with
/// collectives, and never wait in one, until its message has been received.
const PROGRESS_EVERY: u32 = 128;

/// The threads that are in a collective of ours. It changes only during turns.
static INSIDE: AtomicUsize = AtomicUsize::new(0);
/// Null outside `MPI_Init` and `MPI_Finalize`.
static LAYER: AtomicPtr<Layer> = AtomicPtr::new(ptr::null_mut());

/// Where a rank runs.
#[derive(Clone, Copy)]
pub(crate) struct Location {
    pub(crate) node: usize,
    pub(crate) crowded: bool,
}

/// The ranks that have joined our transport together: the whole job, or on a fabric this node's.
pub(crate) struct Joined {
    pub(crate) comm: Handle,
    pub(crate) size: usize,
    pub(crate) is_node_only: bool,
    /// Of each of them, or why no call is taken.
    pub(crate) locations: Result<Vec<Location>, Why>,
}

pub(crate) struct Layer {
    pub(crate) host: &'static Host,
    pub(crate) version: String,
    pub(crate) vendor: Vendor,
    pub(crate) mode: Mode,
    pub(crate) chosen: Chosen,
    /// This process's rank in `MPI_COMM_WORLD`, its size, and our duplicate of it.
    pub(crate) rank: usize,
    pub(crate) size: usize,
    pub(crate) own_world: Handle,
    pub(crate) has_fabric: bool,
    pub(crate) joined: Joined,
    /// When `MPI_Init` was called.
    pub(crate) began: Instant,
    /// What earlier jobs have measured and where that is stored, and what this one has measured.
    pub(crate) stored: Table,
    pub(crate) table_path: Option<PathBuf>,
    pub(crate) measured: Mutex<Table>,
    /// `None` unless every rank can take non-blocking calls.
    pub(crate) nonblocking: Option<nonblocking::Functions>,
    pub(crate) types: Datatypes,
    pub(crate) comms: Comms,
}

/// A call that is not passed on as it is.
#[derive(Clone, Copy)]
pub(crate) struct Screened {
    pub(crate) comm: &'static Comm,
    pub(crate) reduction: Option<Reduction>,
    /// Its size, if nothing is known of that on this communicator.
    pub(crate) untimed: Option<usize>,
}

pub(crate) fn set(layer: Option<&'static Layer>) {
    LAYER.store(layer.map_or(ptr::null(), ptr::from_ref).cast_mut(), Release);
}

#[inline(always)]
pub(crate) fn current() -> Option<&'static Layer> {
    // SAFETY: it is null, or what `set` was given.
    unsafe { LAYER.load(Acquire).as_ref() }
}

/// What a team does while it waits, during a turn.
pub(crate) fn idle() {
    if let Some(layer) = current() {
        // SAFETY: teams run only during turns, and between two rounds borrow only their own state.
        unsafe { turns::aside(|| layer.host.progress(layer.own_world)) };
    }
}

/// Whether `serve` would pass the call on, as far as that shows without asking the host.
///
/// # Safety
/// The program has kept MPI's rules for pointers.
#[inline(always)]
pub(crate) unsafe fn surely_passes(call: &Call) -> bool {
    let layer = current().filter(|layer| layer.mode == Mode::Quiet);
    let wanted = |route: Route| route.taken.and(route.untimed);
    // SAFETY: the caller's promise.
    layer.is_some_and(|layer| unsafe { surely_misses(layer, call, wanted) })
}

/// Whether the call's size is none of those that are `wanted` of its route, as far as that shows
/// without asking the host.
///
/// # Safety
/// The program has kept MPI's rules for pointers.
#[inline(always)]
pub(crate) unsafe fn surely_misses(
    layer: &Layer,
    call: &Call,
    wanted: impl Fn(Route) -> Sizes,
) -> bool {
    let Some(comm) = comms::recent(call.comm & layer.types.handle_bits) else {
        return false;
    };
    let (sizes, Facts { rank, size, .. }) = (
        wanted(comm.routes[call.kind as usize].get()),
        comm.facts.get(),
    );
    if sizes == Sizes::NONE {
        return true;
    }
    // SAFETY: the caller's promise.
    let elements = unsafe { call.elements(rank, size) };
    let (Some(known), Some((count, datatype, blocks))) = (Predefined::get(), elements) else {
        return false;
    };
    let reduces = call.kind.reduces();
    let is_left = |each: usize| !sizes.has(each.wrapping_mul(count).div_ceil(blocks));
    known.size(datatype).map_or(reduces, is_left) || reduces && !known.is_op(call.op)
}

/// Runs a collective of the program's, here or through `host`.
///
/// # Safety
/// The program has kept MPI's rules for pointers and threads.
#[inline(always)]
pub(crate) unsafe fn serve(call: &Call, host: impl Fn() -> c_int) -> c_int {
    let Some(layer) = current() else {
        return host();
    };
    // SAFETY: the caller's promise.
    unsafe {
        if layer.mode != Mode::Quiet {
            return layer.watch(&{ *call }, &host);
        }
        let served = match layer.screen(call) {
            Ok(it) if it.untimed.is_none() => layer.take(&{ *call }, it.comm, it.reduction),
            Ok(it) => layer.try_out(&{ *call }, it, &host).map(|it| it.0),
            Err(why) => Err(why),
        };
        served.unwrap_or_else(|_| host())
    }
}

/// Runs `body` as if it were a collective of ours, unless this process is already in one. It is only
/// for programs that call MPI from one thread.
pub(crate) fn unless_inside<R>(body: impl FnOnce() -> R) -> Option<R> {
    (INSIDE.load(Relaxed) == 0).then(|| {
        INSIDE.store(1, Relaxed);
        let result = body();
        INSIDE.store(0, Relaxed);
        result
    })
}

impl Layer {
    #[inline(always)]
    fn comm(&self, call: &Call) -> Option<&'static Comm> {
        let handle = call.comm & self.host.handle_bits;
        comms::recent(handle).or_else(|| self.find_comm(handle))
    }

    #[inline(never)]
    fn find_comm(&self, handle: Handle) -> Option<&'static Comm> {
        let find = || self.comms.find(handle, || self.describe(handle)).ok();
        self.host.may_be_comm(handle).then(find)?
    }

    /// Whether the call may be one for us.
    #[inline(always)]
    pub(crate) unsafe fn screen(&self, call: &Call) -> Result<Screened, Why> {
        let comm = self.comm(call).ok_or(Why::Invalid)?;
        let (Route { taken, untimed }, facts) =
            (comm.routes[call.kind as usize].get(), comm.facts.get());
        if taken.and(untimed) == Sizes::NONE {
            return Err(match self.chosen.has(call.kind) {
                true => facts.shape.err().unwrap_or(Why::NotFaster),
                false => Why::NotChosen,
            });
        }
        let reduction = match call.kind.reduces() {
            true => Some(self.types.reduction(call.recvtype, call.op)?),
            false => None,
        };
        // SAFETY: the program has kept MPI's rules.
        let untimed = match unsafe { call.bytes(&self.types, facts.rank, facts.size) } {
            Some(bytes) if taken.has(bytes) => None,
            Some(bytes) if untimed.has(bytes) => Some(bytes),
            Some(0) => return Err(Why::NoData),
            Some(_) => return Err(Why::NotFaster),
            None => return Err(Why::Invalid),
        };
        Ok(Screened {
            comm,
            reduction,
            untimed,
        })
    }

    #[inline(always)]
    pub(crate) unsafe fn work(
        &self,
        call: &Call,
        comm: &Comm,
        reduction: Option<Reduction>,
    ) -> Option<Work> {
        let Facts { rank, size, .. } = comm.facts.get();
        // SAFETY: the program has kept MPI's rules.
        unsafe {
            Work::of(
                call,
                reduction,
                (&self.types, self.host.in_place),
                (rank, size),
            )
        }
    }

    /// Sees that the communicator has a team. All its members come here at the same calls.
    #[inline(always)]
    pub(crate) fn ensure_team(&self, call: &Call, comm: &Comm) -> Result<(), Why> {
        match comm.wanted.get() {
            None => Ok(()),
            Some(calls) => self.ask_for_team(call, comm, calls),
        }
    }

    #[cold]
    fn ask_for_team(&self, call: &Call, comm: &Comm, calls: u32) -> Result<(), Why> {
        comm.wanted.set(Some(calls.wrapping_add(1)));
        if !teams::is_time_to_ask(calls) {
            return Err(Why::NoTeam);
        }
        let lease = self.lease_team(call, comm, calls)?;
        *comm.lease.get(&mut Turn::take()) = Some(lease);
        comm.wanted.set(None);
        Ok(())
    }

    /// A team of the communicator's members, on all of them or on none. `calls` have wanted one.
    pub(crate) fn lease_team(&self, call: &Call, comm: &Comm, calls: u32) -> Result<Lease, Why> {
        let handle = call.comm & self.host.handle_bits;
        let members = self.members(handle, comm.facts.get().size);
        let (members, turn) = (members.or(Err(Why::NoTeam))?, &mut Turn::take());
        comms::reclaim_teams(turn);
        teams::lease(turn, self.host, handle, &members, calls).ok_or(Why::NoTeam)
    }

    /// Runs a collective on the communicator's team.
    ///
    /// # Safety
    /// The buffers are valid.
    #[inline(always)]
    unsafe fn run(
        &self,
        comm: &Comm,
        collective: &Collective,
        buffers: &Buffers,
    ) -> io::Result<()> {
        if comm.taken.replace(comm.taken.get().wrapping_add(1)) % PROGRESS_EVERY
            == PROGRESS_EVERY - 1
        {
            self.host.progress(self.own_world);
        }
        let turn = &mut Turn::take();
        let lease = comm
            .lease
            .get(turn)
            .as_mut()
            .ok_or(io::ErrorKind::NotConnected)?;
        INSIDE.store(INSIDE.load(Relaxed) + 1, Relaxed);
        // SAFETY: the caller's promise.
        let outcome = unsafe { raw::run(&lease.team, collective, buffers) };
        // The rank may next block in the host, where no peer could get an answer from it. That is
        // for the last thread to see to: what is unsent may be another's, and wait for this one.
        // While non-blocking calls are pending, the host's progress sees to it.
        let worker = lease.team.worker();
        let is_last = || INSIDE.load(Relaxed) == 1 && !nonblocking::are_pending();
        while outcome.is_ok() && is_last() && !worker.is_settled() {
            if !worker.progress() {
                idle();
                std::thread::yield_now();
            }
        }
        INSIDE.store(INSIDE.load(Relaxed) - 1, Relaxed);
        outcome.map_err(|error| {
            if error.kind() == ErrorKind::Argument {
                return io::Error::new(io::ErrorKind::InvalidInput, error);
            }
            lease.spoil();
            io::Error::other(error)
        })
    }

    /// Ends a call whose first run gave an error. A refusal has sent nothing, and so can be made
    /// good.
    #[cold]
    #[inline(never)]
    unsafe fn recover(
        &self,
        call: &Call,
        comm: &Comm,
        reduction: Option<Reduction>,
        error: io::Error,
    ) -> c_int {
        // SAFETY: the program has kept MPI's rules, so its buffers are valid.
        let outcome = unsafe {
            let run =
                |collective: &Collective, buffers: &Buffers| self.run(comm, collective, buffers);
            match self.work(call, comm, reduction) {
                Some(work) if error.kind() == io::ErrorKind::InvalidInput => {
                    work.run_refused(&self.types, &run)
                }
                _ => Err(error),
            }
        };
        outcome.map_or_else(|error| self.fail(call, &error), |()| SUCCESS)
    }

    /// Says why a call has failed, and gives MPI's code for that.
    #[cold]
    pub(crate) fn explain(&self, kind: Kind, error: &io::Error) -> c_int {
        let (rank, name) = (self.rank, kind.mpi_name());
        crate::say(format_args!(
            "rank {rank}: MPI's {name} under --accelerate: {error}"
        ));
        match error.get_ref() {
            Some(cause) if cause.is::<Truncated>() => self.host.err_truncate,
            _ => self.host.err_other,
        }
    }

    #[cold]
    pub(crate) fn fail(&self, call: &Call, error: &io::Error) -> c_int {
        self.host.raise(call.comm, self.explain(call.kind, error))
    }

    /// Runs a call that has been screened, unless its communicator gets no team.
    #[inline(never)]
    pub(crate) unsafe fn take(
        &self,
        call: &Call,
        comm: &Comm,
        reduction: Option<Reduction>,
    ) -> Result<c_int, Why> {
        // The commonest get code of their own, in which the kind is a constant.
        let with = |kind| Call { kind, ..*call };
        // SAFETY: the caller's promise.
        unsafe {
            match call.kind {
                Kind::Allreduce => self.take_any(&with(Kind::Allreduce), comm, reduction),
                Kind::Bcast => self.take_any(&with(Kind::Bcast), comm, None),
                Kind::Barrier => self.take_any(&with(Kind::Barrier), comm, None),
                _ => self.take_any(call, comm, reduction),
            }
        }
    }

    #[inline(always)]
    unsafe fn take_any(
        &self,
        call: &Call,
        comm: &Comm,
        reduction: Option<Reduction>,
    ) -> Result<c_int, Why> {
        // SAFETY: the program has kept MPI's rules, so its buffers are valid.
        unsafe {
            let work = self.work(call, comm, reduction).ok_or(Why::Invalid)?;
            self.ensure_team(call, comm)?;
            let run =
                |collective: &Collective, buffers: &Buffers| self.run(comm, collective, buffers);
            Ok(match work.run(&self.types, &run) {
                Ok(()) => SUCCESS,
                Err(error) => self.recover(call, comm, reduction, error),
            })
        }
    }

    unsafe fn verify(
        &self,
        call: &Call,
        Screened {
            comm, reduction, ..
        }: Screened,
        host: &dyn Fn() -> c_int,
    ) -> Result<c_int, Why> {
        // SAFETY: the program has kept MPI's rules, so its buffers are valid.
        let both_ways = |work: Work| unsafe {
            let run =
                |collective: &Collective, buffers: &Buffers| self.run(comm, collective, buffers);
            let expected = Expected::of(&work, &self.types, &run)?;
            let (code, ranks) = (host(), comm.facts.get().size);
            if code == SUCCESS
                && let Some(how) = expected.difference(&work, &self.types, ranks)?
                && report::count_difference()
            {
                let (rank, name) = (self.rank, call.kind.mpi_name());
                crate::say(format_args!(
                    "rank {rank}: {name} on {ranks} ranks differs: {how}"
                ));
            }
            Ok(code)
        };
        // SAFETY: as above.
        let work = unsafe { self.work(call, comm, reduction) }.ok_or(Why::Invalid)?;
        self.ensure_team(call, comm)?;
        Ok(both_ways(work).unwrap_or_else(|error| self.fail(call, &error)))
    }

    /// Serves a call, and counts it for the table.
    #[inline(never)]
    unsafe fn watch(&self, call: &Call, host: &dyn Fn() -> c_int) -> c_int {
        let began = Instant::now();
        // SAFETY: the program has kept MPI's rules.
        let taken = unsafe {
            self.screen(call).and_then(|screened| match self.mode {
                Mode::Verify => Ok((self.verify(call, screened, host)?, Taken::Blocking)),
                _ => self.try_out(call, screened, host),
            })
        };
        let (code, time) = (taken.map_or_else(|_| host(), |it| it.0), began.elapsed());
        let comm = (code == SUCCESS).then(|| self.comm(call)).flatten();
        // SAFETY: as above. An intercommunicator has size 0 here, and so no valid root.
        let work = comm.and_then(|comm| unsafe { self.work(call, comm, None) });
        report::count(
            call.kind,
            taken.map(|it| it.1),
            work.map_or(0, |work| work.bytes()),
            time,
        );
        code
    }
}
