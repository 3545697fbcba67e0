//! The CUDA kernel: a team for each row. `docs/multilabel-margin.md` explains the method.
//!
//! A label's *threshold* is its score less one, and a class's *rank* is the number of thresholds
//! below its score. Rows are first tried with their tables in shared memory. Those with too many
//! labels for that are *crowded*, and a second launch does them with tables in the workspace.

mod classes;
mod few;
mod labels;
mod ladder;
mod parts;
mod row;
mod sorted;
mod tables;

pub use parts::{Parts, REPORT_BYTES};
pub use tables::Tables;

use crate::DType;
use crate::cuda::compile::Kernel;
use crate::cuda::kernel::memory::Strided;
use crate::cuda::kernel::ptx::Space;
use crate::cuda::kernel::row::{MAX_CUBE, RowVariant, Teams};
use crate::cuda::kernel::total::Ledger;
use bytemuck::{Pod, Zeroable};
use cubecl_core as cubecl;
use cubecl_core::ir::Scope;
use cubecl_core::prelude::*;

/// Reductions and scans, whose shared memory comes before the tables.
pub const REDUCTIONS: usize = 6;

#[derive(CubeType, CubeLaunch, Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Job {
    pub rows: u64,
    pub classes: u64,
    pub width: u64,
    /// The bits of an f64: what a row's sum of terms is multiplied by to give its loss.
    pub loss_factor: u64,
    /// Likewise, to give its part of the caller's result.
    pub gradient_factor: u64,
    pub cubes: u64,
    pub crowded_tables: u64,
    pub tables: Tables,
    pub parts: Parts,
    pub teams: Teams,
    pub ledger: Ledger,
    pub input: Strided,
    pub targets: Strided,
    pub upstream: Strided,
    /// Absent with a reduction.
    pub row_losses: Strided,
    pub gradient: Strided,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MarginKernel {
    pub rows: RowVariant,
    /// Where the tables are.
    pub space: Space,
}

impl Kernel for MarginKernel {
    type Arguments = Job;

    fn name(&self) -> &'static str {
        if self.space == Space::Global { "losshead_margin_crowded_rows" } else { "losshead_margin_rows" }
    }

    fn max_block(&self) -> u32 {
        MAX_CUBE as u32
    }

    fn expand(&self, scope: &Scope, job: &JobExpand) {
        match self.rows.dtype {
            DType::F64 => row::rows::expand::<f64>(scope, job, self.rows, self.space),
            _ => row::rows::expand::<f32>(scope, job, self.rows, self.space),
        }
    }
}
