//! Brings up a tree of agents as a job does, and questions whichever of them come up.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::SystemTime;

use prun_binding::Topology;

use crate::inspect::Inspector;
use crate::network::{self, AddressCounts};
use crate::spec::Spec;
use crate::wire::Node;
use crate::wire::host_check::{Answer, CheckRequest, Facts, LIBPMIX, Question, Stuck};
use crate::wire::node_event::{Address, Network, Step};
use crate::wire::query::{self, Reply};
use crate::{Event, Failure, Phase, Running, variables};

/// The shortest of these round trips bounds a clock best.
const CLOCK_ROUNDS: u32 = 3;

/// All that was learnt of one host. Reports are indexed by node.
#[derive(Default)]
pub(super) struct HostReport {
    pub(super) name: String,
    /// Whether the host would have ranks, which this one does not if it only launches.
    pub(super) has_ranks: bool,
    pub(super) is_local: bool,
    pub(super) host_error: Option<(Step, String)>,
    pub(super) topology: Option<Arc<Topology>>,
    pub(super) gpus: usize,
    pub(super) network: Network,
    /// How many seconds its clock is ahead of ours, at least and at most.
    pub(super) ahead: Option<(f64, f64)>,
    /// The address on which it listened, and the node that called.
    pub(super) called: Option<(Address, Node)>,
    pub(super) facts: Option<Result<Box<Facts>, Stuck>>,
}

struct Collector<'a> {
    spec: &'a Spec,
    inspector: Inspector,
    reports: Vec<HostReport>,
}

pub(super) fn all(spec: &Spec) -> Result<Vec<HostReport>, Failure> {
    let mut running = Running::drive(spec.clone(), None)?;
    let is_up = |event| matches!(event, Event::Phase { phase, .. } if phase == Phase::Agents);
    let hosts = spec.hosts().len() as Node;
    let blank = |node| HostReport {
        name: spec.host_name(node).into(),
        has_ranks: node < hosts,
        is_local: (spec.hosts().get(node as usize)).is_none_or(|host| host.local),
        ..HostReport::default()
    };
    let mut collector = Collector {
        spec,
        inspector: running.inspector(),
        reports: (0..hosts.max(spec.head() + 1)).map(blank).collect(),
    };
    if std::iter::from_fn(|| running.next_event()).any(is_up) && collector.collect().is_some() {
        return Ok(collector.reports);
    }
    running.control().stop(libc::SIGKILL);
    let why = running.wait().failure.map(|it| it.to_string());
    let report = format!(
        "the daemon on this host failed: {}",
        why.unwrap_or_default()
    );
    Err(Failure::host(report))
}

fn now() -> f64 {
    let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    time.as_secs_f64()
}

impl Collector<'_> {
    /// Fills the reports in. It gives `None` if the root has ended, as it does when the head is lost.
    fn collect(&mut self) -> Option<()> {
        self.update_hosts()?;
        for _ in 0..CLOCK_ROUNDS {
            let asked = now();
            let (answers, answered) = (self.ask(Question::Time)?, now());
            for (node, answer) in answers {
                if let (Answer::Time(time), Some(report)) =
                    (answer, self.reports.get_mut(node as usize))
                {
                    let time = time.as_secs_f64();
                    let (least, most) = report.ahead.unwrap_or((f64::MIN, f64::MAX));
                    report.ahead = Some((least.max(time - answered), most.min(time - asked)));
                }
            }
        }
        let request = self.request()?;
        for (node, answer) in self.ask(Question::Facts(request))? {
            if let (Answer::Facts(facts), Some(report)) =
                (answer, self.reports.get_mut(node as usize))
            {
                report.facts = Some(facts);
            }
        }
        self.update_hosts()
    }

    fn ask(&self, question: Question) -> Option<Vec<(Node, Answer)>> {
        match self.inspector.ask(&query::Question::Check(question)) {
            Ok(Reply::Checked(answers)) => Some(answers),
            _ => None,
        }
    }

    /// Takes what the root knows of each host. A host's failure after its facts is ignored.
    fn update_hosts(&mut self) -> Option<()> {
        let Ok(Reply::Hosts(states)) = self.inspector.ask(&query::Question::Hosts) else {
            return None;
        };
        for (report, state) in self.reports.iter_mut().zip(states) {
            report.host_error = state.host_error.filter(|_| report.facts.is_none());
            if let Some(known) = state.hardware {
                (report.gpus, report.network) = (known.inventory.gpus.uuids.len(), known.network);
                report.topology = Some(known.inventory.topology);
            }
        }
        Some(())
    }

    fn request(&mut self) -> Option<Arc<CheckRequest>> {
        let calls = self.form_ring()?;
        let (spec, program) = (self.spec, self.spec.apps.first());
        let is_forwarded = |name: &OsStr| {
            let is_wanted = program.map_or(name == LIBPMIX, |app| {
                (app.only.as_ref()).is_none_or(|only| variables::is_listed(only, name))
            });
            is_wanted && !variables::is_host_specific(name)
        };
        let forwarded = (spec.environment.iter()).filter(|(name, _)| is_forwarded(name));
        let mut variables: Vec<_> = forwarded
            .map(|(name, value)| (name.clone(), value.clone()))
            .collect();
        variables.extend_from_slice(&spec.set);
        variables.extend(program.iter().flat_map(|app| app.set.clone()));
        let prefixed = (spec.job.remote.prefix.iter()).map(|prefix| prefix.join("bin/prun"));
        Some(Arc::new(CheckRequest {
            installed: prefixed.chain(spec.agent().ok()).collect(),
            program: program.cloned(),
            search_path: spec.job.search_path.clone(),
            variables,
            calls,
        }))
    }

    /// Has each host listen on the address that ranks would use, and gives each the next to call.
    fn form_ring(&mut self) -> Option<BTreeMap<Node, SocketAddr>> {
        let counts = count_addresses(&self.reports);
        let members = (0..).zip(&self.reports).filter(|(_, it)| it.is_member());
        let best = |(node, report): (Node, &HostReport)| {
            let addresses = match &self.spec.job.interface {
                Some(wanted) => network::select(wanted, &report.name, &report.network).ok()?,
                None => counts.reachable(&report.network),
            };
            Some((node, (*addresses.first()?).clone()))
        };
        let mut addresses: BTreeMap<_, _> = members.filter_map(best).collect();
        if addresses.len() < 2 {
            return Some(BTreeMap::new());
        }
        let own = addresses.iter().map(|(&node, address)| (node, address.ip));
        let port = |(node, answer)| match answer {
            Answer::Listening(port) => Some((node, port?)),
            _ => None,
        };
        let answers = self.ask(Question::Listen(Arc::new(own.collect())))?;
        let ports: BTreeMap<_, _> = answers.into_iter().filter_map(port).collect();
        let (callers, mut calls) = (ports.keys().cycle().skip(1), BTreeMap::new());
        for ((node, &port), &caller) in ports.iter().zip(callers) {
            if let Some(address) = addresses.remove(node).filter(|_| caller != *node) {
                calls.insert(caller, SocketAddr::new(address.ip, port));
                self.reports[*node as usize].called = Some((address, caller));
            }
        }
        Some(calls)
    }
}

impl HostReport {
    /// Whether it would have ranks, and is up.
    fn is_member(&self) -> bool {
        self.has_ranks && self.host_error.is_none()
    }
}

/// Counts the addresses of the hosts that would have ranks.
pub(super) fn count_addresses(reports: &[HostReport]) -> AddressCounts {
    let mut counts = AddressCounts::default();
    let members = reports.iter().filter(|report| report.is_member());
    members.for_each(|report| counts.count(&report.network));
    counts
}
