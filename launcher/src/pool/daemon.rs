//! A pool's daemon on one host. It forks an agent for each job, carries its bytes, and is its keeper.
//!
//! The daemon has one thread and never loads libpmix, so that every agent starts from the same state.
//! One agent is always forked ahead.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use nix::fcntl::{Flock, FlockArg};
use nix::sys::signalfd::SignalFd;
use nix::unistd::Pid;
use prun_binding::CpuSet;

use super::messages::{ChannelId, FromNode, ToNode};
use crate::Exit;
use crate::agent::host_inventory;
use crate::agent::keeper::{STILL_ENDING, ask_for_time};
use crate::agent::session_dirs::SessionDirs;
use crate::relay::heartbeat::{Heartbeat, Silence};
use crate::remote::{Connection, Fork};
use crate::sys::cannot;
use crate::sys::poll::{Wait, await_readable};
use crate::sys::reap::{self, Reaped};
use crate::sys::spawn::Mask;
use crate::variables::{is_host_specific, matches};
use crate::wire::Settings;
use crate::wire::invocation::SAVED_LIBRARY_PATH;
use crate::wire::link::{Link, READ_SIZE, WholeFrames};

/// How long an agent may outlive its link without a sign that it is waiting for its ranks.
pub(super) const TIMEOUT: Duration = Duration::from_secs(3);
/// How often the orphans of a killed agent are looked for, and for how long.
const SWEEP: Duration = Duration::from_millis(5);
const LONGEST_SWEEP: Duration = Duration::from_secs(5);

/// What a forked agent starts from.
pub(crate) struct Forked {
    pub(crate) link: OwnedFd,
    pub(crate) stderr: OwnedFd,
    pub(crate) folders: SessionDirs,
    /// In a Slurm step, the signals that the daemon's task gets for the ranks.
    pub(crate) task_signals: Option<PipeReader>,
}

#[derive(Clone, Copy)]
enum Source {
    Master,
    Signals,
    TaskSignals,
    Agent(ChannelId),
}

struct Agent {
    pid: Pid,
    connection: Connection,
    folders: SessionDirs,
    /// The master adds messages of its own to the agent's.
    frames: WholeFrames,
    task_signals: Option<PipeWriter>,
    /// Whether the link is still open for reading.
    is_readable: bool,
    /// When the agent is killed or, once it has ended, when its orphans are given up.
    deadline: Option<Instant>,
    exit: Option<Exit>,
}

/// Why a daemon's loop ends.
enum End {
    /// This process is a new agent.
    Forked(Forked),
    /// The daemon ends. It has a reason to report unless the master has hung up.
    Over(Option<String>),
}

struct Daemon<'a> {
    keeper: Pid,
    master: Link,
    signals: SignalFd,
    task_signals: Option<PipeReader>,
    folders: &'a SessionDirs,
    /// The heartbeat starts with the master's first message.
    heartbeat: Option<Heartbeat>,
    silence: Silence,
    agents: BTreeMap<ChannelId, Agent>,
    spare: Option<Agent>,
    /// After a failure, no agent is forked until a job needs one.
    fork_ahead: bool,
    forks: u64,
}

/// Serves until the master is gone. It also returns in each agent that it forks, with what that one
/// starts from; nothing of the daemon is open then.
pub(crate) fn serve(
    master: Link,
    signals: SignalFd,
    task_signals: Option<PipeReader>,
    folders: &SessionDirs,
) -> Option<Forked> {
    let _ = nix::sys::prctl::set_name(c"prun-pool-node");
    // systemd-tmpfiles spares a folder that is locked, however long a pool is idle.
    let lock = |path| Flock::lock(File::open(path).ok()?, FlockArg::LockSharedNonblock).ok();
    std::mem::forget([&folders.temp, &folders.shm].map(lock));
    let mut daemon = Daemon {
        keeper: nix::unistd::getppid(),
        master,
        signals,
        task_signals,
        folders,
        heartbeat: None,
        silence: Silence::default(),
        agents: BTreeMap::new(),
        spare: None,
        fork_ahead: false,
        forks: 0,
    };
    let mut buffer = vec![0; READ_SIZE];
    loop {
        match daemon.run_once(&mut buffer) {
            Ok(()) => {}
            Err(End::Forked(forked)) => {
                // Were it freed, the agent would take it for its own, and copy every page to clear it.
                std::mem::forget(buffer);
                return Some(forked);
            }
            Err(End::Over(reason)) => {
                daemon.shut_down(reason);
                return None;
            }
        }
    }
}

impl Daemon<'_> {
    fn run_once(&mut self, buffer: &mut [u8]) -> Result<(), End> {
        self.master.flush();
        (self.agents.values_mut()).for_each(|agent| agent.connection.link.flush());
        if self.fork_ahead && self.spare.is_none() {
            self.spare = self.fork()?.ok();
            self.fork_ahead = self.spare.is_some();
        }
        let mut wait = Wait::new();
        self.master.watch(&mut wait, Source::Master);
        for (&id, agent) in &self.agents {
            if agent.is_readable {
                agent.connection.watch(&mut wait, Source::Agent(id));
            }
            let sweep = agent.exit.map(|_| Instant::now() + SWEEP);
            wait.until(sweep.or(agent.deadline));
        }
        wait.readable(&self.signals, Source::Signals);
        (self.task_signals.iter()).for_each(|pipe| wait.readable(pipe, Source::TaskSignals));
        wait.until(self.heartbeat.as_ref().map(Heartbeat::next));
        for source in wait.run() {
            match source {
                Source::Master => self.read_master(buffer)?,
                Source::Signals => self.read_signals()?,
                Source::TaskSignals => self.read_task_signal()?,
                Source::Agent(id) => drop(self.read_agent(id, buffer)),
            }
        }
        let now = Instant::now();
        self.reap_agents(now, buffer);
        self.beat(now)
    }

    fn beat(&mut self, now: Instant) -> Result<(), End> {
        let Some(heartbeat) = &mut self.heartbeat else {
            return Ok(());
        };
        if heartbeat.tick(now) {
            if self.master.is_acknowledged() {
                self.silence.heard();
            }
            self.silence.count(heartbeat);
            if self.silence.is_too_long(heartbeat) {
                return Err(End::Over(Some(self.silence.verdict(heartbeat))));
            }
            if !self.master.has_backlog() {
                self.master.send(&FromNode::Ping);
            }
        }
        Ok(())
    }

    fn read_master(&mut self, buffer: &mut [u8]) -> Result<(), End> {
        let bytes = self.master.read(buffer).map_err(|_| End::Over(None))?;
        if !bytes.is_empty() {
            self.silence.heard();
        }
        for message in self.master.decode(bytes) {
            match message.map_err(|error| End::Over(Some(error.to_string())))? {
                ToNode::Setup {
                    node,
                    settings,
                    inherits,
                } => self.set_up(node, &settings, inherits),
                ToNode::Open(id, cpus) => self.open(id, &cpus)?,
                ToNode::Data(id, bytes) => {
                    if let Some(agent) = self.agents.get_mut(&id) {
                        agent.connection.link.send_bytes(bytes.into_vec().into());
                    }
                }
                ToNode::Close(id) => {
                    if let Some(agent) = self.agents.get_mut(&id) {
                        agent.dismiss();
                    }
                }
                ToNode::Ping => {}
            }
        }
        Ok(())
    }

    fn set_up(&mut self, node: u32, settings: &Settings, inherits: bool) {
        self.heartbeat = Some(Heartbeat::new(Instant::now(), settings.remote.liveness));
        let (event, _) = host_inventory::survey(node, settings, &host_inventory::own_environment());
        if let Some((_, facts)) = host_inventory::surveyed(&event) {
            let _ = host_inventory::POOL_HOST.set(facts);
        }
        self.master.send(&FromNode::Surveyed(event));
        self.master.flush();
        let prepared = host_inventory::prepare_process(false);
        host_inventory::topology_to_share();
        drop(prepared);
        if inherits {
            forget_starters_variables();
        }
        // What the survey has freed would be part of every fork.
        #[cfg(target_env = "gnu")]
        // SAFETY: malloc_trim has no preconditions.
        unsafe {
            libc::malloc_trim(0)
        };
        self.fork_ahead = true;
    }

    /// Forks an agent that waits for its job. In the agent itself, this ends the daemon's loop.
    fn fork(&mut self) -> Result<io::Result<Agent>, End> {
        self.forks += 1;
        let folders = self.folders.within(self.forks.to_string());
        let pipe = self.task_signals.as_ref().map(|_| signal_pipe());
        let (signal_reader, signal_writer) = match pipe.transpose() {
            Ok(pipe) => pipe.unzip(),
            Err(error) => return Ok(Err(cannot("make a pipe", error))),
        };
        // SAFETY: the daemon has one thread.
        let connection = match unsafe { Connection::fork() } {
            Ok(Fork::Parent(connection)) => connection,
            Ok(Fork::Child { link, stderr }) => {
                return Err(End::Forked(Forked {
                    link,
                    stderr,
                    folders,
                    task_signals: signal_reader,
                }));
            }
            Err(error) => return Ok(Err(cannot("start a process", error))),
        };
        Ok(Ok(Agent {
            pid: connection.pid.unwrap_or(Pid::from_raw(0)),
            connection,
            folders,
            frames: WholeFrames::default(),
            task_signals: signal_writer,
            is_readable: true,
            deadline: None,
            exit: None,
        }))
    }

    /// Gives a channel its agent, or tells the master why there is none.
    fn open(&mut self, id: ChannelId, cpus: &CpuSet) -> Result<(), End> {
        let agent = match self.spare.take() {
            Some(agent) => Ok(agent),
            None => self.fork()?,
        };
        let opened = agent.and_then(|agent| {
            self.fork_ahead = true;
            // The agent has one thread until it hears of its job.
            if let Err(errno) = cpus.iter().collect::<Mask>().apply(agent.pid) {
                self.spare = Some(agent);
                return Err(cannot("use the cores that the pool gave", errno));
            }
            self.agents.insert(id, agent);
            Ok(())
        });
        if let Err(error) = opened {
            let why = Some(error.to_string());
            self.master.send(&FromNode::Closed(id, why));
        }
        Ok(())
    }

    /// Passes on what an agent has sent, and says whether there was anything.
    fn read_agent(&mut self, id: ChannelId, buffer: &mut [u8]) -> bool {
        let Some(agent) = self.agents.get_mut(&id).filter(|agent| agent.is_readable) else {
            return false;
        };
        match agent.connection.link.read(buffer) {
            Ok([]) => agent.connection.read_stderr(),
            Ok(bytes) => {
                if let Some(frames) = agent.frames.push(bytes) {
                    self.master.send(&FromNode::Data(id, frames.into()));
                }
                return true;
            }
            Err(_) => {
                agent.is_readable = false;
                agent.dismiss();
            }
        }
        false
    }

    fn read_signals(&mut self) -> Result<(), End> {
        while let Ok(Some(info)) = self.signals.read_signal() {
            handle_signal(info.ssi_signo as i32)?;
            let is_sender = |agent: &&mut Agent| agent.pid.as_raw() as u32 == info.ssi_pid;
            if info.ssi_signo == STILL_ENDING as u32
                && let Some(agent) = self.agents.values_mut().find(is_sender)
            {
                agent.deadline = agent.deadline.map(|_| Instant::now() + TIMEOUT);
            }
        }
        while let Reaped::Child(pid, exit) = reap::reap() {
            if let Some(spare) = self.spare.take_if(|spare| spare.pid == pid) {
                spare.folders.remove();
                self.fork_ahead = false;
            }
            let is_it = |agent: &&mut Agent| agent.pid == pid && agent.exit.is_none();
            if let Some(agent) = self.agents.values_mut().find(is_it) {
                agent.exit = Some(exit);
                agent.deadline = Some(Instant::now() + LONGEST_SWEEP);
            }
        }
        Ok(())
    }

    fn read_task_signal(&mut self) -> Result<(), End> {
        let mut signal = [0];
        let pipe = self.task_signals.as_mut();
        match pipe.map(|pipe| pipe.read(&mut signal)) {
            Some(Ok(1)) => {
                handle_signal(signal[0].into())?;
                let agents = self.agents.values_mut();
                for pipe in agents.filter_map(|agent| agent.task_signals.as_mut()) {
                    let _ = pipe.write(&signal);
                }
            }
            _ => self.task_signals = None,
        }
        Ok(())
    }

    /// Kills the agents that are overdue, and closes the channels of those that have left nothing.
    fn reap_agents(&mut self, now: Instant, buffer: &mut [u8]) {
        let mut ended = Vec::new();
        for (&id, agent) in &mut self.agents {
            if let Some(exit) = agent.exit {
                ended.push((id, exit));
            } else if agent.deadline.take_if(|at| *at <= now).is_some() {
                reap::signal_group(agent.pid, libc::SIGKILL);
            }
        }
        for (id, exit) in ended {
            let orderly = exit == Exit::Code(0);
            if !orderly && self.kill_orphans() && self.agents[&id].deadline > Some(now) {
                continue;
            }
            while self.read_agent(id, buffer) {}
            let Some(mut agent) = self.agents.remove(&id) else {
                continue;
            };
            if !orderly {
                agent.folders.remove_segments();
            }
            agent.folders.remove();
            let why = (!orderly).then(|| {
                match exit {
                    Exit::Code(_) => agent.connection.said(),
                    Exit::Signal(_) => None,
                }
                .unwrap_or_else(|| format!("its daemon {exit}"))
            });
            self.master.send(&FromNode::Closed(id, why));
        }
    }

    /// Kills the processes that are below no agent, and says whether there were any.
    fn kill_orphans(&self) -> bool {
        let agents = self.agents.values().chain(&self.spare);
        let living = agents.filter(|agent| agent.exit.is_none());
        let mut orphans = reap::descendants();
        let kept: HashSet<_> = reap::with_descendants(living.map(|agent| agent.pid).collect())
            .into_iter()
            .collect();
        orphans.retain(|pid| !kept.contains(pid));
        for &pid in &orphans {
            reap::signal_group(pid, libc::SIGKILL);
        }
        !orphans.is_empty()
    }

    /// Lets the agents end their ranks. The daemon's own keeper sees to whatever is left.
    fn shut_down(mut self, reason: Option<String>) {
        if let Some(reason) = reason {
            self.master.send(&FromNode::Leaving(reason));
            self.master.flush();
        }
        (self.agents, self.spare) = Default::default();
        let mut deadline = Instant::now() + TIMEOUT;
        while Instant::now() < deadline {
            match reap::reap() {
                Reaped::Child(..) => continue,
                Reaped::NoChildren => return,
                Reaped::NoneYet => {}
            }
            await_readable(&self.signals, Some(deadline));
            if let Ok(Some(info)) = self.signals.read_signal()
                && info.ssi_signo == STILL_ENDING as u32
            {
                deadline = Instant::now() + TIMEOUT;
                ask_for_time(self.keeper);
            }
        }
    }
}

impl Agent {
    fn dismiss(&mut self) {
        self.connection.link.hang_up();
        self.deadline.get_or_insert(Instant::now() + TIMEOUT);
    }
}

/// An agent that is stopped must not hold the daemon up.
fn signal_pipe() -> io::Result<(PipeReader, PipeWriter)> {
    let (reader, writer) = io::pipe()?;
    crate::sys::set_nonblocking(&writer)?;
    Ok((reader, writer))
}

fn handle_signal(signal: i32) -> Result<(), End> {
    super::master::reason_to_end(signal).map_or(Ok(()), |why| Err(End::Over(Some(why))))
}

/// A variable that a job's launcher lacks must not reach the ranks from whoever started the pool.
fn forget_starters_variables() {
    let stays = |name: &OsStr| {
        is_host_specific(name)
            || ["PATH", "LD_LIBRARY_PATH", "SLURM_*"]
                .iter()
                .any(|kept| matches(kept, name))
            || name.as_encoded_bytes().contains(&b'=')
    };
    for (name, _) in std::env::vars_os().filter(|(name, _)| !stays(name)) {
        // SAFETY: the daemon has one thread.
        unsafe { std::env::remove_var(name) };
    }
    // Agents still look for libpmix on the path of whoever started the pool, and ranks do not get it.
    // SAFETY: the daemon has one thread.
    unsafe { std::env::set_var(SAVED_LIBRARY_PATH, "") };
}
