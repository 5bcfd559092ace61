//! Solves Poisson's equation on a square by conjugate gradients, with no MPI:
//! `prun -n 4 target/release/examples/conjugate_gradients [POINTS_A_SIDE]`.
//!
//! Each rank holds a band of rows. A step swaps edge rows with the neighbours by tagged messages,
//! and takes two dot products by allreduce.

use std::error::Error;
use std::time::Instant;

use prun_coll::{Op, Team};
use prun_transport::Pattern;

const TOLERANCE: f64 = 1e-10;
const HALO_TAG: u64 = 1;

/// This rank's rows of an `n` by `n` grid. Beyond the grid's edges all values are zero.
struct Band<'a> {
    team: &'a Team,
    n: usize,
    first_row: usize,
    rows: usize,
}

impl<'a> Band<'a> {
    fn new(team: &'a Team, n: usize) -> Self {
        let start = |rank: usize| rank * n / team.size();
        let first_row = start(team.rank());
        Self {
            team,
            n,
            first_row,
            rows: start(team.rank() + 1) - first_row,
        }
    }

    /// The values of `f(x, y)` on this band.
    fn sample(&self, f: impl Fn(f64, f64) -> f64) -> Vec<f64> {
        let at = |index: usize| (index + 1) as f64 / (self.n + 1) as f64;
        (0..self.rows * self.n)
            .map(|i| f(at(i % self.n), at(self.first_row + i / self.n)))
            .collect()
    }

    /// The rows just above and just below this band.
    fn halo(&self, v: &[f64]) -> prun_transport::Result<[Vec<f64>; 2]> {
        let rank = self.team.rank();
        let neighbours = [
            rank.checked_sub(1),
            Some(rank + 1).filter(|&r| r < self.team.size()),
        ];
        let bytes = |row: &[f64]| row.iter().flat_map(|x| x.to_ne_bytes()).collect::<Vec<_>>();
        let edges = [bytes(&v[..self.n]), bytes(&v[v.len() - self.n..])];
        let mut halo = [vec![0; 8 * self.n], vec![0; 8 * self.n]];
        self.team.worker().scope(|scope| {
            for ((neighbour, edge), row) in neighbours.into_iter().zip(&edges).zip(&mut halo) {
                if let Some(neighbour) = neighbour {
                    scope.recv(Pattern::new(neighbour, HALO_TAG), row)?;
                    scope.send(neighbour, HALO_TAG, edge)?;
                }
            }
            Ok(())
        })?;
        Ok(halo.map(|row| {
            row.as_chunks()
                .0
                .iter()
                .copied()
                .map(f64::from_ne_bytes)
                .collect()
        }))
    }

    /// `out = -h² ∇² v`, by the five-point stencil.
    fn apply(&self, v: &[f64], out: &mut [f64]) -> prun_transport::Result<()> {
        let ([above, below], n) = (self.halo(v)?, self.n);
        for (i, (row, out)) in v.chunks(n).zip(out.chunks_mut(n)).enumerate() {
            let up = if i == 0 {
                &above
            } else {
                &v[(i - 1) * n..][..n]
            };
            let down = if i + 1 == self.rows {
                &below
            } else {
                &v[(i + 1) * n..][..n]
            };
            for j in 0..n {
                let left = if j == 0 { 0.0 } else { row[j - 1] };
                let right = if j + 1 == n { 0.0 } else { row[j + 1] };
                out[j] = 4.0 * row[j] - left - right - up[j] - down[j];
            }
        }
        Ok(())
    }

    /// Every rank gets the same bits, so all leave the loop at the same step.
    fn dot(&self, a: &[f64], b: &[f64]) -> prun_coll::Result<f64> {
        let mut sum = [a.iter().zip(b).map(|(a, b)| a * b).sum()];
        self.team.allreduce_in_place(&mut sum, Op::Sum)?;
        Ok(sum[0])
    }

    /// Gives the solution and the number of steps.
    fn solve(&self, mut residual: Vec<f64>) -> Result<(Vec<f64>, usize), Box<dyn Error>> {
        let (mut x, mut image) = (vec![0.0; residual.len()], vec![0.0; residual.len()]);
        let mut direction = residual.clone();
        let mut norm = self.dot(&residual, &residual)?;
        let goal = norm * TOLERANCE * TOLERANCE;
        for step in 1..=10 * self.n {
            self.apply(&direction, &mut image)?;
            let alpha = norm / self.dot(&direction, &image)?;
            x.iter_mut()
                .zip(&direction)
                .for_each(|(x, d)| *x += alpha * d);
            residual
                .iter_mut()
                .zip(&image)
                .for_each(|(r, a)| *r -= alpha * a);
            let previous = std::mem::replace(&mut norm, self.dot(&residual, &residual)?);
            if norm <= goal {
                return Ok((x, step));
            }
            direction
                .iter_mut()
                .zip(&residual)
                .for_each(|(d, r)| *d = r + norm / previous * *d);
        }
        Err("the solver did not converge".into())
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let team = Team::world()?;
    let n = std::env::args()
        .nth(1)
        .map_or(Ok(256), |text| text.parse::<usize>())
        .unwrap_or(0);
    if !(team.size()..=1 << 16).contains(&n) {
        return Err(format!("give the points a side, from {} to 65536", team.size()).into());
    }
    let band = Band::new(&team, n);

    // The stencil is exact for this solution, so what remains is the solver's own error.
    let exact = band.sample(|x, y| x * (1.0 - x) * y * (1.0 - y));
    let h = 1.0 / (n + 1) as f64;
    let load = band.sample(|x, y| 2.0 * h * h * (x * (1.0 - x) + y * (1.0 - y)));

    let start = Instant::now();
    let (solution, steps) = band.solve(load)?;
    let elapsed = start.elapsed();

    let mut error = [solution
        .iter()
        .zip(&exact)
        .map(|(a, b)| (a - b).abs())
        .fold(0.0, f64::max)];
    team.allreduce_in_place(&mut error, Op::Max)?;
    if error[0] > 1e-8 {
        return Err(format!("the solution is off by {:.1e}", error[0]).into());
    }
    if team.rank() == 0 {
        println!(
            "{n} x {n} points: converged in {steps} steps and {elapsed:.1?}, error {:.1e}",
            error[0]
        );
    }
    Ok(())
}
