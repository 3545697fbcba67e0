//! Probabilities with a float's precision at any magnitude. `ctc::range` has their limits.

use super::tile::CHUNK;
use crate::DType;
use crate::ctc::range::{GREATEST_EMISSION_EXPONENT, ZERO_EXPONENT, split_log2_e};
use crate::cuda::kernel::ptx::{Space, load, store};
use crate::cuda::kernel::real::{Real, constant, exp2, power_of_two};
use cubecl_core as cubecl;
use cubecl_core::prelude::*;

/// `mantissa * 2^exponent`, where the exponent is a whole number and the mantissa is positive or NaN.
///
/// The struct exists only during expansion: the emitted code has two floats.
#[derive(CubeType, CubeTypeMut, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Wide<F: Real> {
    pub mantissa: F,
    pub exponent: F,
}

#[cube]
pub fn wide_bytes<F: Real>() -> u64 {
    comptime![2 * size_of::<F>() as u64].runtime()
}

#[cube]
impl<F: Real> Wide<F> {
    pub fn new(mantissa: F, exponent: F) -> Wide<F> {
        Wide::<F> { mantissa, exponent }
    }

    pub fn zero() -> Wide<F> {
        Wide::<F>::new(F::new(1.0f32), constant::<F>(ZERO_EXPONENT))
    }

    /// One if `condition` holds, else zero.
    pub fn indicator(condition: bool) -> Wide<F> {
        Wide::<F>::new(F::new(1.0f32), select(condition, F::new(0.0f32), constant::<F>(ZERO_EXPONENT)))
    }

    /// Marks memory that another plane has yet to write. No probability has either half.
    pub fn pending() -> Wide<F> {
        Wide::<F>::new(F::new(-1.0f32), constant::<F>(f64::INFINITY))
    }

    /// Each half is tested, since only the halves are sure to be written atomically.
    pub fn is_pending(self) -> bool {
        self.mantissa < F::new(0.0f32) || self.exponent == constant::<F>(f64::INFINITY)
    }

    /// e^(x - top). Neither the difference nor its product with log2(e) is rounded on the way, so
    /// the result is as exact for a difference of -1000 as for one of -1.
    pub fn exp_of_difference(x: F, top: F) -> Wide<F> {
        let high = constant::<F>(comptime![split_log2_e(F::PRECISION)[0]]);
        let low = constant::<F>(comptime![split_log2_e(F::PRECISION)[1]]);
        // Knuth's two-sum: x - top = difference + lost, exactly.
        let difference = x - top;
        let from_top = difference - x;
        let lost = (x - (difference - from_top)) - (top + from_top);
        let whole = (difference * high).round();
        let fraction = fma(difference, high, -whole) + fma(difference, low, lost * high);
        // Masks reach the clamps, which also turn the NaN of an infinite one into a number.
        Wide::<F>::new(
            exp2::<F>(fraction.max(F::new(-2.0f32)).min(F::new(2.0f32))),
            whole.max(constant::<F>(ZERO_EXPONENT)).min(constant::<F>(GREATEST_EMISSION_EXPONENT)),
        )
    }

    pub fn times(self, other: Wide<F>) -> Wide<F> {
        Wide::<F>::new(self.mantissa * other.mantissa, self.exponent + other.exponent)
    }

    pub fn plus(self, other: Wide<F>) -> Wide<F> {
        let exponent = self.exponent.max(other.exponent);
        let aligned = Wide::<F>::new(self.mantissa, self.exponent - exponent).value();
        Wide::<F>::new(aligned + Wide::<F>::new(other.mantissa, other.exponent - exponent).value(), exponent)
    }

    /// The same value with its mantissa in [1, 2). NaN stays NaN.
    pub fn normalized(self) -> Wide<F> {
        let (digits, bias) = comptime![if F::DTYPE == DType::F32 { (23, 127) } else { (52, 1023) }];
        let field = F::Bits::reinterpret(self.mantissa) >> F::Bits::new(digits);
        let inverse = F::reinterpret((F::Bits::new(2 * bias) - field) << F::Bits::new(digits));
        let shift = F::cast_from(i32::cast_from(field) - comptime![bias as i32]);
        Wide::<F>::new(self.mantissa * inverse, (self.exponent + shift).max(constant::<F>(ZERO_EXPONENT)))
    }

    /// The value as a plain float.
    pub fn value(self) -> F {
        self.mantissa * power_of_two::<F>(self.exponent)
    }

    pub fn read(address: u64, #[comptime] space: Space) -> Wide<F> {
        let halves = load::<Vector<F, Const<2>>>(address, space);
        Wide::<F>::new(halves.extract(0usize), halves.extract(1usize))
    }

    pub fn write(self, address: u64, #[comptime] space: Space) {
        let mut halves = Vector::<F, Const<2>>::new(self.mantissa);
        halves.insert(1usize, self.exponent);
        store::<Vector<F, Const<2>>>(address, halves, space);
    }
}

/// Two [`Wide`]s that move together, in one access if they fit.
#[derive(CubeType, CubeTypeMut, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Pair<F: Real> {
    pub blank: Wide<F>,
    pub label: Wide<F>,
}

#[cube]
impl<F: Real> Pair<F> {
    pub fn new(blank: Wide<F>, label: Wide<F>) -> Pair<F> {
        Pair::<F> { blank, label }
    }

    pub fn normalized(self) -> Pair<F> {
        Pair::<F>::new(self.blank.normalized(), self.label.normalized())
    }

    pub fn read(address: u64, #[comptime] space: Space) -> Pair<F> {
        if comptime![F::DTYPE == DType::F32] {
            let all = load::<Vector<F, Const<4>>>(address, space);
            Pair::<F>::new(
                Wide::<F>::new(all.extract(0usize), all.extract(1usize)),
                Wide::<F>::new(all.extract(2usize), all.extract(3usize)),
            )
        } else {
            Pair::<F>::new(Wide::<F>::read(address, space), Wide::<F>::read(address + 16, space))
        }
    }

    pub fn write(self, address: u64, #[comptime] space: Space) {
        if comptime![F::DTYPE == DType::F32] {
            let mut all = Vector::<F, Const<4>>::new(self.blank.mantissa);
            all.insert(1usize, self.blank.exponent);
            all.insert(2usize, self.label.mantissa);
            all.insert(3usize, self.label.exponent);
            store::<Vector<F, Const<4>>>(address, all, space);
        } else {
            self.blank.write(address, space);
            self.label.write(address + 16, space);
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Half {
    Mantissa,
    Exponent,
}

/// [`Wide`]s in registers. Only unrolled loops may index them.
#[derive(CubeType)]
pub struct Wides<F: Real> {
    mantissas: Array<F>,
    exponents: Array<F>,
}

#[cube]
impl<F: Real> Wides<F> {
    pub fn new(#[comptime] count: usize) -> Wides<F> {
        Wides::<F> { mantissas: Array::<F>::new(count), exponents: Array::<F>::new(count) }
    }

    pub fn get(&self, #[comptime] index: usize) -> Wide<F> {
        Wide::<F>::new(self.mantissas[index], self.exponents[index])
    }

    pub fn set(&mut self, #[comptime] index: usize, value: Wide<F>) {
        self.mantissas[index] = value.mantissa;
        self.exponents[index] = value.exponent;
    }

    pub fn half(&self, #[comptime] index: usize, #[comptime] half: Half) -> F {
        if comptime![half == Half::Mantissa] { self.mantissas[index] } else { self.exponents[index] }
    }

    pub fn set_half(&mut self, #[comptime] index: usize, #[comptime] half: Half, value: F) {
        if comptime![half == Half::Mantissa] {
            self.mantissas[index] = value;
        } else {
            self.exponents[index] = value;
        }
    }

    /// Reads one for each step of a chunk from global memory, `pitch` bytes apart.
    pub fn read_steps(&mut self, first: u64, pitch: u32) {
        #[unroll]
        for step in 0..CHUNK {
            self.set(step, Wide::<F>::read(first + step as u64 * pitch as u64, Space::Global));
        }
    }

    /// Copies the aligned two around `index` from shared memory.
    pub fn read_two(&mut self, address: u64, #[comptime] index: usize) {
        let even = comptime![index & !1];
        let both = Pair::<F>::read(address, Space::Shared);
        self.set(even, both.blank);
        self.set(comptime![even + 1], both.label);
    }
}
