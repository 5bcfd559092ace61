//! Collects a rank's steps, leaving out those that would do nothing.

use super::{Order, Plan, Problem, Ring, Round, Shape, Space, Span, Step};

/// The bytes of a slot that are asked for ahead. The first share a line with the flag, which a
/// reader would take back; beyond the last, asking takes as long as it saves.
const WARMED: std::ops::Range<usize> = 48..4 << 10;

/// Some ranks of the team, which an algorithm sees as 0, 1, 2 and so on.
#[derive(Clone, Debug)]
pub(super) struct Group {
    pub(super) ranks: Vec<usize>,
    pub(super) me: usize,
}

impl Group {
    /// `None` unless `rank` is a member.
    pub(super) fn of(ranks: Vec<usize>, rank: usize) -> Option<Self> {
        Some(Self {
            me: ranks.iter().position(|&r| r == rank)?,
            ranks,
        })
    }

    pub(super) fn size(&self) -> usize {
        self.ranks.len()
    }

    /// The member `distance` places after this one, round the ring.
    pub(super) fn after(&self, distance: usize) -> usize {
        (self.me + distance) % self.ranks.len()
    }

    pub(super) fn before(&self, distance: usize) -> usize {
        let size = self.ranks.len();
        (self.me + size - distance % size) % size
    }
}

pub(super) struct Builder<'a> {
    pub(super) problem: &'a Problem,
    pub(super) shape: &'a Shape,
    /// This rank, in the team.
    pub(super) rank: usize,
    /// The degree of trees and the width of windows; 2 or more.
    pub(super) radix: usize,
    plan: Plan,
    scratch: usize,
    started: bool,
    /// Whether the output already holds the result, so that what arrives for it is thrown away.
    pub(super) has_result: bool,
    /// Copies out of packed messages, due after the next wait.
    unpack: Vec<(Span, Span)>,
}

impl<'a> Builder<'a> {
    pub(super) fn new(problem: &'a Problem, shape: &'a Shape, rank: usize, radix: usize) -> Self {
        let (plan, unpack) = (Plan::default(), Vec::new());
        Self {
            problem,
            shape,
            rank,
            radix,
            plan,
            scratch: 0,
            started: false,
            has_result: false,
            unpack,
        }
    }

    pub(super) fn finish(mut self) -> Plan {
        self.wait();
        self.warm_next_slot();
        let mut plan = self.plan;
        // Short slots are written sooner when warmed than when traded.
        plan.traded &= plan.rounds[Ring::Bulk as usize] > 0;
        // The executor's raw pointers rely on these bounds, whatever an algorithm got wrong.
        let mut note = |span: &Span, written: bool| {
            let end = span.offset + span.len;
            match span.space {
                Space::Input => {
                    assert!(!written);
                    plan.reach[0] = plan.reach[0].max(end);
                }
                Space::Output => plan.reach[1] = plan.reach[1].max(end),
                Space::Scratch => assert!(end <= plan.scratch),
                Space::Slot(round, _) => assert!(end <= self.shape.slot[round.ring as usize]),
            }
        };
        for step in &plan.steps {
            step.spans()
                .filter(|(span, _)| span.len > 0)
                .for_each(|(span, written)| note(span, written));
        }
        plan
    }

    /// A short exchange is likely to come again. While it waits, a rank can take the next round's
    /// lines from their last readers, which the next call would otherwise do before its flag rises.
    fn warm_next_slot(&mut self) {
        let Plan { steps, rounds, .. } = &mut self.plan;
        if let [
            Step::Claim(_),
            Step::Copy { to, .. },
            Step::Publish { .. },
            rest @ ..,
        ] = &steps[..]
            && let Space::Slot(round, owner) = to.space
            && rounds[round.ring as usize] == 1
            && (WARMED.start + 1..=WARMED.end).contains(&to.len)
            && rest.iter().any(|step| matches!(step, Step::Await { .. }))
            && !self.shape.crowded
        {
            let space = Space::Slot(Round { index: 1, ..round }, owner);
            let lines = Span {
                space,
                ..to.part(WARMED.start, to.len)
            };
            steps.insert(3, Step::Warm(lines));
        }
    }

    pub(super) fn team(&self) -> Group {
        Group {
            ranks: (0..self.shape.size()).collect(),
            me: self.rank,
        }
    }

    /// Whether operands must stay in rank order.
    pub(super) fn keeps_order(&self) -> bool {
        self.problem.order != Order::Any
    }

    /// `bytes` rounded down to whole elements, but at least one.
    pub(super) fn whole(&self, bytes: usize) -> usize {
        (bytes / self.problem.element).max(1) * self.problem.element
    }

    /// Parts `first..last` of `data`, cut into `parts` near-equal runs of whole elements.
    pub(super) fn share(&self, data: Span, parts: usize, first: usize, last: usize) -> Span {
        let count = data.len / self.problem.element;
        let bound = |i: usize| (count / parts * i + i.min(count % parts)) * self.problem.element;
        data.part(bound(first), bound(last) - bound(first))
    }

    pub(super) fn shares(&self, data: Span, parts: usize) -> Vec<Span> {
        (0..parts)
            .map(|i| self.share(data, parts, i, i + 1))
            .collect()
    }

    /// Scratch memory until the end of the enclosing `scope`.
    pub(super) fn scratch(&mut self, len: usize) -> Span {
        let offset = self.scratch;
        self.scratch += len;
        self.plan.scratch = self.plan.scratch.max(self.scratch);
        Span {
            space: Space::Scratch,
            offset,
            len,
        }
    }

    /// Runs `body`, completes its messages, and takes back its scratch memory.
    pub(super) fn scope(&mut self, body: impl FnOnce(&mut Self)) {
        let mark = self.scratch;
        body(self);
        self.wait();
        self.scratch = mark;
    }

    /// Runs `body` in a scope for each pair of pieces of at most `limit` bytes.
    pub(super) fn segments(
        &mut self,
        input: Span,
        output: Span,
        limit: usize,
        body: &dyn Fn(&mut Self, Span, Span),
    ) {
        let len = self.whole(limit);
        for i in 0..input.len.div_ceil(len) {
            self.scope(|b| body(b, input.piece(i, len), output.piece(i, len)));
        }
    }

    /// How blocks are cut so that one piece of each fits a segment: their number and length.
    pub(super) fn windows(&self, blocks: &[Span]) -> (usize, usize) {
        let len = self.whole(self.shape.segment / blocks.len());
        (longest(blocks).div_ceil(len), len)
    }

    pub(super) fn push(&mut self, step: Step) {
        self.started |= matches!(step, Step::Send { .. } | Step::Recv { .. });
        self.plan.steps.push(step);
    }

    pub(super) fn send(&mut self, group: &Group, to: usize, data: Span) {
        if data.len > 0 {
            self.push(Step::Send {
                to: group.ranks[to] as u32,
                data,
            });
        }
    }

    pub(super) fn recv(&mut self, group: &Group, from: usize, mut data: Span) {
        if data.len > 0 {
            if self.has_result && data.space == Space::Output {
                data = self.scratch(data.len);
            }
            self.push(Step::Recv {
                from: group.ranks[from] as u32,
                data,
            });
        }
    }

    /// An empty message, which `send` would leave out.
    pub(super) fn signal(&mut self, group: &Group, to: usize) {
        self.push(Step::Send {
            to: group.ranks[to] as u32,
            data: Span::EMPTY,
        });
    }

    pub(super) fn expect_signal(&mut self, group: &Group, from: usize) {
        self.push(Step::Recv {
            from: group.ranks[from] as u32,
            data: Span::EMPTY,
        });
    }

    /// Sends several spans as one message, packed if they do not adjoin.
    pub(super) fn send_all(&mut self, group: &Group, to: usize, spans: &[Span]) {
        let runs = coalesce(spans);
        if let [run] = runs[..] {
            return self.send(group, to, run);
        }
        let packed = self.scratch(runs.iter().map(|run| run.len).sum());
        let mut at = 0;
        for run in runs {
            self.copy(packed.part(at, run.len), run);
            at += run.len;
        }
        self.send(group, to, packed);
    }

    pub(super) fn recv_all(&mut self, group: &Group, from: usize, spans: &[Span]) {
        let runs = coalesce(spans);
        if let [run] = runs[..] {
            return self.recv(group, from, run);
        }
        let packed = self.scratch(runs.iter().map(|run| run.len).sum());
        let mut at = 0;
        for run in runs {
            self.unpack.push((run, packed.part(at, run.len)));
            at += run.len;
        }
        self.recv(group, from, packed);
    }

    pub(super) fn wait(&mut self) {
        if std::mem::take(&mut self.started) {
            self.plan.steps.push(Step::Wait);
            for (to, from) in std::mem::take(&mut self.unpack) {
                self.copy(to, from);
            }
        }
    }

    pub(super) fn copy(&mut self, to: Span, from: Span) {
        assert_eq!(to.len, from.len);
        match self.plan.steps.last_mut() {
            _ if to.len == 0 || to == from => {}
            _ if self.has_result && to.space == Space::Output => {}
            Some(Step::Reduce { to: sum, also, .. })
                if *sum == from && also.len == 0 && matches!(from.space, Space::Slot(..)) =>
            {
                *also = to
            }
            _ => self.plan.steps.push(Step::Copy { to, from }),
        }
    }

    pub(super) fn reduce(&mut self, to: Span, left: Span, right: Span) {
        assert!(to.len == left.len && to.len == right.len);
        if to.len > 0 {
            self.plan.steps.push(Step::Reduce {
                to,
                left,
                right,
                also: Span::EMPTY,
            });
        }
    }

    /// Reduces this rank's operand with another, keeping the lower ranks' on the left.
    pub(super) fn combine(&mut self, to: Span, mine: Span, theirs: Span, mine_is_lower: bool) {
        let (left, right) = if mine_is_lower {
            (mine, theirs)
        } else {
            (theirs, mine)
        };
        self.reduce(to, left, right);
    }

    /// Notes that the whole plan is an exchange through shared slots: see `Plan::traded`.
    pub(super) fn trade_slots(&mut self) {
        self.plan.traded = self.shape.size() == 2;
        self.hand_slots_over();
    }

    /// Notes that each of two ranks refills the slots that it has read: see `Plan::handed_over`.
    pub(super) fn hand_slots_over(&mut self) {
        self.plan.handed_over = self.shape.size() == 2;
    }

    /// Sets `count` rounds aside, and gives a way to name them.
    pub(super) fn rounds(&mut self, ring: Ring, count: usize) -> impl Fn(usize) -> Round + use<> {
        let first = self.plan.rounds[ring as usize];
        self.plan.rounds[ring as usize] += count as u32;
        move |i| Round {
            ring,
            index: first + i as u32,
        }
    }
}

pub(super) fn longest(spans: &[Span]) -> usize {
    spans.iter().map(|span| span.len).max().unwrap_or(0)
}

/// Piece `index` of each block.
pub(super) fn window(blocks: &[Span], index: usize, len: usize) -> Vec<Span> {
    blocks.iter().map(|block| block.piece(index, len)).collect()
}

/// Joins spans that adjoin, and drops empty ones.
pub(super) fn coalesce(spans: &[Span]) -> Vec<Span> {
    let mut runs: Vec<Span> = Vec::new();
    for span in spans.iter().filter(|span| span.len > 0) {
        match runs.last_mut() {
            Some(run) if run.offset + run.len == span.offset && run.space == span.space => {
                run.len += span.len
            }
            _ => runs.push(*span),
        }
    }
    runs
}
