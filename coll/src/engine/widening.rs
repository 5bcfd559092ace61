//! A reduction that accumulates in a wider type runs as a series of in-place collectives, each on
//! a widened piece of the operands. So every algorithm serves it, and its memory is bounded.

use std::ops::Range;

use super::{Call, Members, Memory};
use crate::Kind;
use crate::plan::Problem;
use crate::reduce::{Accumulator, Reducer};

/// The most widened bytes in one piece, unless one element for each rank takes more.
const PIECE: usize = 4 << 20;

#[derive(Default)]
pub(super) struct Widening {
    buffer: Vec<u8>,
    /// How many bytes of the vector, or of each rank's block, earlier pieces have covered.
    done: usize,
}

/// The ranges of the caller's operands that make the current piece: one, or one for each rank.
fn ranges(
    team: &Members,
    call: &Call,
    accumulator: &Accumulator,
    done: usize,
) -> impl Iterator<Item = Range<usize>> {
    let (problem, blocks) = (&call.problem, blocks(team, call));
    let most = stride(team, call, accumulator);
    (0..blocks).map(move |block| {
        let (start, len) = match &problem.sent {
            Some(extents) => extents[block],
            None => (block * problem.bytes, problem.bytes),
        };
        start + done.min(len)..start + (done + most).min(len)
    })
}

fn blocks(team: &Members, call: &Call) -> usize {
    match call.problem.kind {
        Kind::ReduceScatter | Kind::ReduceScatterv => team.shape.size(),
        _ => 1,
    }
}

/// The most bytes of one block that go into a piece.
fn stride(team: &Members, call: &Call, accumulator: &Accumulator) -> usize {
    (PIECE / accumulator.element / blocks(team, call)).max(1) * call.problem.element
}

impl Widening {
    /// Widens the next piece, and gives the call that reduces it. That call's memory is valid until
    /// this is used again.
    ///
    /// # Safety
    /// The memory of `call` is valid.
    pub(super) unsafe fn load(
        &mut self,
        team: &Members,
        call: &Call,
        accumulator: &Accumulator,
    ) -> Call {
        let (problem, memory, done) = (&call.problem, &call.memory, self.done);
        let (operands, operands_len) = match problem.in_place {
            true => (memory.output.cast_const(), memory.lens[1]),
            false => (memory.input, memory.lens[0]),
        };
        let widened = |bytes: usize| bytes / problem.element * accumulator.element;
        let piece = || ranges(team, call, accumulator, done);
        let total = piece().map(|range| widened(range.len())).sum();
        if self.buffer.len() < total {
            self.buffer = vec![0; total];
        }
        let (start, mut offset, mut own) = (self.buffer.as_mut_ptr(), 0, 0);
        let mut extents = Vec::new();
        for (block, range) in piece().enumerate() {
            let len = widened(range.len());
            assert!(range.end <= operands_len);
            let from = operands.wrapping_add(range.start);
            // SAFETY: the range lies in the operands, and the buffer holds all widened ranges.
            unsafe { (accumulator.widen)(start.add(offset), from, range.len()) };
            if block == team.rank % blocks(team, call) {
                own = len;
            }
            extents.extend(problem.sent.is_some().then_some((offset, len)));
            offset += len;
        }
        Call {
            problem: Problem {
                bytes: own,
                element: accumulator.element,
                in_place: true,
                sent: problem.sent.is_some().then(|| extents.into()),
                ..problem.clone()
            },
            memory: Memory {
                input: std::ptr::null(),
                output: start,
                lens: [0, total],
            },
            reducer: Reducer::BuiltIn(accumulator.kernel),
            accumulator: None,
            ..*call
        }
    }

    /// Rounds this rank's result of the piece into the output. Says whether another piece follows.
    ///
    /// # Safety
    /// The memory of `call` is valid, and the call that `load` gave for it has ended.
    pub(super) unsafe fn store(
        &mut self,
        team: &Members,
        call: &Call,
        accumulator: &Accumulator,
    ) -> bool {
        let (problem, memory) = (&call.problem, &call.memory);
        let operands = match problem.kind {
            Kind::Reduce if team.rank != problem.root => 0,
            Kind::Scan => team.rank + 1,
            Kind::Exscan => team.rank,
            _ => team.shape.size(),
        };
        let mut piece = ranges(team, call, accumulator, self.done);
        let before = piece.by_ref().take(team.rank % blocks(team, call));
        let elements = before.map(|range| range.len()).sum::<usize>() / problem.element;
        if let Some(own) = piece.next().filter(|own| operands > 0 && !own.is_empty()) {
            let start = if problem.in_place {
                own.start
            } else {
                self.done
            };
            assert!(start + own.len() <= memory.lens[1]);
            let from = self.buffer[elements * accumulator.element..].as_ptr();
            let divisor = if accumulator.divides { operands } else { 1 };
            // SAFETY: the range lies in the output, and `load` put its widened form at `from`.
            unsafe { (accumulator.narrow)(memory.output.add(start), from, own.len(), divisor) };
        }
        let longest = match &problem.sent {
            Some(extents) => extents.iter().map(|block| block.1).max().unwrap_or(0),
            None => problem.bytes,
        };
        let next = self.done + stride(team, call, accumulator);
        self.done = if next < longest { next } else { 0 };
        next < longest
    }
}
