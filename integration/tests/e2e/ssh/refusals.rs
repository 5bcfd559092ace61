//! Hosts on which a job cannot start.

use std::io::pipe;
use std::path::Path;

use prun_integration::{Inventory, Outcome, node, read, sh, write};

use super::{HOME, as_root_and_user, on_cluster, on_terminal};
use crate::jobs::{prun, ranks};

/// Requires that prun spoke once, and that no rank ran.
#[track_caller]
fn one_message(outcome: Outcome) -> Outcome {
    let messages = outcome
        .stderr
        .lines()
        .filter(|line| line.starts_with("prun:"))
        .count();
    assert_eq!(messages, 1, "{outcome}");
    assert!(!Path::new("ran").exists(), "a rank ran\n{outcome}");
    outcome
}

#[test]
fn one_message_lists_every_failed_host_with_what_ssh_said() {
    as_root_and_user(6, || {
        node(2).configure_sshd("DenyUsers root user");
        node(4).crash();
        node(5).configure_sshd(
            "ForceCommand echo 'Access denied: you have no job on this node'; exit 1",
        );
        let before = Inventory::take();
        for tree in ["--no-tree", "--fanout 2", "--fanout 1"] {
            let job = ranks(&format!("-H n1,n2,nowhere,n3,n4,n5,n6 {tree}"), "touch ran");
            one_message(job.deadline(30).exits(125))
                .says("n2")
                .says("Permission denied")
                .says("nowhere")
                .says("Could not resolve hostname")
                .says("n4")
                .says("Connection refused")
                .says("n5")
                .says("you have no job on this node")
                .never_says("n6");
            before.restored();
        }
    });
}

#[test]
fn many_hosts_with_one_fault_give_a_short_message() {
    on_cluster(1, || {
        let outcome = one_message(ranks("-H n1,typo[1-40]", "touch ran").exits(125)).says("typo");
        assert!(outcome.stderr.lines().count() <= 12, "{outcome}");
    });
}

#[test]
fn a_prompt_for_a_host_key_or_password_fails_rather_than_waits() {
    on_cluster(3, || {
        write(
            "/etc/ssh/ssh_config",
            read("/etc/ssh/ssh_config").replace("BatchMode yes", ""),
        );
        write(
            "/run/cluster/known_hosts",
            format!("n1,n3 {}", read("/run/cluster/key.pub")),
        );
        node(3).configure_sshd("AuthenticationMethods password");
        let before = Inventory::take();
        let (reader, _keyboard) = pipe().unwrap();
        let job = on_terminal("prun -H n1,n2,n3 true").with(|job| _ = job.stdin(reader));
        let outcome = job.deadline(20).exits(125);
        for part in [
            "n2",
            "Host key verification failed",
            "n3",
            "Permission denied",
        ] {
            assert!(outcome.stdout.contains(part), "{part}\n{outcome}");
        }
        before.restored();
    });
}

#[test]
fn hosts_that_never_answer_are_named_when_the_time_is_up() {
    on_cluster(4, || {
        node(2).plug(false);
        // As when a home folder's file server is down. This ends when the connection does.
        write(
            format!("{HOME}/.bashrc"),
            "[ $(hostname) != n3 ] || { cat >/dev/null; exit; }",
        );
        let before = Inventory::take();
        let job = ranks("-H n1,n2,n3,n4 --start-timeout 4", "touch ran").deadline(20);
        one_message(job.exits(125))
            .says("n2")
            .says("n3")
            .says("--start-timeout")
            .never_says("n4");
        before.restored();
    });
}

#[test]
fn a_start_that_hangs_yields_to_a_signal_or_the_jobs_timeout() {
    on_cluster(2, || {
        node(2).plug(false);
        let before = Inventory::take();
        for (signal, status) in [("INT", 130), ("KILL", 137)] {
            let logins = node(1).logins().len();
            let mut job = prun("-H n1,n2 --start-timeout 600 true")
                .deadline(20)
                .spawn();
            job.until("n1 is reached", |_| node(1).logins().len() > logins);
            job.signal(signal);
            job.wait().exits(status);
            before.restored_within(3);
        }
        prun("-H n1,n2 --start-timeout 600 --timeout 1 true")
            .deadline(20)
            .exits(124)
            .says("n2");
        before.restored();
    });
}

#[test]
fn a_missing_ssh_or_a_host_that_looks_like_an_option_is_refused() {
    on_cluster(1, || {
        one_message(prun("-H n1 --ssh no-such-ssh true").exits(125)).says("no-such-ssh");
        write("hosts", "-oProxyCommand=false\n");
        prun("--hostfile hosts true").exits(2).says("hosts");
    });
}

#[test]
fn every_host_that_lacks_the_program_or_folder_is_listed() {
    on_cluster(4, || {
        write("project/deep/app", "#!/bin/sh\nexec sleep 600\n");
        node(2).hide("project");
        node(4).hide("project");
        let before = Inventory::take();
        one_message(prun("-H n1,n2,n3,n4 --fanout 2 project/deep/app").exits(127))
            .says("project/deep/app")
            .says("n2, n4")
            .never_says("n1");
        let outcome = one_message(prun("-H n1,n2,n3,n4 --wdir project/deep sleep 600").run());
        assert_ne!(outcome.status, 0);
        outcome.says("project/deep").says("n2, n4").never_says("n1");
        before.restored();
    });
}

#[test]
fn a_library_that_a_host_lacks_is_named() {
    on_cluster(3, || {
        write("empty.c", "void nothing(void) {}\n");
        write(
            "app.c",
            "#include <unistd.h>\nvoid nothing(void);\nint main(void) { nothing(); pause(); }\n",
        );
        sh("mkdir lib; cc -shared -o lib/libsolver.so empty.c; cc -o app app.c -Llib -lsolver -Wl,-rpath,$PWD/lib").ok();
        node(2).hide("lib");
        let before = Inventory::take();
        let job = prun("-H n1,n2,n3 --errfile-pattern err.%r ./app");
        one_message(job.exits(127)).says("n2").says("libsolver.so");
        before.restored();
    });
}
