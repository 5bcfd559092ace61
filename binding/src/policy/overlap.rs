//! What a policy says that another option can say too, for callers that weigh one source of options
//! against another.

use super::{BindTarget, BindTo, MapBy, Target};
use crate::{Error, Level, Result};

/// A part of a [`MapBy`] for which there is also an option.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MapModifier {
    /// `ppr:N`, which competes with `--npernode`.
    RanksPerObject,
    /// `PE=N`, or `--cpus-per-rank`.
    CpusPerRank,
    /// `PE-LIST=`, or `--cpu-list`.
    CpuList,
    /// `OVERSUBSCRIBE` and `NOOVERSUBSCRIBE`, or `--oversubscribe`.
    Oversubscribe,
    /// `HWTCPUS` and `CORECPUS`, or `--use-hwthread-cpus`.
    Hwthreads,
}

impl MapBy {
    /// Says whether the policy has this modifier.
    pub fn has(&self, modifier: MapModifier) -> bool {
        self.without(modifier) != *self
    }

    /// Returns the policy without this modifier.
    #[must_use]
    pub fn without(&self, modifier: MapModifier) -> Self {
        let mut rest = self.clone();
        match modifier {
            MapModifier::RanksPerObject => {
                // `ppr:N:node` fills a host before the next, as `slot` does.
                if rest.per_target.take().is_some() && rest.target == Some(Target::Node) {
                    rest.target = Some(Target::Slot);
                }
            }
            MapModifier::CpusPerRank => rest.cpus_per_rank = None,
            MapModifier::CpuList => rest.cpu_list = None,
            MapModifier::Oversubscribe => rest.oversubscribe = None,
            MapModifier::Hwthreads => rest.hwthreads = None,
        }
        rest
    }

    /// Returns `ppr:COUNT:package` with this policy's modifiers, unless it maps by something else.
    pub fn with_ranks_per_package(&self, count: u32) -> Result<Self> {
        let package = Target::Object(Level::Package);
        if self.per_target.is_some() || self.target.is_some_and(|target| target != package) {
            return Err(Error::Invalid(format!(
                "this means --map-by ppr:{count}:package; give only one of the two"
            )));
        }
        let mut policy = self.clone();
        (policy.target, policy.per_target) = (Some(package), Some(count));
        Ok(policy)
    }
}

impl BindTo {
    /// Says whether it binds a rank to the very CPUs that a rankfile or `PE=N` gives it.
    pub fn follows_assigned_cpus(&self) -> bool {
        match self.target {
            BindTarget::Object(level) => level == Level::Core || level == Level::Thread,
            _ => matches!(self.target, BindTarget::Default | BindTarget::List),
        }
    }
}
