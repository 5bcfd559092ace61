//! Lets a program write a job's standard input.
//!
//! The bytes go through a socket and not a pipe: a write to it can be told to raise no SIGPIPE, and
//! its end reaches the job even if this process has forked meanwhile.

use std::io::{self, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::socket::{self, MsgFlags};

use crate::sys::poll::await_writable;

/// The writing end of a job's standard input, from
/// [`Job::start_with_input`](crate::Job::start_with_input). Dropping it ends the input.
///
/// A write waits while the readers lag, and they in turn wait while their output is not taken. So
/// write from another thread than the one that takes events, or use
/// [`write_within`](Self::write_within). Once the job is over, writes fail with
/// [`BrokenPipe`](io::ErrorKind::BrokenPipe); they never raise SIGPIPE.
#[derive(Debug)]
pub struct InputWriter {
    socket: UnixStream,
    owner: super::Owner,
}

impl InputWriter {
    /// Makes a writer, and also gives the end that the job reads.
    pub(crate) fn new() -> io::Result<(Self, OwnedFd)> {
        let (socket, theirs) = UnixStream::pair()?;
        let owner = super::Owner::this_process();
        Ok((Self { socket, owner }, theirs.into()))
    }

    /// Like [`write`](Write::write), but waits no longer than `limit`, which may be zero, and then
    /// fails with [`WouldBlock`](io::ErrorKind::WouldBlock).
    pub fn write_within(&mut self, bytes: &[u8], limit: Duration) -> io::Result<usize> {
        let deadline = crate::sys::poll::after(Instant::now(), limit);
        let flags = MsgFlags::MSG_NOSIGNAL | MsgFlags::MSG_DONTWAIT;
        loop {
            match socket::send(self.socket.as_raw_fd(), bytes, flags) {
                Err(Errno::EAGAIN) if await_writable(&self.socket, Some(deadline)) => {}
                // That is how a socket says that its reader left bytes unread.
                Err(Errno::ECONNRESET) => return Err(Errno::EPIPE.into()),
                result => return Ok(result?),
            }
        }
    }
}

impl Write for InputWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_within(bytes, Duration::MAX)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// For an event loop: the descriptor is writable when a write would not wait.
impl AsFd for InputWriter {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for InputWriter {
    fn drop(&mut self) {
        if self.owner.is_this_process() {
            let _ = self.socket.shutdown(Shutdown::Write);
        }
    }
}

/// Makes writes fail when it is dropped, whoever else has inherited the end that the job reads.
pub(super) struct InputCloser(pub(super) std::sync::Arc<OwnedFd>);

impl Drop for InputCloser {
    fn drop(&mut self) {
        let _ = socket::shutdown(self.0.as_raw_fd(), socket::Shutdown::Both);
    }
}
