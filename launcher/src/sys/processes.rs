//! What `/proc` says of processes.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::sys::resource::Resource;
use nix::time::ClockId;
use nix::unistd::{Pid, SysconfVar, sysconf};

use super::entries;

/// A process's `stat` file.
pub(crate) struct Stat(String);

impl Stat {
    pub(crate) fn of(pid: impl std::fmt::Display) -> Option<Self> {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        // The name in parentheses may hold anything.
        let after_name = stat.rsplit(|&byte| byte == b')').next()?;
        Some(Self(str::from_utf8(after_name).ok()?.into()))
    }

    /// A field by its number in proc(5), which counts from 1; the name is the second.
    pub(crate) fn field<T: std::str::FromStr>(&self, number: usize) -> Option<T> {
        self.0.split_whitespace().nth(number - 3)?.parse().ok()
    }

    pub(crate) fn state(&self) -> Option<char> {
        self.field(3)
    }

    /// Whether it has begun to exit, or has finished. That begins before its memory and files go.
    pub(crate) fn is_exiting(&self) -> bool {
        self.field::<u32>(9)
            .is_some_and(|flags| flags & libc::PF_EXITING as u32 != 0)
    }

    /// Whether this signal is thrown away. One that is also blocked may be taken with `sigwait`.
    pub(crate) fn ignores(&self, signal: i32) -> bool {
        self.has_signal(33, signal) && !self.has_signal(32, signal)
    }

    /// Whether it has a handler for this signal.
    pub(crate) fn catches(&self, signal: i32) -> bool {
        self.has_signal(34, signal)
    }

    fn has_signal(&self, field: usize, signal: i32) -> bool {
        let mask = self.field::<u64>(field).unwrap_or(0);
        mask.checked_shr(signal as u32 - 1).unwrap_or(0) & 1 == 1
    }

    /// The process's own time on a CPU, and that of the children that it has waited for.
    pub(crate) fn cpu_time(&self) -> Duration {
        let ticks: u64 = (14..=17)
            .filter_map(|number| self.field::<u64>(number))
            .sum();
        Duration::from_millis(ticks.saturating_mul(1000) / constant(SysconfVar::CLK_TCK))
    }

    /// How long ago the process started.
    pub(crate) fn age(&self) -> Duration {
        let ticks: u64 = self.field(22).unwrap_or(0);
        let start = ticks.saturating_mul(1000) / constant(SysconfVar::CLK_TCK);
        let uptime = ClockId::CLOCK_BOOTTIME.now().map(Duration::from);
        (uptime.unwrap_or_default()).saturating_sub(Duration::from_millis(start))
    }

    pub(crate) fn threads(&self) -> u32 {
        self.field(20).unwrap_or(0)
    }

    pub(crate) fn resident_bytes(&self) -> u64 {
        self.field(24).unwrap_or(0u64) * constant(SysconfVar::PAGE_SIZE)
    }
}

/// A process's or a thread's `status` file. It is empty if that is gone.
pub(crate) struct Status(String);

impl Status {
    pub(crate) fn of(pid: Pid) -> Self {
        let status = fs::read(format!("/proc/{pid}/status")).unwrap_or_default();
        Self(String::from_utf8_lossy(&status).into())
    }

    /// The last number of a line. Of `NStgid`, that is the id that a process knows itself by.
    pub(crate) fn innermost_id(&self, key: &str) -> Option<libc::pid_t> {
        let mut lines = self.0.lines();
        let numbers = lines.find_map(|line| line.strip_prefix(key)?.strip_prefix(':'))?;
        numbers.split_whitespace().last()?.parse().ok()
    }

    /// The process that a line such as `PPid` or `TracerPid` names, if any.
    pub(crate) fn id(&self, key: &str) -> Option<Pid> {
        (self.innermost_id(key).filter(|&id| id > 0)).map(Pid::from_raw)
    }

    /// Whether this process's main thread traces it.
    pub(crate) fn is_traced_by_us(&self) -> bool {
        self.id("TracerPid") == Some(Pid::this())
    }
}

pub(crate) fn threads(pid: Pid) -> impl Iterator<Item = Pid> {
    let ids = entries(format!("/proc/{pid}/task"));
    ids.filter_map(|entry| entry.file_name().to_str()?.parse().ok().map(Pid::from_raw))
}

pub(crate) fn soft_limit(pid: Pid, resource: Resource) -> Option<u64> {
    let mut limit = libc::rlimit {
        rlim_cur: 0,
        rlim_max: 0,
    };
    // SAFETY: with no new limit, the kernel only writes the present one.
    let status =
        unsafe { libc::prlimit(pid.as_raw(), resource as _, std::ptr::null(), &mut limit) };
    (status == 0).then_some(limit.rlim_cur)
}

/// The name that `ps` shows.
pub(crate) fn name(pid: Pid) -> Option<String> {
    let name = fs::read(format!("/proc/{pid}/comm")).ok()?;
    crate::text::last_lines(&name, 1).pop()
}

/// What a process's descriptors lead to, as in `pipe:[7]` or `/dev/pts/3`.
pub(crate) fn open_files(pid: Pid) -> impl Iterator<Item = PathBuf> {
    entries(format!("/proc/{pid}/fd")).filter_map(|entry| fs::read_link(entry.path()).ok())
}

/// This process's children, without a look at the thousands of others that a large node has.
pub(crate) fn own_children() -> Vec<Pid> {
    if !lists_children() {
        return ProcessTree::read().children(Pid::this()).collect();
    }
    children(Pid::this())
}

fn lists_children() -> bool {
    Path::new("/proc/thread-self/children").exists()
}

/// A process's children, or none on a kernel that does not list them.
pub(crate) fn children(pid: Pid) -> Vec<Pid> {
    let lists: String = entries(format!("/proc/{pid}/task"))
        .filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok())
        .collect();
    let numbers = lists.split_whitespace().filter_map(|pid| pid.parse().ok());
    numbers.map(Pid::from_raw).collect()
}

/// These processes and their descendants, each looked up only when it is asked for.
pub(crate) fn family(mut heads: Vec<Pid>) -> impl Iterator<Item = Pid> {
    std::iter::from_fn(move || heads.pop().inspect(|&pid| heads.extend(children(pid))))
}

fn constant(name: SysconfVar) -> u64 {
    sysconf(name).ok().flatten().unwrap_or(1).max(1) as u64
}

/// Every process on this machine, as pairs of parent and child in order.
pub(crate) struct ProcessTree(Vec<(Pid, Pid)>);

impl ProcessTree {
    pub(crate) fn read() -> Self {
        let parse = |entry: fs::DirEntry| {
            let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?);
            Some((Pid::from_raw(Stat::of(pid)?.field(4)?), pid))
        };
        let mut pairs: Vec<_> = entries("/proc").filter_map(parse).collect();
        pairs.sort_unstable();
        Self(pairs)
    }

    /// The part of the tree below these processes. A large node has thousands of other processes,
    /// and reading them every second for `prunctl top` would take time from the ranks.
    pub(crate) fn below(heads: Vec<Pid>) -> Self {
        if !lists_children() {
            return Self::read();
        }
        let (mut unread, mut pairs) = (heads, std::collections::BTreeSet::new());
        while let Some(parent) = unread.pop() {
            let is_new = |&child: &Pid| pairs.insert((parent, child));
            unread.extend(children(parent).into_iter().filter(is_new));
        }
        Self(pairs.into_iter().collect())
    }

    pub(crate) fn children(&self, pid: Pid) -> impl Iterator<Item = Pid> + '_ {
        self.0[self.0.partition_point(|&(parent, _)| parent < pid)..]
            .iter()
            .take_while(move |&&(parent, _)| parent == pid)
            .map(|&(_, child)| child)
    }

    /// These processes, and then their descendants.
    pub(crate) fn with_descendants(&self, mut all: Vec<Pid>) -> Vec<Pid> {
        let mut next = 0;
        // The listing is no snapshot, so ids that were reused could form a circle.
        while let Some(&pid) = all.get(next).filter(|_| next <= self.0.len()) {
            all.extend(self.children(pid));
            next += 1;
        }
        all
    }
}
