//! What the MPIs skip under `srun --prun`.

use prun_integration::{Mpi, node};

use super::{Allocation, with_plugin};
use crate::start_up::{hardware, has_no_device_files};

#[test]
fn a_step_skips_only_what_none_of_its_nodes_has() {
    with_plugin(2, || {
        if !has_no_device_files() || !Mpi::Ompi4.have() {
            return;
        }
        node(1).administer(&hardware(&[]));
        node(2).administer(&hardware(&["infiniband/hfi1_0"]));
        let (job, paths) = (Allocation::new(2), Mpi::Ompi4.program("mpi_paths"));
        let lists = |command: &str| {
            let step = job.sh(format!(
                "OMPI_MCA_mtl=^ofi {command} {paths} variables | grep mtl"
            ));
            step.ok()
        };
        // Open MPI 5 no longer has the component `psm`.
        let psm = if Mpi::debians_open_mpi_is_4() {
            ",psm"
        } else {
            ""
        };
        lists("srun --prun -N1 -n1 -w n1").prints([format!("OMPI_MCA_mtl=^ofi,psm2{psm}")]);
        lists("srun --prun -N2 -n2").prints(vec![format!("OMPI_MCA_mtl=^ofi{psm}"); 2]);
        lists("PRUN_PROBE_ALL=yes srun --prun -N1 -n1 -w n1").prints(["OMPI_MCA_mtl=^ofi"]);
    });
}
