//! `prun_event_*`: the events of a running job.

use std::ffi::{c_char, c_int};
use std::ptr;

use prun::Stream;

use crate::arguments::{Out, non_null};
use crate::plan::Plan;
use crate::status::{Failure, pointer, release, status};

const AWAITING: c_int = 1;
const PLACED: c_int = 2;
const BOUND: c_int = 3;
const PHASE: c_int = 4;
const STDOUT: c_int = 5;
const STDERR: c_int = 6;
const NOTE: c_int = 7;

/// Every kind of event in one shape.
#[derive(Default)]
pub(crate) struct Event {
    kind: c_int,
    job: u32,
    rank: Option<u32>,
    /// The event's text, with a NUL after it.
    text: Vec<u8>,
    seconds: f64,
    plan: Option<Plan>,
}

impl Event {
    /// Returns `None` for a kind that C has no name for.
    pub(crate) fn new(event: prun::Event) -> Option<Self> {
        let mut converted = Self::default();
        (converted.kind, converted.text) = match event {
            prun::Event::Awaiting { awaited, .. } => (AWAITING, awaited.join("\n").into()),
            prun::Event::Placed(plan) => {
                converted.plan = Some(plan.into());
                (PLACED, Vec::new())
            }
            prun::Event::Spawned { job, plan, .. } => {
                (converted.job, converted.plan) = (job, Some(plan.into()));
                (PLACED, Vec::new())
            }
            prun::Event::Bound(cpus) => {
                let lines: Vec<_> = cpus.iter().map(ToString::to_string).collect();
                (BOUND, lines.join("\n").into())
            }
            prun::Event::Phase { phase, took, .. } => {
                converted.seconds = took.as_secs_f64();
                (PHASE, phase.to_string().into())
            }
            prun::Event::Output {
                job,
                rank,
                stream,
                bytes,
                ..
            } => {
                (converted.job, converted.rank) = (job, Some(rank));
                match stream {
                    Stream::Stdout => (STDOUT, bytes),
                    Stream::Stderr => (STDERR, bytes),
                }
            }
            prun::Event::Note(note) => (NOTE, note.into()),
            _ => return None,
        };
        converted.text.push(0);
        Some(converted)
    }
}

#[unsafe(no_mangle)]
extern "C" fn prun_event_kind(event: Option<&Event>) -> c_int {
    status(|| Ok(non_null(event, "the event")?.kind))
}

#[unsafe(no_mangle)]
extern "C" fn prun_event_job(event: Option<&Event>) -> c_int {
    status(|| Ok(non_null(event, "the event")?.job as c_int))
}

#[unsafe(no_mangle)]
extern "C" fn prun_event_rank(event: Option<&Event>) -> c_int {
    status(|| match non_null(event, "the event")?.rank {
        Some(rank) => Ok(rank as c_int),
        None => Err(Failure::argument("only output has a rank")),
    })
}

#[unsafe(no_mangle)]
extern "C" fn prun_event_text(event: Option<&Event>, size: Out<usize>) -> *const c_char {
    pointer(|| {
        size.put(0);
        let text = &non_null(event, "the event")?.text;
        size.put(text.len() - 1);
        Ok(text.as_ptr().cast())
    })
}

#[unsafe(no_mangle)]
extern "C" fn prun_event_seconds(event: Option<&Event>) -> f64 {
    status(|| Ok(non_null(event, "the event")?.seconds))
}

#[unsafe(no_mangle)]
extern "C" fn prun_event_plan(event: Option<&Event>) -> *const Plan {
    pointer(|| {
        let plan = non_null(event, "the event")?.plan.as_ref();
        Ok(plan.map_or(ptr::null(), ptr::from_ref))
    })
}

#[unsafe(no_mangle)]
extern "C" fn prun_event_free(event: Option<Box<Event>>) {
    release(event);
}
