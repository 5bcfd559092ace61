//! DLPack, which PyTorch, CuPy, JAX and NumPy speak. The structures are those of its version 1.

use std::ffi::{c_int, c_void};
use std::ptr::{self, NonNull};

use prun_coll::Datatype;
use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict};
use pyo3::{ffi, intern};

use super::{Array, Element, Number, Owner, not_contiguous};

const MAJOR_VERSION: u32 = 1;

const FLAG_READ_ONLY: u64 = 1;
const FLAG_COPIED: u64 = 2;

const DEVICE_CPU: i32 = 1;
const DEVICE_CUDA: i32 = 2;
const DEVICE_CUDA_HOST: i32 = 3;
const DEVICE_ROCM_HOST: i32 = 11;
const DEVICE_CUDA_MANAGED: i32 = 13;

const CODE_INT: u8 = 0;
const CODE_UINT: u8 = 1;
const CODE_FLOAT: u8 = 2;
const CODE_BFLOAT: u8 = 4;
const CODE_COMPLEX: u8 = 5;
const CODE_BOOL: u8 = 6;

/// `DLTensor`, with which the unversioned `DLManagedTensor` begins.
#[derive(Clone, Copy)]
#[repr(C)]
struct Tensor {
    data: *mut u8,
    device_type: i32,
    device_id: i32,
    dimensions: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    /// Counted in elements. Null stands for C order.
    strides: *const i64,
    byte_offset: u64,
}

/// `DLManagedTensorVersioned`. Another major version may differ after the deleter.
#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Versioned)>,
    flags: u64,
    tensor: Tensor,
}

/// The start of `DLPackExchangeAPI`.
#[repr(C)]
struct ExchangeApi {
    version: [u32; 2],
    previous: *const ExchangeApi,
    allocate: *const c_void,
    export: Option<unsafe extern "C" fn(*mut ffi::PyObject, *mut *mut Versioned) -> c_int>,
}

/// A tensor that the exchange API has exported.
pub(super) struct Managed(NonNull<Versioned>);

impl Drop for Managed {
    fn drop(&mut self) {
        // SAFETY: the tensor is ours to delete once, and every version has its deleter there.
        unsafe {
            if let Some(delete) = (*self.0.as_ptr()).deleter {
                delete(self.0.as_ptr());
            }
        }
    }
}

/// Borrows a tensor. `is_mutable` stands in for the flag that the unversioned form lacks.
pub(super) fn borrow(object: &Bound<'_, PyAny>, name: &str, is_mutable: bool) -> PyResult<Array> {
    if let Some(managed) = export_directly(object) {
        // SAFETY: `managed` keeps the tensor.
        let (tensor, is_writable) = unsafe { read_versioned(managed.0, name) }?;
        // Only `__dlpack__` waits for a GPU's stream, and refuses a lazily conjugated tensor.
        if tensor.device_type == DEVICE_CPU && tensor.code != CODE_COMPLEX {
            // SAFETY: the owner keeps the tensor.
            return unsafe {
                tensor.into_array(Owner::Tensor { _tensor: managed }, is_writable, name)
            };
        }
    }
    let capsule = export_capsule(object, name)?;
    let (tensor, is_writable) = match capsule.is_valid_checked(Some(c"dltensor")) {
        true => {
            let tensor = capsule.pointer_checked(Some(c"dltensor"))?;
            // SAFETY: a capsule of this name holds a `DLManagedTensor`.
            (unsafe { tensor.cast::<Tensor>().read() }, is_mutable)
        }
        false => {
            let tensor = capsule.pointer_checked(Some(c"dltensor_versioned"))?;
            // SAFETY: a capsule of this name holds a `DLManagedTensorVersioned`.
            unsafe { read_versioned(tensor.cast(), name) }?
        }
    };
    let _capsule = capsule.into_any().unbind();
    // SAFETY: a capsule that has not been renamed keeps its tensor, and deletes it in the end.
    unsafe { tensor.into_array(Owner::Capsule { _capsule }, is_writable, name) }
}

/// Exports through the type's table of C functions, where it has one. PyTorch's `__dlpack__` is
/// written in Python, and takes many times as long as a short collective.
fn export_directly(object: &Bound<'_, PyAny>) -> Option<Managed> {
    let name = intern!(object.py(), "__dlpack_c_exchange_api__");
    let table = object.get_type().getattr(name).ok()?;
    let table = table.cast::<PyCapsule>().ok()?;
    let table = table.pointer_checked(Some(c"dlpack_exchange_api")).ok()?;
    let (table, mut tensor) = (table.cast::<ExchangeApi>().as_ptr(), ptr::null_mut());
    // SAFETY: a capsule of this name holds such a table for the life of the process. Every version
    // of it begins with its number, and its function takes objects of the type that it came from.
    let status = unsafe {
        if (*table).version[0] != MAJOR_VERSION {
            return None;
        }
        (*table).export?(object.as_ptr(), &mut tensor)
    };
    if status != 0 {
        // `__dlpack__` will refuse it too, in words that are meant for users.
        PyErr::take(object.py());
        return None;
    }
    NonNull::new(tensor).map(Managed)
}

fn export_capsule<'py>(object: &Bound<'py, PyAny>, name: &str) -> PyResult<Bound<'py, PyCapsule>> {
    let py = object.py();
    let Some(export) = object.getattr_opt(intern!(py, "__dlpack__"))? else {
        return Err(PyTypeError::new_err(format!(
            "the {name} must be an array with the buffer protocol or DLPack, not {}",
            object.get_type().name()?
        )));
    };
    let options = PyDict::new(py);
    options.set_item(intern!(py, "max_version"), (MAJOR_VERSION, 0))?;
    options.set_item(intern!(py, "copy"), false)?;
    let capsule = match export.call((), Some(&options)) {
        // That is how the standard has a producer from before version 1 make itself known.
        Err(error) if error.is_instance_of::<PyTypeError>(py) => export.call0(),
        exported => exported,
    };
    Ok(capsule?.cast_into()?)
}

/// Gives the tensor, and whether what is written to it reaches the caller's array.
///
/// # Safety
/// `managed` points to a live tensor of any version.
unsafe fn read_versioned(managed: NonNull<Versioned>, name: &str) -> PyResult<(Tensor, bool)> {
    // SAFETY: every version begins with its number.
    let [major, _] = unsafe { (*managed.as_ptr()).version };
    if major != MAJOR_VERSION {
        return Err(PyBufferError::new_err(format!(
            "the {name} speaks version {major} of DLPack, and prun only version {MAJOR_VERSION}"
        )));
    }
    // SAFETY: it has the layout of this version.
    let managed = unsafe { managed.as_ref() };
    let is_writable = managed.flags & (FLAG_READ_ONLY | FLAG_COPIED) == 0;
    Ok((managed.tensor, is_writable))
}

impl Tensor {
    /// # Safety
    /// `owner` keeps the tensor's data, shape and strides.
    unsafe fn into_array(self, owner: Owner, is_writable: bool, name: &str) -> PyResult<Array> {
        let is_on_gpu = match self.device_type {
            DEVICE_CPU | DEVICE_CUDA_HOST | DEVICE_ROCM_HOST | DEVICE_CUDA_MANAGED => false,
            DEVICE_CUDA => true,
            other => {
                return Err(PyBufferError::new_err(format!(
                    "the {name} is on a device that prun cannot reach (DLPack's type {other}); move it to the CPU"
                )));
            }
        };
        let element = self.element().ok_or_else(|| {
            PyTypeError::new_err(format!("the elements of the {name} are not whole bytes"))
        })?;
        let (mut len, mut is_contiguous) = (1i64, true);
        for dimension in (0..self.dimensions.max(0) as usize).rev() {
            // SAFETY: the shape, and the strides if there are any, have an entry for each dimension.
            let (extent, stride) = unsafe {
                let stride = (!self.strides.is_null()).then(|| *self.strides.add(dimension));
                (*self.shape.add(dimension), stride)
            };
            is_contiguous &= extent == 1 || stride.is_none_or(|stride| stride == len);
            len = len.saturating_mul(extent);
        }
        if !is_contiguous && len > 0 {
            return Err(not_contiguous(name));
        }
        Ok(Array {
            data: self.data.wrapping_add(self.byte_offset as usize),
            len: len as usize,
            element,
            is_writable,
            is_on_gpu,
            _owner: owner,
        })
    }

    fn element(&self) -> Option<Element> {
        let bits = usize::from(self.bits) * usize::from(self.lanes);
        let size = bits.is_multiple_of(8).then_some(bits / 8)?;
        Some(Element::Other(match (self.code, self.lanes) {
            (CODE_BOOL, 1) if size == 1 => return Some(Element::Bool),
            (CODE_BFLOAT, 1) if size == 2 => Datatype::Bf16,
            (CODE_INT, 1) => Number::Signed.of_size(size),
            (CODE_UINT, 1) => Number::Unsigned.of_size(size),
            (CODE_FLOAT, 1) => Number::Float.of_size(size),
            (CODE_COMPLEX, 1) => Number::Complex.of_size(size),
            _ => Datatype::Opaque(size),
        }))
    }
}
