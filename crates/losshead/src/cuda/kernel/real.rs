//! The two types that kernels compute in.

use super::ptx::{exp2_approx, fma_saturating};
use crate::DType;
use cubecl_core as cubecl;
use cubecl_core::prelude::*;

/// `f32` or `f64`.
pub trait Real: Float {
    /// The signed integer of the same size.
    type Bits: Int;
    const DTYPE: DType;
    /// Binary digits in the significand.
    const PRECISION: u32;
}

impl Real for f32 {
    type Bits = i32;
    const DTYPE: DType = DType::F32;
    const PRECISION: u32 = f32::MANTISSA_DIGITS;
}

impl Real for f64 {
    type Bits = i64;
    const DTYPE: DType = DType::F64;
    const PRECISION: u32 = f64::MANTISSA_DIGITS;
}

/// A constant at the full precision of `F`. CubeCL's `F::new` takes only an f32.
#[cube]
pub fn constant<F: Real>(#[comptime] value: f64) -> F {
    if comptime![F::DTYPE == DType::F32] {
        F::reinterpret(comptime![(value as f32).to_bits()].runtime())
    } else {
        F::reinterpret(comptime![value.to_bits()].runtime())
    }
}

/// 2^x.
#[cube]
pub fn exp2<F: Real>(x: F) -> F {
    if comptime![F::DTYPE == DType::F32] {
        F::cast_from(exp2_approx(f32::cast_from(x)))
    } else {
        (x * constant::<F>(core::f64::consts::LN_2)).exp()
    }
}

/// e^x.
#[cube]
pub fn exp<F: Real>(x: F) -> F {
    if comptime![F::DTYPE == DType::F32] { exp2::<F>(x * constant::<F>(core::f64::consts::LOG2_E)) } else { x.exp() }
}

/// 2^n exactly, for a whole number. Zero below the normal range, infinity above.
#[cube]
pub fn power_of_two<F: Real>(n: F) -> F {
    if comptime![F::DTYPE == DType::F32] {
        exp2::<F>(n)
    } else {
        let biased = i32::cast_from(n.max(F::new(-1023.0f32)).min(F::new(1024.0f32))) + 1023;
        F::reinterpret((biased as u64) << 52)
    }
}

/// [`power_of_two`] for `n` of at most zero. In f32 it takes two plain instructions, and spares the slow unit.
#[cube]
pub fn power_of_two_from_bits<F: Real>(n: F) -> F {
    if comptime![F::DTYPE == DType::F32] {
        // The bits of the subnormal (n + 127) * 2^-149 are the biased exponent.
        let (least, bias) = (f32::reinterpret(1u32.runtime()), f32::reinterpret(127u32.runtime()));
        F::reinterpret(u32::reinterpret(fma_saturating(f32::cast_from(n), least, bias)) << 23)
    } else {
        power_of_two::<F>(n)
    }
}

/// Whether `x` is NaN or +infinity. CubeCL folds `x - x` and `x * 0` to zero, so those cannot tell.
#[cube]
pub fn is_poison<F: Real>(x: F) -> bool {
    select(x < constant::<F>(f64::INFINITY), false, true)
}
