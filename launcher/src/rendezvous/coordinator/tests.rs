//! The coordinator with imagined launchers, on a virtual clock.

use std::collections::BTreeSet;

use super::*;
use crate::rendezvous::Endpoint;

const PAUSE: Duration = Duration::from_secs(35);
const FAILED: End = End::Failed {
    rank: Some(1),
    status: 7,
};

struct Bed {
    coordinator: Coordinator,
    now: Instant,
}

impl Bed {
    fn new(nodes: (u32, u32), max_restarts: u32) -> Self {
        let options = Options {
            endpoint: Endpoint {
                host: "n0".into(),
                port: 29400,
            },
            id: "job".into(),
            nodes,
            node_rank: None,
            is_static: true,
            is_coordinator: None,
            role: "default".into(),
            liveness: Duration::MAX,
            max_restarts,
            master_addr: None,
            master_port: None,
            join_timeout: Duration::from_secs(600),
            last_call: Duration::from_secs(30),
        };
        let terms = Terms {
            options,
            master_port: 29400,
            orphan_pause: PAUSE,
        };
        let now = Instant::now();
        let coordinator = Coordinator::new(now, terms);
        Self { coordinator, now }
    }

    fn join_as(&mut self, caller: Caller, change: impl FnOnce(&mut Join)) {
        let mut join = Join {
            version: crate::wire::PROTOCOL.into(),
            id: "job".into(),
            nodes: self.coordinator.terms.options.nodes,
            node_rank: None,
            role: "default".into(),
            host: format!("n{caller}"),
            ranks: 2,
        };
        change(&mut join);
        self.coordinator.handle(caller, ToCoordinator::Join(join));
    }

    fn join(&mut self, callers: impl IntoIterator<Item = Caller>) {
        (callers.into_iter()).for_each(|caller| self.join_as(caller, |_| {}));
    }

    fn end(&mut self, callers: &[Caller], end: End) {
        let ended = |&caller| self.coordinator.handle(caller, ToCoordinator::Ended(end));
        callers.iter().for_each(ended);
    }

    /// What is sent by the time that these seconds have passed, less greetings and notes.
    fn after(&mut self, seconds: u64) -> Vec<(Caller, ToMember)> {
        self.coordinator.advance(self.now);
        let end = self.now + Duration::from_secs(seconds);
        while let Some(due) = self.coordinator.deadline(self.now).filter(|&it| it <= end) {
            self.now = due;
            self.coordinator.advance(due);
        }
        self.now = end;
        let sent = std::iter::from_fn(|| self.coordinator.poll());
        sent.filter(|(_, it)| !matches!(it, ToMember::Welcome | ToMember::Note(_)))
            .collect()
    }

    /// The same as words.
    fn says(&mut self, seconds: u64) -> String {
        let word = |(caller, message)| match message {
            ToMember::Start(Round {
                share, restarts, ..
            }) => {
                format!("{caller}:{}/{}#{restarts}", share.first_rank, share.size)
            }
            ToMember::Over(fault) => format!("{caller}:exit{}", fault.map_or(0, |it| it.status)),
            ToMember::Again(_) => format!("{caller}:again"),
            ToMember::Refused(_) => format!("{caller}:refused"),
            other => format!("{caller}:{other:?}"),
        };
        Vec::from_iter(self.after(seconds).into_iter().map(word)).join(" ")
    }
}

#[test]
fn nodes_are_numbered_by_node_rank_and_roles_among_themselves() {
    let mut bed = Bed::new((3, 3), 0);
    bed.join_as(OWN, |it| it.node_rank = Some(0));
    bed.join_as(1, |it| (it.node_rank, it.ranks) = (Some(2), 3));
    bed.join_as(2, |it| it.node_rank = Some(2));
    bed.join_as(3, |it| it.id = "other".into());
    bed.join_as(4, |it| it.nodes = (2, 3));
    bed.join_as(5, |it| it.ranks = u32::MAX);
    bed.join_as(6, |it| it.version = "0".into());
    assert_eq!(
        bed.says(100),
        "2:refused 3:refused 4:refused 5:refused 6:refused"
    );
    assert!(bed.coordinator.takes_calls());
    bed.join_as(7, |it| (it.node_rank, it.role) = (Some(1), "reader".into()));
    let share = |(caller, message)| match message {
        ToMember::Start(Round { share: it, .. }) => (
            caller,
            [
                it.node_rank,
                it.first_rank,
                it.size,
                it.first_role_rank,
                it.role_size,
            ],
        ),
        other => panic!("{other:?}"),
    };
    let shares = Vec::from_iter(bed.after(0).into_iter().map(share));
    let wanted = [
        (0, [0, 0, 7, 0, 5]),
        (7, [1, 2, 7, 0, 2]),
        (1, [2, 4, 7, 2, 5]),
    ];
    assert_eq!(shares, wanted);
    assert!(!bed.coordinator.takes_calls());
}

#[test]
fn a_failure_ends_every_node_and_restarts_are_counted() {
    let mut bed = Bed::new((2, 2), 1);
    bed.join(0..2);
    assert_eq!(bed.says(0), "0:0/4#0 1:2/4#0");
    bed.end(&[1], FAILED);
    assert_eq!(bed.says(100), "0:Stop");
    bed.end(&[0], End::Stopped);
    assert_eq!(bed.says(0), "0:again 1:again 0:0/4#1 1:2/4#1");
    bed.end(&[0], End::Succeeded);
    bed.end(&[1], FAILED);
    assert_eq!(bed.says(0), "0:exit7 1:exit7");
}

#[test]
fn a_spare_takes_a_lost_nodes_place_once_its_ranks_are_gone() {
    let mut bed = Bed::new((2, 2), 3);
    bed.join(0..3);
    assert_eq!(bed.says(1000), "0:0/4#0 1:2/4#0");
    bed.coordinator.handle_lost(bed.now, 1);
    bed.end(&[0], FAILED);
    assert_eq!(bed.says(34), "0:Stop 0:again 2:again");
    assert_eq!(bed.says(1), "0:0/4#1 2:2/4#1");
    bed.coordinator.handle(2, ToCoordinator::Leave);
    bed.end(&[0], End::Stopped);
    assert_eq!(bed.says(599), "0:Stop 0:again");
    assert_eq!(bed.says(1), "0:exit125");
}

#[test]
fn a_job_grows_without_using_a_restart_unless_it_is_finishing() {
    let mut bed = Bed::new((1, 3), 0);
    bed.join([OWN]);
    assert_eq!((bed.says(29), bed.says(1)), ("".into(), "0:0/2#0".into()));
    bed.join([1]);
    assert_eq!((bed.says(29), bed.says(1)), ("".into(), "0:Stop".into()));
    bed.end(&[0], FAILED);
    assert_eq!(bed.says(0), "0:again 1:again 0:0/4#0 1:2/4#0");
    bed.end(&[1], End::Succeeded);
    bed.join([2]);
    assert_eq!(bed.says(1000), "");
    bed.end(&[0], End::Succeeded);
    assert_eq!(bed.says(0), "0:exit0 1:exit0 2:exit0");
}

/// Whatever happens in whatever order, rounds never overlap, each is whole, and the job ends.
#[test]
fn rounds_are_whole_and_never_overlap() {
    for seed in 0..2000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let fewest = random.u32(1..4);
        let (most, restarts) = (fewest + random.u32(0..3), random.u32(0..3));
        let mut bed = Bed::new((fewest, most), restarts);
        let (mut running, mut next, mut quiet_from) = (BTreeSet::new(), 1, bed.now);
        bed.join([OWN]);
        for step in 0..80 {
            let caller = random.u64(0..next);
            match random.u8(0..8) {
                _ if step >= 60 => bed.end(&Vec::from_iter(std::mem::take(&mut running)), FAILED),
                0..=2 => {
                    bed.join([next]);
                    next += 1;
                }
                3 if caller != OWN => {
                    bed.coordinator.handle_lost(bed.now, caller);
                    if running.remove(&caller) {
                        quiet_from = bed.now + PAUSE;
                    }
                }
                _ => {
                    running.remove(&caller);
                    bed.end(
                        &[caller],
                        [End::Succeeded, End::Stopped, FAILED][random.usize(0..3)],
                    );
                }
            }
            let mut shares = Vec::new();
            for (caller, message) in bed.after(if step >= 60 { 700 } else { random.u64(0..20) }) {
                if let ToMember::Start(round) = message {
                    assert!(running.is_empty() || !shares.is_empty(), "seed {seed}");
                    assert!(
                        bed.now >= quiet_from && round.restarts <= restarts,
                        "seed {seed}"
                    );
                    assert!(running.insert(caller), "seed {seed}");
                    shares.push(round.share);
                }
            }
            let nodes = shares.len() as u32;
            assert!(
                nodes == 0 || (fewest..=most).contains(&nodes),
                "seed {seed}"
            );
            for (share, at) in shares.iter().zip(0..) {
                let found = [share.node_rank, share.nodes, share.first_rank, share.size];
                assert_eq!(found, [at, nodes, 2 * at, 2 * nodes], "seed {seed}");
            }
        }
        assert!(bed.coordinator.is_over(), "seed {seed}");
    }
}
