//! `prunctl doctor`: what would make jobs fail on some hosts, and how to repair it.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fmt::Write;
use std::time::{Duration, Instant};

use clap::{Arg, ArgMatches, Command, ValueHint, value_parser};
use prun::binding::text::counted;
use prun::doctor::{self, Finding, Level};
use serde_json::{Value, json};

use crate::speed::{self, Speed};
use crate::{Error, flag, print, say, shared_options};

/// The options of prun that say which hosts a job has, how they are reached and what they have.
const OPTIONS: &[&str] = &[
    "host",
    "hosts",
    "hostfile",
    "nolocal",
    "no-allocation",
    "x",
    "path",
    "iface",
    "launcher",
    "ssh",
    "ssh-args",
    "fanout",
    "no-tree",
    "concurrent-logins",
    "prefix",
    "allow-unencrypted",
    "port-range",
    "start-timeout",
    "config",
];
/// The text names at most this many hosts of a finding, and the JSON names them all.
const MAX_NAMES: usize = 20;

pub(crate) fn command() -> Command {
    let program = Arg::new("PROGRAM")
        .value_parser(value_parser!(OsString))
        .value_hint(ValueHint::CommandName)
        .help("Also check which MPI this program loads on each host, without running it");
    let seconds = Arg::new("seconds")
        .long("seconds")
        .value_name("N")
        .value_parser(value_parser!(u16).range(1..))
        .requires("speed")
        .help(format!(
            "About how long --speed may take [default: {}]",
            speed::SECONDS
        ));
    Command::new("doctor")
        .about("Check that hosts are ready to run jobs, and say how to fix what is wrong")
        .after_help("Exit status: 1 if a problem was found. Warnings alone give 0.")
        .arg(program)
        .arg(flag(
            "speed",
            "Also verify and time the transport and the collectives, on all cores",
        ))
        .arg(seconds)
        .args(shared_options::arguments(OPTIONS))
}

pub(crate) fn run(matches: &ArgMatches) -> Result<(), Error> {
    let began = Instant::now();
    let words = shared_options::words(matches, OPTIONS);
    let mut notes = Vec::new();
    let mut job = prun_cli::read_job(words.clone(), &mut notes)?;
    match matches.get_one::<OsString>("PROGRAM") {
        Some(program) => job.programs[0].path = program.into(),
        None => job.programs.clear(),
    }
    notes.iter().for_each(|note| say(note));
    let findings = doctor::examine(&job)?;
    let seconds = matches
        .get_one("seconds")
        .copied()
        .unwrap_or(speed::SECONDS);
    let measure = || Speed::measure(&words, began, Duration::from_secs(seconds.into()));
    let speed = matches.get_flag("speed").then(measure);
    let problems = count(&findings, Level::Problem) + speed.as_ref().map_or(0, Speed::problems);
    let mut json = to_json(&findings, problems);
    if let Some(speed) = &speed {
        json["speed"] = speed.to_json();
    }
    let tables = speed.as_ref().map_or_else(String::new, Speed::to_text);
    print(matches, &(tables + &to_text(&findings, problems)), json)?;
    match problems {
        0 => Ok(()),
        _ => Err(Error::new(1, "")),
    }
}

fn count(findings: &[Finding], level: Level) -> usize {
    findings.iter().filter(|it| it.level == level).count()
}

fn to_json(findings: &[Finding], problems: usize) -> Value {
    let each = findings.iter().map(|finding| {
        json!({
            "check": finding.check,
            "level": finding.level.to_string(),
            "hosts": finding.hosts,
            "text": finding.text,
            "remedy": finding.remedy,
        })
    });
    json!({
        "problems": problems,
        "warnings": count(findings, Level::Warning),
        "findings": each.collect::<Vec<_>>(),
    })
}

fn names(hosts: &[String], all: &BTreeSet<&String>) -> String {
    let shown = hosts[..hosts.len().min(MAX_NAMES)].join(", ");
    match hosts.len().saturating_sub(MAX_NAMES) {
        _ if hosts.len() > 2 && hosts.iter().collect::<BTreeSet<_>>() == *all => {
            format!("all {} hosts", hosts.len())
        }
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

/// Problems come last, where they stay on the screen.
fn to_text(findings: &[Finding], problems: usize) -> String {
    let logins = findings.iter().filter(|finding| finding.check == "login");
    let all: BTreeSet<_> = logins.flat_map(|finding| &finding.hosts).collect();
    let mut ordered: Vec<_> = findings.iter().collect();
    ordered.sort_by_key(|finding| finding.level);
    let (mut text, indent) = (String::new(), format!("\n{:18}", ""));
    for finding in ordered {
        let Finding { level, check, .. } = finding;
        let hosts = names(&finding.hosts, &all);
        let what = finding.text.replace('\n', &indent);
        let _ = write!(text, "{level:8}{check:10}{hosts}: {what}");
        if let Some(remedy) = &finding.remedy {
            let _ = write!(text, "{indent}-> {remedy}");
        }
        text.push('\n');
    }
    let hosts = counted(all.len(), "host");
    let problems = counted(problems, "problem");
    let warnings = counted(count(findings, Level::Warning), "warning");
    text + &format!("{hosts}: {problems}, {warnings}\n")
}
