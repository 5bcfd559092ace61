//! Answers questions about one node's ranks.

use std::collections::VecDeque;
use std::fs;
use std::time::Instant;

use nix::unistd::Pid;
use prun_binding::CpuSet;
use prun_pmix_server::linkage::Libraries;

use super::crash::watch::Watch;
use super::stack_tracer::Tracer;
use super::stack_walk::StackTools;
use crate::api::snapshot::{Process, State};
use crate::sys::processes::{ProcessTree, Stat, Status};
use crate::sys::spawn::Mask;
use crate::wire::Proc;
use crate::wire::query::{Findings, Question};

/// What the agent knows of a rank that is running.
pub(crate) struct ProbedRank {
    pub(crate) proc: Proc,
    pub(crate) pid: Pid,
    pub(crate) joined: bool,
    pub(crate) in_fence: bool,
}

#[derive(Default)]
pub(crate) struct RankProbe {
    /// Only the first tracer runs, since a process takes one debugger at a time.
    tracers: VecDeque<(u32, Tracer)>,
    answers: VecDeque<(u32, Findings)>,
}

impl RankProbe {
    pub(crate) fn ask(
        &mut self,
        now: Instant,
        id: u32,
        question: Question,
        ranks: Vec<ProbedRank>,
    ) {
        let process_tree = ProcessTree::below(ranks.iter().map(|rank| rank.pid).collect());
        let probe = |rank: ProbedRank| Some((rank.proc, describe(&rank, &process_tree)?));
        let findings = Findings {
            processes: ranks.into_iter().filter_map(probe).collect(),
            ..Findings::default()
        };
        match question {
            Question::Stacks { full } => self
                .tracers
                .push_back((id, Tracer::new(now, findings, full))),
            _ => self.answers.push_back((id, findings)),
        }
    }

    /// Does what is due, and gives a question's answer once there is one.
    pub(crate) fn poll(
        &mut self,
        now: Instant,
        watch: &mut Watch,
        tools: &StackTools,
    ) -> Option<(u32, Findings)> {
        if let Some((id, tracer)) = self.tracers.front_mut()
            && let Some(findings) = tracer.advance(now, watch, tools)
        {
            self.answers.push_back((*id, findings));
            self.tracers.pop_front();
        }
        self.answers.pop_front()
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.tracers.front()?.1.deadline()
    }

    /// A child of the agent has ended, which may be one of ours.
    pub(crate) fn handle_exit(&mut self, pid: Pid) {
        if let Some((_, tracer)) = self.tracers.front_mut() {
            tracer.handle_exit(pid);
        }
    }
}

fn describe(rank: &ProbedRank, process_tree: &ProcessTree) -> Option<Process> {
    let processes = process_tree.with_descendants(vec![rank.pid]);
    let worker = worker(&processes, process_tree);
    let stats: Vec<_> = processes.iter().filter_map(Stat::of).collect();
    let cpus: CpuSet = Mask::of(worker).unwrap_or_default().iter().collect();
    Some(Process {
        pid: worker.as_raw() as u32,
        cpus: cpus.to_string(),
        state: match Stat::of(worker)?.state()? {
            'R' => State::Running,
            'D' => State::Blocked,
            'T' => State::Stopped,
            // The agent lets a rank that it traces go on at once, unless a signal has stopped it.
            't' if Status::of(worker).is_traced_by_us() => State::Stopped,
            't' => State::Traced,
            'Z' | 'X' => State::Ending,
            _ => State::Sleeping,
        },
        joined: rank.joined,
        in_fence: rank.in_fence,
        cpu_time: stats.iter().map(Stat::cpu_time).sum(),
        memory: stats.iter().map(Stat::resident_bytes).sum(),
        threads: stats.iter().map(Stat::threads).sum(),
        age: stats.first()?.age(),
    })
}

/// Finds the process that does a rank's work: the first that has loaded an MPI, or else the
/// youngest child of each wrapper in turn.
fn worker(processes: &[Pid], process_tree: &ProcessTree) -> Pid {
    const WRAPPERS: [&str; 12] = [
        "ash", "bash", "csh", "dash", "ksh", "sh", "tcsh", "zsh", "gdb", "perf", "time", "timeout",
    ];
    let has_mpi = |pid: &&Pid| {
        let libraries = Libraries::of_process(pid.as_raw() as u32);
        libraries.is_ok_and(|it| it.mpis().next().is_some())
    };
    if let [only] = processes {
        return *only;
    }
    if let Some(&pid) = processes.iter().find(has_mpi) {
        return pid;
    }
    // A script's own name is its file's, so ask for the interpreter.
    let is_wrapper = |pid: Pid| {
        let program = fs::read_link(format!("/proc/{pid}/exe")).unwrap_or_default();
        WRAPPERS.iter().any(|name| program.ends_with(name))
    };
    let below = |&pid: &Pid| {
        process_tree
            .children(pid)
            .last()
            .filter(|_| is_wrapper(pid))
    };
    let chain = std::iter::successors(Some(processes[0]), below);
    chain.take(processes.len()).last().unwrap_or(processes[0])
}
