//! Apptainer and Podman themselves, on an image that borrows this machine's programs.

use prun_integration::{Mpi, Site, have_command, have_file, profile_dir, sh, write};

use super::{awkward_values_enter, sends, two_ranks};
use crate::jobs::{hello_lines, installed};
use crate::manual::commands::Reader;
use crate::wire_up::{home, scenes};

/// Makes the folder `image`, and returns the folders that are to be mounted in it.
fn make_image() -> Vec<String> {
    let peers = home(Mpi::Ompi5).rsplit_once('/').unwrap().0.to_owned();
    let folders = ["/usr".into(), "/etc".into(), peers, profile_dir()];
    let inside = folders.iter().map(|folder| format!("image{folder} "));
    sh(format!(
        "mkdir -p image/{{dev,proc,run,sys,tmp,var/tmp}} {}
         for name in bin lib lib64 sbin; do ln -s usr/$name image/$name; done",
        String::from_iter(inside)
    ))
    .ok();
    folders.into()
}

/// Has a program crash that only the container has under this path.
fn crashes_inside(runtime: &str) {
    sh(format!("cp {} image/inside", crate::crashes::program())).ok();
    sh(format!("prun --backtrace -n 1 {runtime} /inside thread"))
        .exits(139)
        .says(&crate::crashes::frames("store:store in_thread:thread"));
}

#[test]
#[ignore = "needs `setup platforms`"]
fn apptainer_runs_every_mpi_by_default_and_with_a_clean_environment() {
    Site::isolated().as_user().deadline(900).run(|| {
        let apptainer = format!("{}/../apptainer/bin/apptainer", home(Mpi::Ompi5));
        if !have_file(&apptainer) {
            return;
        }
        let binds = make_image().join(",");
        let exec = |options: &str| {
            format!("{apptainer} --silent exec --no-home --bind {binds} {options} image")
        };
        for mpi in Mpi::installed() {
            // Apptainer passes no LD_LIBRARY_PATH, which Intel MPI needs here.
            let needed = mpi
                .env()
                .into_iter()
                .map(|(name, value)| format!("--env {name}={value} "));
            let needed: String = needed.collect();
            let job = |options: &str| {
                let inside = exec(&format!("{needed} {options}"));
                two_ranks(mpi, &format!("{inside} {} neighbours", scenes(mpi))).deadline(60)
            };
            sends(job(""), "shared memory").quiet();
            sends(job("--cleanenv"), "shared memory").quiet();
            match mpi {
                Mpi::Ompi4 | Mpi::Ompi5 | Mpi::Mpich5 => {
                    sends(job("--containall"), "network").says("which slows MPI down")
                }
                _ => sends(job("--net --network none"), "shared memory"),
            };
        }
        write("run", format!("#!/bin/sh\n{} \"$@\"\n", exec("-e")));
        for mpi in installed([Mpi::Ompi5, Mpi::Mpich4]) {
            let job = two_ranks(mpi, &format!("./run {}", mpi.program("hello")));
            job.ok().prints(hello_lines(&[2, 2]));
        }
        crashes_inside(&exec("--containall"));
        for options in ["-e", "-e --no-eval"] {
            awkward_values_enter(&exec(options));
        }
    });
}

#[test]
#[ignore = "needs `setup platforms`"]
fn the_commands_of_the_guide_run_under_apptainer() {
    Site::isolated().as_user().run(|| {
        let programs = format!("{}/../apptainer/bin", home(Mpi::Ompi5));
        if !have_file(&format!("{programs}/apptainer")) {
            return;
        }
        let binds = make_image().join(",");
        // Apptainer takes a folder wherever it takes an image file.
        sh("mv image app.sif").ok();
        let reader = Reader {
            app: Some(Mpi::Ompi4.program("hello")),
            prelude: format!("export PATH=$PATH:{programs} APPTAINER_BIND={binds},$PWD\n"),
            provides: Some("apptainer".into()),
        };
        reader.follow(|path| path == "docs/guides/containers.md", 2);
    });
}

#[test]
#[ignore = "needs `setup platforms`"]
fn podman_runs_every_mpi_and_a_script_that_passes_no_variables_fails() {
    if !have_command("podman") {
        return;
    }
    Site::isolated().deadline(900).run(|| {
        // The runtime looks at this folder even when it is to make no cgroups.
        sh("mount -t tmpfs tmpfs /sys/fs/cgroup; mount -t tmpfs tmpfs /run").ok();
        let volumes = make_image().into_iter().map(|it| format!("-v {it}:{it} "));
        let (volumes, here) = (String::from_iter(volumes), std::env::current_dir().unwrap());
        let run = |options: &str| {
            format!(
                "podman --root /run/images --runroot /run/state --storage-driver vfs \
                 --cgroup-manager cgroupfs --events-backend none run --rm --cgroups=disabled \
                 {volumes} {options} --rootfs {0}/image",
                here.display()
            )
        };
        // Without cgroups, Podman refuses `--pid=host`.
        let open = "--network=host --ipc=host";
        // Podman's first run sets its storage up, which two at once would race for.
        sh(format!("{} true", run(open))).ok();
        for mpi in Mpi::installed() {
            let needed = mpi.env().into_iter().map(|(name, _)| format!("-e {name} "));
            let needed: String = needed.collect();
            let job = |options: &str| {
                let inside = run(&format!("{needed} {options}"));
                two_ranks(mpi, &format!("{inside} {} neighbours", scenes(mpi))).deadline(60)
            };
            if [Mpi::Ompi4, Mpi::Ompi5].contains(&mpi) {
                sends(job(open), "network").says("--pid=host");
            } else {
                sends(job(open), "shared memory");
                sends(job("--network=none --ipc=host"), "shared memory");
            }
        }
        awkward_values_enter(&run(open));
        crashes_inside(&run(open));
        write("run", format!("#!/bin/sh\nexec {} \"$@\"\n", run(open)));
        for mpi in installed([Mpi::Mpich4]) {
            // As process 1 of its container, the program ignores SIGTERM.
            two_ranks(mpi, &format!("--grace 1 ./run {}", mpi.program("mpi_idle")))
                .exits(125)
                .says("has started MPI without prun's variables");
        }
    });
}
