//! The probes that the MPIs skip, and how soon an abort ends a job.

mod abort;
mod choices;
mod commands;
mod devices;
mod platforms;

use std::collections::BTreeSet;
use std::path::Path;

use prun_integration::*;

use crate::jobs::installed;

/// What each build is told on a host with none of the hardware.
const OMPI5: [&str; 4] = [
    "OMPI_MCA_btl=^uct,ofi,usnic",
    "OMPI_MCA_mtl=^ofi,psm2",
    "OMPI_MCA_pml=^ucx",
    NO_HOOKS,
];
/// Debian's file of parameters excludes `uct`, `openib`, `ofi` and `ucx` already.
fn debians_open_mpi(has_omni_path: bool) -> Vec<&'static str> {
    let btl = "OMPI_MCA_btl=^uct,openib,ofi,usnic";
    match (Mpi::debians_open_mpi_is_4(), has_omni_path) {
        (true, false) => vec![btl, "OMPI_MCA_mtl=^ofi,psm2,psm"],
        (true, true) => vec![btl, "OMPI_MCA_mtl=^ofi,psm"],
        (false, false) => vec![btl, "OMPI_MCA_mtl=^ofi,psm2", NO_HOOKS],
        (false, true) => vec![btl],
    }
}
/// The hooks of Debian 12's UCX 1.13 cost no time, so they stay. Those of Debian 13's 1.18 do.
fn debians_ucx() -> Option<&'static str> {
    let is_newer = r#"dpkg --compare-versions "$(dpkg-query -Wf '${Version}' libucx0)" ge 1.14"#;
    (sh(is_newer).run().status == 0).then_some(NO_HOOKS)
}
const MPICH5: [&str; 2] = [NO_HOOKS, "UCX_MODULES=^ib,rdmacm"];
const NO_HOOKS: &str = "UCX_MEM_MMAP_HOOK_MODE=none";
const NOTHING: [&str; 0] = [];

/// A script after which `/sys` shows the network interfaces and these made-up entries of
/// `/sys/class`, whatever this machine has.
pub(crate) fn hardware(entries: &[&str]) -> String {
    format!(
        r#"set -e; made=$(mktemp -d /run/class.XXXXXX)
        mount -t tmpfs tmpfs $made; mkdir $made/net; mount --bind /sys/class/net $made/net
        (cd $made; mkdir -p net {}); mount --rbind $made /sys/class; umount -l $made; rmdir $made
        mount -t tmpfs tmpfs /sys/module"#,
        entries.join(" ")
    )
}

/// The signs outside `/sys` cannot be covered.
pub(crate) fn has_no_device_files() -> bool {
    let signs =
        "dev/infiniband dev/nvidiactl dev/kfd dev/dxg dev/xpmem dev/knem usr/bin/nvidia-modprobe";
    let found = signs.split(' ').find(|it| Path::new("/").join(it).exists());
    found
        .inspect(|it| skip(&format!("this machine has /{it}")))
        .is_none()
}

/// Runs a body on one host that has no hardware for an MPI.
#[track_caller]
fn on_plain_host(body: impl FnOnce()) {
    Site::isolated().run(|| {
        if has_no_device_files() {
            sh(hardware(&[])).ok();
            body();
        }
    });
}

/// A script in which `@` stands for the MPI's `mpi_paths`. The user's own files stay out of it.
fn script(mpi: Mpi, line: &str) -> Cmd {
    let here = std::env::current_dir().unwrap();
    let script = sh(line.replace('@', &mpi.program("mpi_paths")));
    script.envs(mpi.env()).env("HOME", here).deadline(120)
}

/// The variables that one rank gets from this command, which ends where the program begins.
#[track_caller]
fn variables(mpi: Mpi, command: &str) -> Outcome {
    script(mpi, &format!("{command} @ variables")).ok()
}

/// Runs a job, and returns what the MPI's own verbose output names as carrying its messages.
#[track_caller]
fn carriers(mpi: Mpi, options: &str, mode: &str) -> BTreeSet<String> {
    let verbose: &[&str] = match mpi {
        Mpi::Ompi4 | Mpi::Ompi416 | Mpi::Ompi5 => &["pml", "btl", "osc"],
        _ => &[],
    };
    let job = script(mpi, &format!("prun {options} -n 2 @ {mode} 2>&1"))
        .envs(
            verbose
                .iter()
                .map(|it| (format!("OMPI_MCA_{it}_base_verbose"), "20")),
        )
        .envs([("I_MPI_DEBUG", "2"), ("UCX_LOG_LEVEL", "info")])
        .deadline(600)
        .ok();
    assert!(job.lines().contains(&"right"), "{job}");
    let marks = [
        "select: component ",
        "bml: Using ",
        "libfabric provider: ",
        "tuning file: ",
        " tag(",
    ];
    let named = job.lines().into_iter().filter_map(|line| {
        let start = marks.iter().find_map(|mark| line.find(mark))?;
        let is_choice = !line.contains("select: component ") || line.ends_with(" selected");
        is_choice.then(|| line[start..].split(" for send").next().unwrap().to_owned())
    });
    let named: BTreeSet<_> = named.collect();
    assert!(!named.is_empty(), "{job}");
    named
}

#[track_caller]
fn assert_same_carriers(mpi: Mpi, options: &str, mode: &str) {
    let skipping = carriers(mpi, options, mode);
    println!("{mpi} {options}: {skipping:?}");
    assert_eq!(
        skipping,
        carriers(mpi, &format!("--probe-all {options}"), mode),
        "{mpi} {options}"
    );
}

const ONE_NODE: &str = "-H n1:2";
const TWO_NODES: &str = "-H n1,n2";

/// Compares each build on these hosts with and without its skips.
#[track_caller]
fn compare_on_a_cluster(cases: &[(Mpi, &str)]) {
    Site::cluster(2).run(|| {
        if !has_no_device_files() {
            return;
        }
        for number in [1, 2] {
            node(number).administer(&hardware(&[]));
        }
        for &(mpi, hosts) in cases.iter().filter(|(mpi, _)| mpi.have()) {
            // Under any launcher, Debian's MPICH 4 gets some puts wrong, and Open MPI 4 may have no
            // component for windows over TCP.
            let mode = match (mpi, hosts) {
                (Mpi::Mpich4, _) | (Mpi::Ompi4 | Mpi::Ompi416, TWO_NODES) => "no-windows",
                _ => "",
            };
            variables(mpi, &format!("prun -v {hosts}")).says("the MPI skips ");
            assert_same_carriers(mpi, hosts, mode);
        }
    });
}

#[test]
fn the_same_components_carry_the_messages() {
    compare_on_a_cluster(&[
        (Mpi::Ompi4, ONE_NODE),
        (Mpi::Ompi5, ONE_NODE),
        (Mpi::Mpich4, ONE_NODE),
        (Mpi::Mpich5, TWO_NODES),
        (Mpi::Impi, TWO_NODES),
    ]);
}

#[test]
fn the_skips_are_shown_and_one_option_turns_them_off() {
    on_plain_host(|| {
        let mut mpich4 = vec!["HWLOC_COMPONENTS=-pci,-linux:pci", "UCX_MODULES=^ib,rdmacm"];
        mpich4.extend(debians_ucx());
        let debians = debians_open_mpi(false);
        let builds = [
            (Mpi::Ompi5, &OMPI5[..]),
            (Mpi::Ompi4, &debians),
            (Mpi::Mpich5, &MPICH5),
            (Mpi::Mpich4, &mpich4),
        ];
        for (mpi, expected) in builds.into_iter().filter(|(mpi, _)| mpi.have()) {
            variables(mpi, "prun -n 1").prints(expected).quiet();
            variables(mpi, "prun -n 1 --probe-all").prints(NOTHING);
            variables(mpi, "PRUN_PROBE_ALL=yes prun -n 1").prints(NOTHING);

            let (plan, real) = (
                variables(mpi, "prun -n 1 --dry-run"),
                variables(mpi, "prun -n 1 -v"),
            );
            let reasons = plan
                .lines()
                .into_iter()
                .filter(|line| line.contains(", since no host has "));
            let reasons: Vec<_> = reasons.map(str::trim).collect();
            assert!(!reasons.is_empty(), "{plan}");
            assert!(
                reasons.iter().all(|reason| real.stderr.contains(reason)),
                "{plan}{real}"
            );
            let is_named = |variable: &&str| plan.stdout.replace('\'', "").contains(variable);
            assert!(expected.iter().all(is_named), "{plan}");
            assert!(
                !variables(mpi, "prun -n 1 --dry-run --probe-all")
                    .stdout
                    .contains("skips")
            );
        }
    });
}
