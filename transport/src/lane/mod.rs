//! The ways in which frames travel.

pub(crate) mod shm;
pub(crate) mod tcp;
pub(crate) mod verbs;

use std::fmt;

use crate::protocol::Protocol;
use crate::settings::{Config, Settings};
use crate::{Rank, Result};

/// How a peer is reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Lane {
    /// The peer is this rank.
    Loopback,
    /// Rings in memory that both map.
    SharedMemory,
    /// TCP connections.
    Tcp,
    /// RDMA, by reliable connections.
    Rc,
    /// RDMA, by datagrams.
    Ud,
}

impl Lane {
    /// Whether it runs over InfiniBand or RoCE.
    pub(crate) fn is_rdma(self) -> bool {
        matches!(self, Lane::Rc | Lane::Ud)
    }

    /// Whether it leads to another node.
    pub(crate) fn is_far(self) -> bool {
        !matches!(self, Lane::Loopback | Lane::SharedMemory)
    }
}

/// Shows the lane's name in `PRUN_TLS`.
impl fmt::Display for Lane {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Lane::Loopback => "self",
            Lane::SharedMemory => "sm",
            Lane::Tcp => "tcp",
            Lane::Rc => "rc",
            Lane::Ud => "ud",
        })
    }
}

/// Whether a lane would be used on this host, and how.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LaneInfo {
    /// The lane.
    pub lane: Lane,
    /// Whether it works here and the settings allow it.
    pub usable: bool,
    /// Its devices or mechanisms, or why it is not usable.
    pub detail: String,
    /// The network interfaces or RDMA ports that it would use.
    pub devices: Vec<String>,
}

/// Describes each lane as a rank with these settings would find it on this host.
pub fn lanes(settings: &Settings) -> Result<Vec<LaneInfo>> {
    let config = Config::new(settings)?;
    let excluded = || Err("excluded by the settings".to_owned());
    let memory = match shm::mailbox::Mailbox::create(1, false) {
        _ if !config.shared_memory => excluded(),
        Err(error) => Err(error.to_string()),
        Ok(_) if config.single_copy && shm::single_copy::is_allowed() => {
            Ok("memfd rings, process_vm_readv".to_owned())
        }
        Ok(_) => Ok("memfd rings".to_owned()),
    };
    let devices: Vec<String> = tcp::interfaces::choose(settings, &config)?
        .into_iter()
        .map(|found| found.name)
        .collect();
    let network = match devices.len() {
        _ if !config.tcp => excluded(),
        0 => Err("no interface is up".to_owned()),
        _ => Ok(devices.join(", ")),
    };
    let info = |lane, state: Result<String, String>, devices| LaneInfo {
        lane,
        usable: state.is_ok(),
        detail: state.unwrap_or_else(|why| why),
        devices,
    };
    let ports = verbs::ports::choose(settings, &config);
    let rdma = |lane, allowed: bool, rails| match &ports {
        _ if !allowed => info(lane, excluded(), Vec::new()),
        Ok(ports) => {
            let ports = ports.iter().take(rails);
            let (details, names): (Vec<_>, _) = ports
                .map(|port| (port.describe(), port.to_string()))
                .unzip();
            info(lane, Ok(details.join(", ")), names)
        }
        Err(lack) => info(lane, Err(lack.why.clone()), Vec::new()),
    };
    Ok(vec![
        info(Lane::Loopback, Ok("memcpy".to_owned()), Vec::new()),
        info(Lane::SharedMemory, memory, Vec::new()),
        rdma(Lane::Rc, config.rdma.rc, usize::MAX),
        rdma(Lane::Ud, config.rdma.ud, 1),
        info(Lane::Tcp, network, devices),
    ])
}

/// The lane from a rank to itself: hands each of its frames straight back to the protocol.
pub(crate) fn loop_back(me: Rank, protocol: &mut Protocol) {
    while let Some(frame) = protocol.next_frame(me, usize::MAX) {
        let mut landing = match protocol.begin(me, &frame.header) {
            Ok(landing) => landing,
            Err(violation) => return protocol.report(me, violation.into()),
        };
        let end = frame.offset + frame.header.payload_len();
        while landing.left() > 0 {
            let from = frame.buffer.run(end - landing.left(), landing.left());
            let to = landing.window();
            let len = if to.is_empty() {
                from.len()
            } else {
                from.len().min(to.len())
            };
            if !to.is_empty() {
                // SAFETY: both runs hold `len` bytes. They may overlap, within a region.
                unsafe { std::ptr::copy(from.cast::<u8>(), to.cast(), len) };
            }
            landing.advance(len);
        }
        protocol.finish(landing);
        protocol.sent(frame);
    }
}
