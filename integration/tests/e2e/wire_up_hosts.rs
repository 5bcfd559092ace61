//! Wire-up across three nodes.

use prun_integration::*;

use crate::jobs::{hello_lines, installed};
use crate::wire_up::{hpcc_succeeds, libpmi2_program, libpmix_5, scenes, with};

/// Ranks 0 and 3 on n1, 1 on n2, and 2 on n3.
const BY_NODE: &str = "-H n1:2,n2:1,n3:1 -n 4 --map-by node";

#[test]
fn every_mpi_runs_with_uneven_counts_ranked_by_node() {
    Site::cluster(3).run(|| {
        for mpi in Mpi::installed() {
            with(mpi, format!("prun {BY_NODE} {} greet {mpi}", scenes(mpi)))
                .ok()
                .prints(hello_lines(&[2, 1, 1, 2]));
        }
    });
}

#[test]
fn a_script_runs_two_programs_in_turn_across_nodes() {
    Site::cluster(2).run(|| {
        for mpi in installed([Mpi::Ompi4, Mpi::Mpich5]) {
            let job = with(
                mpi,
                format!("prun -H n1:1,n2:1 sh -ec '{0}; {0}'", mpi.program("hello")),
            );
            job.ok()
                .prints([hello_lines(&[1, 1]), hello_lines(&[1, 1])].concat());
        }
    });
}

#[test]
fn an_abort_on_one_node_ends_the_others() {
    Site::cluster(2).run(|| {
        for mpi in installed([Mpi::Ompi4, Mpi::Mpich4]) {
            with(mpi, format!("prun -H n1:1,n2:1 -n 2 {} abort", scenes(mpi)))
                .exits(42)
                .says("n2");
        }
    });
}

#[test]
fn pmix_fences_fetches_and_events_cross_nodes() {
    Site::cluster(3).as_user().run(|| {
        let Some(client) = pmix_program("pmix_scenes") else {
            return;
        };
        let job = sh(format!(
            "prun {BY_NODE} {client} describe collect fetch subsets event"
        ));
        job.deadline(20).ok().prints(EVERY_SCENE);
        sh(format!("prun {BY_NODE} {client} abort"))
            .exits(42)
            .says("out of ideas");
        sh(format!("prun -H n1:1,n2:1 -n 2 {client} overtake"))
            .exits(7)
            .says("rank 0 on n1");
        sh(format!("prun -H n1:1,n2:1,n3:1 -n 3 {client} absent"))
            .deadline(20)
            .ok();
        // From this size on, libpmix keeps the data in shared memory.
        sh(format!(
            "prun -H n1:8,n2:8 -n 16 {client} collect fetch subsets event absent"
        ))
        .deadline(20)
        .ok()
        .never_says("PMIX");
        // One of the hosts has no rank.
        sh(format!(
            "prun -H n1:1,n2:1,n3:1 -n 2 {client} collect fetch large"
        ))
        .deadline(20)
        .ok();
    });
    Site::cluster(3).run(|| {
        let (Some(client), Some(five)) = (pmix_program("pmix_scenes"), libpmix_5()) else {
            return;
        };
        let job = sh(format!(
            "prun {BY_NODE} {client} describe collect fetch subsets event absent"
        ));
        job.env("PRUN_LIBPMIX", five)
            .deadline(20)
            .ok()
            .prints(EVERY_SCENE);
    });
}

const EVERY_SCENE: [&str; 7] = [
    "rank 0: app 0, local 0 of 0,3, 3 nodes, next on n2",
    "rank 1: app 0, local 0 of 1, 3 nodes, next on n3",
    "rank 2: app 0, local 0 of 2, 3 nodes, next on n1",
    "rank 3: app 0, local 1 of 0,3, 3 nodes, next on this",
    "rank 1 heard hello from rank 0",
    "rank 2 heard hello from rank 0",
    "rank 3 heard hello from rank 0",
];

#[test]
fn a_collective_fails_once_a_member_has_finalised_and_left() {
    Site::cluster(2).run(|| {
        let (Some(pmix), Some(five), Some(pmi)) =
            (pmix_program("pmix_scenes"), libpmix_5(), libpmi2_program())
        else {
            return;
        };
        let another = "has started another program, which waits for rank 0";
        let mut cases = vec![(format!("{pmi} depart"), 1, "fence failed")];
        for client in [pmix.clone(), format!("LD_PRELOAD={five} {pmix}")] {
            cases.extend(
                ["", "GROUP=1"].map(|group| (format!("env {group} {client} depart"), 0, "")),
            );
        }
        for program in [pmi, format!("{pmix} collect")] {
            cases.push((
                format!("sh -c '{program}; [ $PRUN_RANK = 0 ] || {program}'"),
                125,
                another,
            ));
        }
        for hosts in ["n1:3", "n1:1,n2:2", "n1:3,n2:1"] {
            let start = |rank| {
                sh(format!("prun -q -H {hosts} {rank}"))
                    .deadline(30)
                    .spawn()
            };
            let jobs: Vec<_> = cases.iter().map(|(rank, ..)| start(rank)).collect();
            for (job, (_, status, text)) in jobs.into_iter().zip(&cases) {
                job.wait().exits(*status).says(text);
            }
        }
    });
}

#[test]
fn pmi_2_crosses_nodes() {
    Site::cluster(3).run(|| {
        let Some(client) = libpmi2_program() else {
            return;
        };
        let line = |(rank, leader)| {
            format!("rank {rank} of 4, led by {leader}, in (vector,(0,1,1),(1,1,2),(2,1,1))")
        };
        sh(format!("prun -H n1:1,n2:2,n3:1 -n 4 {client}"))
            .ok()
            .prints([(0, 0), (1, 1), (2, 1), (3, 3)].map(line));
    });
}

#[test]
fn hpcc_runs() {
    // The nodes share this machine's CPUs without knowing it.
    Site::cluster(3)
        .run(|| hpcc_succeeds("-H n1:1,n2:1,n3:1 -n 3 --mca mpi_yield_when_idle 1", 1, 3));
}
