//! Runs a plan's steps until one blocks.
//!
//! A flag is stored with `Release` after its slot is written and loaded with `Acquire` before the
//! slot is read. `released` is stored with `Release` after the last read, and loaded with
//! `Acquire` before the slot is written again.

use std::collections::VecDeque;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Release};

use prun_transport::{Operation, Pattern};

use super::memory::{Turn, reached, stamp};
use super::{Channel, Members, bulk};
use crate::plan::{Plan, Ring, Round, Space, Span, Step};
use crate::reduce::Reducer;
use crate::{Error, ErrorKind, Result};

/// Looks at a flag before giving way to the transport, where ranks have their own cores.
const SPINS: usize = 512;

/// A call's buffers. They stay valid until the call has finished or `Executor::abandon` has run.
#[derive(Clone, Copy)]
pub(crate) struct Memory {
    pub(crate) input: *const u8,
    pub(crate) output: *mut u8,
    pub(crate) lens: [usize; 2],
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Poll {
    Done,
    /// Waiting for this member, through a message or else through a flag.
    Blocked {
        on: usize,
        message: bool,
    },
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
        team: &Members,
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
        let number = |round: Round| rounds[round.ring as usize] + round.index as u64;
        let turn = |round: Round| Turn {
            ring: round.ring,
            number: number(round),
            traded: plan.traded,
        };
        let address = |span: &Span| {
            let base = match span.space {
                Space::Input => private[0],
                Space::Output => private[1],
                Space::Scratch => private[2],
                Space::Slot(round, owner) => node.payload(owner as usize, turn(round)),
            };
            base.wrapping_add(span.offset)
        };
        let seized = |span: &Span| {
            plan.handed_over
                && matches!(span.space, Space::Slot(_, owner) if owner as usize != node.me)
        };
        let mut steps = plan.steps[self.next..].iter();
        while let Some(step) = steps.next() {
            let blocked = match step {
                Step::Copy { to, from } if to.len >= bulk::LEAST => {
                    let cold =
                        bulk::is_cold(to, from, plan.traded, memory.lens[0] + memory.lens[1]);
                    // SAFETY: as for a short copy.
                    unsafe { bulk::copy(address(to), address(from), to.len, cold, seized(from)) };
                    continue;
                }
                Step::Copy { to, from } => {
                    // SAFETY: a finished plan's spans lie within its reach, its scratch memory and
                    // the slots; the protocol above keeps other ranks off a slot meanwhile.
                    unsafe { copy(address(to), address(from), to.len) };
                    continue;
                }
                Step::Reduce {
                    to,
                    left,
                    right,
                    also,
                } if to.len >= bulk::LEAST || also.len > 0 => {
                    let also = if also.len > 0 {
                        address(also)
                    } else {
                        ptr::null_mut()
                    };
                    // SAFETY: as for a copy.
                    unsafe {
                        bulk::reduce(
                            reducer,
                            [address(to), also],
                            [address(left), address(right)],
                            to.len,
                            [seized(left), seized(right)],
                        )
                    };
                    continue;
                }
                Step::Reduce {
                    to, left, right, ..
                } => {
                    // SAFETY: as for a copy.
                    unsafe { reducer.apply(address(to), address(left), address(right), to.len) };
                    continue;
                }
                Step::Publish { round, phase } => {
                    let flag = node.flag(node.me, turn(*round));
                    flag.store(stamp(number(*round), *phase), Release);
                    continue;
                }
                Step::Release(round) => {
                    let released = &node.counters(node.me).released[round.ring as usize];
                    released.store(number(*round) + 1, Release);
                    continue;
                }
                Step::Warm(span) => {
                    bulk::prefetch(address(span), span.len, true);
                    continue;
                }
                Step::Claim(round) => self.claim(team, round.ring, number(*round)),
                Step::Await {
                    round,
                    local,
                    phase,
                } => await_flag(team, *local as usize, turn(*round), *phase),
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
    fn claim(&mut self, team: &Members, ring: Ring, round: u64) -> Poll {
        if round < self.released[ring as usize] + team.node.depth(ring) {
            return Poll::Done;
        }
        self.claim_afresh(team, ring, round)
    }

    #[inline(never)]
    fn claim_afresh(&mut self, team: &Members, ring: Ring, round: u64) -> Poll {
        let mut least = u64::MAX;
        for (local, &rank) in team.node.ranks.iter().enumerate() {
            least = least.min(team.node.counters(local).released[ring as usize].load(Acquire));
            if round >= least + team.node.depth(ring) {
                return Poll::Blocked {
                    on: rank,
                    message: false,
                };
            }
        }
        self.released[ring as usize] = least;
        Poll::Done
    }

    #[inline(never)]
    unsafe fn send(
        &mut self,
        team: &Members,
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
        let operation = started.map_err(|error| team.blame(peer, error))?;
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
        team: &Members,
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
        let operation = started.map_err(|error| team.blame(peer, error))?;
        self.messages.push_back(Message {
            operation,
            peer,
            expected: Some(len),
        });
        Ok(Poll::Done)
    }

    #[inline(never)]
    fn complete(&mut self, team: &Members) -> Result<Poll> {
        while let Some(message) = self.messages.pop_front() {
            let Message { peer, expected, .. } = message;
            if !team.worker.is_done(&message.operation) {
                self.messages.push_front(message);
                return Ok(Poll::Blocked {
                    on: peer,
                    message: true,
                });
            }
            let len = match team.worker.wait(message.operation) {
                Ok(status) | Err(prun_transport::Error::Truncated { status, .. }) => status.len,
                Err(error) => return Err(team.blame(peer, error)),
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
    /// its peer's answer, so an `absent` peer is cut off rather than awaited.
    pub(super) fn abandon(&mut self, team: &Members, absent: &[usize]) {
        while let Some(Message {
            operation, peer, ..
        }) = self.messages.pop_front()
        {
            team.worker.cancel(&operation);
            if absent.contains(&peer) && !team.worker.is_done(&operation) {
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
fn await_flag(team: &Members, local: usize, turn: Turn, phase: u16) -> Poll {
    let (flag, wanted) = (team.node.flag(local, turn), stamp(turn.number, phase));
    let mut spins = if team.shape.crowded { 0 } else { SPINS };
    while !reached(flag.load(Acquire), wanted) {
        if spins == 0 {
            return Poll::Blocked {
                on: team.node.ranks[local],
                message: false,
            };
        }
        spins -= 1;
    }
    Poll::Done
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
