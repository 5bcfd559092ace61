//! Hosts that fall silent and links that are slow, under the default settings.

use std::time::Duration;

use super::ranks::line;
use super::{Packet, ROOT, World, job};
use crate::wire::Node;
use crate::{Exit, Job};

const HOSTS: u32 = 4;
/// When a fault begins, by which time all ranks run.
const FAULT: u64 = 10;

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// A job whose ranks run until they are told to exit.
fn waiting(job: &Job) -> World {
    let mut world = World::new(job, "package:1 core:2 pu:1", 0);
    world.ranks_wait = true;
    world
}

impl World {
    fn at_second(&mut self, second: u64, to: Node, packet: Packet) {
        self.at(self.start + seconds(second), to, packet);
    }

    fn cut_off(&mut self, node: Node, length: u64) {
        let begin = self.start + seconds(FAULT);
        self.outage = Some((node, begin..begin + seconds(length)));
    }

    /// Runs the job, and gives the whole seconds that it took, its status and its report.
    fn end_of_job(mut self) -> (u64, u8, String) {
        self.run();
        let took = (self.ended.unwrap() - self.start).as_secs();
        let failure = self.outcome().failure.expect("a failure");
        (took, failure.status(), failure.to_string())
    }
}

#[test]
fn an_outage_of_up_to_three_minutes_ends_nothing_and_is_told_once() {
    for (length, fanout) in [(5, 1), (20, 1), (60, 1), (120, 1), (120, 32), (180, 2)] {
        let mut world = waiting(&job(HOSTS, 1, fanout));
        world.cut_off(1, length);
        for node in 0..HOSTS {
            world.at_second(250, node, Packet::Exit(Exit::Code(0)));
        }
        world.run();
        match &world.notes[..] {
            [] => assert!(length < 30),
            [(silent, told), (back, _)] => {
                assert!(silent.starts_with("n1: silent for 30 s;"), "{silent}");
                assert!((30..34).contains(&(told.as_secs() - FAULT)), "{told:?}");
                assert!(back.starts_with("n1: back after"), "{back}");
            }
            notes => panic!("{length} s: {notes:?}"),
        }
        let outcome = world.outcome();
        assert!(World::all_succeeded(&outcome), "{length} s: {outcome:?}");
        assert!(outcome.failure.is_none(), "{length} s: {outcome:?}");
    }
}

#[test]
fn five_minutes_of_silence_end_the_job() {
    let mut world = waiting(&job(HOSTS, 1, 2));
    world.at_second(FAULT, 1, Packet::Unplug);
    let (took, status, report) = world.end_of_job();
    assert!((300..304).contains(&(took - FAULT)), "{took}");
    assert_eq!(status, 125);
    assert!(
        report.starts_with("n1: lost: no answer for 300 s;"),
        "{report}"
    );
}

#[test]
fn a_job_that_ends_does_not_wait_for_a_silent_host_and_names_it() {
    for delay in [0, 1, 5, 20, 100] {
        let moment = FAULT + delay;
        for wanted in [7, 124, 130] {
            let mut job = job(HOSTS, 1, 2);
            job.grace = seconds(30);
            job.timeout = (wanted == 124).then(|| seconds(moment));
            let mut world = waiting(&job);
            world.at_second(FAULT, 1, Packet::Unplug);
            match wanted {
                7 => world.at_second(moment, 2, Packet::Exit(Exit::Code(7))),
                130 => world.at_second(moment, ROOT, Packet::Stop(libc::SIGINT)),
                _ => {}
            }
            let (took, status, report) = world.end_of_job();
            assert!(took <= (FAULT + 12).max(moment + 3), "{took}: {report}");
            assert_eq!(status, wanted, "{report}");
            assert!(report.contains("n1: lost: no answer"), "{report}");
            let is_first = report.starts_with("n1: not responding when a rank failed");
            assert_eq!(is_first, wanted == 7, "{report}");
        }
    }
}

#[test]
fn a_failure_behind_an_outage_is_put_down_to_it_and_a_later_one_is_not() {
    for (moment, is_named) in [(FAULT + 15, true), (FAULT + 100, false)] {
        let mut world = waiting(&job(HOSTS, 1, 2));
        world.cut_off(1, 20);
        world.at_second(moment, 1, Packet::Exit(Exit::Code(7)));
        let (_, status, report) = world.end_of_job();
        assert_eq!(status, 7);
        assert_eq!(
            report.starts_with("n1: not responding"),
            is_named,
            "{report}"
        );
    }
}

/// Every rank writes this many lines, which take 40 s in all over 400 kbit/s.
const LINES: u32 = 8;

fn behind_a_slow_link(job: &Job) -> World {
    let mut world = waiting(job);
    world.lines = LINES;
    world.bottleneck = Some((50_000, world.start));
    world
}

#[test]
fn all_output_arrives_over_a_slow_link_however_the_job_ends() {
    for (wanted, fanout) in [(7, 32), (124, 32), (130, 32), (130, 1)] {
        let mut job = job(HOSTS, 1, fanout);
        job.grace = Duration::ZERO;
        job.timeout = (wanted == 124).then(|| seconds(FAULT));
        let mut world = behind_a_slow_link(&job);
        match wanted {
            7 => world.at_second(FAULT, 0, Packet::Exit(Exit::Code(7))),
            130 => world.at_second(FAULT, ROOT, Packet::Stop(libc::SIGINT)),
            _ => {}
        }
        world.run();
        let written: Vec<_> = (0..LINES).map(|number| line(0, number)).collect();
        assert!(world.output[&0] == written.concat());
        let outcome = world.outcome();
        assert_eq!(outcome.status(), wanted);
        assert!(outcome.ranks.iter().all(|rank| rank.exit.is_some()));
    }
}

#[test]
fn a_second_order_to_stop_does_not_wait_for_a_slow_link() {
    let mut world = behind_a_slow_link(&job(HOSTS, 1, 32));
    world.at_second(FAULT, ROOT, Packet::Stop(libc::SIGINT));
    world.at_second(FAULT + 1, ROOT, Packet::Stop(libc::SIGKILL));
    let (took, status, _) = world.end_of_job();
    assert_eq!((took, status), (FAULT + 2, 130));
}
