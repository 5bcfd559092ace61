//! Decides what PyTorch's ranks are told: where they meet, and how many cores each has.

use std::ffi::OsStr;
use std::net::IpAddr;

use itertools::Itertools;
use prun_binding::{Level, PlacedHost, Placement};

use crate::spec::Spec;
use crate::wire::launch::TorchJob;
use crate::wire::node_event::Network;
use crate::{Failure, network};

const ADDRESS: &str = "MASTER_ADDR";
const PORT: &str = "MASTER_PORT";

pub(super) fn describe(spec: &Spec, placement: &Placement) -> TorchJob {
    let hosts = placement.ranks.iter().map(|rank| rank.host);
    TorchJob {
        options: spec.job.torch_options.clone(),
        nodes: hosts.dedup().unique().collect(),
    }
}

/// The cores of each of a host's ranks. Ranks that have the same CPUs, or all, divide them.
pub(super) fn cores(placement: &Placement, host: &PlacedHost) -> Vec<u32> {
    let cpus = |&rank: &u32| &placement.ranks[rank as usize].binding.cpus;
    let sharers = host.ranks.iter().map(cpus).counts();
    let share = |cpus: &Option<_>| {
        let cores = match cpus {
            Some(cpus) => host.topology.touched(Level::Core, cpus).len(),
            None => host.topology.count(Level::Core),
        };
        (cores / sharers[cpus]).max(1) as u32
    };
    host.ranks.iter().map(cpus).map(share).collect()
}

/// Says where rank 0 is to keep PyTorch's store, and notes an exported address that cannot be right.
pub(super) fn store_variables(
    spec: &Spec,
    placement: &mut Placement,
    networks: &[Network],
) -> Result<[(String, String); 2], Failure> {
    let first = placement.ranks[0].host as usize;
    let (host, network) = (placement.hosts[first].host.name.clone(), &networks[first]);
    let port = match exported(spec, PORT) {
        Some(text) => text.parse().ok().filter(|&port| port > 0).ok_or_else(|| {
            let why = "expected a port from 1 to 65535; unset it, and prun finds a free one";
            Failure::request(format!("{PORT}={text}: {why}"))
        })?,
        None => (network.spare_port)
            .ok_or_else(|| Failure::host(format!("{host} has no free port for {PORT}")))?,
    };
    let chosen = network::first_ranks_address(spec, placement, networks);
    let mut address = chosen.map_or_else(|| host.clone(), |ip| ip.to_string());
    let is_alone = placement.hosts[first].ranks.len() == placement.ranks.len();
    match exported(spec, ADDRESS) {
        Some(given) if leads_to(&given, &host, network, is_alone) => address = given,
        Some(given) => placement.notes.push(format!(
            "{ADDRESS}={given} is replaced by {address}, since rank 0 runs on {host}; \
             `-x {ADDRESS}` keeps it"
        )),
        None => {}
    }
    Ok([(ADDRESS.into(), address), (PORT.into(), port.to_string())])
}

/// The value that the user has exported, unless the job sets another. Inside a rank of another job
/// the value is that job's.
fn exported(spec: &Spec, name: &str) -> Option<String> {
    let get = |name| spec.environment.get(OsStr::new(name));
    let counts = get("TORCHELASTIC_RUN_ID").is_none()
        && spec.forwards(name.as_ref())
        && !spec.set_names().any(|set| set == name);
    let value = get(name).filter(|value| counts && !value.is_empty())?;
    Some(value.to_string_lossy().trim().into())
}

/// Whether an address is plainly this host's, as `n1`, `n1.example.org` and `n1-ib` are for `n1`.
fn leads_to(address: &str, host: &str, network: &Network, is_alone: bool) -> bool {
    match address.parse::<IpAddr>() {
        Ok(ip) if ip.is_loopback() => is_alone,
        Ok(ip) => address == host || network.addresses.iter().any(|it| it.ip == ip),
        Err(_) if address == "localhost" => is_alone,
        Err(_) => {
            let short = host.split('.').next().unwrap_or(host).to_lowercase();
            let address = address.to_lowercase();
            let rest = address.strip_prefix(&short);
            rest.is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '-']))
        }
    }
}
