//! What holds on one host holds across hosts.

use std::io::{Write, pipe};

use prun_integration::{Inventory, Mpi, Process, Site, built, cmd, node, script, sh, write};

use super::{HOME, as_root_and_user, on_cluster, on_terminal};
use crate::jobs::{IDLE, await_file, prun, ranks};

#[test]
fn the_fault_scenarios_hold_through_a_tree() {
    Site::cluster(2).run(|| {
        let launcher = [&built("prun"), "-H", "n1,n2", "--fanout", "1"];
        cmd(script("faults"))
            .arg("--remote")
            .args(launcher)
            .deadline(280)
            .ok();
    });
}

#[test]
fn variables_are_forwarded_less_those_of_this_host_or_an_enclosing_job() {
    on_cluster(1, || {
        write(format!("{HOME}/.bashrc"), "export SITE=n1 MINE=overridden");
        let local = [
            "HOSTNAME",
            "DISPLAY",
            "SSH_CONNECTION",
            "SSH_AUTH_SOCK",
            "SSH_TTY",
            "XDG_RUNTIME_DIR",
            "KRB5CCNAME",
            "SLURM_PROCID",
            "PMI_FD",
            "PMI_RANK",
            "PMIX_NAMESPACE",
            "PMIX_SERVER_URI4",
            "OMPI_COMM_WORLD_RANK",
        ];
        let seen = |options: &str| {
            let job =
                prun(&format!("-H n1 {options} env")).envs(local.map(|name| (name, "of-the-head")));
            job.envs([
                ("MINE", "a"),
                ("NCCL_ONE", "1"),
                ("NCCL_TWO", "2"),
                ("PMIX_MCA_x", "y"),
            ])
            .ok()
        };
        let has = |options, wanted: &[&str], unwanted: &str| {
            let outcome = seen(options);
            for line in wanted {
                assert!(outcome.lines().contains(line), "{options}: no {line}");
            }
            let stray = outcome.stdout.lines().find(|line| line.contains(unwanted));
            assert_eq!(stray, None, "{options}");
        };
        has(
            "",
            &["MINE=a", "SITE=n1", "NCCL_ONE=1", "PMIX_MCA_x=y"],
            "of-the-head",
        );
        has(
            "-x DISPLAY",
            &["DISPLAY=of-the-head"],
            "HOSTNAME=of-the-head",
        );
        has(
            "--forward-env none -x NCCL_*",
            &["NCCL_ONE=1", "NCCL_TWO=2", "SITE=n1"],
            "MINE=a",
        );
    });
}

#[test]
fn ranks_start_in_the_callers_folder_or_not_at_all() {
    on_cluster(2, || {
        write("it's $here/deep/file", "");
        node(2).hide("it*");
        let folder = std::fs::canonicalize("it's $here/deep").unwrap();
        let job = |hosts| prun(hosts).with(|job| _ = job.current_dir(&folder));
        job("-H n1 pwd").ok().prints([folder.to_str().unwrap()]);
        job("-q -H n2 pwd")
            .exits(125)
            .says("n2: cannot start the ranks: cannot enter the working directory")
            .prints([""; 0]);
    });
}

#[test]
fn values_stay_out_of_every_argument_list() {
    on_cluster(2, || {
        let mut job = ranks("-H n1,n2 --fanout 1 -v -v", IDLE)
            .env("TOKEN", "hunter2")
            .spawn();
        job.await_lines(2);
        assert!(
            Process::all()
                .iter()
                .all(|process| !process.command.contains("hunter2"))
        );
        job.signal("TERM");
        job.wait().never_says("hunter2");
    });
}

#[test]
fn a_report_names_the_rank_and_host_at_the_bottom_of_the_tree() {
    as_root_and_user(3, || {
        let before = Inventory::take();
        let script = "[ $PRUN_RANK = 2 ] || exec sleep 600; echo last words >&2; kill -BUS $$";
        let job = ranks("-H n1,n2,n3 --fanout 1 --errfile-pattern err.%r", script);
        job.exits(135)
            .says("rank 2")
            .says("n3")
            .says("SIGBUS")
            .says("last words")
            .never_says("n2");
        prun("-H n1,n2,n3 --fanout 1 --timeout 2 sleep 600").exits(124);
        before.restored();
    });
}

#[test]
fn a_far_rank_prompts_and_is_answered() {
    on_cluster(2, || {
        let (reader, mut keyboard) = pipe().unwrap();
        let script = "[ $PRUN_RANK = 0 ] || { printf 'Name? '; read name; echo hello $name; }";
        let job = ranks("-H n1,n2 --fanout 1 --stdin 1", script);
        let mut job = job.with(|job| _ = job.stdin(reader)).spawn();
        job.until("the prompt shows", |now| now.stdout == "Name? ");
        keyboard.write_all(b"Ada\n").unwrap();
        job.wait().exits(0).prints(["Name? hello Ada"]);

        prun("-H head,n1,n2 --fanout 1 --stdin all wc -c")
            .stdin([7; 700_000])
            .ok()
            .prints(["700000"; 3]);
        // One host's ranks end while the other's still read.
        let late = "[ $PRUN_RANK = 0 ] || exec echo $$ >pid
            until [ -s pid ] && [ ! -e /proc/$(cat pid) ]; do sleep 0.02; done; wc -l";
        sh(format!(
            "seq 300000 | prun -H n1,n2 --stdin all bash -c '{late}'"
        ))
        .ok()
        .prints(["300000"]);
        let each = "seq 2 | while read -r item; do prun -H head,n1 true; echo $item; done";
        sh(each).ok().prints(["1", "2"]);
    });
}

#[test]
fn ctrl_c_reaches_the_ranks_and_spares_the_logins() {
    on_cluster(2, || {
        let before = Inventory::take();
        let (reader, mut keyboard) = pipe().unwrap();
        write(
            "rank",
            "#!/bin/sh\ntrap 'echo saved; exit' INT; echo ready; while :; do sleep 0.1; done\n",
        );
        let job = on_terminal("exec prun -H n1,n2 --fanout 1 --grace 600 ./rank");
        let mut job = job.with(|job| _ = job.stdin(reader)).spawn();
        job.until("the ranks run", |now| {
            now.stdout.matches("ready").count() == 2
        });
        keyboard.write_all(b"\x03").unwrap();
        let outcome = job.wait().exits(130);
        assert_eq!(outcome.stdout.matches("saved").count(), 2, "{outcome}");
        before.restored();
    });
}

#[test]
fn killing_prun_cleans_every_node_within_3_seconds() {
    as_root_and_user(4, || {
        let before = Inventory::take();
        let stubborn = format!("trap '' TERM HUP; setsid sleep 600 & {IDLE}");
        let mut job = ranks("-H head,n[1-4] -N 2 --fanout 1 --grace 1", &stubborn).spawn();
        job.await_lines(10);
        job.signal("KILL");
        before.restored_within(3);

        if Mpi::Ompi4.have() {
            let mut job = prun("-H n1:2,n2:2 --fanout 1")
                .arg(Mpi::Ompi4.program("mpi_idle"))
                .spawn();
            job.await_lines(4);
            job.signal("KILL");
            before.restored_within(3);
        }
    });
}

#[test]
fn a_slow_start_names_the_awaited_hosts_on_a_terminal_only() {
    on_cluster(3, || {
        write(
            format!("{HOME}/.bashrc"),
            format!("[ $(hostname) != n2 ] || {}", await_file("~/go")),
        );
        let (reader, _keyboard) = pipe().unwrap();
        let plain = prun("-H n1,n2,n3 true").spawn();
        let mut shown = on_terminal("prun -H n1,n2,n3 true")
            .with(|job| _ = job.stdin(reader))
            .spawn();
        shown.until("only n2 is awaited", |now| {
            let mut drawings = now.stdout.split(['\r', '\n']);
            drawings.any(|line| line.contains("n2") && !line.contains("n1") && !line.contains("n3"))
        });
        write(format!("{HOME}/go"), "");
        shown.wait().exits(0);
        plain.wait().exits(0).quiet();
    });
}

#[test]
fn timing_lists_each_phase() {
    on_cluster(1, || {
        let outcome = prun("-H n1 --timing true").ok();
        for phase in [
            "start agents",
            "place ranks",
            "start ranks",
            "run",
            "clean up",
        ] {
            let timed =
                |line: &str| line.contains(phase) && line.contains(|c: char| c.is_ascii_digit());
            assert!(outcome.stderr.lines().any(timed), "{phase}\n{outcome}");
        }
    });
}
