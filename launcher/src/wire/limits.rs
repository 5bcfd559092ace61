//! The soft resource limits that a job's ranks are to have, and what each host can give of them.

use nix::sys::resource::getrlimit;
use serde::{Deserialize, Serialize};

use crate::api::limit::Limit;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Limits {
    soft: Vec<(Limit, u64)>,
    /// Whether the user has named these limits, and so wants exactly these values.
    named: bool,
}

impl Limits {
    /// This process's values of the chosen limits, or else of all.
    pub(crate) fn of_this_process(chosen: Option<&[Limit]>) -> Self {
        let value = |&limit: &Limit| Some((limit, getrlimit(limit.resource()).ok()?.0));
        let all = Limit::all();
        Self {
            soft: chosen.unwrap_or(&all).iter().filter_map(value).collect(),
            named: chosen.is_some(),
        }
    }

    fn wanted(&self, limit: Limit) -> Option<u64> {
        let found = self.soft.iter().find(|(other, _)| *other == limit);
        found.map(|&(_, value)| value)
    }

    /// The soft limit of a rank on a host that has this soft and this hard limit.
    pub(crate) fn on_host(&self, limit: Limit, (soft, hard): (u64, u64)) -> u64 {
        match self.wanted(limit) {
            None => soft,
            // A login node's few megabytes of locked memory would make RDMA fail.
            Some(wanted) if limit == Limit::LockedMemory && !self.named => {
                wanted.max(soft).min(hard)
            }
            Some(wanted) => wanted.min(hard),
        }
    }

    /// A note for the user if this hard limit is in the way. Hosts often differ in limits that
    /// nobody has chosen, so by default only the stack's gets one: too small a stack is a crash.
    pub(crate) fn note(&self, limit: Limit, hard: u64) -> Option<String> {
        let wanted = self.wanted(limit).filter(|&wanted| wanted > hard)?;
        let letter = limit.letter();
        (self.named || limit == Limit::Stack).then(|| {
            format!(
                "the ranks get `ulimit -{letter}` {} instead of {}, because that is the hard limit there",
                limit.show(hard),
                limit.show(wanted)
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn locked_memory_is_lowered_only_on_request_and_no_limit_passes_the_hard_one() {
        let limits = |named| Limits {
            soft: vec![(Limit::LockedMemory, 64), (Limit::Stack, 64)],
            named,
        };
        let (default, named) = (limits(false), limits(true));
        assert_eq!(default.on_host(Limit::LockedMemory, (900, 900)), 900);
        assert_eq!(default.on_host(Limit::LockedMemory, (8, 900)), 64);
        assert_eq!(default.on_host(Limit::LockedMemory, (8, 32)), 32);
        assert_eq!(named.on_host(Limit::LockedMemory, (900, 900)), 64);
        assert_eq!(default.on_host(Limit::Stack, (900, 900)), 64);
        assert_eq!(default.on_host(Limit::Core, (5, 900)), 5);
        let notes = |limits: &Limits, hard| {
            [Limit::LockedMemory, Limit::Stack].map(|it| limits.note(it, hard).is_some())
        };
        assert_eq!(notes(&default, 32), [false, true]);
        assert_eq!(notes(&named, 32), [true, true]);
        assert_eq!(notes(&named, 64), [false, false]);
        assert!((0..).zip(Limit::all()).all(|(at, it)| it as usize == at));
    }
}
