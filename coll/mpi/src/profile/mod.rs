//! `--mpi-profile`: how long each rank spends in MPI, and which ranks the others wait for.
//!
//! Every call still goes to the MPI as it came. The ranks talk only at the end of `MPI_Init` and at
//! the start of `MPI_Finalize`, where rank 0 collects their records and writes the summary.

mod summary;
mod threads;
pub(crate) mod timer;

use std::ffi::c_int;
use std::io;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use prun_transport::settings::parse_bool;

use crate::agreement::complain_of_absence;
use crate::host::{Handle, Host, SUCCESS, checked};
use crate::say;
use summary::Record;
use threads::Sampler;
use timer::Tally;

/// Set by the launcher.
const VARIABLE: &str = "PRUN_MPI_PROFILE";

struct Profile {
    began: Instant,
    sampler: Sampler,
}

static RUNNING: Mutex<Option<Profile>> = Mutex::new(None);

pub(crate) fn is_wanted() -> bool {
    std::env::var(VARIABLE).is_ok_and(|text| parse_bool(text.trim()) == Ok(true))
}

/// Starts the clocks, at the same moment on all ranks.
pub(crate) fn start(host: &Host) -> io::Result<()> {
    // SAFETY: a predefined communicator, and our key. `MPI_Finalize` deletes the attribute after the
    // program's own, whose callbacks may still communicate.
    checked(unsafe { (host.mpi.comm_set_attr)(host.comm_self, host.comm_key(finish)?, 0) })?;
    host.allreduce_watched(host.world, host.max, &[0], complain_of_absence)?;
    let (began, sampler) = (Instant::now(), Sampler::start()?);
    *RUNNING.lock().unwrap_or_else(PoisonError::into_inner) = Some(Profile { began, sampler });
    timer::switch(true);
    Ok(())
}

extern "C" fn finish(_: Handle, _: c_int, _: usize, _: usize) -> c_int {
    let profile = RUNNING
        .lock()
        .unwrap_or_else(PoisonError::into_inner)
        .take();
    if let (Some(profile), Some(host)) = (profile, Host::get())
        && let Err(error) = profile.report(host)
    {
        say(format_args!("--mpi-profile has no summary: {error}"));
    }
    SUCCESS
}

impl Profile {
    fn report(self, host: &Host) -> io::Result<()> {
        static FINALIZE: Tally = Tally::new("MPI_Finalize", false);
        let threads = self.sampler.stop();
        // Ranks that are done early wait here for the last, as they would in the MPI's own code.
        FINALIZE.time(|| host.allreduce(host.world, host.max, &[0]))?;
        timer::switch(false);
        let elapsed = self.began.elapsed();
        let record = Record {
            host: nix::unistd::gethostname()?.to_string_lossy().into_owned(),
            elapsed,
            in_mpi: timer::total().min(elapsed),
            calls: timer::longest(summary::CALLS_SHOWN),
            threads,
        };
        let own = postcard::to_stdvec(&record).map_err(io::Error::other)?;
        if let Some(all) = host.collect(host.world, own)? {
            let records = all.iter().map(|bytes| postcard::from_bytes(bytes));
            let records: Result<Vec<Record>, _> = records.collect();
            let text = summary::describe(&records.map_err(io::Error::other)?);
            say(format_args!("{text}"));
        }
        // MPICH 4.0 on TCP hangs if one rank finalizes while another still makes progress, which
        // the messages above make likely. So its ranks leave MPI together, and pause.
        if host.version().starts_with("MPICH Version: 4.0") {
            host.allreduce(host.world, host.max, &[0])?;
            std::thread::sleep(Duration::from_millis(200));
        }
        Ok(())
    }
}
