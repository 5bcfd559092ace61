//! Jobs that spawn others, while the agents that nobody needs are leaving.
//!
//! Rank 0 asks for all its children at once, and meets each of them in a fence. The first job's
//! other ranks exit at once.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use prun_binding::Program;
use prun_pmix_server::{Answer, Fence, Nodes, Refusal, Request, Spawn, SpawnProgram, Stage};

use super::{Packet, World, job};
use crate::wire::node_event::{Asker, NodeEvent, Step};
use crate::wire::{Down, FIRST, JobEvent, JobId, Node, PmixMessage, Proc, Up};
use crate::{Exit, Outcome};

/// What all nodes of a story share.
#[derive(Default)]
pub(super) struct Story {
    /// The size of each job that rank 0 spawns.
    spawns: Vec<u32>,
    /// A job that the last of its nodes cannot start.
    broken: Option<JobId>,
    /// Each job's nodes, and the jobs that each node knows while it is there.
    nodes: BTreeMap<JobId, Vec<Node>>,
    known: BTreeMap<Node, BTreeSet<JobId>>,
    answers: Vec<Answer>,
    leavers: usize,
}

pub(super) struct Kin {
    node: Node,
    story: Rc<RefCell<Story>>,
    running: BTreeMap<JobId, Vec<u32>>,
    launches: u32,
    /// The answers and the fences that rank 0 waits for, if it is here.
    awaited: usize,
    stays: bool,
}

impl Kin {
    pub(super) fn new(node: Node, story: Rc<RefCell<Story>>) -> Self {
        Self {
            node,
            story,
            running: BTreeMap::new(),
            launches: 0,
            awaited: 0,
            stays: false,
        }
    }

    /// Whether its agent leaves, now that all below it are done.
    pub(super) fn leaves(&self) -> bool {
        if !self.stays {
            let mut story = self.story.borrow_mut();
            story.known.remove(&self.node);
            story.leavers += 1;
        }
        !self.stays
    }

    pub(super) fn handle(&mut self, message: Down, out: &mut VecDeque<Up>) {
        let (node, shared) = (self.node, self.story.clone());
        let story = &mut *shared.borrow_mut();
        let tell = |news| Up::Events(vec![news]);
        match message {
            Down::StayForSpawns => {
                self.stays = true;
                out.push_back(tell(NodeEvent::Present(node)));
            }
            Down::Introduce(_, introduction) => {
                assert!(story.known.entry(node).or_default().insert(introduction.id));
                out.push_back(tell(NodeEvent::Introduced(node, introduction.id)));
            }
            Down::Launch(launch) => {
                let (id, nodes) = (launch.id, launch.job.ranks.nodes());
                let known = story.known.entry(node).or_default();
                assert!(
                    known.iter().copied().eq(0..id),
                    "node {node} knows {known:?} at job {id}"
                );
                known.insert(id);
                self.launches += 1;
                self.stays |= id != FIRST || nodes[0] == node;
                let fails = story.broken == Some(id) && nodes.last() == Some(&node);
                story.nodes.insert(id, nodes);
                out.extend(
                    fails.then(|| tell(NodeEvent::host_error(node, Step::FindProgram, "absent"))),
                );
                out.push_back(tell(NodeEvent::Started(node, Box::default())));
                self.running.insert(
                    id,
                    launch.job.ranks.ranks_on(node).filter(|_| !fails).collect(),
                );
                match id {
                    FIRST if node == 0 => self.ask(story, out),
                    _ if id == FIRST || fails => self.exit(id, Exit::Code(0), out),
                    // The parent's node enters for all its ranks.
                    _ if node != 0 => out.push_back(meeting(story, id)),
                    _ => {}
                }
            }
            Down::PmixMessage(PmixMessage::Reply { answer, .. }) => {
                if let Answer::Spawned(name) = &answer {
                    let id = name.rsplit('@').next().unwrap().parse::<JobId>().unwrap() - 1;
                    assert!(
                        story.known.values().all(|known| known.contains(&id)),
                        "job {id} is not known everywhere"
                    );
                    out.push_back(meeting(story, id));
                } else {
                    self.count_one(out);
                }
                story.answers.push(answer);
            }
            Down::FenceDone { key, .. } => {
                self.exit(key[0].into(), Exit::Code(0), out);
                if node == 0 {
                    self.count_one(out);
                }
            }
            Down::JobEvent(JobEvent::Signal(signal, targets)) => {
                self.exit(targets[0].0, Exit::Signal(signal as u8), out)
            }
            Down::Stop { signal, .. } => {
                while let Some((&id, _)) = self.running.first_key_value() {
                    self.exit(id, Exit::Signal(signal as u8), out);
                }
            }
            _ => {}
        }
    }

    fn ask(&mut self, story: &Story, out: &mut VecDeque<Up>) {
        self.awaited = story.spawns.len();
        for (id, &ranks) in (0..).zip(&story.spawns) {
            let (mut spawn, mut program) = (Spawn::default(), SpawnProgram::default());
            (program.program, program.ranks) = ("child".into(), Some(ranks));
            spawn.programs.push(program);
            let asker = Asker {
                node: self.node,
                id,
                proc: Proc {
                    job: FIRST,
                    rank: 0,
                },
            };
            out.push_back(Up::Events(vec![NodeEvent::Asked(
                asker,
                Request::Spawn(spawn).into(),
            )]));
        }
    }

    fn count_one(&mut self, out: &mut VecDeque<Up>) {
        self.awaited -= 1;
        if self.awaited == 0 {
            self.exit(FIRST, Exit::Code(0), out);
        }
    }

    fn exit(&mut self, job: JobId, exit: Exit, out: &mut VecDeque<Up>) {
        let Some(ranks) = self.running.remove(&job) else {
            return;
        };
        let exited = |rank| NodeEvent::Exited {
            proc: Proc { job, rank },
            exit,
            stage: Stage::Finalized,
        };
        out.push_back(Up::Events(ranks.into_iter().map(exited).collect()));
        if self.running.is_empty() {
            out.extend([
                Up::Events(vec![NodeEvent::Ended(self.node)]),
                Up::Done(self.launches),
            ]);
        }
    }
}

/// A node's entry into the fence of a job and its parent.
fn meeting(story: &Story, id: JobId) -> Up {
    let nodes: BTreeSet<_> = story.nodes[&id].iter().copied().chain([0]).collect();
    let nodes = Nodes::Only(nodes.into_iter().collect());
    Up::Fence(
        FIRST,
        Fence {
            key: vec![id as u8],
            nodes,
            data: Vec::new(),
        },
    )
}

/// Twelve hosts of two slots, on some of which the first job runs.
fn world(seed: u64, spawns: &[u32]) -> (World, Rc<RefCell<Story>>) {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut job = job(12, 2, random.u32(1..4));
    job.placement.programs = vec![Program::with_count(random.u32(1..12))];
    let mut world = World::new(&job, "package:1 core:2 pu:1", seed);
    world.jitter = random.u64(0..20_000);
    let story = Rc::new(RefCell::new(Story {
        spawns: spawns.into(),
        ..Story::default()
    }));
    world.story = Some(story.clone());
    (world, story)
}

fn ranks_of(outcome: &Outcome, job: JobId) -> impl Iterator<Item = &crate::RankResult> {
    outcome.ranks.iter().filter(move |rank| rank.id.job == job)
}

#[test]
fn spawns_wait_for_slots_and_reach_hosts_that_have_no_agent_or_have_lost_it() {
    let mut leavers = 0;
    for seed in 0..60 {
        let (mut world, story) = world(seed, &[3, 22, 25, 22, 1]);
        world.run();
        let (outcome, story) = (world.outcome(), story.borrow());
        assert!(outcome.failure.is_none(), "seed {seed}: {outcome:?}");
        assert_eq!(
            story.answers[2],
            Answer::Refused(Refusal::Full),
            "seed {seed}"
        );
        assert!(World::all_succeeded(&outcome), "seed {seed}");
        assert_eq!(
            [1, 2, 3, 4].map(|job| ranks_of(&outcome, job).count()),
            [3, 22, 22, 1],
            "seed {seed}"
        );
        let hosts: BTreeSet<_> = ranks_of(&outcome, 2).map(|rank| &rank.host).collect();
        assert!(hosts.len() >= 11, "seed {seed}: {hosts:?}");
        leavers += story.leavers;
    }
    assert!(leavers > 30, "only {leavers} agents left before a spawn");
}

#[test]
fn a_spawn_that_cannot_start_everywhere_is_undone_and_the_job_goes_on() {
    for seed in 0..30 {
        let (mut world, story) = world(seed, &[9, 12]);
        story.borrow_mut().broken = Some(1);
        world.run();
        let outcome = world.outcome();
        assert!(outcome.failure.is_none(), "seed {seed}: {outcome:?}");
        assert_eq!(story.borrow().answers[0], Answer::Refused(Refusal::Failed));
        assert!(
            ranks_of(&outcome, 1).any(|rank| rank.exit == Some(Exit::Signal(9))),
            "seed {seed}"
        );
        assert_eq!(
            ranks_of(&outcome, 2)
                .filter(|rank| rank.exit == Some(Exit::Code(0)))
                .count(),
            12
        );
    }
}

#[test]
fn a_crash_at_any_moment_of_a_spawn_hangs_nothing() {
    let mut failures = 0;
    for seed in 0..150 {
        let (mut world, _) = world(seed, &[14, 5]);
        let moment =
            world.start + Duration::from_micros(world.random.u64(..40 * (1000 + world.jitter)));
        let victim = world.random.u32(..14);
        world.at(moment, victim, Packet::Crash);
        world.run();
        if let Some(failure) = world.outcome().failure {
            assert!(
                failure.status() == 125 && failure.to_string().contains("lost"),
                "seed {seed}: {failure}"
            );
            failures += 1;
        }
    }
    assert!(failures > 30, "only {failures} crashes hit a running agent");
}
