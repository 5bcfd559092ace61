//! The processes that ranks leave in the background.

use prun_integration::{Inventory, Process, Site, read, sh, write};

use crate::jobs::{await_file, ranks};

/// Starts two helpers that hold none of the rank's streams, and prints their process ids.
const HELPERS: &str = "setsid sleep 600 </dev/null >/dev/null 2>&1 & echo $!
    sleep 600 </dev/null >/dev/null 2>&1 & echo $!";

#[test]
fn a_job_waits_for_whatever_holds_its_output_and_says_for_whom() {
    Site::isolated().run(|| {
        let slow_packer = format!("{}; gzip >packed.gz", await_file("go"));
        let mut job = sh(format!("prun -n 1 bash -c 'seq 1000 > >({slow_packer})'")).spawn();
        job.until("prun names it", |now| {
            now.stderr
                .contains("rank 0 has ended, and the job waits for bash")
        });
        write("go", "");
        job.wait().exits(0);
        sh("seq 1000 | cmp - <(gunzip <packed.gz)").ok();
    });
}

#[test]
fn late_output_reaches_a_slow_reader_in_full() {
    Site::isolated().run(|| {
        sh("prun -q -n 1 sh -c '(sleep 1.5; seq 1000000) &' | { sleep 2; tail -n 1; }")
            .ok()
            .prints(["1000000"]);
    });
}

#[test]
fn the_time_limit_ends_that_wait() {
    Site::isolated().run(|| {
        let before = Inventory::take();
        ranks("-n 2 --timeout 1", "setsid sleep 600 &").exits(124);
        before.restored_within(0);
    });
}

#[test]
fn helpers_outlive_a_job_that_succeeds_and_no_other() {
    Site::cluster(2).as_user().run(|| {
        let before = Inventory::take();
        for (options, end) in [("", "exit 3"), ("--keep-going", "exit $PRUN_RANK")] {
            let options = format!("-H head,n1,n2 --fanout 1 {options}");
            assert_ne!(
                ranks(&options, &format!("{HELPERS}; {end}")).run().status,
                0
            );
            before.restored();
        }
        ranks("-H head,n1,n2 --fanout 1", HELPERS).ok().quiet();
        let helpers = || Process::all().into_iter().filter(|it| it.name == "sleep");
        prun_integration::eventually("the agents have ended", || {
            Process::all()
                .iter()
                .all(|it| !it.name.starts_with("prun-"))
        });
        assert_eq!(helpers().count(), 6);
        helpers().for_each(|helper| helper.signal("KILL"));
        before.restored();
    });
}

#[test]
fn a_helper_that_cannot_stay_is_named_and_has_time_to_save() {
    Site::cluster(2).slurm().as_user().run(|| {
        let ready = await_file("ready.$PRUN_RANK");
        write(
            "helper",
            "#!/bin/sh\ntrap 'sleep 3; echo saved >>log; exit' TERM\n: >ready.$PRUN_RANK; sleep 600 & wait\n",
        );
        let rank = format!("sh -c 'setsid ./helper </dev/null >/dev/null 2>&1 & {ready}'");
        for job in [
            format!("salloc -Q -N2 -n2 prun {rank}"),
            format!("prunctl pool start -H n1,n2; prun --pool -N 1 -n 2 {rank}; prunctl pool stop"),
        ] {
            sh(format!("rm -f log ready.*; {job}")).ok().says("ending helper");
            assert_eq!(read("log"), "saved\nsaved\n");
        }
    });
}
