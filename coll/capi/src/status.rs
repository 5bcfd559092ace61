//! Status codes and the latest failure's text: `prun/status.h`.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};

const OTHER: c_int = -1;
const ARGUMENT: c_int = -2;
const SETTING: c_int = -3;
const PEER_LOST: c_int = -4;
const MISMATCH: c_int = -5;
const TIMEOUT: c_int = -6;
const DEVICE: c_int = -7;
const TRUNCATED: c_int = -8;
const CANCELLED: c_int = -9;
const REFUSED: c_int = -10;

thread_local!(static LAST: RefCell<CString> = RefCell::default());

/// A failure whose text has been stored.
pub(crate) struct Failure(c_int);

pub(crate) type Result<T = ()> = std::result::Result<T, Failure>;

impl Failure {
    #[cold]
    fn new(code: c_int, text: impl ToString) -> Self {
        let text = CString::new(text.to_string().replace('\0', " ")).unwrap_or_default();
        // Calls from an exit handler may come after this thread's storage has gone.
        let _ = LAST.try_with(|last| last.replace(text));
        Self(code)
    }

    pub(crate) fn argument(text: impl ToString) -> Self {
        Self::new(ARGUMENT, text)
    }

    pub(crate) fn null(what: &str) -> Self {
        Self::argument(format!("{what} is NULL"))
    }
}

impl From<prun_coll::Error> for Failure {
    fn from(error: prun_coll::Error) -> Self {
        use prun_coll::ErrorKind as Kind;
        let code = match error.kind() {
            Kind::Argument => ARGUMENT,
            Kind::Setting => SETTING,
            Kind::MemberLost => PEER_LOST,
            Kind::Mismatch => MISMATCH,
            Kind::Timeout => TIMEOUT,
            Kind::Device => DEVICE,
            _ => OTHER,
        };
        Self::new(code, error)
    }
}

impl From<prun_transport::Error> for Failure {
    fn from(error: prun_transport::Error) -> Self {
        use prun_transport::Error;
        let code = match error {
            Error::Invalid(_) | Error::NoSuchRank { .. } => ARGUMENT,
            Error::Setting { .. } => SETTING,
            Error::PeerLost { .. } => PEER_LOST,
            Error::Truncated { .. } => TRUNCATED,
            Error::Cancelled => CANCELLED,
            Error::Refused { .. } => REFUSED,
            _ => OTHER,
        };
        Self::new(code, error)
    }
}

/// Runs the body of an exported function, and keeps a panic from reaching C.
#[inline(always)]
pub(crate) fn status(body: impl FnOnce() -> Result) -> c_int {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => 0,
        Ok(Err(failure)) => failure.0,
        Err(_) => Failure::new(OTHER, "libprun_comm met an internal error").0,
    }
}

/// As `status`, for a function that returns a number when it succeeds.
#[inline]
pub(crate) fn answer(body: impl FnOnce() -> Result<usize>) -> c_int {
    let mut number = 0;
    match status(|| body().map(|answer| number = answer as c_int)) {
        0 => number,
        code => code,
    }
}

#[unsafe(no_mangle)]
extern "C" fn prun_last_error() -> *const c_char {
    LAST.try_with(|last| last.borrow().as_ptr())
        .unwrap_or(c"".as_ptr())
}
