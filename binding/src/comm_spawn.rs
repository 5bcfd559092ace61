//! Places a job that `MPI_Comm_spawn` starts, on the slots and CPUs that running ranks leave free.

use std::sync::Arc;

use indexmap::IndexMap;

use crate::hostlist::{Entry, Slots, relative_index};
use crate::plan::host_table::{HostSpec, HostTable, ListKind, SlotCount, key};
use crate::plan::policy_rules::Rules;
use crate::policy::BindTarget;
use crate::text::counted;
use crate::{
    Binding, CpuSet, Dialect, Error, Host, HostList, Inventory, Placement, Plan, Request, Result,
    Topology,
};

/// The hosts of a running job and of those that it spawns, with their slots.
#[derive(Clone, Debug)]
pub struct SpawnHosts {
    /// Each host by its [`key`], with its slots. A host that is out of use has `None` for them.
    hosts: IndexMap<String, (HostSpec, Option<SlotCount>)>,
    /// The rules of the first job.
    rules: Rules,
    inherited: Request,
}

/// The inventory and the running ranks of one host of a [`SpawnHosts`].
#[derive(Clone, Debug, Default)]
pub struct HostUsage<'a> {
    /// The host's inventory, or `None` if the host has not been asked for it yet.
    pub inventory: Option<&'a Inventory>,
    /// The running ranks, each with the number of CPUs that it is to have to itself.
    pub ranks: Vec<(&'a Binding, u32)>,
}

/// The result of [`SpawnHosts::place`]. Hosts are named by their position in [`SpawnHosts::hosts`].
#[derive(Debug)]
pub enum SpawnOutcome {
    /// The job fits.
    Placed {
        /// The placement of the spawned job.
        placement: Placement,
        /// The position of each of the placement's hosts.
        hosts: Vec<usize>,
        /// The CPUs that each rank is to have to itself.
        cpus_per_rank: u32,
    },
    /// The job cannot be placed without the inventories of these hosts.
    NeedsInventories(Vec<usize>),
    /// The job would fit if there were more free slots.
    Full(Error),
}

/// The extent to which a placement goes beyond the free slots. Each is tried in turn.
#[derive(Clone, Copy, PartialEq)]
enum Overcommit {
    None,
    /// A host whose slots are no limit takes a rank for each free CPU.
    FreeCpus,
    /// A host whose slots are no limit takes as many ranks as the job needs.
    AsNeeded,
    /// Every host takes any number, only to tell a lack of slots from a policy that cannot be met.
    Unlimited,
}

impl SpawnHosts {
    /// Starts with the hosts of the first job, whose `request` has led to `plan`.
    pub fn new(request: &Request, plan: &Plan) -> Self {
        let rules = plan.rules.clone();
        let is_general =
            |bind: &crate::BindTo| matches!(bind.target, BindTarget::None | BindTarget::Object(_));
        let inherited = Request {
            allocation: request.allocation.clone(),
            local_host: request.local_host.clone(),
            no_local: rules.no_local,
            dialect: request.dialect,
            bind_to: request.bind_to.clone().filter(is_general),
            memory: request.memory.clone(),
            excluded_cpus: request.excluded_cpus.clone(),
            hwthreads: rules.cpu == crate::Level::Thread,
            nearest_nic: request.nearest_nic,
            fixed_variables: request.fixed_variables.clone(),
            ..Request::default()
        };
        let mut all_hosts = Self {
            hosts: IndexMap::new(),
            rules,
            inherited,
        };
        all_hosts.add_plan(plan);
        all_hosts
    }

    /// Adds the hosts of a plan that are new.
    fn add_plan(&mut self, plan: &Plan) {
        let mut slots = vec![SlotCount::default(); plan.job.specs.len()];
        for member in plan.job.host_sets.iter().flatten() {
            slots[member.host as usize].add(member.slots);
        }

        for (spec, slots) in plan.job.specs.iter().zip(slots) {
            let key = key(&spec.host.name, &self.inherited.local_host);
            self.hosts
                .entry(key)
                .or_insert_with(|| (spec.clone(), Some(slots)));
        }
    }

    /// Returns the hosts. Later ones are added at the end.
    pub fn hosts(&self) -> impl ExactSizeIterator<Item = &Host> {
        self.hosts.values().map(|(spec, _)| &spec.host)
    }

    /// Adds the hosts of a list that are new, with their slots as in a hostfile. They must lie in
    /// the job's allocation, if it has one.
    pub fn add_hosts(&mut self, list: &HostList) -> Result<()> {
        let all = self.list(|_| Slots::Unstated);
        let known = HostTable::new(&all, ListKind::Allocation, None, &self.inherited.local_host)?;
        let is_new = |entry: &&Entry| {
            relative_index(&entry.name).is_none()
                && !entry.extras().excluded
                && known.find(&entry.name).is_err()
        };
        let entries: Vec<_> = list.entries.iter().filter(is_new).cloned().collect();
        if !entries.is_empty() {
            let request = Request {
                hostfile: HostList { entries },
                allocation: self.inherited.allocation.clone(),
                local_host: self.inherited.local_host.clone(),
                ..Request::default()
            };
            self.add_plan(&request.plan_on_all_hosts()?);
        }
        Ok(())
    }

    /// Takes a host out of use.
    pub fn disable_host(&mut self, host: usize) {
        self.hosts[host].1 = None;
    }

    /// Returns a request with the dialect, binding and memory policy that a spawned job inherits.
    pub fn request(&self) -> Request {
        Request {
            allocation: HostList::default(),
            ..self.inherited.clone()
        }
    }

    /// Places a job beside the running ranks, given the `usage` of each host.
    pub fn place(&self, request: &Request, usage: &[HostUsage]) -> Result<SpawnOutcome> {
        if usage.len() != self.hosts.len() {
            let message = "the usage given is not that of this job's hosts";
            return Err(Error::Invalid(message.into()));
        }
        for overcommit in [Overcommit::None, Overcommit::FreeCpus, Overcommit::AsNeeded] {
            if let Ok(outcome) = self.attempt(request, usage, overcommit) {
                return Ok(outcome);
            }
        }
        self.attempt(request, usage, Overcommit::Unlimited)?;
        let free = |(at, usage)| u64::from(self.free(at, usage).0);
        let free: u64 = usage.iter().enumerate().map(free).sum();
        let named = match names_hosts(request) {
            true => " on certain hosts",
            false => "",
        };
        let ranks = counted(requested_ranks(request), "rank");
        Ok(SpawnOutcome::Full(Error::unmet(
            format!("the spawn needs room for {ranks}{named}"),
            format!("the job has {} in all", counted(free, "free slot")),
            "start it with more slots, or with --oversubscribe",
        )))
    }

    fn list(&self, slots: impl Fn(usize) -> Slots) -> HostList {
        let mut entries = Vec::new();
        for (at, (spec, _)) in self.hosts.values().enumerate() {
            entries.push(Entry::new(&spec.host.name, slots(at)));
            if spec.nic.is_some() {
                entries[at].extras_mut().nic = spec.nic.clone();
            }
        }
        HostList { entries }
    }

    /// Returns the threads of each CPU that the job may use.
    fn cpus(&self, topology: &Topology) -> Vec<CpuSet> {
        let list = self.rules.cpu_list.as_ref();
        let listed = |(at, cpu)| list.is_none_or(|list| list.0.contains(&at)).then_some(cpu);
        let all = (0..).zip(topology.cpus_by(self.rules.cpu));
        all.filter_map(listed).collect()
    }

    /// Returns a host's free slots and CPUs. A host without an inventory has at least one CPU.
    fn free(&self, host: usize, usage: &HostUsage) -> (u32, u32) {
        let (spec, Some(slots)) = &self.hosts[host] else {
            return (0, 0);
        };
        let count = |level| usage.inventory.map_or(1, |it| it.topology.count(level));
        let slots = slots.on(count(self.rules.slot)).min(spec.slot_limit());
        let listed = self.rules.cpu_list.as_ref().map(|list| list.0.len());
        let cpus = count(self.rules.cpu).min(listed.unwrap_or(usize::MAX)) as u32;
        let ranks = usage.ranks.len() as u32;
        let taken = usage.ranks.iter().map(|(_, cpus)| cpus).sum();
        (slots.saturating_sub(ranks), cpus.saturating_sub(taken))
    }

    /// Returns the slots that each host offers.
    fn available_slots(
        &self,
        request: &Request,
        usage: &[HostUsage],
        overcommit: Overcommit,
    ) -> Vec<Slots> {
        let asked = request.map_by.oversubscribe;
        let may_exceed = |at: usize| match self.hosts[at].1 {
            _ if overcommit == Overcommit::Unlimited => true,
            Some(slots) if overcommit != Overcommit::None => {
                asked.unwrap_or(self.rules.may_exceed(slots.stated))
            }
            _ => false,
        };
        let all = || 0..self.hosts.len();
        let base = |at| match self.free(at, &usage[at]) {
            (slots, cpus) if may_exceed(at) => slots.max(cpus),
            (slots, _) => slots,
        };
        let lacking =
            requested_ranks(request).saturating_sub(all().map(base).fold(0, u32::saturating_add));
        let extra = match overcommit {
            Overcommit::None | Overcommit::FreeCpus => 0,
            Overcommit::AsNeeded
                if !names_hosts(request) && request.map_by.per_target.is_none() =>
            {
                lacking.div_ceil(all().filter(|&at| may_exceed(at)).count().max(1) as u32)
            }
            _ => requested_ranks(request),
        };
        let available = |at: usize| {
            let ((spec, slots), HostUsage { inventory, ranks }) = (&self.hosts[at], &usage[at]);
            let by_cpus = slots.is_some_and(|slots| slots.per_cpu > 0 || may_exceed(at));
            let most = spec
                .max_slots
                .filter(|_| overcommit != Overcommit::Unlimited);
            let most = most.unwrap_or(u32::MAX).saturating_sub(ranks.len() as u32);
            let is_open = inventory.is_none() && by_cpus && extra == 0;
            match request.dialect {
                // Hydra's order has no slot count for a host whose CPUs are unknown.
                Dialect::Hydra if is_open => Slots::Stated(1),
                _ if is_open => Slots::PerCpu,
                _ if may_exceed(at) => Slots::Stated(base(at).saturating_add(extra).min(most)),
                _ => Slots::Stated(base(at)),
            }
        };
        all().map(available).collect()
    }

    fn attempt(
        &self,
        request: &Request,
        usage: &[HostUsage],
        overcommit: Overcommit,
    ) -> Result<SpawnOutcome> {
        let available_slots = self.available_slots(request, usage, overcommit);
        let mut request = request.clone();
        request.allocation = self.list(|at| available_slots[at]);
        (request.oversubscribe, request.map_by.oversubscribe) = (Some(false), None);
        let mut plan = request.plan()?;
        plan.is_spawned = true;
        let position = |host: &Host| {
            self.hosts
                .get_index_of(&key(&host.name, &request.local_host))
        };
        let hosts: Vec<_> = plan.hosts().iter().filter_map(position).collect();
        let (mut left, mut unknown) = (Vec::new(), Vec::new());
        for &at in &hosts {
            match usage[at].inventory {
                Some(inventory) => left.push(self.free_inventory(inventory, &usage[at])),
                None => unknown.push(at),
            }
        }
        if !unknown.is_empty() {
            return Ok(SpawnOutcome::NeedsInventories(unknown));
        }
        let mut placement = plan.place(&left.into_iter().collect::<Result<Vec<_>>>()?)?;
        let cpus_per_rank = plan.rules.cpus_per_rank as u32;
        for (host, &at) in placement.hosts.iter_mut().zip(&hosts) {
            let Some(Inventory { topology, .. }) = usage[at].inventory else {
                continue;
            };
            host.topology = topology.clone();
            host.host = self.hosts[at].0.host.clone();
            let (_, free) = self.free(at, &usage[at]);
            host.crowded |= host.ranks.len() as u64 * u64::from(cpus_per_rank) > free.into();
            if host.crowded && !plan.rules.overload {
                let listed = self.cpus(topology).iter().flat_map(CpuSet::iter).collect();
                let cpus = self.rules.cpu_list.is_some().then_some(listed);
                for &rank in &host.ranks {
                    let binding = Arc::make_mut(&mut placement.ranks[rank as usize].binding);
                    (binding.cpus, binding.memory) = (cpus.clone(), None);
                }
            }
        }

        if let Some(host) = placement.hosts.iter().find(|host| host.crowded) {
            let name = &host.host.name;
            placement.notes.push(format!(
                "spawned ranks on {name} share CPUs with others, so they yield the CPU while they wait"
            ));
        }
        Ok(SpawnOutcome::Placed {
            placement,
            hosts,
            cpus_per_rank,
        })
    }

    /// Returns a host without the CPUs that its ranks have to themselves, unless none would be
    /// left. A rank that is bound more widely keeps the first CPUs of its binding, and shares the
    /// rest.
    fn free_inventory(&self, inventory: &Inventory, usage: &HostUsage) -> Result<Inventory> {
        let Inventory { topology, gpus } = inventory;
        let all = self.cpus(topology);
        let mut free = all.clone();
        let mut ranks = usage.ranks.clone();
        ranks.sort_by_key(|(binding, _)| binding.cpus.as_ref().map_or(usize::MAX, CpuSet::len));
        for (binding, mut count) in ranks {
            free.retain(|cpu| {
                let is_its = |own: &CpuSet| cpu.iter().any(|thread| own.contains(thread));
                let taken = count > 0 && binding.cpus.as_ref().is_none_or(is_its);
                count -= u32::from(taken);
                !taken
            });
        }
        let left = if free.is_empty() { all } else { free };
        let narrow = topology.restrict(&left.iter().flat_map(CpuSet::iter).collect());
        Ok(Inventory::new(narrow?.into(), gpus.clone()))
    }
}

fn requested_ranks(request: &Request) -> u32 {
    let counts = request.programs.iter().map(|it| it.count.unwrap_or(1));
    counts.fold(0, u32::saturating_add)
}

fn names_hosts(request: &Request) -> bool {
    let mut programs = request.programs.iter();
    programs.any(|program| !program.hosts.is_empty() || !program.hostfile.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Hardware, Program};

    /// Starts one rank as `change` asks, on hosts of four cores, and spawns each job in turn.
    fn spawns(hosts: &str, change: fn(&mut Request), jobs: &[(u32, &str)]) -> Vec<String> {
        let model = Hardware::load("package:1 core:4 pu:1")
            .unwrap()
            .inventory()
            .unwrap();
        let mut request = Request {
            programs: vec![Program::with_count(1)],
            hosts: hosts.parse().unwrap(),
            ..Request::default()
        };
        change(&mut request);
        let plan = request.plan().unwrap();
        let first = plan.place(&plan.all_like(&model)).unwrap();
        let mut all_hosts = SpawnHosts::new(&request, &request.plan_on_all_hosts().unwrap());
        let mut running = vec![(0, first.ranks[0].binding.clone())];
        let mut asked = vec![0];
        let mut spawn = |&(count, host): &(u32, &str)| loop {
            let mut request = all_hosts.request();
            request.programs.push(Program::with_count(count));
            if !host.is_empty() {
                request.programs[0].hosts = host.parse().unwrap();
                all_hosts.add_hosts(&request.programs[0].hosts).unwrap();
            }
            let usage = |at| HostUsage {
                inventory: asked.contains(&at).then_some(&model),
                ranks: running
                    .iter()
                    .filter(|(host, _)| *host == at)
                    .map(|(_, binding)| (&**binding, 1))
                    .collect(),
            };
            match all_hosts
                .place(
                    &request,
                    &(0..all_hosts.hosts().len()).map(usage).collect::<Vec<_>>(),
                )
                .unwrap()
            {
                SpawnOutcome::NeedsInventories(hosts) => asked.extend(hosts),
                SpawnOutcome::Full(error) => return error.to_string(),
                SpawnOutcome::Placed {
                    placement, hosts, ..
                } => {
                    let describe = |rank: &crate::Rank| {
                        running.push((hosts[rank.host as usize], rank.binding.clone()));
                        let cpus = rank
                            .binding
                            .cpus
                            .as_ref()
                            .map_or("*".into(), ToString::to_string);
                        format!("{}:{cpus}", placement.hosts[rank.host as usize].host.name)
                    };
                    return placement
                        .ranks
                        .iter()
                        .map(describe)
                        .collect::<Vec<_>>()
                        .join(" ");
                }
            }
        };
        jobs.iter().map(&mut spawn).collect()
    }

    #[test]
    fn spawned_ranks_take_free_slots_and_free_cores() {
        assert_eq!(
            spawns(
                "a:3,b:2",
                |_| {},
                &[(1, ""), (2, ""), (2, ""), (1, "b"), (2, "c")]
            ),
            [
                "a:1-3",
                "a:2-3 b:0-3",
                "the spawn needs room for 2 ranks, but the job has 1 free slot in all; \
                 start it with more slots, or with --oversubscribe",
                "b:1-3",
                "c:0-1 c:2-3"
            ]
        );
        let on_cores = |request: &mut Request| request.bind_to = "core".parse().ok();
        assert_eq!(
            spawns("a:4", on_cores, &[(2, ""), (1, "")]),
            ["a:1 a:2", "a:3"]
        );
        let listed = |request: &mut Request| request.cpu_list = "1-2".parse().ok();
        assert_eq!(spawns("a:4", listed, &[(1, ""), (1, "")]), ["a:2", "a:1-2"]);
    }

    #[test]
    fn slots_that_are_no_limit_are_exceeded_as_little_as_may_be() {
        assert_eq!(
            spawns("a,b", |_| {}, &[(1, ""), (6, ""), (2, "")]),
            ["b:0-3", "a:1 a:2 a:3 b:1 b:2 b:3", "a:* b:*"]
        );
        let lifted = |request: &mut Request| request.oversubscribe = Some(true);
        assert_eq!(
            spawns("a:1,b:1", lifted, &[(5, "a")]),
            ["a:* a:* a:* a:* a:*"]
        );
        let hydra = |request: &mut Request| request.dialect = Dialect::Hydra;
        assert_eq!(
            spawns("a:1,b:1", hydra, &[(1, ""), (2, "")]),
            ["b:*", "a:* a:*"]
        );
    }
}
