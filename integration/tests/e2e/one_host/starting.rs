//! What a rank starts with: its program, arguments, variables, folder, signals and descriptors.

use prun_integration::{Process, Site, sh, write};

use crate::jobs::{IDLE, awkward_text_arrives, prun, ranks};

#[test]
fn each_rank_knows_its_place_in_every_launchers_words() {
    Site::isolated().run(|| {
        let numbers = "$PRUN_RANK $PRUN_LOCAL_RANK $PMIX_RANK $PMI_RANK $OMPI_COMM_WORLD_RANK \
            $OMPI_COMM_WORLD_LOCAL_RANK $MPI_LOCALRANKID";
        let sizes = "$PRUN_SIZE $PRUN_LOCAL_SIZE $PMI_SIZE $OMPI_COMM_WORLD_SIZE \
            $OMPI_COMM_WORLD_LOCAL_SIZE $MPI_LOCALNRANKS";
        ranks("-n 3", &format!("echo {numbers} of {sizes}"))
            .ok()
            .prints((0..3).map(|rank| format!("{}of 3 3 3 3 3 3", format!("{rank} ").repeat(7))));
    });
}

#[test]
fn each_program_has_its_own_ranks_variables_and_folder() {
    Site::isolated().run(|| {
        write(
            "sea/show",
            "#!/bin/sh\necho $PRUN_RANK/$PRUN_SIZE $1 $BOTH ${OWN-no} ${PWD##*/} $OMPI_MCA_key\n",
        );
        prun("-x BOTH=b --mca key v -n 2 sea/show air : -n 1 -x OWN=o --wdir sea ./show sea")
            .ok()
            .prints([
                "0/3 air b no work v",
                "1/3 air b no work v",
                "2/3 sea b o sea v",
            ]);
    });
}

#[test]
fn pwd_follows_the_working_folder() {
    Site::isolated().run(|| drop(prun("-n 1 --wdir /usr printenv PWD").ok().prints(["/usr"])));
}

#[test]
fn programs_are_found_as_a_shell_finds_them_and_then_in_the_working_folder() {
    Site::isolated().run(|| {
        write("mine", "#!/bin/sh\necho here\n");
        write("hostname", "#!/bin/sh\necho shadowed\n");
        write("elsewhere/tool", "#!/bin/sh\necho elsewhere\n");
        prun("-n 1 mine").ok().prints(["here"]);
        prun("-n 1 hostname")
            .ok()
            .prints(sh("hostname").ok().lines());
        sh("prun -n 1 -x PATH=$PWD/elsewhere tool")
            .ok()
            .prints(["elsewhere"]);
        sh("echo 'echo no first line' >plain; chmod +x plain; prun -n 1 ./plain")
            .ok()
            .prints(["no first line"]);
    });
}

#[test]
fn awkward_arguments_and_values_arrive_unchanged() {
    Site::isolated().run(|| awkward_text_arrives("-n 2"));
}

#[test]
fn a_large_command_line_and_environment_arrive() {
    Site::isolated().run(|| {
        let big = "x".repeat(100_000);
        ranks("-n 2", "echo $# ${#BIG}")
            .args((0..=20_000).map(|number| number.to_string()))
            .env("BIG", big)
            .ok()
            .prints(["20000 100000"; 2]);
    });
}

#[test]
fn ranks_inherit_the_callers_limits_umask_and_priority_and_nothing_of_pruns() {
    Site::isolated().run(|| {
        write("show", "#!/bin/bash\numask; ulimit -Sn; ulimit -Ss; nice\nenv --list-signal-handling true 2>&1\n");
        let under = |start| sh(format!("umask 027; ulimit -Sn 777 -Ss 4096; nice -n 3 {start} ./show")).ok();
        assert_eq!(under("prun -n 1").stdout, under("").stdout);

        // One descriptor beyond the standard three may be PMI's, and one is the listing's own.
        let open = prun("-n 40 -q ls /proc/self/fd").ok();
        assert!(open.lines().len() <= 40 * 5, "{open}");
    });
}

#[test]
fn a_caller_that_ignores_or_blocks_sigchld_does_no_harm() {
    Site::isolated().run(|| {
        for how in ["--ignore-signal=CHLD", "--block-signal"] {
            sh(format!(
                "env {how} prun -n 2 sh -c 'exit $((PRUN_RANK * 6))'"
            ))
            .exits(6)
            .says("rank 1");
        }
    });
}

#[test]
fn too_few_descriptors_give_a_message_and_no_hang() {
    Site::isolated().as_user().run(|| {
        let outcome = sh("ulimit -n 64; exec prun -n 100 sleep 600").exits(125);
        outcome.says("ulimit").never_says("panicked");
    });
}

#[test]
fn values_stay_out_of_logs_and_other_processes_arguments() {
    Site::isolated().run(|| {
        let mut job = ranks("-n 1 -v -v -x TOKEN", IDLE)
            .env("TOKEN", "hunter2")
            .spawn();
        job.await_lines(1);
        assert!(
            Process::all()
                .iter()
                .all(|process| !process.command.contains("hunter2"))
        );
        job.signal("TERM");
        let outcome = job.wait().never_says("hunter2");
        assert!(
            outcome.stderr.lines().count() > 2,
            "-v says nothing\n{outcome}"
        );
    });
}
