//! The table that `--accelerate=report` and `=verify` end with.

use std::fmt::Write;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use prun_coll::Kind;

use crate::rules::Why;

/// The ways in which a call is taken. The other routes are the reasons for passing it on.
const TAKEN: [&str; 4] = [
    "taken",
    "taken as a non-blocking call",
    "taken as a persistent call",
    "run both ways, to time them",
];
const ROUTES: usize = TAKEN.len() + Why::WORDS.len();
/// Calls, bytes and nanoseconds.
const FIGURES: usize = 3;
/// The differences that each rank describes.
const MOST_DESCRIBED: i64 = 5;

static TALLY: [[[AtomicI64; FIGURES]; ROUTES]; Kind::COUNT] =
    [const { [const { [const { AtomicI64::new(0) }; FIGURES] }; ROUTES] }; Kind::COUNT];
static DIFFERENCES: AtomicI64 = AtomicI64::new(0);

/// In the order of `TAKEN`.
#[derive(Clone, Copy)]
pub(crate) enum Taken {
    Blocking,
    NonBlocking,
    Persistent,
    Raced,
}

pub(crate) fn count(kind: Kind, route: Result<Taken, Why>, bytes: usize, time: Duration) {
    let route = route.map_or_else(|why| TAKEN.len() + why as usize, |taken| taken as usize);
    let row = &TALLY[kind as usize][route];
    for (sum, figure) in row.iter().zip([1, bytes as i64, time.as_nanos() as i64]) {
        sum.fetch_add(figure, Relaxed);
    }
}

/// Counts a difference, and says whether it is one of the first few.
pub(crate) fn count_difference() -> bool {
    DIFFERENCES.fetch_add(1, Relaxed) < MOST_DESCRIBED
}

/// This rank's figures, to be summed over the job.
pub(crate) fn figures() -> Vec<i64> {
    let all = TALLY.as_flattened().as_flattened().iter();
    all.chain([&DIFFERENCES])
        .map(|it| it.load(Relaxed))
        .collect()
}

/// To three digits or so, in the largest unit that fits.
fn scaled(mut value: f64, step: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value >= step && unit + 1 < units.len() {
        (value, unit) = (value / step, unit + 1);
    }
    let decimals = usize::from(unit > 0 && value < 99.95);
    format!("{value:.decimals$} {}", units[unit])
}

pub(crate) fn duration(time: Duration) -> String {
    scaled(time.as_nanos() as f64, 1000.0, &["ns", "us", "ms", "s"])
}

/// The table for the `sums` of all ranks' figures.
pub(crate) fn table(sums: &[i64], ranks: usize, verified: bool) -> String {
    let (rows, differences) = sums.as_chunks::<FIGURES>();
    let plural = if ranks == 1 { "" } else { "s" };
    let mut text = format!("MPI's collectives, summed over {ranks} rank{plural}");
    let mut line = |[name, calls, bytes, time, route]: [&str; 5]| {
        let _ = write!(
            text,
            "\n  {name:<20} {calls:>10} {bytes:>10} {time:>9}  {route}"
        );
    };
    line(["collective", "calls", "bytes", "time", "route"]);
    let mut taken = 0;
    for (kind, routes) in Kind::all().zip(rows.chunks(ROUTES)) {
        taken += routes[0][0];
        for (route, &[calls, bytes, time]) in routes.iter().enumerate().filter(|it| it.1[0] > 0) {
            let passed = |why| format!("passed on: {}", Why::WORDS[why]);
            line([
                kind.mpi_name(),
                &calls.to_string(),
                &scaled(
                    bytes as f64,
                    1024.0,
                    &["B", "KiB", "MiB", "GiB", "TiB", "PiB"],
                ),
                &duration(Duration::from_nanos(time as u64)),
                &route
                    .checked_sub(TAKEN.len())
                    .map_or_else(|| TAKEN[route].into(), passed),
            ]);
        }
    }
    if verified {
        let differences = differences[0];
        let _ = write!(
            text,
            "\n  {taken} calls ran both ways, and {differences} differed beyond rounding"
        );
    }
    text
}
