//! Delays that end nothing. Each lasts for a set time, since its length is what is tested.

use std::thread::sleep;
use std::time::Duration;

use prun_integration::{Process, Running, eventually, node, pmix_program, sh, write};

use super::{HOME, agent_on, on_cluster};
use crate::jobs::{await_file, printed_processes, prun, ranks};

const CHAIN: &str = "-H n1,n2,n3 --fanout 1 --liveness-timeout 3";
/// Twice the liveness timeout.
const LONG: Duration = Duration::from_secs(6);

/// Starts ranks that print their process ids, and later "done".
fn start(options: &str) -> (Running, Vec<Process>) {
    // Not dash, which does not itself stop while a child that it has just made is stopped.
    let script = format!("echo $$; {}; echo done", await_file("go"));
    let mut job = prun(options).args(["bash", "-c", &script]).spawn();
    let ranks = printed_processes(&mut job, 3);
    (job, ranks)
}

#[track_caller]
fn finish(job: Running) {
    write("go", "");
    let outcome = job.wait().exits(0).quiet();
    assert_eq!(outcome.stdout.matches("done").count(), 3, "{outcome}");
}

#[test]
fn a_short_stall_of_a_cable_or_an_agent() {
    on_cluster(3, || {
        // ssh would give up after two seconds.
        let impatient = "ServerAliveInterval 1\nServerAliveCountMax 1";
        write(format!("{HOME}/.ssh/config"), impatient);
        let (job, _) = start("-H n1,n2,n3 --fanout 1 --liveness-timeout 10");
        let agent = agent_on(&node(2));
        node(1).plug(false);
        agent.signal("STOP");
        sleep(Duration::from_secs(4));
        node(1).plug(true);
        agent.signal("CONT");
        finish(job);
    });
}

#[test]
fn an_outage_as_the_job_starts() {
    on_cluster(1, || {
        node(1).plug(false);
        let job = prun("-H n1 --start-timeout 18 hostname").spawn();
        sleep(Duration::from_secs(4));
        node(1).plug(true);
        job.wait().exits(0).prints(["n1"]);
    });
}

#[test]
fn a_long_ctrl_z() {
    on_cluster(3, || {
        let (job, ranks) = start(CHAIN);
        let pids: Vec<_> = ranks
            .iter()
            .map(|rank| rank.pid)
            .chain([job.pid()])
            .collect();
        let stopped = || {
            pids.iter()
                .filter_map(|&pid| Process::get(pid))
                .filter(|one| one.state == 'T')
                .count()
        };
        job.signal("TSTP");
        eventually("prun and the ranks stop", || stopped() == 4);
        sleep(LONG);
        assert_eq!(stopped(), 4);
        job.signal("CONT");
        finish(job);
    });
}

#[test]
fn prun_or_a_rank_held_by_a_debugger() {
    on_cluster(3, || {
        let (job, ranks) = start(CHAIN);
        job.signal("STOP");
        ranks[1].signal("STOP");
        sleep(LONG);
        job.signal("CONT");
        ranks[1].signal("CONT");
        finish(job);
    });
}

#[test]
fn a_reader_that_stalls() {
    on_cluster(3, || {
        let reader = format!("{{ read -r; sleep {}; wc -l; }}", LONG.as_secs());
        sh(format!("prun {CHAIN} seq 1000000 | {reader}"))
            .ok()
            .prints(["2999999"])
            .quiet();
    });
}

#[test]
fn a_rank_that_leaves_its_input_unread() {
    on_cluster(3, || {
        let script = format!("sleep {}; wc -c", LONG.as_secs());
        let job = ranks(&format!("{CHAIN} --stdin 2"), &script).stdin(vec![0; 20_000_000]);
        job.ok().prints(["0", "0", "20000000"]);
    });
}

#[test]
fn a_rank_that_is_late_for_a_fence() {
    on_cluster(3, || {
        let Some(fence) = pmix_program("pmix_fence") else {
            return;
        };
        let script = format!("[ $PRUN_RANK != 1 ] || {}; exec {fence}", await_file("go"));
        let mut job = ranks(&format!("{CHAIN} --start-timeout 5"), &script).spawn();
        job.await_lines(2);
        sleep(LONG);
        job.so_far().prints(["entered"; 2]);
        write("go", "");
        job.wait()
            .exits(0)
            .prints([["entered"; 3], ["left"; 3]].concat());
    });
}
