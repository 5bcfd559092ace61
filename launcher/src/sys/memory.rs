//! Another process's memory.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use nix::unistd::Pid;

/// One line of `/proc/PID/maps`.
#[derive(Clone, Debug)]
pub(crate) struct Mapping {
    pub(crate) addresses: Range<u64>,
    pub(crate) writable: bool,
    pub(crate) executable: bool,
    pub(crate) offset: u64,
    /// A file's path, a name such as `[vdso]`, or nothing.
    pub(crate) name: PathBuf,
}

impl Mapping {
    fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.splitn(6, |&byte| byte == b' ');
        let mut text = || str::from_utf8(fields.next()?).ok();
        let hex = |text| u64::from_str_radix(text, 16).ok();
        let ((start, end), access, offset) = (text()?.split_once('-')?, text()?, text()?);
        Some(Self {
            addresses: hex(start)?..hex(end)?,
            writable: access.contains('w'),
            executable: access.contains('x'),
            offset: hex(offset)?,
            name: OsStr::from_bytes(fields.nth(2).unwrap_or_default().trim_ascii_start()).into(),
        })
    }
}

/// A process's mappings, in the order of their addresses.
#[derive(Clone, Debug, Default)]
pub(crate) struct MemoryMap(pub(crate) Vec<Mapping>);

impl MemoryMap {
    /// It is empty if the process is gone, or may not be looked at.
    pub(crate) fn of(thread: Pid) -> Self {
        Self::parse(&fs::read(format!("/proc/{thread}/maps")).unwrap_or_default())
    }

    pub(crate) fn parse(text: &[u8]) -> Self {
        let lines = text.split(|&byte| byte == b'\n');
        Self(lines.filter_map(Mapping::parse).collect())
    }

    pub(crate) fn at(&self, address: u64) -> Option<&Mapping> {
        self.0.iter().find(|it| it.addresses.contains(&address))
    }

    /// The stack that a stack pointer belongs to. After an overflow the pointer is below it.
    pub(crate) fn stack_of(&self, pointer: u64) -> Option<&Mapping> {
        (self.0.iter()).find(|it| it.writable && it.addresses.end > pointer)
    }
}

pub(crate) struct Memory(File);

impl Memory {
    pub(crate) fn of(thread: Pid) -> io::Result<Self> {
        File::open(format!("/proc/{thread}/mem")).map(Self)
    }

    /// Gives fewer bytes where the range runs into memory that is not mapped.
    pub(crate) fn read(&self, address: u64, length: u64) -> Vec<u8> {
        let mut bytes = vec![0; length as usize];
        let count = self.0.read_at(&mut bytes, address).unwrap_or(0);
        bytes.truncate(count);
        bytes
    }

    pub(crate) fn word(&self, address: u64) -> Option<u64> {
        Some(u64::from_ne_bytes(self.read(address, 8).try_into().ok()?))
    }
}
