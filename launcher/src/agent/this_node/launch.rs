//! Starts a job's ranks on this node, and takes what the worker thread has done.

use std::io;
use std::time::Instant;

use crate::agent::oom::OomKills;
use crate::agent::pmix_host::WireUp;
use crate::agent::program::LaunchError;
use crate::agent::rank_launch::{Started, Starter};
use crate::agent::rank_processes::Rank;
use crate::agent::singletons;
use crate::agent::worker_thread::Worker;
use crate::sys::{cannot, reap};
use crate::wire::launch::{JobInfo, Launch, RemoteJob};
use crate::wire::node_event::{NodeEvent, StartedRanks, Step};
use crate::wire::query::Findings;
use crate::wire::{FIRST, Proc};

use super::Local;

/// What comes back from the worker thread.
pub(super) enum Work {
    Started(Started),
    Launched(Result<StartedRanks, LaunchError>),
    BlockStored(io::Result<()>),
    Answered(u32, Findings),
    Looked(singletons::Finding),
    ContainersStopped(Result<(), String>),
}

impl Local {
    /// Starts the server, unless it runs.
    fn serve(&mut self, job: &JobInfo) -> Result<&mut WireUp, LaunchError> {
        // The survey changes the environment, which is unsound once the server's threads run.
        self.settings = None;

        let given = job
            .forwarded
            .iter()
            .chain(&job.set)
            .map(|(name, value)| (name, value));
        let libpmix = self
            .site
            .environment
            .iter()
            .chain(given)
            .rfind(|(name, _)| *name == "PRUN_LIBPMIX");
        let libpmix = libpmix
            .filter(|(_, path)| !path.is_empty())
            .map(|(_, path)| path.into());
        let wire_up = match &mut self.wire_up {
            Some(wire_up) => wire_up,
            none => none.insert(
                WireUp::start(
                    self.site.node,
                    &self.site.folders,
                    self.site.containers.clone(),
                    libpmix,
                )
                .map_err(|error| (Step::WireUp, error.to_string()))?,
            ),
        };
        Ok(wire_up)
    }

    /// Starts the thread, unless it runs. It is first needed after the survey, which must have none.
    pub(super) fn worker(&mut self) -> io::Result<&Worker<Work>> {
        let worker = self.worker.take().map_or_else(Worker::start, Ok)?;
        Ok(self.worker.insert(worker))
    }

    pub(super) fn launch(&mut self, launch: Launch) -> Result<(), LaunchError> {
        let (site, input, job) = (self.site.clone(), self.input.take(), launch.job.clone());
        let is_first = launch.id == FIRST;
        self.tools.handle_launch(&job);
        let mut starter = Starter::new(launch, site, input, self.serve(&job)?)?;
        for note in std::mem::take(&mut starter.notes) {
            self.report(NodeEvent::Note(self.node(), note));
        }
        if let Some(tasks) = self.tasks.as_mut().filter(|_| is_first) {
            self.ranks.task_group = tasks.find_group();
            for (rank, pid) in tasks.ranks() {
                let proc = Proc { job: FIRST, rank };
                self.site.containers.add_slurm_task(pid);
                (self.wire_up.iter()).for_each(|wire_up| wire_up.rank_started(proc, pid));
                self.ranks.add(Rank {
                    proc,
                    pid,
                    job: job.clone(),
                    stderr: None,
                    measured_since: None,
                    error_file: None,
                });
            }
            if job.debug_options.backtrace {
                let failed = |error| (Step::Spawn, cannot("watch the tasks", error).to_string());
                tasks.stop_at_exec().map_err(failed)?;
            }
            let outcome = starter.release(tasks);
            self.finish_start(outcome);
            return Ok(());
        }
        let worker = self
            .worker()
            .map_err(|error| (Step::Spawn, cannot("start a thread", error).to_string()))?;
        worker.run(|give| {
            give(Work::Launched(
                starter.run(|rank| give(Work::Started(rank))),
            ))
        });
        self.starting += 1;
        if is_first && job.ranks.size() > 1 {
            self.singletons = Some(singletons::Watch::new(Instant::now()));
        }
        // Only now, while the first ranks load.
        (self.oom_kills).get_or_insert_with(|| OomKills::new(Instant::now()));
        Ok(())
    }

    pub(super) fn introduce(&mut self, introduction: RemoteJob) {
        let (node, id) = (self.node(), introduction.id);
        let known = self.serve(&introduction.job).and_then(|wire_up| {
            wire_up
                .introduce(introduction)
                .map_err(|error| (Step::WireUp, error.to_string()))
        });
        self.report(match known {
            Ok(()) => NodeEvent::Introduced(node, id),
            Err((step, detail)) => NodeEvent::host_error(node, step, detail),
        });
    }

    /// Takes what the worker has done.
    pub(super) fn collect_work(&mut self, now: Instant, buffer: &mut [u8]) {
        while let Some(work) = self.worker.as_ref().and_then(Worker::poll) {
            match work {
                // A launch that was given up may bring a rank that has been killed and reaped since.
                Work::Started(rank) if self.starting == 0 && !reap::owns_group(rank.pid) => {}
                Work::Started(rank) => {
                    if let Err(error) = self.add_rank(now, rank, buffer) {
                        let why = cannot("watch a rank's streams", error).to_string();
                        self.report(NodeEvent::host_error(self.node(), Step::Spawn, why));
                    }
                }
                Work::Launched(outcome) if self.starting > 0 => {
                    self.starting -= 1;
                    self.finish_start(outcome);
                }
                Work::Launched(_) => {}
                Work::BlockStored(outcome) => self.finish_block(outcome),
                Work::Answered(id, findings) => self.answer(id, findings),
                Work::Looked(finding) => self.handle_finding(now, finding),
                Work::ContainersStopped(outcome) => self.handle_containers_stopped(outcome),
            }
        }
        if self.abandon_at.take_if(|due| *due <= now).is_some() {
            (0..std::mem::take(&mut self.starting))
                .for_each(|_| self.finish_start(Ok(StartedRanks::default())));
        }
        if self.starting == 0 {
            self.early_exits.clear();
            for signal in std::mem::take(&mut self.signals) {
                self.handle_down(now, signal);
            }
        }
    }

    fn add_rank(&mut self, now: Instant, rank: Started, buffer: &mut [u8]) -> io::Result<()> {
        let Started {
            proc, pid, streams, ..
        } = rank;
        if rank.watched && !self.early_exits.contains_key(&pid) {
            self.crash_watch.add(now, proc, pid);
            reap::signal_group(pid, libc::SIGCONT);
        }
        if let Some(pipe) = streams.stdin {
            self.inputs.add(proc, pipe)?;
        }
        let stdout = self.outputs.add(streams.stdout.0, streams.stdout.1)?;
        let stderr = match streams.stderr {
            Some((kind, pipe)) => self.outputs.add(kind, pipe)?,
            None => stdout,
        };
        if let Some(wire_up) = &self.wire_up {
            wire_up.rank_started(proc, pid);
            (rank.pmi.into_iter()).for_each(|socket| wire_up.serve_pmi_on(proc, socket));
        }
        self.ranks.add(Rank {
            proc,
            pid,
            job: rank.job,
            stderr: Some(stderr),
            measured_since: rank.measured_since,
            error_file: rank.error_file,
        });
        self.most_ranks = self.most_ranks.max(self.ranks.count());
        if let Some((exit, remains)) = self.early_exits.remove(&pid) {
            self.end_rank(now, pid, exit, remains, buffer);
        }
        Ok(())
    }

    pub(super) fn finish_start(&mut self, outcome: Result<StartedRanks, LaunchError>) {
        let node = self.node();
        for line in self.site.skipped.take_explanation() {
            self.events
                .extend(self.verbose.then_some(NodeEvent::Note(node, line)));
        }
        let ranks = outcome.unwrap_or_else(|(step, detail)| {
            self.report(NodeEvent::host_error(node, step, detail));
            StartedRanks::default()
        });
        self.report(NodeEvent::Started(node, ranks.into()));
    }

    pub(super) fn finish_block(&mut self, outcome: io::Result<()>) {
        self.report(match outcome {
            Ok(()) => NodeEvent::Taken {
                nodes: 1,
                more: true,
            },
            Err(error) => {
                let what = format!("write in {}", self.site.folders.temp.display());
                NodeEvent::host_error(self.node(), Step::Preload, cannot(&what, error).to_string())
            }
        });
    }
}
