//! Forced alignment: the likeliest path through CTC's lattice, which says when each label is spoken.
//!
//! The inputs are those of a [`ctc::Batch`](crate::ctc::Batch).
//!
//! | Output | Shape | Type | Holds |
//! |---|---|---|---|
//! | `path` | `[batch, frames]` | i32 or i64 | Each frame's label, or the blank. Padding is blank. |
//! | `scores` | `[batch, frames]` | f64 for f64, else f32 | The log-probability, or score, of that. Padding is zero. |
//!
//! ```
//! use losshead::align::{Options, align, token_spans};
//! use losshead::{Stream, View, ctc};
//!
//! let batch = ctc::Batch {
//!     input: View::from(&[9.0f32, 0.0, 0.0, 9.0, 0.0, 9.0]).shaped([3, 1, 2]),
//!     targets: View::from(&[1]),
//!     input_lengths: View::from(&[3]),
//!     target_lengths: View::from(&[1]),
//! };
//! let (mut path, mut scores) = ([0i64; 3], [0.0f32; 3]);
//! align(&batch, Options::default(), (&mut path).into(), (&mut scores).into(), Default::default(), &Stream::cpu())?;
//! assert_eq!(path, [0, 1, 1]);
//! assert_eq!(token_spans(&path, &scores, 0)?[0].frames, 1..3);
//! # Ok::<(), losshead::Error>(())
//! ```

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
#[cfg(feature = "cuda")]
mod kernels;
mod plan;
mod problem;
mod spans;

pub use plan::Plan;
pub use problem::{Options, Problem};
pub use spans::{TokenSpan, WordSpan, token_spans, word_spans};

use super::Batch;
use crate::{Preference, Result, Stream, ViewMut};

/// Fills `path` and `scores`, with a plan and a workspace of its own.
pub fn align(
    batch: &Batch,
    options: Options,
    path: ViewMut,
    scores: ViewMut,
    preference: Preference,
    stream: &Stream,
) -> Result {
    let plan = Plan::new(Problem::of(batch, options)?, stream.device(), preference)?;
    stream.with_workspace(plan.workspace_size(), |workspace| plan.run(batch, path, scores, workspace, stream))
}
