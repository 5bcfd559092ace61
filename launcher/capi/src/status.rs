//! Status codes, and the latest failure's text.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;

use prun::FailureKind;

use crate::arguments::c_text;

pub(crate) const NOT_YET: c_int = 1;
pub(crate) const ENDED: c_int = 2;
pub(crate) const UNKNOWN: c_int = 3;
const OTHER: c_int = -1;
const ARGUMENT: c_int = -2;
const REQUEST: c_int = -3;
const HOST: c_int = -4;
const PROGRAM: c_int = -5;
const RANK: c_int = -6;
const TIMEOUT: c_int = -7;
const STOPPED: c_int = -8;

thread_local!(static LAST: RefCell<CString> = RefCell::default());

/// A failure whose text has been stored.
pub(crate) struct Failure(c_int);

pub(crate) type Result<T = c_int> = std::result::Result<T, Failure>;

impl Failure {
    fn new(code: c_int, text: impl ToString) -> Self {
        // Calls from an exit handler may come after this thread's storage has gone.
        let _ = LAST.try_with(|last| last.replace(c_text(text.to_string())));
        Self(code)
    }

    pub(crate) fn argument(text: impl ToString) -> Self {
        Self::new(ARGUMENT, text)
    }

    pub(crate) fn other(text: impl ToString) -> Self {
        Self::new(OTHER, text)
    }
}

impl From<prun::Failure> for Failure {
    fn from(failure: prun::Failure) -> Self {
        Self::new(code(failure.kind()), failure)
    }
}

pub(crate) fn code(kind: FailureKind) -> c_int {
    match kind {
        FailureKind::Request => REQUEST,
        FailureKind::Host => HOST,
        FailureKind::Program => PROGRAM,
        FailureKind::Rank(_) => RANK,
        FailureKind::Timeout => TIMEOUT,
        FailureKind::Stopped => STOPPED,
        _ => OTHER,
    }
}

/// Runs the body of an exported function, and keeps a panic from reaching C.
fn guard<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(body))
        .unwrap_or_else(|_| Err(Failure::other("libprun met an internal error")))
}

/// Runs the body of a function that returns a number, or a negative status.
pub(crate) fn status<T: From<c_int>>(body: impl FnOnce() -> Result<T>) -> T {
    guard(body).unwrap_or_else(|failure| failure.0.into())
}

/// Runs the body of a function that returns a pointer, or NULL.
pub(crate) fn pointer<T>(body: impl FnOnce() -> Result<*const T>) -> *const T {
    guard(body).unwrap_or(ptr::null())
}

pub(crate) fn release<T>(handle: Option<Box<T>>) {
    let _ = guard(|| {
        drop(handle);
        Ok(())
    });
}

#[unsafe(no_mangle)]
extern "C" fn prun_launch_error() -> *const c_char {
    LAST.try_with(|last| last.borrow().as_ptr())
        .unwrap_or(c"".as_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn prun_launch_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
