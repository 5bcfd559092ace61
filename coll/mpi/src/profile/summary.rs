//! What the ranks' records say about a job, in a few lines however many ranks it has.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::threads::Threads;
use crate::report::duration;

pub(super) const CALLS_SHOWN: usize = 3;
/// The hosts in one list, the ranges of ranks on one host, and the lines of one kind.
const SHOWN: usize = 4;
/// A rank stands out if its work differs from the median by a twentieth of the run, and by more than
/// the few time slices that any rank may lose.
const SHARE_THAT_MATTERS: u32 = 20;
const TIME_THAT_MATTERS: Duration = Duration::from_millis(20);

/// What one rank has measured between `MPI_Init` and `MPI_Finalize`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Record {
    pub(super) host: String,
    pub(super) elapsed: Duration,
    pub(super) in_mpi: Duration,
    /// The functions that took longest.
    pub(super) calls: Vec<(String, Duration)>,
    pub(super) threads: Threads,
}

impl Record {
    fn work(&self) -> Duration {
        self.elapsed.saturating_sub(self.in_mpi)
    }

    fn percent(&self, time: Duration) -> String {
        let whole = self.elapsed.max(Duration::from_nanos(1));
        format!("{:.0}%", 100.0 * time.div_duration_f64(whole))
    }
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Such as `ranks 0-3,7`, for ranks in rising order.
fn rank_list(ranks: &[usize]) -> String {
    let runs = Vec::from_iter(ranks.chunk_by(|a, b| a + 1 == *b));
    let (shown, rest) = runs.split_at(runs.len().min(SHOWN));
    let run = |run: &&[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    let list = shown.iter().map(run).join(",");
    match (ranks.len(), rest.concat().len()) {
        (1, _) => format!("rank {list}"),
        (_, 0) => format!("ranks {list}"),
        (_, more) => format!("ranks {list} and {more} more"),
    }
}

/// These ranks by host, each host's in rising order, and the hosts in the order of their first.
fn by_host(records: &[Record], ranks: impl Iterator<Item = usize>) -> Vec<(&str, Vec<usize>)> {
    let hosts = ranks.sorted().into_group_map_by(|&it| &*records[it].host);
    Vec::from_iter(hosts.into_iter().sorted_by_key(|(_, ranks)| ranks[0]))
}

/// Such as `ranks 0-3 on n1, rank 9 on n3`.
fn name(records: &[Record], ranks: impl Iterator<Item = usize>) -> String {
    let hosts = by_host(records, ranks);
    let (shown, rest) = hosts.split_at(hosts.len().min(SHOWN));
    let place = |(host, ranks): &(&str, Vec<usize>)| format!("{} on {host}", rank_list(ranks));
    let list = shown.iter().map(place).join(", ");
    match rest.iter().map(|(_, ranks)| ranks.len()).sum() {
        0 => list,
        more => format!(
            "{list}, and {} on {}",
            counted(more, "more rank"),
            counted(rest.len(), "host")
        ),
    }
}

/// A rank that others wait for has no time to wait itself, so it is the one that works longest.
fn stragglers(records: &[Record], elapsed: Duration) -> String {
    let works = Vec::from_iter(records.iter().map(Record::work).sorted());
    let (least, median, most) = (
        works[0],
        works[(works.len() - 1) / 2],
        works[works.len() - 1],
    );
    let matters = (elapsed / SHARE_THAT_MATTERS).max(TIME_THAT_MATTERS);
    let those = |chosen: &dyn Fn(Duration) -> bool| {
        let ranks = records.iter().positions(|it| chosen(it.work()));
        name(records, ranks)
    };
    if most - median >= matters {
        format!(
            "the others waited for {}: {} of work outside MPI, where the median is {}",
            those(&|work| work > (median + most) / 2),
            duration(most),
            duration(median)
        )
    } else if median - least >= matters {
        format!(
            "{} waited for the others: {} of work outside MPI, where the median is {}",
            those(&|work| work < (least + median) / 2),
            duration(least),
            duration(median)
        )
    } else {
        "no rank held the others up: all worked about as long outside MPI".into()
    }
}

/// A line for each group of ranks that had too few cores between them.
fn shared_cores(records: &[Record]) -> Vec<String> {
    let mut lines = Vec::new();
    for (host, ranks) in by_host(records, 0..records.len()) {
        let threads = |rank: usize| &records[rank].threads;
        let mut told = BTreeSet::new();
        // The narrowest bindings come first, since they say most exactly where the trouble is.
        let bindings = ranks.iter().map(|&rank| &threads(rank).cores).unique();
        for cores in bindings.sorted_by_key(|cores| cores.len()) {
            let is_within = |rank: &usize| threads(*rank).cores.is_subset(cores);
            let group = Vec::from_iter(ranks.iter().copied().filter(is_within));
            let busy: usize = group.iter().map(|&rank| threads(rank).busy.max(1)).sum();
            let cpus = group.iter().map(|&rank| threads(rank).cpus).max();
            let is_short = group.len() > cores.len() || Some(busy) > cpus;
            if cores.is_empty() || group.len() < 2 || !is_short {
                continue;
            }
            if group.iter().all(|rank| told.contains(rank)) {
                continue;
            }
            let (list, cores) = (rank_list(&group), counted(cores.len(), "core"));
            lines.push(match busy > group.len() {
                true => format!("{list} on {host} shared {cores}, with {busy} busy threads"),
                false => format!("{list} on {host} shared {cores}"),
            });
            told.extend(group);
        }
    }
    lines
}

/// A line for each number of busy threads that was more than some ranks' own CPUs could run.
fn excess_threads(records: &[Record]) -> Vec<String> {
    let mut kinds = BTreeMap::<_, Vec<_>>::new();
    for (rank, Record { threads, .. }) in records.iter().enumerate() {
        if threads.busy > threads.cpus && threads.cpus > 0 {
            let kind = (threads.busy, threads.cores.len());
            kinds.entry(kind).or_default().push(rank);
        }
    }
    let line = |((busy, cores), ranks): ((usize, usize), Vec<usize>)| {
        let each = if ranks.len() > 1 { " each" } else { "" };
        let (ranks, cores) = (name(records, ranks.into_iter()), counted(cores, "core"));
        format!("{ranks} had {busy} busy threads on {cores}{each}")
    };
    kinds.into_iter().rev().map(line).collect()
}

/// The summary of all ranks' records, of which there is at least one.
pub(super) fn describe(records: &[Record]) -> String {
    let elapsed = records
        .iter()
        .map(|it| it.elapsed)
        .max()
        .unwrap_or_default();
    let mut lines = vec![format!(
        "{} on {} ran for {} between MPI_Init and MPI_Finalize",
        counted(records.len(), "rank"),
        counted(records.iter().map(|it| &it.host).unique().count(), "host"),
        duration(elapsed)
    )];
    let order = Vec::from_iter((0..records.len()).sorted_by_key(|&rank| records[rank].in_mpi));
    let rows = [
        ("least", order[0]),
        ("median", order[order.len() / 2]),
        ("most", order[order.len() - 1]),
    ];
    let place = |rank: usize| format!("rank {rank} on {}", records[rank].host);
    let width = rows.map(|(_, rank)| place(rank).len());
    let width = width.into_iter().max().unwrap_or_default();
    for (title, rank) in rows {
        let record = &records[rank];
        let calls = (record.calls.iter()).filter(|(_, time)| *time >= record.elapsed / 100);
        let mut calls = calls.map(|(name, time)| format!("{name} {}", record.percent(*time)));
        let line = format!(
            "{:<19} {:>8} {:>4}  {:<width$}  {}",
            format!("{title} time in MPI"),
            duration(record.in_mpi),
            record.percent(record.in_mpi),
            place(rank),
            calls.join(", ")
        );
        lines.push(line.trim_end().into());
    }
    if records.len() > 1 {
        lines.push(stragglers(records, elapsed));
    }
    for (mut found, remedy) in [
        (
            shared_cores(records),
            "start fewer ranks or threads per node, or see their binding with --report-bindings",
        ),
        (
            excess_threads(records),
            "give ranks more cores with --cpus-per-rank, or lower OMP_NUM_THREADS",
        ),
    ] {
        if found.len() > SHOWN {
            let more = found.split_off(SHOWN).len();
            found.push(format!("and {} like these", counted(more, "more group")));
        }
        let remedy = (!found.is_empty()).then(|| format!("  {remedy}"));
        lines.extend(found.into_iter().chain(remedy));
    }
    lines.join("\n  ")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A run of 100 s with a core for each rank, in which each works for so many seconds.
    fn job(per_host: usize, works: impl IntoIterator<Item = u64>) -> Vec<Record> {
        let record = |(rank, work): (usize, u64)| {
            let in_mpi = Duration::from_secs(100 - work);
            Record {
                host: format!("n{}", rank / per_host),
                elapsed: Duration::from_secs(100),
                in_mpi,
                calls: vec![("MPI_Wait".into(), in_mpi)],
                threads: threads(1, 2, &[(rank % per_host) as u16]),
            }
        };
        works.into_iter().enumerate().map(record).collect()
    }

    fn threads(busy: usize, cpus: usize, cores: &[u16]) -> Threads {
        let cores = cores.iter().copied().collect();
        Threads { busy, cpus, cores }
    }

    fn findings(records: &[Record]) -> Vec<String> {
        let text = describe(records);
        let lines = text.lines().skip(4).filter(|it| !it.starts_with("    "));
        lines.map(|line| line.trim().into()).collect()
    }

    #[test]
    fn the_rank_that_works_longest_is_named() {
        assert_eq!(
            describe(&job(2, [10, 9, 100, 11])),
            "4 ranks on 2 hosts ran for 100 s between MPI_Init and MPI_Finalize
  least time in MPI       0 ns   0%  rank 2 on n1
  median time in MPI    90.0 s  90%  rank 0 on n0  MPI_Wait 90%
  most time in MPI      91.0 s  91%  rank 1 on n0  MPI_Wait 91%
  the others waited for rank 2 on n1: 100 s of work outside MPI, where the median is 10.0 s"
        );
        for (works, start) in [
            (&[10, 100][..], "the others waited for rank 1 on n0:"),
            (&[50, 50, 99, 98], "the others waited for ranks 2-3 on n1:"),
            (&[1, 99, 98, 97], "rank 0 on n0 waited for the others:"),
            (&[60, 62, 61, 63], "no rank held the others up"),
        ] {
            let found = findings(&job(2, works.iter().copied()));
            assert!(found.len() == 1 && found[0].starts_with(start), "{found:?}");
        }
        assert!(findings(&job(1, [50])).is_empty());
    }

    #[test]
    fn shared_cores_and_excess_threads_are_told_apart() {
        let found = |all: &[Threads]| {
            let mut records = job(all.len(), all.iter().map(|_| 50));
            for (record, threads) in records.iter_mut().zip(all) {
                record.threads = threads.clone();
            }
            findings(&records).split_off(1)
        };
        let (own, both) = (|core| threads(1, 1, &[core]), threads(1, 2, &[0, 1]));
        assert!(found(&[own(0), own(1)]).is_empty());
        assert!(found(&[both.clone(), both.clone()]).is_empty());
        // Two threads on the two hardware threads of a core are as their user meant them.
        assert!(found(&[threads(2, 2, &[0]), threads(2, 2, &[1])]).is_empty());
        assert_eq!(
            found(&[own(0), own(1), own(0)]),
            ["ranks 0,2 on n0 shared 1 core"]
        );
        assert_eq!(
            found(&[own(0), own(1), both]),
            ["ranks 0-2 on n0 shared 2 cores"]
        );
        assert_eq!(
            found(&[threads(2, 2, &[0, 1]), threads(2, 2, &[0, 1])]),
            ["ranks 0-1 on n0 shared 2 cores, with 4 busy threads"]
        );
        assert_eq!(
            found(&[own(0), threads(8, 1, &[1])]),
            ["rank 1 on n0 had 8 busy threads on 1 core"]
        );
    }

    #[test]
    fn a_large_job_gets_a_short_summary() {
        let mut records = job(128, (0..12_800).map(|rank| [90, 40, 40, 40][rank % 4]));
        for (rank, record) in records.iter_mut().enumerate() {
            record.threads = threads(2 + rank % 9, 1, &[(rank % 64) as u16]);
        }
        let text = describe(&records);
        assert!(
            text.contains(
                "ranks 384,388,392,396 and 28 more on n3, and 3072 more ranks on 96 hosts"
            ),
            "{text}"
        );
        assert!(text.lines().count() <= 17, "{text}");
    }
}
