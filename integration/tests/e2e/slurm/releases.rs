//! Slurm 24.11, from Debian 13, and the checks that every newer release gets.

use std::thread;

use prun_integration::{Mpi, Site, built, have_file, profile_dir, sh, write};

use super::{PATIENCE, kill_wait, like_srun};
use crate::jobs::{hello_lines, installed};

fn plugstack() -> String {
    let test = thread::current().name().unwrap().replace(':', "_");
    format!("{}/plugstack/{test}.conf", profile_dir())
}

/// Runs the body on two nodes with the Slurm of a Debian release, and the plugin built for it.
pub(super) fn on_release(suite: &'static str, site: Site, body: impl FnOnce()) {
    // `make test` and `make test-platforms` build it.
    let plugin = format!("{}/debian-{suite}/debug/libprun_spank.so", profile_dir());
    if have_file(&plugin) {
        write(
            plugstack(),
            format!("required {plugin} agent={}\n", built("prun")),
        );
        let site = site.debian(suite).options(["--plugstack", &plugstack()]);
        site.as_user().run(body);
    }
}

/// Compiles a program for each of the MPI builds that run on every release.
pub(super) fn hellos() -> Vec<String> {
    let builds = installed([Mpi::Ompi5, Mpi::Mpich5]);
    builds.map(crate::wire_up::scenes).collect()
}

pub(super) fn mpi_runs(release: &str, hellos: &[String]) {
    let version = sh("srun --version").ok().stdout;
    assert!(version.contains(release), "this is {version}");
    for (number, hello) in hellos.iter().enumerate() {
        for (way, launcher) in [("job", "prun"), ("step", "srun --prun")] {
            // The ranks meet by appending to one file, which is not atomic in the guest's shared folder.
            let job = format!("{launcher} {hello} greet $TMPDIR/{way}.{number}");
            sh(format!("salloc -Q -N2 --ntasks-per-node=2 {job}"))
                .deadline(PATIENCE)
                .ok()
                .prints(hello_lines(&[2; 4]));
        }
    }
}

/// It leaves the cluster with a plugin that was built for the machine's own Slurm.
pub(super) fn doctor_tells_a_plugin_for_another_release() {
    let doctor = || sh("salloc -Q -N2 prunctl doctor");
    let report = doctor().ok();
    assert!(report.stdout.contains("srun has the plugin"), "{report}");
    write(
        plugstack(),
        format!("optional {}\n", built("libprun_spank.so")),
    );
    let report = doctor().exits(1);
    for text in [
        "srun cannot load the plugin",
        "Incompatible",
        "build the plugin for this release",
    ] {
        assert!(report.stdout.contains(text), "{report}");
    }
    assert!(!report.stdout.contains("lacks the plugin"), "{report}");
}

#[test]
fn slurm_24_11_runs_mpi_and_its_plugin_is_checked() {
    let hellos = hellos();
    // On Debian 13 itself, the machine's own plugin is not one for another release.
    let own = format!("{}.release", plugstack());
    if !Site::is_entered() {
        write(
            &own,
            std::fs::read("/etc/debian_version").unwrap_or_default(),
        );
    }
    on_release("trixie", Site::cluster(2).slurm(), || {
        mpi_runs("24.11", &hellos);
        if !prun_integration::read(&own).starts_with("13.") {
            doctor_tells_a_plugin_for_another_release();
        }
    });
}

#[test]
fn slurm_24_11_kills_a_job_and_nothing_is_left() {
    let site = Site::cluster(2)
        .slurm()
        .options(["--setting", "KillWait=8"]);
    on_release("trixie", site, kill_wait::nothing_is_left);
}

/// Each node is one core of two threads. `platforms` has the same on larger nodes.
#[test]
fn slurm_24_11_gives_a_task_what_a_rank_gets() {
    let site = Site::cluster(2).slurm().options(["--smt"]);
    on_release("trixie", site, || {
        like_srun::compare(&[
            "-N2 -n4",
            "-n1 -c1",
            "-N2 -n2 --hint=nomultithread",
            "-N2 -n2 --ntasks-per-core=1",
            "-N2 -n4 --gpus-per-task=2",
            "-N2 --gpus=2 --ntasks-per-gpu=2",
            "-n2 --gres=gpu:4 --gpu-bind=mask_gpu:0x7,0x8",
        ])
    });
}
