//! The sets of threads that processes are bound to, and the CPUs that they claim on a host.

use std::ops::Range;

use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;

use super::shape::{Region, Shape, join};
use crate::plan::rules::{Bind, Grain, Rules};
use crate::topology::Span;
use crate::{Dialect, Topology};

/// A set of threads by logical position, so that it means the same on equal hosts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Seat(u32);

impl Seat {
    pub(super) const UNBOUND: Self = Self(0);
}

/// Stores each distinct [`Seat`] once.
#[derive(Debug)]
pub(super) struct Seats {
    known: IndexSet<Vec<Span>, FxBuildHasher>,
    scratch: Vec<Span>,
}

impl Seats {
    pub(super) fn new() -> Self {
        Self {
            known: IndexSet::from_iter([Vec::new()]),
            scratch: Vec::new(),
        }
    }

    pub(super) fn of(&mut self, spans: impl IntoIterator<Item = Span>) -> Seat {
        self.scratch.clear();
        self.scratch.extend(spans);
        join(&mut self.scratch);
        let known = self.known.get_index_of(&self.scratch);
        Seat(known.unwrap_or_else(|| self.known.insert_full(self.scratch.clone()).0) as u32)
    }

    pub(super) fn spans(&self, seat: Seat) -> &[Span] {
        &self.known[seat.0 as usize]
    }
}

/// What has been placed on one host so far.
#[derive(Clone, Debug, Default)]
pub(super) struct Occupancy {
    pub(super) ranks: u32,
    /// Whether some CPU has been claimed twice.
    pub(super) overloaded: bool,
    /// Whether each CPU is free. It stays empty until the first claim.
    free: Vec<bool>,
    /// No CPU below this one is free.
    lowest: usize,
    /// How many ranks are bound to each object, in Open MPI 4's way of binding.
    loads: Vec<u32>,
}

/// The group of objects around a thread.
fn around(topology: &Topology, grain: Grain, cpu: Span) -> Option<Span> {
    let at = topology.within(grain.level, cpu).next()?;
    let mut groups = topology.objects(grain.level).chunks(grain.group);
    Span::across(groups.nth(at / grain.group)?)
}

impl Occupancy {
    /// Binds one more process within a region, if that has the CPUs.
    pub(super) fn claim(
        &mut self,
        rules: &Rules,
        shape: &Shape,
        region: &Region,
        seats: &mut Seats,
    ) -> Option<Seat> {
        let cpus = shape.topology.objects(rules.cpu);
        let grain = match (&rules.bind, &rules.cpu_list) {
            (&Bind::List { ordered }, Some(list)) => {
                let position = self.ranks as usize;
                if position >= list.0.len() && !rules.overload {
                    return None;
                }
                self.overloaded |= position >= list.0.len();
                let own = cpus[list.0[position % list.0.len()] as usize];
                return Some(seats.of([if ordered { own } else { shape.topology.whole() }]));
            }
            (&Bind::Object(grain), _) if rules.dialect == Dialect::Ompi4 => {
                return Some(self.claim_least_used(rules, shape, region, grain, seats));
            }
            (&Bind::Object(grain), _) => Some(grain),
            (Bind::NearGpus, _) => None,
            _ => return Some(Seat::UNBOUND),
        };
        self.prepare(shape);
        let count = rules.cpus_per_rank;
        let fits = |pot: &&[_]| self.free_in(pot).nth(count - 1).is_some();
        let pot = shape.pots(rules, region).find(fits)?;
        let first = cpus[self.free_in(pot).next()?];
        let seat = match grain {
            _ if count > 1 => seats.of(self.free_in(pot).take(count).map(|cpu| cpus[cpu])),
            Some(grain) => seats.of(around(&shape.topology, grain, first)),
            None => seats.of(region.spans.iter().copied()),
        };
        for _ in 0..count {
            let cpu = self.free_in(pot).next()?;
            self.take(cpu);
        }
        Some(seat)
    }

    /// How many more processes a region has the CPUs for.
    pub(super) fn room(&mut self, rules: &Rules, shape: &Shape, region: &Region) -> usize {
        if !matches!(rules.bind, Bind::Object(_) | Bind::NearGpus)
            || rules.dialect == Dialect::Ompi4
        {
            return usize::MAX;
        }
        self.prepare(shape);
        let pots = shape.pots(rules, region);
        pots.map(|pot| self.free_in(pot).count() / rules.cpus_per_rank)
            .sum()
    }

    /// Lets the CPUs of a region be claimed once more.
    pub(super) fn start_over(&mut self, shape: &Shape, region: &Region) {
        self.prepare(shape);
        for run in &region.cpus {
            self.free[run.clone()].copy_from_slice(&shape.allowed[run.clone()]);
        }
        self.lowest = 0;
        self.overloaded = true;
    }

    /// Claims the CPUs that a rankfile names, and returns the first that was taken already.
    pub(super) fn claim_exactly(&mut self, shape: &Shape, cpus: &[Range<usize>]) -> Option<usize> {
        self.prepare(shape);
        let shared = cpus.iter().cloned().flatten().find(|&cpu| !self.free[cpu]);
        cpus.iter()
            .for_each(|run| self.free[run.clone()].fill(false));
        self.overloaded |= shared.is_some();
        shared
    }

    fn prepare(&mut self, shape: &Shape) {
        if self.free.is_empty() {
            self.free.clone_from(&shape.allowed);
        }
    }

    fn free_in<'a>(&'a self, pot: &'a [Range<usize>]) -> impl Iterator<Item = usize> + 'a {
        let from_lowest = |run: &Range<usize>| run.start.max(self.lowest)..run.end;
        let cpus = pot.iter().flat_map(from_lowest);
        cpus.filter(|&cpu| self.free[cpu])
    }

    fn take(&mut self, cpu: usize) {
        self.free[cpu] = false;
        while self.free.get(self.lowest) == Some(&false) {
            self.lowest += 1;
        }
    }

    /// Open MPI 4 maps without regard to CPUs, and then binds to the least used object.
    fn claim_least_used(
        &mut self,
        rules: &Rules,
        shape: &Shape,
        region: &Region,
        grain: Grain,
        seats: &mut Seats,
    ) -> Seat {
        let topology = &shape.topology;
        let objects = topology.objects(grain.level);
        self.loads.resize(objects.len(), 0);
        let size = |at: usize| shape.allowed_in(rules, objects[at]);
        let usable = |at: &usize| size(*at).next().is_some();
        let objects_in = |&span: &Span| topology.within(grain.level, span);
        let near = region.spans.iter().flat_map(objects_in);
        let Some(first) = near.filter(usable).min_by_key(|&at| self.loads[at]) else {
            return Seat::UNBOUND;
        };
        let wanted = rules.cpus_per_rank.max(grain.group);
        let taken = (first..objects.len()).filter(usable).take(wanted);
        self.overloaded |= taken.clone().count() < wanted;
        for at in taken.clone() {
            self.loads[at] += 1;
            self.overloaded |= size(at).nth(self.loads[at] as usize - 1).is_none();
        }
        seats.of(taken.map(|at| objects[at]))
    }
}
