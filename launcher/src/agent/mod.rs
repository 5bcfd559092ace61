//! The process that serves one host: it starts other hosts' agents and this host's ranks.
//!
//! One thread waits on the link to the parent, the children, the ranks' pipes and signals. When
//! the link ends, for whatever reason, so does everything below it, but for the processes that a
//! successful job has left running.

mod buffering;
mod debugger;
mod echoes;
mod examination;
mod file_claim;
pub(crate) mod folders;
mod input;
mod keeper;
mod lines;
mod local;
mod oom;
mod output;
mod preload;
mod program;
mod ranks;
mod segments;
mod starter;
mod step;
pub(crate) mod survey;
pub(crate) mod wire_up;
mod worker;

use std::io::{self, PipeReader, Read};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use nix::sys::signalfd::SignalFd;
use nix::unistd::Pid;

use crate::remote::{Children, Srun};
use crate::sys::poll::Wait;
use crate::sys::reap::{self, Reaped};
use crate::tree::{Action, LOCAL, PortId, Relay};
use crate::wire::link::{Link, READ_SIZE};
use crate::wire::news::{News, Step};
use crate::wire::secret::Secret;
use crate::wire::{Down, Start, Up};
use folders::Folders;
pub use keeper::run_agent_if_asked;
pub(crate) use keeper::{
    AGENT_FLAG, GREETING, KEEPER_GONE, Mode, SERVED, STILL_ENDING, ask_for_time, run_forked_head,
    serves_as_agent, signal_fd,
};
pub(crate) use lines::Tail;
use local::Local;
pub(crate) use starter::raise_open_files;
pub(crate) use step::sent_by_slurm;

/// How long logins have to end by themselves once the link to the parent is gone.
const PARTING: Duration = Duration::from_secs(1);
/// How long srun has after a job that ran to its end, for epilogs and its own books.
const SRUN_PARTING: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
pub(crate) enum Source {
    Parent,
    Signals,
    TaskSignals,
    Srun,
    Child(PortId),
    Local(local::Source),
}

/// What the keeper hands to the agent.
struct Inheritance {
    keeper: Pid,
    parent: Link,
    signals: SignalFd,
    /// For an agent that Slurm started: the signals that its keeper gets, and the job's secret.
    task_signals: Option<PipeReader>,
    secret: Option<Secret>,
    /// The standard input of the process that launched the job; only the head has it.
    input: Option<OwnedFd>,
}

struct Agent {
    keeper: Pid,
    parent: Link,
    signals: SignalFd,
    task_signals: Option<PipeReader>,
    /// The steps that the head has started; and for further ones, its own start and the secret.
    srun: Vec<Srun>,
    stepper: Option<(Start, Secret)>,
    relay: Relay,
    children: Children,
    local: Local,
    buffer: Vec<u8>,
    /// Whether a host here or below has failed.
    troubled: bool,
    /// Whether it has started agents on its own host, which are its descendants.
    has_local_children: bool,
    /// When the ranks below are killed, once they have been told to end.
    kill_at: Option<Instant>,
}

/// Serves until the job is over or the parent is gone, and gives the agent's exit status. The error
/// is for the parent's report.
fn serve(inheritance: Inheritance, folders: Folders) -> Result<i32, String> {
    let Inheritance {
        keeper,
        mut parent,
        signals,
        task_signals,
        mut secret,
        input,
    } = inheritance;
    let mut buffer = vec![0; READ_SIZE];
    let Some((start, early)) = await_start(&mut parent, &mut buffer)? else {
        return Ok(0);
    };
    let local = folders
        .make()
        .and_then(|()| Local::new(&start, folders, input, task_signals.is_some()))
        .map_err(|error| error.to_string())?;
    let steps = !start.step.is_empty();
    if steps {
        let failed = |error| cannot("make the job's secret", error).to_string();
        secret = Some(Secret::new().map_err(failed)?);
    }
    let stepper = secret
        .clone()
        .filter(|_| steps)
        .map(|secret| (start.clone(), secret));
    let children = Children::new(&start, local.environment(), secret);
    let has_local_children = start.settings.remote.launcher == crate::Launcher::Local
        || start.below.iter().any(|target| target.host.local);
    let relay = Relay::new(Instant::now(), start);
    let mut agent = Agent {
        keeper,
        kill_at: None,
        has_local_children,
        parent,
        signals,
        task_signals,
        srun: Vec::new(),
        stepper,
        relay,
        children,
        local,
        buffer,
        troubled: false,
    };
    agent.start_step();
    early
        .into_iter()
        .for_each(|message| agent.relay.handle_down(message));
    let result = agent.run();
    let status = agent.part();
    result.map(|()| status)
}

/// The first message, and any that came with it.
fn await_start(parent: &mut Link, buffer: &mut [u8]) -> Result<Option<(Start, Vec<Down>)>, String> {
    // A parent that was cut off in the middle of it would otherwise keep us for ever.
    let deadline = Instant::now() + Duration::from_secs(300);
    while Instant::now() < deadline {
        let Ok(bytes) = parent.read(buffer) else {
            return Ok(None);
        };
        let messages: Result<Vec<Down>, _> = parent.decode(bytes).into_iter().collect();
        let mut messages = messages.map_err(|error| error.to_string())?.into_iter();
        match messages.next() {
            Some(Down::Start(start)) => return Ok(Some((start, messages.collect()))),
            Some(_) => return Err("its parent sent orders before a start".into()),
            None => {}
        }
        let mut wait = Wait::new();
        parent.watch(&mut wait, ());
        wait.until(Some(deadline));
        wait.run().for_each(drop);
    }
    Err("its parent never said what to do".into())
}

impl Agent {
    fn run(&mut self) -> Result<(), String> {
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
            self.srun.iter().for_each(|srun| srun.watch(&mut wait));
            wait.until(Some(self.relay.deadline()));
            for source in wait.run() {
                let now = Instant::now();
                match source {
                    Source::Parent if self.read_parent()? => {}
                    Source::Parent => return Ok(()),
                    Source::Srun => self
                        .srun
                        .iter_mut()
                        .for_each(|srun| srun.handle_ready(now, &mut self.buffer, &mut self.relay)),
                    Source::Child(port) => {
                        self.children
                            .handle_ready(now, port, &mut self.buffer, &mut self.relay)
                    }
                    source => self.handle_here(now, source),
                }
            }
        }
    }

    fn start_step(&mut self) {
        let Some((start, secret)) = &self.stepper else {
            return;
        };
        match Srun::start(start, self.local.environment(), secret) {
            Ok(srun) => self.srun.push(srun),
            Err(error) => start.below.iter().for_each(|target| {
                self.local
                    .report(News::trouble(target.node, Step::Srun, error.to_string()))
            }),
        }
    }

    /// What happens on this host, with or without a parent.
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
            Source::Parent | Source::Srun | Source::Child(_) => {}
        }
    }

    /// Does what is due, and passes messages on until none is left.
    fn pump(&mut self) -> Result<(), String> {
        self.srun
            .iter_mut()
            .for_each(|srun| srun.advance(Instant::now(), &mut self.relay));
        self.dispatch()?;
        self.children.advance(Instant::now(), &mut self.relay);
        // The children have their orders by now, and work while this node does.
        self.advance_local();
        self.dispatch()?;
        self.children.flush();
        Ok(())
    }

    fn advance_local(&mut self) {
        let logins = || logins(&self.children, &self.srun);
        self.local.advance(&mut self.buffer, logins);
    }

    fn dispatch(&mut self) -> Result<(), String> {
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
                    self.troubled |= matches!(&message, Up::News(all) if all.iter().any(|news| matches!(news, News::Trouble(_))));
                    self.parent.send(&message);
                }
                Some(Action::Down(ports, message)) => {
                    if let Down::Stop { grace, .. } = message {
                        let due = crate::after(now, grace);
                        self.kill_at = Some(self.kill_at.map_or(due, |other| other.min(due)));
                    }
                    self.children.send(&ports, &message);
                    if ports.contains(&LOCAL) {
                        self.local.handle_down(now, message);
                    }
                }
                Some(Action::Connect(port, target)) => self.children.connect(now, port, target),
                Some(Action::Step(step, targets)) => {
                    let (start, _) = self
                        .stepper
                        .as_mut()
                        .ok_or("its parent asked for srun outside Slurm")?;
                    (start.step, start.below) = (step, targets);
                    self.start_step();
                }
                Some(Action::Close(LOCAL)) => return Err("it broke its own protocol".into()),
                Some(Action::Close(port)) => self.children.close(port),
                Some(Action::CutOff(why)) => return Err(why),
            }
        }
    }

    /// Whether the link is still there.
    fn read_parent(&mut self) -> Result<bool, String> {
        let Ok(bytes) = self.parent.read(&mut self.buffer) else {
            return Ok(false);
        };
        if !bytes.is_empty() {
            self.relay.handle_heard(None);
        }
        for message in self.parent.decode(bytes) {
            self.relay
                .handle_down(message.map_err(|error| error.to_string())?);
        }
        Ok(true)
    }

    fn read_signals(&mut self, now: Instant) {
        while let Ok(Some(info)) = self.signals.read_signal() {
            let signal = info.ssi_signo as i32;
            let under_slurm = self.task_signals.is_some() || !self.srun.is_empty();
            let why = match Signal::try_from(signal) {
                Ok(Signal::SIGCHLD) => continue,
                Ok(KEEPER_GONE) => "its agent's keeper was killed".into(),
                _ if under_slurm && step::sent_by_slurm(&info) => {
                    self.local.handle_slurm_signal(now, signal, true);
                    continue;
                }
                Ok(Signal::SIGTERM | Signal::SIGINT | Signal::SIGHUP) => {
                    format!("its agent got {}", crate::words::signal_name(signal))
                }
                _ => continue,
            };
            self.local
                .report(News::trouble(self.local.node(), Step::Lost, why));
        }
        while let (Reaped::Child(pid, exit), used) = reap::reap_and_measure() {
            if !self.children.handle_exit(pid, exit) {
                self.local
                    .handle_exit(now, pid, exit, &used, &mut self.buffer);
            }
        }
    }

    /// Ends everything that this agent started, and gives its exit status.
    fn part(mut self) -> i32 {
        let now = Instant::now();
        let mut leaving = self.children.hang_up();
        leaving.extend(self.srun.iter_mut().filter_map(Srun::hang_up));
        let kill_at = self
            .kill_at
            .unwrap_or(crate::after(now, self.local.grace()));
        let deadline = match self.relay.is_done() {
            _ if self.troubled || !self.relay.is_launched() => now + PARTING,
            true if self.srun.is_empty() => now + PARTING,
            true => now + SRUN_PARTING,
            false if self.srun.is_empty() && !self.has_local_children => now + PARTING,
            // The agents below do not outlive srun or this agent, so their ranks' grace comes first.
            false => kill_at.max(now) + 2 * PARTING,
        };
        self.local.hang_up(now);
        let mut next_sign = now + PARTING;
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
                keeper::ask_for_time(self.keeper);
                next_sign = now + PARTING;
            }
            let mut wait = Wait::new();
            self.watch_here(&mut wait);
            wait.until(awaits_logins.then_some(deadline));
            wait.until(Some(next_sign));
            wait.run()
                .for_each(|source| self.handle_here(Instant::now(), source));
        }
        let leaves_processes = self.local.leaves_processes();
        if leaves_processes {
            let logins = logins(&self.children, &self.srun);
            (logins.into_iter()).for_each(|login| reap::signal_family(login, libc::SIGKILL));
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

/// The ssh and srun processes through which an agent has started others.
fn logins(children: &Children, srun: &[Srun]) -> Vec<Pid> {
    let steps = srun.iter().filter_map(Srun::process);
    children.processes().chain(steps).collect()
}

/// A failure of the agent's own set-up, in words.
pub(crate) fn cannot(action: &str, error: impl Into<io::Error>) -> io::Error {
    io::Error::other(format!(
        "cannot {action}: {}",
        crate::sys::reason(&error.into())
    ))
}
