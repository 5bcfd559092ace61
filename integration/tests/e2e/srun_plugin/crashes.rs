//! Backtraces of the tasks that slurmstepd starts.

use prun_integration::*;

use super::{Allocation, with_plugin};
use crate::crashes::{STORE, frames, mpi_program, program};

#[test]
fn a_task_that_crashes_shows_where_with_or_without_mpi() {
    with_plugin(2, || {
        if !(Mpi::Mpich5.have() && have_command("eu-stack")) {
            return;
        }
        let (job, mpi) = (Allocation::new(2), mpi_program(Mpi::Mpich5));
        let srun = |line: String| job.sh(format!("ulimit -c 0; {line}"));
        srun(format!("srun --prun -N2 {mpi} store 1"))
            .exits(139)
            .says("core")
            .never_says("though `ulimit -c` is")
            .says("run it again with --prun-backtrace");
        srun(format!("srun --prun-backtrace -N2 {mpi} store 1"))
            .exits(139)
            .says("prun: rank 1 on n2")
            .says(&frames(STORE));
        let plain = srun(format!(
            "PRUN_BACKTRACE=1 srun --prun -N2 -n4 {} store",
            program()
        ));
        let plain = plain.exits(139).says(&frames(STORE));
        assert_eq!(plain.stderr.matches("got SIGSEGV").count(), 1, "{plain}");
        srun(format!("srun --prun-backtrace -N2 {mpi} probe"))
            .ok()
            .quiet();
        srun("PRUN_BACKTRACE=perhaps srun --prun true".into())
            .exits(2)
            .says("PRUN_BACKTRACE: ");
    });
}
