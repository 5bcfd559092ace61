//! Every algorithm: its name, the order that it keeps, what it needs, and how it is planned.

use super::builder::{Builder, Group};
use super::hierarchy::{self as tiers, Aware};
use super::node_reduce::{self, Deliver, Sliced};
use super::tree::Form;
use super::{Kind, Order, Plan, Problem, Shape, Span};
use super::{allgather, alltoall, exchange, node, reduce_scatter, rooted, scan};

use Order::{Any, Canonical, Ranks};

/// The degree of k-nomial trees unless set.
pub(crate) const RADIX: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Needs {
    Nothing,
    /// All ranks share one segment.
    OneNode,
    /// The ranks of each node share a segment.
    Segments,
    EvenSize,
    /// Separate input and output.
    TwoBuffers,
}
use Needs::*;

#[derive(Debug)]
pub(crate) struct Algorithm {
    pub(crate) name: &'static str,
    pub(crate) order: Order,
    needs: Needs,
    build: fn(&mut Builder),
}

const fn moves(name: &'static str, needs: Needs, build: fn(&mut Builder)) -> Algorithm {
    Algorithm {
        name,
        order: Canonical,
        needs,
        build,
    }
}

const fn sums(
    name: &'static str,
    order: Order,
    needs: Needs,
    build: fn(&mut Builder),
) -> Algorithm {
    Algorithm {
        name,
        order,
        needs,
        build,
    }
}

impl Algorithm {
    /// Why it cannot run this call. Every rank comes to the same answer.
    pub(crate) fn obstacle(&self, problem: &Problem, shape: &Shape) -> Option<&'static str> {
        Some(match self.needs {
            _ if self.order < problem.order => {
                "it does not keep the order that this reduction needs"
            }
            OneNode if shape.nodes > 1 => "it needs all ranks on one node",
            OneNode | Segments if !shape.shared => "it needs shared memory",
            OneNode | Segments if problem.element.max(8) * shape.size().max(4) > shape.slot[1] => {
                "an element for each rank does not fit a shared slot"
            }
            EvenSize if shape.size() % 2 == 1 => "it needs an even number of ranks",
            TwoBuffers if problem.in_place => "it does not work in place",
            _ => return None,
        })
    }

    /// Whether the root must first tell the others its counts.
    pub(crate) fn needs_counts(&self, kind: Kind) -> bool {
        matches!(kind, Kind::Gatherv | Kind::Scatterv) && self.name != "linear"
    }

    /// Whether the radix changes what it does.
    pub(crate) fn has_radix(&self) -> bool {
        self.name.contains("knomial") || self.name == "windowed"
    }

    pub(crate) fn plan(&self, problem: &Problem, shape: &Shape, rank: usize, radix: usize) -> Plan {
        let mut b = Builder::new(problem, shape, rank, radix.clamp(2, shape.size().max(2)));
        if problem.kind == Kind::Bcast && rank == problem.root {
            b.copy(problem.output(), problem.input());
            // Its data may be read-only, or be read by other threads meanwhile.
            b.has_result = true;
        }
        (self.build)(&mut b);
        b.finish()
    }
}

pub(crate) fn algorithms(kind: Kind) -> &'static [Algorithm] {
    match kind {
        Kind::Barrier => BARRIER,
        Kind::Bcast => BCAST,
        Kind::Reduce => REDUCE,
        Kind::Allreduce => ALLREDUCE,
        Kind::Gather | Kind::Gatherv => GATHER,
        Kind::Scatter | Kind::Scatterv => SCATTER,
        Kind::Allgather | Kind::Allgatherv => ALLGATHER,
        Kind::Alltoall => ALLTOALL,
        Kind::Alltoallv => &ALLTOALL[..3],
        Kind::ReduceScatter | Kind::ReduceScatterv => REDUCE_SCATTER,
        Kind::Scan | Kind::Exscan => SCAN,
    }
}

pub(crate) fn find(kind: Kind, name: &str) -> Option<&'static Algorithm> {
    algorithms(kind)
        .iter()
        .find(|algorithm| algorithm.name == name)
}

fn knomial_barrier(b: &mut Builder, group: &Group) {
    rooted::barrier(b, group, Form::Knomial);
}

const BARRIER: &[Algorithm] = &[
    moves("linear", Nothing, |b| {
        rooted::barrier(b, &b.team(), Form::Flat)
    }),
    moves("chain", Nothing, |b| {
        rooted::barrier(b, &b.team(), Form::Fanout(1))
    }),
    moves("knomial", Nothing, |b| knomial_barrier(b, &b.team())),
    moves("recursive-doubling", Nothing, |b| {
        exchange::doubling_barrier(b, &b.team())
    }),
    moves("bruck", Nothing, |b| exchange::bruck_barrier(b, &b.team())),
    moves("node-doubling", Nothing, |b| {
        tiers::barrier(b, Aware::Node, exchange::doubling_barrier)
    }),
    moves("node-knomial", Nothing, |b| {
        tiers::barrier(b, Aware::Node, knomial_barrier)
    }),
    moves("socket-doubling", Nothing, |b| {
        tiers::barrier(b, Aware::Socket, exchange::doubling_barrier)
    }),
    moves("socket-knomial", Nothing, |b| {
        tiers::barrier(b, Aware::Socket, knomial_barrier)
    }),
    moves("shm-flat", OneNode, |b| {
        node::barrier(b, &b.team(), b.shape.size())
    }),
    moves("shm-grouped", OneNode, |b| {
        node::barrier(b, &b.team(), node::FAN)
    }),
];

fn bcast(b: &mut Builder, form: Form) {
    rooted::bcast(b, &b.team(), form, b.problem.root, b.problem.output());
}

fn bcast_in_shares(b: &mut Builder, spread: allgather::Method) {
    rooted::bcast_in_shares(b, &b.team(), b.problem.root, b.problem.output(), spread);
}

fn knomial_bcast(b: &mut Builder, group: &Group, root: usize, data: Span) {
    rooted::bcast(b, group, Form::Knomial, root, data);
}

const BCAST: &[Algorithm] = &[
    moves("linear", Nothing, |b| bcast(b, Form::Flat)),
    moves("binomial", Nothing, |b| bcast(b, Form::Binomial)),
    moves("knomial", Nothing, |b| bcast(b, Form::Knomial)),
    moves("binary", Nothing, |b| bcast(b, Form::Fanout(2))),
    moves("pipeline", Nothing, |b| bcast(b, Form::Fanout(1))),
    moves("scatter-allgather", Nothing, |b| {
        bcast_in_shares(b, allgather::recursive_doubling)
    }),
    moves("scatter-ring", Nothing, |b| {
        bcast_in_shares(b, allgather::ring)
    }),
    moves("node-binomial", Nothing, |b| {
        tiers::bcast(b, Aware::Node, |b, top, root, data| {
            rooted::bcast(b, top, Form::Binomial, root, data)
        })
    }),
    moves("node-knomial", Nothing, |b| {
        tiers::bcast(b, Aware::Node, knomial_bcast)
    }),
    moves("node-scatter-ring", Nothing, |b| {
        tiers::bcast(b, Aware::Node, |b, top, root, data| {
            rooted::bcast_in_shares(b, top, root, data, allgather::ring)
        })
    }),
    moves("socket-knomial", Nothing, |b| {
        tiers::bcast(b, Aware::Socket, knomial_bcast)
    }),
    moves("shm", OneNode, |b| {
        node::bcast(b, &b.team(), b.problem.root, b.problem.output())
    }),
];

fn reduce(b: &mut Builder, form: Form) {
    rooted::reduce(
        b,
        &b.team(),
        form,
        b.problem.root,
        b.problem.input(),
        b.problem.output(),
    );
}

fn flat(b: &mut Builder, reader: Option<usize>) {
    node_reduce::flat(b, &b.team(), b.problem.input(), b.problem.output(), reader);
}

fn sliced(b: &mut Builder, method: Sliced, reader: Option<usize>) {
    node_reduce::in_slices(
        b,
        &b.team(),
        method,
        b.problem.input(),
        b.problem.output(),
        reader,
    );
}

fn chain(b: &mut Builder, wanted: bool) {
    node_reduce::chain(
        b,
        &b.team(),
        &[(b.problem.input(), wanted.then(|| b.problem.output()))],
    );
}

fn segmented(b: &mut Builder, method: exchange::Method) {
    exchange::allreduce(b, b.shape.segment, method);
}

const REDUCE: &[Algorithm] = &[
    sums("linear", Ranks, Nothing, |b| reduce(b, Form::Flat)),
    sums("binomial", Canonical, Nothing, |b| {
        reduce(b, Form::Binomial)
    }),
    sums("knomial", Ranks, Nothing, |b| reduce(b, Form::Knomial)),
    sums("binary", Ranks, Nothing, |b| reduce(b, Form::Fanout(2))),
    sums("pipeline", Ranks, Nothing, |b| reduce(b, Form::Fanout(1))),
    sums("rabenseifner", Canonical, Nothing, |b| {
        segmented(b, exchange::rabenseifner_reduce)
    }),
    sums("node-knomial", Any, Nothing, |b| {
        tiers::reduce(b, Aware::Node)
    }),
    sums("socket-knomial", Any, Nothing, |b| {
        tiers::reduce(b, Aware::Socket)
    }),
    sums("shm-flat", Canonical, OneNode, |b| {
        flat(b, Some(b.problem.root))
    }),
    sums("shm-slices", Canonical, OneNode, |b| {
        sliced(b, node_reduce::slices, Some(b.problem.root))
    }),
    sums("shm-ring", Any, OneNode, |b| {
        sliced(b, node_reduce::ring, Some(b.problem.root))
    }),
    sums("shm-chain", Ranks, OneNode, |b| {
        chain(b, b.rank == b.problem.root)
    }),
];

fn by_tree(b: &mut Builder, form: Form) {
    rooted::allreduce(b, &b.team(), form, b.problem.input(), b.problem.output());
}

fn tiered(b: &mut Builder, aware: Aware, across: exchange::Method) {
    tiers::allreduce(b, aware, b.problem.input(), b.problem.output(), across);
}

fn knomial_allreduce(b: &mut Builder, group: &Group, input: Span, output: Span) {
    rooted::allreduce(b, group, Form::Knomial, input, output);
}

const ALLREDUCE: &[Algorithm] = &[
    sums("linear", Ranks, Nothing, |b| by_tree(b, Form::Flat)),
    sums("binomial", Canonical, Nothing, |b| {
        by_tree(b, Form::Binomial)
    }),
    sums("knomial", Ranks, Nothing, |b| by_tree(b, Form::Knomial)),
    sums("recursive-doubling", Canonical, Nothing, |b| {
        segmented(b, exchange::recursive_doubling)
    }),
    sums("rabenseifner", Canonical, Nothing, |b| {
        exchange::allreduce(b, b.shape.segment * 2, exchange::rabenseifner)
    }),
    sums("ring", Any, Nothing, |b| {
        exchange::allreduce(b, b.shape.segment * b.shape.size(), exchange::ring)
    }),
    sums("segmented-ring", Any, Nothing, |b| {
        exchange::allreduce(b, b.shape.segment / 8 * b.shape.size(), exchange::ring)
    }),
    sums("allgather-reduce", Canonical, Nothing, |b| {
        exchange::allreduce(b, b.shape.segment / b.shape.size(), exchange::gather_all)
    }),
    sums("node-doubling", Any, Nothing, |b| {
        tiered(b, Aware::Node, exchange::recursive_doubling)
    }),
    sums("node-knomial", Any, Nothing, |b| {
        tiered(b, Aware::Node, knomial_allreduce)
    }),
    sums("node-rabenseifner", Any, Nothing, |b| {
        tiered(b, Aware::Node, exchange::rabenseifner)
    }),
    sums("node-lanes", Any, Segments, tiers::allreduce_in_lanes),
    sums("socket-doubling", Any, Nothing, |b| {
        tiered(b, Aware::Socket, exchange::recursive_doubling)
    }),
    sums("socket-knomial", Any, Nothing, |b| {
        tiered(b, Aware::Socket, knomial_allreduce)
    }),
    sums("socket-rabenseifner", Any, Nothing, |b| {
        tiered(b, Aware::Socket, exchange::rabenseifner)
    }),
    sums("shm-flat", Canonical, OneNode, |b| {
        b.trade_slots();
        flat(b, None)
    }),
    sums("shm-grouped", Canonical, OneNode, |b| {
        node_reduce::grouped(b, &b.team(), b.problem.input(), b.problem.output())
    }),
    sums("shm-slices", Canonical, OneNode, |b| {
        sliced(b, node_reduce::slices, None)
    }),
    sums("shm-ring", Any, OneNode, |b| {
        b.hand_slots_over();
        sliced(b, node_reduce::ring, None)
    }),
    sums("shm-chain", Ranks, OneNode, |b| chain(b, true)),
];

const GATHER: &[Algorithm] = &[
    moves("linear", Nothing, rooted::gather_linear),
    moves("binomial", Nothing, |b| {
        rooted::relay_by_tree(b, true, Form::Binomial)
    }),
    moves("knomial", Nothing, |b| {
        rooted::relay_by_tree(b, true, Form::Knomial)
    }),
    moves("node-linear", Nothing, |b| {
        tiers::relay(b, true, Form::Flat)
    }),
    moves("node-knomial", Nothing, |b| {
        tiers::relay(b, true, Form::Knomial)
    }),
    moves("shm", OneNode, |b| {
        let (blocks, own) = rooted::gather_buffers(b);
        node::collect(b, &b.team(), &blocks, own, Some(b.problem.root));
    }),
];

const SCATTER: &[Algorithm] = &[
    moves("linear", Nothing, rooted::scatter_linear),
    moves("binomial", Nothing, |b| {
        rooted::relay_by_tree(b, false, Form::Binomial)
    }),
    moves("knomial", Nothing, |b| {
        rooted::relay_by_tree(b, false, Form::Knomial)
    }),
    moves("node-linear", Nothing, |b| {
        tiers::relay(b, false, Form::Flat)
    }),
    moves("node-knomial", Nothing, |b| {
        tiers::relay(b, false, Form::Knomial)
    }),
    moves("shm", OneNode, |b| {
        let (blocks, own) = rooted::scatter_buffers(b);
        node::scatter(b, &b.team(), b.problem.root, &blocks, own);
    }),
];

const ALLGATHER: &[Algorithm] = &[
    moves("linear", Nothing, |b| {
        allgather::packing(b, allgather::linear)
    }),
    moves("direct", Nothing, |b| {
        allgather::whole(b, allgather::direct)
    }),
    moves("bruck", Nothing, |b| {
        allgather::packing(b, allgather::bruck)
    }),
    moves("recursive-doubling", Nothing, |b| {
        allgather::packing(b, allgather::recursive_doubling)
    }),
    moves("ring", Nothing, |b| allgather::whole(b, allgather::ring)),
    moves("neighbour", EvenSize, |b| {
        allgather::packing(b, allgather::neighbour)
    }),
    moves("node-bruck", Nothing, |b| {
        tiers::allgather(b, allgather::bruck)
    }),
    moves("node-ring", Nothing, |b| {
        tiers::allgather(b, allgather::ring)
    }),
    moves("shm", OneNode, |b| {
        let (blocks, own) = allgather::buffers(b);
        b.trade_slots();
        node::collect(b, &b.team(), &blocks, own, None);
    }),
];

fn shared_alltoall(b: &mut Builder, method: fn(&mut Builder, &Group, &[Span], &[Span])) {
    let (inputs, outputs) = alltoall::buffers(b);
    b.trade_slots();
    method(b, &b.team(), &inputs, &outputs);
}

/// The first three need no rank to know another pair's counts.
const ALLTOALL: &[Algorithm] = &[
    moves("linear", TwoBuffers, |b| {
        alltoall::windowed(b, b.shape.size())
    }),
    moves("windowed", TwoBuffers, |b| alltoall::windowed(b, b.radix)),
    moves("pairwise", Nothing, alltoall::pairwise),
    moves("bruck", Nothing, alltoall::bruck),
    moves("shm-flat", OneNode, |b| shared_alltoall(b, node::alltoall)),
    moves("shm-pairwise", OneNode, |b| {
        shared_alltoall(b, node::alltoall_pairwise)
    }),
];

fn keep_own_slice(b: &mut Builder, method: Sliced) {
    let (blocks, own) = reduce_scatter::buffers(b);
    b.trade_slots();
    method(b, &b.team(), &blocks, Deliver::Own(own));
}

const REDUCE_SCATTER: &[Algorithm] = &[
    sums("reduce-then-scatter", Canonical, Nothing, |b| {
        reduce_scatter::packing(b, reduce_scatter::reduce_then_scatter)
    }),
    sums("recursive-doubling", Canonical, Nothing, |b| {
        reduce_scatter::packing(b, |b, team, blocks, own| {
            reduce_scatter::by_allreduce(b, team, blocks, own, exchange::recursive_doubling)
        })
    }),
    sums("recursive-halving", Canonical, Nothing, |b| {
        reduce_scatter::packing(b, reduce_scatter::recursive_halving)
    }),
    sums("ring", Any, Nothing, |b| {
        reduce_scatter::in_pieces(b, b.shape.segment, reduce_scatter::ring)
    }),
    sums("node-doubling", Any, Nothing, |b| {
        reduce_scatter::packing(b, |b, team, blocks, own| {
            reduce_scatter::by_allreduce(b, team, blocks, own, |b, _, input, output| {
                tiers::allreduce(b, Aware::Node, input, output, exchange::recursive_doubling)
            })
        })
    }),
    sums("shm-slices", Canonical, OneNode, |b| {
        keep_own_slice(b, node_reduce::slices)
    }),
    sums("shm-ring", Any, OneNode, |b| {
        keep_own_slice(b, node_reduce::ring)
    }),
    sums("shm-chain", Ranks, OneNode, |b| {
        let (blocks, own) = reduce_scatter::buffers(b);
        let runs: Vec<_> = blocks
            .iter()
            .enumerate()
            .map(|(i, &block)| (block, (i == b.rank).then_some(own)))
            .collect();
        node_reduce::chain(b, &b.team(), &runs);
    }),
];

/// A prefix has no place in the canonical tree, so strict mode takes recursive doubling's order.
const SCAN: &[Algorithm] = &[
    sums("linear", Ranks, Nothing, |b| {
        exchange::allreduce(b, b.shape.segment / 16, scan::linear)
    }),
    sums("recursive-doubling", Canonical, Nothing, |b| {
        segmented(b, scan::recursive_doubling)
    }),
    sums("shm-flat", Ranks, OneNode, |b| {
        node_reduce::scan(b, &b.team(), b.problem.input(), b.problem.output())
    }),
];
