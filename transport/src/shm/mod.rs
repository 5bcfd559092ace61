//! The shared-memory lane: a ring for each pair that talks, in the receiver's mailbox.
//!
//! A worker polls only the rings of a few busy peers. The others notify: they set a bit in the
//! mailbox. So a poll costs the same with 2 ranks on the node as with 200.

mod copy;
mod inbound;
pub(crate) mod mailbox;
mod outbound;
mod pool;
mod record;
mod ring;
pub(crate) mod single_copy;
mod tuner;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;

use self::inbound::Inbound;
use self::mailbox::{ExitState, Mailbox, PeerMailbox, SLOT, lines_in};
use self::outbound::Outbound;
use self::pool::{Loans, Pool};
use self::single_copy::SingleCopy;
use crate::Lane;
use crate::error::explain;
use crate::job::Job;
use crate::peer_map::PeerMap;
use crate::protocol::{Loss, Protocol, Violation};
use crate::tag::{Envelope, Pattern, Rank};

/// The most rings that are polled.
const MAX_POLLED: usize = 12;
/// The most records taken from one ring in one poll, so that the others get their turn. With no
/// operation in flight it is fewer, since each message would only be set aside.
const BATCH: usize = 256;

#[derive(Default)]
struct Endpoint {
    neighbour: Option<PeerMailbox>,
    outbound: Option<Outbound>,
    inbound: Option<Inbound>,
    loans: Loans,
}

struct Polled {
    rank: Rank,
    /// The ring's position at the last tick.
    position: u64,
    /// Told to notify again. A sender may not have seen that yet, so it is polled for another tick.
    demoted: bool,
}

pub(crate) struct SharedMemory {
    endpoints: PeerMap<Endpoint>,
    polled: Vec<Polled>,
    /// The sender of each slot that has notified.
    senders: Vec<Option<Rank>>,
    pool: Pool,
    ring_lines: usize,
    single_copy: SingleCopy,
    job: Arc<Job>,
    mailbox: Mailbox,
}

impl SharedMemory {
    pub(crate) fn new(mailbox: Mailbox, job: Arc<Job>) -> Self {
        // Rings cost the square of the ranks on a node, so they shrink as it fills.
        let ring_bytes = (2 << 20) / job.neighbours().len().next_power_of_two();
        SharedMemory {
            endpoints: PeerMap::new(job.size()),
            polled: Vec::new(),
            senders: Vec::new(),
            pool: Pool::new(&mailbox.view),
            ring_lines: lines_in(ring_bytes.clamp(8 << 10, SLOT)),
            single_copy: SingleCopy::new(job.config.single_copy_from),
            job,
            mailbox,
        }
    }

    /// The endpoint to `rank`, with its mailbox mapped.
    fn attach(&mut self, rank: Rank) -> io::Result<&mut Endpoint> {
        let endpoint = self.endpoints.entry(rank, Default::default);
        if endpoint.neighbour.is_none() {
            endpoint.neighbour = Some(PeerMailbox::open(
                self.job
                    .address(rank)
                    .mailbox
                    .ok_or(io::ErrorKind::Unsupported)?,
            )?);
        }
        Ok(endpoint)
    }

    /// Opens our ring to `rank`, or reports why not.
    pub(crate) fn connect(&mut self, rank: Rank, protocol: &mut Protocol) {
        let (sender, lines) = (self.job.rank, self.ring_lines);

        let opened = self.attach(rank).and_then(|endpoint| {
            if let (None, Some(neighbour)) = (&endpoint.outbound, &endpoint.neighbour) {
                endpoint.outbound = Some(Outbound::open(neighbour, sender, lines)?);
            }
            Ok(())
        });
        if let Err(error) = opened {
            self.give_up(rank, &error, protocol);
        }
    }

    pub(crate) fn is_connected(&self, rank: Rank) -> bool {
        self.endpoints
            .get(rank)
            .is_some_and(|endpoint| endpoint.outbound.is_some())
    }

    /// Reports a peer whose mailbox is out of reach, after reading what it has left us.
    #[cold]
    fn give_up(&mut self, rank: Rank, error: &io::Error, protocol: &mut Protocol) {
        self.take_notifications(protocol);
        while self.drain(rank, protocol) {}
        let loss = match self.neighbour(rank) {
            _ if self.is_severed(rank) => Loss::failed("has disconnected from this rank".into()),
            Some(neighbour) if neighbour.exit_state() == Some(ExitState::Orderly) => Loss::left(),
            _ if error.kind() != io::ErrorKind::NotFound => Loss::failed(format!(
                "cannot be reached through shared memory: {} (PRUN_TLS=tcp avoids it)",
                explain(error)
            )),
            Some(_) => Loss::died(),
            None => Loss::gone(),
        };
        protocol.report(rank, loss);
    }

    fn neighbour(&self, rank: Rank) -> Option<&PeerMailbox> {
        self.endpoints.get(rank)?.neighbour.as_ref()
    }

    /// Reports `rank` if it has left or died.
    pub(crate) fn check(&mut self, rank: Rank, protocol: &mut Protocol) {
        if let Err(error) = self.attach(rank) {
            self.give_up(rank, &error, protocol);
        } else if let Some(neighbour) = self.neighbour(rank)
            && (self.is_severed(rank)
                || neighbour.exit_state().is_some()
                || neighbour.address.memory.is_gone())
        {
            self.give_up(rank, &io::ErrorKind::NotFound.into(), protocol);
        }
    }

    /// Wakes `rank` if it sleeps. One whose mailbox is out of reach has nobody left to wake.
    #[inline]
    pub(crate) fn wake(&mut self, rank: Rank) {
        if let Ok(Endpoint {
            neighbour: Some(neighbour),
            ..
        }) = self.attach(rank)
        {
            neighbour.wake();
        }
    }

    /// Whether `rank` has given up on this one.
    fn is_severed(&self, rank: Rank) -> bool {
        let place = self.job.place_on_node(self.job.rank);
        let word = self
            .neighbour(rank)
            .and_then(|it| it.view.head().severed.0.get(place / 64));
        word.is_some_and(|word| word.load(Acquire) >> (place % 64) & 1 == 1)
    }

    /// Gives up on a peer, which learns of that if it is alive.
    pub(crate) fn disconnect(&mut self, rank: Rank) {
        let place = self.job.place_on_node(rank);
        if let Some(word) = self.mailbox.view.head().severed.0.get(place / 64) {
            word.fetch_or(1 << (place % 64), SeqCst);
        }
        // As in `close`.
        fence(SeqCst);
        self.polled.retain(|polled| polled.rank != rank);
        self.single_copy.forget(rank);
        let is_gone = |it: &PeerMailbox| it.exit_state().is_some() || it.address.memory.is_gone();
        let may_read = !self.neighbour(rank).is_some_and(is_gone);
        if let Some(Endpoint {
            outbound: Some(mut outbound),
            mut loans,
            ..
        }) = self.endpoints.remove(rank)
        {
            // A peer that may be alive keeps the chunks that it may still touch.
            match may_read {
                true => outbound.reclaim(&mut self.pool, &mut loans),
                false => outbound.forfeit(&mut self.pool, &mut loans),
            }
        }
    }

    /// Sends a message at once, if there is room for all of it. No frame to `to` may be under way.
    ///
    /// # Safety
    /// `data` must be readable.
    #[inline(always)]
    pub(crate) unsafe fn send_whole(
        &mut self,
        to: Rank,
        envelope: Envelope,
        data: *const [u8],
    ) -> bool {
        match self.endpoints.get_mut(to) {
            Some(Endpoint {
                neighbour: Some(neighbour),
                outbound: Some(outbound),
                loans,
                ..
            }) => {
                // SAFETY: passed on to the caller.
                unsafe { outbound.send_whole(neighbour, &mut self.pool, loans, envelope, data) }
            }
            _ => false,
        }
    }

    /// Receives a message of one record straight from `from`, if it comes within `spins` polls.
    ///
    /// # Safety
    /// `buffer` must be writable.
    #[inline(always)]
    pub(crate) unsafe fn take_whole(
        &mut self,
        from: Rank,
        pattern: &Pattern,
        buffer: *mut [u8],
        spins: u32,
    ) -> Option<(Envelope, usize)> {
        let endpoint = self.endpoints.get_mut(from)?;
        // SAFETY: passed on to the caller.
        unsafe {
            endpoint.inbound.as_mut()?.take_whole(
                endpoint.neighbour.as_ref(),
                &mut self.pool,
                &mut endpoint.loans,
                |envelope| pattern.accepts(from, envelope),
                buffer,
                spins,
            )
        }
    }

    /// Sends frames to `to`. Returns whether anything went, and whether anything is left.
    pub(crate) fn send_pending(&mut self, to: Rank, protocol: &mut Protocol) -> (bool, bool) {
        if !self.is_connected(to) {
            self.connect(to, protocol);
        }
        if self.pool.free == 0 {
            self.reclaim();
        }
        match self.endpoints.get_mut(to) {
            Some(Endpoint {
                neighbour: Some(neighbour),
                outbound: Some(outbound),
                loans,
                ..
            }) => outbound.send_pending(to, neighbour, &mut self.pool, loans, protocol),
            _ => (true, false),
        }
    }

    fn reclaim(&mut self) {
        for endpoint in self.endpoints.values_mut() {
            if let Some(outbound) = &mut endpoint.outbound {
                outbound.reclaim(&mut self.pool, &mut endpoint.loans);
            }
        }
    }

    /// Takes in what has arrived. Returns whether anything had.
    #[inline]
    pub(crate) fn poll(&mut self, protocol: &mut Protocol) -> bool {
        let head = self.mailbox.view.head();
        let words = (head.claimed.load(Relaxed) as usize).div_ceil(64);
        let is_notified = head
            .notified
            .iter()
            .take(words)
            .any(|word| word.load(Relaxed) != 0);
        let mut moved = is_notified && self.take_notifications(protocol);
        for index in 0..self.polled.len() {
            let rank = self.polled[index].rank;
            moved |= self.has_record(rank) && self.drain(rank, protocol);
        }
        moved
    }

    #[inline]
    fn inbound(&self, rank: Rank) -> Option<&Inbound> {
        self.endpoints.get(rank)?.inbound.as_ref()
    }

    #[inline]
    fn has_record(&self, rank: Rank) -> bool {
        self.inbound(rank).is_some_and(Inbound::has_record)
    }

    fn drain(&mut self, from: Rank, protocol: &mut Protocol) -> bool {
        let Some(endpoint) = self.endpoints.get_mut(from) else {
            return false;
        };
        let Some(inbound) = &mut endpoint.inbound else {
            return false;
        };
        let expecting = protocol.requests.pending > 0;
        for taken in 0..if expecting { BATCH } else { BATCH / 16 } {
            match inbound.read_record(
                from,
                endpoint.neighbour.as_ref(),
                &mut self.pool,
                &mut endpoint.loans,
                protocol,
            ) {
                // Let the caller post its next receive: a message that waits in the ring is copied
                // once, and an unexpected one twice.
                Ok(true) if expecting && protocol.requests.pending == 0 => break,
                Ok(true) => {}
                Ok(false) if taken == 0 => return false,
                Ok(false) => break,
                Err(violation) => {
                    endpoint.inbound = None;
                    protocol.report(from, violation.into());
                    break;
                }
            }
        }
        self.end_trial(protocol);
        true
    }

    fn take_notifications(&mut self, protocol: &mut Protocol) -> bool {
        let mut moved = false;
        for word in 0..self.mailbox.slots.div_ceil(64) {
            let notified = &self.mailbox.view.head().notified[word];
            let mut bits = if notified.load(Relaxed) == 0 {
                0
            } else {
                notified.swap(0, Acquire)
            };
            while bits != 0 {
                let bit = bits.trailing_zeros() as usize;
                bits &= bits - 1;
                let Some(rank) = self.sender_of(word * 64 + bit, protocol) else {
                    continue;
                };
                self.promote(rank);
                moved |= self.drain(rank, protocol);
                if self.has_record(rank) {
                    self.mailbox.view.head().notified[word].fetch_or(1 << bit, Relaxed);
                }
            }
        }
        moved
    }

    /// Who sends through a slot; at its first notification, sets up our end.
    fn sender_of(&mut self, index: usize, protocol: &mut Protocol) -> Option<Rank> {
        if let Some(&Some(rank)) = self.senders.get(index) {
            return Some(rank);
        }
        if index >= self.mailbox.slots {
            return None;
        }
        let slot = self.mailbox.slot(index);
        let rank = slot.control().sender.load(Relaxed) as Rank;
        if protocol.peers[rank].loss.is_some() || self.job.lane(rank) != Some(Lane::SharedMemory) {
            return None;
        }
        let Some(inbound) = Inbound::new(slot).filter(|_| self.inbound(rank).is_none()) else {
            protocol.report(rank, Violation("a damaged ring").into());
            return None;
        };
        // A sender that has already gone has put everything into the ring itself.
        if self.attach(rank).is_ok() {
            slot.control().attached.store(1, Release);
        }
        self.endpoints.entry(rank, Default::default).inbound = Some(inbound);
        self.senders.resize(self.senders.len().max(index + 1), None);
        self.senders[index] = Some(rank);
        Some(rank)
    }

    fn promote(&mut self, rank: Rank) {
        if self.polled.len() < MAX_POLLED
            && !self.polled.iter().any(|polled| polled.rank == rank)
            && let Some(inbound) = self.inbound(rank)
        {
            inbound.slot.control().polled.store(1, Relaxed);
            self.polled.push(Polled {
                rank,
                position: inbound.consumer.position(),
                demoted: false,
            });
        }
    }

    /// Gives back the chunks, and stops polling the rings, that have been idle since the last tick.
    pub(crate) fn tick(&mut self) {
        self.reclaim();
        for endpoint in self.endpoints.values_mut() {
            if let (Some(inbound), false) = (
                &endpoint.inbound,
                std::mem::take(&mut endpoint.loans.is_active),
            ) {
                inbound.give_back(&mut endpoint.loans);
            }
        }
        let (endpoints, notified) = (&self.endpoints, &self.mailbox.view.head().notified);
        let senders = &self.senders;
        self.polled.retain_mut(|polled| {
            let Some(inbound) = endpoints
                .get(polled.rank)
                .and_then(|endpoint| endpoint.inbound.as_ref())
            else {
                return false;
            };
            if polled.demoted {
                // Set its bit, in case the ring holds a record that came without it.
                if let Some(index) = senders
                    .iter()
                    .position(|&sender| sender == Some(polled.rank))
                    && inbound.has_record()
                {
                    notified[index / 64].fetch_or(1 << (index % 64), Relaxed);
                }
                return false;
            }
            let position = inbound.consumer.position();
            if std::mem::replace(&mut polled.position, position) == position {
                inbound.slot.control().polled.store(0, Relaxed);
                polled.demoted = true;
            }
            true
        });
    }

    #[inline]
    pub(crate) fn set_polling(&self, is_polling: bool) {
        self.mailbox
            .view
            .head()
            .is_polling
            .0
            .store(is_polling.into(), Relaxed);
    }

    /// Asks to be woken through `wakeup`. Returns whether every sender is sure to have seen that.
    pub(crate) fn request_wakeup(&self) -> bool {
        self.mailbox.request_wakeup()
    }

    pub(crate) fn cancel_wakeup(&self) {
        self.mailbox.cancel_wakeup();
    }

    pub(crate) fn wakeup(&self) -> BorrowedFd<'_> {
        self.mailbox.wakeup.as_fd()
    }

    /// Tells the peers that we are gone, before any memory that they might read is freed.
    pub(crate) fn close(&self, exit_state: ExitState) {
        self.mailbox
            .view
            .head()
            .exit_state
            .0
            .store(exit_state as u32, SeqCst);
        // A store alone lets later writes to an offered buffer overtake it, and a peer would take
        // those for the message. Pairs with the fence in `single_copy::copy`.
        fence(SeqCst);
    }
}
