//! The wheels that take a whole build: that of `make wheel`, and pip's own from a git URL.

use prun_integration::{Site, checkout, peers, profile_dir, read, sh, write};

use super::PYTHON;
use super::wheel::{SUM, install_in_venv, use_every_part};
use crate::install::platforms::{dist_folder, glibc_2_28_root, in_root};
use crate::install::privately;

#[test]
#[ignore = "a release build"]
fn the_manylinux_wheel_runs_on_glibc_2_28_alone() {
    let version = env!("CARGO_PKG_VERSION");
    let name = format!("prun_hpc-{version}-cp311-abi3-manylinux_2_28_x86_64.whl");
    let wheel = format!("{}/{name}", dist_folder());
    // The build may need the network, which the sites lack.
    if !Site::is_entered() {
        let make = sh(format!("make -s -C {} wheel", checkout()));
        make.env("MAKEFLAGS", "").deadline(3600).ok();
    }
    privately(|_| {
        // conda-forge's Python needs only glibc, and finds its own libraries wherever it lies.
        glibc_2_28_root();
        sh(format!(
            "mkdir root/{{python,tmp}}; chmod 1777 root/tmp; cp {wheel} root
             mount -o bind,ro {}/torch root/python",
            peers()
        ))
        .ok();
        write("root/sum.py", SUM);
        let as_user = |line: &str| in_root(line).envs([("HOME", "/tmp"), ("TMPDIR", "/tmp")]);
        let install = "/python/bin/python -m pip install -q --no-index --user";
        as_user(&format!("{install} /{name}")).ok();
        as_user("/python/bin/python /sum.py").ok().prints(["2"]);
        as_user("/tmp/.local/bin/prunctl info").ok();
        let test = "/tmp/.local/bin/prun-perftest -t allreduce -s 8 --iterations 5 --verify";
        as_user(&format!("/tmp/.local/bin/prun -n 2 --accelerate {test}")).ok();
        let notices = read("root/tmp/.local/share/doc/prun/THIRD-PARTY-NOTICES");
        assert!(notices.contains("==== hwloc ") && notices.contains("==== pyo3 "));

        install_in_venv(&wheel);
        use_every_part();
    });
}

/// It works on the last commit.
#[test]
#[ignore = "a whole fresh build"]
fn pip_builds_and_installs_from_a_git_url() {
    let built = format!("{}/venv-from-git", profile_dir());
    // pip fetches maturin, and cargo the crates, over the network that the sites lack.
    if !Site::is_entered() {
        sh(format!(
            "{PYTHON} -m venv --clear {built}
             {built}/bin/pip install --no-cache-dir --config-settings profile=dev git+file://{}",
            checkout()
        ))
        .with(|command| _ = command.env_remove("CARGO_TARGET_DIR"))
        .deadline(3600)
        .ok();
    }
    privately(|_| {
        sh(format!("cp -a {built} venv")).ok();
        use_every_part();
    });
}
