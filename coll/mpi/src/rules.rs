//! Where our collectives are the faster. All that is asked here is the same on every member.

use prun_coll::Kind;
use serde::{Deserialize, Serialize};

use crate::host::Vendor;

const K: usize = 1 << 10;

/// Why a call was passed on to the host.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Why {
    NotChosen,
    NotFaster,
    NotTimed,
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
    pub(crate) const WORDS: [&str; 14] = [
        "not chosen by PRUN_COLL_ACCELERATE",
        "not faster at this size",
        "not timed on this machine",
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
        self.and(Self::from(bytes))
    }

    /// The class that holds a size.
    pub(crate) fn around(bytes: usize) -> Self {
        Self(1 << Self::bit(bytes))
    }

    /// The least size of each class in the set.
    pub(crate) fn starts(self) -> impl Iterator<Item = usize> {
        let bits = (0..u64::BITS).filter(move |bit| self.0 >> bit & 1 != 0);
        bits.map(|bit| (1 << bit) >> 1)
    }

    pub(crate) const fn and(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub(crate) const fn within(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    pub(crate) const fn less(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    #[inline(always)]
    fn bit(bytes: usize) -> u32 {
        // The added bit saves a test for 0; the one that is lost belongs to no buffer's size.
        (bytes << 1 | 1).ilog2()
    }

    #[inline(always)]
    pub(crate) fn has(self, bytes: usize) -> bool {
        self.0 >> Self::bit(bytes) & 1 != 0
    }
}

/// How a communicator's ranks lie.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Shape {
    pub(crate) ranks: usize,
    pub(crate) nodes: usize,
    pub(crate) most_per_node: usize,
    /// Whether some share a core.
    pub(crate) crowded: bool,
}

/// What is known of one collective on one shape.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Evidence {
    /// The sizes at which ours is the faster, and those at which it is not.
    pub(crate) faster: Sizes,
    pub(crate) slower: Sizes,
}

impl Evidence {
    /// This, but for the sizes that `newer` speaks of.
    pub(crate) fn updated(self, newer: Self) -> Self {
        Self {
            faster: self.faster.less(newer.slower).and(newer.faster),
            slower: self.slower.less(newer.faster).and(newer.slower),
        }
    }
}

/// The sizes at which timing one call of a collective says something about the next.
pub(crate) fn comparable(kind: Kind) -> Sizes {
    match kind {
        Kind::Barrier => Sizes::around(0),
        // No rank knows the size of gatherv, scatterv and alltoallv, and at some sizes ours is the
        // slower.
        _ if !kind.is_sized() => Sizes::NONE,
        _ => Sizes::SOME,
    }
}

/// What `make bench SUITE=accelerate` and `SUITE=collectives` have shown. That is only for two
/// ranks on one node, and for up to eight that share its cores.
///
/// A tie goes to the host: between some tens of KiB and a MiB, moving data is a matter of copying,
/// which the hosts do once through the kernel, so that we gain nothing whether we copy once or
/// twice.
pub(crate) fn built_in(kind: Kind, shape: Shape, vendor: Vendor) -> Evidence {
    use {Kind::*, Vendor::*};
    if shape.nodes > 1 || shape.ranks > if shape.crowded { 8 } else { 2 } {
        return Evidence::default();
    }
    let outside = |from, to| Sizes::below(from).and_from(to);
    let faster = match (kind, vendor) {
        (Scan | Exscan, OpenMpi) if shape.ranks > 2 => Sizes::below(8 * K),
        (Alltoall, _) if shape.crowded => Sizes::below(64 * K),
        (Alltoall, _) => outside(64 * K, 2048 * K),
        _ if shape.crowded => comparable(kind),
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
        _ => comparable(kind),
    };
    Evidence {
        faster,
        slower: comparable(kind).less(faster),
    }
}

/// The sizes at which a non-blocking or persistent call gains if the blocking one does, as
/// `make bench SUITE=accelerate.requests` has shown. `mpi` is the host's version.
///
/// Handing a request back through the host's progress costs about as much as a short call, which
/// only MPICH 5's own outweigh. A long broadcast needs its root's help, which a rank gives only
/// while it waits in a blocking call.
pub(crate) fn with_request(kind: Kind, mpi: &str) -> Sizes {
    use Kind::*;
    let is_slow = mpi.starts_with("MPICH Version: 5.");
    match kind {
        Bcast if is_slow => Sizes::below(128 * K),
        Bcast => Sizes::below(128 * K).less(Sizes::below(16 * K)),
        _ if is_slow => Sizes::ALL,
        Allreduce if !mpi.starts_with("Open MPI v4.") => Sizes::ALL,
        Reduce => Sizes::from(4 * K),
        _ => Sizes::from(512),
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
        let classes = Sizes::around(0)
            .and(Sizes::around(1))
            .and(Sizes::around(4095));
        assert!(classes.starts().eq([0, 1, 2048]));
    }

    #[test]
    fn rules_from_two_cores_say_nothing_of_larger_shapes() {
        for (ranks, nodes, crowded) in [(3, 1, false), (128, 1, false), (9, 1, true), (2, 2, false)]
        {
            let shape = Shape {
                ranks,
                nodes,
                most_per_node: ranks / nodes,
                crowded,
            };
            for kind in Kind::all() {
                assert_eq!(built_in(kind, shape, Vendor::Mpich), Evidence::default());
            }
        }
    }
}
