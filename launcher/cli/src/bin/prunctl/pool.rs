//! `prunctl pool start`, `status` and `stop`.

use std::ffi::OsString;

use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};
use prun::Failure;
use prun::binding::text::counted;
use prun::pool::{Pool, PoolJob, PoolStatus};
use prun_cli::pool::Wanted;
use serde_json::{Value, json};

use crate::columns::lined_up;
use crate::{Refusal, options, print, say};

/// The options of prun that describe a pool.
const START_OPTIONS: [&str; 13] = [
    "host",
    "hosts",
    "hostfile",
    "nolocal",
    "no-allocation",
    "launcher",
    "ssh",
    "ssh-args",
    "prefix",
    "concurrent-logins",
    "start-timeout",
    "liveness-timeout",
    "config",
];

/// The status for a pool that is not running, which is an answer and no failure.
const NOT_RUNNING: u8 = 1;

pub(crate) fn command() -> Command {
    let name = Arg::new("pool-name")
        .long("name")
        .alias("pool-name")
        .value_name("NAME")
        .value_parser(value_parser!(OsString))
        .help("The pool [default: this allocation's, or else `default`]");
    let all = Arg::new("all")
        .long("all")
        .action(ArgAction::SetTrue)
        .conflicts_with("pool-name")
        .help("All of this user's pools on this host");
    Command::new("pool")
        .about("Keep daemons on the hosts, so that `prun --pool` needs no login or srun")
        .subcommand_required(true)
        .arg_required_else_help(true)
        .subcommands([
            Command::new("start")
                .about("Start a pool on some hosts, on this one, or in this allocation")
                .arg(&name)
                .args(options::arguments(&START_OPTIONS)),
            Command::new("status")
                .about("Show a pool's hosts and jobs")
                .args([&name, &all]),
            Command::new("stop")
                .about("End a pool and its jobs")
                .args([name, all]),
        ])
}

pub(crate) fn run(matches: &ArgMatches) -> Result<(), Refusal> {
    let Some((verb, matches)) = matches.subcommand() else {
        return Ok(());
    };
    let words = options::words(matches, &[&START_OPTIONS[..], &["pool-name"]].concat());
    let wanted = prun_cli::pool::read(words).map_err(Refusal::usage)?;
    if verb == "start" {
        return start(matches, &wanted);
    }
    let pools = match matches.get_flag("all") {
        true => Pool::running(),
        false => vec![wanted.pool],
    };
    let entries = pools.iter().map(if verb == "stop" { stop } else { status });
    report(matches, entries.collect())
}

/// What is said of one pool.
struct Entry {
    text: String,
    value: Value,
    refusal: Option<Refusal>,
}

impl Entry {
    fn failed(pool: &Pool, state: &str, status: u8, failure: &Failure) -> Self {
        Self {
            text: String::new(),
            value: json!({"name": pool.name(), "state": state}),
            refusal: Some(Refusal::new(status, failure.to_string())),
        }
    }
}

fn report(matches: &ArgMatches, entries: Vec<Entry>) -> Result<(), Refusal> {
    let texts: Vec<_> = entries.iter().map(|entry| entry.text.as_str()).collect();
    let values: Vec<_> = entries.iter().map(|entry| &entry.value).collect();
    print(
        matches,
        &texts.join("\n"),
        json!({"schema": 1, "pools": values}),
    )?;
    let refusals = entries.into_iter().filter_map(|entry| entry.refusal);
    let join =
        |a: Refusal, b: Refusal| Refusal::new(a.status, format!("{}\nprunctl: {}", a.text, b.text));
    refusals.reduce(join).map_or(Ok(()), Err)
}

fn start(matches: &ArgMatches, wanted: &Wanted) -> Result<(), Refusal> {
    wanted.notes.iter().for_each(|note| say(note));
    let status = wanted.pool.start(&wanted.options)?;
    let slots: u64 = status.hosts.iter().map(|host| u64::from(host.slots)).sum();
    let (slots, hosts) = (
        counted(slots, "slot"),
        counted(status.hosts.len() as u64, "host"),
    );
    let entry = Entry {
        text: format!(
            "the pool {} is up, with {slots} on {hosts}\n",
            wanted.pool.name()
        ),
        value: to_json(&wanted.pool, &status),
        refusal: None,
    };
    report(matches, vec![entry])
}

fn status(pool: &Pool) -> Entry {
    match pool.status() {
        Ok(status) => Entry {
            text: to_text(pool, &status),
            value: to_json(pool, &status),
            refusal: None,
        },
        Err(failure) if Pool::running().contains(pool) => {
            Entry::failed(pool, "unusable", failure.status(), &failure)
        }
        Err(failure) => Entry::failed(pool, "absent", NOT_RUNNING, &failure),
    }
}

fn stop(pool: &Pool) -> Entry {
    let (state, what) = match pool.stop() {
        Ok(true) => ("stopped", "has stopped"),
        Ok(false) => ("absent", "was not running"),
        Err(failure) => return Entry::failed(pool, "unusable", failure.status(), &failure),
    };
    Entry {
        text: format!("the pool {} {what}\n", pool.name()),
        value: json!({"name": pool.name(), "state": state}),
        refusal: None,
    }
}

fn state_of(job: &PoolJob) -> &'static str {
    if job.shares.is_empty() {
        "waiting"
    } else {
        "running"
    }
}

fn to_json(pool: &Pool, status: &PoolStatus) -> Value {
    let hosts = status.hosts.iter().map(|host| {
        json!({
            "name": host.name, "slots": host.slots, "free_slots": host.free_slots,
            "cores": host.cores, "free_cores": host.free_cores,
            "gpus": host.gpus, "free_gpus": host.free_gpus,
            "silent": host.silent, "lost": host.lost,
        })
    });
    let jobs = status.jobs.iter().map(|job| {
        let shares = job.shares.iter();
        let shares = shares.map(|share| json!({"host": share.host, "slots": share.slots, "cpus": share.cpus.to_string(), "gpus": share.gpus}));
        json!({
            "id": job.id, "pid": job.pid, "state": state_of(job), "program": job.program,
            "ranks": job.ranks, "age_seconds": job.age.as_secs_f64(), "shares": shares.collect::<Value>(),
        })
    });
    json!({
        "name": pool.name(), "state": "running", "pid": status.pid, "age_seconds": status.age.as_secs_f64(),
        "jobs_ended": status.jobs_ended, "hosts": hosts.collect::<Value>(), "jobs": jobs.collect::<Value>(),
    })
}

fn to_text(pool: &Pool, status: &PoolStatus) -> String {
    let waiting = status
        .jobs
        .iter()
        .filter(|job| job.shares.is_empty())
        .count();
    let mut text = format!(
        "pool {}: {} running, {waiting} waiting, {} ended\n",
        pool.name(),
        counted((status.jobs.len() - waiting) as u64, "job"),
        status.jobs_ended
    );
    let hosts = status.hosts.iter().map(|host| {
        let lost = host
            .lost
            .as_ref()
            .map(|why| format!("lost: {}", why.replace('\n', "; ")));
        [
            host.name.clone(),
            format!("{}/{}", host.free_slots, host.slots),
            format!("{}/{}", host.free_cores, host.cores),
            format!("{}/{}", host.free_gpus, host.gpus),
            lost.unwrap_or(if host.silent { "silent" } else { "up" }.into()),
        ]
    });
    text += &table(
        ["HOST", "FREE SLOTS", "FREE CORES", "FREE GPUS", "STATE"],
        hosts,
    );
    let jobs = status.jobs.iter().map(|job| {
        let shares = job
            .shares
            .iter()
            .map(|share| format!("{}:{}", share.host, share.cpus));
        [
            job.id.to_string(),
            job.pid.to_string(),
            state_of(job).into(),
            format!("{} s", job.age.as_secs()),
            job.ranks.to_string(),
            job.program.escape_debug().to_string(),
            shares.collect::<Vec<_>>().join(" "),
        ]
    });
    if !status.jobs.is_empty() {
        text.push('\n');
        text += &table(
            ["JOB", "PID", "STATE", "FOR", "RANKS", "PROGRAM", "CPUS"],
            jobs,
        );
    }
    text
}

fn table<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    lined_up("", [header.map(String::from)].into_iter().chain(rows))
}
