//! `srun --prun-accelerate` and `--prun-mpi-profile`.

use prun_integration::{Mpi, node, profile_dir, sh};

use super::{Allocation, with_plugin};
use crate::accelerate::{calls, hazards};
use crate::mpi_profile::straggler;

#[test]
fn the_layer_is_on_every_node_or_the_step_fails() {
    with_plugin(2, || {
        let mpi = Mpi::Mpich5;
        if !mpi.have() {
            return;
        }
        for launcher in [
            "srun -N2 --prun-mpi-profile",
            "salloc -N2 prun --mpi-profile",
        ] {
            sh(format!("{launcher} {} allreduce 1", straggler(mpi)))
                .ok()
                .says("the others waited for rank 1 on n2:");
        }
        let job = Allocation::new(2);
        let layer = format!("{}/libprun_mpi.so", profile_dir());
        let script = format!(
            "PRUN_COLL_ACCELERATE=all srun --prun --prun-accelerate=report -N2 {} plain",
            hazards(mpi)
        );
        assert_eq!(calls(&job.sh(script).ok(), "allreduce", "taken"), 2);
        job.sh("LD_PRELOAD=libm.so.6 srun --prun-accelerate -N2 printenv LD_PRELOAD")
            .ok()
            .prints(vec![format!("libm.so.6:{layer}"); 2]);
        job.sh("srun --prun-accelerate=often true")
            .exits(2)
            .says("report or verify");
        node(2).administer(&format!("mount --bind /dev/null {layer}"));
        job.sh("srun --prun-accelerate -N2 echo started")
            .exits(125)
            .says("n2")
            .says("libprun_mpi.so is neither in")
            .prints([""; 0]);
    });
}
