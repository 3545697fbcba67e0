//! A [`super::Move`] on a GPU.

use crate::DType;
use crate::cuda::compile::Kernel;
use crate::cuda::kernel::memory::{Strided, read, write};
use crate::cuda::kernel::patch::{ITEMS, Patches, Share, UNITS};
use crate::cuda::kernel::ptx::{Space, load};
use crate::cuda::kernel::real::Real;
use bytemuck::{Pod, Zeroable};
use cubecl_core as cubecl;
use cubecl_core::ir::Scope;
use cubecl_core::prelude::*;

#[derive(CubeType, CubeLaunch, Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct MoveJob {
    pub patches: Patches,
    /// The patches, and the cubes that share them.
    pub count: u64,
    pub cubes: u64,
    pub sourced_rows: u64,
    pub sourced_columns: u64,
    /// The bits of an f32.
    pub filler: u64,
    pub first: u64,
    pub table: u64,
    pub inner: u64,
    pub gathers: u64,
    pub from: Strided,
    pub to: Strided,
    pub mask: Strided,
    /// The mask holds labels, of which this one is dropped, and not lengths.
    pub has_labels: u64,
    pub ignored: u64,
    pub factor_at: u64,
    pub only_scales: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MoveKernel {
    pub from: DType,
    pub to: DType,
}

impl Kernel for MoveKernel {
    type Arguments = MoveJob;

    fn name(&self) -> &'static str {
        "losshead_move"
    }

    fn max_block(&self) -> u32 {
        UNITS as u32
    }

    fn expand(&self, scope: &Scope, job: &MoveJobExpand) {
        match self.to {
            DType::F64 => move_rows::expand::<f64>(scope, job, self.from, self.to),
            _ => move_rows::expand::<f32>(scope, job, self.from, self.to),
        }
    }
}

#[cube]
fn move_rows<F: Real>(job: &MoveJob, #[comptime] from: DType, #[comptime] to: DType) {
    let mut factor = F::new(1.0f32);
    if job.factor_at != 0 {
        factor = load::<F>(job.factor_at, Space::Global);
        if job.only_scales != 0 && factor == F::new(1.0f32) {
            terminate!();
        }
    }
    for patch in range_stepped(CUBE_POS_X, job.count as u32, job.cubes as u32) {
        move_share::<F>(job, &job.patches.share_of(patch, ITEMS, false), factor, from, to);
    }
}

#[cube]
fn move_share<F: Real>(job: &MoveJob, share: &Share, factor: F, #[comptime] from: DType, #[comptime] to: DType) {
    let (mut is_sourced, mut number) = (share.row < job.sourced_rows as u32, job.first as u32 + share.row);
    if is_sourced && job.table != 0 {
        number = load::<u64>(job.table + number as u64 * 8, Space::Global) as u32;
    }
    let (outer, inner, gathers) = (number / job.inner as u32, number % job.inner as u32, job.gathers != 0);
    if is_sourced && job.mask.is_present() {
        let has_labels = job.has_labels != 0;
        let integer = job.mask.integer(outer, select(has_labels, inner, 0u32));
        is_sourced = select(has_labels, integer as u64 != job.ignored, (inner as i64) < integer);
    }
    let source = select(gathers, job.from.at(outer, inner), job.from.at(0u32, share.row));
    let destination = select(gathers, job.to.at(0u32, share.row), job.to.at(outer, inner));

    let sourced = select(is_sourced, share.columns.min(job.sourced_columns as u32), 0u32);
    let mut values = Array::<F>::new(ITEMS);
    #[unroll]
    for item in 0..ITEMS {
        values[item] = F::cast_from(f32::reinterpret(job.filler as u32));
        if share.column(item) < sourced {
            values[item] = read::<F>(source + share.column(item) as u64 * job.from.stride2, from);
        }
    }
    #[unroll]
    for item in 0..ITEMS {
        if share.has(item) {
            write::<F>(destination + share.column(item) as u64 * job.to.stride2, values[item] * factor, to);
        }
    }
}
