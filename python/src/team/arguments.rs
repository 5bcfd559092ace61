//! Turns the arguments of a collective into the terms of `prun_coll`.

use prun_coll::raw::{self, Buffers};
use prun_coll::{Blocks, Datatype, Op, Team};
use pyo3::exceptions::{PyBufferError, PyTypeError, PyValueError};
use pyo3::prelude::*;

use crate::buffer::{Array, Element};

pub(super) type Object<'a, 'py> = &'a Bound<'py, PyAny>;

/// A collective's arrays. Drop it only while attached to the interpreter.
pub(super) struct Arrays {
    /// `None` for a call in place.
    input: Option<Array>,
    output: Array,
}

impl Arrays {
    /// The arrays of a rank that gets a result. Without an output of its own, the call is in place.
    #[inline]
    pub(super) fn written(data: Object, output: Option<Object>) -> PyResult<Self> {
        let Some(output) = output.filter(|output| !output.is(data)) else {
            let (input, output) = (None, writable(data, "data")?);
            return Ok(Self { input, output });
        };
        let (input, output) = (Array::borrow(data, "data")?, writable(output, "output")?);
        if input.element != output.element {
            return Err(PyTypeError::new_err(format!(
                "the data's elements are {}, but the output's are {}",
                input.element, output.element
            )));
        }
        let input = Some(input);
        Ok(Self { input, output })
    }

    /// The array of a rank that only gives its data.
    #[inline]
    pub(super) fn read(data: Object) -> PyResult<Self> {
        let (input, output) = (None, Array::borrow(data, "data")?);
        Ok(Self { input, output })
    }

    /// The array of a rank that only gets a result.
    pub(super) fn received(output: Object) -> PyResult<Self> {
        let (input, output) = (None, writable(output, "output")?);
        Ok(Self { input, output })
    }

    /// Refuses device memory that the team would take for the host's.
    #[inline]
    pub(super) fn buffers(&self, team: &Team) -> PyResult<Buffers> {
        let is_unreachable =
            |it: &Array| it.is_on_gpu && it.len > 0 && !raw::is_staged(team, it.data);
        if self.input.iter().chain([&self.output]).any(is_unreachable) {
            return Err(PyBufferError::new_err(
                "an array is on a GPU, but PRUN_COLL_GPU is off or the CUDA driver does not know the memory",
            ));
        }
        let (output, datatype) = (&self.output, self.output.element.datatype());
        Ok(match &self.input {
            Some(input) => Buffers::new(datatype, input.data, input.len, output.data, output.len),
            None => Buffers::in_place(datatype, output.data, output.len),
        })
    }

    /// The operation of this name on these elements.
    #[inline]
    pub(super) fn operation(&self, name: &str) -> PyResult<Op> {
        let all: &[_] = const { &OPERATIONS };
        let Some((_, op)) = all.iter().find(|(known, _)| *known == name) else {
            let names = OPERATIONS.map(|(known, _)| known).join(", ");
            return Err(PyValueError::new_err(format!(
                "there is no operation {name:?}; choose from {names}"
            )));
        };
        match (self.output.element, op) {
            // As in NumPy. The sum of the bytes would be no boolean.
            (Element::Bool, Op::Sum) => Ok(Op::LogicalOr),
            (element @ Element::Bool, Op::Average)
            | (element @ Element::Other(Datatype::Opaque(_)), _) => Err(PyTypeError::new_err(
                format!("{name} is not defined for elements that are {element}"),
            )),
            _ => Ok(op.clone()),
        }
    }
}

const OPERATIONS: [(&str, Op); 13] = [
    ("sum", Op::Sum),
    ("product", Op::Product),
    ("min", Op::Min),
    ("max", Op::Max),
    ("average", Op::Average),
    ("logical_and", Op::LogicalAnd),
    ("logical_or", Op::LogicalOr),
    ("logical_xor", Op::LogicalXor),
    ("bit_and", Op::BitAnd),
    ("bit_or", Op::BitOr),
    ("bit_xor", Op::BitXor),
    ("minloc", Op::MinLoc),
    ("maxloc", Op::MaxLoc),
];

#[inline]
fn writable(object: Object, name: &str) -> PyResult<Array> {
    let array = Array::borrow(object, name)?;
    match array.is_writable {
        true => Ok(array),
        false => Err(PyValueError::new_err(format!(
            "the {name} is read-only, and the result needs an array that can be written"
        ))),
    }
}

/// Without offsets, the blocks lie back to back.
pub(super) fn blocks(counts: &[usize], offsets: Option<Vec<usize>>) -> PyResult<Blocks> {
    match offsets {
        None => Ok(Blocks::new(counts)),
        Some(offsets) if offsets.len() == counts.len() => {
            Ok(Blocks::at(offsets.into_iter().zip(counts.iter().copied())))
        }
        Some(offsets) => Err(PyValueError::new_err(format!(
            "there are {} counts, but {} offsets",
            counts.len(),
            offsets.len()
        ))),
    }
}

/// An argument that only the other ranks may leave out.
pub(super) fn at_root<T>(argument: Option<T>, name: &str) -> PyResult<T> {
    argument.ok_or_else(|| PyValueError::new_err(format!("the root must give the {name}")))
}
