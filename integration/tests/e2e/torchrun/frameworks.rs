//! The real PyTorch, Lightning, Accelerate and JAX. Each import costs seconds, so jobs are few.

use prun_integration::*;

use super::{fetch, path_with_torch};

const PATIENCE: u64 = 200;
/// Gloo greets on stdout.
const NO_GREETING: &str = "| grep --line-buffered -v Gloo";

#[test]
fn lightning_and_accelerate_run_on_two_hosts_and_a_recorded_exception_is_reported() {
    Site::cluster(2).as_user().run(|| {
        let Some(path) = path_with_torch() else {
            return;
        };
        fetch("torch_frameworks.py");
        sh(format!(
            "PATH={path} prun --torch -H n1,n2 torch_frameworks.py {NO_GREETING}"
        ))
        .deadline(PATIENCE)
        .exits(1)
        .prints([
            "Accelerate: 0 of 2, sum 3",
            "Accelerate: 1 of 2, sum 3",
            "Lightning: 0 of 2 on node 0, weight -1.5",
            "Lightning: 1 of 2 on node 1, weight -1.5",
            "PyTorch: a thread for each core",
            "PyTorch: a thread for each core",
        ])
        .says("prun: rank 1 on n2")
        .says("raised ValueError: the last step\n");
    });
}

#[test]
fn jax_finds_its_job_in_a_batch_script() {
    Site::cluster(2).slurm().as_user().run(|| {
        let Some(path) = path_with_torch() else {
            return;
        };
        let script = "import jax
from jax.experimental.multihost_utils import process_allgather
jax.distributed.initialize()
print('ranks', *process_allgather(jax.process_index()), 'on', jax.process_index())
";
        write("train.py", script);
        sh(format!(
            "PATH={path} sbatch -Q -N 2 -o log --wrap 'prun python train.py; echo status $?'"
        ))
        .ok();
        let log = || std::fs::read_to_string("log").unwrap_or_default();
        assert!(within(PATIENCE, || log().contains("status")), "{}", log());
        for wanted in ["ranks 0 1 on 0", "ranks 0 1 on 1", "status 0"] {
            assert!(log().contains(wanted), "{}", log());
        }
    });
}

#[test]
fn ddp_loses_a_node_and_ends_with_the_right_weights_from_its_checkpoint() {
    Site::cluster(3).as_user().run(|| {
        let Some(path) = path_with_torch() else {
            return;
        };
        fetch("torch_ddp.py");
        let options = "--torch -H n1,n2,n3 --nnodes 2:3 --max-restarts 1 --grace 1";
        let mut job = sh(format!(
            "PATH={path} prun {options} torch_ddp.py {NO_GREETING}"
        ))
        .deadline(PATIENCE)
        .spawn();
        job.await_lines(2);
        // This is rank 0's host, so the store moves too.
        node(1).crash();
        (job.wait().exits(0))
            .prints([
                "3 ranks from step 0",
                "held",
                "2 ranks from step 4",
                "right weights",
            ])
            .says("restart 1 of 1 without n1");
    });
}

#[test]
fn ddp_does_so_with_a_launcher_on_each_node() {
    Site::cluster(2).as_user().run(|| {
        let Some(path) = path_with_torch() else { return };
        fetch("torch_ddp.py");
        // The default backend has the launchers' port serve PyTorch's store in between.
        let [mut first, _second] = [1, 2].map(|node| {
            sh(format!(
                "ssh n{node} \"cd $PWD; PATH={path} prun --nnodes 1:2 --node-rank {} --master-addr n1 \
                --max-restarts 1 --grace 1 torch_ddp.py\" {NO_GREETING}",
                node - 1
            ))
            .deadline(PATIENCE)
            .spawn()
        });
        first.await_lines(2);
        node(2).crash();
        (first.wait().exits(0))
            .prints(["2 ranks from step 0", "held", "1 ranks from step 4", "right weights"])
            .says("the launcher on n2 is lost; restart 1 of 1");
    });
}
