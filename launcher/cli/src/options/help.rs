//! The help and version texts.

use super::{Id, SETTINGS, Setting, Takes, foreign};
use clap::{Arg, ArgAction, Command};

const USAGE: &str = "prun [OPTIONS] PROGRAM [ARGS] [: [OPTIONS] PROGRAM [ARGS]]...";

fn options() -> Command {
    let program = Arg::new("PROGRAM")
        .num_args(1..)
        .trailing_var_arg(true)
        .hide(true);
    Command::new("prun")
        .about("Starts a parallel job: on this host, or on many over ssh")
        .override_usage(USAGE)
        .disable_help_flag(true)
        .args(SETTINGS.iter().map(argument))
        .arg(program.value_hint(clap::ValueHint::CommandWithArguments))
}

fn argument(row: &Setting) -> Arg {
    let letter = |name: &str| name.chars().next().filter(|_| name.len() == 1);
    let mut letters = row.names().filter_map(letter);
    let mut long = row.names().filter(|name| name.len() > 1);
    let mut argument = Arg::new(row.name).help(row.help).help_heading(row.heading);
    argument = argument.short(letters.next()).short_aliases(letters);
    if let Some(name) = long.next() {
        argument = argument.long(name).aliases(long);
    }
    match row.takes {
        Takes::Nothing if row.repeats => argument.action(ArgAction::Count),
        Takes::Nothing => argument.action(ArgAction::SetTrue),
        Takes::Value(name) => argument.action(ArgAction::Append).value_name(name),
        Takes::Optional(name) => argument
            .value_name(name)
            .num_args(0..=1)
            .require_equals(true),
        Takes::Pair => argument
            .action(ArgAction::Append)
            .value_names(["NAME", "VALUE"]),
    }
}

/// The common options, on one screen.
pub(crate) fn short() -> String {
    let common = SETTINGS
        .iter()
        .filter(|row| row.common)
        .map(|row| argument(row).help_heading(None));
    let whole = options();
    let mut command = Command::new("prun").disable_help_flag(true).args(common);
    command = command
        .override_usage(USAGE)
        .about(whole.get_about().cloned().unwrap_or_default());
    command
        .help_template("{about}\nUsage: {usage}\n\n{options}")
        .render_help()
        .to_string()
}

/// prun's options as clap describes them, for man pages and shell completions.
pub fn command() -> Command {
    with_details(Arg::long_help).after_long_help(footer())
}

/// Every option, with its other names and variables.
pub(crate) fn full() -> String {
    with_details(Arg::help)
        .next_line_help(true)
        .after_help(footer())
        .render_help()
        .to_string()
}

fn with_details(set: fn(Arg, String) -> Arg) -> Command {
    options().mut_args(
        |argument| match SETTINGS.iter().find(|row| argument.get_id() == row.name) {
            Some(row) => set(argument, details(row)),
            None => argument,
        },
    )
}

fn footer() -> String {
    let is_taken = |rewrite: &foreign::Rewrite| {
        !matches!(
            rewrite,
            foreign::Rewrite::Refused(_) | foreign::Rewrite::Noted(..)
        )
    };
    let others = foreign::OPTIONS
        .iter()
        .filter(|(_, rewrite)| is_taken(rewrite));
    let others: Vec<_> = others
        .flat_map(|(names, _)| names.iter().map(|name| format!("-{name}")))
        .collect();
    let lines: Vec<_> = others
        .chunks(6)
        .map(|names| format!("  {}", names.join(" ")))
        .collect();
    format!(
        "Other launchers' options that are taken too:\n{}\n\n\
         Every option takes one dash or two, and =VALUE. An option with a PRUN_ variable is also\n\
         a key of ~/.config/prun/config.toml and /etc/prun/config.toml, and if it takes no value,\n\
         --no-NAME switches it off.\n\n\
         Exit status: 0; the first failing rank's code, or 128 + signal; 2 bad command line, file\n\
         or placement; 124 timeout; 125 failure of prun or a host; 126 and 127 as in a shell.",
        lines.join("\n")
    )
}

fn details(row: &Setting) -> String {
    let shown = row.names().find(|name| name.len() == 1);
    let aliases = row
        .aliases
        .iter()
        .filter(|&&name| Some(name) != shown)
        .map(|name| format!("-{name}"));
    let variables = row.stored.then(|| row.variable()).into_iter();
    let variables = variables.chain(row.variables.iter().map(|name| name.to_string()));
    let keys = row.mca.iter().map(|key| format!("--mca {key}"));
    let mut text = row.help.to_owned();
    let mut column = usize::MAX / 2;
    for (index, name) in aliases.chain(variables).chain(keys).enumerate() {
        let separator = match index {
            0 => "\nAlso: ",
            _ if column + name.len() > 62 => ",\n      ",
            _ => ", ",
        };
        column = name.len() + if separator == ", " { column + 2 } else { 0 };
        text = format!("{text}{separator}{name}");
    }
    text
}

/// Under Open MPI's names, tools look in this text to learn which options they may send.
pub(crate) fn version(called: &str) -> String {
    let version = env!("CARGO_PKG_VERSION");
    let stem = called.split('.').next().unwrap_or(called);
    if ["mpirun", "mpiexec", "oshrun", "shmemrun", "orterun"].contains(&stem) {
        format!(
            "{called} (prun) {version}\n\
             prun accepts Open MPI options: those of mpirun (Open MPI) 4.1.4 and 5.0.11\n"
        )
    } else {
        format!("prun {version}\n")
    }
}

/// The text that an option asks for in place of a job.
pub(crate) fn text(id: Id, called: &str) -> Option<String> {
    match id {
        Id::Help => Some(short()),
        Id::HelpAll => Some(full()),
        Id::Version => Some(version(called)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_short_help_fits_one_screen() {
        let help = short();
        assert!(
            help.lines().count() < 24 && help.lines().all(|line| line.len() <= 80),
            "{help}"
        );
    }

    #[test]
    fn the_full_help_has_every_name() {
        command().debug_assert();
        let help = full();
        assert!(help.lines().all(|line| line.len() <= 100), "{help}");
        for name in SETTINGS.iter().flat_map(Setting::names) {
            assert!(help.contains(&format!("-{name}")), "{name}");
        }
    }
}
