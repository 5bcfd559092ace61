//! The memory that a team's ranks share on one node.
//!
//! Each rank has a region: a header, the small ring's slots, and then the bulk ring's. Linux puts a
//! page into the NUMA node of the rank that touches it first. So the owner touches the pages that
//! others poll before they can, and the pages of a bulk slot are first touched by its writer.
//!
//! A flag is stored with `Release` after its slot is written, and loaded with `Acquire` before the
//! slot is read. A count of released rounds is stored with `Release` after the last read, and
//! loaded with `Acquire` before the slot is written again. Flags and counts only rise.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};

use prun_transport::Segment;

use crate::plan::{MAX_LEVELS, Ring, Topology};

/// The most ranks that share a segment, which is also the transport's limit for a node.
pub(super) const MAX_RANKS: usize = 64 * 64;
/// Two cache lines, which x86 fetches together and some Arm cores have as one.
const LINE: usize = 128;
/// Regions start on a page, also where pages are 64 KiB.
const LARGEST_PAGE: usize = 64 << 10;
const SMALLEST_PAGE: usize = 4 << 10;
/// The most rounds of the bulk ring, and the most batches of either, that are in flight.
const PLACES: usize = 8;

/// Keeps a value off the cache lines of its neighbours.
#[repr(C, align(128))]
struct Padded<T>(T);

/// What a slot has beside its payload.
#[repr(C)]
struct Signals {
    /// The owner's round and phase.
    flag: AtomicU64,
    /// One more than the last round in which a rank came to `Step::Arrive` here.
    arrival: AtomicU64,
}

#[repr(C)]
struct Progress {
    /// Rounds of each ring that the owner has finished with.
    released: [AtomicU64; 2],
    /// Collectives that the owner has begun.
    entered: AtomicU64,
}

/// The ranks that have begun collectives on one CPU. It only steers waiting, so a rank that is
/// preempted or moved while it counts does no harm.
#[repr(C)]
struct Turns {
    /// The latest collective that a rank began there.
    call: AtomicU64,
    /// How many ranks began that one there, and how many the one before it.
    ranks: [AtomicU64; 2],
}

#[repr(C)]
struct Header {
    progress: Padded<Progress>,
    /// A bit for each local rank that sleeps until the owner moves on, and a bit for each word of
    /// those that is not 0.
    sleepers: Padded<(AtomicU64, [AtomicU64; MAX_RANKS / 64])>,
    /// In the first region only: rounds of each ring that the whole node has released.
    node_released: Padded<[AtomicU64; 2]>,
    /// For each domain that the owner is the first rank of, and each ring and batch in flight: how
    /// often a child has released such a batch.
    domain_releases: [Padded<[[AtomicU64; PLACES]; 2]>; MAX_LEVELS],
    bulk: [Padded<Signals>; PLACES],
    /// Of the CPUs whose number, modulo the node's ranks, is the owner's.
    turns: Padded<Turns>,
}

/// A small slot's payload follows its signals, so that one cache line carries both.
const SMALL_STRIDE: usize = size_of::<Signals>() + Topology::SMALL_SLOT;
const _: () = assert!(SMALL_STRIDE.is_multiple_of(LINE));

#[derive(Clone, Copy, Default)]
struct Layout {
    /// Of each ring's first payload, within a region.
    start: [usize; 2],
    stride: [usize; 2],
    depth: [usize; 2],
    region: usize,
}

impl Layout {
    fn new(topology: &Topology) -> Self {
        let depth = [Ring::Small, Ring::Bulk].map(|ring| topology.depth(ring));
        assert!(depth[1] <= PLACES);
        // Bulk slots start at different places in the middle of a page. A long buffer from `malloc`
        // starts 16 bytes into one, and a copy to a slightly higher page offset can be four times
        // slower.
        let stride = [SMALL_STRIDE, topology.slot[1].next_multiple_of(LINE) + LINE];
        let polled = size_of::<Header>() + stride[0] * depth[0];
        let start = [
            size_of::<Header>() + size_of::<Signals>(),
            polled.next_multiple_of(SMALLEST_PAGE) + SMALLEST_PAGE / 4,
        ];
        Self {
            start,
            stride,
            depth,
            region: (start[1] + stride[1] * depth[1]).next_multiple_of(LARGEST_PAGE),
        }
    }
}

/// A round, counted from the start of the team.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct TeamRound {
    pub(super) ring: Ring,
    pub(super) number: u64,
}

/// A domain of the tree that this rank is in, and that has several children.
struct Ancestor {
    level: usize,
    first: usize,
    children: u64,
}

#[derive(Default)]
pub(super) struct TeamSegment {
    base: *mut u8,
    layout: Layout,
    /// This rank's place in `ranks`.
    pub(super) me: usize,
    /// The node's ranks, in the team. There are none if the team shares nothing, so that every
    /// access fails its bounds check.
    pub(super) ranks: Box<[usize]>,
    /// See `Topology::release_batch`.
    batch: [Option<u64>; 2],
    ancestors: Vec<Ancestor>,
    segment: Option<Segment>,
}

impl TeamSegment {
    pub(super) fn bytes(topology: &Topology) -> usize {
        topology.local.bindings.len() * Layout::new(topology).region
    }

    /// No rank of the node may use the segment until all have made this.
    pub(super) fn new(segment: Segment, topology: &Topology, rank: usize) -> Self {
        assert!(segment.len() >= Self::bytes(topology));
        let (ranks, tree) = (topology.nodes.beside(rank), &topology.local.tree);
        let me = ranks.partition_point(|&local| local < rank);
        let ancestor = |level| Ancestor {
            level,
            first: tree.descend(level, tree.domain_of(level, me), |_, _, all| all[0]),
            children: tree.children(level, tree.domain_of(level, me)).len() as u64,
        };
        let ancestors = (0..tree.height()).map(ancestor);
        let batch = |ring| topology.release_batch(ring).map(|it| it as u64);
        let this = Self {
            base: segment.as_ptr(),
            layout: Layout::new(topology),
            me,
            ranks: ranks.into(),
            batch: [Ring::Small, Ring::Bulk].map(batch),
            ancestors: ancestors.filter(|it| it.children > 1).collect(),
            segment: Some(segment),
        };
        if topology.local.count(|binding| binding.numa) > 1 {
            for page in
                (0..this.layout.start[1] / SMALLEST_PAGE * SMALLEST_PAGE).step_by(SMALLEST_PAGE)
            {
                // SAFETY: the byte lies in this rank's region, which nobody uses yet.
                unsafe { this.region(me).add(page).write_volatile(0) };
            }
        }
        this
    }

    /// Closes the way by which the other ranks have opened the segment.
    pub(super) fn stop_sharing(&mut self) {
        self.segment.iter_mut().for_each(Segment::stop_sharing);
    }

    #[inline(always)]
    fn region(&self, owner: usize) -> *mut u8 {
        assert!(owner < self.ranks.len());
        self.base.wrapping_add(owner * self.layout.region)
    }

    #[inline(always)]
    fn header(&self, owner: usize) -> &Header {
        // SAFETY: a region is mapped and aligned, and starts with these atomics.
        unsafe { &*self.region(owner).cast() }
    }

    #[inline(always)]
    pub(super) fn depth(&self, ring: Ring) -> u64 {
        self.layout.depth[ring as usize] as u64
    }

    #[inline(always)]
    fn place(&self, round: TeamRound) -> usize {
        (round.number & self.depth(round.ring).wrapping_sub(1)) as usize
    }

    /// See `Plan::swaps_slots`. A small slot stays with its owner, as its flag must.
    #[inline(always)]
    pub(super) fn payload(&self, owner: usize, round: TeamRound, swaps_slots: bool) -> *mut u8 {
        let (ring, is_odd_lap) = (
            round.ring as usize,
            round.number & self.depth(round.ring) != 0,
        );
        let is_swapped = swaps_slots & is_odd_lap & (round.ring == Ring::Bulk);
        let offset = self.layout.start[ring] + self.place(round) * self.layout.stride[ring];
        (self.region(owner ^ usize::from(is_swapped))).wrapping_add(offset)
    }

    #[inline(always)]
    fn signals(&self, owner: usize, round: TeamRound) -> &Signals {
        match round.ring {
            // SAFETY: a small slot is aligned, and has these atomics in front of its payload.
            Ring::Small => unsafe { &*self.payload(owner, round, false).cast::<Signals>().sub(1) },
            Ring::Bulk => &self.header(owner).bulk[self.place(round) % PLACES].0,
        }
    }

    #[inline(always)]
    pub(super) fn publish(&self, round: TeamRound, phase: u16) {
        let flag = &self.signals(self.me, round).flag;
        flag.store(round.number << 16 | u64::from(phase), Release);
    }

    /// A test of whether a rank has published a phase. Rounds wrap after 2^48, which it allows for.
    #[inline(always)]
    pub(super) fn has_published(
        &self,
        owner: usize,
        round: TeamRound,
        phase: u16,
    ) -> impl Fn() -> bool {
        let flag = &self.signals(owner, round).flag;
        let wanted = round.number << 16 | u64::from(phase);
        move || flag.load(Acquire).wrapping_sub(wanted) as i64 >= 0
    }

    /// Says whether this rank is the second to come to a counter in this round. If it may be the
    /// first, `deposit` runs before the other can know that it has come.
    pub(super) fn arrive(&self, counter: usize, round: TeamRound, deposit: impl FnOnce()) -> bool {
        let (arrival, mark) = (&self.signals(counter, round).arrival, round.number + 1);
        arrival.load(Acquire) == mark || {
            deposit();
            arrival.swap(mark, AcqRel) == mark
        }
    }

    /// Whether releasing this round takes a counter that is free only once the round can be
    /// claimed.
    #[inline(always)]
    pub(super) fn ends_batch(&self, round: TeamRound) -> bool {
        self.batch[round.ring as usize].is_some_and(|batch| (round.number + 1) & (batch - 1) == 0)
    }

    #[inline(always)]
    pub(super) fn release(&self, round: TeamRound) {
        if self.ends_batch(round) {
            self.release_in_tree(round);
        }
        let released = &self.header(self.me).progress.0.released[round.ring as usize];
        released.store(round.number + 1, Release);
    }

    /// The last child of a domain to release a batch releases it for the domain, one level up.
    #[inline(never)]
    fn release_in_tree(&self, round: TeamRound) {
        let ring = round.ring as usize;
        let place = self.place(round) / self.batch[ring].unwrap_or(1) as usize;
        let is_last = |domain: &Ancestor| {
            let count = &self.header(domain.first).domain_releases[domain.level].0[ring][place];
            (count.fetch_add(1, AcqRel) + 1).is_multiple_of(domain.children)
        };
        if self.ancestors.iter().all(is_last) {
            self.header(0).node_released.0[ring].store(round.number + 1, Release);
        }
    }

    fn released_by(&self, local: usize, ring: Ring) -> u64 {
        self.header(local).progress.0.released[ring as usize].load(Acquire)
    }

    /// The rounds that the whole node is known to have released.
    pub(super) fn released(&self, ring: Ring) -> u64 {
        if self.batch[ring as usize].is_some() {
            return self.header(0).node_released.0[ring as usize].load(Acquire);
        }
        let each = (0..self.ranks.len()).map(|local| self.released_by(local, ring));
        each.min().unwrap_or(0)
    }

    /// A local rank that keeps this round from being claimed, if one still does.
    pub(super) fn laggard(&self, round: TeamRound) -> Option<usize> {
        let needed = (round.number + 1).saturating_sub(self.depth(round.ring));
        let needed = needed.next_multiple_of(self.batch[round.ring as usize].unwrap_or(1));
        (0..self.ranks.len()).find(|&local| self.released_by(local, round.ring) < needed)
    }

    /// Shows the node how many collectives this rank has begun.
    #[inline(always)]
    pub(super) fn enter(&self, begun: u64) {
        if !self.ranks.is_empty() {
            let entered = &self.header(self.me).progress.0.entered;
            entered.store(begun, Relaxed);
        }
    }

    /// Counts this rank as beginning a collective on `cpu`. Says whether it seems to be the last of
    /// several that share that CPU, since as many began the previous collective there.
    pub(super) fn take_turn(&self, cpu: usize, call: u64) -> bool {
        let turns = &self.header(cpu % self.ranks.len()).turns.0;
        let [latest, earlier] = turns.ranks.each_ref().map(|it| it.load(Relaxed));
        let [now, before] = match call.wrapping_sub(turns.call.load(Relaxed)) {
            0 => [latest + 1, earlier],
            1 => [1, latest],
            _ => [1, 0],
        };
        turns.call.store(call, Relaxed);
        turns.ranks[0].store(now, Relaxed);
        turns.ranks[1].store(before, Relaxed);
        now == before && now > 1
    }

    pub(super) fn entered(&self, local: usize) -> u64 {
        self.header(local).progress.0.entered.load(Relaxed)
    }

    /// Asks a local rank to wake this one when it next publishes or releases. The caller then looks
    /// once more at what it waits for. The other has no fence between its store and its look at
    /// the sleepers, which every step would pay for; a request that it misses costs one timed nap.
    pub(super) fn request_wake(&self, from: usize) {
        let (any, words) = &self.header(from).sleepers.0;
        words[self.me / 64].fetch_or(1 << (self.me % 64), SeqCst);
        any.fetch_or(1 << (self.me / 64), SeqCst);
    }

    #[inline(always)]
    pub(super) fn has_sleepers(&self) -> bool {
        self.header(self.me).sleepers.0.0.load(Relaxed) != 0
    }

    /// The ranks of the team that have asked this one to wake them; their requests are cleared.
    pub(super) fn take_sleepers(&self) -> impl Iterator<Item = usize> {
        let (any, words) = &self.header(self.me).sleepers.0;
        let ones = |word: u64| (0..64).filter(move |bit| word >> bit & 1 == 1);
        let locals = ones(any.swap(0, SeqCst))
            .flat_map(move |word| ones(words[word].swap(0, SeqCst)).map(move |it| 64 * word + it));
        locals.filter_map(|local| self.ranks.get(local).copied())
    }
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use super::*;
    use crate::plan::{Binding, LocalDomains, Nodes};

    /// The views of one segment that the given ranks have, on a node with 40 in each NUMA node.
    fn views(size: usize, ranks: impl Iterator<Item = usize>) -> Vec<TeamSegment> {
        let mut topology = Topology::new(Nodes::new(size, |_| 0), 0, false, None);
        let binding = |rank| Binding {
            numa: Some(rank as u32 / 40),
            ..Binding::default()
        };
        topology.local = Rc::new(LocalDomains::new((0..size).map(binding).collect()));
        let segment = Segment::create(TeamSegment::bytes(&topology)).unwrap();
        let view = |rank| TeamSegment::new(Segment::open(&segment.key()).unwrap(), &topology, rank);
        ranks.map(view).collect()
    }

    #[test]
    fn a_rank_touches_its_own_polled_pages_and_no_others() {
        let view = &views(80, 41..42)[0];
        let exists = |address: *mut u8| {
            let mut found = [0];
            // SAFETY: it only asks the size of a page, and then about one page of the segment.
            unsafe {
                let size = libc::sysconf(libc::_SC_PAGESIZE) as usize;
                let page = address.map_addr(|it| it / size * size);
                assert_eq!(libc::mincore(page.cast(), 1, found.as_mut_ptr()), 0);
            }
            found[0] & 1 == 1
        };
        let slot = |owner, ring, number| view.payload(owner, TeamRound { ring, number }, false);
        assert!(exists(view.region(41)) && exists(slot(41, Ring::Small, 31)));
        // With huge pages for shared memory, one page holds several regions.
        assert!(!exists(view.region(0)) && !exists(slot(79, Ring::Bulk, 7)));
    }

    #[test]
    fn the_tree_releases_a_batch_once_every_rank_has() {
        let (views, mut rng) = (views(100, 0..100), fastrand::Rng::with_seed(1));
        for (ring, batch) in [(Ring::Small, 8), (Ring::Bulk, 1)] {
            let mut released = [0; 100];
            for _ in 0..10_000 {
                let (rank, least) = (rng.usize(..100), *released.iter().min().unwrap());
                let (view, number) = (&views[rank], released[rank]);
                let round = TeamRound { ring, number };
                assert_eq!(view.released(ring), least / batch * batch);
                let is_free = number < view.released(ring) + view.depth(ring);
                assert_eq!(view.laggard(round).is_none(), is_free);
                if is_free || !view.ends_batch(round) {
                    view.release(round);
                    released[rank] += 1;
                }
            }
            assert!(views[0].released(ring) > views[0].depth(ring));
        }
    }

    #[test]
    fn only_the_last_rank_on_each_cpu_is_told_so() {
        let views = views(5, 0..5);
        let last = |call, cpus: [usize; 5]| {
            Vec::from_iter((0..5).filter(|&rank| views[rank].take_turn(cpus[rank], call)))
        };
        assert_eq!(last(1, [0, 1, 0, 1, 0]), []);
        assert_eq!(last(2, [0, 1, 0, 1, 0]), [3, 4]);
        // One call after a move the counts are right again, and a rank that is alone is never last.
        last(3, [0, 0, 0, 1, 0]);
        assert_eq!(last(4, [0, 0, 0, 1, 0]), [4]);
        // A broadcast's root runs ahead of the others.
        assert!((5..9).all(|call| !views[0].take_turn(0, call)));
    }

    #[test]
    fn a_rank_finds_those_that_sleep_on_it_once() {
        let views = views(130, 0..130);
        for rank in [129, 0, 64] {
            views[rank].request_wake(7);
        }
        assert!(views[7].has_sleepers() && !views[8].has_sleepers());
        assert!(views[7].take_sleepers().eq([0, 64, 129]));
        assert!(!views[7].has_sleepers());
    }
}
