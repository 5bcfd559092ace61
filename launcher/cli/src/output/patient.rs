//! Writes that wait for a slow reader, until a signal has ended the job.

use crate::signals;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use std::io::{self, Write};
use std::os::fd::BorrowedFd;

/// A reader that is given up looks like one that has left.
pub(crate) struct Patient<'a>(pub(crate) BorrowedFd<'a>);

impl Write for Patient<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let watch = signals::Writing::begin();
        loop {
            match nix::unistd::write(self.0, bytes) {
                Err(Errno::EAGAIN | Errno::EINTR) if watch.is_given_up() => {
                    return Err(io::ErrorKind::BrokenPipe.into());
                }
                // Another process that shares the descriptor made it non-blocking.
                Err(Errno::EAGAIN) => {
                    let _ = poll(
                        &mut [PollFd::new(self.0, PollFlags::POLLOUT)],
                        PollTimeout::NONE,
                    );
                }
                Err(Errno::EINTR) => {}
                written => return Ok(written?),
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
