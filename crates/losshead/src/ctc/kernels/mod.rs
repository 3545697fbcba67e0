//! The CUDA kernels, in launch order. `docs/ctc.md` explains the method.
//!
//! | Kernel | Work | One for each |
//! |---|---|---|
//! | [`starts`] | where each concatenated target starts | launch |
//! | [`rows`] | softmax; the emissions that the lattice needs | frame of a sample |
//! | [`sweep`] | both recurrences, keeping a checkpoint for each chunk | tile and direction |
//! | [`posteriors`] | [`replay`]s a chunk from its checkpoints and subtracts the posteriors | chunk |
//!
//! The first cube of [`posteriors`] writes the loss instead.
//!
//! A *position* is a label with the blank before it; the last has only the blank. A *tile* is 32
//! positions, one for each lane of a plane. A *chunk* is [`CHUNK`] frames.

mod finish;
mod job;
mod posteriors;
mod recurrence;
mod replay;
mod rows;
mod starts;
mod survey;
mod sweep;
mod tile;
mod wide;

pub use finish::Finding;
pub use job::{Job, NO_POSITION, Part, Sample, Scratch, Sizes};
pub use posteriors::{POSTERIOR_UNITS, posterior_shared_bytes};
pub use starts::STARTS_UNITS;
pub use sweep::{sweep_shared_bytes, sweep_tiles};
pub use tile::CHUNK;

use crate::DType;
use crate::cuda::compile::Kernel;
use crate::cuda::kernel::ptx::{PLANE, Space};
use crate::cuda::kernel::real::Real;
use crate::cuda::kernel::row::{MAX_CUBE, RowVariant};
use cubecl_core::ir::Scope;
use job::JobExpand;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CtcKernel {
    Starts,
    Rows(RowVariant),
    Sweep { math: DType },
    Posteriors { dtype: DType, sums: Space },
}

impl CtcKernel {
    fn expand_in<F: Real>(&self, scope: &Scope, job: &JobExpand) {
        match *self {
            Self::Starts => starts::starts::expand(scope, job),
            Self::Rows(variant) => rows::rows::expand::<F>(scope, job, variant),
            Self::Sweep { .. } => sweep::sweep::expand::<F>(scope, job),
            Self::Posteriors { dtype, sums } => posteriors::posteriors::expand::<F>(scope, job, dtype, sums),
        }
    }
}

impl Kernel for CtcKernel {
    type Arguments = Job;

    fn name(&self) -> &'static str {
        match self {
            Self::Starts => "losshead_ctc_starts",
            Self::Rows(_) => "losshead_ctc_rows",
            Self::Sweep { .. } => "losshead_ctc_sweep",
            Self::Posteriors { .. } => "losshead_ctc_posteriors",
        }
    }

    fn max_block(&self) -> u32 {
        match self {
            Self::Starts => STARTS_UNITS,
            Self::Rows(_) => MAX_CUBE as u32,
            Self::Sweep { math } => 2 * sweep_tiles(*math) as u32 * PLANE,
            // Claiming a larger cube caps the registers, so that in f32 three fit on a multiprocessor.
            Self::Posteriors { dtype, .. } => POSTERIOR_UNITS * 12 / dtype.math().size() as u32,
        }
    }

    fn blocks_at_once(&self) -> Option<u32> {
        matches!(self, Self::Sweep { .. }).then_some(2)
    }

    fn expand(&self, scope: &Scope, job: &JobExpand) {
        match *self {
            Self::Rows(RowVariant { dtype: DType::F64, .. })
            | Self::Sweep { math: DType::F64 }
            | Self::Posteriors { dtype: DType::F64, .. } => self.expand_in::<f64>(scope, job),
            _ => self.expand_in::<f32>(scope, job),
        }
    }
}
