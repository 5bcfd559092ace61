//! Running a call both ways. Ours runs on copies, so the program goes on with the host's result.

use std::io;

use prun_coll::Datatype;

use crate::datatypes::{Datatypes, Operation, Reduction};
use crate::packed::pack;
use crate::work::{Runner, Work};

/// Our result, packed.
pub(crate) struct Expected {
    result: Vec<u8>,
    /// For a floating-point sum, the sums of the operands' magnitudes, which bound its error.
    magnitudes: Option<Vec<u8>>,
}

/// The bytes of each real number in a type, and how many make an element.
fn floats(datatype: Datatype) -> Option<(usize, usize)> {
    match datatype {
        Datatype::F32 | Datatype::F64 => Some((datatype.size(), 1)),
        Datatype::ComplexF32 | Datatype::ComplexF64 => Some((datatype.size() / 2, 2)),
        _ => None,
    }
}

fn number(bytes: &[u8]) -> f64 {
    match bytes.try_into() {
        Ok(single) => f32::from_ne_bytes(single).into(),
        Err(_) => bytes.try_into().map_or(f64::NAN, f64::from_ne_bytes),
    }
}

impl Expected {
    /// Runs our collective, and leaves the program's buffers as they are.
    ///
    /// # Safety
    /// Those buffers are valid.
    pub(crate) unsafe fn of(work: &Work, types: &Datatypes, run: &impl Runner) -> io::Result<Self> {
        // SAFETY: the caller's promise.
        let input = unsafe { pack(work.source, types) }?;
        // SAFETY: likewise.
        let result_of = |mut input| unsafe { work.run_packed(&mut input, types, run) };
        let sum = work.reduction.filter(|it| it.operation == Operation::Sum);
        let magnitudes = sum.and_then(|it| floats(it.datatype)).map(|(width, _)| {
            let mut input = input.clone();
            let signs = input.iter_mut().skip(width - 1).step_by(width);
            signs.for_each(|byte| *byte &= 0x7f);
            result_of(input)
        });
        Ok(Self {
            magnitudes: magnitudes.transpose()?,
            result: result_of(input)?,
        })
    }

    /// How the host's result differs from ours by more than rounding, if it does.
    ///
    /// # Safety
    /// The program's buffers are valid.
    pub(crate) unsafe fn difference(
        &self,
        work: &Work,
        types: &Datatypes,
        ranks: usize,
    ) -> io::Result<Option<String>> {
        // SAFETY: the caller's promise.
        let theirs = unsafe { pack(work.target, types) }?;
        Ok(self.compare(&theirs, work.reduction, ranks))
    }

    fn compare(&self, theirs: &[u8], reduction: Option<Reduction>, ranks: usize) -> Option<String> {
        let ours = &self.result[..theirs.len()];
        if ours == theirs {
            return None;
        }
        let rounded = reduction.and_then(|it| Some((floats(it.datatype)?, it.operation)));
        let Some(((width, parts), operation)) = rounded else {
            let at = (0..ours.len()).find(|&at| ours[at] != theirs[at])?;
            return Some(format!(
                "byte {at} of {} is {:#04x} from prun and {:#04x} from the MPI",
                ours.len(),
                ours[at],
                theirs[at]
            ));
        };
        let (epsilon, tiny) = match width {
            4 => (f32::EPSILON.into(), f32::MIN_POSITIVE.into()),
            _ => (f64::EPSILON, f64::MIN_POSITIVE),
        };
        let at = |bytes: &[u8], index: usize| number(&bytes[index * width..][..width]);
        // Each order is within one rounding a rank of the true result; a complex product, within three.
        let allowed = |index: usize| match (&self.magnitudes, operation) {
            (Some(magnitudes), _) => ranks as f64 * epsilon * at(magnitudes, index),
            (_, Operation::Product) => {
                let element = (index / parts * parts..).take(parts);
                let size: f64 = element.map(|part| at(ours, part).abs()).sum();
                3.0 * ranks as f64 * epsilon * size.max(tiny)
            }
            _ => 0.0,
        };
        let count = ours.len() / width;
        let index = (0..count).find(|&index| {
            let (a, b) = (at(ours, index), at(theirs, index));
            let is_near = (a - b).is_finite() && (a - b).abs() <= allowed(index);
            !(a == b || a.is_nan() && b.is_nan() || is_near)
        })?;
        Some(format!(
            "element {} of {} is {:e} from prun and {:e} from the MPI",
            index / parts,
            count / parts,
            at(ours, index),
            at(theirs, index)
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_is_allowed_and_no_more() {
        let bytes = |value: f32| [1.0, value].map(f32::to_ne_bytes).concat();
        let differs = |operation, ours, theirs, magnitude: Option<f32>| {
            let expected = Expected {
                result: bytes(ours),
                magnitudes: magnitude.map(bytes),
            };
            let datatype = Datatype::F32;
            expected.compare(
                &bytes(theirs),
                Some(Reduction {
                    datatype,
                    operation,
                }),
                3,
            )
        };
        // 1e8 + 1 - 1e8, in two orders.
        assert_eq!(differs(Operation::Sum, 0.0, 1.0, Some(2e8)), None);
        assert_eq!(
            differs(Operation::Sum, 0.0, 1.0, Some(2e3)).unwrap(),
            "element 1 of 2 is 0e0 from prun and 1e0 from the MPI"
        );
        assert_eq!(differs(Operation::Product, 3.0, 3f32.next_up(), None), None);
        assert!(differs(Operation::Product, 3.0, 3.001, None).is_some());
        assert!(differs(Operation::Product, f32::INFINITY, 3.0, None).is_some());
        assert!(differs(Operation::Max, 3.0, 3f32.next_up(), None).is_some());
        assert!(differs(Operation::Max, f32::NAN, 3.0, None).is_some());
        assert_eq!(differs(Operation::Max, 0.0, -0.0, None), None);
        assert!(differs(Operation::Max, f32::NAN, -f32::NAN, None).is_none());
    }
}
