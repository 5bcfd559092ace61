//! A non-blocking, two-way stream of frames to a parent or a child.

use std::collections::VecDeque;
use std::fs::File;
use std::io::ErrorKind::{InvalidData, UnexpectedEof};
use std::io::{self, IoSlice, Read, Write};
use std::net::TcpStream;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Instant;

use nix::sys::socket::{Shutdown, shutdown};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::frame::{self, Decoder, FrameError};
use crate::sys;
use crate::sys::poll::{Wait, await_readable};

/// The size of the buffer that callers lend to [`Link::read`].
pub(crate) const READ_SIZE: usize = 256 << 10;

/// Bytes that several links may have queued at once.
pub(crate) type Shared = Arc<Vec<u8>>;

/// One end of a link. SIGPIPE must be blocked in the thread that uses it.
#[derive(Debug)]
pub(crate) struct Link {
    reader: File,
    /// This is set only where the two directions are separate pipes.
    writer: Option<File>,
    is_tcp: bool,
    decoder: Decoder,
    queue: VecDeque<Shared>,
    /// How much of the queue's first entry has been written.
    written: usize,
    /// Why a write failed, which is not said twice.
    broken: Option<io::Error>,
}

impl AsFd for Link {
    /// The end that is read.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.reader.as_fd()
    }
}

impl Link {
    pub(crate) fn new(reader: OwnedFd, writer: Option<OwnedFd>) -> io::Result<Self> {
        for fd in writer.iter().chain([&reader]) {
            sys::set_nonblocking(fd)?;
        }
        Ok(Self {
            reader: reader.into(),
            writer: writer.map(File::from),
            is_tcp: false,
            decoder: Decoder::default(),
            queue: VecDeque::new(),
            written: 0,
            broken: None,
        })
    }

    pub(crate) fn over_tcp(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        sys::make_tcp_persistent(&stream);
        Ok(Self {
            is_tcp: true,
            ..Self::new(stream.into(), None)?
        })
    }

    /// Whether this is TCP, and the other end's kernel has acknowledged what was sent in time. That
    /// holds for a process that is suspended, and not for a host that is gone.
    pub(crate) fn is_acknowledged(&self) -> bool {
        sys::tcp_acknowledged(&self.reader)
    }

    pub(crate) fn send(&mut self, message: &impl Serialize) {
        self.send_bytes(Arc::new(frame::encode(message)));
    }

    pub(crate) fn send_bytes(&mut self, bytes: Shared) {
        if !bytes.is_empty() {
            self.queue.push_back(bytes);
        }
    }

    fn writer(&self) -> &File {
        self.writer.as_ref().unwrap_or(&self.reader)
    }

    pub(crate) fn has_backlog(&self) -> bool {
        !self.queue.is_empty()
    }

    /// Writes what the other end has room for. If it is gone, the reading side finds that out,
    /// after whatever it had still sent.
    pub(crate) fn flush(&mut self) {
        while self.has_backlog() {
            let mut slices: Vec<_> = self
                .queue
                .iter()
                .take(64)
                .map(|b| IoSlice::new(b))
                .collect();
            slices[0].advance(self.written);
            match self.writer().write_vectored(&slices) {
                Ok(count) => self.written += count,
                Err(error) if sys::is_transient(&error) => return,
                Err(error) => {
                    self.broken.get_or_insert(error);
                    self.queue.clear();
                    self.written = 0;
                }
            }
            while let Some(first) = self.queue.front()
                && first.len() <= self.written
            {
                self.written -= first.len();
                self.queue.pop_front();
            }
        }
    }

    /// Like [`flush`](Self::flush), and says whether the backlog has shrunk.
    pub(crate) fn flush_some(&mut self) -> bool {
        let before = (self.queue.len(), self.written);
        self.flush();
        (self.queue.len(), self.written) != before
    }

    /// Adds the link to a wait; `tag` comes back when it is worth a [`read`](Self::read) or a flush.
    pub(crate) fn watch<T: Copy>(&self, wait: &mut Wait<T>, tag: T) {
        wait.readable(&self.reader, tag);
        if self.has_backlog() {
            wait.writable(self.writer(), tag);
        }
    }

    /// Reads what has arrived, which may be nothing. The end of the stream is an error.
    pub(crate) fn read<'a>(&mut self, buffer: &'a mut [u8]) -> io::Result<&'a [u8]> {
        match self.reader.read(buffer) {
            Ok(0) => Err(self.broken.take().unwrap_or(UnexpectedEof.into())),
            Ok(count) => Ok(&buffer[..count]),
            Err(error) if sys::is_transient(&error) => Ok(&[]),
            Err(error) => Err(error),
        }
    }

    /// The messages that these bytes complete. Nothing follows an error.
    pub(crate) fn decode<M: DeserializeOwned>(
        &mut self,
        bytes: &[u8],
    ) -> Vec<Result<M, FrameError>> {
        self.decoder.feed(bytes)
    }

    /// Waits for the next messages, and gives none if the deadline comes first.
    pub(crate) fn receive<M: DeserializeOwned>(
        &mut self,
        buffer: &mut [u8],
        deadline: Option<Instant>,
    ) -> io::Result<Vec<M>> {
        while await_readable(&self.reader, deadline) {
            let bytes = self.read(buffer)?;
            let messages: Result<Vec<M>, _> = self.decode(bytes).into_iter().collect();
            let messages = messages.map_err(|error| io::Error::new(InvalidData, error))?;
            if !messages.is_empty() {
                return Ok(messages);
            }
        }
        Ok(Vec::new())
    }

    /// Whether the link can be closed with no loss of what was sent. If not, it is to be kept until
    /// the other end closes it.
    ///
    /// A closed TCP socket answers the next heartbeat with a reset, and drops all that it still
    /// holds. ssh and a pool's daemon stay until they have passed everything on.
    pub(crate) fn finish(&mut self) -> bool {
        if self.is_tcp && !self.has_backlog() {
            self.hang_up();
        }
        !self.is_tcp && !self.has_backlog()
    }

    /// Tells the other end of a socket that nothing more will come, and keeps reading.
    pub(crate) fn hang_up(&mut self) {
        self.queue.clear();
        self.written = 0;
        let _ = shutdown(self.reader.as_raw_fd(), Shutdown::Write);
    }
}

/// Regroups a stream of frames that is passed on unread, so that a frame may be added after any piece.
#[derive(Debug, Default)]
pub(crate) struct WholeFrames {
    held: Vec<u8>,
}

impl WholeFrames {
    /// The frames that these bytes complete, if any.
    pub(crate) fn push(&mut self, bytes: &[u8]) -> Option<Vec<u8>> {
        self.held.extend_from_slice(bytes);
        let mut end = 0;
        while let [_, a, b, c, d, ref rest @ ..] = self.held[end..]
            && let Some(later) = rest.get(u32::from_le_bytes([a, b, c, d]) as usize..)
        {
            end = self.held.len() - later.len();
        }
        (end > 0).then(|| {
            let rest = self.held.split_off(end);
            std::mem::replace(&mut self.held, rest)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_is_passed_on_in_whole_frames() {
        let frames = [
            frame::encode(&()),
            frame::encode(&vec![0xA7u8; 300]),
            frame::encode(&1),
        ];
        let ends = [
            frames[0].len(),
            frames[..2].concat().len(),
            frames.concat().len(),
        ];
        for size in [1, 2, 5, 1000] {
            let (mut whole, mut passed) = (WholeFrames::default(), Vec::new());
            for piece in frames.concat().chunks(size) {
                passed.extend(whole.push(piece).into_iter().flatten());
                assert!(passed.is_empty() || ends.contains(&passed.len()));
            }
            assert_eq!(passed, frames.concat());
        }
    }
}
