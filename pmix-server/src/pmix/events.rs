//! Events for this node's ranks: those of other nodes' ranks, and the launcher's own notices.

use std::any::Any;

use serde::{Deserialize, Serialize};

use super::ffi::{self, Info, Opaque, Pmix, Proc, Status, key};
use super::info::{InfoList, Unpacked};
use super::running::SERVER_NAMESPACE;
use crate::context::Context;
use crate::{Loss, Notice, Stage};

const MAX_INFOS: usize = 4096;

/// An event on its way to other nodes.
#[derive(Serialize, Deserialize)]
pub(super) struct Event {
    pub(super) code: Status,
    pub(super) namespace: String,
    pub(super) rank: u32,
    pub(super) range: u8,
    pub(super) infos: Vec<Vec<u8>>,
}

/// Passes on another node's event; `None` if it is malformed.
pub(super) fn deliver(pmix: &'static Pmix, event: &[u8]) -> Option<()> {
    let event: Event = postcard::from_bytes(event)
        .ok()
        .filter(|event: &Event| event.infos.len() <= MAX_INFOS)?;
    let unpacked = Unpacked::new(pmix, event.infos)?;
    let source = Proc::new(event.namespace.as_bytes(), event.rank);
    let infos = (unpacked.infos.as_ptr(), unpacked.infos.len());
    notify(
        pmix,
        event.code,
        &source,
        event.range,
        infos,
        Box::new(unpacked),
    );
    Some(())
}

/// Only the handlers that name the event's code get it: Open MPI's handler for all others aborts.
pub(super) fn announce(pmix: &'static Pmix, context: &Context, notice: Notice) -> Option<()> {
    let (code, namespace, rank, status) = match notice {
        Notice::RankLost(_, loss) if loss.is_orderly() => return None,
        Notice::RankLost(
            process,
            Loss {
                status,
                signalled,
                stage,
            },
        ) => {
            let code = match stage {
                _ if signalled => ffi::ERR_PROC_ABORTED_BY_SIG,
                Stage::Finalized => ffi::ERR_EXIT_NONZERO_TERM,
                Stage::Joined | Stage::NeverJoined => ffi::ERR_PROC_TERM_WO_SYNC,
            };
            (code, process.namespace, process.rank, status)
        }
        Notice::JobEnded(namespace, status) => {
            (ffi::EVENT_JOB_END, namespace, ffi::RANK_WILDCARD, status)
        }
    };
    let job = context.jobs.get(namespace)?;
    // A spawned program need not be a client.
    if let Notice::RankLost(
        _,
        Loss {
            status: 0,
            stage: Stage::NeverJoined,
            ..
        },
    ) = notice
        && job.spec.parent.is_some()
    {
        return None;
    }
    let mut list = InfoList::default();
    list.process(
        key::EVENT_AFFECTED_PROC,
        Proc::new(job.spec.name.as_bytes(), rank),
    )
    .int(key::EXIT_CODE, ffi::INT, status);
    if code == ffi::EVENT_JOB_END {
        let outcome = if status == 0 {
            ffi::SUCCESS
        } else {
            ffi::ERR_JOB_NON_ZERO_TERM
        };
        list.int(key::JOB_TERM_STATUS, ffi::STATUS, outcome);
    }
    list.flag(key::EVENT_NON_DEFAULT, true);
    let source = Proc::new(SERVER_NAMESPACE.as_bytes(), 0);
    let infos = (list.as_ptr(), list.len());
    notify(
        pmix,
        code,
        &source,
        ffi::RANGE_SESSION,
        infos,
        Box::new(list),
    );
    Some(())
}

/// `owner` holds the infos.
fn notify(
    pmix: &Pmix,
    code: Status,
    source: &Proc,
    range: u8,
    (infos, count): (*const Info, usize),
    owner: Box<dyn Any>,
) {
    unsafe extern "C" fn delivered(_: Status, owner: Opaque) {
        // SAFETY: it is the box made below, and libpmix calls back once.
        drop(unsafe { Box::from_raw(owner.cast::<Box<dyn Any>>()) });
    }
    let owner = Box::into_raw(Box::new(owner));
    // SAFETY: the infos live until the callback, which comes exactly if this reports success.
    unsafe {
        let status = (pmix.notify_event)(
            code,
            source,
            range,
            infos,
            count,
            Some(delivered),
            owner.cast(),
        );
        if status != ffi::SUCCESS {
            drop(Box::from_raw(owner));
        }
    }
}
