//! The last step of a neural network, forward and backward, on NVIDIA GPUs and the CPU.
//!
//! Every operation has the same shape. A *problem* states sizes and options. Planning it for a
//! [`Device`] gives an immutable *plan*, which runs on borrowed [`View`]s, a workspace and a
//! [`Stream`]. An *easy call* does all of that at once:
//!
//! ```
//! use losshead::{Stream, View, ViewMut, ctc};
//!
//! let logits = [0.0f32; 3 * 4];
//! let batch = ctc::Batch {
//!     input: View::from(&logits).shaped([3, 1, 4]), // frames, batch, classes
//!     targets: View::from(&[1, 2]),
//!     input_lengths: View::from(&[3]),
//!     target_lengths: View::from(&[2]),
//! };
//! let mut loss = [0.0f32];
//! ctc::loss(&batch, ctc::Options::default(), ViewMut::from(&mut loss), &Stream::cpu())?;
//!
//! // Five of the 64 paths spell the target, and the mean divides by its two labels.
//! assert!((loss[0] - (64.0f32 / 5.0).ln() / 2.0).abs() < 1e-6);
//! # Ok::<(), losshead::Error>(())
//! ```
//!
//! # Features
//!
//! - `cuda` (default): the GPU back end. It needs no toolkit to build, and loads the driver,
//!   NVRTC, cuBLASLt and cuDNN at run time. It brings the autotuner too.
//! - `cudarc`: views and streams from cudarc's buffers and streams.

pub mod cpu;
pub mod cross_entropy;
pub mod ctc;
#[cfg(feature = "cuda")]
pub mod cuda;
mod device;
mod dtype;
mod error;
pub mod head;
mod loss;
pub mod matmul;
mod moves;
pub mod multilabel_margin;
mod plan;
pub mod quantize;
mod target;
mod tensor;
#[cfg(feature = "cuda")]
pub mod tune;
mod workspace;

#[doc(inline)]
pub use ctc::align;
pub use device::{Allocator, Device, Stream};
pub use dtype::{DType, Element};
pub use error::{Error, Fault, Result};
pub use float8::{F8E4M3, F8E5M2};
pub use half::{bf16, f16};
pub use loss::{Loss, LossPlan, Request};
pub use moves::scale_gradient;
pub use plan::{Backend, Operation, Precision, PrecisionGuarantee, Preference, Reduction, Sku};
pub use tensor::{View, ViewMut};
