//! Dynamic jobs under Slurm: through prun in an allocation, and in a step of the plugin.

use prun_integration::{Mpi, pmix_program};

use super::{Allocation, with_plugin};
use crate::dynamic::{NEWEST, script};
use crate::jobs::installed;

#[test]
fn prun_spawns_in_a_further_step_and_the_plugin_serves_all_but_spawn() {
    with_plugin(2, || {
        for mpi in installed(NEWEST) {
            script(mpi, "salloc -Q -N2 --ntasks-per-node 2 prun -n 1 @ spawn 2")
                .ok()
                .prints([
                    "child 0 of 2, app 0, on n1 in work",
                    "child 1 of 2, app 0, on n2 in work",
                    "spawn: 3 in all",
                ]);
        }
        let job = Allocation::new(2);
        let step = |mpi: Mpi, scene: &str| {
            script(mpi, &format!("srun --prun -N2 -n2 @ {scene}")).env("SLURM_JOB_ID", &job.0)
        };
        for mpi in installed(NEWEST) {
            step(mpi, "names").ok().prints(["names: 2 in all"]);
            assert!(
                step(mpi, "sessions")
                    .ok()
                    .lines()
                    .contains(&"mpi://WORLD has 2")
            );
        }
        for mpi in installed([Mpi::Mpich5]) {
            step(mpi, "missing")
                .ok()
                .says("a step of srun cannot spawn");
        }
        if let Some(client) = pmix_program("pmix_dynamic") {
            let scenes = "names groups queries signals unsupported legacy";
            job.sh(format!("srun --prun -N2 -n3 {client} {scenes}"))
                .ok()
                .quiet();
        }
    });
}
