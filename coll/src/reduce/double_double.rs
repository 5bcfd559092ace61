//! Sums with twice the precision of an `f64`.

/// A number of about 106 bits: its nearest `f64`, and the remainder.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct DoubleDouble {
    pub(super) high: f64,
    pub(super) low: f64,
}

impl DoubleDouble {
    /// Knuth's error-free addition.
    #[inline(always)]
    fn exact_sum(a: f64, b: f64) -> Self {
        let high = a + b;
        let from_b = high - a;
        let low = (a - (high - from_b)) + (b - from_b);
        Self { high, low }
    }

    #[inline(always)]
    pub(super) fn plus(self, other: Self) -> Self {
        let highs = Self::exact_sum(self.high, other.high);
        let lows = Self::exact_sum(self.low, other.low);
        let rough = Self::exact_sum(highs.high, highs.low + lows.high);
        let sum = Self::exact_sum(rough.high, rough.low + lows.low);
        // The corrections would turn an infinity into NaN, and -0 into +0.
        if highs.high.is_finite() && (sum.high != 0.0 || highs.high != 0.0) {
            sum
        } else {
            Self { low: 0.0, ..highs }
        }
    }

    #[inline(always)]
    pub(super) fn quotient(self, divisor: f64) -> f64 {
        let rough = self.high / divisor;
        if rough == 0.0 || !rough.is_finite() {
            return rough;
        }
        rough + (rough.mul_add(-divisor, self.high) + self.low) / divisor
    }
}
