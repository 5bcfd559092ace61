//! The built-in choices, by size, the team's shape and the way that its ranks are joined.

use crate::Kind;
use crate::plan::catalog::{self, Algorithm, RADIX};
use crate::plan::{Problem, Shape};

const K: usize = 1 << 10;

/// The first algorithm that can run the call, of those for its shape and then those for any team.
pub(super) fn choose(problem: &Problem, shape: &Shape) -> (&'static Algorithm, usize) {
    let (kind, bytes) = (problem.kind, problem.size());
    let fitted = match shape.nodes {
        1 if shape.crowded => on_shared_cores(kind, bytes, shape.size()),
        1 if shape.size() == 2 && single_copy_pays(kind, bytes) => &[],
        1 => on_one_node(kind, bytes, shape.size()),
        nodes if nodes < shape.size() => across_nodes(kind, bytes, shape),
        _ => &[],
    };
    let names = fitted.iter().chain(by_message(kind, bytes, shape));
    let mut usable = names
        .filter(|&&name| name != "shm-slices" || slices_stay_brief(kind, bytes, shape.size()))
        .filter_map(|name| catalog::find(kind, name))
        .filter(|a| a.obstacle(problem, shape).is_none());
    let algorithm = usable
        .next()
        .expect("each list by message ends with one that always applies");
    (
        algorithm,
        if algorithm.name == "windowed" {
            16
        } else {
            RADIX
        },
    )
}

/// `shm-slices` takes several steps for each rank and each slot's worth of the vector. With many
/// ranks and long data, its plan would outgrow the data.
fn slices_stay_brief(kind: Kind, bytes: usize, ranks: usize) -> bool {
    let blocks = match kind {
        Kind::ReduceScatter | Kind::ReduceScatterv => ranks,
        _ => 1,
    };
    ranks <= 8 || bytes.saturating_mul(blocks * ranks) <= 256 * K * K
}

/// Between two ranks the transport can move a message with one copy, where slots need two. That
/// pays where the sender would otherwise be idle, or has a copy of its own to make meanwhile.
fn single_copy_pays(kind: Kind, bytes: usize) -> bool {
    match kind {
        Kind::Bcast => (128 * K..=4096 * K).contains(&bytes),
        Kind::Scatter => (256 * K..=2048 * K).contains(&bytes),
        _ => false,
    }
}

fn on_one_node(kind: Kind, bytes: usize, ranks: usize) -> &'static [&'static str] {
    use Kind::*;
    match kind {
        Barrier if ranks <= 16 => &["shm-flat"],
        Barrier => &["shm-grouped"],
        Allreduce if ranks == 2 && bytes <= 32 * K => &["shm-flat"],
        Allreduce | Reduce if bytes * (ranks - 1) <= 4 * K && ranks <= 16 => &["shm-flat"],
        Allreduce if bytes <= K => &["shm-grouped"],
        Reduce if bytes <= K => &["shm-flat"],
        // A ring takes a step for each rank, which pays once slices fill their slots.
        Allreduce | Reduce if ranks == 2 || bytes >= 8 * K * ranks => &["shm-ring", "shm-slices"],
        ReduceScatter | ReduceScatterv if ranks == 2 || bytes >= 8 * K => {
            &["shm-ring", "shm-slices"]
        }
        Allreduce | Reduce | ReduceScatter | ReduceScatterv => &["shm-slices"],
        Alltoall if bytes * (ranks - 1) <= 32 * K || ranks <= 4 => &["shm-flat"],
        Alltoall => &["shm-pairwise"],
        Scan | Exscan if bytes * ranks <= 64 * K || ranks <= 4 => &["shm-flat"],
        Bcast | Gather | Scatter | Allgather | Allgatherv => &["shm"],
        _ => &[],
    }
}

/// Ranks take turns, so what counts is the work of all and the number of turns.
fn on_shared_cores(kind: Kind, bytes: usize, ranks: usize) -> &'static [&'static str] {
    use Kind::*;
    match kind {
        Barrier => &["shm-flat"],
        Allreduce if bytes * ranks <= 32 * K => &["shm-flat"],
        Reduce if bytes * ranks <= 256 * K => &["shm-flat"],
        Allreduce | Reduce if bytes < 96 * K => &["shm-slices"],
        ReduceScatter | ReduceScatterv if bytes * ranks < 256 * K => &["shm-slices"],
        Allreduce | Reduce | ReduceScatter | ReduceScatterv => &["shm-chain", "shm-slices"],
        // Slots would take a turn of every rank for each few pieces; a message can be read at once.
        Alltoall if bytes >= 512 * K => &["windowed", "shm-pairwise"],
        _ => on_one_node(kind, bytes, ranks),
    }
}

fn across_nodes(kind: Kind, bytes: usize, shape: &Shape) -> &'static [&'static str] {
    use Kind::*;
    let total = bytes.saturating_mul(shape.size());
    match kind {
        Barrier => &["node-doubling"],
        Bcast if bytes < 256 * K || shape.nodes == 2 => &["node-knomial"],
        Bcast => &["node-scatter-ring"],
        Reduce if bytes < 256 * K || shape.nodes <= 4 => &["node-knomial"],
        Allreduce if bytes <= 16 * K => &["node-doubling"],
        // Where ranks share cores, the further turns of lanes pay only for very long data.
        Allreduce if bytes < 1024 * K || shape.crowded && bytes < 8192 * K => {
            &["node-rabenseifner"]
        }
        Allreduce => &["node-lanes", "node-rabenseifner"],
        Gather | Scatter if bytes <= 8 * K => &["node-knomial"],
        Allgather | Allgatherv if total <= 256 * K => &["node-bruck"],
        Allgather | Allgatherv => &["node-ring"],
        ReduceScatter | ReduceScatterv if total <= 32 * K => &["node-doubling"],
        _ => &[],
    }
}

fn by_message(kind: Kind, bytes: usize, shape: &Shape) -> &'static [&'static str] {
    use Kind::*;
    let (ranks, total) = (shape.size(), bytes.saturating_mul(shape.size()));
    // A message costs more between nodes, so it takes more bytes before splitting one pays.
    let short = if shape.nodes > 1 { 16 * K } else { 4 * K };
    let ring_pays = |bytes| !ranks.is_power_of_two() && bytes >= 16 * short * ranks;
    match kind {
        Barrier => &["bruck"],
        Bcast if bytes < 16 * short || ranks <= 2 => &["knomial"],
        Bcast if bytes >= 1024 * K * ranks => &["pipeline"],
        Bcast if ranks.is_power_of_two() => &["scatter-allgather"],
        Bcast => &["scatter-ring"],
        Reduce if bytes <= 4 * short => &["knomial", "binomial"],
        Reduce => &["rabenseifner"],
        Allreduce if bytes <= short => &["recursive-doubling"],
        Allreduce if ring_pays(bytes) => &["ring", "rabenseifner"],
        Allreduce => &["rabenseifner"],
        Gather | Scatter if bytes <= K && ranks > 8 => &["knomial"],
        Gatherv | Scatterv if ranks > 256 => &["node-knomial"],
        Gather | Scatter | Gatherv | Scatterv => &["linear"],
        Allgather | Allgatherv if total <= 16 * short && ranks.is_power_of_two() => {
            &["recursive-doubling"]
        }
        Allgather | Allgatherv if total <= 16 * short => &["bruck"],
        Allgather | Allgatherv if bytes <= short => &["neighbour", "ring"],
        Allgather | Allgatherv => &["ring"],
        Alltoall if bytes <= short / 16 && ranks >= 8 => &["bruck"],
        Alltoall if bytes > 16 * short => &["pairwise"],
        Alltoall | Alltoallv => &["windowed", "pairwise"],
        ReduceScatter | ReduceScatterv if bytes >= 4 * short => &["ring", "recursive-halving"],
        ReduceScatter | ReduceScatterv => &["recursive-halving"],
        Scan | Exscan if bytes >= 64 * K * ranks => &["linear", "recursive-doubling"],
        Scan | Exscan => &["recursive-doubling"],
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::Order;

    #[test]
    fn a_plan_for_many_ranks_is_much_smaller_than_its_data() {
        let (ranks, vector) = (128, 32 << 20);
        let shape = Shape {
            node: vec![0; ranks],
            socket: vec![0; ranks],
            nodes: 1,
            shared: true,
            crowded: false,
            slot: [1024, 32 * K],
            segment: 1 << 20,
        };
        for (kind, bytes) in [
            (Kind::Allreduce, vector),
            (Kind::Reduce, vector),
            (Kind::ReduceScatter, vector / ranks),
        ] {
            for order in [Order::Any, Order::Ranks, Order::Canonical] {
                let problem = Problem {
                    order,
                    ..Problem::plain(kind, bytes)
                };
                let (algorithm, radix) = choose(&problem, &shape);
                let steps = algorithm.plan(&problem, &shape, 0, radix).steps;
                let size = size_of_val(&steps[..]);
                assert!(size < vector / 20, "{kind} by {}: {size}", algorithm.name);
            }
        }
    }

    #[test]
    fn every_call_finds_an_algorithm() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let (size, nodes) = (rng.usize(1..300), rng.usize(1..5));
            let node = Shape::numbered((0..size.min(rng.usize(1..300))).map(|rank| rank % nodes));
            let (nodes, socket) = (nodes.min(node.len()), node.clone());
            let shape = Shape {
                node,
                socket,
                nodes,
                shared: rng.bool(),
                crowded: rng.bool(),
                slot: [1024, 4096],
                segment: 1 << 20,
            };
            let kind = rng.choice(Kind::all().collect::<Vec<_>>()).unwrap();
            let order = rng
                .choice([Order::Any, Order::Ranks, Order::Canonical])
                .unwrap();
            let problem = Problem {
                order,
                element: 1 << rng.u8(..14),
                in_place: rng.bool(),
                ..Problem::plain(kind, 1 << rng.u8(..34))
            };
            assert_eq!(choose(&problem, &shape).0.obstacle(&problem, &shape), None);
        }
    }
}
