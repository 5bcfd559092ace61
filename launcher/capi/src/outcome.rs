//! `prun_outcome_*`: how a job ended.

use std::ffi::{c_char, c_int};

use prun::{Exit, FailureKind, RankResult, Usage};

use crate::arguments::{Out, index, non_null};
use crate::plan::StringStore;
use crate::status::{self, Failure, Result, UNKNOWN, pointer, release, status};

/// The measures, in the order of the header's `PRUN_USAGE_*`, from 1.
const MEASURES: [fn(&Usage) -> f64; 5] = [
    |usage| usage.started.as_secs_f64(),
    |usage| usage.elapsed.as_secs_f64(),
    |usage| usage.user.as_secs_f64(),
    |usage| usage.system.as_secs_f64(),
    |usage| usage.peak_memory as f64,
];

pub(crate) struct Outcome {
    outcome: prun::Outcome,
    texts: StringStore,
}

impl From<prun::Outcome> for Outcome {
    fn from(outcome: prun::Outcome) -> Self {
        let texts = StringStore::default();
        Self { outcome, texts }
    }
}

fn inner(outcome: Option<&Outcome>) -> Result<&prun::Outcome> {
    Ok(&non_null(outcome, "the outcome")?.outcome)
}

fn entry(outcome: Option<&Outcome>, number: c_int) -> Result<&RankResult> {
    let ranks = &inner(outcome)?.ranks;
    Ok(&ranks[index(number, ranks.len(), "rank")?])
}

#[unsafe(no_mangle)]
extern "C" fn prun_outcome_status(outcome: Option<&Outcome>) -> c_int {
    status(|| Ok(inner(outcome)?.status().into()))
}

#[unsafe(no_mangle)]
extern "C" fn prun_outcome_failure(outcome: Option<&Outcome>, index: Out<c_int>) -> c_int {
    status(|| {
        index.put(-1);
        let outcome = inner(outcome)?;
        let kind = outcome.failure.as_ref().map(prun::Failure::kind);
        if let Some(FailureKind::Rank(failed)) = kind {
            let entry = outcome.ranks.binary_search_by_key(&failed, |rank| rank.id);
            index.put(entry.map_or(-1, |entry| entry as c_int));
        }
        Ok(kind.map_or(0, status::code))
    })
}

#[unsafe(no_mangle)]
extern "C" fn prun_outcome_report(outcome: Option<&Outcome>) -> *const c_char {
    pointer(|| {
        let Outcome { outcome, texts } = non_null(outcome, "the outcome")?;
        let report = outcome.failure.as_ref().map(ToString::to_string);
        Ok(texts.store(report.unwrap_or_default()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn prun_outcome_count(outcome: Option<&Outcome>) -> c_int {
    status(|| Ok(inner(outcome)?.ranks.len() as c_int))
}

#[unsafe(no_mangle)]
extern "C" fn prun_outcome_job(outcome: Option<&Outcome>, number: c_int) -> c_int {
    status(|| Ok(entry(outcome, number)?.id.job as c_int))
}

#[unsafe(no_mangle)]
extern "C" fn prun_outcome_rank(outcome: Option<&Outcome>, number: c_int) -> c_int {
    status(|| Ok(entry(outcome, number)?.id.rank as c_int))
}

#[unsafe(no_mangle)]
extern "C" fn prun_outcome_host(outcome: Option<&Outcome>, number: c_int) -> *const c_char {
    pointer(|| {
        let texts = &non_null(outcome, "the outcome")?.texts;
        Ok(texts.store(&*entry(outcome, number)?.host))
    })
}

#[unsafe(no_mangle)]
extern "C" fn prun_outcome_exit(
    outcome: Option<&Outcome>,
    number: c_int,
    code: Out<c_int>,
    signal: Out<c_int>,
) -> c_int {
    status(|| {
        code.put(-1);
        signal.put(0);
        match entry(outcome, number)?.exit {
            Some(Exit::Code(number)) => code.put(number.into()),
            Some(Exit::Signal(number)) => signal.put(number.into()),
            None => return Ok(UNKNOWN),
        }
        Ok(0)
    })
}

#[unsafe(no_mangle)]
extern "C" fn prun_outcome_usage(
    outcome: Option<&Outcome>,
    number: c_int,
    measure: c_int,
    value: Out<f64>,
) -> c_int {
    status(|| {
        value.put(0.0);
        let read = MEASURES.get((measure as usize).wrapping_sub(1));
        let read =
            read.ok_or_else(|| Failure::argument(format!("there is no measure {measure}")))?;
        let Some(usage) = &entry(outcome, number)?.usage else {
            return Ok(UNKNOWN);
        };
        value.put(read(usage));
        Ok(0)
    })
}

#[unsafe(no_mangle)]
extern "C" fn prun_outcome_free(outcome: Option<Box<Outcome>>) {
    release(outcome);
}
