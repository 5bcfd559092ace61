//! `prunctl ps`, `stacks` and `signal`: the user's running jobs.

use clap::{Arg, ArgMatches, Command};
use prun::binding::text::counted;
use prun::inspect::{Frame, Inspector, RankView, Snapshot, StackGroup, Summary};
use prun::{Exit, RankId};
use serde_json::{Value, json};

use crate::{Error, flag, print, say};

pub(crate) fn job_argument(help: &'static str) -> Arg {
    Arg::new("job")
        .long("job")
        .short('j')
        .value_name("ID")
        .help(help)
}

pub(crate) const ONE_JOB: &str = "The job's id from `prunctl ps`; needed if you have several jobs";

pub(crate) fn ps_command() -> Command {
    Command::new("ps")
        .about("List your jobs that were started on this host or have ranks here, and what each rank is doing")
        .arg(job_argument("Only this job"))
        .arg(flag("brief", "Print one line per job, without its ranks"))
}

pub(crate) fn stacks_command() -> Command {
    Command::new("stacks")
        .about("Print the ranks' stack traces, grouping those that are the same")
        .arg(job_argument(ONE_JOB))
        .arg(flag(
            "full",
            "Show every thread, and the frames inside MPI too",
        ))
}

pub(crate) fn signal_command() -> Command {
    Command::new("signal")
        .about("Send a signal to a job's ranks")
        .arg(job_argument(ONE_JOB))
        .arg(
            Arg::new("SIGNAL")
                .required(true)
                .value_parser(signal_number)
                .help("A name or a number, such as USR1, SIGCONT or 15"),
        )
        .arg(
            Arg::new("RANKS")
                .value_parser(ranks)
                .help("Ranks such as 0,4-7, or 1:0-3 for the first spawned job [default: all]"),
        )
}

fn signal_number(text: &str) -> Result<i32, Error> {
    prun::options::Value::new(text)
        .signal()
        .map_err(Error::usage)
}

fn ranks(text: &str) -> Result<Vec<RankId>, Error> {
    const MAX_RANKS: u32 = prun::binding::limits::RANKS;
    let number = |text: &str| {
        text.trim()
            .parse::<u32>()
            .ok()
            .filter(|&rank| rank < MAX_RANKS)
    };
    let range = |item: &str| {
        let (job, range) = item.split_once(':').unwrap_or(("0", item));
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some((number(job)?, number(first)?..=number(last)?)).filter(|(_, it)| !it.is_empty())
    };
    let mut all = Vec::new();
    for item in text.split(',') {
        let (job, range) =
            range(item).ok_or_else(|| Error::usage("expected ranks such as 0,4-7"))?;
        all.extend(range.map(|rank| RankId { job, rank }));
        if all.len() > MAX_RANKS as usize {
            return Err(Error::usage(format!("a job has at most {MAX_RANKS} ranks")));
        }
    }
    Ok(all)
}

/// Returns the job that `--job` names, or else all of the user's jobs.
fn selected(matches: &ArgMatches) -> Result<Vec<Inspector>, Error> {
    let mut all = Inspector::reachable()
        .map_err(|error| Error::own(format!("cannot list the jobs: {error}")))?;
    let Some(id) = matches.get_one::<String>("job") else {
        return Ok(all);
    };
    // The id that a job has on its launching host names it on the others too.
    let is_exact = all.iter().any(|job| job.id() == id);
    all.retain(|job| job.id() == id || (!is_exact && job.id().split('@').next() == Some(id)));
    match all.is_empty() {
        false => Ok(all),
        true => Err(Error::usage(format!(
            "you have no job {id} on this host; `prunctl ps` lists them"
        ))),
    }
}

pub(crate) fn single_job(matches: &ArgMatches) -> Result<Inspector, Error> {
    let all = selected(matches)?;
    let started_here = Vec::from_iter(all.iter().filter(|job| job.started_on().is_none()));
    // A batch script means its own job, though another may have ranks on its node.
    match (&all[..], &started_here[..]) {
        ([job], _) | (_, &[job]) => Ok(job.clone()),
        ([], _) => Err(Error::usage(NO_JOBS)),
        (several, _) => {
            let ids: Vec<_> = several.iter().map(Inspector::id).collect();
            let message = format!("choose a job with --job: {}", ids.join(", "));
            Err(Error::usage(message))
        }
    }
}

const NO_JOBS: &str =
    "you have no job on this host; run prunctl where prun or one of its ranks runs";

pub(crate) fn query_error(job: &Inspector, error: &std::io::Error) -> Error {
    let text = format!("job {}: {error}", job.id());
    match error.kind() {
        std::io::ErrorKind::InvalidInput => Error::usage(text),
        _ => Error::own(text),
    }
}

pub(crate) fn ps(matches: &ArgMatches) -> Result<(), Error> {
    let brief = matches.get_flag("brief");
    let query = |job: &Inspector| -> std::io::Result<_> {
        let summary = job.summary()?;
        Ok((summary, (!brief).then(|| job.snapshot()).transpose()?))
    };
    let (mut texts, mut jobs) = (Vec::new(), Vec::new());
    for job in selected(matches)? {
        let id = job.id();
        match query(&job) {
            Ok((summary, snapshot)) => {
                let table = snapshot.as_ref().map_or(String::new(), ToString::to_string);
                texts.push(format!("job {id}: {}\n{table}", summary_line(&summary)));
                jobs.push(describe_job(id, &summary, snapshot.as_ref()));
            }
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
            Err(error) => {
                texts.push(format!("job {id}: {error}\n"));
                jobs.push(json!({"id": id, "error": error.to_string()}));
            }
        }
    }
    if jobs.is_empty() && !matches.get_flag("json") {
        say(NO_JOBS);
    }
    let text = texts.join(if brief { "" } else { "\n" });
    print(matches, &text, json!({"jobs": jobs}))
}

pub(crate) fn summary_line(summary: &Summary) -> String {
    let commands = Vec::from_iter(summary.commands.iter().map(|words| words.join(" ")));
    let command = commands.join(" : ").replace(char::is_control, " ");
    let (stage, age) = (stage(summary), summary.age.as_secs());
    let ranks = counted(summary.ranks, "rank");
    let hosts = counted(summary.hosts, "host");
    format!("{stage}, {ranks} on {hosts}, {age} s old: {command:.200}")
}

fn stage(summary: &Summary) -> &'static str {
    match summary {
        Summary { ending: true, .. } => "ending",
        Summary { ranks: 0, .. } => "starting",
        _ => "running",
    }
}

pub(crate) fn describe_job(id: &str, summary: &Summary, snapshot: Option<&Snapshot>) -> Value {
    let mut job = json!({
        "id": id,
        "state": stage(summary),
        "commands": summary.commands,
        "hosts": summary.hosts,
        "size": summary.ranks,
        "age_seconds": summary.age.as_secs_f64(),
    });
    if let Some(snapshot) = snapshot {
        job["ranks"] = snapshot.ranks.iter().map(describe_rank).collect();
        job["missing_from_fence"] = describe_ids(&snapshot.missing_from_fence());
    }
    job
}

fn describe_ids(ranks: &[RankId]) -> Value {
    let describe = |id: &RankId| json!({"job": id.job, "rank": id.rank});
    ranks.iter().map(describe).collect()
}

pub(crate) fn describe_rank(rank: &RankView) -> Value {
    let process = rank.process.as_ref();
    json!({
        "job": rank.id.job,
        "rank": rank.id.rank,
        "host": rank.host,
        "state": rank.state_name(),
        "status": rank.exit.map(Exit::status),
        "pid": process.map(|it| it.pid),
        "cpus": process.map(|it| &it.cpus),
        "joined": process.map(|it| it.joined),
        "in_fence": process.map(|it| it.in_fence),
        "cpu_seconds": process.map(|it| it.cpu_time.as_secs_f64()),
        "memory_bytes": process.map(|it| it.memory),
        "threads": process.map(|it| it.threads),
    })
}

pub(crate) fn stacks(matches: &ArgMatches) -> Result<(), Error> {
    let job = single_job(matches)?;
    let stacks = job.stacks(matches.get_flag("full"));
    let stacks = stacks.map_err(|error| query_error(&job, &error))?;
    if stacks.snapshot.ranks.is_empty() {
        let message = format!("job {}: its ranks have not started", job.id());
        return Err(Error::own(message));
    }
    let groups: Value = stacks.groups.iter().map(describe_group).collect();
    let ranks: Value = stacks.snapshot.ranks.iter().map(describe_rank).collect();
    let value = json!({"id": job.id(), "groups": groups, "ranks": ranks});
    print(matches, &stacks.to_string(), value)
}

fn describe_group(group: &StackGroup) -> Value {
    let thread = |frames: &Vec<Frame>| {
        frames
            .iter()
            .map(prun_cli::describe_frame)
            .collect::<Value>()
    };
    json!({
        "ranks": describe_ids(&group.ranks),
        "threads": group.threads.iter().flatten().map(thread).collect::<Value>(),
        "error": group.threads.as_ref().err(),
        "note": group.note,
    })
}

pub(crate) fn signal(matches: &ArgMatches) -> Result<(), Error> {
    let job = single_job(matches)?;
    let signal = matches.get_one("SIGNAL").copied().unwrap_or_default();
    let ranks = matches.get_one::<Vec<RankId>>("RANKS").map(Vec::as_slice);
    let reached = (job.signal(signal, ranks)).map_err(|error| query_error(&job, &error))?;
    let value = json!({"id": job.id(), "signalled": describe_ids(&reached)});
    print(matches, "", value)?;
    let missed = (ranks.into_iter().flatten()).find(|id| reached.binary_search(id).is_err());
    let what = match missed {
        Some(rank) => format!("rank {rank} has ended, or its host did not answer"),
        None if reached.is_empty() => "no rank is running".into(),
        None => return Ok(()),
    };
    Err(Error::new(1, format!("job {}: {what}", job.id())))
}
