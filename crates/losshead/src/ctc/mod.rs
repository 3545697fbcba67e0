//! Connectionist temporal classification (CTC) loss.
//!
//! | Argument | Shape | Type |
//! |---|---|---|
//! | `input`, `gradient` | `[frames, batch, classes]`, any strides | f16, bf16, f32 or f64 |
//! | `targets` | `[batch, width]` or `[total]` | i32 or i64, on the host or the device |
//! | `input_lengths`, `target_lengths` | `[batch]` | i32 or i64, on the host or the device |
//! | `loss` | `[batch]` without a reduction, else one element | f64 for f64, else f32 |
//! | `upstream` | as `loss`, or one element | as `loss` |
//!
//! [`loss`] and [`loss_and_gradient`] are the easy calls. A [`Plan`] lets the caller own the
//! workspace and pass an upstream gradient:
//!
//! ```
//! use losshead::{Device, Preference, Stream, View, ViewMut, ctc};
//!
//! let (logits, shape) = ([0.0f32; 3 * 4], [3, 1, 4]);
//! let batch = ctc::Batch {
//!     input: View::from(&logits).shaped(shape),
//!     targets: View::from(&[0i32; 0]),
//!     input_lengths: View::from(&[3]),
//!     target_lengths: View::from(&[0]),
//! };
//! let problem = ctc::Problem::of(&batch, ctc::Options::default())?;
//! let plan = ctc::Plan::new(problem, Device::Cpu, Preference::default())?;
//! let mut workspace = vec![0u8; plan.workspace_size()];
//! let mut gradient = [0.0f32; 3 * 4];
//! plan.backward(
//!     &batch,
//!     View::from(&[2.0f32]),
//!     ViewMut::from(&mut gradient).shaped(shape),
//!     ViewMut::from(&mut workspace),
//!     &Stream::cpu(),
//! )?;
//! assert_eq!(gradient[..4], [-1.5, 0.5, 0.5, 0.5]);
//! # Ok::<(), losshead::Error>(())
//! ```

#[doc(hidden)]
pub mod align;
#[cfg(feature = "cuda")]
mod backends;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
#[cfg(feature = "cuda")]
mod cudnn;
#[cfg(feature = "cuda")]
mod kernels;
mod labels;
#[cfg(feature = "cuda")]
mod lattice;
mod problem;
mod range;

pub use problem::{InputKind, MAX_BATCH, MAX_COUNT, MAX_F32_LOSS, MAX_FRAMES, Options, Problem, Targets};

use crate::{LossPlan, Result, Stream, View, ViewMut};

/// A CTC [`Problem`] made ready for one device. Its forward run stores no lattice.
pub type Plan = LossPlan<Problem>;
type Run = crate::loss::Run<Problem>;

/// The tensors that a run reads. The [module's table](self) has their shapes.
#[derive(Clone, Copy, Debug)]
pub struct Batch<'a> {
    /// The model's output.
    pub input: View<'a>,
    /// The labels, padded or concatenated.
    pub targets: View<'a>,
    /// The frames that each sample uses. The rest are never read.
    pub input_lengths: View<'a>,
    /// The labels that each sample has.
    pub target_lengths: View<'a>,
}

/// Computes the loss, with a plan and a workspace of its own.
pub fn loss(batch: &Batch, options: Options, loss: ViewMut, stream: &Stream) -> Result {
    Plan::easily(Problem::of(batch, options)?, batch, loss, None, stream)
}

/// Computes the loss and the gradient of its sum, with a plan and a workspace of its own.
pub fn loss_and_gradient(batch: &Batch, options: Options, loss: ViewMut, gradient: ViewMut, stream: &Stream) -> Result {
    Plan::easily(Problem::of(batch, options)?, batch, loss, Some(gradient), stream)
}
