//! A CTC problem with its data, and what it should give.

use super::{Order, Outputs, Rig, reference, rounded, rounding_error};
use losshead::ctc::{InputKind, Options};
use losshead::{DType, Reduction};
use rand::prelude::*;
use rand_distr::StandardNormal;

/// Choices that must not change the result.
#[derive(Clone, Copy, Debug, Default)]
pub struct Storage {
    pub input: Order,
    pub gradient: Order,
    pub concatenated: bool,
    /// Unused entries in each row of padded targets.
    pub spare_width: usize,
    /// These are for the targets, the input lengths and the target lengths.
    pub narrow_integers: [bool; 3],
    pub on_host: [bool; 3],
}

#[derive(Clone)]
pub struct Case {
    pub dtype: DType,
    pub shape: [usize; 3],
    /// Time-major, and rounded to `dtype` before use.
    pub input: Vec<f64>,
    pub targets: Vec<Vec<i64>>,
    pub input_lengths: Vec<i64>,
    /// What to pass in place of the targets' true lengths.
    pub false_lengths: Option<Vec<i64>>,
    pub options: Options,
    pub upstream: Option<Vec<f64>>,
    pub storage: Storage,
}

impl std::fmt::Debug for Case {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Self { dtype, shape, input_lengths, options, storage, .. } = self;
        let labels: Vec<_> = self.targets.iter().map(Vec::len).collect();
        write!(f, "{dtype} {shape:?}, frames {input_lengths:?}, labels {labels:?}, {options:?}, {storage:?}")
    }
}

impl Case {
    /// All logits zero, every frame used, no reduction.
    pub fn zeros(frames: usize, classes: usize, targets: &[&[i64]]) -> Self {
        Self {
            dtype: DType::F32,
            shape: [frames, targets.len(), classes],
            input: vec![0.0; frames * targets.len() * classes],
            targets: targets.iter().map(|target| target.to_vec()).collect(),
            input_lengths: vec![frames as i64; targets.len()],
            false_lengths: None,
            options: Options { reduction: Reduction::None, ..Options::default() },
            upstream: None,
            storage: Storage::default(),
        }
    }

    /// Normal logits. The first sample is of full size, and the rest at least half of it.
    pub fn random(seed: u64, [frames, batch, classes]: [usize; 3], labels: usize) -> Self {
        let mut rng = SmallRng::seed_from_u64(seed);
        let mut case = Self::zeros(frames, classes, &vec![&[][..]; batch]);
        case.input.fill_with(|| rng.sample(StandardNormal));
        for sample in 0..batch {
            let mut up_to = |most: usize| if sample == 0 { most } else { rng.random_range(most / 2..=most) };
            case.input_lengths[sample] = up_to(frames) as i64;
            case.targets[sample] = (0..up_to(labels)).map(|_| rng.random_range(1..classes as i64)).collect();
        }
        case
    }

    pub fn with_dtype(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    pub fn scaled(mut self, factor: f64) -> Self {
        self.input.iter_mut().for_each(|x| *x *= factor);
        self
    }

    /// Log-probabilities are normalised, as their name promises.
    pub fn with_kind(mut self, kind: InputKind) -> Self {
        self.options.input_kind = kind;
        for row in self.input.chunks_mut(self.shape[2]).filter(|_| kind == InputKind::LogProbs) {
            let log_total = row.iter().map(|x| x.exp()).sum::<f64>().ln();
            row.iter_mut().for_each(|x| *x -= log_total);
        }
        self
    }

    /// Where a frame of a sample is in `input` and in the outputs' gradient.
    pub fn row(&self, frame: usize, sample: usize) -> std::ops::Range<usize> {
        let first = (frame * self.shape[1] + sample) * self.shape[2];
        first..first + self.shape[2]
    }

    fn divisor(&self, sample: usize) -> f64 {
        let mean = self.targets[sample].len().max(1) * self.shape[1];
        if self.options.reduction == Reduction::Mean { mean as f64 } else { 1.0 }
    }

    /// The derivative of the result by a sample's loss.
    fn scale(&self, sample: usize) -> f64 {
        self.upstream.as_ref().map_or(1.0, |upstream| upstream[sample % upstream.len()]) / self.divisor(sample)
    }

    fn reduced(&self, of_samples: Vec<f64>) -> Vec<f64> {
        let sum = of_samples.iter().enumerate().map(|(sample, value)| value / self.divisor(sample)).sum();
        if self.options.reduction == Reduction::None { of_samples } else { vec![sum] }
    }

    pub fn expected(&self) -> Outputs {
        let (mut losses, mut gradient) = (Vec::new(), vec![0.0; self.input.len()]);
        for (sample, target) in self.targets.iter().enumerate() {
            let rows = (0..self.input_lengths[sample] as usize).map(|frame| self.row(frame, sample));
            let input: Vec<Vec<_>> =
                rows.clone().map(|row| self.input[row].iter().map(|&x| rounded(self.dtype, x)).collect()).collect();
            let (loss, by_frame) = reference::ctc(&input, target, self.options);
            losses.push(loss);
            for (at, value) in rows.flatten().zip(by_frame.into_iter().flatten()) {
                gradient[at] = value * self.scale(sample);
            }
        }
        Outputs { loss: self.reduced(losses), gradient }
    }

    /// Holds `found` to the accuracy that docs/ctc.md states.
    #[track_caller]
    pub fn assert_within_bounds(&self, found: &Outputs, expected: &Outputs) {
        let [frames, batch, classes] = self.shape;
        let (relative, per_frame, entry) = match self.dtype {
            DType::F64 => (1e-10, 1e-15, 1e-10),
            _ => (1e-6, 2e-7, if frames <= 4000 { 1e-5 } else { 1e-4 }),
        };
        let (rounding, least) = rounding_error(self.dtype);
        let slack = self.reduced(self.input_lengths.iter().map(|&length| per_frame * length as f64).collect());
        assert_eq!(found.loss.len(), expected.loss.len());
        for ((&found, &expected), slack) in found.loss.iter().zip(&expected.loss).zip(slack) {
            let is_close = expected.is_finite() && (found - expected).abs() <= relative * expected.abs() + slack;
            assert!(found == expected || is_close, "loss {found}, expected {expected}: {self:?}");
        }
        for (at, (&found, &expected)) in found.gradient.iter().zip(&expected.gradient).enumerate() {
            let place = [at / classes / batch, at / classes % batch, at % classes];
            let bound = entry * self.scale(place[1]).abs() + rounding * expected.abs() + least;
            let bound = if place[0] < self.input_lengths[place[1]] as usize { bound } else { 0.0 };
            assert!((found - expected).abs() <= bound, "gradient {found} at {place:?}, expected {expected}: {self:?}");
        }
    }
}

/// Runs a case, and compares it with the reference.
#[track_caller]
pub fn assert_matches(rig: &Rig, case: &Case) -> Outputs {
    let found = rig.run(case);
    case.assert_within_bounds(&found, &case.expected());
    found
}
