//! The factor that keeps a head's gradients within f16's range.

mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;
#[cfg(feature = "cuda")]
mod kernel;

use crate::device::Queue;
use crate::tensor::Tensor;
use crate::{Result, Stream};

/// f16 keeps its digits only from 2^-14 up. So the logits' gradient is multiplied by the *gain*, the power of two
/// that brings its bound nearest below [`Gain::CEILING`], and the sums in f32 are divided by it.
#[derive(Clone, Copy)]
pub struct Gain {
    /// f32s, with their number. One is taken for what is absent, and only finite ones count for the bound.
    pub upstream: (Option<Tensor>, usize),
    /// If there is one for each row: the labels, their second dimension, and the one whose row does not count either.
    pub labels: Option<(Tensor, usize, i64)>,
    pub weights: (Option<Tensor>, usize),
    /// The address of an f64, or zero for one.
    pub divisor_at: usize,
    /// [`Gain::CEILING`] over the loss's bound.
    pub headroom: f32,
    /// Gets the gain's reciprocal, and then each upstream gradient times the gain.
    pub to: usize,
}

impl Gain {
    pub const CEILING: f64 = 16384.0;
    /// The gain is kept between this and its reciprocal.
    pub const LEAST: f32 = 1e-30;
    /// The bits of an f32 that hold a power of two.
    pub const EXPONENT: u32 = 0x7f80_0000;

    /// # Safety
    ///
    /// Its tensors must be on the stream's device, and hold what it names.
    pub unsafe fn find(&self, stream: &Stream) -> Result {
        // SAFETY: the caller's duty is the same.
        unsafe {
            match &stream.0 {
                Queue::Cpu => cpu::find_gain(self),
                #[cfg(feature = "cuda")]
                Queue::Cuda(queue) => queue.gpu.enter(|| cuda::find_gain(self, queue))?,
            }
        }
        Ok(())
    }
}
