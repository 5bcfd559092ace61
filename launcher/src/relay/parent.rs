//! What the parent of other agents is told of them, and how a relay takes it.

use std::time::Instant;

use serde::de::DeserializeOwned;

use super::heartbeat::BULK;
use super::{Action, LOCAL, PortId, Relay, State};
use crate::wire::node_event::{NodeEvent, Step};
use crate::wire::{Down, Start, Target, Up};

/// An agent's relay, or a pool's master.
pub(crate) trait Parent {
    /// What its children send.
    type Message: DeserializeOwned;

    /// These hosts' agents listen for a call.
    fn add_hosts(&mut self, hosts: Vec<Target>);
    /// A child's agent has greeted.
    fn handle_connected(&mut self, port: PortId);
    /// A child could not be started, or its link has ended.
    fn handle_failed(&mut self, now: Instant, port: PortId, step: Step, detail: String);
    /// This many bytes came from a child.
    fn handle_heard(&mut self, port: PortId, count: usize);
    /// The kernel of a child's host has acknowledged all that was sent to it.
    fn handle_acknowledged(&mut self, port: PortId);
    fn handle_message(&mut self, now: Instant, port: PortId, message: Self::Message);
    /// These events arose on this host.
    fn handle_event(&mut self, now: Instant, events: Vec<NodeEvent>);
    /// An order that cannot wait for the root.
    fn handle_order(&mut self, _: Down) {}
}

impl Parent for Relay {
    type Message = Up;

    fn add_hosts(&mut self, hosts: Vec<Target>) {
        self.outbox.await_more(hosts.len());
        // Other names of the head's machine mean nothing on another host.
        let (here, mut away): (Vec<_>, Vec<_>) = hosts.into_iter().partition(|t| t.host.local);
        self.connect_each(here);
        // An agent logs in under its own account, so hosts with another one are not left to it.
        away.sort_by(|a, b| a.host.user.cmp(&b.host.user));
        for hosts in away.chunk_by(|a, b| a.host.user == b.host.user) {
            self.divide(hosts);
        }
    }

    fn handle_connected(&mut self, id: PortId) {
        let port = &mut self.ports[id];
        if let State::Connecting(below) = &mut port.state {
            let (node, below) = (port.target.node, std::mem::take(below));
            port.state = State::Open;
            let settings = self.settings.clone();
            let start = Start {
                node,
                below,
                settings,
                ..Start::default()
            };
            self.send(vec![id], Down::Start(start));
        }
    }

    fn handle_failed(&mut self, now: Instant, id: PortId, step: Step, detail: String) {
        let port = &mut self.ports[id];
        let target = port.target.clone();
        let error = |step| NodeEvent::host_error(target.node, step, detail);
        match std::mem::replace(&mut port.state, State::Closed) {
            State::Closed => {}
            State::Open => {
                self.actions.push_back(Action::Close(id));
                let step = if step.is_loss() { step } else { Step::Lost };
                self.outbox.push(now, error(step));
            }
            State::Connecting(below) if self.head => {
                self.outbox.push(now, error(step));
                // The job has failed, but its report is to name every bad host.
                self.connect_each(below);
            }
            State::Connecting(mut below) => {
                below.insert(0, target);
                self.hand_back(now, below);
            }
        }
    }

    fn handle_heard(&mut self, port: PortId, count: usize) {
        self.handle_heard(Some(port));
        if count >= BULK {
            self.handle_busy();
        }
    }

    fn handle_acknowledged(&mut self, id: PortId) {
        self.ports[id].silence.acknowledged();
    }

    fn handle_message(&mut self, now: Instant, port: PortId, message: Up) {
        self.handle_up(now, port, message);
    }

    fn handle_event(&mut self, now: Instant, events: Vec<NodeEvent>) {
        self.handle_up(now, LOCAL, Up::Events(events));
    }

    fn handle_order(&mut self, order: Down) {
        self.handle_down(order);
    }
}
