//! libpmix's name service and job control, in the launcher's terms.

use std::ffi::c_char;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::time::Duration;

use super::callbacks::{job_of, owner, slice};
use super::ffi::{self, Info, InfoFn, LookupFn, OpFn, Opaque, PData, Proc, Status, key};
use super::finish::{Unfinished, status_of};
use super::info::{self, Unpacked, find, strings};
use crate::context::Context;
use crate::request::{PACKED_VALUE, TEXT_VALUE};
use crate::{Answer, Audience, Lifetime, Peer, Published, Reply, Request};

/// Puts a request to the host for `process`. `done` is called exactly if this gives success.
///
/// # Safety
/// `process` is null or valid.
pub(super) unsafe fn ask<F: Copy + Send + 'static>(
    process: *const Proc,
    request: Result<Request, Status>,
    (callback, state): (F, Opaque),
    done: impl FnOnce(Unfinished<F>, Option<Answer>) + Send + 'static,
) -> Status {
    // SAFETY: by this function's contract.
    match (unsafe { job_of(process) }, request) {
        (None, _) => ffi::ERR_NOT_FOUND,
        (_, Err(status)) => status,
        (Some((context, job, rank)), Ok(request)) => {
            let unfinished = Unfinished::new(&context, callback, state);
            let reply = Reply::new(move |answer| done(unfinished, answer));
            context.host.ask(job.id.rank(rank), request, reply);
            ffi::SUCCESS
        }
    }
}

fn confirm(unfinished: Unfinished<Option<OpFn>>, answer: Option<Answer>) {
    unfinished.status(status_of(answer.as_ref()));
}

fn number(infos: &[Info], key: &str) -> Option<i64> {
    find(infos, key)?.number()
}

/// # Safety
/// libpmix made the infos.
unsafe fn publication(infos: &[Info]) -> Result<Request, Status> {
    let (_, pmix) = owner().ok_or(ffi::ERR_UNREACH)?;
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
        // SAFETY: by this function's contract.
        let value = match unsafe { info.value.text() } {
            Some(text) => [&[TEXT_VALUE], text.to_bytes()].concat(),
            None => {
                let packed = info::pack(pmix, std::slice::from_ref(info)).pop();
                [vec![PACKED_VALUE], packed.ok_or(ffi::ERR_BAD_PARAM)?].concat()
            }
        };
        entries.push((info.name(), value));
    }
    let audience = match number(infos, key::RANGE).map(|range| range as u8) {
        Some(ffi::RANGE_PROC_LOCAL) => Audience::Rank,
        Some(ffi::RANGE_LOCAL) => Audience::Node,
        Some(ffi::RANGE_NAMESPACE) => Audience::Job,
        Some(ffi::RANGE_CUSTOM) => return Err(ffi::ERR_NOT_SUPPORTED),
        _ => Audience::All,
    };
    let lifetime = match number(infos, key::PERSISTENCE).map(|kind| kind as u8) {
        Some(ffi::PERSIST_FIRST_READ) => Lifetime::FirstRead,
        Some(ffi::PERSIST_PROC) => Lifetime::Rank,
        Some(ffi::PERSIST_APP) | None => Lifetime::Job,
        Some(_) => Lifetime::All,
    };
    Ok(Request::Publish {
        entries,
        audience,
        lifetime,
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
        let request = publication(slice(infos, count));
        ask(process, request, (callback, state), confirm)
    }
}

/// # Safety
/// As for [`strings`].
unsafe fn names(keys: *const *const c_char) -> Vec<String> {
    // SAFETY: by this function's contract.
    let keys = unsafe { strings(keys) }.into_iter();
    keys.map(|key| String::from_utf8_lossy(key.as_bytes()).into())
        .collect()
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
        ask(process, request, (callback, state), confirm)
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
    // SAFETY: as above.
    unsafe { ask(process, Ok(request), (callback, state), hand_over) }
}

fn hand_over(unfinished: Unfinished<LookupFn>, answer: Option<Answer>) {
    unfinished.with(|pmix, callback, state| {
        let (mut status, mut found) = (status_of(answer.as_ref()), Vec::new());
        if let Some(Answer::Found(all)) = answer {
            found = all;
        }
        // What the values point to.
        let (mut texts, mut unpacked) = (Vec::new(), Vec::new());
        let describe = |Published { key, value, owner }| {
            let value = match value.split_first()? {
                (&TEXT_VALUE, text) => {
                    texts.push([text, b"\0"].concat());
                    ffi::Value::pointing(ffi::STRING, texts.last()?.as_ptr().cast())
                }
                (_, packed) => {
                    unpacked.push(Unpacked::new(pmix, vec![packed.into()])?);
                    unpacked.last()?.infos.first()?.value
                }
            };
            Some(PData {
                process: Proc::new(
                    owner.job.as_bytes(),
                    owner.rank.unwrap_or(ffi::RANK_WILDCARD),
                ),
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

/// The signal that the directives ask for, and whether it dismisses its targets.
fn signal_of(directives: &[Info]) -> Result<(i32, bool), Status> {
    let flags = [
        (key::JOB_CTRL_KILL, (libc::SIGKILL, true)),
        (key::JOB_CTRL_TERMINATE, (libc::SIGTERM, true)),
        (key::JOB_CTRL_PAUSE, (libc::SIGSTOP, false)),
        (key::JOB_CTRL_RESUME, (libc::SIGCONT, false)),
    ];
    let is_set = |key| find(directives, key).is_some_and(|value| value.is_true());
    match (
        number(directives, key::JOB_CTRL_SIGNAL),
        flags.iter().find(|(key, _)| is_set(key)),
    ) {
        (_, Some(&(_, signal))) => Ok(signal),
        (Some(signal), _) if (1..=libc::SIGRTMAX().into()).contains(&signal) => {
            Ok((signal as i32, false))
        }
        (Some(_), _) => Err(ffi::ERR_BAD_PARAM),
        (None, None) => Err(ffi::ERR_NOT_SUPPORTED),
    }
}

fn peers(context: &Arc<Context>, processes: &[Proc]) -> Result<Vec<Peer>, Status> {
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
        let Some((context, job, _)) = job_of(process) else {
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
        ask(process, request, (callback, state), |unfinished, answer| {
            unfinished.infos(move |_| status_of(answer.as_ref()))
        })
    }
}
