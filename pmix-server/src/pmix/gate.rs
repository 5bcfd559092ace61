//! Takes libpmix's own port away, so that only the relay reaches it.
//!
//! libpmix believes the uid that a client claims, stalls all clients while it waits for one
//! handshake, and can listen only on TCP. But it never asks what kind of socket it accepts from,
//! so its descriptor is replaced with a Unix socket in the job's private folder.

use std::fs::File;
use std::io::{self, Read};
use std::mem::ManuallyDrop;
use std::net::{Shutdown, SocketAddr, TcpListener};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Duration;

use libc::c_int;

const PATIENCE: Duration = Duration::from_secs(20);

/// It differs from the name of libpmix's own folder, which may be beside it.
const SOCKET: &str = "pmix.socket";

/// The Unix socket at which libpmix listens.
pub(super) struct Listener {
    /// libpmix's descriptor.
    fd: RawFd,
    path: PathBuf,
    /// The folder, where its own path is too long for a socket and `path` leads through this.
    _folder: Option<File>,
}

impl Listener {
    /// Makes the libpmix that listens at `address` listen in `folder` instead.
    pub(super) fn take_over(address: SocketAddr, folder: &Path) -> io::Result<Self> {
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

    pub(super) fn connect(&self) -> io::Result<UnixStream> {
        let stream = UnixStream::connect(&self.path)?;
        stream.set_nonblocking(true)?;
        Ok(stream)
    }

    /// Whether connections are waiting for libpmix to accept them.
    pub(super) fn has_backlog(&self) -> bool {
        let mut watch = libc::pollfd {
            fd: self.fd,
            events: libc::POLLIN,
            revents: 0,
        };
        // SAFETY: it writes only to `watch`, and takes a closed descriptor too.
        unsafe { libc::poll(&mut watch, 1, 0) > 0 }
    }
}

fn move_listener(address: SocketAddr, path: &Path) -> io::Result<RawFd> {
    let names =
        std::fs::read_dir("/proc/self/fd")?.filter_map(|entry| Some(entry.ok()?.file_name()));
    let open: Vec<RawFd> = names
        .filter_map(|name| name.to_str()?.parse().ok())
        .collect();
    let found = open.iter().filter(|&&fd| is_listening(fd)).find_map(|&fd| {
        // SAFETY: the descriptor is only asked for its address and copied, and never closed.
        let listener = ManuallyDrop::new(unsafe { TcpListener::from_raw_fd(fd) });
        (listener.local_addr().ok()? == address).then(|| (fd, listener.try_clone()))
    });
    let (fd, old) = found.ok_or(io::ErrorKind::NotFound)?;
    let old = old?;
    let new = UnixListener::bind(path)?;
    new.set_nonblocking(true)?;
    let mut probe = UnixStream::connect(path)?;
    probe.shutdown(Shutdown::Write)?;

    // libevent's form of a watch, in libpmix 5. An epoll set watches the socket and not its number.
    let data = if cfg!(target_endian = "big") {
        (fd as u64) << 32
    } else {
        fd as u64
    };
    let mut watch = libc::epoll_event {
        events: libc::EPOLLIN as u32,
        u64: data,
    };
    // SAFETY: `fd` stays open throughout, as libpmix expects, and `watch` is only read. Removing
    // a watch does nothing to a descriptor that is not an epoll set with that watch.
    unsafe {
        let watcher = open
            .iter()
            .find(|&&set| libc::epoll_ctl(set, libc::EPOLL_CTL_DEL, fd, &mut watch) == 0);
        checked(libc::dup3(new.as_raw_fd(), fd, libc::O_CLOEXEC))?;
        if let Some(&set) = watcher {
            checked(libc::epoll_ctl(set, libc::EPOLL_CTL_ADD, fd, &mut watch))?;
        }
        // This closes the port. It also wakes libpmix 4 from `select`, to find the probe waiting.
        checked(libc::shutdown(old.as_raw_fd(), libc::SHUT_RD))?;
    }

    // libpmix closes the probe, which proves that it has moved.
    probe.set_read_timeout(Some(PATIENCE))?;
    probe.read_to_end(&mut Vec::new()).map(|_| fd)
}

fn checked(result: c_int) -> io::Result<()> {
    if result < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(())
    }
}

fn is_listening(fd: RawFd) -> bool {
    let (mut listening, mut size): (c_int, _) = (0, size_of::<c_int>() as libc::socklen_t);
    // SAFETY: the kernel writes at most `size` bytes.
    unsafe {
        libc::getsockopt(
            fd,
            libc::SOL_SOCKET,
            libc::SO_ACCEPTCONN,
            (&raw mut listening).cast(),
            &mut size,
        )
    };
    listening != 0
}
