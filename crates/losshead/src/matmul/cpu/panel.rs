//! Widens a part of a 16-bit or FP8 factor to f32.

use crate::DType;
use crate::cpu::row::Row;
use crate::matmul::product::{Factor, Values};
use crate::matmul::{BLOCK, Scaling};
use crate::tensor::Tensor;
use std::ops::Range;

/// Fills `panel` with these terms of the factor's first `rows` rows, times their scales if `scaled`.
/// The first term must start a block.
///
/// # Safety
///
/// Those elements and their scales must be readable.
#[inline(always)]
pub unsafe fn widen(
    factor: Factor,
    scaled: bool,
    rows: usize,
    terms: Range<usize>,
    values: &Values,
    panel: &mut [f32],
) -> Tensor {
    let (elements, depth) = (factor.elements.starting_at([0, 0, terms.start]), terms.len());
    let (panel, scale) = (&mut panel[..rows * depth], factor.scale.filter(|_| scaled));
    // The panel keeps the factor's order, so that reads are dense.
    let by_term = scale.is_none() && elements.storage.strides[1] == 1;
    let (lines, length) = if by_term { (elements.transposed(), rows) } else { (elements, depth) };
    let lines = lines.tensor(values);
    for (index, line) in panel.chunks_exact_mut(length).enumerate() {
        // SAFETY: the caller vouches for the elements.
        unsafe { Row::of(&lines, 0, index).read_any(line) };
        let Some((scaling, scales)) = scale else { continue };
        let row = if scaling == Scaling::Blocks128x128 { index / BLOCK } else { index };
        for (block, part) in (terms.start / BLOCK..).zip(line.chunks_mut(BLOCK)) {
            // SAFETY: and for their scales, whose stride is zero where they do not change.
            let scale = unsafe { scales.starting_at([0, row, block]).tensor(values).element::<f32>(0).read() };
            for value in part {
                *value *= scale;
            }
        }
    }
    let strides = if by_term { [0, 1, rows] } else { [0, depth, 1] };
    Tensor { address: panel.as_mut_ptr().expose_provenance(), dtype: DType::F32, on_host: true, strides }
}
