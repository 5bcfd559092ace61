//! Reads topologies from XML or through hwloc, which no other module knows of.

mod pci;
mod synthetic;
mod xml;

use std::path::Path;
use std::sync::Arc;

use hwlocality::cpu::binding::CpuBindingFlags;
use hwlocality::object::TopologyObject;
use hwlocality::object::types::ObjectType;
use hwlocality::topology::builder::{BuildFlags, TopologyBuilder, TypeFilter};
use hwlocality::topology::export::xml::XMLExportFlags;
use indexmap::IndexSet;

use self::pci::PciDevice;
use crate::text::{TextFile, quoted};
use crate::topology::{Span, TopologyParts};
use crate::{CpuSet, Error, GpuGrant, Inventory, Level, Result, limits};

/// The topology of this machine, or one from a file or a description.
#[derive(Debug)]
pub struct Hardware {
    backend: Backend,
    /// The CPUs that this process may use, when the topology is this machine's.
    granted: Option<CpuSet>,
}

#[derive(Debug)]
enum Backend {
    Hwloc(hwlocality::Topology),
    Xml { text: String, listing: Box<Listing> },
}

/// The threads, objects and devices of a topology, whether hwloc or the XML reader found them.
#[derive(Clone, Debug, Default)]
struct Listing {
    /// The kernel's numbers of the granted threads, in logical order.
    threads: Vec<u32>,
    /// The objects of each [`Level`] that hold granted threads.
    objects: [Vec<Object>; 7],
    memory_nodes: Vec<u32>,
    devices: Vec<PciDevice>,
}

#[derive(Clone, Copy, Debug)]
struct Object {
    span: Span,
    /// The kernel's number for the object.
    number: u32,
}

impl Hardware {
    /// Reads this machine. Finding GPUs and network cards takes ten times as long as the rest,
    /// so ask for `devices` only when `Plan::needs_devices` does.
    pub fn discover(devices: bool) -> Result<Self> {
        let flags = BuildFlags::ASSUME_THIS_SYSTEM;
        let mut builder = TopologyBuilder::new().with_flags(flags).map_err(failure)?;
        // The x86 backend visits every CPU in turn, to learn nothing that placement uses. It is
        // absent on other processors, where leaving it out fails.
        if cfg!(any(target_arch = "x86_64", target_arch = "x86")) {
            builder = builder.without_component("x86").map_err(failure)?;
        }
        if devices {
            let filter = TypeFilter::KeepImportant;
            builder = builder.with_io_type_filter(filter).map_err(failure)?;
        }
        let loaded = builder.build().map_err(failure)?;
        let bound = loaded.cpu_binding(CpuBindingFlags::THREAD);
        let bound = bound.map_err(failure)? & loaded.cpuset();
        let cpus = bound.iter_set().map(|cpu| usize::from(cpu) as u32);
        let granted = Some(cpus.collect());
        let backend = Backend::Hwloc(loaded);
        Ok(Self { backend, granted })
    }

    /// Loads an hwloc XML file, or else a synthetic description such as `package:2 core:8 pu:2`.
    pub fn load(description: &str) -> Result<Self> {
        let is_file = Path::new(description).exists()
            || description.contains('/')
            || description.ends_with(".xml");
        match is_file {
            true => Self::from_xml(&TextFile::read(description)?),
            false => Self::from_synthetic(description),
        }
    }

    /// Loads what `lstopo --of xml` wrote.
    pub fn from_xml(file: &TextFile) -> Result<Self> {
        let backend = Backend::Xml {
            listing: Box::new(xml::read(file)?),
            text: file.text().to_owned(),
        };
        let granted = None;
        Ok(Self { backend, granted })
    }

    fn from_synthetic(description: &str) -> Result<Self> {
        synthetic::check(description)?;
        let shown = quoted(description);
        // hwloc insists on the threads, which people leave out.
        let load = |text: &str| {
            TopologyBuilder::new()
                .from_synthetic(text)
                .ok()?
                .build()
                .ok()
        };
        let with_threads =
            || load(&format!("{description} pu:1")).filter(|_| description.contains(':'));
        let loaded = load(description).or_else(with_threads).ok_or_else(|| {
            Error::Invalid(format!(
                "the topology {shown} is neither a file nor a description such as \
                 'package:2 core:8 pu:2'"
            ))
        })?;
        let (backend, granted) = (Backend::Hwloc(loaded), None);
        Ok(Self { backend, granted })
    }

    /// Returns what placement needs to know. For this machine that is only what the process was
    /// granted: the CPUs of its cgroup and affinity, and the GPUs in the variables it inherited.
    pub fn inventory(&self) -> Result<Inventory> {
        let listing = match &self.backend {
            Backend::Hwloc(loaded) => list(loaded, self.granted.as_ref()),
            Backend::Xml { listing, .. } => Listing::clone(listing),
        };
        let mut parts = TopologyParts {
            threads: listing.threads,
            memory_nodes: listing.memory_nodes,
            ..TopologyParts::default()
        };
        for (level, mut found) in Level::ALL.into_iter().zip(listing.objects) {
            // High-bandwidth and CXL memory are further NUMA nodes beside the same CPUs. The
            // narrowest and first is the ordinary memory.
            found.sort_by_key(|object| object.span);
            found.dedup_by(|next, kept| next.span.overlaps(kept.span));
            if level == Level::Numa {
                parts.numa_numbers = found.iter().map(|object| object.number).collect();
            }
            parts.levels[level as usize] = found.iter().map(|object| object.span).collect();
        }
        fill_gaps(&mut parts);
        parts.memory_nodes.sort_unstable();

        let is_live = self.granted.is_some();
        let mut gpus = pci::collect(listing.devices, is_live, &mut parts);
        if is_live {
            inherit(&mut gpus);
        }
        let topology = Arc::new(parts.try_into()?);
        Ok(Inventory { topology, gpus })
    }

    /// Returns the topology as hwloc XML, which spares each rank from reading the machine again.
    pub fn xml(&self) -> Result<String> {
        match &self.backend {
            Backend::Hwloc(loaded) => {
                let xml = loaded.export_xml(XMLExportFlags::empty());
                Ok(xml.map_err(failure)?.as_str().to_owned())
            }
            Backend::Xml { text, .. } => Ok(text.clone()),
        }
    }
}

fn list(loaded: &hwlocality::Topology, granted: Option<&CpuSet>) -> Listing {
    let is_granted = |cpu: &u32| granted.is_none_or(|set| set.contains(*cpu));
    let all = loaded.objects_with_type(ObjectType::PU).map(kernel_number);
    let threads: IndexSet<u32> = all.filter(is_granted).collect();
    let objects = |level| {
        let kind = match level {
            Level::Thread => ObjectType::PU,
            Level::Core => ObjectType::Core,
            Level::L1 => ObjectType::L1Cache,
            Level::L2 => ObjectType::L2Cache,
            Level::L3 => ObjectType::L3Cache,
            Level::Numa => ObjectType::NUMANode,
            Level::Package => ObjectType::Package,
        };
        let object = |object| {
            let (span, number) = (span_of(object, &threads)?, kernel_number(object));
            Some(Object { span, number })
        };
        loaded.objects_with_type(kind).filter_map(object).collect()
    };
    let nodes = loaded.objects_with_type(ObjectType::NUMANode);
    Listing {
        objects: Level::ALL.map(objects),
        memory_nodes: nodes.map(kernel_number).collect(),
        devices: pci::list(loaded, &threads),
        threads: threads.into_iter().collect(),
    }
}

/// Takes the GPUs that this process was granted from its environment.
pub(crate) fn inherit(gpus: &mut GpuGrant) {
    gpus.cuda_visible = std::env::var("CUDA_VISIBLE_DEVICES").ok();
    gpus.rocr_visible = std::env::var("ROCR_VISIBLE_DEVICES").ok();
}

fn failure(error: impl ToString) -> Error {
    Error::Hardware(error.to_string())
}

fn kernel_number(object: &TopologyObject) -> u32 {
    object.os_index().map_or(0, |number| number as u32)
}

/// Virtual machines may report no cores or packages, and a cgroup may grant CPUs without their
/// memory. Each thread is then a core, and threads outside every package or node join the nearest.
fn fill_gaps(parts: &mut TopologyParts) {
    let end = parts.threads.len() as u32;
    let cores = &parts.levels[Level::Core as usize];
    if cores.iter().map(|core| core.end - core.start).sum::<u32>() != end {
        parts.levels[Level::Core as usize] = parts.levels[Level::Thread as usize].clone();
    }
    for level in [Level::Numa, Level::Package] {
        let spans = &mut parts.levels[level as usize];
        if spans.is_empty() {
            spans.push(Span { start: 0, end });
        }
        Span::close_gaps(spans, end);
    }
    for nodes in [&mut parts.numa_numbers, &mut parts.memory_nodes] {
        if nodes.is_empty() {
            nodes.push(0);
        }
    }
}

/// Returns the positions among the granted `threads` that an object holds, if it holds any.
fn span_of(object: &TopologyObject, threads: &IndexSet<u32>) -> Option<Span> {
    let cpus = object.cpuset()?;
    let finite = cpus.iter_set().take(limits::CPUS as usize);
    let positions = finite.filter_map(|cpu| threads.get_index_of(&(usize::from(cpu) as u32)));
    let ends = positions.map(|at| (at as u32, at as u32 + 1));
    let (start, end) = ends.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))?;
    Some(Span { start, end })
}
