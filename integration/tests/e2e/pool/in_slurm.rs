//! Pools that are steps of Slurm jobs.

use prun_integration::{Inventory, Site, eventually, head, node, read, sh, within, write};

#[test]
fn each_allocation_has_a_pool_of_one_step_that_ends_with_it() {
    Site::cluster(3).slurm().as_user().run(|| {
        let before = Inventory::take();
        write(
            "script",
            r#"#!/bin/bash -e
            FOUNDERS=1 LD_LIBRARY_PATH=/founders prunctl pool start
            touch up.$SLURM_NNODES
            until [ -e up.1 ] && [ -e up.2 ]; do sleep 0.02; done
            for job in 1 2; do
                prun --pool sh -c 'echo $(hostname) $SLURM_PROCID ${FOUNDERS-${LD_LIBRARY_PATH-unset}} step $SLURM_STEP_ID' | sort
            done
            prun --pool -n 1 sh -c 'touch busy.$SLURM_JOB_NUM_NODES; exec sleep 600'
            "#,
        );
        // One pool's master is on the login node, and the other's on its batch host.
        let mut login = sh("salloc -Q -w n1,n2 -N2 --ntasks-per-node=1 ./script").spawn();
        sh("sbatch -w n3 -N1 -n1 -o batch ./script").ok();
        let lines = login.await_lines(5);
        let busy = |file| std::fs::exists(file).unwrap();
        eventually("both are busy", || busy("busy.1") && busy("busy.2"));
        let (first, second) = ("n1 0 unset step 0", "n2 1 unset step 0");
        assert_eq!(lines[..4], [first, first, second, second]);
        assert!(lines[4].starts_with("the pool slurm-"));
        assert!(read("batch").ends_with("1 host\nn3 0 unset step 0\nn3 0 unset step 0\n"));
        assert!(node(1).logins().is_empty());

        sh("scancel --user user").ok();
        assert_ne!(login.wait().status, 0);
        before.restored();
        assert!(head().processes().iter().all(|it| it.name != "prun-pool"));
    });
}

/// The GPUs are made up: Slurm grants and names them, and no device is behind them.
#[test]
fn jobs_get_gpus_of_their_own_and_outlast_a_suspension() {
    Site::cluster(2).slurm().as_user().run(|| {
        write(
            "script",
            r#"#!/bin/bash -e
            prunctl pool start --liveness-timeout 0.5 >/dev/null
            stay='echo $(hostname) $CUDA_VISIBLE_DEVICES; until [ -e go ]; do sleep 0.02; done'
            prun --pool -n 1 --gpus-per-rank 2 sh -c "$stay" >first &
            until [ -s first ]; do sleep 0.02; done
            cat first
            prun --pool -n 2 --gpus-per-rank 1 -N 1 --liveness-timeout 0.5 sh -c "$stay"
            wait $!
            prunctl pool stop
            "#,
        );
        let mut job = sh("salloc -Q -N2 --ntasks-per-node=2 --gpus-per-node=3 ./script").spawn();
        assert_eq!(job.await_lines(3), ["n1 0,1", "n1 2", "n2 0"]);
        let daemon = || {
            node(2)
                .processes()
                .into_iter()
                .find(|it| it.name == "prun-pool-node")
        };
        sh("scontrol suspend 1").as_root().ok();
        eventually("the step is stopped", || daemon().unwrap().state == 'T');
        assert!(!within(1, || !job.is_running()), "{}", job.so_far());
        sh("scontrol resume 1").as_root().ok();
        write("go", "");
        job.wait().exits(0);
    });
}

#[test]
fn slurms_warning_signal_reaches_each_rank_once() {
    Site::cluster(2).slurm().as_user().run(|| {
        write(
            "script",
            r#"#!/bin/bash -e
            prunctl pool start >/dev/null
            prun --pool bash -c 'trap "echo warned" USR1; echo up; until [ -e go ]; do sleep 0.02; done 2>&-'
            prunctl pool stop >/dev/null
            "#,
        );
        let mut job = sh("salloc -Q -N2 --ntasks-per-node=1 ./script").spawn();
        job.await_lines(2);
        sh("scancel --signal USR1 1").ok();
        job.await_lines(4);
        write("go", "");
        job.wait().exits(0).prints(["up", "up", "warned", "warned"]);
    });
}
