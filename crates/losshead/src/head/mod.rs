//! A linear layer and a loss in one operation, whose logits never exist whole.
//!
//! The batch is the loss's own, but its input holds `hidden` features in place of the classes.
//!
//! | Argument | Shape | Type |
//! |---|---|---|
//! | `weight` | `[classes, hidden]`, any strides | the input's |
//! | `bias` | `[classes]` | the input's |
//! | each gradient | that of its tensor | the input's, or f32 beside f16 and bf16 |
//!
//! ```
//! use losshead::head::{Layer, Request, linear_cross_entropy};
//! use losshead::{Preference, Stream, View, ViewMut, cross_entropy};
//!
//! let batch = cross_entropy::Batch { input: View::from(&[1.0f32, 2.0]), targets: View::from(&[0]), weights: None };
//! let layer = Layer { weight: View::from(&[0.0f32; 4]).shaped([2, 2]), bias: None };
//! let mut gradient = [0.0f32; 4];
//! let request = Request { weight_gradient: Some(ViewMut::from(&mut gradient).shaped([2, 2])), ..Request::default() };
//! linear_cross_entropy(&batch, Default::default(), layer, request, Preference::default(), &Stream::cpu())?;
//! assert_eq!(gradient, [-0.5, -1.0, 0.5, 1.0]);
//! # Ok::<(), losshead::Error>(())
//! ```

mod chunks;
mod driver;
mod gain;
mod layout;
mod places;
mod plan;
mod problem;

pub use plan::Plan;
pub use problem::Problem;

use crate::loss::Definition;
use crate::moves::Keep;
use crate::tensor::Tensor;
use crate::{Operation, Preference, Result, Stream, View, ViewMut, cross_entropy, ctc};

/// The projection: `logits = input weight^T + bias`.
#[derive(Clone, Copy, Debug)]
pub struct Layer<'a> {
    /// `[classes, hidden]`.
    pub weight: View<'a>,
    /// `[classes]`.
    pub bias: Option<View<'a>>,
}

/// What a run computes. What is absent costs nothing.
#[derive(Debug, Default)]
pub struct Request<'a> {
    /// As the loss alone gives it.
    pub loss: Option<ViewMut<'a>>,
    /// What the gradients are multiplied by, as for the loss alone: one if absent.
    pub upstream: Option<View<'a>>,
    /// Of the input's shape.
    pub input_gradient: Option<ViewMut<'a>>,
    /// `[classes, hidden]`.
    pub weight_gradient: Option<ViewMut<'a>>,
    /// `[classes]`.
    pub bias_gradient: Option<ViewMut<'a>>,
}

/// CTC from `[frames, batch, hidden]` features, with a plan and a workspace of its own.
pub fn linear_ctc_loss(
    batch: &ctc::Batch,
    options: ctc::Options,
    layer: Layer,
    request: Request,
    preference: Preference,
    stream: &Stream,
) -> Result {
    Plan::once(ctc::Problem::of(batch, options)?, batch, layer, request, preference, stream)
}

/// Cross-entropy from `[rows, hidden]` features, with a plan and a workspace of its own.
pub fn linear_cross_entropy(
    batch: &cross_entropy::Batch,
    options: cross_entropy::Options,
    layer: Layer,
    request: Request,
    preference: Preference,
    stream: &Stream,
) -> Result {
    Plan::once(cross_entropy::Problem::of(batch, options)?, batch, layer, request, preference, stream)
}

/// The problem of a loss that has a head: [`ctc::Problem`] or [`cross_entropy::Problem`].
#[allow(private_bounds, reason = "only this crate defines losses")]
pub trait HeadLoss: Projected {}

impl<L: Projected> HeadLoss for L {}

/// What a loss adds to be a head's. Its input has three dimensions, and its engines take windows.
pub(crate) trait Projected: Definition {
    const HEAD: Operation;
    /// Whether its gradient may overwrite its input.
    const OVERWRITES: bool;
    const SAMPLES: Samples;

    fn with_classes(self, classes: usize) -> Self;
    fn keep(&self, labels: &Self::Labels) -> Keep;
    /// No entry of its gradient exceeds this, times the upstream gradient and the greatest class weight,
    /// over the engine's divisor.
    fn gradient_bound(&self) -> f64;

    fn class_weights(_labels: &Self::Labels) -> Option<Tensor> {
        None
    }

    fn check_head(&self) -> Result {
        Ok(())
    }
}

/// What one sample is. A chunk holds whole samples.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Samples {
    /// One row.
    Rows,
    /// The rows along the input's first dimension.
    Sequences,
}
