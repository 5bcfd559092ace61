//! The table of operations in flight.

use std::any::Any;
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use super::buffer::Buffer;
use super::frame::RequestId;
use crate::tag::{Envelope, Rank};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    Free,
    /// A send that waits for earlier offers to be answered.
    Stalled,
    /// Its one frame is in the outbox or with the lane.
    Queued,
    Offered,
    /// The accepted bytes are going out.
    Sending,
    /// A receive that has no message yet, and its place in the matcher.
    Posted(u32),
    /// Matched, or an access by the adapters; the lane or the engine will move the payload.
    Matched,
    /// Expects data frames, of which this many bytes have not begun.
    Receiving(usize),
    AwaitingReply,
    Done(Result<(), Failure>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Failure {
    Cancelled,
    Truncated,
    Lost(Rank),
    Refused,
}

pub(crate) struct Request {
    pub(crate) state: State,
    /// None for a receive from any source, until it is matched.
    pub(crate) peer: Option<Rank>,
    pub(crate) envelope: Envelope,
    pub(crate) buffer: Buffer,
    /// The length of the message.
    pub(crate) len: usize,
    /// Bytes yet to be sent or received.
    pub(super) remaining: usize,
    /// Whether the sender may write to the buffer from its own process.
    pub(crate) invited: bool,
    /// Whether it may wait on the network.
    pub(super) far: bool,
    /// Keeps the buffer registered with an adapter. It goes before the memory does.
    pub(crate) pin: Option<Arc<dyn Any + Send + Sync>>,
    /// Set when nobody will ask for the result: the entry then frees itself and this memory.
    pub(super) orphan: Option<Box<dyn Any + Send>>,
}

#[derive(Default)]
pub(crate) struct Requests {
    entries: Vec<Request>,
    free: Vec<RequestId>,
    /// How many are not done.
    pub(crate) pending: usize,
    /// How many of those may wait on the network.
    pub(crate) pending_far: usize,
}

impl Requests {
    #[inline]
    pub(super) fn add(
        &mut self,
        peer: Option<Rank>,
        far: bool,
        envelope: Envelope,
        buffer: Buffer,
    ) -> RequestId {
        self.pending += 1;
        self.pending_far += usize::from(far);
        let len = buffer.len();
        let request = Request {
            state: State::Queued,
            peer,
            envelope,
            buffer,
            len,
            remaining: len,
            invited: false,
            far,
            pin: None,
            orphan: None,
        };
        match self.free.pop() {
            Some(id) => {
                self[id] = request;
                id
            }
            None => {
                self.entries.push(request);
                (self.entries.len() - 1) as RequestId
            }
        }
    }

    /// Marks a request done. From here on nothing may refer to its buffer.
    #[inline]
    pub(super) fn complete(&mut self, id: RequestId, outcome: Result<(), Failure>) {
        let request = &mut self.entries[id as usize];
        debug_assert!(!matches!(request.state, State::Done(_) | State::Free));
        request.state = State::Done(outcome);
        request.pin = None;
        self.pending -= 1;
        self.pending_far -= usize::from(request.far);
        if request.orphan.take().is_some() {
            self.release(id);
        }
    }

    #[inline]
    pub(crate) fn release(&mut self, id: RequestId) {
        self[id].state = State::Free;
        self.free.push(id);
    }

    /// Lets a request finish unobserved, keeping `memory` until then.
    pub(crate) fn orphan(&mut self, id: RequestId, memory: Box<dyn Any + Send>) {
        match self[id].state {
            State::Done(_) => self.release(id),
            _ => self[id].orphan = Some(memory),
        }
    }

    /// The request that a frame from `peer` names, if it is one with that peer.
    pub(super) fn named_by(&mut self, peer: Rank, id: RequestId) -> Option<&mut Request> {
        self.entries
            .get_mut(id as usize)
            .filter(|request| request.peer == Some(peer))
    }

    pub(crate) fn unfinished(&self) -> impl Iterator<Item = (RequestId, &Request)> {
        (0..)
            .zip(&self.entries)
            .filter(|(_, request)| !matches!(request.state, State::Done(_) | State::Free))
    }
}

impl Index<RequestId> for Requests {
    type Output = Request;

    #[inline]
    fn index(&self, id: RequestId) -> &Request {
        &self.entries[id as usize]
    }
}

impl IndexMut<RequestId> for Requests {
    #[inline]
    fn index_mut(&mut self, id: RequestId) -> &mut Request {
        &mut self.entries[id as usize]
    }
}
