//! Runs a plan's steps until one blocks.

use std::collections::VecDeque;
use std::ptr;
use std::time::Duration;

use prun_transport::{Operation, Pattern};

use super::segment::TeamRound;
use super::{Channel, TeamInfo, bulk};
use crate::plan::{Plan, Round, Space, Span, Step};
use crate::reduce::Reducer;
use crate::{Error, ErrorKind, Result};

/// Looks at a flag before giving way to the transport, where ranks have their own cores.
const SPINS: usize = 64;

/// A call's buffers. They stay valid until the call has finished or `Executor::abandon` has run.
#[derive(Clone, Copy)]
pub(crate) struct Memory {
    pub(crate) input: *const u8,
    pub(crate) output: *mut u8,
    pub(crate) lens: [usize; 2],
}

/// Whether a plan has ended, or what it waits for.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Poll {
    #[default]
    Done,
    /// A message to or from this member.
    Message(usize),
    /// The flag of this local rank.
    Flag(usize),
    /// The node's release of the round that last used this round's slots.
    Claim(TeamRound),
}

impl TeamInfo {
    /// The local rank that a plan waits for through shared memory, if there is one.
    pub(super) fn awaited_local(&self, blocked: Poll) -> Option<usize> {
        match blocked {
            Poll::Flag(local) => Some(local),
            Poll::Claim(round) => self.node.laggard(round),
            Poll::Done | Poll::Message(_) => None,
        }
    }

    /// Has the rank that a plan waits for end this rank's sleep. A message does that by itself.
    #[cold]
    pub(super) fn request_wake(&self, blocked: Poll) {
        if let Some(local) = self.awaited_local(blocked) {
            self.node.request_wake(local);
        }
    }

    #[inline(always)]
    fn wake_sleepers(&self) {
        #[cold]
        #[inline(never)]
        fn wake(team: &TeamInfo) {
            (team.node.take_sleepers()).for_each(|rank| team.worker.wake(team.job_ranks[rank]));
        }
        if self.node.has_sleepers() {
            wake(self);
        }
    }
}

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Line(#[allow(dead_code)] [u8; 64]);

struct Message {
    operation: Operation,
    peer: usize,
    /// The length that a receive must have.
    expected: Option<usize>,
}

#[derive(Default)]
pub(super) struct Executor {
    /// The step to run next.
    pub(super) next: usize,
    /// Rounds that earlier plans used on each ring.
    rounds: [u64; 2],
    /// Rounds that the whole node is known to have released.
    released: [u64; 2],
    messages: VecDeque<Message>,
    scratch: Vec<Line>,
}

impl Executor {
    /// Gets ready for a plan; the one before it has finished.
    #[inline(always)]
    pub(super) fn begin(&mut self, plan: &Plan, memory: &Memory) {
        assert!(plan.reach[0] <= memory.lens[0] && plan.reach[1] <= memory.lens[1]);
        self.next = 0;
        if plan.scratch > size_of_val(&self.scratch[..]) {
            self.scratch = vec![Line([0; 64]); plan.scratch.div_ceil(size_of::<Line>())];
        }
    }

    /// # Safety
    /// `begin` was called with this plan and memory, which is still valid.
    pub(super) unsafe fn advance(
        &mut self,
        team: &TeamInfo,
        plan: &Plan,
        memory: &Memory,
        reducer: &Reducer,
    ) -> Result<Poll> {
        let (node, rounds) = (&team.node, self.rounds);
        let private = [
            memory.input.cast_mut(),
            memory.output,
            self.scratch.as_mut_ptr().cast(),
        ];
        let in_team = |round: Round| TeamRound {
            ring: round.ring,
            number: rounds[round.ring as usize] + round.index as u64,
        };
        let address = |span: &Span| {
            let base = match span.space {
                Space::Input => private[0],
                Space::Output => private[1],
                Space::Scratch => private[2],
                Space::Slot(round, owner) => {
                    node.payload(owner as usize, in_team(round), plan.swaps_slots)
                }
            };
            base.wrapping_add(span.offset)
        };
        // Out of a slot, the output is final.
        let streams = |to: &Span, from: &Span| {
            memory.lens[1] >= bulk::STREAMED_FROM
                && matches!((to.space, from.space), (Space::Output, Space::Slot(..)))
        };
        let mut steps = plan.steps[self.next..].iter();
        while let Some(step) = steps.next() {
            let blocked = match step {
                Step::Copy { to, from } => {
                    // SAFETY: a finished plan's spans lie within its reach, its scratch memory and
                    // the slots, and the flags keep other ranks off a slot meanwhile.
                    unsafe {
                        match streams(to, from) {
                            true => bulk::stream(address(to), address(from), to.len),
                            false => copy(address(to), address(from), to.len),
                        }
                    }
                    continue;
                }
                &Step::Strided {
                    ref to,
                    ref from,
                    count,
                    strides,
                } => {
                    // SAFETY: as for a copy; the first and the last were checked.
                    unsafe { copy_strided([address(to), address(from)], to.len, count, strides) };
                    continue;
                }
                Step::Reduce {
                    to,
                    left,
                    right,
                    also,
                } => {
                    let (sum, [left, right]) = (
                        address(to),
                        [left, right].map(|it| address(it).cast_const()),
                    );
                    // SAFETY: as for a copy.
                    unsafe {
                        if also.len == 0 {
                            reducer.apply(sum, left, right, to.len);
                        } else {
                            let both = [sum, address(also)];
                            bulk::reduce_twice(
                                reducer,
                                both,
                                [left, right],
                                to.len,
                                streams(also, to),
                            );
                        }
                    }
                    continue;
                }
                Step::Publish { round, phase } => {
                    node.publish(in_team(*round), *phase);
                    team.wake_sleepers();
                    continue;
                }
                Step::Arrive {
                    round,
                    counter,
                    skip,
                    to,
                    from,
                } => {
                    // SAFETY: as for a copy.
                    let deposit = || unsafe { copy(address(to), address(from), to.len) };
                    if !node.arrive(*counter as usize, in_team(*round), deposit) {
                        steps = steps.as_slice()[*skip as usize..].iter();
                    }
                    continue;
                }
                Step::Claim(round) => self.claim(team, in_team(*round)),
                Step::Release(round) => self.release(team, in_team(*round)),
                Step::Await {
                    round,
                    local,
                    phase,
                } => await_flag(team, *local as usize, in_team(*round), *phase),
                // SAFETY: as for a copy; the span stays valid until `Wait` or `abandon`.
                Step::Send { to, data } => unsafe {
                    self.send(team, *to as usize, address(data), data.len)?
                },
                // SAFETY: likewise.
                Step::Recv { from, data } => unsafe {
                    self.recv(team, *from as usize, address(data), data.len)?
                },
                Step::Wait => self.complete(team)?,
            };
            if blocked != Poll::Done {
                self.next = plan.steps.len() - steps.len() - 1;
                return Ok(blocked);
            }
        }
        self.rounds = [
            rounds[0] + plan.rounds[0] as u64,
            rounds[1] + plan.rounds[1] as u64,
        ];
        Ok(Poll::Done)
    }

    #[inline(always)]
    fn claim(&mut self, team: &TeamInfo, round: TeamRound) -> Poll {
        let (released, depth) = (
            &mut self.released[round.ring as usize],
            team.node.depth(round.ring),
        );
        if round.number >= *released + depth {
            *released = team.node.released(round.ring);
            if round.number >= *released + depth {
                return Poll::Claim(round);
            }
        }
        Poll::Done
    }

    #[inline(always)]
    fn release(&mut self, team: &TeamInfo, round: TeamRound) -> Poll {
        if team.node.ends_batch(round) && self.claim(team, round) != Poll::Done {
            return Poll::Claim(round);
        }
        team.node.release(round);
        team.wake_sleepers();
        Poll::Done
    }

    #[inline(never)]
    unsafe fn send(
        &mut self,
        team: &TeamInfo,
        peer: usize,
        data: *const u8,
        len: usize,
    ) -> Result<Poll> {
        let (data, tag) = (
            ptr::slice_from_raw_parts(data, len),
            team.tag(Channel::Data),
        );
        // SAFETY: the caller keeps `data` as it is until the message is complete or abandoned.
        let started = unsafe { team.worker.start_send(team.job_ranks[peer], tag, data) };
        let operation = started.map_err(|error| team.peer_error(peer, error))?;
        self.messages.push_back(Message {
            operation,
            peer,
            expected: None,
        });
        Ok(Poll::Done)
    }

    #[inline(never)]
    unsafe fn recv(
        &mut self,
        team: &TeamInfo,
        peer: usize,
        data: *mut u8,
        len: usize,
    ) -> Result<Poll> {
        let pattern = Pattern::new(team.job_ranks[peer], team.tag(Channel::Data));
        // SAFETY: the caller leaves `data` alone until the message is complete or abandoned.
        let started = unsafe {
            team.worker
                .start_recv(pattern, ptr::slice_from_raw_parts_mut(data, len))
        };
        let operation = started.map_err(|error| team.peer_error(peer, error))?;
        self.messages.push_back(Message {
            operation,
            peer,
            expected: Some(len),
        });
        Ok(Poll::Done)
    }

    #[inline(never)]
    fn complete(&mut self, team: &TeamInfo) -> Result<Poll> {
        while let Some(message) = self.messages.pop_front() {
            let Message { peer, expected, .. } = message;
            if !team.worker.is_done(&message.operation) {
                self.messages.push_front(message);
                return Ok(Poll::Message(peer));
            }
            let len = match team.worker.wait(message.operation) {
                Ok(status) | Err(prun_transport::Error::Truncated { status, .. }) => status.len,
                Err(error) => return Err(team.peer_error(peer, error)),
            };
            if let Some(expected) = expected.filter(|&expected| expected != len) {
                let message = format!(
                    "rank {peer} sent {len} bytes where rank {} expected {expected}: \
                     they disagree about the call, and PRUN_COLL_CHECK=1 will say how",
                    team.rank
                );
                return Err(Error::new(
                    ErrorKind::Mismatch,
                    vec![peer, team.rank],
                    message,
                ));
            }
        }
        Ok(Poll::Done)
    }

    /// Ends all messages, after which nothing touches the call's buffers. A half-sent one needs
    /// its peer's answer, so an `absent` peer is cut off rather than awaited, and so is one that
    /// does not answer within the timeout.
    pub(super) fn abandon(&mut self, team: &TeamInfo, absent: &[usize]) {
        while let Some(Message {
            operation, peer, ..
        }) = self.messages.pop_front()
        {
            team.worker.cancel(&operation);
            let patience = match absent.contains(&peer) {
                true => Duration::ZERO,
                false => team.timeout().map_or(Duration::MAX, |it| it.0),
            };
            let mut waiter = team.worker.waiter();
            while !team.worker.is_done(&operation) && waiter.elapsed() < patience {
                let _ = waiter.pause(&[]);
            }
            drop(waiter);
            if !team.worker.is_done(&operation) {
                let _ = team.worker.disconnect(
                    team.job_ranks[peer],
                    "was cut off after a collective timed out",
                );
            }
            team.worker.abandon(operation);
        }
    }
}

#[inline(always)]
fn await_flag(team: &TeamInfo, local: usize, round: TeamRound, phase: u16) -> Poll {
    let has_published = team.node.has_published(local, round, phase);
    let mut spins = if team.topology.crowded { 0 } else { SPINS };
    while !has_published() {
        if spins == 0 {
            return Poll::Flag(local);
        }
        spins -= 1;
        // It leaves the core to its other hardware thread, which may be the rank that is awaited.
        std::hint::spin_loop();
    }
    Poll::Done
}

/// # Safety
/// Both pointers hold `len` bytes at each of `count` strides.
#[inline(never)]
unsafe fn copy_strided([to, from]: [*mut u8; 2], len: usize, count: usize, strides: [isize; 2]) {
    for i in 0..count as isize {
        // SAFETY: the caller's promise.
        unsafe { copy(to.offset(i * strides[0]), from.offset(i * strides[1]), len) };
    }
}

/// `memmove`, without the call for one or two words.
///
/// # Safety
/// Both pointers hold `len` bytes.
#[inline(always)]
unsafe fn copy(to: *mut u8, from: *const u8, len: usize) {
    // SAFETY: all accesses lie within the first `len` bytes.
    unsafe {
        match len {
            8 => ptr::copy(from, to, 8),
            4 => ptr::copy(from, to, 4),
            16 => ptr::copy(from, to, 16),
            _ => ptr::copy(from, to, len),
        }
    }
}
