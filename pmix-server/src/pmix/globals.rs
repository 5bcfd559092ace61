//! Holds the state for libpmix's upcalls, which get no context. libpmix starts once in a process.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use super::Command;
use super::ffi::Proc;
use super::library::Library;
use crate::context::Context;
use crate::job::Job;
use crate::queue::Sender;

/// The server that has started libpmix.
pub(crate) struct Owner {
    pub(crate) context: Weak<Context>,
    pub(crate) library: &'static Library,
    pub(crate) commands: Sender<Command>,
    /// The server's own namespace, in which its rank is always 0.
    pub(crate) namespace: String,
    /// Whether only the proxy can reach libpmix by now, so that every caller is this user.
    pub(crate) admits_tools: AtomicBool,
}

pub(crate) static OWNER: OnceLock<Owner> = OnceLock::new();
/// The members of the PMIx groups that ranks of this node are in, by the group's name.
pub(crate) static GROUPS: Mutex<BTreeMap<Vec<u8>, Vec<Proc>>> = Mutex::new(BTreeMap::new());

pub(crate) fn context() -> Option<Arc<Context>> {
    OWNER.get()?.context.upgrade()
}

pub(crate) fn library() -> Option<&'static Library> {
    Some(OWNER.get()?.library)
}

pub(crate) fn post(command: Command) {
    OWNER.get().inspect(|owner| owner.commands.post(command));
}

/// Finds a process's job and rank.
///
/// # Safety
/// `process` is null or valid.
pub(crate) unsafe fn job_of(process: *const Proc) -> Option<(Arc<Context>, Arc<Job>, u32)> {
    // SAFETY: this function's contract requires it.
    let process = unsafe { process.as_ref() }?;
    let context = context()?;
    let job = context.jobs.named(process.namespace())?;
    Some((context, job, process.rank))
}

/// Like [`job_of`], but lets a server's tool act as the first job's rank 0.
///
/// # Safety
/// `process` is null or valid.
pub(crate) unsafe fn requester(process: *const Proc) -> Option<(Arc<Context>, Arc<Job>, u32)> {
    let of_tool = || {
        let context = context().filter(|context| context.config.tool.is_some())?;
        let first = context.jobs.all().into_iter().next()?;
        Some((context, first, 0))
    };
    // SAFETY: this function's contract requires it.
    unsafe { job_of(process) }.or_else(of_tool)
}
