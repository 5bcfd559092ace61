//! Traces the ranks and all that they start. It must stay on the agent's main thread.
//!
//! A traced thread stops only when it gets a signal, starts another, runs a program or ends.

use std::collections::{HashMap, HashSet};
use std::io;
use std::time::{Duration, Instant};

use nix::unistd::Pid;

use super::core_image::CoreImage;
use super::fault::Fault;
use super::programs::{self, Kind};
use crate::sys::processes::{self, Status};
use crate::sys::ptrace::{self, Registers, Stop};
use crate::sys::reason;
use crate::wire::Proc;

/// For this long after a setuid runtime has started, its container's programs are looked for.
const CONTAINER_START: Duration = Duration::from_secs(120);
/// The least time between two such looks. It grows with the age of the runtime.
const LOOK_AGAIN: Duration = Duration::from_millis(20);

/// A thread that ends because of a fault. It is held at its exit until this is dropped.
pub(super) struct Crashed {
    pub(super) proc: Proc,
    pub(super) thread: Pid,
    pub(super) fault: Fault,
    /// Unknown for a thread that is held before its exit.
    pub(super) dumped_core: Option<bool>,
    pub(super) held_since: Instant,
}

impl Drop for Crashed {
    fn drop(&mut self) {
        ptrace::detach(self.thread, Stop::Exit);
    }
}

/// The stacks of a running process, each copied when its thread has stopped.
struct Capture {
    awaited: HashSet<Pid>,
    image: io::Result<CoreImage>,
}

/// A container runtime that runs untraced.
struct Runtime {
    proc: Proc,
    pid: Pid,
    since: Instant,
    look_at: Instant,
}

#[derive(Default)]
pub(crate) struct Watch {
    /// The rank that each traced thread belongs to.
    owners: HashMap<Pid, Proc>,
    faults: HashMap<Pid, Fault>,
    pub(super) crashed: Vec<Crashed>,
    captures: HashMap<Pid, Capture>,
    runtimes: Vec<Runtime>,
    notes: Vec<String>,
}

impl Watch {
    /// Begins to trace a rank that has not run any of its code yet.
    pub(crate) fn add(&mut self, now: Instant, proc: Proc, pid: Pid) {
        if !self.may_trace(now, proc, pid) {
            return;
        }
        match ptrace::seize(pid) {
            Ok(()) => drop(self.owners.insert(pid, proc)),
            Err(_) if processes::Stat::of(pid).is_none_or(|it| it.is_exiting()) => {}
            Err(errno) => self.notes.push(format!(
                "--backtrace cannot trace the ranks: {}; see `sysctl kernel.yama.ptrace_scope`",
                reason(&errno.into())
            )),
        }
    }

    /// Decides on a process that has a new program.
    fn may_trace(&mut self, now: Instant, proc: Proc, pid: Pid) -> bool {
        match programs::kind(pid) {
            Kind::Ordinary => return true,
            Kind::Tracer => {}
            Kind::SetuidRuntime => self.runtimes.push(Runtime {
                proc,
                pid,
                since: now,
                look_at: now + LOOK_AGAIN,
            }),
            Kind::Setuid => self.notes.push(format!(
                "{} runs without its setuid or setgid privileges, because --backtrace traces the ranks",
                processes::name(pid).unwrap_or_default()
            )),
        }
        false
    }

    pub(crate) fn handle_stop(&mut self, now: Instant, thread: Pid, stop: Stop) {
        for capture in self.captures.values_mut() {
            if capture.awaited.remove(&thread)
                && let (Ok(image), Some(registers)) = (&mut capture.image, Registers::of(thread))
            {
                image.add_thread(thread, registers);
            }
        }
        if stop == Stop::Exec
            && let Some(former) = ptrace::event_message(thread).map(Pid::from_raw)
            && let Some(proc) = self.owners.get(&former).copied()
        {
            self.forget(former);
            self.owners.insert(thread, proc);
        }
        let Some(proc) = self.owner(thread) else {
            return ptrace::detach(thread, stop);
        };
        match stop {
            Stop::Signal(signal) if super::SIGNALS.contains(&signal) => {
                if self.record(now, thread)
                    && let Some(fault) = self.faults.remove(&thread)
                {
                    self.forget(thread);
                    return self.crashed.push(Crashed {
                        proc,
                        thread,
                        fault,
                        dumped_core: None,
                        held_since: now,
                    });
                }
            }
            Stop::Clone => {
                let child = ptrace::event_message(thread).map(Pid::from_raw);
                // A child whose own stops were heard of first may be gone.
                let child = child.filter(|&child| Status::of(child).is_traced_by_us());
                self.owners.extend(child.map(|child| (child, proc)));
            }
            Stop::Exec if !self.may_trace(now, proc, thread) => {
                self.forget(thread);
                return ptrace::detach(thread, stop);
            }
            Stop::Exit => return self.handle_end(now, proc, thread),
            _ => {}
        }
        ptrace::resume(thread, stop);
    }

    /// A new thread may stop before the one that has started it is heard of.
    fn owner(&mut self, thread: Pid) -> Option<Proc> {
        if let Some(&proc) = self.owners.get(&thread) {
            return Some(proc);
        }
        let status = Status::of(thread);
        let parents = ["Tgid", "PPid"].into_iter().filter_map(|it| status.id(it));
        let mut relatives = parents.flat_map(processes::threads);
        let proc = relatives.find_map(|it| self.owners.get(&it).copied())?;
        self.owners.insert(thread, proc);
        Some(proc)
    }

    /// Records a fault, and says whether the thread must be held at once. No fault ends a container's
    /// first process while that is traced. It ends when it faults again, after it has been let go.
    fn record(&mut self, now: Instant, thread: Pid) -> bool {
        let Some(fault) = Fault::of(now, thread) else {
            return false;
        };
        let is_unkillable = !fault.is_sent()
            && Status::of(thread).innermost_id("NStgid") == Some(1)
            && processes::Stat::of(thread).is_some_and(|it| !it.catches(fault.info.signal));
        let earlier = self.faults.get(&thread);
        if !earlier.is_some_and(|earlier| earlier.explains(&fault, thread)) {
            self.faults.insert(thread, fault);
        }
        is_unkillable
    }

    fn handle_end(&mut self, now: Instant, proc: Proc, thread: Pid) {
        let status = ptrace::event_message(thread).unwrap_or(0);
        let fault = self.faults.remove(&thread);
        self.forget(thread);
        match fault.filter(|fault| status != 0 && fault.is_pending(thread)) {
            Some(fault) => self.crashed.push(Crashed {
                proc,
                thread,
                fault,
                dumped_core: Some(libc::WCOREDUMP(status)),
                held_since: now,
            }),
            None => ptrace::detach(thread, Stop::Exit),
        }
    }

    /// A thread is traced no longer. One that is killed may end without a stop.
    pub(crate) fn forget(&mut self, thread: Pid) {
        self.owners.remove(&thread);
        self.faults.remove(&thread);
        for capture in self.captures.values_mut() {
            capture.awaited.remove(&thread);
        }
    }

    pub(crate) fn traces(&self, thread: Pid) -> bool {
        self.owners.contains_key(&thread)
    }

    /// Begins to copy the stack of a process's main thread, or of all.
    pub(crate) fn start_capture(&mut self, pid: Pid, all_threads: bool) {
        let threads = processes::threads(pid).filter(|&it| all_threads || it == pid);
        let capture = Capture {
            awaited: threads.filter(|&it| ptrace::interrupt(it)).collect(),
            image: CoreImage::new(pid, pid),
        };
        self.captures.insert(pid, capture);
    }

    pub(crate) fn is_capturing(&self, pid: Pid) -> bool {
        (self.captures.get(&pid)).is_some_and(|it| !it.awaited.is_empty())
    }

    /// Gives the stacks that have been copied so far.
    pub(crate) fn finish_capture(&mut self, pid: Pid) -> io::Result<CoreImage> {
        let capture = self.captures.remove(&pid);
        capture.ok_or(io::ErrorKind::NotFound)?.image
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.runtimes.iter().map(|it| it.look_at).min()
    }

    /// Traces the programs that have started in containers, and gives the notes for the user.
    pub(crate) fn advance(&mut self, now: Instant) -> Vec<String> {
        for runtime in self.runtimes.iter_mut().filter(|it| it.look_at <= now) {
            runtime.look_at = now + LOOK_AGAIN.max((now - runtime.since) / 8);
            // The kernel refuses the runtime's privileged processes.
            let is_new = |pid: &Pid| {
                Status::of(*pid).id("TracerPid").is_none()
                    && matches!(programs::kind(*pid), Kind::Ordinary)
            };
            let new = processes::family(vec![runtime.pid]).filter(is_new);
            let threads = new.flat_map(processes::threads);
            let seized = threads.filter(|&it| ptrace::seize(it).is_ok());
            self.owners.extend(seized.map(|it| (it, runtime.proc)));
        }
        self.runtimes
            .retain(|it| now < it.since + CONTAINER_START && processes::Stat::of(it.pid).is_some());
        std::mem::take(&mut self.notes)
    }
}
