//! A small core file in memory, with just what a debugger needs to walk some threads' stacks: their
//! registers and stacks, and which file is mapped where.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use elf::abi::{ET_CORE, ET_EXEC, NT_AUXV, NT_FILE, NT_PRPSINFO, NT_PRSTATUS, PT_LOAD, PT_NOTE};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::unistd::Pid;

use crate::api::crash::MOST_FRAMES;
use crate::sys::memory::{Mapping, Memory, MemoryMap};
use crate::sys::ptrace::{self, LAYOUT, Registers};

/// The unit in which memory is copied. Every page size is a multiple of it.
const BLOCK: u64 = 4096;
/// How much of a stack is copied from its inner end, and from its outer one.
const INNER_STACK: u64 = 16 << 20;
const OUTER_STACK: u64 = 1 << 20;
/// The note that tells which bits of a return address are its signature, on AArch64.
const NT_ARM_PAC_MASK: u64 = 0x406;

pub(crate) struct CoreImage {
    pid: Pid,
    /// A thread that is still there, which the main thread of a crashed process need not be.
    thread: Pid,
    memory: Memory,
    /// Each thread's notes, with the main thread's first.
    threads: BTreeMap<(bool, Pid), Vec<u8>>,
    blocks: BTreeMap<u64, Vec<u8>>,
}

/// A finished image, which lasts as long as this does.
pub(crate) struct CoreFile {
    file: File,
    /// Each program and library, with what the loader has added to its addresses.
    pub(crate) objects: Vec<(PathBuf, u64)>,
}

impl CoreFile {
    /// The name under which this process's children can open it.
    pub(crate) fn path(&self) -> String {
        format!("/proc/{}/fd/{}", Pid::this(), self.file.as_raw_fd())
    }
}

struct Segment {
    addresses: Range<u64>,
    flags: u32,
    /// Its first bytes, or none.
    bytes: Vec<u8>,
}

fn bytes_of(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_ne_bytes()).collect()
}

fn note(owner: &str, kind: u64, content: &[u8]) -> Vec<u8> {
    let header = [owner.len() + 1, content.len(), kind as usize];
    let mut note = header.map(|it| (it as u32).to_ne_bytes()).concat();
    for part in [format!("{owner}\0").as_bytes(), content] {
        note.extend(part);
        note.resize(note.len().next_multiple_of(4), 0);
    }
    note
}

/// A structure of `size` bytes that is zero but for a process id at `offset`.
fn with_id(size: usize, offset: usize, id: Pid) -> Vec<u8> {
    let mut bytes = vec![0; size];
    bytes[offset..offset + 4].copy_from_slice(&id.as_raw().to_ne_bytes());
    bytes
}

impl CoreImage {
    pub(super) fn new(pid: Pid, thread: Pid) -> io::Result<Self> {
        Ok(Self {
            pid,
            thread,
            memory: Memory::of(thread)?,
            threads: BTreeMap::new(),
            blocks: BTreeMap::new(),
        })
    }

    /// Copies the stack of a stopped thread, as it is seen from these registers.
    pub(super) fn add_thread(&mut self, thread: Pid, registers: Registers) {
        // This is `struct elf_prstatus`.
        let status = [
            with_id(112, 32, thread),
            bytes_of(registers.words()),
            vec![0; 8],
        ];
        let mut notes = note("CORE", NT_PRSTATUS, &status.concat());
        if let Some(masks) = ptrace::register_set(thread, NT_ARM_PAC_MASK as u32) {
            notes.extend(note("LINUX", NT_ARM_PAC_MASK, &bytes_of(&masks)));
        }
        self.threads.insert((thread != self.pid, thread), notes);

        let map = MemoryMap::of(thread);
        if let Some(stack) = map.stack_of(registers.sp()) {
            let Range { start, end } = stack.addresses;
            // A leaf function may keep its data just below the pointer.
            let inner = registers.sp().saturating_sub(128).max(start);
            self.copy(inner..end.min(inner + INNER_STACK));
            self.copy(inner.max(end.saturating_sub(OUTER_STACK))..end);
        }
        // Large arrays may lie between two frames, and a function that has them keeps a frame pointer.
        let mut frame = registers.fp();
        for _ in 0..MOST_FRAMES {
            let caller = self.memory.word(frame);
            let Some(caller) = caller.filter(|_| frame >= registers.sp()) else {
                break;
            };
            self.copy(frame.saturating_sub(BLOCK)..frame.saturating_add(4 * BLOCK));
            if std::mem::replace(&mut frame, caller) >= caller {
                break;
            }
        }
    }

    fn copy(&mut self, range: Range<u64>) {
        for start in (range.start / BLOCK * BLOCK..range.end).step_by(BLOCK as usize) {
            let read = || self.memory.read(start, BLOCK);
            self.blocks.entry(start).or_insert_with(read);
        }
    }

    pub(crate) fn write(self, map: &MemoryMap) -> io::Result<CoreFile> {
        if self.threads.is_empty() {
            return Err(io::Error::other("no thread of it could be stopped"));
        }
        let code = map.0.iter().filter(|it| it.executable);
        let has_code: HashSet<_> = code.map(|it| &it.name).collect();
        let is_object = |it: &&Mapping| it.name.is_absolute() && has_code.contains(&it.name);
        let (mut segments, mut objects) = (self.stacks(), Vec::new());
        let (mut ranges, mut names) = (Vec::new(), Vec::new());
        let locate = self.locator();
        for mapping in map.0.iter().filter(is_object) {
            let (Range { start, end }, path) = (&mapping.addresses, locate(&mapping.name));
            ranges.extend([*start, *end, mapping.offset / BLOCK]);
            names.extend([path.as_os_str().as_bytes(), b"\0"].concat());
            let header = self
                .memory
                .read(*start, BLOCK * u64::from(mapping.offset == 0));
            let is_elf = header.starts_with(b"\x7fELF");
            if is_elf {
                let is_fixed = header.get(16..18) == Some(&ET_EXEC.to_ne_bytes()[..]);
                objects.push((path, if is_fixed { 0 } else { *start }));
            }
            segments.push(Segment::of(
                mapping,
                if is_elf { header } else { Vec::new() },
            ));
        }
        for vdso in map.0.iter().filter(|it| it.name.as_os_str() == "[vdso]") {
            let Range { start, end } = vdso.addresses;
            segments.push(Segment::of(vdso, self.memory.read(start, end - start)));
        }
        segments.sort_by_key(|segment| segment.addresses.start);

        let counts = [ranges.len() as u64 / 3, BLOCK];
        let files = [bytes_of(&counts), bytes_of(&ranges), names].concat();
        let auxiliary = fs::read(format!("/proc/{}/auxv", self.thread))?;
        // gdb 16 opens the program by the name in this entry. That may be one such as
        // /proc/self/fd/3, which is then a pipe of gdb's own, and it waits for ever.
        let is_kept = |entry: &&[u8]| !entry.starts_with(&libc::AT_EXECFN.to_ne_bytes());
        let auxiliary = Vec::from_iter(auxiliary.chunks(16).filter(is_kept)).concat();
        let notes = [
            // This is `struct elf_prpsinfo`.
            note("CORE", NT_PRPSINFO, &with_id(136, 24, self.pid)),
            note("CORE", NT_AUXV, &auxiliary),
            note("CORE", NT_FILE, &files),
            self.threads.values().flatten().copied().collect(),
        ];
        let mut file = File::from(memfd_create(c"prun-core", MFdFlags::MFD_CLOEXEC)?);
        file.write_all(&elf_file(notes.concat(), &segments)?)?;
        Ok(CoreFile { file, objects })
    }

    /// The copied blocks, with neighbours joined.
    fn stacks(&self) -> Vec<Segment> {
        let mut segments = Vec::<Segment>::new();
        for (&start, bytes) in self.blocks.iter().filter(|(_, it)| !it.is_empty()) {
            let end = start + bytes.len() as u64;
            match segments.last_mut().filter(|it| it.addresses.end == start) {
                Some(segment) => {
                    segment.addresses.end = end;
                    segment.bytes.extend(bytes);
                }
                None => segments.push(Segment {
                    addresses: start..end,
                    flags: libc::PF_R | libc::PF_W,
                    bytes: bytes.clone(),
                }),
            }
        }
        segments
    }

    /// Gives the path by which this process reaches a file that the other one has mapped. That one
    /// may be in a container, and its program may have been rebuilt since it started.
    fn locator(&self) -> impl Fn(&Path) -> PathBuf {
        let folder = PathBuf::from(format!("/proc/{}", self.thread));
        let link = |path: PathBuf| fs::read_link(path).unwrap_or_default();
        let is_apart = link(folder.join("ns/mnt")) != link("/proc/self/ns/mnt".into());
        let program = link(folder.join("exe"));
        move |name| match name.strip_prefix("/") {
            _ if name == program && name.as_os_str().as_bytes().ends_with(b" (deleted)") => {
                folder.join("exe")
            }
            Ok(inside) if is_apart && folder.join("root").join(inside).exists() => {
                folder.join("root").join(inside)
            }
            _ => name.into(),
        }
    }
}

impl Segment {
    fn of(mapping: &Mapping, bytes: Vec<u8>) -> Self {
        let flag = |is_set: bool, flag| if is_set { flag } else { 0 };
        Self {
            addresses: mapping.addresses.clone(),
            flags: libc::PF_R
                | flag(mapping.writable, libc::PF_W)
                | flag(mapping.executable, libc::PF_X),
            bytes,
        }
    }
}

/// Lays out a 64-bit ELF file: its header, the segments' headers, the notes and the segments.
fn elf_file(notes: Vec<u8>, segments: &[Segment]) -> io::Result<Vec<u8>> {
    const HEADER: u16 = 64;
    const SEGMENT_HEADER: u16 = 56;
    let count = u16::try_from(segments.len() + 1).map_err(io::Error::other)?;
    let byte_order = if cfg!(target_endian = "little") { 1 } else { 2 };
    let mut file = vec![0x7f, b'E', b'L', b'F', 2, byte_order, 1];
    file.resize(16, 0);
    file.extend([ET_CORE, LAYOUT.machine].map(u16::to_ne_bytes).concat());
    file.extend(1u32.to_ne_bytes());
    file.extend(bytes_of(&[0, HEADER.into(), 0]));
    file.extend(0u32.to_ne_bytes());
    file.extend(
        [HEADER, SEGMENT_HEADER, count, 0, 0, 0]
            .map(u16::to_ne_bytes)
            .concat(),
    );

    let notes = Segment {
        addresses: 0..0,
        flags: 0,
        bytes: notes,
    };
    let loads = segments.iter().map(|segment| (PT_LOAD, BLOCK, segment));
    let body_start = u64::from(HEADER) + u64::from(count) * u64::from(SEGMENT_HEADER);
    let mut body = Vec::new();
    for (kind, alignment, segment) in [(PT_NOTE, 4, &notes)].into_iter().chain(loads) {
        let offset = (body_start + body.len() as u64).next_multiple_of(alignment);
        body.resize((offset - body_start) as usize, 0);
        body.extend(&segment.bytes);
        let (Range { start, end }, size) = (&segment.addresses, segment.bytes.len() as u64);
        file.extend([kind, segment.flags].map(u32::to_ne_bytes).concat());
        file.extend(bytes_of(&[offset, *start, 0, size, end - start, alignment]));
    }
    file.extend(body);
    Ok(file)
}
