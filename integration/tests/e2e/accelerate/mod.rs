//! `prun --accelerate` under real MPIs. The report or the log shows that calls were really taken.

mod programs;
mod requests;

use prun_integration::*;

use crate::collectives::mock_driver;
use crate::jobs::installed;
use crate::wire_up::with;

const ALL: &str = "-x PRUN_COLL_ACCELERATE=all";
const REPORT: &str = "prun -q --accelerate=report";
pub(crate) const COLLECTIVES: &str = "barrier bcast reduce allreduce gather gatherv scatter scatterv allgather \
    allgatherv alltoall alltoallv reduce_scatter_block reduce_scatter scan exscan";

/// The calls of a collective whose route, in the report, ends with these words.
pub(crate) fn calls(job: &Outcome, collective: &str, route: &str) -> u64 {
    let rows = job.stderr.lines().filter(|line| line.ends_with(route));
    let count = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [name, calls, ..] if name == collective => calls.parse::<u64>().ok(),
        _ => None,
    };
    rows.filter_map(count).sum()
}

#[track_caller]
pub(crate) fn took(job: &Outcome, collectives: &str) {
    for collective in collectives.split_whitespace() {
        assert!(
            calls(job, collective, "taken") > 0,
            "no {collective}\n{job}"
        );
    }
}

pub(crate) fn hazards(mpi: Mpi) -> String {
    mpi.program_with("mpi_hazards", &["-lm", "-lpthread"])
}

/// MPICH and Intel MPI spin out their time slices, so more ranks than cores make them crawl.
fn yields(mpi: Mpi) -> bool {
    matches!(mpi, Mpi::Ompi4 | Mpi::Ompi5)
}

fn differ(mpi: Mpi, options: &str, arguments: &str) -> Outcome {
    let program = mpi.program("mpi_differ");
    let job = with(mpi, format!("prun -q {options} {program} {arguments}"));
    // Across nodes, this component of Open MPI 5 gathers some derived types wrongly.
    let job = job.env("OMPI_MCA_coll", "^han");
    job.envs([("I_MPI_THREAD_YIELD", "2"), ("I_MPI_SPIN_COUNT", "1")])
        .deadline(120)
        .ok()
}

#[test]
fn random_calls_give_the_hosts_results_on_one_node() {
    Site::isolated().run(|| {
        for (seed, mpi) in Mpi::installed().into_iter().enumerate() {
            let ranks = [4, 5, 2, 2, 3][mpi as usize];
            let options = format!("--accelerate=report {ALL} -n {ranks}");
            let job = differ(mpi, &options, &format!("{seed} 306")).prints(vec!["same"; ranks]);
            took(&job, COLLECTIVES);
            let passed = |why| job.stderr.contains(&format!("passed on: {why}"));
            assert!(passed("a user's operation"), "{job}");
            assert_eq!(passed("an intercommunicator"), ranks % 2 == 0, "{job}");
        }
    });
}

#[test]
fn random_calls_give_the_hosts_results_across_nodes() {
    Site::cluster(2).run(|| {
        for (seed, mpi) in (10..).zip(Mpi::installed()) {
            // The nodes share the machine's cores, which the ranks cannot see.
            let hosts = match yields(mpi) {
                true => "-H n1:2,n2:2 --map-by node --bind-to none --mca mpi_yield_when_idle 1",
                false => "-H n1:1,n2:1 --bind-to none",
            };
            let options = format!("--accelerate=report {ALL} {hosts}");
            took(&differ(mpi, &options, &format!("{seed} 170")), COLLECTIVES);
        }
    });
}

/// Without a report, calls take a shorter way; and a rank whose type is predefined decides at
/// another point than one whose type is derived.
#[test]
fn ranks_with_unlike_types_agree_on_which_sizes_are_taken() {
    Site::isolated().run(|| {
        if Mpi::Ompi4.have() {
            differ(
                Mpi::Ompi4,
                "--accelerate -x PRUN_LOG_LEVEL=info -n 2",
                "20 680",
            )
            .says("prun: rank 0: alltoall of")
            .says("prun: rank 0: scatter of")
            .never_says("gatherv on");
        }
    });
}

#[test]
fn a_freed_communicators_route_is_forgotten() {
    Site::isolated().run(|| {
        for mpi in installed([Mpi::Ompi4, Mpi::Mpich4]) {
            let options = "--accelerate -x PRUN_LOG_LEVEL=info -n 2";
            with(mpi, format!("prun -q {options} {} reborn", hazards(mpi)))
                .ok()
                .prints(["done"; 2])
                .says("prun: rank 0: allreduce of 4 bytes on 2 ranks");
        }
    });
}

#[test]
fn a_long_scatter_is_taken_after_short_ones_were_passed_on() {
    Site::isolated().run(|| {
        let mpi = Mpi::Ompi4;
        if mpi.have() {
            let options = "--accelerate -x PRUN_LOG_LEVEL=info -n 2";
            with(mpi, format!("prun -q {options} {} growing", hazards(mpi)))
                .ok()
                .prints(["done"; 2])
                .says("prun: rank 0: scatter of 4096 bytes on 2 ranks")
                .never_says("scatter of 8 bytes");
        }
    });
}

#[test]
fn odd_blocks_that_only_one_rank_sees_end_nothing() {
    Site::isolated().run(|| {
        for mpi in installed([Mpi::Ompi4, Mpi::Mpich4]) {
            let run = |options: &str, scenes: &str| {
                let script = format!("prun -q {options} -n 2 {} {scenes}", hazards(mpi));
                with(mpi, script).ok().prints(["done"; 2])
            };
            run("--accelerate", "overlaps");
            run(&format!("--accelerate=verify {ALL}"), "overlaps").says(" and 0 differed");
            let job = run(&format!("--accelerate=report {ALL}"), "overlaps misfits");
            took(
                &job,
                "gather gatherv scatterv allgather allgatherv alltoallv",
            );
            job.never_says("passed on")
                .says("sends itself 12 bytes, and has room for 8");
        }
    });
}

#[test]
fn a_thread_does_not_wait_for_anothers_messages_across_nodes() {
    Site::cluster(2).run(|| {
        let mpi = Mpi::Ompi4;
        if mpi.have() {
            let script = format!(
                "{REPORT} {ALL} -H n1:1,n2:1 --bind-to none {} threads backlog",
                hazards(mpi)
            );
            took(&with(mpi, script).deadline(90).ok(), "bcast");
        }
    });
}

#[test]
fn threads_progress_errors_and_finalizing_hang_nothing() {
    Site::isolated().run(|| {
        for mpi in Mpi::installed() {
            let scenes = "threads progress corners finalize";
            let job = with(mpi, format!("{REPORT} -n 2 {} {scenes}", hazards(mpi)))
                // Without single copy, a long message needs its sender's progress.
                .env("OMPI_MCA_btl_vader_single_copy_mechanism", "none")
                .deadline(90)
                .ok()
                .prints(["done"; 2]);
            took(&job, "barrier bcast allreduce");
            assert_eq!(calls(&job, "bcast", "invalid arguments"), 2, "{job}");
        }
    });
}

#[test]
fn thousands_of_communicators_leave_room_for_a_busy_one() {
    Site::isolated().run(|| {
        for mpi in installed([Mpi::Ompi4, Mpi::Mpich4]) {
            let script = format!("ulimit -n 256; {REPORT} -n 2 {} many", hazards(mpi));
            let job = with(mpi, script).deadline(120).ok().prints(["done"; 2]);
            // One split in seven leaves each rank alone. The first 64 duplicates get teams at once,
            // and the last at its 65th call.
            assert_eq!(calls(&job, "bcast", "taken"), 2 * 1714, "{job}");
            assert_eq!(calls(&job, "allreduce", "taken"), 2 * (2 * 64 + 1), "{job}");
            assert_eq!(calls(&job, "barrier", "taken"), 2 * 37, "{job}");
        }
    });
}

#[test]
fn verify_allows_rounding_and_reports_the_rest() {
    Site::isolated().run(|| {
        let mpi = Mpi::Ompi4;
        if !mpi.have() {
            return;
        }
        let job = differ(mpi, "--accelerate=verify -n 3", "7 170 alike").says(" and 0 differed");
        took(
            &job,
            "bcast allreduce allgather alltoall reduce_scatter scan",
        );
        let verify = |scene| {
            let script = format!("prun -q --accelerate=verify -n 5 {} {scene}", hazards(mpi));
            with(mpi, script).ok()
        };
        verify("rounding").says("10 calls ran both ways, and 0 differed");
        verify("not_a_number")
            .says("allreduce on 5 ranks differs: element")
            .says("is NaN from prun and 1e0 from the MPI")
            .says("5 calls ran both ways, and 5 differed");
    });
}

/// The built-in rules know nothing of nine ranks, whether or not they share cores.
#[test]
fn an_unknown_shape_is_taken_only_on_evidence_and_reruns_keep_their_bits() {
    Site::isolated().run(|| {
        let mpi = Mpi::Ompi4;
        if !mpi.have() {
            return;
        }
        let run = |mode: &str| {
            let script = format!("prun -q --accelerate={mode} -n 9 {} repeated", hazards(mpi));
            with(mpi, format!("XDG_CONFIG_HOME=$PWD {script}")).run()
        };
        let bits = |job: &Outcome| job.lines().into_iter().find(|it| it.contains("0x")).map(|it| it.to_string());
        let job = run("report").exits(0).says("once with --accelerate=tune");
        // The integers' race is considered at their 128th call. The floats never race.
        assert_eq!(calls(&job, "allreduce", "to time them"), 9, "{job}");
        assert!(calls(&job, "allreduce", "not timed on this machine") >= 9 * 327, "{job}");
        let mpis_bits = bits(&run("no").exits(0));
        assert!(mpis_bits.is_some() && bits(&job) == mpis_bits, "{job}");

        run("tune").exits(0).says(" of 2 cases; stored in");
        let stored = read("prun/accelerate.toml");
        assert!(stored.contains("ranks = 9"), "{stored}");
        let head = stored.split("[communicator.faster]").next().unwrap();
        let table = format!("{head}[communicator.faster]\nallreduce = [4]\n[communicator.slower]\nallreduce = [16]\n");
        write("prun/accelerate.toml", &table);
        let job = run("report").exits(0).never_says("=tune");
        assert_eq!(calls(&job, "allreduce", "taken"), 9 * 200, "{job}");
        assert_eq!(calls(&job, "allreduce", "not faster at this size"), 9 * 200, "{job}");
        assert_eq!(bits(&job), bits(&run("yes").exits(0)));

        let damaged = table.replace("[4]", "[5]");
        write("prun/accelerate.toml", &damaged);
        run("tune").exits(2).says("accelerate.toml: line 3: allreduce has the size 5");
        assert_eq!(read("prun/accelerate.toml"), damaged);
    });
}

#[test]
fn a_race_that_is_won_takes_the_later_calls_but_no_floats() {
    Site::isolated().run(|| {
        let mpi = Mpi::Ompi4;
        if !mpi.have() {
            return;
        }
        let source = format!("{}/integration/programs/slow_allreduce.c", checkout());
        sh(format!("cc -shared -fPIC {source} -o slow.so -ldl")).ok();
        let command = format!("LD_PRELOAD=$LD_PRELOAD:./slow.so exec {}", hazards(mpi));
        let script = format!("XDG_CONFIG_HOME=$PWD {REPORT} -n 9 sh -c '{command} repeated'");
        let job = with(mpi, script).deadline(120).ok();
        // Each rank sums integers 200 times, with a race at the 128th, and floats as often.
        let routes = ["to time them", "taken", "not timed on this machine"];
        let counts = routes.map(|route| calls(&job, "allreduce", route));
        assert_eq!(counts, [9, 9 * 72, 9 * (127 + 200)], "{job}");
    });
}

/// Tuning runs each kind of call many times on the program's own buffers. The ranks' types are
/// alike, since Open MPI's own collectives hang on some that differ.
#[test]
fn racing_a_call_leaves_its_result() {
    Site::isolated().run(|| {
        if Mpi::Ompi4.have() {
            let options = "--accelerate=tune -x PRUN_COLL_ACCELERATE_TABLE=table.toml -n 3";
            differ(Mpi::Ompi4, options, "30 51 alike")
                .prints(["same"; 3])
                .says("stored in table.toml");
            let aliased = format!("prun -q {options} {} aliased", hazards(Mpi::Ompi4));
            with(Mpi::Ompi4, aliased)
                .ok()
                .prints(["done"; 3])
                .says(" of 1 cases");
        }
    });
}

#[test]
fn settings_choose_the_collectives() {
    Site::isolated().run(|| {
        let mpi = Mpi::Mpich4;
        if !mpi.have() {
            return;
        }
        let run = |options| {
            with(
                mpi,
                format!("{REPORT} -n 2 {options} {} plain", hazards(mpi)),
            )
            .run()
        };
        let job = run("--mca coll_ucg_enable_coll bcast,igather").exits(0);
        assert_eq!(calls(&job, "bcast", "taken"), 2, "{job}");
        assert_eq!(calls(&job, "allreduce", "PRUN_COLL_ACCELERATE"), 2, "{job}");
        job.says("gather stands for all its forms");
        // UCX's settings are the MPI's, and would leave our transport no lane.
        let job =
            run("-x PRUN_COLL_ACCELERATE=^bcast -x UCX_TLS=self,cma,posix -x UCX_TM_THRESH=1k");
        assert_eq!(calls(&job, "bcast", "taken"), 0, "{job}");
        took(&job.exits(0).never_says("UCX_TM_THRESH:"), "allreduce");
        let job = run("--mca mpi_ft_enable 1")
            .exits(0)
            .says("not accelerating");
        assert_eq!(calls(&job, "allreduce", "taken"), 0, "{job}");
        run("-x PRUN_COLL_ACCELERATE=alreduce")
            .exits(2)
            .says("there is no collective \"alreduce\"");
        let job = run("-x PRUN_COLL_CHUNK=1")
            .exits(0)
            .says("not accelerating: rank 0: PRUN_COLL_CHUNK=1");
        assert_eq!(calls(&job, "allreduce", "did not start"), 2, "{job}");
    });
}

#[test]
fn device_buffers_are_staged_or_left_to_the_mpi() {
    Site::isolated().run(|| {
        let mpi = Mpi::Mpich4;
        if !mpi.have() {
            return;
        }
        let mock = mock_driver();
        sh(format!(
            "cp {mock} libcuda.so.1; cp {mock} libamdhip64.so.6"
        ))
        .ok();
        let run = |options: &str, scene| {
            let job = with(
                mpi,
                format!("{REPORT} -n 2 {options} {} {scene}", hazards(mpi)),
            );
            job.env("MOCK", "./libcuda.so.1").ok().prints(["done"; 2])
        };
        let early = "-x LD_PRELOAD=./libcuda.so.1";
        took(&run("", "device"), "allreduce reduce_scatter_block");
        took(&run(&format!("{early} {ALL}"), "device"), "allreduce");
        took(
            &run(&format!("{early} -x PRUN_COLL_GPU=no"), "plain"),
            "allreduce",
        );
        let rocm = format!("-x LD_PRELOAD=./libamdhip64.so.6 {ALL}");
        sh("cp -a /sys/class/net .; mount -t tmpfs tmpfs /sys/class; cp -a net /sys/class").ok();
        took(&run(&rocm, "plain"), "allreduce");
        sh("mkdir /sys/class/kfd").ok();
        for options in [early, &rocm] {
            let job = run(options, "plain").says("a GPU's driver is loaded");
            assert_eq!(calls(&job, "allreduce", "GPU buffers"), 2, "{job}");
        }
    });
}

#[test]
fn a_fabric_keeps_calls_across_nodes_with_the_mpi_and_the_layer_is_carried() {
    Site::cluster(2).run(|| {
        let mpi = Mpi::Ompi4;
        if !mpi.have() {
            return;
        }
        let (prun, layer) = (built("prun"), built("libprun_mpi.so"));
        let prefix = "'my tools'";
        sh(format!(
            "install -D -t {prefix}/bin {prun}; install -D -t {prefix}/lib/prun {layer}"
        ))
        .ok();
        node(2).hide(&format!("{prefix}/lib"));
        let run = |options| {
            let script = format!(
                "{prefix}/bin/{REPORT} -H n1:2,n2:1 {options} {} plain",
                hazards(mpi)
            );
            with(mpi, script)
                .env("OMPI_MCA_mpi_yield_when_idle", "1")
                .ok()
        };
        assert_eq!(calls(&run(""), "allreduce", "not timed on this machine"), 3);
        // Without TCP, ranks that joined the whole job would fail.
        let no_tcp = "-x PRUN_TLS=sm";
        run(no_tcp).says("no lane leads");
        node(2).administer(
            "mount -t tmpfs tmpfs /sys/class; port=/sys/class/infiniband/mlx5_0/ports/1
             mkdir -p $port; echo '4: ACTIVE' > $port/state",
        );
        let job = run(no_tcp).never_says("no lane leads");
        assert_eq!(
            calls(&job, "allreduce", "a fabric between these nodes"),
            3,
            "{job}"
        );
        assert_eq!(calls(&job, "barrier", "taken"), 2, "{job}");
        assert_eq!(
            calls(
                &run("--mca coll_ucg_enable_coll allreduce"),
                "allreduce",
                "taken"
            ),
            3
        );
    });
}

#[test]
fn other_programs_and_other_preloads_are_undisturbed() {
    Site::isolated().run(|| {
        let layer = built("libprun_mpi.so");
        sh("LD_PRELOAD=libm.so.6 prun -n 1 --accelerate=report sh -c 'echo $LD_PRELOAD | cat'")
            .ok()
            .prints([format!("libm.so.6:{layer}")])
            .quiet();
        sh("prun --accelerate=often true")
            .exits(2)
            .says("report or verify");
        sh(format!(
            "cp {} . && ./prun --accelerate true",
            built("prun")
        ))
        .exits(125)
        .says("libprun_mpi.so is neither in");

        let mpi = Mpi::Ompi4;
        if !mpi.have() {
            return;
        }
        write(
            "profiler.c",
            "#include <stdio.h>\nint PMPI_Barrier(void *);\n\
             int MPI_Barrier(void *comm) { puts(\"seen\"); return PMPI_Barrier(comm); }\n",
        );
        sh("cc -shared -fPIC profiler.c -o profiler.so").ok();
        // In front of the layer, and behind it, as one that the program links is.
        let program = hazards(mpi);
        for command in [
            format!("-x LD_PRELOAD=./profiler.so {program} plain"),
            format!("sh -c 'LD_PRELOAD=$LD_PRELOAD:./profiler.so exec {program} plain'"),
        ] {
            let job = with(mpi, format!("{REPORT} -n 2 {command}")).ok();
            took(&job.prints(["seen", "seen", "done", "done"]), "barrier");
        }
    });
}
