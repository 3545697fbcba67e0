//! The skeleton of every row-wise pass: a row of any type and stride is widened into a dense
//! buffer that stays in cache, worked on there, and rounded once on its way out.

use super::fp8::{E4M3, E5M2};
use super::math::{Real, Vector};
use crate::DType;
use crate::tensor::Tensor;
use fearless_simd::Simd;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use std::{ptr, slice};

/// The last dimension of a host tensor, at one index of the others.
#[derive(Clone, Copy)]
pub struct Row {
    address: usize,
    dtype: DType,
    stride: usize,
}

/// A type in which [`Real`]s are stored.
trait Stored<F: Real>: Copy {
    fn widen(self) -> F;
    fn narrow(value: F) -> Self;

    #[inline(always)]
    fn widen_all(stored: &[Self], values: &mut [F]) {
        for (value, stored) in values.iter_mut().zip(stored) {
            *value = stored.widen();
        }
    }

    #[inline(always)]
    fn narrow_all(values: &mut [F], factor: F, stored: &mut [Self]) {
        for (stored, &mut value) in stored.iter_mut().zip(values) {
            *stored = Self::narrow(value * factor);
        }
    }
}

impl<F: Real> Stored<F> for F {
    #[inline(always)]
    fn widen(self) -> F {
        self
    }

    #[inline(always)]
    fn narrow(value: F) -> F {
        value
    }
}

impl<F: Real> Stored<F> for bf16 {
    #[inline(always)]
    fn widen(self) -> F {
        bytemuck::cast(u32::from(self.to_bits()) << 16)
    }

    #[inline(always)]
    fn narrow(value: F) -> Self {
        Self::from_f32(bytemuck::cast(value))
    }
}

/// Only `half`'s slice conversions use the processor's vector instructions for f16.
impl<F: Real> Stored<F> for f16 {
    #[inline(always)]
    fn widen(self) -> F {
        bytemuck::cast(self.to_f32())
    }

    #[inline(always)]
    fn narrow(value: F) -> Self {
        Self::from_f32(bytemuck::cast(value))
    }

    #[inline(always)]
    fn widen_all(stored: &[Self], values: &mut [F]) {
        stored.convert_to_f32_slice(bytemuck::cast_slice_mut(values));
    }

    #[inline(always)]
    fn narrow_all(values: &mut [F], factor: F, stored: &mut [Self]) {
        for value in &mut *values {
            *value *= factor;
        }
        stored.convert_from_f32_slice(bytemuck::cast_slice(values));
    }
}

/// Runs `$body` with `$first` pointing at the row's first element, in its stored type.
macro_rules! typed {
    ($row:expr, $first:ident => $body:expr) => {{
        assert_eq!($row.dtype.math().size(), size_of::<F>());
        match $row.dtype {
            DType::F16 => typed!(@as f16, $row, $first => $body),
            DType::Bf16 => typed!(@as bf16, $row, $first => $body),
            _ => typed!(@as F, $row, $first => $body),
        }
    }};
    (@as $stored:ty, $row:expr, $first:ident => $body:expr) => {{
        let $first = ptr::with_exposed_provenance_mut::<$stored>($row.address);
        $body
    }};
}

impl Row {
    pub fn of(tensor: &Tensor, outer: usize, inner: usize) -> Self {
        Self { address: tensor.address_of([outer, inner, 0]), dtype: tensor.dtype, stride: tensor.strides[2] }
    }

    /// Fills `values` from the start of the row.
    ///
    /// # Safety
    ///
    /// The row must be readable and at least that long.
    #[inline(always)]
    pub unsafe fn read<F: Real>(self, values: &mut [F]) {
        // SAFETY: the caller vouches for the elements, which are adjacent if the stride is 1.
        unsafe {
            if self.stride == 1 {
                typed!(self, first => Stored::widen_all(slice::from_raw_parts(first, values.len()), values));
            } else {
                self.gather(0..values.len(), values);
            }
        }
    }

    /// Writes `values` times `factor` to the start of the row. It may leave `values` scaled.
    ///
    /// # Safety
    ///
    /// The row must be ours to write and at least that long.
    #[inline(always)]
    pub unsafe fn write<F: Real>(self, values: &mut [F], factor: F) {
        let length = values.len();
        // SAFETY: the caller vouches for the elements, which are adjacent if the stride is 1.
        unsafe {
            if self.stride == 1 {
                typed!(self, first => Stored::narrow_all(values, factor, slice::from_raw_parts_mut(first, length)));
            } else {
                self.scatter(0..length, values, factor);
            }
        }
    }

    /// [`Row::read`], for FP8 too. The losses do without the code for that.
    ///
    /// # Safety
    ///
    /// As for [`Row::read`].
    #[inline(always)]
    pub unsafe fn read_any<F: Real>(self, values: &mut [F]) {
        // SAFETY: the caller's duty is the same.
        unsafe {
            match self.dtype {
                DType::F8E4M3 => self.each_byte(values, |byte, value| *value = bytemuck::cast(E4M3.widen(*byte))),
                DType::F8E5M2 => self.each_byte(values, |byte, value| *value = bytemuck::cast(E5M2.widen(*byte))),
                _ => self.read(values),
            }
        }
    }

    /// [`Row::write`], for FP8 too.
    ///
    /// # Safety
    ///
    /// As for [`Row::write`].
    #[inline(always)]
    pub unsafe fn write_any<F: Real>(self, values: &mut [F], factor: F) {
        // SAFETY: the caller's duty is the same.
        unsafe {
            match self.dtype {
                DType::F8E4M3 => {
                    self.each_byte(values, |byte, value| *byte = E4M3.narrow(bytemuck::cast(*value * factor)))
                }
                DType::F8E5M2 => {
                    self.each_byte(values, |byte, value| *byte = E5M2.narrow(bytemuck::cast(*value * factor)))
                }
                _ => self.write(values, factor),
            }
        }
    }

    /// Pairs each value with the address of its element. The loop for a dense row becomes vector code.
    #[inline(always)]
    fn each_byte<F>(self, values: &mut [F], work: impl Fn(*mut u8, &mut F)) {
        let (first, values) = (ptr::with_exposed_provenance_mut::<u8>(self.address), values.iter_mut().enumerate());
        if self.stride == 1 {
            for (index, value) in values {
                work(first.wrapping_add(index), value);
            }
        } else {
            for (index, value) in values {
                work(first.wrapping_add(index * self.stride), value);
            }
        }
    }

    /// Reads the elements at `indices`.
    ///
    /// # Safety
    ///
    /// The row must be readable at every index.
    #[inline(always)]
    pub unsafe fn gather<F: Real>(self, indices: impl Iterator<Item = usize>, values: &mut [F]) {
        typed!(self, first => for (index, value) in indices.zip(values) {
            // SAFETY: the caller vouches for the index.
            *value = unsafe { first.add(index * self.stride).read() }.widen();
        });
    }

    /// Writes `values` times `factor` to the elements at `indices`.
    ///
    /// # Safety
    ///
    /// The row must be ours to write at every index.
    #[inline(always)]
    pub unsafe fn scatter<F: Real>(self, indices: impl Iterator<Item = usize>, values: &[F], factor: F) {
        typed!(self, first => for (index, &value) in indices.zip(values) {
            // SAFETY: the caller vouches for the index.
            unsafe { first.add(index * self.stride).write(Stored::narrow(value * factor)) };
        });
    }
}

/// The greatest of whole vectors of values, and at least the least finite number.
/// It is unspecified if one of them is NaN.
#[inline(always)]
pub fn maximum<S: Simd, V: Vector<S>>(simd: S, values: &[V::Element]) -> V::Element {
    let mut top = V::splat(simd, num_traits::Float::min_value());
    for vector in values.chunks_exact(V::LEN) {
        top = top.max(V::from_slice(simd, vector));
    }
    top.reduce_max()
}

/// The bits of the greatest magnitude. As integers they are in order, with NaN above infinity.
#[inline(always)]
pub fn greatest_magnitude<F: Real>(values: &[F]) -> u32 {
    let mut greatest = 0;
    for value in values {
        greatest = greatest.max((value.widened() as f32).abs().to_bits());
    }
    greatest
}

/// Turns each of whole vectors of values x into e^(x - top), and returns their sum.
#[inline(always)]
pub fn exponentiate<S: Simd, V: Vector<S>>(simd: S, values: &mut [V::Element], top: V::Element) -> f64 {
    /// Terms that a lane adds before its sum moves to f64.
    const RUN: usize = 16;
    let mut total = 0.0;
    for run in values.chunks_mut(RUN * V::LEN) {
        let mut sum = V::of(simd, 0.0);
        for vector in run.chunks_exact_mut(V::LEN) {
            let term = (V::from_slice(simd, vector) - top).exp_of_nonpositive();
            term.store_slice(vector);
            sum += term;
        }
        total += sum.reduce_sum().widened();
    }
    total
}
