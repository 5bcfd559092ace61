//! Runs the job, again if it may be, and says how it ended.

use crate::error::{Error, Result};
use crate::event_printer::EventPrinter;
use crate::options::Id;
use crate::output::{Output, Style};
use crate::report::Reports;
use crate::report_file::ReportFile;
use crate::restarts::{self, Restarts};
use crate::signals::{self, Signals};
use crate::sources::Settings;
use crate::torchrun::launchers::Launchers;
use crate::{start_deadline, terminal};
use prun::{Failure, FailureKind, Job, Outcome};
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::sync::Arc;

/// Returns the job's exit status. With a `rendezvous`, the job is one node's part of a larger one.
/// `explain` may add to the report of a failure.
pub(crate) fn run(
    mut job: Job,
    rendezvous: Option<prun::rendezvous::Options>,
    settings: &Settings,
    style: Style,
    reports: &Reports,
    forwarded_signals: Vec<i32>,
    explain: &dyn Fn(Failure) -> Error,
) -> Result<u8> {
    let cannot = |what: &str, error: io::Error| Error::own(format!("cannot {what}: {error}"));
    job.output.merge |= style.merge;
    job.output.terminal = style.shows_stdout() && io::stdout().is_terminal();
    let input = io::stdin().as_fd().try_clone_to_owned();
    let input = input.map_err(|error| cannot("share stdin", error))?;
    job.input.source = Some(Arc::new(input));
    let mut restarts = Restarts::new(restarts::limit(settings)?, &mut job);
    let mut printer = EventPrinter::new(Output::new(style, job.timeout)?, reports);
    let mut report_file = settings
        .get(Id::Report)
        .map(ReportFile::create)
        .transpose()?;

    let signals = Signals::catch(
        forwarded_signals,
        crate::forwarded_signals::ending(settings)?,
    );
    let mut signals = Some(signals.map_err(|error| cannot("catch signals", error))?);
    let mut target: Option<signals::Target> = None;
    let forward = |signals: &mut Option<Signals>, run, grace| {
        let started = signals.take().map(|it| it.forward_to(run, grace));
        (started.transpose()).map_err(|error| cannot("start a thread", error))
    };
    let mut launchers = None;
    let (outcome, io_error) = loop {
        if let Some(options) = rendezvous.as_ref().filter(|_| launchers.is_none()) {
            match Launchers::join(options, &job) {
                Ok(joined) => launchers = Some(joined),
                Err(failure) => break (Err(failure), None),
            }
            // A spare may wait for days, and must neither ignore signals nor keep them for its ranks.
            start_deadline::clear();
            target = forward(&mut signals, None, job.grace)?;
        }
        if let Some(launchers) = &mut launchers
            && let Some(end) =
                launchers.await_run(&mut job, &mut restarts, &mut |it| printer.say(it))
        {
            break (Ok(end), None);
        }
        printer.begin_run(&mut job, restarts.done())?;
        (restarts.begin_run(&mut job)).map_err(|error| cannot("read the input", error))?;
        job.output.window = terminal::window();
        let started = crate::debuggers::start(&mut job);
        start_deadline::clear();
        let mut running = match started {
            Ok(running) => running,
            Err(failure) => match restarts.readmit_hosts(Some(&failure), &mut job) {
                Some(text) => {
                    printer.say(&text);
                    let _ = restarts.end_run();
                    continue;
                }
                None => break (Err(failure), None),
            },
        };
        launchers.iter().for_each(|it| it.watch(running.control()));
        if let Some(target) = &target {
            target.replace(running.control());
        } else {
            target = forward(&mut signals, Some(running.control()), job.grace)?;
        }
        let io_error = printer.follow(&mut running, job.gdb.is_some());
        let mut outcome = running.wait();
        let unread = restarts.end_run().err();
        let io_error = io_error.or(unread.map(|error| cannot("read the input", error)));
        let _ = printer.finish(&outcome);
        let goes_on = io_error.is_none() && !signals::stop_requested();
        let failure = outcome.failure.as_ref().filter(|_| goes_on);
        if let Some(text) = restarts.readmit_hosts(failure, &mut job) {
            printer.say(&text);
            continue;
        }
        let restart = goes_on.then(|| match &launchers {
            Some(launchers) => launchers.conclude_run(&mut outcome),
            None => restarts.prepare(&outcome, &mut job),
        });
        let Some(line) = restart.flatten() else {
            break (Ok(outcome), io_error);
        };
        if let Some(replay_error) = restarts.replay_error() {
            break (Ok(outcome), Some(Error::own(replay_error)));
        }
        if let Some(failure) = &outcome.failure {
            printer.say(&failure.to_string());
            (report_file.iter_mut()).for_each(|report_file| report_file.add_restart(failure));
        }
        printer.say(&line);
        restarts.wait();
    };
    drop(launchers);

    let explain = |failure| (restarts.refusal(&failure)).unwrap_or_else(|| explain(failure));
    let error = final_error(&outcome, io_error, &explain);
    let status = error.as_ref().map_or(0, |error| error.status);
    let report_error =
        report_file.and_then(|report_file| report_file.write(status, outcome.as_ref()).err());
    let errors: Vec<_> = error.into_iter().chain(report_error).collect();
    for error in errors.iter().filter(|error| !error.report.is_empty()) {
        printer.say(&error.report);
    }
    if let Some(error) = errors.first() {
        crate::debuggers::handle_failure(&error.report);
    }
    Ok(errors.first().map_or(0, |error| error.status))
}

/// Returns the error that the command ends with, if there is one.
fn final_error(
    outcome: &Result<Outcome, Failure>,
    io_error: Option<Error>,
    explain: &dyn Fn(Failure) -> Error,
) -> Option<Error> {
    let failure = (outcome.as_ref()).map_or_else(Some, |outcome| outcome.failure.as_ref());
    let failure = failure.map(|it| (it.kind(), explain(it.clone())));
    match (failure, io_error) {
        // The failed write is what stopped the job.
        (Some((FailureKind::Stopped, _)), Some(error)) if !signals::stop_requested() => Some(error),
        (Some((_, failure)), Some(error)) if !error.report.is_empty() => {
            Some(failure.and(error.report))
        }
        (Some((_, error)), _) | (None, Some(error)) => Some(error),
        (None, None) => None,
    }
}
