//! Looks after prun's jobs, and lists and checks what prun finds.

mod columns;
mod doctor;
mod generate;
mod info;
mod jobs;
mod options;
mod pool;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Arg, ArgAction, ArgMatches, Command};

type Subcommand = (fn() -> Command, fn(&ArgMatches) -> Result<(), Refusal>);

const SUBCOMMANDS: &[Subcommand] = &[
    (jobs::ps_command, jobs::ps),
    (jobs::stacks_command, jobs::stacks),
    (jobs::signal_command, jobs::signal),
    (pool::command, pool::run),
    (doctor::command, doctor::run),
    (info_command, info),
    (generate::command, generate::run),
];

/// Why a subcommand fails: its exit status, and what to say, if anything.
struct Refusal {
    status: u8,
    text: String,
}

impl Refusal {
    fn new(status: u8, text: impl Into<String>) -> Self {
        Self {
            status,
            text: text.into(),
        }
    }

    /// A bad command line, file or setting.
    fn usage(text: impl Into<String>) -> Self {
        Self::new(2, text)
    }

    /// A failure of prun or of a host.
    fn own(text: impl Into<String>) -> Self {
        Self::new(125, text)
    }
}

impl From<prun::Failure> for Refusal {
    fn from(failure: prun::Failure) -> Self {
        Self::new(failure.status(), failure.to_string())
    }
}

/// With stderr gone there is nowhere to complain.
fn say(text: &str) {
    let _ = writeln!(io::stderr(), "prunctl: {text}");
}

fn command() -> Command {
    let json = Arg::new("json")
        .long("json")
        .global(true)
        .action(ArgAction::SetTrue)
        .help("Print JSON");
    Command::new("prunctl")
        .version(env!("CARGO_PKG_VERSION"))
        .about("Looks after prun's jobs, and lists and checks what prun finds")
        .subcommand_required(true)
        .arg_required_else_help(true)
        .arg(json)
        .subcommands(SUBCOMMANDS.iter().map(|(command, _)| command()))
}

/// Writes the text, or under `--json` the value. A reader that has left is no failure.
fn print(matches: &ArgMatches, text: &str, value: serde_json::Value) -> Result<(), Refusal> {
    let written = match matches.get_flag("json") {
        true => io::stdout().write_all(format!("{value}\n").as_bytes()),
        false => io::stdout().write_all(text.as_bytes()),
    };
    match written {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Refusal::own(format!("cannot write: {error}")))
        }
        _ => Ok(()),
    }
}

fn info_command() -> Command {
    Command::new("info")
        .about("List the lanes, devices, settings and algorithms that a rank would have here")
}

fn info(matches: &ArgMatches) -> Result<(), Refusal> {
    let refuse = |error: prun_transport::Error| Refusal::usage(error.to_string());
    let report = info::Report::gather().map_err(refuse)?;
    // The listing comes even after a bad setting, since it shows which settings there are.
    print(matches, &report.to_text(), report.to_json())?;
    report.lanes.map(drop).map_err(refuse)
}

fn main() -> ExitCode {
    let matches = command().get_matches();
    let chosen = SUBCOMMANDS
        .iter()
        .find_map(|(command, run)| matches.subcommand_matches(command().get_name()).map(run));
    let Some(Err(Refusal { status, text })) = chosen else {
        return ExitCode::SUCCESS;
    };
    if !text.is_empty() {
        say(&text);
    }
    status.into()
}
