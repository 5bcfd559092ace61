//! Programs that are not the tests' own C: HPCC, Fortran and Python.

use super::*;
use crate::wire_up::home;

#[test]
fn hpcc_succeeds() {
    Site::isolated().run(|| {
        if have_command("hpcc") {
            crate::wire_up::hpcc_succeeds("--accelerate=report -n 2 2>report", 1, 2);
            took(
                &sh("cat report >&2").ok(),
                "barrier bcast allreduce alltoall",
            );
        }
    });
}

#[test]
fn fortrans_bindings_match_each_other() {
    Site::isolated().run(|| {
        if !have_command("gfortran") {
            return;
        }
        let source = format!("{}/integration/programs/mpi_fortran.F90", checkout());
        for mpi in Mpi::installed() {
            // The modules of MPICH 5 are for a later compiler, and Intel's package has none. MPICH 4's
            // fit both libraries, but for Intel's mpi_f08, which takes its own compiler's arrays.
            let conda = |libraries| format!("{libraries} -L{0}/lib -Wl,-rpath,{0}/lib", home(mpi));
            let mpich = "-I$(pkg-config --variable=includedir mpich) -lmpifort -lmpi";
            let (compiler, flags) = match mpi {
                Mpi::Ompi4 => ("mpifort.openmpi", String::new()),
                Mpi::Mpich4 => ("mpifort.mpich", String::new()),
                Mpi::Ompi5 => {
                    let libraries = "-lmpi_usempif08 -lmpi_usempi_ignore_tkr -lmpi_mpifh -lmpi";
                    (
                        "gfortran",
                        conda(format!("-I{}/include {libraries}", home(mpi))),
                    )
                }
                _ => ("gfortran", conda(mpich.into())),
            };
            let bindings = if mpi == Mpi::Impi { 2 } else { 3 };
            sh(format!(
                "{compiler} -w -fallow-argument-mismatch -ffree-line-length-none \
                 -DBINDINGS={bindings} {source} {flags} -o {mpi}"
            ))
            .ok();
            let job = with(mpi, format!("{REPORT} {ALL} --mpi-profile -n 3 ./{mpi}"))
                .ok()
                .prints([" 4.5 3.0 T F hello  0 10 20"; 3])
                .says("most time in MPI");
            let taken =
                ["allreduce", "bcast", "allgather", "barrier"].map(|it| calls(&job, it, "taken"));
            assert_eq!(taken, [6, 3, 3, 3], "{job}");
        }
    });
}

#[test]
fn mpi4py_loads_its_mpi_late() {
    Site::isolated().run(|| {
        write(
            "calls.py",
            "from array import array\nfrom mpi4py import MPI\nworld = MPI.COMM_WORLD\n\
             sums, parts = array('d', [1.5, world.rank]), array('i', [0, 0])\n\
             world.Allreduce(MPI.IN_PLACE, sums)\n\
             world.Gatherv(array('i', [7 + world.rank]), [parts, [1, 1], [1, 0], MPI.INT])\n\
             world.Sendrecv_replace(sums, 1 - world.rank)\n\
             print(*sums, *world.bcast(list(parts)), *world.allgather('ab'[world.rank]))\n",
        );
        if !Mpi::Ompi5.have() {
            return;
        }
        let python = format!("{}/../mpi4py/bin/python", home(Mpi::Ompi5));
        for mpi in Mpi::installed().into_iter().filter(|_| have_file(&python)) {
            let library = match mpi {
                Mpi::Ompi4 => "libmpi.so.40".into(),
                // Debian's has another name than the one that mpi4py's module asks for.
                Mpi::Mpich4 => {
                    sh("ln -s $(cc -print-file-name=libmpich.so.12) libmpi.so.12").ok();
                    "libmpi.so.12".into()
                }
                _ => format!("{}/lib/libmpi.so", home(mpi)),
            };
            let job = with(mpi, format!("LD_LIBRARY_PATH=$LD_LIBRARY_PATH:$PWD {REPORT} --mpi-profile -n 2 {python} -m mpi4py calls.py"))
                .env("MPI4PY_LIBMPI", library)
                .ok()
                .prints(["3.0 1.0 8 7 a b"; 2])
                .says("most time in MPI");
            took(&job, "allreduce bcast allgather");
            assert_eq!(calls(&job, "gatherv", "size"), 2, "{job}");
        }
    });
}
