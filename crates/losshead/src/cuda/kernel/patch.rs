//! The skeleton of element-wise kernels: each cube covers a patch of one matrix of a
//! `[batch, rows, columns]` tensor, and each unit holds a few *items* of one row.

use super::memory::Strided;
use super::ptx::PLANE;
use super::team::REDUCTION_BYTES;
use crate::Result;
use crate::cuda::Launch;
use bytemuck::{Pod, Zeroable};
use cubecl_core as cubecl;
use cubecl_core::prelude::*;

pub const UNITS: usize = 256;
/// Enough single elements in flight to hide the latency of memory.
pub const ITEMS: usize = 16;

#[derive(CubeType, CubeLaunch, Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Patches {
    rows: u64,
    columns: u64,
    down: u64,
    across: u64,
    /// Log2 of the units that are neighbours along a row, or down a column.
    shift: u64,
}

impl Patches {
    /// Neighbouring units take neighbouring columns, and a unit's items lie apart. With `by_column`
    /// they take neighbouring rows, and a unit's items are adjacent. The launch allows one reduction.
    pub fn new([batch, rows, columns]: [usize; 3], items: usize, by_column: bool) -> Result<(Self, Launch)> {
        let plane = PLANE as usize;
        let along = columns.div_ceil(items).max(columns.min(plane)).next_power_of_two().min(UNITS);
        let (neighbours, height) = if by_column { (plane, plane) } else { (along, UNITS / along) };
        let (down, across) = (rows.div_ceil(height), columns.div_ceil(UNITS * items / height));
        let launch = Launch::new((batch * down).saturating_mul(across), UNITS, REDUCTION_BYTES)?;
        let [rows, columns, down, across] = [rows, columns, down, across].map(|size| size as u64);
        Ok((Self { rows, columns, down, across, shift: neighbours.ilog2().into() }, launch))
    }
}

/// The items of one unit.
#[derive(CubeType)]
pub struct Share {
    pub matrix: u32,
    pub row: u32,
    pub first: u32,
    pub step: u32,
    /// Zero if the row is past the end.
    pub columns: u32,
}

#[cube]
impl Patches {
    pub fn share(&self, #[comptime] items: usize, #[comptime] by_column: bool) -> Share {
        self.share_of(CUBE_POS_X, items, by_column)
    }

    /// For a cube that takes several patches.
    pub fn share_of(&self, number: u32, #[comptime] items: usize, #[comptime] by_column: bool) -> Share {
        let (shift, across, down) = (self.shift as u32, self.across as u32, self.down as u32);
        let (near, far) = (UNIT_POS_X & ((1u32 << shift) - 1), UNIT_POS_X >> shift);
        let (band, patch) = (number / across, number % across);
        let (neighbours, groups) = (1u32 << shift, comptime![UNITS as u32].runtime() >> shift);
        let items = comptime![items as u32];
        let row = if by_column { band % down * neighbours + near } else { band % down * groups + far };
        let first = if by_column { (patch * groups + far) * items } else { patch * neighbours * items + near };
        let step = if by_column { 1u32.runtime() } else { neighbours };
        Share { matrix: band / down, row, first, step, columns: select(row < self.rows as u32, self.columns as u32, 0) }
    }
}

#[cube]
impl Share {
    pub fn column(&self, #[comptime] item: usize) -> u32 {
        self.first + comptime![item as u32] * self.step
    }

    pub fn has(&self, #[comptime] item: usize) -> bool {
        self.column(item) < self.columns
    }

    pub fn address(&self, tensor: &Strided, #[comptime] item: usize) -> u64 {
        let first = tensor.at(self.matrix, self.row) + self.first as u64 * tensor.stride2;
        first + comptime![item as u64] * (self.step as u64 * tensor.stride2)
    }
}
