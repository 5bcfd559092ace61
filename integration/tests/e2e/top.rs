//! `prunctl top`, and `prunctl` on the hosts where a job has ranks.

use prun_integration::*;
use serde_json::{Value, json};

use crate::terminal::{PROMPT, Terminal};

const SLEEPERS: &str = "sh -c 'echo; exec sleep 600'";

#[track_caller]
fn top(words: &str) -> Value {
    let line = format!("prunctl top --json --interval 0.2 {words}");
    serde_json::from_str(&sh(line).ok().stdout).unwrap()
}

fn column(top: &Value, key: &str) -> Value {
    let ranks = top["ranks"].as_array().unwrap().iter();
    ranks.map(|rank| rank[key].clone()).collect()
}

#[test]
fn the_odd_ranks_come_first() {
    Site::cluster(2).as_user().run(|| {
        sh("prunctl top").exits(2).says("you have no job");
        let script = "case $PRUN_RANK in
            2) echo; exit 3 ;;
            4) echo; for spinner in 1 2 3; do while :; do :; done & done; wait ;;
            5) exec /usr/bin/python3 -c 'import signal; x = b\"x\" * (100 << 20); print(); signal.pause()' ;;
            *) echo; exec sleep 600 ;;
            esac";
        write("rank", script);
        let mut job = sh("exec prun --keep-going -H n1:4,n2:4 --bind-to none sh rank").spawn();
        job.await_lines(8);
        sh("prunctl signal STOP 6").ok();
        let mut seen = Value::Null;
        // The spinning rank is odd once it has had a fifth of a CPU.
        let odd = json!([["failed"], ["stopped"], ["high CPU"], ["high memory"], [], [], [], []]);
        let is_seen = within(120, || {
            seen = top("");
            column(&seen, "odd") == odd
        });
        sh("prunctl signal STOP 4").ok();
        assert!(is_seen, "{seen}");
        assert_eq!(column(&seen, "rank"), json!([2, 6, 4, 5, 0, 1, 3, 7]));
        assert_eq!((&seen["schema"], &seen["size"]), (&json!(1), &json!(8)));
        assert_eq!(seen["cpu_percent"]["most"], seen["ranks"][2]["cpu_percent"]);
        assert_eq!(seen["ranks"][3]["host"], "n2");

        // Its mean since the start would still be above 0.
        eventually("it is idle", || top("")["cpu_percent"]["most"] == 0.0);
        assert_eq!(column(&top("--sort memory --rows 1"), "rank"), json!([5]));
        assert_eq!(column(&top("--sort rank --rows 3"), "rank"), json!([0, 1, 2]));
        let text = sh("prunctl top --interval 0.1").ok().quiet().stdout;
        for line in ["ranks:  5 sleeping, 2 stopped, 1 ended\n", "\nstopped: 2 ranks on n2: 4,6\n"] {
            assert!(text.contains(line), "{text}");
        }
        let table = Vec::from_iter(text.split_once("\n\n").unwrap().1.lines());
        assert!(table.len() == 9 && table[1].ends_with("exited with status 3  failed"), "{text}");
        sh("prunctl top --interval 0").exits(2).says("at least 0.1 seconds");
        job.signal("TERM");
        job.wait();
    });
}

#[test]
fn the_live_view_fits_the_screen_takes_keys_and_restores_the_terminal() {
    Site::isolated().run(|| {
        let mut job = sh(format!("exec prun -n 40 --oversubscribe {SLEEPERS}")).spawn();
        job.await_lines(40);
        eventually("all have settled", || {
            column(&top(""), "odd") == json!(vec![json!([]); 40])
        });
        let mut terminal = Terminal::open();
        terminal.run("stty rows 20 cols 100");
        let settings = terminal.run("stty -g");
        terminal.types("prunctl top --interval 0.1\n");
        terminal.shows("1-13 of 40");
        terminal.types("\x1b[B");
        terminal.shows("2-14 of 40");
        terminal.types("G");
        terminal.shows("28-40 of 40");
        sh("prunctl signal STOP 33").ok();
        terminal.shows("stopped: 1 rank on ");
        terminal.types("o");
        terminal.shows("1-12 of 40");
        terminal.types("\x1a");
        terminal.shows("\x1b[?1049l");
        terminal.shows(PROMPT);
        terminal.types("fg\n");
        let screen = terminal.shows("1-12 of 40");
        assert!(screen.contains("ODD\r\n\x1b[K  33  "), "{screen:?}");
        for key in ["q", "\x03"] {
            terminal.types(key);
            terminal.shows("\x1b[?1049l");
            terminal.shows(PROMPT);
            assert_eq!(terminal.run("stty -g"), settings);
            terminal.types("prunctl top\n");
            terminal.shows("of 40");
        }
        job.signal("TERM");
        terminal.shows("has ended");
    });
}

#[test]
fn prunctl_works_from_a_host_where_the_job_has_ranks() {
    Site::cluster(3).as_user().run(|| {
        let mut job = sh(format!("exec prun --fanout 1 -H n1,n2,n3:2 {SLEEPERS}")).spawn();
        job.await_lines(4);
        let on = |host: &str, words: &str| sh(format!("ssh {host} {} {words}", built("prunctl")));
        let headline = format!("job {}@head: running, 4 ranks on 3 hosts", job.pid());
        let text = on("n3", "ps").ok().stdout;
        assert!(
            text.starts_with(&headline) && text.contains("0  n1"),
            "{text}"
        );
        assert_eq!(sh("prunctl ps --brief").ok().lines().len(), 1);
        assert!(on("n3", "top --interval 0.1").ok().stdout.contains("3  n3"));
        assert!(on("n2", "stacks").ok().stdout.contains("4 ranks: "));
        let as_root = node(3).administer(&format!("{} ps --json", built("prunctl")));
        assert_eq!(as_root, "{\"jobs\":[],\"schema\":1}\n");

        // A command means the job that was started on its host, unless it names another.
        let mut own = sh(format!("exec ssh n3 {} -n 1 \"{SLEEPERS}\"", built("prun"))).spawn();
        own.await_lines(1);
        assert_eq!(on("n3", "ps --brief").ok().lines().len(), 2);
        on("n3", &format!("signal STOP 0 --job {}", job.pid())).ok();
        on("n3", "signal KILL").ok();
        own.wait().exits(137);
        eventually("it is stopped", || {
            top("")["ranks"][0]["state"] == "stopped"
        });

        // A signal must not wait for a launcher that is suspended, and strike later.
        job.signal("STOP");
        on("n2", "signal KILL")
            .exits(125)
            .says("its launcher on head does not answer");
        job.signal("CONT");
        on("n2", "signal TERM 3").ok();
        job.wait().exits(143).says("rank 3 on n3");
        on("n3", "ps").ok().says("you have no job");
    });
}

#[test]
fn prunctl_finds_a_pools_job_on_the_host_that_runs_it() {
    Site::cluster(2).as_user().run(|| {
        sh("prunctl pool start -H n1:2,n2:2").ok();
        for hosts in ["n2:2", "n1:1,n2:1"] {
            let mut job = sh(format!("exec prun --pool -H {hosts} {SLEEPERS}")).spawn();
            job.await_lines(2);
            sh(format!("ssh n2 {} signal TERM 1", built("prunctl"))).ok();
            job.wait().exits(143);
        }
        sh("prunctl pool stop").ok();
    });
}

mod platforms {
    use prun_integration::*;

    #[test]
    #[ignore = "slow; `make test-platforms` runs it"]
    fn ten_thousand_ranks_fit_in_a_few_lines() {
        Site::cluster(4).deadline(600).run(|| {
            let hosts = "n1:2500,n2:2500,n3:2500,n4:2500";
            let job = sh(format!("exec prun -H {hosts} --bind-to none sleep 600"));
            let job = job.deadline(300).spawn();
            let mut text = String::new();
            let mut shows = |line: &str| {
                let is_shown = within(300, || {
                    text = sh("prunctl top --rows 10").run().stdout;
                    text.contains(line)
                });
                assert!(is_shown, "no {line:?} in {text}");
                text.clone()
            };
            shows("ranks:  10000 sleeping\n");
            sh("prunctl signal STOP 5000-7499,9999").ok();
            let text = shows("ranks:  7499 sleeping, 2501 stopped\n");
            assert!(
                text.contains("\nstopped: 2501 ranks on n3, n4: 5000-7499,9999\n"),
                "{text}"
            );
            let is_short = |line: &str| line.len() <= 80;
            assert!(
                text.lines().count() == 17 && text.lines().all(is_short),
                "{text}"
            );
            job.signal("TERM");
            job.wait().exits(143);
        });
    }
}
