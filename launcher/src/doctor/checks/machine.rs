//! Limits, processors and clocks.

use prun_binding::{Level as Kind, Topology};

use super::{Case, Findings, Host, Level};
use crate::doctor::collect::HostReport;
use crate::text::counted;

/// What an agent holds open for each rank, and a process for itself.
const FILES_A_RANK: u64 = 5;
const OWN_FILES: u64 = 64;
/// Less than systems give by default.
const FEW_FILES: u64 = 1024;
/// From here, make and the order of logs go wrong.
const SKEW: f64 = 1.0;
/// From here, munge and Kerberos refuse credentials by default.
const FATAL_SKEW: f64 = 300.0;

fn count(visit: &HostReport, kind: Kind) -> u64 {
    let topology = visit.topology.as_ref();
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

pub(super) fn limits(case: &Case, findings: &mut Findings) {
    let cores = |host: &Host| count(host.visit, Kind::Core);
    let peers: u64 = case.hosts.iter().map(cores).sum();
    let more_files = raise("nofile 131072", "LimitNOFILE=131072", "NOFILE");
    let more_memory = raise("memlock unlimited", "LimitMEMLOCK=infinity", "MEMLOCK");
    for &Host { visit, facts } in &case.hosts {
        let (soft, hard) = facts.open_files;
        let needed = count(visit, Kind::Thread) * FILES_A_RANK + OWN_FILES;
        if hard < needed {
            let text = format!("at most {hard} open files, and a rank on each CPU needs {needed}");
            findings.add(Level::Problem, visit, text, &more_files);
        } else if soft < FEW_FILES.max(peers + OWN_FILES) {
            let text = format!("ranks may open only {soft} files, and TCP takes one for each peer");
            findings.add(Level::Warning, visit, text, &more_files);
        } else {
            findings.ok(visit, format!("{soft} open files, at most {hard}"));
        }
        let locked = facts.locked_memory;
        let text = format!("locked memory: {}", bytes(locked));
        if locked == libc::RLIM_INFINITY {
            findings.ok(visit, text);
        } else if visit.network.rdma_ports.is_empty() {
            findings.ok(visit, format!("{text}, which is enough without RDMA"));
        } else {
            let text = format!("{text}, and RDMA locks every buffer that it uses");
            let level = match locked < 1 << 30 {
                true => Level::Problem,
                false => Level::Warning,
            };
            findings.add(level, visit, text, &more_memory);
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

pub(super) fn topology(case: &Case, findings: &mut Findings) {
    let shapes = case.hosts.iter().filter_map(|&Host { visit, .. }| {
        Some((visit, shape(visit.topology.as_ref()?, visit.gpus)))
    });
    findings.compare(
        shapes,
        Level::Warning,
        "if the hosts should be equal, compare `lstopo` and `taskset -p $$` on both, then their SMT and NUMA settings; else give each its slots",
    );
}

pub(super) fn clock(case: &Case, findings: &mut Findings) {
    let here = case.spec.host_name(case.spec.head());
    for &Host { visit, .. } in &case.hosts {
        let Some((least, most)) = visit.ahead else {
            continue;
        };
        // Only what no delay on the way can explain.
        let (certain, side) = match least > 0.0 {
            true => (least, "ahead of"),
            false => (-most, "behind"),
        };
        let level = match certain {
            FATAL_SKEW.. => Level::Problem,
            SKEW.. => Level::Warning,
            _ => {
                findings.ok(visit, format!("agrees with {here}'s"));
                continue;
            }
        };
        findings.add(
            level,
            visit,
            format!("{:.0} s {side} {here}'s", ((least + most) / 2.0).abs()),
            "run chrony or systemd-timesyncd on both; from 5 minutes, Slurm and Kerberos refuse the host",
        );
    }
}
