//! The help and version texts.

use super::{Id, OPTIONS, OptionSpec, other_launchers};
use crate::replaced_launcher::ReplacedLauncher;
use clap::{Arg, ArgAction, Command};
use other_launchers::Rewrite::{Ignored, Refused};
use prun::options::Syntax;

const USAGE: &str = "prun [OPTIONS] PROGRAM [ARGS] [: [OPTIONS] PROGRAM [ARGS]]...";

const SHORT_TEMPLATE: &str = "\
{about}
Usage: {usage}
  prun -n 4 ./app                    # 4 ranks on this host
  prun --hostfile hosts -N 8 ./app   # 8 ranks on each host, over ssh

{options}

In a Slurm job, `prun ./app` starts one rank per task. For PyTorch, add --torch.
`prunctl` inspects running jobs and checks hosts. `man prun` has more examples.";

fn base(options: impl Iterator<Item = Arg>) -> Command {
    Command::new("prun")
        .about("Start a parallel job on this host, over ssh or under Slurm, with any MPI")
        .override_usage(USAGE)
        .disable_help_flag(true)
        .args(options)
}

fn argument(row: &OptionSpec) -> Arg {
    let letter = |name: &str| name.chars().next().filter(|_| name.len() == 1);
    let mut letters = row.names().filter_map(letter);
    let mut long = row.names().filter(|name| name.len() > 1);
    let mut argument = Arg::new(row.name).help(row.help);
    argument = argument.short(letters.next()).short_aliases(letters);
    if let Some(name) = long.next() {
        argument = argument.long(name).aliases(long);
    }
    match row.syntax {
        _ if row.pair => (argument.action(ArgAction::Append)).value_names(["NAME", "VALUE"]),
        Syntax::Flag if row.repeats => argument.action(ArgAction::Count),
        Syntax::Flag => argument.action(ArgAction::SetTrue),
        Syntax::Required(name) => argument.action(ArgAction::Append).value_name(name),
        Syntax::Optional(name) => (argument.value_name(name).num_args(0..=1)).require_equals(true),
    }
}

/// Renders the common options, on one screen.
fn short() -> String {
    let common = OPTIONS.iter().filter(|row| row.common).map(argument);
    let mut command = base(common).help_template(SHORT_TEMPLATE);
    command.render_help().to_string()
}

/// Describes prun's options to clap, for man pages, shell completions and `prunctl`.
pub fn command() -> Command {
    with_details(Arg::long_help).after_long_help(footer())
}

/// Renders every option, with its other names and variables.
fn full() -> String {
    let command = with_details(Arg::help).next_line_help(true);
    command.after_help(footer()).render_help().to_string()
}

fn with_details(set: fn(Arg, String) -> Arg) -> Command {
    let option = |row| set(argument(row), details(row)).help_heading(row.group.heading());
    let program = Arg::new("PROGRAM").num_args(1..).trailing_var_arg(true);
    let program = program.value_hint(clap::ValueHint::CommandWithArguments);
    base(OPTIONS.iter().map(option)).arg(program.hide(true))
}

fn footer() -> String {
    let others: Vec<_> = (other_launchers::OPTIONS.iter())
        .filter(|(_, rewrite)| !matches!(rewrite, Refused(_) | Ignored(..)))
        .flat_map(|(names, _)| names.iter().map(|name| format!("-{name}")))
        .collect();
    let lines: Vec<_> = others
        .chunks(6)
        .map(|names| format!("  {}", names.join(" ")))
        .collect();
    format!(
        "prun also accepts these options of other launchers:\n{}\n\n\
         Every option can be written with one dash or two, and as --NAME=VALUE. An option that has a\n\
         PRUN_ variable can also be set in ~/.config/prun/config.toml or /etc/prun/config.toml.\n\
         If such an option takes no value, --no-NAME switches it off again.\n\n\
         Exit status: 0 if every rank succeeded; otherwise the first failed rank's exit code, or\n\
         128 + its signal; 2 for a bad command line, file or placement; 124 for a timeout; 125 if\n\
         prun or a host failed; 126 if the program cannot be executed; 127 if it was not found.",
        lines.join("\n")
    )
}

fn details(row: &OptionSpec) -> String {
    let shown = row.names().find(|name| name.len() == 1);
    let aliases = row.aliases.iter().filter(|&&name| Some(name) != shown);
    let aliases = aliases.map(|name| format!("-{name}"));
    let variables = (!row.line_only).then(|| row.variable()).into_iter();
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

/// Returns the text that an option asks for in place of a job.
pub(crate) fn text(id: Id, replaced: &ReplacedLauncher) -> Option<String> {
    match id {
        Id::Help => Some(short()),
        Id::HelpAll => Some(full()),
        Id::Version => Some(replaced.version()),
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
        for name in OPTIONS.iter().flat_map(OptionSpec::names) {
            assert!(help.contains(&format!("-{name}")), "{name}");
        }
    }
}
