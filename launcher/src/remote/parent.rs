//! Whoever has children started, and is told what becomes of them.

use std::time::Instant;

use serde::de::DeserializeOwned;

use crate::relay::heartbeat::BULK;
use crate::relay::{LOCAL, PortId, Relay};
use crate::wire::node_event::{NodeEvent, Step};
use crate::wire::{Down, Target, Up};

/// An agent's relay, or a pool's master.
pub(crate) trait Parent {
    /// What its children send.
    type Message: DeserializeOwned;

    /// These hosts' agents listen for a call.
    fn add_hosts(&mut self, hosts: Vec<Target>);
    fn handle_connected(&mut self, port: PortId);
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
        self.add_hosts(hosts);
    }

    fn handle_connected(&mut self, port: PortId) {
        self.handle_connected(port);
    }

    fn handle_failed(&mut self, now: Instant, port: PortId, step: Step, detail: String) {
        self.handle_failed(now, port, step, detail);
    }

    fn handle_heard(&mut self, port: PortId, count: usize) {
        self.handle_heard(Some(port));
        if count >= BULK {
            self.handle_busy();
        }
    }

    fn handle_acknowledged(&mut self, port: PortId) {
        self.handle_acknowledged(port);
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
