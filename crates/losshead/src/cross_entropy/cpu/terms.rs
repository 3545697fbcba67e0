//! The maths that both ways through the logits share.

use crate::cpu::math::{Real, Vector};
use crate::cross_entropy::{Problem, Run};
use fearless_simd::Simd;
use fearless_simd::prelude::*;

/// What a pass over one row finds.
pub struct Sums {
    /// The greatest logit, and the label's.
    pub top: f64,
    pub target: f64,
    /// The label's.
    pub weight: f64,
    /// Of e^(x - top), of w, and of w (top - x). The last two count only with smoothing.
    pub exponentials: f64,
    pub weights: f64,
    pub spread: f64,
}

/// A row's loss. Its gradient is `of_exponential e^(x - top) - of_each w`, less `of_label` at the label.
pub struct Terms {
    pub loss: f64,
    pub of_exponential: f64,
    pub of_each: f64,
    pub of_label: f64,
}

impl Sums {
    #[inline(always)]
    pub fn terms(self, problem: &Problem) -> Terms {
        let (smoothing, z_weight) = (problem.options.label_smoothing, problem.options.z_loss * self.weight);
        // The sum is at least one, unless every class is masked and any divisor will do.
        let sum = if self.exponentials < 1.0 { 1.0 } else { self.exponentials };
        let (of_label, of_each) = ((1.0 - smoothing) * self.weight, smoothing / problem.classes as f64);
        let log_sum = sum.ln();
        let z = log_sum + self.top;
        let smoothed = of_each * (self.spread + self.weights * log_sum);
        Terms {
            loss: of_label * (log_sum + (self.top - self.target)) + smoothed + z_weight * z * z,
            of_exponential: (of_label + of_each * self.weights + 2.0 * z_weight * z) / sum,
            of_each,
            of_label,
        }
    }
}

/// # Safety
///
/// The run must be bound in `F`, and the class in range.
#[inline(always)]
pub unsafe fn weight_of<F: Real>(run: &Run, class: usize) -> f64 {
    let Some(weights) = run.labels.weights else { return 1.0 };
    // SAFETY: the caller vouches for it.
    unsafe { weights.starting_at([0, 0, class]).element::<F>(0).read() }.widened()
}

/// Applies the soft cap to whole vectors, and notes its slopes. NaN and +infinity stay as they are.
#[inline(always)]
pub fn apply_cap<S: Simd, V: Vector<S>>(simd: S, cap: f64, values: &mut [V::Element], slopes: &mut [V::Element]) {
    for index in 0..values.len() / V::LEN {
        let x = V::load(simd, values, index);
        let squashed = (x * V::of(simd, 1.0 / cap)).tanh();
        x.simd_lt(V::of(simd, f64::INFINITY)).select(squashed * V::of(simd, cap), x).store(values, index);
        (V::of(simd, 1.0) - squashed * squashed).store(slopes, index);
    }
}

/// Takes a gradient back through the cap. Without one there are no slopes.
#[inline(always)]
pub fn apply_slopes<F: Real>(gradient: &mut [F], slopes: &[F]) {
    for (entry, slope) in gradient.iter_mut().zip(slopes) {
        *entry *= *slope;
    }
}

/// `weight * amount`, and zero for no weight even if the amount is infinite.
#[inline(always)]
pub fn weighted<S: Simd, V: Vector<S>>(weight: V, amount: V) -> V {
    let zero = V::of(weight.token(), 0.0);
    weight.simd_eq(zero).select(zero, weight * amount)
}
