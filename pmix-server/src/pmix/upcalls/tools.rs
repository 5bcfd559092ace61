//! Handles the upcalls for a tool's connection and for its events.

use std::sync::atomic::{AtomicU32, Ordering};

use super::job_control::peers;
use crate::context::Context;
use crate::pmix::ffi::{self, Info, Opaque, Proc, Status, ToolFn, key, slice};
use crate::pmix::globals::OWNER;
use crate::pmix::info::{find, number};
use crate::pmix::libpmix_server::server_process;
use crate::{Reply, Request};

/// Admits a tool under its own name, or gives it one.
pub(super) unsafe extern "C" fn tool_connected(
    infos: *const Info,
    count: usize,
    callback: ToolFn,
    state: Opaque,
) {
    static TOOLS: AtomicU32 = AtomicU32::new(0);
    // Anyone may have called at libpmix's own port. Such a caller is left waiting, since libpmix 4.2
    // corrupts its lists when it refuses one.
    if !(OWNER.get()).is_some_and(|owner| owner.admits_tools.load(Ordering::SeqCst)) {
        return;
    }
    // SAFETY: libpmix's arguments are valid during the call, and it copies the name.
    unsafe {
        let infos = slice(infos, count);
        let name = find(infos, key::NSPACE).and_then(|value| value.text());
        let tool = match name.zip(number(infos, key::RANK)) {
            Some((name, rank)) => Proc::new(name.as_encoded_bytes(), rank as u32),
            None => {
                let number = TOOLS.fetch_add(1, Ordering::Relaxed);
                Proc::new(format!("prun-tool-{number}").as_bytes(), 0)
            }
        };
        callback(ffi::SUCCESS, &tool, state);
    }
}

/// Takes an event in a server for a tool. Of the tool's events, only a release reaches the ranks,
/// and it does so as SIGCONT.
///
/// # Safety
/// libpmix made the infos.
pub(super) unsafe fn handle_event(
    context: &Context,
    code: Status,
    source: Option<&Proc>,
    infos: &[Info],
) -> Status {
    let server = server_process(0);
    let is_server = |process: &Proc| process.namespace() == server.namespace();
    if source.is_some_and(is_server) {
        return ffi::OPERATION_SUCCEEDED;
    }
    if code != ffi::DEBUGGER_RELEASE {
        return ffi::ERR_NOT_SUPPORTED;
    }
    let range = find(infos, key::EVENT_CUSTOM_RANGE);
    let Some(first) = context.jobs.all().into_iter().next() else {
        // This releases the launcher, and libpmix has seen to that.
        return ffi::OPERATION_SUCCEEDED;
    };
    let mut targets = match range {
        // SAFETY: this function's contract requires it.
        Some(range) => unsafe { range.items::<Proc>(ffi::PROC) }.to_vec(),
        None => vec![Proc::new(first.spec.name.as_bytes(), ffi::RANK_WILDCARD)],
    };
    targets.retain(|target| !is_server(target));
    match peers(context, &targets) {
        Ok(targets) => {
            let request = Request::Signal {
                targets,
                signal: libc::SIGCONT,
                dismiss: false,
            };
            (context.host).ask(first.id.rank(0), request, Reply::new(drop));
            ffi::OPERATION_SUCCEEDED
        }
        Err(status) => status,
    }
}
