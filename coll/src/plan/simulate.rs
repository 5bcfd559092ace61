//! Runs all ranks' plans on symbolic data, and checks the result, the order of reduction, that
//! nothing deadlocks, and that no buffer is touched while a message uses it.
//!
//! Sends complete only once received, the strictest that a transport may be. One rank at a time
//! runs as far as it can, which lets a writer overtake its readers if the plan allows it.

use std::collections::VecDeque;

use super::catalog::{self, Algorithm};
use super::{Extents, Kind, Order, Plan, Problem, Ring, Shape, Space, Span, Step};

/// A byte's history: `set` forgets the order of its operands, `line` only their brackets.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Cell {
    set: u32,
    line: (u32, u32),
    tree: u32,
}

const JUNK: Cell = Cell {
    set: 0xbad,
    line: (0xbad, 0xbad),
    tree: 0xbad,
};

fn mix(x: u32) -> u32 {
    let x = (x ^ (x >> 15)).wrapping_mul(0x2c1b_3c6d);
    (x ^ (x >> 13)).wrapping_mul(0x297a_2d39)
}

fn operand(rank: usize, at: usize) -> Cell {
    let x = mix((rank << 20 | at) as u32 + 1);
    Cell {
        set: x,
        line: (x | 1, mix(x)),
        tree: x,
    }
}

fn combine(a: Cell, b: Cell) -> Cell {
    let line = (
        a.line.0.wrapping_mul(b.line.0),
        a.line.0.wrapping_mul(b.line.1).wrapping_add(a.line.1),
    );
    Cell {
        set: a.set.wrapping_add(b.set),
        line,
        tree: mix(mix(a.tree).wrapping_add(b.tree)),
    }
}

/// The documented tree, written out apart from the planners' `Fold`.
fn canonical(ranks: usize, operand: impl Fn(usize) -> Cell) -> Cell {
    let pairs = ranks - (1 << ranks.ilog2());
    let paired = (0..pairs).map(|i| combine(operand(2 * i), operand(2 * i + 1)));
    let mut level: Vec<_> = paired.chain((2 * pairs..ranks).map(&operand)).collect();
    while level.len() > 1 {
        level = level
            .chunks(2)
            .map(|pair| combine(pair[0], pair[1]))
            .collect();
    }
    level[0]
}

struct Rank {
    plan: Plan,
    next: usize,
    /// Input, output and scratch.
    memory: [Vec<Cell>; 3],
    /// Messages started since the last wait, and whether each writes.
    busy: Vec<(Span, bool)>,
    unmatched: usize,
    /// Its node's ranks.
    locals: Vec<usize>,
    /// For each ring: slots, flags as (round + 1, phase), rounds released, and rounds claimed.
    slots: [Vec<Cell>; 2],
    flags: [Vec<(u32, u16)>; 2],
    released: [u32; 2],
    claimed: [u32; 2],
}

struct Machine<'a> {
    shape: &'a Shape,
    element: usize,
    ranks: Vec<Rank>,
    /// For each sender and receiver, the sends or else the receives that are unmatched.
    links: Vec<VecDeque<(Span, bool)>>,
    cells: Vec<Cell>,
}

impl Machine<'_> {
    fn memory(&mut self, rank: usize, span: Span) -> &mut [Cell] {
        if span.len == 0 {
            return &mut [];
        }
        let all = match span.space {
            Space::Input => &mut self.ranks[rank].memory[0][..],
            Space::Output => &mut self.ranks[rank].memory[1][..],
            Space::Scratch => &mut self.ranks[rank].memory[2][..],
            Space::Slot(round, owner) => {
                let (ring, owner) = (round.ring as usize, self.ranks[rank].locals[owner as usize]);
                assert!(
                    round.index >= self.ranks[rank].released[ring],
                    "a released slot is used"
                );
                let (len, slots) = (self.shape.slot[ring], &mut self.ranks[owner].slots[ring]);
                let start = round.index as usize % round.ring.depth() * len;
                slots.resize(slots.len().max(start + span.offset + span.len), JUNK);
                &mut slots[start..]
            }
        };
        &mut all[span.offset..span.offset + span.len]
    }

    fn copy(&mut self, to: (usize, Span), from: (usize, Span)) {
        assert_eq!(to.1.len, from.1.len, "a message of the wrong length");
        let mut cells = std::mem::take(&mut self.cells);
        cells.clear();
        cells.extend_from_slice(self.memory(from.0, from.1));
        self.memory(to.0, to.1).copy_from_slice(&cells);
        self.cells = cells;
    }

    fn start(&mut self, rank: usize, peer: usize, span: Span, receives: bool) {
        assert_ne!(rank, peer);
        let (from, to) = if receives { (peer, rank) } else { (rank, peer) };
        self.ranks[rank].busy.push((span, receives));
        let link = &mut self.links[from * self.ranks.len() + to];
        match link.front() {
            Some(&(other, other_receives)) if other_receives != receives => {
                link.pop_front();
                self.ranks[peer].unmatched -= 1;
                let (into, out) = if receives {
                    (span, other)
                } else {
                    (other, span)
                };
                self.copy((to, into), (from, out));
            }
            _ => {
                link.push_back((span, receives));
                self.ranks[rank].unmatched += 1;
            }
        }
    }

    fn is_blocked(&self, me: &Rank, step: &Step) -> bool {
        match *step {
            Step::Wait => me.unmatched > 0,
            Step::Claim(round) => {
                let needed = (round.index + 1).saturating_sub(round.ring.depth() as u32);
                needed > 0
                    && me
                        .locals
                        .iter()
                        .any(|&r| self.ranks[r].released[round.ring as usize] < needed)
            }
            Step::Await {
                round,
                local,
                phase,
            } => {
                let flags = &self.ranks[me.locals[local as usize]].flags[round.ring as usize];
                let flag = flags[round.index as usize % round.ring.depth()];
                assert!(flag.0 <= round.index + 1, "a flag was reused too soon");
                flag < (round.index + 1, phase)
            }
            _ => false,
        }
    }

    fn check_hazards(me: &Rank, step: &Step) {
        for (span, writes) in step.spans() {
            // The latest few suffice: long lists come from one loop over all ranks.
            for (other, other_writes) in me.busy.iter().rev().take(12) {
                let meet = span.offset.max(other.offset)
                    < (span.offset + span.len).min(other.offset + other.len);
                assert!(
                    !(meet && span.space == other.space && (writes || *other_writes)),
                    "{step:?} meets a message"
                );
            }
            if let (Space::Slot(round, _), true) = (span.space, writes) {
                assert!(
                    round.index < me.claimed[round.ring as usize],
                    "{step:?} was not claimed"
                );
            }
        }
    }

    /// Whether the rank took a step.
    fn step(&mut self, rank: usize) -> bool {
        let me = &self.ranks[rank];
        let Some(&step) = me.plan.steps.get(me.next) else {
            return false;
        };
        if self.is_blocked(me, &step) {
            return false;
        }
        Self::check_hazards(me, &step);
        let me = &mut self.ranks[rank];
        me.next += 1;
        match step {
            Step::Send { to, data } => self.start(rank, to as usize, data, false),
            Step::Recv { from, data } => self.start(rank, from as usize, data, true),
            Step::Wait => me.busy.clear(),
            Step::Copy { to, from } => self.copy((rank, to), (rank, from)),
            Step::Reduce { to, left, right } => {
                assert!(to.len % self.element == 0, "an element is cut");
                for other in [left, right] {
                    let apart =
                        other.space != to.space || other.offset.abs_diff(to.offset) >= to.len;
                    assert!(apart || other == to, "operands overlap in part");
                }
                let mut cells = self.memory(rank, left).to_vec();
                cells
                    .iter_mut()
                    .zip(self.memory(rank, right))
                    .for_each(|(a, b)| *a = combine(*a, *b));
                self.memory(rank, to).copy_from_slice(&cells);
            }
            Step::Claim(round) => {
                me.claimed[round.ring as usize] =
                    me.claimed[round.ring as usize].max(round.index + 1)
            }
            Step::Publish { round, phase } => {
                assert!(
                    round.index < me.claimed[round.ring as usize],
                    "a flag was not claimed"
                );
                let flag =
                    &mut me.flags[round.ring as usize][round.index as usize % round.ring.depth()];
                assert!(*flag < (round.index + 1, phase), "a flag fell");
                *flag = (round.index + 1, phase);
            }
            Step::Await { .. } => {}
            Step::Release(round) => me.released[round.ring as usize] = round.index + 1,
        }
        true
    }

    /// Runs until no rank but `held` can move.
    fn settle(&mut self, rng: &mut fastrand::Rng, held: Option<usize>) {
        let mut order: Vec<_> = (0..self.ranks.len())
            .filter(|&rank| Some(rank) != held)
            .collect();
        let mut moved = true;
        while std::mem::take(&mut moved) {
            rng.shuffle(&mut order);
            for &rank in &order {
                while self.step(rank) {
                    moved = true;
                }
            }
        }
    }
}

/// Places ranks on one node, or on uneven nodes in blocks or at random, with two sockets each.
fn shape(rng: &mut fastrand::Rng, size: usize, one_node: bool) -> Shape {
    let nodes = if one_node {
        1
    } else {
        rng.usize(1..=size.min(9))
    };
    let mut node: Vec<_> = (0..size).map(|_| rng.usize(..nodes)).collect();
    if rng.bool() {
        node.sort();
    }
    let socket = Shape::numbered(node.iter().map(|node| (*node, rng.bool())));
    let node = Shape::numbered(node);
    let nodes = node.iter().max().unwrap() + 1;
    let (slot, segment) = ([6, 8 * size.max(4)], 8 * size.max(4));
    Shape {
        node,
        socket,
        nodes,
        shared: one_node || rng.u8(..4) > 0,
        crowded: rng.bool(),
        slot,
        segment,
    }
}

/// Blocks of these lengths, back to back or shuffled with gaps.
fn lay_out(rng: &mut fastrand::Rng, lens: Vec<usize>, element: usize) -> Extents {
    let (mut order, scattered): (Vec<_>, _) = ((0..lens.len()).collect(), rng.bool());
    if scattered {
        rng.shuffle(&mut order);
    }
    let (mut blocks, mut at) = (vec![(0, 0); lens.len()], 0);
    for i in order {
        at += if scattered {
            rng.usize(..2) * element
        } else {
            0
        };
        blocks[i] = (at, lens[i]);
        at += lens[i];
    }
    blocks.into()
}

/// One call as all ranks see it.
struct Case {
    problems: Vec<Problem>,
    /// Each rank's blocks in its input and its output; a vector is a single block.
    sent: Vec<Vec<(usize, usize)>>,
    received: Vec<Vec<(usize, usize)>>,
}

impl Case {
    fn new(rng: &mut fastrand::Rng, base: &Problem, size: usize, uneven: bool) -> Self {
        use Kind::*;
        let (kind, most) = (base.kind, base.bytes / base.element);
        let seed = rng.u32(..);
        let len = |a: usize, b: usize| match uneven {
            // In place, a pair must swap blocks of one length.
            true => {
                let (a, b) = if base.in_place {
                    (a.min(b), a.max(b))
                } else {
                    (a, b)
                };
                let x = mix(seed ^ (a << 10 | b) as u32) as usize;
                if x.is_multiple_of(5) {
                    0
                } else {
                    x / 5 % (most + 1) * base.element
                }
            }
            false => base.bytes,
        };
        let mut case = Case {
            problems: vec![],
            sent: vec![],
            received: vec![],
        };
        for rank in 0..size {
            let mut blocks = |len: &dyn Fn(usize) -> usize| match uneven {
                true => lay_out(rng, (0..size).map(len).collect(), base.element),
                false => (0..size).map(|i| (i * base.bytes, base.bytes)).collect(),
            };
            let (sent, received) = match kind {
                Gather | Gatherv | Allgather | Allgatherv => (None, Some(blocks(&|i| len(i, i)))),
                Scatter | Scatterv | ReduceScatter | ReduceScatterv => {
                    (Some(blocks(&|i| len(i, i))), None)
                }
                Alltoall | Alltoallv => {
                    let received = blocks(&|i| len(i, rank));
                    (
                        Some(if base.in_place {
                            received.clone()
                        } else {
                            blocks(&|i| len(rank, i))
                        }),
                        Some(received),
                    )
                }
                _ => (None, None),
            };
            let rooted = matches!(kind, Reduce | Gather | Gatherv | Scatter | Scatterv);
            let (bytes, whole) = (len(rank, rank), !rooted || rank == base.root);
            let own = match sent.as_ref().or(received.as_ref()) {
                Some(blocks) if base.in_place && whole => blocks[rank],
                _ => (0, bytes),
            };
            let side = |blocks: &Option<Extents>| match blocks {
                Some(blocks) if whole => blocks.to_vec(),
                Some(_) => vec![],
                None => vec![own],
            };
            case.sent.push(side(&sent));
            case.received.push(if kind == Reduce && !whole {
                vec![]
            } else {
                side(&received)
            });
            let [sent, received] = [sent, received].map(|blocks| blocks.filter(|_| uneven));
            case.problems.push(Problem {
                bytes,
                sent,
                received,
                ..base.clone()
            });
        }
        case
    }

    /// What byte `at` of a rank's output block must be; `None` where it must stay as it was.
    fn expected(
        &self,
        rank: usize,
        block: usize,
        at: usize,
        totals: &mut [Option<Cell>],
    ) -> Option<Cell> {
        use Kind::*;
        let (size, Problem { kind, root, .. }) = (self.problems.len(), &self.problems[0]);
        let input = |from: usize, block: usize| operand(from, self.sent[from][block].0 + at);
        Some(match kind {
            Barrier => return None,
            Bcast => input(*root, 0),
            Reduce | Allreduce => {
                *totals[at].get_or_insert_with(|| canonical(size, |from| input(from, 0)))
            }
            ReduceScatter | ReduceScatterv => canonical(size, |from| input(from, rank)),
            Gather | Gatherv | Allgather | Allgatherv => input(block, 0),
            Scatter | Scatterv => input(*root, rank),
            Alltoall | Alltoallv => input(block, rank),
            Scan | Exscan => (0..rank + usize::from(*kind == Scan))
                .map(|from| input(from, 0))
                .reduce(combine)?,
        })
    }
}

fn simulate(rng: &mut fastrand::Rng, algorithm: &Algorithm, shape: &Shape, case: &Case) {
    let (size, base, radix) = (shape.size(), &case.problems[0], rng.usize(2..7));
    let end = |blocks: &[(usize, usize)]| blocks.iter().map(|b| b.0 + b.1).max().unwrap_or(0);
    let ranks = (0..size).map(|rank| {
        let plan = algorithm.plan(&case.problems[rank], shape, rank, radix);
        assert!(
            plan.scratch <= shape.segment * (4 + size.ilog2() as usize),
            "scratch of {}",
            plan.scratch
        );
        let (inputs, outputs) = (end(&case.sent[rank]), end(&case.received[rank]));
        let filled = |len| (0..len).map(|at| operand(rank, at)).collect();
        let memory = match base.in_place {
            true => [
                vec![],
                filled(inputs.max(outputs)),
                vec![JUNK; plan.scratch],
            ],
            false => [
                filled(inputs),
                vec![JUNK; outputs],
                vec![JUNK; plan.scratch],
            ],
        };
        let locals = (0..size)
            .filter(|&r| shape.node[r] == shape.node[rank])
            .collect();
        let flags = [Ring::Small, Ring::Bulk].map(|ring| vec![(0, 0); ring.depth()]);
        let (slots, released, claimed) = Default::default();
        Rank {
            plan,
            next: 0,
            memory,
            busy: vec![],
            unmatched: 0,
            locals,
            slots,
            flags,
            released,
            claimed,
        }
    });
    let links = vec![VecDeque::new(); size * size];
    let mut machine = Machine {
        shape,
        element: base.element,
        ranks: ranks.collect(),
        links,
        cells: vec![],
    };
    let before: Vec<_> = machine
        .ranks
        .iter()
        .map(|rank| rank.memory[1].clone())
        .collect();
    let late = rng.usize(..size);
    machine.settle(rng, Some(late));
    if base.kind == Kind::Barrier && size > 1 {
        assert!(
            machine.ranks.iter().all(|r| r.next < r.plan.steps.len()),
            "a rank left before {late} came"
        );
    }
    machine.settle(rng, None);
    let mut totals = vec![None; base.bytes];
    for (rank, (me, mut wanted)) in machine.ranks.iter().zip(before).enumerate() {
        assert_eq!(me.plan.steps.get(me.next), None, "rank {rank} is stuck");
        assert_eq!(
            me.released, machine.ranks[me.locals[0]].plan.rounds,
            "rank {rank} is out of step"
        );
        for (block, &(offset, len)) in case.received[rank].iter().enumerate() {
            for at in 0..len {
                wanted[offset + at] = case
                    .expected(rank, block, at, &mut totals)
                    .unwrap_or(wanted[offset + at]);
            }
        }
        let order = if matches!(base.kind, Kind::Scan | Kind::Exscan) {
            base.order.min(Order::Ranks)
        } else {
            base.order
        };
        for (at, (got, wanted)) in me.memory[1].iter().zip(&wanted).enumerate() {
            assert_eq!(
                got.set, wanted.set,
                "rank {rank}, byte {at}: wrong operands"
            );
            assert!(
                order < Order::Ranks || got.line == wanted.line,
                "rank {rank}: out of order"
            );
            assert!(
                order < Order::Canonical || got.tree == wanted.tree,
                "rank {rank}: another tree"
            );
        }
        if base.kind == Kind::Allreduce {
            assert!(
                me.memory[1] == machine.ranks[0].memory[1],
                "ranks 0 and {rank} differ"
            );
        }
    }
}

/// Says which case failed.
struct Label<'a>(&'a str, &'a Problem, &'a Shape);

impl Drop for Label<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{} on {:?}, {:?}", self.0, self.1, self.2);
        }
    }
}

/// Every algorithm at 1 to 130 ranks. Small teams meet every root and messages of many pieces.
fn sweep(even: Kind, uneven: Kind) {
    let mut rng = fastrand::Rng::with_seed(even as u64);
    for algorithm in catalog::algorithms(even) {
        for (size, turn) in
            (1..=130).flat_map(|size| (0..if size <= 10 { 20 } else { 1 }).map(move |t| (size, t)))
        {
            let kind = if rng.bool() && catalog::find(uneven, algorithm.name).is_some() {
                uneven
            } else {
                even
            };
            let has_root = matches!(
                even,
                Kind::Bcast | Kind::Reduce | Kind::Gather | Kind::Scatter
            );
            let is_vector = matches!(
                even,
                Kind::Bcast | Kind::Reduce | Kind::Allreduce | Kind::Scan
            );
            let element = if kind.reduces() { rng.usize(1..=2) } else { 1 };
            let count = match (size <= 10, is_vector) {
                _ if kind == Kind::Barrier => 0,
                (true, _) if turn < 10 => [0, 1, 2, 3, 5, 7, 13, 29, 70, 200][(turn + size) % 10],
                (true, true) => rng.usize(..1500),
                (true, false) => rng.usize(..100),
                (false, true) => rng.usize(1..=if size < 40 { 2 * size } else { 8 }),
                (false, false) => rng.usize(1..=if size < 40 { 10 } else { 1 }),
            };
            let root = if !has_root {
                0
            } else if size <= 10 {
                turn % size
            } else {
                rng.usize(..size)
            };
            let order = if kind.reduces() && rng.u8(..3) > 0 {
                algorithm.order
            } else {
                Order::Any
            };
            let mut problem = Problem {
                root,
                element,
                order,
                in_place: rng.bool(),
                ..Problem::plain(kind, count * element)
            };
            let mut shape = shape(&mut rng, size, algorithm.name.starts_with("shm"));
            if algorithm.obstacle(&problem, &shape).is_some() {
                (problem.in_place, shape.shared) = (false, true);
            }
            if algorithm.obstacle(&problem, &shape).is_some() {
                assert!(algorithm.name == "neighbour" && size % 2 == 1);
                continue;
            }
            let _label = Label(algorithm.name, &problem, &shape);
            let case = Case::new(&mut rng, &problem, size, kind != even && !is_vector);
            simulate(&mut rng, algorithm, &shape, &case);
        }
    }
}

macro_rules! sweeps {
    ($($name:ident: $even:ident, $uneven:ident;)*) => {$(
        #[test]
        fn $name() {
            sweep(Kind::$even, Kind::$uneven);
        }
    )*};
}

sweeps! {
    barrier: Barrier, Barrier;
    bcast: Bcast, Bcast;
    reduce: Reduce, Reduce;
    allreduce: Allreduce, Allreduce;
    gather: Gather, Gatherv;
    scatter: Scatter, Scatterv;
    allgather: Allgather, Allgatherv;
    alltoall: Alltoall, Alltoallv;
    reduce_scatter: ReduceScatter, ReduceScatterv;
    scan: Scan, Exscan;
}

#[test]
fn scratch_stays_bounded_as_messages_grow() {
    let mut shape = shape(&mut fastrand::Rng::with_seed(3), 6, true);
    (shape.slot, shape.segment) = ([1024, 1 << 20], 1 << 20);
    for kind in Kind::all().filter(|kind| kind.is_sized()) {
        for algorithm in catalog::algorithms(kind) {
            let scratch = |bytes| {
                algorithm
                    .plan(&Problem::plain(kind, bytes), &shape, 2, 4)
                    .scratch
            };
            assert!(
                scratch(256 << 20) <= 4 << 20,
                "{kind} by {}",
                algorithm.name
            );
        }
    }
}
