//! The roll of hosts while their agents come up.

use std::collections::HashMap;
use std::sync::Arc;

use prun_binding::{Inventory, Topology};

use crate::wire::Node;
use crate::wire::news::{Facts, Network, Step, Trouble};

#[derive(Clone)]
enum Answer {
    Awaited,
    Ready(Box<(Inventory, Network)>),
    Failed,
}

pub(super) struct Muster {
    answers: Vec<Answer>,
    awaited: usize,
    /// Equal hosts share one topology, which placement recognises.
    topologies: HashMap<Vec<u8>, Option<Arc<Topology>>>,
}

impl Muster {
    pub(super) fn new(hosts: usize) -> Self {
        Self {
            answers: vec![Answer::Awaited; hosts],
            awaited: hosts,
            topologies: HashMap::new(),
        }
    }

    fn set(&mut self, node: Node, answer: Answer) {
        // A head that has no ranks is not on the roll.
        if let Some(slot @ Answer::Awaited) = self.answers.get_mut(node as usize) {
            *slot = answer;
            self.awaited -= 1;
        }
    }

    /// Takes in hosts of one topology, or gives what is wrong with them.
    pub(super) fn add(&mut self, topology: &[u8], nodes: Vec<Facts>) -> Vec<Trouble> {
        let known = self
            .topologies
            .entry(topology.into())
            .or_insert_with(|| postcard::from_bytes(topology).ok());
        let Some(topology) = known.clone() else {
            let trouble = |facts: Facts| Trouble {
                node: facts.node,
                step: Step::Agent,
                detail: "it sent a malformed topology".into(),
            };
            return nodes.into_iter().map(trouble).collect();
        };
        for Facts {
            node,
            gpus,
            network,
        } in nodes
        {
            self.set(
                node,
                Answer::Ready(Box::new((
                    Inventory {
                        topology: topology.clone(),
                        gpus,
                    },
                    network,
                ))),
            );
        }
        Vec::new()
    }

    pub(super) fn give_up(&mut self, node: Node) {
        self.set(node, Answer::Failed);
    }

    pub(super) fn is_complete(&self) -> bool {
        self.awaited == 0
    }

    pub(super) fn awaited(&self) -> impl Iterator<Item = Node> {
        (0..)
            .zip(&self.answers)
            .filter(|(_, answer)| matches!(answer, Answer::Awaited))
            .map(|(node, _)| node)
    }

    /// What every host has, unless one has failed.
    pub(super) fn take(&mut self) -> Option<(Vec<Inventory>, Vec<Network>)> {
        let ready = |answer| match answer {
            Answer::Ready(facts) => Some(*facts),
            Answer::Awaited | Answer::Failed => None,
        };
        self.answers.drain(..).map(ready).collect()
    }
}
