//! Handles the upcall for `PMIx_Job_control`, which signals ranks.

use super::completion::{ask_host, status_of};
use crate::context::Context;
use crate::pmix::ffi::{self, Info, InfoFn, Opaque, Proc, Status, key, slice};
use crate::pmix::globals::requester;
use crate::pmix::info::{is_set, number};
use crate::{Peer, Request};

/// Returns the signal that the directives ask for, and whether it is meant to end its targets.
fn signal_of(directives: &[Info]) -> Result<(i32, bool), Status> {
    let flags = [
        (key::JOB_CTRL_KILL, (libc::SIGKILL, true)),
        (key::JOB_CTRL_TERMINATE, (libc::SIGTERM, true)),
        (key::JOB_CTRL_PAUSE, (libc::SIGSTOP, false)),
        (key::JOB_CTRL_RESUME, (libc::SIGCONT, false)),
    ];
    let flag = flags.iter().find(|(key, _)| is_set(directives, key));
    match (number(directives, key::JOB_CTRL_SIGNAL), flag) {
        (_, Some(&(_, signal))) => Ok(signal),
        (Some(signal), _) if (1..=libc::SIGRTMAX().into()).contains(&signal) => {
            Ok((signal as i32, false))
        }
        (Some(_), _) => Err(ffi::ERR_BAD_PARAM),
        (None, None) => Err(ffi::ERR_NOT_SUPPORTED),
    }
}

pub(super) fn peers(context: &Context, processes: &[Proc]) -> Result<Vec<Peer>, Status> {
    let peer = |process: &Proc| {
        let job = context.jobs.named(process.namespace())?;
        let rank = Some(process.rank).filter(|&rank| rank != ffi::RANK_WILDCARD);
        rank.is_none_or(|rank| rank < job.size()).then(|| Peer {
            job: job.spec.name.clone(),
            rank,
        })
    };
    let peers: Option<_> = processes.iter().map(peer).collect();
    peers.ok_or(ffi::ERR_NOT_FOUND)
}

/// libpmix has taken out the requests to clean up files, which it serves itself.
pub(super) unsafe extern "C" fn job_control(
    process: *const Proc,
    targets: *const Proc,
    target_count: usize,
    directives: *const Info,
    directive_count: usize,
    callback: InfoFn,
    state: Opaque,
) -> Status {
    // SAFETY: libpmix's arguments are valid during the call.
    unsafe {
        let Some((context, job, _)) = requester(process) else {
            return ffi::ERR_NOT_FOUND;
        };
        let own = [Proc::new(job.spec.name.as_bytes(), ffi::RANK_WILDCARD)];
        let targets = Some(slice(targets, target_count)).filter(|targets| !targets.is_empty());
        let request =
            signal_of(slice(directives, directive_count)).and_then(|(signal, dismiss)| {
                Ok(Request::Signal {
                    targets: peers(&context, targets.unwrap_or(&own))?,
                    signal,
                    dismiss,
                })
            });
        ask_host(process, request, (callback, state), |completion, answer| {
            completion.infos(move |_| status_of(answer.as_ref()))
        })
    }
}
