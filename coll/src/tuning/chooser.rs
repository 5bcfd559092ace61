//! One team's choice of algorithm. It depends only on what all members know, so they agree.

use std::time::Duration;

use prun_transport::settings::Level;

use super::settings::Forced;
use super::{Rule, defaults};
use crate::Kind;
use crate::engine::Members;
use crate::plan::catalog::{self, Algorithm, RADIX};
use crate::plan::{Order, Problem, Shape};

/// Calls that each candidate gets in a trial; the first only warms it up.
const TRIAL_CALLS: usize = 6;
/// A challenger must take less than this many percent of the holder's time.
const MARGIN: u64 = 90;

type Pick = (&'static Algorithm, usize);

pub(crate) struct Choice {
    pub(crate) algorithm: &'static Algorithm,
    pub(crate) radix: usize,
    /// Whether the call is to be timed, and the next one chosen afresh.
    pub(crate) on_trial: bool,
}

/// Calls that are alike to a trial.
#[derive(PartialEq)]
struct Class {
    kind: Kind,
    magnitude: u32,
    element: usize,
    order: Order,
    inexact: bool,
    /// Only of an alltoall is this known to be the same on all ranks.
    in_place: bool,
    holder: &'static str,
}

impl Class {
    fn of(problem: &Problem, holder: &Algorithm) -> Self {
        let Problem {
            kind,
            element,
            order,
            inexact,
            in_place,
            ..
        } = *problem;
        let (magnitude, in_place) = (
            problem.size().leading_zeros(),
            in_place && kind == Kind::Alltoall,
        );
        Self {
            kind,
            magnitude,
            element,
            order,
            inexact,
            in_place,
            holder: holder.name,
        }
    }
}

struct Trial {
    class: Class,
    /// The static choice first; once settled, only the winner.
    picks: Vec<Pick>,
    /// Nanoseconds of the calls so far, which go round the picks.
    times: Vec<u64>,
}

pub(crate) struct Chooser {
    overrides: Vec<Forced>,
    rules: Vec<Rule>,
    trials: Vec<Trial>,
    /// The trial of the call that is running.
    current: usize,
    /// What the log already has.
    said: Vec<String>,
}

/// What can run a problem. Hierarchies are left out where there is none to use.
pub(super) fn candidates<'a>(
    problem: &'a Problem,
    shape: &'a Shape,
) -> impl Iterator<Item = (&'static Algorithm, Option<usize>)> + 'a {
    let sockets = shape.socket.iter().max().map_or(0, |last| last + 1);
    let useful = move |algorithm: &&Algorithm| match algorithm.name.split('-').next() {
        Some("node") => shape.nodes > 1 && shape.nodes < shape.size(),
        Some("socket") => sockets > shape.nodes && sockets < shape.size(),
        _ => true,
    };
    let usable = catalog::algorithms(problem.kind)
        .iter()
        .filter(useful)
        .filter(|a| a.obstacle(problem, shape).is_none());
    usable.flat_map(|algorithm| {
        let radixes: &[_] = if algorithm.has_radix() {
            &[Some(2), Some(4), Some(16)]
        } else {
            &[None]
        };
        radixes
            .iter()
            .filter(|radix| radix.is_none_or(|r| r / 4 < shape.size()))
            .map(move |&radix| (algorithm, radix))
    })
}

impl Chooser {
    pub(crate) fn new(team: &Members) -> Self {
        Self {
            overrides: Vec::new(),
            rules: team.table.rules_for(team),
            trials: Vec::new(),
            current: 0,
            said: Vec::new(),
        }
    }

    pub(super) fn force(&mut self, kind: Kind, forced: Option<Forced>) {
        self.overrides.retain(|forced| forced.kind != kind);
        self.overrides.extend(forced);
    }

    pub(crate) fn choose(&mut self, team: &Members, problem: &Problem) -> Choice {
        let (kind, bytes, shape) = (problem.kind, problem.size(), &team.shape);
        let set_radix = team.config.radix[kind as usize];
        let fits = |f: &&Forced| {
            f.kind == kind && f.bytes.contains(&bytes) && f.ranks.contains(&shape.size())
        };
        if let Some(forced) = self
            .overrides
            .iter()
            .chain(&team.config.forced)
            .find(fits)
            .cloned()
        {
            let Forced {
                algorithm,
                radix,
                source,
                ..
            } = forced;
            match algorithm.obstacle(problem, shape) {
                None => {
                    return self.announce(
                        team,
                        problem,
                        (algorithm, radix.or(set_radix).unwrap_or(RADIX)),
                        &format!("forced by {source}"),
                    );
                }
                Some(obstacle) => {
                    let note = format!(
                        "{source}: {kind} cannot use {}, since {obstacle}",
                        algorithm.name
                    );
                    self.say(team, Level::Warn, note.clone(), &note);
                }
            }
        }
        let tabled = self
            .rules
            .iter()
            .filter_map(|rule| rule.pick(kind, bytes))
            .find(|pick| pick.0.obstacle(problem, shape).is_none());
        let (algorithm, radix) = tabled.unwrap_or_else(|| defaults::choose(problem, shape));
        let (mut pick, mut reason) = (
            (algorithm, set_radix.unwrap_or(radix)),
            if tabled.is_some() {
                "the tuning table"
            } else {
                "built-in rule"
            },
        );
        if team.config.dynamic && (kind.is_sized() || kind == Kind::Barrier) {
            let trial = self.trial(problem, shape, pick);
            if trial.picks.len() > 1 {
                let (algorithm, radix) = trial.picks[trial.times.len() % trial.picks.len()];
                return Choice {
                    algorithm,
                    radix,
                    on_trial: true,
                };
            }
            (pick, reason) = (
                trial.picks[0],
                if trial.times.is_empty() {
                    reason
                } else {
                    "tuned at run time"
                },
            );
        }
        self.announce(team, problem, pick, reason)
    }

    fn trial(&mut self, problem: &Problem, shape: &Shape, holder: Pick) -> &Trial {
        let class = Class::of(problem, holder.0);
        let known = self.trials.iter().position(|trial| trial.class == class);
        self.current = known.unwrap_or_else(|| {
            // Timing must not decide the bits: where order matters, only equal orders compete. A
            // reduce's tree is turned to its root unless the order is strict.
            let same_bits = |rival: &Algorithm| {
                let canonical =
                    holder.0.order == Order::Canonical && rival.order == Order::Canonical;
                !problem.inexact
                    || canonical
                        && (problem.kind != Kind::Reduce || problem.order == Order::Canonical)
            };
            let rivals = candidates(problem, shape)
                .map(|(algorithm, radix)| (algorithm, radix.unwrap_or(holder.1)));
            let rivals = rivals.filter(|rival| {
                same_bits(rival.0) && (rival.0.name, rival.1) != (holder.0.name, holder.1)
            });
            self.trials.push(Trial {
                class,
                picks: [holder].into_iter().chain(rivals).collect(),
                times: Vec::new(),
            });
            self.trials.len() - 1
        });
        &self.trials[self.current]
    }

    /// Notes a call on trial. After the last, gives this rank's median for each candidate.
    pub(crate) fn record(&mut self, time: Duration) -> Option<Vec<u64>> {
        let Trial { picks, times, .. } = &mut self.trials[self.current];
        times.push(time.as_nanos() as u64);
        let median = |pick: usize| {
            let mut own: Vec<_> = times
                .iter()
                .copied()
                .skip(picks.len() + pick)
                .step_by(picks.len())
                .collect();
            own.sort_unstable();
            own[own.len() / 2]
        };
        (times.len() == TRIAL_CALLS * picks.len()).then(|| (0..picks.len()).map(median).collect())
    }

    /// Ends a trial, given scores that all members share.
    pub(crate) fn settle(&mut self, scores: &[u64]) {
        let handicap =
            |pick: &usize| scores[*pick].saturating_mul(if *pick == 0 { MARGIN } else { 100 });
        let picks = &mut self.trials[self.current].picks;
        *picks = vec![picks[(0..picks.len()).min_by_key(handicap).unwrap_or(0)]];
    }

    fn announce(
        &mut self,
        team: &Members,
        problem: &Problem,
        (algorithm, radix): Pick,
        reason: &str,
    ) -> Choice {
        if team.worker.logs(Level::Info) {
            let (kind, ranks, nodes) = (problem.kind, team.shape.size(), team.shape.nodes);
            let candidate = super::Candidate {
                algorithm: algorithm.name,
                radix: algorithm.has_radix().then_some(radix),
            };
            let amount = if kind.is_sized() {
                format!(" of {} bytes", problem.size())
            } else {
                String::new()
            };
            let plural = if nodes == 1 { "" } else { "s" };
            let line = format!(
                "{kind}{amount} on {ranks} ranks, {nodes} node{plural}: {candidate} ({reason})"
            );
            self.say(
                team,
                Level::Info,
                format!("{kind} {} {candidate}", problem.size().leading_zeros()),
                &line,
            );
        }
        Choice {
            algorithm,
            radix,
            on_trial: false,
        }
    }

    /// The first member logs a line, once for each `topic`.
    fn say(&mut self, team: &Members, level: Level, topic: String, line: &str) {
        if team.rank == 0 && !team.config.quiet && !self.said.contains(&topic) {
            team.worker.log(level, format_args!("{line}"));
            self.said.push(topic);
        }
    }
}
