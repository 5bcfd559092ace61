//! This node's rank processes: which still run, and how they are ended.
//!
//! Each leads a process group, so that a signal also reaches what a wrapper script started.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use nix::unistd::Pid;

use super::echoes::Echoes;
use super::starter::Started;
use crate::sys::reap;
use crate::wire::{JobId, Proc, is_among};

#[derive(Clone, Copy, PartialEq)]
enum Ending {
    No,
    KillAt(Instant),
    /// Slurm is ending the job, and decides how long ranks may take.
    LeftToSlurm,
    Killed,
}

pub(super) struct Ranks {
    running: HashMap<Pid, Started>,
    /// The groups of ranks that have ended, as long as something is left in them.
    remains: Vec<Pid>,
    ending: Ending,
    /// Only where Slurm signals the ranks too.
    echoes: Option<Echoes>,
}

impl Ranks {
    pub(super) fn new(in_step: bool) -> Self {
        Self {
            running: HashMap::new(),
            remains: Vec::new(),
            ending: Ending::No,
            echoes: in_step.then(Echoes::default),
        }
    }

    pub(super) fn add(&mut self, rank: Started) {
        self.running.insert(rank.pid, rank);
    }

    pub(super) fn running(&self) -> impl Iterator<Item = &Started> {
        self.running.values()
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
    fn has_processes(&mut self) -> bool {
        self.remains.retain(|&group| reap::owns_group(group));
        self.groups().any(reap::owns_group)
    }

    fn groups(&self) -> impl Iterator<Item = Pid> {
        self.running.keys().chain(&self.remains).copied()
    }

    fn send(&self, signal: i32) {
        self.groups()
            .for_each(|group| reap::signal_family(group, signal));
    }

    pub(super) fn signal(&mut self, now: Instant, signal: i32) {
        let may_echo = Signal::try_from(signal)
            .is_ok_and(|known| super::step::signals_for_ranks().contains(known));
        match &mut self.echoes {
            Some(echoes) if may_echo => echoes.request(now, signal),
            _ => self.send(signal),
        }
    }

    /// Signals some ranks at another's request.
    pub(super) fn signal_chosen(&self, signal: i32, targets: &[(JobId, Option<u32>)]) {
        for rank in self.running().filter(|rank| is_among(rank.proc, targets)) {
            reap::signal_family(rank.pid, signal);
        }
    }

    pub(super) fn leave_to_slurm(&mut self) {
        if self.ending != Ending::Killed {
            self.ending = Ending::LeftToSlurm;
        }
    }

    pub(super) fn handle_slurm_signal(&mut self, now: Instant, signal: i32, to_all: bool) {
        match &mut self.echoes {
            _ if signal == libc::SIGCONT => {}
            Some(echoes) if to_all => echoes.delivered(now, signal),
            _ => self.signal(now, signal),
        }
    }

    pub(super) fn stop(&mut self, now: Instant, signal: i32, grace: Duration) {
        let deadline = crate::after(now, grace);
        match self.ending {
            _ if signal == libc::SIGKILL => self.ending = Ending::KillAt(now),
            Ending::No => {
                self.signal(now, signal);
                // A stopped process would sit out the grace period.
                self.send(libc::SIGCONT);
                self.ending = Ending::KillAt(deadline);
            }
            Ending::KillAt(earlier) => self.ending = Ending::KillAt(earlier.min(deadline)),
            Ending::LeftToSlurm | Ending::Killed => {}
        }
    }

    /// Whether the ranks were told to end.
    pub(super) fn is_ending(&self) -> bool {
        self.ending != Ending::No
    }

    /// Whether what the ranks started still has time to end by itself.
    pub(super) fn in_grace(&mut self) -> bool {
        matches!(self.ending, Ending::KillAt(_) | Ending::LeftToSlurm) && self.has_processes()
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        let kill = match self.ending {
            Ending::KillAt(deadline) => Some(deadline),
            _ => None,
        };
        kill.into_iter()
            .chain(self.echoes.as_ref().and_then(Echoes::deadline))
            .min()
    }

    pub(super) fn advance(&mut self, now: Instant) {
        while let Some(signal) = self.echoes.as_mut().and_then(|echoes| echoes.poll(now)) {
            self.send(signal);
        }
        if matches!(self.ending, Ending::KillAt(deadline) if deadline <= now) {
            self.send(libc::SIGKILL);
            self.ending = Ending::Killed;
        }
    }
}
