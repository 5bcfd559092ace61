//! Reading frames from a peer's ring in our mailbox.

use std::ptr;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::{Duration, Instant};

use super::copy::{Method, copy_short};
use super::mailbox::{LINE, PeerMailbox, SLOT, Slot, lines_in};
use super::pool::{Chunks, LENDABLE, Loans, Pool, Run};
use super::record::*;
use super::ring::Consumer;
use super::tuner::{Choice, Class, Tuner};
use crate::protocol::buffer::copy;
use crate::protocol::frame::Header;
use crate::protocol::{Incoming, Protocol, Violation};
use crate::tag::{Envelope, Rank};

const DAMAGED: Violation = Violation("a damaged record");

/// A long frame that is being read.
struct Bulk {
    class: Class,
    method: Method,
    len: usize,
    /// When its header came, if it is a trial.
    began: Option<Instant>,
}

/// Where a record's payload lies in chunks, and which those are. None if the sender has no right
/// to name them.
#[inline(always)]
fn find_chunks(
    info: u32,
    neighbour: Option<&PeerMailbox>,
    pool: &Pool,
    loans: &Loans,
) -> Option<(*mut u8, Chunks)> {
    let run = Run::holding((info >> CHUNK_SHIFT) as usize, (info & SIZE_MASK) as usize)?;
    let chunks = run.chunks();
    let bytes = match info & (LENT | RETURNED) {
        RETURNED if chunks & !loans.lent == 0 => pool.bytes(run),
        LENT if chunks & !LENDABLE == 0 => neighbour?.view.chunk(run.first),
        0 => neighbour?.view.chunk(run.first),
        _ => return None,
    };
    Some((bytes, chunks))
}

/// The class and the tuner's choice in the first record of a long frame.
///
/// # Safety
/// `record` must be a line that is ours to read.
#[inline]
unsafe fn read_plan(record: *const u8) -> Option<(Class, Choice)> {
    // SAFETY: the plan lies within the line.
    let [class, choice] = unsafe { record.add(PLAN).cast::<[u8; 2]>().read() };
    Some((Class::from_index(class)?, Choice::decode(choice)))
}

/// A peer's ring in our mailbox.
pub(super) struct Inbound {
    pub(super) consumer: Consumer,
    pub(super) slot: Slot,
    incoming: Option<Incoming>,
    bulk: Option<Bulk>,
    /// Made for the peer's first long frame.
    tuner: Option<Box<Tuner>>,
}

impl Inbound {
    /// None if the sender has announced an impossible ring.
    pub(super) fn new(slot: Slot) -> Option<Self> {
        let lines = slot.control().lines.load(Relaxed) as usize;
        (4..=lines_in(SLOT)).contains(&lines).then(|| Inbound {
            consumer: Consumer::new(lines),
            slot,
            incoming: None,
            bulk: None,
            tuner: None,
        })
    }

    #[inline]
    pub(super) fn has_record(&self) -> bool {
        self.consumer.peek(&self.slot).is_some()
    }

    #[inline(always)]
    fn release(&mut self, neighbour: Option<&PeerMailbox>, lines: usize, urgent: bool) {
        if self.consumer.release(&self.slot, lines, urgent)
            && let Some(neighbour) = neighbour
        {
            // It may sleep for lack of room.
            neighbour.wake();
        }
    }

    /// Steps over a record whose chunks have been read, and keeps those that are ours from now on.
    #[inline(always)]
    fn release_pooled(
        &mut self,
        info: u32,
        chunks: Chunks,
        neighbour: Option<&PeerMailbox>,
        pool: &mut Pool,
        loans: &mut Loans,
    ) {
        if info & LENT != 0 {
            loans.borrowed |= chunks;
        } else if info & RETURNED != 0 {
            pool.take_back(chunks, loans);
        }
        self.release(neighbour, 1, info & (LENT | RETURNED) == 0);
    }

    /// Polls up to `spins` times, and takes the next record if it is a whole message that the
    /// caller `accepts` and that fits `buffer`.
    ///
    /// # Safety
    /// `buffer` must be writable.
    #[inline(always)]
    pub(super) unsafe fn take_whole(
        &mut self,
        neighbour: Option<&PeerMailbox>,
        pool: &mut Pool,
        loans: &mut Loans,
        accepts: impl Fn(Envelope) -> bool,
        buffer: *mut [u8],
        spins: u32,
    ) -> Option<(Envelope, usize)> {
        let record = self.slot.line(self.consumer.line());
        let info = (0..spins).find_map(|_| self.consumer.peek(&self.slot))?;
        let len = (info & SIZE_MASK) as usize;
        // SAFETY: the first line of a published record is ours to read.
        let [first, value, size] = unsafe { record.add(STAMP).cast::<[u64; 3]>().read() };
        let envelope = Header([first, value, size, 0, 0, 0]).as_eager()?;
        if size != len as u64 || self.incoming.is_some() || len > buffer.len() || !accepts(envelope)
        {
            return None;
        }
        let lines = (STAMP + Header::SHORT + len).div_ceil(LINE);
        if info & !SIZE_MASK == FIRST && lines <= self.consumer.lines_left() {
            // SAFETY: the record lies within the ring, and the buffer holds `len` bytes.
            unsafe { copy(record.add(STAMP + Header::SHORT), buffer.cast(), len) };
            self.release(neighbour, lines, false);
        } else {
            // SAFETY: the buffer holds `len` bytes.
            unsafe { self.take_pooled(info, neighbour, pool, loans, buffer.cast()) }?;
        }
        Some((envelope, len))
    }

    /// Takes a message that is one record with chunks. What is amiss is left to `read_record`.
    ///
    /// # Safety
    /// `info` must be that of the next record, and `to` writable for its payload.
    #[inline(never)]
    unsafe fn take_pooled(
        &mut self,
        info: u32,
        neighbour: Option<&PeerMailbox>,
        pool: &mut Pool,
        loans: &mut Loans,
        to: *mut u8,
    ) -> Option<()> {
        const FLAGS: u32 = FIRST | BULK | POOLED;
        if info & FLAGS != FLAGS {
            return None;
        }
        // SAFETY: the first line of a published record is ours to read.
        let (class, choice) = unsafe { read_plan(self.slot.line(self.consumer.line())) }?;
        let (payload, chunks) = find_chunks(info, neighbour, pool, loans)?;
        let len = (info & SIZE_MASK) as usize;
        // SAFETY: the chunks hold `len` bytes, and are ours until they are released.
        unsafe { choice.method.copy_out(payload, to, len) };
        self.release_pooled(info, chunks, neighbour, pool, loans);
        loans.has_replied = true;
        self.record_copy(class, choice.method, len, None);
        Some(())
    }

    #[inline]
    pub(super) fn tuner(&mut self) -> &mut Tuner {
        self.tuner.get_or_insert_default()
    }

    /// Tells the tuner of a copy, and the sender of the tuner's next choice.
    #[inline]
    pub(super) fn record_copy(
        &mut self,
        class: Class,
        method: Method,
        len: usize,
        took: Option<Duration>,
    ) {
        if !self.tuner().record(class, method, len, took) {
            return;
        }
        let choice = self.tuner().for_pool(class).encode();
        let shared = &self.slot.control().choices[class.index()];
        // A store would take the line from the sender, which reads it for every record.
        if shared.load(Relaxed) != choice {
            shared.store(choice, Relaxed);
        }
    }

    /// Gives the peer back the chunks that were kept for a reply.
    pub(super) fn give_back(&self, loans: &mut Loans) {
        let chunks = std::mem::take(&mut loans.borrowed) as u64;
        if chunks != 0 {
            // Pairs with the swap in `Outbound::reclaim`: our reads are over before it writes.
            self.slot
                .control()
                .unused_chunks()
                .fetch_or(chunks, Release);
        }
    }

    /// Hands the next record to the protocol. Returns false if there is none.
    #[inline]
    pub(super) fn read_record(
        &mut self,
        from: Rank,
        neighbour: Option<&PeerMailbox>,
        pool: &mut Pool,
        loans: &mut Loans,
        protocol: &mut Protocol,
    ) -> Result<bool, Violation> {
        let Some(info) = self.consumer.peek(&self.slot) else {
            return Ok(false);
        };
        let record = self.slot.line(self.consumer.line());
        let mut prefix = STAMP;
        let mut incoming = match (self.incoming.take(), info & FIRST != 0) {
            (None, true) => {
                // SAFETY: the longest header fits the first line; a short one ignores the rest.
                let header = Header(unsafe { record.add(STAMP).cast::<[u64; 6]>().read() });
                prefix += header.size();
                if info & BULK != 0 {
                    // SAFETY: the first line of a published record is ours to read.
                    let (class, Choice { method, is_trial }) =
                        unsafe { read_plan(record) }.ok_or(DAMAGED)?;
                    self.bulk = Some(Bulk {
                        class,
                        method,
                        len: header.payload_len(),
                        began: is_trial.then(Instant::now),
                    });
                    loans.has_replied = true;
                }
                protocol.begin(from, &header)?
            }
            (Some(incoming), false) => incoming,
            _ => return Err(DAMAGED),
        };
        let size = (info & SIZE_MASK) as usize;
        let (payload, lines, chunks) = match info & (POOLED | LENT | RETURNED) {
            0 => {
                let lines = (prefix + size).div_ceil(LINE);
                (record.wrapping_add(prefix), lines, None)
            }
            kind if kind & POOLED != 0 => {
                let (bytes, chunks) = find_chunks(info, neighbour, pool, loans).ok_or(DAMAGED)?;
                (bytes, 1, Some(chunks))
            }
            _ => return Err(DAMAGED),
        };
        if size > incoming.left() || lines > self.consumer.lines_left() {
            return Err(DAMAGED);
        }
        let window = incoming.window();
        // SAFETY: the payload lies within the ring or the chunks, and is ours until it is released.
        unsafe {
            if window.len() < size {
                incoming.fill(ptr::slice_from_raw_parts(payload, size));
            } else {
                match &self.bulk {
                    Some(bulk) if chunks.is_some() => {
                        bulk.method.copy_out(payload, window.cast(), size)
                    }
                    _ => copy_short(payload, window.cast(), size),
                }
                incoming.advance(size);
            }
        }
        match chunks {
            Some(chunks) => self.release_pooled(info, chunks, neighbour, pool, loans),
            None => self.release(neighbour, lines, false),
        }
        if incoming.left() > 0 {
            self.incoming = Some(incoming);
            return Ok(true);
        }
        protocol.finish(incoming);
        if let Some(Bulk {
            class,
            method,
            len,
            began,
        }) = self.bulk.take()
        {
            self.record_copy(class, method, len, began.map(|began| began.elapsed()));
        }
        Ok(true)
    }
}
