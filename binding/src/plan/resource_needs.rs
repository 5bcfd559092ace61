//! Says what a job needs of hosts that it shares, and plans it on the part that it is given.

use super::host_table::SlotCount;
use super::policy_rules::Bind;
use crate::policy::Target;

use crate::{Dialect, Host, Level, Placement, Plan};

/// The resources that a job needs of hosts that it shares with others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ResourceNeeds {
    /// The cores that a rank needs.
    pub cores_per_rank: u32,
    /// The GPUs that a rank needs.
    pub gpus_per_rank: u32,
    /// Whether the policy names certain CPUs, larger objects or NICs, so that only all of a host
    /// will do.
    pub whole_hosts: bool,
    /// Whether the job may be split over its hosts in any way.
    pub any_split: bool,
    /// Whether the ranks may outnumber their cores.
    pub may_oversubscribe: bool,
    /// Whether a rankfile or a sequence names the hosts.
    pub lists_hosts: bool,
}

impl Plan {
    /// Returns what the job needs of hosts that it shares.
    pub fn resource_needs(&self) -> ResourceNeeds {
        let rules = &self.rules;
        let small = |level: Level, group: usize| level <= Level::Core && group == 1;
        let any_cores = match rules.target {
            Target::Slot | Target::Node | Target::Sequence => true,
            Target::Object(level) => small(level, rules.group) && rules.per_object.is_none(),
            Target::Gpu => rules.gpus_per_rank.is_some(),
            _ => false,
        };
        let may_oversubscribe = matches!(rules.bind, Bind::None | Bind::Share);
        let on_cores = matches!(rules.bind, Bind::Object(unit) if small(unit.level, unit.group))
            || rules.bind == Bind::NearGpus;
        let whole_hosts = !(any_cores && (may_oversubscribe || on_cores))
            || rules.cpu_list.is_some()
            || rules.nearest_nic
|| self.job.specs.iter().any(|spec| spec.nic.is_some())
|| (rules.uses_gpus() && rules.oversubscribes())
            || rules.for_two_ranks().is_some()
            // PRRTE never lets a rank's cores cross packages.
            || (rules.cpus_per_rank > 1 && rules.dialect == Dialect::Prrte);
        let spread = rules.target == Target::Node || rules.per_host.is_some() || rules.span;
        let limited = self.job.specs.iter().any(|spec| spec.max_slots.is_some());
        ResourceNeeds {
            cores_per_rank: rules.cpus_per_rank as u32,
            gpus_per_rank: rules.gpus_per_rank.unwrap_or(0) as u32,
            whole_hosts,
            any_split: self.job.host_sets.len() == 1
                && !(whole_hosts || spread || limited || rules.hosts_are_listed()),
            may_oversubscribe,
            lists_hosts: rules.file.is_some(),
        }
    }

    /// Returns the same plan, with as many ranks of each program as `placement` has.
    #[must_use]
    pub fn with_counts_of(&self, placement: &Placement) -> Self {
        let mut plan = self.clone();
        for (number, app) in (0..).zip(&mut plan.job.apps) {
            if !plan.rules.hosts_are_listed() {
                let before = |end| placement.ranks.partition_point(|rank| rank.app < end);
                app.count = Some((before(number + 1) - before(number)) as u32);
            }
        }
        plan
    }

    /// Returns the plan of the same ranks as in `placement`, on a part of its hosts.
    ///
    /// `shares` has an entry for each of [`hosts`](Self::hosts): the host that stands in for it,
    /// which may be itself, and the slots that the job has there. A host without one is left out.
    #[must_use]
    pub fn confined(&self, placement: &Placement, shares: &[Option<(Host, u32)>]) -> Self {
        let mut plan = self.with_counts_of(placement);
        let places = plan.job.specs.iter_mut().zip(&mut plan.hosts);
        for ((spec, host), share) in places.zip(shares) {
            if let Some((other, slots)) = share {
                (spec.host, *host) = (other.clone(), other.clone());
                spec.outer_slots = Some(spec.outer_slots.map_or(*slots, |most| most.min(*slots)));
            }
        }
        let wanted = plan.members_on(|at| shares.get(at).is_some_and(Option::is_some));
        // A program that is left without hosts is refused when it is placed.
        if wanted.iter().all(|host_set| host_set.contains(&true)) {
            let _ = plan.keep_members(&wanted);
        }
        plan.idle_slots = SlotCount::default();
        plan
    }
}
