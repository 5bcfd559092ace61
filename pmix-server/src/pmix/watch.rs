//! Follows one client's requests just far enough to tell in which collectives it waits.
//!
//! libpmix tells its host of a fence only when all the node's ranks are in it, so only their
//! traffic shows who is missing. Only that diagnosis, and going on without a lost rank, depend on
//! this reading.

use std::sync::Arc;

use super::ffi::ERR_PARTIAL_SUCCESS;
use crate::Process;
use crate::job::Job;

/// The sender's index, a tag, the body's length and padding, in four bytes each.
const HEADER: usize = 16;
/// A greeting fits well within this, and a request has its command within that.
const GREETING: usize = 2048;
const COMMAND: usize = 5;
const FENCE: u8 = 3;
const CONNECT: u8 = 10;
const DISCONNECT: u8 = 11;
const CONSTRUCT: u8 = 24;
const DESTRUCT: u8 = 28;
const COLLECTIVES: [u8; 5] = [FENCE, CONNECT, DISCONNECT, CONSTRUCT, DESTRUCT];
/// A count of one, as PMIx 4 and later write it.
const ONE: u8 = 2;
/// A small negative status takes one byte, whose lowest bit is the sign.
const PARTIAL_SUCCESS: u8 = (!ERR_PARTIAL_SUCCESS as u8) << 1 | 1;

/// A client's request for a collective, until it is answered.
pub(super) struct Awaited {
    tag: [u8; 4],
    body: Vec<u8>,
    /// Whether it is the client's first, as that of `MPI_Init` is.
    pub(super) is_first: bool,
    /// Whether it goes without a member. An answer of success is then corrected: libpmix 5.0 gives
    /// that to all but one client of a fence, and 4.2 to all of a group.
    pub(super) is_partial: bool,
}

impl Awaited {
    /// A name as the request would have it: after its length, so that no longer one matches.
    fn packed(&self, name: &[u8]) -> Vec<u8> {
        let length = name.len() as i32 + 1;
        let length = match self.body[0] {
            ONE => postcard::to_stdvec(&length).expect("a number always serialises"),
            _ => length.to_be_bytes().into(),
        };
        [&length, name, b"\0"].concat()
    }

    /// Whether it makes or ends the group called `name`.
    pub(super) fn is_about(&self, name: &[u8]) -> bool {
        self.group().is_some()
            && self
                .body
                .get(3..)
                .is_some_and(|rest| rest.starts_with(&self.packed(name)))
    }

    /// The ranks that it names of the job or the group called `name`; a wildcard is one of them.
    pub(super) fn ranks_of(&self, name: &[u8]) -> Vec<u32> {
        let name = self.packed(name);
        let places = self.body.windows(name.len()).enumerate();
        let rank_after = |(at, _)| {
            let rest: &[u8] = &self.body[at + name.len()..];
            match self.body[0] {
                ONE => postcard::take_from_bytes(rest).ok().map(|(rank, _)| rank),
                _ => rest.first_chunk().copied().map(u32::from_be_bytes),
            }
        };
        places
            .filter(|(_, text)| *text == name)
            .filter_map(rank_after)
            .collect()
    }

    /// The start of the request up to the end of the group's name, if it makes or ends a group.
    pub(super) fn group(&self) -> Option<&[u8]> {
        matches!(self.body[..], [ONE, CONSTRUCT | DESTRUCT, ..])
            .then(|| self.body.split(|&byte| byte == 0).next())?
    }

    /// The whole message, for another client to send.
    pub(super) fn message(&self) -> Vec<u8> {
        let length = (self.body.len() as u32).to_be_bytes();
        [&[0; 4], &self.tag, &length, &[0; 4], &self.body[..]].concat()
    }

    /// `answer` starts at the tag of its header.
    fn correct(&self, answer: &mut [u8]) {
        if let Some([ONE, status @ 0, ..]) = answer.get_mut(HEADER - 4..)
            && self.is_partial
        {
            *status = PARTIAL_SUCCESS;
        }
    }
}

#[derive(Default)]
pub(super) struct Watch {
    /// The start of the client's first message, once that is through.
    greeting: Option<Box<[u8]>>,
    /// The start of the message that is passing, and how much of it has passed.
    start: Vec<u8>,
    passed: usize,
    pub(super) awaited: Vec<Awaited>,
    any_collective: bool,
}

impl Watch {
    /// The whole length of the message that is passing, as far as it is known.
    fn length(&self) -> usize {
        let Some(&[.., a, b, c, d, _, _, _, _]) = self.start.first_chunk::<HEADER>() else {
            return HEADER;
        };
        let body = match self.greeting {
            None => u32::from_ne_bytes([a, b, c, d]),
            Some(_) => u32::from_be_bytes([a, b, c, d]),
        };
        HEADER + body as usize
    }

    /// Whether the message that is passing is known to ask for a collective.
    fn is_collective(&self) -> bool {
        // A command follows its count of one, which earlier releases write in four bytes.
        let body = self.start.get(HEADER..).filter(|_| self.greeting.is_some());
        matches!(body, Some([ONE, command, ..] | [0, 0, 0, 1, command, ..]) if COLLECTIVES.contains(command))
    }

    /// Takes bytes from the client, and says whether they complete a request for a collective.
    pub(super) fn asked(&mut self, mut bytes: &[u8]) -> bool {
        let before = self.awaited.len();
        while !bytes.is_empty() {
            let part;
            (part, bytes) = bytes.split_at(bytes.len().min(self.length() - self.passed));
            let wanted = HEADER + self.greeting.as_ref().map_or(GREETING, |_| COMMAND);
            let (head, tail) =
                part.split_at(part.len().min(wanted.saturating_sub(self.start.len())));
            self.start.extend(head);
            if self.is_collective() {
                self.start.extend(tail);
            }
            self.passed += part.len();
            if self.passed == self.length() {
                self.finish_message();
            }
        }
        self.awaited.len() > before
    }

    fn finish_message(&mut self) {
        self.passed = 0;
        if self.greeting.is_none() {
            self.greeting = Some(std::mem::take(&mut self.start).into());
            return;
        }
        if self.is_collective() {
            self.awaited.push(Awaited {
                tag: std::array::from_fn(|at| self.start[4 + at]),
                body: self.start.split_off(HEADER),
                is_first: !std::mem::replace(&mut self.any_collective, true),
                is_partial: false,
            });
            self.start.shrink_to(HEADER + COMMAND);
        }
        self.start.clear();
    }

    /// Bytes for the client. An answer's header repeats the request's tag.
    pub(super) fn told(&mut self, bytes: &mut [u8]) {
        self.awaited.retain(|awaited| {
            let at = bytes.windows(4).position(|word| word == awaited.tag);
            at.inspect(|&at| awaited.correct(&mut bytes[at..]))
                .is_none()
        });
    }

    /// Where the greeting has the rank, if the client is of this job: after the job's name and a NUL.
    fn rank_at(&self, job: &Job) -> Option<usize> {
        let name = [job.spec.name.as_bytes(), b"\0"].concat();
        let mut texts = self.greeting.as_ref()?.windows(name.len());
        Some(texts.position(|text| text == name)? + name.len())
    }

    /// The client's rank, if it is of this job.
    pub(super) fn rank_in(&self, job: &Job) -> Option<u32> {
        let rank = self.greeting.as_ref()?[self.rank_at(job)?..].first_chunk()?;
        Some(u32::from_be_bytes(*rank))
    }

    /// How a rank of `job` would greet, if this client is of `own`.
    pub(super) fn greeting_as(&self, own: &Job, job: &Job, rank: u32) -> Option<Vec<u8>> {
        let whole = self
            .greeting
            .as_ref()
            .filter(|greeting| greeting.len() < HEADER + GREETING)?;
        let at = self.rank_at(own)?;
        let (before, after) = (&whole[..at - own.spec.name.len() - 1], whole.get(at + 4..)?);
        let mut greeting = [
            before,
            job.spec.name.as_bytes(),
            b"\0",
            &rank.to_be_bytes(),
            after,
        ]
        .concat();
        let length = greeting.len().checked_sub(HEADER)? as u32;
        greeting[8..12].copy_from_slice(&length.to_ne_bytes());
        Some(greeting)
    }

    /// The client, if it waits.
    pub(super) fn waiter(&self, jobs: &[Arc<Job>]) -> Option<Process> {
        self.awaited.first()?;
        jobs.iter()
            .find_map(|job| Some(job.id.rank(self.rank_in(job)?)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn message(tag: u32, length: [u8; 4], body: &[u8]) -> Vec<u8> {
        [&[0; 4], &tag.to_be_bytes(), &length, &[0; 4], body].concat()
    }

    #[test]
    fn a_fence_is_seen_however_the_bytes_are_cut() {
        let jobs = [crate::job::sample(&[0, 0], 0)];
        let greeting = message(u32::MAX, 17u32.to_ne_bytes(), b"native\0job@1\0\0\0\0\x01");
        let commit = message(101, 900u32.to_be_bytes(), &[2; 900]);
        let members = b"\x02\x03\x02\x02\x04\x0cjob@1\0\x01\x0cjob@1\0\xac\x02\x02\0";
        let fence = message(102, (members.len() as u32).to_be_bytes(), members);
        for size in [1, 7, 16, 5000] {
            let mut watch = Watch::default();
            let mut send = |bytes: &[u8]| {
                bytes.chunks(size).for_each(|part| _ = watch.asked(part));
                watch.waiter(&jobs).map(|process| process.rank)
            };
            assert_eq!(send(&[&greeting[..], &commit].concat()), None);
            assert_eq!(send(&fence), Some(1));
            assert_eq!(watch.awaited[0].ranks_of(b"job@1"), [1, 300]);
            assert_eq!(watch.awaited[0].ranks_of(b"ob@1"), []);
            watch.told(&mut message(0, [0; 4], b"an event"));
            assert!(watch.waiter(&jobs).is_some());
            watch.told(&mut message(102, [0; 4], b""));
            assert!(watch.waiter(&jobs).is_none());
        }
    }
}
