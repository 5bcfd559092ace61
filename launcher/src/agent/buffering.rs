//! Keeps a rank's printed lines out of its own buffers, where a crash or a kill would lose them.
//!
//! The C library passes on each line only to a terminal. But a terminal carries a tenth of what a
//! pipe does, and tools such as `gzip` and `ls` refuse one or change their output for it. So a rank
//! gets a terminal when its command runs a user's own program that prints text. Python and Open MPI
//! can also be told by a variable, which reaches them behind any wrapper and inside containers.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use elf::ElfStream;
use elf::endian::AnyEndian;

/// For every rank. Python reads it as it does `-u`.
pub(super) const PYTHON: (&str, &str) = ("PYTHONUNBUFFERED", "1");
/// For a rank without a terminal: Open MPI 4 and 5 then switch buffering off in `MPI_Init`, as the
/// MPICH family always does.
pub(super) const OPEN_MPI: [(&str, &str); 2] = [
    ("OMPI_MCA_ess_base_stream_buffering", "0"),
    ("OMPI_MCA_ompi_stream_buffering", "0"),
];

const SYSTEM_FOLDERS: [&str; 4] = ["/bin", "/sbin", "/usr/bin", "/usr/sbin"];
/// These tools do not write their data to a terminal.
const PACKERS: [&str; 12] = [
    "brotli", "bzip2", "cpio", "gpg", "gzip", "lz4", "lzop", "pigz", "tar", "xz", "zip", "zstd",
];
/// The ways in which C and C++ print to their standard output.
const PRINTING: [&str; 6] = [
    "printf",
    "__printf_chk",
    "vprintf",
    "puts",
    "_ZSt4cout",
    "_ZNSt3__14coutE",
];
/// These bound the work on a shared file system, which every node of a job does at once.
const MOST_FILES: usize = 16;
const LONGEST_SCRIPT: u64 = 64 << 10;

/// Whether a rank that runs `file` with these arguments in `directory` should have a terminal.
pub(super) fn needs_terminal(file: &Path, args: &[OsString], directory: &Path) -> bool {
    let script = script_text(file).unwrap_or_default();
    let texts = args.iter().map(|arg| arg.as_bytes()).chain([&script[..]]);
    let words: Vec<&Path> = texts
        .flat_map(|text| text.split(|byte| b" \t\n;&|()<>'\"`=".contains(byte)))
        .map(|word| Path::new(OsStr::from_bytes(word)))
        .collect();
    let paths = words.iter().filter(|word| word.components().count() > 1);
    let is_packer = |word: &Path| PACKERS.iter().any(|name| word.ends_with(name));
    prints_text(file) && !is_packer(file)
        || !words.iter().copied().chain([file]).any(is_packer)
            && (paths.take(MOST_FILES)).any(|path| prints_text(&directory.join(path)))
}

fn is_system_file(path: &Path) -> bool {
    SYSTEM_FOLDERS.iter().any(|folder| path.starts_with(folder))
}

/// Opens a user's file. Anything but a plain file is left alone, since a FIFO would wait.
fn open(path: &Path) -> Option<File> {
    (!is_system_file(path) && path.is_file()).then(|| File::open(path).ok())?
}

fn script_text(path: &Path) -> Option<Vec<u8>> {
    let (mut file, mut start, mut text) = (open(path)?, [0; 4], Vec::new());
    file.read_exact(&mut start).ok()?;
    if start != elf::abi::ELFMAGIC {
        let mut whole = start.chain(file.take(LONGEST_SCRIPT));
        whole.read_to_end(&mut text).ok()?;
    }
    Some(text)
}

/// Whether this is a user's compiled program that prints, and does not itself look for a terminal.
fn prints_text(path: &Path) -> bool {
    let Some(Ok(mut program)) = open(path).map(ElfStream::<AnyEndian, _>::open_stream) else {
        return false;
    };
    let (mut prints, mut imports_any) = (false, false);
    if let Ok(Some((symbols, names))) = program.dynamic_symbol_table() {
        for symbol in symbols.iter().filter(|symbol| symbol.st_name != 0) {
            let name = names.get(symbol.st_name as usize).unwrap_or_default();
            if name == "isatty" {
                return false;
            }
            prints |= PRINTING.contains(&name);
            imports_any = true;
        }
    }
    // A static program does not show what it calls.
    prints || !imports_any
}
