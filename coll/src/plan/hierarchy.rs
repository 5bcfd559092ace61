//! Algorithms that know nodes and sockets. Nodes may hold any numbers of ranks, in any order.

use super::builder::{Builder, Group, coalesce};
use super::node_reduce::{self, Deliver};
use super::tree::Form;
use super::{Span, allgather, exchange, node, rooted};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Aware {
    Node,
    Socket,
}

/// A group that this rank takes part in, below the nodes' leaders.
struct Level {
    group: Group,
    leader: usize,
    /// Whether it is a whole node with a segment.
    shared: bool,
}

struct Levels {
    /// From the bottom up; this rank leads all but the last.
    below: Vec<Level>,
    /// The nodes' leaders, if this rank is one. A node's number is its leader's place.
    top: Option<Group>,
}

/// The ranks of each node or socket.
fn members(domains: &[usize]) -> Vec<Vec<usize>> {
    let mut all = vec![Vec::new(); domains.iter().max().map_or(0, |last| last + 1)];
    domains
        .iter()
        .enumerate()
        .for_each(|(rank, &domain)| all[domain].push(rank));
    all
}

impl Levels {
    /// The root leads every level that it is in; elsewhere the lowest rank does.
    fn new(b: &Builder, aware: Aware) -> Self {
        let (shape, root) = (b.shape, b.problem.root);
        let lead = |ranks: &Vec<usize>| {
            if ranks.contains(&root) {
                root
            } else {
                ranks[0]
            }
        };
        let nodes = members(&shape.node);
        let mut groups = vec![nodes[shape.node[b.rank]].clone()];
        if aware == Aware::Socket {
            let sockets = members(&shape.socket);
            let here = sockets
                .iter()
                .filter(|ranks| shape.node[ranks[0]] == shape.node[b.rank]);
            groups = vec![
                sockets[shape.socket[b.rank]].clone(),
                here.map(lead).collect(),
            ];
        }
        let level = |ranks: Vec<usize>| {
            let leader = ranks.iter().position(|&rank| rank == root).unwrap_or(0);
            let shared = aware == Aware::Node && shape.shared;
            Some(Level {
                group: Group::of(ranks, b.rank)?,
                leader,
                shared,
            })
        };
        Self {
            below: groups
                .into_iter()
                .filter(|ranks| ranks.len() > 1)
                .filter_map(level)
                .collect(),
            top: Group::of(nodes.iter().map(lead).collect(), b.rank),
        }
    }

    /// Reduces to the node's leader, in `work`. Gives where the leader's sum lies.
    fn reduce(&self, b: &mut Builder, mut sum: Span, work: Span) -> Span {
        for Level {
            group,
            leader,
            shared,
        } in &self.below
        {
            if !shared || b.problem.element > b.shape.slot[1] / 4 {
                rooted::reduce(b, group, Form::Knomial, *leader, sum, work);
            } else if sum.len * (group.size() - 2) <= b.shape.slot[1] {
                node_reduce::flat(b, group, sum, work, Some(*leader));
            } else {
                node_reduce::in_slices(b, group, node_reduce::ring, sum, work, Some(*leader));
            }
            sum = work;
        }
        sum
    }

    fn bcast(&self, b: &mut Builder, data: Span) {
        for Level {
            group,
            leader,
            shared,
        } in self.below.iter().rev()
        {
            if *shared && b.problem.element <= b.shape.slot[1] / 4 {
                node::bcast(b, group, *leader, data);
            } else {
                rooted::bcast(b, group, Form::Knomial, *leader, data);
            }
        }
    }
}

pub(super) fn barrier(b: &mut Builder, aware: Aware, across: fn(&mut Builder, &Group)) {
    let levels = Levels::new(b, aware);
    for level in &levels.below {
        match level.shared {
            true => node::half_barrier(b, &level.group, true),
            false => rooted::fan_in(b, &level.group, Form::Knomial),
        }
    }
    levels.top.iter().for_each(|top| across(b, top));
    for level in levels.below.iter().rev() {
        b.wait();
        match level.shared {
            true => node::half_barrier(b, &level.group, false),
            false => rooted::fan_out(b, &level.group, Form::Knomial),
        }
    }
}

/// `across` is given the leaders, the root's place among them, and a segment.
pub(super) fn bcast(b: &mut Builder, aware: Aware, across: fn(&mut Builder, &Group, usize, Span)) {
    let (levels, data) = (Levels::new(b, aware), b.problem.output());
    b.segments(data, data, b.shape.segment, &|b, data, _| {
        levels
            .top
            .iter()
            .for_each(|top| across(b, top, b.shape.node[b.problem.root], data));
        levels.bcast(b, data);
    });
}

pub(super) fn reduce(b: &mut Builder, aware: Aware) {
    let (levels, root) = (Levels::new(b, aware), b.problem.root);
    b.segments(
        b.problem.input(),
        b.problem.output(),
        b.shape.segment,
        &|b, input, output| {
            let work = if b.rank == root {
                output
            } else {
                b.scratch(input.len)
            };
            let sum = levels.reduce(b, input, work);
            if let Some(top) = &levels.top {
                rooted::reduce(b, top, Form::Knomial, b.shape.node[root], sum, work);
            }
        },
    );
}

/// While the leaders exchange a segment, the others fetch the one before and offer the next.
pub(super) fn allreduce(
    b: &mut Builder,
    aware: Aware,
    input: Span,
    output: Span,
    across: exchange::Method,
) {
    let (levels, len) = (Levels::new(b, aware), b.whole(b.shape.segment));
    for i in 0..=input.len.div_ceil(len) {
        let sum = levels.reduce(b, input.piece(i, len), output.piece(i, len));
        if i > 0 {
            levels.bcast(b, output.piece(i - 1, len));
        }
        if let Some(top) = levels.top.as_ref().filter(|_| sum.len > 0) {
            b.scope(|b| across(b, top, sum, output.piece(i, len)));
        }
    }
}

/// As many ranks of each node as the smallest node has each carry a slice across the nodes.
pub(super) fn allreduce_in_lanes(b: &mut Builder) {
    let nodes = members(&b.shape.node);
    let lanes = nodes.iter().map(Vec::len).min().unwrap_or(1);
    let here =
        Group::of(nodes[b.shape.node[b.rank]].clone(), b.rank).expect("a rank is on its node");
    let lane = Group::of(
        nodes.iter().map(|ranks| ranks[here.me % lanes]).collect(),
        b.rank,
    );
    let limit = b.shape.segment * lanes.min(4);
    b.segments(
        b.problem.input(),
        b.problem.output(),
        limit,
        &|b, input, output| {
            let [mut inputs, mut outputs] = [input, output].map(|data| b.shares(data, lanes));
            inputs.resize(here.size(), Span::EMPTY);
            outputs.resize(here.size(), Span::EMPTY);
            let own = outputs[here.me];
            match here.size() {
                1 => b.copy(own, input),
                _ => node_reduce::ring(b, &here, &inputs, Deliver::Own(own)),
            }
            match &lane {
                Some(lane) if lane.size().is_power_of_two() => {
                    exchange::rabenseifner(b, lane, own, own)
                }
                Some(lane) => exchange::ring(b, lane, own, own),
                None => {}
            }
            if here.size() > 1 {
                node::collect(b, &here, &outputs, own, None);
            }
        },
    );
}

fn pick(places: &[Span], ranks: &[usize]) -> Vec<Span> {
    ranks.iter().map(|&rank| places[rank]).collect()
}

/// Calls `body` with the places of each node's ranks.
fn by_node(b: &mut Builder, places: &[Span], body: &dyn Fn(&mut Builder, &[&[Span]])) {
    let nodes: Vec<_> = members(&b.shape.node)
        .iter()
        .map(|ranks| pick(places, ranks))
        .collect();
    body(b, &nodes.iter().map(Vec::as_slice).collect::<Vec<_>>());
}

/// Gathers the places of a node's ranks to their leader, or scatters them from it.
fn within_node(b: &mut Builder, levels: &Levels, places: &[Span], gathers: bool) {
    for Level {
        group,
        leader,
        shared,
    } in &levels.below
    {
        let blocks = pick(places, &group.ranks);
        let parts: Vec<_> = blocks.chunks(1).collect();
        match (shared, gathers) {
            (true, true) => node::collect(b, group, &blocks, blocks[group.me], Some(*leader)),
            (true, false) => node::scatter(b, group, *leader, &blocks, blocks[group.me]),
            (false, true) => rooted::gather(b, group, Form::Flat, *leader, &parts),
            (false, false) => rooted::scatter(b, group, Form::Flat, *leader, &parts),
        }
    }
}

/// A gather or a scatter, with a tree of `form` between the nodes.
pub(super) fn relay(b: &mut Builder, gathers: bool, form: Form) {
    let (levels, root) = (Levels::new(b, Aware::Node), b.shape.node[b.problem.root]);
    let across = if gathers {
        rooted::gather
    } else {
        rooted::scatter
    };
    rooted::relay(b, gathers, &|b, places| {
        if gathers {
            within_node(b, &levels, places, true);
        }
        if let Some(top) = &levels.top {
            by_node(b, places, &|b, parts| across(b, top, form, root, parts));
        }
        if !gathers {
            within_node(b, &levels, places, false);
        }
    });
}

pub(super) fn allgather(b: &mut Builder, across: allgather::Method) {
    let levels = Levels::new(b, Aware::Node);
    allgather::in_windows(b, &|b, places| {
        within_node(b, &levels, places, true);
        if let Some(top) = &levels.top {
            by_node(b, places, &|b, parts| across(b, top, parts));
        }
        // Only lengths are common knowledge, not offsets: so small blocks go down packed, and
        // large ones one by one.
        let total: usize = places.iter().map(|place| place.len).sum();
        if total > places.len() * b.shape.slot[0] {
            return places.iter().for_each(|&place| levels.bcast(b, place));
        }
        let runs = coalesce(places);
        let packed = if let [run] = runs[..] {
            run
        } else {
            b.scratch(total)
        };
        let pairs = runs.iter().scan(0, |at, &run| {
            *at += run.len;
            Some((run, packed.part(*at - run.len, run.len)))
        });
        pairs
            .clone()
            .filter(|_| levels.top.is_some())
            .for_each(|(run, to)| b.copy(to, run));
        levels.bcast(b, packed);
        pairs
            .filter(|_| levels.top.is_none())
            .for_each(|(run, from)| b.copy(run, from));
    });
}
