//! Handles the upcalls for fences, connections between jobs, and groups. The host sees fences.

use std::collections::BTreeSet;
use std::ffi::{CStr, c_char, c_int};
use std::sync::atomic::{AtomicU32, Ordering};

use super::completion::Completion;
use crate::Reply;
use crate::collectives::{Collective, CollectiveResult, Member};
use crate::context::Context;
use crate::pmix::ffi::{self, Info, InfoFn, ModexFn, OpFn, Opaque, Proc, Status, key, slice};
use crate::pmix::globals::{GROUPS, context, library};
use crate::pmix::info::{find, is_set, number};
use crate::pmix::shortcuts::Shortcut;
use crate::util::{digest, lock};

/// Enters the collective that `kind` and its participants name. `done` gets its status and data.
fn enter(
    kind: &[u8],
    (processes, infos): (&[Proc], &[Info]),
    data: Vec<u8>,
    done: impl FnOnce(Status, Vec<u8>) + Send + 'static,
) {
    let Some(context) = context() else {
        return done(ffi::ERR_UNREACH, Vec::new());
    };
    let names = BTreeSet::from_iter(processes.iter().map(|it| (it.namespace(), it.rank)));
    // libpmix 4.2 answers all participants only if a refusal comes through the callback.
    let Some(members) = members(&context, &names) else {
        return done(ffi::ERR_BAD_PARAM, Vec::new());
    };
    let bytes = names.iter().flat_map(|(namespace, rank)| {
        let name = namespace.iter().copied().chain([0]);
        name.chain(rank.to_le_bytes())
    });
    let digest = digest(kind.iter().copied().chain([0]).chain(bytes));
    // This is an error if a local participant was lost on the way into the collective.
    let local = number(infos, key::LOCAL_COLLECTIVE_STATUS);
    let local = local.map_or(ffi::SUCCESS, |status| status as Status);
    context.collectives.post(Collective {
        key: [&b"pmix"[..], &digest.to_le_bytes()].concat(),
        members,
        data,
        done: Reply::new(move |result| match result {
            Some(CollectiveResult { partial: true, .. }) => {
                done(ffi::ERR_PARTIAL_SUCCESS, Vec::new())
            }
            Some(CollectiveResult { data, .. }) => done(local, data),
            None => done(ffi::ERR_UNREACH, Vec::new()),
        }),
    });
}

/// Finds the named processes, or returns `None` if one of them does not exist.
fn members(context: &Context, names: &BTreeSet<(&[u8], u32)>) -> Option<Vec<Member>> {
    let mut members: Vec<Member> = Vec::new();
    for &(namespace, rank) in names {
        let job = match members.last() {
            Some((job, _)) if job.spec.name.as_bytes() == namespace => job.clone(),
            _ => context.jobs.named(namespace)?,
        };
        match rank {
            ffi::RANK_WILDCARD => members.push((job, None)),
            ffi::RANK_LOCAL_NODE | ffi::RANK_LOCAL_PEERS => {
                members.extend(job.local.iter().map(|&rank| (job.clone(), Some(rank))))
            }
            _ if rank < job.size() => members.push((job, Some(rank))),
            _ => return None,
        }
    }
    Some(members)
}

pub(super) unsafe extern "C" fn fence_nb(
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
    let given = unsafe { (slice(processes, process_count), slice(infos, info_count)) };
    // SAFETY: the same holds for the data.
    let contribution = unsafe { slice(data, length) }.to_vec();
    if library().is_some_and(|library| library.version.allows(Shortcut::FreeFenceData)) {
        // SAFETY: these releases hand over a buffer from `malloc` and forget it.
        unsafe { libc::free(data.cast()) };
    }
    let completion = Completion::new(callback, state);
    enter(b"fence", given, contribution, |status, data| {
        completion.data(status, data)
    });
    ffi::SUCCESS
}

/// Connects or disconnects. Every node knows every job, so either is only a barrier.
pub(super) unsafe extern "C" fn connection<const KIND: u8>(
    processes: *const Proc,
    process_count: usize,
    infos: *const Info,
    info_count: usize,
    callback: Option<OpFn>,
    state: Opaque,
) -> Status {
    // SAFETY: libpmix's arguments are valid during the call.
    let given = unsafe { (slice(processes, process_count), slice(infos, info_count)) };
    let completion = Completion::new(callback, state);
    enter(&[KIND], given, Vec::new(), |status, _| {
        completion.status(status)
    });
    ffi::SUCCESS
}

pub(super) unsafe extern "C" fn group(
    operation: c_int,
    name: *const c_char,
    processes: *const Proc,
    process_count: usize,
    infos: *const Info,
    info_count: usize,
    callback: InfoFn,
    state: Opaque,
) -> Status {
    let Some(context) = context().filter(|_| !name.is_null()) else {
        return ffi::ERR_BAD_PARAM;
    };
    // SAFETY: libpmix's arguments are valid during the call.
    let name = unsafe { CStr::from_ptr(name) }.to_bytes();
    // SAFETY: the same holds for the arrays.
    let (processes, infos) = unsafe { (slice(processes, process_count), slice(infos, info_count)) };
    let completion = Completion::new(callback, state);
    match operation {
        ffi::GROUP_CONSTRUCT => construct(&context, name, processes, infos, completion),
        ffi::GROUP_DESTRUCT => {
            lock(&GROUPS).remove(name);
            // libpmix 5.0 takes a group with a whole job in it for local on some nodes, and asks
            // twice about a local one unless it is answered at once.
            let is_whole = |process: &Proc| process.rank == ffi::RANK_WILDCARD;
            if is_set(infos, key::GROUP_LOCAL_ONLY) || processes.iter().any(is_whole) {
                return ffi::OPERATION_SUCCEEDED;
            }
            let kind = [b"destruct ", name].concat();
            let done = |status, _| completion.infos(move |_| status);
            enter(&kind, (processes, infos), Vec::new(), done);
        }
        _ => return ffi::ERR_NOT_SUPPORTED,
    }
    ffi::SUCCESS
}

/// Each node proposes a context id that no other can, and the lowest is taken.
fn construct(
    context: &Context,
    name: &[u8],
    processes: &[Proc],
    infos: &[Info],
    completion: Completion<InfoFn>,
) {
    static PROPOSALS: AtomicU32 = AtomicU32::new(0);

    let node = context.jobs.all().first().map_or(0, |job| job.spec.node);
    let proposal = u64::from(node + 1) << 32 | u64::from(PROPOSALS.fetch_add(1, Ordering::Relaxed));
    // SAFETY: libpmix made the value.
    let own = find(infos, key::GROUP_ENDPT_DATA).and_then(|value| unsafe { value.bytes() });
    let contribution = postcard::to_stdvec(&(proposal, own.unwrap_or_default()))
        .expect("a number and bytes always serialise");
    let kind = [b"construct ", name].concat();
    let (name, members) = (name.to_vec(), processes.to_vec());
    let done = move |status, data: Vec<u8>| {
        completion.infos(move |list| {
            let (mut id, mut endpoints, mut rest) = (u64::MAX, Vec::new(), &data[..]);
            while let Ok(((proposal, part), more)) = postcard::take_from_bytes::<(u64, &[u8])>(rest)
            {
                (id, rest) = (id.min(proposal), more);
                endpoints.extend_from_slice(part);
            }
            if status == ffi::SUCCESS {
                lock(&GROUPS).insert(name, members.clone());
                list.size(key::GROUP_CONTEXT_ID, id as usize)
                    .array(key::GROUP_MEMBERSHIP, ffi::PROC, members)
                    .malloc_bytes(key::GROUP_ENDPT_DATA, &endpoints);
            }
            status
        })
    };
    enter(&kind, (processes, infos), contribution, done);
}
