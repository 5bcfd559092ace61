//! Steps that fail or are ended. None may hang.

use prun_integration::{Inventory, Mpi, built, head, node, pmix_program, write};

use super::{Allocation, named, plug_in, with_plugin};
use crate::jobs::installed;
use crate::wire_up::scenes;

#[test]
fn a_rank_that_others_would_wait_for_ends_the_step() {
    with_plugin(2, || {
        let job = Allocation::new(2);
        for mpi in installed([Mpi::Ompi5, Mpi::Mpich5]) {
            let scenes = scenes(mpi);
            job.sh(format!("srun --prun -N2 -n2 {scenes} abort"))
                .exits(42)
                .says("prun: rank 1 on n2")
                .says("aborted the job with code 42");
            // Rank 0 may notice, and abort, before Slurm has told of rank 1's end.
            let left = job.sh(format!("srun --prun -N2 -n2 {scenes} leave")).run();
            assert_ne!(left.says("prun: rank ").status, 0);
        }
        // The wrappers' children must end too, or srun would wait for their output.
        let Some(idle) = pmix_program("pmix_idle") else {
            return;
        };
        job.sh(format!(
            "srun --prun -N2 -n2 bash -c 'read < <({idle}); [ $PRUN_RANK = 1 ] || sleep 600; true'"
        ))
        .exits(1)
        .says("prun: rank 1 on n2")
        .says("without calling MPI_Finalize");
        // Also where the step is over at once, or Slurm ends it for that failure.
        let joined = format!("read < <({idle} 2>&-)");
        job.sh(format!("srun --prun -N2 -n2 bash -c '{joined}; true'"))
            .exits(1)
            .says("without calling MPI_Finalize");
        job.sh(format!(
            "srun --prun -K -N2 -n2 bash -c '{joined}; [ $PRUN_RANK = 1 ] || sleep 600; exit 7'"
        ))
        .exits(7)
        .says("prun: rank 1 on n2");
        let Some(exchange) = pmix_program("pmix_exchange") else {
            return;
        };
        write("programs", format!("0 {exchange}\n1 /no/such/program\n"));
        job.sh("srun --prun -N2 -n2 --multi-prog programs")
            .exits(2)
            .says("prun: rank 1 on n2")
            .says("exited with status 2 without calling MPI_Init");

        job.sh(format!(
            "srun --prun -N2 -n2 sh -c '{exchange}; [ $PRUN_RANK = 1 ] || {exchange}'"
        ))
        .exits(125)
        .says("rank 0 has started another program, which waits for rank 1");

        // Without MPI, a failure is Slurm's affair: the other task goes on.
        let mut step = job.sh("srun --prun -N2 -n2 sh -c '[ $PRUN_RANK = 0 ] || exit 3; until [ -e go ]; do sleep 0.02; done; echo done'").spawn();
        step.until("rank 1 has ended", |so_far| {
            so_far.stderr.contains("Exited with exit code 3")
        });
        write("go", "");
        step.wait().exits(3).prints(["done"]).never_says("prun:");
    });
}

#[test]
fn a_missing_or_killed_part_ends_the_step_and_drains_no_node() {
    with_plugin(2, || {
        let job = Allocation::new(2);
        let both = |program: &str| job.sh(format!("exec srun --prun -N2 -n4 {program}"));
        let here = std::env::current_dir().unwrap().display().to_string();

        plug_in("agent=/no/such/prun");
        both("echo ran")
            .exits(125)
            .says("prun: cannot run the daemon /no/such/prun: No such file or directory");
        job.sh("srun -N2 -n2 echo ran")
            .ok()
            .quiet()
            .prints(["ran", "ran"]);
        plug_in("agent=prun");
        both("echo ran")
            .exits(125)
            .says("plugstack.conf gives the plugin \"agent=prun\"");
        plug_in("agent=/bin/false");
        both("echo ran")
            .exits(125)
            .says("/bin/false did not answer the plugin");

        // On one node only: an agent that ends at once, one that is stuck, and none.
        let agent = |on_n2: &str| {
            write(
                "bin/prun",
                format!(
                    "#!/bin/sh\n[ \"$SLURMD_NODENAME\" != n2 ] || {on_n2}\nexec {} \"$@\"\n",
                    built("prun")
                ),
            )
        };
        agent("exit");
        plug_in(&format!("agent={here}/bin/prun"));
        both("echo ran")
            .exits(125)
            .prints([""; 0])
            .says("prun: n2: the daemon")
            .says("ended before the tasks started");
        agent("exec sleep 600");
        plug_in(&format!("agent={here}/bin/prun timeout=2"));
        both("echo ran")
            .exits(125)
            .prints([""; 0])
            .says("prun: after 2 s, ");
        plug_in(&format!("agent={here}/bin/prun"));
        node(2).hide("bin");
        let missing = both("echo ran")
            .exits(125)
            .prints([""; 0])
            .says("prun: n2: cannot run the daemon");
        assert_eq!(missing.stderr.matches("cannot run").count(), 1, "{missing}");

        // Behind a firewall, with and without its open range.
        head().filter("tcp dport { 7001, 7002 } reject with tcp reset");
        plug_in("ports=7001-7003");
        both("echo ran")
            .exits(125)
            .prints([""; 0])
            .says("cannot reach prun on srun's host, at 10.77.0.254:7001");
        let _taken = std::net::TcpListener::bind("head:7003").unwrap();
        plug_in("ports=7003-7003");
        both("echo ran")
            .exits(125)
            .says("plugstack.conf")
            .says("ports 7003 can be used: Address already in use");
        plug_in("ports=7003-7004");
        both("echo ran").ok().prints(["ran"; 4]);

        plug_in("");
        let Some(idle) = pmix_program("pmix_idle") else {
            return;
        };
        for (place, victim, message) in [
            (node(2), "prun-agent", "prun: n2: lost"),
            (head(), "prun-root", "process of srun, was killed"),
        ] {
            let mut step = both(&idle).spawn();
            step.await_lines(4);
            named(victim, place.processes())[0].signal("KILL");
            assert_ne!(step.wait().says(message).status, 0);
        }
    });
}

#[test]
fn a_task_that_fails_after_its_agent_was_killed_gives_125() {
    with_plugin(2, || {
        let Some(exchange) = pmix_program("pmix_exchange") else {
            return;
        };
        let job = Allocation::new(2);
        for (code, status) in [(3, 125), (0, 0)] {
            let wait = format!("until [ -e go.{code} ]; do sleep 0.02; done");
            let task = format!("{exchange} >/dev/null; echo; {wait}; exit {code}");
            let mut step = job
                .sh(format!("srun --prun -N2 -n2 sh -c '{task}'"))
                .spawn();
            step.await_lines(2);
            named("prun-agent", node(2).processes())[0].signal("KILL");
            write(format!("go.{code}"), "");
            let ended = step.wait().exits(status);
            assert_eq!(
                ended.stderr.contains("prun: n2: lost"),
                code != 0,
                "{ended}"
            );
        }
    });
}

#[test]
fn slurms_own_signals_and_endings_are_left_to_it() {
    with_plugin(2, || {
        let Some(idle) = pmix_program("pmix_idle") else {
            return;
        };
        let job = Allocation::new(2);
        let before = Inventory::take();

        // SIGKILL takes the agents too, and their folders must go all the same.
        for kill_srun in [false, true] {
            let mut step = job.sh(format!("exec srun --prun -N2 -n4 {idle}")).spawn();
            step.await_lines(4);
            assert!(
                before
                    .additions()
                    .iter()
                    .any(|item| item.contains("/dev/shm/prun."))
            );
            step.signal(if kill_srun { "KILL" } else { "TERM" });
            step.wait();
            before.restored();
        }

        // Rank 0 saves its work for as long as it likes, though rank 1 has died between init and finalize.
        write(
            "task",
            format!(
                "#!/bin/bash\n[ $PRUN_RANK = 0 ] || {{ trap '' USR1; exec {idle}; }}\n\
                 trap 'echo usr1' USR1; trap 'echo saving' TERM\n(trap '' USR1 TERM; exec {idle}) &\n\
                 until [ -e saved ]; do sleep 0.02; done 2>/dev/null; kill -9 $!; echo saved\n"
            ),
        );
        let mut step = job.sh("exec srun --prun -N2 -n2 ./task").spawn();
        step.await_lines(2);
        job.sh("scontrol suspend $SLURM_JOB_ID; scontrol resume $SLURM_JOB_ID")
            .as_root()
            .ok();
        prun_integration::eventually("the task runs again", || {
            job.sh("scancel --signal=USR1 $SLURM_JOB_ID").run();
            step.so_far().stdout.contains("usr1")
        });
        job.sh("scancel $SLURM_JOB_ID").ok();
        step.until("rank 1 has died", |so_far| {
            so_far.stderr.contains("task 1: Terminated") && so_far.stdout.contains("saving")
        });
        write("saved", "");
        let ended = step.wait().never_says("prun:");
        assert!(ended.stdout.ends_with("saving\nsaved\n"), "{ended}");
    });
}
