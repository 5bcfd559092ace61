//! Gives every run of a job the whole of an input that cannot be rewound, such as a pipe.
//!
//! What a run takes is kept in a temporary file. Of a pipe, prun takes no more than the run has
//! read, so the rest is still there for the next command of a script.

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, SpliceFFlags, fcntl, tee};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::thread::JoinHandle;

/// No more input than this is kept, since the temporary folder may be in memory.
const LIMIT: u64 = 1 << 30;
const BLOCK: usize = 64 << 10;

/// The input that runs have taken so far.
#[derive(Default)]
pub(crate) struct Spool {
    file: Option<File>,
    length: u64,
    /// The error that kept some of the input from being stored.
    pub(crate) error: Option<io::Error>,
}

/// The thread that feeds one run.
pub(crate) struct Replay {
    stop: PipeWriter,
    thread: JoinHandle<(Spool, io::Result<()>)>,
}

impl Replay {
    /// Starts the thread, and also returns the pipe that the run reads.
    pub(crate) fn start(mut spool: Spool) -> io::Result<(Self, OwnedFd)> {
        let ((reader, writer), (stopped, stop)) = (io::pipe()?, io::pipe()?);
        // With room for one buffer, the pipe is writable just when the run has read all of it.
        fcntl(&writer, FcntlArg::F_SETPIPE_SZ(1))?;
        fcntl(&writer, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        // While a reader is left here, a write raises no SIGPIPE.
        let kept = reader.try_clone()?;
        let thread = std::thread::Builder::new().spawn(move || {
            let outcome = spool.feed(writer, &stopped);
            drop(kept);
            (spool, outcome)
        })?;
        Ok((Self { stop, thread }, reader.into()))
    }

    /// Stops the thread. The result is an error if the input could not be read to its end.
    pub(crate) fn finish(self) -> (Spool, io::Result<()>) {
        drop(self.stop);
        let failed = |_| (Spool::default(), Err(io::Error::other("a thread failed")));
        self.thread.join().unwrap_or_else(failed)
    }
}

impl Spool {
    fn feed(&mut self, run: PipeWriter, stopped: &PipeReader) -> io::Result<()> {
        // The descriptor is copied, since the standard library's handle reads ahead.
        let mut input = File::from(io::stdin().as_fd().try_clone_to_owned()?);
        let (mut block, mut sent) = (vec![0; BLOCK], 0);
        while let Some(file) = self.file.as_ref().filter(|_| sent < self.length) {
            let count = file.read_at(&mut block, sent)?;
            if count == 0 || !send(&run, &block[..count], stopped)? {
                return Ok(());
            }
            sent += count as u64;
        }
        while await_ready(&run, PollFlags::POLLOUT, stopped)?
            && await_ready(&input, PollFlags::POLLIN, stopped)?
        {
            match tee(&input, &run, BLOCK, SpliceFFlags::SPLICE_F_NONBLOCK) {
                Ok(0) => break,
                Ok(shown) => {
                    await_ready(&run, PollFlags::POLLOUT, stopped)?;
                    let taken = &mut block[..shown.saturating_sub(unread(&run)?)];
                    input.read_exact(taken)?;
                    self.keep(taken);
                }
                Err(Errno::EAGAIN | Errno::EINTR) => {}
                // Only a pipe can be looked at without taking from it.
                Err(_) => {
                    let count = input.read(&mut block)?;
                    self.keep(&block[..count]);
                    if count == 0 || !send(&run, &block[..count], stopped)? {
                        break;
                    }
                }
            }
        }
        Ok(())
    }

    fn keep(&mut self, bytes: &[u8]) {
        if self.error.is_some() {
            return;
        }
        self.length += bytes.len() as u64;
        let file = match self.length > LIMIT {
            true => Err(io::Error::other(format!("it is over {} GiB", LIMIT >> 30))),
            false => self.file.take().map_or_else(tempfile::tempfile, Ok),
        };
        let written = file.and_then(|mut file| file.write_all(bytes).map(|()| file));
        (self.file, self.error) = match written {
            Ok(file) => (Some(file), None),
            Err(error) => (None, Some(error)),
        };
    }
}

/// Writes the bytes, and says whether all were written before the run was over.
fn send(mut run: &PipeWriter, mut bytes: &[u8], stopped: &PipeReader) -> io::Result<bool> {
    while !bytes.is_empty() && await_ready(run, PollFlags::POLLOUT, stopped)? {
        bytes = &bytes[run.write(bytes)?..];
    }
    Ok(bytes.is_empty())
}

/// Waits until the descriptor is ready, and says whether the run is still going.
fn await_ready(fd: impl AsFd, events: PollFlags, stopped: &PipeReader) -> io::Result<bool> {
    let mut fds = [
        PollFd::new(stopped.as_fd(), PollFlags::POLLIN),
        PollFd::new(fd.as_fd(), events),
    ];
    loop {
        match poll(&mut fds, PollTimeout::NONE) {
            Err(Errno::EINTR) => {}
            Err(errno) => return Err(errno.into()),
            Ok(_) => return Ok(fds[0].any() == Some(false)),
        }
    }
}

fn unread(pipe: &PipeWriter) -> io::Result<usize> {
    let mut count: libc::c_int = 0;
    // SAFETY: FIONREAD writes one int.
    Errno::result(unsafe { libc::ioctl(pipe.as_raw_fd(), libc::FIONREAD, &mut count) })?;
    Ok(count as usize)
}
