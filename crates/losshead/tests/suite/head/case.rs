//! A head with its data, what it should give, and how it is run.

use super::{Buffer, Order, Rig, capture, ctc, entropy, rounding_error};
use losshead::head::{Layer, Plan, Problem, Request};
use losshead::{DType, Reduction, Result, View, ViewMut, cross_entropy};
use rand::prelude::*;

/// The loss, whose input the logits replace.
#[derive(Clone, Debug)]
pub enum Inner {
    Entropy(entropy::Case),
    Ctc(ctc::Case),
}

#[derive(Clone)]
pub struct Case {
    pub inner: Inner,
    pub hidden: usize,
    /// The features, the weight and the bias, row-major. Their logits are exact in every type.
    pub tensors: [Vec<f64>; 3],
    pub has_bias: bool,
    /// Which of the three get a gradient.
    pub wants: [bool; 3],
    /// Gradients have the type for arithmetic.
    pub is_wide: bool,
    /// Of the features and of the weight, and of their gradients.
    pub orders: [Order; 2],
    pub is_captured: bool,
}

impl std::fmt::Debug for Case {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Self { inner, hidden, has_bias, wants, is_wide, orders, is_captured, .. } = self;
        write!(
            f,
            "{inner:?}, hidden {hidden}, bias {has_bias}, {wants:?}, wide {is_wide}, {orders:?}, captured {is_captured}"
        )
    }
}

#[derive(Debug, PartialEq)]
pub struct Found {
    pub loss: Vec<f64>,
    pub gradients: [Vec<f64>; 3],
    pub workspace_size: usize,
}

impl Inner {
    fn dtype_and_shape(&self) -> (DType, [usize; 3]) {
        match self {
            Self::Entropy(case) => (case.dtype, case.shape),
            Self::Ctc(case) => (case.dtype, case.shape),
        }
    }

    fn keeps(&self, row: usize) -> bool {
        match self {
            Self::Entropy(case) => case.targets[row] != case.options.ignore_index,
            Self::Ctc(case) => ((row / case.shape[1]) as i64) < case.input_lengths[row % case.shape[1]],
        }
    }
}

impl Case {
    /// Features are halves and the layer is in quarters, so a logit is a whole number of eighths.
    pub fn random(seed: u64, inner: Inner, hidden: usize) -> Self {
        let ((_, [first, second, classes]), mut rng) = (inner.dtype_and_shape(), SmallRng::seed_from_u64(seed));
        let mut values =
            |count: usize, step: f64| (0..count).map(|_| f64::from(rng.random_range(-2..=2)) * step).collect();
        let tensors = [values(first * second * hidden, 0.5), values(classes * hidden, 0.25), values(classes, 0.25)];
        Self {
            inner,
            hidden,
            tensors,
            has_bias: true,
            wants: [true; 3],
            is_wide: false,
            orders: Default::default(),
            is_captured: false,
        }
    }

    fn shapes(&self) -> [[usize; 3]; 3] {
        let (_, [first, second, classes]) = self.inner.dtype_and_shape();
        [[first, second, self.hidden], [classes, 1, self.hidden], [1, 1, classes]]
    }

    /// The loss, the logits' gradient, and the error that an entry of that may have before it is rounded.
    fn of_logits(&self) -> (Vec<f64>, Vec<f64>, f64) {
        let ((dtype, [first, second, classes]), [features, weight, bias], hidden) =
            (self.inner.dtype_and_shape(), &self.tensors, self.hidden);
        let logit = |at: usize| {
            let (row, class) = (at / classes, at % classes);
            let terms = (0..hidden).map(|k| features[row * hidden + k] * weight[class * hidden + k]);
            terms.sum::<f64>() + if self.has_bias { bias[class] } else { 0.0 }
        };
        let input = (0..first * second * classes).map(logit).collect();
        let (outputs, unit) = match self.inner.clone() {
            Inner::Entropy(case) => (entropy::Case { input, ..case.clone() }.expected(), 2e-6 * case.gradient_unit()),
            Inner::Ctc(case) => {
                let upstream = case.upstream.iter().flatten().fold(1.0, |top: f64, it| top.max(it.abs()));
                (ctc::Case { input, ..case }.expected(), 1e-5 * upstream)
            }
        };
        (outputs.loss, outputs.gradient, if dtype == DType::F64 { 1e-6 * unit } else { unit })
    }

    pub fn run(&self, rig: &Rig) -> Result<Found> {
        let (gpu, (dtype, [_, second, _]), shapes) = (rig.cudarc.as_ref(), self.inner.dtype_and_shape(), self.shapes());
        let orders = [self.orders[0], self.orders[1], Order::TimeMajor];
        let places: [_; 3] = std::array::from_fn(|index| orders[index].place(shapes[index]));
        let stored: [_; 3] = std::array::from_fn(|index| {
            let is_read = |at| index > 0 || self.inner.keeps(at / self.hidden);
            let values = self.tensors[index].iter().enumerate().map(|(at, &x)| if is_read(at) { x } else { f64::NAN });
            Buffer::floats(gpu, dtype, &orders[index].spread(shapes[index], values, f64::NAN))
        });
        let of_gradients = if self.is_wide { dtype.math() } else { dtype };
        let mut gradients: [_; 3] =
            std::array::from_fn(|index| Buffer::floats(gpu, of_gradients, &orders[index].unwritten(shapes[index])));

        let (matrix, matrix_strides) = ([shapes[1][0], self.hidden], [places[1].1[0], places[1].1[2]]);
        let input: View = stored[0].view(places[0].0).strided(shapes[0], places[0].1);
        let layer = Layer {
            weight: stored[1].view(places[1].0).strided(matrix, matrix_strides),
            bias: self.has_bias.then(|| stored[2].view(0)),
        };
        let (reduction, samples, upstream) = match &self.inner {
            Inner::Entropy(case) => (case.options.reduction, case.targets.len(), &case.upstream),
            Inner::Ctc(case) => (case.options.reduction, second, &case.upstream),
        };
        let mut loss =
            Buffer::floats(gpu, dtype.math(), &vec![80.0; if reduction == Reduction::None { samples } else { 1 }]);
        let upstream = upstream.as_ref().map(|values| Buffer::floats(gpu, dtype.math(), values));
        let [of_input, of_weight, of_bias] = &mut gradients;
        let wanted = |index: usize, view| self.wants[index].then_some::<ViewMut>(view);
        let mut request = Request {
            loss: Some(loss.view_mut(0)),
            upstream: upstream.as_ref().map(|it| it.view(0)),
            input_gradient: wanted(0, of_input.view_mut(places[0].0).strided(shapes[0], places[0].1)),
            weight_gradient: wanted(1, of_weight.view_mut(places[1].0).strided(matrix, matrix_strides)),
            bias_gradient: wanted(2, of_bias.view_mut(0)),
        };

        macro_rules! run {
            ($batch:expr, $problem:expr) => {{
                let plan = Plan::new(
                    Problem::of($problem?, layer, &mut request, &rig.stream)?,
                    rig.stream.device(),
                    rig.preference,
                )?;
                let mut workspace = Buffer::workspace(gpu, plan.workspace_size());
                let run = || plan.run(&$batch, layer, request, workspace.view_mut(1), &rig.stream);
                if self.is_captured && gpu.is_some() {
                    capture(rig, || run().unwrap()).launch().unwrap()
                } else {
                    run()?
                }
                rig.stream.check()?;
                plan.workspace_size()
            }};
        }
        let workspace_size = match &self.inner {
            Inner::Entropy(case) => {
                let (targets, weights, _) = case.labels(rig);
                let batch = case.batch(input, &targets, &weights);
                run!(batch, cross_entropy::Problem::of(&batch, case.options))
            }
            Inner::Ctc(case) => {
                let lengths: Vec<_> = case.targets.iter().map(|target| target.len() as i64).collect();
                let place = gpu.filter(|_| self.is_captured || !case.storage.on_host[0]);
                let integers = [&case.targets.concat(), &case.input_lengths, &lengths]
                    .map(|it| Buffer::integers(place, false, it));
                let [targets, input_lengths, target_lengths] = integers.each_ref().map(|it| it.view(0));
                let batch = losshead::ctc::Batch { input, targets, input_lengths, target_lengths };
                run!(batch, losshead::ctc::Problem::of(&batch, case.options))
            }
        };
        let gradients = std::array::from_fn(|index| orders[index].written(shapes[index], gradients[index].values()));
        Ok(Found { loss: loss.values(), gradients, workspace_size })
    }
}

/// Runs a case, and holds it to the accuracy that docs/heads.md states.
#[track_caller]
pub fn assert_matches(rig: &Rig, case: &Case) -> Found {
    let (found, (loss, of_logits, error)) =
        (case.run(rig).unwrap_or_else(|error| panic!("{error}: {case:?}")), case.of_logits());
    let ((dtype, [first, second, classes]), hidden) = (case.inner.dtype_and_shape(), case.hidden);
    assert_eq!(found.loss.len(), loss.len());
    for (&found, &expected) in found.loss.iter().zip(&loss) {
        let bound = if dtype == DType::F64 { 1e-11 } else { 1e-5 } * expected.abs().max(1.0);
        let agrees = found == expected
            || (found.is_nan() && expected.is_nan())
            || (expected.is_finite() && (found - expected).abs() <= bound);
        assert!(agrees, "loss {found}, expected {expected}: {case:?}");
    }

    // Each gradient's entries, with the error that its terms may bring.
    let mut sums = case.shapes().map(|shape| vec![(0.0, 0.0); shape.iter().product()]);
    let (rounding, _) = rounding_error(dtype);
    for (row, class) in
        (0..first * second).filter(|&row| case.inner.keeps(row)).flat_map(|row| (0..classes).map(move |it| (row, it)))
    {
        let entry = of_logits[row * classes + class];
        let mut add = |tensor: usize, at: usize, factor: f64| {
            let sum = &mut sums[tensor][at];
            *sum = (sum.0 + entry * factor, sum.1 + (error + rounding * entry.abs()) * factor.abs());
        };
        add(2, class, 1.0);
        for k in 0..hidden {
            add(0, row * hidden + k, case.tensors[1][class * hidden + k]);
            add(1, class * hidden + k, case.tensors[0][row * hidden + k]);
        }
    }
    let (rounding, least) = rounding_error(if case.is_wide { dtype.math() } else { dtype });
    for (tensor, (found, sums)) in found.gradients.iter().zip(sums).enumerate() {
        for (at, (&found, (expected, error))) in found.iter().zip(sums).enumerate() {
            let is_near = (found - expected).abs() <= error + rounding * (expected.abs() + error) + least;
            assert!(
                if case.wants[tensor] { is_near } else { found.is_nan() },
                "gradient {tensor} is {found} at {at}, expected {expected}: {case:?}"
            );
        }
    }
    found
}
