//! Cross-entropy from logits, for class indices.
//!
//! With `x` the logits after any soft cap, `z = log sum exp x`, class weights `w` and label `y`, a row costs
//!
//! ```text
//! (1 - smoothing) w[y] (z - x[y])  +  smoothing / classes * sum of w[c] (z - x[c])  +  z_loss w[y] z^2
//! ```
//!
//! | Argument | Shape | Type |
//! |---|---|---|
//! | `input`, `gradient` | `[rows, classes]`, `[outer, rows, classes]` or `[classes]`, any strides | f16, bf16, f32 or f64 |
//! | `targets` | the same without the classes | i32 or i64, beside the input |
//! | `weights` | `[classes]` | f64 for f64, else f32 |
//! | `loss` | `[outer * rows]` without a reduction, else one element | as `weights` |
//! | `upstream` | as `loss`, or one element | as `weights` |
//!
//! ```
//! use losshead::cross_entropy::{Batch, Options, loss_and_gradient};
//! use losshead::{Stream, View};
//!
//! let batch = Batch { input: View::from(&[0.0f32; 4]), targets: View::from(&[2]), weights: None };
//! let (mut loss, mut gradient) = ([0.0f32], [0.0f32; 4]);
//! loss_and_gradient(&batch, Options::default(), (&mut loss).into(), (&mut gradient).into(), &Stream::cpu())?;
//! assert_eq!((loss, gradient), ([4f32.ln()], [0.25, 0.25, -0.75, 0.25]));
//! # Ok::<(), losshead::Error>(())
//! ```

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
#[cfg(feature = "cuda")]
mod kernels;
mod problem;

pub use problem::{MAX_CLASSES, MAX_ROWS, Options, Problem};

use crate::{LossPlan, Result, Stream, View, ViewMut};

/// A cross-entropy [`Problem`] made ready for one device.
pub type Plan = LossPlan<Problem>;
type Run = crate::loss::Run<Problem>;

/// The tensors that a run reads. The [module's table](self) has their shapes.
#[derive(Clone, Copy, Debug)]
pub struct Batch<'a> {
    /// The logits.
    pub input: View<'a>,
    /// Each row's class, or the index that is ignored.
    pub targets: View<'a>,
    /// What each class counts for: one if absent.
    pub weights: Option<View<'a>>,
}

/// Computes the loss, with a plan and a workspace of its own.
pub fn loss(batch: &Batch, options: Options, loss: ViewMut, stream: &Stream) -> Result {
    Plan::easily(Problem::of(batch, options)?, batch, loss, None, stream)
}

/// Computes the loss and the gradient of its sum, with a plan and a workspace of its own.
pub fn loss_and_gradient(batch: &Batch, options: Options, loss: ViewMut, gradient: ViewMut, stream: &Stream) -> Result {
    Plan::easily(Problem::of(batch, options)?, batch, loss, Some(gradient), stream)
}
