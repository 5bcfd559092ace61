//! Finding out why a collective does not end, and telling the other members.
//!
//! A member may be waiting for a healthy one that has given up. So whoever meets a failure first
//! hand sends a notice to all, and blocked members read notices every few milliseconds.

use std::mem::ManuallyDrop;
use std::time::{Duration, Instant};

use prun_transport::{Operation, Pattern, Worker};
use serde::{Deserialize, Serialize};

use super::executor::Poll;
use super::{Channel, State, TeamInfo, WATCH_PERIOD};
use crate::error::name_ranks;
use crate::{Error, ErrorKind, Kind};

/// How long members get to answer a roll call, and notices get to leave.
const GRACE: Duration = Duration::from_secs(1);
/// A notice holds at most so many ranks and characters, and so fits `NOTICE_BYTES`.
const NOTICE_ITEMS: usize = 600;
const NOTICE_BYTES: usize = 8 << 10;

#[derive(Serialize, Deserialize)]
enum Notice {
    Failed(ErrorKind, Vec<usize>, String),
    /// Who is there? The sender has begun so many calls.
    RollCall(u64),
    Here(u64),
}

#[derive(Default)]
pub(super) struct Watch {
    looked: Option<Instant>,
    /// Where the team stood still, as calls finished and steps taken, and since when.
    stalled: Option<((u64, usize), Instant)>,
    /// Whether the awaited member was already lost at the last look.
    suspect: bool,
    /// Whether the failure came from another member, which has told everyone.
    is_from_peer: bool,
}

impl Watch {
    pub(super) fn is_due(&mut self) -> bool {
        let due = self
            .looked
            .is_none_or(|looked| looked.elapsed() >= WATCH_PERIOD);
        if due {
            self.looked = Some(Instant::now());
        }
        due
    }
}

impl TeamInfo {
    /// The error for a failed exchange with `peer`.
    #[cold]
    pub(super) fn peer_error(&self, peer: usize, error: prun_transport::Error) -> Error {
        match error {
            prun_transport::Error::PeerLost { rank, .. } if rank == peer => {
                Error::new(ErrorKind::MemberLost, vec![peer], error.to_string())
            }
            prun_transport::Error::PeerLost { .. } => Error::new(
                ErrorKind::MemberLost,
                vec![peer],
                format!("{error} (it is rank {peer} of this team)"),
            ),
            error => error.into(),
        }
    }
}

/// Notices on their way out.
struct Outbox<'a> {
    team: &'a TeamInfo,
    deadline: Instant,
    /// The bytes leak rather than dangle if a callback of the worker's panics.
    sending: Vec<(Operation, ManuallyDrop<Vec<u8>>)>,
}

impl<'a> Outbox<'a> {
    fn new(team: &'a TeamInfo) -> Self {
        Self {
            team,
            deadline: Instant::now() + GRACE,
            sending: Vec::new(),
        }
    }

    fn send(&mut self, to: usize, notice: &Notice) {
        let (team, bytes) = (self.team, postcard::to_stdvec(notice).unwrap_or_default());
        // SAFETY: `sending` keeps the bytes until `drop` has ended the operation.
        let started = unsafe {
            team.worker
                .start_send(team.job_ranks[to], team.tag(Channel::Notices), &bytes[..])
        };
        // A member that cannot be told is itself lost.
        self.sending.extend(
            started
                .ok()
                .map(|operation| (operation, ManuallyDrop::new(bytes))),
        );
    }

    fn send_to_all(&mut self, notice: &Notice) {
        let team = self.team;
        (0..team.topology.size())
            .filter(|&to| to != team.rank)
            .for_each(|to| self.send(to, notice));
    }

    /// Reads the notices that have come, and answers roll calls. `present` hears who has begun
    /// how many calls.
    fn read(&mut self, begun: u64, present: &mut dyn FnMut(usize, u64)) -> Option<Error> {
        while let Some((from, notice)) = next_notice(self.team) {
            match notice {
                Notice::Failed(kind, ranks, message) => {
                    return Some(Error::new(kind, ranks, message));
                }
                Notice::RollCall(theirs) => {
                    present(from, theirs);
                    self.send(from, &Notice::Here(begun));
                }
                Notice::Here(theirs) => present(from, theirs),
            }
        }
        None
    }
}

impl Drop for Outbox<'_> {
    fn drop(&mut self) {
        let worker: &Worker = &self.team.worker;
        let mut waiter = worker.waiter();
        for (operation, bytes) in self.sending.drain(..) {
            while !worker.is_done(&operation) && Instant::now() < self.deadline {
                let _ = waiter.pause(&[]);
            }
            worker.abandon(operation);
            drop(ManuallyDrop::into_inner(bytes));
        }
    }
}

fn next_notice(team: &TeamInfo) -> Option<(usize, Notice)> {
    let pattern = Pattern::any_source(team.tag(Channel::Notices));
    let waiting = team.worker.try_probe(pattern).ok()??;
    let mut bytes = vec![0; waiting.len.min(NOTICE_BYTES)];
    team.worker
        .recv(waiting.source, waiting.tag, &mut bytes)
        .ok()?;
    let from = team
        .job_ranks
        .iter()
        .position(|&rank| rank == waiting.source)?;
    Some((from, postcard::from_bytes(&bytes).ok()?))
}

/// Looks for a reason why a blocked call will never end.
#[cold]
pub(super) fn watch(team: &TeamInfo, state: &mut State, blocked: Poll) -> Option<Error> {
    if let Some(cause) = team.interrupt_hook.get().and_then(|hook| hook()) {
        // This bounds the wait for a busy peer to give up a message that is half sent.
        team.own_timeout.set(Some((GRACE, "an interruption")));
        let message = format!("rank {} {cause}", team.rank);
        return Some(Error::new(ErrorKind::Other, vec![team.rank], message));
    }
    let (on, message) = match blocked {
        Poll::Message(peer) => (peer, true),
        _ => (team.node.ranks[team.awaited_local(blocked)?], false),
    };
    let (position, watch) = ((state.finished, state.executor.next), &mut state.watch);
    let since = match watch.stalled {
        Some((stalled, since)) if stalled == position => since,
        _ => {
            watch.suspect = false;
            watch.stalled.insert((position, Instant::now())).1
        }
    };
    // A member may raise its flag and then leave, so the flag gets another look after the loss
    // is known. A message to or from a lost member fails by itself.
    if let Some(lost) = team
        .worker
        .check(team.job_ranks[on])
        .err()
        .filter(|_| !message)
    {
        return std::mem::replace(&mut watch.suspect, true).then(|| team.peer_error(on, lost));
    }
    watch.suspect = false;
    let mut outbox = Outbox::new(team);
    if let Some(error) = outbox.read(state.finished + 1, &mut |_, _| {}) {
        watch.is_from_peer = true;
        return Some(error);
    }
    let timeout = team.timeout().filter(|it| since.elapsed() >= it.0)?;
    Some(roll_call(outbox, state, on, timeout))
}

fn roll_call(mut outbox: Outbox, state: &mut State, on: usize, timeout: (Duration, &str)) -> Error {
    let (timeout, name) = timeout;
    let (team, begun) = (outbox.team, state.finished + 1);
    let mut here = vec![false; team.topology.size()];
    here[team.rank] = true;
    for (local, &rank) in team.node.ranks.iter().enumerate() {
        here[rank] |= team.node.entered(local) >= begun;
    }
    outbox.send_to_all(&Notice::RollCall(begun));
    let mut waiter = team.worker.waiter();
    while here.contains(&false) && Instant::now() < outbox.deadline {
        if let Some(error) = outbox.read(begun, &mut |rank, theirs| here[rank] |= theirs >= begun) {
            state.watch.is_from_peer = true;
            return error;
        }
        let _ = waiter.pause(&[]);
    }
    let absent: Vec<_> = (0..here.len()).filter(|&rank| !here[rank]).collect();
    let finding = match absent.len() {
        0 => format!(
            "all ranks have arrived, yet rank {} waits for rank {on}; PRUN_COLL_CHECK=1 finds calls that differ",
            team.rank
        ),
        1 => format!("{} has not arrived", name_ranks(&absent)),
        _ => format!("{} have not arrived", name_ranks(&absent)),
    };
    Error::new(
        ErrorKind::Timeout,
        absent,
        format!("no progress for {timeout:?} ({name}): {finding}"),
    )
}

/// Ends the team's life: tells the other members, and frees all calls' memory.
#[cold]
pub(super) fn fail(
    team: &TeamInfo,
    state: &mut State,
    during: Option<Kind>,
    mut error: Error,
) -> Error {
    if let Some(earlier) = &state.failure {
        return earlier.clone();
    }
    let mut outbox = Outbox::new(team);
    // A member that gave up and left is not the cause; its notice names the one that is.
    if error.kind() == ErrorKind::MemberLost && !state.watch.is_from_peer {
        team.worker.progress();
        if let Some(cause) = outbox.read(state.finished + 1, &mut |_, _| {}) {
            (error, state.watch.is_from_peer) = (cause, true);
        }
    }
    if !state.watch.is_from_peer {
        let ranks = error.ranks().iter().copied().take(NOTICE_ITEMS).collect();
        outbox.send_to_all(&Notice::Failed(
            error.kind(),
            ranks,
            error.to_string().chars().take(NOTICE_ITEMS).collect(),
        ));
    }
    drop(outbox);
    let absent = if error.kind() == ErrorKind::Timeout {
        error.ranks()
    } else {
        &[]
    };
    state.executor.abandon(team, absent);
    (state.stage, state.plans, state.cached) = Default::default();
    state.queue.clear();
    if let Some(kind) = during {
        error = Error::new(
            error.kind(),
            error.ranks().to_vec(),
            format!("{kind} failed: {error}"),
        );
    }
    state.failure.insert(error).clone()
}
