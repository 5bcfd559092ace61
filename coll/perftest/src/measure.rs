//! Timing in batches. A batch takes as long as its slowest rank.

use std::time::Instant;

use prun_coll::{Op, Team};

use crate::Result;

const BATCHES: usize = 11;
const BATCH_SECONDS: f64 = 0.008;

/// What is timed.
pub(crate) trait Workload {
    /// Makes so many calls.
    fn repeat(&mut self, calls: usize) -> Result<()>;

    /// Runs after each batch, untimed: the place to check results and to write fresh data.
    fn between(&mut self) -> Result<()> {
        Ok(())
    }
}

/// Microseconds a call in each batch, least first.
pub(crate) struct Timing {
    pub(crate) batches: Vec<f64>,
    pub(crate) iterations: usize,
}

impl Timing {
    pub(crate) fn new(mut batches: Vec<f64>, iterations: usize) -> Self {
        batches.sort_by(f64::total_cmp);
        Self {
            batches,
            iterations,
        }
    }

    pub(crate) fn median(&self) -> f64 {
        self.batches[self.batches.len() / 2]
    }
}

/// Microseconds a call, the same on all ranks.
pub(crate) fn batch(team: &Team, work: &mut dyn Workload, calls: usize) -> Result<f64> {
    team.barrier()?;
    let start = Instant::now();
    work.repeat(calls)?;
    let mut slowest = [start.elapsed().as_secs_f64() * 1e6 / calls as f64];
    team.allreduce_in_place(&mut slowest, Op::Max)?;
    work.between()?;
    Ok(slowest[0])
}

/// Warms up, and gives the number of calls that take about `seconds`.
pub(crate) fn calibrate(team: &Team, work: &mut dyn Workload, seconds: f64) -> Result<usize> {
    batch(team, work, 1)?;
    let mut calls = 1;
    loop {
        let fitting = (seconds * 1e6 / batch(team, work, calls)?).clamp(1.0, 1e7) as usize;
        if fitting <= 4 * calls {
            return Ok(fitting);
        }
        calls *= 4;
    }
}

/// Times `iterations` calls, or as many as fit the usual time.
pub(crate) fn time(
    team: &Team,
    work: &mut dyn Workload,
    iterations: Option<usize>,
) -> Result<Timing> {
    let iterations = match iterations {
        Some(count) => batch(team, work, count.div_ceil(BATCHES)).map(|_| count)?,
        None => calibrate(team, work, BATCH_SECONDS)? * BATCHES,
    };
    let shares = (0..BATCHES)
        .map(|i| (iterations + i) / BATCHES)
        .filter(|&calls| calls > 0);
    Ok(Timing::new(
        shares
            .map(|calls| batch(team, work, calls))
            .collect::<Result<_>>()?,
        iterations,
    ))
}

/// `len` elements, or an error rather than an abort if there is no room.
pub(crate) fn buffer<T: Clone>(len: usize, value: T) -> Result<Vec<T>> {
    let mut buffer = Vec::new();
    let refused = |_| {
        format!(
            "there is no memory for {} bytes; try a smaller -s",
            len.saturating_mul(size_of::<T>())
        )
    };
    buffer.try_reserve_exact(len).map_err(refused)?;
    buffer.resize(len, value);
    Ok(buffer)
}
