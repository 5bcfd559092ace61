//! Paces the bulk data that goes down the tree: preloaded files, then standard input.
//!
//! One block is under way at a time, so no agent ever holds more than that.

use std::collections::BTreeSet;

use crate::spec::Spec;
use crate::wire::launch::{InputRoute, Preloaded};
use crate::wire::{Down, Feed, Node};
use crate::{Plan, Readers};

/// What the root can take next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Want {
    Input,
    File(u32),
    /// Every file has arrived, and the launch is due.
    Launch,
}

#[derive(Default)]
pub(super) struct Feeds {
    /// For each file, the nodes that need it.
    files: Vec<Vec<Node>>,
    files_sent: usize,
    /// The nodes with readers, until the input has ended or none of them wants more.
    input: Vec<Node>,
    /// The readers that still run, unless all ranks read.
    readers: Option<BTreeSet<u32>>,
    unanswered: usize,
    wanted: bool,
}

impl Feeds {
    pub(super) fn new(spec: &Spec, plan: &Plan) -> Self {
        let head = spec.head();
        let needing = |file: &Preloaded| {
            let has_it = |node| file.is_program && node == head;
            plan.nodes().filter(|&node| !has_it(node)).collect()
        };
        let (input, readers) = match &plan.job().input {
            InputRoute::Fed(Readers::All) => (plan.nodes().collect(), None),
            InputRoute::Fed(Readers::Ranks(ranks)) => {
                let nodes = ranks
                    .iter()
                    .filter_map(|&rank| plan.job().ranks.node_of(rank));
                (nodes.collect(), Some(ranks.iter().copied().collect()))
            }
            InputRoute::Nowhere | InputRoute::Direct(_) => (BTreeSet::new(), None),
        };
        Self {
            files: spec.files.iter().map(needing).collect(),
            input: input.into_iter().collect(),
            readers,
            wanted: true,
            ..Self::default()
        }
    }

    pub(super) fn next_file(&self) -> Option<Want> {
        let want = if self.files_sent < self.files.len() {
            Want::File(self.files_sent as u32)
        } else {
            Want::Launch
        };
        (self.unanswered == 0).then_some(want)
    }

    pub(super) fn next_input(&self) -> Option<Want> {
        (self.unanswered == 0 && self.wanted && !self.input.is_empty()).then_some(Want::Input)
    }

    /// The message for a block, unless no node needs it.
    pub(super) fn send(&mut self, feed: Feed) -> Option<Down> {
        let nodes = match &feed {
            Feed::Input(block) if block.is_empty() => std::mem::take(&mut self.input),
            Feed::Input(_) => self.input.clone(),
            Feed::File(index, block) => {
                self.files_sent += usize::from(block.is_empty());
                self.files.get(*index as usize)?.clone()
            }
        };
        self.unanswered = nodes.len();
        self.wanted = nodes.is_empty();
        (!nodes.is_empty()).then_some(Down::Feed { nodes, feed })
    }

    pub(super) fn taken(&mut self, nodes: u32, more: bool) {
        self.unanswered = self.unanswered.saturating_sub(nodes as usize);
        self.wanted |= more;
    }

    pub(super) fn exited(&mut self, rank: u32) {
        if let Some(readers) = &mut self.readers
            && readers.remove(&rank)
            && readers.is_empty()
        {
            self.input.clear();
        }
    }
}
