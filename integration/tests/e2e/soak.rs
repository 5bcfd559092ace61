//! `bin/soak`: a few rounds of it hold, and it catches a launcher that misbehaves.

use prun_integration::{Outcome, Site, built, cmd, script, write};

fn soak(options: &str, prun: &str) -> Outcome {
    let soak = cmd(script("soak")).args(options.split(' ')).arg(prun);
    soak.deadline(240).run()
}

#[test]
fn a_few_rounds_hold() {
    Site::isolated().run(|| {
        let only = "local,ssh,plain,exit,kill-rank,signal,kill-launcher,kill-agent,crash";
        soak(
            &format!("--seed 1 --rounds 6 --only {only}"),
            &built("prun"),
        )
        .exits(0);
    });
}

#[test]
fn a_sabotaged_launcher_is_caught() {
    Site::isolated().run(|| {
        for (fault, sabotage, complaint) in [
            ("exit", r#"prun "$@" || :"#, "status 0, not one of"),
            ("none", r#"prun "$@" | sed '/ 0$/d'"#, "lost line 0"),
            ("none", r#"prun "$@"; sleep 600"#, "hang: the launcher"),
            ("none", r#"sleep 600 & prun "$@""#, "left: process sleep"),
            (
                "none",
                r#"ssh n2 touch /dev/shm/x; prun "$@""#,
                "left: file",
            ),
        ] {
            write("bin/sabotaged", format!("#!/bin/sh\n{sabotage}\n"));
            let options = format!(
                "--seed 1 --rounds 1 --end-within 2 --only local,plain,usual,steady,{fault}"
            );
            let outcome = soak(&options, "bin/sabotaged").exits(1);
            assert!(outcome.stdout.contains(complaint), "{outcome}");
        }
    });
}
