//! Places a job in the slots of a scheduler's allocation, beside the other jobs that run there.
//!
//! The job is first placed as it would be anywhere, which settles each rank's host. Where it shares
//! a host, it then keeps to the CPUs and GPUs of free slots. Without a policy of its own, each rank
//! gets what one task has.

use std::sync::Arc;

use super::MapState;
use super::task_shares::{Divisions, Width};
use crate::plan::Share;
use crate::plan::policy_rules::Bind;
use crate::policy::Target;
use crate::topology::Span;
use crate::{
    CpuSet, Dialect, Error, Inventory, Level, Placement, Plan, Result, TaskGpus, TaskSlots,
    Topology, limits,
};

/// The result of [`Plan::place_in_slots`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SlotPlacement {
    /// The placement of the job.
    pub placement: Placement,
    /// The slots that the job uses on each of its hosts.
    pub slots: Vec<Vec<u32>>,
    /// The CPUs that each rank is to have to itself, should the job spawn further ranks.
    pub cpus_per_rank: u32,
}

/// One host of the job.
struct SlottedHost<'a> {
    slots: &'a TaskSlots,
    inventory: Inventory,
    width: Option<Width>,
    /// The ranks that the job has here.
    ranks: &'a [u32],
    /// The division of the GPUs that the user has asked for, or else the allocation's.
    gpus: Option<TaskGpus>,
}

impl SlottedHost<'_> {
    /// Returns the CPUs and GPUs of every slot.
    fn all_shares(&self, divisions: &mut Divisions) -> Arc<[Share]> {
        let count = self.slots.count as usize;
        divisions.divide(
            &self.inventory,
            count,
            self.width,
            self.gpus.as_ref(),
            false,
        )
    }

    fn free_slots(&self) -> Vec<usize> {
        let is_free = |slot: &u32| self.slots.taken.binary_search(slot).is_err();
        let free = (0..self.slots.count).filter(is_free);
        free.map(|slot| slot as usize).collect()
    }

    /// Chooses free slots, if there are enough. Those with GPUs come first, and then those that
    /// share no core with another job.
    fn choose_slots(&self, all: &[Share], wanted: usize) -> Option<Vec<usize>> {
        let topology = &self.inventory.topology;
        let cores = |slot: usize| {
            let spans = all.get(slot).into_iter().flat_map(|share| &share.cpus);
            spans.flat_map(|&span| topology.within(Level::Core, span))
        };
        let mut is_busy = vec![false; topology.count(Level::Core)];
        let taken = self.slots.taken.iter();
        (taken.flat_map(|&slot| cores(slot as usize))).for_each(|core| is_busy[core] = true);
        let mut free = self.free_slots();
        free.sort_by_key(|&slot| (all[slot].gpus.is_empty(), cores(slot).any(|it| is_busy[it])));
        let mut chosen = free.get(..wanted)?.to_vec();
        chosen.sort_unstable();
        Some(chosen)
    }

    /// Returns the free slots that ranks occupy which were placed without regard to slots. A rank
    /// that is bound more widely holds the first `each` under its CPUs, and later jobs get the rest.
    fn slots_under(&self, placement: &Placement, all: &[Share], each: usize) -> Vec<usize> {
        let (mut free, mut held) = (self.free_slots(), Vec::new());
        for &rank in self.ranks {
            // Ranks take GPUs in the order of the slots, wherever their CPUs are.
            let cpus = placement.ranks[rank as usize].binding.cpus.as_ref();
            let cpus = cpus.filter(|_| self.gpus.is_none());
            let is_under = |&slot: &usize| {
                let mut threads = threads(&self.inventory.topology, &all[slot].cpus);
                cpus.is_none_or(|cpus| threads.any(|cpu| cpus.contains(cpu)))
            };
            for _ in 0..each.min(free.len()) {
                held.push(free.remove(free.iter().position(is_under).unwrap_or(0)));
            }
        }
        held
    }
}

fn threads<'a>(topology: &'a Topology, spans: &'a [Span]) -> impl Iterator<Item = u32> + 'a {
    spans.iter().flat_map(|&span| topology.threads(span))
}

fn has_same_hosts(one: &Placement, other: &Placement) -> bool {
    (one.ranks.iter().map(|rank| rank.host)).eq(other.ranks.iter().map(|rank| rank.host))
}

impl Plan {
    /// Returns how many ranks each of [`hosts`](Self::hosts) gets if only their slots count, or
    /// `None` if nothing can be said without their hardware.
    pub fn expected_ranks(&self) -> Option<Vec<u32>> {
        let mut plan = self.clone();
        let rules = &mut plan.rules;
        if rules.per_object.is_some() || rules.target == Target::Rankfile {
            return None;
        }
        rules.ignore_hardware();
        let model = Inventory::new(Arc::new(Topology::of_one_cpu()), Default::default());
        let inventories = vec![model; self.hosts().len()];
        let hosts = super::attempt(&plan, &plan.rules, &inventories).ok()?.hosts;
        Some(hosts.iter().map(|host| host.ranks.len() as u32).collect())
    }

    /// Works like [`place`](Self::place) in an allocation, given the slots of each host.
    pub fn place_in_slots(
        &self,
        inventories: &[Inventory],
        slots: &[TaskSlots],
    ) -> Result<SlotPlacement> {
        let plain = self.place(inventories)?;
        if slots.len() != inventories.len() {
            let message = "the slots given are not those of this job's hosts";
            return Err(Error::Invalid(message.into()));
        }
        if slots.iter().any(|it| it.count > limits::HOST_RANKS) {
            let limit = limits::HOST_RANKS;
            return Err(Error::Invalid(format!(
                "a host can have at most {limit} slots"
            )));
        }
        let asked_gpus = (self.rules.gpus_per_rank).map(|each| TaskGpus::Own(each as u32));
        let hosts = (slots.iter().zip(inventories).zip(&plain.hosts)).map(
            |((slots, inventory), placed)| SlottedHost {
                slots,
                inventory: Inventory::new(placed.topology.clone(), inventory.gpus.clone()),
                width: Width::of(slots, inventory),
                ranks: &placed.ranks,
                gpus: asked_gpus.clone().or_else(|| slots.task.gpus.clone()),
            },
        );
        let hosts: Vec<_> = hosts.collect();
        let mut divisions = Divisions::default();

        let choose = |host: &SlottedHost| {
            let is_shared = !host.slots.taken.is_empty() && !self.rules.names_cpus();
            let all = is_shared.then(|| host.all_shares(&mut divisions))?;
            host.choose_slots(&all, host.ranks.len() * self.slots_per_rank(host, &all))
        };
        let mut chosen: Vec<_> = hosts.iter().map(choose).collect();
        let mut placement = self.place_on(&plain, &hosts, &chosen, &mut divisions);
        // The policy may need more than the free slots have. The job then runs as if it were alone.
        if placement.is_none() && chosen.iter().any(Option::is_some) {
            chosen.fill(None);
            placement = self.place_on(&plain, &hosts, &chosen, &mut divisions);
        }
        let placement = placement.unwrap_or_else(|| plain.clone());

        let used = |(host, chosen): (&SlottedHost, Option<Vec<usize>>)| {
            let slots = chosen.unwrap_or_else(|| match host.ranks.len() as u32 {
                ranks if ranks >= host.slots.count => (0..host.slots.count as usize).collect(),
                _ => {
                    let all = host.all_shares(&mut divisions);
                    host.slots_under(&placement, &all, self.slots_per_rank(host, &all))
                }
            });
            slots.into_iter().map(|slot| slot as u32).collect()
        };
        let first = &placement.ranks[0];
        let host = &hosts[first.host as usize];
        let cpus_per_rank = match (&first.binding.cpus, self.task_width(host)) {
            (Some(cpus), Some(_)) => host.inventory.topology.touched(self.rules.cpu, cpus).len(),
            _ => self.rules.cpus_per_rank,
        };
        Ok(SlotPlacement {
            slots: hosts.iter().zip(chosen).map(used).collect(),
            cpus_per_rank: cpus_per_rank as u32,
            placement,
        })
    }

    /// Returns the CPUs of a task, unless the user's policy decides a rank's CPUs.
    fn task_width(&self, host: &SlottedHost) -> Option<Width> {
        let rules = &self.rules;
        let has_no_policy = matches!(rules.bind, Bind::Share | Bind::NearGpus)
            && !rules.target_named
            && rules.dialect == Dialect::Prun;
        host.width.filter(|_| has_no_policy)
    }

    /// Returns how many slots it takes to have the CPUs that the user wants for a rank.
    fn slots_per_rank(&self, host: &SlottedHost, all: &[Share]) -> usize {
        if !matches!(self.rules.bind, Bind::Object(_)) {
            return 1;
        }
        let topology = &host.inventory.topology;
        let of_cpu = topology.objects(self.rules.cpu)[0].range().len();
        let of_slot = (all.first()).map_or(0, |share| threads(topology, &share.cpus).count());
        (self.rules.cpus_per_rank * of_cpu).div_ceil(of_slot.max(1))
    }

    /// Places the ranks of `plain` again, each on its host and within the slots `chosen` there.
    /// Returns `None` if `plain` is to stand.
    fn place_on(
        &self,
        plain: &Placement,
        hosts: &[SlottedHost],
        chosen: &[Option<Vec<usize>>],
        divisions: &mut Divisions,
    ) -> Option<Placement> {
        let is_plain = |at: usize| {
            let is_undivided = hosts[at].width.is_none() && hosts[at].gpus.is_none();
            is_undivided && chosen[at].is_none() && !plain.hosts[at].crowded
        };
        if (0..hosts.len()).all(is_plain) {
            return None;
        }
        let mut attempt = |mut plan: Plan| {
            let mut inventories = Vec::with_capacity(hosts.len());
            for (host, chosen) in hosts.iter().zip(chosen) {
                let (inventory, shares) = plan.part_of(host, chosen.as_deref(), divisions)?;
                inventories.push(inventory);
                plan.shares.push(shares);
            }
            let lacks_gpus = |(host, shares): (&SlottedHost, &Arc<[Share]>)| {
                host.gpus.is_some() && shares.iter().any(|share| share.gpus.is_empty())
            };
            if plan.rules.gpus_per_rank.is_none() && hosts.iter().zip(&plan.shares).any(lacks_gpus)
            {
                let note = "there are too few GPUs to give each rank those of a Slurm task, so all ranks on a host see the same GPUs";
                plan.notes.push(note.into());
            }
            let mut placement = plan.place(&inventories).ok()?;
            for (placed, host) in placement.hosts.iter_mut().zip(hosts) {
                placed.topology = host.inventory.topology.clone();
            }
            has_same_hosts(&placement, plain).then_some(placement)
        };
        // A binding policy puts each rank near its GPUs, which it can only if it knows of them.
        let by_gpus = match hosts[0].gpus {
            Some(TaskGpus::Own(each)) if hosts.iter().all(|it| it.gpus == hosts[0].gpus) => {
                self.rules.with_gpus_per_rank(each as usize)
            }
            _ => None,
        };
        let plan = self.with_counts_of(plain);
        let near_gpus = by_gpus.and_then(|rules| {
            let mut plan = plan.clone();
            plan.rules = rules;
            attempt(plan)
        });
        near_gpus.or_else(|| attempt(plan))
    }

    /// Returns the part of a host that the job may use, and what is set aside for each rank there.
    fn part_of(
        &self,
        host: &SlottedHost,
        chosen: Option<&[usize]>,
        divisions: &mut Divisions,
    ) -> Option<(Inventory, Arc<[Share]>)> {
        let (mut inventory, width) = (host.inventory.clone(), self.task_width(host));
        let binds_to_shares = self.rules.bind == Bind::Share || width.is_some();
        let (ranks, gpus) = (host.ranks.len(), host.gpus.as_ref());
        let mut shares = match chosen {
            None => divisions.divide(&inventory, ranks, width, gpus, self.rules.oversubscribes()),
            Some(chosen) => {
                let all = host.all_shares(divisions);
                let own = || chosen.iter().map(|&slot| &all[slot]);
                let cpus: CpuSet =
                    (own().flat_map(|it| threads(&inventory.topology, &it.cpus))).collect();
                if !binds_to_shares && !cpus.is_empty() {
                    inventory.topology = inventory.topology.restrict(&cpus).ok()?.into();
                }
                let gpus: Vec<_> = own().flat_map(|it| &it.gpus).map(|&it| it as u32).collect();
                if self.rules.gpus_per_rank.is_some() && !gpus.is_empty() {
                    inventory.keep_gpus(&gpus);
                }
                own().take(ranks).cloned().collect()
            }
        };
        // The mapper deals the GPUs itself if the rules have a count of them.
        let gives_gpus = self.rules.gpus_per_rank.is_none()
            && (shares.iter()).all(|share| !share.gpus.is_empty());
        let is_unused = |share: &Share| {
            (!binds_to_shares && !share.cpus.is_empty()) || (!gives_gpus && !share.gpus.is_empty())
        };
        if shares.iter().any(is_unused) {
            for share in Arc::make_mut(&mut shares) {
                share.cpus.retain(|_| binds_to_shares);
                share.gpus.retain(|_| gives_gpus);
            }
        }
        Some((inventory, shares))
    }
}

impl MapState<'_> {
    /// Binds the processes, which are in rank order, to the CPUs that the plan has set aside for them.
    pub(super) fn bind_to_shares(&mut self) {
        let mut turns: Vec<_> = self.plan.shares.iter().map(|it| it.iter()).collect();
        for process in &mut self.processes {
            let share = turns
                .get_mut(process.host as usize)
                .and_then(Iterator::next);
            if let Some(share) = share.filter(|share| !share.cpus.is_empty()) {
                process.mask = self.masks.of(share.cpus.iter().copied());
                self.hosts[process.host as usize].is_on_shares = true;
            }
        }
    }
}
