//! Reports the crashes of this node's ranks.

use std::time::Instant;

use nix::sys::resource::getrlimit;
use nix::unistd::Pid;

use super::Local;
use crate::agent::crash::core_dump::{self, Victim};
use crate::agent::rank_processes::Rank;
use crate::api::crash;
use crate::sys::ptrace::Stop;
use crate::sys::reap;
use crate::wire::node_event::NodeEvent;
use crate::{Crash, Exit, Limit};

impl Local {
    pub(in crate::agent) fn handle_trace_stop(&mut self, now: Instant, thread: Pid, stop: Stop) {
        self.crash_watch.handle_stop(now, thread, stop);
    }

    /// A task that slurmstepd has started has stopped at its exec.
    pub(super) fn trace_task(&mut self, now: Instant, index: usize) {
        let pid = self.tasks.as_mut().and_then(|it| it.take_stopped(index));
        if let Some((proc, pid)) = pid.and_then(|pid| Some((self.ranks.proc_of(pid)?, pid))) {
            self.crash_watch.add(now, proc, pid);
            reap::send(pid.as_raw(), libc::SIGCONT);
        }
    }

    pub(super) fn report_crashes(&mut self, now: Instant) {
        for note in self.crash_watch.advance(now) {
            self.report(NodeEvent::Note(self.node(), note));
        }
        while let Some((proc, crash)) =
            (self.backtraces).poll(now, &mut self.crash_watch, &self.stack_tools)
        {
            self.report(NodeEvent::Crashed(proc, crash.into()));
        }
    }

    /// Lets the threads end that are held for their backtraces, which not even SIGKILL may do.
    pub(in crate::agent) fn release_crashed(&mut self) {
        self.backtraces.handle_stop(Instant::now(), libc::SIGKILL);
        self.report_crashes(Instant::now());
    }

    /// A rank has failed. If that is by a crash that has not been traced, tells what is known of it.
    pub(super) fn explain_end(&mut self, rank: &Rank, exit: Exit, dumped_core: bool) {
        // A wrapper script passes on the signal that has ended its program as a status.
        let signal = exit.status().wrapping_sub(128);
        let is_crash = dumped_core || crash::SIGNALS.contains(&signal.into());
        if self.backtraces.handle_failure(rank.proc) || !is_crash || self.ranks.is_ending() {
            return;
        }
        let is_direct = matches!(exit, Exit::Signal(_));
        let app = (rank.job.app_of(rank.proc.rank)).map(|index| &rank.job.apps[index]);
        let (mut soft, hard) = getrlimit(Limit::Core.resource()).unwrap_or_default();
        // slurmstepd gives a task srun's limit only after the task has started this agent.
        if rank.is_slurm_task()
            && let Ok(text) = std::env::var("SLURM_RLIMIT_CORE")
        {
            soft = text
                .trim_start_matches('U')
                .parse()
                .unwrap_or(soft)
                .min(hard);
        }
        let core = core_dump::describe(&Victim {
            pid: is_direct.then_some(rank.pid),
            dumped: is_direct.then_some(dumped_core),
            signal: signal.into(),
            directory: app.map(|app| app.directory.clone()).unwrap_or_default(),
            limit: rank.job.limits.on_host(Limit::Core, (soft, hard)),
        });
        let crash = Crash {
            signal,
            backtrace: None,
            core,
        };
        self.report(NodeEvent::Crashed(rank.proc, crash.into()));
    }
}
