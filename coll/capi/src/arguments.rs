//! Checking what C passes, and giving it handles.
//!
//! A handle that C passes is null or one that we gave out, which is what `Option<&T>` and
//! `Option<Box<T>>` mean in this crate's signatures.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::{io, ptr};

use crate::status::{Failure, Result, status};

/// Where C wants a new handle.
pub(crate) type Out<'a, T> = Option<&'a mut MaybeUninit<Option<Box<T>>>>;

/// Stores what `make` gives; null if it fails.
pub(crate) fn deliver<T>(out: Out<T>, make: impl FnOnce() -> Result<Option<T>>) -> Result {
    let out = out
        .ok_or_else(|| Failure::null("the place for the result"))?
        .write(None);
    *out = make()?.map(Box::new);
    Ok(())
}

pub(crate) fn given<T>(handle: Option<T>, what: &str) -> Result<T> {
    handle.ok_or_else(|| Failure::null(what))
}

pub(crate) fn natural(number: c_int, what: &str) -> Result<usize> {
    number
        .try_into()
        .map_err(|_| Failure::argument(format!("{what} is {number}")))
}

pub(crate) fn release<T>(handle: Option<Box<T>>) {
    status(|| {
        drop(handle);
        Ok(())
    });
}

/// C's pointer and length as a slice's, which is never null.
#[inline]
pub(crate) fn bytes(start: *const c_void, len: usize) -> Result<*mut [u8]> {
    match (start.is_null(), len) {
        (_, 0) => Ok(ptr::slice_from_raw_parts_mut(ptr::dangling_mut(), 0)),
        (true, _) => Err(Failure::null("the buffer")),
        _ if len > isize::MAX as usize => {
            Err(Failure::argument(format!("the length is {}", len as isize)))
        }
        _ => Ok(ptr::slice_from_raw_parts_mut(start.cast_mut().cast(), len)),
    }
}

pub(crate) type Allgather = unsafe extern "C" fn(*const u8, *mut u8, usize, *mut c_void) -> c_int;

/// The caller's allgather as a closure. Its errors call it `subject`.
///
/// # Safety
/// It must take `context`, and keep to buffers of the lengths that the header gives.
pub(crate) unsafe fn exchange(
    allgather: Option<Allgather>,
    context: *mut c_void,
    subject: &'static str,
) -> Result<impl Fn(&[u8], &mut [u8]) -> io::Result<()>> {
    let allgather = given(allgather, "the allgather")?;
    Ok(move |own: &[u8], all: &mut [u8]| {
        // SAFETY: by this function's contract.
        match unsafe { allgather(own.as_ptr(), all.as_mut_ptr(), own.len(), context) } {
            0 => Ok(()),
            code => Err(io::Error::other(format!("{subject} returned {code}"))),
        }
    })
}
