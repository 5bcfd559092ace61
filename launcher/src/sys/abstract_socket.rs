//! Sockets at which one user's processes on this host find each other.
//!
//! Their names are abstract, so they vanish with their owner however it ends. Anyone may bind or
//! call such a name, and so each end checks who the other is.

use std::collections::HashSet;
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::PathBuf;
use std::time::Instant;
use std::{fs, io};

use itertools::Itertools;
use nix::errno::Errno;
use nix::sys::socket::{
    AddressFamily, MsgFlags, SockFlag, SockType, UnixAddr, getsockopt, send, socket,
    sockopt::PeerCredentials,
};
use nix::unistd::geteuid;

use super::entries;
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
    let names = sockets(kind)?.into_iter().map(|(name, _)| name);
    Ok(names.sorted().dedup().collect())
}

/// Whether this user's processes hold the sockets of this name. It is slow, and meant for a listener
/// whose queue is full, since no [`call`] can tell whose that is.
pub(crate) fn is_held_by_this_user(kind: &str, name: &str) -> bool {
    let sockets = sockets(kind).unwrap_or_default().into_iter();
    // A call that is still in the queue has no inode.
    let named = sockets.filter(|(other, inode)| other == name && *inode != 0);
    let mut missing: HashSet<_> = named.map(|(_, inode)| inode).collect();
    let descriptors = entries("/proc").flat_map(|process| entries(process.path().join("fd")));
    // Only sockets are looked at, since another file may be on a server that does not answer.
    let is_socket = |path: &PathBuf| {
        let target = path.read_link();
        target.is_ok_and(|it| it.as_os_str().as_encoded_bytes().starts_with(b"socket:"))
    };
    let paths = descriptors.map(|it| it.path()).filter(is_socket);
    let mut own = (paths.flat_map(fs::metadata)).filter(|it| it.uid() == geteuid().as_raw());
    // All must be found, since a name with a newline in it can add any line to the kernel's list.
    own.any(|socket| missing.remove(&socket.ino()) && missing.is_empty())
}

/// The name and the inode of each socket of this kind.
fn sockets(kind: &str) -> io::Result<Vec<(String, u64)>> {
    let (table, start) = (fs::read("/proc/net/unix")?, format!(" @{}", prefix(kind)));
    let parse = |line: &str| {
        let (fields, name) = line.split_once(&start)?;
        Some((name.to_owned(), fields.rsplit(' ').next()?.parse().ok()?))
    };
    let table = String::from_utf8_lossy(&table);
    Ok(table.lines().filter_map(parse).collect())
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
