//! The harness itself: were it broken, every other test could pass in vain.

use prun_integration::{Inventory, Mpi, Site, checkout, eventually, node, pmix_program, sh, write};

#[test]
#[should_panic(expected = "expected status 0")]
fn a_failing_body_fails_its_test() {
    Site::host().run(|| {});
    Site::host().run(|| drop(sh("false").ok()));
}

#[test]
#[should_panic(expected = "still running after 1 s")]
fn a_hung_command_fails_its_test() {
    sh("sleep 600").deadline(1).run();
}

#[test]
fn the_user_runs_the_checkout_and_the_peers_on_any_node() {
    Site::cluster(2).as_user().run(|| {
        sh(format!(
            "ssh n2 'id -un; hostname; test -r {}/Cargo.toml'",
            checkout()
        ))
        .ok()
        .prints(["user", "n2"]);
        if Mpi::Mpich5.have() {
            sh(format!("ssh n1 {}", Mpi::Mpich5.program("hello")))
                .ok()
                .prints(["rank 0 of 1, sum 0, 1 on this node"]);
        }
    });
}

#[test]
#[ignore = "checks the peers, whose launchers sometimes hang"]
fn each_mpi_runs_under_its_own_launcher() {
    Site::isolated().run(|| {
        for mpi in Mpi::installed() {
            sh(format!("{} -n 2 {}", mpi.launcher(), mpi.program("hello")))
                .envs(mpi.env())
                .ok()
                .prints((0..2).map(|rank| format!("rank {rank} of 2, sum 1, 2 on this node")));
        }
        if let Some(program) = pmix_program("pmix_exchange") {
            sh(format!("{} -n 2 {program}", Mpi::Ompi5.launcher()))
                .ok()
                .prints(["exchanged among 2"]);
        }
    });
}

#[test]
fn nodes_can_be_changed_and_leftovers_are_seen() {
    Site::cluster(2).run(|| {
        let before = Inventory::take();
        sh("ssh n1 'touch /dev/shm/left $TMPDIR/left; setsid sleep 600 &>/dev/null &'").ok();
        eventually("all three are seen", || before.additions().len() == 3);
        assert_eq!(node(1).logins(), ["head"]);
        node(1).crash();
        before.processes_ended();

        write("folder/file", "");
        node(2).hide("folder");
        node(2).remove_library("libhwloc.so");
        sh("ssh n2 ls $PWD/folder/file '/usr/lib/*/libhwloc.so*'")
            .exits(2)
            .prints([""; 0]);
        sh("ls folder/file /usr/lib/*/libhwloc.so*").ok();
        node(2).configure_sshd("DenyUsers user");
        sh("ssh n2 true")
            .as_user()
            .exits(255)
            .says("Permission denied");
        node(2).filter("tcp dport 22 reject with tcp reset");
        sh("ssh n2 true").exits(255).says("Connection refused");
    });
}
