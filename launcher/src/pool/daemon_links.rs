//! The master's links to its daemons. Each is its own, so a host that is lost takes no other along.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use nix::unistd::Pid;

use super::messages::{FromNode, ToNode};
use crate::Launcher;
use crate::relay::PortId;
use crate::relay::heartbeat::{BULK, Heartbeat, Silence};
use crate::remote::{Children, Parent, Source};
use crate::sys::poll::Wait;
use crate::variables::Table;
use crate::wire::node_event::{NODE_FAILURE, NodeEvent, Step, failed_nodes};
use crate::wire::{Node, Settings, Start, Target};

/// What has happened to a host.
pub(super) enum HostEvent {
    Message(FromNode),
    /// A host could not be reached, or is lost.
    Failed(Node, Step, String),
    Events(Vec<NodeEvent>),
    /// A host has become overdue, or has been heard again.
    Silent(Node, bool),
    /// Data has been arriving from a host.
    Busy(Node),
}

struct Port {
    node: Node,
    name: String,
    /// The silence is counted only while the daemon is linked.
    silence: Option<Silence>,
    /// Whether data has come from the daemon since the last tick.
    busy: bool,
    failed: bool,
}

/// What the logins have reported. Port `p` has index `p - 1`.
#[derive(Default)]
struct DaemonStates {
    ports: Vec<Port>,
    to_reach: Vec<Target>,
    to_set_up: Vec<PortId>,
    events: VecDeque<HostEvent>,
}

impl Parent for DaemonStates {
    type Message = FromNode;

    fn add_hosts(&mut self, hosts: Vec<Target>) {
        self.to_reach.extend(hosts);
    }

    fn handle_connected(&mut self, port: PortId) {
        self.ports[port - 1].silence = Some(Silence::default());
        self.to_set_up.push(port);
    }

    fn handle_failed(&mut self, _: Instant, port: PortId, step: Step, detail: String) {
        let port = &mut self.ports[port - 1];
        port.silence = None;
        if !std::mem::replace(&mut port.failed, true) {
            self.events
                .push_back(HostEvent::Failed(port.node, step, detail));
        }
    }

    fn handle_heard(&mut self, port: PortId, count: usize) {
        let port = &mut self.ports[port - 1];
        port.busy |= count >= BULK;
        if port.silence.as_mut().and_then(Silence::heard).is_some() {
            self.events.push_back(HostEvent::Silent(port.node, false));
        }
    }

    fn handle_acknowledged(&mut self, port: PortId) {
        let silence = &mut self.ports[port - 1].silence;
        silence.iter_mut().for_each(Silence::acknowledged);
    }

    fn handle_message(&mut self, now: Instant, port: PortId, message: FromNode) {
        match message {
            _ if self.ports[port - 1].failed => {}
            FromNode::Ping => {}
            FromNode::Leaving(why) => self.handle_failed(now, port, Step::Lost, why),
            message => (self.events).push_back(HostEvent::Message(message)),
        }
    }

    fn handle_event(&mut self, now: Instant, events: Vec<NodeEvent>) {
        if let [NodeEvent::SrunSaid(said)] = &events[..] {
            let failed = failed_nodes(said);
            for port in 1..=self.ports.len() {
                if failed.contains(&self.ports[port - 1].name) {
                    self.handle_failed(now, port, Step::Lost, NODE_FAILURE.into());
                }
            }
        }
        self.events.push_back(HostEvent::Events(events));
    }
}

pub(super) struct Hosts {
    settings: Arc<Settings>,
    children: Children,
    states: DaemonStates,
    port_of: Vec<Option<PortId>>,
    heartbeat: Heartbeat,
}

impl Hosts {
    /// Starts a daemon on each host below.
    pub(super) fn reach(start: &Start, environment: &Table) -> Self {
        let mut states = DaemonStates::default();
        let mut children = Children::new(start, environment, None, Vec::new());
        match start.step.is_empty() {
            true => states.add_hosts(start.below.clone()),
            false => children.start_step(&start.step, &start.below, environment, None, &mut states),
        }
        Self {
            settings: start.settings.clone(),
            children,
            states,
            port_of: vec![None; start.below.len() + 1],
            heartbeat: Heartbeat::new(Instant::now(), start.settings.remote.liveness),
        }
    }

    pub(super) fn send(&mut self, node: Node, message: &ToNode) {
        if let Some(&Some(port)) = self.port_of.get(node as usize) {
            self.children.send_to(port, message);
        }
    }

    pub(super) fn flush(&mut self) {
        self.children.flush();
    }

    pub(super) fn watch<T: Copy + From<Source>>(&self, wait: &mut Wait<T>) {
        self.children.watch(wait);
        wait.until(Some(self.heartbeat.next()));
    }

    pub(super) fn handle_ready(&mut self, now: Instant, source: Source, buffer: &mut [u8]) {
        (self.children).handle_ready(now, source, buffer, &mut self.states);
    }

    pub(super) fn handle_exit(&mut self, pid: Pid, exit: crate::Exit) {
        self.children.handle_exit(pid, exit);
    }

    /// Does what is due, and gives the events since the last call.
    pub(super) fn advance(&mut self, now: Instant) -> VecDeque<HostEvent> {
        self.children.advance(now, &mut self.states);
        for target in std::mem::take(&mut self.states.to_reach) {
            self.states.ports.push(Port {
                node: target.node,
                name: target.host.name.clone(),
                silence: None,
                busy: false,
                failed: false,
            });
            self.port_of[target.node as usize] = Some(self.states.ports.len());
            self.children.connect(now, self.states.ports.len(), target);
        }
        self.children.advance(now, &mut self.states);
        for port in std::mem::take(&mut self.states.to_set_up) {
            let is_local = self.settings.remote.launcher == Launcher::Local;
            let setup = ToNode::Setup {
                node: self.states.ports[port - 1].node,
                settings: self.settings.clone(),
                inherits: is_local || self.children.has_steps(),
            };
            self.children.send_to(port, &setup);
        }
        if self.heartbeat.tick(now) {
            self.beat(now);
        }
        for event in &self.states.events {
            if let HostEvent::Failed(node, ..) = event
                && let Some(port) = self.port_of[*node as usize].take()
            {
                self.children.close(port);
            }
        }
        std::mem::take(&mut self.states.events)
    }

    fn beat(&mut self, now: Instant) {
        self.children.check_acknowledged(&mut self.states);
        for port in 1..=self.states.ports.len() {
            let state = &mut self.states.ports[port - 1];
            let Some(silence) = &mut state.silence else {
                continue;
            };
            silence.count(&self.heartbeat);
            if silence.is_too_long(&self.heartbeat) {
                let verdict = silence.verdict(&self.heartbeat);
                self.states.handle_failed(now, port, Step::Lost, verdict);
                continue;
            }
            if silence.take_report().is_some() {
                self.states
                    .events
                    .push_back(HostEvent::Silent(state.node, true));
            }
            if std::mem::take(&mut state.busy) {
                self.states.events.push_back(HostEvent::Busy(state.node));
            }
            self.children.send_to(port, &ToNode::Ping);
        }
    }

    /// Closes every link, and gives the processes that will end once the daemons have.
    pub(super) fn hang_up(&mut self) -> Vec<Pid> {
        self.children.hang_up()
    }
}
