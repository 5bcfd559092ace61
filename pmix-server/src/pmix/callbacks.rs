//! What libpmix calls, on its own thread, when a rank needs more than this node knows.
//!
//! Nothing here waits or takes the lock on the [`Service`](super::Service), whose holder may be
//! waiting for this very thread.

use std::collections::BTreeSet;
use std::ffi::{CStr, c_char, c_int};
use std::sync::{Arc, OnceLock, Weak};

use super::ffi::{self, Info, ModexFn, Module, OpFn, Opaque, Pmix, Proc, Status, key};
use super::info;
use super::running::{Command, Event, Fetch};
use crate::context::{self, Context};
use crate::job::{Job, digest};
use crate::{Fence, Nodes, Reply};

/// libpmix passes no context to its callbacks, and can be started once in a process.
static OWNER: OnceLock<(Weak<Context>, &'static Pmix)> = OnceLock::new();

pub(super) static MODULE: Module = Module {
    client_connected,
    client_finalized,
    abort,
    fence_nb,
    direct_modex,
    publish_to_listener: [0; 9],
    notify_event,
    query_and_tool_connected: [0; 2],
    log,
    allocate: 0,
    job_control,
    later: [0; 108],
};

/// Makes `context` the one that callbacks serve. False if libpmix already has, or had, an owner.
pub(super) fn claim(context: &Arc<Context>, pmix: &'static Pmix) -> bool {
    OWNER.set((Arc::downgrade(context), pmix)).is_ok()
}

fn context() -> Option<Arc<Context>> {
    OWNER.get()?.0.upgrade()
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
unsafe fn job_of(process: *const Proc) -> Option<(Arc<Context>, Arc<Job>, u32)> {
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

    /// A reply that answers with `status`, or with `failure` if it is dropped.
    fn reply(self, context: &Arc<Context>, status: Status, failure: Status) -> Reply {
        context.reply(move |data| {
            let status = if data.is_some() { status } else { failure };
            context::Command::Pmix(Command::Answer(self, status, data.unwrap_or_default()))
        })
    }
}

/// A request that libpmix wants only a status for.
pub(crate) struct Unconfirmed(OpFn, Opaque);

// SAFETY: as for `Pending`.
unsafe impl Send for Unconfirmed {}

impl Unconfirmed {
    /// libpmix must still be running.
    pub(super) fn confirm(self, status: Status) {
        // SAFETY: the callback is called once with its own state.
        unsafe { (self.0)(status, self.1) };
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
        if let Some(done) = done {
            done(ffi::SUCCESS, state);
        }
    }
    ffi::SUCCESS
}

/// The fence's key and its nodes; `None` for the nodes if this is the only one.
fn participants(context: &Context, processes: &[Proc]) -> Option<(Vec<u8>, Option<Nodes>)> {
    let names: BTreeSet<_> = processes
        .iter()
        .map(|process| (process.namespace(), process.rank))
        .collect();
    let mut nodes = BTreeSet::new();
    let mut job: Option<Arc<Job>> = None;
    for &(namespace, rank) in &names {
        if job
            .as_ref()
            .is_none_or(|job| job.spec.name.as_bytes() != namespace)
        {
            job = context.jobs.named(namespace);
        }
        let job = job.as_ref()?;
        match rank {
            ffi::RANK_WILDCARD => nodes.extend(&job.nodes),
            ffi::RANK_LOCAL_NODE | ffi::RANK_LOCAL_PEERS => nodes.extend([job.spec.node]),
            rank => nodes.extend([job.spec.ranks.node_of(rank)?]),
        }
    }
    let bytes = names.iter().flat_map(|(namespace, rank)| {
        namespace
            .iter()
            .copied()
            .chain([0])
            .chain(rank.to_le_bytes())
    });
    let key = [&b"pmix"[..], &digest(bytes).to_le_bytes()].concat();
    Some((key, job?.participants(nodes.into_iter().collect())))
}

/// Not a success if a local participant was lost on the way into the collective.
fn local_status(infos: &[Info]) -> Status {
    let reported =
        |info: &&Info| info.is(key::LOCAL_COLLECTIVE_STATUS) && info.value.kind == ffi::STATUS;
    // SAFETY: the value's kind says which member is set.
    infos
        .iter()
        .find(reported)
        .map_or(ffi::SUCCESS, |info| unsafe { info.value.data.status })
}

unsafe extern "C" fn fence_nb(
    processes: *const Proc,
    process_count: usize,
    infos: *const Info,
    info_count: usize,
    data: *mut u8,
    length: usize,
    callback: ModexFn,
    state: Opaque,
) -> Status {
    // SAFETY: libpmix's arguments are valid during the call.
    let (processes, infos, bytes) = unsafe {
        (
            slice(processes, process_count),
            slice(infos, info_count),
            slice(data, length),
        )
    };
    let Some(context) = context() else {
        return ffi::ERR_UNREACH;
    };
    let contribution = bytes.to_vec();
    if super::running::HOST_FREES_FENCE_DATA.get() == Some(&true) {
        // SAFETY: these releases hand over a buffer from `malloc` and forget it.
        unsafe { libc::free(data.cast()) };
    }
    let pending = Pending { callback, state };
    let Some((key, nodes)) = participants(&context, processes) else {
        // libpmix 4.2 answers all participants only if the refusal comes through the callback.
        drop(pending.reply(&context, ffi::SUCCESS, ffi::ERR_BAD_PARAM));
        return ffi::SUCCESS;
    };
    let reply = pending.reply(&context, local_status(infos), ffi::ERR_UNREACH);
    match nodes {
        Some(nodes) => context.host.fence(
            Fence {
                key,
                nodes,
                data: contribution,
            },
            reply,
        ),
        None => reply.send(contribution),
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
    let reply = Pending { callback, state }.reply(&context, ffi::SUCCESS, ffi::ERR_NOT_FOUND);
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
        && job.spec.hosts.len() > 1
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
    // Not from this thread, on which libpmix holds the lock that `done` takes.
    if let (Some(context), Some(done)) = (context(), done) {
        context.post(context::Command::Pmix(Command::Confirm(
            Unconfirmed(done, state),
            status,
        )));
    }
}

/// libpmix itself takes requests to clean up files, but only if this slot is filled.
unsafe extern "C" fn job_control(
    _: *const Proc,
    _: *const Proc,
    _: usize,
    _: *const Info,
    _: usize,
    _: Opaque,
    _: Opaque,
) -> Status {
    ffi::ERR_NOT_SUPPORTED
}
