//! Messages as bytes: a marker byte, the length in four bytes (little-endian), then postcard.

use serde::Serialize;
use serde::de::DeserializeOwned;

/// Text never starts with this byte, in ASCII or UTF-8, so stray output is noticed at once.
const MARKER: u8 = 0xA7;
const HEADER: usize = 5;
/// The largest message, which bounds the data of one fence.
pub(crate) const MAX_FRAME: usize = 1 << 30;

/// Why a stream of frames cannot be read further.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum FrameError {
    #[error("malformed data on the link: {0:?} where a message should start")]
    Stray(String),
    #[error("oversized message on the link: {0} bytes, where the limit is {MAX_FRAME}")]
    Oversized(usize),
    #[error("malformed message on the link")]
    Malformed,
}

/// One message's frame. The receiver refuses one above [`MAX_FRAME`].
pub(crate) fn encode(message: &impl Serialize) -> Vec<u8> {
    let header = vec![MARKER, 0, 0, 0, 0];
    let mut frame = postcard::to_extend(message, header).expect("messages have known lengths");
    let length = u32::try_from(frame.len() - HEADER).unwrap_or(u32::MAX);
    frame[1..HEADER].copy_from_slice(&length.to_le_bytes());
    frame
}

/// Cuts a stream into messages. It holds only bytes that have arrived, whatever a header claims.
#[derive(Debug, Default)]
pub(crate) struct Decoder {
    buffer: Vec<u8>,
    start: usize,
}

impl Decoder {
    pub(crate) fn push(&mut self, bytes: &[u8]) {
        if self.start > 0 {
            self.buffer.drain(..self.start);
            self.start = 0;
            // One large fence must not cost memory for the rest of the job.
            self.buffer.shrink_to(1 << 20);
        }
        self.buffer.extend_from_slice(bytes);
    }

    pub(crate) fn next<M: DeserializeOwned>(&mut self) -> Result<Option<M>, FrameError> {
        let bytes = &self.buffer[self.start..];
        if bytes.first().is_some_and(|&byte| byte != MARKER) {
            let sample = String::from_utf8_lossy(&bytes[..bytes.len().min(60)]);
            return Err(FrameError::Stray(sample.into_owned()));
        }
        let Some(([_, length @ ..], rest)) = bytes.split_first_chunk::<HEADER>() else {
            return Ok(None);
        };
        let length = u32::from_le_bytes(*length) as usize;
        if length > MAX_FRAME {
            return Err(FrameError::Oversized(length));
        }
        let Some(body) = rest.get(..length) else {
            return Ok(None);
        };
        self.start += HEADER + length;
        match postcard::take_from_bytes(body) {
            Ok((message, [])) => Ok(Some(message)),
            _ => Err(FrameError::Malformed),
        }
    }
}
