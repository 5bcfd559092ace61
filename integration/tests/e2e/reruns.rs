//! `--report` and `--max-restarts`.

use prun_integration::*;
use serde_json::{Value, json};

fn report() -> Value {
    serde_json::from_str(&read("report.json")).unwrap()
}

#[test]
fn the_report_has_each_ranks_end_times_and_memory() {
    Site::cluster(2).as_user().run(|| {
        let hungry = "python3 -c 'import time; b = b\"x\" * (200 << 20); time.sleep(0.3)'";
        let line = format!(
            "prun --report report.json --keep-going -H n1:2,n2 -n 1 {hungry} : -n 1 sh -c 'exit 3' : -n 1 sh -c 'sleep 1; kill -SEGV $$'"
        );
        sh(line).exits(3);
        let report = report();
        assert_eq!((&report["schema"], &report["status"]), (&json!(1), &json!(3)));
        assert_eq!(report["failure"]["kind"], "rank");
        assert_eq!(report["failure"]["rank"], 1);
        let ranks = report["ranks"].as_array().unwrap();
        let column = |key: &str| -> Value { ranks.iter().map(|rank| rank[key].clone()).collect() };
        assert_eq!(column("host"), json!(["n1", "n1", "n2"]));
        assert_eq!(column("status"), json!([0, 3, 139]));
        assert_eq!(column("signal"), json!([null, null, 11]));
        let number = |rank: usize, key: &str| ranks[rank][key].as_f64().unwrap();
        assert!((200e6..400e6).contains(&number(0, "peak_memory_bytes")));
        assert!(number(1, "peak_memory_bytes") < 100e6);
        assert!(number(0, "user_seconds") + number(0, "system_seconds") > 0.0);
        assert!(number(0, "elapsed_seconds") >= 0.3 && number(2, "elapsed_seconds") >= 1.0);
        assert!(number(2, "started") >= report["started"].as_f64().unwrap());
        assert!(report["elapsed_seconds"].as_f64().unwrap() >= number(2, "elapsed_seconds"));
    });
}

#[test]
fn every_kind_of_end_is_reported() {
    Site::isolated().run(|| {
        for (words, status, kind) in [
            ("-n 1 true", 0, Value::Null),
            ("-n 1 --timeout 0.2 sleep 600", 124, json!("timeout")),
            ("-n 1 ./missing", 127, json!("program")),
            ("-n 2 -H localhost:1 true", 2, json!("request")),
            ("-n 1 --preload-files missing true", 2, json!("request")),
        ] {
            sh(format!("prun --report report.json {words}")).exits(status);
            assert_eq!(
                (&report()["status"], &report()["failure"]["kind"]),
                (&json!(status), &kind)
            );
        }
        let mut job =
            sh("exec prun --report report.json -n 1 sh -c 'echo; exec sleep 600'").spawn();
        job.await_lines(1);
        job.signal("TERM");
        job.wait().exits(143);
        assert_eq!(report()["ranks"][0]["signal"], 15);
        sh("prun --report no/report.json -n 1 echo ran")
            .exits(2)
            .says("no/report.json")
            .prints([""; 0]);
        sh("prun --report /dev/full -n 1 true")
            .exits(125)
            .says("No space left");
    });
}

#[test]
fn a_report_overwrites_neither_output_nor_a_program() {
    Site::isolated().run(|| {
        for name in ["-", "/dev/stdout", "/dev/fd/3"] {
            sh(format!("prun --report {name} -n 1 echo kept >log 3>&1")).ok();
            let log = read("log");
            let json = log.strip_prefix("kept\n").expect(&log);
            assert_eq!(serde_json::from_str::<Value>(json).unwrap()["status"], 0);
        }
        sh("cp /bin/true app; echo '#!/bin/sh' >script").ok();
        for words in ["--report ./app", "--report-pid ./app", "--report script"] {
            sh(format!("prun -n 1 {words} true"))
                .exits(2)
                .says("this is a program");
        }
        sh("cmp app /bin/true && grep -q bin/sh script").ok();
    });
}

#[test]
fn a_failed_job_is_run_again_with_its_input() {
    Site::isolated().run(|| {
        let before = Inventory::take();
        let rank =
            "-n 1 sh -c 'echo $PRUN_RESTART_COUNT $(cat); [ $PRUN_RESTART_COUNT = 2 ] || exit 7'";
        sh(format!(
            "prun --max-restarts 5 --report report.json --output-filename out {rank}"
        ))
        .stdin("input")
        .ok()
        .prints(["0 input", "1 input", "2 input"])
        .says("exited with status 7\nprun: restart 2 of 5\n")
        .never_says("pipe");
        assert_eq!(read("out/1/rank.0/stdout"), "0 input\n1 input\n2 input\n");
        assert_eq!(report()["restarts"][1]["status"], 7);
        assert_eq!(report()["failure"], Value::Null);
        sh(format!("prun --max-restarts 1 {rank}"))
            .exits(7)
            .prints(["0", "1"]);
        sh(format!("echo input | prun --max-restarts 1 {rank}"))
            .exits(7)
            .prints(["0 input", "1 input"]);
        sh("prun --max-restarts 3 -n 1 ./missing")
            .exits(127)
            .never_says("restart");
        sh("prun --max-restarts many -n 1 true")
            .exits(2)
            .says("--max-restarts");
        before.restored();
    });
}

#[test]
fn every_run_gets_all_of_a_pipe_and_what_none_reads_stays_there() {
    Site::cluster(1).run(|| {
        let rank =
            "sh -c '[ $PRUN_RESTART_COUNT = 2 ] || { head -n 9000 >/dev/null; exit 7; }; cksum'";
        let whole = sh("seq 300000 | cksum").ok().stdout;
        for place in ["-n 1", "-H n1"] {
            sh(format!("seq 300000 | prun --max-restarts 2 {place} {rank}"))
                .ok()
                .prints(whole.lines());
        }
        sh("seq 3 | { prun --max-restarts 1 -n 1 sh -c 'read x; echo got $x'; cat; }")
            .ok()
            .prints(["got 1", "2", "3"]);
        sh("echo in | TMPDIR=/proc prun --max-restarts 1 -n 1 sh -c 'cat; exit 7'")
            .exits(7)
            .prints(["in"])
            .says("cannot restart: the input could not be kept");
    });
}

#[test]
fn a_restarted_job_and_one_in_a_pool_get_the_first_runs_variables() {
    Site::cluster(1).as_user().run(|| {
        let names = "sh -c 'env | cut -d= -f1 | sort >$0$PRUN_RESTART_COUNT; [ $PRUN_RESTART_COUNT = 1 ]'";
        for place in ["-n 1", "-H n1"] {
            sh(format!(
                "prun --max-restarts 1 {place} {names} plain; diff plain0 plain1
                prunctl pool start {}; prun --pool --max-restarts 1 -n 1 {names} pool; prunctl pool stop
                diff plain0 pool0; diff plain0 pool1",
                place.replace("-n 1", "-H head")
            ))
            .ok();
        }
    });
}

#[test]
fn a_signal_or_the_time_limit_ends_the_restarts() {
    Site::isolated().run(|| {
        let endless = "prun --max-restarts 1000000";
        let rank =
            "sh -c 'echo $PRUN_RESTART_COUNT; [ $PRUN_RESTART_COUNT = 2 ] && exec sleep 600'";
        let mut job = sh(format!("exec {endless} -n 1 {rank}")).spawn();
        job.await_lines(3);
        job.signal("TERM");
        job.wait().exits(143).never_says("restart 3");

        let mut job = sh(format!("exec {endless} -n 2 sh -c 'echo; false'")).spawn();
        job.await_lines(10);
        job.signal("TERM");
        assert!(matches!(job.wait().status, 1 | 143));
        assert!(matches!(
            sh(format!("{endless} --timeout 1 -n 2 false")).run().status,
            1 | 124
        ));
    });
}
