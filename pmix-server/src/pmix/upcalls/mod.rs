//! Implements the server module, which libpmix calls on its own thread for what it cannot serve.
//!
//! Nothing here waits or takes the lock on the [`Service`](super::Service), whose holder may be
//! waiting for this very thread.

mod collectives;
pub(crate) mod completion;
mod job_control;
mod name_service;
mod query;
mod spawn;
mod tools;

use std::ffi::{c_char, c_int};

use self::completion::Completion;
use super::events::Event;
use super::ffi::{self, Info, ModexFn, OpFn, Opaque, Proc, Status, key, slice};
use super::globals::{context, job_of, library};
use super::{Fetch, info};
use crate::Reply;

/// libpmix copies as many slots of the module as its release has: 28 in 4.2, and more in later ones.
pub(crate) const SLOTS: usize = 128;

/// This lists each upcall's slot and name in `pmix_server_module_t`. It has that slot's signature.
pub(crate) const UPCALLS: [(usize, &str, *const ()); 17] = [
    (0, "client_connected", client::<true> as _),
    (1, "client_finalized", client::<false> as _),
    (2, "abort", abort as _),
    (3, "fence_nb", collectives::fence_nb as _),
    (4, "direct_modex", direct_modex as _),
    (5, "publish", name_service::publish as _),
    (6, "lookup", name_service::lookup as _),
    (7, "unpublish", name_service::unpublish as _),
    (8, "spawn", spawn::spawn as _),
    (9, "connect", collectives::connection::<b'c'> as _),
    (10, "disconnect", collectives::connection::<b'd'> as _),
    (14, "notify_event", notify_event as _),
    (15, "query", query::query as _),
    (16, "tool_connected", tools::tool_connected as _),
    (17, "log", log as _),
    (19, "job_control", job_control::job_control as _),
    (25, "group", collectives::group as _),
];

/// Returns the `pmix_server_module_t`. libpmix answers "not supported" for each empty slot.
pub(crate) fn module() -> &'static [*const ()] {
    let slots = vec![std::ptr::null(); SLOTS].leak();
    for (slot, _, upcall) in UPCALLS {
        slots[slot] = upcall;
    }
    slots
}

/// Records that a client has connected or has finalised.
unsafe extern "C" fn client<const CONNECTED: bool>(
    process: *const Proc,
    _: Opaque,
    _: Option<OpFn>,
    _: Opaque,
) -> Status {
    // SAFETY: libpmix's arguments are valid during the call.
    match unsafe { job_of(process) } {
        Some((context, job, rank)) if CONNECTED => job.join(rank, &*context.host),
        Some((context, job, rank)) => job.finalize(rank, &*context.host),
        None => {}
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
        let message = ffi::string(message).unwrap_or_default().to_string_lossy();
        context.abort_pause.begin();
        job.abort(rank, code, &message, &*context.host);
        let completion = Completion::new(done, state);
        let pause = context.abort_pause.clone();
        // Without a thread the rank waits until the host ends it.
        let _ = std::thread::Builder::new().spawn(move || {
            pause.wait();
            completion.status(ffi::SUCCESS);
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
    let node = job.spec.ranks.node_of(rank);
    let Some(node) = node.filter(|&node| node != job.spec.node) else {
        return ffi::ERR_NOT_FOUND;
    };
    let completion = Completion::new(callback, state);
    let reply = Reply::new(|data| match data {
        Some(data) => completion.data(ffi::SUCCESS, data),
        None => completion.data(ffi::ERR_NOT_FOUND, Vec::new()),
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
    if let Some(context) = context().filter(|context| context.config.tool.is_some()) {
        // SAFETY: libpmix's arguments are valid during the call.
        return unsafe {
            tools::handle_event(&context, code, source.as_ref(), slice(infos, info_count))
        };
    }
    // SAFETY: libpmix's arguments are valid during the call.
    let (source, infos) = unsafe { (job_of(source), slice(infos, info_count)) };
    let crosses_nodes = matches!(
        range,
        ffi::RANGE_NAMESPACE | ffi::RANGE_SESSION | ffi::RANGE_GLOBAL | ffi::RANGE_CUSTOM
    );
    // An event of a remote rank came from its node, and must not go round again.
    if let (Some((context, job, rank)), Some(library)) = (source, library())
        && crosses_nodes
        && context.jobs.span_nodes()
        && job.local_rank(rank).is_some()
    {
        let event = Event {
            code,
            namespace: job.spec.name.clone(),
            rank,
            range,
            infos: info::pack(&library.pmix, infos),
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
            let text = text.as_encoded_bytes().to_vec();
            context.host.log(job.id.rank(*rank), text);
            status = ffi::SUCCESS;
        }
    }
    Completion::new(done, state).status(status);
}
