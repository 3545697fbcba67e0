//! One row from start to finish.

use super::few;
use super::scratch::Scratch;
use crate::cpu::math::{Real, Vector};
use crate::cpu::row::Row;
use crate::multilabel_margin::Run;
use fearless_simd::Simd;
use fearless_simd::prelude::*;

/// Writes the row's gradient if the run has one, at `factor` for each term, and returns the sum of the terms.
///
/// # Safety
///
/// The run must be bound with this row and this many classes, as many labels as `scratch` is for
/// must have been checked, and no other thread may be solving the row.
#[inline(always)]
pub unsafe fn solve<S: Simd, V: Vector<S>>(
    simd: S,
    run: &Run,
    row: usize,
    classes: usize,
    factor: V::Element,
    scratch: Scratch<V::Element>,
) -> f64 {
    let Scratch { scores, repeats, labels, label_scores, thresholds, above, mut ladder } = scratch;
    let (of, masked) = (<V::Element as Real>::of, <V::Element as Real>::of(f64::NEG_INFINITY));
    let output = run.gradient.map(|gradient| Row::of(&gradient, 0, row));
    let scores = &mut scores[..classes.next_multiple_of(V::LEN)];
    scores[classes.next_multiple_of(V::LEN) - V::LEN..].fill(masked);
    // SAFETY: the row has that many classes.
    unsafe { Row::of(&run.input, 0, row).read(&mut scores[..classes]) };
    if has_poison::<S, V>(simd, scores) {
        if let Some(output) = output {
            // SAFETY: the row has that many classes, and is ours.
            unsafe { output.write(&mut scores[..classes], of(f64::NAN)) };
        }
        return f64::NAN;
    }

    for (position, label) in labels.iter_mut().enumerate() {
        // SAFETY: the position is within the labels that were checked.
        *label = unsafe { run.labels.integer(row, position) } as u32;
        label_scores[position] = scores[*label as usize];
        thresholds[position] = label_scores[position] - of(1.0);
    }
    for &label in &*labels {
        (scores[label as usize], repeats[label as usize]) = (masked, 0);
    }
    let mut sum = if few::is_faster(labels.len(), classes, V::LEN) {
        few::rank_classes::<S, V>(simd, scores, thresholds, above)
    } else {
        ladder.rank_classes::<S, V>(simd, scores, thresholds, above)
    };
    // What rounding the thresholds took from the terms.
    for (position, &label) in labels.iter().enumerate() {
        let rounding = thresholds[position].widened() - label_scores[position].widened() + 1.0;
        sum += if rounding.is_nan() { 0.0 } else { f64::from(above[position]) * rounding };
        repeats[label as usize] += 1;
    }

    if let Some(output) = output {
        for (&label, &above) in labels.iter().zip(&*above) {
            scores[label as usize] = of(-f64::from(above) * f64::from(repeats[label as usize]));
        }
        // SAFETY: the row has that many classes, and is ours.
        unsafe { output.write(&mut scores[..classes], factor) };
    }
    sum
}

/// Whether any score is NaN or +infinity.
#[inline(always)]
fn has_poison<S: Simd, V: Vector<S>>(simd: S, scores: &[V::Element]) -> bool {
    let infinity = V::of(simd, f64::INFINITY);
    let mut is_sound = infinity.simd_eq(infinity);
    for vector in scores.chunks_exact(V::LEN) {
        is_sound &= V::from_slice(simd, vector).simd_lt(infinity);
    }
    !is_sound.all_true()
}
