//! Writes the job's standard input to this node's readers, a block at a time.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;

use crate::sys;
use crate::wire::Proc;
use crate::wire::node_event::NodeEvent;

struct Reader {
    proc: Proc,
    pipe: File,
    written: usize,
}

#[derive(Default)]
pub(super) struct Inputs {
    readers: Vec<Reader>,
    /// The block that is not yet acknowledged. An empty one is the end of the input.
    block: Option<Vec<u8>>,
}

impl Inputs {
    /// Writes a rank's input to this descriptor.
    pub(super) fn add(&mut self, proc: Proc, ours: OwnedFd) -> io::Result<()> {
        sys::set_nonblocking(&ours)?;
        self.readers.push(Reader {
            proc,
            pipe: ours.into(),
            written: 0,
        });
        Ok(())
    }

    /// A rank has ended, so that the others need not wait for it.
    pub(super) fn close(&mut self, proc: Proc) {
        self.readers.retain(|reader| reader.proc != proc);
    }

    pub(super) fn feed(&mut self, block: Vec<u8>) {
        self.readers
            .iter_mut()
            .for_each(|reader| reader.written = 0);
        self.block = Some(block);
    }

    /// The pipes that were too full for the block.
    pub(super) fn full(&self) -> impl Iterator<Item = &File> {
        let length = self.block.as_ref().map_or(0, Vec::len);
        self.readers
            .iter()
            .filter(move |reader| reader.written < length)
            .map(|reader| &reader.pipe)
    }

    /// Writes what fits, and acknowledges the block once every reader has all of it.
    pub(super) fn advance(&mut self) -> Option<NodeEvent> {
        let block = self.block.as_ref()?;
        self.readers
            .retain_mut(|reader| match reader.pipe.write(&block[reader.written..]) {
                Ok(count) => {
                    reader.written += count;
                    !block.is_empty()
                }
                Err(error) => sys::is_transient(&error),
            });
        if self.full().next().is_some() {
            return None;
        }
        self.block = None;
        Some(NodeEvent::Taken {
            nodes: 1,
            more: !self.readers.is_empty(),
        })
    }
}
