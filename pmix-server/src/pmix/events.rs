//! Gives this node's ranks the events of other nodes' ranks, and the launcher's own notices.

use std::any::Any;

use serde::{Deserialize, Serialize};

use super::ffi::{self, Info, Opaque, Pmix, Proc, Status, key};
use super::info::{InfoList, Unpacked};
use super::libpmix_server::server_process;
use crate::context::Context;
use crate::{Notice, Stage};

const MAX_INFOS: usize = 4096;

/// An event on its way to other nodes.
#[derive(Serialize, Deserialize)]
pub(crate) struct Event {
    pub(crate) code: Status,
    pub(crate) namespace: String,
    pub(crate) rank: u32,
    pub(crate) range: u8,
    pub(crate) infos: Vec<Vec<u8>>,
}

/// Passes on another node's event, or returns `None` if it is malformed.
pub(crate) fn deliver(pmix: &'static Pmix, event: &[u8]) -> Option<()> {
    let event = postcard::from_bytes::<Event>(event).ok();
    let event = event.filter(|event| event.infos.len() <= MAX_INFOS)?;
    let unpacked = Unpacked::new(pmix, event.infos)?;
    let source = Proc::new(event.namespace.as_bytes(), event.rank);
    let infos = (unpacked.infos.as_ptr(), unpacked.infos.len());
    let owner = Box::new(unpacked);
    notify(pmix, event.code, source, event.range, infos, owner);
    Some(())
}

/// Only the handlers that name the event's code get it: Open MPI's handler for all others aborts.
pub(crate) fn announce(pmix: &'static Pmix, context: &Context, notice: Notice) -> Option<()> {
    let process = |namespace, rank| {
        let job = context.jobs.get(namespace)?;
        Some(Proc::new(job.spec.name.as_bytes(), rank))
    };
    let mut list = Box::<InfoList>::default();
    let mut describe_end = |code, affected, status| {
        list.process(key::EVENT_AFFECTED_PROC, affected)
            .int(key::EXIT_CODE, ffi::INT, status);
        if code == ffi::EVENT_JOB_END {
            // PRRTE gives tools the exit status here too, and mpir-shim exits with it.
            let outcome = match status {
                0 => ffi::SUCCESS,
                _ if context.config.tool.is_some() => status,
                _ => ffi::ERR_JOB_NON_ZERO_TERM,
            };
            list.int(key::JOB_TERM_STATUS, ffi::STATUS, outcome);
        }
        code
    };
    let code = match notice {
        Notice::RankLost(_, loss) if loss.is_orderly() => return None,
        Notice::RankLost(lost, loss) => {
            let job = context.jobs.get(lost.namespace)?;
            let code = match loss.stage {
                // A spawned program need not be a client.
                Stage::NeverJoined if loss.status == 0 && job.spec.parent.is_some() => return None,
                _ if loss.signalled => ffi::ERR_PROC_ABORTED_BY_SIG,
                Stage::Finalized => ffi::ERR_EXIT_NONZERO_TERM,
                Stage::Joined | Stage::NeverJoined => ffi::ERR_PROC_TERM_WO_SYNC,
            };
            describe_end(code, process(lost.namespace, lost.rank)?, loss.status)
        }
        Notice::JobEnded(namespace, status) => {
            let job = process(namespace, ffi::RANK_WILDCARD)?;
            describe_end(ffi::EVENT_JOB_END, job, status)
        }
        Notice::LauncherEnded(status) => {
            describe_end(ffi::EVENT_JOB_END, server_process(0), status)
        }
        Notice::Launched(namespace) | Notice::ReadyForDebugger(namespace) => {
            list.text(key::NSPACE, &context.jobs.get(namespace)?.spec.name);
            match notice {
                Notice::Launched(_) => ffi::LAUNCH_COMPLETE,
                _ => ffi::READY_FOR_DEBUG,
            }
        }
    };
    list.flag(key::EVENT_NON_DEFAULT, true);
    let source = server_process(0);
    let infos = (list.as_ptr(), list.len());
    notify(pmix, code, source, ffi::RANGE_SESSION, infos, list);
    Some(())
}

/// `owner` holds the infos. From release 6.1 on, libpmix reads the source too only after the call.
fn notify(
    pmix: &Pmix,
    code: Status,
    source: Proc,
    range: u8,
    (infos, count): (*const Info, usize),
    owner: Box<dyn Any>,
) {
    type Kept = (Proc, Box<dyn Any>);
    unsafe extern "C" fn delivered(_: Status, owner: Opaque) {
        // SAFETY: it is the box made below, and libpmix calls back once.
        drop(unsafe { Box::from_raw(owner.cast::<Kept>()) });
    }
    let done = Some(delivered as ffi::OpFn);
    let owner: *mut Kept = Box::into_raw(Box::new((source, owner)));
    // SAFETY: the source and the infos live until the callback, which comes exactly if this reports
    // success.
    unsafe {
        let source = &raw const (*owner).0;
        let status = (pmix.notify_event)(code, source, range, infos, count, done, owner.cast());
        if status != ffi::SUCCESS {
            drop(Box::from_raw(owner));
        }
    }
}
