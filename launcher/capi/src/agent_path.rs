//! Finds the `prun` binary that came with this library. Other packages install one too,
//! so PATH is not searched.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

/// The binary's paths from a library in a build folder, in `lib`, and in `lib/ARCHITECTURE`.
const RELATIVE_PATHS: [&str; 3] = ["prun", "../bin/prun", "../../bin/prun"];

static FOLDER: OnceLock<PathBuf> = OnceLock::new();

/// The loader may know the library by a relative path, which holds only until the next `chdir`.
#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = record_folder;

extern "C" fn record_folder() {
    // SAFETY: zeros are null pointers, and dladdr gives a name that lasts until unloading.
    let name = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr(record_folder as *const _, &mut info) == 0 || info.dli_fname.is_null() {
            return;
        }
        CStr::from_ptr(info.dli_fname)
    };
    if let Ok(mut path) = Path::new(OsStr::from_bytes(name.to_bytes())).canonicalize() {
        path.pop();
        let _ = FOLDER.set(path);
    }
}

/// Where there is no binary, this returns its usual path, for the failure to name.
pub(crate) fn find() -> Option<PathBuf> {
    let folder = FOLDER.get()?;
    let places = RELATIVE_PATHS.map(|place| folder.join(place));
    let found = places.iter().find(|path| path.is_file());
    let path = found.unwrap_or(&places[1]);
    Some(path.canonicalize().unwrap_or_else(|_| path.clone()))
}
