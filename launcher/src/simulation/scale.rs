//! What a large job costs: rounds, bytes a link and memory at the root.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use super::{HOP, ROOT, World, job};
use crate::{Exit, Phase};

thread_local! {
    static IN_ROOT: Cell<bool> = const { Cell::new(false) };
    static HEAP: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
}

/// Keeps the present and the highest size of what was allocated [`in_root`].
struct Counting;

fn count(change: isize) {
    if IN_ROOT.get() {
        let (now, peak) = HEAP.get();
        HEAP.set((now + change, peak.max(now + change)));
    }
}

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: as the caller promises.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: as the caller promises.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

pub(super) fn in_root<T>(work: impl FnOnce() -> T) -> T {
    IN_ROOT.set(true);
    let result = work();
    IN_ROOT.set(false);
    result
}

struct Cost {
    /// Hops, one after another, until every rank has started, and until the job is over.
    rounds_to_start: u128,
    rounds: u128,
    /// The most bytes on any link between agents.
    down: usize,
    up: usize,
    root_heap: isize,
}

fn measure(hosts: u32, fanout: u32) -> Cost {
    HEAP.set((0, 0));
    let mut world = World::new(&job(hosts, 128, fanout), "package:2 core:64 pu:1", 0);
    world.run();
    let most = |down: bool| {
        let is_down = |from, to| {
            world
                .parents
                .get(&to)
                .is_some_and(|&(parent, _)| parent == from)
        };
        let links = world
            .links
            .iter()
            .filter(|&(&(from, to), _)| from != ROOT && to != ROOT && is_down(from, to) == down);
        links.map(|(_, &(_, bytes))| bytes).max().unwrap()
    };
    let started = world
        .phases
        .iter()
        .find(|(phase, _)| *phase == Phase::Spawn)
        .unwrap()
        .1;
    let cost = Cost {
        rounds_to_start: started.as_micros() / HOP.as_micros(),
        rounds: (world.ended.unwrap() - world.start).as_micros() / HOP.as_micros(),
        down: most(true),
        up: most(false),
        root_heap: HEAP.get().1,
    };
    assert_eq!(
        World::exits(&world.outcome()),
        vec![Some(Exit::Code(0)); 128 * hosts as usize]
    );
    cost
}

#[test]
fn rounds_grow_with_the_depth_and_no_link_carries_the_rank_table() {
    // Full trees of two, three and four levels.
    let [two, three, four] = [20, 84, 340].map(|hosts| measure(hosts, 4));
    assert_eq!(
        four.rounds_to_start - three.rounds_to_start,
        three.rounds_to_start - two.rounds_to_start
    );
    assert!(
        four.rounds <= 2 * two.rounds,
        "{} and {}",
        two.rounds,
        four.rounds
    );
    assert!(four.down < 340 * 128 / 4, "{} bytes", four.down);
}

#[test]
#[ignore = "a benchmark; `make bench` runs it"]
fn print_costs() {
    for hosts in [10, 100, 1000, 10_000] {
        let Cost {
            rounds_to_start,
            rounds,
            down,
            up,
            root_heap,
        } = measure(hosts, crate::Remote::default().fanout);
        println!("cost {hosts} {rounds_to_start} {rounds} {down} {up} {root_heap}");
    }
}
