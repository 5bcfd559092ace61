//! Turns ranked processes into a [`Placement`], in the kernel's numbers.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::bind::MaskId;
use super::devices::{self, Notes, RankLocation, Variables};
use super::{MapState, Process, SlotUsage};
use crate::plan::policy_rules::Bind;
use crate::text::counted;
use crate::topology::Span;
use crate::{
    Binding, CpuSet, Error, Inventory, Level, MemoryBinding, MemoryMode, PlacedHost, Placement,
    Rank, Result,
};

/// What a binding follows from: the host's layout, the mask, and the list of memory nodes.
type BindingKey = (u32, MaskId, usize);

impl MapState<'_> {
    /// Builds the result. `ends` holds the number of processes up to and including each program.
    pub(super) fn build_placement(
        &self,
        inventories: &[Inventory],
        host_sets: &[Vec<SlotUsage>],
        ends: &[usize],
    ) -> Result<Placement> {
        let mut hosts = self.placed_hosts(host_sets);
        let mut ranks = Vec::with_capacity(self.processes.len());
        let mut bindings = FxHashMap::default();
        let mut app = 0;
        for (rank, process) in self.processes.iter().enumerate() {
            app += usize::from(rank == ends[app]);
            let neighbours = &mut hosts[process.host as usize].ranks;
            let (app, host, local_rank) = (app as u32, process.host, neighbours.len() as u32);
            let binding = Arc::clone(match bindings.entry(self.key(process, local_rank)) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => new.insert(self.binding(process, local_rank)?.into()),
            });
            ranks.push(Rank {
                app,
                host,
                local_rank,
                binding,
            });
            neighbours.push(rank as u32);
        }

        let first = &self.layouts[0].topology;
        let idle = self.plan.idle_slots.on(first.count(self.rules.slot));
        let slots = (hosts.iter()).fold(idle, |sum, host| sum.saturating_add(host.slots));
        let mut placement = Placement {
            total_slots: slots.max(ranks.len() as u32),
            notes: self.plan.notes.clone(),
            hosts,
            ranks,
        };
        self.add_notes(&mut placement);
        if self.plan.needs_devices() {
            self.add_devices(inventories, &mut placement)?;
        }
        Ok(placement)
    }

    fn placed_hosts(&self, host_sets: &[Vec<SlotUsage>]) -> Vec<PlacedHost> {
        let slots = self.slots_per_host(host_sets);
        let hosts = self.plan.hosts().iter().zip(&self.hosts).zip(0..);
        hosts
            .map(|((host, occupancy), at)| PlacedHost {
                host: host.clone(),
                topology: Arc::clone(&self.layout(at).topology),
                ranks: Vec::with_capacity(occupancy.ranks as usize),
                slots: slots[at as usize],
                crowded: self.is_crowded(at),
            })
            .collect()
    }

    fn key(&self, process: &Process, local_rank: u32) -> BindingKey {
        let layout = self.layout_of[process.host as usize];
        (layout, process.mask, self.memory_list(local_rank))
    }

    /// Returns which of the memory policy's lists of nodes a rank takes.
    fn memory_list(&self, local_rank: u32) -> usize {
        let lists = self.rules.memory.as_ref().map_or(0, |it| it.nodes.len());
        local_rank as usize % lists.max(1)
    }

    fn binding(&self, &Process { host, mask, .. }: &Process, local_rank: u32) -> Result<Binding> {
        let layout = self.layout(host);
        let topology = &layout.topology;
        let whole = [topology.whole()];
        // A list of CPUs to use or to leave free confines even the ranks that are otherwise unbound.
        let is_confined = self.rules.cpu_list.is_some() || !self.rules.excluded_cpus.is_empty();
        let is_usable = |&span: &Span| layout.allowed_in(self.rules, span).next().is_some();
        let spans = match self.masks.spans(mask) {
            spans if is_confined && !spans.iter().any(is_usable) => &whole,
            spans => spans,
        };
        let units = topology.objects(self.rules.cpu);
        let mut usable = Vec::new();
        for &span in spans {
            usable.extend(layout.allowed_in(self.rules, span).map(|cpu| Span {
                start: units[cpu].start.max(span.start),
                end: units[cpu].end.min(span.end),
            }));
        }
        let cpus = CpuSet::from_iter(usable.iter().flat_map(|&span| topology.threads(span)));
        Ok(Binding {
            memory: self.memory(host, local_rank, &usable)?,
            cpus: Some(cpus).filter(|cpus| !cpus.is_empty()),
            variables: Vec::new(),
        })
    }

    fn memory(&self, host: u32, local_rank: u32, spans: &[Span]) -> Result<Option<MemoryBinding>> {
        let policy = self.rules.memory.as_ref();
        let Some((mode, named)) = policy.and_then(|it| Some((it.mode?, &it.nodes))) else {
            return Ok(None);
        };
        let layout = self.layout(host);
        let parts = &layout.topology.0;
        let numbers = |&span: &Span| &parts.numa_numbers[layout.topology.within(Level::Numa, span)];
        let own = spans.iter().flat_map(numbers).copied();
        let mut nodes: Vec<u32> = match (named.get(self.memory_list(local_rank)), mode) {
            (Some(nodes), _) => nodes.clone(),
            (None, MemoryMode::Interleave) => parts.numa_numbers.clone(),
            (None, MemoryMode::Preferred) => own.take(1).collect(),
            (None, MemoryMode::Bind) => own.collect(),
        };
        nodes.sort_unstable();
        nodes.dedup();
        if let Some(node) = nodes.iter().find(|node| !parts.memory_nodes.contains(node)) {
            let name = self.host_name(host);
            let known: CpuSet = parts.memory_nodes.iter().copied().collect();
            return Err(Error::unmet(
                format!("the memory policy names NUMA node {node}"),
                format!("on {name} the job may use only {known}"),
                "name one of those",
            ));
        }
        Ok((!nodes.is_empty()).then_some(MemoryBinding { mode, nodes }))
    }

    fn add_notes(&self, placement: &mut Placement) {
        let rules = self.rules;
        let mut crowded = (0..).zip(&placement.hosts).filter(|(_, host)| host.crowded);
        // For a spawned job this note would count only the CPUs that were left.
        let is_wanted = !rules.overload_named() && !self.plan.is_spawned;
        if let Some((at, host)) = crowded.next().filter(|_| is_wanted) {
            let (name, ranks) = (&host.host.name, counted(host.ranks.len(), "rank"));
            let cpus = counted(self.layout(at).allowed_count, rules.cpu.noun());
            let others = match crowded.count() {
                0 => String::new(),
                count => format!(" (likewise on {})", counted(count, "other host")),
            };
            let first = &placement.ranks[host.ranks[0] as usize];
            placement.notes.push(match first.binding.cpus {
                None => format!("{name} has {ranks} on {cpus}, so they run unbound and yield the CPU while they wait{others}"),
                Some(_) => format!("ranks on {name} share CPUs, so they yield the CPU while they wait{others}"),
            });
        }
        let wants_memory = rules.memory.as_ref().is_some_and(|it| it.mode.is_some());
        let lacks_memory = |rank: &Rank| rank.binding.memory.is_none();
        if wants_memory && placement.ranks.iter().any(lacks_memory) {
            let note = "unbound ranks have no NUMA node of their own, so their memory is not bound";
            placement.notes.push(note.into());
        }
        let is_unbound = |rank: &Rank| rank.binding.cpus.is_none();
        if rules.bind == Bind::Rankfile && placement.ranks.iter().any(is_unbound) {
            placement.notes.push(format!(
                "a rankfile's rank runs unbound if its line has no slot=, or if its host is \
                 oversubscribed and --{}bind-to is not given",
                rules.option_prefix
            ));
        }
    }

    fn add_devices(&self, inventories: &[Inventory], placement: &mut Placement) -> Result<()> {
        let mut notes = Notes::new();
        let mut bindings: FxHashMap<(BindingKey, Variables), Arc<Binding>> = FxHashMap::default();
        for (at, host) in (0..).zip(&placement.hosts) {
            if host.ranks.is_empty() {
                continue;
            }
            let processes = || host.ranks.iter().map(|&rank| self.processes[rank as usize]);
            let mut shares = self
                .plan
                .shares
                .get(at as usize)
                .into_iter()
                .flat_map(|it| &**it);
            let locations = processes().map(|process| RankLocation {
                gpus: shares.next().map_or(&[], |share| &share.gpus),
                spans: self.masks.spans(process.mask),
                region: process.region as usize,
            });
            let (spec, inventory) = (&self.plan.job.specs[at as usize], &inventories[at as usize]);
            let locations: Vec<_> = locations.collect();
            let (rules, layout) = (self.rules, self.layout(at));
            let all = devices::variables(rules, layout, spec, inventory, &locations, &mut notes)?;
            for ((&rank, process), variables) in host.ranks.iter().zip(processes()).zip(all) {
                let rank = &mut placement.ranks[rank as usize];
                let key = (self.key(&process, rank.local_rank), variables);
                let binding = &mut rank.binding;
                let shared = bindings.entry(key).or_insert_with_key(|(_, variables)| {
                    let mut own = Binding::clone(binding);
                    own.variables.clone_from(variables);
                    Arc::new(own)
                });
                *binding = Arc::clone(shared);
            }
        }
        placement.notes.extend(notes.into_values());
        Ok(())
    }
}
