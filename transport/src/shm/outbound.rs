//! Writing frames to our ring in a peer's mailbox.

use std::collections::VecDeque;
use std::io;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::compiler_fence;

use super::copy::{copy_short, prefetch_for_writing};
use super::mailbox::{CHUNK, LINE, PeerMailbox, Slot};
use super::pool::{Chunks, IN_FLIGHT, LENDABLE, Loans, Pool, Run};
use super::record::*;
use super::ring::Producer;
use super::single_copy::{self, Direction};
use super::tuner::{Choice, Class};
use crate::memory::segment::Mapping;
use crate::protocol::buffer::copy;
use crate::protocol::frame::Header;
use crate::protocol::{Outgoing, Protocol};
use crate::tag::{Envelope, Rank};

/// How many lines ahead of a stream of one-line records the producer fetches.
const AHEAD: usize = 8;
/// The payload of one data frame; other frames can pass between two of them.
const PIECE: usize = 4 << 20;
/// A frame up to this size takes the ring if there are no chunks, so that ranks which send one to
/// each of hundreds of peers do not wait for the pool.
const NEVER_WAITS: usize = 4096;

/// A frame that is being written.
struct Sending {
    frame: Outgoing,
    /// How much of its payload has gone, once its header has.
    done: Option<usize>,
    bulk: Option<Bulk>,
}

/// How a payload passes through chunks.
#[derive(Clone, Copy)]
struct Bulk {
    class: Class,
    choice: Choice,
    /// How many chunks a record is to have.
    run: usize,
    lends: bool,
}

impl Bulk {
    /// How many chunks a record has in a message of `len` bytes. Short records let the receiver begin
    /// sooner, and long ones spare it the wait for a line of the ring.
    #[inline]
    fn run_for(len: usize) -> usize {
        match len >> 10 {
            ..32 => 1,
            32..256 => 2,
            256..8192 => 4,
            8192.. => 8,
        }
    }

    /// Tells the receiver how to copy.
    ///
    /// # Safety
    /// `record` must be a line that is ours to write.
    #[inline]
    unsafe fn write_plan(&self, record: *mut u8) {
        let plan = [self.class.index() as u8, self.choice.encode()];
        // SAFETY: the plan lies within the line.
        unsafe { record.add(PLAN).cast::<[u8; 2]>().write(plan) };
    }
}

/// Where a record's payload goes.
enum Room {
    Ring,
    /// The address of some chunks, how many bytes they hold, and the stamp's bits for them.
    Chunks(*mut u8, usize, u32),
}

impl Room {
    #[inline]
    fn chunks(run: Run, bytes: *mut u8, flags: u32) -> Room {
        let info = POOLED | flags | (run.first as u32) << CHUNK_SHIFT;
        Room::Chunks(bytes, run.count * CHUNK, info)
    }
}

pub(super) struct Outbound {
    producer: Producer,
    slot: Slot,
    index: usize,
    current: Option<Sending>,
    /// Chunks on their way, each with the position at which it comes free.
    in_flight: VecDeque<(u64, Run)>,
    all_in_flight: Chunks,
    _mapping: Mapping,
}

impl Outbound {
    pub(super) fn open(neighbour: &PeerMailbox, sender: Rank, lines: usize) -> io::Result<Self> {
        let (index, slot, mapping) = neighbour.claim()?;
        slot.control().sender.store(sender as u32, Relaxed);
        slot.control().lines.store(lines as u32, Relaxed);
        Ok(Outbound {
            producer: Producer::new(lines),
            slot,
            index,
            current: None,
            in_flight: VecDeque::new(),
            all_in_flight: 0,
            _mapping: mapping,
        })
    }

    #[inline(always)]
    fn publish(&mut self, neighbour: &PeerMailbox, lines: usize, info: u32) {
        self.producer.publish(&self.slot, lines, info);
        compiler_fence(SeqCst);
        if self.slot.control().polled.load(Relaxed) == 0 {
            self.notify(neighbour);
        }
        neighbour.wake();
    }

    #[inline]
    fn notify(&self, neighbour: &PeerMailbox) {
        // Pairs with the swap in `SharedMemory::take_notifications`.
        neighbour.view.head().notified[self.index / 64].fetch_or(1 << (self.index % 64), Release);
    }

    /// Sends a message that needs no waiting, and so no request. No frame may be under way.
    ///
    /// # Safety
    /// `data` must be readable.
    #[inline(always)]
    pub(super) unsafe fn send_whole(
        &mut self,
        neighbour: &PeerMailbox,
        pool: &mut Pool,
        loans: &mut Loans,
        envelope: Envelope,
        data: *const [u8],
    ) -> bool {
        let len = data.len();
        if len > INLINE {
            // SAFETY: passed on to the caller.
            return unsafe { self.send_pooled(neighbour, pool, loans, envelope, data) };
        }
        let lines = (STAMP + Header::SHORT + len).div_ceil(LINE);
        if lines > self.producer.longest() || !self.producer.has_room(&self.slot, lines) {
            return false;
        }
        let record = self.slot.line(self.producer.line());
        let [first, value, size, ..] = Header::eager(envelope, len).0;
        // The consumer polls the first line, so write that last and at once: each store that is
        // separated from the others lets the consumer take the line away again.
        const HEAD: usize = LINE - STAMP - Header::SHORT;
        // SAFETY: the record's lines are ours until they are published.
        unsafe {
            let payload = record.add(STAMP + Header::SHORT);
            if len > HEAD {
                ptr::copy_nonoverlapping(
                    data.cast::<u8>().add(HEAD),
                    payload.add(HEAD),
                    len - HEAD,
                );
                ptr::copy_nonoverlapping(data.cast(), payload, HEAD);
            } else {
                copy(data.cast(), payload, len);
            }
            record
                .add(STAMP)
                .cast::<[u64; 3]>()
                .write([first, value, size]);
        }
        self.publish(neighbour, lines, FIRST | len as u32);
        // The consumer has read the coming lines a lap ago, so they are in its cache. Fetch them
        // now, while nobody waits for them; but not the very next, which it is about to poll.
        let ahead = if lines == 1 {
            AHEAD..AHEAD + 1
        } else {
            1..lines
        };
        for line in ahead.start..ahead.end.min(self.producer.known_room()) {
            prefetch_for_writing(self.slot.line(self.producer.line() + line));
        }
        true
    }

    /// Sends a message through chunks, if there are enough for all of it and it is not to be timed.
    ///
    /// # Safety
    /// `data` must be readable.
    #[inline(never)]
    unsafe fn send_pooled(
        &mut self,
        neighbour: &PeerMailbox,
        pool: &mut Pool,
        loans: &mut Loans,
        envelope: Envelope,
        data: *const [u8],
    ) -> bool {
        let len = data.len();
        let (bulk, count) = (self.plan(len, len, loans), len.div_ceil(CHUNK));
        // A message cannot be broken off after its first record, so a longer one counts its chunks.
        let has_chunks = count == 1 || {
            let share = IN_FLIGHT.saturating_sub(self.all_in_flight.count_ones() as usize);
            let own = share.min(pool.free.count_ones() as usize);
            count <= own + loans.borrowed.count_ones() as usize
        };
        if bulk.choice.is_trial
            || !has_chunks
            || !self.may_use_pool()
            || !self.producer.has_room(&self.slot, count)
        {
            return false;
        }
        let [first, value, size, ..] = Header::eager(envelope, len).0;
        let mut done = 0;
        while done < len {
            let most = bulk.run.min((len - done).div_ceil(CHUNK));
            let Some(Room::Chunks(bytes, room, mut info)) =
                self.take_chunks(most, bulk.lends, neighbour, pool, loans)
            else {
                assert!(done == 0, "the chunks were counted");
                return false;
            };
            let (record, part) = (self.slot.line(self.producer.line()), room.min(len - done));
            // SAFETY: the line and the chunks are ours until they are published, and hold `part` bytes.
            unsafe {
                (bulk.choice.method).copy_in(data.cast::<u8>().add(done), bytes, part);
                if done == 0 {
                    info |= FIRST | BULK;
                    (record.add(STAMP).cast::<[u64; 3]>()).write([first, value, size]);
                    bulk.write_plan(record);
                }
            }
            self.publish(neighbour, 1, info | part as u32);
            done += part;
        }
        loans.count_send();
        true
    }

    /// Takes back the chunks that the peer has read, and those that it has borrowed and not used.
    pub(super) fn reclaim(&mut self, pool: &mut Pool, loans: &mut Loans) {
        if !self.in_flight.is_empty() {
            let tail = self.producer.refresh(&self.slot);
            let read = self.in_flight.partition_point(|&(end, _)| end <= tail);
            let read = (self.in_flight.drain(..read)).fold(0, |set, (_, run)| set | run.chunks());
            pool.free |= read;
            self.all_in_flight &= !read;
        }
        let unused = self.slot.control().unused_chunks();
        if loans.lent != 0 && unused.load(Relaxed) != 0 {
            // Pairs with the store in `Inbound::give_back`.
            pool.take_back(unused.swap(0, Acquire).into(), loans);
        }
    }

    /// Takes back all chunks, from a peer that will touch them no more.
    pub(super) fn forfeit(self, pool: &mut Pool, loans: &mut Loans) {
        pool.free |= self.all_in_flight;
        pool.take_back(Chunks::MAX, loans);
    }

    /// Sends what the ring takes. Returns whether anything went, and whether anything is left.
    pub(super) fn send_pending(
        &mut self,
        to: Rank,
        neighbour: &PeerMailbox,
        pool: &mut Pool,
        loans: &mut Loans,
        protocol: &mut Protocol,
    ) -> (bool, bool) {
        let mut moved = false;
        while let Some(mut sending) = self
            .current
            .take()
            .or_else(|| Some(self.begin(place(protocol.next_frame(to, PIECE)?, neighbour), loans)))
        {
            while sending.done != Some(sending.frame.header.payload_len()) {
                let Some(size) = self.write_record(&sending, neighbour, pool, loans) else {
                    self.current = Some(sending);
                    return (moved, true);
                };
                sending.done = Some(sending.done.unwrap_or(0) + size);
                moved = true;
            }
            protocol.sent(sending.frame);
        }
        (moved, false)
    }

    /// How a frame of `len` bytes, which is part or all of a message, would be sent.
    #[inline]
    fn plan(&self, message_len: usize, len: usize, loans: &Loans) -> Bulk {
        let class = Class::of(message_len);
        Bulk {
            class,
            choice: Choice::decode(self.slot.control().choices[class.index()].load(Relaxed)),
            run: Bulk::run_for(message_len),
            lends: loans.has_replied && len <= LENDABLE.count_ones() as usize * CHUNK,
        }
    }

    #[inline]
    fn begin(&self, frame: Outgoing, loans: &mut Loans) -> Sending {
        let len = frame.header.payload_len();
        let bulk = (len > INLINE).then(|| self.plan(frame.buffer.len(), len, loans));
        if bulk.is_some() {
            loans.count_send();
        }
        Sending {
            frame,
            done: None,
            bulk,
        }
    }

    /// A peer that has not mapped our pool could not read it once we have exited.
    #[inline]
    fn may_use_pool(&self) -> bool {
        self.slot.control().attached.load(Acquire) != 0
    }

    /// Finds room for the next part of a long frame. None if it must wait for the peer to read.
    #[inline(always)]
    fn take_chunks(
        &mut self,
        most: usize,
        lends: bool,
        neighbour: &PeerMailbox,
        pool: &mut Pool,
        loans: &mut Loans,
    ) -> Option<Room> {
        if let Some(run) = Run::take(&mut loans.borrowed, most) {
            return Some(Room::chunks(run, neighbour.view.chunk(run.first), RETURNED));
        }
        let has_its_share = |this: &Self| this.all_in_flight.count_ones() as usize >= IN_FLIGHT;
        if has_its_share(self) || pool.free == 0 || (lends && pool.free & LENDABLE == 0) {
            self.reclaim(pool, loans);
        }
        if has_its_share(self) {
            return None;
        }
        let Some(run) = Run::take(&mut pool.free, most) else {
            // Other peers may hold them all for long.
            return self.in_flight.is_empty().then_some(Room::Ring);
        };
        if lends && run.chunks() & !LENDABLE == 0 {
            loans.lent |= run.chunks();
            return Some(Room::chunks(run, pool.bytes(run), LENT));
        }
        self.in_flight
            .push_back((self.producer.position() + 1, run));
        self.all_in_flight |= run.chunks();
        Some(Room::chunks(run, pool.bytes(run), 0))
    }

    /// Writes the next record of a frame and returns its payload's size, or None for lack of room.
    fn write_record(
        &mut self,
        sending: &Sending,
        neighbour: &PeerMailbox,
        pool: &mut Pool,
        loans: &mut Loans,
    ) -> Option<usize> {
        let Sending { frame, done, bulk } = sending;
        let (is_first, done) = (done.is_none(), done.unwrap_or(0));
        let left = frame.header.payload_len() - done;
        let prefix = STAMP + if is_first { frame.header.size() } else { 0 };
        if !self.producer.has_room(&self.slot, 1) {
            return None;
        }
        let room = match bulk {
            // The header goes ahead alone, so that the receiver's clock covers our first copy too.
            Some(bulk) if is_first && bulk.choice.is_trial => Room::Ring,
            Some(bulk) if self.may_use_pool() => {
                let most = bulk.run.min(left.div_ceil(CHUNK));
                let chunks = self.take_chunks(most, bulk.lends, neighbour, pool, loans);
                chunks.or((frame.header.payload_len() <= NEVER_WAITS).then_some(Room::Ring))?
            }
            _ => Room::Ring,
        };
        let record = self.slot.line(self.producer.line());
        let (payload, mut info, most) = match room {
            Room::Chunks(bytes, most, info) => (bytes, info, most),
            Room::Ring if is_first && bulk.is_some() => (record, 0, 0),
            Room::Ring => (
                record.wrapping_add(prefix),
                0,
                self.producer.longest() * LINE - prefix,
            ),
        };
        let (size, is_pooled) = (most.min(left), info & POOLED != 0);
        let lines = if is_pooled {
            1
        } else {
            (prefix + size).div_ceil(LINE)
        };
        if !self.producer.has_room(&self.slot, lines) {
            return None;
        }
        // SAFETY: the lines and the chunks are ours until they are published, and hold `size` bytes.
        unsafe {
            let run = frame.buffer.run(frame.offset + done, size);
            match bulk {
                _ if run.len() < size => (frame.buffer).read(
                    frame.offset + done,
                    ptr::slice_from_raw_parts_mut(payload, size),
                ),
                Some(bulk) if is_pooled => bulk.choice.method.copy_in(run.cast(), payload, size),
                _ => copy_short(run.cast(), payload, size),
            }
            if is_first {
                info |= FIRST;
                ptr::copy_nonoverlapping(
                    frame.header.0.as_ptr().cast(),
                    record.add(STAMP),
                    prefix - STAMP,
                );
                if let Some(bulk) = bulk {
                    info |= BULK;
                    bulk.write_plan(record);
                }
            }
        }
        self.publish(neighbour, lines, info | size as u32);
        Some(size)
    }
}

/// Writes a frame's payload into the peer's buffer, if that is invited and the kernel allows it.
fn place(mut frame: Outgoing, neighbour: &PeerMailbox) -> Outgoing {
    let part = frame.offset..frame.offset + frame.header.payload_len();
    if frame.address != 0
        && single_copy::copy(
            Direction::Out,
            neighbour,
            frame.address,
            &frame.buffer,
            part,
        )
        .is_ok()
    {
        frame.mark_placed();
    }
    frame
}
