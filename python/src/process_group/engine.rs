//! One group's team and the calls in flight on it. Nothing here waits for a peer, except to end.
//!
//! Collectives run one at a time, in the order of the calls. Messages are started at once, so that
//! a collective which waits for a peer never holds up the message that the peer is waiting for.

use std::collections::VecDeque;
use std::ptr::slice_from_raw_parts_mut;
use std::time::Duration;

use prun_coll::Team;
use prun_coll::raw::Request;
use prun_transport::{Error, Operation, Pattern, Worker};

use super::call::{Call, CollectiveCall, Outcome, Peer, Receipt, Span};

struct Message {
    operation: Operation,
    peer: Peer,
    receipt: Receipt,
}

pub(super) struct Engine {
    team: Team,
    queued: VecDeque<(CollectiveCall, Receipt)>,
    running: Option<(Request, Receipt)>,
    messages: Vec<Message>,
    /// The ranks that a failed collective has blamed.
    blamed: Vec<usize>,
    /// Whether a call has ended since `take_news`.
    has_news: bool,
}

// SAFETY: the team's `Rc`s are all inside this value, or are borrowed from it for one turn, so they
// change threads together. The thread-local list in which `Request::post` notes the team is cleared
// by the `Request::step` that always follows it in the same turn.
unsafe impl Send for Engine {}

impl Engine {
    /// `team` must be the only handle on its team and its worker.
    pub(super) fn new(team: Team) -> Self {
        Self {
            team,
            queued: VecDeque::new(),
            running: None,
            messages: Vec::new(),
            blamed: Vec::new(),
            has_news: false,
        }
    }

    pub(super) fn worker(&self) -> &std::rc::Rc<Worker> {
        self.team.worker()
    }

    /// Whether a peer may be waiting for this rank to make progress.
    pub(super) fn owes_progress(&self) -> bool {
        let is_send = |message: &Message| matches!(message.peer, Peer::To(_));
        self.has_collectives() || self.messages.iter().any(is_send) || !self.worker().is_settled()
    }

    pub(super) fn is_busy(&self) -> bool {
        !self.messages.is_empty() || self.owes_progress()
    }

    pub(super) fn has_collectives(&self) -> bool {
        self.running.is_some() || !self.queued.is_empty()
    }

    pub(super) fn take_news(&mut self) -> bool {
        std::mem::take(&mut self.has_news)
    }

    fn finish(&mut self, receipt: Receipt, outcome: Outcome) {
        let _ = receipt.status.outcome.set(outcome);
        self.has_news = true;
    }

    /// # Safety
    /// The call's buffers are valid while the receipt lives, and nothing else touches them.
    pub(super) unsafe fn accept(&mut self, call: Call, receipt: Receipt) {
        match call {
            Call::Collective(call) => self.queued.push_back((call, receipt)),
            // SAFETY: the caller's promise; the receipt stays with the operation until it has ended.
            Call::Message { peer, tag, bytes } => match unsafe { self.start(peer, tag, bytes) } {
                Ok(operation) => self.messages.push(Message {
                    operation,
                    peer,
                    receipt,
                }),
                Err(error) => self.finish(receipt, Err(format!("{} failed: {error}", name(peer)))),
            },
        }
    }

    /// # Safety
    /// The bytes are valid, and are left alone, until the operation has ended.
    unsafe fn start(&self, peer: Peer, tag: u64, bytes: Span) -> Result<Operation, Error> {
        // An empty tensor has the address 0.
        let bytes = slice_from_raw_parts_mut(bytes.0.max(1) as *mut u8, bytes.1);
        let worker = self.worker();
        // SAFETY: the caller's promise.
        unsafe {
            match peer {
                Peer::To(rank) => worker.start_send(rank, tag, bytes),
                Peer::From(Some(rank)) => worker.start_recv(Pattern::new(rank, tag), bytes),
                Peer::From(None) => worker.start_recv(Pattern::any_source(tag), bytes),
            }
        }
    }

    /// Takes every call as far as it goes, and says whether any has moved. With `request_wake`, the
    /// rank that a collective waits for makes the worker's descriptor readable when it moves on.
    pub(super) fn advance(&mut self, request_wake: bool) -> bool {
        self.advance_collectives(request_wake) | self.collect_messages()
    }

    fn advance_collectives(&mut self, request_wake: bool) -> bool {
        let mut moved = false;
        loop {
            let Some((request, _)) = &mut self.running else {
                let Some((call, receipt)) = self.queued.pop_front() else {
                    return moved;
                };
                moved = true;
                match self.post(&call) {
                    Ok(request) => self.running = Some((request, receipt)),
                    Err(error) => self.finish(receipt, Err(error.to_string())),
                }
                continue;
            };
            let stepped = request.step(request_wake);
            if request.is_in_flight() {
                return moved | stepped.unwrap_or(false);
            }
            moved = true;
            if let Err(error) = &stepped {
                self.blamed.extend(error.ranks());
            }
            if let Some((_, receipt)) = self.running.take() {
                self.finish(receipt, stepped.map(|_| None).map_err(|it| it.to_string()));
            }
        }
    }

    fn post(&self, call: &CollectiveCall) -> prun_coll::Result<Request> {
        self.team.set_timeout(call.timeout, "the group's timeout");
        let mut request = Request::new(&self.team, &call.collective(), &call.buffers())?;
        // SAFETY: `accept`'s promise; the receipt stays with the request until it has ended.
        unsafe { request.post() }?;
        Ok(request)
    }

    fn collect_messages(&mut self) -> bool {
        let (before, mut index) = (self.messages.len(), 0);
        while let Some(message) = self.messages.get(index) {
            let awaited = message.receipt.status.awaited.get();
            if self.worker().is_done(&message.operation) {
                self.end_message(index, None);
            } else if let Some(&(_, limit)) = awaited.filter(|it| it.0.elapsed() >= it.1) {
                self.end_message(
                    index,
                    Some(&format!("the group's timeout of {limit:?} has passed")),
                );
            } else {
                index += 1;
            }
        }
        self.messages.len() != before
    }

    /// Ends a message that is done, or else one for which there is a reason to give up.
    fn end_message(&mut self, index: usize, reason: Option<&str>) {
        let Message {
            operation,
            peer,
            receipt,
        } = self.messages.swap_remove(index);
        let worker = self.worker();
        if reason.is_some() {
            worker.cancel(&operation);
        }
        if !worker.is_done(&operation) {
            // A message that is under way lets go of its buffer only when the peer answers.
            let cause = "was cut off, since a message could not be finished";
            match peer {
                Peer::To(rank) | Peer::From(Some(rank)) => self.disconnect([rank], cause),
                Peer::From(None) => self.disconnect(0..worker.size(), cause),
            }
        }
        let outcome = worker.wait(operation).map_err(|error| {
            let cause = reason.map_or_else(|| error.to_string(), str::to_owned);
            format!("{} failed: {cause}", name(peer))
        });
        self.finish(receipt, outcome.map(|status| Some(status.source)));
    }

    fn disconnect(&self, ranks: impl IntoIterator<Item = usize>, cause: &str) {
        let others = ranks.into_iter().filter(|&rank| rank != self.team.rank());
        // It fails only for a rank that the group does not have.
        others.for_each(|rank| _ = self.worker().disconnect(rank, cause));
    }

    /// Fails the calls that are left, and leaves the group.
    pub(super) fn close(mut self) {
        const REASON: &str = "the group was destroyed";
        while let Some((call, receipt)) = self.queued.pop_front() {
            self.finish(receipt, Err(format!("{} failed: {REASON}", call.kind)));
        }
        if self.running.is_some() {
            self.disconnect(
                0..self.team.size(),
                "was cut off when the group was destroyed",
            );
        }
        while self.running.is_some() {
            self.advance_collectives(false);
            std::thread::sleep(Duration::from_millis(1));
        }
        while !self.messages.is_empty() {
            self.end_message(0, Some(REASON));
        }
        // Leaving would wait until their hosts have acknowledged all that they were sent.
        self.disconnect(self.blamed.iter().copied(), "was given up on");
    }
}

fn name(peer: Peer) -> String {
    match peer {
        Peer::To(rank) => format!("send to rank {rank}"),
        Peer::From(Some(rank)) => format!("recv from rank {rank}"),
        Peer::From(None) => "recv from any rank".into(),
    }
}
