//! The two small steps that a head needs besides products and its loss.

use super::Keep;
use crate::device::Queue;
use crate::target::Target;
use crate::tensor::Tensor;
use crate::{Result, Stream};

/// Copies rows between a *packed* matrix and a tensor on the grid, converting their type.
#[derive(Clone, Copy)]
pub struct Move {
    /// Rows of the packed side, and columns.
    pub size: [usize; 2],
    /// Rows that have a source. The rest get the filler.
    pub sourced: usize,
    pub filler: f32,
    /// Packed row `n` is number `first + n` on the grid, or with a table of i64s the entry there.
    pub first: usize,
    pub table: usize,
    /// The grid's second dimension.
    pub inner: usize,
    /// Whether the source is the side on the grid. Both then have one type; otherwise the source has the type for arithmetic.
    pub gathers: bool,
    pub from: Tensor,
    pub to: Tensor,
    /// Rows that it drops get the filler. Only a GPU has one.
    #[cfg_attr(not(feature = "cuda"), expect(dead_code, reason = "only a graph needs it"))]
    pub mask: Option<Keep>,
    /// The address of what each element is multiplied by, in the type for arithmetic, or zero.
    pub factor_at: usize,
}

impl Move {
    /// From one matrix to another.
    pub fn copy(from: Tensor, to: Tensor, size: [usize; 2]) -> Self {
        let [sourced, inner] = [size[0], size[0].max(1)];
        Self {
            size,
            sourced,
            filler: 0.0,
            first: 0,
            table: 0,
            inner,
            gathers: false,
            from,
            to,
            mask: None,
            factor_at: 0,
        }
    }

    /// Whether it would change nothing with a factor of one.
    pub fn only_scales(&self) -> bool {
        self.factor_at != 0 && self.from.address == self.to.address
    }

    pub fn fill(to: Tensor, size: [usize; 2], filler: f32) -> Self {
        Self { sourced: 0, filler, ..Self::copy(Tensor { dtype: to.dtype.math(), ..to }, to, size) }
    }

    /// # Safety
    ///
    /// Its tensors and tables must be on the stream's device, which is the target, and hold what it names.
    pub unsafe fn run(&self, target: Target, stream: &Stream) -> Result {
        // SAFETY: the caller's duty is the same.
        unsafe {
            match (target, &stream.0) {
                _ if self.size.contains(&0) => {}
                (Target::Cpu(_, level), Queue::Cpu) => super::cpu::move_rows(self, level),
                #[cfg(feature = "cuda")]
                (_, Queue::Cuda(queue)) => queue.gpu.enter(|| super::cuda::move_rows(self, queue))?,
                #[cfg(feature = "cuda")]
                _ => unreachable!("the target is the stream's device"),
            }
        }
        Ok(())
    }
}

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
}
