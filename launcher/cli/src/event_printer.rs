//! Prints a running job's events: its output, its placement, its progress and its notes.

use crate::error::{Error, Result};
use crate::output::Output;
use crate::report::{self, Reports};
use crate::terminal::{self, RawInput};
use prun::{Event, NoEvent, Plan, RankId, Running};
use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A start that takes less time than this shows no progress bar.
const SLOW_START: Duration = Duration::from_millis(500);

const ERASE_LINE: &str = "\r\x1b[K";

pub(crate) struct EventPrinter<'a> {
    output: Output,
    reports: &'a Reports,
    /// Each job's plan, by its number. Job 0 is the one that prun started.
    plans: BTreeMap<u32, Arc<Plan>>,
    began: Instant,
    bar_shown: bool,
    phases: Vec<(prun::Phase, Duration)>,
}

impl<'a> EventPrinter<'a> {
    pub(crate) fn new(output: Output, reports: &'a Reports) -> Self {
        Self {
            output,
            reports,
            plans: BTreeMap::new(),
            began: Instant::now(),
            bar_shown: false,
            phases: Vec::new(),
        }
    }

    /// Prints a message of prun's own. A failed write is ignored, as stderr could not report it.
    pub(crate) fn say(&mut self, text: &str) {
        let _ = self.output.say(&format!("prun: {text}\n"));
    }

    /// Gets ready for a run of the job that follows this many restarts.
    pub(crate) fn begin_run(&mut self, job: &mut prun::Job, restarts: u32) -> Result<()> {
        match self.output.begin_run(job, restarts)? {
            Some(note) if !self.reports.quiet => self.output.say(&format!("prun: {note}\n")),
            _ => Ok(()),
        }
    }

    /// Shows events until the job is over. The first failed write ends the job, and is returned.
    /// Under a `debugger`, the keys go to it once every host is up.
    pub(crate) fn follow(&mut self, running: &mut Running, debugger: bool) -> Option<Error> {
        let mut _raw = None;
        let mut io_error = None;
        let mut flushed = false;
        loop {
            let next = if flushed {
                running.next_event().ok_or(NoEvent::Ended)
            } else {
                running.next_event_within(Duration::ZERO)
            };
            let ended = matches!(next, Err(NoEvent::Ended));
            flushed = next.is_err();
            if let Ok(Event::Started(processes)) = &next {
                crate::debuggers::handle_started(processes, running);
            }
            if debugger && matches!(next, Ok(Event::Placed(_))) {
                _raw = RawInput::begin();
            }
            let shown = match next {
                Ok(event) => self.show(event),
                Err(NoEvent::Ended) => self.output.end_run(),
                Err(_) => self.output.flush(),
            };
            if let Err(error) = shown
                && io_error.is_none()
            {
                running.control().stop(libc::SIGTERM);
                io_error = Some(error);
            }
            if ended {
                return io_error;
            }
        }
    }

    fn show(&mut self, event: Event) -> Result<()> {
        self.erase_bar()?;
        match event {
            Event::Output {
                job,
                rank,
                stream,
                bytes,
                ..
            } => match self.plans.get(&job) {
                Some(plan) => {
                    let rank = RankId { job, rank };
                    self.output.write(plan.placement(), rank, stream, &bytes)
                }
                None => Ok(()),
            },
            Event::Placed(plan) => self.show_plan(0, plan),
            Event::Spawned { job, plan, .. } => self.show_plan(job, plan),
            Event::Bound(cpus) => match self.plans.get(&0) {
                Some(plan) => self.output.say(&report::bindings(plan.placement(), &cpus)),
                None => Ok(()),
            },
            Event::Awaiting { hosts, awaited, .. } if self.shows_progress() => {
                self.bar_shown = true;
                let width = terminal::width(&io::stderr());
                self.output.say(&report::progress(hosts, &awaited, width))
            }
            Event::Phase { phase, took, .. } => {
                self.phases.push((phase, took));
                Ok(())
            }
            Event::Note(note) if !self.reports.quiet => self.output.say(&format!("prun: {note}\n")),
            _ => Ok(()),
        }
    }

    fn show_plan(&mut self, job: u32, plan: Arc<Plan>) -> Result<()> {
        self.plans.insert(job, plan.clone());
        self.output.prepare(job, plan.placement())?;
        let reports = self.reports;
        match reports.placement(plan.placement(), reports.map, &io::stderr()) {
            text if text.is_empty() => Ok(()),
            text => self.output.say(&text),
        }
    }

    fn shows_progress(&self) -> bool {
        let in_foreground = || nix::unistd::tcgetpgrp(io::stderr()) == Ok(nix::unistd::getpgrp());
        !self.reports.quiet
            && !tracing::enabled!(tracing::Level::INFO)
            && self.began.elapsed() > SLOW_START
            && terminal::is_capable(&io::stderr())
            && in_foreground()
    }

    fn erase_bar(&mut self) -> Result<()> {
        match std::mem::take(&mut self.bar_shown) {
            true => self.output.say(ERASE_LINE),
            false => Ok(()),
        }
    }

    /// Prints the reports of a run that has ended.
    pub(crate) fn finish(&mut self, outcome: &prun::Outcome) -> Result<()> {
        self.erase_bar()?;
        let plans = std::mem::take(&mut self.plans);
        if let Some(plan) = plans.get(&0).filter(|_| self.reports.exit_codes) {
            let codes = report::exit_codes(plan.placement(), &outcome.ranks);
            self.output.say(&codes)?;
        }
        let phases = std::mem::take(&mut self.phases);
        let took = std::mem::replace(&mut self.began, Instant::now()).elapsed();
        if self.reports.timing {
            self.output.say(&report::timing(&phases, took))?;
        }
        Ok(())
    }
}
