//! Describes a job under the keys of the PMIx standard.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::ffi::{Pmix, Proc, RANK_WILDCARD, key};
use super::info::InfoList;
use super::topology;
use crate::Peer;
use crate::job::Job;
use crate::util::joined;

pub(crate) fn describe(pmix: &Pmix, job: &Job, session_dir: &Path, job_dir: &Path) -> InfoList {
    let spec = &job.spec;
    let mut list = InfoList::default();
    list.text(key::JOBID, &spec.name)
        .u32(key::JOB_SIZE, job.size())
        .u32(key::UNIV_SIZE, spec.universe_size)
        .u32(key::MAX_PROCS, spec.universe_size)
        .u32(key::JOB_NUM_APPS, spec.apps.len() as u32)
        .rank(key::NPROC_OFFSET, 0)
        .text(key::TMPDIR, session_dir.as_os_str().as_bytes())
        .text(key::NSDIR, job_dir.as_os_str().as_bytes())
        .flag(key::TDIR_RMCLEAN, true)
        .u32(key::NODE_SIZE, job.local.len() as u32);
    if let Some(Peer { job, rank }) = &spec.parent {
        let parent = Proc::new(job.as_bytes(), rank.unwrap_or(RANK_WILDCARD));
        list.flag(key::SPAWNED, true)
            .process(key::PARENT_ID, parent);
    }
    // Open MPI 5 yields if the key is there at all.
    if spec.oversubscribed {
        list.flag(key::NODE_OVERSUBSCRIBED, true);
    }
    for (number, (app, &first)) in spec.apps.iter().zip(&job.app_starts).enumerate() {
        let argv = app.argv.join(OsStr::new(" "));
        let mut keys = InfoList::default();
        keys.u32(key::APPNUM, number as u32)
            .u32(key::APP_SIZE, app.ranks)
            .rank(key::APPLDR, first)
            .text(key::APP_ARGV, argv.as_bytes())
            .text(key::WDIR, app.wdir.as_os_str().as_bytes());
        // libpmix 5 looks for it here, and libpmix 4 with each rank.
        if let Some(set) = spec.process_sets.get(number) {
            keys.text(key::PSET_NAME, set);
        }
        list.list(key::APP_INFO_ARRAY, keys);
    }

    // libpmix derives each node's peers, size and leader from these two maps.
    let mut ranks_by_node = vec![Vec::new(); job.nodes.len()];
    for rank in 0..job.size() {
        let node = spec.ranks.node_of(rank);
        let node = node.and_then(|node| job.nodes.binary_search(&node).ok());
        let node = node.expect("every rank is on a listed node");
        let keys = process(pmix, job, rank, node, ranks_by_node[node].len());
        list.list(key::PROC_INFO_ARRAY, keys);
        ranks_by_node[node].push(rank);
    }
    let names = job.nodes.iter().map(|&node| &spec.hosts[node as usize]);
    let ranks = ranks_by_node.iter().map(|ranks| joined(ranks, ","));
    list.text(key::NODE_MAP, format!("raw:{}", joined(names, ",")))
        .text(key::PROC_MAP, format!("raw:{}", joined(ranks, ";")));
    list
}

/// `node` counts only the nodes that have ranks, as libpmix does.
fn process(pmix: &Pmix, job: &Job, rank: u32, node: usize, local_rank: usize) -> InfoList {
    let (app, _) = job.app_of(rank);
    let mut keys = InfoList::default();
    keys.rank(key::RANK, rank)
        .u32(key::APPNUM, app as u32)
        .u32(key::NODEID, node as u32)
        .u16(key::LOCAL_RANK, local_rank as u16)
        .u16(key::NODE_RANK, local_rank as u16);
    if let Some(set) = job.spec.process_sets.get(app) {
        keys.text(key::PSET_NAME, set);
    }
    // Every client gets a copy of all this, so the rest is given only for its neighbours.
    if job.nodes[node] != job.spec.node {
        return keys;
    }
    keys.rank(key::GLOBAL_RANK, rank)
        .rank(key::APP_RANK, rank - job.app_starts[app]);
    if let Some(Some(cpus)) = job.spec.cpus.get(local_rank) {
        keys.text(key::CPUSET, topology::cpuset(cpus));
        if let Some(locality) = topology::locality(pmix, cpus) {
            keys.text(key::LOCALITY_STRING, locality.as_bytes());
        }
    }
    keys
}
