//! Starts the jobs that ranks spawn, one at a time.
//!
//! The first spawn calls the roll, since an agent leaves early if nobody has a use for it. A spawn
//! is then placed, for which further hosts may need an agent; launched; and introduced to the
//! nodes of the other jobs. Only when all of those know it does its parent get the answer.

mod offspring;
mod place;

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use prun_binding::{Host, SpawnHosts};
use prun_pmix_server::{Answer, Namespace, Refusal, Spawn};

use super::muster::Muster;
use super::progress::Terms;
use super::{Root, Stage, report};
use crate::spec::Spec;
use crate::wire::launch::{Introduction, Launch};
use crate::wire::news::{Asker, Step, Trouble};
use crate::wire::{Down, JobId, Node, Target, Tidings};
use crate::{Event, Plan};

/// What the spawn at the front of the queue waits for.
#[derive(Default)]
enum State {
    #[default]
    Idle,
    /// The nodes that have yet to answer the roll call.
    RollCall(BTreeSet<Node>),
    Recruits(BTreeSet<Node>),
    /// Any rank's exit.
    Vacancy,
    Start {
        job: JobId,
        unintroduced: BTreeSet<Node>,
        troubles: Vec<Trouble>,
    },
}

#[derive(Default)]
pub(super) struct Family {
    pub(super) muster: Muster,
    queue: VecDeque<(Asker, Spawn)>,
    state: State,
    /// Until when the first of the queue may wait for slots.
    patience: Option<Instant>,
    /// From the first spawn on; and the node of each of its hosts that has an agent.
    room: Option<SpawnHosts>,
    agents: HashMap<usize, Node>,
    /// The hosts whose agents were started for a spawn. Their nodes follow the head's.
    recruits: Vec<Host>,
    /// The nodes that have had ranks, and so know all jobs.
    members: BTreeSet<Node>,
    noted: HashSet<String>,
}

impl Family {
    pub(super) fn new(muster: Muster) -> Self {
        Self {
            muster,
            ..Self::default()
        }
    }

    pub(super) fn enqueue(&mut self, asker: Asker, spawn: Spawn) {
        self.queue.push_back((asker, spawn));
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.patience
            .filter(|_| matches!(self.state, State::Vacancy))
    }

    pub(super) fn host_name<'a>(&'a self, spec: &'a Spec, node: Node) -> &'a str {
        let recruit = (node as usize).checked_sub(spec.hosts().len() + 1);
        match recruit.and_then(|at| self.recruits.get(at)) {
            Some(host) => &host.name,
            None => spec.host_name(node),
        }
    }

    /// Every node's name.
    pub(super) fn host_names(&self, spec: &Spec) -> Vec<String> {
        let count = (spec.hosts().len() + 1 + self.recruits.len()) as Node;
        (0..count)
            .map(|node| self.host_name(spec, node).into())
            .collect()
    }

    pub(super) fn handle_exit(&mut self) {
        if let State::Vacancy = self.state {
            self.state = State::Idle;
        }
    }

    /// Answers to the roll call.
    pub(super) fn handle_roll(&mut self, nodes: &[Node], present: bool) {
        if let State::RollCall(awaited) = &mut self.state {
            for node in nodes {
                if awaited.remove(node) && !present {
                    self.members.remove(node);
                }
            }
            if !present {
                let gone: HashSet<_> = nodes.iter().collect();
                self.agents.retain(|_, node| !gone.contains(node));
            }
        }
    }

    pub(super) fn handle_introduced(&mut self, node: Node, id: JobId) {
        if let State::Start {
            job, unintroduced, ..
        } = &mut self.state
            && *job == id
        {
            unintroduced.remove(&node);
        }
    }
}

impl Root {
    /// Takes a host's trouble if it concerns only the spawn under way, and else gives it back.
    pub(super) fn blame_spawn(&mut self, trouble: Trouble) -> Option<Trouble> {
        let family = &mut self.family;
        match &mut family.state {
            _ if matches!(trouble.step, Step::Lost | Step::WireUp) => return Some(trouble),
            State::Start { troubles, .. } if self.progress.is_starting(trouble.node) => {
                troubles.push(trouble)
            }
            State::Recruits(awaited) if awaited.contains(&trouble.node) => {
                awaited.remove(&trouble.node);
                let hosts = family.agents.extract_if(|_, node| *node == trouble.node);
                hosts
                    .for_each(|(host, _)| family.room.iter_mut().for_each(|room| room.disable_host(host)));
                let lines = report::host_lines(&[trouble], &family.host_names(&self.spec));
                self.note(format!("{}; no spawned rank goes there", lines.concat()));
            }
            _ => return Some(trouble),
        }
        None
    }

    fn note(&mut self, note: String) {
        if self.family.noted.insert(note.clone()) {
            self.tell(Event::Note(note));
        }
    }

    /// Takes the spawns as far as they can go.
    pub(super) fn advance_spawns(&mut self, now: Instant) {
        while matches!(self.stage, Stage::Run)
            && !self.family.queue.is_empty()
            && self.progress.all_started()
        {
            let family = &mut self.family;
            if let State::Recruits(awaited) = &mut family.state {
                awaited.retain(|&node| family.muster.facts(node).is_none());
            }
            let outcome = match &mut family.state {
                State::RollCall(awaited) | State::Recruits(awaited) if !awaited.is_empty() => {
                    return;
                }
                State::Start { unintroduced, .. } if !unintroduced.is_empty() => return,
                State::Vacancy if family.patience > Some(now) => return,
                State::Start { job, troubles, .. } => {
                    let (job, troubles) = (*job, std::mem::take(troubles));
                    self.conclude_start(job, &troubles)
                }
                _ if self.stopping => Err((Refusal::Failed, None)),
                _ if family.room.is_none() => {
                    self.call_the_roll();
                    Ok(None)
                }
                _ => self.place_spawn(now).map(|()| None),
            };
            let answer = match outcome {
                Ok(None) => continue,
                Ok(Some(name)) => Answer::Spawned(name),
                Err((refusal, why)) => {
                    if let Some(((asker, spawn), why)) = self.family.queue.front().zip(why) {
                        let programs = spawn.programs.iter().map(|it| it.program.to_string_lossy());
                        let programs = crate::words::list(programs);
                        self.note(format!(
                            "{} cannot spawn {programs}: {why}",
                            report::title(asker.proc)
                        ));
                    }
                    Answer::Refused(refusal)
                }
            };
            (self.family.state, self.family.patience) = (State::Idle, None);
            if let Some((asker, _)) = self.family.queue.pop_front() {
                self.answer(asker, answer);
            }
        }
    }

    fn call_the_roll(&mut self) {
        let spec = &self.spec;
        let whole = may_grow(spec)
            .then(|| spec.asked.plan_on_all_hosts().ok())
            .flatten();
        let room = SpawnHosts::new(&spec.asked, whole.as_ref().unwrap_or(&spec.request));
        let nodes: HashMap<_, _> = spec
            .hosts()
            .iter()
            .map(|host| &host.name)
            .zip(0..)
            .collect();
        let agents = room
            .hosts()
            .enumerate()
            .filter_map(|(at, host)| Some((at, *nodes.get(&host.name)?)));
        self.family.agents = agents.collect();
        self.family.room = Some(room);
        self.family.members = self.plan.iter().flat_map(|plan| plan.nodes()).collect();
        self.family.state = State::RollCall(nodes.into_values().chain([spec.head()]).collect());
        self.send(Down::RollCall);
    }

    /// Has agents started on these hosts of the room.
    fn recruit(&mut self, hosts: &[usize]) {
        let (family, spec) = (&mut self.family, &self.spec);
        let all: Vec<_> = family.room.iter().flat_map(SpawnHosts::hosts).collect();
        let (head, mut targets) = (spec.head(), Vec::new());
        let first = (spec.hosts().len() + 1 + family.recruits.len()) as Node;
        for &at in hosts {
            let host = all[at].clone();
            if host.local && head as usize == spec.hosts().len() && spec.srun.is_none() {
                family.agents.insert(at, head);
                continue;
            }
            let node = first + targets.len() as Node;
            family.agents.insert(at, node);
            family.recruits.push(host.clone());
            targets.push(Target {
                node,
                host,
                address: None,
            });
        }
        family.muster.extend(targets.len());
        family.state = State::Recruits(hosts.iter().map(|at| family.agents[at]).collect());
        let new = &family.recruits[family.recruits.len() - targets.len()..];
        let mut step = spec
            .srun
            .as_ref()
            .map(|slurm| slurm.step(new, &spec.environment))
            .unwrap_or_default();
        step.iter_mut()
            .flat_map(|part| &mut part.nodes)
            .for_each(|(node, _)| *node += first);
        self.send(Down::Recruit { targets, step });
    }

    fn launch_spawn(&mut self, plan: Arc<Plan>, terms: Terms) {
        let (job, hosts) = (self.progress.launches(), &plan.job().hosts);
        let nodes: BTreeSet<_> = plan.nodes().collect();
        let newcomers: Vec<_> = nodes.difference(&self.family.members).copied().collect();
        let unintroduced: BTreeSet<_> = self.family.members.difference(&nodes).copied().collect();
        let introduce = |nodes: Vec<Node>, id, plan: &Plan, losses| {
            let introduction = Introduction {
                id,
                job: plan.launch().job,
                hosts: hosts.clone(),
                losses,
            };
            Down::Introduce(nodes, introduction)
        };
        let elders = self.progress.known().filter(|_| !newcomers.is_empty());
        let mut messages: Vec<_> = elders
            .map(|(id, job, plan)| introduce(newcomers.clone(), id, plan, job.losses.clone()))
            .collect();
        messages.push(Down::Launch(Launch {
            id: job,
            ..plan.launch()
        }));
        if !unintroduced.is_empty() {
            messages.push(introduce(
                unintroduced.iter().copied().collect(),
                job,
                &plan,
                Default::default(),
            ));
        }
        messages.into_iter().for_each(|message| self.send(message));
        self.family.members.extend(newcomers);
        self.family.state = State::Start {
            job,
            unintroduced,
            troubles: Vec::new(),
        };
        self.progress.begin(&plan, terms);
        plan.notes().iter().for_each(|note| self.note(note.clone()));
        self.tell(Event::Spawned { job, plan });
    }

    /// Gives the job's name if all its ranks run. Otherwise none of them is left running.
    fn conclude_start(
        &mut self,
        id: JobId,
        troubles: &[Trouble],
    ) -> Result<Option<String>, Refused> {
        self.take_notes()
            .into_iter()
            .for_each(|note| self.note(note));
        if troubles.is_empty() {
            if self.spec.job.stop_on_exec {
                let note = format!(
                    "the ranks of spawned job {id} are stopped; `prunctl signal CONT` lets them run"
                );
                self.tell(Event::Note(note));
            }
            return Ok(Some(Namespace::spawned_name(&self.spec.name, id)));
        }
        self.dismiss(id, None);
        self.send(Down::Tidings(Tidings::Signal(
            libc::SIGKILL,
            vec![(id, None)],
        )));
        if let Some(job) = self.progress.job(id) {
            (job.running, job.terms.notify) = (0, false);
        }
        self.end_job(id);
        let lines = report::host_lines(troubles, &self.family.host_names(&self.spec));
        Err((Refusal::Failed, Some(lines.join("\n  "))))
    }
}

/// A refusal, with the reason for the user.
type Refused = (Refusal, Option<String>);

/// A pool's job has only what the pool has granted.
fn may_grow(spec: &Spec) -> bool {
    spec.job.pool.is_none()
}
