//! A small workflow engine: `workflow RANKS VALUES PROGRAM [ARGUMENTS]` runs a job for each of the
//! comma-separated values, side by side. Each job's rank 0 reads its value on standard input.
//!
//!     cargo run -p prun-launcher --example workflow -- 2 1,2,3 sed 's/^/got /'

use std::error::Error;
use std::io::Write;
use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use prun::{Event, Failure, Job, NoEvent, Outcome, Program};

/// A job that is silent for this long is taken to hang.
const SILENCE: Duration = Duration::from_secs(60);

fn run(job: &Job, value: &str) -> Result<Outcome, Failure> {
    let (mut running, mut input) = job.start_with_input()?;
    // A long input could wait for ranks that wait for us to take their output.
    let line = format!("{value}\n");
    thread::spawn(move || input.write_all(line.as_bytes()));
    loop {
        match running.next_event_within(SILENCE) {
            Ok(Event::Output { rank, bytes, .. }) => {
                for line in String::from_utf8_lossy(&bytes).lines() {
                    println!("{value}, rank {rank}: {line}");
                }
            }
            Ok(_) => {}
            Err(NoEvent::Yet) => running.control().stop(libc::SIGTERM),
            Err(NoEvent::Ended) => return Ok(running.wait()),
        }
    }
}

fn report(value: &str, outcome: Outcome) -> Result<(), Failure> {
    for rank in &outcome.ranks {
        if let Some(exit) = rank.exit {
            println!("{value}: rank {} {exit}", rank.id);
        }
    }
    outcome.failure.map_or(Ok(()), Err)
}

fn main() -> Result<ExitCode, Box<dyn Error>> {
    // With this, the program is its own agent and needs no prun binary.
    prun::run_agent_if_asked();
    let arguments: Vec<String> = std::env::args().collect();
    let [_, ranks, values, program, rest @ ..] = &arguments[..] else {
        return Err("usage: workflow RANKS VALUES PROGRAM [ARGUMENTS]".into());
    };
    let mut job = Job::of(Program::new(program).with_args(rest), ranks.parse()?);
    // Jobs side by side would otherwise be bound to the same cores.
    job.placement.bind_to = Some("none".parse()?);
    let plan = job.plan()?;
    println!("each job has {} ranks", plan.placement().ranks.len());

    let task = |value| match run(&job, value).and_then(|outcome| report(value, outcome)) {
        Ok(()) => 0,
        Err(failure) => {
            eprintln!("{value}: {failure}");
            failure.status()
        }
    };
    let worst = thread::scope(|scope| {
        let start = |value| scope.spawn(move || task(value));
        let tasks: Vec<_> = values.split(',').map(start).collect();
        let statuses = tasks.into_iter().map(|task| task.join().unwrap_or(125));
        statuses.max()
    });
    Ok(worst.unwrap_or(0).into())
}
