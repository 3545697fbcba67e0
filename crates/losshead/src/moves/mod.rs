//! Copies rows with a factor, for the heads and for gradients that were computed ahead.

mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;
#[cfg(feature = "cuda")]
mod kernel;
mod scale;

pub use scale::scale_gradient;

use crate::device::Queue;
use crate::target::Target;
use crate::tensor::Tensor;
use crate::{Result, Stream};

/// The integers that say which rows count.
#[derive(Clone, Copy)]
pub struct Keep {
    /// A label for each row, or a length for each sequence.
    pub tensor: Tensor,
    /// For labels, the one that drops its row.
    pub ignored: Option<i64>,
}

/// Copies rows between a *packed* matrix and a tensor on the grid, converting their type.
#[derive(Clone, Copy)]
pub struct Move {
    /// Rows of the packed side, and columns.
    pub size: [usize; 2],
    /// Rows and columns that have a source. The rest get the filler.
    pub sourced: [usize; 2],
    pub filler: f32,
    /// Packed row `n` is number `first + n` on the grid, or with a table of i64s the entry there.
    pub first: usize,
    pub table: usize,
    /// The grid's second dimension.
    pub inner: usize,
    /// Whether the source is the side on the grid. It has the destination's type, or that type's for arithmetic.
    pub gathers: bool,
    pub from: Tensor,
    pub to: Tensor,
    /// Rows that it drops get the filler. Only a GPU has one.
    #[cfg_attr(not(feature = "cuda"), expect(dead_code, reason = "only a GPU masks"))]
    pub mask: Option<Keep>,
    /// The address of what each element is multiplied by, in the type for arithmetic, or zero.
    pub factor_at: usize,
}

impl Move {
    /// From one matrix to another.
    pub fn copy(from: Tensor, to: Tensor, size: [usize; 2]) -> Self {
        Self {
            size,
            sourced: size,
            filler: 0.0,
            first: 0,
            table: 0,
            inner: size[0].max(1),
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
        Self { sourced: [0; 2], filler, ..Self::copy(Tensor { dtype: to.dtype.math(), ..to }, to, size) }
    }

    /// # Safety
    ///
    /// Its tensors and tables must be on the stream's device, which is the target, and hold what it names.
    pub unsafe fn run(&self, target: Target, stream: &Stream) -> Result {
        // SAFETY: the caller's duty is the same.
        unsafe {
            match (target, &stream.0) {
                _ if self.size.contains(&0) => {}
                (Target::Cpu(_, level), Queue::Cpu) => cpu::move_rows(self, level),
                #[cfg(feature = "cuda")]
                (_, Queue::Cuda(queue)) => queue.gpu.enter(|| cuda::move_rows(self, queue))?,
                #[cfg(feature = "cuda")]
                _ => unreachable!("the target is the stream's device"),
            }
        }
        Ok(())
    }
}
