//! Many rows at a time, one in each lane. It suits few classes, and images that have a plane for each class.

use super::terms::{Sums, apply_cap, apply_slopes, weight_of, weighted};
use crate::cpu::math::{Real, Vector};
use crate::cpu::row::Row;
use crate::cpu::samples::Book;
use crate::cross_entropy::{Problem, Run};
use crate::tensor::Tensor;
use fearless_simd::Simd;
use std::ops::Range;

/// The most rows in a tile, and the most classes.
pub const TILE: usize = 256;
/// Dense rows with more classes than this fill their vectors well enough.
const FEW_CLASSES: usize = 32;
/// A shorter run of rows would leave lanes empty.
const LEAST_ROWS: usize = 16;

pub fn fits(problem: &Problem) -> bool {
    problem.classes <= TILE && problem.rows[1] >= LEAST_ROWS
}

pub fn suits(problem: &Problem, run: &Run) -> bool {
    fits(problem) && (problem.classes <= FEW_CLASSES || run.input.strides[2] != 1)
}

/// Writes the gradients of some rows of the input, if the run has them, and enters their losses. `sample_of` gives
/// the sample and the label in each lane.
///
/// # Safety
///
/// The rows must be ours and at most [`TILE`], and their labels classes or ignored. The buffers are `[class][TILE]`.
#[inline(always)]
pub unsafe fn solve<S: Simd, V: Vector<S>>(
    simd: S,
    problem: &Problem,
    run: &Run,
    (outer, rows): (usize, Range<usize>),
    sample_of: impl Fn(usize) -> (usize, i64),
    book: &Book,
    [values, slopes, _]: [&mut [V::Element]; 3],
) {
    let (&Problem { classes, options, .. }, of, count) = (problem, V::Element::of, rows.len());
    let (vectors, zero) = (count.div_ceil(V::LEN), V::of(simd, 0.0));
    let plane = |tensor: Tensor, class| Row::of(&tensor.starting_at([outer, rows.start, class]).swapping(1, 2), 0, 0);
    // SAFETY: the caller vouches for the rows, and callers here for the class.
    let weight = |class| unsafe { weight_of::<V::Element>(run, class) };
    let mut samples = [(0, 0); TILE];
    samples[..count].iter_mut().enumerate().for_each(|(lane, sample)| *sample = sample_of(lane));
    let label = |lane: usize| (samples[lane].1 != options.ignore_index).then_some(samples[lane].1 as usize);
    let (values, slopes) = (&mut values.as_chunks_mut::<TILE>().0[..classes], slopes.as_chunks_mut::<TILE>().0);
    for (class, line) in values.iter_mut().enumerate() {
        zero.store(line, vectors - 1);
        // SAFETY: the plane has an element for each row.
        unsafe { plane(run.input, class).read(&mut line[..count]) };
        if let Some(cap) = options.softcap {
            apply_cap::<S, V>(simd, cap, &mut line[..vectors * V::LEN], &mut slopes[class]);
        }
    }
    let [mut targets, mut tops, mut sums, mut spreads] = [[of(0.0); TILE]; 4];
    for lane in 0..count {
        match label(lane) {
            Some(class) => targets[lane] = values[class][lane],
            // It may hold NaN, which no factor would clear.
            None => values.iter_mut().chain(&mut *slopes).for_each(|line| line[lane] = of(0.0)),
        }
    }

    let smooths = options.label_smoothing > 0.0;
    for index in 0..vectors {
        let (mut top, mut sum, mut spread) = (V::splat(simd, num_traits::Float::min_value()), zero, zero);
        for line in &*values {
            top = top.max(V::load(simd, line, index));
        }
        for (class, line) in values.iter_mut().enumerate() {
            let below_top = V::load(simd, line, index) - top;
            if smooths {
                spread -= weighted(V::of(simd, weight(class)), below_top);
            }
            let exponential = below_top.exp_of_nonpositive();
            exponential.store(line, index);
            sum += exponential;
        }
        top.store(&mut tops, index);
        sum.store(&mut sums, index);
        spread.store(&mut spreads, index);
    }

    let weights = if smooths { (0..classes).map(weight).sum() } else { 0.0 };
    let [mut of_exponential, mut of_each, mut of_label] = [[of(0.0); TILE]; 3];
    for lane in 0..count {
        let sample = samples[lane].0;
        let Some(class) = label(lane) else {
            book.enter(sample, 0.0);
            continue;
        };
        let [top, target, exponentials, spread] = [&tops, &targets, &sums, &spreads].map(|it| it[lane].widened());
        let terms = Sums { top, target, weight: weight(class), exponentials, weights, spread }.terms(problem);
        book.enter(sample, terms.loss);
        if run.gradient.is_some() {
            let scale = book.scale(sample);
            [of_exponential[lane], of_each[lane], of_label[lane]] =
                [terms.of_exponential, terms.of_each, terms.of_label].map(|it| of(it * scale));
        }
    }

    let Some(gradient) = run.gradient else { return };
    for (class, line) in values.iter_mut().enumerate() {
        let weight = of(weight(class));
        for index in 0..vectors {
            (V::load(simd, line, index) * V::load(simd, &of_exponential, index)
                - V::load(simd, &of_each, index) * weight)
                .store(line, index);
        }
    }
    for lane in 0..count {
        if let Some(class) = label(lane) {
            values[class][lane] -= of_label[lane];
        }
    }
    for (class, line) in values.iter_mut().enumerate() {
        apply_slopes(&mut line[..count], slopes.get(class).map_or(&[], |it| it));
        // SAFETY: the plane has an element for each row, and those are ours.
        unsafe { plane(gradient, class).write(&mut line[..count], of(1.0)) };
    }
}
