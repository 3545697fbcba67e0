//! The CPU back end: one pass to measure and one to convert, over *pieces* of rows.

use super::Run;
use crate::cpu::row::{Row, greatest_magnitude};
use crate::cpu::workers::{share, threads_for};
use crate::tensor::Tensor;
use fearless_simd::{Level, dispatch};
use std::ops::Range;
use std::ptr::with_exposed_provenance_mut;
use std::sync::atomic::{AtomicU32, Ordering};

/// Elements in a piece, which is widened on the stack.
const PIECE: usize = 2048;
/// Elements that a thread takes at a time.
const SHARE: usize = 1 << 15;

/// # Safety
///
/// The tensors must be bound on the host, with this shape.
pub unsafe fn run(run: &Run, level: Level) {
    let ([batch, inner, columns], rows) = (run.shape, run.shape[0] * run.shape[1]);
    let (per_row, threads) = (columns.div_ceil(PIECE), threads_for(batch * inner * columns));
    // SAFETY: the caller vouches for the tensors, and each piece and scale goes to one thread.
    unsafe {
        if run.is_shared || rows == 1 {
            let (amax, at_once) = (AtomicU32::new(0), SHARE / columns.clamp(1, PIECE));
            share(rows * per_row, threads, at_once, |_, pieces| {
                amax.fetch_max(dispatch!(level, _ => measure(run, pieces, &mut [0.0; PIECE])), Ordering::Relaxed);
            });
            let factor = set_scale(run, 0, amax.into_inner());
            share(rows * per_row, threads, at_once, |_, pieces| {
                dispatch!(level, _ => convert(run, pieces, factor, &mut [0.0; PIECE]));
            });
        } else {
            share(rows, threads, SHARE / columns.max(1), |_, rows| dispatch!(level, _ => whole_rows(run, rows)));
        }
    }
}

#[inline(always)]
unsafe fn whole_rows(run: &Run, rows: Range<usize>) {
    let (per_row, mut buffer) = (run.shape[2].div_ceil(PIECE), [0.0; PIECE]);
    for row in rows {
        let pieces = row * per_row..(row + 1) * per_row;
        // SAFETY: the rows are the caller's.
        unsafe { convert(run, pieces.clone(), set_scale(run, row, measure(run, pieces, &mut buffer)), &mut buffer) };
    }
}

/// A piece of a tensor, and its length.
#[inline(always)]
fn piece(run: &Run, tensor: Tensor, index: usize) -> (Row, usize) {
    let [_, inner, columns] = run.shape;
    let (row, first) = (index / columns.div_ceil(PIECE), index % columns.div_ceil(PIECE) * PIECE);
    (Row::of(&tensor.starting_at([0, 0, first]), row / inner, row % inner), PIECE.min(columns - first))
}

#[inline(always)]
unsafe fn measure(run: &Run, pieces: Range<usize>, buffer: &mut [f32; PIECE]) -> u32 {
    let mut amax = 0;
    for index in pieces {
        let (input, length) = piece(run, run.input, index);
        // SAFETY: the piece is within the input.
        unsafe { input.read(&mut buffer[..length]) };
        amax = amax.max(greatest_magnitude(&buffer[..length]));
    }
    amax
}

/// Returns the scale's reciprocal.
#[inline(always)]
unsafe fn set_scale(run: &Run, row: usize, amax: u32) -> f32 {
    // As integers, so that a NaN wins.
    let scale = f32::from_bits((f32::from_bits(amax) / run.limit()).to_bits().max(f32::MIN_POSITIVE.to_bits()));
    let inner = run.shape[1].max(1);
    // SAFETY: the row's scale is the caller's.
    unsafe { with_exposed_provenance_mut::<f32>(run.scales.address_of([row / inner, row % inner, 0])).write(scale) };
    scale.recip()
}

#[inline(always)]
unsafe fn convert(run: &Run, pieces: Range<usize>, factor: f32, buffer: &mut [f32; PIECE]) {
    for index in pieces {
        let ((input, length), (output, _)) = (piece(run, run.input, index), piece(run, run.output, index));
        // SAFETY: the piece is within both tensors, and the caller's.
        unsafe {
            input.read(&mut buffer[..length]);
            output.write_any(&mut buffer[..length], factor);
        }
    }
}
