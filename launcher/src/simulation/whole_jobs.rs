//! Whole jobs on trees of many shapes, with events in many orders.

use std::time::Duration;

use super::ranks::line;
use super::{Packet, ROOT, World, job};
use crate::Exit;

const TOPOLOGY: &str = "package:1 core:2 pu:1";

/// A random tree of two ranks a host, and its number of hosts.
fn world(seed: u64) -> (World, u32) {
    let mut random = fastrand::Rng::with_seed(seed);
    let hosts = random.u32(2..30);
    let mut world = World::new(&job(hosts, 2, random.u32(1..5)), TOPOLOGY, seed);
    world.jitter = random.u64(0..20_000);
    (world, hosts)
}

#[test]
fn every_rank_runs_and_all_output_arrives_in_order() {
    for seed in 0..10 {
        let (mut world, hosts) = world(seed);
        world.lines = 12;
        world.run();
        for rank in (0..hosts).map(|host| 2 * host) {
            let lines: Vec<_> = (0..12).map(|number| line(rank, number)).collect();
            assert!(
                world.output[&rank] == lines.concat(),
                "seed {seed}, rank {rank}"
            );
        }
        let outcome = world.outcome();
        assert!(outcome.failure.is_none(), "seed {seed}: {outcome:?}");
        assert_eq!(
            World::exits(&outcome),
            vec![Some(Exit::Code(0)); 2 * hosts as usize]
        );
    }
}

#[test]
fn the_head_starts_the_hosts_that_others_cannot_reach() {
    for seed in 0..40 {
        let (mut world, hosts) = world(seed);
        world.reaches = |from, to| from == ROOT || (from + to) % 3 != 0;
        world.run();
        assert_eq!(
            World::exits(&world.outcome()),
            vec![Some(Exit::Code(0)); 2 * hosts as usize],
            "seed {seed}"
        );
    }
}

#[test]
fn every_host_that_refuses_a_login_is_named() {
    let mut world = World::new(&job(20, 1, 2), TOPOLOGY, 0);
    world.reaches = |_, to| ![0, 1, 13].contains(&to);
    world.run();
    let failure = world.outcome().failure.unwrap();
    assert_eq!(failure.status(), 125);
    assert!(
        failure
            .to_string()
            .starts_with("3 of 20 hosts failed\n  n0, n1, n13: cannot log in: refused\n"),
        "{failure}"
    );
}

#[test]
fn a_host_that_fails_at_any_moment_is_named_in_time_and_no_agent_stays() {
    let mut named = 0;
    for seed in 0..150 {
        let (mut world, hosts) = world(seed);
        let (victim, crash) = (world.random.u32(..hosts), world.random.bool());
        let moment =
            world.start + Duration::from_micros(world.random.u64(..30 * (1000 + world.jitter)));
        world.at(
            moment,
            victim,
            if crash { Packet::Crash } else { Packet::Unplug },
        );
        world.run();
        let took = world.ended.unwrap().saturating_duration_since(moment);
        let outcome = world.outcome();
        // Otherwise the blow came before the agent, or after the job.
        let Some(failure) = outcome.failure else {
            assert!(World::all_succeeded(&outcome), "seed {seed}");
            continue;
        };
        let report = failure.to_string();
        assert!(
            report
                .split([' ', ':', ',', '\n'])
                .any(|word| word == format!("n{victim}")),
            "seed {seed}: {report}"
        );
        assert_eq!(failure.status(), 125);
        assert!(
            took < Duration::from_secs(if crash { 2 } else { 305 }),
            "seed {seed}: {took:?}"
        );
        named += 1;
    }
    assert!(named > 75, "only {named} blows hit a running job");
}
