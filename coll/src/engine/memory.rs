//! The segment that a team's ranks share on one node.
//!
//! Each rank has a region, which it alone touches first so that it lies in its NUMA node: a line
//! of counters, the small ring's slots, then the bulk ring's. A slot starts with its owner's flag.
//! Flags and counters have one writer at a time and only rise, so no payload can pass for one.

use std::sync::atomic::AtomicU64;

use prun_transport::Segment;

use crate::plan::{Ring, Shape};

/// Two cache lines, which x86 fetches together and some Arm cores have as one.
const LINE: usize = 128;
/// Regions start on a page, also where pages are 64 KiB.
const PAGE: usize = 64 << 10;
/// Where the payload starts in a slot of each ring.
const HEADER: [usize; 2] = [16, LINE];

/// The payload of a small slot.
pub(crate) const SMALL_SLOT: usize = 9 * LINE - HEADER[0];

#[repr(C)]
pub(super) struct Counters {
    /// Rounds of each ring that the owner has finished with.
    pub(super) released: [AtomicU64; 2],
    /// Collectives that the owner has begun.
    pub(super) entered: AtomicU64,
}

#[derive(Clone, Copy, Default)]
struct Layout {
    start: [usize; 2],
    stride: [usize; 2],
    depth: [usize; 2],
    region: usize,
}

impl Layout {
    fn new(shape: &Shape) -> Self {
        let depth = [Ring::Small, Ring::Bulk].map(|ring| ring.depth(shape.crowded));
        let stride = [
            HEADER[0] + SMALL_SLOT,
            (HEADER[1] + shape.slot[1]).next_multiple_of(LINE),
        ];
        let start = [LINE, LINE + stride[0] * depth[0]];
        let region = (start[1] + stride[1] * depth[1]).next_multiple_of(PAGE);
        Self {
            start,
            stride,
            depth,
            region,
        }
    }
}

/// A plan's round, counted from the start of the team.
#[derive(Clone, Copy)]
pub(super) struct Turn {
    pub(super) ring: Ring,
    pub(super) number: u64,
    pub(super) traded: bool,
}

pub(super) struct NodeMemory {
    base: *mut u8,
    layout: Layout,
    /// This rank's place in `ranks`.
    pub(super) me: usize,
    /// The node's ranks, in the team.
    pub(super) ranks: Box<[usize]>,
    _segment: Option<Segment>,
}

impl NodeMemory {
    pub(super) fn bytes(ranks: usize, shape: &Shape) -> usize {
        ranks * Layout::new(shape).region
    }

    /// For a team that shares nothing: it has no ranks, so every access fails its bounds check.
    pub(super) fn none() -> Self {
        let (base, layout) = (std::ptr::null_mut(), Layout::default());
        Self {
            base,
            layout,
            me: 0,
            ranks: Box::new([]),
            _segment: None,
        }
    }

    pub(super) fn new(segment: Segment, ranks: Vec<usize>, me: usize, shape: &Shape) -> Self {
        assert!(segment.len() >= Self::bytes(ranks.len(), shape));
        let (base, layout) = (segment.as_ptr(), Layout::new(shape));
        Self {
            base,
            layout,
            me,
            ranks: ranks.into(),
            _segment: Some(segment),
        }
    }

    #[inline(always)]
    fn region(&self, owner: usize) -> *mut u8 {
        assert!(owner < self.ranks.len());
        self.base.wrapping_add(owner * self.layout.region)
    }

    #[inline(always)]
    pub(super) fn depth(&self, ring: Ring) -> u64 {
        self.layout.depth[ring as usize] as u64
    }

    #[inline(always)]
    fn slot(&self, owner: usize, turn: Turn) -> *mut u8 {
        let (ring, depth) = (turn.ring as usize, self.depth(turn.ring));
        let place = (turn.number & depth.wrapping_sub(1)) as usize;
        let region = self.region(owner ^ usize::from(turn.traded & (turn.number & depth != 0)));
        region.wrapping_add(self.layout.start[ring] + place * self.layout.stride[ring])
    }

    #[inline(always)]
    pub(super) fn payload(&self, owner: usize, turn: Turn) -> *mut u8 {
        self.slot(owner, turn)
            .wrapping_add(HEADER[turn.ring as usize])
    }

    #[inline(always)]
    pub(super) fn flag(&self, owner: usize, turn: Turn) -> &AtomicU64 {
        // SAFETY: an aligned word of the segment, which `self` keeps mapped; only used atomically.
        unsafe { &*self.slot(owner, turn).cast() }
    }

    #[inline(always)]
    pub(super) fn counters(&self, owner: usize) -> &Counters {
        // SAFETY: as for `flag`.
        unsafe { &*self.region(owner).cast() }
    }
}

/// The value of a flag. Rounds wrap after 2^48, which `reached` allows for.
#[inline(always)]
pub(super) fn stamp(round: u64, phase: u16) -> u64 {
    round << 16 | phase as u64
}

#[inline(always)]
pub(super) fn reached(flag: u64, stamp: u64) -> bool {
    flag.wrapping_sub(stamp) as i64 >= 0
}
