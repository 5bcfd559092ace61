//! Checks what the hosts reported, each alone and beside the others. It does no I/O.

mod login;
mod machine;
mod network;
mod software;

use std::collections::HashMap;

use super::collect::HostReport;
use super::{Finding, Level};
use crate::spec::Spec;
use crate::wire::host_check::Facts;

/// A host that has answered.
#[derive(Clone, Copy)]
struct Host<'a> {
    report: &'a HostReport,
    facts: &'a Facts,
}

/// All that the checks know of the hosts.
struct Cluster<'a> {
    spec: &'a Spec,
    reports: &'a [HostReport],
    /// The hosts that have answered and would have ranks.
    hosts: Vec<Host<'a>>,
    /// Those hosts, and the one that launches.
    all: Vec<Host<'a>>,
}

type Check = fn(&Cluster, &mut Findings);

const CHECKS: [(&str, Check); 11] = [
    ("login", login::login),
    ("versions", software::versions),
    ("libpmix", software::libpmix),
    ("mpi", software::mpi),
    ("limits", machine::limits),
    ("network", network::interfaces),
    ("rdma", network::rdma),
    ("topology", machine::topology),
    ("clock", machine::clock),
    ("slurm", software::slurm),
    ("path", software::path),
];

pub(super) fn evaluate(spec: &Spec, reports: &[HostReport]) -> Vec<Finding> {
    // Under srun, this host may have an agent for its ranks beside the one that launches.
    let is_listed = spec.hosts().iter().any(|host| host.local);
    let counts =
        |report: &&HostReport| report.host_error.is_none() && (report.has_ranks || !is_listed);
    let all = reports.iter().filter(counts);
    let all = all.filter_map(|report| {
        let facts = report.facts.as_ref()?.as_ref().ok()?;
        Some(Host { report, facts })
    });
    let cluster = Cluster {
        spec,
        reports,
        hosts: all.clone().filter(|host| host.report.has_ranks).collect(),
        all: all.collect(),
    };
    let run = |(name, check): (&'static str, Check)| {
        let mut findings = Findings {
            check: name,
            ..Findings::default()
        };
        check(&cluster, &mut findings);
        findings.list.sort_by_key(|finding| finding.level);
        findings.list
    };
    CHECKS.into_iter().flat_map(run).collect()
}

/// One check's findings, equal ones folded.
#[derive(Default)]
struct Findings {
    check: &'static str,
    list: Vec<Finding>,
    known: HashMap<(Level, String), usize>,
}

impl Findings {
    fn ok(&mut self, host: &HostReport, text: impl Into<String>) {
        self.add(Level::Ok, host, text, "");
    }

    fn add(&mut self, level: Level, host: &HostReport, text: impl Into<String>, remedy: &str) {
        let text = text.into();
        let index = *self.known.entry((level, text.clone())).or_insert_with(|| {
            self.list.push(Finding {
                check: self.check,
                level,
                hosts: Vec::new(),
                text,
                remedy: (level != Level::Ok).then(|| remedy.into()),
            });
            self.list.len() - 1
        });
        self.list[index].hosts.push(host.name.clone());
    }

    /// Compares what should be equal on all hosts. The first of the commonest values passes.
    fn compare<'a>(
        &mut self,
        values: impl Iterator<Item = (&'a HostReport, String)>,
        level: Level,
        remedy: &str,
    ) {
        let (values, mut counts) = (values.collect::<Vec<_>>(), HashMap::<_, usize>::new());
        for (_, value) in &values {
            *counts.entry(value).or_default() += 1;
        }
        let Some((reference, usual)) = values.iter().rev().max_by_key(|(_, value)| counts[value])
        else {
            return;
        };
        for (host, value) in &values {
            if value == usual {
                self.ok(host, value);
            } else {
                let text = format!("{value}, where {} has {usual}", reference.name);
                self.add(level, host, text, remedy);
            }
        }
    }
}
