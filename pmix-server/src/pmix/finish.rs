//! Answers that libpmix wants through a callback, given later and from any thread.

use std::sync::{Arc, Weak};

use super::ffi::{self, InfoFn, OpFn, Opaque, Pmix, Status};
use super::info::InfoList;
use super::running::Command;
use crate::context::{self, Context};
use crate::{Answer, Refusal};

/// Work for libpmix's own thread.
pub(crate) struct Errand(pub(super) Box<dyn FnOnce(&'static Pmix) + Send>);

/// A callback of type `F` that libpmix waits to have called, once, with its state.
pub(super) struct Unfinished<F> {
    context: Weak<Context>,
    callback: F,
    state: Opaque,
}

// SAFETY: `state` is only handed back to libpmix, on its own thread.
unsafe impl<F: Send> Send for Unfinished<F> {}

impl<F: Copy + Send + 'static> Unfinished<F> {
    pub(super) fn new(context: &Arc<Context>, callback: F, state: Opaque) -> Self {
        Self {
            context: Arc::downgrade(context),
            callback,
            state,
        }
    }

    /// Runs `call` on libpmix's thread, since several of its callbacks write to a client's queue
    /// without a lock; and not at once, since it may hold a lock that they take.
    pub(super) fn with(self, call: impl FnOnce(&'static Pmix, F, Opaque) + Send + 'static) {
        if let Some(context) = self.context.upgrade() {
            let errand = Errand(Box::new(move |pmix| {
                let whole = self;
                call(pmix, whole.callback, whole.state)
            }));
            context.post(context::Command::Pmix(Command::Run(errand)));
        }
    }
}

impl Unfinished<Option<OpFn>> {
    pub(super) fn status(self, status: Status) {
        self.with(move |_, callback, state| {
            // SAFETY: the callback is called once with its own state.
            callback.inspect(|callback| unsafe { callback(status, state) });
        });
    }
}

impl Unfinished<InfoFn> {
    /// Answers with what `fill` puts in a list, and the status that it gives.
    pub(super) fn infos(self, fill: impl FnOnce(&mut InfoList) -> Status + Send + 'static) {
        unsafe extern "C" fn release(list: Opaque) {
            // SAFETY: it is the box made below, and libpmix releases it once.
            drop(unsafe { Box::from_raw(list.cast::<InfoList>()) });
        }
        self.with(|_, callback, state| {
            let mut list = Box::<InfoList>::default();
            let status = fill(&mut list);
            let (infos, count) = (list.as_mut_ptr(), list.len());
            let owner = Box::into_raw(list).cast();
            // SAFETY: the callback is called once with its own state; the list lives until released.
            unsafe { callback(status, infos, count, state, Some(release), owner) };
        });
    }
}

/// `None` is a reply that the host dropped.
pub(super) fn status_of(answer: Option<&Answer>) -> Status {
    match answer {
        None => ffi::ERR_UNREACH,
        Some(Answer::Refused(refusal)) => match refusal {
            Refusal::Unsupported => ffi::ERR_NOT_SUPPORTED,
            Refusal::Invalid => ffi::ERR_BAD_PARAM,
            Refusal::NotFound => ffi::ERR_NOT_FOUND,
            Refusal::Duplicate => ffi::ERR_DUPLICATE_KEY,
            Refusal::Timeout => ffi::ERR_TIMEOUT,
            Refusal::Full => ffi::ERR_OUT_OF_RESOURCE,
            Refusal::Failed => ffi::ERR_JOB_FAILED_TO_LAUNCH,
        },
        Some(_) => ffi::SUCCESS,
    }
}
