//! The CUDA kernels: [`tally`] adds up the labels' weights, and [`rows`] does the rest but for the total.

mod rows;
mod tally;

pub use rows::REDUCTIONS;

use crate::DType;
use crate::cuda::compile::Kernel;
use crate::cuda::kernel::memory::Strided;
use crate::cuda::kernel::ptx::{Space, load, store};
use crate::cuda::kernel::real::Real;
use crate::cuda::kernel::row::{MAX_CUBE, RowVariant, Teams};
use crate::cuda::kernel::total::Ledger;
use bytemuck::{Pod, Zeroable};
use cubecl_core as cubecl;
use cubecl_core::ir::Scope;
use cubecl_core::prelude::*;

/// Units on a multiprocessor for long rows. Each then has 80 registers; with 64 it spills, and the rows evict the spills.
pub const LONG_ROW_UNITS: usize = 768;

/// One launch of the tally.
#[derive(CubeType, CubeLaunch, Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Pass {
    /// The address of the f64 sums of a first pass, or zero for the rows.
    pub from: u64,
    pub count: u64,
    /// Where each cube's sum goes.
    pub to: u64,
    pub cubes: u64,
    pub units: u64,
    /// Ignored rows get their loss here, since they have no turn.
    pub settles_ignored: u64,
    /// One takes the place of the sum.
    pub is_unused: u64,
}

/// Options are the bits of an f64.
#[derive(CubeType, CubeLaunch, Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Job {
    /// Rows that have a turn in this launch, and the turns before them.
    pub count: u64,
    pub first: u64,
    /// The address of a u64 for each turn, its row, or zero if every row has one.
    pub origins: u64,
    /// The second dimension of the input, and of the targets.
    pub inner: u64,
    pub inner_targets: u64,
    pub classes: u64,
    pub ignore_index: u64,
    pub smoothing: u64,
    pub z_loss: u64,
    /// Zero for none.
    pub softcap: u64,
    /// The address of the f64 that gradients are divided by, or zero.
    pub divisor_at: u64,
    /// Rounds of a row that wait in shared memory for the second pass.
    pub shelved_rounds: u64,
    /// Long rows that the GPU works on at once.
    pub wave: u64,
    pub pass: Pass,
    pub teams: Teams,
    pub ledger: Ledger,
    pub input: Strided,
    pub targets: Strided,
    pub weights: Strided,
    pub upstream: Strided,
    pub row_losses: Strided,
    pub gradient: Strided,
}

#[cube]
impl Job {
    fn label(&self, sample: u32) -> u64 {
        let inner = self.inner_targets as u32;
        self.targets.integer(sample / inner, sample % inner) as u64
    }

    fn counts(&self, label: u64) -> bool {
        label != self.ignore_index && label < self.classes
    }

    fn weight<F: Real>(&self, class: u32) -> F {
        let mut weight = F::new(1.0f32);
        if self.weights.is_present() {
            weight = load::<F>(self.weights.address + class as u64 * self.weights.stride2, Space::Global);
        }
        weight
    }

    fn show_loss<F: Real>(&self, sample: u32, loss: F) {
        if self.row_losses.is_present() {
            store::<F>(self.row_losses.at(sample, 0u32), loss, Space::Global);
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum EntropyKernel {
    Tally {
        math: DType,
    },
    /// One that is not plain has smoothing and the soft cap, and must be streamed.
    Rows {
        variant: RowVariant,
        is_plain: bool,
    },
}

impl EntropyKernel {
    fn expand_in<F: Real>(&self, scope: &Scope, job: &JobExpand) {
        match *self {
            Self::Tally { .. } => tally::tally::expand::<F>(scope, job),
            Self::Rows { variant, is_plain } => rows::rows::expand::<F>(scope, job, variant, is_plain),
        }
    }
}

impl Kernel for EntropyKernel {
    type Arguments = Job;

    fn name(&self) -> &'static str {
        match self {
            Self::Tally { .. } => "losshead_cross_entropy_tally",
            Self::Rows { .. } => "losshead_cross_entropy_rows",
        }
    }

    fn max_block(&self) -> u32 {
        match self {
            Self::Rows { variant: RowVariant { streamed: true, .. }, is_plain: true } => LONG_ROW_UNITS as u32,
            _ => MAX_CUBE as u32,
        }
    }

    fn blocks_at_once(&self) -> Option<u32> {
        Some(1)
    }

    fn expand(&self, scope: &Scope, job: &JobExpand) {
        match *self {
            Self::Tally { math: DType::F64 } | Self::Rows { variant: RowVariant { dtype: DType::F64, .. }, .. } => {
                self.expand_in::<f64>(scope, job)
            }
            _ => self.expand_in::<f32>(scope, job),
        }
    }
}
