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

/// The size of the frame that starts these bytes, or that of a header until one is whole.
fn extent(bytes: &[u8]) -> Result<usize, FrameError> {
    match *bytes {
        [MARKER, a, b, c, d, ..] => match u32::from_le_bytes([a, b, c, d]) as usize {
            length @ 0..=MAX_FRAME => Ok(HEADER + length),
            length => Err(FrameError::Oversized(length)),
        },
        [] | [MARKER, ..] => Ok(HEADER),
        _ => {
            let sample = String::from_utf8_lossy(&bytes[..bytes.len().min(60)]);
            Err(FrameError::Stray(sample.into_owned()))
        }
    }
}

fn decode<M: DeserializeOwned>(frame: &[u8]) -> Result<M, FrameError> {
    match postcard::take_from_bytes(&frame[HEADER..]) {
        Ok((message, [])) => Ok(message),
        _ => Err(FrameError::Malformed),
    }
}

/// Cuts a stream into messages. It copies only a frame that comes in pieces, and holds only bytes
/// that have arrived, whatever a header claims.
#[derive(Debug, Default)]
pub(crate) struct Decoder {
    partial: Vec<u8>,
}

impl Decoder {
    /// The messages that these bytes complete. Nothing follows an error.
    pub(crate) fn feed<M: DeserializeOwned>(
        &mut self,
        mut bytes: &[u8],
    ) -> Vec<Result<M, FrameError>> {
        let mut messages = Vec::new();
        while !bytes.is_empty() && !matches!(messages.last(), Some(Err(_))) {
            messages.extend(self.take(&mut bytes).transpose());
        }
        messages
    }

    /// Takes bytes up to the end of a header or a frame.
    fn take<M: DeserializeOwned>(&mut self, bytes: &mut &[u8]) -> Result<Option<M>, FrameError> {
        if self.partial.is_empty()
            && let Some(frame) = bytes.split_off(..extent(bytes)?)
        {
            return decode(frame).map(Some);
        }
        let missing = extent(&self.partial)? - self.partial.len();
        let piece;
        (piece, *bytes) = bytes.split_at(missing.min(bytes.len()));
        self.partial.extend_from_slice(piece);
        if self.partial.len() < extent(&self.partial)? {
            return Ok(None);
        }
        let message = decode(&self.partial);
        self.partial.clear();
        // One large fence must not cost memory for the rest of the job.
        self.partial.shrink_to(1 << 20);
        message.map(Some)
    }
}
