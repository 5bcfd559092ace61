//! `prunctl pool start`, `status` and `stop`.

use std::ffi::OsString;

use clap::{Arg, ArgMatches, Command, value_parser};
use prun::Failure;
use prun::binding::text::counted;
use prun::pool::{Pool, PoolJob, PoolOptions, PoolStatus};
use serde_json::{Value, json};

use crate::columns::align_columns;
use crate::{Error, flag, print, say, shared_options};

/// The options of prun that describe a pool.
const START_OPTIONS: [&str; 15] = [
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
    "allow-unencrypted",
    "port-range",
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
    let all = flag("all", "All of this user's pools on this host").conflicts_with("pool-name");
    Command::new("pool")
        .about("Keep daemons on the hosts, so that `prun --pool` needs no login or srun")
        .subcommand_required(true)
        .arg_required_else_help(true)
        .subcommands([
            Command::new("start")
                .about("Start a pool on the given hosts, in this allocation, or on this host")
                .arg(&name)
                .args(shared_options::arguments(&START_OPTIONS)),
            Command::new("status")
                .about("Show a pool's hosts and jobs")
                .args([&name, &all]),
            Command::new("stop")
                .about("End a pool and its jobs")
                .args([name, all]),
        ])
}

pub(crate) fn run(matches: &ArgMatches) -> Result<(), Error> {
    let Some((verb, matches)) = matches.subcommand() else {
        return Ok(());
    };
    let words = shared_options::words(matches, &[&START_OPTIONS[..], &["pool-name"]].concat());
    let mut notes = Vec::new();
    let (pool, options) = prun_cli::read_pool(words, &mut notes)?;
    if verb == "start" {
        notes.iter().for_each(|note| say(note));
        return report(matches, vec![start(&pool, &options)?]);
    }
    let pools = match matches.get_flag("all") {
        true => Pool::running(),
        false => vec![pool],
    };
    let entries = pools.iter().map(if verb == "stop" { stop } else { status });
    report(matches, entries.collect())
}

/// One pool's part of the output.
struct Entry {
    text: String,
    value: Value,
    error: Option<Error>,
}

impl Entry {
    fn failed(pool: &Pool, state: &str, status: u8, failure: &Failure) -> Self {
        Self {
            text: String::new(),
            value: json!({"name": pool.name(), "state": state}),
            error: Some(Error::new(status, failure)),
        }
    }
}

fn report(matches: &ArgMatches, entries: Vec<Entry>) -> Result<(), Error> {
    let texts: Vec<_> = entries.iter().map(|entry| entry.text.as_str()).collect();
    let values: Vec<_> = entries.iter().map(|entry| &entry.value).collect();
    print(matches, &texts.join("\n"), json!({"pools": values}))?;
    let errors = entries.into_iter().filter_map(|entry| entry.error);
    let join =
        |a: Error, b: Error| Error::new(a.status, format!("{}\nprunctl: {}", a.report, b.report));
    errors.reduce(join).map_or(Ok(()), Err)
}

fn start(pool: &Pool, options: &PoolOptions) -> Result<Entry, Error> {
    let status = pool.start(options)?;
    let slots: u64 = status.hosts.iter().map(|host| u64::from(host.slots)).sum();
    let (slots, hosts) = (counted(slots, "slot"), counted(status.hosts.len(), "host"));
    Ok(Entry {
        text: format!("the pool {} is up, with {slots} on {hosts}\n", pool.name()),
        value: to_json(pool, &status),
        error: None,
    })
}

fn status(pool: &Pool) -> Entry {
    match pool.status() {
        Ok(status) => Entry {
            text: to_text(pool, &status),
            value: to_json(pool, &status),
            error: None,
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
        error: None,
    }
}

fn state_of(job: &PoolJob) -> &'static str {
    match job.shares.is_empty() {
        true => "waiting",
        false => "running",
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
        let shares = job.shares.iter().map(|share| {
            let cpus = share.cpus.to_string();
            json!({"host": share.host, "slots": share.slots, "cpus": cpus, "gpus": share.gpus})
        });
        json!({
            "id": job.id, "pid": job.pid, "state": state_of(job), "program": job.program,
            "ranks": job.ranks, "age_seconds": job.age.as_secs_f64(),
            "shares": shares.collect::<Value>(),
        })
    });
    json!({
        "name": pool.name(), "state": "running", "pid": status.pid,
        "age_seconds": status.age.as_secs_f64(), "jobs_ended": status.jobs_ended,
        "hosts": hosts.collect::<Value>(), "jobs": jobs.collect::<Value>(),
    })
}

fn to_text(pool: &Pool, status: &PoolStatus) -> String {
    let waiting = status.jobs.iter().filter(|job| job.shares.is_empty());
    let waiting = waiting.count();
    let mut text = format!(
        "pool {}: {} running, {waiting} waiting, {} ended\n",
        pool.name(),
        counted((status.jobs.len() - waiting) as u64, "job"),
        status.jobs_ended
    );
    let hosts = status.hosts.iter().map(|host| {
        let lost = (host.lost.as_ref()).map(|why| format!("lost: {}", why.replace('\n', "; ")));
        [
            host.name.clone(),
            format!("{}/{}", host.free_slots, host.slots),
            format!("{}/{}", host.free_cores, host.cores),
            format!("{}/{}", host.free_gpus, host.gpus),
            lost.unwrap_or(if host.silent { "silent" } else { "up" }.into()),
        ]
    });
    let header = ["HOST", "FREE SLOTS", "FREE CORES", "FREE GPUS", "STATE"];
    text += &table(header, hosts);
    let jobs = status.jobs.iter().map(|job| {
        let shares = (job.shares.iter()).map(|share| format!("{}:{}", share.host, share.cpus));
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
        let header = ["JOB", "PID", "STATE", "FOR", "RANKS", "PROGRAM", "CPUS"];
        text += &table(header, jobs);
    }
    text
}

fn table<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    align_columns("", [header.map(String::from)].into_iter().chain(rows))
}
