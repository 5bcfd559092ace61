//! Questions about the job that wait for its nodes' answers.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Instant;

use super::{Action, Root, Stage};
use crate::RankResult;
use crate::api::snapshot::{RankView, Snapshot, StackGroup, Stacks, Summary};
use crate::text::list;
use crate::wire::launch::RemoteJob;
use crate::wire::pool::HostFacts;
use crate::wire::query::{Answer, Caller, Findings, HostState, Question, Reply, Trace};
use crate::wire::{Down, JobId, Node, Proc, frame};

const NOT_STARTED: &str = "its ranks have not started";

/// Who has asked a question.
#[derive(Clone, Copy)]
pub(super) enum Asker {
    Caller(Caller),
    /// A caller at the query socket of this node's agent.
    OnNode(Node, Caller),
    /// The report of a timeout; the job is ended once it has the answer.
    Timeout,
    /// An abort, whose rank may exit once it is known that no other is dying.
    Abort,
}

struct Query {
    id: u32,
    asker: Asker,
    question: Question,
    awaited: BTreeSet<Node>,
    due: Instant,
    findings: Findings,
}

#[derive(Default)]
pub(super) struct Queries {
    open: Vec<Query>,
    count: u32,
}

impl Queries {
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.open.iter().map(|query| query.due).min()
    }

    pub(super) fn add_answer(&mut self, answer: Answer) {
        if let Some(query) = self.open.iter_mut().find(|open| open.id == answer.id)
            && query.awaited.remove(&answer.node)
        {
            query.findings.add(answer.findings);
        }
    }
}

impl Root {
    pub(crate) fn handle_question(&mut self, now: Instant, caller: Caller, question: Question) {
        self.take_question(now, Asker::Caller(caller), question);
    }

    pub(super) fn take_question(&mut self, now: Instant, asker: Asker, question: Question) {
        let reply = match &question {
            Question::Summary => Reply::Summary(self.summary(now)),
            Question::Signal(signal, ranks) => match self.refusal(*signal, ranks.as_deref()) {
                Some(why) => Reply::Refused(why),
                None => return self.start_query(now, asker, question),
            },
            Question::Ranks | Question::Stacks { .. } => {
                return self.start_query(now, asker, question);
            }
            // The other questions start programs, or give out the job's variables and its secret name.
            _ if matches!(asker, Asker::OnNode(..)) => {
                Reply::Refused("run this on the host where the job was started".into())
            }
            Question::Hosts => Reply::Hosts(self.host_states()),
            Question::Jobs(first) => self.started_jobs(*first),
            Question::Processes(job) => Reply::Processes(self.processes(*job)),
            Question::StartDaemons(_) if !matches!(self.stage, Stage::Run) => {
                Reply::Refused(NOT_STARTED.into())
            }
            Question::StartDaemons(_) if self.spec.tasks.is_some() => {
                Reply::Refused("its ranks are srun's tasks; start the daemons with srun".into())
            }
            _ => return self.start_query(now, asker, question),
        };
        self.respond(asker, reply);
    }

    fn respond(&mut self, asker: Asker, reply: Reply) {
        match asker {
            Asker::Caller(caller) => self.actions.push_back(Action::Reply(caller, reply)),
            Asker::OnNode(node, caller) => {
                self.send(Down::Reply(node, caller, frame::encode(&reply).into()))
            }
            Asker::Timeout | Asker::Abort => {}
        }
    }

    fn started_jobs(&self, first: JobId) -> Reply {
        let end = self.progress.launches() - JobId::from(!self.progress.all_started());
        let hosts: Arc<[String]> = self.spawns.host_names(&self.spec).into();
        let jobs = self.progress.known();
        let jobs = jobs.filter(|(id, ..)| (first..end).contains(id));
        let jobs = jobs.map(|(id, _, plan)| RemoteJob {
            id,
            job: plan.job().clone(),
            hosts: hosts.clone(),
            losses: BTreeMap::new(),
        });
        let here = self.spec.launching_node();
        Reply::Jobs(
            jobs.collect(),
            here.unwrap_or(self.spec.hosts().len() as Node),
        )
    }

    /// Says on which hosts a debugger's daemon did not start, and why.
    fn daemons_reply(&self, query: Query) -> Reply {
        let silent = &query.awaited & &self.answering();
        let silent = silent.into_iter().map(|node| (node, "no answer".into()));
        let mut hosts = BTreeMap::<String, BTreeSet<Node>>::new();
        for (node, why) in query.findings.failed_daemons.into_iter().chain(silent) {
            hosts.entry(why).or_default().insert(node);
        }
        let name = |node| self.spawns.host_name(&self.spec, node);
        let line = |(why, nodes): (_, BTreeSet<_>)| {
            format!("{}: {why}", list(nodes.into_iter().map(name)))
        };
        match Vec::from_iter(hosts.into_iter().map(line)).join("; ") {
            lines if lines.is_empty() => Reply::DaemonsStarted,
            lines => Reply::Refused(lines),
        }
    }

    fn refusal(&self, signal: i32, ranks: Option<&[Proc]>) -> Option<String> {
        if !(1..=libc::SIGRTMAX()).contains(&signal) {
            return Some(format!("{signal} is no signal"));
        }
        if !matches!(self.stage, Stage::Run) {
            return Some(NOT_STARTED.into());
        }
        let known: Vec<_> = self.results().iter().map(|rank| rank.id).collect();
        let unknown = ranks?.iter().find(|id| known.binary_search(id).is_err())?;
        let known = crate::api::rank::rank_ranges(&known);
        Some(format!("it has no rank {unknown}, only {known}"))
    }

    fn host_states(&self) -> Vec<HostState> {
        let host_errors = self.report.host_errors();
        let state = |node| HostState {
            hardware: (self.spawns.host_inventory.facts(node).cloned())
                .map(|(inventory, network)| HostFacts { inventory, network }),
            host_error: (host_errors.get(&node))
                .map(|host_error| (host_error.step, host_error.detail.clone())),
        };
        (0..=self.spec.hosts().len() as Node).map(state).collect()
    }

    /// The nodes that can answer a question now. One whose ranks have ended may be gone.
    fn answering(&self) -> BTreeSet<Node> {
        match self.stage {
            Stage::Run => self.progress.unended().collect(),
            Stage::Check => {
                let host_errors = self.report.host_errors();
                let is_up = |node: &Node| self.spawns.host_inventory.facts(*node).is_some();
                let up = (0..=self.spec.hosts().len() as Node).filter(is_up);
                up.filter(|node| !host_errors.contains_key(node)).collect()
            }
            _ => BTreeSet::new(),
        }
    }

    fn summary(&self, now: Instant) -> Summary {
        let command = |program: &crate::Program| {
            let words = program.args.iter().map(|word| word.to_string_lossy());
            let all = [program.path.to_string_lossy()].into_iter().chain(words);
            all.map(String::from).collect()
        };
        Summary {
            commands: self.spec.job.programs.iter().map(command).collect(),
            hosts: self.spec.hosts().len(),
            ranks: self.results().len(),
            age: now.saturating_duration_since(self.began),
            ending: self.stopping,
        }
    }

    pub(super) fn start_query(&mut self, now: Instant, asker: Asker, question: Question) {
        self.queries.count = self.queries.count.wrapping_add(1);
        let id = self.queries.count;
        self.send(Down::Ask(id, question.clone()));
        self.queries.open.push(Query {
            id,
            asker,
            awaited: self.answering(),
            due: now + question.patience(),
            question,
            findings: Findings::default(),
        });
    }

    /// Answers the questions that have waited enough.
    pub(super) fn settle_queries(&mut self, now: Instant) {
        let mut index = 0;
        while let Some(query) = self.queries.open.get(index) {
            if now < query.due && !query.awaited.is_disjoint(&self.answering()) {
                index += 1;
                continue;
            }
            let query = self.queries.open.remove(index);
            if let Stage::Check = self.stage {
                let silent = &query.awaited & &self.answering();
                self.give_up_on(now, silent, query.question.patience());
            }
            match query.asker {
                asker @ (Asker::Caller(_) | Asker::OnNode(..)) => {
                    let reply = match query.question {
                        Question::StartDaemons(_) => self.daemons_reply(query),
                        _ => self.reply(&query.question, query.findings),
                    };
                    self.respond(asker, reply);
                }
                Asker::Timeout => {
                    if let Reply::Stacks(stacks) = self.reply(&query.question, query.findings) {
                        self.report.stacks = stacks.to_string();
                    }
                    self.stop(now, libc::SIGTERM);
                }
                Asker::Abort if query.findings.any_dying || query.due <= now => {}
                Asker::Abort => self.let_abort_stand(now, query.findings.any_held),
            }
        }
    }

    fn reply(&self, question: &Question, mut findings: Findings) -> Reply {
        findings.signalled.sort_unstable();
        match question {
            Question::Signal(..) => return Reply::Signalled(findings.signalled),
            Question::Check(_) => return Reply::Checked(findings.checks),
            _ => {}
        }
        let mut processes: HashMap<_, _> = findings.processes.into_iter().collect();
        let view = |rank: RankResult| RankView {
            id: rank.id,
            host: rank.host.to_string(),
            exit: rank.exit,
            process: processes.remove(&rank.id),
        };
        let snapshot = Snapshot {
            ranks: self.results().into_iter().map(view).collect(),
        };
        if let Question::Ranks = question {
            return Reply::Ranks(snapshot);
        }
        let group = |(Trace { threads, note }, mut ranks): (_, Vec<_>)| {
            ranks.sort_unstable();
            StackGroup {
                ranks,
                threads,
                note,
            }
        };
        let mut groups: Vec<_> = findings.traces.into_iter().map(group).collect();
        groups.sort_by_key(|group| (Reverse(group.ranks.len()), group.ranks.first().copied()));
        Reply::Stacks(Stacks { snapshot, groups })
    }
}
