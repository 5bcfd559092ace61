//! The real root and relays, joined by simulated links on a virtual clock.
//!
//! Every message is encoded and decoded as on a real link. Only the ranks are make-believe: they
//! enter one fence, fetch from a neighbour, write some lines and exit.

mod comm_spawn;
mod decoders;
mod outages;
mod ranks;
mod scale;
mod slurm_step;
mod whole_jobs;

use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap};
use std::ops::Range;
use std::rc::Rc;
use std::time::{Duration, Instant};

use prun_binding::{Hardware, Request};
use serde::de::DeserializeOwned;

use crate::relay::heartbeat::BULK;
use crate::relay::{Action, LOCAL, Parent, PortId, Relay};
use crate::root::{self, Root};
use crate::spec::{Goal, Spec};
use crate::wire::frame::{self, Decoder};
use crate::wire::node_event::Step;
use crate::wire::{Down, Node, Up, chunk_cost};
use crate::{Event, Exit, Job, Outcome, Phase, Program};
use ranks::Ranks;

const HOP: Duration = Duration::from_millis(1);
/// TCP's first and longest pauses before it sends a packet again.
const RETRANSMISSION: Range<Duration> = Duration::from_millis(200)..Duration::from_secs(120);
/// Stands for the root where a node is expected.
const ROOT: Node = Node::MAX;

/// A job of `each` ranks on each of `hosts` hosts.
fn job(hosts: u32, each: u32, fanout: u32) -> Job {
    let mut request = Request::default();
    for host in 0..hosts {
        request
            .hostfile
            .push(&format!("n{host}"), Some(each))
            .unwrap();
    }
    request.local_host = "head".into();
    let mut job = Job::new(vec![Program::new("true")], request);
    job.environment.only = Some(Vec::new());
    job.remote.fanout = fanout;
    job
}

enum Packet {
    Down(Vec<u8>),
    Up(PortId, Vec<u8>),
    Connected(PortId),
    Refused(PortId),
    ChildClosed(PortId),
    ParentClosed,
    Wake,
    Crash,
    Unplug,
    /// The ranks that wait for it exit in this way.
    Exit(Exit),
    /// For the root: its owner stops the job with this signal.
    Stop(i32),
}

struct Agent {
    relay: Relay,
    ranks: Ranks,
    children: HashMap<PortId, Node>,
    wake: Option<Instant>,
}

struct World {
    start: Instant,
    now: Instant,
    random: fastrand::Rng,
    /// How much longer than a [`HOP`] a message may take, in microseconds.
    jitter: u64,
    /// Whether one host can log in to another.
    reaches: fn(Node, Node) -> bool,
    lines: u32,
    /// Whether the ranks wait for [`Packet::Exit`] once they have written those.
    ranks_wait: bool,
    /// A node whose network is gone for a time.
    outage: Option<(Node, Range<Instant>)>,
    /// The bytes a second of one link that all messages to the head share, and when it is next free.
    bottleneck: Option<(u32, Instant)>,
    /// What the ranks do in place of the usual.
    story: Option<Rc<RefCell<comm_spawn::Story>>>,
    topology: Vec<u8>,
    root: Root,
    root_wake: Option<Instant>,
    head: Node,
    agents: HashMap<Node, Agent>,
    parents: HashMap<Node, (Node, PortId)>,
    unplugged: Vec<Node>,
    agenda: BinaryHeap<Reverse<(Instant, u64)>>,
    packets: HashMap<u64, (Node, Packet)>,
    serial: u64,
    /// For each direction of each link, when its last message arrives and the bytes so far.
    links: HashMap<(Node, Node), (Instant, usize)>,
    /// Every frame, if wanted.
    frames: Option<Vec<Vec<u8>>>,
    output: BTreeMap<u32, Vec<u8>>,
    phases: Vec<(Phase, Duration)>,
    notes: Vec<(String, Duration)>,
    ended: Option<Instant>,
    /// The real time that the root and the head have taken.
    central_work: Duration,
}

impl World {
    fn new(job: &Job, topology: &str, seed: u64) -> Self {
        let spec = scale::in_root(|| Spec::resolve(job, Goal::Run).unwrap());
        Self::of(spec, topology, seed)
    }

    fn of(spec: Spec, topology: &str, seed: u64) -> Self {
        let inventory = Hardware::load(topology).unwrap().inventory().unwrap();
        let (head, now) = (spec.head(), Instant::now());
        Self {
            start: now,
            now,
            random: fastrand::Rng::with_seed(seed),
            jitter: 0,
            reaches: |_, _| true,
            lines: 0,
            ranks_wait: false,
            outage: None,
            bottleneck: None,
            story: None,
            topology: postcard::to_stdvec(&inventory.topology).unwrap(),
            root: scale::in_root(|| {
                let start = spec.start("prun".into());
                Root::new(now, spec, start)
            }),
            root_wake: None,
            head,
            agents: HashMap::new(),
            parents: HashMap::from([(head, (ROOT, 0))]),
            unplugged: Vec::new(),
            agenda: BinaryHeap::new(),
            packets: HashMap::new(),
            serial: 0,
            links: HashMap::new(),
            frames: None,
            output: BTreeMap::new(),
            phases: Vec::new(),
            notes: Vec::new(),
            ended: None,
            central_work: Duration::ZERO,
        }
    }

    fn at(&mut self, time: Instant, to: Node, packet: Packet) {
        self.serial += 1;
        self.agenda.push(Reverse((time, self.serial)));
        self.packets.insert(self.serial, (to, packet));
    }

    fn send(&mut self, from: Node, to: Node, packet: Packet) {
        if self.unplugged.contains(&from) || self.unplugged.contains(&to) {
            return;
        }
        let mut sent = self.now;
        if let Some((node, outage)) = &self.outage
            && [from, to].contains(node)
            && from != ROOT
            && to != ROOT
        {
            let mut pause = RETRANSMISSION.start;
            while outage.contains(&sent) {
                sent += pause;
                pause = RETRANSMISSION.end.min(2 * pause);
            }
        }
        if let (Some((rate, free)), Packet::Up(_, frame)) = (&mut self.bottleneck, &packet)
            && to == self.head
        {
            *free = sent.max(*free) + Duration::from_secs(frame.len() as u64) / *rate;
            sent = *free;
        }
        let arrival = sent + HOP + Duration::from_micros(self.random.u64(0..=self.jitter));
        let (last, bytes) = self.links.entry((from, to)).or_insert((arrival, 0));
        *last = arrival.max(*last);
        if let Packet::Down(frame) | Packet::Up(_, frame) = &packet {
            *bytes += frame.len();
            self.frames
                .iter_mut()
                .for_each(|frames| frames.push(frame.clone()));
        }
        let time = *last;
        self.at(time, to, packet);
    }

    /// Runs until the job is over and every agent has gone, which must take under ten minutes.
    fn run(&mut self) {
        self.drive_root();
        while self.ended.is_none() || !self.agents.is_empty() {
            let Reverse((time, serial)) = self.agenda.pop().expect("somebody waits for nothing");
            assert!(
                time < self.start + Duration::from_secs(600),
                "the job hangs"
            );
            self.now = time;
            let (began, (to, packet)) = (Instant::now(), self.packets.remove(&serial).unwrap());
            match to {
                ROOT => self.deliver_to_root(packet),
                node => self.deliver(node, packet),
            }
            if [ROOT, self.head].contains(&to) {
                self.central_work += began.elapsed();
            }
        }
    }

    fn outcome(self) -> Outcome {
        self.root.conclude(self.now).1
    }

    fn exits(outcome: &Outcome) -> Vec<Option<Exit>> {
        outcome.ranks.iter().map(|rank| rank.exit).collect()
    }

    fn all_succeeded(outcome: &Outcome) -> bool {
        let success = Some(Exit::Code(0));
        outcome.ranks.iter().all(|rank| rank.exit == success)
    }

    fn deliver_to_root(&mut self, packet: Packet) {
        scale::in_root(|| match &packet {
            Packet::Up(_, frame) => {
                self.root.handle_heard();
                self.root.handle_up(self.now, decode(frame));
            }
            Packet::ChildClosed(_) => self.root.handle_lost(self.now, "closed".into()),
            Packet::Stop(signal) => self.root.handle_stop(self.now, *signal),
            _ => {}
        });
        self.drive_root();
    }

    fn drive_root(&mut self) {
        while let Some(action) = scale::in_root(|| self.root.poll(self.now)) {
            match &action {
                root::Action::Send(message) => {
                    self.send(ROOT, self.head, Packet::Down(frame::encode(message)))
                }
                root::Action::Event(Event::Output { rank, bytes, .. }) => {
                    self.output.entry(*rank).or_default().extend(bytes);
                    self.root.handle_taken(chunk_cost(bytes.len()));
                }
                root::Action::Event(Event::Phase { phase, .. }) => {
                    self.phases.push((*phase, self.now - self.start))
                }
                root::Action::Event(Event::Note(note)) => {
                    self.notes.push((note.clone(), self.now - self.start))
                }
                root::Action::Event(_) | root::Action::Reply(..) => {}
                root::Action::HangUp => {
                    self.ended = Some(self.now);
                    self.send(ROOT, self.head, Packet::ParentClosed);
                }
            }
            scale::in_root(|| drop(action));
        }
        let deadline = self.root.deadline();
        if self.root_wake.replace(deadline) != Some(deadline) {
            self.at(deadline, ROOT, Packet::Wake);
        }
    }

    fn deliver(&mut self, node: Node, packet: Packet) {
        let now = self.now;
        match (self.agents.get_mut(&node), packet) {
            (_, Packet::Unplug) => self.unplugged.push(node),
            (Some(_), Packet::Crash | Packet::ParentClosed) => self.end(node),
            (None, Packet::Down(frame)) => {
                if let Down::Start(start) = decode(&frame) {
                    let mut ranks = Ranks::new(node, &self.topology, self.lines);
                    ranks.waits = self.ranks_wait;
                    ranks.are_tasks = self.root.spec().tasks.is_some();
                    ranks.kin = self
                        .story
                        .clone()
                        .map(|story| comm_spawn::Kin::new(node, story));
                    let relay = Relay::new(now, start);
                    self.agents.insert(
                        node,
                        Agent {
                            relay,
                            ranks,
                            children: HashMap::new(),
                            wake: None,
                        },
                    );
                }
            }
            (Some(agent), Packet::Down(frame)) => {
                agent.relay.handle_heard(None);
                agent.relay.handle_down(decode(&frame));
            }
            (Some(agent), Packet::Up(port, frame)) => {
                agent.relay.handle_heard(Some(port));
                if frame.len() >= BULK {
                    agent.relay.handle_busy();
                }
                agent.relay.handle_up(now, port, decode(&frame));
            }
            (Some(agent), Packet::Exit(exit)) => agent.ranks.end_by_themselves(exit),
            (Some(agent), Packet::Connected(port)) => agent.relay.handle_connected(port),
            (Some(agent), Packet::Refused(port)) => {
                agent
                    .relay
                    .handle_failed(now, port, Step::Login, "refused".into())
            }
            (Some(agent), Packet::ChildClosed(port)) => {
                agent
                    .relay
                    .handle_failed(now, port, Step::Lost, "closed".into())
            }
            (_, _) => {}
        }
        self.drive(node);
    }

    fn drive(&mut self, node: Node) {
        while let Some(agent) = self.agents.get_mut(&node) {
            while let Some(message) = agent.ranks.poll() {
                agent.relay.handle_up(self.now, LOCAL, message);
            }
            let Some(action) = agent.relay.poll(self.now) else {
                if node != self.head
                    && agent.relay.is_spent()
                    && (agent.ranks.modex_kept
                        || agent
                            .ranks
                            .kin
                            .as_ref()
                            .is_some_and(comm_spawn::Kin::leaves))
                {
                    self.send_up(node, &Up::Bye);
                    return self.end(node);
                }
                let deadline = agent.relay.deadline();
                if agent.wake.replace(deadline) != Some(deadline) {
                    self.at(deadline, node, Packet::Wake);
                }
                return;
            };
            match action {
                Action::Up(message) => self.send_up(node, &message),
                Action::Down(ports, message) => {
                    let children: Vec<_> = ports
                        .iter()
                        .filter_map(|port| agent.children.get(port).copied())
                        .collect();
                    let frame = if children.is_empty() {
                        Vec::new()
                    } else {
                        frame::encode(&message)
                    };
                    if ports.contains(&LOCAL) {
                        agent.ranks.handle(message);
                    }
                    children
                        .into_iter()
                        .for_each(|child| self.send(node, child, Packet::Down(frame.clone())));
                }
                Action::Connect(port, target) => {
                    let cut =
                        self.unplugged.contains(&node) || self.unplugged.contains(&target.node);
                    if cut
                        || !(self.reaches)(if node == self.head { ROOT } else { node }, target.node)
                    {
                        self.at(self.now + HOP, node, Packet::Refused(port));
                    } else {
                        agent.children.insert(port, target.node);
                        self.parents.insert(target.node, (node, port));
                        self.at(self.now + HOP, node, Packet::Connected(port));
                    }
                }
                Action::Close(port) => {
                    let child = agent
                        .children
                        .remove(&port)
                        .expect("only children are given up");
                    self.send(node, child, Packet::ParentClosed);
                }
                Action::Step(..) => unreachable!("there is no Slurm here"),
                Action::CutOff(_) => self.end(node),
            }
        }
    }

    fn send_up(&mut self, node: Node, message: &Up) {
        let (parent, port) = self.parents[&node];
        self.send(node, parent, Packet::Up(port, frame::encode(message)));
    }

    fn end(&mut self, node: Node) {
        let Some(agent) = self.agents.remove(&node) else {
            return;
        };
        let (parent, port) = self.parents[&node];
        self.send(node, parent, Packet::ChildClosed(port));
        let mut children: Vec<_> = agent.children.into_values().collect();
        children.sort_unstable();
        children
            .into_iter()
            .for_each(|child| self.send(node, child, Packet::ParentClosed));
    }
}

fn decode<M: DeserializeOwned>(frame: &[u8]) -> M {
    Decoder::default().feed(frame).remove(0).unwrap()
}
