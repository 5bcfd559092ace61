//! Takes the stacks of a node's ranks, a few ranks at a time.

use std::time::{Duration, Instant};

use nix::unistd::Pid;

use super::crash::watch::Watch;
use super::stack_frames::Scope;
use super::stack_walk::{StackTools, Walk};
use crate::sys::processes::Status;
use crate::wire::Proc;
use crate::wire::query::{Findings, TRACE_TIMEOUT, Trace};

/// A debugger may take hundreds of megabytes, beside ranks that fill the node.
const MOST_AT_ONCE: usize = 8;
/// How long a traced rank's threads get to stop. One that is stuck inside the kernel does not.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

enum Stage {
    /// The agent traces the rank, so no tool can. Its stacks are being copied, until this time.
    Copying(Instant),
    Walking(Box<Walk>),
}

struct Turn {
    proc: Proc,
    pid: Pid,
    stage: Stage,
}

pub(super) struct Tracer {
    findings: Findings,
    scope: Scope,
    deadline: Instant,
    /// Indexes into the findings' processes.
    waiting: std::ops::Range<usize>,
    turns: Vec<Turn>,
}

impl Tracer {
    pub(super) fn new(now: Instant, mut findings: Findings, full: bool) -> Self {
        // If time runs out, those that are left read as one range.
        findings.processes.sort_unstable_by_key(|(proc, _)| *proc);
        Self {
            waiting: 0..findings.processes.len(),
            findings,
            scope: if full { Scope::All } else { Scope::Main },
            deadline: now + TRACE_TIMEOUT,
            turns: Vec::new(),
        }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        let deadlines = self.turns.iter().map(|turn| match &turn.stage {
            Stage::Copying(deadline) => *deadline,
            Stage::Walking(walk) => walk.deadline(),
        });
        Some(deadlines.min()?.min(self.deadline))
    }

    /// Starts and ends tools. Gives the findings when every rank has had its turn.
    pub(super) fn advance(
        &mut self,
        now: Instant,
        watch: &mut Watch,
        tools: &StackTools,
    ) -> Option<Findings> {
        for Turn { proc, pid, stage } in std::mem::take(&mut self.turns) {
            let has_time = now < self.deadline;
            let next = match stage {
                Stage::Copying(due) if has_time && now < due && watch.is_capturing(pid) => {
                    Ok(stage)
                }
                Stage::Copying(_) => (watch.finish_capture(pid))
                    .and_then(|image| Walk::start(now, pid, Some(image), self.scope, tools))
                    .map_err(Trace::failed)
                    .and_then(|walk| walking(now, walk)),
                Stage::Walking(walk) if has_time => walking(now, *walk),
                Stage::Walking(walk) => Err(walk.finish()),
            };
            self.go_on(proc, pid, next);
        }
        let at_once = std::thread::available_parallelism().map_or(1, usize::from);
        while self.turns.len() < at_once.min(MOST_AT_ONCE)
            && let Some(index) = self.waiting.next()
        {
            let (proc, process) = &self.findings.processes[index];
            let (proc, pid) = (*proc, Pid::from_raw(process.pid as i32));
            let first = self.start(now, pid, watch, tools);
            self.go_on(proc, pid, first);
        }
        (self.turns.is_empty()).then(|| std::mem::take(&mut self.findings))
    }

    /// Takes a rank's next stage, or its trace if there is none.
    fn go_on(&mut self, proc: Proc, pid: Pid, next: Result<Stage, Trace>) {
        match next {
            Ok(stage) => self.turns.push(Turn { proc, pid, stage }),
            Err(trace) => self.findings.traces.entry(trace).or_default().push(proc),
        }
    }

    fn start(
        &self,
        now: Instant,
        pid: Pid,
        watch: &mut Watch,
        tools: &StackTools,
    ) -> Result<Stage, Trace> {
        if now >= self.deadline {
            return Err(Trace::failed("the host ran out of time"));
        }
        if watch.traces(pid) {
            watch.start_capture(pid, self.scope == Scope::All);
            return Ok(Stage::Copying(now + STOP_TIMEOUT));
        }
        // This is checked only now, since an earlier query's tool may have held the rank.
        match Status::of(pid).id("TracerPid") {
            Some(tracer) if tracer == Pid::this() => Err(Trace::failed("it has crashed")),
            Some(_) => Err(Trace::failed("it is in a debugger")),
            None => {
                let walk = Walk::start(now, pid, None, self.scope, tools);
                walking(now, walk.map_err(Trace::failed)?)
            }
        }
    }

    pub(super) fn handle_exit(&mut self, pid: Pid) {
        for turn in &mut self.turns {
            if let Stage::Walking(walk) = &mut turn.stage {
                walk.handle_exit(pid);
            }
        }
    }
}

fn walking(now: Instant, walk: Walk) -> Result<Stage, Trace> {
    match walk.is_running(now) {
        true => Ok(Stage::Walking(walk.into())),
        false => Err(walk.finish()),
    }
}
