//! Places a plan's ranks: it maps each program, binds the processes, and numbers the ranks.
//!
//! Until the last step everything is in logical positions, so equal hosts share all the work.

mod bind;
mod bind_by_local_rank;
mod build_placement;
mod devices;
mod errors;
mod host_layout;
mod map;
mod map_by_list;
mod rank;
mod task_shares;
pub(crate) mod task_slots;

use std::collections::hash_map::{Entry, HashMap};
use std::sync::Arc;

use self::bind::{MaskId, MaskTable, Occupancy};
use self::host_layout::HostLayout;
use self::map::Mapper;
use crate::plan::app_contexts::Member;
use crate::plan::policy_rules::{Bind, Rules};
use crate::policy::Target;

use crate::{CpuSet, Dialect, Error, Inventory, Placement, Plan, Result};

/// A process that has a place but no rank yet.
#[derive(Clone, Copy, Debug)]
struct Process {
    host: u32,
    /// A position in its host's [`HostLayout::regions`].
    region: u32,
    mask: MaskId,
}

/// The slots that a host set has on one host, and how many of them are in use.
#[derive(Clone, Debug, Default)]
struct SlotUsage {
    host: u32,
    slots: u32,
    may_exceed: bool,
    /// Whether the slots are only a batch scheduler's count of tasks.
    by_scheduler: bool,
    /// The slots that all programs of the host set use.
    used: u32,
    /// The slots that the program being mapped uses.
    taken: u32,
    next_region: usize,
}

/// The state of one attempt at a placement.
struct MapState<'a> {
    plan: &'a Plan,
    rules: &'a Rules,
    layouts: &'a [HostLayout],
    layout_of: &'a [u32],
    hosts: Vec<Occupancy>,
    masks: MaskTable,
    processes: Vec<Process>,
    /// The host of each host set that takes the next rank beyond the slots.
    next_overflow: Vec<usize>,
    /// The first host of each host set that may still take a rank.
    first_open: Vec<usize>,
}

impl Plan {
    /// Places the job, given the inventory of each of [`hosts`](Self::hosts).
    pub fn place(&self, inventories: &[Inventory]) -> Result<Placement> {
        if inventories.len() != self.hosts().len() {
            let (given, hosts) = (inventories.len(), self.hosts().len());
            let message = format!("{given} inventories were given for {hosts} hosts");
            return Err(Error::Invalid(message));
        }
        match &self.rules.excluded_cpus {
            cpus if cpus.is_empty() => place(self, inventories),
            cpus => place(self, &self.without_cpus(inventories, cpus)?),
        }
    }

    /// Returns the hosts' inventories less these threads. Hosts that share a topology still do.
    fn without_cpus(&self, inventories: &[Inventory], excluded: &CpuSet) -> Result<Vec<Inventory>> {
        let (mut known, mut inventories) = (HashMap::new(), inventories.to_vec());
        for (host, Inventory { topology, .. }) in self.hosts().iter().zip(&mut inventories) {
            *topology = Arc::clone(match known.entry(Arc::as_ptr(topology)) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => {
                    let all = topology.cpus();
                    let left: CpuSet = all.iter().filter(|&cpu| !excluded.contains(cpu)).collect();
                    if left.is_empty() {
                        let asked = format!("CPUs {excluded} are excluded");
                        let found = format!("on {} the job may use only {all}", host.name);
                        return Err(Error::unmet(asked, found, "exclude fewer"));
                    }
                    new.insert(Arc::new(topology.restrict(&left)?))
                }
            });
        }
        Ok(inventories)
    }
}

fn place(plan: &Plan, inventories: &[Inventory]) -> Result<Placement> {
    let under = |rules: &Rules| match (attempt(plan, rules, inventories), rules.relaxed()) {
        // Once ranks may cross packages, a package's size is not what stands in the way.
        (Err(_), Some(relaxed)) if relaxed.cross_packages != rules.cross_packages => {
            attempt(plan, &relaxed, inventories)
        }
        (Err(refusal), Some(relaxed)) => attempt(plan, &relaxed, inventories).map_err(|_| refusal),
        (outcome, _) => outcome,
    };
    let Some(two_ranks) = plan.rules.for_two_ranks() else {
        return under(&plan.rules);
    };
    // Without a count, only placing the job tells whether it has more than two ranks.
    match plan.job.rank_count() {
        Some(..=2) => under(&two_ranks),
        Some(_) => under(&plan.rules),
        // PRRTE chooses the binding before it has read the sequence.
        None if plan.rules.target == Target::Sequence => under(&two_ranks),
        None => match under(&plan.rules)? {
            placement if placement.ranks.len() > 2 => Ok(placement),
            _ => under(&two_ranks),
        },
    }
}

fn attempt(plan: &Plan, rules: &Rules, inventories: &[Inventory]) -> Result<Placement> {
    let (layouts, layout_of) = host_layout::layouts(plan, rules, inventories)?;
    let mut state = MapState {
        plan,
        rules,
        layouts: &layouts,
        layout_of: &layout_of,
        hosts: vec![Occupancy::default(); layout_of.len()],
        masks: MaskTable::new(),
        processes: Vec::new(),
        first_open: vec![0; plan.job.host_sets.len()],
        next_overflow: vec![0; plan.job.host_sets.len()],
    };
    let usages =
        |host_set: &Vec<Member>| host_set.iter().map(|member| state.usage(member)).collect();
    let mut host_sets: Vec<Vec<SlotUsage>> = plan.job.host_sets.iter().map(usages).collect();
    let mut ends = Vec::with_capacity(plan.job.apps.len());
    for app in &plan.job.apps {
        Mapper::run(&mut state, &mut host_sets[app.host_set], app)?;
        ends.push(state.processes.len());
    }
    state.bind_by_local_rank()?;
    state.unbind_crowded_hosts(&host_sets)?;

    let mut processes = std::mem::take(&mut state.processes);
    for (&start, &end) in [0].iter().chain(&ends).zip(&ends) {
        rank::order(&state, &mut processes[start..end]);
    }
    state.processes = processes;
    state.bind_to_shares();
    state.build_placement(inventories, &host_sets, &ends)
}

impl<'a> MapState<'a> {
    fn layout(&self, host: u32) -> &'a HostLayout {
        &self.layouts[self.layout_of[host as usize] as usize]
    }

    fn host_name(&self, host: u32) -> &'a str {
        &self.plan.hosts()[host as usize].name
    }

    fn usage(&self, member: &Member) -> SlotUsage {
        let (rules, layout) = (self.rules, self.layout(member.host));
        let slots = match rules.target {
            Target::Gpu if !member.slots.stated && member.slots.per_cpu > 0 => {
                layout.regions.len() as u32
            }
            _ => member.slots.on(layout.topology.count(rules.slot)),
        };
        SlotUsage {
            host: member.host,
            slots,
            may_exceed: rules.may_exceed(member.slots.stated) || rules.replaces_slots(member.slots),
            by_scheduler: member.slots.by_scheduler,
            ..SlotUsage::default()
        }
    }

    /// Returns each host's slots over all host sets.
    fn slots_per_host(&self, host_sets: &[Vec<SlotUsage>]) -> Vec<u32> {
        let mut slots = vec![0_u32; self.hosts.len()];
        for usage in host_sets.iter().flatten() {
            let outer_slots = self.plan.job.specs[usage.host as usize].outer_slots;
            let sum = &mut slots[usage.host as usize];
            *sum = (sum.saturating_add(usage.slots)).min(outer_slots.unwrap_or(u32::MAX));
        }
        slots
    }

    fn is_crowded(&self, host: u32) -> bool {
        let occupancy = &self.hosts[host as usize];
        // Ranks that a rankfile gives the same package each still have CPUs enough.
        let overloaded = occupancy.overloaded && self.rules.bind != Bind::Rankfile;
        !occupancy.is_on_shares
            && (overloaded || occupancy.ranks as usize > self.layout(host).allowed_count)
    }

    /// Drops a binding that nobody asked for from the hosts that are overloaded or oversubscribed.
    fn unbind_crowded_hosts(&mut self, host_sets: &[Vec<SlotUsage>]) -> Result<()> {
        let rules = self.rules;
        if !matches!(rules.bind, Bind::Object(_) | Bind::Rankfile) {
            return Ok(());
        }
        let by_object = rules.bind != Bind::Rankfile;
        if rules.bind_named || rules.overload_named() {
            return match self.hosts.iter().position(|host| host.overloaded) {
                Some(host) if by_object && rules.dialect == Dialect::Ompi4 && !rules.overload => {
                    Err(self.overload(host as u32))
                }
                _ => Ok(()),
            };
        }
        let oversubscribe = rules.oversubscribes();
        let hosts = self.hosts.iter().zip(self.slots_per_host(host_sets));
        let unbound: Vec<bool> = hosts
            .map(|(host, slots)| {
                (by_object && host.overloaded) || (oversubscribe && host.ranks > slots)
            })
            .collect();
        for process in &mut self.processes {
            if unbound[process.host as usize] {
                process.mask = MaskId::UNBOUND;
            }
        }
        Ok(())
    }
}
