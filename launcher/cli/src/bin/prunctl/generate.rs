//! Man pages and shell completions, made from the commands' own definitions.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use clap::{Arg, ArgMatches, Command, ValueHint, value_parser};
use clap_complete::Shell;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, roman};
use serde_json::json;

use crate::{Error, man_text};

pub(crate) fn command() -> Command {
    let folder = Arg::new("DIR")
        .required(true)
        .value_parser(value_parser!(PathBuf))
        .value_hint(ValueHint::DirPath)
        .help("The directory to write them under, such as ~/.local/share");
    Command::new("generate")
        .about("Write the man pages, and the completions for bash, zsh and fish")
        .arg(folder)
}

pub(crate) fn run(matches: &ArgMatches) -> Result<(), Error> {
    let share: &PathBuf = matches.get_one("DIR").expect("clap requires it");
    let folder = share.display();
    [prun_cli::command(), crate::command()]
        .into_iter()
        .try_for_each(|command| describe(command.disable_help_subcommand(true), share))
        .map_err(|error| Error::own(format!("cannot write to {folder}: {error}")))?;
    crate::print(matches, "", json!({"folder": folder.to_string()}))
}

fn describe(mut command: Command, share: &Path) -> io::Result<()> {
    let name = command.get_name().to_owned();
    for (shell, path) in [
        (Shell::Bash, format!("bash-completion/completions/{name}")),
        (Shell::Zsh, format!("zsh/site-functions/_{name}")),
        (
            Shell::Fish,
            format!("fish/vendor_completions.d/{name}.fish"),
        ),
    ] {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut command, &name, &mut script);
        save(&share.join(path), &script)?;
    }
    write_pages(&command, &share.join("man/man1"))
}

fn save(path: &Path, contents: &[u8]) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::write(path, contents)
}

/// Writes a page for the command, and one for each of its subcommands.
fn write_pages(command: &Command, folder: &Path) -> io::Result<()> {
    let man = Man::new(command.clone().mut_args(reflow))
        .source(concat!("prun ", env!("CARGO_PKG_VERSION")))
        .manual("prun's manual");
    let mut page = Vec::new();
    man.render_title(&mut page)?;
    // Option names are neither hyphenated nor spread out.
    Roff::new()
        .control("nh", [])
        .control("ad", ["l"])
        .to_writer(&mut page)?;
    man.render_name_section(&mut page)?;
    // The library's own synopsis would list each of prun's many options.
    let usage = command.clone().render_usage().to_string();
    section(&mut page, "SYNOPSIS", usage.trim_start_matches("Usage: "))?;
    let text = man_text::of(command.get_name());
    if let Some(text) = &text {
        section(&mut page, "DESCRIPTION", text.description)?;
    } else if command.get_long_about().is_some() {
        man.render_description_section(&mut page)?;
    }
    man.render_options_section(&mut page)?;
    if command.has_subcommands() {
        man.render_subcommands_section(&mut page)?;
    }
    if let Some(text) = &text {
        examples(&mut page, text.examples)?;
    }
    if let Some(notes) = command.get_after_long_help().or(command.get_after_help()) {
        let notes = notes.to_string();
        let (notes, status) = notes.split_once("Exit status: ").unwrap_or((&notes, ""));
        for (heading, text) in [("EXIT STATUS", status), ("NOTES", notes.trim_end())] {
            if !text.is_empty() {
                section(&mut page, heading, text)?;
            }
        }
    }
    let others = match command.get_name() {
        "prun" => vec![bold("prunctl"), roman("(1).")],
        "prunctl" => vec![bold("prun"), roman("(1).")],
        _ => vec![bold("prun"), roman("(1), "), bold("prunctl"), roman("(1).")],
    };
    Roff::new()
        .control("SH", ["SEE ALSO"])
        .text(others)
        .text([roman(
            "The full manual and the examples are installed in share/doc/prun.",
        )])
        .to_writer(&mut page)?;
    save(&folder.join(man.get_filename()), &page)?;
    command
        .get_subcommands()
        .filter(|inner| !inner.is_hide_set())
        .try_for_each(|inner| write_pages(inner, folder))
}

/// Turns a help that was laid out for a terminal into paragraphs, which man fills by itself.
fn reflow(argument: Arg) -> Arg {
    let Some(help) = argument.get_long_help().map(ToString::to_string) else {
        return argument;
    };
    let lines: Vec<_> = help.split("\n ").map(str::trim_start).collect();
    argument.long_help(lines.join(" ").replace('\n', "\n\n"))
}

fn section(page: &mut dyn Write, heading: &str, text: &str) -> io::Result<()> {
    let mut roff = Roff::new();
    roff.control("SH", [heading]);
    for line in text.lines().map(str::trim) {
        match line {
            "" => roff.control("PP", []),
            _ => roff.text([roman(line)]),
        };
    }
    roff.to_writer(page)
}

fn examples(page: &mut dyn Write, examples: &[(&str, &str)]) -> io::Result<()> {
    let mut roff = Roff::new();
    roff.control("SH", ["EXAMPLES"]);
    for (explanation, command) in examples {
        roff.control("TP", [])
            .text([roman(*explanation)])
            .text([bold(*command)]);
    }
    roff.to_writer(page)
}
