//! Sums a vector over all ranks, with no MPI: `prun -n 4 target/release/examples/allreduce`.

use std::time::Instant;

use prun_coll::{Op, Team};

const COUNT: usize = 1024;
const CALLS: u32 = 100;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let team = Team::world()?;
    let (rank, size) = (team.rank(), team.size());

    let mine: Vec<f64> = (0..COUNT).map(|i| (i + rank) as f64).collect();
    let mut sums = vec![0.0; COUNT];

    team.barrier()?;
    let start = Instant::now();
    for _ in 0..CALLS {
        team.allreduce(&mine, &mut sums, Op::Sum)?;
    }
    let each = start.elapsed() / CALLS;

    let expected = |i| (i * size + size * (size - 1) / 2) as f64;
    if let Some(i) = (0..COUNT).find(|&i| sums[i] != expected(i)) {
        return Err(format!("rank {rank}: sum {i} is {}, not {}", sums[i], expected(i)).into());
    }

    // Rank 0 speaks only once every rank has checked its copy.
    team.barrier()?;
    if rank == 0 {
        let ranks = if size == 1 { "rank" } else { "ranks" };
        println!(
            "Hello from {size} {ranks}: all {COUNT} sums are right, in {each:.1?} an allreduce."
        );
    }
    Ok(())
}
