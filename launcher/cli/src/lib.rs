//! The `prun` command. This library serves its two binaries and is no interface; to start
//! jobs from code, use the `prun` crate, as the command does.
//!
//! `command_line` parses what was typed, by the table in `options`. `sources` adds variables and
//! files, `job` makes the library's job of them, and `run` or `dry_run` shows what comes of it.

mod command_line;
mod debuggers;
mod dry_run;
mod error;
mod event_printer;
mod forwarded_signals;
mod job;
mod log;
mod options;
mod output;
mod quoting;
mod replaced_launcher;
mod report;
mod report_file;
mod restarts;
mod run;
mod setting;
mod signals;
mod sources;
mod start_deadline;
mod stdin_replay;
pub mod terminal;
#[cfg(test)]
mod tests;
mod torchrun;

pub use error::Error;
pub use options::help::command;
pub use report_file::describe_frame;

use command_line::Arguments;
use error::Result;
use options::Id;
use output::{Style, print};
use prun::options::Value;
use prun::pool::{Pool, PoolOptions};
use prun::{Failure, FailureKind, Job, Plan, Stream};
use replaced_launcher::ReplacedLauncher;
use report::Reports;
use setting::Setting;
use sources::{Environment, Settings};
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

/// Runs the command with this process's arguments and environment.
pub fn main() -> ExitCode {
    let status = debuggers::around(|| {
        execute().unwrap_or_else(|error| {
            if !error.report.is_empty() {
                say(&error.report);
            }
            error.status
        })
    });
    signals::reraise_interrupt(status);
    status.into()
}

fn say(text: &str) {
    // With stderr gone there is nowhere to complain.
    let _ = print(Stream::Stderr, format!("prun: {text}\n"));
}

fn execute() -> Result<u8> {
    let mut arguments = std::env::args_os();
    let called = PathBuf::from(arguments.next().unwrap_or_default());
    let called = called.file_name().unwrap_or("prun".as_ref());
    let words = Arguments::of_command(called.into(), arguments.collect());
    let line = words.read()?;
    let environment = Environment(std::env::vars_os().collect());
    let replaced = ReplacedLauncher::find(&called.to_string_lossy(), environment.get("PATH"));
    let help = |setting: &Setting| options::help::text(setting.id, &replaced);
    if let Some(text) = line.job.iter().find_map(help) {
        return print(Stream::Stdout, text).map(|()| 0);
    }

    let mut settings = Settings::gather(line, environment, replaced)?;
    start_deadline::set(settings.read(Id::Timeout, Value::time_limit)?.flatten());
    let mut notes = std::mem::take(&mut settings.notes);
    let mut job = job::build(&settings, &mut notes)?;
    let rendezvous = torchrun::endpoint::rendezvous(&job, &settings, &mut notes)?;
    let style = Style::new(&settings, &mut notes)?;
    let reports = Reports::new(&settings)?;
    let forwarded = forwarded_signals::chosen(&settings)?;
    let log = start_log(&settings)?;
    let tell = |notes: &[String]| {
        if !reports.quiet {
            notes.iter().for_each(|note| say(note));
        }
    };
    tell(&notes);

    let explain = |failure: Failure| match failure.kind() {
        FailureKind::Request => {
            job::inherited_placement(&settings).fold(failure.into(), Error::and)
        }
        FailureKind::Program if failure.status() == 127 => {
            let hint = words.explain_missing_program();
            hint.into_iter().fold(failure.into(), Error::and)
        }
        _ => failure.into(),
    };
    torchrun::settle_auto(&mut job, &settings, |job| {
        plan(job, settings.get(Id::Topology))
    })?;
    if settings.is_on(Id::DryRun)? {
        let place = |job: &Job| plan(job, settings.get(Id::Topology))?.map_err(explain);
        let mut plan = place(&job)?;
        if let Some(options) = &rendezvous {
            tell(&[torchrun::launchers::imagine_alone(options, &plan, &mut job)]);
            plan = place(&job)?;
        }
        start_deadline::clear();
        tell(plan.notes());
        tell(words.explain_missing_program().as_slice());
        return match settings.is_on(Id::Json)? {
            true => dry_run::print_json(&job, &plan, &reports).map(|()| 0),
            false => dry_run::print_text(&job, &plan, &reports, log.is_some()).map(|()| 0),
        };
    }
    if let Some(setting) = settings.get(Id::Json).or(settings.get(Id::Topology)) {
        let message = format!("{} works only with --dry-run", setting.origin);
        return Err(Error::usage(message));
    }
    (settings.get(Id::ReportPid)).map_or(Ok(()), report_file::write_pid)?;
    run::run(
        job, rendezvous, &settings, style, &reports, forwarded, &explain,
    )
}

/// Reads options as `prun` would, with its variables and files, into a job of one stand-in program.
/// Lines that the user should read are added to `notes`.
pub fn read_job(options: Vec<OsString>, notes: &mut Vec<String>) -> Result<Job> {
    job::build(&read_options(options, notes)?, notes)
}

/// Reads options as [`read_job`] does, into the pool that they name and the way to start it.
pub fn read_pool(options: Vec<OsString>, notes: &mut Vec<String>) -> Result<(Pool, PoolOptions)> {
    job::pool(&read_options(options, notes)?, notes)
}

fn read_options(mut options: Vec<OsString>, notes: &mut Vec<String>) -> Result<Settings> {
    options.push("true".into());
    let line = Arguments::of_command("prun".into(), options).read()?;
    let environment = Environment(std::env::vars_os().collect());
    let replaced = ReplacedLauncher::find("prun", environment.get("PATH"));
    let mut settings = Settings::gather(line, environment, replaced)?;
    notes.append(&mut settings.notes);
    Ok(settings)
}

/// Starts the log, and says there where each setting came from, but never its value.
fn start_log(settings: &Settings) -> Result<Option<log::Guard>> {
    let level = |value: Value| (value.number("a level")).or_else(|_| value.flag().map(u32::from));
    let mut verbosity = 0;
    for setting in settings.all(Id::Verbose) {
        verbosity = match setting.read(level)? {
            0 => 0,
            more => more.saturating_add(verbosity),
        };
    }
    let log = log::install(verbosity);
    for setting in settings.iter() {
        let (name, origin) = (setting.id.spec().name, &setting.origin);
        match setting.is_on_command_line() {
            true => tracing::debug!("{name} is set by {origin}"),
            false => tracing::info!("{name} is set by {origin}"),
        }
    }
    Ok(log)
}

fn plan(job: &Job, topology: Option<&Setting>) -> Result<Result<Plan, Failure>> {
    let Some(setting) = topology else {
        return Ok(job.plan());
    };
    let shape = setting.path()?;
    let hardware = prun::binding::Hardware::load(&shape.to_string_lossy());
    let inventory = hardware.and_then(|hardware| hardware.inventory());
    Ok(job.plan_on(&inventory.map_err(Error::usage)?))
}
