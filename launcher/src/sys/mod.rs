//! Thin, safe edges over the system calls that the launcher needs.

pub(crate) mod abstract_socket;
pub(crate) mod exit;
pub(crate) mod fork;
pub(crate) mod memory;
pub(crate) mod path_search;
pub(crate) mod poll;
pub(crate) mod processes;
pub(crate) mod ptrace;
pub(crate) mod reap;
pub(crate) mod spawn;

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::unistd::Pid;

/// Makes reads and writes return at once. Only for descriptors that no other process shares.
pub(crate) fn set_nonblocking(fd: impl AsFd) -> io::Result<()> {
    fcntl(fd, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    Ok(())
}

/// Has the kernel stop a process at the moment when the other end of this socket is closed. That
/// holds until [`set_nonblocking`] is called on it.
pub(crate) fn stop_on_hang_up(socket: impl AsFd, process: Pid) -> io::Result<()> {
    const F_SETSIG: c_int = 10;
    let fd = socket.as_fd().as_raw_fd();
    for (command, value) in [
        (libc::F_SETOWN, process.as_raw()),
        (F_SETSIG, libc::SIGSTOP),
        (libc::F_SETFL, libc::O_ASYNC),
    ] {
        // SAFETY: these commands take a number.
        Errno::result(unsafe { libc::fcntl(fd, command, value) })?;
    }
    Ok(())
}

/// A private copy, closed on exec, of a descriptor that this process was started with.
pub(crate) fn inherited(fd: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: fcntl takes any number, and fails on one that is not open.
    let copy = unsafe { libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, spawn::MAX_FDS as RawFd) };
    let copy = Errno::result(copy)?;
    // SAFETY: the call above just made this descriptor, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(copy) })
}

/// Undoes what whoever started this process did to its signals, since ranks would inherit that.
pub(crate) fn reset_signal_handlers() {
    for signal in 1..32 {
        // SAFETY: the default action runs no code of ours; SIGKILL and SIGSTOP merely fail.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
}

/// An error's text without the " (os error 2)" that Rust appends.
pub(crate) fn reason(error: &io::Error) -> String {
    match error.raw_os_error() {
        Some(code) => Errno::from_raw(code).desc().to_owned(),
        None => error.to_string(),
    }
}

/// An error that says what could not be done, and why.
pub(crate) fn cannot(action: &str, error: impl Into<io::Error>) -> io::Error {
    io::Error::other(format!("cannot {action}: {}", reason(&error.into())))
}

/// What a folder holds, or nothing if it cannot be read.
pub(crate) fn entries(folder: impl AsRef<Path>) -> impl Iterator<Item = fs::DirEntry> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}

/// Whether a failed read or write is merely to be tried again.
pub(crate) fn is_transient(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted
    )
}

/// The files of the shared libraries that this process has loaded, under the names it asked for.
pub(crate) fn loaded_libraries() -> Vec<PathBuf> {
    unsafe extern "C" fn visit(
        info: *mut libc::dl_phdr_info,
        _: usize,
        paths: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid entry, and the pointer that we gave it below.
        let (name, paths) = unsafe { ((*info).dlpi_name, &mut *paths.cast::<Vec<PathBuf>>()) };
        if !name.is_null() {
            // SAFETY: the name is a C string that lives as long as the library.
            paths.push(OsStr::from_bytes(unsafe { CStr::from_ptr(name) }.to_bytes()).into());
        }
        0
    }
    let mut paths = Vec::<PathBuf>::new();
    // SAFETY: `visit` takes its last argument for what it is, and only during this call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut paths).cast()) };
    paths.retain(|path| path.is_absolute());
    paths
}

/// Whether this is our terminal and another job has it, so that its input is not ours to take.
pub(crate) fn is_in_background(fd: impl AsFd) -> bool {
    nix::unistd::tcgetpgrp(fd).is_ok_and(|group| group != nix::unistd::getpgrp())
}

/// The rows and columns of a terminal.
pub(crate) fn terminal_size(fd: impl AsFd) -> Option<(u16, u16)> {
    // The fields of `struct winsize`.
    let mut size = [0u16; 4];
    // SAFETY: TIOCGWINSZ writes one winsize, or nothing if it fails.
    let status =
        unsafe { libc::ioctl(fd.as_fd().as_raw_fd(), libc::TIOCGWINSZ, size.as_mut_ptr()) };
    (status == 0).then_some((size[0], size[1]))
}

/// Sets the rows and columns of a terminal, and says whether that worked.
pub(crate) fn set_terminal_size(fd: impl AsFd, (rows, columns): (u16, u16)) -> bool {
    let size = [rows, columns, 0, 0];
    // SAFETY: TIOCSWINSZ reads one winsize, which has these four fields.
    unsafe { libc::ioctl(fd.as_fd().as_raw_fd(), libc::TIOCSWINSZ, size.as_ptr()) == 0 }
}

/// Whether this is a TCP socket with nothing overdue: no retransmission, and no unanswered probe.
pub(crate) fn tcp_acknowledged(fd: impl AsFd) -> bool {
    // The start of `struct tcp_info`: state, congestion state, retransmits, probes.
    let mut info = [0u8; 4];
    let mut length = info.len() as libc::socklen_t;
    let (fd, place) = (fd.as_fd().as_raw_fd(), info.as_mut_ptr().cast());
    // SAFETY: the kernel writes at most `length` bytes.
    let status =
        unsafe { libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, place, &mut length) };
    status == 0 && info[2..] == [0, 0]
}

/// Keeps a TCP connection through an outage of any length, and has it resume soon afterwards.
///
/// Whether a peer is lost is for `--liveness-timeout` or Slurm to say. The kernel would give up
/// after 15 minutes, or much sooner where a site has lowered `tcp_retries2`.
pub(crate) fn make_tcp_persistent(fd: impl AsFd) {
    /// The longest pause between retransmissions, which is two minutes by default. Kernels before
    /// 6.15 refuse the option, and an outage then lasts up to twice as long.
    const TCP_RTO_MAX_MS: libc::c_int = 44;
    let fd = fd.as_fd().as_raw_fd();
    let set = |option, millis: libc::c_int| {
        let length = size_of_val(&millis) as libc::socklen_t;
        let value = (&raw const millis).cast();
        // SAFETY: the kernel reads `length` bytes, which is the size of the value.
        unsafe { libc::setsockopt(fd, libc::IPPROTO_TCP, option, value, length) == 0 }
    };
    // Shorter pauses would use up the kernel's own count of retries sooner.
    if set(libc::TCP_USER_TIMEOUT, 7 * 86_400_000) {
        set(TCP_RTO_MAX_MS, 5_000);
    }
}

/// Sets the allocator up for a process of ours: one arena for its few threads, and no handing back
/// of the memory that output passes through, which would be faulted in again for every chunk.
pub(crate) fn tune_allocator() {
    #[cfg(target_env = "gnu")]
    // SAFETY: mallopt takes numbers alone, at any time.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 4 << 20);
    }
}
