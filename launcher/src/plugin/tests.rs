//! The root of a step on a virtual clock, and the pure parts of the agent.

use std::time::{Duration, Instant};

use prun_binding::Hardware;
use prun_pmix_server::{Fence, Nodes};
use serde_bytes::ByteBuf;

use super::hub::{AFTER_KILL, Action, Hub};
use super::judge::{LAG, SETTLE};
use super::messages::{GRACE, Hello, Order, Report};
use super::{bind, record, roll};
use crate::Exit;
use crate::root::{DESERTION, blame::DOUBT};
use crate::wire::news::{Cause, News, RankFailure};
use crate::wire::{Down, Mail, Proc, Up};

const TIMEOUT: Duration = Duration::from_secs(300);

/// Port K leads to the host nK.
struct Step {
    hub: Hub,
    now: Instant,
    said: String,
    sent: Vec<(usize, Order)>,
    killed: bool,
}

impl Step {
    fn new(size: u32, nodes: &[&[u32]]) -> Self {
        let mut step = Self {
            hub: Hub::new("job@1".into(), TIMEOUT),
            now: Instant::now(),
            said: String::new(),
            sent: Vec::new(),
            killed: false,
        };
        step.hub.handle_launch(step.now);
        for (port, ranks) in nodes.iter().enumerate() {
            step.hub.handle_link(port);
            let hello = Hello {
                host: format!("n{port}"),
                size,
                ranks: ranks.to_vec(),
                argv: vec!["app".into()],
                ..Hello::default()
            };
            step.report(port, Report::Hello(Box::new(hello)));
        }
        step
    }

    fn running() -> Self {
        let mut step = Self::new(3, &[&[0], &[1], &[2]]);
        step.sent.clear();
        step
    }

    fn pass(&mut self, time: Duration) {
        self.now += time;
        while let Some(action) = self.hub.poll(self.now) {
            match action {
                Action::Send(ports, order) => self
                    .sent
                    .extend(ports.into_iter().map(|port| (port, order.clone()))),
                Action::Say(text) => self.said += str::from_utf8(&text).unwrap(),
                Action::KillStep => self.killed = true,
            }
        }
    }

    fn report(&mut self, port: usize, report: Report) {
        self.hub.handle_report(self.now, port, report);
        self.pass(Duration::ZERO);
    }

    fn join(&mut self, port: usize) {
        self.report(port, Report::WireUp(Up::News(vec![News::Wired(1)])));
    }

    fn fence(&mut self, port: usize, nodes: Nodes) {
        let fence = Fence {
            key: vec![7],
            nodes,
            data: vec![port as u8],
        };
        self.report(port, Report::WireUp(Up::Fence(0, fence)));
    }
}

fn ended(rank: u32, exit: Exit) -> RankFailure {
    RankFailure {
        proc: Proc { job: 0, rank },
        pid: 9,
        cause: Cause::Exit(exit),
        last_words: ByteBuf::new(),
    }
}

fn aborted(rank: u32) -> Report {
    let (code, message) = (42, String::new());
    Report::Failed(RankFailure {
        cause: Cause::Abort { code, message },
        ..ended(rank, Exit::Code(0))
    })
}

#[test]
fn any_layout_is_put_together_in_any_order() {
    let mut random = fastrand::Rng::with_seed(5);
    for _ in 0..50 {
        let size = random.u32(1..2000);
        let mut nodes = vec![Vec::new(); random.usize(1..300)];
        for rank in 0..size {
            let node = random.usize(..nodes.len());
            nodes[node].push(rank);
        }
        nodes.retain(|ranks| !ranks.is_empty());
        let step = Step::new(size, &nodes.iter().map(Vec::as_slice).collect::<Vec<_>>());
        let Some((_, Order::Start(job))) = step.sent.last() else {
            panic!("no start: {}", step.said)
        };
        let mut seated = 0;
        for (port, order) in &step.sent {
            if let &Order::Seat { node, .. } = order {
                assert_eq!(job.hosts[node as usize], format!("n{port}"));
                assert!(job.ranks.ranks_on(node).eq(nodes[*port].iter().copied()));
                seated += 1;
            }
        }
        assert_eq!(seated, nodes.len());
    }
}

#[test]
fn components_become_programs_and_may_share_a_host() {
    let hello = |host: &str, rank, first, program: &str| Hello {
        host: host.into(),
        ranks: vec![rank],
        first,
        argv: vec![program.into()],
        ..Hello::default()
    };
    let hellos = [
        hello("a", 0, 0, "x"),
        hello("b", 1, 0, "x"),
        hello("a", 2, 2, "y"),
    ];
    let job = roll::job("job@1".into(), &hellos).unwrap();
    assert_eq!(job.hosts[..], ["a", "b", "a+1"]);
    let apps: Vec<_> = job
        .apps
        .iter()
        .map(|app| (app.end, app.program.to_str().unwrap()))
        .collect();
    assert_eq!(apps, [(2, "x"), (3, "y")]);
}

#[test]
fn ranks_that_make_no_job_are_refused() {
    for nodes in [[&[0, 1][..], &[1]], [&[0], &[1, 3]], [&[0], &[1, 2, 3]]] {
        let mut step = Step::new(3, &nodes);
        assert!(step.said.contains("are not ranks 0 to 2"), "{nodes:?}");
        assert_eq!(step.hub.handle_over(step.now, 0), Some(125));
    }
}

#[test]
fn a_node_that_never_reports_ends_the_step_at_the_deadline() {
    let mut step = Step::new(4, &[&[0, 1]]);
    assert_eq!(step.hub.deadline(), Some(step.now + TIMEOUT));
    step.pass(TIMEOUT);
    assert!(
        step.killed
            && step
                .said
                .contains("no word of 2 tasks of 4; only n0 reported")
    );
    step.hub.handle_link(1);
    step.pass(Duration::ZERO);
    assert!(matches!(
        step.sent[..],
        [_, (0, Order::Stop(125)), (1, Order::Stop(125))]
    ));
    assert_eq!(Step::running().hub.deadline(), None);
}

#[test]
fn fetches_are_answered_once_however_they_cross_a_farewell() {
    let mut step = Step::running();
    let fetch = |id, request: &[u8]| {
        Report::WireUp(Up::Mail(Mail::Fetch {
            from: 0,
            to: 2,
            id,
            request: ByteBuf::from(request),
        }))
    };
    step.report(0, fetch(1, b"known"));
    let data = Some(ByteBuf::from(b"own"));
    step.report(
        2,
        Report::WireUp(Up::Mail(Mail::Answer { to: 0, id: 1, data })),
    );
    step.report(0, fetch(2, b"known"));
    step.report(
        2,
        Report::Farewell(vec![(ByteBuf::from(b"known"), ByteBuf::from(b"kept"))]),
    );
    step.hub.handle_lost(step.now, 2);
    step.report(0, fetch(3, b"known"));
    step.report(0, fetch(4, b"unknown"));
    let answers = step.sent.iter().filter_map(|sent| match sent {
        (0, Order::WireUp(Down::Mail(Mail::Answer { id, data, .. }))) => {
            Some((*id, data.as_ref().map(|data| &data[..])))
        }
        _ => None,
    });
    let expected = [
        (1, Some(&b"own"[..])),
        (2, Some(b"kept")),
        (3, Some(b"kept")),
        (4, None),
    ];
    assert_eq!(answers.collect::<Vec<_>>(), expected);
}

#[test]
fn a_fence_goes_on_without_a_node_that_has_left() {
    let mut step = Step::running();
    step.join(0);
    step.report(2, Report::Farewell(Vec::new()));
    step.fence(0, Nodes::Only(vec![0, 1]));
    step.pass(TIMEOUT);
    step.fence(1, Nodes::Only(vec![0, 1]));
    assert!(
        matches!(&step.sent[1..], [(0, _), (1, Order::WireUp(Down::FenceDone { data, .. }))] if data[..] == [0, 1])
    );
    assert_eq!(step.said, "");
}

#[test]
fn a_missing_rank_or_node_matters_only_once_others_join() {
    for lost in [false, true] {
        let mut step = Step::running();
        match lost {
            true => step.hub.handle_lost(step.now, 1),
            false => step.report(1, Report::Outsider(ended(1, Exit::Code(3)))),
        }
        step.pass(TIMEOUT);
        assert_eq!(step.said, "");
        step.join(0);
        step.pass(DESERTION);
        assert!(step.said.contains("n1"));
        assert_eq!(step.killed, lost);
        step.pass(GRACE + AFTER_KILL);
        assert!(step.killed);
        assert_eq!(
            step.hub.handle_over(step.now, 0),
            Some(if lost { 125 } else { 3 })
        );
    }
}

#[test]
fn deaths_that_slurm_causes_are_left_to_it() {
    for by_slurm in [false, true] {
        let mut step = Step::running();
        step.join(0);
        step.report(1, Report::Failed(ended(1, Exit::Signal(15))));
        if by_slurm {
            step.report(1, Report::Terminated);
            step.report(2, Report::Failed(ended(2, Exit::Code(1))));
        }
        step.pass(SETTLE);
        assert_eq!(step.sent.is_empty(), by_slurm);
        assert_eq!(
            step.hub.handle_over(step.now, 0),
            (!by_slurm).then_some(143)
        );
    }
}

#[test]
fn an_abort_gives_way_only_to_its_cause() {
    let crash = Exit::Signal(11);
    for (ends, status) in [
        (&[][..], 42),
        (&[(0, crash)], 42),
        (&[(0, Exit::Code(42)), (1, crash)], 42),
        (&[(1, crash)], 139),
        (&[(1, Exit::Code(7)), (2, crash)], 7),
        (&[(1, crash), (2, Exit::Signal(9))], 137),
    ] {
        for wait in [Duration::ZERO, DOUBT] {
            let mut step = Step::running();
            step.report(0, aborted(0));
            assert!(step.sent.is_empty());
            for &(rank, exit) in ends {
                step.report(rank as usize, Report::Failed(ended(rank, exit)));
            }
            step.pass(wait);
            assert!(wait.is_zero() || step.sent.len() == 3);
            assert_eq!(step.hub.handle_over(step.now, 0), Some(status), "{ends:?}");
        }
    }
}

#[test]
fn an_abort_ends_a_step_that_slurm_is_ending() {
    let mut step = Step::running();
    step.report(1, Report::Failed(ended(1, Exit::Signal(15))));
    step.report(1, Report::Terminated);
    step.report(0, aborted(0));
    step.pass(DOUBT);
    assert_eq!(
        (step.sent.len(), step.hub.handle_over(step.now, 143)),
        (3, Some(42))
    );
}

#[test]
fn what_fails_after_a_node_is_lost_is_laid_at_its_door() {
    let lose = || {
        let mut step = Step::running();
        step.join(1);
        step.hub.handle_lost(step.now, 1);
        step
    };
    let mut step = lose();
    step.report(0, Report::Failed(ended(0, Exit::Signal(11))));
    step.pass(LAG);
    assert!(step.killed && step.said.contains("n1: lost"));
    // Slurm's own SIGKILL takes the agents too.
    for (own, ours) in [(139, Some(125)), (1, Some(125)), (137, None), (0, None)] {
        let mut step = lose();
        assert_eq!(step.hub.handle_over(step.now, own), ours);
    }
}

#[test]
fn slurms_cores_are_logical_ones() {
    let machine = Hardware::load("package:2 core:2 pu:2(indexes=0,4,1,5,2,6,3,7)")
        .unwrap()
        .inventory()
        .unwrap();
    let threads = |cores| bind::listed_cores(&machine, cores).map(|cpus| cpus.to_string());
    assert_eq!(threads("1-2").as_deref(), Some("1-2,5-6"));
    assert_eq!(
        [threads("3-4"), threads(""), threads("x")],
        [None, None, None]
    );
}

#[test]
fn a_record_is_read_whole_or_not_at_all() {
    let bytes = record::encode("kind", ["", "a=b\n"]);
    assert_eq!(
        record::read(&bytes[..]).unwrap(),
        ("kind".into(), vec!["".into(), "a=b\n".into()])
    );
    assert!((0..bytes.len()).all(|cut| record::read(&bytes[..cut]).is_err()));
    assert!(record::read(&[255; 8][..]).is_err() && record::read(&[0; 4][..]).is_err());
}
