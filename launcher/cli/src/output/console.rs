//! prun's own stdout and stderr, whatever they are: closed, full, stalled or non-blocking.

use super::lines::{Author, Lines};
use super::patient::Patient;
use crate::error::{Error, Result};
use nix::sys::stat::fstat;
use prun::Stream;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};

/// Small pieces are gathered up to this size while more are waiting.
const BATCH: usize = 64 << 10;

/// One of the two descriptors, unbuffered.
pub(crate) struct Raw(pub(crate) Stream);

impl Raw {
    fn with<T>(&self, act: impl FnOnce(BorrowedFd<'_>) -> T) -> T {
        match self.0 {
            Stream::Stdout => act(io::stdout().as_fd()),
            Stream::Stderr => act(io::stderr().as_fd()),
        }
    }

    pub(crate) fn print(&mut self, text: impl AsRef<[u8]>) -> Result<()> {
        let name = if self.0 == Stream::Stdout {
            "stdout"
        } else {
            "stderr"
        };
        self.write_all(text.as_ref())
            .map_err(|error| Error::writing(name, &error))
    }
}

impl Write for Raw {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.with(|fd| Patient(fd).write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Both descriptors, with the order of writes kept between them.
pub(super) struct Console {
    /// Both lead to one terminal, pipe or file, and so share their lines.
    joined: bool,
    lines: [Lines; 2],
    /// After one failed write a descriptor takes nothing more.
    broken: [bool; 2],
    pending: Vec<u8>,
    pending_for: Stream,
}

impl Console {
    pub(super) fn new() -> Self {
        let identity =
            |stream| Raw(stream).with(|fd| fstat(fd).map(|stat| (stat.st_dev, stat.st_ino)));
        Self {
            joined: identity(Stream::Stdout).is_ok_and(|out| Ok(out) == identity(Stream::Stderr)),
            lines: Default::default(),
            broken: [false; 2],
            pending: Vec::new(),
            pending_for: Stream::Stdout,
        }
    }

    fn place(&self, stream: Stream) -> usize {
        usize::from(stream == Stream::Stderr && !self.joined)
    }

    pub(super) fn output(&mut self, author: Author, tag: &[u8], bytes: &[u8]) -> Result<()> {
        let turned = self.turn_to(author.1);
        let lines = &mut self.lines[self.place(author.1)];
        if !tag.is_empty() {
            lines.tag(author, tag, bytes, &mut self.pending);
        } else {
            lines.pass(author, bytes);
            if bytes.len() >= BATCH / 4 {
                return turned.and(self.flush()).and(self.send(bytes));
            }
            self.pending.extend_from_slice(bytes);
        }
        turned.and(if self.pending.len() >= BATCH {
            self.flush()
        } else {
            Ok(())
        })
    }

    /// Writes prun's own text to stderr, from the start of a line.
    pub(super) fn say(&mut self, text: &str) -> Result<()> {
        let turned = self.turn_to(Stream::Stderr);
        self.lines[self.place(Stream::Stderr)].close(&mut self.pending);
        self.pending.extend_from_slice(text.as_bytes());
        turned.and(self.flush())
    }

    pub(super) fn flush(&mut self) -> Result<()> {
        let mut pending = std::mem::take(&mut self.pending);
        let sent = self.send(&pending);
        pending.clear();
        self.pending = pending;
        sent
    }

    fn turn_to(&mut self, stream: Stream) -> Result<()> {
        let flushed = if stream == self.pending_for {
            Ok(())
        } else {
            self.flush()
        };
        self.pending_for = stream;
        flushed
    }

    fn send(&mut self, bytes: &[u8]) -> Result<()> {
        let broken = &mut self.broken[self.place(self.pending_for)];
        if *broken {
            return Ok(());
        }
        Raw(self.pending_for)
            .print(bytes)
            .inspect_err(|_| *broken = true)
    }
}
