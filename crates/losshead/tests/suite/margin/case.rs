//! A margin problem with its data, what it should give, and how it is run.

use super::{Buffer, Order, Outputs, Rig, rounded, rounding_error};
use losshead::multilabel_margin::{Batch, Plan, Problem};
use losshead::{DType, Reduction, Result, ViewMut};
use rand::prelude::*;
use rand_distr::StandardNormal;

#[derive(Clone)]
pub struct Case {
    pub dtype: DType,
    pub classes: usize,
    /// Row-major, and rounded to `dtype` before use.
    pub input: Vec<f64>,
    /// Each row's entries, which -1 fills out to the width.
    pub targets: Vec<Vec<i64>>,
    pub width: usize,
    pub reduction: Reduction,
    pub upstream: Option<Vec<f64>>,
    /// Of the input, the gradient and the targets, as `[rows, 1, columns]`.
    pub orders: [Order; 3],
    pub narrow_targets: bool,
}

impl std::fmt::Debug for Case {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Self { dtype, classes, width, reduction, orders, .. } = self;
        let labels: Vec<_> = self.targets.iter().take(8).map(Vec::len).collect();
        write!(f, "{dtype} {} x {classes}, labels {labels:?} of {width}, {reduction:?}, {orders:?}", self.targets.len())
    }
}

impl Case {
    /// Every row has these scores. No reduction.
    pub fn new(scores: &[f64], targets: &[&[i64]]) -> Self {
        Self {
            dtype: DType::F32,
            classes: scores.len(),
            input: scores.repeat(targets.len()),
            targets: targets.iter().map(|target| target.to_vec()).collect(),
            width: targets.iter().map(|target| target.len()).max().unwrap_or(0),
            reduction: Reduction::None,
            upstream: None,
            orders: Default::default(),
            narrow_targets: false,
        }
    }

    /// Normal scores. The first row has `labels` labels and the others up to as many. In every
    /// third row they may repeat.
    pub fn random(seed: u64, [rows, classes]: [usize; 2], labels: usize) -> Self {
        let mut rng = SmallRng::seed_from_u64(seed);
        let input = (0..rows * classes).map(|_| rng.sample(StandardNormal)).collect();
        let mut target = |row: usize| -> Vec<_> {
            let count = if row == 0 { labels } else { rng.random_range(0..=labels) };
            if row % 3 == 2 || count > classes {
                return (0..count).map(|_| rng.random_range(0..classes as i64)).collect();
            }
            rand::seq::index::sample(&mut rng, classes, count).into_iter().map(|class| class as i64).collect()
        };
        Self { classes, input, targets: (0..rows).map(&mut target).collect(), width: labels, ..Self::new(&[], &[]) }
    }

    pub fn with_dtype(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    fn shape(&self, columns: usize) -> [usize; 3] {
        [self.targets.len(), 1, columns]
    }

    /// The definition, pair by pair in f64. Only the hinge is decided as PyTorch does, in the type for arithmetic.
    pub fn expected(&self) -> Outputs {
        let (rows, classes) = (self.targets.len(), self.classes as f64);
        let divisor = if self.reduction == Reduction::Mean { rows as f64 } else { 1.0 };
        let (mut losses, mut gradient) = (Vec::new(), Vec::new());
        for (row, (scores, target)) in self.input.chunks(self.classes).zip(&self.targets).enumerate() {
            let x: Vec<_> = scores.iter().map(|&score| rounded(self.dtype, score)).collect();
            let labels = || target.iter().take_while(|&&label| label != -1).map(|&label| label as usize);
            let (mut is_label, mut terms, mut loss) = (vec![false; x.len()], vec![0.0; x.len()], 0.0);
            labels().for_each(|label| is_label[label] = true);
            let others: Vec<_> = (0..x.len()).filter(|&class| !is_label[class]).collect();
            for label in labels() {
                let margin = rounded(self.dtype.math(), 1.0 - x[label]);
                let mut of_label = 0.0;
                for &class in others.iter().filter(|&&class| margin + x[class] > 0.0) {
                    of_label += x[class] - x[label] + 1.0;
                    terms[class] += 1.0;
                    terms[label] -= 1.0;
                }
                loss += of_label;
            }
            let upstream = self.upstream.as_ref().map_or(1.0, |upstream| upstream[row % upstream.len()]);
            gradient.extend(terms.iter().map(|terms| terms * upstream / (classes * divisor)));
            losses.push(loss / classes);
        }
        let total = losses.iter().fold(0.0, |sum, loss| sum + loss / divisor);
        Outputs { loss: if self.reduction == Reduction::None { losses } else { vec![total] }, gradient }
    }

    pub fn load(&self, rig: &Rig) -> Result<Loaded> {
        let (gpu, [input, gradient, targets], shape) = (rig.cudarc.as_ref(), self.orders, self.shape(self.classes));
        let filled =
            self.targets.iter().flat_map(|row| row.iter().copied().chain(std::iter::repeat(-1)).take(self.width));
        let mut stored = vec![i64::from(i32::MAX); targets.place(self.shape(self.width)).2];
        targets.offsets(self.shape(self.width)).zip(filled).for_each(|(at, entry)| stored[at] = entry);
        let inputs = Inputs {
            case: self.clone(),
            input: Buffer::floats(gpu, self.dtype, &input.spread(shape, self.input.iter().copied(), f64::NAN)),
            targets: Buffer::integers(gpu, self.narrow_targets, &stored),
        };
        let plan = Plan::new(Problem::of(&inputs.batch(), self.reduction)?, rig.stream.device(), rig.preference)?;
        let losses = if self.reduction == Reduction::None { shape[0] } else { 1 };
        Ok(Loaded {
            inputs,
            upstream: self.upstream.as_ref().map(|upstream| Buffer::floats(gpu, self.dtype.math(), upstream)),
            loss: Buffer::floats(gpu, self.dtype.math(), &vec![f64::NAN; losses]),
            gradient: Buffer::floats(gpu, self.dtype, &gradient.unwritten(shape)),
            workspace: Buffer::workspace(gpu, plan.workspace_size()),
            plan,
        })
    }

    pub fn run(&self, rig: &Rig) -> Result<Outputs> {
        let mut loaded = self.load(rig)?;
        loaded.fused(rig)?;
        rig.stream.check().map(|()| loaded.outputs())
    }
}

pub struct Inputs {
    case: Case,
    input: Buffer,
    pub targets: Buffer,
}

impl Inputs {
    /// The first element, the shape and the strides of one of the three tensors.
    fn place(&self, tensor: usize, columns: usize) -> (usize, [usize; 2], [usize; 2]) {
        let (first, strides, _) = self.case.orders[tensor].place(self.case.shape(columns));
        (first, [self.case.targets.len(), columns], [strides[0], strides[2]])
    }

    pub fn batch(&self) -> Batch<'_> {
        let [input, targets] =
            [(&self.input, self.place(0, self.case.classes)), (&self.targets, self.place(2, self.case.width))]
                .map(|(buffer, (first, shape, strides))| buffer.view(first).strided(shape, strides));
        Batch { input, targets }
    }

    pub fn as_gradient<'a>(&self, buffer: &'a mut Buffer) -> ViewMut<'a> {
        let (first, shape, strides) = self.place(1, self.case.classes);
        buffer.view_mut(first).strided(shape, strides)
    }
}

pub struct Loaded {
    pub plan: Plan,
    pub inputs: Inputs,
    upstream: Option<Buffer>,
    pub loss: Buffer,
    pub gradient: Buffer,
    pub workspace: Buffer,
}

impl Loaded {
    pub fn fused(&mut self, rig: &Rig) -> Result {
        let Self { plan, inputs, upstream, loss, gradient, workspace } = self;
        let (upstream, gradient) = (upstream.as_ref().map(|upstream| upstream.view(0)), inputs.as_gradient(gradient));
        plan.fused(&inputs.batch(), upstream, loss.view_mut(0), gradient, workspace.view_mut(1), &rig.stream)
    }

    pub fn outputs(&self) -> Outputs {
        let case = &self.inputs.case;
        Outputs {
            loss: self.loss.values(),
            gradient: case.orders[1].written(case.shape(case.classes), self.gradient.values()),
        }
    }
}

/// Runs a case, and holds it to the accuracy that docs/multilabel-margin.md states.
#[track_caller]
pub fn assert_matches(rig: &Rig, case: &Case) -> Outputs {
    let (found, expected) = (case.run(rig).unwrap_or_else(|error| panic!("{error}: {case:?}")), case.expected());
    let (of_loss, epsilon) = if case.dtype == DType::F64 { (1e-12, f64::EPSILON) } else { (1e-5, f32::EPSILON.into()) };
    let (rounding, least) = rounding_error(case.dtype);
    let agree = |found: f64, expected: f64, bound| {
        found == expected || (expected.is_finite() && (found - expected).abs() <= bound)
    };
    assert_eq!(found.loss.len(), expected.loss.len());
    for (&found, &expected) in found.loss.iter().zip(&expected.loss) {
        assert!(agree(found, expected, of_loss * expected), "loss {found}, expected {expected}: {case:?}");
    }
    for (at, (&found, &expected)) in found.gradient.iter().zip(&expected.gradient).enumerate() {
        let bound = (2.0 * epsilon + rounding) * expected.abs() + least;
        assert!(agree(found, expected, bound), "gradient {found} at {at}, expected {expected}: {case:?}");
    }
    found
}
