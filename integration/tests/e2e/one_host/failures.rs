//! Exit statuses, reports, time limits and the grace period.

use std::path::Path;

use prun_integration::{Inventory, Process, Site, read, sh, write};

use crate::jobs::{await_file, prun, ranks};

#[test]
fn a_report_names_the_first_rank_its_host_the_cause_and_its_last_words() {
    Site::isolated().run(|| {
        sh("hostname alder").ok();
        for (end, status, cause) in [("exit 7", 7, "status 7"), ("kill -SEGV $$", 139, "SIGSEGV")] {
            // The ranks' own stderr goes to files, which leaves only the report.
            let script = format!(
                "ulimit -c 0; [ $PRUN_RANK = 5 ] || exec sleep 600
                seq -f 'line %g' 500 >&2; printf 'last words' >&2; {end}"
            );
            let outcome = ranks("-n 8 -q --errfile-pattern err.%r", &script).exits(status);
            let headline = outcome.stderr.lines().next().unwrap_or_default();
            for part in ["rank 5", "alder", cause] {
                assert!(
                    headline.contains(part),
                    "no {part:?} in the first line\n{outcome}"
                );
            }
            assert!(
                outcome.stderr.lines().count() <= 15 && outcome.stdout.is_empty(),
                "{outcome}"
            );
            outcome
                .says("line 500")
                .says("last words")
                .never_says("SIGTERM");
        }
    });
}

#[test]
fn many_failures_give_one_report() {
    Site::isolated().run(|| {
        let outcome = ranks("-n 64 -q", "exit 3").exits(3);
        assert_eq!(outcome.stderr.matches("exited").count(), 1, "{outcome}");
        assert!(outcome.stderr.lines().count() <= 4, "{outcome}");
    });
}

#[test]
fn a_report_stays_short_whatever_the_rank_printed() {
    Site::isolated().run(|| {
        let script = r"head -c 3000000 /dev/zero | tr '\0' x >&2; printf '\377\n' >&2; exit 1";
        let outcome = ranks("-n 1 --errfile-pattern err", script).exits(1);
        assert!((1..5000).contains(&outcome.stderr.len()), "{outcome}");
    });
}

#[test]
fn a_failing_ranks_output_arrives_in_full() {
    Site::isolated().run(|| {
        let script = "[ $PRUN_RANK = 1 ] || exec sleep 600; seq 200000; exit 255";
        let outcome = ranks("-n 2", script).exits(255);
        assert!(
            outcome
                .stdout
                .lines()
                .eq((1..=200_000).map(|n| n.to_string())),
            "{outcome}"
        );
    });
}

#[test]
fn a_rank_that_ends_well_early_or_closes_its_output_ends_nothing() {
    Site::isolated().run(|| {
        let script = format!(
            "case $PRUN_RANK in 0) echo gone;; *) exec >&- 2>&-; {}; touch finished;; esac",
            await_file("go")
        );
        let mut job = ranks("-n 2", &script).spawn();
        job.await_lines(1);
        write("go", "");
        job.wait().exits(0);
        assert!(Path::new("finished").exists());
    });
}

#[test]
fn keep_going_lets_the_others_finish() {
    Site::isolated().run(|| {
        let script = format!(
            "[ $PRUN_RANK = 1 ] || {{ echo $$ >pid; mv pid failed; exit 4; }}; {}
            while kill -0 $(cat failed) 2>/dev/null; do sleep 0.02; done; sleep 0.3; echo finished",
            await_file("failed")
        );
        ranks("-n 2 --keep-going --grace 0", &script)
            .exits(4)
            .prints(["finished"])
            .says("rank 0");
    });
}

#[test]
fn programs_that_cannot_run_give_a_shells_statuses() {
    Site::isolated().as_user().run(|| {
        write("data", "text");
        write("orphan", "#!/no/such/interpreter\n");
        write("folder/file", "");
        let once = |program: &str, status| {
            let outcome = prun("-n 8 -q")
                .arg(program)
                .exits(status)
                .says(program.trim_start_matches("./"));
            assert!(outcome.stderr.lines().count() <= 4, "{outcome}");
            outcome
        };
        once("no-such-program", 127);
        once("./no/such/program", 127);
        once("./data", 126);
        once("./folder", 126);
        once("./orphan", 127).says("interpreter");

        let before = Inventory::take();
        prun("-n 2 sleep 600 : -n 1 no-such-program")
            .exits(127)
            .says("no-such-program");
        before.restored_within(0);
    });
}

#[test]
fn a_missing_working_folder_is_named() {
    Site::isolated().run(|| {
        let outcome = prun("-n 2 --wdir /no/such/folder pwd")
            .run()
            .says("/no/such/folder");
        assert!(
            outcome.status != 0 && outcome.stdout.is_empty(),
            "{outcome}"
        );
    });
}

#[test]
fn a_timeout_asks_first_and_gives_124() {
    Site::isolated().run(|| {
        let script = "trap 'echo saved; exit 0' TERM; sleep 600 & wait";
        let job = ranks("-n 2 --timeout 2 --grace 600", script);
        job.exits(124).prints(["saved", "saved"]).says("time");
        prun("-n 2 --timeout 600 true").ok().quiet();
    });
}

#[test]
fn a_timeout_ends_a_job_whose_reader_has_stalled() {
    Site::isolated().run(|| {
        let mut job =
            sh("prun -n 2 --timeout 1 sh -c 'echo $$ >>pids; exec yes' | sleep 600").spawn();
        job.until("the ranks have ended", |_| {
            let pids = std::fs::read_to_string("pids").unwrap_or_default();
            let gone = |pid: &str| Process::get(pid.parse().unwrap()).is_none();
            pids.lines().filter(|pid| gone(pid)).count() == 2
        });
    });
}

#[test]
fn the_grace_period_lasts_as_long_as_it_is_told_to() {
    Site::isolated().run(|| {
        let script = format!(
            "[ $PRUN_RANK = 1 ] || {{ {}; rm ready; exit 3; }}
            trap 'sleep 3; echo saved >checkpoint; exit' TERM; touch ready; sleep 600 & wait",
            await_file("ready")
        );
        ranks("-n 2 --grace 0.1", &script).exits(3);
        assert!(!Path::new("checkpoint").exists());
        ranks("-n 2 --grace 600", &script).exits(3);
        assert_eq!(read("checkpoint"), "saved\n");
    });
}

#[test]
fn only_the_out_of_memory_killers_work_is_blamed_on_it() {
    // The guest has cgroups that a test may change. The limit leaves the rank far larger than prun.
    Site::guest().run(|| {
        let limited = "cd /sys/fs/cgroup; echo +memory >cgroup.subtree_control
            mkdir -p small; echo 128M >small/memory.max; echo $$ >small/cgroup.procs; cd /";
        let job = |program: &str| sh(format!("{limited}; prun -n 1 {program}")).deadline(200);
        job("tail /dev/zero").exits(137).says("memory");
        job("sh -c 'kill -KILL $$'")
            .exits(137)
            .says("SIGKILL")
            .never_says("memory");
        // Another process runs out of memory: in the rank's cgroup, or beside that of a large rank.
        job("sh -c '(tail /dev/zero 2>&- &) | cat; kill -KILL $$'")
            .exits(137)
            .never_says("memory");
        let hog = "(echo 0 >/sys/fs/cgroup/other/cgroup.procs; exec tail /dev/zero) 2>&-";
        sh("cd /sys/fs/cgroup; mkdir other; echo 32M >other/memory.max").ok();
        job(&format!("sh -c '{hog}; kill -KILL $$'"))
            .exits(137)
            .never_says("memory");
    });
}
