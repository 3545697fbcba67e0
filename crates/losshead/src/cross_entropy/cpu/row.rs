//! One row at a time, with its classes along the vectors.

use super::terms::{Sums, Terms, apply_cap, apply_slopes, weight_of, weighted};
use crate::cpu::math::{Real, Vector};
use crate::cpu::row::{Row, exponentiate, maximum};
use crate::cross_entropy::{Problem, Run};
use fearless_simd::Simd;

/// Writes a row's gradient, times `scale`, if the run has one, and returns its loss.
///
/// # Safety
///
/// `place` must be a row of the run's input that is ours, and the label a class or ignored.
#[inline(always)]
pub unsafe fn solve<S: Simd, V: Vector<S>>(
    simd: S,
    problem: &Problem,
    run: &Run,
    (outer, inner): (usize, usize),
    label: i64,
    scale: f64,
    [values, slopes, weights]: [&mut [V::Element]; 3],
) -> f64 {
    let (&Problem { classes, options, .. }, of) = (problem, V::Element::of);
    let gradient = run.gradient.map(|gradient| Row::of(&gradient, outer, inner));
    let values = &mut values[..classes.next_multiple_of(V::LEN)];
    if label == options.ignore_index {
        if let Some(gradient) = gradient {
            values.fill(of(0.0));
            // SAFETY: the row has `classes` elements, and is ours.
            unsafe { gradient.write(&mut values[..classes], of(1.0)) };
        }
        return 0.0;
    }
    let (label, vectors, smooths) = (label as usize, values.len() / V::LEN, options.label_smoothing > 0.0);
    V::of(simd, f64::NEG_INFINITY).store(values, vectors - 1);
    // SAFETY: the row has `classes` elements, and the label is one of them.
    let weight = unsafe {
        Row::of(&run.input, outer, inner).read(&mut values[..classes]);
        weight_of::<V::Element>(run, label)
    };
    if let Some(cap) = options.softcap {
        apply_cap::<S, V>(simd, cap, values, slopes);
        values[classes..].fill(of(f64::NEG_INFINITY));
    }
    let (top, target) = (maximum::<S, V>(simd, values), values[label].widened());
    let (mut all_weights, mut spread) = (0.0, 0.0);
    if smooths {
        V::of(simd, 0.0).store(weights, vectors - 1);
        match &run.labels.weights {
            // SAFETY: it was bound as `classes` elements.
            Some(given) => unsafe { Row::of(given, 0, 0).read(&mut weights[..classes]) },
            None => weights[..classes].fill(of(1.0)),
        }
        (all_weights, spread) = weighted_sums::<S, V>(simd, values, weights, top);
    }
    let exponentials = exponentiate::<S, V>(simd, values, top);
    let sums = Sums { top: top.widened(), target, weight, exponentials, weights: all_weights, spread };
    let Terms { loss, of_exponential, of_each, of_label } = sums.terms(problem);

    let Some(gradient) = gradient else { return loss };
    let mut factor = of_exponential * scale;
    if options.is_plain() && options.z_loss == 0.0 {
        values[label] = of(values[label].widened() - exponentials.max(1.0));
    } else {
        factor = scale;
        for index in 0..vectors {
            let mut entry = V::load(simd, values, index) * of(of_exponential);
            if smooths {
                entry -= V::load(simd, weights, index) * of(of_each);
            }
            entry.store(values, index);
        }
        values[label] = of(values[label].widened() - of_label);
        apply_slopes(values, slopes);
    }
    // SAFETY: the row has `classes` elements, and is ours.
    unsafe { gradient.write(&mut values[..classes], of(factor)) };
    loss
}

/// The sums of w and of w (top - x) over whole vectors.
#[inline(always)]
fn weighted_sums<S: Simd, V: Vector<S>>(
    simd: S,
    values: &[V::Element],
    weights: &[V::Element],
    top: V::Element,
) -> (f64, f64) {
    /// Terms that a lane adds before its sum moves to f64.
    const RUN: usize = 16;
    let (zero, mut totals) = (V::of(simd, 0.0), (0.0, 0.0));
    for (values, weights) in values.chunks(RUN * V::LEN).zip(weights.chunks(RUN * V::LEN)) {
        let (mut all_weights, mut spread) = (zero, zero);
        for index in 0..values.len() / V::LEN {
            let weight = V::load(simd, weights, index);
            all_weights += weight;
            spread += weighted(weight, V::splat(simd, top) - V::load(simd, values, index));
        }
        totals = (totals.0 + all_weights.reduce_sum().widened(), totals.1 + spread.reduce_sum().widened());
    }
    totals
}
