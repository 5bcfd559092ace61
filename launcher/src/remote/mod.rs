//! An agent's children: the logins that start them, and the links to them afterwards.

mod agent_copy;
#[cfg(feature = "builtin-ssh")]
mod builtin_ssh;
mod connection;
mod handshake;
mod no_input;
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
pub(crate) use crate::relay::Parent;
use crate::relay::{LOCAL, PortId};
use crate::sys::poll::{Wait, after};
use crate::sys::reason;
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
use no_input::Invitation;
use pool::CoreLease;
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
    CoreLease,
}

enum State {
    /// It waits until this time, and until there is room for one more login.
    Queued(Instant),
    Login(Handshake),
    /// A call to an agent that Slurm started, or whose login passes no input.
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
    /// Whether ssh is told to pass its input, whatever its configuration says.
    demands_input: bool,
    /// Whether its login has turned out to pass no input.
    lacks_input: bool,
    /// Where such a login's agent has asked to be called.
    invitation: Option<Invitation>,
    /// By when its agent must be up, counted from the first attempt.
    deadline: Option<Instant>,
}

impl Child {
    fn link(&mut self) -> Option<&mut Link> {
        Some(&mut self.connection.as_mut()?.link)
    }

    fn pid(&self) -> Option<Pid> {
        self.connection.as_ref()?.pid
    }

    fn said(&mut self) -> Option<String> {
        self.connection.as_mut()?.said()
    }
}

/// The children of one agent. The child at port `p` has index `p - 1`.
pub(crate) struct Children {
    node: Node,
    logins: Logins,
    children: Vec<Child>,
    /// The copy of prun, which is read when a host first turns out to lack it.
    bundle: Option<Bundle>,
    /// The secret of the agents that Slurm starts, and the steps that run them.
    secret: Option<Secret>,
    steps: Vec<Srun>,
    /// The links of agents that have called this one, as those under the srun plugin do.
    callers: HashMap<Node, Link>,
    lease: Option<CoreLease>,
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
            lease: CoreLease::take(start),
        }
    }

    /// Has srun start the agents of these hosts. `parent` gets them once they listen.
    pub(crate) fn start_step(
        &mut self,
        step: &[Component],
        hosts: &[Target],
        environment: &Table,
        open_files: Option<libc::rlimit>,
        parent: &mut impl Parent,
    ) {
        let secret = self.secret.take().map_or_else(Secret::new, Ok);
        let secret = secret.map(|secret| self.secret.insert(secret));
        let settings = &self.logins.settings;
        match secret
            .and_then(|secret| Srun::start(step, hosts, settings, environment, open_files, secret))
        {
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
            demands_input: false,
            lacks_input: false,
            invitation: None,
            deadline: None,
        });
    }

    pub(crate) fn send(&mut self, ports: &[PortId], message: &Down) {
        let mut bytes = None;
        for &port in ports.iter().filter(|&&port| port != LOCAL) {
            if let Some(link) = self.children[port - 1].link()
                && !(matches!(message, Down::Ping) && link.has_backlog())
            {
                let bytes = bytes.get_or_insert_with(|| Arc::new(frame::encode(message)));
                link.send_bytes(bytes.clone());
            }
        }
    }

    /// Sends a message of another protocol, as a pool's master does.
    pub(crate) fn send_to(&mut self, port: PortId, message: &impl Serialize) {
        if let Some(link) = self.children[port - 1].link() {
            link.send(message);
        }
    }

    pub(crate) fn flush(&mut self) {
        let links = self.children.iter_mut().filter_map(Child::link);
        links.for_each(Link::flush);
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
        let steps = self.steps.iter().filter_map(Srun::process);
        let logins = self.children.iter().filter_map(Child::pid);
        logins.chain(steps).collect()
    }

    /// Closes every link, and gives the processes that will end once their agents have.
    pub(crate) fn hang_up(&mut self) -> Vec<Pid> {
        let mut leaving: Vec<_> = self.steps.iter_mut().filter_map(Srun::hang_up).collect();
        for port in 1..=self.children.len() {
            let child = &mut self.children[port - 1];
            if let State::Linked | State::Ending(..) = child.state {
                leaving.extend(child.pid());
                child.link().into_iter().for_each(Link::hang_up);
            } else {
                self.close(port);
            }
        }
        leaving
    }

    fn has_room(&self) -> bool {
        let is_busy = |child: &&Child| matches!(child.state, State::Login(_) | State::Call(_));
        let busy = self.children.iter().filter(is_busy).count();
        busy < self.logins.settings.remote.concurrent_logins.max(1) as usize
    }

    pub(crate) fn watch<T: Copy + From<Source>>(&self, wait: &mut Wait<T>) {
        (self.lease.iter()).for_each(|lease| lease.watch(wait, Source::CoreLease.into()));
        for (index, srun) in self.steps.iter().enumerate() {
            srun.watch(wait, Source::Srun(index).into());
        }
        let has_room = self.has_room();
        for (port, child) in (1..).zip(&self.children) {
            let source = Source::Child(port).into();
            match (&child.state, &child.connection) {
                (State::Queued(at), _) if has_room => wait.until(Some(*at)),
                (State::Ending(_, deadline), _) => wait.until(Some(*deadline)),
                (State::Login(_) | State::Call(_), Some(connection)) => {
                    connection.watch(wait, source);
                    wait.until(child.deadline);
                }
                (State::Linked, Some(connection)) => connection.watch(wait, source),
                _ => {}
            }
        }
    }

    /// Starts the logins that are due, and gives up those that are overdue.
    pub(crate) fn advance(&mut self, now: Instant, parent: &mut impl Parent) {
        if let Some(lease) = self.lease.as_mut().filter(|lease| lease.is_missing()) {
            lease.handle_broken(now, parent);
        }
        self.steps
            .iter_mut()
            .for_each(|srun| srun.advance(now, parent));
        let mut has_room = self.has_room();
        for port in 1..=self.children.len() {
            let child = &mut self.children[port - 1];
            let is_overdue = child.deadline.is_some_and(|deadline| deadline <= now);
            match &child.state {
                State::Queued(_) if self.callers.contains_key(&child.target.node) => {
                    let link = self.callers.remove(&child.target.node);
                    child.connection = link.map(Connection::without_process);
                    child.state = State::Linked;
                    parent.handle_connected(port);
                }
                State::Queued(at) if *at <= now && has_room => {
                    self.log_in(now, port, parent);
                    has_room = self.has_room();
                }
                State::Login(handshake) if is_overdue => {
                    let (step, limit) = (handshake.step(), seconds(self.logins.timeout()));
                    let said = child.said().map_or(String::new(), |it| format!("; {it}"));
                    let detail = format!("no answer in {limit} (--start-timeout){said}");
                    self.fail(now, port, step, detail, parent);
                }
                State::Call(_) if is_overdue => {
                    self.fail_call(now, port, io::ErrorKind::TimedOut.into(), parent);
                }
                &State::Ending(step, deadline) if deadline <= now || child.exit.is_some() => {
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
                    let detail = format!("cannot reach the pool: {}", reason(&error));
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
        let deadline = after(now, self.logins.timeout());
        child.deadline.get_or_insert(deadline);
        let settings = &self.logins.settings;
        let command = child
            .lacks_input
            .then(|| handshake::listening_agent(settings));
        let start = |command| (self.logins).start(&child.target.host, command, child.demands_input);
        match command.transpose().and_then(start) {
            Ok(mut connection) => {
                if !child.lacks_input {
                    connection
                        .link
                        .send_bytes(handshake::opening(settings).into());
                    connection.link.flush();
                }
                child.connection = Some(connection);
                child.state = State::Login(Handshake::default());
            }
            Err(error) if child.lacks_input => {
                self.fail(now, port, Step::NoInput, error.to_string(), parent)
            }
            Err(error) => self.fail(now, port, Step::Login, error.to_string(), parent),
        }
    }

    fn call(&mut self, now: Instant, port: PortId, address: SocketAddr, parent: &mut impl Parent) {
        self.log(now, port, &format!("calling {address}"), parent);
        let called = match &self.secret {
            Some(secret) => tcp_listener::call(address, secret),
            None => Err(io::Error::other("this daemon has no secret")),
        };
        match called {
            Ok((link, proving)) => {
                let child = &mut self.children[port - 1];
                child.deadline = Some(after(now, self.logins.call_timeout()));
                child.connection = Some(Connection::without_process(link));
                child.state = State::Call(proving);
            }
            Err(error) => self.fail_call(now, port, error, parent),
        }
    }

    fn fail_call(&mut self, now: Instant, port: PortId, why: io::Error, parent: &mut impl Parent) {
        if let Some(invitation) = &mut self.children[port - 1].invitation {
            invitation.note_failure(&why);
            return self.call_next_address(now, port, parent);
        }
        let address = self.children[port - 1].target.address;
        let address = address.map_or(String::new(), |it| it.to_string());
        let detail = format!("{address}: {}", reason(&why));
        self.fail(now, port, Step::Call, detail, parent);
    }

    /// Takes a TCP link that is in good order for a sign of life, since Slurm may have suspended
    /// the agent at its other end.
    pub(crate) fn check_acknowledged(&self, parent: &mut impl Parent) {
        for (port, child) in (1..).zip(&self.children) {
            if let Some(connection) = &child.connection
                && connection.link.is_acknowledged()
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
        let said = child.said();
        // A shell that finds its input at an end exits with 0, and has run nothing.
        let ran_nothing = step == Step::Login && child.exit == Some(Exit::Code(0));
        if ran_nothing && !child.lacks_input && self.logins.runs_command(&child.target.host) {
            // ssh's own channel is encrypted, so a call over TCP is the last resort.
            let what = if self.logins.is_ssh() && !child.demands_input {
                child.demands_input = true;
                "the remote shell does not forward stdin; trying again with StdinNull=no"
            } else if self.logins.settings.remote.allow_unencrypted {
                child.lacks_input = true;
                "the remote shell does not forward stdin; trying again with a command"
            } else {
                let detail = format!("{} exited with 0 and ran nothing", self.logins.name());
                return self.fail(now, port, Step::NoInput, detail, parent);
            };
            return self.try_again(now, port, Duration::ZERO, what, parent);
        }
        if step == Step::Login
            && let Some(said) = &said
            && let Some(pause) = ssh_command::retry_after(said, child.attempts)
            && Some(now + pause) < child.deadline
        {
            let what = "the connection was dropped; trying again";
            return self.try_again(now, port, pause, what, parent);
        }
        let step = match step {
            Step::Login if child.lacks_input && !ran_nothing => Step::NoInput,
            step => step,
        };
        let detail = said.unwrap_or_else(|| match child.exit {
            Some(exit) if step != Step::Lost => {
                format!("{} {exit} and said nothing", self.logins.name())
            }
            _ => "the connection closed".into(),
        });
        self.fail(now, port, step, detail, parent);
    }

    fn try_again(
        &mut self,
        now: Instant,
        port: PortId,
        pause: Duration,
        why: &str,
        parent: &mut impl Parent,
    ) {
        self.log(now, port, why, parent);
        self.close(port);
        self.children[port - 1].state = State::Queued(now + pause);
    }

    /// Whether this process was one of the logins.
    pub(crate) fn handle_exit(&mut self, pid: Pid, exit: Exit) -> bool {
        let is_it = |child: &&mut Child| child.exit.is_none() && child.pid() == Some(pid);
        let child = self.children.iter_mut().find(is_it);
        child.map(|child| child.exit = Some(exit)).is_some()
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
            Source::CoreLease => {
                let lease = self.lease.iter_mut();
                return lease.for_each(|lease| lease.handle_broken(now, parent));
            }
        };
        let child = &mut self.children[port - 1];
        let Some(connection) = &mut child.connection else {
            return;
        };
        connection.read_stderr();
        if matches!(child.state, State::Login(_)) && connection.link.flush_some() {
            // A copy of prun may take any time, as long as it is moving.
            child.deadline = Some(after(now, self.logins.timeout()));
        }
        match (&mut child.state, connection.link.read(buffer)) {
            (State::Login(handshake), Err(_)) => {
                if connection.said().is_none() {
                    connection.note(handshake.banner());
                }
                child.state = State::Ending(handshake.step(), now + STDERR_WAIT);
            }
            (State::Call(proving), read) => {
                match read.and_then(|mut bytes| proving.feed(&mut bytes)) {
                    Ok(proof) if proving.wanted() == 0 => {
                        connection.link.send_bytes(proof.into());
                        child.state = State::Linked;
                        parent.handle_connected(port);
                        child.invitation = None;
                    }
                    Ok(_) => {}
                    Err(error) => self.fail_call(now, port, error, parent),
                }
            }
            (State::Linked, Err(_)) if connection.pid.is_none() => {
                child.state = State::Ending(Step::Lost, now)
            }
            (State::Linked, Err(_)) => child.state = State::Ending(Step::Lost, now + STDERR_WAIT),
            (State::Login(handshake), Ok(mut bytes)) => {
                let prompts: Vec<_> = std::iter::from_fn(|| handshake.feed(&mut bytes)).collect();
                for prompt in prompts {
                    if let Err(error) = self.answer(now, port, prompt, parent) {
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
        prompt: ShellPrompt,
        parent: &mut impl Parent,
    ) -> io::Result<()> {
        self.log(now, port, prompt.meaning(), parent);
        let child = &mut self.children[port - 1];
        let Some(connection) = &mut child.connection else {
            return Ok(());
        };
        if !matches!(prompt, ShellPrompt::Send(_)) {
            // Banners, and the complaints of another version, explain nothing that comes later.
            connection.forget_stderr();
        }
        match prompt {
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
                let script = handshake::installer(bundle);
                connection.link.send_bytes(script.into());
            }
            ShellPrompt::Send(index) => {
                let file = self.bundle.as_ref().and_then(|it| it.files.get(index));
                let file = file.ok_or_else(|| io::Error::other("it asked for an unknown file"))?;
                connection.link.send_bytes(file.bytes.clone());
            }
            ShellPrompt::Call(addresses, secret) => {
                child.invitation = Some(Invitation::new(addresses, secret));
                self.call_next_address(now, port, parent);
            }
        }
        Ok(())
    }

    fn receive(&mut self, now: Instant, port: PortId, bytes: &[u8], parent: &mut impl Parent) {
        let Some(link) = self.children[port - 1].link().filter(|_| !bytes.is_empty()) else {
            return;
        };
        parent.handle_heard(port, bytes.len());
        for message in link.decode(bytes) {
            match message {
                Ok(message) => parent.handle_message(now, port, message),
                Err(error) => self.fail(now, port, Step::Lost, error.to_string(), parent),
            }
        }
    }
}
