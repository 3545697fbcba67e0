//! From a tile's sums to D.

use crate::cpu::math::{Real, Vector};
use crate::cpu::row::{Row, greatest_magnitude};
use crate::matmul::Activation;
use crate::matmul::product::{Product, Values};
use crate::tensor::Tensor;
use fearless_simd::prelude::*;
use std::ops::Range;
use std::slice;

/// Elements that are worked on at a time: whole vectors, on the stack.
const RUN: usize = 512;
/// With this few columns, runs go down them: setting one up costs more than a row's elements do.
const NARROW: usize = 16;

/// Whether sums of D's own type are not D yet.
pub fn has_work(tile: &Product, values: &Values) -> bool {
    values.beta != 0.0 || tile.bias.is_some() || tile.activation != Activation::Identity || tile.amax.is_some()
}

/// Writes these rows of the tile, and returns the bits of their amax.
///
/// # Safety
///
/// The tile and its sums must be readable, and the rows ours to write.
#[inline(always)]
pub unsafe fn rows<S: Simd, F: Real>(
    simd: S,
    tile: &Product,
    rows: Range<usize>,
    sums: Tensor,
    values: &Values,
) -> u32 {
    let (mut buffer, mut other, mut amax) = ([F::zero(); RUN], [F::zero(); RUN], 0);
    // SAFETY: it was bound as one f32.
    let d_scale = tile.d_scale.map_or(1.0, |scale| unsafe { scale.tensor(values).element::<f32>(0).read() });
    let (scales, alpha) = if tile.k > 0 { (tile.outer_scales(), values.alpha) } else { ([None; 2], 1.0) };
    let scales = scales.map(|scale| Some(scale?.tensor(values)));
    let addends = [(tile.c, values.beta), (tile.bias, 1.0)]
        .map(|(addend, weight)| Some((addend.filter(|_| weight != 0.0)?.tensor(values), F::of(weight))));
    let (d, n) = (tile.d.tensor(values), tile.shape[2]);

    // A plain linear layer needs no buffer.
    if let ([None, Some((bias, _))], [None, None], None, Activation::Identity) =
        (addends, scales, tile.amax, tile.activation)
        && (sums.address, alpha, bias.dtype, bias.strides[2], d.strides[2]) == (d.address, 1.0, d.dtype, 1, 1)
    {
        for row in rows {
            let [d, bias] = [d, bias].map(|it| it.starting_at([0, row, 0]).element::<F>(0));
            // SAFETY: sums that are in D have its type, which is the bias's, and both rows are dense.
            let (d, bias) = unsafe { (slice::from_raw_parts_mut(d, n), slice::from_raw_parts(bias, n)) };
            d.iter_mut().zip(bias).for_each(|(sum, &bias)| *sum += bias);
        }
        return amax;
    }
    let goes_down = n <= NARROW && rows.len() > n;
    let (lines, along) = if goes_down { (0..n, rows) } else { (rows, 0..n) };
    for line in lines {
        for first in along.clone().step_by(RUN) {
            let length = RUN.min(along.end - first);
            let at = |tensor: Tensor| {
                let tensor = if goes_down { tensor.swapping(1, 2) } else { tensor };
                Row::of(&tensor.starting_at([0, 0, first]), 0, line)
            };
            let (run, other) = (&mut buffer[..length], &mut other[..length]);
            // SAFETY: all these have the tile's shape, with zero strides where they repeat.
            unsafe {
                at(sums).read(run);
                for scale in scales.into_iter().flatten() {
                    at(scale).read(other);
                    run.iter_mut().zip(&*other).for_each(|(value, &scale)| *value *= scale);
                }
                if alpha != 1.0 {
                    run.iter_mut().for_each(|value| *value *= F::of(alpha));
                }
                for (addend, weight) in addends.into_iter().flatten() {
                    at(addend).read(other);
                    run.iter_mut().zip(&*other).for_each(|(value, &addend)| *value += weight * addend);
                }
            }
            activate::<S, F::Native<S>>(
                simd,
                tile.activation,
                &mut buffer[..length.next_multiple_of(F::Native::<S>::LEN)],
            );
            if tile.amax.is_some() {
                amax = amax.max(greatest_magnitude(&buffer[..length]));
            }
            // SAFETY: the caller gives us these rows.
            unsafe { at(d).write_any(&mut buffer[..length], F::of(d_scale.into())) };
        }
    }
    amax
}

#[inline(always)]
fn activate<S: Simd, V: Vector<S>>(simd: S, activation: Activation, values: &mut [V::Element]) {
    let (zero, one) = (V::of(simd, 0.0), V::of(simd, 1.0));
    for vector in values.chunks_exact_mut(V::LEN) {
        let x = V::from_slice(simd, vector);
        let result = match activation {
            Activation::Identity => return,
            Activation::Relu => x.simd_lt(zero).select(zero, x),
            Activation::GeluTanh => {
                let slope = x * x * V::of(simd, Activation::GELU_CUBIC) + V::of(simd, Activation::GELU_LINEAR);
                let odds = (-(x * slope).abs()).exp_of_nonpositive();
                x * x.simd_lt(zero).select(odds, one) / (one + odds)
            }
        };
        result.store_slice(vector);
    }
}
