//! `prun --mpi-profile` under real MPIs.

use prun_integration::*;

use crate::accelerate::calls;
use crate::jobs::installed;
use crate::wire_up::{scenes, with};

pub(crate) fn straggler(mpi: Mpi) -> String {
    mpi.program_with("mpi_straggler", &["-lpthread"])
}

/// The function in which the rank with the most time in MPI spent most of it.
pub(crate) fn longest_call(job: &Outcome) -> &str {
    let row = job
        .stderr
        .lines()
        .find(|it| it.contains("most time in MPI"));
    let mut words = row.unwrap_or_default().split_whitespace();
    let call = words.find(|word| word.starts_with("MPI_"));
    call.unwrap_or_else(|| panic!("no call is named\n{job}"))
}

#[test]
fn the_straggler_is_named_however_the_others_wait() {
    Site::isolated().run(|| {
        let ways = [
            ("allreduce", "MPI_Allreduce"),
            ("sendrecv", "MPI_Sendrecv"),
            ("test", "MPI_Test"),
            ("finalize", "MPI_Finalize"),
            ("sendrecv", "MPI_Sendrecv"),
            ("status", "MPI_Request_get_status"),
            ("graph", "MPI_Dist_graph_create"),
        ];
        for (mpi, (way, call)) in Mpi::installed().into_iter().cycle().zip(ways) {
            let script = format!("prun --mpi-profile -n 2 {} {way} 1", straggler(mpi));
            let job = with(mpi, script).ok().prints(["sum 15"; 2]);
            assert_eq!(longest_call(&job), call, "{job}");
            job.says("2 ranks on 1 host ran for")
                .says("the others waited for rank 1 on ")
                .never_says("busy threads")
                .never_says("nothing to show");
        }
    });
}

#[test]
fn its_host_is_named_too() {
    Site::cluster(2).as_user().run(|| {
        for mpi in installed([Mpi::Ompi5, Mpi::Mpich4]) {
            let program = straggler(mpi);
            with(
                mpi,
                format!("prun --mpi-profile -H n1,n2 {program} allreduce 1"),
            )
            .ok()
            .says("2 ranks on 2 hosts")
            .says("the others waited for rank 1 on n2:")
            .never_says("shared");
        }
    });
}

#[test]
fn shared_cores_and_excess_threads_are_pointed_out() {
    Site::isolated().run(|| {
        for mpi in installed([Mpi::Ompi4]) {
            let run = |options: &str, threads: &str| {
                let (program, prun) = (straggler(mpi), "prun -q --mpi-profile");
                with(
                    mpi,
                    format!("{prun} {options} {program} allreduce 0 {threads}"),
                )
                .ok()
            };
            let one_cpu = "taskset -c $(taskset -cp $$ | grep -o '[0-9]*$')";
            run(
                &format!("-n 2 --oversubscribe --bind-to none {one_cpu}"),
                "",
            )
            .says("ranks 0-1 on ")
            .says(" shared 1 core");
            run("-n 1 --bind-to hwthread", "4")
                .says("rank 0 on ")
                .says(" busy threads on 1 core");
        }
    });
}

#[test]
fn it_takes_no_call_itself_and_goes_with_accelerate() {
    Site::isolated().run(|| {
        for mpi in installed([Mpi::Ompi5]) {
            let run = |options: &str| {
                let options =
                    format!("{options} -x PRUN_COLL_ACCELERATE=all -x PRUN_LOG_LEVEL=info");
                let program = straggler(mpi);
                with(
                    mpi,
                    format!("prun --mpi-profile {options} -n 2 {program} allreduce 0"),
                )
                .ok()
                .says("the others waited for rank 0")
            };
            run("").never_says("allreduce of");
            let job = run("--accelerate=report").says("allreduce of");
            assert_eq!(calls(&job, "allreduce", "taken"), 10);
            assert_eq!(longest_call(&job), "MPI_Allreduce");
        }
    });
}

#[test]
fn a_missing_summary_is_explained() {
    Site::isolated().run(|| {
        sh("prun --mpi-profile -n 2 true")
            .ok()
            .says("no rank called MPI_Init");
        for mpi in installed([Mpi::Mpich5]) {
            let script = format!("prun --mpi-profile -n 2 {} return", scenes(mpi));
            with(mpi, script).ok().says("MPI_Finalize was not called");
        }
    });
}

/// The ranks that stay would wait for ever for the summary.
#[test]
fn options_that_let_a_rank_leave_are_refused() {
    Site::isolated().run(|| {
        for option in ["--keep-going", "--allow-no-finalize"] {
            let modes = ["report", "verify", "tune"].map(|it| format!("--accelerate={it}"));
            for summary in modes.iter().map(String::as_str).chain(["--mpi-profile"]) {
                sh(format!("prun {summary} {option} -n 2 true"))
                    .exits(2)
                    .says(&format!("{summary} waits for every rank"))
                    .says(&format!("but {option} lets ranks leave"));
            }
            sh(format!("prun --accelerate {option} -n 2 true")).ok();
        }
    });
}

#[test]
fn a_handler_may_throw_through_a_timed_call() {
    Site::isolated().run(|| {
        write(
            "throws.cc",
            r#"#include <mpi.h>
            #include <cstdio>
            static void handler(MPI_Comm *, int *, ...) { throw 7; }
            int main() {
                MPI_Errhandler throwing;
                MPI_Init(nullptr, nullptr);
                MPI_Comm_create_errhandler(handler, &throwing);
                MPI_Comm_set_errhandler(MPI_COMM_WORLD, throwing);
                try { MPI_Send(nullptr, 0, MPI_INT, 99, 0, MPI_COMM_WORLD); }
                catch (int thrown) { std::printf("caught %d\n", thrown); }
                MPI_Finalize();
            }"#,
        );
        if Mpi::Ompi4.have() && have_command("g++") {
            sh("mpicxx.openmpi -DOMPI_SKIP_MPICXX throws.cc -o throws").ok();
            with(Mpi::Ompi4, "prun --mpi-profile -n 1 ./throws")
                .ok()
                .prints(["caught 7"])
                .says("1 rank on 1 host");
        }
    });
}
