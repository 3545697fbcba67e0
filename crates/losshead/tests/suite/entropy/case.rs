//! A cross-entropy problem with its data, what it should give, and how it is run.

use super::{Buffer, Order, Outputs, Rig, capture, rounded, rounding_error};
use losshead::cross_entropy::{Batch, Options, Plan, Problem};
use losshead::{DType, Reduction, Result, View};
use rand::prelude::*;
use rand_distr::StandardNormal;

#[derive(Clone)]
pub struct Case {
    pub dtype: DType,
    pub shape: [usize; 3],
    /// Row-major, and rounded to `dtype` before use.
    pub input: Vec<f64>,
    pub targets: Vec<i64>,
    pub weights: Option<Vec<f64>>,
    pub options: Options,
    pub upstream: Option<Vec<f64>>,
    /// Of the input and the gradient.
    pub orders: [Order; 2],
}

impl std::fmt::Debug for Case {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Self { dtype, shape, options, orders, weights, .. } = self;
        write!(f, "{dtype} {shape:?}, {options:?}, {orders:?}, weighted: {}", weights.is_some())
    }
}

impl Case {
    /// Every row has these logits. No reduction.
    pub fn new(logits: &[f64], targets: &[i64]) -> Self {
        Self {
            dtype: DType::F32,
            shape: [1, targets.len(), logits.len()],
            input: logits.repeat(targets.len()),
            targets: targets.to_vec(),
            weights: None,
            options: Options { reduction: Reduction::None, ..Options::default() },
            upstream: None,
            orders: Default::default(),
        }
    }

    /// Normal logits times three. After the first, a quarter of the rows are ignored.
    pub fn random(seed: u64, shape @ [outer, inner, classes]: [usize; 3]) -> Self {
        let mut rng = SmallRng::seed_from_u64(seed);
        let input = (0..outer * inner * classes).map(|_| 3.0 * rng.sample::<f64, _>(StandardNormal)).collect();
        let label = |row| if row > 0 && rng.random_bool(0.25) { -100 } else { rng.random_range(0..classes as i64) };
        Self { shape, input, targets: (0..outer * inner).map(label).collect(), ..Self::new(&[], &[]) }
    }

    /// Turns on the options whose bits are set: weights, smoothing, the z-loss, the soft cap.
    pub fn with_features(mut self, bits: usize) -> Self {
        self.weights =
            (bits & 1 != 0).then(|| (0..self.shape[2]).map(|class| (class * 7 % 5 + 1) as f64 / 2.0).collect());
        self.options.label_smoothing = if bits & 2 != 0 { 0.125 } else { 0.0 };
        self.options.z_loss = if bits & 4 != 0 { 0.01 } else { 0.0 };
        self.options.softcap = (bits & 8 != 0).then_some(5.0);
        self
    }

    fn weight(&self, class: usize) -> f64 {
        self.weights.as_ref().map_or(1.0, |weights| weights[class])
    }

    fn counts(&self, label: i64) -> bool {
        label != self.options.ignore_index
    }

    pub fn divisor(&self) -> f64 {
        let weights =
            self.targets.iter().filter(|&&label| self.counts(label)).map(|&label| self.weight(label as usize));
        if self.options.reduction == Reduction::Mean { weights.sum() } else { 1.0 }
    }

    /// The definition, in f64: a row's loss is a weighted sum of every class's surprise.
    pub fn expected(&self) -> Outputs {
        let (Options { label_smoothing, z_loss, softcap, reduction, .. }, classes) = (self.options, self.shape[2]);
        let (mut losses, mut gradient, divisor) = (Vec::new(), Vec::new(), self.divisor());
        for (row, (logits, &label)) in self.input.chunks(classes).zip(&self.targets).enumerate() {
            if !self.counts(label) {
                losses.push(0.0);
                gradient.extend(vec![0.0; classes]);
                continue;
            }
            let cap = |x: f64| softcap.map_or(x, |cap| cap * (x / cap).tanh());
            let x: Vec<_> = logits.iter().map(|&x| cap(rounded(self.dtype, x))).collect();
            let top = x.iter().copied().fold(f64::MIN, f64::max);
            let log_sum = x.iter().map(|x| (x - top).exp()).sum::<f64>().ln();
            let share = |class: usize| {
                self.weight(class)
                    * (label_smoothing / classes as f64 + f64::from(class as i64 == label) * (1.0 - label_smoothing))
            };
            let (z, z_weight) = (top + log_sum, z_loss * self.weight(label as usize));
            let surprises = (0..classes)
                .filter(|&class| share(class) != 0.0)
                .map(|class| share(class) * (top - x[class] + log_sum));
            losses.push(careful_sum(surprises) + z_weight * z * z);
            let mass = careful_sum((0..classes).map(share)) + 2.0 * z_weight * z;
            let upstream = self.upstream.as_ref().map_or(1.0, |upstream| upstream[row % upstream.len()]);
            gradient.extend(x.iter().enumerate().map(|(class, x)| {
                let slope = softcap.map_or(1.0, |cap| 1.0 - (x / cap).powi(2));
                (mass * (x - top - log_sum).exp() - share(class)) * slope * upstream / divisor
            }));
        }
        let total = losses.iter().sum::<f64>() / divisor;
        Outputs { loss: if reduction == Reduction::None { losses } else { vec![total] }, gradient }
    }

    /// The targets, the weights and the upstream gradient.
    pub fn labels(&self, rig: &Rig) -> (Buffer, Option<Buffer>, Option<Buffer>) {
        let floats =
            |values: &Option<Vec<f64>>| Some(Buffer::floats(rig.cudarc.as_ref(), self.dtype.math(), values.as_ref()?));
        (
            Buffer::integers(rig.cudarc.as_ref(), self.shape[2] % 2 == 1, &self.targets),
            floats(&self.weights),
            floats(&self.upstream),
        )
    }

    pub fn batch<'a>(&self, input: View<'a>, targets: &'a Buffer, weights: &'a Option<Buffer>) -> Batch<'a> {
        let targets = targets.view(0).shaped([self.shape[0], self.shape[1]]);
        Batch { input, targets, weights: weights.as_ref().map(|weights| weights.view(0)) }
    }

    /// Runs it fused, and leaves faults for the stream's check. The loss alone and a graph must give the same bits.
    pub fn run(&self, rig: &Rig) -> Result<Outputs> {
        let (gpu, shape, [of_input, of_gradient]) = (rig.cudarc.as_ref(), self.shape, self.orders);
        let ignored = self.targets.iter().flat_map(|&label| std::iter::repeat_n(!self.counts(label), shape[2]));
        let values = self.input.iter().zip(ignored).map(|(&x, is_ignored)| if is_ignored { f64::NAN } else { x });
        let (input, (targets, weights, upstream)) =
            (Buffer::floats(gpu, self.dtype, &of_input.spread(shape, values, f64::NAN)), self.labels(rig));
        let ((first, strides, _), (gradient_first, gradient_strides, _)) =
            (of_input.place(shape), of_gradient.place(shape));
        let batch = self.batch(input.view(first).strided(shape, strides), &targets, &weights);
        let plan = Plan::new(Problem::of(&batch, self.options)?, rig.stream.device(), rig.preference)?;
        let count = if self.options.reduction == Reduction::None { self.targets.len() } else { 1 };
        let [mut loss, mut alone] = [(); 2].map(|()| Buffer::floats(gpu, self.dtype.math(), &vec![80.0; count]));
        let mut gradient = Buffer::floats(gpu, self.dtype, &of_gradient.unwritten(shape));
        let mut workspace = Buffer::workspace(gpu, plan.workspace_size());

        plan.forward(&batch, alone.view_mut(0), workspace.view_mut(1), &rig.stream)?;
        let (upstream, output) = (
            upstream.as_ref().map(|it| it.view(0)),
            gradient.view_mut(gradient_first).strided(shape, gradient_strides),
        );
        let fused =
            || plan.fused(&batch, upstream, loss.view_mut(0), output, workspace.view_mut(1), &rig.stream).unwrap();
        if gpu.is_some() && shape[1] % 2 == 1 {
            capture(rig, fused).launch().unwrap()
        } else {
            fused()
        }
        let bits = |loss: &Buffer| loss.values().into_iter().map(f64::to_bits).collect::<Vec<_>>();
        // Alone, a row may be read as vectors where its gradient's alignment forbids that.
        assert!(of_input.place(shape) != of_gradient.place(shape) || bits(&loss) == bits(&alone), "{self:?}");
        Ok(Outputs { loss: loss.values(), gradient: of_gradient.written(shape, gradient.values()) })
    }

    /// The unit of the gradient's error: its greatest upstream gradient and weight, over the divisor.
    pub fn gradient_unit(&self) -> f64 {
        let greatest = |values: &Option<Vec<f64>>| {
            values.as_ref().map_or(1.0, |it| it.iter().fold(0.0, |top: f64, x| top.max(x.abs())))
        };
        greatest(&self.upstream) * greatest(&self.weights) / self.divisor().max(f64::MIN_POSITIVE)
    }
}

/// Runs a case, and holds it to the accuracy that docs/cross-entropy.md states.
#[track_caller]
pub fn assert_matches(rig: &Rig, case: &Case) -> Outputs {
    let (found, expected) = (case.run(rig).unwrap_or_else(|error| panic!("{error}: {case:?}")), case.expected());
    rig.stream.check().unwrap();
    let (error, (rounding, least)) = (if case.dtype == DType::F64 { 1e-14 } else { 2e-6 }, rounding_error(case.dtype));
    let agree = |found: f64, expected: f64, bound| {
        found == expected
            || (found.is_nan() && expected.is_nan())
            || (expected.is_finite() && (found - expected).abs() <= bound)
    };
    assert_eq!(found.loss.len(), expected.loss.len());
    for (&found, &expected) in found.loss.iter().zip(&expected.loss) {
        assert!(agree(found, expected, error * expected.max(1.0)), "loss {found}, expected {expected}: {case:?}");
    }
    let unit = case.gradient_unit();
    for (at, (&found, &expected)) in found.gradient.iter().zip(&expected.gradient).enumerate() {
        let bound = if case.counts(case.targets[at / case.shape[2]]) {
            error * unit + rounding * expected.abs() + least
        } else {
            0.0
        };
        assert!(agree(found, expected, bound), "gradient {found} at {at}, expected {expected}: {case:?}");
    }
    found
}

/// A plain sum of hundreds of equal terms is further off than the bound for f64.
fn careful_sum(terms: impl Iterator<Item = f64>) -> f64 {
    let (sum, lost) = terms.fold((0.0f64, 0.0), |(sum, lost), term| {
        let (large, small) = if sum.abs() > term.abs() { (sum, term) } else { (term, sum) };
        (sum + term, lost + (large - (sum + term) + small))
    });
    if sum.is_finite() { sum + lost } else { sum }
}
