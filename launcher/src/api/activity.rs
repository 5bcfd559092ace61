//! What a job's ranks did between two snapshots, and which of them differ from the rest.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt::{self, Display, Formatter};
use std::ops::Range;
use std::time::Duration;

use itertools::Itertools;
use prun_binding::CpuSet;

use super::rank::rank_ranges;
use super::snapshot::{Process, RankView, Snapshot, State};
use crate::text::counted;
use crate::{Exit, RankId};

/// A rank's use of CPU or memory is odd if it is below half the median or above one and a half
/// times it, and differs from it by at least this much.
const LEAST_CPU_DIFFERENCE: f64 = 20.0;
const LEAST_MEMORY_DIFFERENCE: f64 = (32 << 20) as f64;
/// Ranks that share cores never reach that difference. So where the median is at least this, less
/// than a tenth of it is odd too.
const LEAST_BUSY: f64 = 10.0;
/// The kernel counts CPU time in hundredths of a second, which says nothing of a shorter time.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(50);
/// A line of the overview names this many ranges of ranks, and this many hosts.
const MOST_NAMED: usize = 4;

/// Every rank of a job over a short time. `Display` gives an overview of a few lines, however many
/// ranks there are.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Activity {
    /// The odd ones first, by their gravest oddity, and otherwise in order.
    pub ranks: Vec<RankActivity>,
    /// The running ranks' use of CPU, in per cent of one.
    pub cpu_percent: Option<Spread>,
    /// Their resident memory, in bytes.
    pub memory: Option<Spread>,
}

/// One rank over a short time.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RankActivity {
    /// The rank at the end of that time.
    pub rank: RankView,
    /// How much CPU it used, in per cent of one. For a rank that has started meanwhile, this is
    /// the mean since its start.
    pub cpu_percent: Option<f64>,
    /// How it differs from most ranks of its job, the gravest first.
    pub oddities: Vec<Oddity>,
}

/// How a number varies over the ranks.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Spread {
    /// The smallest value.
    pub least: f64,
    /// The middle value, or the larger of the two.
    pub median: f64,
    /// The largest value.
    pub most: f64,
}

/// A way in which a rank differs from most others, the gravest first. `Display` names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Oddity {
    /// It has not started, or its host did not answer. This is odd however many ranks it concerns.
    NoAnswer,
    /// It has ended with a status other than 0. This too is always odd.
    Failed,
    /// A signal or a debugger has stopped it.
    Stopped,
    /// It waits inside the kernel, as a rule for a file system.
    Blocked,
    /// Other ranks wait for it in a fence.
    MissingFromFence,
    /// It has ended well.
    Ended,
    /// It still runs, and most ranks have ended.
    StillRunning,
    /// It uses much less CPU than the median rank.
    LowCpu,
    /// It uses much more.
    HighCpu,
    /// It holds much more memory than the median rank.
    HighMemory,
    /// It holds much less.
    LowMemory,
    /// More ranks of its host are confined to its set of CPUs than there are CPUs in the set.
    SharedCpus,
    /// It may use another number of CPUs than most ranks.
    OtherBinding,
}

impl Display for Oddity {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::NoAnswer => "no answer",
            Self::Failed => "failed",
            Self::Stopped => "stopped",
            Self::Blocked => "blocked",
            Self::MissingFromFence => "missing from fence",
            Self::Ended => "ended",
            Self::StillRunning => "still running",
            Self::LowCpu => "low CPU",
            Self::HighCpu => "high CPU",
            Self::HighMemory => "high memory",
            Self::LowMemory => "low memory",
            Self::SharedCpus => "shared CPUs",
            Self::OtherBinding => "other binding",
        })
    }
}

impl Spread {
    fn of(ranks: &[RankActivity], value: fn(&RankActivity) -> Option<f64>) -> Option<Self> {
        let mut values: Vec<_> = ranks.iter().filter_map(value).collect();
        values.sort_unstable_by(f64::total_cmp);
        Some(Self {
            least: *values.first()?,
            median: values[values.len() / 2],
            most: *values.last()?,
        })
    }
}

impl RankActivity {
    fn memory(&self) -> Option<f64> {
        Some(self.rank.process.as_ref()?.memory as f64)
    }
}

impl Activity {
    /// Compares two snapshots of one job. With an empty `earlier`, each rank's use of CPU is the
    /// mean since its start.
    pub fn between(earlier: &Snapshot, later: &Snapshot) -> Self {
        let describe = |rank: &RankView| {
            let index = earlier.ranks.binary_search_by_key(&rank.id, |it| it.id);
            let before = index.ok().and_then(|it| earlier.ranks[it].process.as_ref());
            RankActivity {
                rank: rank.clone(),
                cpu_percent: (rank.process.as_ref()).and_then(|now| cpu_percent(before, now)),
                oddities: Vec::new(),
            }
        };
        let mut ranks: Vec<_> = later.ranks.iter().map(describe).collect();
        let missing = later.missing_from_fence();
        // Spawned jobs run other programs, and so are compared only within themselves.
        for job in ranks.chunk_by_mut(|a, b| a.rank.id.job == b.rank.id.job) {
            mark_states(job, &missing);
            mark_usage(job);
            mark_bindings(job);
            job.iter_mut().for_each(|it| it.oddities.sort_unstable());
        }
        ranks.sort_by_key(|it| (it.oddities.is_empty(), it.oddities.first().copied()));
        Self {
            cpu_percent: Spread::of(&ranks, |it| it.cpu_percent),
            memory: Spread::of(&ranks, RankActivity::memory),
            ranks,
        }
    }
}

/// Both times are read on the rank's host, so a late answer does not change the result.
fn cpu_percent(before: Option<&Process>, now: &Process) -> Option<f64> {
    let (used, age) = before.map_or_else(Default::default, |it| (it.cpu_time, it.age));
    let interval = now
        .age
        .checked_sub(age)
        .filter(|it| *it >= SHORTEST_INTERVAL)?;
    Some(100.0 * now.cpu_time.saturating_sub(used).as_secs_f64() / interval.as_secs_f64())
}

fn mark(ranks: &mut [RankActivity], oddity: Oddity, applies: impl Fn(&RankActivity) -> bool) {
    for rank in ranks.iter_mut().filter(|rank| applies(rank)) {
        rank.oddities.push(oddity);
    }
}

/// Marks the ranks to which the oddity applies, unless they are the majority.
fn mark_minority(
    ranks: &mut [RankActivity],
    oddity: Oddity,
    applies: impl Fn(&RankActivity) -> bool,
) {
    if 2 * ranks.iter().filter(|rank| applies(rank)).count() <= ranks.len() {
        mark(ranks, oddity, applies);
    }
}

fn mark_states(ranks: &mut [RankActivity], missing_from_fence: &[RankId]) {
    let state = |it: &RankActivity| Some(it.rank.process.as_ref()?.state);
    let has_ended = |it: &RankActivity| it.rank.exit.is_some();
    let has_succeeded = |it: &RankActivity| it.rank.exit == Some(Exit::Code(0));
    mark(ranks, Oddity::NoAnswer, |it| {
        !has_ended(it) && state(it).is_none()
    });
    mark(ranks, Oddity::Failed, |it| {
        has_ended(it) && !has_succeeded(it)
    });
    mark_minority(ranks, Oddity::Stopped, |it| {
        matches!(state(it), Some(State::Stopped | State::Traced))
    });
    mark_minority(ranks, Oddity::Blocked, |it| {
        state(it) == Some(State::Blocked)
    });
    mark_minority(ranks, Oddity::MissingFromFence, |it| {
        state(it).is_some() && missing_from_fence.binary_search(&it.rank.id).is_ok()
    });
    match 2 * ranks.iter().filter(|it| has_ended(it)).count() > ranks.len() {
        true => mark(ranks, Oddity::StillRunning, |it| state(it).is_some()),
        false => mark(ranks, Oddity::Ended, has_succeeded),
    }
}

fn mark_usage(ranks: &mut [RankActivity]) {
    let mut mark_outside = |value: fn(&RankActivity) -> Option<f64>,
                            usual: fn(f64) -> Range<f64>,
                            [low, high]: [Oddity; 2]| {
        if let Some(usual) = Spread::of(ranks, value).map(|it| usual(it.median)) {
            mark(ranks, low, |it| {
                value(it).is_some_and(|it| it < usual.start)
            });
            mark(ranks, high, |it| value(it).is_some_and(|it| it > usual.end));
        }
    };
    let cpu = [Oddity::LowCpu, Oddity::HighCpu];
    mark_outside(|it| it.cpu_percent, usual_cpu, cpu);
    let memory = [Oddity::LowMemory, Oddity::HighMemory];
    let usual_memory = |median| around(median, LEAST_MEMORY_DIFFERENCE);
    mark_outside(RankActivity::memory, usual_memory, memory);
}

fn around(median: f64, least_difference: f64) -> Range<f64> {
    let margin = least_difference.max(median / 2.0);
    median - margin..median + margin
}

fn usual_cpu(median: f64) -> Range<f64> {
    let usual = around(median, LEAST_CPU_DIFFERENCE);
    match median >= LEAST_BUSY {
        true => usual.start.max(median / 10.0)..usual.end,
        false => usual,
    }
}

fn mark_bindings(ranks: &mut [RankActivity]) {
    fn place(it: &RankActivity) -> Option<(&str, &str)> {
        Some((&it.rank.host, &it.rank.process.as_ref()?.cpus))
    }
    let sharers = ranks.iter().filter_map(place).counts();
    let lists = sharers.keys().map(|&(_, cpus)| cpus).unique();
    let width = |cpus: &str| cpus.parse().map_or(0, |set: CpuSet| set.len());
    let widths: HashMap<_, _> = lists.map(|cpus| (cpus, width(cpus))).collect();
    // Each running rank has this many CPUs, which it has in common with this many ranks.
    let counts = |it: &RankActivity| {
        let place = place(it)?;
        Some((it.rank.id, (widths[place.1], sharers[&place])))
    };
    let counts: HashMap<_, _> = ranks.iter().filter_map(counts).collect();
    let mut frequencies = counts.values().counts_by(|&(cpus, _)| cpus).into_iter();
    let usual = frequencies.find(|&(_, frequency)| 2 * frequency > counts.len());
    let is_shared = |&(cpus, sharers): &(usize, usize)| sharers > cpus;
    if 2 * counts.values().filter(|it| is_shared(it)).count() <= counts.len() {
        mark(ranks, Oddity::SharedCpus, |it| {
            counts.get(&it.rank.id).is_some_and(is_shared)
        });
    }
    if let Some((usual, _)) = usual {
        mark(ranks, Oddity::OtherBinding, |it| {
            counts
                .get(&it.rank.id)
                .is_some_and(|&(cpus, _)| cpus != usual)
        });
    }
}

impl Display for Activity {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (mut states, mut odd) = (BTreeMap::<_, usize>::new(), BTreeMap::<_, Vec<_>>::new());
        for RankActivity { rank, oddities, .. } in &self.ranks {
            *states.entry(rank.state_name()).or_default() += 1;
            (oddities.iter()).for_each(|oddity| odd.entry(oddity).or_default().push(rank));
        }
        let states = states
            .iter()
            .sorted_by_key(|&(_, count)| std::cmp::Reverse(count));
        let states = states
            .map(|(state, count)| format!("{count} {state}"))
            .join(", ");
        writeln!(f, "ranks:  {states}")?;
        if let Some(Spread {
            least,
            median,
            most,
        }) = self.cpu_percent
        {
            writeln!(
                f,
                "CPU:    least {least:.0}%, median {median:.0}%, most {most:.0}%"
            )?;
        }
        if let Some(Spread {
            least,
            median,
            most,
        }) = self.memory
        {
            let [least, median, most] = [least, median, most].map(|it| it / f64::from(1 << 20));
            writeln!(
                f,
                "memory: least {least:.1} MiB, median {median:.1} MiB, most {most:.1} MiB"
            )?;
        }
        for (oddity, ranks) in odd {
            let hosts = BTreeSet::from_iter(ranks.iter().map(|rank| &*rank.host));
            let hosts = match hosts.len() {
                ..=MOST_NAMED => hosts.iter().join(", "),
                count => counted(count, "host"),
            };
            let ids = Vec::from_iter(ranks.iter().map(|rank| rank.id).sorted());
            let ranges = rank_ranges(&ids);
            let ranges = match ranges.match_indices(',').nth(MOST_NAMED - 1) {
                Some((end, _)) => format!("{},...", &ranges[..end]),
                None => ranges,
            };
            writeln!(
                f,
                "{oddity}: {} on {hosts}: {ranges}",
                counted(ids.len(), "rank")
            )?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;
