//! The RC lane: a connection for the frames of each pair that talks, all of which receive into one
//! shared queue, and [`movers`] for what the adapters copy by themselves.
//!
//! Each packet's immediate word holds its sender, and credits that it returns. A credit is the right
//! to one receive buffer, so that no peer takes all. Since the peers together may hold more credits
//! than there are buffers, an adapter that finds none tries again until there is one.

pub(crate) mod movers;
pub(super) mod pins;
pub(super) mod switchboard;

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use self::movers::{Mover, STRIPE_FROM};
use self::pins::{Pins, Place, Use};
use self::switchboard::Switchboard;
use super::adapter::sys::{IBV_WC_SUCCESS, ibv_sge, ibv_wc};
use super::adapter::{
    Batch, CompletionQueue, Device, INLINE, Pool, RECEIVE, ReceiveQueue, SendQueue, Slot, Work,
};
use super::address::MAX_PORTS;
use super::datagram::steward::Steward;
use super::stream::{PIECE, Stream, pack_whole};
use crate::Rank;
use crate::engine::coarse_now;
use crate::protocol::frame::Header;
use crate::protocol::{Loss, Outgoing, Protocol, Violation};
use crate::tag::Envelope;
use crate::wireup::job::Job;

/// The size of a buffer, and so of a packet.
pub(super) const PACKET: usize = 8 << 10;
const MAX_CREDITS: usize = 64;
/// Room for a packet for each credit, for those that only return some, and for those unsignalled.
const LINE_DEPTH: usize = MAX_CREDITS + 32;
/// Buffers and completions that packets leave to the movers, since peers that do not receive may hold
/// the others for long.
const RESERVE: usize = 4;
/// The entries of a completion queue. Drivers round up to one less than a power of two.
const COMPLETIONS: usize = 4095;
/// The bit of the immediate word that marks a peer's last packet. The credits lie below it.
const LAST: u32 = 1 << 7;
/// A peer that something waits for is probed after so long without a word from it.
const PROBE_AFTER: Duration = Duration::from_millis(500);

/// What the lane needs before it knows its peers.
pub(super) struct Resources {
    /// One for each port.
    queues: Vec<Arc<CompletionQueue>>,
    receives: Arc<ReceiveQueue>,
    arrivals: Pool,
    departures: Pool,
    /// How many bytes of the caller's memory may be registered at once.
    pinnable: usize,
}

impl Resources {
    pub(super) fn new(
        devices: &[Arc<Device>],
        [sends, receives]: [usize; 2],
        pinnable: usize,
    ) -> io::Result<Self> {
        let queue = |device| CompletionQueue::new(device, COMPLETIONS);
        let queues: Vec<_> = devices.iter().map(queue).collect::<io::Result<_>>()?;
        let receives = ReceiveQueue::new(&devices[0], receives.min(least(&queues) / 2))?;
        let packet = PACKET.min(devices[0].longest);
        let mut arrivals = Pool::new(&devices[0], receives.depth, PACKET)?;
        receives.replenish(&mut arrivals)?;
        Ok(Resources {
            queues,
            receives,
            arrivals,
            departures: Pool::new(&devices[0], sends, packet)?,
            pinnable,
        })
    }

    pub(super) fn credits(&self) -> u8 {
        (self.receives.depth / 2).clamp(1, MAX_CREDITS) as u8
    }
}

fn least(queues: &[Arc<CompletionQueue>]) -> usize {
    queues.iter().map(|queue| queue.capacity).min().unwrap_or(0)
}

/// The connection for a peer's frames.
struct Line {
    queue: SendQueue<Option<Slot>>,
    stream: Stream,
    /// Whether the other end can receive.
    ready: bool,
    credits: u8,
    owed: u8,
    /// Whether a packet has come since the last check, and when that was last so.
    heard: bool,
    quiet_since: Duration,
    /// Whether we have sent our last packet.
    ended: bool,
}

#[derive(Default)]
struct Peer {
    line: Option<Line>,
    dialled: bool,
    /// One for each rail, once any is needed.
    movers: Vec<Mover>,
    /// Whether it is in `Rc::stirred`, and in `Rc::unflushed`.
    stirred: bool,
    unflushed: bool,
    /// Where the last put since then has begun.
    last_put: Option<Place>,
    /// Whether its adapter has refused a write since the last flush.
    refused: bool,
    /// Whether it is lost, though the engine may not have acted on that yet.
    failed: bool,
}

/// A connection that has been ended, and whose last completions may still come. A pair that was
/// destroyed at once would take the shared receive buffers that it had begun to fill with it.
struct Closing {
    line: Option<SendQueue<Option<Slot>>>,
    room: usize,
    ticks: u8,
}

pub(super) struct Rc {
    peers: Vec<Option<Box<Peer>>>,
    closing: Vec<Closing>,
    resources: Resources,
    pins: Pins,
    /// How many more sends the completion queues have room for. Even one that asks for no completion
    /// gets one if it fails.
    room: usize,
    /// Peers with credits to return or work to post, for which there was no room.
    stirred: Vec<Rank>,
    /// Peers that our adapter has written to since the last flush.
    unflushed: Vec<Rank>,
    batch: Batch,
    /// How many credits each peer has of us.
    window: u8,
    job: Arc<Job>,
}

impl Rc {
    pub(super) fn new(resources: Resources, job: Arc<Job>) -> (Rc, Switchboard) {
        let (queues, receives) = (&resources.queues, &resources.receives);
        let switchboard = Switchboard::new(queues.clone(), Arc::clone(receives), Arc::clone(&job));
        let devices = queues.iter().map(|queue| Arc::clone(&queue.device));
        let lane = Rc {
            peers: (0..job.size()).map(|_| None).collect(),
            closing: Vec::new(),
            pins: Pins::new(devices.collect(), resources.pinnable, Arc::clone(&job)),
            room: least(queues) - receives.depth,
            stirred: Vec::new(),
            unflushed: Vec::new(),
            batch: Batch::default(),
            window: resources.credits(),
            resources,
            job,
        };
        (lane, switchboard)
    }

    fn peer(&mut self, rank: Rank) -> &mut Peer {
        self.peers[rank].get_or_insert_default()
    }

    #[inline]
    fn line(&mut self, rank: Rank) -> Option<&mut Line> {
        self.peers[rank].as_mut()?.line.as_mut()
    }

    fn stir(&mut self, rank: Rank) {
        if !std::mem::replace(&mut self.peer(rank).stirred, true) {
            self.stirred.push(rank);
        }
    }

    #[cold]
    fn fail(&mut self, rank: Rank, loss: Loss, protocol: &mut Protocol) {
        if !std::mem::replace(&mut self.peer(rank).failed, true) {
            protocol.report(rank, loss);
        }
    }

    pub(super) fn registrations(&self) -> u64 {
        self.pins.count
    }

    pub(super) fn connect(&mut self, rank: Rank, steward: &Steward) {
        if !std::mem::replace(&mut self.peer(rank).dialled, true) {
            steward.with(|hub| hub.dial(rank));
        }
    }

    pub(super) fn is_connected(&self, rank: Rank) -> bool {
        let line = self.peers[rank].as_ref().and_then(|it| it.line.as_ref());
        line.is_some_and(|line| line.ready)
    }

    /// Takes over the connections that the switchboard has made.
    fn adopt(&mut self, steward: &Steward) {
        let take = |board: &mut Switchboard| std::mem::take(&mut board.connected);
        let connected = steward.hub().switchboard.as_mut().map(take);
        for (rank, qp) in connected.into_iter().flatten() {
            self.job.debug(format_args!(
                "connected to rank {rank} through {}",
                qp.device()
            ));
            self.peer(rank).line = Some(Line {
                queue: SendQueue::new(qp, rank as u32),
                stream: Stream::new(),
                ready: false,
                credits: self.job.rdma(rank).credits,
                owed: 0,
                heard: true,
                quiet_since: Duration::ZERO,
                ended: false,
            });
        }
    }

    pub(super) fn on_ready(&mut self, rank: Rank, steward: &Steward) {
        self.adopt(steward);
        if let Some(line) = self.line(rank) {
            line.ready = true;
        }
    }

    /// The hub must have closed the peer. After this no buffer of its requests is touched.
    pub(super) fn disconnect(&mut self, rank: Rank, steward: &Steward) {
        self.adopt(steward);
        self.peer(rank).failed = true;
        if let Some(Line { queue, .. }) = self.peer(rank).line.take() {
            queue.qp.halt();
            self.closing.push(Closing {
                room: queue.flight.len(),
                line: Some(queue),
                ticks: 0,
            });
        }
        self.drop_movers(rank);
    }

    /// Whether a packet could be posted, credits aside.
    #[inline]
    fn has_room(&self, rank: Rank) -> bool {
        let peer = self.peers[rank].as_ref().filter(|peer| !peer.failed);
        let line = peer.and_then(|peer| peer.line.as_ref());
        self.room > RESERVE && line.is_some_and(|line| line.ready && line.queue.has_room())
    }

    /// Posts a packet, which `has_room` has allowed: from the buffer `slot`, or else inline.
    ///
    /// # Safety
    /// The parts must be readable, and lie in `slot` if there is one.
    #[inline]
    unsafe fn post(
        &mut self,
        rank: Rank,
        parts: &[ibv_sge],
        slot: Option<Slot>,
        flags: u32,
        protocol: &mut Protocol,
    ) {
        // Sends that ask for no completion hold their room until a later one does.
        let is_tight = self.room < self.resources.queues[0].capacity / 8;
        let sender = (self.job.rank as u32) << 8;
        let Some(line) = self.line(rank) else { return };
        line.credits -= u8::from(!parts.is_empty());
        let work = Work::send(sender | flags | u32::from(std::mem::take(&mut line.owed)));
        let work = work.signalled(slot.is_some() || flags == LAST || is_tight);
        let is_inline = slot.is_none() && !parts.is_empty();
        let work = if is_inline { work.inline() } else { work };
        // SAFETY: the post takes inline bytes itself, and a buffer is held until its completion.
        let posted = unsafe { line.queue.post(work, parts, slot) };
        self.count_post(rank, posted, protocol);
    }

    #[inline]
    fn count_post(&mut self, rank: Rank, posted: io::Result<()>, protocol: &mut Protocol) {
        protocol.stats.posts += 1;
        match posted {
            Ok(()) => self.room -= 1,
            Err(error) => {
                let cause = format!("was cut off: the adapter takes no more work: {error}");
                self.fail(rank, Loss::failed(cause), protocol);
            }
        }
    }

    /// # Safety
    /// As for `Verbs::send_whole`.
    #[inline]
    pub(super) unsafe fn send_whole(
        &mut self,
        to: Rank,
        envelope: Envelope,
        data: *const [u8],
        protocol: &mut Protocol,
    ) -> bool {
        let (len, has_room) = (Header::SHORT + data.len(), self.has_room(to));
        let Some(line) = self.line(to).filter(|line| has_room && line.credits > 0) else {
            return false;
        };
        if len <= line.queue.qp.inline && line.queue.qp.parts > 1 {
            let header = Header::eager(envelope, data.len()).to_bytes();
            let parts = [&raw const header[..Header::SHORT], data].map(ibv_sge::inline);
            let parts = &parts[..1 + usize::from(!data.is_empty())];
            // SAFETY: passed on to the caller.
            unsafe { self.post(to, parts, None, 0, protocol) };
            return true;
        }
        let pool = &mut self.resources.departures;
        let Some(slot) = (len <= pool.slot_len && pool.free.len() > RESERVE)
            .then(|| pool.free.pop())
            .flatten()
        else {
            return false;
        };
        let (room, part) = (pool.bytes(slot, len), pool.part(slot, len));
        // SAFETY: the buffer is ours and long enough, and the caller vouches for `data`.
        unsafe {
            protocol.stats.copied += pack_whole(room, envelope, data) as u64;
            self.post(to, &[part], Some(slot), 0, protocol);
        }
        true
    }

    /// Sends frames to `to`. Returns whether anything went, and whether anything is left.
    pub(super) fn pump(&mut self, to: Rank, protocol: &mut Protocol) -> (bool, bool) {
        let (mut went, mut small) = (false, [0; INLINE]);
        loop {
            let has_room = self.has_room(to);
            let Some(line) = self.peers[to].as_mut().and_then(|it| it.line.as_mut()) else {
                return (went, protocol.has_frames_for(to));
            };
            // What a rank that is leaving has to say after its last packet is of use to nobody.
            if line.ended || !line.stream.has_more(to, protocol) {
                return (went, false);
            }
            // Peers that do not receive may hold all buffers. The others then go on inline.
            let (pool, inline) = (&mut self.resources.departures, line.queue.qp.inline);
            let has_buffer = pool.free.len() > RESERVE;
            if !has_room || line.credits == 0 || (!has_buffer && inline == 0) {
                return (went, true);
            }
            let mut slot = has_buffer.then(|| pool.free.pop()).flatten();
            let room = slot.map_or(&raw mut small[..inline], |it| pool.bytes(it, pool.slot_len));
            let next = |protocol: &mut Protocol| next_frame(to, &mut self.pins, protocol);
            // SAFETY: the room is ours.
            let len = unsafe { line.stream.pack(room, protocol, next) };
            pool.free.extend(slot.take_if(|_| len <= inline));
            let packet = std::ptr::slice_from_raw_parts(room.cast(), len);
            let part = slot.map_or(ibv_sge::inline(packet), |slot| pool.part(slot, len));
            // SAFETY: that is the packet.
            unsafe { self.post(to, &[part], slot, 0, protocol) };
            went = true;
        }
    }

    /// Returns credits that have found no packet to ride on.
    fn repay(&mut self, rank: Rank, protocol: &mut Protocol) {
        let enough = self.window.div_ceil(2);
        match self.line(rank) {
            Some(line) if line.owed >= enough && !line.ended => match self.has_room(rank) {
                // SAFETY: there are no parts.
                true => unsafe { self.post(rank, &[], None, 0, protocol) },
                false => self.stir(rank),
            },
            _ => {}
        }
    }

    /// Takes in a batch from each port. Returns whether there was anything.
    #[inline]
    pub(super) fn poll(&mut self, steward: &Steward, protocol: &mut Protocol) -> bool {
        let mut moved = false;
        for port in 0..self.resources.queues.len() {
            moved |= self
                .poll_port(port, steward, protocol)
                .unwrap_or_else(|error| {
                    let device = &self.resources.queues[port].device;
                    steward.with(|hub| hub.break_down(device, &error));
                    false
                });
        }
        if !self.stirred.is_empty() {
            let count = self.stirred.len();
            for place in 0..count {
                let rank = self.stirred[place];
                self.peer(rank).stirred = false;
                self.repay(rank, protocol);
                moved |= self.advance_all(rank, steward, protocol);
            }
            self.stirred.drain(..count);
        }
        moved
    }

    /// Takes in all that had arrived when it was called.
    pub(super) fn drain(&mut self, steward: &Steward, protocol: &mut Protocol) {
        let batches = COMPLETIONS.div_ceil(self.batch.len());
        (0..batches).all(|_| self.poll(steward, protocol));
    }

    #[inline]
    fn poll_port(
        &mut self,
        port: usize,
        steward: &Steward,
        protocol: &mut Protocol,
    ) -> io::Result<bool> {
        let count = self.resources.queues[port].poll(&mut self.batch)?;
        for place in 0..count {
            let completion = self.batch[place];
            let (rank, rail) = (completion.tag() as Rank & 0xff_ffff, completion.tag() >> 24);
            match rail {
                _ if completion.tag() == RECEIVE => self.on_packet(&completion, steward, protocol),
                0 => self.on_sent(rank, &completion, protocol),
                _ => self.on_moved(rank, rail as usize - 1, &completion, protocol),
            }
        }
        (self.resources.receives).replenish(&mut self.resources.arrivals)?;
        Ok(count > 0)
    }

    #[inline]
    fn on_packet(&mut self, completion: &ibv_wc, steward: &Steward, protocol: &mut Protocol) {
        self.resources.arrivals.free.push(completion.slot());
        let word = u32::from_be(completion.imm_data);
        let (rank, returned) = ((word >> 8) as Rank, (word & (LAST - 1)) as u8);
        // A receive that fails ends its connection, which the next send or probe finds out.
        if completion.status != IBV_WC_SUCCESS || rank >= self.peers.len() {
            return;
        }
        if self.line(rank).is_none() {
            self.adopt(steward);
        }
        let Some(line) = self.peers[rank].as_mut().and_then(|it| it.line.as_mut()) else {
            return;
        };
        if !line.queue.owns(completion) {
            return protocol.stats.rejected += 1;
        }
        let len = completion.byte_len as usize;
        (line.heard, line.ready) = (true, true);
        line.credits = line.credits.saturating_add(returned);
        line.owed += u8::from(len > 0);
        if line.credits > self.job.rdma(rank).credits || line.owed > self.window {
            line.owed = 0;
            return self.fail(
                rank,
                Violation("credits that it did not have").into(),
                protocol,
            );
        }
        // SAFETY: the device has written the buffer, and gets it back only after this batch.
        let packet = unsafe { &*self.resources.arrivals.bytes(completion.slot(), len) };
        line.stream.unpack(rank, packet, protocol);
        if word & LAST != 0 {
            self.fail(rank, Loss::left(), protocol);
        } else {
            self.repay(rank, protocol);
        }
    }

    #[inline]
    fn on_sent(&mut self, rank: Rank, completion: &ibv_wc, protocol: &mut Protocol) {
        let line = self.peers[rank].as_mut().and_then(|it| it.line.as_mut());
        let Some(Line { queue, .. }) = line.filter(|line| line.queue.owns(completion)) else {
            return;
        };
        if completion.status != IBV_WC_SUCCESS {
            let loss = Loss::failed(queue.qp.device().blame(completion));
            return self.fail(rank, loss, protocol);
        }
        let count = queue.ended_by(completion);
        self.room += count;
        (self.resources.departures.free).extend(queue.retire(count).flatten());
    }

    /// Finds out whether a peer that something waits for lives. Its adapter answers a write of no
    /// bytes by itself, so a rank that is stopped does not look dead.
    pub(super) fn check(&mut self, rank: Rank, steward: &Steward, protocol: &mut Protocol) {
        self.connect(rank, steward);
        if !self.is_connected(rank) || self.is_opening(rank) {
            steward.with(|hub| hub.probe(rank));
        }
        let (now, has_room) = (coarse_now(), self.has_room(rank));
        let Some(line) = self.line(rank) else { return };
        if std::mem::take(&mut line.heard) {
            line.quiet_since = now;
        }
        let is_quiet = now >= line.quiet_since + PROBE_AFTER;
        if has_room && is_quiet && !line.queue.awaits_completion() {
            line.quiet_since = now;
            // SAFETY: there are no parts.
            let posted = unsafe {
                line.queue
                    .post(Work::write(0, 0).signalled(true), &[], None)
            };
            self.count_post(rank, posted, protocol);
        }
    }

    pub(super) fn tick(&mut self, steward: &Steward, protocol: &mut Protocol) {
        if self.closing.is_empty() {
            return;
        }
        self.drain(steward, protocol);
        for closing in &mut self.closing {
            closing.ticks += 1;
        }
        for closed in self.closing.extract_if(.., |closing| closing.ticks > 2) {
            self.room += closed.room;
            let slots = closed.line.into_iter().flat_map(|line| line.flight);
            self.resources.departures.free.extend(slots.flatten());
        }
    }

    /// Sends the last packet, once all else has gone. Returns whether it has arrived.
    pub(super) fn end(&mut self, rank: Rank, protocol: &mut Protocol) -> bool {
        let has_room = self.has_room(rank);
        let Some(line) = self.line(rank) else {
            return true;
        };
        if line.ended {
            return line.queue.flight.is_empty();
        }
        if has_room && !line.stream.has_more(rank, protocol) {
            line.ended = true;
            // SAFETY: there are no parts.
            unsafe { self.post(rank, &[], None, LAST, protocol) };
        }
        false
    }

    pub(super) fn is_settled(&self) -> bool {
        self.stirred.is_empty()
    }

    pub(super) fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.resources.queues.iter().map(|queue| queue.descriptor())
    }

    /// Has the next completion make a descriptor readable.
    pub(super) fn arm(&self) {
        for queue in &self.resources.queues {
            queue.acknowledge();
            queue.arm();
        }
    }
}

/// The next frame for `to`. An offer whose buffer can be registered comes after its keys.
fn next_frame(to: Rank, pins: &mut Pins, protocol: &mut Protocol) -> Option<Outgoing> {
    let frame = protocol.next_frame(to, PIECE)?;
    let Some((send, len)) = frame.closed_offer() else {
        return Some(frame);
    };
    let ports = if len < STRIPE_FROM { 1 } else { MAX_PORTS };
    Some(match pins.pin(send, len, ports, Use::Offer, protocol) {
        Some(place) => protocol.open_offer(to, frame, place.address, place.keys),
        None => frame,
    })
}
