//! Cross-compiled tests, and the release, on the emulated Arm machine.

use prun_integration::*;

use crate::install::platforms::{a_user_runs_mpi_jobs, archive, dist_folder};

/// The end-to-end tests that run there. They cover the code that differs by architecture or page
/// size: system calls, shared memory, reductions, and the interfaces to C and to the MPIs.
const END_TO_END: &[&str] = &[
    "collectives::the_examples_check_their_own_results",
    "crashes::the_backtrace_starts_where_the_program_went_wrong",
    "embedding::the_c_example_runs_an_mpi_job_from_an_installed_library",
    "one_host::cleanup::killing_any_part_of_a_job_leaves_no_descendant",
    "one_host::failures::a_report_names_the_first_rank_its_host_the_cause_and_its_last_words",
    "one_host::starting::awkward_arguments_and_values_arrive_unchanged",
    "transport::it_works_without_single_copy_or_room_in_dev_shm",
    "transport::shared_memory_and_tcp_conform",
    "wire_up::a_bound_rank_is_told_where_it_is",
    "wire_up::an_abort_sets_the_status_and_leaves_no_files",
];

const GUEST_SECONDS: &str = "3000";

fn have_the_machine() -> bool {
    let ready = cmd(script("guest")).args(["--aarch64", "--ready"]).run();
    if ready.status != 0 {
        skip("needs the emulated Arm machine (integration/bin/setup platforms)");
    }
    ready.status == 0
}

/// Runs a command of cargo for aarch64, with each test program on the emulated machine.
fn cargo(line: &str) -> Cmd {
    // This machine's PATH and conda's MPIs hold programs for x86-64.
    let variables = "PATH=/usr/sbin:/usr/bin TEST_PEERS=/nowhere TEST_SLOWDOWN=10";
    let runner = format!("{} --aarch64 -- env {variables}", script("guest"));
    // Without any optimisation, their tests would take too long to emulate.
    let optimised = ["prun-transport", "prun-coll"]
        .map(|name| format!("--config profile.dev.package.{name}.opt-level=1"))
        .join(" ");
    sh(format!(
        "cd {}; packaging/toolchain aarch64 cargo --locked {optimised} {line}",
        checkout()
    ))
    .env("CARGO_TARGET_DIR", format!("{}/build", dist_folder()))
    .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER", runner)
    .envs([("GUEST_TIMEOUT", GUEST_SECONDS), ("RUST_TEST_THREADS", "1")])
    .deadline(7200)
}

/// How many tests each test program passed.
fn passed(run: &Outcome) -> Vec<usize> {
    let count = |line: &str| {
        let counts = line.strip_prefix("test result: ok. ")?;
        counts.split(' ').next()?.parse().ok()
    };
    run.stdout.lines().filter_map(count).collect()
}

#[test]
#[ignore = "a cross build, on an emulated machine"]
fn the_unit_tests_of_the_transport_and_the_collectives_pass() {
    if !have_the_machine() {
        return;
    }
    let run = cargo("test -p prun-transport -p prun-coll --tests --no-fail-fast").ok();
    println!("{}", run.stdout);
    let counts = passed(&run);
    assert!(counts.len() >= 3 && !counts.contains(&0), "{run}");
}

#[test]
#[ignore = "a cross build, on an emulated machine"]
fn a_cut_of_the_end_to_end_tests_passes() {
    if !have_the_machine() {
        return;
    }
    let crates = "--workspace --exclude prun-spank";
    cargo(&format!("build {crates} --lib --bins --examples")).ok();
    let names = END_TO_END.join(" ");
    let run = cargo(&format!("test {crates} --test e2e -- --exact {names}")).ok();
    println!("{}", run.stdout);
    assert_eq!(passed(&run), [END_TO_END.len()], "{run}");
    // Only Debian's own two MPI builds are there.
    let is_allowed = |line: &str| {
        let build = line.split_once("needs the MPI build ");
        build.is_some_and(|(_, name)| !["ompi4", "mpich4"].contains(&name))
    };
    let mut skips = run.stderr.lines().filter(|line| line.contains("SKIPPED"));
    assert!(skips.all(is_allowed), "{run}");
}

#[test]
#[ignore = "a release build, on an emulated machine"]
fn the_archive_runs_open_mpi_and_mpich() {
    if !have_the_machine() {
        return;
    }
    let archive = archive("aarch64");
    Site::host().deadline(1000).run(|| {
        // UCX would choose the machine's Soft-RoCE devices, whose wire the nodes cannot reach.
        let guest = cmd(script("guest")).args(["--aarch64", "--", "env", "UCX_TLS=tcp,sm,self"]);
        a_user_runs_mpi_jobs(guest, &archive, &[Mpi::Ompi4, Mpi::Mpich4]);
    });
}
