//! Finds GPUs and RDMA network cards among a topology's PCI devices.

use std::fs;
use std::path::PathBuf;

use hwlocality::object::TopologyObject;
use hwlocality::object::attributes::ObjectAttributes;
use hwlocality::object::types::{OSDeviceType, ObjectType};
use indexmap::IndexSet;
use nix::errno::Errno;
use nix::unistd::{AccessFlags, access};

use super::span_of;
use crate::GpuGrant;
use crate::topology::{Gpu, Nic, PciLocation, Span, TopologyParts, Vendor, is_device_name};

const NVIDIA: u16 = 0x10de;
const AMD: u16 = 0x1002;
const DISPLAY_CLASS: u16 = 0x03;
const ACCELERATOR_CLASS: u16 = 0x12;
const INFINIBAND_CLASSES: [u16; 3] = [0x0207, 0x0208, 0x0c06];
const PORT_ACTIVE: &str = "4";

#[derive(Clone, Debug)]
pub(super) struct PciDevice {
    pub(super) address: String,
    pub(super) vendor: u16,
    pub(super) class: u16,
    pub(super) at: PciLocation,
    pub(super) cards: Vec<Card>,
    /// The GPU's UUID, as hwloc's NVML or RSMI backend recorded it.
    pub(super) uuid: Option<String>,
}

/// An RDMA device.
#[derive(Clone, Debug)]
pub(super) struct Card {
    pub(super) name: String,
    /// The device's first active port, if any is active.
    pub(super) port: Option<u8>,
}

/// Returns the PCI devices that hwloc has found.
pub(super) fn list(loaded: &hwlocality::Topology, threads: &IndexSet<u32>) -> Vec<PciDevice> {
    let describe = |device: &TopologyObject| {
        let Some(ObjectAttributes::PCIDevice(pci)) = device.attributes() else {
            return None;
        };
        let (domain, bus, slot) = (pci.domain(), pci.bus_id(), pci.bus_device());
        Some(PciDevice {
            address: format!("{domain:04x}:{bus:02x}:{slot:02x}.{:x}", pci.function()),
            vendor: pci.vendor_id(),
            class: pci.class_id(),
            at: pci_location(device, threads),
            cards: device.io_children().filter_map(card).collect(),
            uuid: recorded_uuid(device),
        })
    };
    let devices = loaded.objects_with_type(ObjectType::PCIDevice);
    devices.filter_map(describe).collect()
}

/// Adds the GPUs and cards to `parts` in PCI order, and returns the GPUs' UUIDs.
pub(super) fn collect(
    mut devices: Vec<PciDevice>,
    is_live: bool,
    parts: &mut TopologyParts,
) -> GpuGrant {
    devices.sort_by(|a, b| (a.address.len(), &a.address).cmp(&(b.address.len(), &b.address)));
    let mut gpus = GpuGrant::default();
    for device in devices {
        let (class, at, cards) = (device.class, device.at, device.cards);
        let usable = cards.into_iter().filter(|card| is_device_name(&card.name));
        parts.nics.extend(usable.map(|Card { name, port }| Nic {
            name,
            port,
            infiniband: INFINIBAND_CLASSES.contains(&class),
            at: at.clone(),
        }));

        let vendor = match (device.vendor, class >> 8) {
            (NVIDIA, DISPLAY_CLASS) => Vendor::Nvidia,
            (AMD, DISPLAY_CLASS | ACCELERATOR_CLASS) => Vendor::Amd,
            _ => continue,
        };
        let driver = match is_live {
            true => DriverView::read(vendor, &device.address),
            false => DriverView::default(),
        };
        if !driver.is_denied() {
            gpus.uuids.push(driver.uuid.or(device.uuid));
            parts.gpus.push(Gpu { vendor, at });
        }
    }
    gpus
}

fn pci_location(device: &TopologyObject, threads: &IndexSet<u32>) -> PciLocation {
    // Where the job has none of the nearest CPUs, the next nearest will do.
    let near = device.ancestors().find_map(|above| span_of(above, threads));
    let is_bridge = |above: &&TopologyObject| above.object_type() == ObjectType::Bridge;
    let bridges = device.ancestors().filter(is_bridge);
    let mut route: Vec<_> = bridges.map(|it| it.logical_index() as u32).collect();
    route.reverse();
    let end = threads.len() as u32;
    let near = near.unwrap_or(Span { start: 0, end });
    PciLocation { near, route }
}

fn info<'a>(object: &'a TopologyObject, key: &str) -> Option<&'a str> {
    object.info(key)?.to_str().ok()
}

fn card(object: &TopologyObject) -> Option<Card> {
    let Some(ObjectAttributes::OSDevice(device)) = object.attributes() else {
        return None;
    };
    let name = object.name()?.to_str().ok()?;
    let state = |port: u8| info(object, &format!("Port{port}State"));
    let is_active = |&port: &u8| state(port).map_or(port == 1, |state| state == PORT_ACTIVE);
    (device.device_type() == OSDeviceType::OpenFabrics).then(|| Card {
        name: name.to_owned(),
        port: (1..=4).find(is_active),
    })
}

fn recorded_uuid(device: &TopologyObject) -> Option<String> {
    device.io_children().find_map(|child| {
        let nvidia = info(child, "NVIDIAUUID").map(str::to_owned);
        nvidia.or_else(|| info(child, "AMDUUID").map(amd_uuid))
    })
}

pub(super) fn amd_uuid(unique_id: &str) -> String {
    format!("GPU-{:0>16}", unique_id.trim().trim_start_matches("0x"))
}

/// The facts that a GPU's kernel driver gives without a vendor's library.
#[derive(Default)]
struct DriverView {
    uuid: Option<String>,
    device_file: Option<PathBuf>,
}

impl DriverView {
    fn read(vendor: Vendor, address: &str) -> Self {
        match vendor {
            Vendor::Nvidia => {
                let path = format!("/proc/driver/nvidia/gpus/{address}/information");
                Self::from_nvidia(&fs::read_to_string(path).unwrap_or_default())
            }
            Vendor::Amd => {
                let folder = PathBuf::from("/sys/bus/pci/devices").join(address);
                let id = fs::read_to_string(folder.join("unique_id")).ok();
                let entries = fs::read_dir(folder.join("drm")).into_iter().flatten();
                let mut names =
                    entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
                let render = names.find(|name| name.starts_with("renderD"));
                Self {
                    uuid: id.map(|id| amd_uuid(&id)),
                    device_file: render.map(|name| PathBuf::from("/dev/dri").join(name)),
                }
            }
        }
    }

    fn from_nvidia(information: &str) -> Self {
        let field = |key| information.lines().find_map(|line| line.strip_prefix(key));
        // Until the driver has initialised a GPU, its UUID is all question marks.
        let uuid = field("GPU UUID:").filter(|uuid| !uuid.contains('?'));
        let minor = field("Device Minor:");
        Self {
            uuid: uuid.map(|uuid| uuid.trim().to_owned()),
            device_file: minor.map(|minor| format!("/dev/nvidia{}", minor.trim()).into()),
        }
    }

    /// Returns whether a cgroup hides the GPU. The vendors' libraries then do not count it either.
    fn is_denied(&self) -> bool {
        let denied =
            |file| access(file, AccessFlags::R_OK | AccessFlags::W_OK) == Err(Errno::EPERM);
        self.device_file.as_ref().is_some_and(denied)
    }
}

#[cfg(test)]
mod tests {
    use super::DriverView;

    #[test]
    fn the_nvidia_driver_s_report_is_read() {
        let view =
            DriverView::from_nvidia("Model: \t X\nGPU UUID: \t GPU-1a\nDevice Minor: \t 3\n");
        assert_eq!(view.uuid.as_deref(), Some("GPU-1a"));
        assert_eq!(view.device_file, Some("/dev/nvidia3".into()));
        assert_eq!(
            DriverView::from_nvidia("GPU UUID: \t GPU-????\n").uuid,
            None
        );
    }
}
