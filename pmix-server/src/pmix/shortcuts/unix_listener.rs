//! Takes libpmix's own port away, so that only the proxy reaches it.
//!
//! libpmix believes the uid that a client claims, stalls all clients while it waits for one
//! handshake, and can listen only on TCP. But it never asks what kind of socket it accepts from,
//! so its descriptor is replaced with a Unix socket in the job's private folder.

use std::fs::File;
use std::io::{self, Read};
use std::net::{Shutdown, SocketAddr};
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::socket::{SockaddrIn, getsockname, getsockopt, sockopt::AcceptConn};

const PROBE_TIMEOUT: Duration = Duration::from_secs(20);

/// The socket's name differs from the name of libpmix's own folder, which may be beside it.
const SOCKET: &str = "pmix.socket";

/// The Unix socket at which libpmix listens.
pub(crate) struct Listener {
    /// libpmix's descriptor.
    fd: RawFd,
    path: PathBuf,
    /// The open folder, through which `path` leads if the real path is too long for a socket.
    _folder: Option<File>,
}

impl Listener {
    /// Makes the libpmix that listens at `address` listen in `folder` instead.
    pub(crate) fn replace(address: SocketAddr, folder: &Path) -> io::Result<Self> {
        let (mut path, mut opened) = (folder.join(SOCKET), None);
        if std::os::unix::net::SocketAddr::from_pathname(&path).is_err() {
            let fd = opened.insert(File::open(folder)?).as_raw_fd();
            path = format!("/proc/self/fd/{fd}/{SOCKET}").into();
        }
        Ok(Self {
            fd: move_listener(address, &path)?,
            path,
            _folder: opened,
        })
    }

    pub(crate) fn connect(&self) -> io::Result<UnixStream> {
        UnixStream::connect(&self.path)
    }

    /// Returns whether connections are waiting for libpmix to accept them.
    pub(crate) fn has_backlog(&self) -> bool {
        let mut event = libc::pollfd {
            fd: self.fd,
            events: libc::POLLIN,
            revents: 0,
        };
        // SAFETY: it writes only to `event`, and takes a closed descriptor too.
        unsafe { libc::poll(&mut event, 1, 0) > 0 }
    }
}

fn move_listener(address: SocketAddr, path: &Path) -> io::Result<RawFd> {
    let names =
        std::fs::read_dir("/proc/self/fd")?.filter_map(|entry| Some(entry.ok()?.file_name()));
    let open: Vec<RawFd> = names
        .filter_map(|name| name.to_str()?.parse().ok())
        .collect();
    let is_at_address = |fd: &RawFd| getsockname::<SockaddrIn>(*fd).map(Into::into) == Ok(address);
    let found = open.iter().copied().filter(is_at_address).find_map(|fd| {
        // SAFETY: the socket is libpmix's, which keeps it open.
        let socket = unsafe { BorrowedFd::borrow_raw(fd) };
        (getsockopt(&socket, AcceptConn) == Ok(true)).then_some(socket)
    });
    let found = found.ok_or(io::ErrorKind::NotFound)?;
    let (fd, old) = (found.as_raw_fd(), found.try_clone_to_owned()?);
    let new = UnixListener::bind(path)?;
    new.set_nonblocking(true)?;
    let mut probe = UnixStream::connect(path)?;
    probe.shutdown(Shutdown::Write)?;

    // libpmix 5 registers it in libevent's form. An epoll set holds the socket and not its number.
    let shift = if cfg!(target_endian = "big") { 32 } else { 0 };
    let mut event = libc::epoll_event {
        events: libc::EPOLLIN as u32,
        u64: (fd as u64) << shift,
    };
    // SAFETY: `fd` stays open throughout, as libpmix expects, and `event` is only read. Removing
    // a watch does nothing to a descriptor that is not an epoll set with that watch.
    unsafe {
        let epoll = open
            .iter()
            .find(|&&set| libc::epoll_ctl(set, libc::EPOLL_CTL_DEL, fd, &mut event) == 0);
        Errno::result(libc::dup3(new.as_raw_fd(), fd, libc::O_CLOEXEC))?;
        if let Some(&set) = epoll {
            Errno::result(libc::epoll_ctl(set, libc::EPOLL_CTL_ADD, fd, &mut event))?;
        }
        // This closes the port. It also wakes libpmix 4 from `select`, to find the probe waiting.
        Errno::result(libc::shutdown(old.as_raw_fd(), libc::SHUT_RD))?;
    }

    // libpmix closes the probe, which proves that it has moved.
    probe.set_read_timeout(Some(PROBE_TIMEOUT))?;
    probe.read_to_end(&mut Vec::new()).map(|_| fd)
}
