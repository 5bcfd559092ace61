//! The `prun` command. This library serves its two binaries and is no interface; to start
//! jobs from code, use the `prun` crate, as the command does.
//!
//! `line` reads what was typed, by the table in `options`. `settings` adds variables and files,
//! `job` makes the library's job of them, and `run` or `dry_run` shows what comes of it.

mod destination;
mod display;
#[doc(hidden)]
pub mod doctor;
mod dry_run;
mod error;
mod job;
mod line;
mod log;
mod options;
mod output;
#[doc(hidden)]
pub mod pool;
mod record;
mod replay;
mod report;
mod restarts;
mod run;
mod settings;
mod signals;
mod start_deadline;
mod terminal;
#[cfg(test)]
mod tests;
mod words;

#[doc(hidden)]
pub use options::help::command;

use error::{Error, Result};
use line::Words;
use options::Id;
use output::{Patient, Raw, Style};
use prun::{Failure, FailureKind, Job, Plan, Stream};
use report::Reports;
use settings::{Given, Settings, Surroundings, values};
use std::ffi::OsString;
use std::io::Write;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::ExitCode;

/// Runs the command with this process's arguments and environment.
#[doc(hidden)]
pub fn main() -> ExitCode {
    let status = execute().unwrap_or_else(|error| {
        if !error.report.is_empty() {
            say(&error.report);
        }
        error.status
    });
    signals::pass_on_interrupt(status);
    status.into()
}

fn say(text: &str) {
    // With stderr gone there is nowhere to complain.
    let _ = Raw(Stream::Stderr).print(format!("prun: {text}\n"));
}

fn execute() -> Result<u8> {
    let mut arguments = std::env::args_os();
    let called = PathBuf::from(arguments.next().unwrap_or_default());
    let called = called.file_name().unwrap_or("prun".as_ref());
    let words = Words::of_command(called.into(), arguments.collect());
    let line = words.read()?;
    if let Some(text) = line
        .job
        .iter()
        .find_map(|given| options::help::text(given.id, &called.to_string_lossy()))
    {
        return Raw(Stream::Stdout).print(text).map(|()| 0);
    }

    let around = Surroundings(std::env::vars_os().collect());
    let mut settings = Settings::gather(line, &around)?;
    start_deadline::set(settings.read(Id::Timeout, values::limit)?.flatten());
    let mut notes = std::mem::take(&mut settings.notes);
    let job = job::build(&settings, &around, &mut notes)?;
    let style = Style::new(&settings, &mut notes)?;
    let reports = Reports::new(&settings)?;
    let log = start_log(&settings)?;
    let tell = |notes: &[String]| {
        notes
            .iter()
            .filter(|_| !reports.quiet)
            .for_each(|note| say(note))
    };
    tell(&notes);

    let explain = |failure: Failure| match failure.kind() {
        FailureKind::Request => job::unseen(&settings).fold(failure.into(), Error::and),
        FailureKind::Program if failure.status() == 127 => words
            .explain_missing_program()
            .into_iter()
            .fold(failure.into(), Error::and),
        _ => failure.into(),
    };
    if settings.is_on(Id::DryRun)? {
        let plan = plan(&job, settings.get(Id::Topology))?.map_err(explain)?;
        start_deadline::clear();
        tell(plan.notes());
        tell(words.explain_missing_program().as_slice());
        let form = match settings.is_on(Id::Json)? {
            true => dry_run::Form::Json,
            false => dry_run::Form::Text {
                every_rank: log.is_some(),
            },
        };
        return dry_run::print(&job, &plan, form, &reports).map(|()| 0);
    }
    if let Some(given) = settings.get(Id::Json).or(settings.get(Id::Topology)) {
        return Err(Error::usage(format!(
            "{} works only with --dry-run",
            given.origin
        )));
    }
    settings.get(Id::ReportPid).map_or(Ok(()), report_pid)?;
    run::run(job, &settings, style, &reports, &explain)
}

/// What `make` makes of options that `prunctl` was given, with its notes; or the error's report.
fn read_lent<T>(
    mut options: Vec<OsString>,
    make: impl FnOnce(&Settings, &Surroundings, &mut Vec<String>) -> Result<T>,
) -> std::result::Result<(T, Vec<String>), String> {
    options.push("true".into());
    let around = Surroundings(std::env::vars_os().collect());
    let read = || -> Result<_> {
        let line = Words::of_command("prun".into(), options).read()?;
        let mut settings = Settings::gather(line, &around)?;
        let mut notes = std::mem::take(&mut settings.notes);
        Ok((make(&settings, &around, &mut notes)?, notes))
    };
    read().map_err(|error| error.report)
}

/// Says where each setting came from, and never its value.
fn start_log(settings: &Settings) -> Result<Option<log::Guard>> {
    let level = |text: &str| {
        text.parse::<u8>()
            .or_else(|_| values::switch(text).map(u8::from))
    };
    let mut verbosity = 0;
    for given in settings.all(Id::Verbose) {
        verbosity = match given.read(level)? {
            0 => 0,
            more => verbosity + usize::from(more),
        };
    }
    let log = log::install(verbosity);
    for given in settings.iter() {
        let (name, origin) = (given.id.setting().name, &given.origin);
        match origin.place {
            settings::Place::CommandLine => tracing::debug!("{name} is set by {origin}"),
            _ => tracing::info!("{name} is set by {origin}"),
        }
    }
    Ok(log)
}

fn plan(job: &Job, topology: Option<&Given>) -> Result<std::result::Result<Plan, Failure>> {
    let Some(given) = topology else {
        return Ok(job.plan());
    };
    let shape = given.path()?;
    let hardware = prun::binding::Hardware::load(&shape.to_string_lossy());
    let inventory = hardware.and_then(|hardware| hardware.inventory());
    Ok(job.plan_on(&inventory.map_err(|why| Error::usage(why.to_string()))?))
}

fn report_pid(given: &Given) -> Result<()> {
    let line = format!("{}\n", std::process::id());
    let written = Patient(destination::open(given)?.as_fd()).write_all(line.as_bytes());
    written.map_err(|error| Error::writing(given.value.display(), &error))
}
