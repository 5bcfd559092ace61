//! Node events that wait a moment for more, so that a whole subtree reports in one message.

use std::time::{Duration, Instant};

use crate::wire::node_event::{NodeEvent, Step};

/// The longest that an event is held at one level of the tree.
const HOLD: Duration = Duration::from_millis(100);
const MOST: usize = 16 << 10;

#[derive(Debug, Default)]
pub(super) struct EventBatch {
    events: Vec<NodeEvent>,
    due: Option<Instant>,
    /// Nodes that have yet to say that they are ready, or that they have started.
    awaited: usize,
}

impl EventBatch {
    pub(super) fn awaiting(awaited: usize) -> Self {
        Self {
            awaited,
            ..Self::default()
        }
    }

    pub(super) fn await_more(&mut self, nodes: usize) {
        self.awaited += nodes;
    }

    pub(super) fn push(&mut self, now: Instant, mut event: NodeEvent) {
        let (answers, urgent) = match &event {
            NodeEvent::Ready { nodes, .. } => (nodes.len(), false),
            NodeEvent::Started(..) => (1, false),
            NodeEvent::Unreached(targets) => (targets.len(), true),
            NodeEvent::HostError(host_error) => {
                let is_answer = matches!(host_error.step, Step::Login | Step::NoInput);
                (usize::from(is_answer), true)
            }
            // A spawn may wait for its slot.
            NodeEvent::Exited { proc, .. } if proc.job > 0 => (0, true),
            NodeEvent::Failed(_)
            | NodeEvent::Crashed(..)
            | NodeEvent::Asked(..)
            | NodeEvent::Present(_)
            | NodeEvent::Left(_)
            | NodeEvent::Introduced(..)
            | NodeEvent::Answer(_)
            | NodeEvent::Question(..)
            | NodeEvent::Silent(..)
            | NodeEvent::Back(..)
            | NodeEvent::Busy
            | NodeEvent::Cancelled
            | NodeEvent::SrunSaid(_)
            | NodeEvent::Taken { .. } => (0, true),
            NodeEvent::Wired(_)
            | NodeEvent::Ended(_)
            | NodeEvent::Exited { .. }
            | NodeEvent::Used(..)
            | NodeEvent::Note(..)
            | NodeEvent::Log(..) => (0, false),
        };
        self.awaited = self.awaited.saturating_sub(answers);
        let complete = answers > 0 && self.awaited == 0;
        let due = if urgent || complete || self.events.len() >= MOST {
            now
        } else {
            now + HOLD
        };
        self.due = Some(self.due.map_or(due, |earlier| earlier.min(due)));
        let can_merge = matches!(event, NodeEvent::Ready { .. } | NodeEvent::Taken { .. });
        if !(can_merge && self.events.iter_mut().any(|held| absorb(held, &mut event))) {
            self.events.push(event);
        }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.due
    }

    /// All that is held, if it is due or wanted anyway.
    pub(super) fn take(&mut self, now: Instant, anyway: bool) -> Option<Vec<NodeEvent>> {
        self.due.take_if(|due| anyway || *due <= now)?;
        Some(std::mem::take(&mut self.events))
    }
}

/// Merges an event into one that is held, and says whether the two were of a kind.
fn absorb(held: &mut NodeEvent, event: &mut NodeEvent) -> bool {
    use NodeEvent::{Ready, Taken};
    match (held, event) {
        (
            Ready { topology, nodes },
            Ready {
                topology: other,
                nodes: more,
            },
        ) if topology == other => nodes.append(more),
        (
            Taken { nodes, more },
            Taken {
                nodes: others,
                more: also,
            },
        ) => (*nodes, *more) = (nodes.saturating_add(*others), *more || *also),
        _ => return false,
    }
    true
}
