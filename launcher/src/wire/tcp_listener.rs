//! A TCP listener that lets through only callers who prove the job's secret.
//!
//! Nothing here waits for a caller, so unknown and silent callers delay nobody.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};

use super::link::Link;
use super::secret::{Proving, Secret, Side};
use crate::PortRange;
use crate::sys::{self, poll::Wait};

/// Beyond this many unproved callers, the one that has had longest is dropped.
const MOST_UNPROVED: usize = 512;

pub(crate) struct SecretListener {
    listener: TcpListener,
    secret: Secret,
    unproved: VecDeque<(TcpStream, Proving)>,
}

impl SecretListener {
    /// Listens on a free port of this address.
    pub(crate) fn open(ip: IpAddr, ports: &PortRange, secret: &Secret) -> io::Result<Self> {
        ports.open_first(|port| Self::open_at((ip, port).into(), secret))
    }

    pub(crate) fn open_at(address: SocketAddr, secret: &Secret) -> io::Result<Self> {
        let listener = TcpListener::bind(address)?;
        listener.set_nonblocking(true)?;
        nix::sys::socket::listen(&listener, nix::sys::socket::Backlog::MAXCONN)?;
        Ok(Self {
            listener,
            secret: secret.clone(),
            unproved: VecDeque::new(),
        })
    }

    pub(crate) fn address(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    pub(crate) fn watch<T: Copy>(&self, wait: &mut Wait<T>, tag: T) {
        wait.readable(&self.listener, tag);
        self.unproved
            .iter()
            .for_each(|(stream, _)| wait.readable(stream, tag));
    }

    /// Links to the callers that have now proved themselves.
    pub(crate) fn admit(&mut self) -> Vec<Link> {
        // The number is bounded, so that a flood cannot push out a caller before it is heard.
        for _ in 0..MOST_UNPROVED / 8 {
            let Ok((stream, _)) = self.listener.accept() else {
                break;
            };
            let proving = stream
                .local_addr()
                .and_then(|place| Proving::new(&self.secret, Side::Listener, place));
            if let (Ok(proving), Ok(())) = (proving, stream.set_nonblocking(true)) {
                self.unproved.push_back((stream, proving));
            }
        }
        let mut admitted = Vec::new();
        for (mut stream, mut proving) in std::mem::take(&mut self.unproved) {
            match read_proof(&mut stream, &mut proving) {
                Ok(()) if proving.wanted() == 0 => admitted.extend(Link::over_tcp(stream)),
                Err(error) if !sys::is_transient(&error) => {}
                _ => self.unproved.push_back((stream, proving)),
            }
        }
        self.unproved
            .drain(..self.unproved.len().saturating_sub(MOST_UNPROVED));
        admitted
    }
}

/// Reads no more than the proof, so that frames behind it stay in the socket.
fn read_proof(stream: &mut TcpStream, proving: &mut Proving) -> io::Result<()> {
    let mut buffer = vec![0; proving.wanted()];
    match stream.read(&mut buffer)? {
        0 => Err(io::ErrorKind::UnexpectedEof.into()),
        // A new socket has room for these few bytes.
        count => stream.write_all(&proving.feed(&mut &buffer[..count])?),
    }
}

/// Starts to call a listener. What the link reads goes to the exchange until that wants no more.
pub(crate) fn call(address: SocketAddr, secret: &Secret) -> io::Result<(Link, Proving)> {
    let mut link = Link::over_tcp(mio::net::TcpStream::connect(address)?.into())?;
    let proving = Proving::new(secret, Side::Caller, address)?;
    link.send_bytes(proving.opening().into());
    Ok((link, proving))
}

/// This host's address on the way to another host. No packet is sent.
pub(crate) fn address_towards(other: IpAddr) -> io::Result<IpAddr> {
    let any: IpAddr = match other {
        IpAddr::V4(_) => [0; 4].into(),
        IpAddr::V6(_) => [0u8; 16].into(),
    };
    let socket = std::net::UdpSocket::bind((any, 0))?;
    socket.connect((other, 9))?;
    Ok(socket.local_addr()?.ip())
}
