//! Takes the backtraces of the threads that have crashed, one at a time and the earliest first.
//!
//! The other crashed threads stay held meanwhile. So the first rank of this node to end has its
//! backtrace, and when all ranks crash alike the tools run only once.

use std::collections::HashMap;
use std::time::{Duration, Instant};
use std::{fs, io};

use nix::unistd::Pid;

use super::core_dump::{self, Victim};
use super::core_image::CoreImage;
use super::watch::{Crashed, Watch};
use crate::agent::stack_frames::Scope;
use crate::agent::stack_walk::{StackTools, Walk};
use crate::api::crash::{Backtrace, Crash};
use crate::api::limit::Limit;
use crate::api::snapshot::Frame;
use crate::sys::memory::{Memory, MemoryMap};
use crate::sys::processes::{self, Status};
use crate::wire::Proc;
use crate::wire::query::Trace;

/// A thread that has waited this long for its turn ends without a backtrace.
const LONGEST_WAIT: Duration = Duration::from_secs(5);
const MOST_ANCESTORS: usize = 64;

/// The latest crash of a rank that has been reported.
struct Reported {
    at: Instant,
    /// The process, and then its ancestors.
    lineage: Vec<Pid>,
}

struct Current {
    crashed: Crashed,
    pid: Pid,
    map: MemoryMap,
    /// Whether the thread has jumped to where there is no code, as through a null pointer.
    is_astray: bool,
    walk: io::Result<Walk>,
}

#[derive(Default)]
pub(crate) struct Backtraces {
    current: Option<Current>,
    reported: HashMap<Proc, Reported>,
    /// Faults from this time on only follow from the job's failure.
    failed_at: Option<Instant>,
    is_finished: bool,
}

impl Backtraces {
    /// Whether any thread is held at its exit.
    pub(crate) fn any_held(&self, watch: &Watch) -> bool {
        self.current.is_some() || !watch.crashed.is_empty()
    }

    /// The job is being ended. A handler may have asked for that, so an earlier fault still counts.
    pub(crate) fn handle_stop(&mut self, now: Instant, signal: i32) {
        self.failed_at.get_or_insert(now);
        self.is_finished |= signal == libc::SIGKILL || !self.reported.is_empty();
    }

    /// A rank has failed. Says whether its crash has been reported, which is then the last.
    pub(crate) fn handle_failure(&mut self, proc: Proc) -> bool {
        let is_reported = self.reported.contains_key(&proc);
        self.is_finished |= is_reported;
        is_reported
    }

    /// A child of the agent has ended, which may be one of the tools.
    pub(crate) fn handle_exit(&mut self, pid: Pid) {
        if let Some(Current { walk: Ok(walk), .. }) = &mut self.current {
            walk.handle_exit(pid);
        }
    }

    /// The tools' processes, which are to go on while the ranks are ended.
    pub(crate) fn processes(&self) -> impl Iterator<Item = Pid> {
        let walks = self.current.iter().flat_map(|current| &current.walk);
        walks.flat_map(Walk::processes)
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        Some(self.current.as_ref()?.walk.as_ref().ok()?.deadline())
    }

    /// Does what is due, and gives a crash once its backtrace is there.
    pub(crate) fn poll(
        &mut self,
        now: Instant,
        watch: &mut Watch,
        tools: &StackTools,
    ) -> Option<(Proc, Crash)> {
        self.current.take_if(|_| self.is_finished);
        watch.crashed.retain(|it| self.is_wanted(now, it));
        if self.current.is_none() {
            let earliest = (0..watch.crashed.len()).min_by_key(|&it| watch.crashed[it].fault.at)?;
            self.current = Some(Current::start(now, watch.crashed.remove(earliest), tools));
        }
        let is_done = |it: &mut Current| !it.walk.as_ref().is_ok_and(|it| it.is_running(now));
        let current = self.current.take_if(is_done)?;
        let parent = |&pid: &Pid| Status::of(pid).id("PPid");
        let lineage = std::iter::successors(Some(current.pid), parent);
        let reported = Reported {
            at: current.crashed.fault.at,
            lineage: lineage.take(MOST_ANCESTORS).collect(),
        };
        self.reported.insert(current.crashed.proc, reported);
        self.is_finished |= self.failed_at.is_some();
        Some((current.crashed.proc, current.finish()))
    }

    fn is_wanted(&self, now: Instant, crashed: &Crashed) -> bool {
        let fault = &crashed.fault;
        // A process's first fault counts. A wrapper may raise the signal that has ended its child.
        let follows = |earlier: &Reported| {
            let pid = Status::of(crashed.thread).id("Tgid");
            match earlier.lineage.iter().position(|&it| Some(it) == pid) {
                Some(0) => earlier.at <= fault.at,
                Some(_) => fault.is_sent(),
                None => false,
            }
        };
        !self.is_finished
            && now < crashed.held_since + LONGEST_WAIT
            && self.failed_at.is_none_or(|failed| fault.at < failed)
            && !self.reported.get(&crashed.proc).is_some_and(follows)
    }
}

impl Current {
    fn start(now: Instant, crashed: Crashed, tools: &StackTools) -> Self {
        let (thread, registers) = (crashed.thread, &crashed.fault.registers);
        let pid = Status::of(thread).id("Tgid").unwrap_or(thread);
        let map = MemoryMap::of(thread);
        let is_astray = !map.at(registers.pc()).is_some_and(|it| it.executable);
        let walk = || {
            let top = Memory::of(thread)?.word(registers.sp());
            let registers = match top.filter(|_| is_astray) {
                Some(top) => registers.before_call(top),
                None => registers.clone(),
            };
            let mut image = CoreImage::new(pid, thread)?;
            image.add_thread(thread, registers);
            Walk::start(now, thread, Some(image), Scope::Crash, tools)
        };
        Self {
            walk: walk(),
            crashed,
            pid,
            map,
            is_astray,
        }
    }

    /// Lets the thread end.
    fn finish(self) -> Crash {
        let (thread, fault) = (self.crashed.thread, &self.crashed.fault);
        let trace = self.walk.map_or_else(Trace::failed, Walk::finish);
        let (mut frames, note) = match trace.threads {
            Ok(threads) => (threads.concat(), trace.note),
            Err(why) => (Vec::new(), Some(format!("no backtrace: {why}"))),
        };
        if self.is_astray && !frames.is_empty() {
            frames.insert(0, Frame::new("??".into()));
        }
        let victim = Victim {
            pid: Some(self.pid),
            dumped: self.crashed.dumped_core,
            signal: fault.info.signal,
            directory: fs::read_link(format!("/proc/{thread}/cwd")).unwrap_or_default(),
            limit: processes::soft_limit(thread, Limit::Core.resource()).unwrap_or(0),
        };
        Crash {
            signal: fault.info.signal as u8,
            backtrace: Some(Backtrace {
                program: processes::name(self.pid).unwrap_or_default(),
                pid: self.pid.as_raw() as u32,
                thread: thread.as_raw() as u32,
                cause: fault.cause(thread, &self.map),
                frames,
                note,
            }),
            core: core_dump::describe(&victim),
        }
    }
}
