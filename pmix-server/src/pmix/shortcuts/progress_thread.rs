//! Runs our own code on libpmix's progress thread, for which libpmix has no call.
//!
//! Several of its callbacks write to a client's queue without a lock, though the standard lets any
//! thread call them. Deregistering a client calls back on that thread even if there is no such client.

use super::Shortcut;
use crate::pmix::ffi::{Opaque, Pmix, Proc, Status};
use crate::pmix::library::Library;
use crate::pmix::upcalls::completion::Task;

pub(crate) fn run(library: &'static Library, task: Task) {
    unsafe extern "C" fn arrived(_: Status, task: Opaque) {
        // SAFETY: it is the box made below, and libpmix calls back once.
        let (pmix, task) = *unsafe { Box::from_raw(task.cast::<(&Pmix, Task)>()) };
        task(pmix);
    }
    let pmix = &library.pmix;
    if !library.version.allows(Shortcut::ProgressThread) {
        return task(pmix);
    }
    let task = Box::into_raw(Box::new((pmix, task))).cast();
    // SAFETY: libpmix copies the name.
    unsafe { (pmix.deregister_client)(&Proc::new(b"prun nobody", 0), Some(arrived), task) };
}
