//! Non-blocking and persistent collectives.

use super::*;

#[test]
fn non_blocking_calls_advance_inside_other_calls() {
    Site::isolated().run(|| {
        for mpi in installed([
            Mpi::Ompi4,
            Mpi::Ompi5,
            Mpi::Mpich4,
            Mpi::Mpich5,
            Mpi::Mvapich,
        ]) {
            let job = with(mpi, format!("{REPORT} -n 2 {} overlapped", hazards(mpi)));
            let job = job.ok().prints(["done"; 2]);
            let taken = ["allreduce", "barrier"].map(|it| calls(&job, it, "non-blocking call"));
            // Each rank makes three long allreduces, three short ones and three barriers.
            let gaining = match mpi.real_release() {
                Mpi::Mpich4 => [0, 0],
                Mpi::Ompi4 => [6, 0],
                Mpi::Mpich5 => [12, 6],
                _ => [12, 0],
            };
            assert_eq!(taken, gaining, "{job}");
        }
    });
}

#[test]
fn many_non_blocking_calls_give_the_hosts_results_however_they_are_completed() {
    Site::isolated().run(|| {
        for mpi in installed([Mpi::Ompi4, Mpi::Ompi5, Mpi::Mpich4, Mpi::Mpich5]) {
            let ranks = if mpi == Mpi::Ompi4 { 3 } else { 2 };
            let script = format!("{REPORT} {ALL} -n {ranks} {} outstanding", hazards(mpi));
            let job = with(mpi, script).env("FREE_EARLY", "1").deadline(120).ok();
            let job = job.prints(vec!["done"; ranks]);
            // MPICH 4 has no hook in its progress.
            let each = if mpi == Mpi::Mpich4 { 0 } else { 120 * ranks };
            for kind in ["barrier", "allreduce", "reduce", "scan"] {
                assert_eq!(calls(&job, kind, "non-blocking call"), each as u64, "{job}");
            }
        }
    });
}

#[test]
fn another_thread_may_wait_for_a_non_blocking_call() {
    Site::isolated().run(|| {
        for mpi in installed([Mpi::Ompi5, Mpi::Mpich5]) {
            let script = format!("{REPORT} {ALL} -n 2 {} handed_over", hazards(mpi));
            let job = with(mpi, script).ok().prints(["done"; 2]);
            assert_eq!(calls(&job, "allreduce", "non-blocking call"), 2, "{job}");
        }
    });
}

#[test]
fn random_calls_with_requests_give_the_hosts_results() {
    Site::isolated().run(|| {
        let hooked = installed([Mpi::Ompi4, Mpi::Ompi5, Mpi::Mpich5, Mpi::Mvapich]);
        for (seed, mpi) in (40..).zip(hooked) {
            let ranks = if yields(mpi) { 3 } else { 2 };
            let options = format!("--accelerate=report {ALL} -n {ranks}");
            let job = differ(mpi, &options, &format!("{seed} 340 requests"));
            let kinds = "bcast reduce allreduce allgather alltoall reduce_scatter_block scan";
            for kind in kinds.split(' ') {
                assert!(calls(&job, kind, "non-blocking call") > 0, "{kind}\n{job}");
                // Open MPI 4 has no persistent collectives.
                let is_taken = calls(&job, kind, "persistent call") > 0;
                assert_eq!(is_taken, mpi.real_release() != Mpi::Ompi4, "{kind}\n{job}");
            }
            job.prints(vec!["same"; ranks]);
        }
    });
}

#[test]
fn calls_with_requests_give_the_hosts_results_across_nodes() {
    Site::cluster(2).run(|| {
        if Mpi::Ompi5.have() {
            let hosts = "-H n1:2,n2:1 --bind-to none --mca mpi_yield_when_idle 1";
            let options = format!("--accelerate=report {ALL} {hosts}");
            differ(Mpi::Ompi5, &options, "50 170 requests")
                .says("taken as a non-blocking call")
                .says("taken as a persistent call");
        }
    });
}

#[test]
fn persistent_calls_start_in_any_order_and_advance_inside_other_calls() {
    Site::isolated().run(|| {
        for mpi in installed([Mpi::Ompi4, Mpi::Ompi5, Mpi::Mpich5, Mpi::Mvapich]) {
            let script = format!(
                "{REPORT} {ALL} -n 2 {} persistent odd_requests",
                hazards(mpi)
            );
            let job = with(mpi, script).deadline(120).ok().prints(["done"; 2]);
            // The first 64 get teams, and each of two ranks starts them three times.
            let started = ["allreduce", "barrier"].map(|it| calls(&job, it, "persistent call"));
            assert_eq!(started, [6 * 57, 6 * 7], "{job}");
            let odd = ["bcast", "allgather"].map(|it| calls(&job, it, "non-blocking call"));
            assert_eq!(odd, [2, 2], "{job}");
        }
    });
}

#[test]
fn a_persistent_call_that_fails_ends_the_job() {
    Site::isolated().run(|| {
        for mpi in installed([Mpi::Ompi5, Mpi::Mpich5]) {
            let script = format!("! {REPORT} {ALL} -n 2 {} cut_short", hazards(mpi));
            with(mpi, script)
                .ok()
                .says("sends itself 12 bytes, and has room for 8");
        }
    });
}

/// Two of these have no hook in their progress. Open MPI 4 has the calls only under other names.
#[test]
fn persistent_calls_are_passed_on() {
    Site::isolated().run(|| {
        let builds = installed([Mpi::Ompi4, Mpi::Mpich4, Mpi::Impi]);
        for mpi in builds.filter(|mpi| mpi.real_release() != Mpi::Ompi5) {
            let program = mpi.program("mpi_loop");
            let job = with(
                mpi,
                format!("{REPORT} -n 2 {program} usual 1 allreduce_init:64"),
            )
            .ok();
            took(&job.never_says("persistent call"), "barrier");
        }
    });
}

/// Open MPI 4 has no `MPI_Iallreduce_c`, so the layer's must pass the call on with an int.
#[test]
fn a_non_blocking_call_with_a_large_count_is_passed_on() {
    Site::isolated().run(|| {
        let mpi = Mpi::Ompi4;
        if mpi.have() {
            let options = "-x PRUN_COLL_ACCELERATE=^allreduce -n 2";
            let script = format!("{REPORT} {options} {} outstanding", hazards(mpi));
            let job = with(mpi, script).deadline(120).ok().prints(["done"; 2]);
            assert_eq!(calls(&job, "allreduce", "non-blocking call"), 0, "{job}");
        }
    });
}

/// MPICH's own thread would call our hook, and a request advances only on the one that posted it.
#[test]
fn non_blocking_calls_stay_with_an_mpi_that_has_a_progress_thread() {
    Site::isolated().run(|| {
        let mpi = Mpi::Mpich5;
        if mpi.have() {
            let job = with(mpi, format!("{REPORT} -n 2 {} overlapped", hazards(mpi)));
            let job = job.env("MPIR_CVAR_ASYNC_PROGRESS", "1").deadline(120).ok();
            took(&job, "allreduce");
            job.prints(["done"; 2]).never_says("non-blocking call");
        }
    });
}
