//! The way of a queued call. Most need one plan; some need a small collective before or after it.

use std::rc::Rc;
use std::time::Instant;

use super::executor::Poll;
use super::widening::Widening;
use super::{CACHED_PLANS, CACHED_STEPS, Call, Members, Memory, State, agreement};
use crate::plan::{Order, Plan, Problem, catalog};
use crate::reduce::{Datatype, Reducer};
use crate::tuning::chooser::{Choice, Chooser};
use crate::{Error, ErrorKind, Kind, Op, Result};

enum Purpose {
    /// The members compare their calls.
    Check,
    /// The root of a gatherv or scatterv tells the others its counts.
    Counts(Choice),
    /// The call itself; timed while algorithms are on trial.
    Call(Option<Instant>),
    /// The members agree on the outcome of a trial.
    Scores,
}

pub(super) struct Stage {
    purpose: Purpose,
    plan: Rc<Plan>,
    memory: Memory,
    reducer: Reducer,
    /// What `memory` points to, unless the stage is the call itself.
    words: Vec<u64>,
}

impl Stage {
    /// A collective in place on `words`, by an algorithm that no setting changes.
    fn aside(
        team: &Members,
        purpose: Purpose,
        problem: Problem,
        name: &str,
        mut words: Vec<u64>,
    ) -> Result<Self> {
        let algorithm = catalog::find(problem.kind, name).expect("it is in the catalogue");
        let plan = algorithm.plan(
            &Problem {
                in_place: true,
                ..problem
            },
            &team.shape,
            team.rank,
            catalog::RADIX,
        );
        let lens = [0, size_of_val(&words[..])];
        let memory = Memory {
            input: std::ptr::null(),
            output: words.as_mut_ptr().cast(),
            lens,
        };
        let reducer = Reducer::new(&Op::Max, Datatype::U64)?;
        Ok(Self {
            purpose,
            plan: Rc::new(plan),
            memory,
            reducer,
            words,
        })
    }

    fn check(team: &Members, call: &Call) -> Result<Self> {
        let problem = Problem::plain(Kind::Alltoall, agreement::WORDS * 8);
        Self::aside(
            team,
            Purpose::Check,
            problem,
            "bruck",
            agreement::describe(team, call),
        )
    }

    fn call(call: &Call, plan: Rc<Plan>, timed: bool) -> Self {
        let purpose = Purpose::Call(timed.then(Instant::now));
        Self {
            purpose,
            plan,
            memory: call.memory,
            reducer: call.reducer.clone(),
            words: Vec::new(),
        }
    }

    /// The stage that runs a queued call, or its next widened piece.
    fn begin(
        team: &Members,
        call: &Call,
        widening: &mut Widening,
        chooser: &mut Chooser,
        plans: &mut Vec<(Problem, Rc<Plan>)>,
    ) -> Result<Self> {
        let Some(accumulator) = &call.accumulator else {
            return Self::choose(team, call, chooser, plans);
        };
        // SAFETY: the call is queued, so its memory is valid.
        let piece = unsafe { widening.load(team, call, accumulator) };
        Self::choose(team, &piece, chooser, plans)
    }

    fn choose(
        team: &Members,
        call: &Call,
        chooser: &mut Chooser,
        plans: &mut Vec<(Problem, Rc<Plan>)>,
    ) -> Result<Self> {
        let problem = &call.problem;
        if let Some(plan) = super::cached(plans, problem) {
            return Ok(Self::call(call, plan.clone(), false));
        }
        let choice = chooser.choose(team, problem);
        if choice.algorithm.needs_counts(problem.kind) {
            let counts = match problem.sent.as_ref().or(problem.received.as_ref()) {
                Some(blocks) => blocks.iter().map(|block| block.1 as u64).collect(),
                None => vec![0; team.shape.size()],
            };
            let bcast = Problem {
                root: problem.root,
                ..Problem::plain(Kind::Bcast, 8 * counts.len())
            };
            return Self::aside(team, Purpose::Counts(choice), bcast, "knomial", counts);
        }
        let plan = Rc::new(
            choice
                .algorithm
                .plan(problem, &team.shape, team.rank, choice.radix),
        );
        if !choice.on_trial && plan.steps.len() <= CACHED_STEPS {
            plans.truncate(CACHED_PLANS - 1);
            plans.insert(0, (problem.clone(), plan.clone()));
        }
        Ok(Self::call(call, plan, choice.on_trial))
    }

    fn with_counts(team: &Members, call: &Call, choice: &Choice, counts: &[u64]) -> Result<Self> {
        let mut problem = call.problem.clone();
        if counts[team.rank] != problem.bytes as u64 {
            let (rank, root, bytes) = (team.rank, problem.root, problem.bytes);
            let message = format!(
                "rank {rank} has {bytes} bytes where the root, rank {root}, counts {}",
                counts[rank]
            );
            return Err(Error::new(ErrorKind::Mismatch, vec![rank, root], message));
        }
        if team.rank != problem.root {
            let blocks = Some(counts.iter().map(|&len| (0, len as usize)).collect());
            (problem.sent, problem.received) = (blocks.clone(), blocks);
        }
        let plan = choice
            .algorithm
            .plan(&problem, &team.shape, team.rank, choice.radix);
        Ok(Self::call(call, Rc::new(plan), false))
    }
}

/// Runs the queue until it is empty or blocks.
pub(super) fn advance(team: &Members, state: &mut State) -> Result<Poll> {
    let State {
        executor,
        queue,
        stage,
        widening,
        finished,
        plans,
        chooser,
        ..
    } = state;
    while let Some(call) = queue.front() {
        let plans = &mut plans[call.problem.kind as usize];
        let mut next = match stage {
            None => {
                super::enter(team, *finished);
                Some(if team.config.check {
                    Stage::check(team, call)?
                } else {
                    Stage::begin(team, call, widening, chooser, plans)?
                })
            }
            Some(Stage {
                purpose,
                plan,
                memory,
                reducer,
                words,
            }) => {
                // SAFETY: `begin` saw this stage, whose memory is its own words, a widened
                // piece or a posted call's.
                let polled = unsafe { executor.advance(team, plan, memory, reducer) }?;
                match purpose {
                    _ if polled != Poll::Done => return Ok(polled),
                    Purpose::Check => {
                        agreement::compare(team, call, words)?;
                        Some(Stage::begin(team, call, widening, chooser, plans)?)
                    }
                    Purpose::Counts(choice) => Some(Stage::with_counts(team, call, choice, words)?),
                    Purpose::Call(started) => {
                        let scores = started.and_then(|at| chooser.record(at.elapsed()));
                        scores.map(|scores| agree_on(team, scores)).transpose()?
                    }
                    Purpose::Scores => {
                        chooser.settle(words);
                        None
                    }
                }
            }
        };
        if let (None, Some(accumulator)) = (&next, &call.accumulator)
            // SAFETY: the call is still queued, so its memory is valid, and a piece has just ended.
            && unsafe { widening.store(team, call, accumulator) }
        {
            next = Some(Stage::begin(team, call, widening, chooser, plans)?);
        }
        *stage = next;
        match stage {
            Some(stage) => executor.begin(&stage.plan, &stage.memory),
            None => {
                *finished += 1;
                queue.pop_front();
            }
        }
    }
    Ok(Poll::Done)
}

/// A candidate is as slow as its slowest rank.
fn agree_on(team: &Members, scores: Vec<u64>) -> Result<Stage> {
    let problem = Problem {
        element: 8,
        order: Order::Any,
        ..Problem::plain(Kind::Allreduce, 8 * scores.len())
    };
    Stage::aside(team, Purpose::Scores, problem, "recursive-doubling", scores)
}
