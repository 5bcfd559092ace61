//! Loads libpmix.

use std::ffi::CStr;
use std::path::Path;

use super::ffi::{self, Hwloc, Pmix, Status};
use super::shortcuts::Version;
use crate::{Error, LibpmixError};

pub(crate) const SONAME: &str = "libpmix.so.2";
const OLDEST: Version = Version([4, 2, 0]);

/// Loads this libpmix or the system's, and returns its version.
pub fn pmix_version(path: Option<&Path>) -> Result<String, LibpmixError> {
    Ok(version_text(&Library::load(path)?.pmix))
}

fn version_text(pmix: &Pmix) -> String {
    // SAFETY: it returns a static string.
    let version = unsafe { CStr::from_ptr((pmix.version)()) };
    version.to_string_lossy().into()
}

pub(crate) struct Library {
    pub(crate) version: Version,
    pub(crate) pmix: Pmix,
    /// hwloc's functions, or `None` where hwloc is linked into libpmix and hidden.
    pub(crate) hwloc: Option<Hwloc>,
}

impl Library {
    /// Loads libpmix for the rest of the process's life: it leaves destructors behind.
    pub(crate) fn load(path: Option<&Path>) -> Result<&'static Self, LibpmixError> {
        // SAFETY: loading runs libpmix's constructors, which have no preconditions.
        let library = unsafe { libloading::Library::new(path.unwrap_or(Path::new(SONAME))) };
        let library = library.map_err(|error| LibpmixError::NotLoaded(error.to_string()))?;
        let library = Box::leak(Box::new(library));
        let pmix = Pmix::find(library).map_err(|error| LibpmixError::TooOld(error.to_string()))?;
        let text = version_text(&pmix);
        let version = match Version::parse(&text) {
            Some(version) if version < OLDEST => return Err(LibpmixError::TooOld(text)),
            version => version.unwrap_or_default(),
        };
        tracing::debug!(version = %text, "loaded libpmix");
        let hwloc = Hwloc::find(library).ok();
        Ok(Box::leak(Box::new(Self {
            version,
            pmix,
            hwloc,
        })))
    }

    /// Turns the status of a call that was to `action` into a result.
    pub(crate) fn check(&self, action: &'static str, status: Status) -> Result<(), Error> {
        if matches!(status, ffi::SUCCESS | ffi::OPERATION_SUCCEEDED) {
            return Ok(());
        }
        // SAFETY: it returns a static string for any status.
        let reason = unsafe { CStr::from_ptr((self.pmix.error_string)(status)) }.to_string_lossy();
        Err(Error::PmixCall(action, reason.into()))
    }
}
