//! The CPU back end: each worker solves whole rows.

use super::{Options, Problem, Run};
use crate::cpu::math::{Real, Vector, WIDEST_VECTOR};
use crate::cpu::row::{Row, exponentiate, maximum};
use crate::cpu::samples::Samples;
use crate::cpu::workers::threads_for;
use crate::loss::{CpuEngine, Definition, Engine, table_entry};
use crate::workspace::{Region, Regions};
use crate::{DType, Error, Fault, Reduction, Result};
use fearless_simd::prelude::*;
use fearless_simd::{Level, Simd, dispatch};

/// A row costs about as much as this many classes, however short it is.
const ROW_COST: usize = 64;

#[derive(Clone, Debug)]
pub struct CpuPlan {
    samples: Samples,
    /// In each worker's part: a row's logits, the soft cap's slopes, and the classes' weights.
    buffers: [Region; 3],
    part_bytes: usize,
}

impl Engine for CpuPlan {
    fn workspace_size(&self, _gradient: bool) -> usize {
        self.samples.workspace_size(self.part_bytes)
    }

    fn variant(&self) -> String {
        "rows".into()
    }

    fn divisor_at(&self, workspace: usize) -> Option<usize> {
        Some(self.samples.divisor.within(workspace))
    }
}

impl CpuEngine<Problem> for CpuPlan {
    fn new(problem: &Problem, limit: usize) -> Result<Self> {
        let (mut regions, options) = (Regions::default(), problem.options);
        let bytes = (problem.classes * problem.dtype.math().size()).next_multiple_of(WIDEST_VECTOR);
        let mut buffer = |is_needed: bool| regions.add(&[usize::from(is_needed), bytes]);
        let buffers = [buffer(true)?, buffer(options.softcap.is_some())?, buffer(options.label_smoothing > 0.0)?];
        let threads = threads_for(problem.samples() * (problem.classes + ROW_COST));
        let samples = Samples::new(problem.samples(), threads)?.fitted(regions.size(), limit)?;
        Ok(Self { samples, buffers, part_bytes: regions.size() })
    }

    unsafe fn run(&self, problem: &Problem, run: &Run, level: Level) -> Result {
        // SAFETY: the caller's duty is the same.
        unsafe {
            match problem.dtype {
                DType::F64 => dispatch!(level, simd => self.run_in::<_, f64>(simd, problem, run)),
                _ => dispatch!(level, simd => self.run_in::<_, f32>(simd, problem, run)),
            }
        }
    }
}

/// # Safety
///
/// The run must be bound in `F`, and the class in range.
unsafe fn weight_of<F: Real>(run: &Run, class: usize) -> f64 {
    // SAFETY: the caller vouches for it.
    run.labels
        .weights
        .map_or(1.0, |weights| unsafe { weights.starting_at([0, 0, class]).element::<F>(0).read() }.widened())
}

/// Checks every label before anything is written, and adds up their weights.
///
/// # Safety
///
/// The run must be bound to the problem, in `F`.
unsafe fn tally<F: Real>(problem: &Problem, run: &Run) -> Result<f64> {
    let (&Problem { rows: [outer, inner], classes, options, .. }, mut sum) = (problem, 0.0);
    for (sample, (outer, inner)) in (0..outer).flat_map(|outer| (0..inner).map(move |inner| (outer, inner))).enumerate()
    {
        // SAFETY: the targets were bound to this shape.
        match unsafe { run.labels.targets.integer(outer, inner) } {
            label if label == options.ignore_index => {}
            // SAFETY: the label is a class.
            label if (label as u64) < classes as u64 => sum += unsafe { weight_of::<F>(run, label as usize) },
            value => {
                let limit = classes as i64 - 1;
                return Err(Error::InvalidSample {
                    operation: Problem::OPERATION,
                    sample,
                    fault: Fault::Label,
                    value,
                    limit,
                });
            }
        }
    }
    Ok(sum)
}

impl CpuPlan {
    unsafe fn run_in<S: Simd, F: Real>(&self, simd: S, problem: &Problem, run: &Run) -> Result {
        let (window, inner, options) = (run.part(problem.samples()), problem.rows[1], problem.options);
        // SAFETY: the workspace is ours, and the run is bound.
        let divisor = unsafe {
            let stored = &mut self.samples.divisor.slice::<f64>(run.workspace)[0];
            if window.is_first {
                let weight = tally::<F>(problem, run)?;
                *stored = if options.reduction == Reduction::Mean { weight } else { 1.0 };
            }
            *stored
        };
        // SAFETY: a table has an entry for each turn.
        let sample_of = |turn| unsafe { table_entry(window.table, turn) };
        let solve = |part, turn: usize, scale| {
            let sample = sample_of(turn);
            let (outer, within) = (sample / inner, sample % inner);
            let place = if run.window.is_some() { (0, turn - window.first) } else { (outer, within) };
            simd.vectorize(
                // SAFETY: the run is bound, its labels were checked, and each row and part has one worker.
                #[inline(always)]
                || unsafe {
                    let (label, buffers) =
                        (run.labels.targets.integer(outer, within), self.buffers.map(|it| it.slice(part)));
                    solve_row::<S, F::Native<S>>(simd, problem, run, place, label, scale, buffers)
                },
            )
        };
        // SAFETY: the run is bound, with the workspace for these parts.
        unsafe {
            self.samples.solve::<_, F>(problem, run, self.part_bytes, sample_of, |_| divisor, solve);
            if let (Some(loss), Reduction::Mean, 0) = (run.loss, options.reduction, problem.samples()) {
                loss.element::<F>(0).write(F::nan());
            }
        }
        Ok(())
    }
}

/// Writes a row's gradient, times `scale`, if the run has one, and returns its loss.
///
/// # Safety
///
/// `place` must be a row of the run's input that is ours, and the label a class or ignored.
#[inline(always)]
unsafe fn solve_row<S: Simd, V: Vector<S>>(
    simd: S,
    problem: &Problem,
    run: &Run,
    (outer, inner): (usize, usize),
    label: i64,
    scale: f64,
    [values, slopes, weights]: [&mut [V::Element]; 3],
) -> f64 {
    let (classes, Options { label_smoothing: smoothing, z_loss, softcap, ignore_index, .. }) =
        (problem.classes, problem.options);
    let (of, gradient) = (V::Element::of, run.gradient.map(|gradient| Row::of(&gradient, outer, inner)));
    let values = &mut values[..classes.next_multiple_of(V::LEN)];
    if label == ignore_index {
        if let Some(gradient) = gradient {
            values.fill(of(0.0));
            // SAFETY: the row has `classes` elements, and is ours.
            unsafe { gradient.write(&mut values[..classes], of(1.0)) };
        }
        return 0.0;
    }
    let (label, vectors, masked) = (label as usize, values.len() / V::LEN, V::of(simd, f64::NEG_INFINITY));
    masked.store(values, vectors - 1);
    // SAFETY: the row has `classes` elements, and the label is one of them.
    let weight = unsafe {
        Row::of(&run.input, outer, inner).read(&mut values[..classes]);
        weight_of::<V::Element>(run, label)
    };
    if let Some(cap) = softcap {
        for index in 0..vectors {
            let x = V::load(simd, values, index);
            let squashed = (x * of(1.0 / cap)).tanh();
            x.simd_lt(-masked).select(squashed * of(cap), x).store(values, index);
            (V::of(simd, 1.0) - squashed * squashed).store(slopes, index);
        }
        values[classes..].fill(of(f64::NEG_INFINITY));
    }
    let (top, target) = (maximum::<S, V>(simd, values), values[label].widened());

    // The sums of w and of w (top - x).
    let (mut all_weights, mut spread) = (0.0, 0.0);
    if smoothing > 0.0 {
        match &run.labels.weights {
            // SAFETY: it was bound as `classes` elements.
            Some(given) => unsafe { Row::of(given, 0, 0).read(&mut weights[..classes]) },
            None => weights[..classes].fill(of(1.0)),
        }
        weights[classes..].fill(of(0.0));
        (all_weights, spread) = weighted_sums::<S, V>(simd, values, weights, top);
    }
    // The sum is at least one, unless every class is masked and any divisor will do.
    let sum = exponentiate::<S, V>(simd, values, top);
    let sum = if sum < 1.0 { 1.0 } else { sum };
    let (log_sum, top) = (sum.ln(), top.widened());
    let (of_label, of_each, z) = ((1.0 - smoothing) * weight, smoothing / classes as f64, log_sum + top);

    if let Some(gradient) = gradient {
        let of_probability = (of_label + of_each * all_weights + 2.0 * z_loss * weight * z) / sum;
        let mut factor = of(of_probability * scale);
        if problem.options.is_plain() && z_loss == 0.0 {
            values[label] = of(values[label].widened() - sum);
        } else {
            factor = of(scale);
            for index in 0..vectors {
                let mut entry = V::load(simd, values, index) * of(of_probability);
                if smoothing > 0.0 {
                    entry -= V::load(simd, weights, index) * of(of_each);
                }
                entry.store(values, index);
            }
            values[label] = of(values[label].widened() - of_label);
            for (value, slope) in values.iter_mut().zip(&*slopes) {
                *value *= *slope;
            }
        }
        // SAFETY: the row has `classes` elements, and is ours.
        unsafe { gradient.write(&mut values[..classes], factor) };
    }
    let smoothed = if smoothing > 0.0 { of_each * (spread + all_weights * log_sum) } else { 0.0 };
    of_label * (log_sum + (top - target)) + smoothed + z_loss * weight * z * z
}

/// The sums of w and of w (top - x) over whole vectors. A class of weight zero adds nothing, even if it is masked.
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
            spread += weight.simd_eq(zero).select(zero, weight * (V::splat(simd, top) - V::load(simd, values, index)));
        }
        totals = (totals.0 + all_weights.reduce_sum().widened(), totals.1 + spread.reduce_sum().widened());
    }
    totals
}
