//! The node's topology for libpmix, and each rank's place in it.

use std::ffi::{CString, c_void};
use std::ptr;

use super::ffi::{self, Hwloc, Pmix, Sourced};
use super::info::take_string;

const HWLOC_TOPOLOGY_FLAG_IS_THISSYSTEM: std::ffi::c_ulong = 2;

/// An hwloc topology made from `xml`. libpmix keeps pointing to it, so it is never freed.
pub(super) fn from_xml(hwloc: &Hwloc, xml: &str) -> Option<*mut c_void> {
    let xml = CString::new(xml).ok()?;
    let length = xml.as_bytes_with_nul().len().try_into().ok()?;
    let mut topology = ptr::null_mut();
    // SAFETY: hwloc's documented order of calls; `xml` outlives the load.
    unsafe {
        if (hwloc.init)(&mut topology) != 0 {
            return None;
        }
        if (hwloc.set_xml)(topology, xml.as_ptr(), length) == 0
            && (hwloc.set_flags)(topology, HWLOC_TOPOLOGY_FLAG_IS_THISSYSTEM) == 0
            && (hwloc.load)(topology) == 0
        {
            return Some(topology);
        }
        (hwloc.destroy)(topology);
    }
    None
}

/// `PMIX_CPUSET`'s form of a list of CPUs.
pub(super) fn cpuset(cpus: &str) -> String {
    format!("hwloc:{cpus}")
}

/// The sockets, caches and cores that `cpus` touch, as `PMIX_LOCALITY_STRING` names them.
/// libpmix must be running.
pub(super) fn locality(pmix: &Pmix, cpus: &str) -> Option<CString> {
    let mut text = CString::new(cpuset(cpus)).ok()?.into_bytes_with_nul();
    let mut set = Sourced {
        source: ptr::null(),
        object: ptr::null_mut(),
    };
    let mut locality = ptr::null_mut();
    // SAFETY: `text` is writable, as libpmix needs in spite of its prototype. The set is
    // destructed only if it was made, and the string is ours to free.
    unsafe {
        if (pmix.parse_cpuset)(text.as_mut_ptr().cast(), &mut set) != ffi::SUCCESS {
            return None;
        }
        (pmix.locality_string)(&set, &mut locality);
        (pmix.cpuset_destruct)(&mut set);
        take_string(locality)
    }
}
