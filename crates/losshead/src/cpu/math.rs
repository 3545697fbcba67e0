//! The two types that the CPU computes in, and vector functions of them.
//!
//! Nothing here makes a subnormal number, which costs a hundred cycles on many processors.

use fearless_simd::prelude::*;
use fearless_simd::{Simd, SimdFloatElement};
use std::f64::consts::{LN_2, LOG2_E};

/// Bytes in the widest vector. Buffers are padded to a multiple of it.
pub const WIDEST_VECTOR: usize = 64;

/// `f32` or `f64`.
pub trait Real: SimdFloatElement + num_traits::Float + bytemuck::Pod + Send + Sync {
    /// Binary digits in the significand.
    const DIGITS: u32;
    /// What is added to an exponent to store it.
    const BIAS: u32;
    /// Taylor coefficients of 2^x, the highest first: enough for [-0.5, 0.5].
    const EXP2_SERIES: &[f64];

    fn of(value: f64) -> Self;
    fn widened(self) -> f64;
    /// A count below 2^31, rounded.
    fn of_count(count: u32) -> Self;
    /// The nearest whole number, for a value from 0 to 2^22.
    fn small_whole(self) -> u32;
    /// A count below 2^29 in the low bits of a normal number, so that it can travel among floats.
    fn tag(count: u32) -> Self;
    /// The inverse of [`Real::tag`], whatever the sign.
    fn untagged(self) -> u32;
}

macro_rules! real {
    ($type:ident, $bits:ident, $terms:literal) => {
        impl Real for $type {
            const DIGITS: u32 = $type::MANTISSA_DIGITS;
            const BIAS: u32 = $type::MAX_EXP as u32 - 1;
            const EXP2_SERIES: &[f64] = &exp2_series::<$terms>();

            #[inline(always)]
            fn of(value: f64) -> Self {
                value as Self
            }

            #[inline(always)]
            fn widened(self) -> f64 {
                self.into()
            }

            #[inline(always)]
            fn of_count(count: u32) -> Self {
                count as i32 as Self
            }

            #[inline(always)]
            fn small_whole(self) -> u32 {
                (self + 1.0 / Self::EPSILON).to_bits() as u32 & ((1 << 23) - 1)
            }

            #[inline(always)]
            fn tag(count: u32) -> Self {
                Self::from_bits(Self::to_bits(2.0) | <$bits>::from(count))
            }

            #[inline(always)]
            fn untagged(self) -> u32 {
                self.to_bits() as u32 & ((1 << 29) - 1)
            }
        }
    };
}
real!(f32, u32, 8);
real!(f64, u64, 14);

const fn exp2_series<const TERMS: usize>() -> [f64; TERMS] {
    let mut series = [1.0; TERMS];
    let mut power = 1;
    while power < TERMS {
        series[TERMS - 1 - power] = series[TERMS - power] * LN_2 / power as f64;
        power += 1;
    }
    series
}

/// A native vector of a [`Real`].
pub trait Vector<S: Simd>: SimdFloat<S, Element: Real> {
    /// Powers of two below this one count as zero. It leaves room to scale the result down.
    const FLUSH_EXPONENT: f64 = -0.625 * (<Self::Element as Real>::BIAS + 1) as f64;
    /// Adding it to a small whole number leaves that number, biased, in the low bits.
    const EXPONENT_SHIFTER: f64 =
        ((1u64 << (<Self::Element as Real>::DIGITS - 1)) + <Self::Element as Real>::BIAS as u64) as f64;

    #[inline(always)]
    fn of(simd: S, value: f64) -> Self {
        Self::splat(simd, Real::of(value))
    }

    /// The `index`th vector of a slice.
    #[inline(always)]
    fn load(simd: S, slice: &[Self::Element], index: usize) -> Self {
        Self::from_slice(simd, &slice[index * Self::LEN..][..Self::LEN])
    }

    #[inline(always)]
    fn store(self, slice: &mut [Self::Element], index: usize) {
        self.store_slice(&mut slice[index * Self::LEN..][..Self::LEN]);
    }

    /// 2^n, where `self` rounds to an n in the normal range.
    #[inline(always)]
    fn power_of_two(self) -> Self {
        let shifted = self + Self::of(self.token(), Self::EXPONENT_SHIFTER);
        Self::from_bits(shifted.to_bits() << (<Self::Element as Real>::DIGITS - 1))
    }

    /// floor(log2(x)) of a positive normal number.
    #[inline(always)]
    fn binary_exponent(self) -> Self {
        let digits = <Self::Element as Real>::DIGITS - 1;
        let unit_in_last_place = Self::of(self.token(), (1u64 << digits) as f64);
        Self::from_bits((self.to_bits() >> digits) | unit_in_last_place.to_bits())
            - Self::of(self.token(), Self::EXPONENT_SHIFTER)
    }

    /// 2^x, within 1 ULP for x in [-0.5, 0.5] (1.5 without fused multiply-add).
    #[inline(always)]
    fn exp2_of_fraction(self) -> Self {
        let series = <Self::Element as Real>::EXP2_SERIES;
        let mut sum = Self::of(self.token(), series[0]);
        for &coefficient in &series[1..] {
            sum = sum.mul_add(self, Self::of(self.token(), coefficient));
        }
        sum
    }

    /// e^x for x <= 0, within 1.5 + 1.25 |x| ULP, or zero below [`Self::FLUSH_EXPONENT`]. NaN stays NaN.
    #[inline(always)]
    fn exp_of_nonpositive(self) -> Self {
        let simd = self.token();
        let power = self * Self::of(simd, LOG2_E);
        let least = Self::of(simd, Self::FLUSH_EXPONENT);
        let whole = power.max(least).round_ties_even();
        let result = (power - whole).exp2_of_fraction() * whole.power_of_two();
        power.simd_lt(least).select(Self::of(simd, 0.0), result)
    }

    /// tanh x, within 4 ULP, and unspecified for NaN. It is -m / (2 + m) for m = e^(-2 |x|) - 1, in which nothing cancels.
    #[inline(always)]
    fn tanh(self) -> Self {
        let (simd, series) = (self.token(), <Self::Element as Real>::EXP2_SERIES);
        let power = (self.abs() * Self::of(simd, -2.0 * LOG2_E)).max(Self::of(simd, -60.0));
        let whole = power.round_ties_even();
        let (fraction, scale, one) = (power - whole, whole.power_of_two(), Self::of(simd, 1.0));
        let mut sum = Self::of(simd, series[0]);
        for &coefficient in &series[1..series.len() - 1] {
            sum = sum.mul_add(fraction, Self::of(simd, coefficient));
        }
        let less_one = (sum * fraction).mul_add(scale, scale - one);
        (less_one / (less_one + one + one)).copysign(self)
    }

    /// Each lane's lower neighbour, where `below` is the vector before this one.
    #[inline(always)]
    fn lower_neighbors(self, below: Self) -> Self {
        match Self::LEN {
            2 => below.slide::<1>(self),
            4 => below.slide::<3>(self),
            8 => below.slide::<7>(self),
            16 => below.slide::<15>(self),
            _ => unreachable!("vectors have 128 to 512 bits"),
        }
    }
}

impl<S: Simd, V: SimdFloat<S, Element: Real>> Vector<S> for V {}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cpu::InstructionSet;
    use fearless_simd::dispatch;

    fn check<S: Simd, F: Real>(simd: S) {
        let splat = |x: f64| F::Native::<S>::of(simd, x);
        let ulps = |found: F::Native<S>, exact: f64| (found[0].widened() / exact - 1.0).abs() / F::epsilon().widened();
        let least = <F::Native<S> as Vector<S>>::FLUSH_EXPONENT * LN_2;
        for step in 0..=20_000 {
            let fraction = splat(f64::from(step) / 20_000.0 - 0.5);
            assert!(ulps(fraction.exp2_of_fraction(), fraction[0].widened().exp2()) <= 1.5, "{fraction:?}");
            let x = splat(least * (f64::from(step) / 20_001.0).powi(3));
            let exact = x[0].widened().exp();
            assert!(ulps(x.exp_of_nonpositive(), exact) <= 1.5 - 1.25 * x[0].widened(), "{x:?}");
            assert!(step == 0 || ulps(x.tanh(), x[0].widened().tanh()) <= 4.0, "{x:?}");
            assert_eq!(splat(exact).binary_exponent()[0].widened(), F::of(exact).widened().log2().floor());
        }
        assert_eq!(splat(0.0).exp_of_nonpositive()[0], F::of(1.0));
        for masked in [least - 1.0, -1e15, F::min_value().widened(), f64::NEG_INFINITY] {
            assert_eq!(splat(masked).exp_of_nonpositive()[0], F::of(0.0));
        }
        assert!(splat(f64::NAN).exp_of_nonpositive()[0].widened().is_nan());
    }

    #[test]
    fn functions_keep_their_stated_error() {
        for set in InstructionSet::available() {
            dispatch!(set.require().unwrap(), simd => check::<_, f32>(simd));
            dispatch!(set.require().unwrap(), simd => check::<_, f64>(simd));
        }
    }
}
