//! Starting jobs from code. The C scenes also test the Rust API, which they run on.

use std::collections::BTreeSet;

use prun_integration::{
    Inventory, Mpi, Site, built, c_program, checkout, cmd, have_file, profile_dir, python_path,
    read, sh,
};

use crate::dynamic::script;
use crate::jobs::{hello_lines, prun};

/// A C program, built with what pkg-config says of these libraries.
fn linked(source: &str, libraries: &str) -> String {
    let (root, folder) = (checkout(), profile_dir());
    let flags = sh(format!(
        "pkg-config --define-variable=libdir={folder} --cflags --libs {libraries}"
    ))
    .env(
        "PKG_CONFIG_PATH",
        format!("{root}/launcher/capi:{root}/coll/capi"),
    );
    let flags = flags.ok().stdout + " -Wextra -Werror -pthread -lm";
    c_program(source, &flags.split_whitespace().collect::<Vec<_>>())
}

fn scenes() -> String {
    built("libprun.so");
    linked("launch_scenes", "prun prun-comm")
}

/// The library prints nothing, and leaves nothing.
fn play(names: &[&str]) {
    Site::isolated().run(|| {
        let (program, before) = (scenes(), Inventory::take());
        for name in names {
            cmd(&program).arg(name).ok().quiet().prints([""; 0]);
            before.restored();
        }
    });
}

#[test]
fn a_job_is_planned_fed_signalled_and_awaited() {
    play(&["plans", "refusals", "input", "waits", "results", "signals"]);
}

#[test]
fn dropping_the_handle_ends_the_job() {
    play(&["freeing", "leaving"]);
}

#[test]
fn many_threads_run_jobs_at_once() {
    play(&["threads"]);
}

#[test]
fn the_host_process_is_untouched() {
    play(&["host", "reaping", "ignoring", "daemonic", "forking"]);
}

#[test]
fn a_spawned_job_is_told_apart_in_events_outcomes_and_the_report() {
    Site::isolated().run(|| {
        let mpi = Mpi::Mpich5;
        if !mpi.have() {
            return;
        }
        let scene = format!("SPAWNER=@ {} spawning", scenes());
        script(mpi, &scene).ok().quiet();
        script(mpi, "prun --report report.json -n 1 @ crash").exits(7);
        let report: serde_json::Value = serde_json::from_str(&read("report.json")).unwrap();
        for failed in [&report["failure"], &report["ranks"][1]] {
            assert_eq!(
                [&failed["job"], &failed["rank"], &failed["status"]],
                [1, 0, 7]
            );
        }
        assert!(report["ranks"][1]["peak_memory_bytes"].is_u64());
    });
}

#[test]
fn one_program_uses_both_libraries() {
    play(&["both"]);
}

#[test]
fn jobs_on_other_hosts_are_the_same() {
    Site::cluster(2).as_user().run(|| {
        let (program, before) = (scenes(), Inventory::take());
        for name in ["input", "results", "freeing"] {
            cmd(&program).args([name, "n1,n2"]).ok().quiet();
        }
        sh("prunctl pool start --name engine -H n2").ok();
        cmd(&program).arg("pooled").ok().quiet();
        sh("prunctl pool stop --name engine").ok();
        before.processes_ended();
    });
}

fn exported(library: &str) -> BTreeSet<String> {
    let listing = sh(format!("nm -D --defined-only -j {}", built(library))).ok();
    listing.stdout.lines().map(String::from).collect()
}

/// The functions in a header.
fn declared(header: &str) -> BTreeSet<String> {
    let lines = header
        .lines()
        .filter(|line| !line.starts_with("typedef") && !line.starts_with("#define"));
    let before_brackets = lines.flat_map(|line| line.rsplit('(').skip(1));
    let names = before_brackets.filter_map(|text| text.rsplit([' ', '*']).next());
    let ours = names.filter(|name| name.starts_with("prun_"));
    ours.map(String::from).collect()
}

#[test]
fn the_headers_and_the_libraries_agree() {
    let header = read(format!(
        "{}/launcher/capi/include/prun/launch.h",
        checkout()
    ));
    let (launch, comm) = (exported("libprun.so"), exported("libprun_comm.so"));
    assert_eq!(launch, declared(&header));
    let headers = sh(format!("cat {}/coll/capi/include/prun/*.h", checkout()));
    assert_eq!(comm, declared(&headers.ok().stdout));
    assert!(launch.is_disjoint(&comm));

    let (_, listed) = header.split_once(r#""yes" or "no":"#).unwrap();
    let (listed, _) = listed.split_once("prun_job_set_input").unwrap();
    let names: BTreeSet<_> = listed.split('"').skip(1).step_by(2).collect();
    let source = read(format!("{}/launcher/src/options/table.rs", checkout()));
    let rows = source.lines().filter_map(|line| {
        let (name, _) = line.strip_prefix("    \"")?.split_once("\", ")?;
        Some(name)
    });
    assert_eq!(names, rows.collect());
}

#[test]
fn the_c_example_runs_an_mpi_job_from_an_installed_library() {
    Site::isolated().run(|| {
        // No folder of the build is named, and another prun comes first on PATH.
        let (root, library, agent) = (checkout(), built("libprun.so"), built("prun"));
        sh(format!(
            "install -D -t opt/bin {agent}; install -D {library} opt/lib/libprun.so.0
            ln -s libprun.so.0 opt/lib/libprun.so
            install -D -t opt/lib/pkgconfig {root}/launcher/capi/prun.pc
            cp -r {root}/launcher/capi/include opt; mkdir other; ln -s /bin/false other/prun
            export PKG_CONFIG_PATH=opt/lib/pkgconfig
            cc -Wall -Wextra -Werror {root}/examples/launch.c -o launch $(pkg-config --cflags --libs prun)"
        ))
        .ok();
        let launch = |job: &str| {
            sh(format!(
                "PATH=other:$PATH LD_LIBRARY_PATH=opt/lib ./launch {job}"
            ))
        };
        let failed = launch("1 sh -c 'cat; exit 3'").stdin("fed\n").exits(3);
        assert!(failed.stdout.contains("fed\nrank 0 ended with code 3 "));
        failed.says("exited with status 3");
        if Mpi::Ompi4.have() {
            let job = launch(&format!("2 {}", Mpi::Ompi4.program("hello"))).ok();
            for line in hello_lines(&[2, 2]) {
                assert!(job.stdout.contains(&line), "{job}");
            }
        }
    });
}

/// Each job prints its value and exits with it, once all three run.
const TASK: &str = r#"2 0,1,2 sh -c 'read value || exit 0; touch $value.up; echo got $value
    until [ -e 0.up -a -e 1.up -a -e 2.up ]; do sleep 0.05; done; exit $value'"#;

#[test]
fn the_rust_example_runs_jobs_side_by_side() {
    Site::isolated().run(|| {
        let done = sh(format!("{} {TASK}", built("examples/workflow"))).exits(2);
        for value in 0..3 {
            for line in [
                format!("{value}, rank 0: got {value}"),
                format!("{value}: rank 0 exited with status {value}"),
            ] {
                assert!(done.lines().contains(&line.as_str()), "{done}");
            }
        }
    });
}

#[test]
fn the_python_example_runs_jobs_side_by_side() {
    if !have_file("/usr/bin/python3") {
        return;
    }
    Site::isolated().run(|| {
        let sweep = format!("/usr/bin/python3 {}/examples/sweep.py {TASK}", checkout());
        let done = sh(sweep).env("PYTHONPATH", python_path()).exits(2);
        for value in 0..3 {
            let wanted = format!("{value}, rank 0: got {value}\n");
            assert!(done.stdout.contains(&wanted), "{done}");
            let wanted = format!("{value}: exit codes [{value}, ");
            assert!(done.stdout.contains(&wanted), "{done}");
        }
    });
}

#[test]
fn a_runtime_of_its_own_binds_as_prun_does_and_ends_a_failed_job() {
    Site::isolated().run(|| {
        let (embed, before) = (built("examples/embed"), Inventory::take());
        let cpus = "sh -c 'echo $PMIX_RANK $(grep Cpus_allowed_list /proc/self/status)'";
        let expected = sh(format!("prun -n 2 {cpus}")).ok();
        sh(format!("{embed} 2 {cpus}"))
            .ok()
            .prints(expected.lines());
        let fails = "sh -c '[ $PMIX_RANK = 0 ] && exec sleep 600; exit 4'";
        sh(format!("{embed} 2 {fails}")).exits(1).says("rank 1");
        before.restored();
    });
}

#[test]
fn a_rust_program_wires_up_through_pmix_sys() {
    let client = format!("{}/pmix-client", profile_dir());
    if !have_file(&client) {
        return;
    }
    Site::cluster(2).as_user().run(|| {
        prun("-H n1:2,n2:1").arg(&client).ok().prints([
            "rank 0 of 3 heard from rank 2 on n2",
            "rank 1 of 3 heard from rank 0 on n1",
            "rank 2 of 3 heard from rank 1 on n1",
        ]);
    });
}
