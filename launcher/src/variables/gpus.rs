//! The variables that list the GPUs a process may use.
//!
//! A list that the user exported holds on every host. One that a scheduler set describes a single
//! node, and stays there. No list takes a rank outside what Slurm granted on its node.

use std::ffi::OsStr;

use itertools::Itertools;
use prun_binding::{GpuGrant, Host};

use super::{Table, matches_any};

const CUDA: &str = "CUDA_VISIBLE_DEVICES";
const ROCR: &str = "ROCR_VISIBLE_DEVICES";
/// HIP's list counts within ROCR's list, so it cannot leave a grant.
const HIP: &str = "HIP_VISIBLE_DEVICES";

pub(super) const NAMES: [&str; 5] = [CUDA, ROCR, HIP, "GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK"];

/// Signs that a scheduler has granted GPUs without saying which, so that every list may be its
/// own: Slurm's shards, then Torque, LSF and Grid Engine.
const OPAQUE_GRANTS: [&str; 4] = [
    "SLURM_SHARDS_ON_NODE",
    "PBS_GPUFILE",
    "CUDA_VISIBLE_DEVICES_ORIG",
    "SGE_HGR_*gpu*",
];

/// One variable that the user exported.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct GpuList {
    pub(crate) name: &'static str,
    pub(crate) value: String,
}

/// Why a list does not hold on a host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Misfit {
    OutsideGrant,
    NamesOtherHostsGpus,
}

fn entries(list: &str) -> impl Iterator<Item = &str> {
    // Like the vendors' libraries, this stops at -1.
    let all = list.split(',').map(str::trim);
    all.take_while(|entry| !["", "-1"].contains(entry))
}

fn has_uuids(list: &str) -> bool {
    entries(list).any(|entry| entry.starts_with("GPU-") || entry.starts_with("MIG-"))
}

/// Whether every GPU of `list` is in `other`. Intel's `0.1` is a tile of GPU 0.
pub(crate) fn is_within(list: &str, other: &str) -> bool {
    entries(list).all(|entry| {
        let device = entry.split_once('.').map_or(entry, |(device, _)| device);
        entries(other).any(|known| known == device)
    })
}

fn is_set_by_scheduler(list: &str, environment: &Table) -> bool {
    let get = |name: &str| environment.get(OsStr::new(name))?.to_str();
    // Slurm numbers the granted GPUs as the node does, or from 0 where a cgroup hides the others.
    let is_whole = |granted: &str| {
        let from_zero = (entries(list).zip(0..)).all(|(entry, at)| entry.parse() == Ok(at));
        entries(list).count() == entries(granted).count()
            && (list == granted || from_zero || has_uuids(list))
    };
    list == "NoDevFiles"
        || (get("SLURM_STEP_GPUS").or(get("SLURM_JOB_GPUS"))).is_some_and(is_whole)
        || (get("SLURM_JOB_ID").is_some() && get("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE").is_some())
        || (get("PBS_JOBID").is_some() && has_uuids(list))
        || environment
            .keys()
            .any(|name| matches_any(&OPAQUE_GRANTS, name))
}

impl GpuList {
    /// The lists in the launching process's environment that are the user's own.
    pub(crate) fn exported(environment: &Table) -> Vec<Self> {
        let list = |name| {
            let value = environment.get(OsStr::new(name))?.to_str()?.to_owned();
            (name == HIP || !is_set_by_scheduler(&value, environment))
                .then_some(Self { name, value })
        };
        NAMES.into_iter().filter_map(list).collect()
    }

    /// The host's own list of this vendor's GPUs. Slurm gives every vendor the same numbers.
    pub(crate) fn granted<'a>(&self, own: &'a GpuGrant) -> Option<&'a str> {
        let (cuda, rocr) = (own.cuda_visible.as_deref(), own.rocr_visible.as_deref());
        match self.name {
            HIP => None,
            ROCR => rocr.or(cuda),
            _ => cuda.or(rocr),
        }
    }

    /// Checks the list against one of a job's `hosts`, and what Slurm has `granted` there.
    pub(crate) fn fit(
        &self,
        host: &Host,
        hosts: usize,
        granted: Option<&str>,
    ) -> Result<(), Misfit> {
        let by_uuid = has_uuids(&self.value);
        match granted {
            Some(granted) if is_within(&self.value, granted) => Ok(()),
            Some(granted) if !by_uuid || has_uuids(granted) => Err(Misfit::OutsideGrant),
            _ if by_uuid && !host.local && hosts > 1 => Err(Misfit::NamesOtherHostsGpus),
            _ => Ok(()),
        }
    }

    /// Makes it the list that placement divides among a host's ranks.
    pub(crate) fn replace(&self, own: &mut GpuGrant) {
        match self.name {
            CUDA => own.cuda_visible = Some(self.value.clone()),
            ROCR => own.rocr_visible = Some(self.value.clone()),
            HIP => {
                let outer: Option<Vec<_>> =
                    own.rocr_visible.as_deref().map(|it| entries(it).collect());
                let mut chosen = entries(&self.value).map_while(|entry| {
                    match (&outer, entry.parse::<usize>()) {
                        (Some(outer), Ok(at)) => outer.get(at).copied(),
                        _ => Some(entry),
                    }
                });
                own.rocr_visible = Some(chosen.join(","));
            }
            _ => {}
        }
    }

    /// Where a rank's `own` variables narrow ROCR's list, HIP's has to count within what is left.
    pub(crate) fn follow(&mut self, own: &[(String, String)]) {
        if self.name == HIP
            && let Some((_, list)) = own.iter().find(|(name, _)| name == ROCR)
        {
            self.value = (0..entries(list).count()).join(",");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scheduler_s_list_is_told_from_the_user_s() {
        for (list, others, is_users) in [
            ("1", "", true),
            ("", "SLURM_JOB_GPUS=0", true),
            ("1", "SLURM_JOB_GPUS=0,1", true),
            ("1,0", "SLURM_JOB_GPUS=0,1", true),
            ("MIG-a", "SLURM_JOB_GPUS=0,1", true),
            ("2,3", "SLURM_JOB_GPUS=2,3", false),
            ("0,1", "SLURM_JOB_GPUS=2,3", false),
            ("MIG-a,MIG-b", "SLURM_JOB_GPUS=2,3", false),
            ("3", "SLURM_JOB_GPUS=2,3 SLURM_STEP_GPUS=3", false),
            ("2", "SLURM_SHARDS_ON_NODE=1", false),
            ("1", "PBS_JOBID=7", true),
            ("GPU-a", "PBS_JOBID=7", false),
            ("NoDevFiles", "", false),
        ] {
            let others = others.split(' ').filter_map(|pair| pair.split_once('='));
            let all = others.chain([(CUDA, list)]);
            let environment = all
                .map(|(name, value)| (name.into(), value.into()))
                .collect();
            let found = GpuList::exported(&environment);
            assert_eq!(found.len(), usize::from(is_users), "{environment:?}");
        }
    }

    #[test]
    fn hip_s_list_counts_within_rocr_s() {
        let (name, value) = (HIP, "1,3".into());
        let (mut list, mut own) = (GpuList { name, value }, GpuGrant::default());
        own.rocr_visible = Some("4,5,6,7".into());
        list.replace(&mut own);
        assert_eq!(own.rocr_visible.as_deref(), Some("5,7"));
        list.follow(&[(ROCR.into(), "7".into())]);
        assert_eq!(list.value, "0");
    }

    #[test]
    fn a_list_holds_only_where_it_can() {
        let fit = |value: &str, hosts, granted| {
            let (name, value) = (CUDA, value.into());
            GpuList { name, value }.fit(&Host::default(), hosts, granted)
        };
        for hidden in ["", "-1"] {
            assert_eq!(fit(hidden, 2, Some("2")), Ok(()));
        }
        assert_eq!(fit("1", 2, Some("0,1")), Ok(()));
        assert_eq!(fit("1", 2, Some("10,11")), Err(Misfit::OutsideGrant));
        assert_eq!(fit("GPU-a", 1, None), Ok(()));
        assert_eq!(fit("GPU-a", 2, None), Err(Misfit::NamesOtherHostsGpus));
    }
}
