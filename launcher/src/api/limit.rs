//! The resource limits that ranks take from the launching process.

use std::fmt;

use nix::sys::resource::Resource;
use serde::{Deserialize, Serialize};

/// A resource limit. `Display` gives the name that srun has for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Limit {
    /// `ulimit -v`
    AddressSpace,
    /// `ulimit -c`
    Core,
    /// `ulimit -t`
    Cpu,
    /// `ulimit -d`
    Data,
    /// `ulimit -f`
    FileSize,
    /// `ulimit -l`
    LockedMemory,
    /// `ulimit -n`
    OpenFiles,
    /// `ulimit -u`
    Processes,
    /// `ulimit -m`
    ResidentMemory,
    /// `ulimit -s`
    Stack,
}

impl Limit {
    /// Each limit with its name, its letter for `ulimit` and its resource, in the enum's order.
    const TABLE: [(Self, &str, char, Resource); 10] = [
        (Self::AddressSpace, "AS", 'v', Resource::RLIMIT_AS),
        (Self::Core, "CORE", 'c', Resource::RLIMIT_CORE),
        (Self::Cpu, "CPU", 't', Resource::RLIMIT_CPU),
        (Self::Data, "DATA", 'd', Resource::RLIMIT_DATA),
        (Self::FileSize, "FSIZE", 'f', Resource::RLIMIT_FSIZE),
        (Self::LockedMemory, "MEMLOCK", 'l', Resource::RLIMIT_MEMLOCK),
        (Self::OpenFiles, "NOFILE", 'n', Resource::RLIMIT_NOFILE),
        (Self::Processes, "NPROC", 'u', Resource::RLIMIT_NPROC),
        (Self::ResidentMemory, "RSS", 'm', Resource::RLIMIT_RSS),
        (Self::Stack, "STACK", 's', Resource::RLIMIT_STACK),
    ];

    pub(crate) fn all() -> [Self; 10] {
        Self::TABLE.map(|(limit, ..)| limit)
    }

    pub(crate) fn name(self) -> &'static str {
        Self::TABLE[self as usize].1
    }

    pub(crate) fn letter(self) -> char {
        Self::TABLE[self as usize].2
    }

    pub(crate) fn resource(self) -> Resource {
        Self::TABLE[self as usize].3
    }

    /// A value of this limit, with its unit.
    pub(crate) fn show(self, value: u64) -> String {
        match self {
            _ if value == libc::RLIM_INFINITY => "unlimited".into(),
            Self::Cpu => format!("{value} s"),
            Self::OpenFiles | Self::Processes => value.to_string(),
            _ => format!("{} KiB", value >> 10),
        }
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
