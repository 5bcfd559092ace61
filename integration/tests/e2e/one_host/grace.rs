//! The time that ranks have to save their work, with no option given.

use prun_integration::{Inventory, Site, cmd, read, sh, write};

use crate::jobs::{await_file, ranks};

/// Prints a line when it is ready. On SIGTERM it ignores further ones, and saves for four seconds.
const SAVER: &str = "#!/bin/sh
trap 'trap \"\" TERM; sleep 4; echo saved >checkpoint.$1; exit' TERM
: >ready.$1; echo; sleep 600 & wait
";

#[test]
fn a_rank_that_handles_the_signal_can_save_however_the_job_ends() {
    Site::cluster(1).as_user().run(|| {
        write("saver", SAVER);
        let before = Inventory::take();
        let failing = format!(": -n 1 sh -c '{}; exit 3'", await_file("ready.failure"));
        let cases = [
            ("term", "-n 1 ./saver term", "TERM", 143),
            ("kill", "-n 1 ./saver kill", "KILL", 137),
            ("remote", "-H n1 ./saver remote", "KILL", 137),
            (
                "group",
                "-n 1 sh -c 'timeout 600 ./saver group; true'",
                "TERM",
                143,
            ),
            (
                "helper",
                "-n 1 sh -c 'setsid -f ./saver helper; exec sleep 600'",
                "TERM",
                143,
            ),
            ("failure", &format!("-n 1 ./saver failure {failing}"), "", 3),
        ];
        let mut jobs = cases.map(|(_, line, ..)| sh(format!("exec prun {line}")).spawn());
        for (job, (.., signal, _)) in jobs.iter_mut().zip(cases) {
            job.await_lines(1);
            if !signal.is_empty() {
                job.signal(signal);
            }
        }
        for (job, (.., signal, status)) in jobs.into_iter().zip(cases) {
            let outcome = job.wait().exits(status);
            if signal != "KILL" {
                outcome.says("waiting up to 30 s after SIGTERM for saver");
            }
        }
        before.restored();
        for (name, ..) in cases {
            assert_eq!(read(format!("checkpoint.{name}")), "saved\n");
        }
    });
}

#[test]
fn a_checkpoint_is_written_when_slurm_warns_of_the_time_limit() {
    Site::cluster(2).slurm().as_user().run(|| {
        write("saver", SAVER);
        write(
            "job",
            "#!/bin/sh\nexec prun sh -c 'exec ./saver $PRUN_RANK'\n",
        );
        let both = |name: &str| {
            [0, 1]
                .map(|rank| await_file(&format!("{name}.{rank}")))
                .join("; ")
        };
        // This is the signal that `--signal=B:TERM@20` sends.
        sh(format!(
            "id=$(sbatch --parsable -N2 -n2 job); {}; scancel --batch --signal=TERM $id; {}",
            both("ready"),
            both("checkpoint")
        ))
        .ok();
    });
}

#[test]
fn a_rank_in_a_pool_can_save_when_prun_is_killed_or_the_pool_stops() {
    Site::cluster(2).slurm().as_user().run(|| {
        write("saver", SAVER.replace("sleep 4", "sleep 7"));
        let ready = format!("{}; {}", await_file("ready.kill"), await_file("ready.stop"));
        let script = format!(
            "prunctl pool start; prun --pool -n 1 ./saver stop & prun --pool -n 1 ./saver kill &
            {ready}; kill -9 $!; sleep 4; prunctl pool stop; wait"
        );
        cmd("salloc")
            .args(["-N2", "-n2", "bash", "-c", &script])
            .ok();
        assert_eq!(
            read("checkpoint.kill") + &read("checkpoint.stop"),
            "saved\nsaved\n"
        );
    });
}

#[test]
fn a_rank_that_ignores_the_signal_is_waited_for_only_on_request() {
    Site::isolated().run(|| {
        // A shell blocks signals while it forks, and so looks like a handler for that moment.
        let script = "trap '' TERM; (sleep 1; echo) & sleep 9; echo finished";
        let options = ["", "--grace 60"];
        let mut jobs = options.map(|it| ranks(&format!("-n 1 {it}"), script).spawn());
        for job in &mut jobs {
            job.await_lines(1);
            job.signal("TERM");
        }
        let finished = jobs.map(|job| job.wait().exits(143).stdout.contains("finished"));
        assert_eq!(finished, [false, true]);
    });
}

#[test]
fn a_period_that_was_asked_for_holds_though_it_equals_the_default() {
    Site::isolated().run(|| {
        sh("prun --grace 30 --timeout 1 -n 1 sh -c 'trap \"\" TERM; sleep 5; echo saved'")
            .exits(124)
            .prints(["saved"]);
    });
}

#[test]
fn a_host_behind_a_jump_hosts_shared_connection_can_save() {
    Site::cluster(2).as_user().run(|| {
        write("saver", SAVER);
        write(
            "ssh_config",
            "Host n2\n ProxyJump n1\nHost *\n ControlMaster auto\n ControlPath ~/.ssh/%h\n ControlPersist 600\n",
        );
        sh("cat ssh_config >>~/.ssh/config").ok();
        let failing = format!("-H head sh -c '{}; exit 3'", await_file("ready.far"));
        sh(format!("prun -H n2 ./saver far : {failing}")).exits(3);
        assert_eq!(read("checkpoint.far"), "saved\n");
    });
}
