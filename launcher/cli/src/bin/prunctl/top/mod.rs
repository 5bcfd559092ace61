//! `prunctl top`: each rank's use of CPU and memory, with the odd ranks first.

mod live;
mod screen;
mod table;

use std::io::{self, IsTerminal};
use std::time::Duration;

use clap::{Arg, ArgMatches, Command};
use prun::inspect::{Activity, Inspector, Snapshot, Spread, Summary};
use prun_cli::terminal;
use serde_json::{Value, json};

use self::table::Order;
use crate::jobs::{self, ONE_JOB};
use crate::{Error, flag, print};

const DEFAULT_INTERVAL: Duration = Duration::from_secs(1);
/// The default interval grows by a second for this many ranks, which bounds the launcher's work.
const RANKS_PER_SECOND: u32 = 10_000;
/// The kernel counts CPU time in hundredths of a second.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);

pub(crate) fn command() -> Command {
    let option = |name, value, help| Arg::new(name).long(name).value_name(value).help(help);
    Command::new("top")
        .about("Watch each rank's CPU, memory, state and binding, with the odd ranks first")
        .arg(jobs::job_argument(ONE_JOB))
        .arg(flag(
            "once",
            "Print one table and exit, as it does when the output is not a terminal",
        ))
        .arg(
            option("interval", "TIME", "The time over which CPU use is measured [default: 1 second, and 1 more per 10,000 ranks]")
                .value_parser(interval),
        )
        .arg(
            option("sort", "ORDER", "Which ranks come first")
                .value_parser(Order::ALL.map(Order::name))
                .default_value(Order::Odd.name()),
        )
        .arg(
            option("rows", "N", "List only the first N ranks")
                .value_parser(clap::value_parser!(usize)),
        )
}

fn interval(text: &str) -> Result<Duration, Error> {
    let interval = prun::options::Value::new(text).duration();
    Some(interval.map_err(Error::usage)?)
        .filter(|&interval| interval >= SHORTEST_INTERVAL)
        .ok_or_else(|| Error::usage("expected at least 0.1 seconds"))
}

/// One look at a job.
struct Sample {
    summary: Summary,
    activity: Activity,
}

/// Looks at a job again and again, and compares each snapshot with the one before.
struct Sampler {
    job: Inspector,
    /// The interval that the user has chosen.
    interval: Option<Duration>,
    last: Snapshot,
}

impl Sampler {
    fn sample(&mut self) -> io::Result<Sample> {
        let (summary, snapshot) = (self.job.summary()?, self.job.snapshot()?);
        let activity = Activity::between(&self.last, &snapshot);
        self.last = snapshot;
        Ok(Sample { summary, activity })
    }

    fn pause(&self) {
        let extra = DEFAULT_INTERVAL * self.last.ranks.len() as u32 / RANKS_PER_SECOND;
        std::thread::sleep(self.interval.unwrap_or(DEFAULT_INTERVAL + extra));
    }
}

pub(crate) fn run(matches: &ArgMatches) -> Result<(), Error> {
    let job = jobs::single_job(matches)?;
    let sort = matches.get_one::<String>("sort");
    let mut orders = Order::ALL.into_iter();
    let order = orders.find(|it| sort.is_some_and(|name| name == it.name()));
    let order = order.unwrap_or(Order::Odd);
    let rows = matches.get_one("rows").copied().unwrap_or(usize::MAX);
    let mut sampler = Sampler {
        job: job.clone(),
        interval: matches.get_one("interval").copied(),
        last: Snapshot::default(),
    };
    let (is_json, is_once) = (matches.get_flag("json"), matches.get_flag("once"));
    if !is_json && !is_once && terminal::is_capable(&io::stdout()) && io::stdin().is_terminal() {
        return live::run(sampler, order, rows);
    }

    let mut measure = || {
        sampler.last = job.snapshot()?;
        sampler.pause();
        sampler.sample()
    };
    let mut sample = measure().map_err(|error| jobs::query_error(&job, &error))?;
    order.apply(&mut sample.activity.ranks);
    // Each form takes a while for a large job, so only the wanted one is made.
    match is_json {
        true => print(matches, "", describe(job.id(), &sample, rows)),
        false => {
            let text = table::overview(job.id(), &sample) + &table::rows(&sample, 0, rows);
            print(matches, &text, json!({}))
        }
    }
}

fn describe(id: &str, sample: &Sample, rows: usize) -> Value {
    let Sample { summary, activity } = sample;
    let spread = |it: Spread| json!({"least": it.least, "median": it.median, "most": it.most});
    let mut job = jobs::describe_job(id, summary, None);
    job["cpu_percent"] = activity.cpu_percent.map(spread).into();
    job["memory_bytes"] = activity.memory.map(spread).into();
    let ranks = activity.ranks.iter().take(rows).map(|it| {
        let mut rank = jobs::describe_rank(&it.rank);
        rank["cpu_percent"] = it.cpu_percent.into();
        rank["odd"] = it.oddities.iter().map(ToString::to_string).collect();
        rank
    });
    job["ranks"] = ranks.collect();
    job
}
