//! An agent's children: the logins that start them, and the links to them afterwards.

mod agent_copy;
#[cfg(feature = "builtin-ssh")]
mod builtin_ssh;
mod connection;
mod handshake;
mod parent;
pub(crate) mod pool;
mod srun;
mod ssh_command;

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::unistd::Pid;
use serde::Serialize;

use crate::Exit;
use crate::relay::{LOCAL, PortId};
use crate::sys::poll::Wait;
use crate::text::seconds;
use crate::variables::Table;
use crate::wire::link::Link;
use crate::wire::node_event::{NodeEvent, Step};
use crate::wire::secret::{Proving, Secret};
use crate::wire::tcp_listener;
use crate::wire::{Component, Down, Node, Start, Target, frame};
use agent_copy::Bundle;
pub(crate) use connection::{Connection, Fork};
use handshake::{Handshake, ShellPrompt};
pub(crate) use parent::Parent;
use pool::Hold;
use srun::Srun;
use ssh_command::Logins;

/// How long a login whose output has ended may take to say why.
const STDERR_WAIT: Duration = Duration::from_millis(500);

#[cfg(feature = "builtin-ssh")]
pub(crate) use builtin_ssh::run as builtin_ssh;

#[cfg(not(feature = "builtin-ssh"))]
pub(crate) fn builtin_ssh(_: &[std::ffi::OsString]) -> io::Result<i32> {
    Err(io::Error::other(
        "this prun has no built-in ssh client; build it with `--features builtin-ssh`",
    ))
}

/// What has become ready in a wait.
#[derive(Clone, Copy)]
pub(crate) enum Source {
    Child(PortId),
    Srun(usize),
    Hold,
}

enum State {
    /// Until this time, and until there is room for one more login.
    Queued(Instant),
    Login(Handshake),
    /// A call to an agent that Slurm started.
    Call(Proving),
    Linked,
    /// Its output has ended during this step; its process has until then to exit.
    Ending(Step, Instant),
    Gone,
}

struct Child {
    target: Target,
    state: State,
    connection: Option<Connection>,
    exit: Option<Exit>,
    attempts: u32,
    /// By when its agent must be up, counted from the first attempt.
    deadline: Option<Instant>,
}

/// The children of one agent. The child at port `p` has index `p - 1`.
pub(crate) struct Children {
    node: Node,
    logins: Logins,
    children: Vec<Child>,
    /// Read when a host first turns out to lack prun.
    bundle: Option<Bundle>,
    /// The secret of the agents that Slurm starts, and the steps that run them.
    secret: Option<Secret>,
    steps: Vec<Srun>,
    /// The links of agents that have called this one, as those under the srun plugin do.
    callers: HashMap<Node, Link>,
    hold: Option<Hold>,
}

impl Children {
    pub(crate) fn new(
        start: &Start,
        environment: &Table,
        secret: Option<Secret>,
        callers: Vec<Link>,
    ) -> Self {
        Self {
            node: start.node,
            logins: Logins::new(start, environment),
            children: Vec::new(),
            bundle: None,
            secret,
            steps: Vec::new(),
            callers: (0..).zip(callers).collect(),
            hold: Hold::take(start),
        }
    }

    /// Has srun start the agents of these hosts. `parent` gets them once they listen.
    pub(crate) fn start_step(
        &mut self,
        step: &[Component],
        hosts: &[Target],
        environment: &Table,
        parent: &mut impl Parent,
    ) {
        let secret = self.secret.take().map_or_else(Secret::new, Ok);
        let settings = &self.logins.settings;
        let start = |secret| {
            Srun::start(
                step,
                hosts,
                settings,
                environment,
                self.secret.insert(secret),
            )
        };
        match secret.and_then(start) {
            Ok(srun) => self.steps.push(srun),
            Err(error) => {
                let failed =
                    |host: &Target| NodeEvent::host_error(host.node, Step::Srun, error.to_string());
                parent.handle_event(Instant::now(), hosts.iter().map(failed).collect());
            }
        }
    }

    pub(crate) fn has_steps(&self) -> bool {
        !self.steps.is_empty()
    }

    /// Whether some agents below end with this one, since they run in its step or on its host.
    pub(crate) fn has_dependants(&self) -> bool {
        self.has_steps()
            || self.logins.settings.remote.launcher == crate::Launcher::Local
            || self.children.iter().any(|child| child.target.host.local)
    }

    pub(crate) fn connect(&mut self, now: Instant, port: PortId, target: Target) {
        debug_assert_eq!(port, self.children.len() + 1);
        self.children.push(Child {
            target,
            state: State::Queued(now),
            connection: None,
            exit: None,
            attempts: 0,
            deadline: None,
        });
    }

    pub(crate) fn send(&mut self, ports: &[PortId], message: &Down) {
        let mut bytes = None;
        for &port in ports.iter().filter(|&&port| port != LOCAL) {
            let Some(connection) = &mut self.children[port - 1].connection else {
                continue;
            };
            if !(matches!(message, Down::Ping) && connection.link.has_backlog()) {
                connection.link.send_bytes(
                    bytes
                        .get_or_insert_with(|| Arc::new(frame::encode(message)))
                        .clone(),
                );
            }
        }
    }

    /// Sends a message of another protocol, as a pool's master does.
    pub(crate) fn send_to(&mut self, port: PortId, message: &impl Serialize) {
        if let Some(connection) = &mut self.children[port - 1].connection {
            connection.link.send(message);
        }
    }

    pub(crate) fn flush(&mut self) {
        self.children
            .iter_mut()
            .filter_map(|child| child.connection.as_mut())
            .for_each(|connection| connection.link.flush());
    }

    pub(crate) fn close(&mut self, port: PortId) {
        let child = &mut self.children[port - 1];
        child.state = State::Gone;
        if let Some(connection) = child.connection.take().filter(|_| child.exit.is_none()) {
            connection.kill();
        }
    }

    /// The ssh and srun processes that run on this host.
    pub(crate) fn processes(&self) -> Vec<Pid> {
        let logins = self
            .children
            .iter()
            .filter_map(|child| child.connection.as_ref()?.pid);
        logins
            .chain(self.steps.iter().filter_map(Srun::process))
            .collect()
    }

    /// Closes every link, and gives the processes that will end once their agents have.
    pub(crate) fn hang_up(&mut self) -> Vec<Pid> {
        let mut leaving: Vec<_> = self.steps.iter_mut().filter_map(Srun::hang_up).collect();
        for port in 1..=self.children.len() {
            match &mut self.children[port - 1] {
                Child {
                    state: State::Linked | State::Ending(..),
                    connection: Some(connection),
                    ..
                } => {
                    connection.link.hang_up();
                    leaving.extend(connection.pid);
                }
                _ => self.close(port),
            }
        }
        leaving
    }

    fn has_room(&self) -> bool {
        let busy = self
            .children
            .iter()
            .filter(|child| matches!(child.state, State::Login(_) | State::Call(_)))
            .count();
        busy < self.logins.settings.remote.concurrent_logins.max(1) as usize
    }

    pub(crate) fn watch<T: Copy + From<Source>>(&self, wait: &mut Wait<T>) {
        (self.hold.iter()).for_each(|hold| hold.watch(wait, Source::Hold.into()));
        for (index, srun) in self.steps.iter().enumerate() {
            srun.watch(wait, Source::Srun(index).into());
        }
        let has_room = self.has_room();
        for (port, child) in (1..).zip(&self.children) {
            match (&child.state, &child.connection) {
                (State::Queued(at), _) if has_room => wait.until(Some(*at)),
                (State::Ending(_, deadline), _) => wait.until(Some(*deadline)),
                (State::Login(_) | State::Call(_), Some(connection)) => {
                    connection.watch(wait, Source::Child(port).into());
                    wait.until(child.deadline);
                }
                (State::Linked, Some(connection)) => {
                    connection.watch(wait, Source::Child(port).into())
                }
                _ => {}
            }
        }
    }

    /// Starts the logins that are due, and gives up those that are overdue.
    pub(crate) fn advance(&mut self, now: Instant, parent: &mut impl Parent) {
        if let Some(hold) = self.hold.as_mut().filter(|hold| hold.is_missing()) {
            hold.handle_broken(now, parent);
        }
        self.steps
            .iter_mut()
            .for_each(|srun| srun.advance(now, parent));
        let mut has_room = self.has_room();
        for port in 1..=self.children.len() {
            let child = &mut self.children[port - 1];
            match &child.state {
                State::Queued(_) if self.callers.contains_key(&child.target.node) => {
                    let link = self.callers.remove(&child.target.node);
                    (child.connection, child.state) =
                        (link.map(Connection::without_process), State::Linked);
                    parent.handle_connected(port);
                }
                State::Queued(at) if *at <= now && has_room => {
                    self.log_in(now, port, parent);
                    has_room = self.has_room();
                }
                State::Login(handshake)
                    if child.deadline.is_some_and(|deadline| deadline <= now) =>
                {
                    let step = handshake.step();
                    let said = child
                        .connection
                        .as_mut()
                        .and_then(Connection::said)
                        .map(|said| format!("; {said}"));
                    let limit = seconds(self.logins.patience());
                    self.fail(
                        now,
                        port,
                        step,
                        format!(
                            "no answer in {limit} (--start-timeout){}",
                            said.unwrap_or_default()
                        ),
                        parent,
                    );
                }
                State::Call(_) if child.deadline.is_some_and(|deadline| deadline <= now) => {
                    self.call_failed(now, port, &io::ErrorKind::TimedOut.into(), parent);
                }
                State::Ending(step, deadline) if *deadline <= now || child.exit.is_some() => {
                    let step = *step;
                    self.ended(now, port, step, parent);
                }
                _ => {}
            }
        }
    }

    fn log(&self, now: Instant, port: PortId, what: &str, parent: &mut impl Parent) {
        if self.logins.settings.verbose {
            let line = format!("{}: {what}", self.children[port - 1].target.host.name);
            parent.handle_event(now, vec![NodeEvent::Log(self.node, line)]);
        }
    }

    fn log_in(&mut self, now: Instant, port: PortId, parent: &mut impl Parent) {
        if let Some(ticket) = self.logins.settings.route.ticket() {
            let child = &mut self.children[port - 1];
            return match pool::call_agent(ticket, child.target.node) {
                Ok(connection) => {
                    (child.connection, child.state) = (Some(connection), State::Linked);
                    parent.handle_connected(port);
                }
                Err(error) => {
                    let detail = format!("cannot reach the pool: {}", crate::sys::reason(&error));
                    self.fail(now, port, Step::Agent, detail, parent);
                }
            };
        }
        if let Some(address) = self.children[port - 1].target.address {
            return self.call(now, port, address, parent);
        }
        self.log(now, port, "logging in", parent);
        let child = &mut self.children[port - 1];
        child.attempts += 1;
        child.exit = None;
        child
            .deadline
            .get_or_insert(crate::sys::poll::after(now, self.logins.patience()));
        match self.logins.start(&child.target.host) {
            Ok(mut connection) => {
                connection
                    .link
                    .send_bytes(handshake::opening(&self.logins.settings).into());
                connection.link.flush();
                child.connection = Some(connection);
                child.state = State::Login(Handshake::default());
            }
            Err(error) => self.fail(now, port, Step::Login, error.to_string(), parent),
        }
    }

    fn call(&mut self, now: Instant, port: PortId, address: SocketAddr, parent: &mut impl Parent) {
        self.log(now, port, &format!("calling {address}"), parent);
        let secret = self
            .secret
            .as_ref()
            .ok_or_else(|| io::Error::other("this agent has no secret"));
        match secret.and_then(|secret| tcp_listener::call(address, secret)) {
            Ok((link, proving)) => {
                let child = &mut self.children[port - 1];
                child.deadline = Some(crate::sys::poll::after(now, self.logins.call_timeout()));
                child.connection = Some(Connection::without_process(link));
                child.state = State::Call(proving);
            }
            Err(error) => self.call_failed(now, port, &error, parent),
        }
    }

    fn call_failed(
        &mut self,
        now: Instant,
        port: PortId,
        error: &io::Error,
        parent: &mut impl Parent,
    ) {
        let address = self.children[port - 1]
            .target
            .address
            .map(|address| address.to_string());
        self.fail(
            now,
            port,
            Step::Call,
            format!(
                "{}: {}",
                address.unwrap_or_default(),
                crate::sys::reason(error)
            ),
            parent,
        );
    }

    /// Takes a TCP link that is in good order for a sign of life, since Slurm may have suspended
    /// the agent at its other end.
    pub(crate) fn check_acknowledged(&self, parent: &mut impl Parent) {
        for (port, child) in (1..).zip(&self.children) {
            if child
                .connection
                .as_ref()
                .is_some_and(|connection| connection.link.is_acknowledged())
            {
                parent.handle_acknowledged(port);
            }
        }
    }

    fn fail(
        &mut self,
        now: Instant,
        port: PortId,
        step: Step,
        detail: String,
        parent: &mut impl Parent,
    ) {
        self.log(now, port, &detail, parent);
        self.close(port);
        parent.handle_failed(now, port, step, detail);
    }

    /// A login has ended: after its agent has left in order, for a passing reason, or for good.
    fn ended(&mut self, now: Instant, port: PortId, step: Step, parent: &mut impl Parent) {
        let child = &mut self.children[port - 1];
        let said = child.connection.as_mut().and_then(Connection::said);
        let retry = said
            .as_deref()
            .filter(|_| step == Step::Login)
            .and_then(|said| ssh_command::retry_after(said, child.attempts));
        if let Some(at) = retry
            .map(|pause| now + pause)
            .filter(|&at| Some(at) < child.deadline)
        {
            self.log(
                now,
                port,
                "the connection was dropped; trying again",
                parent,
            );
            self.close(port);
            self.children[port - 1].state = State::Queued(at);
            return;
        }
        let detail = said.unwrap_or_else(|| match child.exit {
            Some(exit) if step != Step::Lost => {
                format!("{} {exit} and said nothing", self.logins.name())
            }
            _ => "the connection closed".into(),
        });
        self.fail(now, port, step, detail, parent);
    }

    /// Whether this process was one of the logins.
    pub(crate) fn handle_exit(&mut self, pid: Pid, exit: Exit) -> bool {
        let is_it = |child: &&mut Child| {
            child.exit.is_none()
                && child
                    .connection
                    .as_ref()
                    .is_some_and(|connection| connection.pid == Some(pid))
        };
        self.children
            .iter_mut()
            .find(is_it)
            .map(|child| child.exit = Some(exit))
            .is_some()
    }

    pub(crate) fn handle_ready(
        &mut self,
        now: Instant,
        source: Source,
        buffer: &mut [u8],
        parent: &mut impl Parent,
    ) {
        let port = match source {
            Source::Child(port) => port,
            Source::Srun(index) => return self.steps[index].handle_ready(now, buffer, parent),
            Source::Hold => {
                return self
                    .hold
                    .iter_mut()
                    .for_each(|it| it.handle_broken(now, parent));
            }
        };
        let child = &mut self.children[port - 1];
        let Some(connection) = &mut child.connection else {
            return;
        };
        connection.read_stderr();
        if matches!(child.state, State::Login(_)) && connection.link.flush_some() {
            // A copy of prun may take any time, as long as it is moving.
            child.deadline = Some(crate::sys::poll::after(now, self.logins.patience()));
        }
        match (&mut child.state, connection.link.read(buffer)) {
            (State::Login(handshake), Err(_)) => {
                if connection.said().is_none() {
                    connection.note(handshake.chatter());
                }
                child.state = State::Ending(handshake.step(), now + STDERR_WAIT);
            }
            (State::Call(proving), read) => {
                match read.and_then(|mut bytes| proving.feed(&mut bytes)) {
                    Ok(proof) if proving.wanted() == 0 => {
                        connection.link.send_bytes(proof.into());
                        child.state = State::Linked;
                        parent.handle_connected(port);
                    }
                    Ok(_) => {}
                    Err(error) => self.call_failed(now, port, &error, parent),
                }
            }
            (State::Linked, Err(_)) if connection.pid.is_none() => {
                child.state = State::Ending(Step::Lost, now)
            }
            (State::Linked, Err(_)) => child.state = State::Ending(Step::Lost, now + STDERR_WAIT),
            (State::Login(handshake), Ok(mut bytes)) => {
                let cues: Vec<_> = std::iter::from_fn(|| handshake.feed(&mut bytes)).collect();
                for cue in cues {
                    if let Err(error) = self.answer(now, port, cue, parent) {
                        return self.fail(now, port, Step::Install, error.to_string(), parent);
                    }
                }
                self.receive(now, port, bytes, parent);
            }
            (State::Linked, Ok(bytes)) => self.receive(now, port, bytes, parent),
            _ => {}
        }
    }

    fn answer(
        &mut self,
        now: Instant,
        port: PortId,
        cue: ShellPrompt,
        parent: &mut impl Parent,
    ) -> io::Result<()> {
        self.log(now, port, cue.meaning(), parent);
        let child = &mut self.children[port - 1];
        let Some(connection) = &mut child.connection else {
            return Ok(());
        };
        if !matches!(cue, ShellPrompt::Send(_)) {
            // Banners, and the complaints of another version, explain nothing that comes later.
            connection.forget_stderr();
        }
        match cue {
            ShellPrompt::Agent => {
                child.state = State::Linked;
                parent.handle_connected(port);
            }
            ShellPrompt::Missing(machine) => {
                agent_copy::check_machine(&machine)?;
                let bundle = match &mut self.bundle {
                    Some(bundle) => bundle,
                    none => none.insert(Bundle::read()?),
                };
                connection
                    .link
                    .send_bytes(handshake::installer(bundle).into());
            }
            ShellPrompt::Send(index) => {
                let file = self
                    .bundle
                    .as_ref()
                    .and_then(|bundle| bundle.files.get(index));
                connection.link.send_bytes(
                    file.ok_or_else(|| io::Error::other("it asked for an unknown file"))?
                        .bytes
                        .clone(),
                );
            }
        }
        Ok(())
    }

    fn receive(&mut self, now: Instant, port: PortId, bytes: &[u8], parent: &mut impl Parent) {
        let Some(connection) = self.children[port - 1]
            .connection
            .as_mut()
            .filter(|_| !bytes.is_empty())
        else {
            return;
        };
        parent.handle_heard(port, bytes.len());
        for message in connection.link.decode(bytes) {
            match message {
                Ok(message) => parent.handle_message(now, port, message),
                Err(error) => self.fail(now, port, Step::Lost, error.to_string(), parent),
            }
        }
    }
}
