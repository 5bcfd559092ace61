//! Where our collectives are the faster. All that is asked here is the same on every member.

use prun_coll::Kind;

use crate::host::Maker;

const K: usize = 1 << 10;

/// Why a call was passed on to the host.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Why {
    NotChosen,
    NotFaster,
    NoData,
    UserOperation,
    Datatype,
    OneRank,
    Intercommunicator,
    OtherJob,
    Fabric,
    Gpu,
    NoTeam,
    NoTransport,
    Invalid,
}

impl Why {
    /// In the order of the variants.
    pub(crate) const WORDS: [&str; 13] = [
        "not chosen by PRUN_COLL_ACCELERATE",
        "not faster at this size",
        "no data",
        "a user's operation",
        "no such reduction of this datatype",
        "one rank",
        "an intercommunicator",
        "ranks of another job",
        "the MPI has a fabric between these nodes",
        "the MPI may have GPU buffers",
        "too many communicators",
        "prun's transport did not start",
        "invalid arguments",
    ];
}

/// A set of sizes in bytes: a bit for 0, and one for each power of two up to the next.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Sizes(pub(crate) u64);

impl Sizes {
    pub(crate) const NONE: Self = Self(0);
    pub(crate) const ALL: Self = Self(u64::MAX);
    /// All but 0, for which the host has nothing to do.
    const SOME: Self = Self(!1);

    /// From 1 byte to below a power of two.
    const fn below(bytes: usize) -> Self {
        Self((2 << bytes.ilog2()) - 2)
    }

    /// From a power of two upwards.
    const fn from(bytes: usize) -> Self {
        Self::SOME.less(Self::below(bytes))
    }

    const fn and_from(self, bytes: usize) -> Self {
        Self(self.0 | Self::from(bytes).0)
    }

    const fn less(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    #[inline(always)]
    pub(crate) fn has(self, bytes: usize) -> bool {
        // The added bit saves a test for 0; the one that is lost belongs to no buffer's size.
        self.0 >> (bytes << 1 | 1).ilog2() & 1 != 0
    }
}

/// How a communicator's ranks lie.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape {
    pub(crate) ranks: usize,
    pub(crate) nodes: usize,
    /// Whether some share a core.
    pub(crate) crowded: bool,
}

/// The sizes at which a collective is taken by default. `make bench SUITE=accelerate` checks them.
///
/// They are fixed rather than timed in the run, so that a rerun gives the same bits. A tie goes to
/// the host: between some tens of KiB and a MiB, moving data is a matter of copying, which the hosts
/// do once through the kernel, so that we gain nothing whether we copy once or twice.
pub(crate) fn faster(kind: Kind, shape: Shape, maker: Maker) -> Sizes {
    use {Kind::*, Maker::*};
    let outside = |from, to| Sizes::below(from).and_from(to);
    match (kind, maker) {
        (Barrier, _) => Sizes::ALL,
        // No rank knows the size of these, and at some sizes we are the slower.
        (Gatherv | Scatterv | Alltoallv, _) => Sizes::NONE,
        _ if shape.nodes > 1 => across_nodes(kind),
        (Scan | Exscan, OpenMpi) if shape.ranks > 2 => Sizes::below(8 * K),
        (Alltoall, _) if shape.crowded => Sizes::below(64 * K),
        (Alltoall, _) => outside(64 * K, 2048 * K),
        _ if shape.crowded => Sizes::SOME,
        // Open MPI's shortest messages flow one way faster than our slots do.
        (Scan | Exscan | ReduceScatterv, OpenMpi) => Sizes::from(512),
        (Scatter, OpenMpi) => outside(128 * K, 1024 * K).less(Sizes::below(512)),
        (Allgatherv, OpenMpi) => outside(64 * K, 2048 * K).less(Sizes::below(4 * K)),
        (Allgather, OpenMpi) => outside(64 * K, 2048 * K),
        (Allgather, Intel) => outside(32 * K, 512 * K),
        (Bcast, Intel) => outside(32 * K, 1024 * K),
        (Scatter, Intel) => outside(32 * K, 1024 * K).less(Sizes::below(512)),
        (Scatter, Mpich) => outside(256 * K, 1024 * K),
        (Gather, Intel) => Sizes::below(8 * K),
        _ => Sizes::SOME,
    }
}

/// Over TCP, what we gain is in the hierarchy and in short messages. Long ones fill the link alike.
fn across_nodes(kind: Kind) -> Sizes {
    match kind {
        Kind::Allreduce => Sizes::below(4096 * K),
        Kind::Scan | Kind::Exscan => Sizes::NONE,
        _ => Sizes::below(16 * K),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_end_where_they_say() {
        let found = [0, 1, 1023, 1024, usize::MAX].map(|bytes| Sizes::below(1024).has(bytes));
        assert_eq!(found, [false, true, true, false, false]);
        assert!(Sizes::SOME.has(usize::MAX) && !Sizes::SOME.has(0) && Sizes::ALL.has(0));
        assert_eq!(Why::WORDS.len(), Why::Invalid as usize + 1);
    }
}
