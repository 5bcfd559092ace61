//! Runs many small jobs through a pool of its own: `pool HOSTS COUNT PROGRAM [ARGS]`.
//!
//! Each job has two ranks, which find their job's number in `TASK`.

use std::collections::VecDeque;
use std::error::Error;
use std::process::ExitCode;

use prun::pool::{Pool, PoolOptions};
use prun::{Job, Program};

/// The pool decides when a job runs. This only bounds our threads and descriptors.
const IN_FLIGHT: usize = 64;

fn main() -> Result<ExitCode, Box<dyn Error>> {
    prun::run_agent_if_asked();
    let words: Vec<String> = std::env::args().skip(1).collect();
    let [hosts, count, program, args @ ..] = &words[..] else {
        return Err("usage: pool HOSTS COUNT PROGRAM [ARGS]".into());
    };
    let (mut options, count) = (PoolOptions::default(), count.parse()?);
    options.hosts = hosts.parse()?;

    let pool = Pool::named(&format!("example-{}", std::process::id()))?;
    pool.start(&options)?;
    let mut job = Job::of(Program::new(program).with_args(args), 2);
    job.pool = Some(pool.clone());
    let succeeded = run(job, count);
    // A pool outlives the process that started it.
    pool.stop()?;

    let succeeded = succeeded?;
    println!("{succeeded} of {count} tasks succeeded");
    Ok(u8::from(succeeded < count).into())
}

fn run(mut job: Job, count: usize) -> Result<usize, prun::Failure> {
    let (mut tasks, mut started, mut succeeded) = (0..count, VecDeque::new(), 0);
    loop {
        for task in tasks.by_ref().take(IN_FLIGHT - started.len()) {
            job.environment.set = vec![("TASK".into(), task.to_string().into())];
            started.push_back((task, job.start()?));
        }
        let Some((task, running)) = started.pop_front() else {
            return Ok(succeeded);
        };
        match running.wait().status() {
            0 => succeeded += 1,
            status => println!("task {task}: status {status}"),
        }
    }
}
