//! A pool's master: one thread that waits on its callers, its daemons and, at first, its founder.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::sys::resource::{Resource, getrlimit};
use nix::sys::signalfd::SignalFd;
use prun_binding::Topology;

use super::callers::{self, CallerId, Callers, Role, Said};
use super::hosts::{Heard, Hosts};
use super::jobs::{Jobs, Links};
use super::messages::{Answer, FromFounder, FromNode, Hello, Offer, Offered, ToFounder};
use super::{address, node};
use crate::agent::{self, survey};
use crate::sys::poll::Wait;
use crate::sys::reap::{self, Reaped};
use crate::wire::Node;
use crate::wire::link::{Link, READ_SIZE};
use crate::wire::news::{Facts, News};
use crate::words::signal_name;

/// How long the daemons have to end beyond their jobs' grace periods, and srun to finish.
pub(super) const PARTING: Duration = node::PATIENCE.saturating_add(Duration::from_secs(2));
/// The descriptors that are kept from callers: these, and two for each host.
const RESERVED_FILES: usize = 32;

#[derive(Clone, Copy)]
enum Source {
    Founder,
    Signals,
    Hosts(agent::Source),
    Callers(callers::Source),
}

impl From<agent::Source> for Source {
    fn from(source: agent::Source) -> Self {
        Self::Hosts(source)
    }
}

impl From<callers::Source> for Source {
    fn from(source: callers::Source) -> Self {
        Self::Callers(source)
    }
}

/// A pool whose hosts are coming up.
struct Founding {
    founder: Link,
    offer: Offer,
    facts: Vec<Option<Facts>>,
}

enum Stage {
    Founding(Founding),
    Open(Jobs),
    /// With what follows "the pool NAME".
    Ending(String),
}

struct Master {
    stage: Stage,
    links: Links,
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
        _ if signal == agent::KEEPER_GONE as i32 => Some("its daemon's keeper was killed".into()),
        _ => None,
    }
}

/// Runs a pool to its end.
pub(crate) fn serve(mut founder: Link, signals: SignalFd) -> io::Result<()> {
    let _ = nix::sys::prctl::set_name(c"prun-pool");
    let mut buffer = vec![0; READ_SIZE];
    let Some(FromFounder::Found {
        name,
        start,
        names,
        in_slurm,
    }) = first_message(&mut founder, &mut buffer)
    else {
        return Ok(());
    };
    let listener = match address::listen(&name) {
        Ok(listener) => listener,
        Err(what) => {
            founder.send(&ToFounder::Refused(what));
            founder.flush();
            return Ok(());
        }
    };
    agent::raise_open_files();
    let files = getrlimit(Resource::RLIMIT_NOFILE)?
        .0
        .try_into()
        .unwrap_or(usize::MAX);
    let environment = survey::own_environment();
    let links = Links {
        callers: Callers::new(
            listener,
            usize::saturating_sub(files, RESERVED_FILES + 2 * names.len()),
        )?,
        hosts: Hosts::reach(&start, &environment),
    };
    let offered = |(node, name)| Offered {
        name,
        home: node == start.node,
        ..Offered::default()
    };
    let mut founding = Founding {
        founder,
        facts: vec![None; names.len()],
        offer: Offer {
            in_slurm,
            in_step: !start.step.is_empty(),
            prefix: start.settings.remote.prefix.clone(),
            topologies: Vec::new(),
            hosts: (0..).zip(names).map(offered).collect(),
        },
    };
    if founding.offer.hosts.iter().any(|host| host.home) {
        founding.tell(survey::survey(start.node, &start.settings, &environment).0);
    }
    let mut master = Master {
        stage: Stage::Founding(founding),
        links,
        signals,
        grace: Duration::ZERO,
    };
    while !matches!(master.stage, Stage::Ending(_)) {
        master.turn(&mut buffer);
    }
    master.part(&mut buffer);
    // Those who wait for the end hear of it only as this process exits.
    std::mem::forget(master);
    Ok(())
}

fn first_message(founder: &mut Link, buffer: &mut [u8]) -> Option<FromFounder> {
    loop {
        let mut wait = Wait::new();
        founder.watch(&mut wait, ());
        wait.run().for_each(drop);
        let bytes = founder.read(buffer).ok()?;
        if let Some(message) = founder.decode(bytes).pop() {
            return message.ok();
        }
    }
}

impl Founding {
    /// Passes news on to the founder, and keeps what it says of a host.
    fn tell(&mut self, news: News) {
        if let News::Ready { topology, nodes } = &news
            && let (Ok(topology), [facts]) =
                (postcard::from_bytes::<Topology>(topology), &nodes[..])
            && let Some(host) = self.offer.hosts.get_mut(facts.node as usize)
        {
            let known = &mut self.offer.topologies;
            let at = known.iter().position(|other| **other == topology);
            host.topology = at.unwrap_or(known.len()) as u32;
            known.extend(at.is_none().then(|| Arc::new(topology)));
            host.gpus = facts.gpus.clone();
            self.facts[facts.node as usize] = Some(facts.clone());
        }
        self.founder.send(&ToFounder::News(vec![news]));
    }

    /// None if a host has been lost since the founder heard of it.
    fn open(&mut self, slots: &[u32]) -> Option<Jobs> {
        let facts = self.facts.iter_mut();
        let networks = facts.map(|facts| Some(facts.take()?.network));
        let networks = networks.collect::<Option<_>>()?;
        for (host, &slots) in self.offer.hosts.iter_mut().zip(slots) {
            host.slots = slots;
        }
        self.founder.send(&ToFounder::Opened);
        self.founder.flush();
        // The logins may have needed the founder's directory, which must be free to go now.
        let _ = nix::unistd::chdir("/");
        Some(Jobs::new(self.offer.clone(), networks))
    }
}

impl Master {
    fn turn(&mut self, buffer: &mut [u8]) {
        for heard in self.links.hosts.advance(Instant::now()) {
            self.hear(heard);
        }
        self.links.hosts.flush();
        self.links.callers.flush();
        let mut wait = Wait::new();
        match &mut self.stage {
            Stage::Founding(founding) => {
                founding.founder.flush();
                founding.founder.watch(&mut wait, Source::Founder);
            }
            Stage::Open(_) => {}
            Stage::Ending(_) => return,
        }
        self.links.hosts.watch(&mut wait);
        self.wait(wait, buffer);
    }

    fn wait(&mut self, mut wait: Wait<Source>, buffer: &mut [u8]) {
        wait.readable(&self.signals, Source::Signals);
        self.links.callers.watch(&mut wait);
        for source in wait.run() {
            match source {
                Source::Founder => self.read_founder(buffer),
                Source::Signals => self.read_signals(),
                Source::Hosts(source) => {
                    (self.links.hosts).handle_ready(Instant::now(), source, buffer)
                }
                Source::Callers(source) => {
                    for id in self.links.callers.ready(source) {
                        self.read_caller(id, buffer);
                    }
                }
            }
        }
    }

    fn hear(&mut self, heard: Heard) {
        match (&mut self.stage, heard) {
            (Stage::Founding(founding), Heard::Message(FromNode::Surveyed(news))) => {
                founding.tell(news);
            }
            (Stage::Founding(founding), Heard::News(all)) => {
                all.into_iter().for_each(|news| founding.tell(news));
            }
            (Stage::Founding(founding), Heard::Failed(node, step, detail)) => {
                founding.facts[node as usize] = None;
                founding.tell(News::trouble(node, step, detail));
            }
            (Stage::Open(jobs), Heard::Message(FromNode::Data(id, bytes))) => {
                jobs.pass_up(id, bytes.into_vec(), &mut self.links.callers);
            }
            (Stage::Open(jobs), Heard::Message(FromNode::Closed(id, why))) => {
                jobs.closed(id, why.as_deref(), &mut self.links);
            }
            (Stage::Open(jobs), Heard::Silent(node, silent)) => {
                jobs.set_silent(node, silent, &mut self.links);
            }
            (Stage::Open(jobs), Heard::Busy(node)) => jobs.tell_busy(node, &mut self.links.callers),
            (Stage::Open(_), Heard::Failed(node, _, detail)) => self.lose(node, detail),
            _ => {}
        }
    }

    fn lose(&mut self, node: Node, why: String) {
        if let Stage::Open(jobs) = &mut self.stage {
            jobs.lose(node, why, &mut self.links);
            if !jobs.any_host_left() {
                self.end("has lost all its hosts".into());
            }
        }
    }

    fn read_founder(&mut self, buffer: &mut [u8]) {
        let Stage::Founding(founding) = &mut self.stage else {
            return;
        };
        let read = founding.founder.read(buffer);
        match read.map(|bytes| founding.founder.decode(bytes).pop()) {
            Ok(None) => {}
            Ok(Some(Ok(FromFounder::Open(slots)))) => match founding.open(&slots) {
                Some(jobs) => self.stage = Stage::Open(jobs),
                None => self.end("lost a host as it started".into()),
            },
            _ => self.end("did not start".into()),
        }
    }

    fn read_signals(&mut self) {
        while let Ok(Some(info)) = self.signals.read_signal() {
            if let Some(why) = reason_to_end(info.ssi_signo as i32) {
                self.end(format!("was stopped: {why}"));
            }
        }
        while let Reaped::Child(pid, exit) = reap::reap() {
            self.links.hosts.handle_exit(pid, exit);
        }
    }

    fn read_caller(&mut self, id: CallerId, buffer: &mut [u8]) {
        let Some(said) = self.links.callers.read(id, buffer) else {
            return;
        };
        let links = &mut self.links;
        match (&mut self.stage, said) {
            (_, Said::Hello(Hello::Stop)) => {
                links.callers.set_role(id, Role::Silent);
                self.end("was stopped".into());
                self.links.callers.send(id, &Answer::Stopping(self.grace));
            }
            (Stage::Open(jobs), said) => match said {
                Said::Hello(Hello::Job) => jobs.offer(id, &mut links.callers),
                Said::Hello(Hello::Seat(job, node)) => jobs.seat(id, job, node, links),
                Said::Hello(_) => links.callers.dismiss(id, &Answer::Status(jobs.status())),
                Said::Ask(ask) => jobs.ask(id, ask, links),
                Said::Data(bytes) => jobs.pass_down(id, bytes, &mut links.hosts),
                Said::End(role) => jobs.hung_up(id, role, links),
            },
            (_, Said::End(_) | Said::Data(_) | Said::Hello(Hello::Seat(..))) => {
                links.callers.close(id)
            }
            (Stage::Founding(_), _) => {
                (links.callers).dismiss(id, &Answer::Refused("is still starting".into()));
            }
            (Stage::Ending(what), _) => links.callers.dismiss(id, &Answer::Refused(what.clone())),
        }
    }

    fn end(&mut self, what: String) {
        match std::mem::replace(&mut self.stage, Stage::Ending(what.clone())) {
            Stage::Founding(Founding { mut founder, .. }) => {
                founder.send(&ToFounder::Refused(what));
                founder.flush();
            }
            Stage::Open(jobs) => {
                self.grace = jobs.longest_grace();
                jobs.end(&what, &mut self.links)
            }
            Stage::Ending(first) => self.stage = Stage::Ending(first),
        }
    }

    /// Waits until the daemons, and the jobs that have ranks on this host, are gone.
    fn part(&mut self, buffer: &mut [u8]) {
        let logins = self.links.hosts.hang_up();
        let deadline = crate::after(Instant::now() + PARTING, self.grace);
        loop {
            self.links.callers.flush();
            let any_login = logins.iter().any(|&login| reap::owns_group(login));
            if Instant::now() >= deadline || !(any_login || self.links.callers.any_hold()) {
                return reap::kill_descendants();
            }
            let mut wait = Wait::new();
            wait.until(Some(deadline));
            self.wait(wait, buffer);
        }
    }
}
