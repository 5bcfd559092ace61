//! Takes the calls of this user's PMIx tools, and describes the files by which they find it.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};

use nix::unistd::{getegid, geteuid, gethostname};

use crate::{loopback, pmix};

/// At most this many calls of other users are turned away at a time, so that a flood of them
/// cannot hold the caller's thread.
const MOST_REFUSALS: usize = 32;

/// A loopback port at which this user's tools can call. It needs no libpmix.
#[derive(Debug)]
pub struct ToolPort(TcpListener);

impl ToolPort {
    /// Listens on a free port, without blocking.
    pub fn open() -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        listener.set_nonblocking(true)?;
        Ok(Self(listener))
    }

    /// Returns the name and the text of each file by which tools find this port as that of the
    /// process `pid`. They search every folder below `$TMPDIR` that they can enter, so put the files
    /// in a private one.
    pub fn rendezvous_files(&self, pid: u32) -> io::Result<Vec<(String, String)>> {
        let (uri, version) = (pmix::uri(self.0.local_addr()?), pmix::OLDEST_VERSION);
        let text = format!("{uri}\n{version}\n{pid}\n{}:{}\n", geteuid(), getegid());
        let host = gethostname()?.to_string_lossy().replace('/', "");
        // libpmix drops the domain from the host's name, unless it is told to keep it.
        let short = host.split_once('.').map(|(short, _)| short);
        let file = |host| (format!("pmix.{host}.tool.{pid}"), text.clone());
        Ok(short.into_iter().chain([&*host]).map(file).collect())
    }

    /// Returns the next waiting connection of this user, if there is one. Those of other users are
    /// closed before a byte of them is read.
    pub fn accept(&self) -> io::Result<Option<TcpStream>> {
        for _ in 0..MOST_REFUSALS {
            match self.0.accept() {
                Ok((stream, peer)) if loopback::is_this_user(peer, self.0.local_addr()?)? => {
                    return Ok(Some(stream));
                }
                Ok(_) => {}
                Err(error) => match error.kind() {
                    ErrorKind::WouldBlock => break,
                    ErrorKind::Interrupted | ErrorKind::ConnectionAborted => {}
                    _ => return Err(error),
                },
            }
        }
        Ok(None)
    }
}

impl AsFd for ToolPort {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
