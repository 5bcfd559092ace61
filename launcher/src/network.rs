//! Chooses each host's TCP interfaces, and says so in every library's own variables.
//!
//! RDMA devices are never taken away from a library.

use std::collections::HashMap;
use std::net::IpAddr;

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
    (
        width,
        bits.checked_shr(width.saturating_sub(prefix.into()))
            .unwrap_or(0),
    )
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
        let mut addresses: Vec<_> = network
            .addresses
            .iter()
            .map(|address| (address.ip, address.prefix))
            .collect();
        addresses.sort_unstable();
        addresses.dedup_by_key(|(ip, _)| *ip);
        for (ip, prefix) in addresses {
            *self.owners.entry(ip).or_default() += 1;
            *self.members.entry(subnet(ip, prefix)).or_default() += 1;
        }
    }

    /// The interfaces that have an address which another host has too.
    pub(crate) fn ambiguous<'a>(&self, network: &'a Network) -> Vec<&'a str> {
        names(
            network
                .addresses
                .iter()
                .filter(|address| !address.ip.is_loopback() && self.owners[&address.ip] > 1),
        )
    }

    /// The addresses that others may reach, the likeliest first.
    pub(crate) fn reachable<'a>(&self, network: &'a Network) -> Vec<&'a Address> {
        let ambiguous = self.ambiguous(network);
        let is_good = |address: &&Address| {
            !address.ip.is_loopback() && !ambiguous.contains(&address.interface.as_str())
        };
        let mut good: Vec<_> = network.addresses.iter().filter(is_good).collect();
        let members = |address: &Address| {
            self.members
                .get(&subnet(address.ip, address.prefix))
                .copied()
        };
        good.sort_by_key(|address| (std::cmp::Reverse(members(address)), address.ip.is_ipv6()));
        good
    }
}

pub(crate) fn names<'a>(addresses: impl IntoIterator<Item = &'a Address>) -> Vec<&'a str> {
    let mut names = Vec::new();
    for address in addresses {
        if !names.contains(&address.interface.as_str()) {
            names.push(&address.interface);
        }
    }
    names
}

pub(crate) fn choose(
    spec: &Spec,
    placement: &Placement,
    networks: &[Network],
) -> Result<Choices, Failure> {
    let used = || {
        placement
            .hosts
            .iter()
            .zip(networks)
            .enumerate()
            .filter(|(_, (host, _))| !host.ranks.is_empty())
    };
    let mut census = AddressCounts::default();
    used().for_each(|(_, (_, network))| census.count(network));
    let explicit = spec
        .set
        .iter()
        .chain(spec.apps.iter().flat_map(|app| &app.set))
        .map(|(name, _)| name);
    let given: Vec<_> = spec
        .environment
        .keys()
        .chain(explicit)
        .filter(|name| matches_any(INTERFACE_VARIABLES, name))
        .collect();
    let user_chose = !given.is_empty() || used().any(|(_, (_, network))| network.chooses_interface);
    let several = used().nth(1).is_some();

    let mut choices = vec![Vec::new(); networks.len()];
    let mut master = None;
    for (node, (host, network)) in used() {
        let addresses = match &spec.job.interface {
            Some(wanted) => select(wanted, &host.host.name, network)?,
            None => census.reachable(network),
        };
        let (interfaces, ambiguous) = (names(addresses.iter().copied()), census.ambiguous(network));
        let variables = &mut choices[node];
        if spec.job.interface.is_some() {
            *variables = confine(&interfaces, network);
            variables.push((
                "NCCL_SOCKET_IFNAME".into(),
                format!("={}", interfaces.join(",")),
            ));
            variables.push(("GLOO_SOCKET_IFNAME".into(), interfaces.join(",")));
            // Open MPI refuses to start with both lists.
            if given
                .iter()
                .any(|name| *name == "OMPI_MCA_btl_tcp_if_exclude")
            {
                variables.retain(|(name, _)| name != "OMPI_MCA_btl_tcp_if_include");
            }
        } else if let Some(best) = interfaces.first().filter(|_| several && !user_chose) {
            if !ambiguous.is_empty() {
                tracing::info!(
                    "{}: leaving out {}, whose address other hosts have too",
                    host.host.name,
                    list(&ambiguous)
                );
                *variables = leave_out(&ambiguous, &interfaces, network);
            }
            // Gloo would take whatever the host's name resolves to, often a loopback address.
            if spec.job.torch {
                variables.push(("GLOO_SOCKET_IFNAME".into(), (*best).into()));
            }
        }
        if spec.job.torch && host.ranks[0] == 0 {
            let address = addresses
                .first()
                .map_or_else(|| host.host.name.clone(), |address| address.ip.to_string());
            let port = network.spare_port.ok_or_else(|| {
                Failure::host(format!(
                    "{} has no free port for MASTER_PORT",
                    host.host.name
                ))
            })?;
            master = Some([
                (
                    "MASTER_ADDR".into(),
                    if several { address } else { "127.0.0.1".into() },
                ),
                ("MASTER_PORT".into(), port.to_string()),
            ]);
        }
    }
    choices
        .iter_mut()
        .for_each(|variables| variables.extend(master.clone().into_iter().flatten()));
    Ok(choices)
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
    let mut census = AddressCounts::default();
    networks.iter().for_each(|network| census.count(network));
    let user_chose = networks.iter().any(|network| network.chooses_interface);
    let choose = |network: &&Network| {
        let (interfaces, ambiguous) = (names(census.reachable(network)), census.ambiguous(network));
        if user_chose || interfaces.is_empty() || ambiguous.is_empty() {
            return Vec::new();
        }
        leave_out(&ambiguous, &interfaces, network)
    };
    networks.iter().map(choose).collect()
}

fn leave_out(ambiguous: &[&str], interfaces: &[&str], network: &Network) -> Vec<(String, String)> {
    let mut variables = confine(interfaces, network);
    variables.push((
        "NCCL_SOCKET_IFNAME".into(),
        format!("^=lo,{}", ambiguous.join(",")),
    ));
    variables
}

pub(crate) fn select<'a>(
    wanted: &str,
    host: &str,
    network: &'a Network,
) -> Result<Vec<&'a Address>, Failure> {
    let matching = |item| {
        network
            .addresses
            .iter()
            .filter(move |address| fits(item, address))
    };
    let found: Vec<_> = wanted
        .split(',')
        .map(str::trim)
        .flat_map(matching)
        .collect();
    if found.is_empty() {
        let has = network
            .addresses
            .iter()
            .map(|address| format!("{} ({}/{})", address.interface, address.ip, address.prefix));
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
    let ucx = rdma
        .chain(interfaces.iter().copied())
        .collect::<Vec<_>>()
        .join(",");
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
        let (hosts, mut census) = ([host(1), host(2)], AddressCounts::default());
        hosts.iter().for_each(|host| census.count(host));
        assert_eq!(census.ambiguous(&hosts[0]), ["docker0"]);
        let good = names(census.reachable(&hosts[0]));
        assert_eq!(good, ["eth0", "usb0"]);
        assert!(
            confine(&good, &hosts[0])
                .contains(&("UCX_NET_DEVICES".into(), "mlx5_0:1,eth0,usb0".into()))
        );
    }
}
