//! The text of `prunctl top`.

use std::cmp::Reverse;

use prun::inspect::RankActivity;

use super::Sample;
use crate::columns::align_numbers;
use crate::jobs::summary_line;

const HEADING: [&str; 9] = [
    "RANK", "HOST", "PID", "CPU", "MEMORY", "THREADS", "BINDING", "STATE", "ODD",
];
const NUMBERS: [usize; 5] = [0, 2, 3, 4, 5];
/// A longer list of CPUs is cut, so that one rank does not push the last columns off the screen.
const WIDEST_BINDING: usize = 24;

/// Which ranks come first.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Order {
    Odd,
    Rank,
    Cpu,
    Memory,
}

impl Order {
    pub(super) const ALL: [Self; 4] = [Self::Odd, Self::Rank, Self::Cpu, Self::Memory];

    /// In the live view, its first letter chooses it.
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Odd => "odd",
            Self::Rank => "rank",
            Self::Cpu => "cpu",
            Self::Memory => "memory",
        }
    }

    pub(super) fn apply(self, ranks: &mut [RankActivity]) {
        let weight = |it: &RankActivity| match self {
            Self::Odd => it.oddities.first().map(|&first| u64::MAX - first as u64),
            Self::Rank => None,
            Self::Cpu => it.cpu_percent.map(|percent| percent.round() as u64),
            Self::Memory => it.rank.process.as_ref().map(|process| process.memory),
        };
        ranks.sort_by_key(|it| (Reverse(weight(it)), it.rank.id));
    }
}

/// The lines above the table, and the empty one that follows them.
pub(super) fn overview(id: &str, sample: &Sample) -> String {
    let headline = format!("job {id}: {}\n", summary_line(&sample.summary));
    match sample.activity.ranks.is_empty() {
        true => headline + "\n",
        false => format!("{headline}{}\n", sample.activity),
    }
}

/// The heading, and at most `count` ranks from the one at `first` on.
pub(super) fn rows(sample: &Sample, first: usize, count: usize) -> String {
    let ranks = sample.activity.ranks.iter().skip(first).take(count);
    let rows = [HEADING.map(String::from)]
        .into_iter()
        .chain(ranks.map(row));
    align_numbers("", rows, &NUMBERS)
}

fn row(activity: &RankActivity) -> [String; 9] {
    let (rank, process) = (&activity.rank, activity.rank.process.as_ref());
    let binding = |cpus: &String| match cpus.len() {
        ..=WIDEST_BINDING => cpus.clone(),
        _ => format!("{cpus:.*}...", WIDEST_BINDING - 3),
    };
    let cells = [
        Some(rank.id.to_string()),
        Some(rank.host.clone()),
        process.map(|it| it.pid.to_string()),
        activity.cpu_percent.map(|percent| format!("{percent:.0}%")),
        process.map(|it| format!("{:.1} MiB", it.memory as f64 / f64::from(1 << 20))),
        process.map(|it| it.threads.to_string()),
        process.map(|it| binding(&it.cpus)),
        Some(
            rank.exit
                .map_or(rank.state_name().into(), |it| it.to_string()),
        ),
        Some(Vec::from_iter(activity.oddities.iter().map(ToString::to_string)).join(", ")),
    ];
    cells.map(|cell| cell.unwrap_or("-".into()))
}
