//! Links of 400 kbit/s, over which all output arrives however the job ends.

use prun_integration::{Running, Site, node, sh};

use super::on_cluster;
use crate::jobs::{await_file, ranks};

/// Eight seconds' worth, and less than a link's credit, so the rank never waits to write it.
const WRITE: &str = "seq -f %079g 5000";

#[track_caller]
fn all_arrives(job: Running, status: i32) {
    let outcome = job
        .wait()
        .exits(status)
        .never_says("may still be running on");
    assert_eq!(outcome.never_says("lost").lines().len(), 5000);
}

#[test]
fn a_job_that_fails_or_is_stopped_loses_no_output() {
    on_cluster(4, || {
        sh("prunctl pool start -H n4").ok();
        (1..=4).for_each(|number| node(number).throttle(400));
        let start = |options: &str, then: &str| {
            ranks(&format!("--grace 0 {options}"), &format!("{WRITE}; {then}")).spawn()
        };
        // The word that n1's rank has ended is behind all its output.
        let writer = format!("{WRITE}; touch sent; exec sleep 600");
        let script = format!(
            "[ $PRUN_RANK = 1 ] || {{ {writer}; }}; {}; exit 7",
            await_file("sent")
        );
        let failing = ranks("--grace 0 -H n1,head", &script).spawn();
        let late = start("-H n2 --timeout 7", "exec sleep 600");
        let mut interrupted = start("-H n3", "touch written; exec sleep 600");
        let pooled = start("--pool -n 1", "exit 7");
        interrupted.until("all is written", |_| {
            std::path::Path::new("written").exists()
        });
        interrupted.signal("INT");
        all_arrives(interrupted, 130);
        all_arrives(failing, 7);
        all_arrives(late, 124);
        all_arrives(pooled, 7);
        sh("prunctl pool stop").ok();
    });
}

#[test]
fn an_agent_under_slurm_stays_until_its_output_has_arrived() {
    Site::cluster(2).slurm().as_user().run(|| {
        let jobs = [(1, 0), (2, 7)].map(|(number, status)| {
            node(number).throttle(400);
            let line = format!("salloc -Q -w n{number} prun sh -c '{WRITE}; exit {status}'");
            (sh(line).spawn(), status)
        });
        for (job, status) in jobs {
            all_arrives(job, status);
        }
    });
}
