//! Reads the XML that `lstopo --of xml` writes, in the formats of hwloc 1 and 2.
//!
//! hwloc's own importer trusts its input, and crashes on many a damaged or edited file. This one
//! takes an object's threads from the nesting of the elements, so no set can contradict another.

use std::ops::Range;

use quick_xml::Reader;
use quick_xml::events::{BytesStart, Event};

use super::pci::{Card, PciDevice, amd_uuid};
use super::{Listing, Object};
use crate::text::{FileError, TextFile, quoted};
use crate::topology::{PciLocation, Span};
use crate::{Level, limits};

/// The limit on the nesting of elements. Real files reach about 15.
const DEPTH: usize = 64;
/// The limit on the PCI devices of a file.
const DEVICES: usize = 65_536;
const OPEN_FABRICS: &str = "3";
const INSTRUCTION_CACHE: &str = "2";

enum Kind {
    /// A thread, or an object that holds threads.
    Level(Level, u32),
    /// In hwloc 2, memory is a leaf beside the threads that it is local to.
    Memory(u32),
    MemoryCache,
    Bridge(u32),
    /// A PCI device, with its position in the listing.
    Pci(usize),
    Other,
}

/// An element whose end has not been read yet.
struct OpenElement {
    kind: Kind,
    first_thread: u32,
    /// The NUMA nodes and devices below the element, which are near all its threads if it has any.
    nodes: Vec<u32>,
    devices: Vec<usize>,
}

struct Parser<'a> {
    file: &'a TextFile,
    /// The text of the element being read.
    at: Range<usize>,
    memory_is_leaf: bool,
    allowed_threads: Option<Bitmap>,
    allowed_nodes: Option<Bitmap>,
    bridges: u32,
    open: Vec<OpenElement>,
    listing: Listing,
}

pub(super) fn read(file: &TextFile) -> Result<Listing, FileError> {
    let mut reader = Reader::from_str(file.text());
    reader.config_mut().expand_empty_elements = true;
    let mut parser = Parser {
        file,
        at: 0..0,
        memory_is_leaf: false,
        allowed_threads: None,
        allowed_nodes: None,
        bridges: 0,
        open: Vec::new(),
        listing: Listing::default(),
    };
    loop {
        let start = reader.buffer_position() as usize;
        let event = reader.read_event();
        parser.at = start..reader.buffer_position() as usize;
        match event.map_err(|error| parser.error(error))? {
            Event::Start(element) => parser.start(&element)?,
            Event::End(_) => {
                parser.end();
                if parser.open.is_empty() {
                    return Ok(parser.listing);
                }
            }
            Event::Eof if parser.open.is_empty() => return Err(not_a_topology(file)),
            Event::Eof => return Err(parser.error("the file ends before </topology>")),
            _ => {}
        }
    }
}

fn not_a_topology(file: &TextFile) -> FileError {
    let message = "is not an hwloc topology; write one with lstopo --of xml";
    FileError::new(file.path(), message)
}

impl Parser<'_> {
    fn error(&self, message: impl ToString) -> FileError {
        self.file.error_at(self.at.clone(), message.to_string())
    }

    fn attribute(&self, element: &BytesStart<'_>, name: &str) -> Result<Option<String>, FileError> {
        let found = (element.try_get_attribute(name)).map_err(|error| self.error(error))?;
        Ok(found.map(|attribute| attribute.value.into_owned()))
    }

    /// Parses an attribute that may be absent, but not malformed.
    fn parsed<T>(
        &self,
        element: &BytesStart<'_>,
        name: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>, FileError> {
        let Some(text) = self.attribute(element, name)? else {
            return Ok(None);
        };
        let invalid = || self.error(format!("{name} cannot be {}", quoted(&text)));
        parse(text.trim()).map(Some).ok_or_else(invalid)
    }

    fn required<T>(
        &self,
        element: &BytesStart<'_>,
        name: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<T, FileError> {
        let missing = || self.error(format!("this object has no {name}"));
        self.parsed(element, name, parse)?.ok_or_else(missing)
    }

    fn start(&mut self, element: &BytesStart<'_>) -> Result<(), FileError> {
        let first_thread = self.listing.threads.len() as u32;
        let kind = match (element.name().0, self.open.len()) {
            ("topology", 0) => self.topology(element)?,
            (_, 0) => return Err(not_a_topology(self.file)),
            (_, DEPTH) => return Err(self.error(format!("elements nest more than {DEPTH} deep"))),
            ("object", _) => self.object(element)?,
            ("info", _) => self.info(element)?,
            _ => Kind::Other,
        };
        self.open.push(OpenElement {
            kind,
            first_thread,
            nodes: Vec::new(),
            devices: Vec::new(),
        });
        Ok(())
    }

    fn topology(&mut self, element: &BytesStart<'_>) -> Result<Kind, FileError> {
        let version = self.attribute(element, "version")?;
        self.memory_is_leaf = match version.as_deref().map(|text| text.split('.').next()) {
            None | Some(Some("1")) => false,
            Some(Some("2")) => true,
            _ => return Err(self.error("only the formats of hwloc 1 and 2 can be read")),
        };
        Ok(Kind::Other)
    }

    fn object(&mut self, element: &BytesStart<'_>) -> Result<Kind, FileError> {
        if self.open.len() == 1 {
            self.allowed_threads = self.parsed(element, "allowed_cpuset", Bitmap::parse)?;
            self.allowed_nodes = self.parsed(element, "allowed_nodeset", Bitmap::parse)?;
        }
        let index = |text: &str| text.parse().ok().filter(|&index| index < limits::CPUS);
        let allows = |set: &Option<Bitmap>, at| set.as_ref().is_none_or(|set| set.contains(at));
        let mut name = self.required(element, "type", |name| Some(name.to_ascii_lowercase()))?;
        if name == "cache" {
            let depth = self.required(element, "depth", index)?;
            let code = self.attribute(element, "cache_type")?.as_deref() == Some(INSTRUCTION_CACHE);
            name = format!("l{depth}{}cache", if code { "i" } else { "" });
        }
        Ok(match name.as_str() {
            "pu" => {
                let number = self.required(element, "os_index", index)?;
                if allows(&self.allowed_threads, number) {
                    self.listing.threads.push(number);
                }
                Kind::Level(Level::Thread, number)
            }
            "numanode" => match self.required(element, "os_index", index)? {
                number if allows(&self.allowed_nodes, number) => {
                    self.listing.memory_nodes.push(number);
                    match self.memory_is_leaf {
                        true => Kind::Memory(number),
                        false => Kind::Level(Level::Numa, number),
                    }
                }
                _ => Kind::Other,
            },
            "core" => Kind::Level(Level::Core, 0),
            "l1cache" => Kind::Level(Level::L1, 0),
            "l2cache" => Kind::Level(Level::L2, 0),
            "l3cache" => Kind::Level(Level::L3, 0),
            "package" | "socket" => Kind::Level(Level::Package, 0),
            "memcache" => Kind::MemoryCache,
            "bridge" => {
                self.bridges += 1;
                Kind::Bridge(self.bridges - 1)
            }
            "pcidev" => self.pci_device(element)?,
            "osdev" => self.os_device(element)?,
            "machine" | "system" | "group" | "die" | "misc" | "l4cache" | "l5cache" => Kind::Other,
            "l1icache" | "l2icache" | "l3icache" => Kind::Other,
            _ => return Err(self.error(format!("unknown type of object {}", quoted(&name)))),
        })
    }

    fn pci_device(&mut self, element: &BytesStart<'_>) -> Result<Kind, FileError> {
        if self.listing.devices.len() == DEVICES {
            return Err(self.error(format!("this is beyond the limit of {DEVICES} PCI devices")));
        }
        let address = self.required(element, "pci_busid", |text| Some(text.to_lowercase()))?;
        // The value reads like `0302 [10de:20b0] ...`.
        let (class, vendor) = self.required(element, "pci_type", |text| {
            let (class, rest) = text.split_once('[')?;
            let hex = |digits: &str| u16::from_str_radix(digits.trim(), 16).ok();
            hex(class).zip(hex(rest.split_once(':')?.0))
        })?;
        let bridges = self.open.iter().filter_map(|open| match open.kind {
            Kind::Bridge(number) => Some(number),
            _ => None,
        });
        self.listing.devices.push(PciDevice {
            address,
            vendor,
            class,
            at: PciLocation {
                // The near threads are known once an enclosing object with threads has ended.
                near: Span { start: 0, end: 0 },
                route: bridges.collect(),
            },
            cards: Vec::new(),
            uuid: None,
        });
        Ok(Kind::Pci(self.listing.devices.len() - 1))
    }

    /// Returns the PCI device that is so many elements up from the innermost open one.
    fn device_above(&mut self, levels: usize) -> Option<&mut PciDevice> {
        match self.open.iter().nth_back(levels)?.kind {
            Kind::Pci(at) => self.listing.devices.get_mut(at),
            _ => None,
        }
    }

    fn os_device(&mut self, element: &BytesStart<'_>) -> Result<Kind, FileError> {
        if self.attribute(element, "osdev_type")?.as_deref() == Some(OPEN_FABRICS)
            && let Some(name) = self.attribute(element, "name")?
            && let Some(device) = self.device_above(0)
        {
            // Which links were up when a file was written says nothing about today.
            let port = Some(1);
            device.cards.push(Card { name, port });
        }
        Ok(Kind::Other)
    }

    fn info(&mut self, element: &BytesStart<'_>) -> Result<Kind, FileError> {
        let uuid = match self.attribute(element, "name")?.as_deref() {
            Some("NVIDIAUUID") => self.attribute(element, "value")?,
            Some("AMDUUID") => self.attribute(element, "value")?.map(|id| amd_uuid(&id)),
            _ => None,
        };
        if let Some(device) = self.device_above(1).filter(|device| device.uuid.is_none()) {
            device.uuid = uuid;
        }
        Ok(Kind::Other)
    }

    fn end(&mut self) {
        let Some(mut ended) = self.open.pop() else {
            return;
        };
        let (start, end) = (ended.first_thread, self.listing.threads.len() as u32);
        let span = Span { start, end };
        match ended.kind {
            Kind::Level(level, number) if start < end => {
                self.listing.objects[level as usize].push(Object { span, number });
            }
            Kind::Memory(number) => ended.nodes.push(number),
            Kind::Pci(at) => ended.devices.push(at),
            _ => {}
        }
        if start < end {
            let nodes = ended.nodes.iter().map(|&number| Object { span, number });
            self.listing.objects[Level::Numa as usize].extend(nodes);
            for at in ended.devices {
                self.listing.devices[at].at.near = span;
            }
        } else if let Some(parent) = self.open.last_mut() {
            parent.devices.extend(ended.devices);
            if matches!(ended.kind, Kind::Memory(_) | Kind::MemoryCache) {
                parent.nodes.extend(ended.nodes);
            }
        }
    }
}

/// A set as hwloc writes it: words of 32 bits joined by commas, the highest first.
struct Bitmap {
    /// The words, with the lowest first.
    words: Vec<u32>,
    /// Whether all higher bits are set.
    infinite: bool,
}

impl Bitmap {
    fn parse(text: &str) -> Option<Self> {
        let rest = text.strip_prefix("0xf...f");
        let finite = rest.map_or(text, |rest| rest.strip_prefix(',').unwrap_or(rest));
        let word = |word: &str| match word.trim_start_matches("0x") {
            "" => Some(0),
            digits => u32::from_str_radix(digits, 16).ok(),
        };
        let words = finite.rsplit(',').filter(|_| !finite.is_empty());
        Some(Self {
            words: words.map(word).collect::<Option<_>>()?,
            infinite: rest.is_some(),
        })
    }

    fn contains(&self, bit: u32) -> bool {
        let word = self.words.get(bit as usize / 32);
        word.map_or(self.infinite, |word| word >> (bit % 32) & 1 == 1)
    }
}
