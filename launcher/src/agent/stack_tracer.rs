//! Runs `eu-stack` or `gdb` on each of a node's ranks, a few at a time.

use std::ffi::CString;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::unistd::Pid;

use super::host_check::command;
use super::stack_frames::{self, MOST_FRAMES, Tool};
use crate::sys::processes::is_traced;
use crate::sys::spawn::c_string;
use crate::sys::{self, reap};
use crate::variables::Table;
use crate::wire::Proc;
use crate::wire::query::{Findings, TRACE_TIMEOUT, Trace};

/// A rank that is stuck inside the kernel cannot be stopped, and its tool would wait for ever.
const ONE_RANK: Duration = Duration::from_secs(30);
/// A debugger may take hundreds of megabytes, beside ranks that fill the node.
const MOST_AT_ONCE: usize = 8;
const MOST_OUTPUT: u64 = 16 << 20;

struct Run {
    proc: Proc,
    pid: Pid,
    tool: Tool,
    output: File,
    deadline: Instant,
}

pub(super) struct Tracer {
    findings: Findings,
    full: bool,
    deadline: Instant,
    /// Indexes into the findings' processes.
    waiting: std::ops::Range<usize>,
    runs: Vec<Run>,
}

impl Tracer {
    pub(super) fn new(now: Instant, mut findings: Findings, full: bool) -> Self {
        // If time runs out, those that are left read as one range.
        findings.processes.sort_unstable_by_key(|(proc, _)| *proc);
        Self {
            waiting: 0..findings.processes.len(),
            findings,
            full,
            deadline: now + TRACE_TIMEOUT,
            runs: Vec::new(),
        }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.runs.iter().map(|run| run.deadline).min()
    }

    fn record(&mut self, proc: Proc, trace: Trace) {
        self.findings.traces.entry(trace).or_default().push(proc);
    }

    /// Starts and ends tools. Gives the findings when every rank has had its turn.
    pub(super) fn advance(&mut self, now: Instant, environment: &Table) -> Option<Findings> {
        while let Some(index) = self.runs.iter().position(|run| run.deadline <= now) {
            let run = self.runs.swap_remove(index);
            reap::signal_group(run.pid, libc::SIGKILL);
            self.record(run.proc, Err(format!("{} took too long", run.tool.name())));
        }
        let at_once = std::thread::available_parallelism().map_or(1, usize::from);
        while self.runs.len() < at_once.min(MOST_AT_ONCE)
            && let Some(index) = self.waiting.next()
        {
            let (proc, process) = self.findings.processes[index].clone();
            match self.start(now, proc, process.pid, environment) {
                Ok(run) => self.runs.push(run),
                Err(why) => self.record(proc, Err(why.to_string())),
            }
        }
        self.runs
            .is_empty()
            .then(|| std::mem::take(&mut self.findings))
    }

    /// Starts a tool on one rank. The error is shown in place of the rank's stack.
    fn start(&self, now: Instant, proc: Proc, pid: u32, environment: &Table) -> io::Result<Run> {
        let found = match find_tool(environment) {
            None => Err("the host has neither eu-stack nor gdb; install elfutils"),
            Some(_) if now >= self.deadline => Err("the host ran out of time"),
            // This is checked only now, since an earlier query's tool may have held the rank.
            Some(_) if is_traced(pid) => Err("it is in a debugger"),
            Some(found) => Ok(found),
        };
        let (tool, path) = found.map_err(io::Error::other)?;
        let failed = |error: io::Error| sys::cannot(&format!("run {}", tool.name()), error);
        let output = memfd_create(c"prun-stack", MFdFlags::MFD_CLOEXEC);
        let output = File::from(output.map_err(|errno| failed(errno.into()))?);
        let argv = arguments(tool, pid, self.full).map_err(failed)?;
        Ok(Run {
            proc,
            // The tool gets no variables, so that it fetches no symbols over the network.
            pid: command::start(&path, &argv, &Table::new(), &output).map_err(failed)?,
            tool,
            output,
            deadline: self.deadline.min(now + ONE_RANK),
        })
    }

    pub(super) fn handle_exit(&mut self, pid: Pid) {
        let Some(index) = self.runs.iter().position(|run| run.pid == pid) else {
            return;
        };
        let mut run = self.runs.swap_remove(index);
        let mut said = Vec::new();
        let _ = run.output.rewind();
        let _ = run.output.take(MOST_OUTPUT).read_to_end(&mut said);
        let trace = stack_frames::read(run.tool, &String::from_utf8_lossy(&said), self.full);
        self.record(run.proc, trace);
    }
}

/// eu-stack comes first, as it takes a fraction of gdb's time.
fn find_tool(environment: &Table) -> Option<(Tool, PathBuf)> {
    let find = |tool: Tool| Some((tool, command::find(tool.name(), environment)?));
    find(Tool::EuStack).or_else(|| find(Tool::Gdb))
}

fn arguments(tool: Tool, pid: u32, full: bool) -> io::Result<Vec<CString>> {
    let (pid, most) = (pid.to_string(), MOST_FRAMES.to_string());
    let backtrace = match full {
        true => format!("thread apply all -ascending backtrace {most}"),
        false => format!("backtrace {most}"),
    };
    let mut words = vec![tool.name()];
    match tool {
        Tool::EuStack => {
            words.extend(["--source", "--inlines", "-n", &most]);
            // Unpacking the system's debugging files, as libc's, would take most of the time.
            if !full {
                words.extend(["-1", "--debuginfo-path=:.debug"]);
            }
        }
        Tool::Gdb => {
            words.extend(["-nx", "-batch"]);
            let settings = [
                "set auto-load off",
                "set print address off",
                "set print frame-arguments presence",
            ];
            words.extend(settings.into_iter().flat_map(|setting| ["-iex", setting]));
            words.extend(["-ex", &backtrace]);
        }
    }
    words.extend(["-p", &pid]);
    words.into_iter().map(c_string).collect()
}
