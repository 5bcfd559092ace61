//! How far the nodes and ranks of the launched jobs have come.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};
use std::sync::Arc;

use prun_binding::CpuSet;
use prun_pmix_server::{Loss, RankMap};

use crate::wire::node_event::StartedRanks;
use crate::wire::{JobId, Node, Proc};
use crate::{Exit, Plan, RankProcess, RankResult, Usage};

/// How many ended jobs stay known on the nodes, where ranks may still ask for what they committed.
const REMEMBERED: usize = 16;

/// What the parent of a job has asked for, and what its own children inherit.
#[derive(Clone, Copy, Default)]
pub(super) struct Terms {
    /// Whether its ranks must join, if any rank does.
    pub(super) awaited: bool,
    pub(super) notify: bool,
    pub(super) cpus_per_rank: u32,
    /// The program of the first job that a spawned one descends from.
    pub(super) origin: Option<usize>,
}

pub(super) struct Job {
    /// The plan is kept until the nodes have forgotten the job.
    pub(super) plan: Option<Arc<Plan>>,
    pub(super) terms: Terms,
    nodes: RankMap,
    /// The processes that each node has started. They are kept as long as the plan.
    processes: HashMap<Node, StartedRanks>,
    pub(super) exits: Vec<Option<Exit>>,
    /// The ranks that have not ended; none if the job could not start.
    pub(super) running: usize,
    /// Its first status other than 0.
    pub(super) status: u8,
    /// The ranks that were ended on request, and so have not failed.
    pub(super) dismissed: BTreeSet<u32>,
    /// The losses that the nodes have been told of.
    pub(super) losses: BTreeMap<u32, Loss>,
}

#[derive(Default)]
pub(super) struct RankStates {
    jobs: Vec<Job>,
    /// The jobs that the nodes know, and those of them that have ended, oldest first.
    known: BTreeSet<JobId>,
    ended: VecDeque<JobId>,
    /// The nodes that have yet to deal with the last launch.
    unstarted: BTreeSet<Node>,
    unended: BTreeSet<Node>,
    usage: HashMap<Proc, Box<Usage>>,
    applied: HashMap<Node, Vec<Arc<CpuSet>>>,
    cpu_sets: HashSet<Arc<CpuSet>>,
    /// How many nodes have ranks between init and finalize.
    wired: i64,
    /// The ranks that ended without ever joining, where others may count on them.
    never_joined: Vec<Proc>,
    pub(super) lists_never_joined: bool,
    notes: BTreeMap<String, BTreeSet<Node>>,
}

impl RankStates {
    /// Adds a job, once all earlier ones have started.
    pub(super) fn begin(&mut self, plan: &Arc<Plan>, terms: Terms) {
        self.unstarted = plan.nodes().collect();
        self.unended.extend(&self.unstarted);
        let size = plan.placement().ranks.len();
        self.known.insert(self.launches());
        self.jobs.push(Job {
            plan: Some(plan.clone()),
            terms,
            nodes: plan.job().ranks.clone(),
            processes: HashMap::new(),
            exits: vec![None; size],
            running: size,
            status: 0,
            dismissed: BTreeSet::new(),
            losses: BTreeMap::new(),
        });
    }

    /// How many jobs there have been, and so the id of the next.
    pub(super) fn launches(&self) -> JobId {
        self.jobs.len() as JobId
    }

    pub(super) fn job(&mut self, id: JobId) -> Option<&mut Job> {
        self.jobs.get_mut(id as usize)
    }

    pub(super) fn known(&self) -> impl Iterator<Item = (JobId, &Job, &Arc<Plan>)> {
        self.known.iter().filter_map(|&id| {
            let job = &self.jobs[id as usize];
            Some((id, job, job.plan.as_ref()?))
        })
    }

    /// A spawned job has ended. Gives an older one that the nodes can now forget.
    pub(super) fn retire(&mut self, id: JobId) -> Option<JobId> {
        self.ended.push_back(id);
        let old = (self.ended.len() > REMEMBERED).then(|| self.ended.pop_front())??;
        self.known.remove(&old);
        let job = &mut self.jobs[old as usize];
        (job.plan, job.losses, job.processes) = Default::default();
        Some(old)
    }

    /// Gives `None` if there is no such rank.
    pub(super) fn node_of(&self, proc: Proc) -> Option<Node> {
        self.jobs.get(proc.job as usize)?.nodes.node_of(proc.rank)
    }

    pub(super) fn has_rank(&self, proc: Proc) -> bool {
        let job = self.jobs.get(proc.job as usize);
        job.is_some_and(|job| (proc.rank as usize) < job.exits.len())
    }

    pub(super) fn is_starting(&self, node: Node) -> bool {
        self.unstarted.contains(&node)
    }

    pub(super) fn all_started(&self) -> bool {
        self.unstarted.is_empty()
    }

    /// Whether this was the last node to start.
    pub(super) fn started(&mut self, node: Node, mut ranks: StartedRanks) -> bool {
        let cpus = std::mem::take(&mut ranks.cpus);
        if let Some(job) = self.jobs.last_mut() {
            job.processes.insert(node, ranks);
        }
        if !cpus.is_empty() {
            let mut share = |cpus: CpuSet| {
                let known = self.cpu_sets.get(&cpus).cloned();
                let shared = known.unwrap_or_else(|| cpus.into());
                self.cpu_sets.insert(shared.clone());
                shared
            };
            self.applied
                .insert(node, cpus.into_iter().map(&mut share).collect());
        }
        self.unstarted.remove(&node) && self.unstarted.is_empty()
    }

    /// Each rank's CPUs, if they were asked for and every rank did start.
    pub(super) fn take_bindings(&mut self, plan: &Plan) -> Option<Vec<Arc<CpuSet>>> {
        let applied = std::mem::take(&mut self.applied);
        let cpus_of = |host, local_rank| applied.get(&host)?.get(local_rank as usize).cloned();
        let ranks = plan.placement().ranks.iter();
        ranks.map(|it| cpus_of(it.host, it.local_rank)).collect()
    }

    /// Whether this was the last node to end. One that a launch is on its way to has not.
    pub(super) fn ended(&mut self, node: Node) -> bool {
        !self.is_starting(node) && self.unended.remove(&node) && self.unended.is_empty()
    }

    pub(super) fn all_ended(&self) -> bool {
        self.unended.is_empty()
    }

    pub(super) fn unended(&self) -> impl Iterator<Item = Node> {
        self.unended.iter().copied()
    }

    /// Whether this was the last rank of its job.
    pub(super) fn exited(&mut self, proc: Proc, exit: Exit, joined: bool) -> bool {
        let Some(job) = self.jobs.get_mut(proc.job as usize) else {
            return false;
        };
        let Some(slot @ None) = job.exits.get_mut(proc.rank as usize) else {
            return false;
        };
        *slot = Some(exit);
        if job.status == 0 {
            job.status = exit.status();
        }
        if !joined && job.terms.awaited && !job.dismissed.contains(&proc.rank) {
            // A spawned one ends the job in any case; of the others, the first may be enough.
            match proc.job {
                0 if self.never_joined.is_empty() || self.lists_never_joined => {
                    self.never_joined.push(proc)
                }
                0 => {}
                _ => self.never_joined.insert(0, proc),
            }
        }
        let was_last = job.running == 1;
        job.running = job.running.saturating_sub(1);
        was_last
    }

    pub(super) fn running(&self) -> usize {
        self.known().map(|(_, job, _)| job.running).sum()
    }

    pub(super) fn wired(&mut self, change: i32) {
        self.wired = self.wired.saturating_add(change.into());
    }

    /// Whether any rank is between init and finalize.
    pub(super) fn any_joined(&self) -> bool {
        self.wired > 0
    }

    /// A rank that ended without joining, while others have joined and so may wait for it.
    pub(super) fn missing_rank(&self) -> Option<Proc> {
        self.any_joined()
            .then(|| self.never_joined.first().copied())?
    }

    pub(super) fn exit_of(&self, proc: Proc) -> Exit {
        self.jobs[proc.job as usize].exits[proc.rank as usize].unwrap_or(Exit::Code(0))
    }

    pub(super) fn take_missing_ranks(&mut self) -> Vec<(Proc, Exit)> {
        let missing = std::mem::take(&mut self.never_joined).into_iter();
        missing.map(|proc| (proc, self.exit_of(proc))).collect()
    }

    pub(super) fn add_note(&mut self, node: Node, note: String) {
        self.notes.entry(note).or_default().insert(node);
    }

    pub(super) fn take_notes(&mut self) -> BTreeMap<String, BTreeSet<Node>> {
        std::mem::take(&mut self.notes)
    }

    pub(super) fn used(&mut self, proc: Proc, usage: Box<Usage>) {
        if self.has_rank(proc) {
            self.usage.insert(proc, usage);
        }
    }

    /// The ranks of a job that are known to have started. `hosts` has each node's name.
    pub(super) fn processes(&self, id: JobId, hosts: &[String]) -> Vec<RankProcess> {
        let Some((_, job, plan)) = self.known().find(|&(other, ..)| other == id) else {
            return Vec::new();
        };
        // A node lists its ranks in ascending order, so its next process is that of its next rank.
        let mut nodes = HashMap::new();
        let process = |(rank, &exit)| {
            let node = job.nodes.node_of(rank)?;
            let started = job.processes.get(&node)?;
            let (host, pids) = (nodes.entry(node)).or_insert_with(|| {
                (
                    Arc::<str>::from(&*hosts[node as usize]),
                    started.pids.iter(),
                )
            });
            let (pid, app) = (*pids.next()?, plan.job().app_of(rank)? as u32);
            let (_, executable) = started.executables.iter().find(|it| it.0 == app)?;
            Some(RankProcess {
                rank,
                host: host.clone(),
                pid,
                executable: executable.clone(),
                exit,
            })
        };
        (0..).zip(&job.exits).filter_map(process).collect()
    }

    /// `hosts` has each node's name.
    pub(super) fn results(&self, hosts: &[String]) -> Vec<RankResult> {
        let hosts: Vec<Arc<str>> = hosts.iter().map(|name| name.as_str().into()).collect();
        let mut results = Vec::with_capacity(self.jobs.iter().map(|job| job.exits.len()).sum());
        for (job, record) in (0..).zip(&self.jobs) {
            results.extend((0..).zip(&record.exits).map(|(rank, &exit)| {
                let id = Proc { job, rank };
                RankResult {
                    id,
                    host: hosts[record.nodes.node_of(rank).unwrap_or(0) as usize].clone(),
                    exit,
                    usage: self.usage.get(&id).cloned(),
                }
            }));
        }
        results
    }
}
