//! A job's information, under the keys of the PMIx standard.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::ffi::Pmix;
use super::info::InfoList;
use super::topology;
use crate::job::Job;
use crate::joined;

pub(super) fn job(pmix: &Pmix, job: &Job, session_dir: &Path, job_dir: &Path) -> InfoList {
    let spec = &job.spec;
    let mut list = InfoList::default();
    list.text("pmix.jobid", &spec.name)
        .u32("pmix.job.size", job.size())
        .u32("pmix.univ.size", spec.universe_size)
        .u32("pmix.max.size", spec.universe_size)
        .u32("pmix.job.napps", spec.apps.len() as u32)
        .rank("pmix.offset", 0)
        .text("pmix.tmpdir", session_dir.as_os_str().as_bytes())
        .text("pmix.nsdir", job_dir.as_os_str().as_bytes())
        .flag("pmix.tdir.rmclean", true)
        .u32("pmix.node.size", job.local.len() as u32);
    // Open MPI 5 yields if the key is there at all.
    if spec.crowded {
        list.flag("pmix.ndosub", true);
    }
    for (number, (app, &first)) in spec.apps.iter().zip(&job.app_starts).enumerate() {
        let argv: Vec<&[u8]> = app
            .argv
            .iter()
            .map(|argument| argument.as_bytes())
            .collect();
        let mut keys = InfoList::default();
        keys.u32("pmix.appnum", number as u32)
            .u32("pmix.app.size", app.ranks)
            .rank("pmix.aldr", first)
            .text("pmix.app.argv", argv.join(&b' '))
            .text("pmix.wdir", app.wdir.as_os_str().as_bytes());
        list.list("pmix.app.arr", keys);
    }

    // libpmix derives each node's peers, size and leader from these two maps.
    let mut ranks_by_node = vec![Vec::new(); job.nodes.len()];
    for rank in 0..job.size() {
        let node = spec
            .ranks
            .node_of(rank)
            .and_then(|node| job.nodes.binary_search(&node).ok());
        let node = node.expect("every rank is on a listed node");
        list.list(
            "pmix.pdata",
            process(pmix, job, rank, node, ranks_by_node[node].len()),
        );
        ranks_by_node[node].push(rank);
    }
    let names = job.nodes.iter().map(|&node| &spec.hosts[node as usize]);
    let ranks = ranks_by_node.iter().map(|ranks| joined(ranks, ","));
    list.text("pmix.nmap", format!("raw:{}", joined(names, ",")))
        .text("pmix.pmap", format!("raw:{}", joined(ranks, ";")));
    list
}

/// `node` counts only the nodes that have ranks, as libpmix does.
fn process(pmix: &Pmix, job: &Job, rank: u32, node: usize, local_rank: usize) -> InfoList {
    let (app, _) = job.app_of(rank);
    let mut keys = InfoList::default();
    keys.rank("pmix.rank", rank)
        .u32("pmix.appnum", app as u32)
        .u32("pmix.nodeid", node as u32)
        .u16("pmix.lrank", local_rank as u16)
        .u16("pmix.nrank", local_rank as u16);
    // Every client gets a copy of all this, so the rest is given only for its neighbours.
    if job.nodes[node] != job.spec.node {
        return keys;
    }
    keys.rank("pmix.grank", rank)
        .rank("pmix.apprank", rank - job.app_starts[app]);
    if let Some(Some(cpus)) = job.spec.cpus.get(local_rank) {
        keys.text("pmix.cpuset", topology::cpuset(cpus));
        if let Some(locality) = topology::locality(pmix, cpus) {
            keys.text("pmix.locstr", locality.as_bytes());
        }
    }
    keys
}
