//! Finding and loading libpmix.

use std::ffi::CStr;
use std::path::{Path, PathBuf};

use super::ffi::{Hwloc, Pmix, Status};
use crate::Error;

pub(crate) const SONAME: &str = "libpmix.so.2";
const OLDEST: (u32, u32) = (4, 2);
/// The files of the releases whose clients are known to need no more than the variables that we
/// write without loading them: 4.2.2 and 5.0.8.
const TESTED: [&str; 2] = ["libpmix.so.2.6.2", "libpmix.so.2.13.8"];
/// The files of libpmix 5 are `libpmix.so.2.13.0` and up.
const FIRST_OF_FIVE: u32 = 13;
const ADVICE: &str = "install libpmix 4.2 or later (Debian, Ubuntu: libpmix2 or libpmix2t64; \
                      RHEL, Fedora: pmix), or add its folder to LD_LIBRARY_PATH";

/// The path of libpmix if it is a tested release, found without the cost of loading it.
pub(super) fn find_tested(chosen: Option<&Path>) -> Option<PathBuf> {
    let path = match chosen {
        Some(path) => path.to_owned(),
        None => {
            let search = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
            let system = [
                format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH),
                "/usr/lib64".into(),
                "/usr/lib".into(),
            ];
            let folders = std::env::split_paths(&search).filter(|folder| folder.is_absolute());
            let mut files = folders
                .chain(system.map(PathBuf::from))
                .map(|folder| folder.join(SONAME));
            files.find(|file| file.exists())?
        }
    };
    // Not the link's target, which may be renamed by an upgrade while the job runs.
    is_tested(&path).then_some(path)
}

fn file_name(path: &Path) -> Option<String> {
    Some(path.canonicalize().ok()?.file_name()?.to_str()?.into())
}

pub(super) fn is_tested(path: &Path) -> bool {
    file_name(path).is_some_and(|name| TESTED.contains(&name.as_str()))
}

/// Whether the ranks' own libpmix is to serve them in place of ours. libpmix 4 and 5 do not
/// understand each other's groups, on which Open MPI's sessions are built.
pub(super) fn serves_better(theirs: &Path, ours: &Path) -> bool {
    let is_five = |path: &Path| {
        let minor = file_name(path)?.split('.').nth(3)?.parse::<u32>().ok()?;
        Some(minor >= FIRST_OF_FIVE)
    };
    match (is_five(theirs), is_five(ours)) {
        (Some(true), Some(false)) => true,
        (Some(false), Some(true)) => is_tested(theirs),
        _ => false,
    }
}

/// Loads this libpmix or the system's, and gives its version; or why it cannot serve and, after a
/// semicolon, the way out.
#[doc(hidden)] // For prun's doctor.
pub fn pmix_version(path: Option<&Path>) -> Result<String, String> {
    Ok(version(&Library::open(path)?.pmix))
}

fn version(pmix: &Pmix) -> String {
    // SAFETY: it returns a static string.
    let version = unsafe { CStr::from_ptr((pmix.version)()) };
    version.to_string_lossy().into()
}

pub(super) struct Library {
    pub(super) pmix: Pmix,
    /// `None` where hwloc is linked into libpmix and hidden.
    pub(super) hwloc: Option<Hwloc>,
}

impl Library {
    /// Loads libpmix for the rest of the process's life: it leaves destructors behind.
    pub(super) fn load(path: Option<&Path>) -> Result<&'static Self, Error> {
        Self::open(path).map_err(|why| Error::Pmix(format!("this program needs PMIx, but {why}")))
    }

    fn open(path: Option<&Path>) -> Result<&'static Self, String> {
        let unusable = |why: String| format!("{why}; {ADVICE}");
        // SAFETY: loading runs libpmix's constructors, which have no preconditions.
        let library = unsafe { libloading::Library::new(path.unwrap_or(Path::new(SONAME))) };
        let library =
            library.map_err(|error| unusable(format!("libpmix cannot be loaded ({error})")))?;
        let library = Box::leak(Box::new(library));
        let pmix = Pmix::find(library)
            .map_err(|error| unusable(format!("libpmix is too old ({error})")))?;
        let version = version(&pmix);
        if release(&version).is_some_and(|release| release < OLDEST) {
            return Err(unusable(format!("libpmix is too old ({version})")));
        }
        tracing::debug!(%version, "loaded libpmix");
        Ok(Box::leak(Box::new(Self {
            pmix,
            hwloc: Hwloc::find(library).ok(),
        })))
    }

    /// Turns the status of a call that was to `action` into a result.
    pub(super) fn check(&self, action: &str, status: Status) -> Result<(), Error> {
        if matches!(
            status,
            super::ffi::SUCCESS | super::ffi::OPERATION_SUCCEEDED
        ) {
            return Ok(());
        }
        // SAFETY: it returns a static string for any status.
        let reason = unsafe { CStr::from_ptr((self.pmix.error_string)(status)) }.to_string_lossy();
        Err(Error::Pmix(format!("libpmix could not {action}: {reason}")))
    }
}

/// The first two numbers of `OpenPMIx 4.2.2 (PMIx Standard: ...)`.
fn release(version: &str) -> Option<(u32, u32)> {
    let mut numbers = version
        .split(|c: char| !c.is_ascii_digit())
        .filter_map(|digits| digits.parse().ok());
    numbers.next().zip(numbers.next())
}
