//! Tells whether the kernel's out-of-memory killer ended a rank.
//!
//! The kernel names its victim only in a log that users may not read. So a SIGKILL is put down to it
//! when it has just struck in this cgroup, and the rank was large enough to be its choice.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

const CGROUPS: &str = "/sys/fs/cgroup";
/// A kill counts for one to two such periods, since a large process takes seconds to exit.
const PERIOD: Duration = Duration::from_secs(20);
/// A rank with less than this part of its share of the memory is not taken for the victim.
const SMALL_PART: u64 = 8;

pub(super) struct OomKills {
    /// The file that counts the kills, and the folders of the cgroups around this process.
    counter: PathBuf,
    cgroups: Vec<PathBuf>,
    /// The count at the start of the last period, and of this one.
    counts: [u64; 2],
    next_period: Instant,
}

impl OomKills {
    pub(super) fn new(now: Instant) -> Self {
        let cgroups = memory_cgroups();
        let files = ["memory.events", "memory.oom_control"];
        let counter = (cgroups.iter())
            .flat_map(|folder| files.map(|name| folder.join(name)))
            .find(|file| file.exists())
            .unwrap_or_else(|| "/proc/vmstat".into());
        Self {
            counts: [count(&counter); 2],
            counter,
            cgroups,
            next_period: now + PERIOD,
        }
    }

    /// Forgets old kills. The agent's heartbeat makes it come here often enough.
    pub(super) fn advance(&mut self, now: Instant) {
        if now >= self.next_period {
            self.counts = [self.counts[1], count(&self.counter)];
            self.next_period = now + PERIOD;
        }
    }

    /// Whether a rank that held at most `peak` bytes, and was one of `ranks` here, was a victim.
    pub(super) fn explain(&self, peak: u64, ranks: usize) -> bool {
        let limits = self.cgroups.iter().flat_map(|folder| {
            ["memory.max", "memory.limit_in_bytes"].map(|name| number(&folder.join(name), ""))
        });
        let machine = number("/proc/meminfo".as_ref(), "MemTotal:").map(|kib| kib << 10);
        let memory = limits.chain([machine]).flatten().min().unwrap_or(0);
        count(&self.counter) > self.counts[0] && peak >= memory / SMALL_PART / ranks.max(1) as u64
    }
}

/// This process's memory cgroup of either version, and then those above it.
fn memory_cgroups() -> Vec<PathBuf> {
    let table = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let own = |mark, root| Some(format!("{CGROUPS}{root}{}", table.split_once(mark)?.1));
    let rest = own(":memory:", "/memory").or_else(|| own("0::", ""));
    let folder = rest.as_deref().and_then(|rest| rest.lines().next());
    let folders = Path::new(folder.unwrap_or(CGROUPS)).ancestors();
    folders
        .take_while(|folder| folder.starts_with(CGROUPS))
        .map(Into::into)
        .collect()
}

fn count(counter: &Path) -> u64 {
    number(counter, "oom_kill ").unwrap_or(0)
}

/// The number after `key` at the start of a line.
fn number(file: &Path, key: &str) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    let rest = text.lines().find_map(|line| line.strip_prefix(key))?;
    rest.split_whitespace().next()?.parse().ok()
}
