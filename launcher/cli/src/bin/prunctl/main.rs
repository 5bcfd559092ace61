//! Lists and checks what prun finds on this host.

mod info;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Arg, ArgAction, Command};

fn command() -> Command {
    let json = Arg::new("json")
        .long("json")
        .global(true)
        .action(ArgAction::SetTrue)
        .help("Print JSON");
    Command::new("prunctl")
        .version(env!("CARGO_PKG_VERSION"))
        .about("Lists and checks what prun finds on this host")
        .subcommand_required(true)
        .arg_required_else_help(true)
        .arg(json)
        .subcommand(
            Command::new("info").about(
                "List the lanes, devices, settings and algorithms that a rank would have here",
            ),
        )
}

fn main() -> ExitCode {
    let matches = command().get_matches();
    let report = match info::Report::gather() {
        Ok(report) => report,
        Err(error) => {
            eprintln!("prunctl: {error}");
            return ExitCode::from(2);
        }
    };
    let text = if matches.get_flag("json") {
        format!("{}\n", report.to_json())
    } else {
        report.to_text()
    };
    if let Err(error) = io::stdout().write_all(text.as_bytes())
        && error.kind() != io::ErrorKind::BrokenPipe
    {
        eprintln!("prunctl: cannot write: {error}");
        return ExitCode::from(125);
    }
    // The listing comes first even so, since it shows which settings there are.
    let Err(error) = report.lanes else {
        return ExitCode::SUCCESS;
    };
    eprintln!("prunctl: {error}");
    ExitCode::from(2)
}
