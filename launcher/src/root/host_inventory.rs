//! Which hosts' agents are up, and what hardware each has.

use std::collections::HashMap;
use std::sync::Arc;

use prun_binding::{Inventory, Topology};

use crate::wire::Node;
use crate::wire::node_event::{Facts, HostError, Network, Step};

#[derive(Clone)]
enum Answer {
    Awaited,
    Ready(Box<(Inventory, Network)>),
    Failed,
}

#[derive(Default)]
pub(super) struct HostInventory {
    /// The first job's hosts, then a head that is none of them, then the hosts of spawned jobs.
    answers: Vec<Answer>,
    hosts: usize,
    /// How many hosts of the first job have not reported yet.
    awaited: usize,
    /// Equal hosts share one topology, which placement recognises.
    topologies: HashMap<Vec<u8>, Option<Arc<Topology>>>,
}

impl HostInventory {
    pub(super) fn new(hosts: usize) -> Self {
        Self {
            answers: vec![Answer::Awaited; hosts + 1],
            hosts,
            awaited: hosts,
            topologies: HashMap::new(),
        }
    }

    fn set(&mut self, node: Node, answer: Answer) {
        if let Some(slot @ Answer::Awaited) = self.answers.get_mut(node as usize) {
            *slot = answer;
            self.awaited -= usize::from((node as usize) < self.hosts);
        }
    }

    /// Takes in hosts of one topology, or gives what is wrong with them.
    pub(super) fn add(&mut self, topology: &[u8], nodes: Vec<Facts>) -> Vec<HostError> {
        let decode = || postcard::from_bytes(topology).ok();
        let known = self
            .topologies
            .entry(topology.into())
            .or_insert_with(decode);
        let Some(topology) = known.clone() else {
            let host_error = |facts: Facts| HostError {
                node: facts.node,
                step: Step::Agent,
                detail: "it sent a malformed topology".into(),
            };
            return nodes.into_iter().map(host_error).collect();
        };
        for facts in nodes {
            let found = (Inventory::new(topology.clone(), facts.gpus), facts.network);
            self.set(facts.node, Answer::Ready(Box::new(found)));
        }
        Vec::new()
    }

    pub(super) fn give_up(&mut self, node: Node) {
        self.set(node, Answer::Failed);
    }

    pub(super) fn is_complete(&self) -> bool {
        self.awaited == 0
    }

    /// Whether a head that has no ranks has answered as well.
    pub(super) fn has_answer(&self, node: Node) -> bool {
        !matches!(self.answers[node as usize], Answer::Awaited)
    }

    pub(super) fn awaited(&self) -> impl Iterator<Item = Node> {
        (0..self.hosts as Node).filter(|&node| !self.has_answer(node))
    }

    pub(super) fn extend(&mut self, nodes: usize) {
        self.answers
            .resize(self.answers.len() + nodes, Answer::Awaited);
    }

    pub(super) fn facts(&self, node: Node) -> Option<&(Inventory, Network)> {
        match self.answers.get(node as usize)? {
            Answer::Ready(facts) => Some(facts),
            Answer::Awaited | Answer::Failed => None,
        }
    }

    /// Every node's network, as far as it is known.
    pub(super) fn networks(&self) -> Vec<Network> {
        let network = |node| self.facts(node).map(|(_, network)| network.clone());
        (0..self.answers.len() as Node)
            .map(|node| network(node).unwrap_or_default())
            .collect()
    }

    /// What every host of the first job has, unless one has failed.
    pub(super) fn all(&self) -> Option<(Vec<Inventory>, Vec<Network>)> {
        (0..self.hosts as Node)
            .map(|node| self.facts(node).cloned())
            .collect()
    }
}
