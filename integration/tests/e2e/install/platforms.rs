//! The archives of `make dist`, on systems that have neither Rust nor the checkout's build.

use std::fs;
use std::path::Path;

use prun_integration::*;

use super::{leave_the_checkout, make, privately, use_every_part};
use crate::jobs::{hello_lines, installed};

/// The folder of `make dist`.
pub(crate) fn dist_folder() -> String {
    let target = Path::new(&profile_dir()).with_file_name("dist");
    target.display().to_string()
}

/// The path of the archive for an architecture, which is first brought up to date.
#[track_caller]
pub(crate) fn archive(arch: &str) -> String {
    // The build may need the network, which the sites lack.
    if !Site::is_entered() {
        make(&format!("dist ARCH={arch}")).deadline(3600).ok();
    }
    let version = env!("CARGO_PKG_VERSION");
    format!("{}/prun-{version}-{arch}.tar.gz", dist_folder())
}

#[track_caller]
fn unpack(archive: &str, folder: &str) {
    fs::create_dir_all(folder).unwrap();
    sh(format!(
        "tar -xf {archive} -C {folder} --strip-components 1"
    ))
    .ok();
}

/// Gives the folder `root` the kernel's file systems, and no other file than the toolchain's glibc.
#[track_caller]
pub(crate) fn glibc_2_28_root() {
    sh("mkdir -p root/{proc,sys,dev/shm}; touch root/dev/null
        cp -rL $TEST_PEERS/toolchain/x86_64-*/sysroot/lib64 root
        chmod -R a+rX root
        mount -t proc -o ro proc root/proc; mount -o bind,ro /sys root/sys
        mount -t tmpfs tmpfs root/dev/shm; mount --bind /dev/null root/dev/null")
    .ok();
    let banner = in_root("/lib64/libc.so.6").ok();
    assert!(banner.stdout.contains("version 2.28"), "{banner}");
}

/// A command that a user runs in that root.
pub(crate) fn in_root(line: &str) -> Cmd {
    sh(format!("chroot --userspec 65534:65534 root {line}")).env("LD_BIND_NOW", "1")
}

/// Has a user unpack the archive on the head of a cluster, and run a program of each MPI build:
/// on nodes that lack prun, and on the head with `--accelerate`.
/// `machine` is a command that ends in `env`, and runs its arguments on the system to test.
#[track_caller]
pub(crate) fn a_user_runs_mpi_jobs(machine: Cmd, archive: &str, builds: &[Mpi]) {
    // Each node has a /dev/shm of its own.
    let commands = r#"mpi=$1 source=$2 folder='/dev/shm/my tools'
        mkdir "$folder"; tar -xf "$3" -C "$folder"; shift 3; cd
        PATH=$(echo "$folder"/prun-*/bin):$PATH
        for build; do
            $mpi $build cc -o hello $source
            # Across nodes, MPICH 4.0 may hang in MPI_Finalize under any launcher.
            if [ $build = mpich4 ]; then hosts=n1:2; else hosts=n1:1,n2:1; fi
            env $($mpi $build env) hosts=$hosts sh -ec 'prun -H $hosts ./hello
                prun -n 2 --accelerate=report ./hello 2>report || { cat report >&2; exit 1; }'
            grep 'allreduce .* taken$' report >&2 || { cat report >&2; exit 1; }
        done
        prun -H n1,n2 sh -c 'readlink /proc/$PPID/exe' | grep -c "^$HOME/.cache/prun/agents/""#;
    let integration = format!("{}/integration", checkout());
    let peers = prun_integration::peers();
    let shared = [archive, &integration, &peers];
    let mut wanted = vec!["2".to_owned()];
    for &build in builds {
        let on_node = if build == Mpi::Mpich4 { 2 } else { 1 };
        wanted.extend([hello_lines(&[2, 2]), hello_lines(&[on_node; 2])].concat());
    }
    machine
        .args([
            "PATH=/usr/sbin:/usr/bin:/sbin:/bin",
            &format!("TEST_PEERS={peers}"),
        ])
        .arg(script("cluster"))
        .args(shared.into_iter().flat_map(|path| ["--share", path]))
        .args(["--user", "2", "--", "bash", "-e", "-o", "pipefail", "-c"])
        .args([commands, "bash", &script("mpi")])
        .args([&format!("{integration}/programs/hello.c"), archive])
        .args(builds.iter().map(Mpi::to_string))
        .deadline(900)
        .ok()
        .prints(wanted);
}

#[test]
#[ignore = "a release build"]
fn the_archive_holds_the_installed_tree_and_runs_on_glibc_2_28_alone() {
    let archive = archive("x86_64");
    privately(|here| {
        unpack(&archive, "root/opt");
        make(&format!("install PREFIX={here}/installed")).ok();
        let files = |folder| sh(format!("find {folder} ! -type d -printf '%P\\n'")).ok();
        let whole = files("installed");
        let mut wanted = whole.lines();
        wanted.retain(|file| !file.ends_with("libprun_spank.so"));
        files("root/opt").prints(wanted);
        let notices = read("root/opt/share/doc/prun/THIRD-PARTY-NOTICES");
        let (_, hwloc) = notices.split_once("==== hwloc ").expect("hwloc's notice");
        assert!(hwloc.contains("Redistribution and use"), "{hwloc}");

        glibc_2_28_root();
        in_root("/opt/bin/prunctl info").ok();
        let job = "/opt/bin/prun -n 2 --bind-to core:overload-allowed";
        let libraries = "/opt/lib/libprun.so:/opt/lib/libprun_comm.so:/opt/lib/prun/libprun_mpi.so";
        let test = "/opt/bin/prun-perftest -t allreduce -s 8 --iterations 5 --verify";
        in_root(&format!("{job} -x LD_PRELOAD={libraries} {test}"))
            .ok()
            .quiet();
    });
}

#[test]
#[ignore = "a release build"]
fn the_archive_runs_every_mpi_on_debian_12() {
    let archive = archive("x86_64");
    Site::isolated().run(|| a_user_runs_mpi_jobs(cmd("env"), &archive, &Mpi::installed()));
}

#[test]
#[ignore = "a release build"]
fn the_archive_checks_the_speed_of_nodes_that_lack_it() {
    let archive = archive("x86_64");
    Site::cluster(2).run(|| {
        // Each node has a /dev/shm of its own.
        unpack(&archive, "/dev/shm/prun");
        fs::rename("/dev/shm/prun", "/dev/shm/my tools").unwrap();
        let doctor = "'/dev/shm/my tools/bin/prunctl' doctor --speed --seconds 10 -H n1,n2";
        let report = sh(format!("PATH=/usr/bin:/bin {doctor}"))
            .as_user()
            .deadline(240)
            .ok();
        for part in [
            "Transport, 2 ranks on 2 hosts, by tcp",
            "Collectives, 2 ranks on 2 hosts, by tcp",
            "  tag_lat ",
            "  alltoall ",
        ] {
            assert!(report.stdout.contains(part), "no {part:?} in {report}");
        }
    });
}

#[test]
#[ignore = "a release build, on another Debian"]
fn the_archive_runs_open_mpi_and_mpich_on_debian_11() {
    if debian_root("bullseye").is_none() {
        return;
    }
    let archive = archive("x86_64");
    Site::isolated().run(|| {
        // There, the first two stand for Debian 11's own Open MPI 4.1.0 and MPICH 3.4.
        let builds = [Mpi::Ompi4, Mpi::Mpich4, Mpi::Ompi5, Mpi::Mpich5];
        let debian = cmd(script("in-root")).args(["--share", &archive, "bullseye", "env"]);
        a_user_runs_mpi_jobs(debian, &archive, &Vec::from_iter(installed(builds)));
    });
}

#[test]
#[ignore = "a release build"]
fn a_plugin_that_is_built_alone_completes_the_archive() {
    if !["slurmctld", "modulecmd", "man"]
        .into_iter()
        .all(have_command)
    {
        return;
    }
    let archive = archive("x86_64");
    let target = format!("{}/plugin", dist_folder());
    if !Site::is_entered() {
        // Without pkg-config, hwloc cannot be found.
        let plugin = |headers: &str| {
            make(&format!("plugin SLURM_INCLUDE_DIR={headers}"))
                .envs([("CARGO_TARGET_DIR", &*target), ("PKG_CONFIG", "false")])
        };
        plugin("/nowhere")
            .exits(2)
            .says("no /nowhere/slurm/slurm_version.h");
        plugin("/usr/include").ok();
    }
    privately(|here| {
        unpack(&archive, "prun");
        sh(format!(
            "cp {target}/release/libprun_spank.so prun/lib/prun"
        ))
        .ok();
        leave_the_checkout();
        let modules = format!("MODULEPATH={here}/prun/share/modulefiles");
        let load = format!("eval \"$({modules} modulecmd bash load prun)\"");
        use_every_part(&load, &format!("{here}/prun"));
    });
}
