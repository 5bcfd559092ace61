//! Opens loopback ports that only this user can use.
//!
//! PMI has no secret and libpmix believes the uid that a client claims, so the kernel is asked who
//! owns the other end of each connection before a byte of it is read.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::os::fd::AsRawFd;

use mio::net::{TcpListener, TcpStream};
use mio::{Interest, Registry, Token};
use nix::sys::socket::{AddressFamily, SockFlag, SockProtocol, SockType, socket};

use crate::{Error, Host};

const CLOEXEC: SockFlag = SockFlag::SOCK_CLOEXEC;

/// The top bits of a poll token say whose it is, and the rest are that owner's.
#[derive(Clone, Copy)]
pub(crate) enum TokenKind {
    Waker,
    PmiPort,
    PmiClient,
    ProxyPort,
    ProxyLink,
}

impl TokenKind {
    const SHIFT: u32 = usize::BITS - 3;

    pub(crate) fn token(self, index: usize) -> Token {
        Token((self as usize) << Self::SHIFT | index)
    }

    pub(crate) fn of(token: Token) -> (Self, usize) {
        use TokenKind::*;
        let kind = [Waker, PmiPort, PmiClient, ProxyPort, ProxyLink][token.0 >> Self::SHIFT];
        (kind, token.0 & ((1 << Self::SHIFT) - 1))
    }
}

pub(crate) struct Port {
    listener: TcpListener,
    pub(crate) address: SocketAddr,
}

impl Port {
    pub(crate) fn open(registry: &Registry, token: Token) -> Result<Self, Error> {
        let open = || {
            let mut listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0).into())?;
            registry.register(&mut listener, token, Interest::READABLE)?;
            Ok(Self {
                address: listener.local_addr()?,
                listener,
            })
        };
        open().map_err(Error::io("listen on the loopback interface"))
    }

    /// Returns the next waiting connection of this user. Those of others are closed.
    pub(crate) fn accept(&self, host: &dyn Host) -> Option<TcpStream> {
        loop {
            let accepted = self.listener.accept();
            match accepted
                .and_then(|(stream, peer)| Ok((stream, is_this_user(peer, self.address)?)))
            {
                Ok((stream, true)) => {
                    let _ = stream.set_nodelay(true);
                    return Some(stream);
                }
                Ok((_, false)) => tracing::debug!("refused a connection that is not this user's"),
                Err(error) => match error.kind() {
                    ErrorKind::WouldBlock => return None,
                    ErrorKind::Interrupted | ErrorKind::ConnectionAborted => {}
                    _ => {
                        host.problem(connection_problem(&error));
                        return None;
                    }
                },
            }
        }
    }
}

/// Returns whether 127.0.0.1 is this host's only IPv4 address.
pub(crate) fn is_only_address() -> bool {
    let Ok(socket) = socket(AddressFamily::Inet, SockType::Datagram, CLOEXEC, None) else {
        return false;
    };
    // SAFETY: zeroes are a valid request, for which the kernel writes only the size of the list.
    unsafe {
        let mut list: libc::ifconf = std::mem::zeroed();
        libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFCONF as _, &mut list) == 0
            && list.ifc_len as usize <= size_of::<libc::ifreq>()
    }
}

pub(crate) fn connection_problem(error: &io::Error) -> String {
    let advice = match error.raw_os_error() {
        Some(libc::EMFILE) => "; raise the limit on open files (ulimit -n)",
        _ => "",
    };
    format!("cannot take a rank's wire-up connection: {error}{advice}")
}

/// Writes as much of `bytes` as the socket takes now, and says how much that was.
pub(crate) fn write_some(mut stream: impl Write, bytes: &[u8]) -> io::Result<usize> {
    let mut done = 0;
    while done < bytes.len() {
        match stream.write(&bytes[done..]) {
            Ok(count) => done += count,
            Err(error) if error.kind() == ErrorKind::WouldBlock => break,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(done)
}

/// Reads what has arrived, which may be nothing. Returns `None` once the peer has gone.
pub(crate) fn read_some(mut stream: impl Read, buffer: &mut [u8]) -> Option<&[u8]> {
    loop {
        match stream.read(buffer) {
            Ok(0) => return None,
            Ok(count) => return Some(&buffer[..count]),
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Some(&[]),
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(_) => return None,
        }
    }
}

/// Returns whether the peer is still there, without waiting for the poll set to tell.
pub(crate) fn is_open(stream: &TcpStream) -> bool {
    stream.peek(&mut [0]).map_or_else(
        |error| error.kind() == io::ErrorKind::WouldBlock,
        |count| count > 0,
    )
}

/// The kernel's record of one socket.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Owner {
    uid: u32,
    pub(crate) inode: u32,
}

/// Returns whether this user owns the socket at `from` that is connected to `to`.
pub(crate) fn is_this_user(from: SocketAddr, to: SocketAddr) -> io::Result<bool> {
    Ok(owner(from, to)?.is_some_and(|owner| owner.uid == nix::unistd::geteuid().as_raw()))
}

/// Returns who owns the socket at `from` that is connected to `to`. A closed socket has no owner: the
/// kernel lists it with uid 0 and without an inode.
pub(crate) fn owner(from: SocketAddr, to: SocketAddr) -> io::Result<Option<Owner>> {
    let (SocketAddr::V4(from), SocketAddr::V4(to)) = (from, to) else {
        return Ok(None);
    };
    // Kernels without the tcp_diag module answer as if there were no such socket.
    owner_by_sock_diag(from, to).or_else(|_| {
        let table = std::fs::read_to_string("/proc/net/tcp")?;
        Ok(owner_in_table(&table, from, to))
    })
}

fn owner_by_sock_diag(from: SocketAddrV4, to: SocketAddrV4) -> io::Result<Option<Owner>> {
    const SOCK_DIAG_BY_FAMILY: u16 = 20;
    const HEADER: usize = size_of::<libc::nlmsghdr>();
    // The request is an nlmsghdr and an inet_diag_req_v2, as in sock_diag(7).
    let mut request = [0u8; HEADER + 56];
    let (header, body) = request.split_at_mut(HEADER);
    header[..4].copy_from_slice(&((HEADER + body.len()) as u32).to_ne_bytes());
    header[4..6].copy_from_slice(&SOCK_DIAG_BY_FAMILY.to_ne_bytes());
    header[6..8].copy_from_slice(&(libc::NLM_F_REQUEST as u16).to_ne_bytes());
    body[0] = libc::AF_INET as u8;
    body[1] = libc::IPPROTO_TCP as u8;
    body[4..8].fill(0xff); // The socket may be in any state.
    body[8..10].copy_from_slice(&from.port().to_be_bytes());
    body[10..12].copy_from_slice(&to.port().to_be_bytes());
    body[12..16].copy_from_slice(&from.ip().octets());
    body[28..32].copy_from_slice(&to.ip().octets());
    body[48..56].fill(0xff); // It may have any cookie.

    let diag = SockProtocol::NetlinkSockDiag;
    let kernel = socket(AddressFamily::Netlink, SockType::Datagram, CLOEXEC, diag)?;
    let mut kernel = File::from(kernel);
    kernel.write_all(&request)?;
    let mut answer = [0u8; 512];
    if kernel.read(&mut answer)? < HEADER + 72 || answer[4..6] != SOCK_DIAG_BY_FAMILY.to_ne_bytes()
    {
        return Err(ErrorKind::NotFound.into());
    }
    // This is an inet_diag_msg. If the connection has gone, it may describe a listener.
    let body = &answer[HEADER..];
    let word = |at: usize| u32::from_ne_bytes([body[at], body[at + 1], body[at + 2], body[at + 3]]);
    let (uid, inode) = (word(64), word(68));
    Ok((inode != 0 && body[6..8] == to.port().to_be_bytes()).then_some(Owner { uid, inode }))
}

fn owner_in_table(table: &str, from: SocketAddrV4, to: SocketAddrV4) -> Option<Owner> {
    let name = |at: SocketAddrV4| {
        let ip = u32::from_ne_bytes(at.ip().octets());
        format!("{ip:08X}:{:04X}", at.port())
    };
    let (from, to) = (name(from), name(to));
    table.lines().find_map(|line| {
        let fields: Vec<_> = line.split_whitespace().collect();
        let &[_, local, remote, _, _, _, _, uid, _, inode] = fields.first_chunk()?;
        let (uid, inode) = (uid.parse().ok()?, inode.parse().ok()?);
        (local == from && remote == to && inode != 0).then_some(Owner { uid, inode })
    })
}

#[cfg(all(test, target_endian = "little"))]
mod tests {
    use super::*;

    #[test]
    fn the_table_names_the_owner_of_open_sockets_only() {
        let table = "\
            sl local_address rem_address st tx_queue rx_queue tr tm->when retrnsmt uid timeout inode
            0: 0100007F:0050 0100007F:0100 01 00000000:00000000 00:00000000 00000000 1000 0 71 1
            1: 0100007F:0100 0100007F:0050 01 00000000:00000000 00:00000000 00000000 2000 0 72 1
            2: 0100007F:0101 0100007F:0050 05 00000000:00000000 03:00001700 00000000 0 0 0 3";
        let at = |port| SocketAddrV4::new(Ipv4Addr::LOCALHOST, port);
        let owners = [0x100, 0x101, 0x102].map(|port| owner_in_table(table, at(port), at(0x50)));
        let (uid, inode) = (2000, 72);
        assert_eq!(owners, [Some(Owner { uid, inode }), None, None]);
    }
}
