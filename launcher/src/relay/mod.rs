//! One agent's place in the tree, as a state machine without I/O.
//!
//! Below an agent are its ports: the node's own ranks, and one for each child. Both kinds speak the
//! same messages, so routing, merging and flow control are written once. Inputs are `handle_*`,
//! and what is to be done comes out of [`Relay::poll`].

mod event_batch;
mod fences;
pub(crate) mod heartbeat;
mod parent;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use itertools::Itertools;
use prun_pmix_server::{Fence, Nodes};
use serde_bytes::ByteBuf;

use crate::wire::launch::Launch;
use crate::wire::node_event::{NODE_FAILURE, NodeEvent, Step, failed_nodes};
use crate::wire::{
    Chunk, Component, Down, FIRST, JobEvent, JobId, Node, PmixMessage, Settings, Start, Target, Up,
    WINDOW, chunk_cost,
};
use event_batch::EventBatch;
use fences::Fences;
use heartbeat::{Heartbeat, LONGEST_TICK, OVERDUE, Silence};
pub(crate) use parent::Parent;

/// An index into a relay's ports.
pub(crate) type PortId = usize;
/// The port of the node's own ranks.
pub(crate) const LOCAL: PortId = 0;

/// With more children than this, all get the same launch and pick their own part. A copy for each
/// would hold the list of all hosts once for every host.
const MOST_COPIES: usize = 256;

/// What the agent is to do.
#[derive(Debug)]
pub(crate) enum Action {
    Up(Up),
    /// The same message to each of these ports.
    Down(Vec<PortId>, Down),
    /// Start an agent there, and answer with `handle_connected` or `handle_failed`.
    Connect(PortId, Target),
    /// Have Slurm start agents there, and answer with `add_hosts`.
    Step(Vec<Component>, Vec<Target>),
    /// Give this child up.
    Close(PortId),
    /// The parent is silent or talks nonsense: end everything.
    CutOff(String),
}

#[derive(Debug)]
enum State {
    /// The child is not up yet, and will start these hosts in its turn.
    Connecting(Vec<Target>),
    Open,
    Closed,
}

#[derive(Debug)]
struct Port {
    target: Target,
    state: State,
    silence: Silence,
    launches: u32,
    done: u32,
    /// The cost of its output that waits here.
    queued: usize,
    /// The cost of its output that has gone on, and for which it has no new credit yet.
    owed: usize,
}

impl Port {
    fn new(target: Target, state: State) -> Self {
        Self {
            target,
            state,
            silence: Silence::default(),
            launches: 0,
            done: 0,
            queued: 0,
            owed: 0,
        }
    }

    fn is_open(&self) -> bool {
        matches!(self.state, State::Open)
    }
}

/// Starts a subtree, passes orders down it and merges what comes up.
#[derive(Debug)]
pub(crate) struct Relay {
    head: bool,
    settings: Arc<Settings>,
    ports: Vec<Port>,
    routes: HashMap<Node, PortId>,
    /// The ports with ranks of the first job, and whether no others have any.
    first: Option<(Arc<[PortId]>, bool)>,
    /// What the ranks of nodes that have left had committed, by the request that fetches it.
    modex: HashMap<Node, HashMap<ByteBuf, ByteBuf>>,
    fences: Fences,
    outbox: EventBatch,
    output: VecDeque<(PortId, Chunk)>,
    /// How much output may go up. It is negative after a chunk larger than what was left.
    credit: isize,
    launches: u32,
    done: u32,
    /// Whether agents were asked to stay for spawns, so that the root must hear of those who leave.
    reports_leaving: bool,
    heartbeat: Heartbeat,
    parent: Silence,
    /// How long no child has sent more than small messages, once one has.
    idle: Option<Silence>,
    /// Whether the job is being ended, so that a silent child is not waited for.
    ending: bool,
    actions: VecDeque<Action>,
}

impl Relay {
    pub(crate) fn new(now: Instant, start: Start) -> Self {
        let me = Target::new(start.node, Default::default());
        let mut relay = Self {
            head: start.head,
            heartbeat: Heartbeat::new(now, start.settings.remote.liveness),
            settings: start.settings,
            ports: vec![Port::new(me, State::Open)],
            routes: HashMap::from([(start.node, LOCAL)]),
            first: None,
            modex: HashMap::new(),
            fences: Fences::default(),
            outbox: EventBatch::awaiting(usize::from(!start.surveyed)),
            output: VecDeque::new(),
            credit: WINDOW as isize,
            launches: 0,
            done: 0,
            reports_leaving: false,
            parent: Silence::default(),
            idle: None,
            ending: false,
            actions: VecDeque::new(),
        };
        relay.start_agents(start.below, start.step);
        relay
    }

    fn start_agents(&mut self, hosts: Vec<Target>, step: Vec<Component>) {
        match step.is_empty() {
            true => self.add_hosts(hosts),
            false => self.actions.push_back(Action::Step(step, hosts)),
        }
    }

    /// Cuts hosts into as many equal runs as the fan-out allows. The first of each starts the rest.
    fn divide(&mut self, mut hosts: &[Target]) {
        for runs in (1..=hosts.len().min(self.settings.remote.fanout.max(1) as usize)).rev() {
            let run;
            (run, hosts) = hosts.split_at(hosts.len().div_ceil(runs));
            self.connect(run[0].clone(), run[1..].into());
        }
    }

    fn connect(&mut self, child: Target, below: Vec<Target>) {
        let port = self.ports.len();
        let nodes = below.iter().chain([&child]).map(|target| target.node);
        self.routes.extend(nodes.map(|node| (node, port)));
        self.actions.push_back(Action::Connect(port, child.clone()));
        self.ports.push(Port::new(child, State::Connecting(below)));
    }

    fn connect_each(&mut self, targets: Vec<Target>) {
        for target in targets {
            self.connect(target, Vec::new());
        }
    }

    /// The next thing to do. Call it until it has nothing, after every input and deadline.
    pub(crate) fn poll(&mut self, now: Instant) -> Option<Action> {
        if self.heartbeat.tick(now) {
            self.beat(now);
        }
        if let Some(action) = self.actions.pop_front() {
            return Some(action);
        }
        let idle = |port: &Port| !port.is_open() || port.done >= port.launches;
        let finished =
            self.done < self.launches && self.output.is_empty() && self.ports.iter().all(idle);
        if let Some(events) = self.outbox.take(now, finished) {
            return Some(Action::Up(Up::Events(events)));
        }
        if finished {
            self.done = self.launches;
            return Some(Action::Up(Up::Done(self.done)));
        }
        self.forward_output()
            .map(|chunk| Action::Up(Up::Output(chunk)))
    }

    /// When [`poll`](Self::poll) has something to do though nothing has happened.
    pub(crate) fn deadline(&self) -> Instant {
        let tick = self.heartbeat.next();
        self.outbox.deadline().map_or(tick, |due| due.min(tick))
    }

    /// Whether [`poll`](Self::poll) is about to count silence.
    pub(crate) fn is_beat_due(&self, now: Instant) -> bool {
        now >= self.heartbeat.next()
    }

    pub(crate) fn is_launched(&self) -> bool {
        self.launches > 0
    }

    /// Whether all ranks below have ended, and the parent knows it.
    pub(crate) fn is_done(&self) -> bool {
        self.is_launched() && self.done == self.launches
    }

    /// Whether the relay [is done](Self::is_done), and no child is left.
    pub(crate) fn is_spent(&self) -> bool {
        let closed = |port: &Port| matches!(port.state, State::Closed);
        self.is_done() && self.output.is_empty() && self.ports[1..].iter().all(closed)
    }

    fn forward_output(&mut self) -> Option<Chunk> {
        if self.credit <= 0 {
            return None;
        }
        let (id, chunk) = self.output.pop_front()?;
        let cost = chunk_cost(chunk.bytes.len());
        self.credit -= cost as isize;
        let port = &mut self.ports[id];
        port.queued -= cost;
        port.owed += cost;
        if port.owed >= WINDOW / 4 {
            let credit = Down::Credit(std::mem::take(&mut port.owed) as u32);
            self.send(vec![id], credit);
        }
        Some(chunk)
    }

    fn beat(&mut self, now: Instant) {
        self.send_up(Up::Ping);
        self.send((1..self.ports.len()).collect(), Down::Ping);
        self.parent.count(&self.heartbeat);
        // The head's parent may be stopped for any time, and its end is always seen on the socket.
        if !self.head && self.parent.is_too_long(&self.heartbeat) {
            let verdict = self.parent.verdict(&self.heartbeat);
            self.actions.push_back(Action::CutOff(verdict));
        }
        // An agent that hears neither its parent nor a child is itself the one that is cut off.
        let is_cut_off = !self.head && self.parent.length() + LONGEST_TICK >= OVERDUE;
        self.idle
            .iter_mut()
            .for_each(|idle| idle.count(&self.heartbeat));
        self.idle.take_if(|idle| idle.is_overdue());
        if self.ending && self.idle.is_some() {
            self.outbox.push(now, NodeEvent::Busy);
        }
        for id in 1..self.ports.len() {
            let port = &mut self.ports[id];
            if !port.is_open() {
                continue;
            }
            let (node, silence) = (port.target.node, &mut port.silence);
            silence.count(&self.heartbeat);
            // The children may share one slow link, on which one's data holds up another's.
            let is_dropped = self.ending && silence.is_overdue() && self.idle.is_none();
            let is_lost = is_dropped || silence.is_too_long(&self.heartbeat);
            if is_lost {
                self.outbox
                    .push(now, NodeEvent::Silent(node, silence.length()));
                let verdict = silence.verdict(&self.heartbeat);
                self.handle_failed(now, id, Step::Lost, verdict);
            } else if !is_cut_off && let Some(length) = silence.take_report() {
                self.outbox.push(now, NodeEvent::Silent(node, length));
            }
        }
    }

    /// Bytes came from this port, or from the parent.
    pub(crate) fn handle_heard(&mut self, from: Option<PortId>) {
        let Some(port) = from.map(|id| &mut self.ports[id]) else {
            self.parent.heard();
            return;
        };
        if let Some(length) = port.silence.heard().filter(|_| port.is_open()) {
            let back = NodeEvent::Back(port.target.node, length);
            self.send_up(Up::Events(vec![back]));
        }
    }

    /// Data is arriving from below.
    pub(crate) fn handle_busy(&mut self) {
        self.idle = Some(Silence::default());
    }

    /// Nodes may be unable to log in to each other, so the head tries what others could not.
    fn hand_back(&mut self, now: Instant, targets: Vec<Target>) {
        if self.head {
            return self.connect_each(targets);
        }
        for target in &targets {
            self.routes.remove(&target.node);
        }
        self.outbox.push(now, NodeEvent::Unreached(targets));
    }

    fn send_up(&mut self, message: Up) {
        self.actions.push_back(Action::Up(message));
    }

    fn send(&mut self, mut ports: Vec<PortId>, message: Down) {
        ports.retain(|&id| self.ports[id].is_open());
        if !ports.is_empty() {
            self.actions.push_back(Action::Down(ports, message));
        }
    }

    /// The ports that lead to these nodes, and whether all of them are below this agent.
    fn ports_to(&self, nodes: &[Node]) -> (Vec<PortId>, bool) {
        let port_to = |node| self.routes.get(node).copied();
        let ports = nodes.iter().filter_map(port_to).sorted_unstable();
        let all = ports.len() == nodes.len();
        (ports.dedup().collect(), all)
    }

    fn launched_ports(&self) -> Vec<PortId> {
        (0..self.ports.len())
            .filter(|&id| self.ports[id].launches > 0)
            .collect()
    }

    /// Takes a message from the parent.
    pub(crate) fn handle_down(&mut self, message: Down) {
        if let Err(what) = self.take_down(message) {
            let why = format!("its parent sent {what}");
            self.actions.push_back(Action::CutOff(why));
        }
    }

    fn take_down(&mut self, message: Down) -> Result<(), &'static str> {
        match message {
            Down::Start(_) => return Err("a second start"),
            Down::StayForSpawns => {
                self.reports_leaving = true;
                let closed = |&id: &PortId| matches!(self.ports[id].state, State::Closed);
                let (gone, here): (Vec<_>, _) = (0..self.ports.len()).partition(closed);
                gone.into_iter().for_each(|id| self.report_leaving(id));
                self.send(here, message);
            }
            Down::AddHosts { .. } if !self.head => {
                return Err("hosts that only the head may start");
            }
            Down::AddHosts { targets, step } => {
                // A job that began on one host has had no need of them.
                Arc::make_mut(&mut self.settings).interfaces = true;
                self.start_agents(targets, step);
            }
            Down::Feed { ref nodes, .. } | Down::Introduce(ref nodes, _) => {
                self.send(self.ports_to(nodes).0, message);
            }
            Down::Launch(launch) => self.launch(launch)?,
            Down::Ask(..) if !self.is_launched() => {
                self.send((0..self.ports.len()).collect(), message);
            }
            Down::Reply(node, ..) => self.send(self.ports_to(&[node]).0, message),
            // A head without ranks may be serving PMIx tools.
            Down::JobEvent(JobEvent::AllEnded { .. }) if self.head => {
                let ports = [LOCAL].into_iter().chain(self.launched_ports());
                self.send(ports.dedup().collect(), message);
            }
            Down::Signal(_) | Down::JobEvent(_) | Down::Stop { .. } | Down::Ask(..) => {
                self.ending |= matches!(message, Down::Stop { .. });
                self.send(self.launched_ports(), message);
            }
            Down::ModexKept => self.send(vec![LOCAL], message),
            Down::OpenPool(_) => return Err("an order for a pool's master"),
            Down::FenceDone { job, ref key, .. } => {
                let ports = self.fences.release(job, key);
                self.send(ports.ok_or("the end of an unknown fence")?, message);
            }
            Down::PmixMessage(message) => self.route(None, message),
            Down::Credit(more) => self.credit = self.credit.saturating_add_unsigned(more as usize),
            Down::Ping => {}
        }
        Ok(())
    }

    /// An agent leaves only when all below it have.
    fn report_leaving(&mut self, id: PortId) {
        if self.reports_leaving {
            let nodes = self.routes.iter().filter(|&(_, &port)| port == id);
            let left = NodeEvent::Left(nodes.map(|(&node, _)| node).collect());
            self.send_up(Up::Events(vec![left]));
        }
    }

    fn launch(&mut self, launch: Launch) -> Result<(), &'static str> {
        let (mut shares, mut count) = (BTreeMap::<PortId, Vec<_>>::new(), 0);
        for &share in &launch.shares {
            if let Some(&port) = self.routes.get(&share.0) {
                shares.entry(port).or_default().push(share);
                self.modex.remove(&share.0);
                count += 1;
            }
        }
        if count == 0 || (self.head && count < launch.shares.len()) {
            return Err("ranks for an unknown host");
        }
        self.launches += 1;
        self.outbox.await_more(count);
        shares.keys().for_each(|&id| self.ports[id].launches += 1);
        if launch.id == FIRST {
            let whole = count == launch.job.ranks.nodes().len();
            self.first = Some((shares.keys().copied().collect(), whole));
        }
        if shares.len() > MOST_COPIES {
            let children = shares.split_off(&1).into_keys().collect();
            self.send(children, Down::Launch(launch.clone()));
        }
        // Children come first, so that they need not wait for this node's ranks to start.
        for (id, shares) in shares.into_iter().rev() {
            let narrow = launch.narrow(&shares).ok_or("ranks without a layout")?;
            self.send(vec![id], Down::Launch(narrow));
        }
        Ok(())
    }

    /// Takes a message from a port.
    pub(crate) fn handle_up(&mut self, now: Instant, from: PortId, message: Up) {
        if !self.ports[from].is_open() {
            return;
        }
        if let Err(what) = self.take_up(now, from, message) {
            self.handle_failed(
                now,
                from,
                Step::Lost,
                format!("internal protocol error: its daemon sent {what}"),
            );
        }
    }

    fn take_up(&mut self, now: Instant, from: PortId, message: Up) -> Result<(), &'static str> {
        let port = &mut self.ports[from];
        match message {
            Up::Events(events) => {
                for event in events {
                    self.take_event(now, from, event)?;
                }
            }
            Up::Output(chunk) => {
                // The local port also hands over a failed rank's last lines, credit or not.
                if from != LOCAL && port.queued + port.owed >= WINDOW {
                    return Err("more output than it was allowed");
                }
                port.queued += chunk_cost(chunk.bytes.len());
                self.output.push_back((from, chunk));
            }
            Up::Fence(job, fence) => self.fence(from, job, fence)?,
            Up::PmixMessage(message) => self.route(Some(from), message),
            Up::Modex(_) if from == LOCAL => self.send_up(message),
            Up::Modex(data) => {
                self.modex
                    .insert(port.target.node, data.into_iter().collect());
                self.send(vec![from], Down::ModexKept);
            }
            Up::Closed(why) => self.handle_failed(now, from, Step::Lost, why),
            Up::Congested => self.handle_busy(),
            Up::Done(launches) => port.done = launches,
            Up::Bye if port.done >= port.launches => {
                port.state = State::Closed;
                self.report_leaving(from);
            }
            Up::Bye => return Err("its last message while ranks were running"),
            Up::Ping => {}
        }
        Ok(())
    }

    fn take_event(
        &mut self,
        now: Instant,
        from: PortId,
        event: NodeEvent,
    ) -> Result<(), &'static str> {
        match event {
            NodeEvent::Unreached(targets) => {
                let was_given = |target: &Target| self.routes.get(&target.node) == Some(&from);
                if !targets.iter().all(was_given) {
                    return Err("back a host that it was never given");
                }
                self.hand_back(now, targets);
            }
            NodeEvent::Busy => self.handle_busy(),
            NodeEvent::SrunSaid(said) => {
                let failed = failed_nodes(&said);
                self.outbox.push(now, NodeEvent::SrunSaid(said));
                for id in 1..self.ports.len() {
                    if failed.contains(&self.ports[id].target.host.name) {
                        self.handle_failed(now, id, Step::NodeFailure, NODE_FAILURE.into());
                    }
                }
            }
            event => {
                self.ending |= matches!(event, NodeEvent::Cancelled);
                self.outbox.push(now, event)
            }
        }
        Ok(())
    }

    fn fence(&mut self, from: PortId, job: JobId, fence: Fence) -> Result<(), &'static str> {
        let (ports, whole) = match &fence.nodes {
            Nodes::All => self.first.clone().ok_or("a fence of an unknown job")?,
            Nodes::Only(nodes) => {
                let (ports, whole) = self.ports_to(nodes);
                (ports.into(), whole)
            }
        };
        if ports.binary_search(&from).is_err() || (self.head && !whole) {
            return Err("a fence among the wrong hosts");
        }
        let Some(merged) = self.fences.enter(job, from, &ports, fence) else {
            return Ok(());
        };
        if whole {
            let (key, data) = (merged.key, merged.data.into());
            self.send(ports.to_vec(), Down::FenceDone { job, key, data });
        } else {
            self.fences.hold(job, merged.key.clone(), ports.to_vec());
            self.send_up(Up::Fence(job, merged));
        }
        Ok(())
    }

    fn route(&mut self, from: Option<PortId>, message: PmixMessage) {
        let may_go_up = from.is_some() && !self.head;
        let (PmixMessage::Fetch { to, .. }
        | PmixMessage::Answer { to, .. }
        | PmixMessage::Reply { to, .. }) = message
        else {
            let mut ports = self.launched_ports();
            ports.retain(|&id| Some(id) != from);
            if may_go_up {
                self.send_up(Up::PmixMessage(message.clone()));
            }
            return self.send(ports, Down::PmixMessage(message));
        };
        let (port, kept) = (self.routes.get(&to).copied(), self.modex.get(&to));
        let is_kept = kept.is_some() && matches!(message, PmixMessage::Fetch { .. });
        if let Some(id) = port.filter(|&id| self.ports[id].is_open() && !is_kept) {
            self.send(vec![id], Down::PmixMessage(message));
        } else if port.is_none() && may_go_up {
            self.send_up(Up::PmixMessage(message));
        } else if let PmixMessage::Fetch {
            from, id, request, ..
        } = message
        {
            let data = kept.and_then(|kept| kept.get(&request).cloned());
            self.route(Some(LOCAL), PmixMessage::Answer { to: from, id, data });
        }
    }
}
