//! Maps ranks whose hosts a list names: `seq`, rankfiles and hydra's order.

use std::ops::Range;

use super::bind::MaskId;
use super::map::Mapper;
use crate::plan::policy_rules::Bind;
use crate::rankfile::{Field, Group, Rankfile};
use crate::text::counted;
use crate::topology::Span;
use crate::{Dialect, Error, Level, Result, Topology};

impl Mapper<'_, '_> {
    pub(super) fn map_by_list(&mut self, rank_hosts: &[u32]) -> Result<()> {
        let plan = self.state.plan;
        for at in rank_hosts.iter().map(|&at| at as usize) {
            if self.beyond_host_limit.is_some() {
                break;
            }
            if !self.has_slot(at, true) {
                return Err(self.too_few_slots(at, rank_hosts));
            }
            match &plan.rankfile {
                Some(rankfile) if self.rules.bind == Bind::Rankfile => {
                    let mask = self.mask_from(rankfile, at)?;
                    self.record(at, 0, mask);
                }
                _ if self.rules.hydra_order => self.record(at, 0, MaskId::UNBOUND),
                _ if self.place(at, true) => {}
                _ => return Err(self.too_few_cpus(at)),
            }
        }
        Ok(())
    }

    fn too_few_slots(&self, at: usize, rank_hosts: &[u32]) -> Error {
        let (name, ranks) = (self.host_name(at), self.ranks(at) as usize);
        let rest = &rank_hosts[(self.count - self.left) as usize..];
        let wanted = ranks + rest.iter().filter(|&&member| member as usize == at).count();
        Error::unmet(
            format!("{name} is to run {}", counted(wanted, "rank")),
            format!("it has only {}", counted(ranks, "slot")),
            match self.usages[at].may_exceed {
                true => "raise its max_slots",
                false => "give it more, or add --oversubscribe",
            },
        )
    }

    /// Claims the CPUs on the next rank's line.
    fn mask_from(&mut self, rankfile: &Rankfile, at: usize) -> Result<MaskId> {
        let (rules, layout, host) = (self.rules, self.layout(at), self.usages[at].host as usize);
        let rank = self.state.processes.len();
        let line = &rankfile.lines[rank];
        let (name, prefix) = (self.host_name(at), rules.option_prefix);
        let refuse = |message| rankfile.error(line, Field::Slot, message);
        let mut runs = Vec::new();
        for group in &rankfile.slots[line.slot as usize] {
            runs.extend(resolve(group, &layout.topology, rules.cpu, name, refuse)?);
        }
        // Open MPI 4 lets a rankfile's ranks share CPUs, and the meaning is plain.
        let may_share =
            rules.overload || (rules.dialect != Dialect::Prrte && !rules.refuses_overload());
        if let Some(cpu) = self.state.hosts[host].claim_exactly(layout, &runs)
            && !may_share
        {
            return Err(refuse(format!(
                "rank {rank} would share {} {cpu} of {name} with an earlier rank; \
                 choose others, or add --{prefix}bind-to core:overload-allowed",
                rules.cpu.noun(),
            )));
        }
        let cpus = layout.topology.objects(rules.cpu);
        let spans = runs.into_iter().filter_map(|run| Span::across(&cpus[run]));
        Ok(self.state.masks.of(spans))
    }
}

/// Returns a group's logical CPU numbers, or has `refuse` say which of them does not exist.
fn resolve(
    group: &Group,
    topology: &Topology,
    cpu: Level,
    host: &str,
    refuse: impl Fn(String) -> Error,
) -> Result<Vec<Range<usize>>> {
    let missing = |level: Level, number: u32, package: Option<u32>, count: usize| {
        let (noun, all, last) = (level.noun(), counted(count, level.noun()), count - 1);
        let package = package.map_or(String::new(), |number| format!("in package {number} "));
        refuse(format!(
            "there is no {noun} {number} {package}on {host}, where the job has {all}; use 0 to {last}"
        ))
    };
    let pick = |all: Range<usize>, package| match group.cpus.clone().map(|it| it.into_inner()) {
        None => Ok(all),
        Some((_, last)) if last as usize >= all.len() => {
            Err(missing(cpu, last, package, all.len()))
        }
        Some((first, last)) => Ok(all.start + first as usize..all.start + last as usize + 1),
    };
    let packages = topology.objects(Level::Package);
    let in_package = |number: u32| match packages.get(number as usize) {
        Some(&package) => pick(topology.within(cpu, package), Some(number)),
        None => Err(missing(Level::Package, number, None, packages.len())),
    };
    match group.packages.clone() {
        Some(numbers) => numbers.map(in_package).collect(),
        None => Ok(vec![pick(0..topology.count(cpu), None)?]),
    }
}
