//! Steps under the srun plugin: the nodes' rendezvous, a flat tree, and races with Slurm's own kills.

use std::time::{Duration, Instant};

use prun_pmix_server::Stage;

use super::{ROOT, World};
use crate::plugin::rendezvous::Rendezvous;
use crate::root::Action;
use crate::spec::Spec;
use crate::wire::node_event::{Cause, Facts, NodeEvent, RankFailure, Step};
use crate::wire::step::{NodeTasks, StepHello};
use crate::wire::{Down, Proc, Up};
use crate::{Exit, Failure, FailureKind, Plan};

const TIMEOUT: Duration = Duration::from_secs(300);
const TOPOLOGY: &str = "package:1 core:2 pu:1";

fn tasks(size: u32, ranks: &[u32]) -> NodeTasks {
    NodeTasks {
        size,
        tasks: ranks.iter().map(|&rank| (rank, None)).collect(),
        argv: vec!["app".into()],
        directory: "/".into(),
        ..NodeTasks::default()
    }
}

/// The job of nodes that report in this order, or the failure at the deadline.
fn gather(nodes: impl IntoIterator<Item = (String, NodeTasks)>) -> Result<Spec, Failure> {
    let now = Instant::now();
    let mut rendezvous = Rendezvous::new(TIMEOUT);
    rendezvous.handle_launch(now);
    for (caller, (host, tasks)) in nodes.into_iter().enumerate() {
        assert!(rendezvous.poll(now).is_none());
        rendezvous.handle_hello(now, caller, StepHello::new(host, &Ok(tasks)));
    }
    Spec::for_step(rendezvous.poll(now + TIMEOUT).unwrap()?.0)
}

fn named(size: u32, nodes: &[impl AsRef<[u32]>]) -> Result<Spec, Failure> {
    let report =
        |(index, ranks): (usize, _)| (format!("n{index}"), tasks(size, AsRef::as_ref(ranks)));
    gather(nodes.iter().enumerate().map(report))
}

fn blocks(hosts: u32, each: u32) -> Spec {
    let block = |host| (host * each..(host + 1) * each).collect();
    named(
        hosts * each,
        &(0..hosts).map(block).collect::<Vec<Vec<_>>>(),
    )
    .unwrap()
}

fn plan(spec: &Spec) -> Plan {
    let machine = prun_binding::Hardware::load(TOPOLOGY)
        .unwrap()
        .inventory()
        .unwrap();
    Plan::new(spec, &vec![machine; spec.hosts().len()], None).unwrap()
}

#[test]
fn any_layout_is_put_together_in_any_order() {
    let mut random = fastrand::Rng::with_seed(5);
    for _ in 0..20 {
        let (size, mut nodes) = (random.u32(1..2000), vec![Vec::new(); random.usize(1..100)]);
        for rank in 0..size {
            let node = random.usize(..nodes.len());
            nodes[node].push(rank);
        }
        nodes.retain(|ranks| !ranks.is_empty());
        let plan = plan(&named(size, &nodes).unwrap());
        assert_eq!(plan.job().hosts.len(), nodes.len());
        for (node, name) in (0..).zip(plan.job().hosts.iter()) {
            let reported = &nodes[name[1..].parse::<usize>().unwrap()];
            assert!(plan.job().ranks.ranks_on(node).eq(reported.iter().copied()));
        }
    }
}

#[test]
fn components_become_programs_and_may_share_a_host() {
    let node = |host: &str, rank, first, program: &str| {
        let argv = vec![program.into()];
        (
            host.to_owned(),
            NodeTasks {
                first,
                argv,
                ..tasks(3, &[rank])
            },
        )
    };
    let plan = plan(
        &gather([
            node("a", 0, 0, "x"),
            node("b", 1, 0, "x"),
            node("a", 2, 2, "y"),
        ])
        .unwrap(),
    );
    assert_eq!(plan.job().hosts[..], ["a", "b", "a+1"]);
    let apps = plan
        .job()
        .apps
        .iter()
        .map(|app| (app.end, app.program.to_str().unwrap()));
    assert_eq!(apps.collect::<Vec<_>>(), [(2, "x"), (3, "y")]);
}

#[test]
fn ranks_that_make_no_job_and_nodes_that_never_report_are_refused() {
    for nodes in [[&[0, 1][..], &[1]], [&[0], &[1, 3]], [&[0], &[1, 2, 3]]] {
        let failure = named(3, &nodes).unwrap_err();
        assert!(
            failure.to_string().contains("are not ranks 0 to 2"),
            "{nodes:?}"
        );
        assert_eq!(failure.status(), 125);
    }
    let report = named(4, &[[0, 1]]).unwrap_err().to_string();
    assert!(
        report.contains("2 tasks of 4 did not report; only n0 reported"),
        "{report}"
    );
}

#[test]
fn fetches_are_answered_however_they_cross_a_nodes_leaving() {
    // Beyond 256 nodes, all get the same launch.
    for (seed, hosts) in (0..).zip((2..30).chain([300])) {
        let mut world = World::of(blocks(hosts, 2), TOPOLOGY, seed);
        world.jitter = 20_000;
        world.run();
        let outcome = world.outcome();
        assert!(
            outcome.failure.is_none() && World::all_succeeded(&outcome),
            "{outcome:?}"
        );
    }
}

#[test]
#[ignore = "a benchmark; `make bench` runs it"]
fn print_step_costs() {
    for hosts in [100, 1000, 10_000] {
        let mut world = World::of(blocks(hosts, 128), "package:2 core:64 pu:1", 0);
        world.run();
        let sent = world
            .links
            .iter()
            .filter(|&(&(from, to), _)| from == world.head && to != ROOT);
        let bytes: usize = sent.map(|(_, &(_, bytes))| bytes).sum();
        let rounds = (world.ended.unwrap() - world.start).as_millis();
        let seconds = world.central_work.as_secs_f64();
        assert!(World::all_succeeded(&world.outcome()));
        println!("step {hosts} {rounds} {bytes} {seconds:.3}");
    }
}

/// The root of a step with one task on each of three nodes, which hears what a test tells it.
struct Script {
    world: World,
    stopped: bool,
}

impl Script {
    fn running() -> Self {
        let world = World::of(blocks(3, 1), TOPOLOGY, 0);
        let nodes = (0..4)
            .map(|node| Facts {
                node,
                ..Facts::default()
            })
            .collect();
        let topology = world.topology.clone().into();
        let mut script = Self {
            world,
            stopped: false,
        };
        script.tell(NodeEvent::Ready { topology, nodes });
        (0..3).for_each(|node| script.tell(NodeEvent::Started(node, Box::default())));
        script
    }

    fn in_mpi() -> Self {
        let mut script = Self::running();
        script.tell(NodeEvent::Wired(1));
        script
    }

    fn tell(&mut self, news: NodeEvent) {
        self.world
            .root
            .handle_up(self.world.now, Up::Events(vec![news]));
        self.pass(0);
    }

    fn fail(&mut self, rank: u32, cause: Cause) {
        let (proc, stderr_tail) = (Proc { job: 0, rank }, Default::default());
        self.tell(NodeEvent::Failed(
            RankFailure {
                proc,
                pid: 9,
                cause,
                stderr_tail,
            }
            .into(),
        ));
    }

    fn abort(&mut self, rank: u32) {
        self.fail(
            rank,
            Cause::Abort {
                code: 42,
                message: String::new(),
            },
        );
    }

    fn lose(&mut self, node: u32) {
        self.tell(NodeEvent::host_error(node, Step::Lost, "closed"));
    }

    fn pass(&mut self, seconds: u64) {
        self.world.now += Duration::from_secs(seconds);
        self.world.root.handle_heard();
        while let Some(action) = self.world.root.poll(self.world.now) {
            self.stopped |= matches!(action, Action::Send(Down::Stop { .. }));
        }
    }

    /// The status that prun gives the step, if it does not leave that to Slurm.
    fn status(self) -> Option<u8> {
        let outcome = self.world.outcome();
        let failure = outcome
            .failure
            .filter(|it| it.kind() != FailureKind::Stopped && !outcome.tolerated);
        failure.map(|failure| failure.status())
    }
}

#[test]
fn a_missing_rank_or_node_matters_only_once_others_join() {
    for (lost, status) in [(false, 3), (true, 125)] {
        let mut step = Script::running();
        let (proc, exit, stage) = (Proc { job: 0, rank: 1 }, Exit::Code(3), Stage::NeverJoined);
        match lost {
            true => step.lose(1),
            false => step.tell(NodeEvent::Exited { proc, exit, stage }),
        }
        step.pass(300);
        assert!(!step.stopped);
        step.tell(NodeEvent::Wired(1));
        step.pass(2);
        assert!(step.stopped);
        assert_eq!(step.status(), Some(status));
    }
}

#[test]
fn deaths_that_slurm_causes_are_left_to_it() {
    for by_slurm in [false, true] {
        let mut step = Script::in_mpi();
        step.fail(1, Cause::Exit(Exit::Signal(15)));
        if by_slurm {
            step.tell(NodeEvent::Cancelled);
            step.fail(2, Cause::Exit(Exit::Code(1)));
        }
        step.pass(1);
        assert_eq!(step.stopped, !by_slurm);
        assert_eq!(step.status(), (!by_slurm).then_some(143));
    }
}

#[test]
fn a_failure_stands_though_the_step_ends_before_it_is_acted_on() {
    for (cause, status) in [
        (Cause::Unfinalized(prun_pmix_server::Client::Pmix), Some(1)),
        (Cause::Exit(Exit::Code(7)), Some(7)),
        (Cause::Exit(Exit::Signal(15)), None),
    ] {
        let mut step = Script::in_mpi();
        step.fail(1, cause);
        assert_eq!(step.status(), status);
    }
}

#[test]
fn slurms_answer_to_a_failure_does_not_replace_it() {
    for (exit, on_sigterm, on_sigkill) in
        [(Exit::Code(7), Some(7), 7), (Exit::Signal(9), None, 125)]
    {
        let (mut terminated, mut killed) = (Script::in_mpi(), Script::in_mpi());
        terminated.fail(1, Cause::Exit(exit));
        terminated.tell(NodeEvent::Cancelled);
        terminated.pass(1);
        assert_eq!(terminated.status(), on_sigterm);
        killed.fail(1, Cause::Exit(exit));
        killed.lose(1);
        killed.pass(1);
        assert_eq!(killed.status(), Some(on_sigkill));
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
        for wait in [0, 1] {
            let mut step = Script::running();
            step.abort(0);
            ends.iter()
                .for_each(|&(rank, exit)| step.fail(rank, Cause::Exit(exit)));
            step.pass(wait);
            assert!(wait == 0 || step.stopped);
            assert_eq!(step.status(), Some(status), "{ends:?}");
        }
    }
}

#[test]
fn an_abort_ends_a_step_that_slurm_is_ending() {
    let mut step = Script::running();
    step.fail(1, Cause::Exit(Exit::Signal(15)));
    step.tell(NodeEvent::Cancelled);
    step.abort(0);
    step.pass(1);
    assert!(step.stopped);
    assert_eq!(step.status(), Some(42));
}

#[test]
fn a_lost_node_is_the_cause_of_what_fails_after_it() {
    let mut step = Script::in_mpi();
    step.lose(1);
    step.fail(0, Cause::Exit(Exit::Signal(11)));
    step.pass(1);
    assert!(step.stopped);
    let report = step.world.outcome().failure.unwrap().to_string();
    assert!(report.starts_with("n1: lost"), "{report}");
    // Slurm's own SIGKILL takes the agents too, so srun's status decides.
    let mut step = Script::in_mpi();
    step.lose(1);
    assert!(step.world.outcome().tolerated);
}
