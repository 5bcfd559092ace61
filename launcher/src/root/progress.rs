//! How far the nodes and ranks of a launched job have come.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use prun_binding::CpuSet;

use crate::wire::{Node, Proc};
use crate::{Exit, Plan, RankResult, Usage};

#[derive(Default)]
pub(super) struct Progress {
    unstarted: BTreeSet<Node>,
    unended: BTreeSet<Node>,
    exits: Vec<Option<Exit>>,
    usage: HashMap<Proc, Box<Usage>>,
    applied: HashMap<Node, Vec<Arc<CpuSet>>>,
    cpu_sets: HashSet<Arc<CpuSet>>,
    /// How many nodes have ranks between init and finalize.
    wired: i64,
    /// The first rank that ended without ever joining.
    outsider: Option<u32>,
    notes: BTreeMap<String, BTreeSet<Node>>,
}

impl Progress {
    pub(super) fn begin(&mut self, plan: &Plan) {
        self.unstarted = plan.nodes().collect();
        self.unended = self.unstarted.clone();
        self.exits = vec![None; plan.placement().ranks.len()];
    }

    pub(super) fn has_rank(&self, rank: u32) -> bool {
        (rank as usize) < self.exits.len()
    }

    /// Whether this was the last node to start.
    pub(super) fn started(&mut self, node: Node, cpus: Vec<CpuSet>) -> bool {
        if !cpus.is_empty() {
            let mut share = |cpus: CpuSet| {
                let shared = self
                    .cpu_sets
                    .get(&cpus)
                    .cloned()
                    .unwrap_or_else(|| cpus.into());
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
        let ranks = plan.placement().ranks.iter();
        ranks
            .map(|rank| {
                applied
                    .get(&rank.host)?
                    .get(rank.local_rank as usize)
                    .cloned()
            })
            .collect()
    }

    /// Whether this was the last node to end.
    pub(super) fn ended(&mut self, node: Node) -> bool {
        self.unended.remove(&node) && self.unended.is_empty()
    }

    pub(super) fn all_ended(&self) -> bool {
        self.unended.is_empty()
    }

    pub(super) fn unended(&self) -> impl Iterator<Item = Node> {
        self.unended.iter().copied()
    }

    pub(super) fn exited(&mut self, rank: u32, exit: Exit, joined: bool) {
        if let Some(slot) = self.exits.get_mut(rank as usize) {
            *slot = Some(exit);
            self.outsider = self.outsider.or((!joined).then_some(rank));
        }
    }

    pub(super) fn running(&self) -> usize {
        self.exits.iter().filter(|exit| exit.is_none()).count()
    }

    pub(super) fn wired(&mut self, change: i32) {
        self.wired = self.wired.saturating_add(change.into());
    }

    /// A rank that ended without joining, while others have joined and so may wait for it.
    pub(super) fn deserter(&self) -> Option<u32> {
        self.outsider.filter(|_| self.wired > 0)
    }

    pub(super) fn add_note(&mut self, node: Node, note: String) {
        self.notes.entry(note).or_default().insert(node);
    }

    pub(super) fn take_notes(&mut self) -> BTreeMap<String, BTreeSet<Node>> {
        std::mem::take(&mut self.notes)
    }

    pub(super) fn used(&mut self, proc: Proc, usage: Box<Usage>) {
        if self.has_rank(proc.rank) {
            self.usage.insert(proc, usage);
        }
    }

    pub(super) fn results(&self, plan: &Plan) -> Vec<RankResult> {
        let placement = plan.placement();
        let hosts: Vec<Arc<str>> = placement
            .hosts
            .iter()
            .map(|placed| placed.host.name.as_str().into())
            .collect();
        let ranks = (0..).zip(placement.ranks.iter().zip(&self.exits));
        ranks
            .map(|(rank, (placed, &exit))| {
                let id = Proc { job: 0, rank };
                RankResult {
                    id,
                    host: hosts[placed.host as usize].clone(),
                    exit,
                    usage: self.usage.get(&id).cloned(),
                }
            })
            .collect()
    }
}
