//! Runs the job, and shows what happens in it.

use crate::error::{Error, Result};
use crate::output::{Output, Style};
use crate::report::{self, Reports};
use crate::signals::{self, Signals};
use prun::{Event, FailureKind, Job, NoEvent, Plan, Running};
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A start that takes less shows no progress bar.
const SLOW_START: Duration = Duration::from_millis(500);

const ERASE_LINE: &str = "\r\x1b[K";

struct Display<'a> {
    output: Output,
    reports: &'a Reports,
    plan: Option<Arc<Plan>>,
    began: Instant,
    bar_shown: bool,
    phases: Vec<(prun::Phase, Duration)>,
}

/// Gives the job's exit status. `explain` may add to the report of a failure.
pub(crate) fn run(
    mut job: Job,
    style: Style,
    reports: &Reports,
    explain: &dyn Fn(prun::Failure) -> Error,
) -> Result<u8> {
    let own_fault = |what: &str, error: io::Error| Error::own(format!("cannot {what}: {error}"));
    job.output.merge = style.merge;
    job.output.terminal = style.shows_stdout() && io::stdout().is_terminal();
    let input = io::stdin().as_fd().try_clone_to_owned();
    job.input.source = Some(Arc::new(
        input.map_err(|error| own_fault("share stdin", error))?,
    ));
    let mut display = Display {
        output: Output::new(style)?,
        reports,
        plan: None,
        began: Instant::now(),
        bar_shown: false,
        phases: Vec::new(),
    };

    let signals = Signals::catch().map_err(|error| own_fault("catch signals", error))?;
    let mut running = job.start().map_err(explain)?;
    drop(job);
    signals
        .forward_to(running.control())
        .map_err(|error| own_fault("start a thread", error))?;
    let unwritten = display.follow(&mut running);
    let outcome = running.wait();

    // From here on a failed write changes nothing: stderr is where it would be reported.
    let _ = display.finish(&outcome);
    let failure = outcome
        .failure
        .map(|failure| (failure.kind(), explain(failure)));
    let error = match (failure, unwritten) {
        // The failed write is what stopped it.
        (Some((FailureKind::Stopped, _)), Some(error)) if !signals::told_to_end() => error,
        (Some((_, failure)), Some(error)) if !error.report.is_empty() => failure.and(error.report),
        (Some((_, error)), _) | (None, Some(error)) => error,
        (None, None) => return Ok(0),
    };
    if !error.report.is_empty() {
        let _ = display.output.say(&format!("prun: {}\n", error.report));
    }
    Ok(error.status)
}

impl Display<'_> {
    /// Shows events until the job is over. The first failed write ends the job, and is returned.
    fn follow(&mut self, running: &mut Running) -> Option<Error> {
        let mut unwritten = None;
        let mut flushed = false;
        loop {
            let next = if flushed {
                running.next_event().ok_or(NoEvent::Ended)
            } else {
                running.next_event_within(Duration::ZERO)
            };
            let ended = matches!(next, Err(NoEvent::Ended));
            flushed = next.is_err();
            let shown = match next {
                Ok(event) => self.show(event),
                Err(_) => self.output.flush(),
            };
            if let Err(error) = shown
                && unwritten.is_none()
            {
                running.control().stop(libc::SIGTERM);
                unwritten = Some(error);
            }
            if ended {
                return unwritten;
            }
        }
    }

    fn show(&mut self, event: Event) -> Result<()> {
        self.erase_bar()?;
        match event {
            Event::Output {
                rank,
                stream,
                bytes,
            } => match &self.plan {
                Some(plan) => self.output.write(plan.placement(), rank, stream, &bytes),
                None => Ok(()),
            },
            Event::Placed(plan) => {
                let placement = self.plan.insert(plan).placement();
                self.output.prepare(placement)?;
                let text = self
                    .reports
                    .placement(placement, self.reports.map, &io::stderr());
                if text.is_empty() {
                    Ok(())
                } else {
                    self.output.say(&text)
                }
            }
            Event::Bound(cpus) => match &self.plan {
                Some(plan) => self.output.say(&report::bindings(plan.placement(), &cpus)),
                None => Ok(()),
            },
            Event::Awaiting { hosts, awaited } if self.shows_progress() => {
                self.bar_shown = true;
                self.output.say(&report::progress(
                    hosts,
                    &awaited,
                    report::width(&io::stderr()),
                ))
            }
            Event::Phase { phase, took } => {
                self.phases.push((phase, took));
                Ok(())
            }
            Event::Note(note) if !self.reports.quiet => self.output.say(&format!("prun: {note}\n")),
            _ => Ok(()),
        }
    }

    fn shows_progress(&self) -> bool {
        let in_foreground = || nix::unistd::tcgetpgrp(io::stderr()) == Ok(nix::unistd::getpgrp());
        !self.reports.quiet
            && !tracing::enabled!(tracing::Level::INFO)
            && self.began.elapsed() > SLOW_START
            && report::is_capable(&io::stderr())
            && in_foreground()
    }

    fn erase_bar(&mut self) -> Result<()> {
        if std::mem::take(&mut self.bar_shown) {
            self.output.say(ERASE_LINE)
        } else {
            Ok(())
        }
    }

    fn finish(&mut self, outcome: &prun::Outcome) -> Result<()> {
        self.erase_bar()?;
        if let Some(plan) = self.plan.as_ref().filter(|_| self.reports.exit_codes) {
            self.output
                .say(&report::exit_codes(plan.placement(), &outcome.exits))?;
        }
        if self.reports.timing {
            self.output
                .say(&report::timing(&self.phases, self.began.elapsed()))?;
        }
        Ok(())
    }
}
