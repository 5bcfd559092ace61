//! Follows one client's requests just far enough to tell whether it waits in a collective.
//!
//! libpmix tells its host of a fence only when all the node's ranks are in it, so only their
//! traffic shows who is missing. Only that diagnosis, and going on without a lost rank, depend on
//! this reading.

use std::sync::Arc;

use crate::Process;
use crate::job::Job;

/// The sender's index, a tag, the body's length and padding, in four bytes each.
const HEADER: usize = 16;
/// A greeting fits well within this, and a request has its command within that.
const GREETING: usize = 2048;
const COMMAND: usize = 5;
/// Fence, connect, disconnect, and a group's construct and destruct.
const COLLECTIVES: [u8; 5] = [3, 10, 11, 24, 28];

#[derive(Default)]
pub(super) struct Watch {
    /// The start of the client's first message, once that is through.
    greeting: Option<Box<[u8]>>,
    /// The start of the message that is passing, and how much of it has passed.
    start: Vec<u8>,
    passed: usize,
    /// The tag of the collective that awaits its answer.
    awaited: Option<[u8; 4]>,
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

    /// Bytes from the client.
    pub(super) fn asked(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let part;
            (part, bytes) = bytes.split_at(bytes.len().min(self.length() - self.passed));
            let wanted = HEADER + self.greeting.as_ref().map_or(GREETING, |_| COMMAND);
            self.start
                .extend(part.iter().take(wanted - self.start.len()));
            self.passed += part.len();
            if self.passed == self.length() {
                self.finish_message();
            }
        }
    }

    fn finish_message(&mut self) {
        self.passed = 0;
        if self.greeting.is_none() {
            self.greeting = Some(std::mem::take(&mut self.start).into());
            return;
        }
        // A command follows its count of one, which PMIx 4 and later write in a single byte.
        if let [2, command, ..] | [0, 0, 0, 1, command] = self.start[HEADER..]
            && COLLECTIVES.contains(&command)
        {
            self.awaited = self.start[4..8].try_into().ok();
        }
        self.start.clear();
    }

    /// Bytes for the client. An answer's header repeats the request's tag.
    pub(super) fn told(&mut self, bytes: &[u8]) {
        self.awaited
            .take_if(|tag| bytes.windows(4).any(|word| word == tag));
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
        self.awaited?;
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
        let fence = message(102, 3u32.to_be_bytes(), &[2, 3, 0]);
        for size in [1, 7, 16, 5000] {
            let mut watch = Watch::default();
            let mut send = |bytes: &[u8]| {
                bytes.chunks(size).for_each(|part| watch.asked(part));
                watch.waiter(&jobs).map(|process| process.rank)
            };
            assert_eq!(send(&[&greeting[..], &commit].concat()), None);
            assert_eq!(send(&fence), Some(1));
            watch.told(&message(0, [0; 4], b"an event"));
            assert!(watch.waiter(&jobs).is_some());
            watch.told(&message(102, [0; 4], b""));
            assert!(watch.waiter(&jobs).is_none());
        }
    }
}
