//! Deals one program's processes to hosts and to the regions within them.

use super::seats::Seat;
use super::shape::Shape;
use super::{Berth, Process, Work};
use crate::plan::rules::{Bind, Rules};
use crate::plan::tasks::{Task, beyond_limit};
use crate::policy::Target;
use crate::{Dialect, Error, Result, limits};

/// The mapping of one program.
pub(super) struct Mapper<'a, 'w> {
    pub(super) work: &'w mut Work<'a>,
    pub(super) rules: &'a Rules,
    pub(super) berths: &'w mut [Berth],
    /// The processes asked for.
    pub(super) count: u64,
    /// Those that have no place yet.
    pub(super) left: u64,
    /// Whether CPUs may be claimed again once all are taken.
    overload: bool,
    /// The host that has passed the limit on its ranks, which ends the mapping.
    pub(super) beyond_host_limit: Option<u32>,
    /// The berths that have taken a process of this program.
    visited: Vec<usize>,
}

impl<'a, 'w> Mapper<'a, 'w> {
    pub(super) fn run(work: &'w mut Work<'a>, berths: &'w mut [Berth], task: &Task) -> Result<()> {
        let rules = work.rules;
        let (count, left, overload) = (0, 0, rules.overload);
        let mut mapper = Self {
            work,
            rules,
            berths,
            count,
            left,
            overload,
            beyond_host_limit: None,
            visited: Vec::new(),
        };
        mapper.count = match task.count {
            _ if rules.is_scripted() => task.script.len() as u64,
            Some(count) => count.into(),
            None => mapper
                .all()
                .map(|at| mapper.natural_count(at))
                .sum::<u64>()
                .max(1),
        };
        mapper.left = mapper.count;
        let total = mapper.count + mapper.work.processes.len() as u64;
        if total > u64::from(limits::RANKS) {
            return Err(beyond_limit(total));
        }
        // A binding that nobody asked for must not steer ranks away from their slots.
        let by_object = matches!(rules.target, Target::Object(_));
        mapper.overload |= !rules.bind_named
            && !rules.refuses_overload()
            && (!by_object || (rules.per_object.is_none() && mapper.exceeds_slots(task.pool)));
        match rules.is_scripted() {
            true => mapper.follow_script(&task.script)?,
            false => mapper.deal(task.pool),
        }
        if let Some(host) = mapper.beyond_host_limit {
            let (name, limit) = (
                &mapper.work.plan.hosts()[host as usize].name,
                limits::HOST_RANKS,
            );
            return Err(Error::Invalid(format!(
                "{name} would run more than the limit of {limit} ranks on one host; lower -n, or add hosts"
            )));
        }
        if mapper.left > 0 {
            return Err(mapper.shortage());
        }
        if !rules.is_scripted() {
            mapper.prepare_for_next_program(task.pool);
        }
        Ok(())
    }

    /// Touches only the berths that this program used, since there may be thousands of both.
    fn prepare_for_next_program(&mut self, pool: usize) {
        for &at in &self.visited {
            self.berths[at].taken = 0;
            if self.rules.dialect != Dialect::Ompi4 {
                self.berths[at].next_region = 0;
            }
        }
        let first = self
            .open(pool)
            .find(|&at| self.has_room(at, self.is_patterned()));
        self.work.first_open[pool] = first.unwrap_or(self.berths.len());
    }

    /// A pattern says how many ranks a host gets, so its slots matter only as a limit.
    fn is_patterned(&self) -> bool {
        self.rules.per_object.or(self.rules.per_host).is_some()
    }

    /// The berths less the first ones, which earlier programs have filled.
    fn open(&self, pool: usize) -> std::ops::Range<usize> {
        self.work.first_open[pool]..self.berths.len()
    }

    pub(super) fn all(&self) -> std::ops::Range<usize> {
        0..self.berths.len()
    }

    pub(super) fn shape(&self, at: usize) -> &'a Shape {
        self.work.shape(self.berths[at].host)
    }

    fn exceeds_slots(&self, pool: usize) -> bool {
        // A berth that a pattern or its GPUs have closed may still have free slots.
        let open = self.open(pool);
        let mut room = 0;
        let suffices = open.clone().chain(0..open.start).any(|at| {
            room += u64::from(self.free_slots(at));
            room >= self.count
        });
        !suffices && self.berths.iter().any(|berth| berth.may_exceed)
    }

    /// How many ranks `ppr` or `-N` puts on a host.
    pub(super) fn pattern(&self, at: usize) -> Option<u64> {
        let regions = self.shape(at).regions.len() as u64;
        let by_region = self
            .rules
            .per_object
            .map(|count| u64::from(count) * regions);
        by_region
            .into_iter()
            .chain(self.rules.per_host.map(u64::from))
            .min()
    }

    /// How many ranks a host contributes when no count is given.
    fn natural_count(&self, at: usize) -> u64 {
        let (rules, shape) = (self.rules, self.shape(at));
        let slots = u64::from(self.free_slots(at));
        if let Some(pattern) = self.pattern(at) {
            return if self.berths[at].slots == 0 {
                0
            } else {
                pattern
            };
        }
        let carried = match (&rules.bind, &rules.cpu_list) {
            _ if rules.target == Target::Gpu => shape.regions.len(),
            (Bind::List { .. }, Some(list)) => list.0.len(),
            _ if rules.cpus_per_rank > 1 || rules.cpu_list.is_some() => shape
                .pot_sizes(rules)
                .map(|size| size / rules.cpus_per_rank)
                .sum(),
            _ => usize::MAX,
        };
        let gpus = rules
            .gpus_per_rank
            .map_or(usize::MAX, |each| shape.gpus.len() / each);
        slots.min(carried.min(gpus) as u64)
    }

    pub(super) fn free_slots(&self, at: usize) -> u32 {
        let berth = &self.berths[at];
        let site = &self.work.plan.job.sites[berth.host as usize];
        let ranks = self.work.hosts[berth.host as usize].ranks;
        let shared = site
            .ceiling
            .unwrap_or(u32::MAX)
            .min(site.max_slots.unwrap_or(u32::MAX));
        berth
            .slots
            .saturating_sub(berth.used)
            .min(shared.saturating_sub(ranks))
    }

    /// Whether a host's slots allow one more rank, which may be `beyond` them.
    pub(super) fn has_slot(&self, at: usize, beyond: bool) -> bool {
        let berth = &self.berths[at];
        let most = self.work.plan.job.sites[berth.host as usize].max_slots;
        let ranks = self.work.hosts[berth.host as usize].ranks;
        self.free_slots(at) > 0
            || (beyond && berth.may_exceed && most.is_none_or(|most| ranks < most))
    }

    /// Whether a host's GPUs allow one more rank.
    pub(super) fn has_gpus(&self, at: usize) -> bool {
        let ranks = self.work.hosts[self.berths[at].host as usize].ranks as usize;
        let enough = |each| (ranks + 1) * each <= self.shape(at).gpus.len();
        self.rules.oversubscribe == Some(true) || self.rules.gpus_per_rank.is_none_or(enough)
    }

    fn admits(&self, at: usize, beyond: bool) -> bool {
        self.left > 0 && self.beyond_host_limit.is_none() && self.has_room(at, beyond)
    }

    fn has_room(&self, at: usize, beyond: bool) -> bool {
        let berth = &self.berths[at];
        // PRRTE counts each program's ranks apart. `-ppn` is meant for the host as a whole.
        let counted = match self.rules.bind {
            Bind::Share => self.work.hosts[berth.host as usize].ranks,
            _ => berth.taken,
        };
        let within_pattern = self.rules.per_host.is_none_or(|most| counted < most);
        within_pattern && self.has_slot(at, beyond) && self.has_gpus(at)
    }

    fn deal(&mut self, pool: usize) {
        let rules = self.rules;
        let (patterned, open) = (self.is_patterned(), self.open(pool));
        match (rules.target, rules.per_object) {
            (_, Some(count)) => {
                for at in open {
                    self.fill_pattern(at, count);
                    if self.left == 0 {
                        return;
                    }
                }
            }
            (Target::Node, _) => self.rounds(open, |this, at| this.place(at, patterned)),
            (Target::Gpu, _) => self.rounds(open, |this, at| {
                let round = rules
                    .per_host
                    .map_or(this.shape(at).regions.len(), |count| count as usize);
                (0..round).take_while(|_| this.place(at, patterned)).count() > 0
            }),
            (Target::Object(_), _) if rules.span => {
                self.rounds(open, |this, at| this.visit_regions(at, patterned))
            }
            _ => {
                for at in open {
                    while self.holds_pattern(at) && self.place(at, patterned) {}
                    if self.left == 0 {
                        return;
                    }
                }
            }
        }
        if !patterned && self.left > 0 {
            // prun's own overflow carries on from program to program, to keep hosts level.
            let level = rules.dialect == Dialect::Prun && rules.oversubscribe.is_none();
            let first = if level {
                self.work.next_overflow[pool]
            } else {
                0
            };
            self.rounds((first..self.berths.len()).chain(0..first), |this, at| {
                let placed = this.place(at, true);
                if placed {
                    this.work.next_overflow[pool] = at + 1;
                }
                placed
            });
        }
    }

    /// Visits the hosts in this order, again and again, until a visit places nothing on any.
    fn rounds(
        &mut self,
        order: impl Iterator<Item = usize>,
        mut visit: impl FnMut(&mut Self, usize) -> bool,
    ) {
        let mut open = Vec::new();
        for at in order {
            if self.left == 0 {
                return;
            }
            open.extend(visit(self, at).then_some(at));
        }
        while self.left > 0 && !open.is_empty() {
            open.retain(|&at| visit(self, at));
        }
    }

    /// PRRTE passes over a host that lacks the CPUs for all of `ppr:N:node`.
    fn holds_pattern(&mut self, at: usize) -> bool {
        let (rules, shape, berth) = (self.rules, self.shape(at), &self.berths[at]);
        let strict =
            rules.dialect == Dialect::Prrte && rules.target == Target::Slot && !self.overload;
        let Some(count) = rules.per_host.filter(|_| strict && berth.taken == 0) else {
            return true;
        };
        self.work.hosts[berth.host as usize].room(rules, shape, &shape.regions[0]) >= count as usize
    }

    /// Places one process on the next region of a host that has the CPUs.
    pub(super) fn place(&mut self, at: usize, beyond: bool) -> bool {
        if !self.admits(at, beyond) {
            return false;
        }
        let regions = self.shape(at).regions.len();
        if self.rules.target == Target::Gpu {
            let next = self.work.hosts[self.berths[at].host as usize].ranks as usize % regions;
            return self.place_on(at, next, self.overload);
        }
        let next = self.berths[at].next_region;
        let cycle = |this: &mut Self| {
            (next..regions)
                .chain(0..next)
                .any(|region| this.place_on(at, region, false))
        };
        cycle(self) || (self.start_over(at) && cycle(self))
    }

    /// Places one process on each region of a host that has the CPUs.
    fn visit_regions(&mut self, at: usize, beyond: bool) -> bool {
        let before = self.left;
        let sweep = |this: &mut Self| {
            for region in 0..this.shape(at).regions.len() {
                if !this.admits(at, beyond) {
                    break;
                }
                this.place_on(at, region, false);
            }
            this.left < before
        };
        sweep(self) || (self.admits(at, beyond) && self.start_over(at) && sweep(self))
    }

    fn fill_pattern(&mut self, at: usize, count: u32) {
        let (rules, shape) = (self.rules, self.shape(at));
        let pattern = self.pattern(at).unwrap_or(0);
        let admitted = self.berths[at].may_exceed || pattern <= self.free_slots(at).into();
        let crowded = admitted && pattern > shape.allowed_count as u64;
        let overload = self.overload || (crowded && !rules.bind_named && !rules.refuses_overload());
        for (number, region) in shape.regions.iter().enumerate() {
            if !self.admits(at, true) {
                return;
            }
            let needed = match rules.dialect {
                Dialect::Prrte => count.into(),
                _ => self.left.min(count.into()),
            };
            let host = &mut self.work.hosts[self.berths[at].host as usize];
            if overload || host.room(rules, shape, region) as u64 >= needed {
                let mut turns = 0..count;
                while turns.next().is_some()
                    && self.admits(at, true)
                    && self.place_on(at, number, overload)
                {}
            }
        }
    }

    fn start_over(&mut self, at: usize) -> bool {
        let shape = self.shape(at);
        let host = &mut self.work.hosts[self.berths[at].host as usize];
        if self.overload {
            shape
                .regions
                .iter()
                .for_each(|region| host.start_over(shape, region));
        }
        self.overload
    }

    fn place_on(&mut self, at: usize, number: usize, overload: bool) -> bool {
        let (rules, shape) = (self.rules, self.shape(at));
        let region = &shape.regions[number];
        let (host, seats) = (
            &mut self.work.hosts[self.berths[at].host as usize],
            &mut self.work.seats,
        );
        let mut seat = host.claim(rules, shape, region, seats);
        if seat.is_none() && overload {
            host.start_over(shape, region);
            seat = host.claim(rules, shape, region, seats);
        }
        seat.map(|seat| self.record(at, number, seat)).is_some()
    }

    pub(super) fn record(&mut self, at: usize, region: usize, seat: Seat) {
        let berth = &mut self.berths[at];
        self.visited.extend((berth.taken == 0).then_some(at));
        berth.used += 1;
        berth.taken += 1;
        berth.next_region = region + 1;
        let ranks = &mut self.work.hosts[berth.host as usize].ranks;
        *ranks += 1;
        if *ranks > limits::HOST_RANKS {
            self.beyond_host_limit = Some(berth.host);
        }
        let (host, region) = (berth.host, region as u32);
        self.work.processes.push(Process { host, region, seat });
        self.left -= 1;
    }
}
