//! The calls that a group takes, as plain values that any thread may carry.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use prun_coll::raw::Buffers;
use prun_coll::{Blocks, Collective, Datatype, Kind, Op};
use pyo3::{Py, PyAny};

/// An address, and a length in elements.
pub(super) type Span = (usize, usize);

/// A collective, its buffers and its timeout.
pub(super) struct CollectiveCall {
    pub(super) kind: Kind,
    pub(super) datatype: Datatype,
    pub(super) reduction: Reduction,
    pub(super) root: usize,
    /// None if the call is in place.
    pub(super) input: Option<Span>,
    pub(super) output: Span,
    /// Each rank's block of the input and of the output, as offset and count, where they differ.
    pub(super) blocks: [Vec<Span>; 2],
    pub(super) timeout: Duration,
}

/// Makes an `Op`, which itself cannot be sent to another thread.
pub(super) type Reduction = fn() -> Op;

impl CollectiveCall {
    pub(super) fn collective(&self) -> Collective {
        let (op, root) = ((self.reduction)(), self.root);
        let sent = || Blocks::at(self.blocks[0].iter().copied());
        let received = || Blocks::at(self.blocks[1].iter().copied());
        match self.kind {
            Kind::Bcast => Collective::Bcast { root },
            Kind::Reduce => Collective::Reduce { op, root },
            Kind::Allreduce => Collective::Allreduce { op },
            Kind::Allgather => Collective::Allgather,
            Kind::ReduceScatter => Collective::ReduceScatter { op },
            Kind::Gatherv => Collective::Gatherv {
                root,
                blocks: received(),
            },
            Kind::Scatterv => Collective::Scatterv {
                root,
                blocks: sent(),
            },
            Kind::Allgatherv => Collective::Allgatherv { blocks: received() },
            Kind::Alltoallv => Collective::Alltoallv {
                sent: sent(),
                received: received(),
            },
            Kind::ReduceScatterv => Collective::ReduceScatterv { op, blocks: sent() },
            // `kind_named` gives no other.
            _ => Collective::Barrier,
        }
    }

    pub(super) fn buffers(&self) -> Buffers {
        let (output, output_len) = (self.output.0 as *mut u8, self.output.1);
        match self.input {
            Some((input, len)) => Buffers::new(self.datatype, input as _, len, output, output_len),
            None => Buffers::in_place(self.datatype, output, output_len),
        }
    }
}

pub(super) fn kind_named(name: &str) -> Option<Kind> {
    Some(match name {
        "allreduce" => Kind::Allreduce,
        "barrier" => Kind::Barrier,
        "bcast" => Kind::Bcast,
        "reduce" => Kind::Reduce,
        "allgather" => Kind::Allgather,
        "allgatherv" => Kind::Allgatherv,
        "alltoallv" => Kind::Alltoallv,
        "gatherv" => Kind::Gatherv,
        "scatterv" => Kind::Scatterv,
        "reduce_scatter" => Kind::ReduceScatter,
        "reduce_scatterv" => Kind::ReduceScatterv,
        _ => return None,
    })
}

/// By PyTorch's name of a dtype.
pub(super) fn datatype_named(name: &str) -> Option<Datatype> {
    Some(match name {
        "float32" => Datatype::F32,
        "float64" => Datatype::F64,
        "float16" => Datatype::F16,
        "bfloat16" => Datatype::Bf16,
        "complex64" => Datatype::ComplexF32,
        "complex128" => Datatype::ComplexF64,
        "int8" => Datatype::I8,
        "int16" => Datatype::I16,
        "int32" => Datatype::I32,
        "int64" => Datatype::I64,
        "uint8" => Datatype::U8,
        "uint16" => Datatype::U16,
        "uint32" => Datatype::U32,
        "uint64" => Datatype::U64,
        _ => return None,
    })
}

/// By PyTorch's name of a `ReduceOp`.
pub(super) fn reduction_named(name: &str) -> Option<Reduction> {
    Some(match name {
        "SUM" => || Op::Sum,
        "AVG" => || Op::Average,
        "PRODUCT" => || Op::Product,
        "MIN" => || Op::Min,
        "MAX" => || Op::Max,
        "BAND" => || Op::BitAnd,
        "BOR" => || Op::BitOr,
        "BXOR" => || Op::BitXor,
        _ => return None,
    })
}

/// The other end of a message.
#[derive(Clone, Copy)]
pub(super) enum Peer {
    To(usize),
    /// None stands for any rank.
    From(Option<usize>),
}

pub(super) enum Call {
    Collective(CollectiveCall),
    Message { peer: Peer, tag: u64, bytes: Span },
}

impl Call {
    /// The bytes of its larger buffer, less any gaps between blocks.
    pub(super) fn len(&self) -> usize {
        match self {
            Call::Message { bytes, .. } => bytes.1,
            Call::Collective(call) => {
                let len = |whole: Span, blocks: &[Span]| match blocks {
                    [] => whole.1,
                    _ => blocks.iter().map(|block| block.1).sum(),
                };
                let input = len(call.input.unwrap_or_default(), &call.blocks[0]);
                input.max(len(call.output, &call.blocks[1])) * call.datatype.size()
            }
        }
    }
}

/// How a call has ended: with the sender of a received message, or with an error's text.
pub(super) type Outcome = Result<Option<usize>, String>;

/// What the callers see of a call.
#[derive(Default)]
pub(super) struct Status {
    pub(super) outcome: OnceLock<Outcome>,
    /// Since when somebody has waited for a message, and how long it may take from then on.
    pub(super) awaited: OnceLock<(Instant, Duration)>,
}

impl Status {
    pub(super) fn is_done(&self) -> bool {
        self.outcome.get().is_some()
    }
}

/// What stays with a call until it has ended.
pub(super) struct Receipt {
    pub(super) status: Arc<Status>,
    /// The objects that own its buffers.
    pub(super) _owners: Py<PyAny>,
}
