//! Unbuffered writes that wait for a slow reader, until a signal has ended the job.

use crate::error::{Error, Result};
use crate::signals;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use prun::Stream;
use std::io::{self, Write};
use std::os::fd::AsFd;

/// Blocks even on a non-blocking descriptor. A write that is abandoned fails as a broken pipe does.
pub(crate) struct BlockingWriter<F>(pub(crate) F);

impl<F: AsFd> Write for BlockingWriter<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let write = signals::PendingWrite::begin();
        loop {
            match nix::unistd::write(&self.0, bytes) {
                Err(Errno::EAGAIN | Errno::EINTR) if write.is_abandoned() => {
                    return Err(io::ErrorKind::BrokenPipe.into());
                }
                // Another process that shares the descriptor made it non-blocking.
                Err(Errno::EAGAIN) => {
                    let writable = PollFd::new(self.0.as_fd(), PollFlags::POLLOUT);
                    let _ = poll(&mut [writable], PollTimeout::NONE);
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

/// Writes to prun's own stdout or stderr.
pub(crate) fn print(stream: Stream, text: impl AsRef<[u8]>) -> Result<()> {
    let (name, written) = match stream {
        Stream::Stdout => (
            "stdout",
            BlockingWriter(io::stdout()).write_all(text.as_ref()),
        ),
        Stream::Stderr => (
            "stderr",
            BlockingWriter(io::stderr()).write_all(text.as_ref()),
        ),
    };
    written.map_err(|error| Error::writing(name, &error))
}
