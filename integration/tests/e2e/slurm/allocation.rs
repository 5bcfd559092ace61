//! Which ranks start where, and how.

use prun_integration::{Inventory, Mpi, built, node, sh, write};

use super::{finished, on_slurm, submit};
use crate::jobs::hello_lines;
use crate::wire_up::scenes;

const WHERE: &str =
    "sh -c 'echo $SLURM_PROCID $SLURM_LOCALID $SLURM_NTASKS $SLURMD_NODENAME $(hostname)'";
const CPUS: &str = "sh -c 'echo $PRUN_RANK $(grep Cpus_allowed_list /proc/self/status | cut -f2)'";

#[test]
fn the_allocation_gives_hosts_counts_and_cpus() {
    on_slurm(4, || {
        let before = Inventory::take();
        let all = ["0 0 4 n1 n1", "1 1 4 n1 n1", "2 0 4 n2 n2", "3 0 4 n4 n4"];
        sh(format!(
            "salloc -Q -w n1,n2,n4 -n 4 prun --fanout 1 {WHERE}"
        ))
        .ok()
        .prints(all)
        .quiet();
        sh(format!("salloc -Q -N1 -n1 prun {CPUS}"))
            .ok()
            .prints(["0 0"]);
        sh(format!("salloc -Q -N1 -n2 prun {CPUS}"))
            .ok()
            .prints(["0 0", "1 1"]);
        sh(format!("salloc -Q -N2 -n2 -c2 prun {CPUS}"))
            .ok()
            .prints(["0 0-1", "1 0-1"]);
        // The agent holds the node's whole grant, whatever srun's variables say of a task.
        sh(format!("SRUN_CPUS_PER_TASK=1 SLURM_CPU_BIND=map_cpu:0 SLURM_EXACT=1 salloc -Q -N1 -n2 prun -n 1 {CPUS}")).ok().prints(["0 0-1"]);
        sh("salloc -Q -N1 -c2 prun printenv SLURM_CPUS_PER_TASK")
            .ok()
            .prints(["2"]);
        let env = sh("salloc -Q -N2 prun env").ok().never_says("PRUN_AGENT");
        assert_eq!(env.stdout.matches("PRUN_SIZE=2").count(), 2, "{env}");
        assert!(!env.stdout.contains("PRUN_AGENT"), "{env}");
        sh("echo typed | salloc -Q -N2 prun cat")
            .ok()
            .prints(["typed"]);
        assert!(
            (1..=4).all(|number| node(number).logins().is_empty()),
            "ssh was used"
        );
        before.restored();
    });
}

#[test]
fn ranks_may_outnumber_the_tasks_if_they_fit_the_cpus() {
    on_slurm(2, || {
        sh(format!("salloc -Q -n1 -c2 prun -n 2 {CPUS}"))
            .ok()
            .prints(["0 0", "1 1"]);
        sh("salloc -Q -n1 -c2 prun -n 3 true")
            .exits(2)
            .says("--oversubscribe");
        sh(format!(
            "salloc -Q -N2 --ntasks-per-node=1 -c2 prun -n 4 -ppn 2 {WHERE}"
        ))
        .ok()
        .prints(["0 0 4 n1 n1", "1 1 4 n1 n1", "2 0 4 n2 n2", "3 1 4 n2 n2"]);
    });
}

#[test]
fn options_choose_within_the_allocation() {
    on_slurm(4, || {
        write("hosts", "n3\nn2\n");
        write(
            "script",
            "prun -n 1 hostname; prun -H n2 hostname; prun --hostfile hosts -n 3 --map-by node sh -c 'echo $PRUN_RANK $(hostname)'",
        );
        let inside =
            |command: &str| sh(format!("salloc -Q -w n[1-3] --ntasks-per-node=2 {command}"));
        inside("sh -e script")
            .ok()
            .prints(["0 n3", "1 n2", "2 n3", "n1", "n2", "n2"]);
        inside("prun -H n4 true").exits(2).says("n4");
        inside("prun -n 7 true").exits(2).says("--oversubscribe");
        inside("prun nope").exits(127).says("n1, n2, n3");
        inside("prun --prefix /nowhere true")
            .exits(125)
            .says("n1, n2, n3: cannot start the daemon with srun")
            .says("/nowhere");
        inside("srun -n 2 prun true")
            .exits(2)
            .says("started prun as 2 tasks");
        inside("srun -n 2 sh -c '[ $SLURM_PROCID = 1 ] || SLURM_PTY_PORT=1 prun -n 1 hostname'")
            .ok()
            .prints(["n1"]);
        inside("srun -N1 -n1 prun -N 1 hostname")
            .ok()
            .prints(["n1", "n2", "n3"]);
        inside("prun -n 1 prun -H n3 -n 1 hostname")
            .ok()
            .prints(["n3"]);
    });
}

/// The GPUs are made up: Slurm grants and names them, and no device is behind them.
#[test]
fn granted_gpus_are_divided_among_the_ranks() {
    on_slurm(2, || {
        let seen = |salloc: &str, prun: &str| {
            sh(format!(
                "salloc -Q -N2 {salloc} prun {prun} sh -c 'echo $PRUN_RANK $CUDA_VISIBLE_DEVICES'"
            ))
            .ok()
        };
        seen("--ntasks-per-node=2 --gpus-per-task=2", "")
            .prints(["0 0,1", "1 2,3", "2 0,1", "3 2,3"]);
        seen("-n3 -c1 --gpus-per-task=1", "").prints(["0 0", "1 1", "2 0"]);
        seen("--ntasks-per-node=2 --gpus=8", "-n 2 --gpus-per-rank 1").prints(["0 0", "1 1"]);
        seen("--gpus-per-node=2", "").prints(["0 0,1", "1 0,1"]);
        seen("--ntasks-per-node=2 --gpus-per-task=1", "-n 2").prints(["0 0", "1 1"]);
        // Slurm 24.11 describes --gpus-per-task=1 by these variables alone.
        sh(
            "salloc -Q -N1 -n2 --gpus-per-node=2 env SLURM_TRES_PER_TASK=gres/gpu=1 \
            SLURM_TRES_BIND=gres/gpu:per_task:1 prun printenv CUDA_VISIBLE_DEVICES",
        )
        .ok()
        .prints(["0", "1"]);
        sh(
            "salloc -Q -N1 -n4 --gpus-per-node=2 env SLURM_NTASKS_PER_GPU=2 \
            prun printenv CUDA_VISIBLE_DEVICES",
        )
        .ok()
        .prints(["0", "0", "1", "1"]);
    });
}

#[test]
fn an_exported_list_of_gpus_reaches_every_rank_within_the_grant() {
    on_slurm(2, || {
        let show = "sh -c 'echo $(hostname) $CUDA_VISIBLE_DEVICES $ROCR_VISIBLE_DEVICES'";
        let export = "export CUDA_VISIBLE_DEVICES=1 ROCR_VISIBLE_DEVICES=1";
        write(
            "script",
            format!(
                "{export}; prun {show}; prun --launcher ssh {show}\n\
                 (unset CUDA_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES; prunctl pool start >/dev/null)\n\
                 prun --pool {show}; prunctl pool stop >/dev/null"
            ),
        );
        sh("salloc -Q -N2 sh -e script")
            .ok()
            .prints([["n1 1 1"; 3], ["n2 1 1"; 3]].concat());

        // The first component has two GPUs, and the second only one.
        let show = "sh -c 'echo $(hostname) $CUDA_VISIBLE_DEVICES' | sort";
        write(
            "script",
            format!("#!/bin/sh\nprun {show}\nexport CUDA_VISIBLE_DEVICES=1\nprun {show}\n"),
        );
        let log = finished(&submit("-w n1 --gres=gpu:2 : -w n2 --gres=gpu:1 script"));
        let note = "prun: CUDA_VISIBLE_DEVICES=1 has no effect on n2: the job was granted 0 there";
        assert_eq!(log, format!("n1 0,1\nn2 0\n{note}\nn1 1\nn2 0\n"));
    });
}

#[test]
fn a_heterogeneous_job_is_one_job() {
    on_slurm(3, || {
        let all = ["0 0 4 n1 n1", "1 1 4 n1 n1", "2 0 4 n2 n2", "3 0 4 n3 n3"];
        write(
            "script",
            format!("#!/bin/sh\nprun {WHERE}\nprun -H n3 hostname\n"),
        );
        let log = finished(&submit("-w n1 -n2 : -w n2,n3 -n2 -c2 script"));
        let mut lines: Vec<_> = log.lines().collect();
        lines.sort_unstable();
        assert_eq!(lines, [&all[..], &["n3"]].concat());
        sh(format!(
            "salloc -Q -w n1 -n2 : -w n2,n3 -n2 -c2 prun {WHERE}"
        ))
        .ok()
        .prints(all);
    });
}

#[test]
fn several_jobs_run_side_by_side_as_steps() {
    on_slurm(2, || {
        // Each rank waits for the other job's, so neither job can be queued behind the other.
        let meet = |me, other| {
            format!(
                "prun sh -c 'touch {me}$PRUN_RANK; until [ -e {other}$PRUN_RANK ]; do sleep 0.1; done'"
            )
        };
        write(
            "script",
            format!(
                "{} & {}; wait $!; prun -n 1 squeue -h -s -o %j",
                meet("a", "b"),
                meet("b", "a")
            ),
        );
        sh("salloc -Q -N2 sh -e script").ok().prints(["prun"]);
    });
}

#[test]
fn every_mpi_and_our_own_transport_run() {
    on_slurm(2, || {
        let hello = hello_lines(&[2; 4]);
        for mpi in Mpi::installed() {
            let program = scenes(mpi);
            sh(format!(
                "salloc -Q -N2 --ntasks-per-node=2 prun {program} greet met.{mpi:?}"
            ))
            .envs(mpi.env())
            .ok()
            .prints(&hello);
            if matches!(mpi, Mpi::Impi) {
                sh(format!(
                    "salloc -Q -N2 --ntasks-per-node=2 prun --map-by node {program} greet cyclic"
                ))
                .envs(mpi.env())
                .ok()
                .prints(&hello);
            }
        }
        let ours = sh(format!(
            "salloc -Q -N2 -n4 prun {}",
            built("examples/allreduce")
        ))
        .ok();
        assert!(ours.stdout.contains("4 ranks"), "{ours}");
    });
}
