//! What an agent finds out about its host.

use std::ffi::OsStr;
use std::fs;
use std::net::IpAddr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use nix::net::if_::InterfaceFlags;
use nix::sys::socket::{
    self, AddressFamily, SockFlag, SockType, SockaddrIn, SockaddrStorage, sockopt,
};
use prun_binding::{Hardware, Inventory};

use crate::network::INTERFACE_VARIABLES;
use crate::sys::{entries, spawn::Mask};
use crate::variables::{self, Table};
use crate::wire::invocation::SAVED_LIBRARY_PATH;
use crate::wire::node_event::{Address, Facts, Network, NodeEvent, Step};
use crate::wire::pool::HostFacts;
use crate::wire::{Node, Settings};

const RDMA_DEVICES: &str = "/sys/class/infiniband";
/// Signs of NVIDIA, AMD and Intel GPUs, and of adapters that are not listed as RDMA devices.
const OTHER_DEVICES: &[&str] = &[
    "/dev/nvidiactl",
    "/dev/kfd",
    "/dev/dri/renderD128",
    "/dev/cxi0",
];

/// What a pool's daemon has found, which the agents that it forks need not look for again.
pub(crate) static POOL_HOST: OnceLock<HostFacts> = OnceLock::new();

/// The environment that this process would have had, were it not an agent or part of a job.
pub(crate) fn own_environment() -> Table {
    let mut table = variables::of_this_process();
    match table.remove(OsStr::new(SAVED_LIBRARY_PATH)) {
        Some(path) if path.is_empty() => table.remove(OsStr::new("LD_LIBRARY_PATH")),
        Some(path) => table.insert("LD_LIBRARY_PATH".into(), path),
        None => None,
    };
    table
}

/// Puts this process's environment back when it is dropped, since later jobs start from it.
#[must_use]
pub(crate) struct SavedEnvironment(Table);

impl Drop for SavedEnvironment {
    fn drop(&mut self) {
        for (name, value) in std::env::vars_os() {
            // SAFETY: this process has one thread, as `prepare_process` demands.
            unsafe {
                match self.0.get(&name) {
                    Some(saved) if *saved == value => {}
                    Some(saved) => std::env::set_var(name, saved),
                    None => std::env::remove_var(name),
                }
            }
        }
    }
}

/// Sets this process's environment up for hwloc and libpmix. No other thread may exist, now or when
/// the result is dropped.
pub(crate) fn prepare_process(devices: bool) -> SavedEnvironment {
    let saved = SavedEnvironment(std::env::vars_os().collect());
    // SAFETY: this process has one thread.
    unsafe { prun_pmix_server::prepare_process() };
    if !devices {
        // SAFETY: this process has one thread. Loading hwloc's plugins, which only find devices,
        // takes longer than all else in a small job.
        unsafe { std::env::set_var("HWLOC_PLUGINS_PATH", "/dev/null") };
    }
    saved
}

/// This host's interfaces.
fn network(environment: &Table) -> Network {
    let state = |folder: &Path| fs::read_to_string(folder.join("state")).unwrap_or_default();
    let active = (rdma_ports().into_iter()).filter(|(_, folder)| state(folder).contains("ACTIVE"));
    Network {
        addresses: addresses(),
        rdma_ports: active.map(|(name, _)| name).collect(),
        chooses_interface: chooses_interface(environment),
        ..Network::default()
    }
}

/// Describes this host for the root. The socket, if any, keeps the spare port free.
///
/// No other thread may exist yet.
pub(crate) fn survey(
    node: Node,
    settings: &Settings,
    environment: &Table,
) -> (NodeEvent, Option<OwnedFd>) {
    let route = &settings.route;
    // A root with no head on its host may be in any process, and leaves that alone.
    let _saved = (!route.is_direct()).then(|| prepare_process(settings.devices));
    // A pool's agent is confined to its job's part of the host.
    let own_share = || {
        let mask = Mask::of(nix::unistd::Pid::from_raw(0)).ok()?;
        POOL_HOST.get()?.clone().only(&mask.iter().collect())
    };
    let found = match route.ticket() {
        Some(ticket) => Ok(ticket.narrow(node, own_share())),
        None => discover(settings, environment),
    };
    let (inventory, mut network) = match found {
        Ok(HostFacts { inventory, network }) => (inventory, network),
        Err(error) => {
            let event = NodeEvent::host_error(node, Step::Agent, error.to_string());
            return (event, None);
        }
    };
    let spare = settings.spare_port.then(spare_port).and_then(Result::ok);
    let (socket, spare_port) = spare.unzip();
    network.spare_port = spare_port;
    let topology = postcard::to_stdvec(&inventory.topology).unwrap_or_default();
    let ready = NodeEvent::Ready {
        topology: topology.into(),
        nodes: vec![Facts {
            node,
            gpus: inventory.gpus,
            network,
        }],
    };
    (ready, socket)
}

/// Reads back what [`survey`] has found, if this is its event.
pub(crate) fn surveyed(event: &NodeEvent) -> Option<(Node, HostFacts)> {
    let NodeEvent::Ready { topology, nodes } = event else {
        return None;
    };
    let [facts] = &nodes[..] else { return None };
    let inventory = Inventory::new(postcard::from_bytes(topology).ok()?, facts.gpus.clone());
    let network = facts.network.clone();
    Some((facts.node, HostFacts { inventory, network }))
}

fn discover(settings: &Settings, environment: &Table) -> prun_binding::Result<HostFacts> {
    Ok(HostFacts {
        inventory: Hardware::discover(settings.devices)?.inventory()?,
        network: Network {
            devices: crate::startup::hardware::of_this_host(),
            ..match settings.interfaces {
                true => network(environment),
                false => Network::default(),
            }
        },
    })
}

/// A port that no other socket is given, but that a server with SO_REUSEADDR can still take.
pub(crate) fn spare_port() -> nix::Result<(OwnedFd, u16)> {
    let fd = socket::socket(
        AddressFamily::Inet,
        SockType::Stream,
        SockFlag::SOCK_CLOEXEC,
        None,
    )?;
    socket::bind(fd.as_raw_fd(), &SockaddrIn::new(0, 0, 0, 0, 0))?;
    socket::setsockopt(&fd, sockopt::ReuseAddr, &true)?;
    let port = socket::getsockname::<SockaddrIn>(fd.as_raw_fd())?.port();
    Ok((fd, port))
}

pub(super) fn addresses() -> Vec<Address> {
    let ip = |address: &SockaddrStorage| {
        let v4 = address.as_sockaddr_in().map(|v4| IpAddr::V4(v4.ip()));
        v4.or_else(|| address.as_sockaddr_in6().map(|v6| IpAddr::V6(v6.ip())))
    };
    let describe = |entry: nix::ifaddrs::InterfaceAddress| {
        let prefix = match ip(&entry.netmask?)? {
            IpAddr::V4(mask) => mask.to_bits().count_ones(),
            IpAddr::V6(mask) => mask.to_bits().count_ones(),
        };
        let ip = ip(&entry.address?)?;
        let link_local = matches!(ip, IpAddr::V6(v6) if v6.is_unicast_link_local());
        let usable = entry.flags.contains(InterfaceFlags::IFF_UP) && !link_local;
        usable.then_some(Address {
            interface: entry.interface_name,
            ip,
            prefix: prefix as u8,
        })
    };
    nix::ifaddrs::getifaddrs()
        .into_iter()
        .flatten()
        .filter_map(describe)
        .collect()
}

/// Lists the RDMA ports in order, each with a name such as `mlx5_0:1` and its folder in sysfs.
pub(super) fn rdma_ports() -> Vec<(String, PathBuf)> {
    let mut ports = Vec::new();
    for device in entries(RDMA_DEVICES) {
        for port in entries(device.path().join("ports")) {
            let (device, number) = (device.file_name(), port.file_name());
            ports.push((
                format!("{}:{}", device.display(), number.display()),
                port.path(),
            ));
        }
    }
    ports.sort();
    ports
}

/// Whether this host's environment, or a settings file of Open MPI or UCX, names interfaces.
fn chooses_interface(environment: &Table) -> bool {
    let home = environment.get(OsStr::new("HOME"));
    let home = home.map_or(Path::new("/"), Path::new);
    let files = [
        home.join(".openmpi/mca-params.conf"),
        home.join("ucx.conf"),
        "/etc/openmpi/openmpi-mca-params.conf".into(),
        "/etc/ucx/ucx.conf".into(),
    ];
    let chooses = |line: &str| {
        ["btl_tcp_if_", "UCX_NET_DEVICES"]
            .iter()
            .any(|key| line.trim_start().starts_with(key))
    };
    environment
        .keys()
        .any(|name| variables::matches_any(INTERFACE_VARIABLES, name))
        || files
            .iter()
            .any(|file| fs::read_to_string(file).is_ok_and(|text| text.lines().any(chooses)))
}

/// The topology for ranks to use in place of their own, unless it would hide devices from them.
pub(crate) fn topology_to_share() -> Option<String> {
    // A pool's daemon reads it once for all its agents.
    static XML: OnceLock<Option<String>> = OnceLock::new();
    let read = || {
        let has_devices = entries(RDMA_DEVICES).next().is_some()
            || OTHER_DEVICES.iter().any(|path| Path::new(path).exists());
        (!has_devices).then(|| Hardware::discover(false).ok()?.xml().ok())?
    };
    XML.get_or_init(read).clone()
}
