//! Starts the jobs that ranks spawn, one at a time.
//!
//! The first spawn calls the roll, since an agent leaves early if nobody has a use for it. A spawn
//! is then placed, for which further hosts may need an agent; launched; and introduced to the
//! nodes of the other jobs. Only when all of those know it does its parent get the answer.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use prun_binding::{Fit, Host, PlacedHost, Placement, Room, Tenants};
use prun_pmix_server::{Answer, Namespace, Peer, Refusal, Spawn};

use super::muster::Muster;
use super::offspring::{Ancestry, Offspring};
use super::progress::Terms;
use super::{Root, Stage, report};
use crate::spec::Spec;
use crate::wire::launch::{InputRoute, Introduction, JobInfo, Launch, Lineage};
use crate::wire::news::{Asker, Step, Trouble};
use crate::wire::{Down, JobId, Node, Target, Tidings};
use crate::{Event, Plan, network};

/// How long a spawn waits for the slots of spawned ranks, which may be on their way out.
const VACATING: Duration = Duration::from_secs(3);
/// Open MPI counts a family's jobs in 16 bits.
const MAX_JOBS: JobId = u16::MAX as JobId - 1;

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
    room: Option<Room>,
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
                    .for_each(|(host, _)| family.room.iter_mut().for_each(|room| room.close(host)));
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
            .then(|| spec.asked.plan_for_sharing().ok())
            .flatten();
        let room = Room::new(&spec.asked, whole.as_ref().unwrap_or(&spec.request));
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

    /// Leaves the spawn in a state in which it waits for something.
    fn place_spawn(&mut self, now: Instant) -> Result<(), Refused> {
        let invalid = |why: String| (Refusal::Invalid, Some(why));
        let (Some((asker, spawn)), Some(room)) = (self.family.queue.front(), &mut self.family.room)
        else {
            return Err((Refusal::Failed, None));
        };
        if self.progress.launches() > MAX_JOBS {
            return Err((
                Refusal::Full,
                Some(format!("a job can spawn at most {MAX_JOBS} others")),
            ));
        }
        let parent = self
            .progress
            .job(asker.proc.job)
            .and_then(|job| Some((job.plan.clone()?, job.terms)));
        let (first, (parent, terms)) = self
            .plan
            .clone()
            .zip(parent)
            .ok_or((Refusal::NotFound, None))?;
        let app = parent.job().app_of(asker.proc.rank).unwrap_or(0);
        let origin = terms.origin.unwrap_or(app);
        let ancestry = Ancestry {
            first: first.job(),
            origin: &first.job().apps[origin],
            parent: &parent.job().apps[app],
            chosen: parent.environment(asker.proc.rank),
        };
        let offspring = Offspring::new(spawn, room, &ancestry).map_err(invalid)?;
        if may_grow(&self.spec) {
            room.admit(&offspring.hosts)
                .map_err(|error| invalid(error.to_string()))?;
        }
        let lineage = Lineage {
            parent: Peer {
                job: parent.job().name.clone(),
                rank: Some(asker.proc.rank),
            },
            inherited: spawn.inherited.clone(),
        };
        let terms = Terms {
            awaited: spawn.awaited,
            notify: spawn.notify,
            origin: Some(origin),
            ..terms
        };
        match self
            .fit(&offspring)
            .map_err(|error| invalid(error.to_string()))?
        {
            Fit::Ask(hosts) => self.recruit(&hosts),
            Fit::Full(error) => {
                let any_spawned = self
                    .progress
                    .known()
                    .any(|(id, job, _)| id > 0 && job.running > 0);
                if !any_spawned || *self.family.patience.get_or_insert(now + VACATING) <= now {
                    return Err((Refusal::Full, Some(error.to_string())));
                }
                self.family.state = State::Vacancy;
            }
            Fit::Placed {
                placement,
                hosts,
                cpus_per_rank,
            } => {
                let placement = self.by_node(placement, &hosts);
                let plan = self
                    .describe(&first, placement, offspring, lineage)
                    .map_err(invalid)?;
                self.launch_spawn(
                    plan.into(),
                    Terms {
                        cpus_per_rank,
                        ..terms
                    },
                );
            }
        }
        Ok(())
    }

    fn fit(&self, offspring: &Offspring) -> prun_binding::Result<Fit> {
        let Family {
            room: Some(room),
            agents,
            muster,
            ..
        } = &self.family
        else {
            unreachable!("the roll is called before a spawn is placed");
        };
        let mut by_node = HashMap::<Node, Vec<_>>::new();
        for (_, job, plan) in self.progress.known().filter(|(_, job, _)| job.running > 0) {
            for (rank, _) in plan
                .placement()
                .ranks
                .iter()
                .zip(&job.exits)
                .filter(|(_, exit)| exit.is_none())
            {
                by_node
                    .entry(rank.host)
                    .or_default()
                    .push((&*rank.binding, job.terms.cpus_per_rank));
            }
        }
        let tenants = |host| match agents.get(&host) {
            Some(node) => Tenants {
                inventory: muster.facts(*node).map(|(inventory, _)| inventory),
                ranks: by_node.remove(node).unwrap_or_default(),
            },
            None => Tenants::default(),
        };
        room.place(
            &offspring.request,
            &(0..room.hosts().len()).map(tenants).collect::<Vec<_>>(),
        )
    }

    /// Has agents started on these hosts of the room.
    fn recruit(&mut self, hosts: &[usize]) {
        let (family, spec) = (&mut self.family, &self.spec);
        let all: Vec<_> = family.room.iter().flat_map(Room::hosts).collect();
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

    /// The same placement with a host for every node, as in the first job.
    fn by_node(&self, mut placement: Placement, hosts: &[usize]) -> Placement {
        let nodes: Vec<_> = hosts.iter().map(|host| self.family.agents[host]).collect();
        let idle = |name| {
            let mut idle = PlacedHost::clone(&placement.hosts[0]);
            (idle.ranks, idle.slots, idle.crowded) = (Vec::new(), 0, false);
            idle.host = Host::default();
            idle.host.name = name;
            idle
        };
        let mut all: Vec<_> = self
            .family
            .host_names(&self.spec)
            .into_iter()
            .map(idle)
            .collect();
        for (placed, &node) in placement.hosts.drain(..).zip(&nodes) {
            all[node as usize] = placed;
        }
        placement.hosts = all;
        placement
            .ranks
            .iter_mut()
            .for_each(|rank| rank.host = nodes[rank.host as usize]);
        placement
    }

    fn describe(
        &mut self,
        first: &Plan,
        placement: Placement,
        offspring: Offspring,
        lineage: Lineage,
    ) -> Result<Plan, String> {
        let Offspring {
            mut apps,
            search_path,
            ignored,
            ..
        } = offspring;
        for key in ignored {
            self.note(format!("the info key {key} has no effect on a spawn"));
        }
        let (id, old) = (self.progress.launches(), first.job());
        for (index, app) in (0..).zip(&mut apps) {
            app.end = placement.ranks.partition_point(|rank| rank.app <= index) as u32;
            // Open MPI lists the sets of all jobs, and fails on a rank that is in none.
            if old.apps.iter().any(|app| app.process_set.is_some()) {
                app.process_set
                    .get_or_insert_with(|| format!("prun://job/{id}"));
            }
        }
        let networks = self.family.muster.networks();
        let choices = match self.spec.job.interface {
            Some(_) => network::choose(&self.spec, &placement, &networks)
                .map_err(|failure| failure.to_string())?,
            None => {
                // A host whose agent has left and come back is in here twice.
                let mut nodes: Vec<_> = self
                    .family
                    .agents
                    .values()
                    .map(|&node| node as usize)
                    .collect();
                nodes.sort_unstable();
                let used: Vec<_> = nodes.iter().map(|&node| &networks[node]).collect();
                let mut choices = vec![Vec::new(); networks.len()];
                (nodes.iter().zip(network::avoid_shared_addresses(&used)))
                    .for_each(|(&node, own)| choices[node] = own);
                choices
            }
        };
        let job = JobInfo {
            name: Namespace::spawned_name(&old.name, id),
            hosts: placement
                .hosts
                .iter()
                .map(|placed| placed.host.name.clone())
                .collect(),
            ranks: placement.ranks.iter().map(|rank| rank.host).collect(),
            universe_size: old.universe_size.max(placement.ranks.len() as u32),
            apps,
            search_path,
            input: InputRoute::Nowhere,
            report_bindings: false,
            lineage: Some(lineage),
            ..old.clone()
        };
        Ok(first.spawned(placement, job, choices))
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
        for (note, nodes) in self.progress.take_notes() {
            let hosts = crate::words::list(
                nodes
                    .iter()
                    .map(|&node| self.family.host_name(&self.spec, node)),
            );
            self.note(format!("{hosts}: {note}"));
        }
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
