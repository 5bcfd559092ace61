//! This rank's part of a call, and running it.

use std::ffi::c_int;
use std::io;

use prun_coll::raw::Buffers;
use prun_coll::{Collective, Datatype, Kind, Op};

use crate::call::Call;
use crate::datatypes::{Datatypes, Reduction, Type};
use crate::host::Handle;
use crate::region::{Region, View};

/// Runs a collective on the communicator's team.
pub(crate) trait Runner: Fn(&Collective, &Buffers) -> io::Result<()> {}
impl<F: Fn(&Collective, &Buffers) -> io::Result<()>> Runner for F {}

pub(crate) struct Work {
    pub(crate) kind: Kind,
    root: usize,
    pub(crate) rank: usize,
    pub(crate) size: usize,
    pub(crate) reduction: Option<Reduction>,
    pub(crate) source: Option<Region>,
    pub(crate) target: Option<Region>,
    /// Whether the collective runs in place, on the source and the target if there are both.
    pub(crate) in_place: bool,
}

/// Reads those arguments that matter on this rank. Each method gives `None` for invalid ones.
struct Reader<'a> {
    call: &'a Call,
    types: &'a Datatypes,
    in_place: usize,
    size: usize,
}

impl Reader<'_> {
    #[inline(always)]
    fn region(&self, buffer: *mut u8, count: usize, datatype: Handle) -> Option<Region> {
        let datatype = match count {
            0 => Type::UNUSED,
            _ => self.types.get(datatype)?,
        };
        let is_missing = buffer.is_null() && datatype.predefined || buffer.addr() == self.in_place;
        (count == 0 || !is_missing).then_some(Region {
            buffer,
            datatype,
            count,
            bytes: count.checked_mul(datatype.size)?,
            counts: None,
            starts: None,
        })
    }

    #[inline(always)]
    fn even(&self, buffer: *mut u8, count: i64, blocks: usize, datatype: Handle) -> Option<Region> {
        let count = usize::try_from(count).ok()?.checked_mul(blocks)?;
        self.region(buffer, count, datatype)
    }

    #[inline(always)]
    fn sent(&self, blocks: usize) -> Option<Region> {
        self.even(
            self.call.sendbuf,
            self.call.sendcount,
            blocks,
            self.call.sendtype,
        )
    }

    #[inline(always)]
    fn received(&self, blocks: usize) -> Option<Region> {
        self.even(
            self.call.recvbuf,
            self.call.recvcount,
            blocks,
            self.call.recvtype,
        )
    }

    /// # Safety
    /// The arrays are null, or have a number for each rank.
    unsafe fn uneven(
        &self,
        buffer: *mut u8,
        counts: *mut u8,
        starts: Option<*mut u8>,
        datatype: Handle,
    ) -> Option<Region> {
        // SAFETY: the caller's promise.
        let array = |start| unsafe { self.call.array(start, self.size) };
        let counts = array(counts)?;
        Some(Region {
            counts: Some(counts),
            starts: match starts {
                Some(starts) => Some(array(starts)?),
                None => None,
            },
            ..self.region(buffer, counts.sum()?, datatype)?
        })
    }
}

impl Work {
    /// `in_place` is the host's `MPI_IN_PLACE`. `None` if the arguments are not valid.
    ///
    /// # Safety
    /// The program has kept MPI's rules for pointers, and the result does not outlive its call.
    #[inline(always)]
    pub(crate) unsafe fn of(
        call: &Call,
        reduction: Option<Reduction>,
        (types, in_place): (&Datatypes, usize),
        (rank, size): (usize, usize),
    ) -> Option<Self> {
        use Kind::*;
        let read = Reader {
            call,
            types,
            in_place,
            size,
        };
        let root = usize::try_from(call.root)
            .ok()
            .filter(|&root| root < size)?;
        let (kind, is_root) = (call.kind, call.root == rank as c_int);
        let (own_in, own_out) = (
            call.sendbuf.addr() == in_place,
            call.recvbuf.addr() == in_place,
        );
        let operands = if own_in { call.recvbuf } else { call.sendbuf };
        let vector = |blocks| read.even(operands, call.recvcount, blocks, call.recvtype);
        // SAFETY: these are called only where MPI has the arrays matter.
        let (all_sent, all_received) = unsafe {
            (
                || match kind {
                    Scatter | Alltoall => read.sent(size),
                    _ => read.uneven(
                        call.sendbuf,
                        call.sendcounts,
                        Some(call.sdispls),
                        call.sendtype,
                    ),
                },
                || match kind {
                    Gather | Allgather | Alltoall => read.received(size),
                    _ => read.uneven(
                        call.recvbuf,
                        call.recvcounts,
                        Some(call.rdispls),
                        call.recvtype,
                    ),
                },
            )
        };
        let apart = |source, target| (Some(source), Some(target), false);
        let both = |region| (Some(region), Some(region), true);
        let only_read = |region| (Some(region), None, true);
        let only_written = |region| (None, Some(region), true);
        let (source, target, in_place) = match kind {
            Barrier => (None, None, true),
            Bcast if is_root => only_read(read.received(1)?),
            Bcast => only_written(read.received(1)?),
            Reduce if !is_root && own_in => return None,
            Reduce if !is_root => only_read(vector(1)?),
            Exscan if rank == 0 => only_read(vector(1)?),
            Reduce | Allreduce | Scan | Exscan if own_in => both(vector(1)?),
            Reduce | Allreduce | Scan | Exscan => apart(vector(1)?, read.received(1)?),
            // In place, MPI has the result at the front of the operands, so these two overlap.
            ReduceScatter => apart(vector(size)?, read.received(1)?),
            ReduceScatterv => {
                // SAFETY: there is a count for each rank.
                let all = unsafe { read.uneven(operands, call.recvcounts, None, call.recvtype) }?;
                apart(
                    all,
                    read.even(call.recvbuf, all.counts?.get(rank), 1, call.recvtype)?,
                )
            }
            Gather | Gatherv if !is_root => only_read(read.sent(1)?),
            Scatter | Scatterv if !is_root => only_written(read.received(1)?),
            Scatter | Scatterv if own_out => only_read(all_sent()?),
            Scatter | Scatterv => apart(all_sent()?, read.received(1)?),
            _ if own_in => both(all_received()?),
            Alltoall | Alltoallv => apart(all_sent()?, all_received()?),
            _ => apart(read.sent(1)?, all_received()?),
        };
        // MPI forbids blocks to arrive in larger places, but hosts bear it, and ranks err alike.
        if kind == Alltoall && source.zip(target).is_some_and(|(a, b)| a.bytes != b.bytes) {
            return None;
        }
        Some(Self {
            kind,
            root,
            rank,
            size,
            reduction,
            source,
            target,
            in_place,
        })
    }

    /// What this rank gives or gets, whichever is more.
    pub(crate) fn bytes(&self) -> usize {
        let bytes = |region: Option<Region>| region.map_or(0, |region| region.bytes);
        bytes(self.source).max(bytes(self.target))
    }

    /// Runs the collective on these views; in place, they are the same.
    #[inline(always)]
    pub(crate) fn run_on(&self, input: &View, output: &View, run: &impl Runner) -> io::Result<()> {
        let (root, datatype) = (
            self.root,
            self.reduction.map_or(Datatype::U8, |it| it.datatype),
        );
        let (op, unit) = (
            || self.reduction.map_or(Op::Sum, |it| it.operation.op()),
            datatype.size(),
        );
        let blocks = |region: &Option<Region>, view| {
            region
                .as_ref()
                .map(|it| it.blocks(view, unit))
                .unwrap_or_default()
        };
        let (sent, received) = (
            || blocks(&self.source, input),
            || blocks(&self.target, output),
        );
        let collective = match self.kind {
            Kind::Barrier => Collective::Barrier,
            Kind::Bcast => Collective::Bcast { root },
            Kind::Reduce => Collective::Reduce { op: op(), root },
            Kind::Allreduce => Collective::Allreduce { op: op() },
            Kind::Gather => Collective::Gather { root },
            Kind::Gatherv => Collective::Gatherv {
                root,
                blocks: received(),
            },
            Kind::Scatter => Collective::Scatter { root },
            Kind::Scatterv => Collective::Scatterv {
                root,
                blocks: sent(),
            },
            Kind::Allgather => Collective::Allgather,
            Kind::Allgatherv => Collective::Allgatherv { blocks: received() },
            Kind::Alltoall => Collective::Alltoall,
            Kind::Alltoallv => Collective::Alltoallv {
                sent: sent(),
                received: received(),
            },
            Kind::ReduceScatter => Collective::ReduceScatter { op: op() },
            Kind::ReduceScatterv => Collective::ReduceScatterv {
                op: op(),
                blocks: sent(),
            },
            Kind::Scan => Collective::Scan { op: op() },
            Kind::Exscan => Collective::Exscan { op: op() },
            kind => unreachable!("{kind} has no entry point"),
        };
        // Every type that is reduced has a size that is a power of two.
        let len = |view: &View| view.bytes >> unit.trailing_zeros();
        let buffers = match self.in_place {
            true => Buffers::in_place(datatype, output.start, len(output)),
            false => Buffers::new(datatype, input.start, len(input), output.start, len(output)),
        };
        run(&collective, &buffers)
    }

    /// Runs the call on the program's own memory. If that has gaps or its two sides overlap, this
    /// gives the views that there are, of the input and the output.
    #[inline(always)]
    pub(crate) fn run_directly(
        &self,
        types: &Datatypes,
        run: &impl Runner,
    ) -> Result<io::Result<()>, [Option<View>; 2]> {
        let view = |region: &Option<Region>| {
            region
                .as_ref()
                .map_or(Some(View::EMPTY), |it| it.view(types))
        };
        let views = match (self.in_place, &self.target) {
            (true, None) => [None, view(&self.source)],
            (true, target) => [None, view(target)],
            (false, target) => [view(&self.source), view(target)],
        };
        match views {
            [_, Some(whole)] if self.in_place => Ok(self.run_on(&whole, &whole, run)),
            [Some(input), Some(output)] if !input.overlaps(&output) => {
                Ok(self.run_on(&input, &output, run))
            }
            views => Err(views),
        }
    }

    /// Runs the call.
    ///
    /// # Safety
    /// The program's buffers are valid.
    #[inline(always)]
    pub(crate) unsafe fn run(&self, types: &Datatypes, run: &impl Runner) -> io::Result<()> {
        match self.run_directly(types, run) {
            Ok(outcome) => outcome,
            // SAFETY: the caller's promise.
            Err([input, output]) => unsafe { self.run_on_copies(types, input, output, run) },
        }
    }

    /// Runs the call with a packed copy for each missing view, and for an output that overlaps the input.
    #[inline(never)]
    unsafe fn run_on_copies(
        &self,
        types: &Datatypes,
        input: Option<View>,
        output: Option<View>,
        run: &dyn Fn(&Collective, &Buffers) -> io::Result<()>,
    ) -> io::Result<()> {
        let [mut read, mut written] = [Vec::new(), Vec::new()];
        let bytes = |region: Option<Region>| region.map_or(0, |region| region.bytes);
        let input = match input {
            Some(input) => input,
            None if self.in_place => View::room(&mut read, self.bytes())?,
            None => View::room(&mut read, bytes(self.source))?,
        };
        let output = match output {
            _ if self.in_place => View { ..input },
            Some(output) if !output.overlaps(&input) => output,
            _ => View::room(&mut written, bytes(self.target))?,
        };
        if let Some(source) = self.source.filter(|_| input.is_copy) {
            // SAFETY: the caller's promise, and the copy is as large as the region.
            unsafe { source.convert(types, input.start, true) }?;
        }
        self.run_on(&input, &output, &run)?;
        match self.target.filter(|_| output.is_copy) {
            // SAFETY: as above.
            Some(target) => unsafe { target.convert(types, output.start, false) },
            None => Ok(()),
        }
    }
}
