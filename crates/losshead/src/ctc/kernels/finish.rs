//! From each target's probability to the loss and the status record.

use super::job::{Job, NO_POSITION, Sample};
use super::wide::Wide;
use crate::ctc::InputKind;
use crate::ctc::range::{LEAST_EXPONENT, exact_exponent_limit};
use crate::cuda::kernel::ptx::{Space, load, store};
use crate::cuda::kernel::real::{Real, constant, is_poison};
use crate::cuda::kernel::team::{Combine, reduce};
use crate::{Fault, Operation, Reduction};
use cubecl_core as cubecl;
use cubecl_core::prelude::*;

pub const FINISH_REDUCTIONS: usize = 2;

/// What the sweep found for one sample.
#[derive(CubeType)]
pub struct Outcome<F: Real> {
    /// The target's probability.
    pub total: Wide<F>,
    bad_position: u32,
    /// Its labels and lengths are good.
    is_valid: bool,
    /// It is valid, but its input has a NaN or +infinity.
    pub is_poisoned: bool,
    has_path: bool,
}

#[cube]
impl<F: Real> Outcome<F> {
    pub fn of(job: &Job, sample: &Sample) -> Outcome<F> {
        let total = job.total::<F>(sample);
        let bad_position = load::<u64>(job.scratch.bad_positions + sample.index as u64 * 8, Space::Global) as u32;
        let is_valid = sample.has_good_lengths && bad_position == NO_POSITION;
        Outcome::<F> {
            total,
            bad_position,
            is_valid,
            is_poisoned: is_valid && is_poison::<F>(total.mantissa),
            has_path: sample.labels == sample.target_length && total.exponent > constant::<F>(LEAST_EXPONENT),
        }
    }

    pub fn has_posteriors(&self) -> bool {
        let is_exact = self.total.exponent.abs() < constant::<F>(comptime![exact_exponent_limit(F::PRECISION)]);
        self.is_valid && !self.is_poisoned && self.has_path && is_exact
    }

    fn loss(&self, job: &Job, sample: &Sample) -> f64 {
        // Centring the mantissa on one keeps a small loss from being the difference of two large terms.
        let halves = self.total.mantissa > F::new(1.5f32);
        let mantissa = select(halves, self.total.mantissa * F::new(0.5f32), self.total.mantissa);
        let exponent = f64::cast_from(self.total.exponent) + select(halves, 1.0f64, 0.0f64);
        let mut loss = -fma(exponent, constant::<f64>(core::f64::consts::LN_2), f64::cast_from(mantissa.ln()));
        if job.input_is(InputKind::Scores) {
            loss -= load::<f64>(job.scratch.offsets + sample.index as u64 * 8, Space::Global);
        }
        if loss <= 0.0 && (job.input_is(InputKind::Logits) || loss == 0.0) {
            loss = 0.0;
        }
        if !self.has_path {
            loss = select(job.sizes.zero_infinity != 0, 0.0f64, constant::<f64>(f64::INFINITY));
        }
        select(self.is_valid && !self.is_poisoned, loss, constant::<f64>(f64::NAN))
    }
}

/// One cube of `units` writes the loss, and reports the first bad sample.
#[cube]
pub fn finish<F: Real>(job: &Job, units: u32) {
    let batch = job.sizes.batch as u32;
    let has_loss = job.loss.is_present();
    let mut sum = 0.0f64;
    // Samples from the first one with a fault of its own to the end of the batch.
    let mut from_fault = 0u32;
    for index in range_stepped(UNIT_POS_X, batch, units) {
        let sample = job.sample(index);
        let outcome = Outcome::<F>::of(job, &sample);
        let loss = outcome.loss(job, &sample);
        sum += loss / job.divisor::<f64>(&sample);
        if has_loss && job.reduces_by(Reduction::None) {
            store::<F>(job.loss.at(index, 0u32), F::cast_from(loss), Space::Global);
        }
        if !outcome.is_valid {
            from_fault = from_fault.max(batch - Finding::blamed(job, index, outcome.bad_position));
        }
    }
    let sum = reduce::<f64>(sum, Combine::Sum, units, 0usize);
    let from_fault = reduce::<u32>(from_fault, Combine::Max, units, 1usize);
    if UNIT_POS_X == 0 {
        if has_loss && !job.reduces_by(Reduction::None) {
            store::<F>(job.loss.address, F::cast_from(sum), Space::Global);
        }
        if from_fault > 0 {
            let index = batch - from_fault;
            Finding::of(job, index, Outcome::<F>::of(job, &job.sample(index)).bad_position).report(
                job,
                index,
                Operation::Ctc,
            );
        }
    }
}

/// Why a sample is not valid.
#[derive(CubeType)]
pub struct Finding {
    fault: u32,
    value: i64,
    limit: u64,
}

#[cube]
impl Finding {
    /// The sample to report for one that is not valid: itself, or the last if only the lengths' sum is wrong.
    pub fn blamed(job: &Job, index: u32, bad_position: u32) -> u32 {
        let has_own_fault = Finding::of(job, index, bad_position).fault != comptime![Fault::LengthSum as u32];
        select(has_own_fault, index, job.sizes.batch as u32 - 1)
    }

    pub fn report(&self, job: &Job, index: u32, #[comptime] operation: Operation) {
        job.status.report(operation, self.fault, index, self.value, self.limit);
    }

    pub fn of(job: &Job, index: u32, bad_position: u32) -> Finding {
        let sample = job.sample(index);
        let mut fault = comptime![Fault::InputLength as u32].runtime();
        let mut value = job.input_lengths.integer(index, 0u32);
        let mut limit = job.sizes.frames;
        if value as u64 <= limit {
            fault = comptime![Fault::TargetLength as u32].runtime();
            value = job.target_lengths.integer(index, 0u32);
            limit = job.sizes.longest;
        }
        if sample.has_good_lengths {
            value = job.raw_label(&sample, bad_position);
            limit = job.sizes.classes - 1;
            let is_blank = value as u64 == job.sizes.blank;
            fault = select(
                is_blank,
                comptime![Fault::BlankLabel as u32].runtime(),
                comptime![Fault::Label as u32].runtime(),
            );
        } else if value as u64 <= limit {
            fault = comptime![Fault::LengthSum as u32].runtime();
            value = job.start(job.sizes.batch as u32) as i64;
            limit = job.sizes.total_labels;
        }
        Finding { fault, value, limit }
    }
}
