//! Sockets at which one user's processes on this host find each other.
//!
//! Their names are abstract, so they vanish with their owner however it ends. Anyone may bind or
//! call such a name, and so each end checks who the other is.

use std::io;
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Instant;

use itertools::Itertools;
use nix::errno::Errno;
use nix::sys::socket::{
    AddressFamily, MsgFlags, SockFlag, SockType, UnixAddr, getsockopt, send, socket,
    sockopt::PeerCredentials,
};
use nix::unistd::geteuid;

use super::poll::await_writable;

fn prefix(kind: &str) -> String {
    format!("prun/{}/{kind}/", geteuid())
}

/// A non-blocking listener. `name` has no white space, and should have a random part, since another
/// user could take a name that is known beforehand.
pub(crate) fn listen(kind: &str, name: &str) -> io::Result<UnixListener> {
    let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(prefix(kind) + name)?)?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

/// The next caller that is this user. Others are hung up on, but only so many at a time that a
/// flood of them cannot hold this thread.
pub(crate) fn accept(listener: &UnixListener) -> Option<UnixStream> {
    let callers = listener.incoming().take(32);
    callers.map_while(Result::ok).find(is_this_user)
}

/// A non-blocking connection to a listener of this user.
pub(crate) fn call(kind: &str, name: &str) -> io::Result<UnixStream> {
    // A blocking call would wait for ever at a listener that takes none.
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let fd = socket(AddressFamily::Unix, SockType::Stream, flags, None)?;
    let address = UnixAddr::new_abstract((prefix(kind) + name).as_bytes())?;
    nix::sys::socket::connect(fd.as_raw_fd(), &address)?;
    Some(UnixStream::from(fd))
        .filter(is_this_user)
        .ok_or_else(|| io::ErrorKind::PermissionDenied.into())
}

/// The names of this kind, in order. Only a [`call`] shows that one is really this user's.
pub(crate) fn names(kind: &str) -> io::Result<Vec<String>> {
    let table = std::fs::read("/proc/net/unix")?;
    let (table, start) = (
        String::from_utf8_lossy(&table),
        format!(" @{}", prefix(kind)),
    );
    let name = |line: &str| Some(line.split_once(&start)?.1.to_owned());
    Ok(table.lines().filter_map(name).sorted().dedup().collect())
}

fn is_this_user(stream: &UnixStream) -> bool {
    getsockopt(stream, PeerCredentials).is_ok_and(|peer| peer.uid() == geteuid().as_raw())
}

/// Writes to a non-blocking socket, without the SIGPIPE that the host process may not expect.
pub(crate) fn send_all(stream: &UnixStream, mut bytes: &[u8], deadline: Instant) -> io::Result<()> {
    while !bytes.is_empty() {
        match send(stream.as_raw_fd(), bytes, MsgFlags::MSG_NOSIGNAL) {
            Err(Errno::EINTR | Errno::EAGAIN) if await_writable(stream, Some(deadline)) => {}
            count => bytes = &bytes[count?..],
        }
    }
    Ok(())
}
