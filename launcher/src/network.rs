//! Chooses each host's TCP interfaces, and says so in every library's own variables.
//!
//! RDMA devices are never taken away from a library.

use std::collections::HashMap;
use std::net::IpAddr;

use itertools::{Itertools, izip};
use prun_binding::Placement;

use crate::Failure;
use crate::spec::Spec;
use crate::text::list;
use crate::variables::matches_any;
use crate::wire::node_event::{Address, Network};

/// For each host, the variables that its ranks get.
pub(crate) type Choices = Vec<Vec<(String, String)>>;

/// The variables through which a user or a site chooses interfaces.
pub(crate) const INTERFACE_VARIABLES: &[&str] = &[
    "FI_SOCKETS_IFACE",
    "FI_TCP_IFACE",
    "GLOO_SOCKET_IFNAME",
    "I_MPI_TCP_NETMASK",
    "MPIR_CVAR_*_NETWORK_IFACE",
    "NCCL_SOCKET_IFNAME",
    "OMPI_MCA_btl_tcp_if_*",
    "PRUN_NET_DEVICES",
    "PRUN_TCP_INTERFACES",
    "UCX_NET_DEVICES",
];

/// An address as a number, with its width, less its last bits.
fn subnet(ip: IpAddr, prefix: u8) -> (u32, u128) {
    let (width, bits) = match ip {
        IpAddr::V4(v4) => (32u32, v4.to_bits().into()),
        IpAddr::V6(v6) => (128, v6.to_bits()),
    };
    let host_bits = width.saturating_sub(prefix.into());
    (width, bits.checked_shr(host_bits).unwrap_or(0))
}

/// Whether an address is what a name or a CIDR subnet asks for.
fn fits(wanted: &str, address: &Address) -> bool {
    let (ip, prefix) = wanted.split_once('/').unwrap_or((wanted, "128"));
    match (ip.parse(), prefix.parse()) {
        (Ok(ip), Ok(prefix)) => subnet(ip, prefix) == subnet(address.ip, prefix),
        _ => wanted == address.interface,
    }
}

/// How many of the job's hosts have each address, and how many an address in each subnet.
#[derive(Default)]
pub(crate) struct AddressCounts {
    owners: HashMap<IpAddr, u32>,
    members: HashMap<(u32, u128), u32>,
}

impl AddressCounts {
    pub(crate) fn count(&mut self, network: &Network) {
        let addresses = network.addresses.iter().map(|it| (it.ip, it.prefix));
        for (ip, prefix) in addresses.sorted_unstable().dedup_by(|a, b| a.0 == b.0) {
            *self.owners.entry(ip).or_default() += 1;
            *self.members.entry(subnet(ip, prefix)).or_default() += 1;
        }
    }

    /// The interfaces that have an address which another host has too.
    pub(crate) fn ambiguous<'a>(&self, network: &'a Network) -> Vec<&'a str> {
        let is_shared = |it: &&Address| !it.ip.is_loopback() && self.owners[&it.ip] > 1;
        names(network.addresses.iter().filter(is_shared))
    }

    /// The addresses that others may reach, the likeliest first.
    pub(crate) fn reachable<'a>(&self, network: &'a Network) -> Vec<&'a Address> {
        let ambiguous = self.ambiguous(network);
        let is_good = |address: &&Address| {
            !address.ip.is_loopback() && !ambiguous.contains(&address.interface.as_str())
        };
        let mut good: Vec<_> = network.addresses.iter().filter(is_good).collect();
        let members = |it: &Address| self.members.get(&subnet(it.ip, it.prefix)).copied();
        good.sort_by_key(|address| (std::cmp::Reverse(members(address)), address.ip.is_ipv6()));
        good
    }
}

pub(crate) fn names<'a>(addresses: impl IntoIterator<Item = &'a Address>) -> Vec<&'a str> {
    let names = addresses.into_iter().map(|it| it.interface.as_str());
    names.unique().collect()
}

pub(crate) fn choose(
    spec: &Spec,
    placement: &Placement,
    networks: &[Network],
) -> Result<Choices, Failure> {
    let used: Vec<_> = izip!(0.., &placement.hosts, networks)
        .filter(|(_, host, _)| !host.ranks.is_empty())
        .collect();
    let mut counts = AddressCounts::default();
    used.iter().for_each(|(.., network)| counts.count(network));
    let mut given: Vec<_> = spec.environment.keys().chain(spec.set_names()).collect();
    given.retain(|name| matches_any(INTERFACE_VARIABLES, name));
    let user_chose = !given.is_empty() || used.iter().any(|(.., it)| it.chooses_interface);
    // Open MPI refuses to start with both lists.
    let has_exclusions = given.iter().any(|it| *it == "OMPI_MCA_btl_tcp_if_exclude");
    let several = used.len() > 1;

    let mut choices: Choices = vec![Vec::new(); networks.len()];
    for (node, host, network) in used {
        let name = &host.host.name;
        let addresses = match &spec.job.interface {
            Some(wanted) => select(wanted, name, network)?,
            None => counts.reachable(network),
        };
        let (interfaces, ambiguous) = (names(addresses.iter().copied()), counts.ambiguous(network));
        let variables = &mut choices[node];
        if spec.job.interface.is_some() {
            *variables = confine(&interfaces, network);
            let all = interfaces.join(",");
            variables.push(("NCCL_SOCKET_IFNAME".into(), format!("={all}")));
            variables.push(("GLOO_SOCKET_IFNAME".into(), all));
            if has_exclusions {
                variables.retain(|(name, _)| name != "OMPI_MCA_btl_tcp_if_include");
            }
        } else if let Some(best) = interfaces.first().filter(|_| several && !user_chose) {
            if !ambiguous.is_empty() {
                tracing::info!(
                    "{name}: leaving out {}, whose address other hosts have too",
                    list(&ambiguous)
                );
                *variables = leave_out(&ambiguous, &interfaces, network);
            }
            // Gloo would take whatever the host's name resolves to, often a loopback address.
            if spec.job.torch {
                variables.push(("GLOO_SOCKET_IFNAME".into(), (*best).into()));
            }
        }
    }
    Ok(choices)
}

/// The address at which the other ranks are likeliest to reach rank 0's host.
pub(crate) fn first_ranks_address(
    spec: &Spec,
    placement: &Placement,
    networks: &[Network],
) -> Option<IpAddr> {
    let hosts = placement.hosts.iter().zip(networks);
    let used: Vec<_> = hosts.filter(|(host, _)| !host.ranks.is_empty()).collect();
    if used.len() == 1 {
        return Some([127, 0, 0, 1].into());
    }
    let (host, network) = used.iter().find(|(host, _)| host.ranks[0] == 0)?;
    let mut counts = AddressCounts::default();
    used.iter().for_each(|(_, network)| counts.count(network));
    let addresses = match &spec.job.interface {
        Some(wanted) => select(wanted, &host.host.name, network).ok()?,
        None => counts.reachable(network),
    };
    Some(addresses.first()?.ip)
}

/// The variables for each node of a Slurm step. Nodes of one name are the same host.
pub(crate) fn choose_for_step(names: &[&str], networks: &[Network]) -> Choices {
    let hosts: std::collections::BTreeMap<_, _> = names.iter().zip(networks).collect();
    let choices = avoid_shared_addresses(&hosts.values().copied().collect::<Vec<_>>());
    let choices: HashMap<_, _> = hosts.into_keys().zip(choices).collect();
    names.iter().map(|name| choices[name].clone()).collect()
}

/// The choice for hosts whose ranks another launcher starts, where no option can name an interface.
pub(crate) fn avoid_shared_addresses(networks: &[&Network]) -> Choices {
    let mut counts = AddressCounts::default();
    networks.iter().for_each(|network| counts.count(network));
    let user_chose = networks.iter().any(|network| network.chooses_interface);
    let choose = |network: &&Network| {
        let (interfaces, ambiguous) = (names(counts.reachable(network)), counts.ambiguous(network));
        if user_chose || interfaces.is_empty() || ambiguous.is_empty() {
            return Vec::new();
        }
        leave_out(&ambiguous, &interfaces, network)
    };
    networks.iter().map(choose).collect()
}

fn leave_out(ambiguous: &[&str], interfaces: &[&str], network: &Network) -> Vec<(String, String)> {
    let mut variables = confine(interfaces, network);
    let excluded = format!("^=lo,{}", ambiguous.join(","));
    variables.push(("NCCL_SOCKET_IFNAME".into(), excluded));
    variables
}

pub(crate) fn select<'a>(
    wanted: &str,
    host: &str,
    network: &'a Network,
) -> Result<Vec<&'a Address>, Failure> {
    let all = network.addresses.iter();
    let matching = |item| all.clone().filter(move |it| fits(item, it));
    let items = wanted.split(',').map(str::trim);
    let found: Vec<_> = items.flat_map(matching).collect();
    if found.is_empty() {
        let has = all.map(|it| format!("{} ({}/{})", it.interface, it.ip, it.prefix));
        return Err(Failure::request(format!(
            "--iface {wanted} matches no interface of {host}, which has {}",
            list(has)
        )));
    }
    Ok(found)
}

/// The variables that keep the MPIs and our own transport to these interfaces for TCP.
fn confine(interfaces: &[&str], network: &Network) -> Vec<(String, String)> {
    let (all, first) = (interfaces.join(","), interfaces[0]);
    let rdma = network.rdma_ports.iter().map(String::as_str);
    let ucx = rdma.chain(interfaces.iter().copied()).join(",");
    let variables = [
        ("PRUN_TCP_INTERFACES", all.as_str()),
        ("OMPI_MCA_btl_tcp_if_include", &all),
        ("UCX_NET_DEVICES", &ucx),
        ("FI_TCP_IFACE", first),
        ("FI_SOCKETS_IFACE", first),
        ("MPIR_CVAR_NEMESIS_TCP_NETWORK_IFACE", first),
    ];
    variables
        .map(|(name, value)| (name.into(), value.into()))
        .into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(interface: &str, ip: &str, prefix: u8) -> Address {
        Address {
            interface: interface.into(),
            ip: ip.parse().unwrap(),
            prefix,
        }
    }

    #[test]
    fn names_subnets_and_addresses_choose_an_interface() {
        let eth = address("eth0", "10.1.2.3", 24);
        assert!(
            ["eth0", "10.1.0.0/16", "10.1.2.3", "0.0.0.0/0"]
                .iter()
                .all(|wanted| fits(wanted, &eth))
        );
        assert!(
            !["eth", "10.2.0.0/16", "10.1.2.4", "::/0", "10.1.2.0/x"]
                .iter()
                .any(|wanted| fits(wanted, &eth))
        );
        assert!(fits("fd00::/8", &address("ib0", "fd12::1", 64)));
    }

    #[test]
    fn a_shared_bridge_is_left_out_and_rdma_is_kept() {
        let host = |k: u8| Network {
            addresses: vec![
                address("lo", "127.0.0.1", 8),
                address("docker0", "172.17.0.1", 16),
                address("usb0", &format!("192.168.{k}.1"), 24),
                address("eth0", &format!("10.0.0.{k}"), 24),
            ],
            rdma_ports: vec!["mlx5_0:1".into()],
            ..Network::default()
        };
        let (hosts, mut counts) = ([host(1), host(2)], AddressCounts::default());
        hosts.iter().for_each(|host| counts.count(host));
        assert_eq!(counts.ambiguous(&hosts[0]), ["docker0"]);
        let good = names(counts.reachable(&hosts[0]));
        assert_eq!(good, ["eth0", "usb0"]);
        assert!(
            confine(&good, &hosts[0])
                .contains(&("UCX_NET_DEVICES".into(), "mlx5_0:1,eth0,usb0".into()))
        );
    }
}
