//! `prun_job_*`: the description of a job.

use std::ffi::c_int;
use std::os::fd::{FromRawFd, OwnedFd};

use prun::binding::{self, Request};
use prun::options::OptionError;
use prun::{Job, Program};

use crate::arguments::{Out, Text, Texts, index, non_null};
use crate::status::{Failure, Result, release, status};

/// Checks that the job can be planned or started.
pub(crate) fn complete(job: Option<&Job>) -> Result<&Job> {
    let job = non_null(job, "the job")?;
    if job.programs.is_empty() {
        return Err(Failure::argument(
            "the job has no program; add one with prun_job_add_program",
        ));
    }
    Ok(job)
}

#[unsafe(no_mangle)]
extern "C" fn prun_job_create(out: Out<*mut Job>) -> c_int {
    status(|| {
        out.prepare("the job")?;
        let mut job = Job::new(Vec::new(), Request::default());
        job.agent = crate::agent_path::find();
        Ok(out.deliver(job))
    })
}

#[unsafe(no_mangle)]
extern "C" fn prun_job_add_program(job: Option<&mut Job>, ranks: c_int, mut argv: Texts) -> c_int {
    status(|| {
        let job = non_null(job, "the job")?;
        let program = Program::new(non_null(argv.next(), "the program's name")?).with_args(argv);
        let placed = match u32::try_from(ranks) {
            Ok(0) => binding::Program::default(),
            Ok(count) => binding::Program::with_count(count),
            Err(_) => return Err(Failure::argument(format!("the count of ranks is {ranks}"))),
        };
        job.programs.push(program);
        job.placement.programs.push(placed);
        Ok(job.programs.len() as c_int - 1)
    })
}

#[unsafe(no_mangle)]
extern "C" fn prun_job_set(job: Option<&mut Job>, name: Text, value: Text) -> c_int {
    status(|| set(non_null(job, "the job")?, None, name, value))
}

#[unsafe(no_mangle)]
extern "C" fn prun_job_set_for_program(
    job: Option<&mut Job>,
    program: c_int,
    name: Text,
    value: Text,
) -> c_int {
    status(|| {
        let job = non_null(job, "the job")?;
        let program = index(program, job.programs.len(), "program")?;
        set(job, Some(program), name, value)
    })
}

fn set(job: &mut Job, program: Option<usize>, name: Text, value: Text) -> Result {
    let name = non_null(name.get(), "the option's name")?.to_string_lossy();
    let value = non_null(value.get(), &format!("the value of {name}"))?;
    let result = match program {
        Some(program) => job.set_for_program(program, &name, value),
        None => job.set(&name, value),
    };
    let Err(error) = result else { return Ok(0) };
    let advice = match error {
        OptionError::ForJob(_) => ": use prun_job_set",
        OptionError::ForProgram(_) => ": use prun_job_set_for_program",
        OptionError::Unknown(_) => "; prun/launch.h lists them",
        _ => "",
    };
    Err(Failure::argument(format!("{error}{advice}")))
}

#[unsafe(no_mangle)]
extern "C" fn prun_job_set_input(job: Option<&mut Job>, descriptor: c_int) -> c_int {
    status(|| {
        let job = non_null(job, "the job")?;
        job.input.source = match descriptor {
            -1 => None,
            _ => Some(duplicate(descriptor)?.into()),
        };
        Ok(0)
    })
}

fn duplicate(descriptor: c_int) -> Result<OwnedFd> {
    // SAFETY: fcntl takes any number, and fails on one that is not open.
    let copy = unsafe { libc::fcntl(descriptor, libc::F_DUPFD_CLOEXEC, 3) };
    if copy < 0 {
        let error = std::io::Error::last_os_error();
        return Err(Failure::argument(format!(
            "cannot copy descriptor {descriptor}: {error}"
        )));
    }
    // SAFETY: the call above just made this descriptor, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(copy) })
}

#[unsafe(no_mangle)]
extern "C" fn prun_job_free(job: Option<Box<Job>>) {
    release(job);
}
