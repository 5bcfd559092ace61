//! Places a plan's ranks: map each program, settle the bindings, number the ranks.
//!
//! Until [`finish`], everything is in logical positions, so equal hosts share all the work.

mod devices;
mod finish;
mod map;
mod rank;
mod script;
mod seats;
mod shape;
mod share;
mod shortage;

use std::collections::HashMap;

use self::map::Mapper;
use self::seats::{Occupancy, Seat, Seats};
use self::shape::Shape;
use crate::plan::rules::{Bind, Rules};
use crate::plan::tasks::Member;
use crate::policy::Target;
use crate::text::counted;
use crate::topology::Span;
use crate::{Dialect, Error, Inventory, Placement, Plan, Result};

/// A process that has a place but no rank yet.
#[derive(Clone, Copy, Debug)]
struct Process {
    host: u32,
    /// A position in its host's [`Shape::regions`].
    region: u32,
    seat: Seat,
}

/// A pool's slots on one host.
#[derive(Clone, Debug, Default)]
struct Berth {
    host: u32,
    slots: u32,
    may_exceed: bool,
    /// By all programs of the pool.
    used: u32,
    /// By the program being mapped.
    taken: u32,
    next_region: usize,
}

/// One attempt at a placement.
struct Work<'a> {
    plan: &'a Plan,
    rules: &'a Rules,
    shapes: &'a [Shape],
    shape_of: &'a [u32],
    hosts: Vec<Occupancy>,
    seats: Seats,
    processes: Vec<Process>,
    /// For each pool, the host that takes the next rank beyond the slots.
    next_overflow: Vec<usize>,
    /// For each pool, the first berth that may have room left.
    first_open: Vec<usize>,
}

pub(crate) fn place(plan: &Plan, inventories: &[Inventory]) -> Result<Placement> {
    let under = |rules: &Rules| match (attempt(plan, rules, inventories), rules.relaxed()) {
        // Once ranks may cross packages, a package's size is not what stands in the way.
        (Err(_), Some(relaxed)) if relaxed.cross_packages != rules.cross_packages => {
            attempt(plan, &relaxed, inventories)
        }
        (Err(refusal), Some(relaxed)) => attempt(plan, &relaxed, inventories).map_err(|_| refusal),
        (outcome, _) => outcome,
    };
    let Some(pair) = plan.rules.for_pair() else {
        return under(&plan.rules);
    };
    // Without a count, only placing the job tells whether it is a pair.
    match plan
        .job
        .tasks
        .iter()
        .map(|task| task.count)
        .sum::<Option<u32>>()
    {
        Some(..=2) => under(&pair),
        Some(_) => under(&plan.rules),
        // PRRTE chooses the binding before it has read the sequence.
        None if plan.rules.target == Target::Sequence => under(&pair),
        None => match under(&plan.rules)? {
            placement if placement.ranks.len() > 2 => Ok(placement),
            _ => under(&pair),
        },
    }
}

fn attempt(plan: &Plan, rules: &Rules, inventories: &[Inventory]) -> Result<Placement> {
    let (shapes, shape_of) = shape::shapes(rules, plan.hosts(), inventories)?;
    let mut work = Work {
        plan,
        rules,
        shapes: &shapes,
        shape_of: &shape_of,
        hosts: vec![Occupancy::default(); shape_of.len()],
        seats: Seats::new(),
        processes: Vec::new(),
        first_open: vec![0; plan.job.pools.len()],
        next_overflow: vec![0; plan.job.pools.len()],
    };
    let berths = |pool: &Vec<Member>| pool.iter().map(|member| work.berth(member)).collect();
    let mut pools: Vec<Vec<Berth>> = plan.job.pools.iter().map(berths).collect();
    let mut ends = Vec::with_capacity(plan.job.tasks.len());
    for task in &plan.job.tasks {
        Mapper::run(&mut work, &mut pools[task.pool], task)?;
        ends.push(work.processes.len());
    }
    work.bind_by_position()?;
    work.unbind_crowded_hosts(&pools)?;

    let mut processes = std::mem::take(&mut work.processes);
    for (&start, &end) in [0].iter().chain(&ends).zip(&ends) {
        rank::order(&work, &mut processes[start..end]);
    }
    work.processes = processes;
    work.finish(inventories, &pools, &ends)
}

impl<'a> Work<'a> {
    fn shape(&self, host: u32) -> &'a Shape {
        &self.shapes[self.shape_of[host as usize] as usize]
    }

    fn berth(&self, member: &Member) -> Berth {
        let (rules, shape) = (self.rules, self.shape(member.site));
        let slots = match rules.target {
            Target::Gpu if !member.slots.stated && member.slots.per_cpu > 0 => {
                shape.regions.len() as u32
            }
            _ => member.slots.on(shape.topology.count(rules.slot)),
        };
        Berth {
            host: member.site,
            slots,
            may_exceed: rules.may_exceed(member.slots.stated),
            ..Berth::default()
        }
    }

    /// Each host's slots over all pools.
    fn host_slots(&self, pools: &[Vec<Berth>]) -> Vec<u32> {
        let mut slots = vec![0_u32; self.hosts.len()];
        for berth in pools.iter().flatten() {
            let ceiling = self.plan.job.sites[berth.host as usize].ceiling;
            let sum = &mut slots[berth.host as usize];
            *sum = sum
                .saturating_add(berth.slots)
                .min(ceiling.unwrap_or(u32::MAX));
        }
        slots
    }

    fn is_crowded(&self, host: u32) -> bool {
        let occupancy = &self.hosts[host as usize];
        // Ranks that a rankfile gives the same package each still have CPUs enough.
        let overloaded = occupancy.overloaded && self.rules.bind != Bind::Rankfile;
        overloaded || occupancy.ranks as usize > self.shape(host).allowed_count
    }

    /// Applies the bindings that need only a process's position among those of its host.
    fn bind_by_position(&mut self) -> Result<()> {
        let rules = self.rules;
        if !matches!(
            rules.bind,
            Bind::Share | Bind::Hydra { .. } | Bind::KernelOrder | Bind::User(_)
        ) {
            return Ok(());
        }
        let mut tables = Vec::new();
        let mut known = HashMap::new();
        let mut table_of = Vec::with_capacity(self.hosts.len());
        for host in 0..self.hosts.len() {
            let key = (self.shape_of[host], self.hosts[host].ranks);
            let table = *known.entry(key).or_insert(tables.len());
            if table == tables.len() {
                tables.push(self.seats_by_position(host as u32)?);
            }
            table_of.push((table, 0));
        }
        for process in &mut self.processes {
            let (table, position) = &mut table_of[process.host as usize];
            process.seat = tables[*table][*position % tables[*table].len()];
            *position += 1;
        }
        Ok(())
    }

    /// The seats that a host's processes take in turn.
    fn seats_by_position(&mut self, host: u32) -> Result<Vec<Seat>> {
        let (topology, ranks) = (
            &self.shape(host).topology,
            self.hosts[host as usize].ranks as usize,
        );
        let thread = |at: u32| Span {
            start: at,
            end: at + 1,
        };
        let mut positions: Vec<(u32, u32)> = topology.threads(topology.whole()).zip(0..).collect();
        positions.sort_unstable();
        let all: Vec<Vec<Span>> = match &self.rules.bind {
            Bind::Share if ranks > 0 && !self.is_crowded(host) => {
                let shares = share::shares(topology, self.rules.cpu, ranks);
                shares.into_iter().map(|share| vec![share]).collect()
            }
            &Bind::Hydra { map, bind } => (0..ranks)
                .map(|at| share::hydra_seat(topology, map, bind, at))
                .collect(),
            Bind::KernelOrder => positions.iter().map(|&(_, at)| vec![thread(at)]).collect(),
            Bind::User(sets) => {
                let find = |cpu: u32| match positions.binary_search_by_key(&cpu, |&(cpu, _)| cpu) {
                    Ok(found) => Ok(thread(positions[found].1)),
                    Err(_) => Err(Error::unmet(
                        format!("--bind-to user: names CPU {cpu}"),
                        format!(
                            "on {} the job may use only {}",
                            self.plan.hosts()[host as usize].name,
                            topology.cpus()
                        ),
                        "name some of those",
                    )),
                };
                let mut seats: Vec<Vec<Span>> = sets
                    .iter()
                    .take(ranks)
                    .map(|set| set.iter().map(find).collect())
                    .collect::<Result<_>>()?;
                // Hydra leaves the ranks beyond its list unbound.
                seats.resize(ranks, Vec::new());
                seats
            }
            _ => vec![Vec::new()],
        };
        Ok(all.into_iter().map(|spans| self.seats.of(spans)).collect())
    }

    /// Drops a binding that nobody asked for from the hosts that are overloaded or oversubscribed.
    fn unbind_crowded_hosts(&mut self, pools: &[Vec<Berth>]) -> Result<()> {
        let rules = self.rules;
        if !matches!(rules.bind, Bind::Object(_) | Bind::Rankfile) {
            return Ok(());
        }
        let by_object = rules.bind != Bind::Rankfile;
        if rules.bind_named || rules.overload_named() {
            return match self.hosts.iter().position(|host| host.overloaded) {
                Some(host) if by_object && rules.dialect == Dialect::Ompi4 && !rules.overload => {
                    Err(self.overload(host))
                }
                _ => Ok(()),
            };
        }
        let oversubscribe = rules.oversubscribe == Some(true);
        let hosts = self.hosts.iter().zip(self.host_slots(pools));
        let unbound: Vec<bool> = hosts
            .map(|(host, slots)| {
                (by_object && host.overloaded) || (oversubscribe && host.ranks > slots)
            })
            .collect();
        let affected = self
            .processes
            .iter_mut()
            .filter(|process| unbound[process.host as usize]);
        affected.for_each(|process| process.seat = Seat::UNBOUND);
        Ok(())
    }

    fn overload(&self, host: usize) -> Error {
        let (rules, name) = (self.rules, &self.plan.hosts()[host].name);
        let (ranks, cpu) = (
            counted(self.hosts[host].ranks, "bound rank"),
            rules.cpu.noun(),
        );
        let cpus = counted(self.shape(host as u32).allowed_count, cpu);
        Error::unmet(
            format!(
                "{name} is to run {ranks} of {} each",
                counted(rules.cpus_per_rank, cpu)
            ),
            format!("some would share one of its {cpus}"),
            shortage::cpu_remedy(rules),
        )
    }
}
