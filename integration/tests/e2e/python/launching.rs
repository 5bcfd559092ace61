//! Jobs, pools and the executor, from Python.

use prun_integration::{Inventory, Site, checkout, have_file, read, write};

use super::{PYTHON, program, python_with_frameworks, with_package};

#[track_caller]
fn passes(class: &str) {
    let (before, program) = (Inventory::take(), program("launching"));
    with_package(format!("{PYTHON} {program} {class}"))
        .deadline(240)
        .ok()
        .says("\nOK\n");
    before.processes_ended();
}

#[test]
fn jobs_give_their_outcome_and_output_and_heed_ctrl_c() {
    Site::isolated().run(|| passes("Jobs"));
}

#[test]
fn jobs_run_under_asyncio() {
    Site::isolated().run(|| passes("Asyncio"));
}

#[test]
fn an_executor_runs_functions_and_commands_in_a_pool() {
    Site::cluster(2).run(|| passes("Executors"));
}

/// A block that joins a job is run on two ranks. What its comments show after `# prints ` must come.
#[test]
fn the_examples_of_the_manual_run() {
    Site::cluster(2).run(|| {
        let python = python_with_frameworks();
        if !have_file(&python) {
            return;
        }
        let page = read(format!("{}/docs/python.md", checkout()));
        let blocks = page.split("```python\n").skip(1);
        let blocks: Vec<_> = blocks.filter_map(|rest| rest.split("```").next()).collect();
        assert!(blocks.len() > 5);
        for block in blocks {
            write("example.py", block);
            let is_rank = block.contains("\nteam = prun.world()");
            let launcher = if is_rank { "prun -n 2" } else { "" };
            let done = with_package(format!("{launcher} {python} example.py")).ok();
            for (_, shown) in block.lines().filter_map(|it| it.split_once("# prints ")) {
                assert!(done.lines().contains(&shown), "no {shown:?}\n{done}");
            }
        }
    });
}
