//! Collectives on Python's arrays, and leaving the job.

use prun_integration::{Cmd, Inventory, Site, have_file};

use super::{PYTHON, program, python_with_frameworks, with_package};
use crate::collectives::mock_driver;

fn scene(options: &str, name: &str) -> Cmd {
    let program = program("collectives");
    with_package(format!("prun {options} {PYTHON} {program} {name}"))
}

#[track_caller]
fn passes_on_two_ranks(names: &[&str]) {
    for name in names {
        scene("-n 2", name).ok().quiet().prints(["ok"; 2]);
    }
}

#[test]
fn every_collective_works_on_one_host_and_two() {
    Site::cluster(2).run(|| {
        for hosts in ["n1:3", "n1:2,n2:1"] {
            let options = format!("-H {hosts} --bind-to none");
            scene(&options, "results").ok().prints(["ok"; 3]);
        }
        scene("-H n1,n2 --bind-to none", "interrupted_send").ok();
    });
}

#[test]
fn bad_arguments_are_refused_and_a_job_may_meet_through_the_callers_allgather() {
    Site::isolated().run(|| passes_on_two_ranks(&["refusals", "joined_through_files"]));
}

#[test]
fn a_collective_frees_the_gil_keeps_its_arrays_and_can_be_interrupted() {
    Site::isolated().run(|| {
        passes_on_two_ranks(&["threads", "dropped_request", "interrupted"]);
        scene("-n 2 --keep-going", "lost_member")
            .exits(3)
            .prints(["ok"]);
    });
}

#[test]
fn exiting_leaves_the_job_in_good_order() {
    Site::isolated().run(|| {
        let before = Inventory::take();
        passes_on_two_ranks(&["exit_plain", "exit_in_flight", "exit_daemon"]);
        scene("-n 2", "exit_handlers")
            .ok()
            .quiet()
            .prints(["ok", "ok", "sum 2", "sum 2"]);
        scene("-n 2", "exit_failing").exits(5);
        before.restored();
    });
}

#[test]
fn a_gpus_memory_is_staged_or_refused() {
    Site::isolated().run(|| {
        for options in ["-n 2", "-n 2 -x PRUN_COLL_GPU=0"] {
            let name = format!("device {}", mock_driver());
            scene(options, &name).ok().prints(["ok"; 2]);
        }
    });
}

#[test]
fn the_arrays_of_numpy_pytorch_and_jax_are_used_in_place() {
    Site::isolated().run(|| {
        let (python, program) = (python_with_frameworks(), program("collectives"));
        if have_file(&python) {
            with_package(format!("prun -n 2 {python} {program} frameworks"))
                .deadline(240)
                .ok()
                .prints(["ok"; 2]);
        }
    });
}

#[test]
fn a_lone_process_is_a_job_of_one_unless_torchrun_started_several() {
    Site::isolated().run(|| {
        let size = format!("{PYTHON} -c 'import prun; print(prun.world().size)'");
        with_package(&size).ok().prints(["1"]);
        with_package(&size)
            .envs([("TORCHELASTIC_RUN_ID", "none"), ("WORLD_SIZE", "2")])
            .exits(1)
            .says("start the job with prun");
    });
}
