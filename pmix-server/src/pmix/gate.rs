//! Closes libpmix's own port to everyone but the relay.
//!
//! libpmix believes the uid that a client claims, and stalls all clients while it waits for one
//! handshake. So its listening socket gets a filter that drops every packet not sent from one
//! source port. We hold that port with `SO_REUSEPORT`, which the kernel shares only within a uid,
//! and tell the relay's connections apart by their source addresses in 127.0.0.0/8.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use libc::{c_int, sock_filter, sockaddr, sockaddr_in, socklen_t};

use crate::loopback::socket;

const ADDRESS_SIZE: socklen_t = size_of::<sockaddr_in>() as socklen_t;

pub(super) struct Gate {
    libpmix: SocketAddr,
    /// Bound to the source port on every address, and never listening.
    _holder: OwnedFd,
    source_port: u16,
    connections: u32,
}

impl Gate {
    pub(super) fn close(libpmix: SocketAddr) -> io::Result<Self> {
        let holder = socket(libc::AF_INET, libc::SOCK_STREAM, 0)?;
        // Bound before it is shareable, so that it gets a port that nobody has.
        call(libc::bind, &holder, Ipv4Addr::UNSPECIFIED, 0)?;
        set_option(holder.as_raw_fd(), libc::SO_REUSEPORT, &1)?;
        let source_port = local_port(holder.as_raw_fd()).ok_or_else(io::Error::last_os_error)?;

        let step = |code: u32, jf, k| sock_filter {
            code: code as u16,
            jt: 0,
            jf,
            k,
        };
        let mut steps = [
            // A TCP socket's filter sees the TCP header, which begins with the source port.
            step(libc::BPF_LD | libc::BPF_H | libc::BPF_ABS, 0, 0),
            step(
                libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K,
                1,
                source_port.into(),
            ),
            step(libc::BPF_RET | libc::BPF_K, 0, u32::MAX),
            step(libc::BPF_RET | libc::BPF_K, 0, 0),
        ];
        let program = libc::sock_fprog {
            len: steps.len() as u16,
            filter: steps.as_mut_ptr(),
        };
        set_option(
            find_listener(libpmix.port())?,
            libc::SO_ATTACH_FILTER,
            &program,
        )?;
        Ok(Self {
            libpmix,
            _holder: holder,
            source_port,
            connections: 0,
        })
    }

    /// A non-blocking connection to libpmix.
    pub(super) fn connect(&mut self) -> io::Result<TcpStream> {
        let SocketAddr::V4(libpmix) = self.libpmix else {
            return Err(io::ErrorKind::Unsupported.into());
        };
        // From 127.0.0.1 to 127.255.255.254, and round again.
        self.connections = self.connections % 0x00ff_fffe + 1;
        let source = Ipv4Addr::from_bits(0x7f00_0000 + self.connections);
        let stream = socket(libc::AF_INET, libc::SOCK_STREAM, 0)?;
        set_option(stream.as_raw_fd(), libc::SO_REUSEPORT, &1)?;
        call(libc::bind, &stream, source, self.source_port)?;
        call(libc::connect, &stream, *libpmix.ip(), libpmix.port())?;
        let stream = TcpStream::from(stream);
        stream.set_nodelay(true)?;
        stream.set_nonblocking(true)?;
        Ok(stream)
    }
}

fn checked(result: c_int) -> io::Result<()> {
    if result == 0 {
        Ok(())
    } else {
        Err(io::Error::last_os_error())
    }
}

type AddressCall = unsafe extern "C" fn(c_int, *const sockaddr, socklen_t) -> c_int;

/// Calls `bind` or `connect`.
fn call(function: AddressCall, socket: &OwnedFd, ip: Ipv4Addr, port: u16) -> io::Result<()> {
    let address = sockaddr_in {
        sin_family: libc::AF_INET as libc::sa_family_t,
        sin_port: port.to_be(),
        sin_addr: libc::in_addr {
            s_addr: ip.to_bits().to_be(),
        },
        sin_zero: [0; 8],
    };
    loop {
        // SAFETY: both functions only read the address, which has the size given.
        match checked(unsafe {
            function(
                socket.as_raw_fd(),
                (&raw const address).cast(),
                ADDRESS_SIZE,
            )
        }) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            result => return result,
        }
    }
}

fn set_option<T>(fd: RawFd, option: c_int, value: &T) -> io::Result<()> {
    let size = size_of::<T>() as socklen_t;
    // SAFETY: the kernel reads `size` bytes of `value`, and checks any pointer in it.
    checked(unsafe {
        libc::setsockopt(
            fd,
            libc::SOL_SOCKET,
            option,
            std::ptr::from_ref(value).cast(),
            size,
        )
    })
}

fn local_port(fd: RawFd) -> Option<u16> {
    let mut size = ADDRESS_SIZE;
    // SAFETY: zeroes are a valid address, and the kernel writes at most `size` bytes over them.
    let address = unsafe {
        let mut address: sockaddr_in = std::mem::zeroed();
        checked(libc::getsockname(fd, (&raw mut address).cast(), &mut size)).ok()?;
        address
    };
    (c_int::from(address.sin_family) == libc::AF_INET).then_some(u16::from_be(address.sin_port))
}

fn is_listening(fd: RawFd) -> bool {
    let (mut listening, mut size): (c_int, _) = (0, size_of::<c_int>() as socklen_t);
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

/// libpmix does not hand out its listening socket, but it is one of this process's descriptors.
fn find_listener(port: u16) -> io::Result<RawFd> {
    // SAFETY: sysconf has no preconditions.
    let limit = unsafe { libc::sysconf(libc::_SC_OPEN_MAX) }.clamp(1024, 1 << 20) as RawFd;
    let found = (0..limit).find(|&fd| local_port(fd) == Some(port) && is_listening(fd));
    found.ok_or_else(|| io::ErrorKind::NotFound.into())
}
