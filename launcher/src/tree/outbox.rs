//! News that waits a moment for more, so that a whole subtree reports in one message.

use std::time::{Duration, Instant};

use crate::wire::news::{News, Step};

/// The longest that news is held at one level of the tree.
const HOLD: Duration = Duration::from_millis(100);
const MOST: usize = 16 << 10;

#[derive(Debug)]
pub(super) struct Outbox {
    news: Vec<News>,
    due: Option<Instant>,
    /// Nodes that have yet to say that they are ready, or that they have started.
    awaited: usize,
}

impl Outbox {
    pub(super) fn awaiting(awaited: usize) -> Self {
        Self {
            news: Vec::new(),
            due: None,
            awaited,
        }
    }

    pub(super) fn await_more(&mut self, nodes: usize) {
        self.awaited += nodes;
    }

    pub(super) fn push(&mut self, now: Instant, news: News) {
        let (answers, urgent) = match &news {
            News::Ready { nodes, .. } => (nodes.len(), false),
            News::Started { .. } => (1, false),
            News::Unreached(targets) => (targets.len(), true),
            News::Trouble(trouble) => (usize::from(trouble.step == Step::Login), true),
            // A spawn may wait for its slot.
            News::Exited { proc, .. } if proc.job > 0 => (0, true),
            News::Failed(_)
            | News::Asked(..)
            | News::Present(_)
            | News::Left(_)
            | News::Introduced(..)
            | News::Answer(_)
            | News::Silent(..)
            | News::Back(..)
            | News::Busy
            | News::Cancelled
            | News::SrunSaid(_)
            | News::Taken { .. } => (0, true),
            News::Wired(_)
            | News::Ended(_)
            | News::Exited { .. }
            | News::Used(..)
            | News::Note(..)
            | News::Log(..) => (0, false),
        };
        self.awaited = self.awaited.saturating_sub(answers);
        let complete = answers > 0 && self.awaited == 0;
        let due = if urgent || complete || self.news.len() >= MOST {
            now
        } else {
            now + HOLD
        };
        self.due = Some(self.due.map_or(due, |earlier| earlier.min(due)));
        if let Some(news) = self.merge(news) {
            self.news.push(news);
        }
    }

    /// Gives the news back if none that is held can absorb it.
    fn merge(&mut self, mut news: News) -> Option<News> {
        if !matches!(news, News::Ready { .. } | News::Taken { .. }) {
            return Some(news);
        }
        for held in &mut self.news {
            match (held, &mut news) {
                (
                    News::Ready { topology, nodes },
                    News::Ready {
                        topology: other,
                        nodes: more,
                    },
                ) if topology == other => {
                    nodes.append(more);
                    return None;
                }
                (
                    News::Taken { nodes, more },
                    News::Taken {
                        nodes: others,
                        more: also,
                    },
                ) => {
                    *nodes = nodes.saturating_add(*others);
                    *more |= *also;
                    return None;
                }
                _ => {}
            }
        }
        Some(news)
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.due
    }

    /// All that is held, if it is due or wanted anyway.
    pub(super) fn take(&mut self, now: Instant, anyway: bool) -> Option<Vec<News>> {
        self.due.take_if(|due| anyway || *due <= now)?;
        Some(std::mem::take(&mut self.news))
    }
}
