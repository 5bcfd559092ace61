//! `bin/soak` and `bin/soak-launches`: a short run of each holds, and catches a launcher that misbehaves.

use prun_integration::{Mpi, Outcome, Site, built, cmd, script, sh, write};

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

#[test]
fn short_launches_hold_unless_the_launcher_loses_something() {
    Site::isolated().run(|| {
        if ![Mpi::Ompi4, Mpi::Ompi5, Mpi::Mpich5]
            .into_iter()
            .all(Mpi::have)
        {
            return;
        }
        let run = |options: &str, prun: &str| {
            let soak = cmd(script("soak-launches")).args(options.split(' '));
            soak.arg(prun).deadline(240).run()
        };
        run("--seed 1 --launches 40", &built("prun")).exits(0);
        write(
            "bin/sabotaged",
            "#!/bin/sh\ntouch /dev/shm/x\nprun \"$@\" | sed 1d\n",
        );
        sh(format!("ln -s {} bin", built("prunctl"))).ok();
        let outcome = run("--seed 1 --launches 1 --patience 5", "bin/sabotaged").exits(1);
        for complaint in ["FAILED 1:", "LEFT /dev/shm/x", "0 of 1 launches held"] {
            assert!(outcome.stdout.contains(complaint), "{outcome}");
        }
    });
}
