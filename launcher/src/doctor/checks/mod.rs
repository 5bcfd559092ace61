//! Judges what the hosts told, each alone and beside the others. No I/O.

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
    visit: &'a HostReport,
    facts: &'a Facts,
}

/// What the checks go by.
struct Case<'a> {
    spec: &'a Spec,
    visits: &'a [HostReport],
    /// Those that would have ranks.
    hosts: Vec<Host<'a>>,
    /// The same, with the one that launches.
    all: Vec<Host<'a>>,
}

type Check = fn(&Case, &mut Findings);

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

pub(super) fn judge(spec: &Spec, visits: &[HostReport]) -> Vec<Finding> {
    // Under srun, this host may have an agent for its ranks beside the one that launches.
    let is_listed = spec.hosts().iter().any(|host| host.local);
    let counts =
        |visit: &&HostReport| visit.host_error.is_none() && (visit.has_ranks || !is_listed);
    let all = visits.iter().filter(counts);
    let all = all.filter_map(|visit| {
        let facts = visit.facts.as_ref()?.as_ref().ok()?;
        Some(Host { visit, facts })
    });
    let case = Case {
        spec,
        visits,
        hosts: all.clone().filter(|host| host.visit.has_ranks).collect(),
        all: all.collect(),
    };
    let run = |(name, check): (&'static str, Check)| {
        let mut findings = Findings {
            check: name,
            ..Findings::default()
        };
        check(&case, &mut findings);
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

    /// For what should be equal on all hosts. The commonest value passes, or the first of those.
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
        let Some((model, usual)) = values.iter().rev().max_by_key(|(_, value)| counts[value])
        else {
            return;
        };
        for (host, value) in &values {
            if value == usual {
                self.ok(host, value);
            } else {
                let text = format!("{value}, where {} has {usual}", model.name);
                self.add(level, host, text, remedy);
            }
        }
    }
}
