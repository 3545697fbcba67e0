//! losshead's losses and FP8 matmul as candle operations, on CPU tensors and, with the `cuda` feature, CUDA ones.
//!
//! ```
//! use candle_core::{DType, Device, Tensor, Var};
//!
//! let cpu = Device::Cpu;
//! let logits = Var::zeros((3, 1, 4), DType::F32, &cpu)?; // frames, batch, classes
//! let (targets, frames, labels) = (Tensor::new(&[1u32, 2], &cpu)?, Tensor::new(&[3u32], &cpu)?, Tensor::new(&[2u32], &cpu)?);
//! let loss = losshead_candle::ctc_loss(&logits, &targets, &frames, &labels, Default::default())?;
//! let gradients = loss.backward()?;
//! assert_eq!(gradients.get(&logits).unwrap().dims(), [3, 1, 4]);
//! # Ok::<(), candle_core::Error>(())
//! ```

mod criterion;
mod losses;
mod node;
mod products;
mod streams;
mod tensors;

pub use criterion::Linear;
pub use losses::{cross_entropy, ctc_loss, linear_cross_entropy, linear_ctc_loss, multilabel_margin_loss};
pub use losshead::cross_entropy::Options as CrossEntropyOptions;
pub use losshead::ctc::{InputKind, Options as CtcOptions};
pub use losshead::matmul::{Activation, Scaling};
pub use losshead::{Precision, Preference, Reduction};
pub use products::{Matmul, quantize};
pub use streams::check;
