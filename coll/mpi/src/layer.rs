//! The way of a call: to the host, or to us.

use std::ffi::c_int;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use std::time::Instant;
use std::{io, ptr};

use prun_coll::raw::{self, Buffers};
use prun_coll::{Collective, ErrorKind, Kind};

use crate::call::Call;
use crate::choice::{Chosen, Mode};
use crate::comms::{self, Comm, Comms, Facts, Terms};
use crate::datatypes::{Datatypes, Predefined, Reduction};
use crate::host::{Handle, Host, Maker, SUCCESS};
use crate::packed::Truncated;
use crate::rules::{self, Shape, Sizes, Why};
use crate::turns::{self, Turn};
use crate::verify::Expected;
use crate::work::Work;
use crate::{report, shortcut, teams};

/// The host makes progress once in so many calls that are ours, since a rank may poll with
/// collectives, and never wait in one, until its message has been received.
const PROGRESS_EVERY: u32 = 128;

/// The threads that are in a collective of ours. It changes only during turns.
static INSIDE: AtomicUsize = AtomicUsize::new(0);
/// Null outside `MPI_Init` and `MPI_Finalize`.
static LAYER: AtomicPtr<Layer> = AtomicPtr::new(ptr::null_mut());

/// What every rank knows of one.
#[derive(Clone, Copy, Default)]
pub(crate) struct Seat {
    pub(crate) node: usize,
    pub(crate) crowded: bool,
    pub(crate) fabric: bool,
}

pub(crate) struct Layer {
    pub(crate) host: &'static Host,
    pub(crate) maker: Maker,
    pub(crate) mode: Mode,
    pub(crate) chosen: Chosen,
    /// Why no call of the job is taken.
    pub(crate) barred: Option<Why>,
    /// This process's rank in `MPI_COMM_WORLD`, and all of them.
    pub(crate) rank: usize,
    pub(crate) seats: Vec<Seat>,
    /// Our duplicate of `MPI_COMM_WORLD`.
    pub(crate) own_world: Handle,
    pub(crate) types: Datatypes,
    pub(crate) comms: Comms,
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

/// Whether `serve` would pass the call on, as far as that shows without asking the host. Its
/// communicator is noted for the next call.
///
/// # Safety
/// The program has kept MPI's rules for pointers.
#[inline(always)]
pub(crate) unsafe fn surely_passes(call: &Call) -> bool {
    let layer = current().filter(|layer| layer.mode == Mode::Quiet);
    let Some(comm) = layer.and_then(|it| comms::recent(call.comm & it.types.handle_bits)) else {
        return false;
    };
    let (sizes, Facts { rank, size, .. }) =
        (comm.takes[call.kind as usize].get(), comm.facts.get());
    let terms = Terms { sizes, rank, size };
    shortcut::note_comm(call, terms);
    // SAFETY: the caller's promise.
    sizes == Sizes::NONE || unsafe { passes_by_arguments(call, terms, |_, _| {}) }
}

/// As `surely_passes`, without looking up the communicator.
///
/// # Safety
/// The program has kept MPI's rules for pointers, and the call has the noted communicator.
#[inline(always)]
pub(crate) unsafe fn surely_passes_on_noted(call: &Call) -> bool {
    let note = |count, datatype| shortcut::note_passed(call.kind, count, datatype);
    // SAFETY: the caller's promise.
    unsafe { passes_by_arguments(call, shortcut::terms(call), note) }
}

/// `note` is given the count and the type, if they alone make the call pass.
#[inline(always)]
unsafe fn passes_by_arguments(
    call: &Call,
    Terms { sizes, rank, size }: Terms,
    note: impl FnOnce(usize, Handle),
) -> bool {
    // SAFETY: the program has kept MPI's rules, and the terms are those of the call's communicator.
    let elements = unsafe { call.elements(rank, size) };
    let (Some(known), Some((count, datatype, blocks))) = (Predefined::get(), elements) else {
        return false;
    };
    let reduces = call.kind.reduces();
    let is_left = |each: usize| !sizes.has(each.wrapping_mul(count).div_ceil(blocks));
    if known.size(datatype).map_or(reduces, is_left) {
        note(count, datatype);
        return true;
    }
    reduces && !known.is_op(call.op)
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
        match layer.screen(call) {
            Ok((comm, reduction)) => layer
                .take(&{ *call }, comm, reduction)
                .unwrap_or_else(|_| host()),
            Err(_) => host(),
        }
    }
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

    fn describe(&self, comm: Handle) -> io::Result<(Facts, [Sizes; Kind::COUNT])> {
        let (rank, size, remote) = self.host.place(comm)?;
        let shape = match (remote, self.barred) {
            (Some(_), _) => Err(Why::Intercommunicator),
            _ if size == 1 => Err(Why::OneRank),
            (_, Some(why)) => Err(why),
            _ => self.shape(comm, size),
        };
        let mut takes = [Sizes::NONE; Kind::COUNT];
        for kind in Kind::all().filter(|&kind| self.chosen.has(kind)) {
            takes[kind as usize] = match shape {
                Err(_) => Sizes::NONE,
                Ok(_) if self.chosen.always => Sizes::ALL,
                Ok(shape) => rules::faster(kind, shape, self.maker),
            };
        }
        let facts = Facts {
            rank,
            size: if remote.is_some() { 0 } else { size },
            barred: shape.err(),
        };
        Ok((facts, takes))
    }

    fn shape(&self, comm: Handle, ranks: usize) -> Result<Shape, Why> {
        let members = self.host.members(comm, ranks).ok_or(Why::OtherJob)?;
        let seats = || members.iter().map(|&rank| self.seats[rank]);
        let mut nodes: Vec<_> = seats().map(|seat| seat.node).collect();
        nodes.sort_unstable();
        nodes.dedup();
        if nodes.len() > 1 && !self.chosen.always && seats().any(|seat| seat.fabric) {
            return Err(Why::Fabric);
        }
        Ok(Shape {
            ranks,
            nodes: nodes.len(),
            crowded: seats().any(|seat| seat.crowded),
        })
    }

    /// Whether the call is one for us.
    #[inline(always)]
    unsafe fn screen(&self, call: &Call) -> Result<(&'static Comm, Option<Reduction>), Why> {
        let comm = self.comm(call).ok_or(Why::Invalid)?;
        let (sizes, facts) = (comm.takes[call.kind as usize].get(), comm.facts.get());
        if sizes == Sizes::NONE {
            return Err(match self.chosen.has(call.kind) {
                true => facts.barred.unwrap_or(Why::NotFaster),
                false => Why::NotChosen,
            });
        }
        let reduction = match call.kind.reduces() {
            true => Some(self.types.reduction(call.recvtype, call.op)?),
            false => None,
        };
        // SAFETY: the program has kept MPI's rules.
        match unsafe { call.bytes(&self.types, facts.rank, facts.size) } {
            Some(bytes) if sizes.has(bytes) => Ok((comm, reduction)),
            Some(0) => Err(Why::NoData),
            Some(_) => Err(Why::NotFaster),
            None => Err(Why::Invalid),
        }
    }

    #[inline(always)]
    unsafe fn work(&self, call: &Call, comm: &Comm, reduction: Option<Reduction>) -> Option<Work> {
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
    fn staff(&self, call: &Call, comm: &Comm) -> Result<(), Why> {
        match comm.wanted.get() {
            None => Ok(()),
            Some(calls) => self.ask_for_team(call.comm & self.host.handle_bits, comm, calls),
        }
    }

    #[cold]
    fn ask_for_team(&self, handle: Handle, comm: &Comm, calls: u32) -> Result<(), Why> {
        comm.wanted.set(Some(calls.wrapping_add(1)));
        let members =
            teams::is_time_to_ask(calls).then(|| self.host.members(handle, comm.facts.get().size));
        let members = members.flatten().ok_or(Why::NoTeam)?;
        let turn = &mut Turn::take();
        comms::reclaim_teams(turn);
        let lease = teams::lease(turn, self.host, handle, &members, calls).ok_or(Why::NoTeam)?;
        *comm.lease.get(turn) = Some(lease);
        comm.wanted.set(None);
        Ok(())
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
        let worker = lease.team.worker();
        while outcome.is_ok() && INSIDE.load(Relaxed) == 1 && !worker.is_settled() {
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

    /// Ends a call whose first run gave an error. A refusal has sent nothing, and so can be made good.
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

    #[cold]
    fn fail(&self, call: &Call, error: &io::Error) -> c_int {
        let (rank, name) = (self.rank, call.kind.mpi_name());
        crate::say(format_args!(
            "rank {rank}: MPI's {name} under --accelerate: {error}"
        ));
        let code = match error.get_ref() {
            Some(cause) if cause.is::<Truncated>() => self.host.err_truncate,
            _ => self.host.err_other,
        };
        self.host.raise(call.comm, code)
    }

    /// Runs a call that has been screened, unless its communicator gets no team.
    #[inline(never)]
    unsafe fn take(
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
            self.staff(call, comm)?;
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
        (comm, reduction): (&Comm, Option<Reduction>),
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
        self.staff(call, comm)?;
        Ok(both_ways(work).unwrap_or_else(|error| self.fail(call, &error)))
    }

    /// Serves a call, and counts it for the table.
    #[inline(never)]
    unsafe fn watch(&self, call: &Call, host: &dyn Fn() -> c_int) -> c_int {
        let began = Instant::now();
        // SAFETY: the program has kept MPI's rules.
        let taken = unsafe {
            self.screen(call).and_then(|screened| match self.mode {
                Mode::Verify => self.verify(call, screened, host),
                _ => self.take(call, screened.0, screened.1),
            })
        };
        let (code, time) = (taken.unwrap_or_else(|_| host()), began.elapsed());
        let comm = (code == SUCCESS).then(|| self.comm(call)).flatten();
        // SAFETY: as above. An intercommunicator has size 0 here, and so no valid root.
        let work = comm.and_then(|comm| unsafe { self.work(call, comm, None) });
        report::count(
            call.kind,
            taken.err(),
            work.map_or(0, |work| work.bytes()),
            time,
        );
        code
    }
}
