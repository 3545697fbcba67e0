//! Multilabel margin loss.
//!
//! A row's loss is the sum of `max(0, 1 - x[y] + x[i])`, over its labels `y` and the classes `i`
//! that are not among them, divided by the number of classes.
//!
//! | Argument | Shape | Type |
//! |---|---|---|
//! | `input`, `gradient` | `[rows, classes]` or `[classes]`, any strides | f16, bf16, f32 or f64 |
//! | `targets` | `[rows, width]` or `[width]`; -1 ends a row's labels | i32 or i64, beside the input |
//! | `loss` | `[rows]` without a reduction, else one element | f64 for f64, else f32 |
//! | `upstream` | as `loss`, or one element | as `loss` |
//!
//! ```
//! use losshead::multilabel_margin::{Batch, loss_and_gradient};
//! use losshead::{Reduction, Stream, View};
//!
//! let batch = Batch { input: View::from(&[0.5f32, 0.0, 0.25, 1.0]), targets: View::from(&[1, 3, -1]) };
//! let (mut loss, mut gradient) = ([0.0f32], [0.0f32; 4]);
//! loss_and_gradient(&batch, Reduction::Mean, (&mut loss).into(), (&mut gradient).into(), &Stream::cpu())?;
//! assert_eq!((loss, gradient), ([0.875], [0.5, -0.5, 0.5, -0.5]));
//! # Ok::<(), losshead::Error>(())
//! ```

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
#[cfg(feature = "cuda")]
mod kernels;

use crate::loss::Definition;
use crate::plan::check_limit;
use crate::tensor::{Tensor, Wanted};
use crate::{DType, Error, Loss, LossPlan, Operation, Reduction, Result, Stream, View, ViewMut};

/// The most rows in a problem.
pub const MAX_ROWS: usize = 1 << 30;
/// The most classes, and the widest targets.
pub const MAX_CLASSES: usize = 1 << 26;

/// A multilabel margin [`Problem`] made ready for one device.
pub type Plan = LossPlan<Problem>;
type Run = crate::loss::Run<Problem>;

/// The tensors that a run reads. The [module's table](self) has their shapes.
#[derive(Clone, Copy, Debug)]
pub struct Batch<'a> {
    /// The model's scores.
    pub input: View<'a>,
    /// Each row's labels, up to the first -1. A label that is repeated counts each time.
    pub targets: View<'a>,
}

/// Sizes and options: all that planning needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Problem {
    /// The type of the input and its gradient.
    pub dtype: DType,
    /// Samples.
    pub rows: usize,
    /// Scores in each row.
    pub classes: usize,
    /// Entries in each row of the targets. It need not be `classes`.
    pub width: usize,
    /// [`Reduction::Mean`] divides by the number of rows, with or without labels.
    pub reduction: Reduction,
}

impl Problem {
    /// The problem that fits these tensors.
    pub fn of(batch: &Batch, reduction: Reduction) -> Result<Self> {
        let rows_of = |name, view: View, expected| match *view.shape() {
            [length] => Ok((1, length)),
            [rows, length] => Ok((rows, length)),
            _ => Err(Error::invalid(name, format_args!("shape {:?}", view.shape()), expected)),
        };
        let (rows, classes) = rows_of("input", batch.input, "[rows, classes] or [classes]")?;
        let (_, width) = rows_of("targets", batch.targets, "[rows, width] or [width]")?;
        Ok(Self { dtype: batch.input.dtype(), rows, classes, width, reduction })
    }
}

impl Loss for Problem {
    type Batch<'a> = Batch<'a>;
}

impl Definition for Problem {
    const OPERATION: Operation = Operation::MultilabelMargin;
    type Labels = Tensor;
    type Cpu = cpu::CpuPlan;
    #[cfg(feature = "cuda")]
    type Cuda = cuda::CudaPlan;

    fn check(&self) -> Result {
        self.dtype.check("input", DType::FLOATS)?;
        if self.classes == 0 {
            return Err(Error::invalid("classes", 0, "at least 1"));
        }
        check_limit("rows", self.rows, MAX_ROWS)?;
        check_limit("classes", self.classes, MAX_CLASSES)?;
        check_limit("width", self.width, MAX_CLASSES)
    }

    fn dtype(&self) -> DType {
        self.dtype
    }

    fn input_shape(&self) -> impl AsRef<[usize]> {
        [self.rows, self.classes]
    }

    fn samples(&self) -> usize {
        self.rows
    }

    fn reduction(&self) -> Reduction {
        self.reduction
    }

    fn input<'a>(batch: &Self::Batch<'a>) -> View<'a> {
        batch.input
    }

    /// Each engine checks the labels as it counts them.
    fn with_labels(&self, batch: &Batch, stream: &Stream, run: impl FnOnce(Tensor) -> Result) -> Result {
        let targets = batch.targets.bind(Wanted::new("targets", DType::INTEGERS, &[self.rows, self.width]), stream)?;
        run(targets.tensor)
    }
}

/// Computes the loss, with a plan and a workspace of its own.
pub fn loss(batch: &Batch, reduction: Reduction, loss: ViewMut, stream: &Stream) -> Result {
    Plan::easily(Problem::of(batch, reduction)?, batch, loss, None, stream)
}

/// Computes the loss and the gradient of its sum, with a plan and a workspace of its own.
pub fn loss_and_gradient(
    batch: &Batch,
    reduction: Reduction,
    loss: ViewMut,
    gradient: ViewMut,
    stream: &Stream,
) -> Result {
    Plan::easily(Problem::of(batch, reduction)?, batch, loss, Some(gradient), stream)
}
