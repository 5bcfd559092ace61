//! prun's own stdout and stderr, whatever they are: closed, full, stalled or non-blocking.

use super::blocking_writer::print;
use super::line_tags::{LineTagger, RankStream};
use crate::error::Result;
use nix::sys::stat::fstat;
use prun::Stream;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

/// Small pieces are gathered up to this size while more are waiting.
const BATCH: usize = 64 << 10;

/// Both descriptors, with the order of writes kept between them.
pub(super) struct Console {
    /// Both descriptors lead to one terminal, pipe or file, and so share their lines.
    joined: bool,
    lines: [LineTagger; 2],
    /// After one failed write a descriptor takes nothing more.
    broken: [bool; 2],
    pending: Vec<u8>,
    pending_for: Stream,
}

impl Console {
    pub(super) fn new() -> Self {
        let identity = |fd: BorrowedFd| fstat(fd).ok().map(|stat| (stat.st_dev, stat.st_ino));
        let stdout = identity(io::stdout().as_fd());
        Self {
            joined: stdout.is_some() && stdout == identity(io::stderr().as_fd()),
            lines: Default::default(),
            broken: [false; 2],
            pending: Vec::new(),
            pending_for: Stream::Stdout,
        }
    }

    fn index(&self, stream: Stream) -> usize {
        usize::from(stream == Stream::Stderr && !self.joined)
    }

    pub(super) fn output(&mut self, source: RankStream, tag: &[u8], bytes: &[u8]) -> Result<()> {
        let switched = self.switch_to(source.1);
        let lines = &mut self.lines[self.index(source.1)];
        if !tag.is_empty() {
            lines.tag(source, tag, bytes, &mut self.pending);
        } else {
            lines.pass(source, bytes);
            if bytes.len() >= BATCH / 4 {
                return switched.and(self.flush()).and(self.send(bytes));
            }
            self.pending.extend_from_slice(bytes);
        }
        match self.pending.len() >= BATCH {
            true => switched.and(self.flush()),
            false => switched,
        }
    }

    /// Writes prun's own text to stderr, from the start of a line.
    pub(super) fn say(&mut self, text: &str) -> Result<()> {
        let switched = self.switch_to(Stream::Stderr);
        self.lines[self.index(Stream::Stderr)].close(&mut self.pending);
        self.pending.extend_from_slice(text.as_bytes());
        switched.and(self.flush())
    }

    pub(super) fn flush(&mut self) -> Result<()> {
        let mut pending = std::mem::take(&mut self.pending);
        let sent = self.send(&pending);
        pending.clear();
        self.pending = pending;
        sent
    }

    fn switch_to(&mut self, stream: Stream) -> Result<()> {
        if stream == self.pending_for {
            return Ok(());
        }
        let flushed = self.flush();
        self.pending_for = stream;
        flushed
    }

    fn send(&mut self, bytes: &[u8]) -> Result<()> {
        let broken = &mut self.broken[self.index(self.pending_for)];
        if *broken {
            return Ok(());
        }
        print(self.pending_for, bytes).inspect_err(|_| *broken = true)
    }
}
