//! Handles the upcalls for `PMIx_Publish`, `PMIx_Lookup` and `PMIx_Unpublish`.

use std::ffi::c_char;
use std::time::Duration;

use super::completion::{Completion, ask_host, status_of};
use crate::pmix::ffi::{
    self, Info, LookupFn, OpFn, Opaque, PData, Proc, Status, Value, key, slice,
};
use crate::pmix::globals::library;
use crate::pmix::info::{self, Unpacked, find, number, strings};
use crate::request::{PACKED_VALUE, TEXT_VALUE};
use crate::{Answer, DataRange, Persistence, Published, Request};

fn complete(completion: Completion<Option<OpFn>>, answer: Option<Answer>) {
    completion.status(status_of(answer.as_ref()));
}

/// # Safety
/// libpmix made the infos.
unsafe fn publish_request(infos: &[Info]) -> Result<Request, Status> {
    let pmix = &library().ok_or(ffi::ERR_UNREACH)?.pmix;
    let directives = [
        key::RANGE,
        key::PERSISTENCE,
        key::TIMEOUT,
        key::USERID,
        key::GRPID,
    ];
    let mut entries = Vec::new();
    for info in infos {
        // The standard keeps this prefix for directives.
        if info.key.starts_with(b"pmix.") {
            if info.flags & ffi::INFO_REQD != 0 && !directives.iter().any(|key| info.is(key)) {
                return Err(ffi::ERR_NOT_SUPPORTED);
            }
            continue;
        }
        // SAFETY: this function's contract requires it.
        let value = match unsafe { info.value.text() } {
            Some(text) => [&[TEXT_VALUE], text.as_encoded_bytes()].concat(),
            None => {
                let packed = info::pack(pmix, std::slice::from_ref(info)).pop();
                [vec![PACKED_VALUE], packed.ok_or(ffi::ERR_BAD_PARAM)?].concat()
            }
        };
        entries.push((info.name(), value));
    }
    let data_range = match number(infos, key::RANGE).map(|range| range as u8) {
        Some(ffi::RANGE_PROC_LOCAL) => DataRange::Rank,
        Some(ffi::RANGE_LOCAL) => DataRange::Node,
        Some(ffi::RANGE_NAMESPACE) => DataRange::Job,
        Some(ffi::RANGE_CUSTOM) => return Err(ffi::ERR_NOT_SUPPORTED),
        _ => DataRange::All,
    };
    let persistence = match number(infos, key::PERSISTENCE).map(|kind| kind as u8) {
        Some(ffi::PERSIST_FIRST_READ) => Persistence::FirstRead,
        Some(ffi::PERSIST_PROC) => Persistence::Rank,
        Some(ffi::PERSIST_APP) | None => Persistence::Job,
        Some(_) => Persistence::All,
    };
    Ok(Request::Publish {
        entries,
        data_range,
        persistence,
    })
}

pub(super) unsafe extern "C" fn publish(
    process: *const Proc,
    infos: *const Info,
    count: usize,
    callback: Option<OpFn>,
    state: Opaque,
) -> Status {
    // SAFETY: libpmix's arguments are valid during the call.
    unsafe {
        let request = publish_request(slice(infos, count));
        ask_host(process, request, (callback, state), complete)
    }
}

/// # Safety
/// As for [`strings`].
unsafe fn names(keys: *const *const c_char) -> Vec<String> {
    // SAFETY: this function's contract requires it.
    let keys = unsafe { strings(keys) }.into_iter();
    keys.map(|key| key.to_string_lossy().into()).collect()
}

pub(super) unsafe extern "C" fn unpublish(
    process: *const Proc,
    keys: *const *const c_char,
    _: *const Info,
    _: usize,
    callback: Option<OpFn>,
    state: Opaque,
) -> Status {
    // SAFETY: libpmix's arguments are valid during the call.
    unsafe {
        let request = Ok(Request::Unpublish(names(keys)));
        ask_host(process, request, (callback, state), complete)
    }
}

pub(super) unsafe extern "C" fn lookup(
    process: *const Proc,
    keys: *const *const c_char,
    infos: *const Info,
    count: usize,
    callback: LookupFn,
    state: Opaque,
) -> Status {
    // SAFETY: libpmix's arguments are valid during the call.
    let (keys, infos) = unsafe { (names(keys), slice(infos, count)) };
    let all = keys.len() as u32;
    // The standard makes it a count, of which 0 means all. Open MPI sends a flag.
    let at_least = find(infos, key::WAIT).map_or(0, |wait| match wait.number() {
        Some(count @ 1..) => count.min(all.into()) as u32,
        Some(_) => all,
        None => all * u32::from(wait.is_true()),
    });
    let seconds = number(infos, key::TIMEOUT).filter(|&seconds| seconds > 0);
    let request = Request::Lookup {
        keys,
        at_least,
        timeout: seconds.map(|seconds| Duration::from_secs(seconds as u64)),
    };
    // SAFETY: libpmix's arguments are valid during the call.
    unsafe { ask_host(process, Ok(request), (callback, state), complete_lookup) }
}

fn complete_lookup(completion: Completion<LookupFn>, answer: Option<Answer>) {
    completion.with(|pmix, callback, state| {
        let (mut status, mut found) = (status_of(answer.as_ref()), Vec::new());
        if let Some(Answer::Found(all)) = answer {
            found = all;
        }
        // The values point into these.
        let (mut texts, mut unpacked) = (Vec::new(), Vec::new());
        let describe = |Published { key, value, owner }| {
            let value = match value.split_first()? {
                (&TEXT_VALUE, text) => {
                    texts.push([text, b"\0"].concat());
                    let pointer = texts.last()?.as_ptr().cast();
                    Value::new(ffi::STRING, |data| data.pointer = pointer)
                }
                (_, packed) => {
                    unpacked.push(Unpacked::new(pmix, vec![packed.into()])?);
                    unpacked.last()?.infos.first()?.value
                }
            };
            let rank = owner.rank.unwrap_or(ffi::RANK_WILDCARD);
            Some(PData {
                process: Proc::new(owner.job.as_bytes(), rank),
                key: ffi::terminated(key.as_bytes()),
                value,
            })
        };
        let data: Vec<_> = found.into_iter().filter_map(describe).collect();
        if data.is_empty() && status == ffi::SUCCESS {
            status = ffi::ERR_NOT_FOUND;
        }
        // SAFETY: the callback is called once with its own state, and copies the data.
        unsafe { callback(status, data.as_ptr(), data.len(), state) };
    });
}
