//! `prunctl`: inspects and signals running jobs, checks hosts, and manages pools.

mod columns;
mod doctor;
mod generate;
mod info;
mod jobs;
mod man_text;
mod pool;
mod python_frames;
mod shared_options;
mod speed;
mod top;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Arg, ArgAction, ArgMatches, Command};
use prun_cli::Error;

type Subcommand = (fn() -> Command, fn(&ArgMatches) -> Result<(), Error>);

const SUBCOMMANDS: &[Subcommand] = &[
    (jobs::ps_command, jobs::ps),
    (top::command, top::run),
    (jobs::stacks_command, jobs::stacks),
    (jobs::signal_command, jobs::signal),
    (pool::command, pool::run),
    (doctor::command, doctor::run),
    (info::command, info::run),
    (generate::command, generate::run),
];

fn flag(name: &'static str, help: &'static str) -> Arg {
    (Arg::new(name).long(name).help(help)).action(ArgAction::SetTrue)
}

fn say(text: &str) {
    // With stderr gone there is nowhere to complain.
    let _ = writeln!(io::stderr(), "prunctl: {text}");
}

fn command() -> Command {
    Command::new("prunctl")
        .version(env!("CARGO_PKG_VERSION"))
        .about("Inspect and signal running prun jobs, check hosts, and manage pools")
        .subcommand_required(true)
        .arg_required_else_help(true)
        .arg(flag("json", "Print JSON").global(true))
        .subcommands(SUBCOMMANDS.iter().map(|(command, _)| command()))
}

/// Writes the text, or under `--json` the value. A reader that has left is no failure.
fn print(matches: &ArgMatches, text: &str, mut value: serde_json::Value) -> Result<(), Error> {
    value["schema"] = 1.into();
    let written = match matches.get_flag("json") {
        true => io::stdout().write_all(format!("{value}\n").as_bytes()),
        false => io::stdout().write_all(text.as_bytes()),
    };
    match written {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Error::own(format!("cannot write: {error}")))
        }
        _ => Ok(()),
    }
}

fn main() -> ExitCode {
    if let [_, flag, thread] = &Vec::from_iter(std::env::args_os())[..]
        && flag == prun::inspect::PYTHON_FRAMES_FLAG
        && let Some(thread) = thread.to_str().and_then(|it| it.parse().ok())
    {
        return python_frames::run(thread);
    }
    let matches = command().get_matches();
    let selected = SUBCOMMANDS
        .iter()
        .find_map(|(command, run)| matches.subcommand_matches(command().get_name()).map(run));
    let Some(Err(Error { status, report })) = selected else {
        return ExitCode::SUCCESS;
    };
    if !report.is_empty() {
        say(&report);
    }
    status.into()
}
