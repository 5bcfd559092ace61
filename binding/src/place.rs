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

use self::map::Mapper;
use self::seats::{Occupancy, Seat, Seats};
use self::shape::Shape;
use crate::plan::rules::{Bind, Rules};
use crate::plan::tasks::Member;
use crate::policy::Target;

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

impl Plan {
    /// Places the job, given the inventory of each of [`hosts`](Self::hosts).
    pub fn place(&self, inventories: &[Inventory]) -> Result<Placement> {
        if inventories.len() != self.hosts().len() {
            let (given, hosts) = (inventories.len(), self.hosts().len());
            let message = format!("{given} inventories were given for {hosts} hosts");
            return Err(Error::Invalid(message));
        }
        place(self, inventories)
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
    let Some(pair) = plan.rules.for_pair() else {
        return under(&plan.rules);
    };
    // Without a count, only placing the job tells whether it is a pair.
    match plan.job.rank_count() {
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

    fn host_name(&self, host: u32) -> &'a str {
        &self.plan.hosts()[host as usize].name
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
            *sum = (sum.saturating_add(berth.slots)).min(ceiling.unwrap_or(u32::MAX));
        }
        slots
    }

    fn is_crowded(&self, host: u32) -> bool {
        let occupancy = &self.hosts[host as usize];
        // Ranks that a rankfile gives the same package each still have CPUs enough.
        let overloaded = occupancy.overloaded && self.rules.bind != Bind::Rankfile;
        overloaded || occupancy.ranks as usize > self.shape(host).allowed_count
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
                    Err(self.overload(host as u32))
                }
                _ => Ok(()),
            };
        }
        let oversubscribe = rules.oversubscribes();
        let hosts = self.hosts.iter().zip(self.host_slots(pools));
        let unbound: Vec<bool> = hosts
            .map(|(host, slots)| {
                (by_object && host.overloaded) || (oversubscribe && host.ranks > slots)
            })
            .collect();
        for process in &mut self.processes {
            if unbound[process.host as usize] {
                process.seat = Seat::UNBOUND;
            }
        }
        Ok(())
    }
}
