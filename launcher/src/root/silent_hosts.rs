//! The hosts that are silent or have been, for the user's notes and the report.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::relay::heartbeat::{LONGEST_TICK, NOTABLE, OVERDUE};
use crate::wire::Node;

/// How long the reports that have come are held, so that the hosts behind one switch share a note.
const BATCH_DELAY: Duration = Duration::from_millis(500);

/// A host's latest silence.
struct Period {
    began: Instant,
    ended: Option<Instant>,
    is_notable: bool,
}

/// What the user has yet to be told.
#[derive(Default)]
pub(super) struct Changes {
    pub(super) silent: Vec<Node>,
    /// The hosts that are back, each with the length of its silence.
    pub(super) back: Vec<(Node, Duration)>,
}

#[derive(Default)]
pub(super) struct SilentHosts {
    periods: BTreeMap<Node, Period>,
    untold: Option<(Instant, Changes)>,
}

impl SilentHosts {
    pub(super) fn handle_silent(&mut self, now: Instant, node: Node, length: Duration) {
        let period = Period {
            began: now.checked_sub(length).unwrap_or(now),
            ended: None,
            is_notable: length >= NOTABLE,
        };
        if period.is_notable {
            self.untold(now).silent.push(node);
        }
        self.periods.insert(node, period);
    }

    pub(super) fn handle_back(&mut self, now: Instant, node: Node, length: Duration) {
        let Some(period) = self.periods.get_mut(&node) else {
            return;
        };
        period.ended = Some(now);
        if std::mem::take(&mut period.is_notable) {
            self.untold(now).back.push((node, length));
        }
    }

    fn untold(&mut self, now: Instant) -> &mut Changes {
        let fresh = || (now + BATCH_DELAY, Changes::default());
        &mut self.untold.get_or_insert_with(fresh).1
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.untold.as_ref().map(|&(due, _)| due)
    }

    pub(super) fn take_changes(&mut self, now: Instant, anyway: bool) -> Option<Changes> {
        let (_, changes) = self.untold.take_if(|(due, _)| anyway || *due <= now)?;
        Some(changes)
    }

    pub(super) fn any_now(&self) -> bool {
        self.periods.values().any(|period| period.ended.is_none())
    }

    pub(super) fn is_silent(&self, node: Node) -> bool {
        (self.periods.get(&node)).is_some_and(|period| period.ended.is_none())
    }

    /// The hosts whose silence may have caused a failure that was heard of at this time. Its start
    /// is known to a tick, and word of a failure behind the same fault comes only after its end.
    pub(super) fn around(&self, time: Instant) -> Vec<Node> {
        let covers = |period: &Period| {
            period.began <= time + 2 * LONGEST_TICK
                && period.ended.is_none_or(|ended| time <= ended + OVERDUE)
        };
        let periods = self.periods.iter().filter(|(_, period)| covers(period));
        periods.map(|(&node, _)| node).collect()
    }
}
