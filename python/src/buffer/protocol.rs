//! The buffer protocol, which `bytes`, `array`, `mmap`, ctypes, NumPy and JAX speak.

use std::ffi::{CStr, c_char};

use prun_coll::Datatype;
use pyo3::exceptions::PyTypeError;
use pyo3::ffi;
use pyo3::prelude::*;

use super::{Array, Element, Number, Owner, not_contiguous};

/// The mark of this machine's byte order in a format.
const NATIVE_ORDER: u8 = if cfg!(target_endian = "little") {
    b'<'
} else {
    b'>'
};

/// An exported buffer. It is boxed because an exporter may make it point into itself.
pub(super) struct View(Box<ffi::Py_buffer>);

impl View {
    /// `None` if the object's type does not speak the protocol.
    #[inline]
    pub(super) fn of(object: &Bound<'_, PyAny>) -> Option<PyResult<Self>> {
        // SAFETY: the object is alive, and this thread is attached.
        if unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) } == 0 {
            return None;
        }
        let mut view = Box::new(ffi::Py_buffer::new());
        // SAFETY: as above, and the view stays at its address until it is released.
        let status =
            unsafe { ffi::PyObject_GetBuffer(object.as_ptr(), &mut *view, ffi::PyBUF_RECORDS_RO) };
        Some(match status {
            0 => Ok(Self(view)),
            _ => Err(PyErr::fetch(object.py())),
        })
    }

    #[inline]
    pub(super) fn into_array(self, name: &str) -> PyResult<Array> {
        let view = &*self.0;
        // SAFETY: the exporter has filled the view.
        if unsafe { ffi::PyBuffer_IsContiguous(view, b'C' as c_char) } == 0 {
            return Err(not_contiguous(name));
        }
        let format = match view.format.is_null() {
            true => b"B",
            // SAFETY: a format is a C string that lasts as long as its view.
            false => unsafe { CStr::from_ptr(view.format) }.to_bytes(),
        };
        let size = view.itemsize as usize;
        let element = element(format, size).ok_or_else(|| {
            PyTypeError::new_err(format!(
                "the {name} holds Python objects, which mean nothing to another process; pickle them into bytes"
            ))
        })?;
        Ok(Array {
            data: view.buf.cast(),
            len: (view.len as usize).checked_div(size).unwrap_or(0),
            element,
            is_writable: view.readonly == 0,
            is_on_gpu: false,
            _owner: Owner::View { _view: self },
        })
    }
}

impl Drop for View {
    fn drop(&mut self) {
        // SAFETY: the view was filled, and an array is dropped only by an attached thread.
        unsafe { ffi::PyBuffer_Release(&mut *self.0) }
    }
}

/// Reads a format in the syntax of the module `struct`. Gives `None` for one with Python objects.
#[inline]
fn element(format: &[u8], size: usize) -> Option<Element> {
    let number = match format {
        [b'@' | b'=' | NATIVE_ORDER, rest @ ..] => return element(rest, size),
        [b'?'] if size == 1 => return Some(Element::Bool),
        [b'b' | b'h' | b'i' | b'l' | b'q' | b'n'] => Number::Signed,
        [b'B' | b'H' | b'I' | b'L' | b'Q' | b'N' | b'c'] => Number::Unsigned,
        [b'e' | b'f' | b'd'] => Number::Float,
        [b'Z', b'f' | b'd'] => Number::Complex,
        _ => return record(format, size).map(Element::Other),
    };
    Some(Element::Other(number.of_size(size)))
}

/// Recognises the pairs of `minloc` and `maxloc`, such as `T{d:value:i:index:}`.
#[cold]
fn record(format: &[u8], size: usize) -> Option<Datatype> {
    let outside_names = format.split(|&byte| byte == b':').step_by(2).flatten();
    let is_code = |byte: &u8| !b"T{}@=".contains(byte) && *byte != NATIVE_ORDER;
    let mut codes: Vec<_> = outside_names.copied().filter(is_code).collect();
    let is_padding = |byte: &mut u8| *byte == b'x' || byte.is_ascii_digit();
    while codes.pop_if(is_padding).is_some() {}
    Some(match (&codes[..], size) {
        _ if codes.contains(&b'O') => return None,
        (b"ii", 8) => Datatype::IndexedI32,
        (b"fi", 8) => Datatype::IndexedF32,
        (b"li" | b"qi", 16) => Datatype::IndexedI64,
        (b"di", 16) => Datatype::IndexedF64,
        _ => Datatype::Opaque(size),
    })
}
