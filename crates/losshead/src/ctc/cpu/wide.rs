//! Vectors of probabilities with a float's precision at any magnitude. `ctc::range` has their limits.

use crate::cpu::math::{Real, Vector};
use crate::ctc::range::{GREATEST_EMISSION_EXPONENT, ZERO_EXPONENT, split_log2_e};
use fearless_simd::Simd;
use fearless_simd::prelude::*;
use std::marker::PhantomData;

/// Frames after which a mantissa must be normalised. It grows at most 6-fold in one, and at most
/// halves, so two mantissas stay within 2^17 of each other.
pub const FRAMES_IN_RANGE: usize = 4;

/// `mantissa * 2^exponent`, where the exponent is a whole number and the mantissa is positive.
#[derive(Clone, Copy)]
pub struct Wide<S, V> {
    pub mantissa: V,
    pub exponent: V,
    simd: PhantomData<S>,
}

impl<S: Simd, V: Vector<S>> Wide<S, V> {
    /// A term of a sum counts as at least this power of two, relative to the larger exponent.
    const LEAST_TERM: f64 = -0.5 * <V::Element as Real>::BIAS.next_power_of_two() as f64;
    /// Shares and posteriors below this power of two are zero. It is above what the floor on terms
    /// can add, and its product with any share is a normal number.
    pub const NEGLIGIBLE: f64 = Self::LEAST_TERM + 20.0;

    #[inline(always)]
    pub fn new(mantissa: V, exponent: V) -> Self {
        Self { mantissa, exponent, simd: PhantomData }
    }

    #[inline(always)]
    pub fn zero(simd: S) -> Self {
        Self::new(V::of(simd, 1.0), V::of(simd, ZERO_EXPONENT))
    }

    /// e^(x - top). Neither the difference nor its product with log2(e) is rounded on the way.
    #[inline(always)]
    pub fn exp_of_difference(x: V, top: V) -> Self {
        let simd = x.token();
        let [high, low] = const { split_log2_e(<V::Element as Real>::DIGITS) };
        let (high, low) = (V::of(simd, high), V::of(simd, low));
        // Knuth's two-sum: x - top = difference + lost, exactly.
        let difference = x - top;
        let from_top = difference - x;
        let lost = (x - (difference - from_top)) - (top + from_top);
        let whole = (difference * high).round_ties_even();
        let fraction = difference.mul_add_precise(high, -whole) + difference.mul_add(low, lost * high);
        // Only a mask gives a larger fraction, or NaN.
        let fraction = fraction.abs().simd_le(V::of(simd, 2.0)).select(fraction, V::of(simd, 0.0));
        let carry = fraction.round_ties_even();
        let exponent = (whole + carry).max(V::of(simd, ZERO_EXPONENT)).min(V::of(simd, GREATEST_EMISSION_EXPONENT));
        Self::new((fraction - carry).exp2_of_fraction(), exponent)
    }

    /// The sum, and the share of it that `other` brought.
    #[inline(always)]
    pub fn plus(self, other: Self) -> (Self, V) {
        let exponent = self.exponent.max(other.exponent);
        let least = V::of(exponent.token(), Self::LEAST_TERM);
        let brought = other.mantissa * (other.exponent - exponent).max(least).power_of_two();
        let sum = self.mantissa.mul_add((self.exponent - exponent).max(least).power_of_two(), brought);
        (Self::new(sum, exponent), brought / sum)
    }

    #[inline(always)]
    pub fn times(self, other: Self) -> Self {
        Self::new(self.mantissa * other.mantissa, self.exponent + other.exponent)
    }

    #[inline(always)]
    pub fn choose(condition: V::Mask, then: Self, or_else: Self) -> Self {
        Self::new(condition.select(then.mantissa, or_else.mantissa), condition.select(then.exponent, or_else.exponent))
    }

    /// The same value with its mantissa in [1, 2).
    #[inline(always)]
    pub fn normalized(self) -> Self {
        let shift = self.mantissa.binary_exponent();
        let exponent = (self.exponent + shift).max(V::of(shift.token(), ZERO_EXPONENT));
        Self::new(self.mantissa * (-shift).power_of_two(), exponent)
    }

    /// The value as a plain float. It saturates.
    #[inline(always)]
    pub fn value(self) -> V {
        let simd = self.exponent.token();
        let (least, greatest) =
            (V::of(simd, V::FLUSH_EXPONENT), V::of(simd, f64::from(<V::Element as Real>::BIAS + 1)));
        let value = self.mantissa * self.exponent.max(least).min(greatest).power_of_two();
        self.exponent.simd_lt(least).select(V::of(simd, 0.0), value)
    }

    /// Reads a vector of mantissas and the vector of exponents after it.
    #[inline(always)]
    pub fn load(simd: S, slice: &[V::Element], index: usize) -> Self {
        Self::new(V::load(simd, slice, 2 * index), V::load(simd, slice, 2 * index + 1))
    }

    #[inline(always)]
    pub fn store(self, slice: &mut [V::Element], index: usize) {
        self.mantissa.store(slice, 2 * index);
        self.exponent.store(slice, 2 * index + 1);
    }

    /// Where the mantissa of value `index` is, among stored vectors. Its exponent is a vector later.
    #[inline(always)]
    pub fn offset_of(index: usize) -> usize {
        index + index / V::LEN * V::LEN
    }
}
