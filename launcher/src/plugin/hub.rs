//! The root of a step, as a state machine without I/O.
//!
//! It musters the nodes, carries their fences and fetches, and ends the step when the [`Judge`]
//! says so.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use prun_pmix_server::{Answer, Fence, Nodes, Refusal, Request, Stage};
use serde_bytes::ByteBuf;

use super::judge::{Judge, Verdict};
use super::messages::{GRACE, Hello, Options, Order, Report};
use super::record::OWN_FAILURE;
use super::roll;
use crate::root::{Departures, Names};
use crate::tree::{Fences, PortId};
use crate::wire::news::{Asker, News};
use crate::wire::{Down, FIRST, JobId, Mail, Node, PROTOCOL, Tidings, Up};
use crate::words::{counted, list, seconds};

/// How long the agents get to end their tasks, after the grace period.
pub(super) const AFTER_KILL: Duration = Duration::from_secs(3);

#[derive(Debug)]
pub(super) enum Action {
    Send(Vec<PortId>, Order),
    /// Write this to srun's standard error.
    Say(Vec<u8>),
    /// Have srun kill the step, where the agents cannot.
    KillStep,
}

/// What a node has left for those that ask later.
type Legacy = HashMap<ByteBuf, ByteBuf>;

#[derive(Default)]
pub(super) struct Hub {
    name: String,
    options: Options,
    timeout: Duration,
    links: BTreeSet<PortId>,
    /// The nodes that wait for the others, and their count of ranks.
    hellos: BTreeMap<PortId, Hello>,
    mustered: usize,
    muster_deadline: Option<Instant>,
    /// By node.
    ports: Vec<PortId>,
    nodes: HashMap<PortId, Node>,
    fences: Fences,
    departures: Departures,
    /// For each node, the fetches that it has yet to answer, by who asks and their number.
    fetches: HashMap<Node, HashMap<(Node, u64), ByteBuf>>,
    names: Names,
    spawn_refused: bool,
    departed: BTreeMap<Node, Legacy>,
    judge: Judge,
    status: Option<u8>,
    kill_deadline: Option<Instant>,
    actions: VecDeque<Action>,
}

impl Hub {
    /// `name` is the job's namespace, and `timeout` how long all nodes get to start their tasks.
    pub(super) fn new(name: String, timeout: Duration) -> Self {
        Self {
            name,
            timeout,
            ..Self::default()
        }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        [
            self.muster_deadline,
            self.judge.deadline(),
            self.kill_deadline,
            self.names.deadline(),
            self.departures.deadline(),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    /// The next thing to do. Call it until it has nothing, after every input and deadline.
    pub(super) fn poll(&mut self, now: Instant) -> Option<Action> {
        let is_due = |due: &mut Instant| *due <= now;
        if let Some(verdict) = self.judge.poll(now) {
            self.fail(now, verdict);
        }
        if self.muster_deadline.take_if(is_due).is_some() {
            let text = format!(
                "after {}, {}",
                seconds(self.timeout),
                self.describe_muster()
            );
            self.fail(now, Verdict::out_of_reach(text));
        }
        if self.kill_deadline.take_if(is_due).is_some() {
            self.actions.push_back(Action::KillStep);
        }
        let any_joined = self.judge.has_joined_ranks() && self.status.is_none();
        for (proc, loss) in self.departures.poll(now, any_joined) {
            let lost = Down::Tidings(Tidings::Lost(proc, loss));
            self.send(self.ports.clone(), Order::WireUp(lost));
        }
        while let Some((asker, answer)) = self.names.poll(now) {
            self.answer(asker, answer);
        }
        self.actions.pop_front()
    }

    fn describe_muster(&self) -> String {
        let advice = "every node needs the plugin in its plugstack.conf, and a way to srun's host (see its ports=)";
        let Some(size) = self.hellos.values().next().map(|hello| hello.size as usize) else {
            return format!("no node has reported its tasks\n  {advice}");
        };
        let hosts = list(self.hellos.values().map(|hello| &hello.host));
        let missing = counted(size.saturating_sub(self.mustered), "task");
        format!("there is no word of {missing} of {size}; only {hosts} reported\n  {advice}")
    }

    fn send(&mut self, ports: impl IntoIterator<Item = PortId>, order: Order) {
        self.actions
            .push_back(Action::Send(ports.into_iter().collect(), order));
    }

    fn say(&mut self, text: &str) {
        self.actions
            .push_back(Action::Say(format!("prun: {text}\n").into()));
    }

    /// Ends the step.
    fn fail(&mut self, now: Instant, verdict: Verdict) {
        if self.status.is_some() {
            return;
        }
        let verdict = self.judge.cause().unwrap_or(verdict);
        self.status = Some(verdict.status);
        self.say(&verdict.text);
        self.send(self.links.clone(), Order::Stop(verdict.status));
        self.kill_deadline = Some(if verdict.in_reach {
            now + GRACE + AFTER_KILL
        } else {
            now
        });
    }

    pub(super) fn handle_options(&mut self, options: Options) {
        self.options = options;
    }

    /// srun is about to start the tasks. Until now it may have waited in the queue.
    pub(super) fn handle_launch(&mut self, now: Instant) {
        self.muster_deadline = self
            .ports
            .is_empty()
            .then(|| crate::after(now, self.timeout));
    }

    /// A task got no agent, and exits.
    pub(super) fn handle_alarm(&mut self, now: Instant, text: String) {
        self.fail(now, Verdict::new(OWN_FAILURE, text));
    }

    /// An agent has proved itself.
    pub(super) fn handle_link(&mut self, port: PortId) {
        self.links.insert(port);
        let welcome = || Order::Welcome {
            protocol: PROTOCOL.into(),
            options: self.options.clone(),
        };
        self.send([port], self.status.map_or_else(welcome, Order::Stop));
    }

    /// A link has ended, or carried nonsense.
    pub(super) fn handle_lost(&mut self, now: Instant, port: PortId) {
        self.links.remove(&port);
        let host = match (self.nodes.get(&port), self.hellos.get(&port)) {
            (Some(node), _) if !self.departed.contains_key(node) => self.host(*node),
            (None, Some(hello)) => &hello.host,
            _ => return,
        };
        let host = host.to_owned();
        self.judge.handle_lost(now, &host);
    }

    fn host(&self, node: Node) -> &str {
        let job = self.judge.job.as_ref();
        job.map_or("", |job| &job.hosts[node as usize])
    }

    pub(super) fn handle_report(&mut self, now: Instant, port: PortId, report: Report) {
        match (report, self.nodes.get(&port).copied()) {
            (
                Report::Trouble {
                    host,
                    status,
                    detail,
                },
                _,
            ) => self.fail(now, Verdict::new(status, format!("{host}: {detail}"))),
            (Report::Terminated, _) => self.judge.handle_terminated(now),
            (Report::Log(text), _) => self.actions.push_back(Action::Say(text.into_vec())),
            (Report::Farewell(legacy), node) => {
                self.send([port], Order::Dismissed);
                if let Some(node) = node {
                    self.depart(node, legacy.into_iter().collect());
                }
            }
            (Report::Hello(hello), None) if self.status.is_none() => self.muster(now, port, *hello),
            (Report::WireUp(message), Some(node)) => self.wire_up(now, node, message),
            (Report::Failed(failure), Some(_)) => self.judge.handle_failure(now, failure),
            (Report::Outsider(failure), Some(_)) => self.judge.handle_outsider(now, &failure),
            _ => {}
        }
    }

    fn muster(&mut self, now: Instant, port: PortId, hello: Hello) {
        let size = hello.size as usize;
        self.mustered += hello.ranks.len();
        self.hellos.insert(port, hello);
        if self.mustered < size {
            return;
        }
        let mut all: Vec<_> = std::mem::take(&mut self.hellos).into_iter().collect();
        all.sort_by_key(|(_, hello)| hello.ranks.first().copied());
        let (ports, hellos): (Vec<_>, Vec<_>) = all.into_iter().unzip();
        let Some(job) = roll::job(self.name.clone(), &hellos).filter(|_| self.mustered == size)
        else {
            let text = format!(
                "the tasks that the nodes report are not ranks 0 to {}",
                size.saturating_sub(1)
            );
            return self.fail(now, Verdict::new(OWN_FAILURE, text));
        };
        self.actions
            .push_back(Action::Say(roll::preface(&hellos).into()));
        for ((node, &port), variables) in (0..).zip(&ports).zip(roll::interfaces(&hellos)) {
            self.nodes.insert(port, node);
            self.send([port], Order::Seat { node, variables });
        }
        let job = Arc::new(job);
        self.send(ports.clone(), Order::Start(job.clone()));
        (self.judge.job, self.ports, self.muster_deadline) = (Some(job), ports, None);
    }

    fn wire_up(&mut self, now: Instant, node: Node, message: Up) {
        match message {
            Up::Fence(job, fence) => self.enter_fence(node, job, fence),
            Up::Mail(mail) => self.route(node, mail),
            Up::News(all) => {
                for news in all {
                    match news {
                        News::Wired(change) => self.judge.handle_wired(now, change),
                        News::Asked(asker, request) => {
                            self.serve(now, Asker { node, ..asker }, *request)
                        }
                        News::Exited { proc, exit, stage } => {
                            self.names.handle_exit(proc);
                            if stage == Stage::Finalized {
                                self.departures.add(proc, exit);
                            }
                        }
                        News::Trouble(trouble) => {
                            let text = format!(
                                "{}: cannot connect the ranks: {}",
                                self.host(node),
                                trouble.detail
                            );
                            self.fail(now, Verdict::new(OWN_FAILURE, text));
                        }
                        _ => {}
                    }
                }
            }
            _ => {}
        }
    }

    fn serve(&mut self, now: Instant, asker: Asker, request: Request) {
        let answer = match self.names.handle(now, asker, &self.name, request) {
            None => return,
            // Slurm takes any task's death for a failure, so none can be dismissed.
            Some(Request::Signal {
                targets, signal, ..
            }) => {
                let targets = targets.iter().map(|peer| (FIRST, peer.rank)).collect();
                self.send(
                    self.ports.clone(),
                    Order::WireUp(Down::Tidings(Tidings::Signal(signal, targets))),
                );
                Answer::Done
            }
            Some(request) => {
                if matches!(request, Request::Spawn(_))
                    && !std::mem::replace(&mut self.spawn_refused, true)
                {
                    self.say("a step of srun cannot spawn; start the job with prun inside the allocation");
                }
                Answer::Refused(Refusal::Unsupported)
            }
        };
        self.answer(asker, answer);
    }

    fn answer(&mut self, asker: Asker, answer: Answer) {
        self.send(
            [self.ports[asker.node as usize]],
            Order::WireUp(asker.answer(answer)),
        );
    }

    fn enter_fence(&mut self, node: Node, job: JobId, fence: Fence) {
        let chosen: Vec<_>;
        let ports = match &fence.nodes {
            Nodes::All => &self.ports,
            Nodes::Only(nodes) => {
                chosen = nodes
                    .iter()
                    .filter_map(|&node| self.ports.get(node as usize).copied())
                    .collect();
                &chosen
            }
        };
        if let Some(Fence { key, data, .. }) =
            self.fences
                .enter(job, self.ports[node as usize], ports, fence)
        {
            self.send(
                ports.clone(),
                Order::WireUp(Down::FenceDone {
                    job,
                    key,
                    data: data.into(),
                }),
            );
        }
    }

    fn route(&mut self, sender: Node, mail: Mail) {
        let to = match &mail {
            Mail::Fetch {
                from,
                to,
                id,
                request,
            } => {
                if let Some(legacy) = self.departed.get(to) {
                    let data = legacy.get(request).cloned();
                    return self.route(
                        *to,
                        Mail::Answer {
                            to: *from,
                            id: *id,
                            data,
                        },
                    );
                }
                self.fetches
                    .entry(*to)
                    .or_default()
                    .insert((*from, *id), request.clone());
                *to
            }
            Mail::Answer { to, id, .. } => {
                self.fetches.entry(sender).or_default().remove(&(*to, *id));
                *to
            }
            Mail::Reply { .. } => return,
            Mail::Event(_) => {
                let own = self.ports[sender as usize];
                let others: Vec<_> = self
                    .ports
                    .iter()
                    .copied()
                    .filter(|&port| port != own)
                    .collect();
                return self.send(others, Order::WireUp(Down::Mail(mail)));
            }
        };
        self.send(
            self.ports.get(to as usize).copied(),
            Order::WireUp(Down::Mail(mail)),
        );
    }

    fn depart(&mut self, node: Node, legacy: Legacy) {
        self.departed.insert(node, legacy);
        for ((from, id), request) in self.fetches.remove(&node).unwrap_or_default() {
            self.route(
                from,
                Mail::Fetch {
                    from,
                    to: node,
                    id,
                    request,
                },
            );
        }
    }

    /// srun is about to exit with this status: gives the one that is to replace it.
    pub(super) fn handle_over(&mut self, now: Instant, status: u8) -> Option<u8> {
        if let Some(verdict) = self.judge.handle_over(status) {
            self.fail(now, verdict);
        }
        if self.muster_deadline.is_some() && self.status.is_none() && !self.judge.is_terminated() {
            self.say("no task of the step was served; if any ran, its node lacks the plugin");
        }
        (self.muster_deadline, self.kill_deadline) = (None, None);
        self.status
    }
}
