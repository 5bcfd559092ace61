//! Safe edges over the system calls that the standard library lacks.

use std::ffi::{CStr, OsStr, OsString, c_char, c_int, c_uint};
use std::fs::File;
use std::io::{self, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::{mem, ptr};

/// Copies an array of C strings, up to `most` of them or a null pointer.
///
/// # Safety
/// `array` is null, or valid that far.
pub(crate) unsafe fn strings(array: *const *const c_char, most: usize) -> Vec<OsString> {
    // SAFETY: by this function's contract.
    let entry = |index| unsafe {
        let text = (!array.is_null())
            .then(|| *array.add(index))
            .filter(|text| !text.is_null())?;
        Some(OsStr::from_bytes(CStr::from_ptr(text).to_bytes()).into())
    };
    (0..most).map_while(entry).collect()
}

fn checked<T: PartialOrd + Default>(result: T) -> io::Result<T> {
    if result < T::default() {
        Err(io::Error::last_os_error())
    } else {
        Ok(result)
    }
}

/// An error's text without the " (os error 2)" that Rust appends.
pub(crate) fn reason(error: &io::Error) -> String {
    error
        .to_string()
        .split(" (os error")
        .next()
        .unwrap_or_default()
        .into()
}

/// Writes a line for the user, in one piece.
pub(crate) fn say(text: &str) {
    let _ = io::stderr().write_all(format!("prun: {text}\n").as_bytes());
}

/// Ends this process without running Slurm's exit handlers.
pub(crate) fn exit(status: u8) -> ! {
    // SAFETY: it has no preconditions.
    unsafe { libc::_exit(status.into()) }
}

pub(crate) fn may_run(path: &CStr) -> io::Result<()> {
    // SAFETY: the path is a C string.
    checked(unsafe { libc::access(path.as_ptr(), libc::X_OK) }).map(drop)
}

/// The file that this plugin was loaded from.
pub(crate) fn own_file() -> Option<PathBuf> {
    let mut info = MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: dladdr leaves the zeros, or gives a name that lives as long as this library.
    unsafe {
        libc::dladdr(own_file as *const _, info.as_mut_ptr());
        strings(&info.assume_init().dli_fname, 1)
            .pop()
            .map(Into::into)
    }
}

/// A pair of sockets that keep messages apart, in the type that has calls for deadlines.
pub(crate) fn packet_pair() -> io::Result<(UnixStream, UnixStream)> {
    let (mut fds, kind) = ([0; 2], libc::SOCK_SEQPACKET | libc::SOCK_CLOEXEC);
    // SAFETY: on success the call has made two descriptors that nothing else owns.
    unsafe {
        checked(libc::socketpair(libc::AF_UNIX, kind, 0, fds.as_mut_ptr()))?;
        Ok((
            UnixStream::from_raw_fd(fds[0]),
            UnixStream::from_raw_fd(fds[1]),
        ))
    }
}

pub(crate) fn memory_file() -> io::Result<File> {
    // SAFETY: on success the call has made a descriptor that nothing else owns.
    unsafe {
        Ok(File::from_raw_fd(checked(libc::memfd_create(
            c"prun".as_ptr(),
            libc::MFD_CLOEXEC,
        ))?))
    }
}

/// Room for one descriptor beside a message.
#[repr(C)]
struct Rights {
    header: libc::cmsghdr,
    fd: c_int,
}

/// Calls `transfer` with a message of one byte and one descriptor, and gives what that is afterwards.
fn with_rights(fd: RawFd, transfer: impl FnOnce(&mut libc::msghdr) -> isize) -> io::Result<RawFd> {
    // SAFETY: zeros are valid in both types, and CMSG_LEN only computes.
    let (mut rights, mut message, length): (Rights, libc::msghdr, _) = unsafe {
        (
            mem::zeroed(),
            mem::zeroed(),
            libc::CMSG_LEN(size_of::<c_int>() as c_uint),
        )
    };
    rights.header.cmsg_len = length as _;
    (rights.header.cmsg_level, rights.header.cmsg_type, rights.fd) =
        (libc::SOL_SOCKET, libc::SCM_RIGHTS, fd);
    let mut byte = 0u8;
    let mut data = libc::iovec {
        iov_base: (&raw mut byte).cast(),
        iov_len: 1,
    };
    (message.msg_iov, message.msg_iovlen) = (&raw mut data, 1);
    (message.msg_control, message.msg_controllen) =
        ((&raw mut rights).cast(), size_of::<Rights>() as _);
    checked(transfer(&mut message))?;
    Ok(rights.fd)
}

pub(crate) fn send_fd(socket: &UnixStream, fd: OwnedFd) -> io::Result<()> {
    // SAFETY: the message points at live buffers of the lengths that it gives.
    let send =
        |message: &mut _| unsafe { libc::sendmsg(socket.as_raw_fd(), message, libc::MSG_NOSIGNAL) };
    with_rights(fd.as_raw_fd(), send).map(drop)
}

/// The descriptor that waits in a socket, if one does.
pub(crate) fn take_fd(socket: &UnixStream) -> Option<OwnedFd> {
    let flags = libc::MSG_DONTWAIT | libc::MSG_CMSG_CLOEXEC;
    // SAFETY: the message points at live buffers of the lengths that it gives.
    let receive = |message: &mut _| unsafe { libc::recvmsg(socket.as_raw_fd(), message, flags) };
    let fd = with_rights(-1, receive).ok().filter(|&fd| fd >= 0)?;
    // SAFETY: the kernel has just made this descriptor.
    Some(unsafe { OwnedFd::from_raw_fd(fd) })
}

/// Sends it all. Unlike a write it raises no SIGPIPE, which srun would take for a closed output.
pub(crate) fn send(socket: &UnixStream, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        // SAFETY: the pointer and the length describe `bytes`.
        match checked(unsafe {
            libc::send(
                socket.as_raw_fd(),
                bytes.as_ptr().cast(),
                bytes.len(),
                libc::MSG_NOSIGNAL,
            )
        }) {
            Ok(count) => bytes = &bytes[count as usize..],
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// Readies a new process for exec: a session of its own, no signal, and no descriptor from `first`
/// on. It makes only system calls, so it may follow a fork.
pub(crate) fn detach(first: RawFd) -> io::Result<()> {
    let mut all = MaybeUninit::uninit();
    // SAFETY: plain system calls, on a set that the first of them fills.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::sigprocmask(libc::SIG_SETMASK, all.as_ptr(), ptr::null_mut());
        libc::setsid();
        // Kernels before 5.11 refuse this.
        if libc::syscall(
            libc::SYS_close_range,
            first,
            c_uint::MAX,
            libc::CLOSE_RANGE_CLOEXEC,
        ) < 0
        {
            for fd in first..libc::sysconf(libc::_SC_OPEN_MAX).min(1 << 17) as RawFd {
                libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC);
            }
        }
    }
    Ok(())
}

/// Lets the next program find `fd` at this number. Only for a process that is about to exec.
pub(crate) fn pass_on(fd: RawFd, number: RawFd) -> io::Result<()> {
    // SAFETY: whatever had the number is never used again.
    checked(unsafe { libc::dup2(fd, number) })?;
    // SAFETY: fcntl touches no memory.
    checked(unsafe { libc::fcntl(number, libc::F_SETFD, 0) }).map(drop)
}

/// Runs `body` in a copy of this process that is its parent's child, and not its own.
///
/// # Safety
/// This process has one thread.
pub(crate) unsafe fn fork_sibling(body: impl FnOnce() -> u8) -> io::Result<()> {
    let flags = (libc::CLONE_PARENT | libc::SIGCHLD) as libc::c_ulong;
    // SAFETY: without a stack this is a fork, and no other thread can hold a lock.
    if checked(unsafe { libc::syscall(libc::SYS_clone, flags, 0usize, 0usize, 0usize, 0usize) })?
        == 0
    {
        exit(std::panic::catch_unwind(std::panic::AssertUnwindSafe(body)).unwrap_or(1));
    }
    Ok(())
}
