//! The thread that does the root's I/O: the link to the head, the owner's orders and bulk input.

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::eventfd::EventFd;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};

use crate::agent::{host_inventory::survey, keeper::run_forked_head};
use crate::inspect::server::QueryServer;
use crate::remote::Connection;
use crate::root::{Action, Root, Want};
use crate::running::EventSender;
use crate::spec::{Goal, Spec};
use crate::sys;
use crate::sys::fork::Forkable;
use crate::sys::poll::Wait;
use crate::sys::spawn::{Role, Setup, c_environment};
use crate::wire::invocation::{AGENT_FLAG, Mode};
use crate::wire::link::READ_SIZE;
use crate::wire::query::{Caller, Origin};
use crate::wire::{PROTOCOL, Start, Up};
use crate::{Failure, Outcome};

const FILE_BLOCK: u64 = 4 << 20;
/// How often a job in the background looks whether it has the terminal back.
const FOREGROUND_CHECK: Duration = Duration::from_millis(200);
/// The head's keeper is done well within this, unless it is stopped.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(15);

/// What the job's owner wants.
#[derive(Debug)]
pub(crate) enum Order {
    /// The owner waits for the sender to be dropped, which it is once the order has gone out.
    Signal(i32, Sender<()>),
    Stop(i32, Sender<()>),
    /// The ranks' terminals are to have these rows and columns.
    Resize((u16, u16)),
    /// Output of this cost was taken.
    Taken(usize),
}

/// A driver's ends of the channels to its owner and to those who ask about the job.
pub(crate) struct Channels {
    pub(crate) orders: Receiver<Order>,
    /// This descriptor is readable when an order has come.
    pub(crate) wakeup: Arc<EventFd>,
    pub(crate) events: EventSender,
    pub(crate) query_server: QueryServer,
}

/// The work of a job's thread, in which all signals are blocked.
pub(crate) type Task = Box<dyn FnOnce() -> Outcome + Send>;

#[derive(Clone, Copy)]
enum Source {
    Head,
    Orders,
    Input,
    QueryServer(Option<Caller>),
}

pub(crate) struct Driver {
    root: Root,
    head: Connection,
    channels: Channels,
    waiting_owners: Vec<Sender<()>>,
    file: Option<File>,
    reads_terminal: bool,
    _spare_port: Option<OwnedFd>,
}

impl Driver {
    /// Starts the head agent, unless a link to one is given.
    pub(crate) fn start(
        spec: Spec,
        head: Option<Connection>,
        mut channels: Channels,
    ) -> Result<Self, Failure> {
        let now = Instant::now();
        let agent = spec.agent().map_err(|error| {
            Failure::host(format!(
                "cannot find the prun binary for the daemon: {}",
                sys::reason(&error)
            ))
        })?;
        let forkable = (spec.job.owns_process && spec.job.agent.is_none() && head.is_none())
            .then(Forkable::check)
            .flatten();
        let surveyed = forkable.is_some() || spec.route.is_direct();
        let head = head.map_or_else(|| start_head(&spec, &agent, forkable), Ok);
        let head = head.map_err(|error| {
            let advice = match error.kind() {
                io::ErrorKind::NotFound => "; name the prun binary as the job's agent",
                _ => "",
            };
            let (agent, reason) = (agent.display(), sys::reason(&error));
            Failure::host(format!("cannot start the daemon {agent}: {reason}{advice}"))
        })?;
        let mut start = Start {
            surveyed,
            ..spec.start(agent)
        };
        Arc::make_mut(&mut start.settings).origin = (spec.goal == Goal::Run).then(|| Origin {
            host: spec.local_host.clone(),
            socket: channels.query_server.inspector().socket().into(),
            pid: match spec.tasks {
                Some(_) => std::os::unix::process::parent_id(),
                None => std::process::id(),
            },
            has_ranks: spec.launching_node().is_some(),
        });
        let (node, settings) = (start.node, start.settings.clone());
        let reads_terminal = (spec.job.input.source.as_ref()).is_some_and(|it| it.is_terminal());
        let root = Root::new(now, spec, start);
        channels.query_server.open();
        let mut driver = Self {
            _spare_port: None,
            root,
            head,
            channels,
            waiting_owners: Vec::new(),
            file: None,
            reads_terminal,
        };
        if surveyed {
            // This process has one thread and the head's CPUs, and would only wait while the head forks.
            // A pool has surveyed its hosts already.
            driver.act();
            let (event, socket) = survey(node, &settings, &driver.root.spec().environment);
            driver._spare_port = socket;
            let message = Up::Events(vec![event]);
            driver.root.handle_up(Instant::now(), message);
        }
        Ok(driver)
    }

    pub(crate) fn into_task(self) -> Task {
        Box::new(|| self.run())
    }

    /// Runs the job to its end. All signals must be blocked in this thread.
    pub(crate) fn run(mut self) -> Outcome {
        let mut buffer = vec![0; READ_SIZE];
        while self.act() {
            let mut wait = Wait::new();
            self.head.watch(&mut wait, Source::Head);
            wait.readable(&self.channels.wakeup, Source::Orders);
            self.channels
                .query_server
                .watch(&mut wait, Source::QueryServer);
            wait.until(Some(self.root.deadline()));
            match (self.root.want(), &self.root.spec().job.input.source) {
                (Some(Want::Input), Some(input)) if sys::is_in_background(input) => {
                    wait.until(Some(Instant::now() + FOREGROUND_CHECK))
                }
                (Some(Want::Input), Some(input)) => wait.readable(input, Source::Input),
                (Some(Want::Input) | None, _) => {}
                (Some(want), _) => {
                    self.read_file(want);
                    wait.until(Some(Instant::now()));
                }
            }
            for source in wait.run() {
                match source {
                    Source::Head => self.read_head(&mut buffer),
                    Source::Orders => self.read_orders(),
                    Source::Input => self.read_input(&mut buffer),
                    Source::QueryServer(None) => self.channels.query_server.accept(),
                    Source::QueryServer(Some(caller)) => {
                        if let Some(question) =
                            self.channels.query_server.serve(caller, &mut buffer)
                        {
                            self.root.handle_question(Instant::now(), caller, question);
                        }
                    }
                }
            }
        }
        let (root, mut head, channels) = (self.root, self.head, self.channels);
        drop((channels.orders, self.waiting_owners, channels.query_server));
        // A pool's master stays once it has opened, and the agents of a pool's job are the pool's to await.
        if head.pid.is_some() || (root.spec().goal == Goal::Pool && root.has_failed()) {
            shut_down(&mut head, &mut buffer);
        }
        let (event, outcome) = root.conclude(Instant::now());
        channels.events.send(event);
        outcome
    }

    /// Does what the root asks, and says whether the job goes on.
    fn act(&mut self) -> bool {
        let (now, mut events, mut goes_on) = (Instant::now(), Vec::new(), true);
        while let Some(action) = self.root.poll(now) {
            match action {
                Action::Send(message) => self.head.link.send(&message),
                Action::Event(event) => events.push(event),
                Action::Reply(caller, reply) => self.channels.query_server.reply(caller, &reply),
                Action::HangUp => goes_on = false,
            }
        }
        // The agents come first: they have work to do, and waking the owner may cost us the CPU.
        self.head.link.flush();
        if !self.head.link.has_backlog() {
            self.waiting_owners.clear();
        }
        for event in events {
            self.channels.events.send(event);
        }
        goes_on
    }

    fn read_head(&mut self, buffer: &mut [u8]) {
        let now = Instant::now();
        self.head.read_stderr();
        let Ok(bytes) = self.head.link.read(buffer) else {
            let said = self.head.said();
            let said = said.unwrap_or_else(|| "its daemon was killed".into());
            return self.root.handle_lost(now, said);
        };
        if !bytes.is_empty() {
            self.root.handle_heard();
        }
        for message in self.head.link.decode(bytes) {
            match message {
                Ok(message) => self.root.handle_up(now, message),
                Err(error) => self.root.handle_lost(now, error.to_string()),
            }
        }
    }

    fn read_orders(&mut self) {
        let _ = self.channels.wakeup.read();
        for order in self.channels.orders.try_iter() {
            match order {
                Order::Signal(signal, owner) => {
                    self.root.handle_signal(signal);
                    self.waiting_owners.push(owner);
                }
                Order::Stop(signal, owner) => {
                    self.root.handle_stop(Instant::now(), signal);
                    self.waiting_owners.push(owner);
                }
                Order::Resize(window) => self.root.handle_resize(window),
                Order::Taken(cost) => self.root.handle_taken(cost),
            }
        }
    }

    fn read_input(&mut self, buffer: &mut [u8]) {
        let source = self.root.spec().job.input.source.as_ref();
        let Some(input) = source
            .filter(|input| self.root.want() == Some(Want::Input) && !sys::is_in_background(input))
        else {
            return;
        };
        let count = match nix::unistd::read(input, buffer) {
            Err(Errno::EAGAIN | Errno::EINTR) => return,
            Ok(count) => count,
            // A terminal ends with this error when it is closed.
            Err(Errno::EIO) if self.reads_terminal => 0,
            Err(errno) => {
                let report = format!(
                    "cannot read the job's input: {}; `--stdin none` runs it without",
                    errno.desc()
                );
                return (self.root).handle_error(Instant::now(), Failure::host(report));
            }
        };
        self.root
            .handle_block(Instant::now(), Want::Input, buffer[..count].into());
    }

    fn read_file(&mut self, want: Want) {
        let mut block = Vec::new();
        if let Want::File(index) = want {
            let path = &self.root.spec().files[index as usize].source;
            let mut read = || -> io::Result<()> {
                let file = self.file.take().map_or_else(|| File::open(path), Ok)?;
                self.file = ((&file).take(FILE_BLOCK).read_to_end(&mut block)? > 0).then_some(file);
                Ok(())
            };
            if let Err(error) = read() {
                let (path, reason) = (path.display(), sys::reason(&error));
                let failure = Failure::request(format!("cannot preload {path}: {reason}"));
                return self.root.handle_error(Instant::now(), failure);
            }
        }
        self.root.handle_block(Instant::now(), want, block);
    }
}

fn start_head(spec: &Spec, agent: &Path, forkable: Option<Forkable>) -> io::Result<Connection> {
    let input = spec.job.input.source.as_ref().map(AsFd::as_fd);
    if let Some(process) = forkable {
        sys::tune_allocator();
        let title = format!("prun {AGENT_FLAG}");
        return Connection::with_child(input, |fds| process.run(fds, &title, run_forked_head));
    }

    let environment = c_environment(&spec.environment);
    let is_pool = spec.goal == Goal::Pool;
    let mode = if is_pool { Mode::POOL } else { Mode::HEAD };
    let args = [AGENT_FLAG, PROTOCOL, mode].map(Into::into);
    let mut head = Connection::start(
        agent,
        &args,
        &environment,
        Role::Keeper,
        input,
        Setup::default(),
    )?;
    // A pool's master forks, so that it is no child of ours.
    if let Some(parent) = head.pid.take_if(|_| is_pool) {
        let _ = waitpid(parent, None);
    }
    Ok(head)
}

/// Closes the link, and waits until the head has ended everything. The keeper holds its end of the
/// link open until then.
fn shut_down(head: &mut Connection, buffer: &mut [u8]) {
    head.link.hang_up();
    let deadline = Instant::now() + SHUTDOWN_TIMEOUT;
    while head.link.read(buffer).is_ok() && Instant::now() < deadline {
        let mut wait = Wait::new();
        head.watch(&mut wait, ());
        wait.until(Some(deadline));
        wait.run().for_each(drop);
        head.read_stderr();
    }
    let Some(keeper) = head.pid else { return };
    // The host process may reap children itself, so make sure that the id is still ours.
    let is_stuck = || waitpid(keeper, Some(WaitPidFlag::WNOHANG)) == Ok(WaitStatus::StillAlive);
    if Instant::now() >= deadline && is_stuck() {
        let _ = kill(keeper, Signal::SIGKILL);
    }
    let _ = waitpid(keeper, None);
}
