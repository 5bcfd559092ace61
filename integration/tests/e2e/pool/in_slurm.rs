//! Pools that are steps of Slurm jobs.

use prun_integration::{Inventory, Site, eventually, head, node, read, sh, write};

#[test]
fn each_allocation_has_a_pool_of_one_step_that_ends_with_it() {
    Site::cluster(3).slurm().as_user().run(|| {
        let before = Inventory::take();
        write(
            "script",
            r#"#!/bin/bash -e
            FOUNDERS=1 prunctl pool start
            touch up.$SLURM_NNODES
            until [ -e up.1 ] && [ -e up.2 ]; do sleep 0.02; done
            for job in 1 2; do
                prun --pool sh -c 'echo $(hostname) $SLURM_PROCID ${FOUNDERS-unset} step $SLURM_STEP_ID' | sort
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
