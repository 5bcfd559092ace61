//! Collects what went wrong in a job, and writes the one report.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use itertools::Itertools;
use prun_pmix_server::Client;

use super::RootCause;
use super::crashes::Crashes;
use super::silent_hosts::SilentHosts;
use crate::spec::Spec;
use crate::text::{counted, last_lines, list, seconds, signal_name};
use crate::wire::node_event::{Cause, HostError, RankFailure, Step};
use crate::wire::{Node, Proc};
use crate::{Exit, Failure, FailureKind, Limit};

/// A host that is lost this soon after a rank has failed is taken for the cause of that.
const SAME_MOMENT: Duration = Duration::from_secs(1);
const LAST_LINES: usize = 5;
/// With more failed hosts than this, messages that differ only in the host's name are folded.
const FOLD_ABOVE: usize = 10;

/// The first thing that went wrong.
pub(super) enum Reason {
    Own(Failure),
    /// See [`Report::host_errors`].
    Hosts,
    /// See [`Report::root_cause`].
    Rank,
    NeverJoined(Proc, Exit),
    Timeout {
        running: usize,
    },
    Stopped(i32),
    Cancelled,
}

#[derive(Default)]
pub(super) struct Report {
    first: Option<(Instant, Reason)>,
    host_errors: Vec<HostError>,
    pub(super) root_cause: RootCause,
    pub(super) crashes: Crashes,
    pub(super) silences: SilentHosts,
    /// The hosts whose agents were not up when the job ended.
    pub(super) awaited: Vec<Node>,
    /// The hosts that never said that their ranks had ended.
    pub(super) unanswered: Vec<Node>,
    pub(super) srun_said: Option<String>,
    /// Where the ranks were at the time limit, if that was asked.
    pub(super) stacks: String,
}

impl Report {
    pub(super) fn has_failed(&self) -> bool {
        self.first.is_some()
    }

    pub(super) fn set(&mut self, now: Instant, reason: Reason) {
        self.first.get_or_insert((now, reason));
    }

    pub(super) fn reason(&self) -> Option<&Reason> {
        self.first.as_ref().map(|(_, reason)| reason)
    }

    /// Forgets what went wrong first, since it was Slurm's doing.
    pub(super) fn excuse(&mut self) {
        self.first = None;
        self.root_cause.excuse_deaths();
    }

    /// The first error of each host that has any.
    pub(super) fn host_errors(&self) -> HashMap<Node, &HostError> {
        let latest_first = self.host_errors.iter().rev();
        latest_first.map(|error| (error.node, error)).collect()
    }

    /// The hosts that a further run had better do without. Slurm ends the whole step when a node
    /// fails, so its verdict counts alone. This host is there, whatever became of its agent.
    pub(super) fn lost_hosts(&self, spec: &Spec) -> Vec<String> {
        let by_slurm = (self.host_errors.iter()).any(|error| error.step == Step::NodeFailure);
        let is_lost = |error: &&HostError| match error.step {
            Step::NodeFailure => true,
            Step::Lost | Step::Login | Step::Srun | Step::Call | Step::Agent => !by_slurm,
            _ => false,
        };
        let nodes = self.host_errors.iter().filter(is_lost).map(|it| it.node);
        let hosts = (nodes.sorted().dedup()).filter_map(|node| spec.hosts().get(node as usize));
        let others = hosts.filter(|host| !host.local);
        others.map(|host| host.name.clone()).collect()
    }

    pub(super) fn add_host_error(&mut self, now: Instant, host_error: HostError) {
        // A silent host may have been given up only because the rank has failed.
        if matches!(self.first, Some((at, Reason::Rank)) if now <= at + SAME_MOMENT)
            && !self.silences.is_silent(host_error.node)
        {
            self.first = None;
        }
        self.set(now, Reason::Hosts);
        self.host_errors.push(host_error);
    }

    /// Slurm signals everything at once, so the effects may be heard of before the cause.
    pub(super) fn cancelled(&mut self, now: Instant) {
        self.first.take_if(|(at, _)| now <= *at + SAME_MOMENT);
        self.set(now, Reason::Cancelled);
    }

    pub(super) fn add_failure(&mut self, now: Instant, failure: RankFailure) {
        self.root_cause.add(now, failure);
        self.set(now, Reason::Rank);
    }

    /// `names` has each node's name.
    pub(super) fn write(
        mut self,
        spec: &Spec,
        names: &[String],
        node_of: impl Fn(Proc) -> Option<Node>,
    ) -> Option<Failure> {
        // Slurm ends the whole step when a node fails, so the other hosts' loss is not reported.
        let is_node_failure = |host_error: &HostError| host_error.step == Step::NodeFailure;
        if self.host_errors.iter().any(is_node_failure) {
            self.host_errors.retain(is_node_failure);
        }
        // The first word from each host is the cause; its agent's end only follows from it.
        self.host_errors.sort_by_key(|host_error| host_error.node);
        self.host_errors.dedup_by_key(|host_error| host_error.node);
        let head = spec.head();
        let host_of = |rank| name(names, node_of(rank).unwrap_or(head));
        let stopped = |signal, what| (FailureKind::Stopped, signal_status(signal), vec![what]);
        let (failed_at, reason) = self.first.take()?;
        let culprit = self.root_cause.culprit().map(|failure| failure.proc);
        let culprit = culprit.filter(|_| matches!(reason, Reason::Rank));
        let (crash, mut crash_lines) = self.crashes.explain(culprit, spec, host_of).unzip();
        let (kind, status, mut lines) = match reason {
            Reason::Own(failure) => return Some(failure),
            Reason::Hosts => describe_hosts(&std::mem::take(&mut self.host_errors), spec, names),
            Reason::Rank => {
                let failure = self.root_cause.culprit()?;
                let rank = failure.proc;
                // Under torchrun's line a rank goes by its number among those of all launchers.
                let mut shown = failure.clone();
                shown.proc.rank = rank
                    .rank
                    .saturating_add(spec.job.torch_options.first_rank());
                let (status, mut lines) = describe_rank(&shown, host_of(rank));
                lines.extend(crash_lines.take().into_iter().flatten());
                let silent = self.silences.around(failed_at);
                if !silent.is_empty() {
                    let hosts = list(silent.into_iter().map(|node| name(names, node)));
                    let what = "not responding when a rank failed, which may be the cause";
                    lines.insert(0, format!("{hosts}: {what}"));
                }
                let others: Vec<_> = self.root_cause.others().collect();
                if !others.is_empty() {
                    let hosts = list(others.iter().map(|&rank| host_of(rank)).unique());
                    let count = counted(others.len(), "other rank");
                    lines.push(format!("{count} failed too, on {hosts}"));
                }
                (FailureKind::Rank(rank), status, lines)
            }
            Reason::NeverJoined(rank, exit) => {
                let end = match exit {
                    Exit::Code(0) => "exited".into(),
                    _ => exit.to_string(),
                };
                let (who, host) = (title(rank), host_of(rank));
                let what = format!(
                    "{who} on {host} {end} without calling MPI_Init or otherwise joining the job, and the other ranks would wait for it for ever"
                );
                (FailureKind::Rank(rank), exit.status().max(1), vec![what])
            }
            Reason::Timeout { running } => {
                let limit = seconds(spec.job.timeout.unwrap_or_default());
                let what = format!(
                    "timeout: the job reached its time limit of {limit}, with {} running",
                    counted(running, "rank")
                );
                (FailureKind::Timeout, 124, vec![what])
            }
            Reason::Cancelled => {
                // The errors that follow from a cancellation are not reported.
                self.host_errors.retain(is_node_failure);
                let said = self.srun_said.take().unwrap_or_default();
                let why = match said.lines().find_map(|line| line.split_once("DUE TO ")) {
                    Some((_, why)) => why.trim_end_matches([' ', '*']).to_lowercase(),
                    None => "scancel, or another SIGTERM for its step".into(),
                };
                stopped(libc::SIGTERM, format!("Slurm ended the job: {why}"))
            }
            Reason::Stopped(signal) => {
                let name = signal_name(signal);
                stopped(signal, format!("the job was stopped by {name}"))
            }
        };
        lines.extend(crash_lines.into_iter().flatten());
        lines.extend(self.stacks.lines().map(String::from));
        lines.extend(host_lines(&self.host_errors, names));
        let said = self.srun_said.unwrap_or_default();
        lines.extend(said.lines().map(|line| format!("| {line}")));
        for (nodes, what) in [
            (&self.awaited, "still waiting for"),
            (&self.unanswered, "the ranks may still be running on"),
        ] {
            if !nodes.is_empty() {
                let hosts = list(nodes.iter().map(|&node| name(names, node)));
                lines.push(format!("{what} {hosts}"));
            }
        }
        let mut failure = Failure::new(kind, status, lines.join("\n  "));
        failure.crash = crash.map(Box::new);
        Some(failure)
    }
}

fn signal_status(signal: i32) -> u8 {
    Exit::Signal(signal as u8).status()
}

fn name(names: &[String], node: Node) -> &str {
    names
        .get(node as usize)
        .map_or("an unknown host", String::as_str)
}

pub(super) fn title(Proc { job, rank }: Proc) -> String {
    match job {
        0 => format!("rank {rank}"),
        _ => format!("rank {rank} of spawned job {job}"),
    }
}

pub(super) fn describe_rank(failure: &RankFailure, host: &str) -> (u8, Vec<String>) {
    let (status, what) = match &failure.cause {
        Cause::Exit(exit) => (exit.status(), exit.to_string()),
        Cause::Exception { exit, message, .. } => {
            let first = message.lines().next().unwrap_or_default();
            let message = last_lines(first.as_bytes(), 1).pop().unwrap_or_default();
            (exit.status(), format!("raised {message}"))
        }
        Cause::OutOfMemory => (
            signal_status(libc::SIGKILL),
            "was killed by SIGKILL, from the kernel's out-of-memory killer".into(),
        ),
        Cause::Unfinalized(client) => {
            let call = match client {
                Client::Transport => "prun_team_free or prun_worker_free (in Rust, drop)",
                Client::Pmi => "MPI_Finalize",
                _ => "MPI_Finalize or PMIx_Finalize",
            };
            let what = format!("exited without calling {call}, which the other ranks may wait for");
            (1, what)
        }
        Cause::Abort { code, message } => {
            let message = last_lines(message.as_bytes(), 1).pop();
            let message = message.map_or(String::new(), |it| format!(": {it}"));
            // A code of 256 must not pass for success.
            let status = (*code as u8).max(u8::from(*code != 0));
            (status, format!("aborted the job with code {code}{message}"))
        }
    };
    let (who, pid) = (title(failure.proc), failure.pid);
    let mut lines = vec![format!("{who} on {host} (pid {pid}) {what}")];
    let said = last_lines(&failure.stderr_tail, LAST_LINES);
    lines.extend(said.iter().map(|line| format!("| {line}")));
    if let Cause::Exit(Exit::Signal(signal)) = failure.cause {
        lines.extend(reached_limit(signal.into()));
    }
    (status, lines)
}

/// Names the limit at which the kernel sends this signal. It may be one that only a login node was
/// meant to have.
fn reached_limit(signal: i32) -> Option<String> {
    let (what, limit) = match signal {
        libc::SIGXCPU => ("CPU time", Limit::Cpu),
        libc::SIGXFSZ => ("a file's size", Limit::FileSize),
        _ => return None,
    };
    Some(format!(
        "the kernel sends that at the limit on {what}; by default, ranks get `ulimit -{}` from the shell that starts the job (see --propagate)",
        limit.letter()
    ))
}

/// What a host that failed at a step could not do, and the way out.
pub(crate) fn explain(step: Step) -> (&'static str, Option<&'static str>) {
    match step {
        Step::Login => (
            "cannot log in",
            Some("`ssh HOST true` must work from here without a prompt"),
        ),
        Step::Install => (
            "cannot copy prun there",
            Some("install this version of prun there, and name its directory with --prefix"),
        ),
        Step::Srun => ("cannot start the daemon with srun", None),
        Step::Call => (
            "cannot reach its daemon",
            Some(
                "a firewall must let this host open TCP connections to the nodes; name the open ports with --port-range, or use --launcher ssh",
            ),
        ),
        Step::NoInput => (
            "the remote shell does not forward stdin, which prun needs",
            Some(
                "make it forward stdin, as `kubectl exec -i` does; or add --allow-unencrypted, which connects over TCP and needs prun at the same path on that host",
            ),
        ),
        Step::Agent => ("cannot start the daemon", None),
        Step::Preload => ("cannot preload", None),
        Step::Directory => (
            "cannot start the ranks",
            Some("create it, or choose another with --wdir"),
        ),
        Step::FindProgram => ("cannot find the program", None),
        Step::ExecProgram => ("cannot run the program", None),
        Step::Spawn => ("cannot start the ranks", None),
        Step::WireUp => ("cannot connect the ranks", None),
        Step::Pool => ("cannot start the pool", None),
        Step::Lost | Step::NodeFailure => ("lost", None),
    }
}

fn describe_hosts(
    host_errors: &[HostError],
    spec: &Spec,
    names: &[String],
) -> (FailureKind, u8, Vec<String>) {
    let steps = || host_errors.iter().map(|error| error.step);
    let all = |among: &[Step]| steps().all(|step| among.contains(&step));
    let (kind, status) = match () {
        () if all(&[Step::FindProgram]) => (FailureKind::Program, 127),
        () if all(&[Step::FindProgram, Step::ExecProgram]) => (FailureKind::Program, 126),
        () => (FailureKind::Host, 125),
    };
    let mut lines = host_lines(host_errors, names);
    if let failed @ 2.. = host_errors.len() {
        let hosts = counted(spec.hosts().len().max(failed), "host");
        lines.insert(0, format!("{failed} of {hosts} failed"));
    }
    let elsewhere = host_errors
        .iter()
        .any(|host_error| host_error.step == Step::FindProgram && host_error.node != spec.head());
    let copy = (elsewhere && !spec.job.preload_binary)
        .then_some("if only this host has the program, --preload-binary copies it to the others");
    let advice = steps().filter_map(|step| explain(step).1).chain(copy);
    lines.extend(advice.sorted().dedup().map(String::from));
    (kind, status, lines)
}

/// A line for each different error, with the hosts that have it.
pub(super) fn host_lines(host_errors: &[HostError], names: &[String]) -> Vec<String> {
    let mut groups: Vec<(Step, String, Vec<&str>)> = Vec::new();
    let mut known = HashMap::new();
    for host_error in host_errors {
        let host = name(names, host_error.node);
        let detail = if host_errors.len() > FOLD_ABOVE {
            host_error.detail.replace(&format!(" {host}"), " HOST")
        } else {
            host_error.detail.clone()
        };
        let index = *known
            .entry((host_error.step, detail.clone()))
            .or_insert_with(|| {
                groups.push((host_error.step, detail, Vec::new()));
                groups.len() - 1
            });
        groups[index].2.push(host);
    }
    let line = |(step, detail, hosts): (Step, String, Vec<&str>)| {
        let detail = detail.replace('\n', "\n    ");
        format!("{}: {}: {detail}", list(hosts), explain(step).0)
    };
    groups.into_iter().map(line).collect()
}
