//! This node's rank processes: which still run, and how they are ended.
//!
//! Each leads a process group, so that a signal also reaches what a wrapper script started.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use nix::unistd::Pid;

use super::starter::Started;
use crate::sys::reap;
use crate::wire::Proc;

#[derive(Clone, Copy, PartialEq)]
enum Ending {
    No,
    KillAt(Instant),
    Killed,
}

pub(super) struct Ranks {
    running: HashMap<Pid, Started>,
    /// The groups of ranks that have ended, as long as something is left in them.
    remains: Vec<Pid>,
    ending: Ending,
}

impl Ranks {
    pub(super) fn new() -> Self {
        Self {
            running: HashMap::new(),
            remains: Vec::new(),
            ending: Ending::No,
        }
    }

    pub(super) fn add(&mut self, rank: Started) {
        self.running.insert(rank.pid, rank);
    }

    pub(super) fn find(&self, proc: Proc) -> Option<&Started> {
        self.running.values().find(|rank| rank.proc == proc)
    }

    pub(super) fn proc_of(&self, pid: Pid) -> Option<Proc> {
        self.running.get(&pid).map(|rank| rank.proc)
    }

    /// Takes note of a reaped child, and gives the rank that it was, if any.
    pub(super) fn remove(&mut self, pid: Pid) -> Option<Started> {
        let rank = self.running.remove(&pid)?;
        if reap::owns_group(pid) {
            self.remains.push(pid);
        }
        Some(rank)
    }

    pub(super) fn any_running(&self) -> bool {
        !self.running.is_empty()
    }

    /// Whether anything is left in any rank's group.
    pub(super) fn has_processes(&mut self) -> bool {
        self.remains.retain(|&group| reap::owns_group(group));
        self.groups().any(reap::owns_group)
    }

    fn groups(&self) -> impl Iterator<Item = Pid> {
        self.running.keys().chain(&self.remains).copied()
    }

    pub(super) fn signal(&self, signal: i32) {
        self.groups()
            .for_each(|group| reap::signal_family(group, signal));
    }

    pub(super) fn stop(&mut self, now: Instant, signal: i32, grace: Duration) {
        self.signal(signal);
        // A stopped process would sit out the grace period.
        self.signal(libc::SIGCONT);
        let deadline = crate::after(now, grace);
        self.ending = match self.ending {
            Ending::No => Ending::KillAt(deadline),
            Ending::KillAt(earlier) => Ending::KillAt(earlier.min(deadline)),
            Ending::Killed => Ending::Killed,
        };
    }

    /// Whether the ranks were told to end.
    pub(super) fn is_ending(&self) -> bool {
        self.ending != Ending::No
    }

    /// Whether what the ranks started still has time to end by itself.
    pub(super) fn in_grace(&mut self) -> bool {
        self.deadline().is_some() && self.has_processes()
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        match self.ending {
            Ending::KillAt(deadline) => Some(deadline),
            _ => None,
        }
    }

    pub(super) fn advance(&mut self, now: Instant) {
        if self.deadline().is_some_and(|deadline| deadline <= now) {
            self.signal(libc::SIGKILL);
            self.ending = Ending::Killed;
        }
    }
}
