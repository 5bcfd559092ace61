//! Safe types for C's arguments. Only calls from C make these pointers, under the header's rules.

use std::ffi::{CStr, CString, OsStr, c_char, c_int};
use std::os::unix::ffi::OsStrExt;
use std::ptr::{self, NonNull};
use std::time::Duration;

use crate::status::{Failure, Result};

pub(crate) fn non_null<T>(pointer: Option<T>, what: &str) -> Result<T> {
    pointer.ok_or_else(|| Failure::argument(format!("{what} is NULL")))
}

/// A C string that lasts for the call, or NULL.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Text<'a>(Option<NonNull<c_char>>, std::marker::PhantomData<&'a CStr>);

impl<'a> Text<'a> {
    pub(crate) fn get(self) -> Option<&'a OsStr> {
        // SAFETY: the header asks for a C string that lasts for the call.
        let text = unsafe { CStr::from_ptr(self.0?.as_ptr()) };
        Some(OsStr::from_bytes(text.to_bytes()))
    }
}

/// A list of C strings that ends with NULL, or NULL.
#[repr(transparent)]
pub(crate) struct Texts<'a>(Option<NonNull<Text<'a>>>);

impl<'a> Iterator for Texts<'a> {
    type Item = &'a OsStr;

    fn next(&mut self) -> Option<&'a OsStr> {
        let entry = self.0?;
        // SAFETY: an entry that is not NULL has another after it.
        unsafe {
            let text = entry.read().get()?;
            self.0 = Some(entry.add(1));
            Some(text)
        }
    }
}

/// A place for a result, which may hold anything beforehand; or NULL.
#[repr(transparent)]
pub(crate) struct Out<T: Copy>(Option<NonNull<T>>);

impl<T: Copy> Out<T> {
    pub(crate) fn is_wanted(&self) -> bool {
        self.0.is_some()
    }

    pub(crate) fn put(&self, value: T) {
        if let Some(place) = self.0 {
            // SAFETY: the header asks for a pointer to writable memory of this type.
            unsafe { place.write(value) }
        }
    }
}

impl<T> Out<*mut T> {
    /// Refuses a NULL pointer, and stores NULL for the case that no handle follows.
    pub(crate) fn prepare(&self, what: &str) -> Result<()> {
        self.put(ptr::null_mut());
        non_null(self.0, &format!("the place for {what}")).map(drop)
    }

    pub(crate) fn deliver(&self, handle: T) -> c_int {
        if self.is_wanted() {
            self.put(Box::into_raw(Box::new(handle)));
        }
        0
    }
}

/// Makes a slice of C's pointer and count.
///
/// # Safety
/// Unless it is NULL, `start` must point to `count` items that last for `'a`.
pub(crate) unsafe fn items<'a, T>(start: *const T, count: usize, what: &str) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    if count > isize::MAX as usize / size_of::<T>() {
        let count = count as isize;
        return Err(Failure::argument(format!("the size of {what} is {count}")));
    }
    let start = non_null(NonNull::new(start.cast_mut()), what)?;
    // SAFETY: the caller promises `count` items at `start`.
    Ok(unsafe { std::slice::from_raw_parts(start.as_ptr(), count) })
}

/// Checks a position among `count` things.
pub(crate) fn index(number: c_int, count: usize, what: &str) -> Result<usize> {
    let index = usize::try_from(number).ok().filter(|&index| index < count);
    index.ok_or_else(|| {
        Failure::argument(format!(
            "there is no {what} {number}: there are {count}, counted from 0"
        ))
    })
}

/// Reads the time limit of a wait. A negative one means that there is none.
pub(crate) fn limit(seconds: f64) -> Result<Duration> {
    if seconds.is_nan() {
        return Err(Failure::argument("the time limit is not a number"));
    }
    Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
}

pub(crate) fn c_text(text: impl Into<Vec<u8>>) -> CString {
    let mut bytes = text.into();
    bytes.retain(|&byte| byte != 0);
    CString::new(bytes).unwrap_or_default()
}
