//! The make-believe ranks of one simulated node.

use std::collections::VecDeque;

use prun_pmix_server::{Fence, Nodes, Stage};

use crate::wire::node_event::{Cause, Facts, NodeEvent, RankFailure};
use crate::wire::{Chunk, Down, Node, PmixMessage, Proc, Up, WINDOW, chunk_cost};
use crate::{Exit, Stream};

/// Long enough that a few of them use up a link's credit.
pub(super) fn line(rank: u32, number: u32) -> Vec<u8> {
    [format!("{rank} {number} ").into_bytes(), vec![b'x'; 60_000]].concat()
}

pub(super) struct Ranks {
    node: Node,
    pub(super) kin: Option<super::comm_spawn::Kin>,
    /// The job's nodes, once it is launched.
    nodes: Vec<Node>,
    running: Vec<u32>,
    lines: u32,
    /// Whether they go on running after their last line.
    pub(super) waits: bool,
    /// Whether they are a Slurm step's tasks, whose agent leaves once its parent keeps their data.
    pub(super) are_tasks: bool,
    pub(super) modex_kept: bool,
    written: Option<u32>,
    credit: isize,
    messages: VecDeque<Up>,
}

impl Ranks {
    pub(super) fn new(node: Node, topology: &[u8], lines: u32) -> Self {
        let ready = NodeEvent::Ready {
            topology: topology.to_vec().into(),
            nodes: vec![Facts {
                node,
                ..Facts::default()
            }],
        };
        let messages = [Up::Events(vec![ready])].into();
        Self {
            node,
            kin: None,
            nodes: Vec::new(),
            running: Vec::new(),
            lines,
            waits: false,
            are_tasks: false,
            modex_kept: false,
            written: None,
            credit: WINDOW as isize,
            messages,
        }
    }

    pub(super) fn handle(&mut self, message: Down) {
        if let Some(kin) = &mut self.kin {
            return kin.handle(message, &mut self.messages);
        }
        let node = self.node;
        match message {
            Down::Launch(launch) => {
                self.running = launch.job.ranks.ranks_on(node).collect();
                assert_eq!(launch.shares, [(node, 0)]);
                assert_eq!(launch.layouts[0].bindings.len(), self.running.len());
                self.nodes = launch.job.ranks.nodes();
                self.messages
                    .push_back(Up::Events(vec![NodeEvent::Started(node, Box::default())]));
                self.enter_fence("all", Nodes::All);
            }
            Down::FenceDone { key, data, .. } => {
                let mut heard: Vec<_> = data
                    .as_chunks()
                    .0
                    .iter()
                    .map(|&bytes| Node::from_le_bytes(bytes))
                    .collect();
                heard.sort_unstable();
                let pair: Vec<_> = self
                    .nodes
                    .iter()
                    .copied()
                    .filter(|other| other / 2 == node / 2)
                    .collect();
                assert_eq!(&heard, if key == b"all" { &self.nodes } else { &pair });
                if key == b"all" {
                    return self.enter_fence(&format!("pair {}", node / 2), Nodes::Only(pair));
                }
                let to = self.nodes[(node as usize + self.nodes.len() / 2) % self.nodes.len()];
                self.nodes = Vec::new();
                self.messages.push_back(Up::PmixMessage(PmixMessage::Fetch {
                    from: node,
                    to,
                    id: to.into(),
                    request: Vec::new().into(),
                }));
            }
            Down::PmixMessage(PmixMessage::Fetch { from, id, .. }) => {
                assert_eq!(id, u64::from(node));
                self.messages
                    .push_back(Up::PmixMessage(PmixMessage::Answer {
                        to: from,
                        id,
                        data: Some(Vec::new().into()),
                    }));
            }
            Down::ModexKept => self.modex_kept = true,
            Down::PmixMessage(PmixMessage::Answer { to, data, .. }) => {
                assert_eq!(to, node);
                assert!(data.is_some() || !self.are_tasks);
                self.written = Some(0);
            }
            Down::Credit(credit) => self.credit += credit as isize,
            Down::Stop { signal, .. } => self.exit(Exit::Signal(signal as u8)),
            _ => {}
        }
    }

    fn enter_fence(&mut self, key: &str, nodes: Nodes) {
        self.messages.push_back(Up::Fence(
            0,
            Fence {
                key: key.into(),
                nodes,
                data: self.node.to_le_bytes().into(),
            },
        ));
    }

    pub(super) fn end_by_themselves(&mut self, exit: Exit) {
        if let Some(&rank) = self.running.first().filter(|_| exit != Exit::Code(0)) {
            let failure = RankFailure {
                proc: Proc { job: 0, rank },
                pid: 1,
                cause: Cause::Exit(exit),
                stderr_tail: Default::default(),
            };
            let news = vec![NodeEvent::Failed(failure.into())];
            self.messages.push_back(Up::Events(news));
        }
        self.exit(exit);
    }

    fn exit(&mut self, exit: Exit) {
        if !self.running.is_empty() {
            let exits = self.running.drain(..).map(|rank| NodeEvent::Exited {
                proc: Proc { job: 0, rank },
                exit,
                stage: Stage::Finalized,
            });
            self.messages.extend([
                Up::Events(exits.chain([NodeEvent::Ended(self.node)]).collect()),
                Up::Done(1),
            ]);
            (self.messages).extend(self.are_tasks.then(|| Up::Modex(vec![Default::default()])));
        }
    }

    pub(super) fn poll(&mut self) -> Option<Up> {
        match (self.written, self.running.first()) {
            (Some(written), _) if written == self.lines && self.waits => {}
            (Some(written), _) if written == self.lines => self.exit(Exit::Code(0)),
            (Some(written), Some(&rank)) if self.credit > 0 => {
                let bytes = line(rank, written);
                self.credit -= chunk_cost(bytes.len()) as isize;
                self.written = Some(written + 1);
                self.messages.push_back(Up::Output(Chunk {
                    proc: Proc { job: 0, rank },
                    stream: Stream::Stdout,
                    bytes: bytes.into(),
                }));
            }
            _ => {}
        }
        self.messages.pop_front()
    }
}
