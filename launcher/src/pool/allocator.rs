//! Tracks the free slots, cores and GPUs, and chooses those that a job gets. It does no I/O.
//!
//! A slot stands for an equal share of its host's cores, and for at least one. So jobs side by side
//! never have a core in common, even where a host has more slots than cores.

use std::sync::Arc;

use prun_binding::{CpuSet, Level, Topology};
use serde::{Deserialize, Serialize};

use super::messages::HostShare;

/// What a job needs.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Demand {
    /// The hosts that the job may use, in its order.
    pub(super) among: Vec<HostRequest>,
    pub(super) cores_per_rank: u32,
    pub(super) gpus_per_rank: u32,
    pub(super) may_oversubscribe: bool,
    pub(super) whole_hosts: bool,
    /// Whether a host's ranks may go to another one of the same make.
    pub(super) movable: bool,
    /// The slots that will do in any split, if the job does not mind which.
    pub(super) any_split: Option<u32>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct HostRequest {
    pub(super) host: u32,
    /// The most slots that the job may have there.
    pub(super) slots: u32,
    /// The job's ranks there, were the pool idle.
    pub(super) ranks: u32,
}

/// The cores of one make of host, each with its NUMA node.
pub(super) type Cores = Arc<[(CpuSet, usize)]>;

pub(super) fn cores_of(topology: &Topology) -> Cores {
    let nodes = topology.cpus_by(Level::Numa);
    let node_of = |core: &CpuSet| {
        let holds = |node: &CpuSet| core.iter().any(|cpu| node.contains(cpu));
        nodes.iter().position(holds).unwrap_or(0)
    };
    let cores = topology.cpus_by(Level::Core).into_iter();
    cores.map(|core| (core.clone(), node_of(&core))).collect()
}

#[derive(Clone, Debug)]
pub(super) struct HostResources {
    pub(super) cores: Cores,
    pub(super) slots: u32,
    pub(super) lost: bool,
    pub(super) silent: bool,
    pub(super) free: Capacity,
    taken: Vec<bool>,
    /// The NUMA node of each GPU, and whether a job has it.
    gpus: Vec<(usize, bool)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Capacity {
    pub(super) slots: u32,
    pub(super) cores: u32,
    pub(super) gpus: u32,
}

impl HostResources {
    pub(super) fn new(cores: Cores, slots: u32, gpu_nodes: &[usize]) -> Self {
        Self {
            free: Capacity {
                slots,
                cores: cores.len() as u32,
                gpus: gpu_nodes.len() as u32,
            },
            gpus: gpu_nodes.iter().map(|&node| (node, false)).collect(),
            taken: vec![false; cores.len()],
            lost: false,
            silent: false,
            cores,
            slots,
        }
    }

    pub(super) fn all(&self) -> Capacity {
        Capacity {
            slots: self.slots,
            cores: self.cores.len() as u32,
            gpus: self.gpus.len() as u32,
        }
    }

    /// What a job can be given now.
    fn available(&self) -> Capacity {
        match self.silent {
            true => Capacity::default(),
            false => self.free,
        }
    }

    fn cores_per_rank(&self, demand: &Demand) -> u32 {
        let share = self.all().cores / self.slots.max(1);
        share.max(demand.cores_per_rank).max(1)
    }

    /// What so many ranks take.
    fn cost(&self, demand: &Demand, ranks: u32) -> Capacity {
        let all = self.all();
        if demand.whole_hosts || ranks >= all.slots {
            return all;
        }
        Capacity {
            slots: ranks,
            cores: ranks
                .saturating_mul(self.cores_per_rank(demand))
                .min(all.cores),
            gpus: ranks.saturating_mul(demand.gpus_per_rank),
        }
    }

    /// How many ranks fit in some room.
    fn capacity(&self, demand: &Demand, room: Capacity) -> u32 {
        let by_cores =
            match room == self.all() && demand.may_oversubscribe && demand.cores_per_rank <= 1 {
                _ if self.lost => 0,
                true => room.slots,
                false => room.slots.min(room.cores / self.cores_per_rank(demand)),
            };
        let by_gpus = room.gpus.checked_div(demand.gpus_per_rank);
        by_cores.min(by_gpus.unwrap_or(u32::MAX))
    }

    /// Takes GPUs, and for each an equal part of the cores, as near to it as may be.
    fn take(&mut self, cost: Capacity) -> (CpuSet, Vec<u32>) {
        let free = (0..self.gpus.len()).filter(|&gpu| !self.gpus[gpu].1);
        let gpus = closest(free.collect(), cost.gpus, |gpu| self.gpus[gpu].0);
        let mut cores = Vec::new();
        for &gpu in &gpus {
            self.gpus[gpu].1 = true;
            let near = self
                .free_cores()
                .filter(|&core| self.cores[core].1 == self.gpus[gpu].0);
            let near: Vec<_> = near.take((cost.cores / cost.gpus) as usize).collect();
            near.iter().for_each(|&core| self.taken[core] = true);
            cores.extend(near);
        }
        let lacking = cost.cores - cores.len() as u32;
        cores.extend(closest(self.free_cores().collect(), lacking, |core| {
            self.cores[core].1
        }));
        cores.iter().for_each(|&core| self.taken[core] = true);
        self.free.slots -= cost.slots;
        self.free.cores -= cost.cores;
        self.free.gpus -= cost.gpus;
        let cpus = cores.iter().flat_map(|&core| self.cores[core].0.iter());
        let gpus = gpus.into_iter().map(|gpu| gpu as u32);
        (cpus.collect(), gpus.collect())
    }

    fn free_cores(&self) -> impl Iterator<Item = usize> {
        (0..self.cores.len()).filter(|&core| !self.taken[core])
    }
}

/// Picks `count` free cores or GPUs from the fullest NUMA node that has enough, or else the first.
fn closest(free: Vec<usize>, count: u32, node_of: impl Fn(usize) -> usize) -> Vec<usize> {
    let nodes = free.chunk_by(|&a, &b| node_of(a) == node_of(b));
    let enough = nodes.filter(|node| node.len() >= count as usize);
    let among = enough.min_by_key(|node| node.len()).unwrap_or(&free);
    among.iter().copied().take(count as usize).collect()
}

/// Entries of [`Demand::among`]: the one that is met, the one whose host meets it, and the ranks.
type Choice = Vec<(usize, usize, u32)>;

#[derive(Clone, Debug, Default)]
pub(super) struct Allocator {
    pub(super) hosts: Vec<HostResources>,
}

impl Allocator {
    /// Whether the job would fit if no other ran. It must be asked before [`Self::grant`].
    pub(super) fn can_ever_fit(&self, demand: &Demand) -> bool {
        let mut named = vec![false; self.hosts.len()];
        let is_new = |request: &HostRequest| {
            let seen = named.get_mut(request.host as usize);
            seen.is_some_and(|seen| !std::mem::replace(seen, true))
        };
        demand.among.iter().all(is_new) && self.choose(demand, HostResources::all).is_some()
    }

    /// Takes the job's shares, in its order of hosts, if there is room now.
    pub(super) fn grant(&mut self, demand: &Demand) -> Option<Vec<HostShare>> {
        let mut choice = self.choose(demand, HostResources::available)?;
        choice.sort_unstable();
        let take = |(entry, substitute, ranks): (usize, usize, u32)| {
            let host = demand.among[substitute].host;
            let resources = &mut self.hosts[host as usize];
            let cost = resources.cost(demand, ranks);
            let (cpus, gpus) = resources.take(cost);
            HostShare {
                entry: entry as u32,
                host,
                slots: cost.slots,
                cpus,
                gpus,
            }
        };
        Some(choice.into_iter().map(take).collect())
    }

    pub(super) fn release(&mut self, shares: &[HostShare]) {
        for share in shares {
            let resources = &mut self.hosts[share.host as usize];
            resources.free.slots += share.slots;
            resources.free.gpus += share.gpus.len() as u32;
            for &gpu in &share.gpus {
                resources.gpus[gpu as usize].1 = false;
            }
            for ((core, _), taken) in resources.cores.iter().zip(&mut resources.taken) {
                if core.iter().any(|cpu| share.cpus.contains(cpu)) {
                    *taken = false;
                    resources.free.cores += 1;
                }
            }
        }
    }

    fn choose(&self, demand: &Demand, room: fn(&HostResources) -> Capacity) -> Option<Choice> {
        // Ranks beyond the slots, or beyond the cores, go where they would without a pool.
        let splits = |&count: &u32| {
            !demand.whole_hosts && self.split(demand, count, HostResources::all).is_some()
        };
        let choice = match demand.any_split.filter(splits) {
            Some(count) => self.split(demand, count, room),
            None => self.match_hosts(demand, room),
        };
        choice.filter(|choice| !choice.is_empty())
    }

    /// Fills the hosts in order. A job that would have one host looks for one that has room first.
    fn split(
        &self,
        demand: &Demand,
        count: u32,
        room: fn(&HostResources) -> Capacity,
    ) -> Option<Choice> {
        let capacities = demand.among.iter().map(|request| {
            let resources = &self.hosts[request.host as usize];
            resources
                .capacity(demand, room(resources))
                .min(request.slots)
        });
        if demand.among.iter().filter(|it| it.ranks > 0).count() == 1
            && let Some(at) = capacities.clone().position(|ranks| ranks >= count)
        {
            return Some(vec![(at, at, count)]);
        }
        let (mut choice, mut left) = (Choice::new(), count);
        let mut capacities = capacities.enumerate();
        while left > 0 {
            let (at, capacity) = capacities.next()?;
            let ranks = capacity.min(left);
            choice.extend((ranks > 0).then_some((at, at, ranks)));
            left -= ranks;
        }
        Some(choice)
    }

    /// Finds a host for the ranks of each host of the idle pool, the most ranks first.
    fn match_hosts(&self, demand: &Demand, room: fn(&HostResources) -> Capacity) -> Option<Choice> {
        let resources = |at: usize| &self.hosts[demand.among[at].host as usize];
        let mut entries: Vec<_> = (0..demand.among.len())
            .filter(|&at| demand.among[at].ranks > 0)
            .collect();
        entries.sort_by_key(|&at| std::cmp::Reverse(demand.among[at].ranks));
        let mut unused: Vec<_> = (0..demand.among.len()).rev().collect();
        let find = |entry: usize| {
            let ranks = demand.among[entry].ranks;
            let fits = |&at: &usize| {
                let (cost, room) = (resources(at).cost(demand, ranks), room(resources(at)));
                let alike = Arc::ptr_eq(&resources(at).cores, &resources(entry).cores)
                    && resources(at).all() == resources(entry).all();
                (at == entry || (demand.movable && alike))
                    && !resources(at).lost
                    && cost.slots <= room.slots
                    && cost.cores <= room.cores
                    && cost.gpus <= room.gpus
            };
            Some((entry, unused.remove(unused.iter().rposition(fits)?), ranks))
        };
        entries.into_iter().map(find).collect()
    }
}

#[cfg(test)]
mod tests;
