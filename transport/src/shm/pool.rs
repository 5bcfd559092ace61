//! The chunks through which longer messages pass.
//!
//! A chunk that a peer has read is in that peer's cache, and to write it again each line must come
//! back first. So a rank whose peer tends to reply lends it the chunks, and the reply comes in those.
//! Each line then crosses between the cores once for each message, and not twice.

use super::mailbox::{CHUNK, CHUNKS, View};

/// A set of a pool's chunks, with a bit for each.
pub(super) type Chunks = u128;
const _: () = assert!(CHUNKS == Chunks::BITS as usize);

/// Only the lower half of a pool is ever lent, so that no send waits for a loan to end.
pub(super) const LENDABLE: Chunks = u64::MAX as Chunks;
/// The most chunks that are on their way to one peer, so that a stalled one leaves some to the
/// others.
pub(super) const IN_FLIGHT: usize = CHUNKS * 3 / 4;

/// Chunks that lie side by side.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Run {
    pub(super) first: usize,
    pub(super) count: usize,
}

impl Run {
    /// The chunks from `first` on that hold `len` bytes. None if there are no such chunks.
    #[inline]
    pub(super) fn holding(first: usize, len: usize) -> Option<Run> {
        let count = len.div_ceil(CHUNK);
        (count > 0 && first + count <= CHUNKS).then_some(Run { first, count })
    }

    /// Takes up to `most` of a set's lowest chunks. A message then mostly lies in one piece, along
    /// which the receiver's processor fetches ahead.
    #[inline]
    pub(super) fn take(set: &mut Chunks, most: usize) -> Option<Run> {
        let first = set.trailing_zeros();
        let count = most.min(set.checked_shr(first)?.trailing_ones() as usize);
        let run = Run {
            first: first as usize,
            count,
        };
        *set &= !run.chunks();
        Some(run)
    }

    #[inline]
    pub(super) fn chunks(self) -> Chunks {
        Chunks::MAX >> (CHUNKS - self.count) << self.first
    }
}

/// The chunks in this rank's own mailbox.
pub(super) struct Pool {
    pub(super) free: Chunks,
    start: *mut u8,
}

/// The chunks that this rank and one peer have of each other.
#[derive(Default)]
pub(super) struct Loans {
    pub(super) lent: Chunks,
    pub(super) borrowed: Chunks,
    /// Whether the peer has sent a long frame since our last.
    pub(super) has_replied: bool,
    /// Whether we have sent it one since the last tick, and so have a use for what we have borrowed.
    pub(super) is_active: bool,
}

impl Loans {
    /// Notes that we have begun a long frame to the peer.
    #[inline]
    pub(super) fn count_send(&mut self) {
        (self.is_active, self.has_replied) = (true, false);
    }
}

impl Pool {
    /// The view must outlive the use of the pool's chunks.
    pub(super) fn new(own: &View) -> Self {
        Pool {
            free: Chunks::MAX,
            start: own.chunk(0),
        }
    }

    #[inline]
    pub(super) fn bytes(&self, run: Run) -> *mut u8 {
        self.start.wrapping_add(run.first * CHUNK)
    }

    /// Frees those of `chunks` that the peer has.
    #[inline]
    pub(super) fn take_back(&mut self, chunks: Chunks, loans: &mut Loans) {
        self.free |= chunks & loans.lent;
        loans.lent &= !chunks;
    }
}

#[cfg(test)]
#[test]
fn runs_are_taken_from_below_and_end_at_gaps() {
    let mut set = 0b1_1111_0110 | 1 << 127;
    let runs: Vec<_> = std::iter::from_fn(|| Run::take(&mut set, 4))
        .map(|run| (run.first, run.count))
        .collect();
    assert_eq!((runs, set), (vec![(1, 2), (4, 4), (8, 1), (127, 1)], 0));
    assert_eq!(
        Run::holding(126, CHUNK + 1).map(Run::chunks),
        Some(3 << 126)
    );
    assert_eq!(Run::holding(127, CHUNK + 1).or(Run::holding(0, 0)), None);
}
