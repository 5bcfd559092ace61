//! Shows snapshots and stacks as text.

use std::fmt::{self, Display, Formatter};

use super::rank::rank_ranges;
use super::snapshot::{Frame, Process, RankView, Snapshot, StackGroup, Stacks, State};
use crate::RankId;
use crate::text::{counted, list};

/// A group this small is shown with its ranks' hosts and processes.
const FEW: usize = 4;

impl State {
    fn name(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Sleeping => "sleeping",
            Self::Blocked => "blocked",
            Self::Stopped => "stopped",
            Self::Traced => "traced",
            Self::Ending => "ending",
        }
    }
}

impl Display for State {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl RankView {
    /// Its [`State`] in a word, or else `ended` or `unknown`.
    pub fn state_name(&self) -> &'static str {
        match (&self.process, self.exit) {
            (Some(process), _) => process.state.name(),
            (None, Some(_)) => "ended",
            (None, None) => "unknown",
        }
    }
}

impl Display for Frame {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(&self.function)?;
        self.library
            .iter()
            .try_for_each(|name| write!(f, " in {name}"))?;
        self.source.iter().try_for_each(|at| write!(f, "  {at}"))
    }
}

fn row(rank: &RankView, any_joined: bool) -> [String; 7] {
    let (id, host, none) = (rank.id.to_string(), rank.host.clone(), || "-".to_owned());
    let Some(process) = &rank.process else {
        let state = rank.exit.map_or("unknown".into(), |exit| exit.to_string());
        return [id, host, none(), none(), none(), none(), state];
    };
    let seconds = process.cpu_time.as_secs();
    let (hours, minutes) = (seconds / 3600, seconds / 60 % 60);
    let fence = match process {
        Process { in_fence: true, .. } => ", in a fence",
        Process { joined: false, .. } if any_joined => ", not in MPI",
        _ => "",
    };
    [
        id,
        host,
        process.pid.to_string(),
        process.cpus.clone(),
        format!("{hours}:{minutes:02}:{:02}", seconds % 60),
        format!("{:.1} MiB", process.memory as f64 / f64::from(1 << 20)),
        format!("{}{fence}", process.state),
    ]
}

impl Snapshot {
    /// Who these ranks are: in ranges, or each with its place if they are few.
    fn name(&self, ranks: &[RankId]) -> String {
        let place = |id: &RankId| {
            let index = self.ranks.binary_search_by_key(id, |rank| rank.id).ok()?;
            let rank = &self.ranks[index];
            let host = &rank.host;
            Some(match (&rank.process, rank.exit) {
                (Some(process), _) => format!("{id} on {host} (pid {})", process.pid),
                (None, Some(exit)) => format!("{id} on {host} ({exit})"),
                (None, None) => format!("{id} on {host}"),
            })
        };
        match ranks.len() {
            ..=FEW => list(ranks.iter().filter_map(place)),
            _ => rank_ranges(ranks),
        }
    }

    fn write_fence(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match &self.missing_from_fence()[..] {
            [] => Ok(()),
            missing => {
                let count = counted(missing.len(), "rank");
                writeln!(f, "a fence waits for {count}: {}", self.name(missing))
            }
        }
    }
}

impl Display for Snapshot {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let heading = ["RANK", "HOST", "PID", "CPUS", "CPU TIME", "MEMORY", "STATE"];
        let mut processes = self.ranks.iter().flat_map(|rank| &rank.process);
        let any_joined = processes.any(|it| it.joined);
        let rows: Vec<_> = std::iter::once(heading.map(String::from))
            .chain(self.ranks.iter().map(|rank| row(rank, any_joined)))
            .collect();
        let [a, b, c, d, e, g] = std::array::from_fn(|column| {
            rows.iter().map(|row| row[column].len()).max().unwrap_or(0)
        });
        for [rank, host, pid, cpus, time, memory, state] in &rows {
            writeln!(
                f,
                "{rank:>a$}  {host:b$}  {pid:>c$}  {cpus:d$}  {time:>e$}  {memory:>g$}  {state}"
            )?;
        }
        self.write_fence(f)
    }
}

impl Display for Stacks {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let heading = |ranks: &[RankId]| {
            let count = counted(ranks.len(), "rank");
            format!("{count}: {}", self.snapshot.name(ranks))
        };
        for StackGroup {
            ranks,
            threads,
            note,
        } in &self.groups
        {
            writeln!(f, "{}", heading(ranks))?;
            match threads.as_deref() {
                Err(why) => writeln!(f, "    no stack: {why}")?,
                Ok(threads) => {
                    for (number, frames) in (1..).zip(threads) {
                        if threads.len() > 1 {
                            writeln!(f, "  thread {number}")?;
                        }
                        frames
                            .iter()
                            .try_for_each(|frame| writeln!(f, "    {frame}"))?;
                    }
                }
            }
            note.iter().try_for_each(|it| writeln!(f, "    ({it})"))?;
        }
        for (ended, what) in [
            (true, "ended"),
            (false, "not started, or no answer from the host"),
        ] {
            let all = self.snapshot.ranks.iter();
            let ranks: Vec<_> = all
                .filter(|rank| rank.process.is_none() && rank.exit.is_some() == ended)
                .map(|rank| rank.id)
                .collect();
            if !ranks.is_empty() {
                writeln!(f, "{}\n    {what}", heading(&ranks))?;
            }
        }
        self.snapshot.write_fence(f)
    }
}
