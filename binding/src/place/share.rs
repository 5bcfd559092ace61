//! Bindings that follow from a rank's position on its host, once the host's ranks are counted.

use std::cmp::Reverse;

use super::shape::hull;
use crate::plan::rules::Grain;
use crate::topology::Span;
use crate::{Level, Topology};

/// Cuts objects into contiguous, near-equal parts, the larger ones first.
fn cut(objects: &[Span], parts: usize) -> impl Iterator<Item = Span> + '_ {
    let (size, larger) = (objects.len() / parts, objects.len() % parts);
    let edge = move |part: usize| part * size + part.min(larger);
    (0..parts).filter_map(move |part| hull(&objects[edge(part)..edge(part + 1)]))
}

/// Shares out all of a host's CPUs among `ranks`, which must not outnumber them.
pub(super) fn shares(topology: &Topology, cpu: Level, ranks: usize) -> Vec<Span> {
    let nodes = topology.objects(Level::Numa);
    if ranks < nodes.len() {
        return cut(nodes, ranks).collect();
    }
    // Cores stay whole for as long as there is one for each rank.
    let unit = if ranks <= topology.count(Level::Core) {
        Level::Core
    } else {
        cpu
    };
    let units = topology.objects(unit);
    let within: Vec<_> = nodes
        .iter()
        .map(|&node| &units[topology.within(unit, node)])
        .collect();
    let total: usize = within.iter().map(|units| units.len()).sum();

    // By largest remainder, and among equals the earlier node.
    let mut dealt: Vec<usize> = within
        .iter()
        .map(|units| units.len() * ranks / total)
        .collect();
    let mut order: Vec<usize> = (0..nodes.len()).collect();
    order.sort_by_key(|&node| Reverse(within[node].len() * ranks % total));
    let spare = ranks - dealt.iter().sum::<usize>();
    order[..spare].iter().for_each(|&node| dealt[node] += 1);

    let parts = within.iter().zip(dealt).filter(|(_, ranks)| *ranks > 0);
    let mut shares: Vec<Span> = parts.flat_map(|(units, ranks)| cut(units, ranks)).collect();
    // A node too small for a rank of its own goes to its neighbour.
    let mut next = topology.whole().end;
    for share in shares.iter_mut().rev() {
        share.end = std::mem::replace(&mut next, share.start);
    }
    shares[0].start = 0;
    shares
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// The objects that hydra binds a local rank to.
///
/// It goes round groups of `map` objects, which wrap at the end of the host. On each return to a
/// group it moves on to the next `bind` objects there.
pub(super) fn hydra_seat(
    topology: &Topology,
    map: Grain,
    bind: Grain,
    local_rank: usize,
) -> Vec<Span> {
    let (domains, objects) = (topology.objects(map.level), topology.objects(bind.level));
    if domains.is_empty() || objects.is_empty() {
        return Vec::new();
    }
    let (map_group, bind_group) = (map.group.min(domains.len()), bind.group.min(objects.len()));
    let groups = domains.len() / gcd(domains.len(), map_group);
    let (lap, group) = (local_rank / groups, local_rank % groups);
    let members = (0..map_group).map(|at| domains[(group * map_group + at) % domains.len()]);
    let mut inside: Vec<usize> = members
        .flat_map(|span| topology.within(bind.level, span))
        .collect();
    inside.dedup();
    let first = inside
        .get(lap * bind_group % inside.len().max(1))
        .copied()
        .unwrap_or(0);
    (first..first + bind_group)
        .map(|at| objects[at % objects.len()])
        .collect()
}
