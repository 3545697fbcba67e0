//! Moves on the CPU.

use super::Move;
use crate::DType;
use crate::cpu::math::Real;
use crate::cpu::row::Row;
use crate::cpu::workers::{share, threads_for};
use crate::loss::table_entry;
use crate::tensor::Tensor;
use fearless_simd::{Level, dispatch};
use std::ops::Range;
use std::ptr::with_exposed_provenance_mut as pointer;

/// Elements that are converted at a time.
const PIECE: usize = 512;

/// # Safety
///
/// The step's tensors and tables must be on the host, and hold what it names.
pub unsafe fn move_rows(step: &Move, level: Level) {
    let [rows, columns] = step.size;
    share(rows, threads_for(rows * columns), 16, |_, rows| {
        // SAFETY: each row goes to one thread.
        dispatch!(level, _ => unsafe { if step.to.dtype == DType::F64 { move_some::<f64>(step, rows) } else { move_some::<f32>(step, rows) } });
    });
}

#[inline(always)]
unsafe fn move_some<F: Real>(step: &Move, rows: Range<usize>) {
    let (mut values, columns) = ([F::of(0.0); PIECE], step.size[1]);
    // SAFETY: the caller vouches for the factor, the table and every row.
    unsafe {
        let factor = if step.factor_at == 0 { F::of(1.0) } else { pointer::<F>(step.factor_at).read() };
        if step.only_scales() && factor == F::of(1.0) {
            return;
        }
        for row in rows {
            let is_sourced = row < step.sourced[0];
            let number = table_entry(if is_sourced { step.table } else { 0 }, step.first + row);
            let places = [(0, row), (number / step.inner, number % step.inner)];
            let [from, to] = if step.gathers { [places[1], places[0]] } else { places };
            for column in (0..columns).step_by(PIECE) {
                let piece = |tensor: Tensor, (outer, inner)| Row::of(&tensor.starting_at([0, 0, column]), outer, inner);
                let values = &mut values[..PIECE.min(columns - column)];
                let sourced = if is_sourced { step.sourced[1].saturating_sub(column).min(values.len()) } else { 0 };
                if sourced > 0 {
                    piece(step.from, from).read(&mut values[..sourced]);
                }
                values[sourced..].fill(F::of(step.filler.into()));
                piece(step.to, to).write(values, factor);
            }
        }
    }
}
