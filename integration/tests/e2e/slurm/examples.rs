//! The sbatch scripts in examples/slurm.

use prun_integration::{Mpi, checkout};

use super::{finished, on_slurm, submit};

#[test]
fn each_script_is_submitted_and_runs() {
    on_slurm(2, || {
        let mpi = Mpi::Mpich5;
        if !mpi.have() {
            return;
        }
        let (hello, threads) = (
            mpi.program("hello"),
            mpi.program_with("threads", &["-fopenmp"]),
        );
        let scripts: [(_, _, &[_]); 4] = [
            (
                "mpi",
                hello.clone(),
                &["rank 0 of 4, sum 6, 2 on", "rank 3 of 4, sum 6, 2 on"],
            ),
            (
                "openmp",
                threads,
                &["rank 0: 2 threads on 2 CPUs", "rank 1: 2 threads on 2 CPUs"],
            ),
            (
                "programs",
                format!("{hello} {hello}"),
                &["rank 0 of 4", "rank 3 of 4"],
            ),
            (
                "rankfile",
                hello,
                &[
                    "rank 0 on n2 is bound to cpus 0-1",
                    "rank 1 on n1 is bound to cpus 1",
                    "rank 0 of 3, sum 3, 1 on",
                ],
            ),
        ];
        for (name, arguments, wanted) in scripts {
            let log = finished(&submit(&format!(
                "{}/examples/slurm/{name}.sbatch {arguments}",
                checkout()
            )));
            assert!(
                wanted.iter().all(|text| log.contains(text)),
                "{name}: {log}"
            );
        }
    });
}
