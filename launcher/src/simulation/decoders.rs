//! Damaged and misplaced frames: each is refused or survived, never a panic.

use std::time::Instant;

use super::{World, decode, job};
use crate::relay::{Action, Parent, Relay};
use crate::root::Root;
use crate::spec::{Goal, Spec};
use crate::wire::frame::{Decoder, FrameError, encode};
use crate::wire::node_event::{NodeEvent, Step};
use crate::wire::{Chunk, Down, Proc, Up, WINDOW};

fn try_decode<M: serde::de::DeserializeOwned>(bytes: &[u8]) -> Result<Option<M>, FrameError> {
    Decoder::default()
        .feed(bytes)
        .into_iter()
        .next()
        .transpose()
}

/// The head of a job on four hosts, with two children that are up.
fn head(now: Instant) -> (Root, Relay) {
    let spec = Spec::resolve(&job(4, 2, 2), Goal::Run).unwrap();
    let start = spec.start("prun".into());
    let mut relay = Relay::new(now, start.clone());
    (1..=2).for_each(|port| relay.handle_connected(port));
    (Root::new(now, spec, start), relay)
}

#[test]
fn text_a_huge_length_and_a_bad_body_are_each_refused() {
    assert_eq!(
        try_decode::<Up>(b"hello").unwrap_err(),
        FrameError::Stray("hello".into())
    );
    assert_eq!(
        try_decode::<Up>(b"\xa7\xff\xff\xff\xff").unwrap_err(),
        FrameError::Oversized(0xffff_ffff)
    );
    assert_eq!(
        try_decode::<Up>(b"\xa7\x01\0\0\0\x7f").unwrap_err(),
        FrameError::Malformed
    );
    assert!(matches!(
        try_decode::<Up>(&encode(&Up::Done(300))[..6]),
        Ok(None)
    ));
}

#[test]
fn a_stream_reads_the_same_however_it_is_cut() {
    let messages = [0, 1, 300, 4, 0, 70].map(|length| vec![0xA7u8; length]);
    let stream: Vec<_> = messages.iter().flat_map(encode).collect();
    for size in 1..=stream.len() {
        let mut decoder = Decoder::default();
        let read = stream
            .chunks(size)
            .flat_map(|piece| decoder.feed::<Vec<u8>>(piece));
        assert!(read.eq(messages.clone().map(Ok)), "pieces of {size}");
    }
}

#[test]
fn a_child_that_ignores_its_credit_is_cut_off() {
    let now = Instant::now();
    let (_, mut relay) = head(now);
    let chunk = Chunk {
        proc: Proc { job: 0, rank: 0 },
        stream: crate::Stream::Stdout,
        bytes: vec![0; WINDOW].into(),
    };
    (0..2).for_each(|_| relay.handle_up(now, 1, Up::Output(chunk.clone())));
    let is_loss = |news: &NodeEvent| matches!(news, NodeEvent::HostError(host_error) if host_error.step == Step::Lost && host_error.node == 0);
    assert!(
        std::iter::from_fn(|| relay.poll(now)).any(
            |action| matches!(action, Action::Up(Up::Events(news)) if news.iter().any(is_loss))
        )
    );
}

#[test]
fn mutations_of_a_real_conversation_cause_no_panic() {
    let mut world = World::new(&job(4, 2, 2), "package:2 core:2 pu:2", 0);
    world.frames = Some(Vec::new());
    world.run();
    let frames = world.frames.unwrap();
    assert!(matches!(decode(&frames[0]), Down::Start(_)));
    let (mut random, now) = (fastrand::Rng::with_seed(7), Instant::now());
    let (mut taken, mut refused) = (0, 0);
    for _ in 0..300 {
        let (mut root, mut relay) = head(now);
        for mut frame in frames.iter().cloned() {
            for _ in 0..random.usize(..8).saturating_sub(5) {
                let at = random.usize(5..frame.len());
                frame[at] = [0, 1, 2, 0x7f, 0xff, random.u8(..)][random.usize(..6)];
            }
            match (try_decode::<Up>(&frame), try_decode::<Down>(&frame)) {
                (Ok(Some(message)), _) => {
                    taken += 1;
                    relay.handle_up(now, random.usize(1..=2), message.clone());
                    if matches!(message, Up::Events(_) | Up::Output(_)) {
                        root.handle_up(now, message);
                    }
                }
                (_, Ok(Some(message))) => relay.handle_down(message),
                _ => refused += 1,
            }
            while relay.poll(now).is_some() || root.poll(now).is_some() {}
        }
        root.conclude(now);
    }
    assert!(
        taken > 1000 && refused > 500,
        "{taken} taken, {refused} refused"
    );
}
