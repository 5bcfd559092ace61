//! `--nnodes`, and restarts after a host is lost.

use prun_integration::*;

use crate::jobs::{installed, ranks};

/// Names its host, and in the first run waits to be ended.
const RANK: &str = "echo $PRUN_RESTART_COUNT $(hostname) $PRUN_SIZE
    [ $PRUN_RESTART_COUNT != 0 ] || exec sleep 600";
const RESTARTS: &str = "--max-restarts 1 --grace 0.1";

#[test]
fn nnodes_takes_the_first_hosts_and_refuses_too_few() {
    Site::cluster(3).run(|| {
        let job = |options| ranks(&format!("-H n1:2,n2:2,n3:2 {options}"), "hostname");
        job("--nnodes 2 -N 1").ok().prints(["n1", "n2"]);
        job("--nnodes 2:9 -N 1").ok().prints(["n1", "n2", "n3"]);
        job("--nnodes 4").exits(2).says("at least 4 hosts");
        job("--nnodes 2 -n 2").exits(2).says("--map-by node");
    });
}

#[test]
fn an_mpi_job_moves_to_a_spare_host() {
    Site::cluster(3).as_user().run(|| {
        for mpi in installed([Mpi::Ompi5]) {
            let script = format!("{} && {RANK}", mpi.program("hello"));
            let job = ranks(&format!("{RESTARTS} -n 2 -H n1:1,n2:1,n3:1"), &script);
            let mut job = job.envs(mpi.env()).spawn();
            job.await_lines(4);
            node(1).crash();
            let job = job
                .wait()
                .exits(0)
                .says("restart 1 of 1 without n1, in 5 s");
            assert_eq!(job.lines()[..4], ["0 n1 2", "0 n2 2", "1 n2 2", "1 n3 2"]);
            assert_eq!(job.stdout.matches("of 2, sum 1").count(), 4);
        }
    });
}

#[test]
fn a_job_shrinks_only_if_it_may_and_never_overloads_a_host() {
    Site::cluster(3).as_user().run(|| {
        node(2).crash();
        let job = |options| ranks(&format!("{RESTARTS} {options}"), RANK);
        job("-H n1,n2,n3 --nnodes 2:3")
            .ok()
            .prints(["1 n1 2", "1 n3 2"]);
        job("-H n1,n2,n3 --nnodes 2")
            .ok()
            .prints(["1 n1 2", "1 n3 2"]);
        job("-H n1,n2 -n 2 --oversubscribe")
            .ok()
            .prints(["1 n1 2"; 2]);
        // PyTorch's store moves with rank 0.
        let options = format!("{RESTARTS} --torch --nnodes 2 -H n2,n3,n1 --master-addr n2");
        (ranks(&options, "echo $MASTER_ADDR").ok()).prints(["10.77.0.3"; 2]);
        for (options, why) in [
            ("-H n1,n2,n3", "give --nnodes MIN:MAX"),
            ("-H n1,n2,n3 --nnodes 3", "at least 3 hosts"),
            ("-H n1:1,n2:1 -n 2", "slot"),
            ("-H n1,n2 -n 2 -ppn 1", "n1 has no room for 2 ranks"),
            ("-H n1,n2 -n 600", "n1 has no room"),
        ] {
            (job(options).exits(125).prints([""; 0]))
                .says("does not fit on the remaining hosts, so prun tries n2 again")
                .says(why);
        }
    });
}

#[test]
fn a_batch_job_goes_on_without_a_node_that_slurm_gives_up() {
    Site::cluster(3).slurm().as_user().run(|| {
        write("rank", RANK);
        let line = format!("prun {RESTARTS} --nnodes 2:3 sh rank");
        let mut job = sh(format!("salloc -Q --no-kill -N 3 {line}")).spawn();
        job.await_lines(3);
        sh("scontrol update nodename=n2 state=down reason=test")
            .as_root()
            .ok();
        (job.wait().exits(0))
            .prints(["0 n1 3", "0 n2 3", "0 n3 3", "1 n1 2", "1 n3 2"])
            .says("without n2,");
    });
}
