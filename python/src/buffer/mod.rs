//! The memory of Python's arrays, borrowed through the buffer protocol or DLPack, and never copied.

mod dlpack;
mod protocol;

use prun_coll::Datatype;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// The type of an array's elements.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Element {
    /// A byte that must stay 0 or 1.
    Bool,
    Other(Datatype),
}

impl Element {
    pub(crate) fn datatype(self) -> Datatype {
        match self {
            Self::Bool => Datatype::U8,
            Self::Other(datatype) => datatype,
        }
    }
}

impl std::fmt::Display for Element {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Bool => f.write_str("bool"),
            Self::Other(Datatype::Opaque(size)) => write!(f, "{size} opaque bytes"),
            Self::Other(datatype) => write!(f, "{datatype:?}"),
        }
    }
}

/// The kinds of number that both protocols name apart from their size.
enum Number {
    Signed,
    Unsigned,
    Float,
    Complex,
}

impl Number {
    /// Sizes that the collectives cannot reduce can still be moved.
    fn of_size(self, size: usize) -> Datatype {
        use Datatype::*;
        match (self, size) {
            (Self::Signed, 1) => I8,
            (Self::Signed, 2) => I16,
            (Self::Signed, 4) => I32,
            (Self::Signed, 8) => I64,
            (Self::Unsigned, 1) => U8,
            (Self::Unsigned, 2) => U16,
            (Self::Unsigned, 4) => U32,
            (Self::Unsigned, 8) => U64,
            (Self::Float, 2) => F16,
            (Self::Float, 4) => F32,
            (Self::Float, 8) => F64,
            (Self::Complex, 8) => ComplexF32,
            (Self::Complex, 16) => ComplexF64,
            _ => Opaque(size),
        }
    }
}

/// What keeps the memory valid. Each kind gives it back when it is dropped.
enum Owner {
    View { _view: protocol::View },
    Tensor { _tensor: dlpack::Managed },
    Capsule { _capsule: Py<PyAny> },
}

/// Elements that lie back to back in C order. Drop it only while attached to the interpreter.
pub(crate) struct Array {
    pub(crate) data: *mut u8,
    pub(crate) len: usize,
    pub(crate) element: Element,
    pub(crate) is_writable: bool,
    /// Whether the processor must not touch the memory, which is a CUDA device's.
    pub(crate) is_on_gpu: bool,
    _owner: Owner,
}

// SAFETY: both protocols let any thread that is attached to the interpreter give the memory back.
unsafe impl Send for Array {}

impl Array {
    /// Borrows the memory of `object`, which errors call by `name`.
    #[inline]
    pub(crate) fn borrow(object: &Bound<'_, PyAny>, name: &str) -> PyResult<Self> {
        match protocol::View::of(object) {
            Some(Ok(view)) => view.into_array(name),
            // The buffer protocol has no word for bfloat16 or for a GPU's memory. Nor does the first
            // form of DLPack say that an array is immutable, as those of JAX are.
            Some(Err(refusal)) => dlpack::borrow(object, name, false).map_err(|_| refusal),
            None => dlpack::borrow(object, name, true),
        }
    }
}

#[cold]
fn not_contiguous(name: &str) -> PyErr {
    PyValueError::new_err(format!(
        "the {name} is not contiguous in C order; numpy.ascontiguousarray or Tensor.contiguous makes a copy that is"
    ))
}
