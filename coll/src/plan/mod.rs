//! Algorithms as pure plans: from a problem and a team's shape to one rank's list of steps.
//!
//! Nothing here does I/O. `engine` runs the steps, and `simulate` checks them.

#![forbid(unsafe_code)]

mod allgather;
mod alltoall;
mod builder;
pub(crate) mod catalog;
mod exchange;
mod hierarchy;
mod node;
mod node_reduce;
mod problem;
mod reduce_scatter;
mod rooted;
mod scan;
#[cfg(test)]
mod simulate;
mod tree;

pub use problem::Kind;
pub(crate) use problem::{Extents, Order, Problem, Shape};

/// The memory that a plan can name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Space {
    Input,
    Output,
    Scratch,
    /// A slot that the node shares: the round that it belongs to, and its owner's local rank.
    Slot(Round, u16),
}

/// A node's ranks go through the same numbered rounds on each of two rings. In a round each of
/// them has a slot and a flag, which come round again after the ring's depth.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ring {
    /// Many short slots that start in their flag's cache line.
    Small,
    Bulk,
}

impl Ring {
    /// A power of two. Few slots stay in the cache; more let a rank that shares its core get
    /// further in its turn.
    pub(crate) const fn depth(self, crowded: bool) -> usize {
        match self {
            Ring::Small => 32,
            Ring::Bulk if crowded => 8,
            Ring::Bulk => 4,
        }
    }
}

/// A round, counted from the start of the plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Round {
    pub(crate) ring: Ring,
    pub(crate) index: u32,
}

/// A range of bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub(crate) space: Space,
    pub(crate) offset: usize,
    pub(crate) len: usize,
}

impl Span {
    pub(crate) const EMPTY: Span = Span {
        space: Space::Scratch,
        offset: 0,
        len: 0,
    };

    /// At most `len` bytes from `start`; empty beyond the end.
    pub(crate) fn part(self, start: usize, len: usize) -> Span {
        let start = start.min(self.len);
        Span {
            space: self.space,
            offset: self.offset + start,
            len: len.min(self.len - start),
        }
    }

    /// Piece `index`, when cut into pieces of `len` bytes.
    pub(crate) fn piece(self, index: usize, len: usize) -> Span {
        self.part(index * len, len)
    }
}

/// One thing that a rank does. Steps run in order; only `Wait`, `Claim` and `Await` can block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Step {
    /// Starts a message to a rank of the team. `data` stays as it is until the next `Wait`.
    Send {
        to: u32,
        data: Span,
    },
    /// Starts a receive of exactly this length.
    Recv {
        from: u32,
        data: Span,
    },
    /// Completes every message that was started.
    Wait,
    Copy {
        to: Span,
        from: Span,
    },
    /// `also`, unless empty, gets a copy of the result while that is still at hand.
    Reduce {
        to: Span,
        left: Span,
        right: Span,
        also: Span,
    },
    /// Waits until the node has released the round that last used these slots and flags.
    Claim(Round),
    /// Raises this rank's flag in a claimed round. Phases start at 1 and only rise.
    Publish {
        round: Round,
        phase: u16,
    },
    /// Waits until a local rank's flag has reached a phase.
    Await {
        round: Round,
        local: u16,
        phase: u16,
    },
    /// This rank has finished with this round and all before it.
    Release(Round),
    /// Asks for the cache lines of a slot that is likely to be written soon. It touches no data,
    /// so the slot need not be claimed.
    Warm(Span),
}

impl Step {
    /// The memory that it touches, and whether it writes there.
    fn spans(&self) -> impl Iterator<Item = (&Span, bool)> {
        let spans = match self {
            Step::Send { data, .. } => [Some((data, false)), None, None, None],
            Step::Recv { data, .. } => [Some((data, true)), None, None, None],
            Step::Copy { to, from } => [Some((to, true)), Some((from, false)), None, None],
            Step::Reduce {
                to,
                left,
                right,
                also,
            } => [
                Some((to, true)),
                Some((also, true)),
                Some((left, false)),
                Some((right, false)),
            ],
            _ => [None; 4],
        };
        spans.into_iter().flatten()
    }
}

/// What one rank does for one collective.
#[derive(Debug, Default)]
pub(crate) struct Plan {
    pub(crate) steps: Vec<Step>,
    /// How far the steps reach into the input and into the output.
    pub(crate) reach: [usize; 2],
    /// Bytes of `Space::Scratch`.
    pub(crate) scratch: usize,
    /// The rounds used on each ring; the same on all ranks of a node.
    pub(crate) rounds: [u32; 2],
    /// Whether a node's two ranks trade slots on each lap. Where each reads all that the other
    /// wrote, it then writes to lines that are already in its own cache.
    pub(crate) traded: bool,
    /// Whether this rank is the next to write the other's slots that it reads.
    pub(crate) handed_over: bool,
}
