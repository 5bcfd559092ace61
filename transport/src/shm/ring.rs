//! A ring of cache lines with one producer and one consumer, and no read-modify-write.
//!
//! A record is one or more lines that do not wrap. Its first word is a stamp, which holds its
//! position in the endless stream of lines, so the consumer polls the very line that brings the
//! data. Old payload could look like a stamp: the producer remembers which lines begin with payload,
//! and clears such a line before it publishes the record that ends in head of it.

use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};

/// The most lines in a ring.
pub(super) const MAX_LINES: usize = 1024;

/// The words that both ends share: real shared memory, or the model checker's.
pub(super) trait RingWords {
    fn load_stamp(&self, line: usize, order: Ordering) -> u64;
    fn store_stamp(&self, line: usize, stamp: u64, order: Ordering);
    fn load_tail(&self, order: Ordering) -> u64;
    fn store_tail(&self, tail: u64, order: Ordering);
}

/// The upper half of the stamp at `position`; never 0, which is what a cleared line holds.
#[inline]
fn mark(position: u64) -> u32 {
    position as u32 | 1 << 31
}

#[derive(Clone, Copy)]
struct Cursor {
    position: u64,
    line: usize,
    lines: usize,
}

impl Cursor {
    fn new(lines: usize) -> Self {
        assert!((4..=MAX_LINES).contains(&lines));
        Cursor {
            position: 0,
            line: 0,
            lines,
        }
    }

    #[inline]
    fn advance(&mut self, count: usize) {
        self.position += count as u64;
        self.line += count;
        if self.line >= self.lines {
            self.line = 0;
        }
    }
}

pub(super) struct Producer {
    head: Cursor,
    /// The consumer's position, as last seen.
    tail: u64,
    /// A bit for each line that begins with payload.
    dirty: [u64; MAX_LINES / 64],
}

impl Producer {
    pub(super) fn new(lines: usize) -> Self {
        Producer {
            head: Cursor::new(lines),
            tail: 0,
            dirty: [0; MAX_LINES / 64],
        }
    }

    /// Where the next record begins.
    #[inline]
    pub(super) fn line(&self) -> usize {
        self.head.line
    }

    pub(super) fn position(&self) -> u64 {
        self.head.position
    }

    /// The most lines that the next record may have. The bound of a quarter lets the consumer
    /// return lines in batches of a quarter without ever leaving the producer stuck.
    #[inline]
    pub(super) fn longest(&self) -> usize {
        (self.head.lines - self.head.line).min(self.head.lines / 4 + 1)
    }

    /// How many lines from here on are known to be free, up to the end of the ring.
    #[inline]
    pub(super) fn known_room(&self) -> usize {
        let in_use = (self.head.position - self.tail) as usize;
        self.head.lines.saturating_sub(in_use.max(self.head.line))
    }

    /// Reads how far the consumer has come.
    pub(super) fn refresh(&mut self, words: &impl RingWords) -> u64 {
        // Pairs with the store in `Consumer::return_lines`: its reads are over before we write.
        self.tail = words.load_tail(Acquire).min(self.head.position);
        self.tail
    }

    /// Whether `count` lines may be written now, in records of at most `longest` lines.
    #[inline]
    pub(super) fn has_room(&mut self, words: &impl RingWords, count: usize) -> bool {
        // One line more, since `publish` may clear the line behind the record.
        let needed = (self.head.position + count as u64 + 1).saturating_sub(self.head.lines as u64);
        needed <= self.tail || needed <= self.refresh(words)
    }

    /// Makes the record visible, with `info` in the lower half of its stamp.
    #[inline(always)]
    pub(super) fn publish(&mut self, words: &impl RingWords, count: usize, info: u32) {
        let Cursor { position, line, .. } = self.head;
        let (mut from, to) = (line + 1, line + count);
        while from < to {
            let bits = (to - from).min(64 - from % 64);
            self.dirty[from / 64] |= u64::MAX >> (64 - bits) << (from % 64);
            from += bits;
        }
        self.head.advance(count);
        let (next, bit) = (self.head.line, 1 << (self.head.line % 64));
        if self.dirty[next / 64] & bit != 0 {
            self.dirty[next / 64] &= !bit;
            words.store_stamp(next, 0, Relaxed);
        }
        // Pairs with the load in `Consumer::peek`.
        words.store_stamp(
            line,
            u64::from(mark(position)) << 32 | u64::from(info),
            Release,
        );
    }
}

pub(super) struct Consumer {
    tail: Cursor,
    /// The position that the producer has been told.
    returned: u64,
}

impl Consumer {
    pub(super) fn new(lines: usize) -> Self {
        Consumer {
            tail: Cursor::new(lines),
            returned: 0,
        }
    }

    #[inline]
    pub(super) fn line(&self) -> usize {
        self.tail.line
    }

    pub(super) fn position(&self) -> u64 {
        self.tail.position
    }

    /// The lines between the next record and the end of the ring.
    #[inline]
    pub(super) fn lines_left(&self) -> usize {
        self.tail.lines - self.tail.line
    }

    /// The `info` of the next record, if it is there.
    #[inline]
    pub(super) fn peek(&self, words: &impl RingWords) -> Option<u32> {
        let stamp = words.load_stamp(self.tail.line, Acquire);
        ((stamp >> 32) as u32 == mark(self.tail.position)).then_some(stamp as u32)
    }

    /// Steps over a record. Returns whether lines went back to the producer, which they do in
    /// batches unless it is `urgent`.
    #[inline]
    pub(super) fn release(&mut self, words: &impl RingWords, count: usize, urgent: bool) -> bool {
        self.tail.advance(count);
        let due = urgent || self.tail.position - self.returned >= (self.tail.lines / 4) as u64;
        if due {
            self.return_lines(words);
        }
        due
    }

    #[inline]
    fn return_lines(&mut self, words: &impl RingWords) {
        self.returned = self.tail.position;
        words.store_tail(self.returned, Release);
    }
}

#[cfg(test)]
mod model;
