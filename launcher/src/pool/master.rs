//! A pool's master: one thread that waits on its callers and its daemons.
//!
//! Until the pool is open, the master is the head agent of the root that is starting it.

use std::io;
use std::time::{Duration, Instant};

use nix::sys::resource::{Resource, getrlimit};
use nix::sys::signalfd::SignalFd;

use super::clients::{self, CallerId, Callers, Received, Role};
use super::daemon_links::{HostEvent, Hosts};
use super::messages::{Answer, FromNode, Offer, Offered};
use super::queue::{Action, Jobs};
use super::{daemon, socket};
use crate::agent::{self, host_inventory};
use crate::remote;
use crate::sys::poll::Wait;
use crate::sys::reap::{self, Reaped};
use crate::text::signal_name;
use crate::wire::link::{Link, READ_SIZE};
use crate::wire::node_event::{Network, NodeEvent, Step};
use crate::wire::pool::Hello;
use crate::wire::{Down, Node, Up};

/// How long the daemons have to end beyond their jobs' grace periods, and srun to finish.
pub(super) const SHUTDOWN_TIMEOUT: Duration =
    daemon::TIMEOUT.saturating_add(Duration::from_secs(2));
/// How often the root hears from the master while the hosts come up.
const PING: Duration = Duration::from_millis(250);
/// This many descriptors, and two for each host, are kept from callers.
const RESERVED_FILES: usize = 32;

#[derive(Clone, Copy)]
enum Source {
    Root,
    Signals,
    Hosts(remote::Source),
    Callers(clients::Source),
}

impl From<remote::Source> for Source {
    fn from(source: remote::Source) -> Self {
        Self::Hosts(source)
    }
}

impl From<clients::Source> for Source {
    fn from(source: clients::Source) -> Self {
        Self::Callers(source)
    }
}

/// A pool whose hosts are coming up.
struct Starting {
    root: Link,
    name: String,
    node: Node,
    next_ping: Instant,
    offer: Offer,
    /// The interfaces of each host that is up, by node.
    networks: Vec<Option<Network>>,
}

enum Stage {
    Starting(Starting),
    Open(Jobs),
    /// The text follows "the pool NAME".
    Ending(String),
}

struct Master {
    stage: Stage,
    callers: Callers,
    hosts: Hosts,
    signals: SignalFd,
    /// Once the pool is ending, the longest grace period of its jobs.
    grace: Duration,
}

/// Why a signal ends a master or a daemon, if it does.
pub(super) fn reason_to_end(signal: i32) -> Option<String> {
    match signal {
        libc::SIGTERM | libc::SIGINT | libc::SIGHUP => {
            Some(format!("its daemon got {}", signal_name(signal)))
        }
        _ if signal == agent::keeper::KEEPER_GONE as i32 => {
            Some("its prun-keeper process was killed".into())
        }
        _ => None,
    }
}

/// Runs a pool to its end.
pub(crate) fn serve(mut root: Link, signals: SignalFd) -> io::Result<()> {
    let _ = nix::sys::prctl::set_name(c"prun-pool");
    let mut buffer = vec![0; READ_SIZE];
    let mut orders = root.receive(&mut buffer, None).into_iter().flatten();
    let Some(Down::Start(start)) = orders.next() else {
        return Ok(());
    };
    let Some(setup) = start.pool.clone() else {
        return Ok(());
    };
    let listener = match socket::listen(&setup.name) {
        Ok(listener) => listener,
        Err(what) => {
            refuse(root, start.node, &setup.name, &what.to_string());
            return Ok(());
        }
    };
    agent::raise_open_files();
    let files = usize::try_from(getrlimit(Resource::RLIMIT_NOFILE)?.0).unwrap_or(usize::MAX);
    let environment = host_inventory::own_environment();
    let reserved = RESERVED_FILES + 2 * setup.hosts.len();
    let callers = Callers::new(listener, files.saturating_sub(reserved))?;
    let hosts = Hosts::reach(&start, &environment);
    let offered = |(node, name)| Offered {
        name,
        home: node == start.node,
        ..Offered::default()
    };
    let mut starting = Starting {
        root,
        name: setup.name,
        node: start.node,
        next_ping: Instant::now(),
        networks: vec![None; setup.hosts.len()],
        offer: Offer {
            in_slurm: setup.in_slurm,
            in_step: !start.step.is_empty(),
            prefix: start.settings.remote.prefix.clone(),
            topologies: Vec::new(),
            hosts: (0..).zip(setup.hosts).map(offered).collect(),
        },
    };
    if starting.offer.hosts.iter().any(|host| host.home) {
        starting.report(host_inventory::survey(start.node, &start.settings, &environment).0);
    }
    let mut master = Master {
        stage: Stage::Starting(starting),
        callers,
        hosts,
        signals,
        grace: Duration::ZERO,
    };
    while !matches!(master.stage, Stage::Ending(_)) {
        master.run_once(&mut buffer);
    }
    master.shut_down(&mut buffer);
    // Those who wait for the end hear of it only as this process exits.
    std::mem::forget(master);
    Ok(())
}

/// Tells the root that the pool does not open. `what` follows "the pool NAME".
fn refuse(mut root: Link, node: Node, name: &str, what: &str) {
    let error = NodeEvent::host_error(node, Step::Pool, format!("the pool {name} {what}"));
    root.send(&Up::Events(vec![error]));
    root.flush();
}

impl Starting {
    /// Passes an event on to the root, and keeps what it says of a host.
    fn report(&mut self, event: NodeEvent) {
        if let Some((node, facts)) = host_inventory::surveyed(&event)
            && let Some(host) = self.offer.hosts.get_mut(node as usize)
        {
            let (known, topology) = (&mut self.offer.topologies, facts.inventory.topology);
            let at = known.iter().position(|other| *other == topology);
            host.topology = at.unwrap_or(known.len()) as u32;
            known.extend(at.is_none().then_some(topology));
            host.gpus = facts.inventory.gpus;
            self.networks[node as usize] = Some(facts.network);
        }
        self.root.send(&Up::Events(vec![event]));
    }

    /// Opens the pool, unless a host has been lost since the root heard of it.
    fn open(&mut self, slots: &[u32], most_waiting: usize) -> Option<Jobs> {
        let networks = self.networks.iter_mut().map(Option::take);
        let networks = networks.collect::<Option<_>>()?;
        for (host, &slots) in self.offer.hosts.iter_mut().zip(slots) {
            host.slots = slots;
        }
        self.root.send(&Up::Bye);
        self.root.flush();
        // The logins may have needed the starting directory, which must be free to go now.
        let _ = nix::unistd::chdir("/");
        Some(Jobs::new(self.offer.clone(), networks, most_waiting))
    }
}

impl Master {
    fn run_once(&mut self, buffer: &mut [u8]) {
        for event in self.hosts.advance(Instant::now()) {
            self.handle_host_event(event);
            self.act();
        }
        self.hosts.flush();
        self.callers.flush();
        let mut wait = Wait::new();
        match &mut self.stage {
            Stage::Starting(starting) => {
                if Instant::now() >= starting.next_ping {
                    starting.root.send(&Up::Ping);
                    starting.next_ping = Instant::now() + PING;
                }
                starting.root.flush();
                starting.root.watch(&mut wait, Source::Root);
                wait.until(Some(starting.next_ping));
            }
            Stage::Open(_) => {}
            Stage::Ending(_) => return,
        }
        self.hosts.watch(&mut wait);
        self.wait(wait, buffer);
    }

    fn wait(&mut self, mut wait: Wait<Source>, buffer: &mut [u8]) {
        wait.readable(&self.signals, Source::Signals);
        self.callers.watch(&mut wait);
        for source in wait.run() {
            match source {
                Source::Root => self.read_root(buffer),
                Source::Signals => self.read_signals(),
                Source::Hosts(source) => (self.hosts).handle_ready(Instant::now(), source, buffer),
                Source::Callers(source) => {
                    for id in self.callers.ready(source) {
                        self.read_caller(id, buffer);
                        self.act();
                    }
                }
            }
        }
    }

    fn act(&mut self) {
        if let Stage::Open(jobs) = &mut self.stage {
            let actions = std::mem::take(&mut jobs.actions.0);
            self.perform(actions);
        }
    }

    fn perform(&mut self, actions: Vec<Action>) {
        for action in actions {
            match action {
                Action::Send(id, bytes) => self.callers.send_bytes(id, bytes),
                Action::SetRole(id, role) => self.callers.set_role(id, role),
                Action::Park(id) => self.callers.park(id),
                Action::Close(id) => self.callers.close(id),
                Action::ToDaemon(node, message) => self.hosts.send(node, &message),
            }
        }
    }

    fn handle_host_event(&mut self, event: HostEvent) {
        match (&mut self.stage, event) {
            (Stage::Starting(starting), HostEvent::Message(FromNode::Surveyed(event))) => {
                starting.report(event);
            }
            (Stage::Starting(starting), HostEvent::Events(all)) => {
                all.into_iter().for_each(|event| starting.report(event));
            }
            (Stage::Starting(starting), HostEvent::Failed(node, step, detail)) => {
                starting.networks[node as usize] = None;
                starting.report(NodeEvent::host_error(node, step, detail));
            }
            (Stage::Open(jobs), HostEvent::Message(FromNode::Data(id, bytes))) => {
                jobs.pass_up(id, bytes.into_vec());
            }
            (Stage::Open(jobs), HostEvent::Message(FromNode::Closed(id, why))) => {
                jobs.closed(id, why.as_deref());
            }
            (Stage::Open(jobs), HostEvent::Silent(node, silent)) => jobs.set_silent(node, silent),
            (Stage::Open(jobs), HostEvent::Busy(node)) => jobs.tell_busy(node),
            (Stage::Open(jobs), HostEvent::Failed(node, _, detail)) => {
                jobs.lose(node, detail);
                if !jobs.any_host_left() {
                    self.end("has lost all its hosts".into());
                }
            }
            _ => {}
        }
    }

    fn read_root(&mut self, buffer: &mut [u8]) {
        let Stage::Starting(starting) = &mut self.stage else {
            return;
        };
        let Ok(orders) = starting.root.receive(buffer, Some(Instant::now())) else {
            return self.end("did not start".into());
        };
        if let Some(Down::OpenPool(slots)) = orders.last() {
            // The jobs that run need descriptors too, to reach their agents.
            match starting.open(slots, self.callers.most / 2) {
                Some(jobs) => self.stage = Stage::Open(jobs),
                None => self.end("lost a host as it started".into()),
            }
        }
    }

    fn read_signals(&mut self) {
        while let Ok(Some(info)) = self.signals.read_signal() {
            if let Some(why) = reason_to_end(info.ssi_signo as i32) {
                self.end(format!("was stopped: {why}"));
            }
        }
        while let Reaped::Child(pid, exit) = reap::reap() {
            self.hosts.handle_exit(pid, exit);
        }
    }

    fn read_caller(&mut self, id: CallerId, buffer: &mut [u8]) {
        let Some(received) = self.callers.read(id, buffer) else {
            return;
        };
        match (&mut self.stage, received) {
            (_, Received::Hello(Hello::Stop)) => {
                self.callers.set_role(id, Role::Silent);
                self.end("was stopped".into());
                self.callers.send(id, &Answer::Stopping(self.grace));
            }
            (Stage::Open(jobs), received) => match received {
                Received::Hello(Hello::Job) => jobs.offer(id),
                Received::Hello(Hello::Channel(job, node)) => jobs.attach(id, job, node),
                Received::Hello(_) => self.callers.dismiss(id, &Answer::Status(jobs.status())),
                Received::Ask(ask) => jobs.ask(id, self.callers.pid(id), ask),
                Received::Data(bytes) => jobs.pass_down(id, bytes),
                Received::End(role) => jobs.hung_up(id, role),
            },
            (_, Received::End(_) | Received::Data(_) | Received::Hello(Hello::Channel(..))) => {
                self.callers.close(id)
            }
            (Stage::Starting(_), _) => {
                (self.callers).dismiss(id, &Answer::Refused("is still starting".into()));
            }
            (Stage::Ending(what), _) => self.callers.dismiss(id, &Answer::Refused(what.clone())),
        }
    }

    fn end(&mut self, what: String) {
        match std::mem::replace(&mut self.stage, Stage::Ending(what.clone())) {
            Stage::Starting(it) => refuse(it.root, it.node, &it.name, &what),
            Stage::Open(mut jobs) => {
                self.grace = jobs.longest_grace();
                jobs.end(&what);
                self.perform(jobs.actions.0);
                self.callers.break_holds();
            }
            Stage::Ending(first) => self.stage = Stage::Ending(first),
        }
    }

    /// Waits until the daemons, and the jobs that have ranks on this host, are gone.
    fn shut_down(&mut self, buffer: &mut [u8]) {
        let logins = self.hosts.hang_up();
        let deadline = crate::sys::poll::after(Instant::now() + SHUTDOWN_TIMEOUT, self.grace);
        loop {
            self.callers.flush();
            let any_login = logins.iter().any(|&login| reap::owns_group(login));
            if Instant::now() >= deadline || !(any_login || self.callers.any_hold()) {
                return reap::kill_descendants();
            }
            let mut wait = Wait::new();
            wait.until(Some(deadline));
            self.wait(wait, buffer);
        }
    }
}
