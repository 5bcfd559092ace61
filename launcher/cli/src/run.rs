//! Runs the job, again if it may be, and says how it ended.

use crate::display::Display;
use crate::error::{Error, Result};
use crate::options::Id;
use crate::output::{Output, Style};
use crate::record::Record;
use crate::report::Reports;
use crate::restarts::Restarts;
use crate::settings::Settings;
use crate::signals::{self, Signals};
use crate::start_deadline;
use prun::options::Value;
use prun::{Failure, FailureKind, Job, Outcome};
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::sync::Arc;

/// Returns the job's exit status. `explain` may add to the report of a failure.
pub(crate) fn run(
    mut job: Job,
    settings: &Settings,
    style: Style,
    reports: &Reports,
    explain: &dyn Fn(Failure) -> Error,
) -> Result<u8> {
    let own_fault = |what: &str, error: io::Error| Error::own(format!("cannot {what}: {error}"));
    job.output.merge |= style.merge;
    job.output.terminal = style.shows_stdout() && io::stdout().is_terminal();
    let input = io::stdin().as_fd().try_clone_to_owned();
    let input = input.map_err(|error| own_fault("share stdin", error))?;
    job.input.source = Some(Arc::new(input));
    let restart_count = |value: Value| value.number("a number of restarts, such as 3");
    let most_restarts = settings.read(Id::MaxRestarts, restart_count)?;
    let mut restarts = Restarts::new(most_restarts.unwrap_or(0), &mut job);
    let mut display = Display::new(Output::new(style, job.timeout)?, reports);
    let mut record = settings.get(Id::Report).map(Record::create).transpose()?;

    let mut signals = Some(Signals::catch().map_err(|error| own_fault("catch signals", error))?);
    let mut target: Option<signals::Target> = None;
    let (outcome, unwritten) = loop {
        (restarts.begin_run(&mut job)).map_err(|error| own_fault("read the input", error))?;
        let started = job.start();
        start_deadline::clear();
        let mut running = match started {
            Ok(running) => running,
            Err(failure) => break (Err(failure), None),
        };
        if let Some(target) = &target {
            target.replace(running.control());
        } else if let Some(signals) = signals.take() {
            let started = signals.forward_to(running.control());
            target = Some(started.map_err(|error| own_fault("start a thread", error))?);
        }
        let unwritten = display.follow(&mut running, job.gdb.is_some());
        let outcome = running.wait();
        let unread = restarts.end_run().err();
        let unwritten = unwritten.or(unread.map(|error| own_fault("read the input", error)));
        let _ = display.finish(&outcome);
        let goes_on = unwritten.is_none() && !signals::told_to_end();
        let failure = outcome.failure.as_ref().filter(|_| goes_on);
        if let Some(obstacle) = failure.and(restarts.obstacle()) {
            break (Ok(outcome), Some(Error::own(obstacle)));
        }
        match failure.and_then(|failure| Some((failure, restarts.prepare(&outcome, &mut job)?))) {
            Some((failure, line)) => {
                display.say(&format!("{failure}\nprun: {line}"));
                if let Some(record) = &mut record {
                    record.add_restart(failure);
                }
                restarts.wait();
            }
            None => break (Ok(outcome), unwritten),
        }
    };

    let explain = |failure| (restarts.refusal(&failure)).unwrap_or_else(|| explain(failure));
    let error = verdict(&outcome, unwritten, &explain);
    let status = error.as_ref().map_or(0, |error| error.status);
    let unrecorded = record.and_then(|record| record.write(status, outcome.as_ref()).err());
    let errors: Vec<_> = error.into_iter().chain(unrecorded).collect();
    for error in errors.iter().filter(|error| !error.report.is_empty()) {
        display.say(&error.report);
    }
    Ok(errors.first().map_or(0, |error| error.status))
}

/// Returns the error that the command ends with, if there is one.
fn verdict(
    outcome: &Result<Outcome, Failure>,
    unwritten: Option<Error>,
    explain: &dyn Fn(Failure) -> Error,
) -> Option<Error> {
    let failure = (outcome.as_ref()).map_or_else(Some, |outcome| outcome.failure.as_ref());
    let failure = failure.map(|it| (it.kind(), explain(it.clone())));
    match (failure, unwritten) {
        // The failed write is what stopped the job.
        (Some((FailureKind::Stopped, _)), Some(error)) if !signals::told_to_end() => Some(error),
        (Some((_, failure)), Some(error)) if !error.report.is_empty() => {
            Some(failure.and(error.report))
        }
        (Some((_, error)), _) | (None, Some(error)) => Some(error),
        (None, None) => None,
    }
}
