//! Tells the programs that would not work as usual while they are traced.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use elf::{ElfStream, endian::AnyEndian};
use nix::unistd::{Pid, geteuid};

use crate::sys::processes;

/// These trace or emulate the program themselves. So does whatever has a name that ends in `gdb`.
const TRACERS: [&str; 12] = [
    "compute-sanitiz",
    "gdb-oneapi",
    "gdbserver",
    "lldb",
    "ltrace",
    "pin",
    "proot",
    "rr",
    "sde64",
    "strace",
    "valgrind",
    "valgrind.bin",
];

pub(super) enum Kind {
    Ordinary,
    /// It needs ptrace for itself.
    Tracer,
    /// It is about to run a setuid helper, and then an ordinary program in a container.
    SetuidRuntime,
    /// It is setuid or setgid, which the kernel ignores for a traced process.
    Setuid,
}

/// What kind of program a process runs.
pub(super) fn kind(pid: Pid) -> Kind {
    let (name, link) = (
        processes::name(pid).unwrap_or_default(),
        format!("/proc/{pid}/exe"),
    );
    let is_setuid = |file: &Path| {
        !geteuid().is_root() && fs::metadata(file).is_ok_and(|it| it.mode() & 0o6000 != 0)
    };
    let has_setuid_starter = || {
        let program = fs::read_link(&link).unwrap_or_default();
        let (prefix, runtime) = (program.parent()?.parent()?, program.file_name()?);
        let debian = format!("lib/{}-linux-gnu", std::env::consts::ARCH);
        let starter = |folder| prefix.join(folder).join(runtime).join("bin/starter-suid");
        Some(is_setuid(&starter("libexec")) || is_setuid(&starter(&debian)))
    };
    match &*name {
        "apptainer" | "singularity" if has_setuid_starter() == Some(true) => Kind::SetuidRuntime,
        name if name.ends_with("gdb") || TRACERS.contains(&name) => Kind::Tracer,
        _ if is_setuid(link.as_ref()) => Kind::Setuid,
        _ if checks_leaks(&link) == Some(true) => Kind::Tracer,
        _ => Kind::Ordinary,
    }
}

/// Whether a program has LeakSanitizer, which traces its own threads at the exit.
fn checks_leaks(program: &str) -> Option<bool> {
    let mut program = ElfStream::<AnyEndian, _>::open_stream(File::open(program).ok()?).ok()?;
    let (symbols, names) = program.dynamic_symbol_table().ok()??;
    let mut names = symbols.iter().flat_map(|it| names.get(it.st_name as usize));
    Some(names.any(|name| name == "__asan_init" || name == "__lsan_init"))
}
