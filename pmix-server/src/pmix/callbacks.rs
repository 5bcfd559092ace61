//! What libpmix calls, on its own thread, when a rank needs more than this node knows.
//!
//! Nothing here waits or takes the lock on the [`Service`](super::Service), whose holder may be
//! waiting for this very thread.

use std::ffi::{CStr, c_char, c_int};
use std::sync::{Arc, OnceLock, Weak};

use super::events::Event;
use super::ffi::{self, Info, ModexFn, Module, OpFn, Opaque, Pmix, Proc, Status, key};
use super::finish::Unfinished;
use super::running::{Command, Fetch};
use super::{gathering, info, queries, requests, spawn};
use crate::context::{self, Context};
use crate::job::Job;

/// libpmix passes no context to its callbacks, and can be started once in a process.
static OWNER: OnceLock<(Weak<Context>, &'static Pmix)> = OnceLock::new();

pub(super) static MODULE: Module = Module {
    client_connected,
    client_finalized,
    abort,
    fence_nb: gathering::fence_nb,
    direct_modex,
    publish: requests::publish,
    lookup: requests::lookup,
    unpublish: requests::unpublish,
    spawn: spawn::spawn,
    connect: gathering::connection::<b'c'>,
    disconnect: gathering::connection::<b'd'>,
    register_events_to_listener: [0; 3],
    notify_event,
    query: queries::query,
    tool_connected: 0,
    log,
    allocate: 0,
    job_control: requests::job_control,
    monitor_to_push_stdin: [0; 5],
    group: gathering::group,
    later: [0; 102],
};

/// Makes `context` the one that callbacks serve. False if libpmix already has, or had, an owner.
pub(super) fn claim(context: &Arc<Context>, pmix: &'static Pmix) -> bool {
    OWNER.set((Arc::downgrade(context), pmix)).is_ok()
}

pub(super) fn owner() -> Option<(Arc<Context>, &'static Pmix)> {
    let (context, pmix) = OWNER.get()?;
    Some((context.upgrade()?, pmix))
}

pub(super) fn context() -> Option<Arc<Context>> {
    owner().map(|(context, _)| context)
}

/// # Safety
/// Unless it is null, `items` points to `count` items that outlive `'a`.
pub(super) unsafe fn slice<'a, T>(items: *const T, count: usize) -> &'a [T] {
    if items.is_null() {
        return &[];
    }
    // SAFETY: by this function's contract.
    unsafe { std::slice::from_raw_parts(items, count) }
}

/// # Safety
/// `process` is null or valid.
pub(super) unsafe fn job_of(process: *const Proc) -> Option<(Arc<Context>, Arc<Job>, u32)> {
    // SAFETY: by this function's contract.
    let process = unsafe { process.as_ref() }?;
    let context = context()?;
    let job = context.jobs.named(process.namespace())?;
    Some((context, job, process.rank))
}

/// A fence or fetch that libpmix wants an answer to.
pub(crate) struct Pending {
    callback: ModexFn,
    state: Opaque,
}

// SAFETY: libpmix takes the answer from any thread, and `state` is only handed back to it.
unsafe impl Send for Pending {}

impl Pending {
    pub(super) fn new(callback: ModexFn, state: Opaque) -> Self {
        Self { callback, state }
    }

    /// libpmix must still be running.
    pub(super) fn answer(self, status: Status, data: Vec<u8>) {
        unsafe extern "C" fn release(data: Opaque) {
            // SAFETY: it is the box made below, and libpmix releases it once.
            drop(unsafe { Box::from_raw(data.cast::<Vec<u8>>()) });
        }
        let bytes = if data.is_empty() {
            std::ptr::null()
        } else {
            data.as_ptr()
        };
        let (length, owner) = (data.len(), Box::into_raw(Box::new(data)));
        // SAFETY: the callback is called once with its own state, and the bytes live until released.
        unsafe {
            (self.callback)(
                status,
                bytes,
                length,
                self.state,
                Some(release),
                owner.cast(),
            )
        };
    }
}

unsafe extern "C" fn client_connected(
    process: *const Proc,
    _: Opaque,
    _: Option<OpFn>,
    _: Opaque,
) -> Status {
    // SAFETY: libpmix's arguments are valid during the call.
    if let Some((context, job, rank)) = unsafe { job_of(process) } {
        job.join(rank, &*context.host);
    }
    ffi::OPERATION_SUCCEEDED
}

unsafe extern "C" fn client_finalized(
    process: *const Proc,
    _: Opaque,
    _: Option<OpFn>,
    _: Opaque,
) -> Status {
    // SAFETY: libpmix's arguments are valid during the call.
    if let Some((context, job, rank)) = unsafe { job_of(process) } {
        job.finalize(rank, &*context.host);
    }
    ffi::OPERATION_SUCCEEDED
}

/// Whichever processes the rank names, the whole job ends, as under other launchers.
unsafe extern "C" fn abort(
    process: *const Proc,
    _: Opaque,
    code: c_int,
    message: *const c_char,
    _: *const Proc,
    _: usize,
    done: Option<OpFn>,
    state: Opaque,
) -> Status {
    // SAFETY: libpmix's arguments are valid during the call, and `done` takes `state`.
    unsafe {
        let Some((context, job, rank)) = job_of(process) else {
            return ffi::ERR_NOT_FOUND;
        };
        let message = message
            .as_ref()
            .map(|message| CStr::from_ptr(message).to_string_lossy());
        job.abort(rank, code, &message.unwrap_or_default(), &*context.host);
        let unfinished = Unfinished::new(&context, done, state);
        // Without a thread the rank waits until the host ends it.
        let _ = std::thread::Builder::new().spawn(move || {
            std::thread::sleep(crate::ABORT_PAUSE);
            unfinished.status(ffi::SUCCESS);
        });
    }
    ffi::SUCCESS
}

unsafe extern "C" fn direct_modex(
    process: *const Proc,
    _: *const Info,
    _: usize,
    callback: ModexFn,
    state: Opaque,
) -> Status {
    // SAFETY: libpmix's arguments are valid during the call.
    let Some((context, job, rank)) = (unsafe { job_of(process) }) else {
        return ffi::ERR_NOT_FOUND;
    };
    // Every node has all of the job's own information, so only a remote rank can add to it.
    let Some(node) = job
        .spec
        .ranks
        .node_of(rank)
        .filter(|&node| node != job.spec.node)
    else {
        return ffi::ERR_NOT_FOUND;
    };
    let pending = Pending { callback, state };
    let reply = context.reply(|data: Option<Vec<u8>>| {
        let status = if data.is_some() {
            ffi::SUCCESS
        } else {
            ffi::ERR_NOT_FOUND
        };
        context::Command::Pmix(Command::Answer(pending, status, data.unwrap_or_default()))
    });
    context.host.fetch(node, Fetch::request(&job, rank), reply);
    ffi::SUCCESS
}

unsafe extern "C" fn notify_event(
    code: Status,
    source: *const Proc,
    range: u8,
    infos: *const Info,
    info_count: usize,
    _: Option<OpFn>,
    _: Opaque,
) -> Status {
    // SAFETY: libpmix's arguments are valid during the call.
    let (source, infos) = unsafe { (job_of(source), slice(infos, info_count)) };
    let travels = matches!(
        range,
        ffi::RANGE_NAMESPACE | ffi::RANGE_SESSION | ffi::RANGE_GLOBAL | ffi::RANGE_CUSTOM
    );
    // An event of a remote rank came from its node, and must not go round again.
    if let (Some((context, job, rank)), Some((_, pmix))) = (source, OWNER.get())
        && travels
        && context.jobs.span_nodes()
        && job.local_rank(rank).is_some()
    {
        let event = Event {
            code,
            namespace: job.spec.name.clone(),
            rank,
            range,
            infos: info::pack(pmix, infos),
        };
        if let Ok(bytes) = postcard::to_stdvec(&event) {
            context.host.notify(bytes);
        }
    }
    ffi::OPERATION_SUCCEEDED
}

unsafe extern "C" fn log(
    source: *const Proc,
    entries: *const Info,
    count: usize,
    _: *const Info,
    _: usize,
    done: Option<OpFn>,
    state: Opaque,
) {
    // SAFETY: libpmix's arguments are valid during the call.
    let (source, entries) = unsafe { (job_of(source), slice(entries, count)) };
    let mut status = ffi::ERR_NOT_SUPPORTED;
    for entry in entries {
        // SAFETY: libpmix made the value.
        let text = unsafe { entry.value.text() };
        let for_the_user = entry.is(key::LOG_STDERR) || entry.is(key::LOG_STDOUT);
        if let (Some((context, job, rank)), Some(text), true) = (&source, text, for_the_user) {
            context
                .host
                .log(job.id.rank(*rank), text.to_bytes().to_vec());
            status = ffi::SUCCESS;
        }
    }
    if let Some(context) = context() {
        Unfinished::new(&context, done, state).status(status);
    }
}
