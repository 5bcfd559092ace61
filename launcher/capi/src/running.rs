//! `prun_running_*` and `prun_input_*`: a job that has been started, and its input.

use std::ffi::{CString, c_char, c_int, c_void};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use prun::inspect::Inspector;
use prun::{Control, InputWriter, Job, NoEvent, RankId};

use crate::arguments::{Out, c_text, items, limit, non_null};
use crate::event::Event;
use crate::job::complete;
use crate::outcome::Outcome;
use crate::status::{ENDED, Failure, NOT_YET, Result, release, status};

/// The two handles beside the lock let one thread signal a job while another waits for it.
struct Running {
    job: Mutex<prun::Running>,
    control: Control,
    inspector: Inspector,
}

fn handle(running: Option<&Running>) -> Result<&Running> {
    non_null(running, "the running job")
}

fn locked(running: Option<&Running>) -> Result<MutexGuard<'_, prun::Running>> {
    let job = handle(running)?.job.lock();
    Ok(job.unwrap_or_else(PoisonError::into_inner))
}

fn signal_number(signal: c_int) -> Result {
    match (1..=libc::SIGRTMAX()).contains(&signal) {
        true => Ok(signal),
        false => Err(Failure::argument(format!("there is no signal {signal}"))),
    }
}

/// Turns the job's answer to a query into a status.
fn query_status(answer: io::Result<c_int>) -> Result {
    answer.or_else(|error| match error.kind() {
        ErrorKind::NotFound => Ok(ENDED),
        ErrorKind::WouldBlock => Ok(NOT_YET),
        ErrorKind::InvalidInput => Err(Failure::argument(error)),
        _ => Err(Failure::other(format!("cannot ask the job: {error}"))),
    })
}

#[unsafe(no_mangle)]
extern "C" fn prun_job_start(
    job: Option<&Job>,
    out: Out<*mut Running>,
    input: Out<*mut InputWriter>,
) -> c_int {
    status(|| {
        input.put(std::ptr::null_mut());
        out.prepare("the running job")?;
        let job = complete(job)?;
        let running = if input.is_wanted() {
            let (running, writer) = job.start_with_input()?;
            input.deliver(writer);
            running
        } else {
            job.start()?
        };
        Ok(out.deliver(Running {
            control: running.control(),
            inspector: running.inspector(),
            job: Mutex::new(running),
        }))
    })
}

#[unsafe(no_mangle)]
extern "C" fn prun_running_next(
    running: Option<&Running>,
    seconds: f64,
    out: Out<*mut Event>,
) -> c_int {
    status(|| {
        out.prepare("the event")?;
        let (limit, began) = (limit(seconds)?, Instant::now());
        let mut running = locked(running)?;
        loop {
            match running.next_event_within(limit.saturating_sub(began.elapsed())) {
                Ok(event) => match Event::new(event) {
                    Some(event) => return Ok(out.deliver(event)),
                    None => continue,
                },
                Err(NoEvent::Yet) => return Ok(NOT_YET),
                Err(NoEvent::Ended) => return Ok(ENDED),
            }
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn prun_running_descriptor(running: Option<&Running>) -> c_int {
    status(|| match locked(running)?.descriptor() {
        Ok(descriptor) => Ok(descriptor.as_raw_fd()),
        Err(error) => Err(Failure::other(format!("cannot make a descriptor: {error}"))),
    })
}

#[unsafe(no_mangle)]
extern "C" fn prun_running_wait(
    running: Option<&Running>,
    seconds: f64,
    out: Out<*mut Outcome>,
) -> c_int {
    status(|| {
        out.prepare("the outcome")?;
        Ok(match locked(running)?.wait_within(limit(seconds)?) {
            Some(outcome) => out.deliver(outcome.clone().into()),
            None => NOT_YET,
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn prun_running_signal(running: Option<&Running>, signal: c_int) -> c_int {
    status(|| {
        handle(running)?.control.signal(signal_number(signal)?);
        Ok(0)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn prun_running_signal_ranks(
    running: Option<&Running>,
    signal: c_int,
    job: c_int,
    ranks: *const c_int,
    count: usize,
) -> c_int {
    status(|| {
        // SAFETY: the header asks the caller for just such a list.
        let ranks = unsafe { items(ranks, count, "the list of ranks") }?;
        let id = |&rank: &c_int| match (job.try_into(), rank.try_into()) {
            (Ok(job), Ok(rank)) => Ok(RankId { job, rank }),
            _ => Err(Failure::argument(format!(
                "there is no rank {rank} of job {job}"
            ))),
        };
        let ranks = ranks.iter().map(id).collect::<Result<Vec<_>>>()?;
        let inspector = &handle(running)?.inspector;
        let signalled = inspector.signal(signal_number(signal)?, Some(&ranks));
        query_status(signalled.map(|_| 0))
    })
}

#[unsafe(no_mangle)]
extern "C" fn prun_running_stop(running: Option<&Running>, signal: c_int) -> c_int {
    status(|| {
        handle(running)?.control.stop(signal_number(signal)?);
        Ok(0)
    })
}

fn report(out: Out<*mut c_char>, make: impl FnOnce() -> Result<io::Result<String>>) -> c_int {
    status(|| {
        out.prepare("the report")?;
        query_status(make()?.map(|text| {
            out.put(c_text(text).into_raw());
            0
        }))
    })
}

#[unsafe(no_mangle)]
extern "C" fn prun_running_snapshot(running: Option<&Running>, out: Out<*mut c_char>) -> c_int {
    report(out, || {
        let snapshot = handle(running)?.inspector.snapshot();
        Ok(snapshot.map(|snapshot| snapshot.to_string()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn prun_running_stacks(
    running: Option<&Running>,
    full: c_int,
    out: Out<*mut c_char>,
) -> c_int {
    report(out, || {
        let stacks = handle(running)?.inspector.stacks(full != 0);
        Ok(stacks.map(|stacks| stacks.to_string()))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn prun_report_free(report: *mut c_char) {
    if !report.is_null() {
        // SAFETY: the header asks for what `report` gave, unchanged.
        drop(unsafe { CString::from_raw(report) });
    }
}

#[unsafe(no_mangle)]
extern "C" fn prun_running_free(running: Option<Box<Running>>) {
    release(running);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn prun_input_write(
    input: Option<&mut InputWriter>,
    bytes: *const c_void,
    size: usize,
    seconds: f64,
    written: Out<usize>,
) -> c_int {
    status(|| {
        written.put(0);
        let (input, limit, began) = (
            non_null(input, "the input")?,
            limit(seconds)?,
            Instant::now(),
        );
        // SAFETY: the header asks the caller for so many bytes.
        let mut rest = unsafe { items(bytes.cast::<u8>(), size, "the buffer") }?;
        while !rest.is_empty() {
            match input.write_within(rest, limit.saturating_sub(began.elapsed())) {
                Ok(count) => rest = &rest[count..],
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(NOT_YET),
                Err(error) if error.kind() == ErrorKind::BrokenPipe => return Ok(ENDED),
                Err(error) => return Err(Failure::other(format!("cannot write: {error}"))),
            }
            written.put(size - rest.len());
        }
        Ok(0)
    })
}

#[unsafe(no_mangle)]
extern "C" fn prun_input_descriptor(input: Option<&InputWriter>) -> c_int {
    status(|| Ok(non_null(input, "the input")?.as_fd().as_raw_fd()))
}

#[unsafe(no_mangle)]
extern "C" fn prun_input_close(input: Option<Box<InputWriter>>) {
    release(input);
}
