//! Leaves copies of the topology's XML out of jobs whose ranks can map the topology from a file.
//!
//! libpmix leaks a job's whole information whenever a rank of another job asks about it.

use std::path::Path;
use std::ptr::null_mut;

use super::Shortcut;
use crate::pmix::info::InfoList;
use crate::pmix::library::Library;

/// Withholds these keys from later jobs, if libpmix has made that file in its `folder`.
pub(crate) fn withdraw(library: &Library, folder: &Path, keys: &[&str]) {
    if library.version.allows(Shortcut::TopologyCopies) && folder.join("hwloc.sm").exists() {
        for key in keys {
            let mut list = InfoList::default();
            list.flag(key, true);
            // SAFETY: without a callback, it returns when it has read the key.
            unsafe { (library.pmix.deregister_resources)(list.as_ptr(), 1, None, null_mut()) };
        }
    }
}
