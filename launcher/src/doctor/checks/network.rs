//! Checks interfaces, addresses and RDMA ports.

use super::{Cluster, Findings, Host, Level};
use crate::doctor::collect::{HostReport, count_addresses};
use crate::network::{self};
use crate::text::list;
use crate::wire::host_check::{Facts, Port};

/// With more failed calls than this, they share a line.
const FOLD_ABOVE: usize = 10;

pub(super) fn interfaces(cluster: &Cluster, findings: &mut Findings) {
    let counts = count_addresses(cluster.reports);
    let wanted = cluster.spec.job.interface.as_deref();
    let failed_calls = cluster.hosts.iter().flat_map(|host| &host.facts.call);
    let names_caller = failed_calls.count() <= FOLD_ABOVE;
    for &Host { report, facts } in &cluster.hosts {
        let own = &report.network;
        let chosen = wanted.map(|wanted| network::select(wanted, "the host", own));
        if let Some(Err(failure)) = &chosen {
            let remedy = "name a subnet, as in --iface 10.1.0.0/16, where interfaces' names differ";
            findings.add(Level::Problem, report, failure.to_string(), remedy);
            continue;
        }
        if cluster.hosts.len() == 1 {
            let names = network::names(&own.addresses);
            findings.ok(report, format!("interfaces: {}", list(names)));
            continue;
        }
        let shared = counts.ambiguous(own);
        let is_chosen = |name: &&str| {
            let mut addresses = chosen.iter().flatten().flatten();
            addresses.any(|address| address.interface == *name)
        };
        let text = format!("other hosts have the same address on {}", list(&shared));
        if shared.iter().any(is_chosen) {
            let remedy = "choose another interface with --iface";
            findings.add(Level::Problem, report, text, remedy);
        } else if counts.reachable(own).is_empty() && cluster.is_on_several_machines() {
            let text = "each of its addresses is also used by another host";
            let remedy = "bring an interface up there, with an address that no other host has";
            findings.add(Level::Problem, report, text, remedy);
        } else if !shared.is_empty() && !counts.reachable(own).is_empty() {
            let remedy = "prun avoids this interface by default; if you choose interfaces yourself, exclude it or take it down";
            findings.add(Level::Note, report, text, remedy);
        }
        if facts.name_is_loopback && cluster.is_on_several_machines() {
            findings.add(
                Level::Warning,
                report,
                "its own name leads to a loopback address, which some MPIs then give to other hosts",
                "in its /etc/hosts, put the name beside its real address",
            );
        }
        call(cluster, report, names_caller, findings);
    }
}

impl Cluster<'_> {
    fn is_on_several_machines(&self) -> bool {
        self.spec.job.remote.launcher != crate::Launcher::Local
            && self.spec.hosts().iter().any(|host| !host.local)
    }
}

fn call(cluster: &Cluster, report: &HostReport, names_caller: bool, findings: &mut Findings) {
    let Some((address, caller)) = &report.called else {
        return;
    };
    let (caller, interface) = (&cluster.reports[*caller as usize], &address.interface);
    let Some(Ok(facts)) = &caller.facts else {
        return;
    };
    let Some(why) = &facts.call else {
        let text = format!("another host can connect to it on {interface}");
        return findings.ok(report, text);
    };
    let caller = match names_caller {
        true => &caller.name,
        false => "the next host",
    };
    findings.add(
        match report.network.rdma_ports.is_empty() {
            true => Level::Problem,
            false => Level::Warning,
        },
        report,
        format!("{caller} cannot connect to it on {interface}: {why}"),
        "in the firewalls of both, open all TCP ports to the other hosts; or choose another network with --iface",
    );
}

fn active(facts: &Facts) -> impl Iterator<Item = &Port> {
    let ports = facts.rdma.ports.iter();
    ports.filter(|port| port.state == "ACTIVE")
}

pub(super) fn rdma(cluster: &Cluster, findings: &mut Findings) {
    let is_active = |host: &&Host| active(host.facts).next().is_some();
    let describe = |host: &Host| {
        let ports = active(host.facts).map(|port| format!("{} ({})", port.name, port.kind));
        list(ports)
    };
    findings.compare(
        (cluster.hosts.iter().filter(is_active)).map(|host| (host.report, describe(host))),
        Level::Warning,
        "compare `ibstat` on both: a lower rate often means a bad cable, and other names break UCX_NET_DEVICES",
    );
    let in_use = cluster.hosts.iter().any(|host| is_active(&host));
    for host @ &Host { report, facts } in &cluster.hosts {
        let rdma = &facts.rdma;
        if rdma.ports.is_empty() && in_use {
            let text = "no RDMA device, though other hosts have one";
            let remedy = "load its adapter's driver, or keep the host out of jobs that use RDMA";
            findings.add(Level::Warning, report, text, remedy);
        } else if rdma.ports.is_empty() {
            findings.ok(report, "no RDMA device");
        } else if !is_active(&host) {
            let states = (rdma.ports.iter()).map(|port| format!("{} is {}", port.name, port.state));
            let remedy = match rdma.ports.iter().any(|port| port.state == "INIT") {
                true => "start a subnet manager, such as opensm, on one host of the fabric",
                false => "check the cable and the switch's port; for RoCE, bring the interface up",
            };
            let text = format!("no port is active: {}", list(states));
            findings.add(Level::Warning, report, text, remedy);
        } else if let Some(why) = &rdma.closed {
            let remedy = "run `modprobe ib_uverbs`, and let users read and write /dev/infiniband/*";
            let text = format!("its ports cannot be used: {why}");
            findings.add(Level::Problem, report, text, remedy);
        } else if !rdma.has_library {
            let remedy = "install rdma-core (Debian, Ubuntu: ibverbs-providers)";
            let text = "libibverbs cannot be loaded";
            findings.add(Level::Problem, report, text, remedy);
        }
    }
}
