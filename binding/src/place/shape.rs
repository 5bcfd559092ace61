//! A topology as one set of rules sees it. Equal hosts share one shape.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use super::devices;
use crate::plan::rules::{Bind, Rules};
use crate::policy::Target;
use crate::text::counted;
use crate::topology::{Attachment, Span};
use crate::{Dialect, Error, Host, Inventory, Level, Result, Topology};

/// Something that processes are mapped to: an object, a group of GPUs, or the whole host.
#[derive(Debug)]
pub(super) struct Region {
    /// Its threads, in order and disjoint.
    pub(super) spans: Vec<Span>,
    /// The same, as logical CPU numbers.
    pub(super) cpus: Vec<Range<usize>>,
}

#[derive(Debug)]
pub(super) struct Shape {
    pub(super) topology: Arc<Topology>,
    /// Whether the job may use each CPU.
    pub(super) allowed: Vec<bool>,
    pub(super) allowed_count: usize,
    /// The logical CPU numbers of each package.
    pub(super) packages: Vec<Range<usize>>,
    /// What the mapping cycles over. There is at least one.
    pub(super) regions: Vec<Region>,
    /// Where each granted GPU sits.
    pub(super) gpus: Vec<Attachment>,
}

/// The distinct shapes, and which one each host has.
pub(super) fn shapes(
    rules: &Rules,
    hosts: &[Host],
    inventories: &[Inventory],
) -> Result<(Vec<Shape>, Vec<u32>)> {
    let mut by_address = HashMap::new();
    let mut by_value: HashMap<&Topology, usize> = HashMap::new();
    let mut known = HashMap::new();
    let (mut shapes, mut positions) = (Vec::new(), Vec::with_capacity(hosts.len()));
    for (host, inventory) in hosts.iter().zip(inventories) {
        let topology = &inventory.topology;
        let kind = *by_address.entry(Arc::as_ptr(topology)).or_insert_with(|| {
            let next = by_value.len();
            *by_value.entry(topology).or_insert(next)
        });
        let gpus = match rules.uses_gpus() {
            true => devices::granted_gpus(&host.name, inventory)?,
            false => Vec::new(),
        };
        let position = *known.entry((kind, gpus.clone())).or_insert(shapes.len());
        if position == shapes.len() {
            shapes.push(Shape::new(rules, &host.name, topology, gpus)?);
        }
        positions.push(position as u32);
    }
    Ok((shapes, positions))
}

/// The span from the first of some objects to the last.
pub(super) fn hull(objects: &[Span]) -> Option<Span> {
    let (start, end) = (objects.first()?.start, objects.last()?.end);
    Some(Span { start, end })
}

/// Sorts spans, and joins those that touch.
pub(super) fn join(spans: &mut Vec<Span>) {
    spans.sort_unstable();
    spans.dedup_by(|next, kept| {
        let touches = next.start <= kept.end;
        if touches {
            kept.end = kept.end.max(next.end);
        }
        touches
    });
}

impl Shape {
    fn new(
        rules: &Rules,
        host: &str,
        topology: &Arc<Topology>,
        gpus: Vec<Attachment>,
    ) -> Result<Self> {
        check_levels(rules, host, topology)?;
        let cpus = topology.count(rules.cpu);
        let mut allowed = vec![rules.cpu_list.is_none(); cpus];
        for &cpu in rules.cpu_list.iter().flat_map(|list| &list.0) {
            *allowed.get_mut(cpu as usize).ok_or_else(|| {
                let noun = rules.cpu.noun();
                Error::unmet(
                    format!("the list of CPUs names {noun} {cpu}"),
                    format!("the job has only {} on {host}", counted(cpus, noun)),
                    format!("list numbers from 0 to {}", cpus - 1),
                )
            })? = true;
        }
        let region = |mut spans: Vec<Span>| {
            join(&mut spans);
            let cpus = spans
                .iter()
                .map(|&span| topology.within(rules.cpu, span))
                .collect();
            Region { spans, cpus }
        };
        let mut regions: Vec<Region> = match rules.target {
            Target::Object(level) if !rules.hydra_order => {
                let groups = topology.objects(level).chunks(rules.group);
                groups.map(|group| region(group.to_vec())).collect()
            }
            Target::Gpu => {
                let groups = gpus.chunks_exact(rules.gpus_per_rank.unwrap_or(1));
                let near = |gpu: &Attachment| gpu.near;
                groups
                    .map(|group| region(group.iter().map(near).collect()))
                    .collect()
            }
            _ => vec![region(vec![topology.whole()])],
        };
        if rules.target != Target::Gpu {
            regions.retain(|region| {
                region
                    .cpus
                    .iter()
                    .cloned()
                    .flatten()
                    .any(|cpu| allowed[cpu])
            });
        }
        if regions.is_empty() && rules.target == Target::Gpu {
            return Err(devices::too_few_gpus(
                host,
                1,
                rules.gpus_per_rank.unwrap_or(1),
                gpus.len(),
            ));
        }
        if regions.is_empty() {
            let found = format!("none of the listed CPUs of {host} lies in one");
            return Err(Error::unmet("--map-by names a cache", found, "map by core"));
        }
        let packages = topology.objects(Level::Package).iter();
        Ok(Self {
            packages: packages
                .map(|&span| topology.within(rules.cpu, span))
                .collect(),
            topology: Arc::clone(topology),
            allowed_count: allowed.iter().filter(|&&allowed| allowed).count(),
            allowed,
            regions,
            gpus,
        })
    }

    /// The runs of CPUs that one process's CPUs may be taken from, within a region.
    pub(super) fn pots<'a>(
        &'a self,
        rules: &Rules,
        region: &'a Region,
    ) -> impl Iterator<Item = &'a [Range<usize>]> + use<'a> {
        let whole_host = !matches!(rules.target, Target::Object(_) | Target::Gpu);
        match whole_host && rules.cpus_per_rank > 1 && !rules.cross_packages {
            true => self.packages.chunks(1),
            false => region.cpus.chunks(region.cpus.len()),
        }
    }

    /// How many CPUs each of a host's pots holds.
    pub(super) fn pot_sizes<'a>(&'a self, rules: &'a Rules) -> impl Iterator<Item = usize> + 'a {
        let pots = self
            .regions
            .iter()
            .flat_map(|region| self.pots(rules, region));
        pots.map(|pot| {
            pot.iter()
                .cloned()
                .flatten()
                .filter(|&cpu| self.allowed[cpu])
                .count()
        })
    }
}

/// Refuses objects that the host lacks, and as PRRTE, a binding wider than the mapping.
fn check_levels(rules: &Rules, host: &str, topology: &Topology) -> Result<()> {
    if let (Dialect::Prrte, Target::Object(mapped), Bind::Object(bound)) =
        (rules.dialect, rules.target, &rules.bind)
        && bound.level > mapped
        && (bound.level != Level::Core || topology.count(mapped) > topology.count(Level::Core))
    {
        let (mapped, bound) = (mapped.word(), bound.level.word());
        return Err(Error::Invalid(format!(
            "--bind-to {bound} is wider than --map-by {mapped}, which PRRTE refuses; \
             write --map-by {bound}"
        )));
    }
    let mapped = match rules.target {
        Target::Object(level) => Some(("--map-by", level)),
        _ => None,
    };
    let bound = match rules.bind {
        Bind::Object(grain) | Bind::Hydra { bind: grain, .. } if rules.bind_named => {
            Some(("--bind-to", grain.level))
        }
        _ => None,
    };
    match bound
        .into_iter()
        .chain(mapped)
        .find(|&(_, level)| topology.count(level) == 0)
    {
        Some((option, level)) => Err(Error::unmet(
            format!("{option} {} was asked for", level.word()),
            format!("{host} has no {}", level.noun()),
            format!("use {option} numa or core"),
        )),
        None => Ok(()),
    }
}
