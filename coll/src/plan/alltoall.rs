//! All-to-all exchanges by message.

use super::Span;
use super::builder::{Builder, window};

pub(super) fn buffers(b: &Builder) -> (Vec<Span>, Vec<Span>) {
    (
        b.problem.input_blocks(b.shape.size()),
        b.problem.output_blocks(b.shape.size()),
    )
}

/// The rank that `me` meets in a turn, and that meets `me`. Over `size` turns all pairs meet.
pub(super) fn partner(me: usize, turn: usize, size: usize) -> usize {
    if size.is_power_of_two() {
        me ^ turn
    } else {
        (turn + size - me) % size
    }
}

/// Exchanges with `width` peers at a time.
pub(super) fn windowed(b: &mut Builder, width: usize) {
    let (team, (inputs, outputs)) = (b.team(), buffers(b));
    b.copy(outputs[team.me], inputs[team.me]);
    for first in (1..team.size()).step_by(width) {
        let distances = first..team.size().min(first + width);
        distances
            .clone()
            .for_each(|k| b.recv(&team, team.before(k), outputs[team.before(k)]));
        distances.for_each(|k| b.send(&team, team.after(k), inputs[team.after(k)]));
        b.wait();
    }
}

/// Swaps blocks with one peer at a time, which also works in place.
pub(super) fn pairwise(b: &mut Builder) {
    let (team, (inputs, outputs), len) = (b.team(), buffers(b), b.shape.segment);
    b.copy(outputs[team.me], inputs[team.me]);
    let peers = (0..team.size()).map(|turn| partner(team.me, turn, team.size()));
    for peer in peers.filter(|&peer| peer != team.me) {
        for i in 0..inputs[peer].len.max(outputs[peer].len).div_ceil(len) {
            b.scope(|b| {
                let mut leaving = inputs[peer].piece(i, len);
                if b.problem.in_place {
                    let kept = b.scratch(leaving.len);
                    b.copy(kept, leaving);
                    leaving = kept;
                }
                b.recv(&team, peer, outputs[peer].piece(i, len));
                b.send(&team, peer, leaving);
            });
        }
    }
}

/// A block bound `k` ranks ahead takes one hop for each bit of `k`.
pub(super) fn bruck(b: &mut Builder) {
    let (team, (inputs, outputs)) = (b.team(), buffers(b));
    let (count, len) = b.windows(&inputs);
    for i in 0..count {
        b.scope(|b| {
            let inputs = window(&inputs, i, len);
            let mut places: Vec<_> = (0..team.size()).map(|k| inputs[team.after(k)]).collect();
            if b.problem.in_place {
                for place in &mut places {
                    let kept = b.scratch(place.len);
                    b.copy(kept, std::mem::replace(place, kept));
                }
            }
            for bit in (0..)
                .map(|level| 1 << level)
                .take_while(|&bit| bit < team.size())
            {
                let moving = || (0..team.size()).filter(|k| k & bit != 0);
                let leaving: Vec<_> = moving().map(|k| places[k]).collect();
                moving().for_each(|k| places[k] = b.scratch(places[k].len));
                b.scope(|b| {
                    b.recv_all(
                        &team,
                        team.before(bit),
                        &moving().map(|k| places[k]).collect::<Vec<_>>(),
                    );
                    b.send_all(&team, team.after(bit), &leaving);
                });
            }
            (0..team.size()).for_each(|k| b.copy(outputs[team.before(k)].piece(i, len), places[k]));
        });
    }
}
