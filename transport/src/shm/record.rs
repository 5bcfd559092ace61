//! How a frame lies in a ring. It is cut into records, and the first holds its header. A record's
//! payload follows in the ring if the frame is short, and else lies in chunks of a
//! [pool](super::pool).

use super::mailbox::LINE;
use crate::protocol::frame::Header;

/// The bytes of the stamp with which a record begins.
pub(super) const STAMP: usize = 8;
/// Payloads up to this size travel in the ring itself.
pub(super) const INLINE: usize = 1024;

// The lower half of a stamp holds the size of the record's payload, these flags, and its first chunk.
pub(super) const SIZE_MASK: u32 = (1 << 17) - 1;
pub(super) const FIRST: u32 = 1 << 17;
/// The first record of a longer frame is one line, with the class and the tuner's choice at `PLAN`.
pub(super) const BULK: u32 = 1 << 18;
pub(super) const POOLED: u32 = 1 << 19;
/// The receiver may keep the chunks for its reply.
pub(super) const LENT: u32 = 1 << 20;
/// The chunks are ones that the receiver has lent.
pub(super) const RETURNED: u32 = 1 << 21;
pub(super) const CHUNK_SHIFT: u32 = 24;

pub(super) const PLAN: usize = STAMP + Header::LONG;
const _: () = assert!(PLAN + 2 <= LINE);
