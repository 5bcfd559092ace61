//! Reports what this node's ranks ask of their PMIx server, and how they end.

use std::time::Instant;

use nix::unistd::Pid;
use prun_pmix_server::Stage;

use crate::agent::output::PipeId;
use crate::agent::pmix_host::{PmixDemand, WireUp};
use crate::agent::torch_ranks::recorded_exception;
use crate::sys::processes::Stat;
use crate::sys::reap::Remains;
use crate::wire::node_event::{Cause, NodeEvent, RankFailure};
use crate::wire::{Chunk, Proc, Up};
use crate::{Exit, Stream, Usage};

use super::Local;

impl Local {
    pub(super) fn serve_demands(&mut self, now: Instant, buffer: &mut [u8]) {
        while let Some(demand) = self.wire_up.as_mut().and_then(WireUp::poll) {
            match demand {
                PmixDemand::Send(Up::Modex(_)) if self.stays => {}
                PmixDemand::Ask(asker, mut request) => {
                    self.site.skipped.withhold_from(&mut request);
                    let event = NodeEvent::Asked(asker, request.into());
                    self.messages.push_back(Up::Events(vec![event]));
                }
                PmixDemand::Send(message) => self.messages.push_back(message),
                PmixDemand::Log(proc, text) => {
                    match self.ranks.find(proc).map(|rank| rank.stderr) {
                        Some(Some(pipe)) => self.outputs.inject(pipe, text),
                        Some(None) => {
                            let (stream, bytes) = (Stream::Stderr, text.into());
                            self.messages.push_back(Up::Output(Chunk {
                                proc,
                                stream,
                                bytes,
                            }))
                        }
                        None => {}
                    }
                }
                PmixDemand::Remove(paths) => {
                    paths.iter().for_each(|path| self.site.folders.note(path))
                }
                PmixDemand::Abort {
                    proc,
                    code,
                    message,
                } => {
                    let rank = self.ranks.find(proc).map(|rank| (rank.pid, rank.stderr));
                    self.fail(now, proc, rank, Cause::Abort { code, message }, buffer);
                }
            }
        }
    }

    fn fail(
        &mut self,
        now: Instant,
        proc: Proc,
        rank: Option<(Pid, Option<PipeId>)>,
        cause: Cause,
        buffer: &mut [u8],
    ) {
        let stderr_tail = rank
            .and_then(|(_, pipe)| Some(self.outputs.stderr_tail(now, pipe?, buffer)))
            .unwrap_or_default()
            .into();
        let pid = rank.map_or(0, |(pid, _)| pid.as_raw());
        self.report(NodeEvent::Failed(Box::new(RankFailure {
            proc,
            pid,
            cause,
            stderr_tail,
        })));
    }

    /// Whether a rank's peers may have seen an end that has not been reported yet. The process of a
    /// wrapper script outlives its program, whose connection then shows the end.
    pub(super) fn is_any_rank_dying(&self) -> bool {
        let is_exiting = |pid| Stat::of(pid).is_none_or(|stat| stat.is_exiting());
        self.starting > 0
            || self.backtraces.any_held(&self.crash_watch)
            || self.ranks.running().any(|rank| is_exiting(rank.pid))
            || self.wire_up.as_ref().is_some_and(WireUp::any_disconnected)
    }

    /// A child that is no login has ended.
    pub(in crate::agent) fn handle_exit(
        &mut self,
        now: Instant,
        pid: Pid,
        exit: Exit,
        remains: Remains,
        buffer: &mut [u8],
    ) {
        self.probe.handle_exit(pid);
        let note = self.tools.handle_exit(pid, exit);
        self.note(note);
        self.backtraces.handle_exit(pid);
        self.crash_watch.forget(pid);
        // A task's tracer may hear of its end too, but it is slurmstepd's word that counts.
        if self.ranks.is_slurm_task(pid) {
            return;
        }
        self.may_have_orphans = true;
        if self.starting > 0 && self.ranks.proc_of(pid).is_none() {
            self.early_exits.insert(pid, (exit, remains));
        }
        self.end_rank(now, pid, exit, remains, buffer);
    }

    pub(super) fn end_rank(
        &mut self,
        now: Instant,
        pid: Pid,
        exit: Exit,
        remains: Remains,
        buffer: &mut [u8],
    ) {
        let used = remains.used.as_ref();
        let Some((proc, wire_up)) = self.ranks.proc_of(pid).zip(self.wire_up.as_mut()) else {
            self.ranks.remove(pid);
            return;
        };
        let stage = wire_up.rank_exited(proc);
        let unfinalized = (stage == Stage::Joined).then(|| wire_up.unfinalized_client(proc));
        self.any_cut_short |= exit != Exit::Code(0) || stage == Stage::Joined;
        self.any_killed |=
            !matches!(exit, Exit::Code(..=128)) || self.ranks.is_ending() && exit != Exit::Code(0);
        // An abort that it asked for is the cause, and must be heard first.
        self.serve_demands(now, buffer);
        let rank = self.ranks.remove(pid);
        if let Some((since, used)) = rank.as_ref().and_then(|rank| rank.measured_since).zip(used) {
            self.report(NodeEvent::Used(
                proc,
                Usage::new(since.elapsed(), used).into(),
            ));
        }
        let error_file = rank.as_ref().and_then(|rank| rank.error_file.as_ref());
        let recorded =
            error_file.and_then(|file| recorded_exception(file, exit, self.ranks.is_ending()));
        if let Some(rank) = rank.as_ref().filter(|_| exit != Exit::Code(0)) {
            self.explain_end(rank, exit, remains.dumped_core);
        }
        let rank = rank.map(|rank| (rank.pid, rank.stderr));
        self.inputs.close(proc);
        let cause = match exit {
            _ if recorded.is_some() => None,
            _ if self.ranks.is_ending() => None,
            // A task that is not in MPI is Slurm's affair, however it ends.
            _ if used.is_none() && stage != Stage::Joined => None,
            Exit::Code(0) => unfinalized.map(Cause::Unfinalized),
            // A wrapper script passes on the SIGKILL of its program as a status.
            _ if exit.status() == 137
                && (self.oom_kills.as_ref().zip(used)).is_some_and(|(kills, used)| {
                    kills.explain(used.ru_maxrss as u64 * 1024, self.most_ranks)
                }) =>
            {
                Some(Cause::OutOfMemory)
            }
            _ => Some(Cause::Exit(exit)),
        };
        if let Some(cause) = cause {
            if stage == Stage::NeverJoined {
                self.note(self.site.containers.take_note_on_failure());
            }
            self.fail(now, proc, rank, cause, buffer);
        }
        if let Some((cause, traceback)) = recorded {
            self.report(NodeEvent::Failed(Box::new(RankFailure {
                proc,
                pid: pid.as_raw(),
                cause,
                stderr_tail: traceback.into(),
            })));
        }
        self.report(NodeEvent::Exited { proc, exit, stage });
    }
}
