//! Mappings in which a list names each rank's host: `seq`, rankfiles and hydra's order.

use std::ops::Range;

use super::map::Mapper;
use super::seats::Seat;
use super::shape::hull;
use crate::plan::rules::Bind;
use crate::rankfile::{Field, Group, Rankfile};
use crate::text::counted;
use crate::{Dialect, Error, Level, Result, Topology};

impl Mapper<'_, '_> {
    pub(super) fn follow_script(&mut self, script: &[u32]) -> Result<()> {
        let plan = self.work.plan;
        for at in script.iter().map(|&at| at as usize) {
            if self.beyond_host_limit.is_some() {
                break;
            }
            if !self.has_slot(at, true) {
                return Err(self.overfull(at, script));
            }
            match &plan.rankfile {
                Some(rankfile) if self.rules.bind == Bind::Rankfile => {
                    let seat = self.seat_from(rankfile, at)?;
                    self.record(at, 0, seat);
                }
                _ if self.rules.hydra_order => self.record(at, 0, Seat::UNBOUND),
                _ if self.place(at, true) => {}
                _ => return Err(self.cpu_shortage(at)),
            }
        }
        Ok(())
    }

    fn overfull(&self, at: usize, script: &[u32]) -> Error {
        let berth = &self.berths[at];
        let name = &self.work.plan.hosts()[berth.host as usize].name;
        let ranks = self.work.hosts[berth.host as usize].ranks as usize;
        let rest = &script[(self.count - self.left) as usize..];
        let wanted = ranks + rest.iter().filter(|&&member| member as usize == at).count();
        Error::unmet(
            format!("{name} is to run {}", counted(wanted, "rank")),
            format!("it has only {}", counted(ranks, "slot")),
            match berth.may_exceed {
                true => "raise its max_slots",
                false => "give it more, or add --oversubscribe",
            },
        )
    }

    /// Claims the CPUs on the next rank's line.
    fn seat_from(&mut self, rankfile: &Rankfile, at: usize) -> Result<Seat> {
        let (rules, shape, host) = (self.rules, self.shape(at), self.berths[at].host as usize);
        let rank = self.work.processes.len();
        let line = &rankfile.lines[rank];
        let name = &self.work.plan.hosts()[host].name;
        let refuse = |message| rankfile.error(line, Field::Slot, message);
        let mut runs = Vec::new();
        for group in &rankfile.slots[line.slot as usize] {
            resolve(group, &shape.topology, rules.cpu, name, &mut runs).map_err(refuse)?;
        }
        // Open MPI 4 lets a rankfile's ranks share CPUs, and the meaning is plain.
        let may_share =
            rules.overload || (rules.dialect != Dialect::Prrte && !rules.refuses_overload());
        if let Some(cpu) = self.work.hosts[host].claim_exactly(shape, &runs)
            && !may_share
        {
            return Err(refuse(format!(
                "rank {rank} would share {} {cpu} of {name} with an earlier rank; \
                 choose others, or add --bind-to core:overload-allowed",
                rules.cpu.noun(),
            )));
        }
        let cpus = shape.topology.objects(rules.cpu);
        Ok(self
            .work
            .seats
            .of(runs.into_iter().filter_map(|run| hull(&cpus[run]))))
    }
}

/// Adds a group's logical CPU numbers to `runs`, or says which of them does not exist.
fn resolve(
    group: &Group,
    topology: &Topology,
    cpu: Level,
    host: &str,
    runs: &mut Vec<Range<usize>>,
) -> std::result::Result<(), String> {
    let missing = |level: Level, number: u32, place: &str, count: usize| {
        let (noun, last) = (level.noun(), count - 1);
        format!(
            "there is no {noun} {number} {place}, where the job has {}; use 0 to {last}",
            counted(count, noun)
        )
    };
    let mut add = |all: Range<usize>, package: Option<u32>| {
        let Some(cpus) = &group.cpus else {
            runs.push(all);
            return Ok(());
        };
        if *cpus.end() as usize >= all.len() {
            let package = package
                .map(|number| format!("in package {number} "))
                .unwrap_or_default();
            return Err(missing(
                cpu,
                *cpus.end(),
                &format!("{package}on {host}"),
                all.len(),
            ));
        }
        runs.push(all.start + *cpus.start() as usize..all.start + *cpus.end() as usize + 1);
        Ok(())
    };
    let Some(numbers) = group.packages.clone() else {
        return add(0..topology.count(cpu), None);
    };
    let packages = topology.objects(Level::Package);
    for number in numbers {
        let Some(&package) = packages.get(number as usize) else {
            return Err(missing(
                Level::Package,
                number,
                &format!("on {host}"),
                packages.len(),
            ));
        };
        add(topology.within(cpu, package), Some(number))?;
    }
    Ok(())
}
