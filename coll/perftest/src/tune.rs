//! `--tune`: races the algorithms against the built-in choice, and stores those that win.

use std::io::{self, IsTerminal};

use prun_coll::tuning::{Candidate, Rule, Table};
use prun_coll::{Kind, Team};

use crate::collectives::Calls;
use crate::measure::{Timing, batch, calibrate};
use crate::report::{print, size_name};
use crate::{Options, Result, Test};

const ROUNDS: usize = 7;
const BATCH_SECONDS: f64 = 0.001;
/// A rival must take less than this share of the built-in choice's time, and win most rounds.
const MARGIN: f64 = 0.92;
/// A rival that takes so many times as long in two rounds leaves the race.
const HOPELESS: f64 = 2.0;
/// Sizes stop where one rank's buffer would outgrow this.
const LARGEST_BUFFER: usize = 64 << 20;

/// The others' best algorithm depends on counts that not every rank knows.
pub(crate) fn covers(test: Test) -> bool {
    matches!(test, Test::Collective(kind) if kind.is_sized() || kind == Kind::Barrier)
}

#[derive(serde::Serialize)]
struct Outcome {
    test: &'static str,
    bytes: usize,
    built_in: String,
    built_in_us: f64,
    chosen: String,
    chosen_us: f64,
    /// Every candidate's median.
    all_us: std::collections::BTreeMap<String, f64>,
}

/// Gives the rival that beats the built-in choice by more than the noise, if one does.
fn race(
    team: &Team,
    kind: Kind,
    bytes: usize,
    verify: bool,
) -> Result<(Option<Candidate>, Outcome)> {
    let holder = team.built_in_choice(kind, bytes);
    let rivals = team
        .candidates(kind)
        .into_iter()
        .filter(|rival| *rival != holder);
    let mut field: Vec<_> = [holder.clone()]
        .into_iter()
        .chain(rivals)
        .map(|c| (c, Vec::<f64>::new()))
        .collect();
    let mut work = Calls::new(team, kind, bytes, verify)?;
    team.force(kind, Some(&holder))?;
    let calls = calibrate(team, &mut work, BATCH_SECONDS)?;
    for round in 0..ROUNDS {
        let least = |times: &[f64]| times.iter().copied().fold(f64::INFINITY, f64::min);
        let bar = least(&field[0].1) * HOPELESS;
        for (candidate, times) in field
            .iter_mut()
            .filter(|(_, times)| round < 2 || least(times) < bar && times.len() == round)
        {
            team.force(kind, Some(candidate))?;
            // Plans are made afresh after `force`, one for each root.
            batch(team, &mut work, calls.min(team.size()))?;
            times.push(batch(team, &mut work, calls)?);
        }
    }
    team.force(kind, None)?;
    let median = |times: &[f64]| Timing::new(times.to_vec(), 0).median();
    let wins = |times: &[f64]| {
        times
            .iter()
            .zip(&field[0].1)
            .filter(|(own, holders)| own < holders)
            .count()
    };
    let clear = field.iter().filter(|(_, times)| {
        wins(times) >= ROUNDS - 1 && median(times) < MARGIN * median(&field[0].1)
    });
    let winner = clear.min_by(|a, b| median(&a.1).total_cmp(&median(&b.1)));
    let chosen = winner.unwrap_or(&field[0]);
    let outcome = Outcome {
        test: kind.name(),
        bytes,
        built_in: holder.to_string(),
        built_in_us: median(&field[0].1),
        chosen: chosen.0.to_string(),
        chosen_us: median(&chosen.1),
        all_us: field
            .iter()
            .map(|(candidate, times)| (candidate.to_string(), median(times)))
            .collect(),
    };
    Ok((winner.map(|winner| winner.0.clone()), outcome))
}

/// Each collective to tune, with its sizes in order.
fn programme(team: &Team, options: &Options) -> Result<Vec<(Kind, Vec<usize>)>> {
    let entry = |&test: &Test| match test {
        Test::Collective(kind) if covers(test) => {
            let is_vector = matches!(
                kind,
                Kind::Bcast | Kind::Reduce | Kind::Allreduce | Kind::Scan | Kind::Exscan
            );
            let largest = LARGEST_BUFFER / if is_vector { 1 } else { team.size() };
            let mut sizes: Vec<_> = test
                .sizes(options)
                .iter()
                .map(|&bytes| bytes.min(largest).next_multiple_of(4))
                .collect();
            sizes.sort_unstable();
            sizes.dedup();
            Ok((kind, sizes))
        }
        _ => Err(format!("{} cannot be tuned; leave it out of -t", test.name()).into()),
    };
    options.tests.iter().map(entry).collect()
}

/// Redraws the bar on a terminal; elsewhere a line for each collective is enough.
fn show_progress(done: usize, total: usize, what: &str, starts_collective: bool) {
    let bar = format!(
        "[{:<30}] {:3}% {what}",
        "#".repeat(30 * done / total),
        100 * done / total
    );
    if io::stderr().is_terminal() {
        eprint!("\r{bar}\x1b[K{}", if done == total { "\n" } else { "" });
    } else if starts_collective {
        eprintln!("{bar}");
    }
}

pub(crate) fn run(team: &Team, options: &Options) -> Result<()> {
    if team.size() == 1 {
        return Err("tuning needs the ranks of a real job: prun -n 4 prun-perftest --tune".into());
    }
    let path = team
        .table_path()
        .ok_or("there is nowhere to store a table; set PRUN_COLL_TABLE to a file")?;
    let speaks = team.rank() == 0;
    if speaks {
        Table::read(&path).map_err(|error| {
            format!("{error}; mend or remove it, or name another in PRUN_COLL_TABLE")
        })?;
    }
    let programme = programme(team, options)?;
    let total: usize = programme.iter().map(|(_, sizes)| sizes.len()).sum();
    let (mut rules, mut outcomes) = (Vec::new(), Vec::new());
    for (kind, sizes) in &programme {
        for (i, &bytes) in sizes.iter().enumerate() {
            if speaks {
                show_progress(
                    outcomes.len(),
                    total,
                    &format!("{kind} {}", size_name(bytes)),
                    i == 0,
                );
            }
            let (winner, outcome) = race(team, *kind, bytes, options.verify)?;
            // A result holds halfway to the next size on a log scale, but no further than twofold
            // beyond the sizes that were measured.
            let halfway = |other: &usize| (bytes * other).isqrt().max(1);
            let from = sizes[..i]
                .last()
                .map_or(if bytes <= 8 { 0 } else { bytes / 2 }, halfway);
            let below = sizes
                .get(i + 1)
                .map_or((bytes < 1 << 20).then_some(2 * bytes + 1), |next| {
                    Some(halfway(next))
                });
            rules.extend(winner.map(|winner| Rule::new(*kind, from, below, &winner)));
            outcomes.push(outcome);
        }
    }
    if speaks {
        show_progress(total, total, "done", true);
        let (mut table, count) = (Table::read(&path)?, rules.len());
        table.set(
            team.shape_key(),
            &programme.iter().map(|entry| entry.0).collect::<Vec<_>>(),
            rules,
        );
        table.write(&path)?;
        outcomes
            .iter()
            .try_for_each(|outcome| show(outcome, options.json))?;
        eprintln!(
            "{count} of {total} cases beat the built-in choice; stored in {}",
            path.display()
        );
    }
    Ok(team.barrier()?)
}

fn show(outcome: &Outcome, json: bool) -> io::Result<()> {
    let Outcome {
        test,
        built_in,
        built_in_us,
        chosen,
        chosen_us,
        ..
    } = outcome;
    if json {
        return print(&serde_json::to_string(outcome)?);
    }
    let gain = if chosen == built_in {
        String::new()
    } else {
        format!("  {:.2}x {built_in}", built_in_us / chosen_us)
    };
    print(&format!(
        "{test:<16}{:>5}  {chosen:<22}{chosen_us:12.3} us{gain}",
        size_name(outcome.bytes)
    ))
}
