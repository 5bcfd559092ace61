//! Deals one program's processes to hosts and to the regions within them.

use super::seats::{Occupancy, Seat};
use super::shape::Shape;
use super::{Berth, Process, Work};
use crate::plan::rules::{Bind, Rules};
use crate::plan::tasks::{Task, check_rank_limit};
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
            None => (mapper.all().map(|at| mapper.natural_count(at)).sum::<u64>()).max(1),
        };
        mapper.left = mapper.count;
        check_rank_limit(mapper.count + mapper.work.processes.len() as u64)?;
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
            let (name, limit) = (mapper.work.host_name(host), limits::HOST_RANKS);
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
        let patterned = self.is_patterned();
        let first = self.open(pool).find(|&at| self.has_room(at, patterned));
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

    pub(super) fn host_name(&self, at: usize) -> &'a str {
        self.work.host_name(self.berths[at].host)
    }

    /// Returns the ranks of all programs that a host has so far.
    pub(super) fn ranks(&self, at: usize) -> u32 {
        self.work.hosts[self.berths[at].host as usize].ranks
    }

    /// Returns the ranks that count towards a host's pattern. PRRTE counts each program's apart,
    /// while `-ppn` is meant for the host as a whole.
    pub(super) fn pattern_ranks(&self, at: usize) -> u32 {
        match self.rules.bind {
            Bind::Share => self.ranks(at),
            _ => self.berths[at].taken,
        }
    }

    fn occupancy(&mut self, at: usize) -> &mut Occupancy {
        &mut self.work.hosts[self.berths[at].host as usize]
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
        let by_region = self.rules.per_object.map(|n| u64::from(n) * regions);
        let by_host = self.rules.per_host.map(u64::from);
        by_region.into_iter().chain(by_host).min()
    }

    /// How many ranks a host contributes when no count is given.
    fn natural_count(&self, at: usize) -> u64 {
        let (rules, shape) = (self.rules, self.shape(at));
        let slots = u64::from(self.free_slots(at));
        if let Some(pattern) = self.pattern(at) {
            let has_slots = self.berths[at].slots > 0;
            return if has_slots { pattern } else { 0 };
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
        let gpus = rules.gpus_per_rank.map(|each| shape.gpus.len() / each);
        slots.min(carried.min(gpus.unwrap_or(usize::MAX)) as u64)
    }

    pub(super) fn free_slots(&self, at: usize) -> u32 {
        let berth = &self.berths[at];
        let site = &self.work.plan.job.sites[berth.host as usize];
        let shared = site.slot_limit().saturating_sub(self.ranks(at));
        berth.slots.saturating_sub(berth.used).min(shared)
    }

    /// Whether a host's slots allow one more rank, which may be `beyond` them.
    pub(super) fn has_slot(&self, at: usize, beyond: bool) -> bool {
        let berth = &self.berths[at];
        let most = self.work.plan.job.sites[berth.host as usize].max_slots;
        let below_most = most.is_none_or(|most| self.ranks(at) < most);
        self.free_slots(at) > 0 || (beyond && berth.may_exceed && below_most)
    }

    /// Whether a host's GPUs allow one more rank.
    pub(super) fn has_gpus(&self, at: usize) -> bool {
        let enough = |each| (self.ranks(at) as usize + 1) * each <= self.shape(at).gpus.len();
        self.rules.oversubscribes() || self.rules.gpus_per_rank.is_none_or(enough)
    }

    fn admits(&self, at: usize, beyond: bool) -> bool {
        self.left > 0 && self.beyond_host_limit.is_none() && self.has_room(at, beyond)
    }

    fn has_room(&self, at: usize, beyond: bool) -> bool {
        let per_host = self.rules.per_host;
        let within_pattern = per_host.is_none_or(|most| self.pattern_ranks(at) < most);
        within_pattern && self.has_slot(at, beyond) && self.has_gpus(at)
    }

    fn deal(&mut self, pool: usize) {
        let rules = self.rules;
        let (patterned, open) = (self.is_patterned(), self.open(pool));
        match (rules.target, rules.per_object) {
            (_, Some(count)) => self.each_once(open, |this, at| this.fill_pattern(at, count)),
            (Target::Node, _) => self.rounds(open, |this, at| this.place(at, patterned)),
            (Target::Gpu, _) => self.rounds(open, |this, at| {
                let regions = this.shape(at).regions.len();
                let round = rules.per_host.map_or(regions, |count| count as usize);
                (0..round).take_while(|_| this.place(at, patterned)).count() > 0
            }),
            (Target::Object(_), _) if rules.span => {
                self.rounds(open, |this, at| this.visit_regions(at, patterned))
            }
            _ => self.each_once(open, |this, at| {
                while this.holds_pattern(at) && this.place(at, patterned) {}
            }),
        }
        if !patterned && self.left > 0 {
            // prun's own overflow carries on from program to program, to keep hosts level.
            let level = rules.dialect == Dialect::Prun && rules.oversubscribe.is_none();
            let next = self.work.next_overflow[pool];
            let first = if level { next } else { 0 };
            self.rounds((first..self.berths.len()).chain(0..first), |this, at| {
                let placed = this.place(at, true);
                if placed {
                    this.work.next_overflow[pool] = at + 1;
                }
                placed
            });
        }
    }

    /// Visits each host in this order once, until all processes are placed.
    fn each_once(
        &mut self,
        mut order: impl Iterator<Item = usize>,
        mut visit: impl FnMut(&mut Self, usize),
    ) {
        while self.left > 0
            && let Some(at) = order.next()
        {
            visit(self, at);
        }
    }

    /// Visits the hosts in this order, again and again, until a visit places nothing on any.
    fn rounds(
        &mut self,
        order: impl Iterator<Item = usize>,
        mut visit: impl FnMut(&mut Self, usize) -> bool,
    ) {
        let mut open = Vec::new();
        self.each_once(order, |this, at| open.extend(visit(this, at).then_some(at)));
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
        self.occupancy(at).room(rules, shape, &shape.regions[0]) >= count as usize
    }

    /// Places one process on the next region of a host that has the CPUs.
    pub(super) fn place(&mut self, at: usize, beyond: bool) -> bool {
        if !self.admits(at, beyond) {
            return false;
        }
        let regions = self.shape(at).regions.len();
        if self.rules.target == Target::Gpu {
            let next = self.ranks(at) as usize % regions;
            return self.place_on(at, next, self.overload);
        }
        let next = self.berths[at].next_region;
        let order = (next..regions).chain(0..next);
        let cycle = |this: &mut Self| order.clone().any(|region| this.place_on(at, region, false));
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
            if overload || self.occupancy(at).room(rules, shape, region) as u64 >= needed {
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
        if self.overload {
            for region in &shape.regions {
                self.occupancy(at).start_over(shape, region);
            }
        }
        self.overload
    }

    fn place_on(&mut self, at: usize, number: usize, overload: bool) -> bool {
        let (rules, shape) = (self.rules, self.shape(at));
        let region = &shape.regions[number];
        let host = &mut self.work.hosts[self.berths[at].host as usize];
        let seats = &mut self.work.seats;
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
