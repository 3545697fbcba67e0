//! The range of the numbers in a lattice, on both devices.
//!
//! A probability is `mantissa * 2^exponent`, two floats of which the second is a whole number.
//! It has the float's precision at any magnitude, and adding two needs no logarithm.

/// The exponent of probability zero. It is finite, so that differences of exponents are never NaN.
pub const ZERO_EXPONENT: f64 = -1e30;
/// Any exponent below this stands for zero.
pub const LEAST_EXPONENT: f64 = ZERO_EXPONENT / 2.0;
/// The cap on one frame's exponent. `MAX_FRAMES` of them cannot lift a zero.
pub const GREATEST_EMISSION_EXPONENT: f64 = 1e20;

/// The size of total exponent up to which a float with `digits` binary digits adds exponents
/// exactly, with room to spare for the states on the way. Beyond it posteriors have no meaning.
pub const fn exact_exponent_limit(digits: u32) -> f64 {
    (7u64 << (digits - 3)) as f64
}

/// log2(e) as the sum of two floats with `digits` binary digits.
pub const fn split_log2_e(digits: u32) -> [f64; 2] {
    use std::f64::consts::LOG2_E;
    const BEYOND_F64: f64 = 2.035_527_374_093_103_3e-17;
    let high = if digits == f32::MANTISSA_DIGITS { LOG2_E as f32 as f64 } else { LOG2_E };
    [high, LOG2_E - high + BEYOND_F64]
}
