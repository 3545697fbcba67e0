//! What a cross-entropy call computes.

use super::Batch;
use crate::head::{Projected, Samples};
use crate::loss::Definition;
use crate::moves::Keep;
use crate::plan::check_limit;
use crate::tensor::{Tensor, Wanted};
use crate::{DType, Error, Loss, Operation, Reduction, Result, Stream, View};

/// The most rows in a problem.
pub const MAX_ROWS: usize = 1 << 30;
/// The most classes.
pub const MAX_CLASSES: usize = 1 << 26;

/// The choices that are not sizes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Options {
    /// [`Reduction::Mean`] divides by the sum of the labels' weights. If every row is ignored, that gives a
    /// NaN loss and a zero gradient.
    pub reduction: Reduction,
    /// A row with this label costs nothing, whatever it holds. It is -100 at first.
    pub ignore_index: i64,
    /// The share of each label that is spread over all the classes, from 0 to 1.
    pub label_smoothing: f64,
    /// The weight of a penalty that keeps the sum of the exponentials near one.
    pub z_loss: f64,
    /// With `Some(cap)`, each logit `x` first becomes `cap * tanh(x / cap)`.
    pub softcap: Option<f64>,
}

impl Default for Options {
    fn default() -> Self {
        Self { reduction: Reduction::Mean, ignore_index: -100, label_smoothing: 0.0, z_loss: 0.0, softcap: None }
    }
}

impl Options {
    /// Whether a logit counts only through its exponential, unless it is the label's.
    pub(super) fn is_plain(&self) -> bool {
        self.label_smoothing == 0.0 && self.softcap.is_none()
    }
}

/// Sizes and options: all that planning needs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Problem {
    /// The type of the input and its gradient.
    pub dtype: DType,
    /// The input's two dimensions before the classes. The first is 1 if it has only one.
    pub rows: [usize; 2],
    /// Logits in each row.
    pub classes: usize,
    /// Everything else.
    pub options: Options,
}

impl Problem {
    /// The problem that fits these tensors.
    pub fn of(batch: &Batch, options: Options) -> Result<Self> {
        let (rows, classes) = match *batch.input.shape() {
            [classes] => ([1, 1], classes),
            [rows, classes] => ([1, rows], classes),
            [outer, rows, classes] => ([outer, rows], classes),
            _ => return Err(Error::invalid("input", "shape []", "[rows, classes]")),
        };
        Ok(Self { dtype: batch.input.dtype(), rows, classes, options })
    }
}

/// The batch's other tensors, bound. The weights are one row.
#[derive(Clone, Copy)]
pub struct Labels {
    pub targets: Tensor,
    pub weights: Option<Tensor>,
}

impl Loss for Problem {
    type Batch<'a> = Batch<'a>;
}

impl Definition for Problem {
    const OPERATION: Operation = Operation::CrossEntropy;
    type Labels = Labels;
    type Cpu = super::cpu::CpuPlan;
    #[cfg(feature = "cuda")]
    type Cuda = super::cuda::CudaPlan;

    fn check(&self) -> Result {
        self.dtype.check("input", DType::FLOATS)?;
        if self.classes == 0 {
            return Err(Error::invalid("classes", 0, "at least 1"));
        }
        check_limit("rows", self.rows[0].max(1).saturating_mul(self.rows[1].max(1)), MAX_ROWS)?;
        check_limit("classes", self.classes, MAX_CLASSES)?;
        let Options { label_smoothing, z_loss, softcap, .. } = self.options;
        let ranges = [
            ("label_smoothing", label_smoothing, 0.0, 1.0),
            ("z_loss", z_loss, 0.0, 1e6),
            ("softcap", softcap.unwrap_or(1.0), 1e-6, 1e6),
        ];
        match ranges.into_iter().find(|&(_, value, least, most)| !(least..=most).contains(&value)) {
            Some((name, value, least, most)) => Err(Error::invalid(name, value, format_args!("{least} to {most}"))),
            None => Ok(()),
        }
    }

    fn dtype(&self) -> DType {
        self.dtype
    }

    fn input_shape(&self) -> impl AsRef<[usize]> {
        [self.rows[0], self.rows[1], self.classes]
    }

    fn samples(&self) -> usize {
        self.rows[0] * self.rows[1]
    }

    fn reduction(&self) -> Reduction {
        self.options.reduction
    }

    fn input<'a>(batch: &Self::Batch<'a>) -> View<'a> {
        batch.input
    }

    /// Each engine checks the labels as it adds up their weights.
    fn with_labels(&self, batch: &Batch, stream: &Stream, run: impl FnOnce(Labels) -> Result) -> Result {
        let targets = batch.targets.bind(Wanted::new("targets", DType::INTEGERS, &self.rows), stream)?;
        let (math, shape) = ([self.dtype.math()], [self.classes]);
        let weights = batch.weights.map(|view| view.bind(Wanted::new("weights", &math, &shape), stream)).transpose()?;
        run(Labels {
            targets: targets.tensor,
            weights: weights.as_ref().map(|bound| bound.tensor.with_leading_axes(2)),
        })
    }
}

/// Its window's table has the number of each row that was kept.
impl Projected for Problem {
    const HEAD: Operation = Operation::LinearCrossEntropy;
    const OVERWRITES: bool = true;
    const SAMPLES: Samples = Samples::Rows;

    fn with_classes(self, classes: usize) -> Self {
        Self { classes, ..self }
    }

    fn keep(&self, labels: &Labels) -> Keep {
        Keep { tensor: labels.targets, ignored: Some(self.options.ignore_index) }
    }

    /// From f16 logits, z is under 2^16.
    fn gradient_bound(&self) -> f64 {
        1.0 + 2.0 * self.options.z_loss * 65536.0
    }

    fn class_weights(labels: &Labels) -> Option<Tensor> {
        labels.weights
    }
}
