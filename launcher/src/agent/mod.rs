//! The process that serves one host: it starts other hosts' agents and this host's ranks.
//!
//! One thread waits on the link to the parent, the children, the ranks' pipes and signals. When
//! the link ends, for whatever reason, so does everything below it, but for the processes that a
//! successful job has left running.

mod buffering;
mod check_request;
mod container;
mod crash;
mod gdb;
mod host_check;
pub(crate) mod host_inventory;
pub(crate) mod keeper;
mod line_buffer;
mod listening_login;
mod oom;
mod output;
mod pmix_host;
pub(crate) mod pmix_tools;
mod preload;
mod preload_refcount;
mod program;
mod rank_launch;
mod rank_probe;
mod rank_processes;
pub(crate) mod session_dirs;
mod shm_segments;
mod signal_dedup;
mod singletons;
mod skipped_probes;
mod slurm_kill_wait;
mod slurm_step;
mod slurm_tasks;
mod stack_frames;
mod stack_tracer;
mod stack_walk;
mod stdin;
mod stepd_socket;
mod this_node;
mod torch_ranks;
mod worker_thread;

use std::io::{self, PipeReader, Read};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use nix::sys::signalfd::SignalFd;
use nix::unistd::Pid;

use crate::relay::{Action, LOCAL, Relay};
use crate::remote::{self, Children};
use crate::sys::poll::Wait;
use crate::sys::reap::{self, Change};
use crate::wire::link::{Link, READ_SIZE};
use crate::wire::node_event::{NodeEvent, Step};
use crate::wire::{Down, Up};
pub(crate) use host_check::program::print_mpi_version;
use keeper::{AgentSetup, KEEPER_GONE};
pub(crate) use rank_launch::raise_open_files;
use session_dirs::SessionDirs;
use slurm_tasks::SlurmTasks;
use this_node::Local;

/// How long logins have to end by themselves once the link to the parent is gone.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(1);
/// How long srun has after a job that ran to its end, for epilogs and its own books.
const SRUN_SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);

/// A parent that was cut off in the middle of its first message would otherwise keep us for ever.
const START_TIMEOUT: Duration = Duration::from_secs(300);

/// How many ends and stops of processes are handled in one go.
const MOST_CHANGES: usize = 1024;

#[derive(Clone, Copy)]
enum Source {
    Parent,
    Signals,
    TaskSignals,
    Children(remote::Source),
    Local(this_node::Source),
}

impl From<remote::Source> for Source {
    fn from(source: remote::Source) -> Self {
        Self::Children(source)
    }
}

struct Agent {
    keeper: Option<Pid>,
    parent: Link,
    signals: SignalFd,
    task_signals: Option<PipeReader>,
    relay: Relay,
    children: Children,
    local: Local,
    buffer: Vec<u8>,
    /// Whether a host here or below has failed.
    any_host_failed: bool,
    /// When the ranks below are killed, once they have been told to end.
    kill_at: Option<Instant>,
}

/// Serves until the job is over or the parent is gone, and gives the agent's exit status. The error
/// is for the parent's report.
pub(crate) fn serve(mut own: AgentSetup, folders: SessionDirs) -> io::Result<i32> {
    let deadline = Instant::now() + START_TIMEOUT;
    match own.parent.receive(&mut vec![0; READ_SIZE], Some(deadline)) {
        Ok(orders) => Agent::serve(own, orders, folders, None),
        Err(error) if error.kind() == io::ErrorKind::InvalidData => Err(error),
        Err(_) => Ok(0),
    }
}

/// Serves the tasks that slurmstepd starts on this node under the srun plugin.
pub(crate) fn serve_slurm_tasks() -> io::Result<i32> {
    let _ = nix::sys::prctl::set_name(c"prun-agent");
    nix::sys::prctl::set_child_subreaper(true)?;
    let folders = SessionDirs::choose()?;
    let mut tasks = SlurmTasks::open(&folders)?;
    match tasks.join_root() {
        Some((parent, orders)) => {
            Agent::serve(AgentSetup::new(None, parent)?, orders, folders, Some(tasks))
        }
        None => {
            tasks.finish(false, || folders.remove());
            Ok(0)
        }
    }
}

impl Agent {
    /// `orders` are the parent's first messages.
    fn serve(
        own: AgentSetup,
        orders: Vec<Down>,
        folders: SessionDirs,
        tasks: Option<SlurmTasks>,
    ) -> io::Result<i32> {
        let mut orders = orders.into_iter();
        let Some(Down::Start(start)) = orders.next() else {
            return Err(io::Error::other("its parent sent no launch message"));
        };
        // A head beside srun never has ranks. Slurm kills it and its keeper when a batch script ends.
        if start.step.is_empty() && own.callers.is_empty() {
            folders.make()?;
        }
        let local = Local::new(
            &start,
            folders,
            own.input,
            own.task_signals.is_some(),
            tasks,
        )?;
        let mut agent = Self {
            keeper: own.keeper,
            parent: own.parent,
            signals: own.signals,
            task_signals: own.task_signals,
            children: Children::new(&start, local.environment(), own.secret, own.callers),
            relay: Relay::new(Instant::now(), start),
            local,
            buffer: vec![0; READ_SIZE],
            any_host_failed: false,
            kill_at: None,
        };
        orders.for_each(|message| agent.relay.handle_down(message));
        let result = agent.run();
        let status = agent.part();
        result.map(|()| status)
    }

    fn run(&mut self) -> io::Result<()> {
        let mut leaving = false;
        loop {
            self.pump()?;
            if !leaving && self.relay.is_spent() && self.local.is_spent() && !reap::has_children() {
                self.parent.send(&Up::Bye);
                leaving = true;
            }
            self.parent.flush();
            if leaving && self.parent.finish() {
                return Ok(());
            }
            let mut wait = Wait::new();
            self.parent.watch(&mut wait, Source::Parent);
            self.watch_here(&mut wait);
            self.children.watch(&mut wait);
            wait.until(Some(self.relay.deadline()));
            for source in wait.run() {
                let now = Instant::now();
                match source {
                    Source::Parent if self.read_parent()? => {}
                    Source::Parent => return Ok(()),
                    Source::Children(source) => {
                        (self.children).handle_ready(now, source, &mut self.buffer, &mut self.relay)
                    }
                    source => self.handle_here(now, source),
                }
            }
        }
    }

    /// Waits for what happens on this host, with or without a parent.
    fn watch_here(&self, wait: &mut Wait<Source>) {
        wait.readable(&self.signals, Source::Signals);
        self.task_signals
            .iter()
            .for_each(|pipe| wait.readable(pipe, Source::TaskSignals));
        self.local.watch(wait);
    }

    fn handle_here(&mut self, now: Instant, source: Source) {
        match source {
            Source::Signals => self.read_signals(now),
            Source::TaskSignals => {
                let mut signal = [0];
                match self
                    .task_signals
                    .as_mut()
                    .map(|pipe| pipe.read(&mut signal))
                {
                    Some(Ok(1)) => self.local.handle_slurm_signal(now, signal[0].into(), false),
                    _ => self.task_signals = None,
                }
            }
            Source::Local(source) => self.local.handle_ready(now, source, &mut self.buffer),
            Source::Parent | Source::Children(_) => {}
        }
    }

    /// Does what is due, and passes messages on until none is left.
    fn pump(&mut self) -> io::Result<()> {
        self.dispatch()?;
        self.children.advance(Instant::now(), &mut self.relay);
        // The children have their orders by now, and work while this node does.
        self.advance_local();
        self.dispatch()?;
        self.children.flush();
        Ok(())
    }

    fn advance_local(&mut self) {
        self.local
            .advance(&mut self.buffer, || self.children.processes());
    }

    fn dispatch(&mut self) -> io::Result<()> {
        let now = Instant::now();
        if self.relay.is_beat_due(now) {
            self.children.check_acknowledged(&mut self.relay);
            if self.parent.is_acknowledged() {
                self.relay.handle_heard(None);
            }
        }
        loop {
            while let Some(message) = self.local.poll() {
                self.relay.handle_up(now, LOCAL, message);
            }
            match self.relay.poll(now) {
                None => return Ok(()),
                // A parent that does not read needs no more proof of life than it has.
                Some(Action::Up(Up::Ping)) if self.parent.has_backlog() => {}
                Some(Action::Up(message)) => {
                    self.any_host_failed |= matches!(&message, Up::Events(all) if all.iter().any(|news| matches!(news, NodeEvent::HostError(_))));
                    self.parent.send(&message);
                }
                Some(Action::Down(ports, message)) => {
                    if let Down::Stop { grace, .. } = message {
                        let due = crate::sys::poll::after(now, grace);
                        self.kill_at = Some(self.kill_at.map_or(due, |other| other.min(due)));
                    }
                    if let Down::Launch(_) = message {
                        self.local.expect_tools(now, ports.contains(&LOCAL));
                    }
                    self.children.send(&ports, &message);
                    if ports.contains(&LOCAL) {
                        self.local.handle_down(now, message);
                    }
                }
                Some(Action::Connect(port, target)) => self.children.connect(now, port, target),
                Some(Action::Step(step, targets)) => {
                    let environment = self.local.environment();
                    let (files, relay) = (self.local.open_files(), &mut self.relay);
                    (self.children).start_step(&step, &targets, environment, files, relay);
                }
                Some(Action::Close(LOCAL)) => {
                    return Err(io::Error::other("an internal message was invalid"));
                }
                Some(Action::Close(port)) => self.children.close(port),
                Some(Action::CutOff(why)) => return Err(io::Error::other(why)),
            }
        }
    }

    /// Whether the link is still there.
    fn read_parent(&mut self) -> io::Result<bool> {
        let Ok(bytes) = self.parent.read(&mut self.buffer) else {
            return Ok(false);
        };
        if !bytes.is_empty() {
            self.relay.handle_heard(None);
        }
        for message in self.parent.decode(bytes) {
            self.relay.handle_down(message.map_err(io::Error::other)?);
        }
        Ok(true)
    }

    fn read_signals(&mut self, now: Instant) {
        while let Ok(Some(info)) = self.signals.read_signal() {
            let signal = info.ssi_signo as i32;
            let under_slurm =
                self.task_signals.is_some() || self.children.has_steps() || self.keeper.is_none();
            let why = match Signal::try_from(signal) {
                Ok(Signal::SIGCHLD) => continue,
                Ok(KEEPER_GONE) => "its prun-keeper process was killed".into(),
                _ if under_slurm && slurm_step::sent_by_slurm(&info) => {
                    self.local.handle_slurm_signal(now, signal, true);
                    continue;
                }
                Ok(Signal::SIGTERM | Signal::SIGINT | Signal::SIGHUP) => {
                    format!("its daemon got {}", crate::text::signal_name(signal))
                }
                _ => continue,
            };
            self.local
                .report(NodeEvent::host_error(self.local.node(), Step::Lost, why));
        }
        // Traced ranks may stop as fast as they are let go, and the links must have their turn.
        for _ in 0..MOST_CHANGES {
            match reap::next_change() {
                Ok(Some(Change::Ended(pid, exit, _))) if self.children.handle_exit(pid, exit) => {}
                Ok(Some(Change::Ended(pid, exit, remains))) => {
                    (self.local).handle_exit(now, pid, exit, remains, &mut self.buffer)
                }
                Ok(Some(Change::Stopped(thread, stop))) => {
                    self.local.handle_trace_stop(Instant::now(), thread, stop)
                }
                Ok(None) | Err(_) => return,
            }
        }
        let _ = nix::sys::signal::raise(Signal::SIGCHLD);
    }

    /// Ends everything that this agent started, and gives its exit status.
    fn part(mut self) -> i32 {
        let now = Instant::now();
        let leaving = [self.children.hang_up(), self.local.tool_servers()].concat();
        let kill_at = self
            .kill_at
            .unwrap_or(crate::sys::poll::after(now, self.local.grace()));
        let deadline = match self.relay.is_done() {
            _ if self.any_host_failed || !self.relay.is_launched() => now + SHUTDOWN_TIMEOUT,
            true if !self.children.has_steps() => now + SHUTDOWN_TIMEOUT,
            true => now + SRUN_SHUTDOWN_TIMEOUT,
            false if !self.children.has_dependants() => now + SHUTDOWN_TIMEOUT,
            // The agents below do not outlive srun or this agent, so their ranks' grace comes first.
            false => kill_at.max(now) + 2 * SHUTDOWN_TIMEOUT,
        };
        self.local.hang_up(now);
        let mut next_sign = now + SHUTDOWN_TIMEOUT;
        loop {
            // Nobody takes the output any more, and no rank must wait for that.
            self.local
                .handle_down(Instant::now(), Down::Credit(u32::MAX));
            self.advance_local();
            while self.local.poll().is_some() {}
            let now = Instant::now();
            let awaits_logins = now < deadline && leaving.iter().any(|&it| reap::owns_group(it));
            if !awaits_logins && !self.local.in_grace() {
                break;
            }
            if now >= next_sign {
                self.keeper.into_iter().for_each(keeper::ask_for_time);
                next_sign = now + SHUTDOWN_TIMEOUT;
            }
            let mut wait = Wait::new();
            self.watch_here(&mut wait);
            wait.until(awaits_logins.then_some(deadline));
            wait.until(Some(next_sign));
            wait.run()
                .for_each(|source| self.handle_here(Instant::now(), source));
        }
        self.local.release_crashed();
        let leaves_processes = self.local.leaves_processes();
        if leaves_processes {
            let logins = [self.children.processes(), self.local.tool_processes()].concat();
            (logins.into_iter()).for_each(|login| reap::signal_group(login, libc::SIGKILL));
        } else {
            reap::kill_descendants();
        }
        self.local.remove_files();
        match leaves_processes {
            true => keeper::LEFT_PROCESSES,
            false => 0,
        }
    }
}
