//! Starts a tree of agents as a job does, and questions whichever of them come up.
//!
//! This stands in for a job's root, which gives up at the first host that fails.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::net::SocketAddr;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use nix::sys::signal::SigSet;
use prun_binding::Topology;

use super::messages::{Answer, Brief, Facts, Question};
use crate::network::{self, Census};
use crate::remote::Connection;
use crate::root::driver::{part, start_head};
use crate::spec::Spec;
use crate::sys::{self, poll::Wait};
use crate::variables;
use crate::wire::link::READ_SIZE;
use crate::wire::news::{Address, Network, News, Step};
use crate::wire::{Down, Node, Up};
use crate::{Failure, words};

/// The shortest of these round trips bounds a clock best.
const CLOCK_ROUNDS: u32 = 3;
/// How long an answer may take that needs no work.
const ROUND_TRIP: Duration = Duration::from_secs(20);
/// An agent examines its host before it passes the question on, and trees are this deep at most.
const LEVELS: u32 = 4;

/// All that was learnt of one host. They are indexed by node.
#[derive(Default)]
pub(super) struct Visit {
    pub(super) name: String,
    /// False for this host, if it only launches.
    pub(super) has_ranks: bool,
    pub(super) is_local: bool,
    pub(super) trouble: Option<(Step, String)>,
    pub(super) topology: Option<Arc<Topology>>,
    pub(super) gpus: usize,
    pub(super) network: Network,
    /// How many seconds its clock is ahead of ours, at least and at most.
    pub(super) ahead: Option<(f64, f64)>,
    /// The address on which it listened, and the node that called.
    pub(super) called: Option<(Address, Node)>,
    /// Or what it was stuck at.
    pub(super) facts: Option<Result<Box<Facts>, String>>,
}

struct Round<'a> {
    spec: &'a Spec,
    head: Connection,
    buffer: Vec<u8>,
    visits: Vec<Visit>,
    /// By node, those that have yet to answer.
    awaited: Vec<bool>,
}

pub(super) fn all(spec: &Spec, has_program: bool) -> Result<Vec<Visit>, Failure> {
    let visit = || {
        // Links need SIGPIPE blocked, and the caller's own mask is to stay as it is.
        let _ = SigSet::all().thread_set_mask();
        let mut round = Round::start(spec)?;
        let result = round.question(has_program);
        part(&mut round.head, &mut round.buffer);
        result.map(|()| round.visits)
    };
    thread::scope(|scope| {
        let thread = thread::Builder::new().spawn_scoped(scope, visit).ok();
        let result = thread.and_then(|thread| thread.join().ok());
        result.unwrap_or_else(|| Err(Failure::host("prun's own thread failed")))
    })
}

fn now() -> f64 {
    let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    time.as_secs_f64()
}

impl<'a> Round<'a> {
    fn start(spec: &'a Spec) -> Result<Self, Failure> {
        let agent = spec.agent().unwrap_or_default();
        let mut head = start_head(spec, &agent, None).map_err(|error| {
            let (agent, reason) = (agent.display(), sys::reason(&error));
            Failure::host(format!("cannot start the agent {agent}: {reason}"))
        })?;
        let mut start = spec.start(agent);
        let settings = Arc::make_mut(&mut start.settings);
        (settings.devices, settings.interfaces) = (true, true);
        head.link.send(&Down::Start(start));
        let hosts = spec.hosts().len() as Node;
        let visit = |node| Visit {
            name: spec.host_name(node).into(),
            has_ranks: node < hosts,
            is_local: spec
                .hosts()
                .get(node as usize)
                .is_none_or(|host| host.local),
            ..Visit::default()
        };
        let visits: Vec<_> = (0..hosts.max(spec.head() + 1)).map(visit).collect();
        Ok(Self {
            spec,
            head,
            buffer: vec![0; READ_SIZE],
            awaited: vec![true; visits.len()],
            visits,
        })
    }

    fn question(&mut self, has_program: bool) -> Result<(), Failure> {
        // Agents have their own deadlines, and the head tries again what those below could not.
        let logins = self.spec.job.remote.start_timeout.saturating_mul(LEVELS);
        self.collect(logins.saturating_add(ROUND_TRIP), |_, _, _| false)?;
        for number in 0..CLOCK_ROUNDS {
            let asked = now();
            self.ask(Question::Time(number), ROUND_TRIP, |_, visit, answer| {
                let Answer::Time(echo, time) = answer else {
                    return false;
                };
                if echo == number {
                    let (time, known) = (time.as_secs_f64(), (f64::MIN, f64::MAX));
                    let (least, most) = visit.ahead.unwrap_or(known);
                    visit.ahead = Some((least.max(time - now()), most.min(time - asked)));
                }
                echo == number
            })?;
        }
        let brief = self.brief(has_program)?;
        let patience = super::host::PATIENCE * LEVELS;
        self.ask(Question::Facts(brief), patience, |_, visit, answer| {
            if let Answer::Facts(facts) = answer {
                visit.facts = Some(facts);
            }
            visit.facts.is_some()
        })
    }

    fn brief(&mut self, has_program: bool) -> Result<Arc<Brief>, Failure> {
        let calls = self.form_ring()?;
        let (spec, app) = (self.spec, &self.spec.apps[0]);
        let is_forwarded = |name: &OsStr| {
            let is_listed = |only: &Vec<_>| variables::matches_any(only, name);
            (has_program || name == super::LIBPMIX)
                && !variables::is_host_specific(name)
                && app.only.as_ref().is_none_or(is_listed)
        };
        let forwarded = (spec.environment.iter()).filter(|(name, _)| is_forwarded(name));
        let forwarded = forwarded.map(|(name, value)| (name.clone(), value.clone()));
        let prefixed = (spec.job.remote.prefix.iter()).map(|prefix| prefix.join("bin/prun"));
        Ok(Arc::new(Brief {
            installed: prefixed.chain(spec.agent().ok()).collect(),
            program: has_program.then(|| app.clone()),
            search_path: spec.job.search_path.clone(),
            variables: (forwarded.chain(spec.set.iter().chain(&app.set).cloned())).collect(),
            calls,
        }))
    }

    /// Has each host listen on the address that ranks would use, and gives each the next to call.
    fn form_ring(&mut self) -> Result<BTreeMap<Node, SocketAddr>, Failure> {
        let members = || (0..).zip(&self.visits).filter(|(_, it)| it.is_member());
        let mut census = Census::default();
        members().for_each(|(_, visit)| census.count(&visit.network));
        let best = |(node, visit): (Node, &Visit)| {
            let addresses = match &self.spec.job.interface {
                Some(wanted) => network::select(wanted, &visit.name, &visit.network).ok()?,
                None => census.reachable(&visit.network),
            };
            Some((node, (*addresses.first()?).clone()))
        };
        let mut addresses: BTreeMap<_, _> = members().filter_map(best).collect();
        if addresses.len() < 2 {
            return Ok(BTreeMap::new());
        }
        let own = addresses.iter().map(|(&node, address)| (node, address.ip));
        let (question, mut ports) = (Question::Listen(Arc::new(own.collect())), BTreeMap::new());
        self.ask(question, ROUND_TRIP, |node, _, answer| {
            let Answer::Listening(port) = answer else {
                return false;
            };
            ports.extend(port.map(|port| (node, port)));
            true
        })?;
        let (callers, mut calls) = (ports.keys().cycle().skip(1), BTreeMap::new());
        for ((node, &port), &caller) in ports.iter().zip(callers) {
            if let Some(address) = addresses.remove(node).filter(|_| caller != *node) {
                calls.insert(caller, SocketAddr::new(address.ip, port));
                self.visits[*node as usize].called = Some((address, caller));
            }
        }
        Ok(calls)
    }

    /// `take` says whether an answer is the one that was awaited.
    fn ask(
        &mut self,
        question: Question,
        patience: Duration,
        take: impl FnMut(Node, &mut Visit, Answer) -> bool,
    ) -> Result<(), Failure> {
        self.awaited = self.visits.iter().map(|it| it.trouble.is_none()).collect();
        self.head.link.send(&Down::Examine(question));
        self.collect(patience, take)
    }

    fn collect(
        &mut self,
        patience: Duration,
        mut take: impl FnMut(Node, &mut Visit, Answer) -> bool,
    ) -> Result<(), Failure> {
        let deadline = crate::after(Instant::now(), patience);
        while self.awaited.contains(&true) && Instant::now() < deadline {
            self.head.link.flush();
            let mut wait = Wait::new();
            self.head.watch(&mut wait, ());
            wait.until(Some(deadline));
            wait.run().for_each(drop);
            for news in self.read()? {
                self.handle(news, &mut take);
            }
        }
        let silent = self.visits.iter_mut().zip(&self.awaited);
        for (visit, _) in silent.filter(|(_, awaited)| **awaited) {
            let limit = words::seconds(patience);
            let detail = format!("no answer in {limit}, from it or the host that logged in to it");
            visit.trouble = Some((Step::Lost, detail));
        }
        Ok(())
    }

    fn read(&mut self) -> Result<Vec<News>, Failure> {
        let lost = |why: String| Failure::host(format!("the agent of this host failed: {why}"));
        self.head.read_stderr();
        let Ok(bytes) = self.head.link.read(&mut self.buffer) else {
            return Err(lost(self.head.said().unwrap_or("it was killed".into())));
        };
        let mut all = Vec::new();
        for message in self.head.link.decode(bytes) {
            if let Up::News(news) = message.map_err(|error| lost(error.to_string()))? {
                all.extend(news);
            }
        }
        Ok(all)
    }

    fn handle(&mut self, news: News, take: &mut impl FnMut(Node, &mut Visit, Answer) -> bool) {
        let mut hear = |node: Node, change: &mut dyn FnMut(&mut Visit) -> bool| {
            if self.visits.get_mut(node as usize).is_some_and(change) {
                self.awaited[node as usize] = false;
            }
        };
        match news {
            News::Ready { topology, nodes } => {
                let topology: Option<Arc<Topology>> = postcard::from_bytes(&topology).ok();
                for facts in nodes {
                    hear(facts.node, &mut |visit| {
                        visit.topology.clone_from(&topology);
                        visit.gpus = facts.gpus.uuids.len();
                        visit.network.clone_from(&facts.network);
                        true
                    });
                }
            }
            // A host that has told all may then do as it likes.
            News::Trouble(trouble) => hear(trouble.node, &mut |visit| {
                if visit.facts.is_none() {
                    (visit.trouble).get_or_insert((trouble.step, trouble.detail.clone()));
                }
                true
            }),
            News::Examined(node, answer) => {
                hear(node, &mut |visit| take(node, visit, (*answer).clone()))
            }
            _ => {}
        }
    }
}

impl Visit {
    /// Whether it would have ranks, and is up.
    pub(super) fn is_member(&self) -> bool {
        self.has_ranks && self.trouble.is_none()
    }
}
