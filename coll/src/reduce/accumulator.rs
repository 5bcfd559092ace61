//! Wider types for the reductions whose partial results would not fit their elements.
//!
//! Operands are widened before the collective, and the result is divided and rounded after it.

use super::double_double::DoubleDouble;
use super::{Bf16, Datatype, F16, Kernel, Op, kernels};

/// How one reduction is carried out in a wider type.
#[derive(Clone, Copy)]
pub(crate) struct Accumulator {
    /// The bytes that one element takes when widened.
    pub(crate) element: usize,
    /// Combines widened elements.
    pub(crate) kernel: Kernel,
    /// `widen(to, from, bytes)` converts so many bytes of the caller's elements.
    pub(crate) widen: unsafe fn(*mut u8, *const u8, usize),
    /// `narrow(to, from, bytes, divisor)` gives so many bytes of the caller's elements.
    pub(crate) narrow: unsafe fn(*mut u8, *const u8, usize, usize),
    /// Whether the result is divided by the number of its operands.
    pub(crate) divides: bool,
}

impl Accumulator {
    /// `None` where the elements' own type serves.
    pub(crate) fn new(op: &Op, datatype: Datatype, ranks: usize) -> Option<Self> {
        use Datatype as D;
        let divides = match (op, datatype) {
            (Op::Average, _) if ranks > 1 => true,
            // Two operands are combined in one step, which already rounds once.
            (Op::Sum | Op::Product, D::F16 | D::Bf16) if ranks > 2 => false,
            _ => return None,
        };
        let (integer, float) = (kernels::find(op, D::I64)?, kernels::find(op, D::F64)?);
        let of = match datatype {
            D::I8 => Self::of::<i8>(integer),
            D::I16 => Self::of::<i16>(integer),
            D::I32 => Self::of::<i32>(integer),
            D::I64 => Self::of::<i64>(integer),
            D::U8 => Self::of::<u8>(integer),
            D::U16 => Self::of::<u16>(integer),
            D::U32 => Self::of::<u32>(integer),
            D::U64 => Self::of::<u64>(integer),
            D::F16 => Self::of::<F16>(float),
            D::Bf16 => Self::of::<Bf16>(float),
            D::F32 | D::ComplexF32 => Self::of::<f32>(float),
            D::F64 | D::ComplexF64 => Self::of::<f64>(kernels::double_double_sum()),
            _ => return None,
        };
        let parts = 1 + usize::from(matches!(datatype, D::ComplexF32 | D::ComplexF64));
        Some(Self {
            element: of.element * parts,
            divides,
            ..of
        })
    }

    fn of<T: Widen>(kernel: Kernel) -> Self {
        Self {
            element: size_of::<T::Wide>(),
            kernel,
            widen: widen::<T>,
            narrow: narrow::<T>,
            divides: false,
        }
    }
}

/// A number with a wider form, in which the sum over the largest job cannot overflow.
trait Widen: Copy {
    type Wide: Copy;
    fn widen(self) -> Self::Wide;
    fn narrow(wide: Self::Wide, divisor: usize) -> Self;
}

/// # Safety
/// `from` holds `bytes` bytes, and `to` has room for them when widened.
unsafe fn widen<T: Widen>(to: *mut u8, from: *const u8, bytes: usize) {
    let (to, from) = (to.cast::<T::Wide>(), from.cast::<T>());
    for i in 0..bytes / size_of::<T>() {
        // SAFETY: `i` is within the caller's buffers.
        unsafe { (to.add(i)).write_unaligned(from.add(i).read_unaligned().widen()) };
    }
}

/// # Safety
/// `to` has room for `bytes` bytes, and `from` holds their widened form.
unsafe fn narrow<T: Widen>(to: *mut u8, from: *const u8, bytes: usize, divisor: usize) {
    let (to, from) = (to.cast::<T>(), from.cast::<T::Wide>());
    for i in 0..bytes / size_of::<T>() {
        // SAFETY: `i` is within the caller's buffers.
        unsafe { (to.add(i)).write_unaligned(T::narrow(from.add(i).read_unaligned(), divisor)) };
    }
}

macro_rules! widen {
    ($($type:ty),+ => $wide:ty, |$x:ident| $up:expr, |$sum:pat_param, $n:ident| $down:expr) => {$(
        impl Widen for $type {
            type Wide = $wide;
            #[inline(always)]
            fn widen(self) -> $wide {
                let $x = self;
                $up
            }
            #[inline(always)]
            fn narrow($sum: $wide, $n: usize) -> Self {
                $down
            }
        }
    )+};
}

widen!(i8, i16, i32, u8, u16, u32 => i64, |x| x.into(), |sum, n| (sum / n as i64) as Self);
// The upper and the lower 32 bits are summed apart, so that the vectorised kernel serves.
widen!(i64, u64 => [i64; 2], |x| [(i128::from(x) >> 32) as i64, (x as u32).into()], |[high, low], n| {
    (((i128::from(high) << 32) + i128::from(low)) / n as i128) as Self
});
widen!(F16 => f64, |x| x.to_f32().into(), |sum, n| F16::from_f32(round_to_odd(sum / n as f64)));
widen!(Bf16 => f64, |x| x.to_f32().into(), |sum, n| Bf16::from_f32(round_to_odd(sum / n as f64)));
widen!(f32 => f64, |x| x.into(), |sum, n| (sum / n as f64) as f32);

/// Cuts a value to an `f32` whose last bit says whether anything was lost. Rounding that to a
/// narrower type gives the same as rounding the value itself.
#[inline(always)]
fn round_to_odd(value: f64) -> f32 {
    let nearest = value as f32;
    let (kept, whole) = (f64::from(nearest).abs(), value.abs());
    let (went_up, went_down) = (u32::from(kept > whole), u32::from(kept < whole));
    f32::from_bits((nearest.to_bits() - went_up) | went_up | went_down)
}

/// From this size on, `f64` operands are summed apart and divided by `SCALE`, so that neither sum
/// overflows and no small operand underflows.
const LARGE: f64 = 1e270;
const SCALE: f64 = (1u128 << 64) as f64;

impl Widen for f64 {
    /// The sums of the ordinary and of the large operands.
    type Wide = [DoubleDouble; 2];

    #[inline(always)]
    fn widen(self) -> Self::Wide {
        let parts = match self.abs() < LARGE {
            true => [self, 0.0],
            false => [0.0, self / SCALE],
        };
        parts.map(|high| DoubleDouble { high, low: 0.0 })
    }

    #[inline(always)]
    fn narrow([ordinary, large]: Self::Wide, divisor: usize) -> f64 {
        if large.high == 0.0 {
            return ordinary.quotient(divisor as f64);
        }
        let (high, low) = (ordinary.high / SCALE, ordinary.low / SCALE);
        large
            .plus(DoubleDouble { high, low })
            .quotient(divisor as f64)
            * SCALE
    }
}
