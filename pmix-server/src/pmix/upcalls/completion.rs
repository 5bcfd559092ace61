//! Completes upcalls through their callbacks, later and from any thread.

use crate::pmix::Command;
use crate::pmix::ffi::{self, InfoFn, ModexFn, OpFn, Opaque, Pmix, Proc, Status};
use crate::pmix::globals::{post, requester};
use crate::pmix::info::InfoList;
use crate::{Answer, Refusal, Reply, Request};

/// Work that needs a running libpmix.
pub(crate) type Task = Box<dyn FnOnce(&'static Pmix) + Send>;

/// A callback of type `F` that libpmix waits to have called, once, with its state.
pub(crate) struct Completion<F> {
    callback: F,
    state: Opaque,
}

// SAFETY: `state` is only handed back to libpmix.
unsafe impl<F: Send> Send for Completion<F> {}

impl<F: Copy + Send + 'static> Completion<F> {
    pub(crate) fn new(callback: F, state: Opaque) -> Self {
        Self { callback, state }
    }

    /// Runs `call` on libpmix's thread. It does not run at once, since libpmix may hold a lock that
    /// the callback takes.
    pub(crate) fn with(self, call: impl FnOnce(&'static Pmix, F, Opaque) + Send + 'static) {
        post(Command::Run(Box::new(move |pmix| {
            let whole = self;
            call(pmix, whole.callback, whole.state)
        })));
    }
}

impl Completion<Option<OpFn>> {
    pub(crate) fn status(self, status: Status) {
        self.with(move |_, callback, state| {
            // SAFETY: the callback is called once with its own state.
            callback.inspect(|callback| unsafe { callback(status, state) });
        });
    }
}

impl Completion<InfoFn> {
    /// Answers with what `fill` puts in a list, and the status that it gives.
    pub(crate) fn infos(self, fill: impl FnOnce(&mut InfoList) -> Status + Send + 'static) {
        self.with(|_, callback, state| {
            let mut list = Box::<InfoList>::default();
            let status = fill(&mut list);
            let (infos, count) = (list.as_mut_ptr(), list.len());
            let owner = Box::into_raw(list).cast();
            let release = Some(release::<InfoList> as ffi::ReleaseFn);
            // SAFETY: the callback is called once with its own state; the list lives until released.
            unsafe { callback(status, infos, count, state, release, owner) };
        });
    }
}

impl Completion<ModexFn> {
    /// Answers a fence or a direct modex, by way of the server's thread.
    pub(crate) fn data(self, status: Status, data: Vec<u8>) {
        post(Command::Answer(self, status, data));
    }

    /// Calls back now, which libpmix allows from any thread. It must still be running.
    pub(crate) fn call(self, status: Status, data: Vec<u8>) {
        let bytes = data.first().map_or(std::ptr::null(), |_| data.as_ptr());
        let (length, owner) = (data.len(), Box::into_raw(Box::new(data)).cast());
        let release = Some(release::<Vec<u8>> as ffi::ReleaseFn);
        // SAFETY: the callback is called once with its own state, and the bytes live until released.
        unsafe { (self.callback)(status, bytes, length, self.state, release, owner) };
    }
}

unsafe extern "C" fn release<T>(owner: Opaque) {
    // SAFETY: it is the `Box<T>` that was passed with this function, and libpmix releases it once.
    drop(unsafe { Box::from_raw(owner.cast::<T>()) });
}

/// Puts a request to the host for `process`. `done` is called exactly if this gives success.
///
/// # Safety
/// `process` is null or valid.
pub(crate) unsafe fn ask_host<F: Copy + Send + 'static>(
    process: *const Proc,
    request: Result<Request, Status>,
    (callback, state): (F, Opaque),
    done: impl FnOnce(Completion<F>, Option<Answer>) + Send + 'static,
) -> Status {
    // SAFETY: this function's contract requires it.
    match (unsafe { requester(process) }, request) {
        (None, _) => ffi::ERR_NOT_FOUND,
        (_, Err(status)) => status,
        (Some((context, job, rank)), Ok(request)) => {
            let completion = Completion::new(callback, state);
            let reply = Reply::new(move |answer| done(completion, answer));
            context.host.ask(job.id.rank(rank), request, reply);
            ffi::SUCCESS
        }
    }
}

/// Translates the host's answer. `None` is a reply that the host dropped.
pub(crate) fn status_of(answer: Option<&Answer>) -> Status {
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
