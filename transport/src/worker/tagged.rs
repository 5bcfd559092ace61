//! Tagged messages: blocking calls, and the raw operations that the safe ones are built on.

use std::io::{IoSlice, IoSliceMut};

use super::Worker;
use crate::protocol::Protocol;
use crate::protocol::buffer::Buffer;
use crate::protocol::frame::RequestId;
use crate::tag::Envelope;
use crate::{Pattern, Rank, Result, Status, Tag};

/// How often a blocking receive polls its source's ring before it posts a request: a microsecond
/// or two.
const SPINS: u32 = 2048;

/// An operation in flight on memory that the caller keeps valid. End it with [`Worker::wait`] or
/// [`Worker::abandon`]; if it is only dropped, it goes on using that memory.
#[derive(Debug)]
#[must_use = "the operation uses its buffer until it is waited for or abandoned"]
pub struct Operation(Progress);

#[derive(Debug)]
enum Progress {
    Finished(Status),
    Pending { worker: u32, id: RequestId },
}

impl Operation {
    #[inline(always)]
    pub(crate) fn finished(status: Status) -> Self {
        Operation(Progress::Finished(status))
    }
}

/// Frees a borrowed buffer from its request when a handler or a hook panics during the wait.
struct Unwinding<'w>(&'w Worker, RequestId);

impl Drop for Unwinding<'_> {
    fn drop(&mut self) {
        self.0.abandon(self.0.operation(self.1));
    }
}

impl Worker {
    #[inline]
    pub(crate) fn operation(&self, id: RequestId) -> Operation {
        Operation(Progress::Pending {
            worker: self.id,
            id,
        })
    }

    #[inline]
    fn request_of(&self, operation: &Operation) -> Result<RequestId, Status> {
        match operation.0 {
            Progress::Finished(status) => Err(status),
            Progress::Pending { worker, id } => {
                assert!(worker == self.id, "the operation belongs to another worker");
                Ok(id)
            }
        }
    }

    /// Makes a request, and sends what can be sent at once.
    #[inline]
    pub(crate) fn start(&self, request: impl FnOnce(&mut Protocol) -> RequestId) -> Operation {
        let mut engine = self.engine.borrow_mut();
        let id = request(&mut engine.protocol);
        engine.progress_pending();
        self.operation(id)
    }

    /// Sends `data` to rank `to`, and returns when the buffer may be used again. As in MPI, that
    /// may not be before the receiver has asked for the message.
    #[inline]
    pub fn send(&self, to: Rank, tag: impl Into<Tag>, data: &[u8]) -> Result<()> {
        self.send_envelope(to, tag.into().into(), data)
    }

    #[inline]
    pub(crate) fn send_envelope(&self, to: Rank, envelope: Envelope, data: &[u8]) -> Result<()> {
        self.known(to)?;
        // SAFETY: `data` stays borrowed until the operation has ended.
        unsafe {
            if self.send_at_once(to, envelope, data) {
                return Ok(());
            }
            self.wait(self.start_buffer(to, envelope, Buffer::new(data)))
                .map(drop)
        }
    }

    /// Hands an eager message straight to its lane, if that has room and nothing is queued before it.
    ///
    /// # Safety
    /// `data` must be readable.
    #[inline(always)]
    pub(super) unsafe fn send_at_once(
        &self,
        to: Rank,
        envelope: Envelope,
        data: *const [u8],
    ) -> bool {
        let engine = &mut *self.engine.borrow_mut();
        if !engine.protocol.may_bypass_send(to, data.len()) {
            return false;
        }
        // SAFETY: passed on to the caller.
        let sent = unsafe {
            engine
                .shm
                .as_mut()
                .is_some_and(|shm| shm.send_whole(to, envelope, data))
                || engine
                    .verbs
                    .as_mut()
                    .is_some_and(|verbs| verbs.send_whole(to, envelope, data, &mut engine.protocol))
        };
        if sent {
            engine.protocol.bypassed_send(to, data.len());
            if engine.bypassed() {
                engine.poll_thoroughly();
            }
        }
        sent
    }

    pub(super) fn start_buffer(&self, to: Rank, envelope: Envelope, buffer: Buffer) -> Operation {
        let mut engine = self.engine.borrow_mut();
        if engine.protocol.lacks_credit(to, buffer.len()) {
            // It may have arrived.
            engine.poll_thoroughly();
        }
        drop(engine);
        self.start(|protocol| protocol.send(to, envelope, buffer))
    }

    /// Sends the parts as one message.
    pub fn send_vectored(
        &self,
        to: Rank,
        tag: impl Into<Tag>,
        parts: &[IoSlice<'_>],
    ) -> Result<()> {
        let parts = parts.iter().map(|part| &raw const **part);
        // SAFETY: the parts stay borrowed until the operation has ended.
        self.wait(unsafe { self.start_send_vectored(to, tag, parts) }?)
            .map(drop)
    }

    /// Receives the next message from rank `from` with this tag.
    #[inline]
    pub fn recv(&self, from: Rank, tag: impl Into<Tag>, buffer: &mut [u8]) -> Result<Status> {
        self.recv_matching(Pattern::new(from, tag), buffer)
    }

    /// Receives the oldest message that suits `pattern`. One sender's messages are matched in the
    /// order in which it sent them.
    #[inline]
    pub fn recv_matching(&self, pattern: Pattern, buffer: &mut [u8]) -> Result<Status> {
        if let Some(from) = pattern.source {
            self.known(from)?;
            let spins = if self.crowded { 1 } else { SPINS };
            // SAFETY: `buffer` is borrowed.
            if let Some(status) = unsafe { self.recv_at_once(from, &pattern, buffer, spins) } {
                return Ok(status);
            }
        }
        // SAFETY: `buffer` stays borrowed until the operation has ended.
        self.wait(self.post(pattern, unsafe { Buffer::new(&raw mut *buffer) }))
    }

    /// Takes a small message straight from the peer's ring, if nothing is queued before it.
    ///
    /// # Safety
    /// `buffer` must be writable.
    #[inline(always)]
    unsafe fn recv_at_once(
        &self,
        from: Rank,
        pattern: &Pattern,
        buffer: *mut [u8],
        spins: u32,
    ) -> Option<Status> {
        let engine = &mut *self.engine.borrow_mut();
        if !engine.protocol.may_bypass_recv(from) {
            return None;
        }
        let shm = engine.shm.as_mut()?;
        // SAFETY: passed on to the caller.
        let (envelope, len) = unsafe { shm.take_whole(from, pattern, buffer, spins) }?;
        engine.protocol.consumed(from, len);
        engine.progress_pending();
        if engine.bypassed() {
            engine.poll_thoroughly();
        }
        Some(envelope.status(from, len))
    }

    pub(super) fn post(&self, pattern: Pattern, buffer: Buffer) -> Operation {
        if let Some(from) = pattern.source
            && let Some(tcp) = &mut self.engine.borrow_mut().tcp
            && tcp.knows(from)
        {
            tcp.expect(from);
        }
        self.start(|protocol| protocol.recv(pattern, buffer))
    }

    /// Receives one message into the parts, filling each before the next.
    pub fn recv_vectored(&self, pattern: Pattern, parts: &mut [IoSliceMut<'_>]) -> Result<Status> {
        let parts = parts.iter_mut().map(|part| &raw mut **part);
        // SAFETY: the parts stay borrowed until the operation has ended.
        self.wait(unsafe { self.start_recv_vectored(pattern, parts) }?)
    }

    /// Makes progress, and describes the message that a receive with this pattern would get.
    pub fn try_probe(&self, pattern: Pattern) -> Result<Option<Status>> {
        pattern.source.map_or(Ok(()), |source| self.known(source))?;
        self.progress();
        look(&mut self.engine.borrow_mut(), &pattern).transpose()
    }

    /// Waits for a message that suits `pattern`, and describes it without receiving it.
    pub fn probe(&self, pattern: Pattern) -> Result<Status> {
        pattern.source.map_or(Ok(()), |source| self.known(source))?;
        let mut waiter = self.waiter();
        loop {
            if let Some(found) = look(&mut self.engine.borrow_mut(), &pattern) {
                return found;
            }
            waiter.rest(true);
        }
    }

    /// Begins a send.
    ///
    /// # Safety
    /// `data` must stay readable and unchanged until the operation is done or abandoned, or the
    /// worker is dropped.
    #[inline(always)]
    pub unsafe fn start_send(
        &self,
        to: Rank,
        tag: impl Into<Tag>,
        data: *const [u8],
    ) -> Result<Operation> {
        self.known(to)?;
        let envelope = Envelope::from(tag.into());
        // SAFETY: passed on to the caller.
        unsafe {
            if self.send_at_once(to, envelope, data) {
                return Ok(Operation::finished(envelope.status(to, data.len())));
            }
            Ok(self.start_buffer(to, envelope, Buffer::new(data)))
        }
    }

    /// Begins to send the parts as one message.
    ///
    /// # Safety
    /// As for [`start_send`](Self::start_send), for each part.
    pub unsafe fn start_send_vectored(
        &self,
        to: Rank,
        tag: impl Into<Tag>,
        parts: impl IntoIterator<Item = *const [u8]>,
    ) -> Result<Operation> {
        self.known(to)?;
        // SAFETY: passed on to the caller.
        Ok(self.start_buffer(to, tag.into().into(), unsafe {
            Buffer::from_parts(parts.into_iter())
        }))
    }

    /// Begins a receive.
    ///
    /// # Safety
    /// `buffer` must stay writable, and be left alone, until the operation is done or abandoned,
    /// or the worker is dropped.
    #[inline(always)]
    pub unsafe fn start_recv(&self, pattern: Pattern, buffer: *mut [u8]) -> Result<Operation> {
        if let Some(from) = pattern.source {
            self.known(from)?;
            // SAFETY: passed on to the caller.
            if let Some(status) = unsafe { self.recv_at_once(from, &pattern, buffer, 1) } {
                return Ok(Operation::finished(status));
            }
        }
        // SAFETY: passed on to the caller.
        Ok(self.post(pattern, unsafe { Buffer::new(buffer) }))
    }

    /// Begins to receive one message into the parts.
    ///
    /// # Safety
    /// As for [`start_recv`](Self::start_recv), for each part.
    pub unsafe fn start_recv_vectored(
        &self,
        pattern: Pattern,
        parts: impl IntoIterator<Item = *mut [u8]>,
    ) -> Result<Operation> {
        pattern.source.map_or(Ok(()), |source| self.known(source))?;
        // SAFETY: passed on to the caller.
        Ok(self.post(pattern, unsafe {
            Buffer::from_parts(parts.into_iter().map(<*mut [u8]>::cast_const))
        }))
    }

    /// Whether [`wait`](Self::wait) would return at once. This makes no progress.
    ///
    /// # Panics
    /// This and the other methods that take an operation panic if it is another worker's.
    #[inline]
    pub fn is_done(&self, operation: &Operation) -> bool {
        self.request_of(operation)
            .map_or(true, |id| self.engine.borrow().is_done(id))
    }

    /// Waits for an operation to end. A send that has ended needs nothing more from this rank.
    #[inline(always)]
    pub fn wait(&self, operation: Operation) -> Result<Status> {
        match self.request_of(&operation) {
            Ok(id) => self.wait_for_request(id),
            Err(status) => Ok(status),
        }
    }

    fn wait_for_request(&self, id: RequestId) -> Result<Status> {
        let unwinding = Unwinding(self, id);
        self.wait_until(|engine| engine.is_done(id));
        std::mem::forget(unwinding);
        self.engine.borrow_mut().collect(id)
    }

    /// Asks for an operation to stop. It then ends with [`Error::Cancelled`](crate::Error), or as
    /// usual if it has gone too far. A send that the receiver has heard of ends when that answers.
    pub fn cancel(&self, operation: &Operation) {
        if let Ok(id) = self.request_of(operation) {
            let mut engine = self.engine.borrow_mut();
            engine.protocol.cancel(id);
            engine.progress_pending();
        }
    }

    /// Cancels an operation, and returns when its buffer is no longer used.
    pub fn abandon(&self, operation: Operation) {
        self.cancel(&operation);
        let _ = self.wait(operation);
    }

    /// Lets an operation end unobserved, keeping `memory` until it has.
    pub(super) fn orphan(&self, operation: Operation, memory: Box<dyn std::any::Any + Send>) {
        if let Ok(id) = self.request_of(&operation) {
            self.engine
                .borrow_mut()
                .protocol
                .requests
                .orphan(id, memory);
        }
    }
}

/// The outcome of a probe, if it has one.
fn look(engine: &mut crate::engine::Engine, pattern: &Pattern) -> Option<Result<Status>> {
    if let Some(status) = engine.protocol.probe(pattern) {
        return Some(Ok(status));
    }
    match pattern.source {
        Some(source) => engine.watch(source),
        None => engine.probed_any = true,
    }
    engine
        .protocol
        .blocking_loss(pattern.source)
        .map(|rank| Err(engine.lost(rank)))
}
