//! Checks limits, processors and clocks.

use prun_binding::{Level as Kind, Topology};

use super::{Cluster, Findings, Host, Level};
use crate::Limit;
use crate::doctor::collect::HostReport;
use crate::text::counted;

/// What an agent holds open for each rank, and a process for itself.
const FILES_A_RANK: u64 = 5;
const OWN_FILES: u64 = 64;
/// Systems allow at least this many open files by default.
const FEW_FILES: u64 = 1024;
/// From this many seconds of skew, make and the order of logs go wrong.
const SKEW: f64 = 1.0;
/// From this many, munge and Kerberos refuse credentials by default.
const FATAL_SKEW: f64 = 300.0;

fn count(report: &HostReport, kind: Kind) -> u64 {
    let topology = report.topology.as_ref();
    topology.map_or(0, |it| it.count(kind) as u64)
}

fn bytes(limit: u64) -> String {
    match limit {
        libc::RLIM_INFINITY => "unlimited".into(),
        ..0x10_0000 => format!("{} KiB", limit >> 10),
        _ => format!("{} MiB", limit >> 20),
    }
}

fn raise(setting: &str, unit: &str, slurm: &str) -> String {
    format!(
        "add `* - {setting}` to /etc/security/limits.conf; under Slurm, set {unit} for slurmd and PropagateResourceLimitsExcept={slurm}"
    )
}

pub(super) fn limits(cluster: &Cluster, findings: &mut Findings) {
    let cores = |host: &Host| count(host.report, Kind::Core);
    let peers: u64 = cluster.hosts.iter().map(cores).sum();
    let more_files = raise("nofile 131072", "LimitNOFILE=131072", "NOFILE");
    let more_memory = raise("memlock unlimited", "LimitMEMLOCK=infinity", "MEMLOCK");
    for &Host { report, facts } in &cluster.hosts {
        let soft = (cluster.spec.limits()).on_host(Limit::OpenFiles, facts.open_files);
        let (_, hard) = facts.open_files;
        let needed = count(report, Kind::Thread) * FILES_A_RANK + OWN_FILES;
        if hard < needed {
            let text = format!("at most {hard} open files, and a rank on each CPU needs {needed}");
            findings.add(Level::Problem, report, text, &more_files);
        } else if soft < FEW_FILES.max(peers + OWN_FILES) {
            let text = format!("ranks may open only {soft} files, and TCP takes one for each peer");
            findings.add(Level::Warning, report, text, &more_files);
        } else {
            findings.ok(report, format!("{soft} open files, at most {hard}"));
        }
        let locked = facts.locked_memory;
        let text = format!("locked memory: {}", bytes(locked));
        if locked == libc::RLIM_INFINITY {
            findings.ok(report, text);
        } else if report.network.rdma_ports.is_empty() {
            findings.ok(report, format!("{text}, which is enough without RDMA"));
        } else {
            let text = format!("{text}, and RDMA locks every buffer that it uses");
            let level = match locked < 1 << 30 {
                true => Level::Problem,
                false => Level::Warning,
            };
            findings.add(level, report, text, &more_memory);
        }
    }
}

fn shape(topology: &Topology, gpus: usize) -> String {
    let kinds = [
        (Kind::Package, "package"),
        (Kind::Numa, "NUMA node"),
        (Kind::L3, "L3 cache"),
        (Kind::Core, "core"),
        (Kind::Thread, "thread"),
    ];
    let counts = kinds.map(|(kind, noun)| (topology.count(kind), noun));
    let present = counts.into_iter().chain([(gpus, "GPU")]);
    let present = present.filter(|&(count, _)| count > 0);
    crate::text::list(present.map(|(count, noun)| counted(count, noun)))
}

pub(super) fn topology(cluster: &Cluster, findings: &mut Findings) {
    let shapes = cluster.hosts.iter().filter_map(|&Host { report, .. }| {
        Some((report, shape(report.topology.as_ref()?, report.gpus)))
    });
    findings.compare(
        shapes,
        Level::Warning,
        "if the hosts should be equal, compare `lstopo` and `taskset -p $$` on both, then their SMT and NUMA settings; else give each its slots",
    );
}

pub(super) fn clock(cluster: &Cluster, findings: &mut Findings) {
    let here = cluster.spec.host_name(cluster.spec.head());
    for &Host { report, .. } in &cluster.hosts {
        let Some((least, most)) = report.ahead else {
            continue;
        };
        // Only the skew that no delay on the way can explain counts.
        let (certain, side) = match least > 0.0 {
            true => (least, "ahead of"),
            false => (-most, "behind"),
        };
        let level = match certain {
            FATAL_SKEW.. => Level::Problem,
            SKEW.. => Level::Warning,
            _ => {
                findings.ok(report, format!("agrees with {here}'s"));
                continue;
            }
        };
        findings.add(
            level,
            report,
            format!("{:.0} s {side} {here}'s", ((least + most) / 2.0).abs()),
            "run chrony or systemd-timesyncd on both; from 5 minutes, Slurm and Kerberos refuse the host",
        );
    }
}
