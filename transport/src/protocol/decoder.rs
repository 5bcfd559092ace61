//! Cuts a stream of bytes into frames, for lanes that keep no boundaries.

use super::frame::Header;
use super::{Landing, Protocol, Violation};
use crate::Rank;

pub(crate) struct Decoder {
    header: [u8; Header::LONG],
    filled: usize,
    landing: Option<Landing>,
}

impl Decoder {
    pub(crate) fn new() -> Self {
        Decoder {
            header: [0; Header::LONG],
            filled: 0,
            landing: None,
        }
    }

    pub(crate) fn is_between_frames(&self) -> bool {
        self.filled == 0 && self.landing.is_none()
    }

    /// Memory that the next bytes of the stream may be written to directly.
    pub(crate) fn window(&self) -> Option<*mut [u8]> {
        self.landing.as_ref().map(Landing::window)
    }

    /// `len` bytes have been written to the window.
    pub(crate) fn advance(&mut self, len: usize, protocol: &mut Protocol) {
        if let Some(landing) = &mut self.landing {
            landing.advance(len);
        }
        self.finish_if_whole(protocol);
    }

    fn finish_if_whole(&mut self, protocol: &mut Protocol) {
        if let Some(landing) = self.landing.take_if(|landing| landing.left() == 0) {
            protocol.finish(landing);
        }
    }

    pub(crate) fn feed(
        &mut self,
        from: Rank,
        mut bytes: &[u8],
        protocol: &mut Protocol,
    ) -> Result<(), Violation> {
        while let Some(&first) = bytes.first() {
            let taken;
            if let Some(landing) = &mut self.landing {
                taken = landing.left().min(bytes.len());
                // SAFETY: a shared slice is readable, and cannot be memory that is received into.
                unsafe { landing.fill(&bytes[..taken]) };
            } else {
                let size = Header::size_for(if self.filled == 0 {
                    first
                } else {
                    self.header[0]
                });
                taken = (size - self.filled).min(bytes.len());
                self.header[self.filled..][..taken].copy_from_slice(&bytes[..taken]);
                self.filled += taken;
                if self.filled == size {
                    self.filled = 0;
                    self.landing = Some(protocol.begin(from, &Header::from_bytes(&self.header))?);
                }
            }
            bytes = &bytes[taken..];
            self.finish_if_whole(protocol);
        }
        Ok(())
    }
}
