//! One sample from start to finish: its rows, the recurrence, then the posteriors.

use super::lattice::{FLOW_FLOATS, Lattice, STATE_FLOATS};
use super::rows::{Columns, Rows};
use super::scratch::Scratch;
use super::wide::Wide;
use crate::cpu::math::{Real, Vector};
use crate::cpu::workers::side_by_side;
use crate::ctc::Run;
use crate::ctc::labels::Target;
use crate::ctc::range::{LEAST_EXPONENT, exact_exponent_limit};
use crate::ctc::{InputKind, Problem};
use fearless_simd::Simd;
use std::f64::consts::LN_2;
use std::ops::Range;

/// One sample of a run.
pub struct Sample<'a, F> {
    pub problem: &'a Problem,
    pub run: &'a Run,
    pub target: Target,
    pub frames: usize,
    /// Its index in the input and the gradient, and the frames that they have for it.
    pub slot: usize,
    pub room: usize,
    /// The derivative of the caller's result by this sample's loss.
    pub scale: F,
}

impl<F: Real> Sample<'_, F> {
    /// Writes the sample's gradient if the run has one, and returns its loss: infinity without a path.
    ///
    /// # Safety
    ///
    /// The run must be bound to the problem with its labels checked, the target and frames must
    /// be one sample's, and no other thread may be solving that sample.
    #[inline(always)]
    pub unsafe fn solve<S: Simd, V: Vector<S, Element = F>>(&self, simd: S, scratch: &mut Scratch<F>) -> f64 {
        let &Self { problem, run, target, frames, slot, room, scale } = self;
        let labels = if target.length <= frames { target.length } else { 0 };
        let positions = (labels + 1).next_multiple_of(V::LEN);
        let (offsets, may_skip) = (&mut scratch.offsets[..positions], &mut scratch.may_skip[..positions]);
        let columns = self.place_labels(labels, offsets, may_skip, scratch.classes);
        let offset_of = |class: u32| Wide::<S, V>::offset_of(columns.of_class(class));
        offsets.iter_mut().for_each(|class| *class = offset_of(*class) as u32);

        let Problem { classes, options, .. } = *problem;
        let rows = Rows { run, input_kind: options.input_kind, classes, sample: slot, columns, scale };
        let pitch = 2 * columns.count().next_multiple_of(V::LEN);
        let (emissions, divisors) = (&mut scratch.emissions[..(frames + 1) * pitch], &mut scratch.divisors[..frames]);
        // SAFETY: these are the sample's frames.
        unsafe { emit_all::<S, V>(simd, &rows, emissions, pitch, divisors, scratch.buffers, scratch.buffer_length) };
        let log_divisor =
            if options.input_kind == InputKind::Scores { divisors.iter().sum() } else { log_product(divisors) };

        let lattice = Lattice { emissions, pitch, blank: offset_of(options.blank as u32), offsets, may_skip };
        let mut walk = Walk {
            lattice,
            labels,
            steps: frames + 1,
            segment: if run.gradient.is_some() { scratch.segment } else { frames + 1 },
            state: &mut scratch.state[..STATE_FLOATS * positions],
            checkpoints: scratch.checkpoints,
            shares: scratch.shares,
        };
        let (mut loss, mut unsolved) = (f64::INFINITY, 0..room);
        if log_divisor.is_nan() {
            (loss, unsolved.start) = (f64::NAN, frames);
            // SAFETY: these are the sample's frames.
            unsafe { rows.fill(0..frames, F::nan(), scratch.buffers) };
        } else if labels == target.length {
            let (mantissa, exponent) = walk.forward::<S, V>(simd, run.gradient.is_some());
            if exponent > LEAST_EXPONENT {
                loss = log_divisor - exponent.mul_add(LN_2, mantissa.ln());
            }
            if run.gradient.is_some() && exponent.abs() < exact_exponent_limit(F::DIGITS) {
                let (posteriors, pooled) =
                    (&mut scratch.posteriors[..FLOW_FLOATS * positions], &mut scratch.pooled[..pitch]);
                // SAFETY: the walk covers the sample's frames.
                unsafe { walk.backward::<S, V>(simd, &rows, divisors, posteriors, pooled, scratch.buffers) };
                unsolved.start = frames;
            }
        }
        // SAFETY: these are within the sample's room.
        unsafe { rows.fill(unsolved, F::of(0.0), scratch.buffers) };
        if loss < 0.0 && options.input_kind == InputKind::Logits { 0.0 } else { loss }
    }

    /// Finds each position's class, which is the blank past the last label, and chooses the columns.
    fn place_labels<'c>(
        &self,
        labels: usize,
        classes: &mut [u32],
        may_skip: &mut [F],
        distinct: &'c mut [u32],
    ) -> Columns<'c> {
        classes.fill(self.problem.options.blank as u32);
        for (class, label) in classes[..labels].iter_mut().zip(self.run.labels.labels_of(self.problem, self.target)) {
            *class = label as u32;
        }
        for (position, may_skip) in may_skip.iter_mut().enumerate() {
            *may_skip = F::of(f64::from(classes[position] != classes[position.max(1) - 1]));
        }
        if self.problem.classes <= super::scratch::most_columns(labels) {
            return Columns::All(self.problem.classes);
        }
        let distinct = &mut distinct[..=labels];
        distinct.copy_from_slice(&classes[..=labels]);
        distinct.sort_unstable();
        let mut count = 1;
        for index in 1..=labels {
            distinct[count] = distinct[index];
            count += usize::from(distinct[count] != distinct[count - 1]);
        }
        Columns::Only(&distinct[..count])
    }
}

/// Fills the emissions of every frame, with one thread for each buffer. One more frame emits a
/// blank for certain, which gathers every path in the last position.
///
/// # Safety
///
/// The sample must have a frame for each divisor.
#[inline(always)]
unsafe fn emit_all<S: Simd, V: Vector<S>>(
    simd: S,
    rows: &Rows<V::Element>,
    emissions: &mut [V::Element],
    pitch: usize,
    divisors: &mut [f64],
    buffers: &mut [V::Element],
    buffer_length: usize,
) {
    let (emissions, last) = emissions.split_at_mut(divisors.len() * pitch);
    for index in 0..pitch / (2 * V::LEN) {
        Wide::new(V::of(simd, 1.0), V::of(simd, 0.0)).store(last, index);
    }
    let run = divisors.len().div_ceil(buffers.len() / buffer_length).max(1);
    let parts = divisors.chunks_mut(run).zip(emissions.chunks_mut(run * pitch)).zip(buffers.chunks_mut(buffer_length));
    side_by_side(parts.enumerate(), |(part, ((divisors, emissions), buffer))| {
        simd.vectorize(
            #[inline(always)]
            || {
                for (index, (divisor, emissions)) in
                    divisors.iter_mut().zip(emissions.chunks_exact_mut(pitch)).enumerate()
                {
                    // SAFETY: there is a frame for each divisor, and one part has each.
                    *divisor = unsafe { rows.emit::<S, V>(simd, part * run + index, emissions, buffer) };
                }
            },
        );
    });
}

/// ln of the product of numbers up to 2^30, of which 32 cannot overflow.
fn log_product(factors: &[f64]) -> f64 {
    factors.chunks(32).fold(0.0, |sum, run| sum + run.iter().product::<f64>().ln())
}

/// A pass over the lattice in segments. Only one segment's shares are kept at a time: the way
/// back recomputes each from a checkpoint, around the positions that still hold a posterior.
struct Walk<'a, F> {
    lattice: Lattice<'a, F>,
    labels: usize,
    steps: usize,
    segment: usize,
    state: &'a mut [F],
    checkpoints: &'a mut [F],
    shares: &'a mut [F],
}

impl<F: Real> Walk<'_, F> {
    fn segments(&self) -> usize {
        self.steps.div_ceil(self.segment)
    }

    fn steps_of(&self, segment: usize) -> Range<usize> {
        segment * self.segment..self.steps.min((segment + 1) * self.segment)
    }

    /// Returns the mantissa and exponent of the target's probability.
    #[inline(always)]
    fn forward<S: Simd, V: Vector<S, Element = F>>(&mut self, simd: S, for_gradient: bool) -> (f64, f64) {
        Lattice::start::<S, V>(simd, self.state);
        for segment in 0..self.segments() {
            let steps = self.steps_of(segment);
            let wanted = self.labels.saturating_sub(self.steps - steps.end)..self.labels + 1;
            if for_gradient && steps.end == self.steps {
                self.lattice.advance::<S, V, true>(simd, steps, wanted, self.state, self.shares);
            } else {
                if for_gradient {
                    self.checkpoints[segment * self.state.len()..][..self.state.len()].copy_from_slice(self.state);
                }
                self.lattice.advance::<S, V, false>(simd, steps, wanted, self.state, &mut []);
            }
        }
        let (blanks, lane) = (Wide::<S, V>::load(simd, self.state, self.labels / V::LEN * 2), self.labels % V::LEN);
        (blanks.mantissa[lane].widened(), blanks.exponent[lane].widened())
    }

    /// Completes the gradient of every frame.
    ///
    /// # Safety
    ///
    /// The sample must have a frame for each step but the last.
    #[inline(always)]
    unsafe fn backward<S: Simd, V: Vector<S, Element = F>>(
        &mut self,
        simd: S,
        rows: &Rows<F>,
        divisors: &[f64],
        posteriors: &mut [F],
        pooled: &mut [F],
        buffer: &mut [F],
    ) {
        let Lattice { emissions, pitch, blank, offsets, .. } = self.lattice;
        pooled.fill(F::of(0.0));
        posteriors.fill(F::of(0.0));
        posteriors[Wide::<S, V>::offset_of(self.labels)] = F::of(1.0);
        let mut live = self.labels..self.labels + 1;
        for segment in (0..self.segments()).rev() {
            let steps = self.steps_of(segment);
            if steps.end != self.steps {
                let state = &mut self.checkpoints[segment * self.state.len()..][..self.state.len()];
                self.lattice.advance::<S, V, true>(simd, steps.clone(), live.clone(), state, self.shares);
            }
            for step in (steps.start.max(1)..steps.end).rev() {
                let shares = &self.shares[(step - steps.start) * posteriors.len()..][..posteriors.len()];
                let (blanks, labels) = self.lattice.flow_back::<S, V>(simd, shares, posteriors, &mut live);
                for position in live.clone() {
                    pooled[offsets[position] as usize] += posteriors[Wide::<S, V>::offset_of(position) + V::LEN];
                }
                pooled[blank] = blanks;
                let frame = step - 1;
                let emissions = &emissions[frame * pitch..][..pitch];
                // SAFETY: the frame comes before the last step.
                unsafe {
                    rows.complete::<S, V>(simd, frame, emissions, divisors[frame], pooled, blanks + labels, buffer)
                };
            }
        }
    }
}
