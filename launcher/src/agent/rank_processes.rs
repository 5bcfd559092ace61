//! This node's rank processes: which still run, what they have left behind, and how all are ended.
//!
//! Each leads a process group, so that a signal also reaches what a wrapper script started. A process
//! that has made a group of its own is added when its parent ends, and this agent adopts it.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use nix::unistd::{Pid, getpgid, getpgrp};

use super::output::PipeId;
use super::signal_dedup::SignalDedup;
use crate::api::job::DEFAULT_GRACE;
use crate::sys::processes::{self, Stat};
use crate::sys::reap;
use crate::text::{list, seconds, signal_name};
use crate::wire::Proc;
use crate::wire::launch::JobInfo;

/// How often the agent looks at who is left during the grace period.
const GRACE_CHECK: Duration = Duration::from_secs(2);

pub(super) struct Rank {
    pub(super) proc: Proc,
    pub(super) pid: Pid,
    pub(super) job: Arc<JobInfo>,
    /// Where its error messages go. A task that slurmstepd has started writes to srun.
    pub(super) stderr: Option<PipeId>,
    /// When it started, if its usage is to be reported.
    pub(super) measured_since: Option<Instant>,
    /// Where PyTorch's `@record` would leave its exception.
    pub(super) error_file: Option<std::path::PathBuf>,
}

impl Rank {
    /// Whether slurmstepd has started it, and not this agent.
    pub(super) fn is_slurm_task(&self) -> bool {
        self.stderr.is_none()
    }
}

enum Ending {
    No,
    Grace(Grace),
    /// Slurm is ending the job, and decides how long ranks may take.
    LeftToSlurm,
    Killed,
}

/// The time between the signal that asks processes to end and SIGKILL.
struct Grace {
    signal: i32,
    period: Duration,
    kill_at: Instant,
    check_at: Instant,
    /// The processes that did not ignore the signal when it came. Many do once they are saving.
    handlers: HashSet<Pid>,
    /// Whether the user has been told of the wait.
    announced: bool,
}

pub(super) struct Ranks {
    running: HashMap<Pid, Rank>,
    /// The children that this agent has adopted from ranks, and the groups that no rank leads.
    orphans: HashSet<Pid>,
    other_groups: HashSet<Pid>,
    /// The children from before the first rank, such as the connection master of a jump host's ssh.
    earlier: Vec<Pid>,
    ending: Ending,
    /// Only where Slurm signals the ranks too.
    dedup: Option<SignalDedup>,
    /// The one process group of all tasks that slurmstepd has started.
    pub(super) task_group: Option<Pid>,
}

impl Ranks {
    pub(super) fn new(in_step: bool) -> Self {
        Self {
            running: HashMap::new(),
            orphans: HashSet::new(),
            other_groups: HashSet::new(),
            earlier: Vec::new(),
            ending: Ending::No,
            dedup: in_step.then(SignalDedup::default),
            task_group: None,
        }
    }

    /// Takes note of the children that are none of the ranks'. Call it before any rank starts.
    pub(super) fn note_earlier_children(&mut self) {
        if reap::has_children() {
            self.earlier = processes::own_children();
        }
    }

    pub(super) fn add(&mut self, rank: Rank) {
        self.catch_up(&[rank.pid]);
        self.running.insert(rank.pid, rank);
    }

    /// Sends groups that have only now become known the signal that the others have had.
    fn catch_up(&mut self, groups: &[Pid]) {
        let signals = match &mut self.ending {
            _ if groups.is_empty() => return,
            // Slurm may have signalled every process already.
            Ending::No | Ending::LeftToSlurm => return,
            Ending::Grace(grace) => {
                let is_member =
                    |pid: &Pid| getpgid(Some(*pid)).is_ok_and(|it| groups.contains(&it));
                let members = reap::descendants().into_iter().filter(is_member);
                grace
                    .handlers
                    .extend(members.filter(|&pid| !ignores(pid, grace.signal)));
                vec![grace.signal, libc::SIGCONT]
            }
            Ending::Killed => vec![libc::SIGKILL],
        };
        for &group in groups {
            signals
                .iter()
                .for_each(|&signal| reap::signal_group(group, signal));
        }
    }

    pub(super) fn running(&self) -> impl Iterator<Item = &Rank> {
        self.running.values()
    }

    pub(super) fn find(&self, proc: Proc) -> Option<&Rank> {
        self.running.values().find(|rank| rank.proc == proc)
    }

    pub(super) fn proc_of(&self, pid: Pid) -> Option<Proc> {
        self.running.get(&pid).map(|rank| rank.proc)
    }

    pub(super) fn is_slurm_task(&self, pid: Pid) -> bool {
        self.running.get(&pid).is_some_and(Rank::is_slurm_task)
    }

    /// Takes note of a reaped child, and gives the rank that it was, if any.
    pub(super) fn remove(&mut self, pid: Pid) -> Option<Rank> {
        self.orphans.remove(&pid);
        self.earlier.retain(|&other| other != pid);
        let rank = self.running.remove(&pid)?;
        if reap::owns_group(pid) {
            self.other_groups.insert(pid);
        }
        Some(rank)
    }

    /// Looks for children that ranks have left to this agent. `logins` are those that it started itself.
    pub(super) fn adopt_orphans(&mut self, logins: &[Pid]) {
        if !reap::has_children() {
            return;
        }
        let mut new_groups = Vec::new();
        for child in processes::own_children() {
            let is_ours =
                |pid| logins.contains(&pid) || self.earlier.contains(&pid) || pid == getpgrp();
            let group = getpgid(Some(child)).unwrap_or(child);
            if self.running.contains_key(&child) || is_ours(child) || is_ours(group) {
                continue;
            }
            self.orphans.insert(child);
            if !self.running.contains_key(&group) && self.other_groups.insert(group) {
                new_groups.push(group);
            }
        }
        self.catch_up(&new_groups);
    }

    pub(super) fn count(&self) -> usize {
        self.running.len()
    }

    pub(super) fn any_running(&self) -> bool {
        !self.running.is_empty()
    }

    /// Whether any rank is left, or anything that one has started.
    pub(super) fn has_processes(&mut self) -> bool {
        self.other_groups.retain(|&group| reap::owns_group(group));
        self.any_running() || !self.orphans.is_empty() || self.groups().any(reap::owns_group)
    }

    /// All those processes.
    pub(super) fn processes(&self) -> Vec<Pid> {
        let children: Vec<_> = self.running.keys().chain(&self.orphans).copied().collect();
        match children.is_empty() {
            true => children,
            false => reap::with_descendants(children),
        }
    }

    fn groups(&self) -> impl Iterator<Item = Pid> {
        self.running.keys().chain(&self.other_groups).copied()
    }

    fn send(&mut self, signal: i32) {
        // An orphan may have made a session of its own since it was adopted.
        let groups = self.orphans.iter().flat_map(|&it| getpgid(Some(it)));
        (self.other_groups).extend(groups.filter(|group| !self.running.contains_key(group)));
        self.groups()
            .for_each(|group| reap::signal_group(group, signal));
        let tasks: Vec<_> = self.running().filter(|rank| rank.is_slurm_task()).collect();
        for task in tasks
            .iter()
            .filter(|task| getpgid(Some(task.pid)).ok() != self.task_group)
        {
            reap::send(task.pid.as_raw(), signal);
        }
        if let Some(group) = self.task_group.filter(|_| !tasks.is_empty()) {
            reap::send(-group.as_raw(), signal);
        }
    }

    pub(super) fn signal(&mut self, now: Instant, signal: i32) {
        let may_echo = Signal::try_from(signal)
            .is_ok_and(|known| super::slurm_step::signals_for_ranks().contains(known));
        match &mut self.dedup {
            Some(dedup) if may_echo => dedup.request(now, signal),
            _ => self.send(signal),
        }
    }

    /// Signals some ranks, each with what a wrapper script has started, and gives those that run.
    pub(super) fn signal_chosen(&self, signal: i32, is_chosen: impl Fn(Proc) -> bool) -> Vec<Proc> {
        let chosen = || self.running().filter(|rank| is_chosen(rank.proc));
        for rank in chosen() {
            match rank.is_slurm_task() {
                true => (reap::with_descendants(vec![rank.pid]).iter())
                    .for_each(|pid| reap::send(pid.as_raw(), signal)),
                false => reap::signal_group(rank.pid, signal),
            }
        }
        chosen().map(|rank| rank.proc).collect()
    }

    pub(super) fn leave_to_slurm(&mut self) {
        if !matches!(self.ending, Ending::Killed) {
            self.ending = Ending::LeftToSlurm;
        }
    }

    pub(super) fn handle_slurm_signal(&mut self, now: Instant, signal: i32, to_all: bool) {
        match &mut self.dedup {
            _ if signal == libc::SIGCONT => {}
            Some(dedup) if to_all => dedup.delivered(now, signal),
            _ => self.signal(now, signal),
        }
    }

    pub(super) fn stop(&mut self, now: Instant, signal: i32, period: Duration) {
        let kill_at = crate::sys::poll::after(now, period);
        // Under the srun plugin the root stops a step that Slurm is ending only if a rank has failed.
        if matches!(self.ending, Ending::LeftToSlurm) && self.running().any(Rank::is_slurm_task) {
            self.ending = Ending::No;
        }
        match &mut self.ending {
            _ if signal == libc::SIGKILL => self.kill(),
            Ending::No => {
                let mut handlers = self.processes();
                handlers.retain(|&pid| !ignores(pid, signal));
                self.signal(now, signal);
                // A stopped process would sit out the grace period.
                self.send(libc::SIGCONT);
                self.ending = Ending::Grace(Grace {
                    signal,
                    period,
                    kill_at,
                    check_at: now + GRACE_CHECK,
                    handlers: handlers.into_iter().collect(),
                    announced: false,
                });
            }
            Ending::Grace(grace) => grace.kill_at = grace.kill_at.min(kill_at),
            Ending::LeftToSlurm | Ending::Killed => {}
        }
    }

    fn kill(&mut self) {
        self.send(libc::SIGKILL);
        self.ending = Ending::Killed;
    }

    /// Whether the ranks were told to end.
    pub(super) fn is_ending(&self) -> bool {
        !matches!(self.ending, Ending::No)
    }

    pub(super) fn are_killed(&self) -> bool {
        matches!(self.ending, Ending::Killed)
    }

    /// The time until SIGKILL, if that has been set.
    pub(super) fn grace_left(&self, now: Instant) -> Option<Duration> {
        match &self.ending {
            Ending::Grace(grace) => Some(grace.kill_at.saturating_duration_since(now)),
            Ending::Killed => Some(Duration::ZERO),
            Ending::No | Ending::LeftToSlurm => None,
        }
    }

    /// Whether what the ranks started still has time to end by itself.
    pub(super) fn in_grace(&mut self) -> bool {
        matches!(self.ending, Ending::Grace(_) | Ending::LeftToSlurm) && self.has_processes()
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        let grace = match &self.ending {
            Ending::Grace(grace) => Some(grace.kill_at.min(grace.check_at)),
            _ => None,
        };
        grace
            .into_iter()
            .chain(self.dedup.as_ref().and_then(SignalDedup::deadline))
            .min()
    }

    /// Sends the signals that are due, and gives a note for the user if the ranks are slow to end.
    pub(super) fn advance(&mut self, now: Instant) -> Option<String> {
        while let Some(signal) = self.dedup.as_mut().and_then(|dedup| dedup.poll(now)) {
            self.send(signal);
        }
        let left = match &self.ending {
            Ending::Grace(grace) if grace.kill_at <= now => {
                self.kill();
                return None;
            }
            Ending::Grace(grace) if grace.check_at <= now => self.processes(),
            _ => return None,
        };
        let Ending::Grace(grace) = &mut self.ending else {
            return None;
        };
        grace.check_at = now + GRACE_CHECK;
        let may_be_saving =
            |pid: &Pid| grace.handlers.contains(pid) || !ignores(*pid, grace.signal);
        // A user who has chosen the period may mean it for processes that ignore the signal.
        if grace.period == DEFAULT_GRACE && !left.is_empty() && !left.iter().any(may_be_saving) {
            self.kill();
            return None;
        }
        (!left.is_empty() && !std::mem::replace(&mut grace.announced, true)).then(|| {
            format!(
                "waiting up to {} after {} for {} to end; a second Ctrl-C kills at once",
                seconds(grace.period),
                signal_name(grace.signal),
                names(&left)
            )
        })
    }
}

/// A process that has ended counts as one that ignores every signal.
fn ignores(pid: Pid, signal: i32) -> bool {
    Stat::of(pid).is_none_or(|stat| stat.ignores(signal) || stat.state() == Some('Z'))
}

/// The programs of these processes. Without their ids, the notes of like hosts are shown as one.
pub(super) fn names(processes: &[Pid]) -> String {
    let names = processes.iter().copied().filter_map(processes::name);
    list(names.collect::<std::collections::BTreeSet<_>>())
}
