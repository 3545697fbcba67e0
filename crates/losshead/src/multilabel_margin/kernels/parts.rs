//! When rows are too few to fill the GPU, several cubes each rank a *part* of a row's classes.
//! The last to finish takes over what the others found, and completes the row.

use super::Job;
use super::ladder::Ladder;
use super::tables::Memory;
use crate::cuda::kernel::ptx::{Space, atomic_add, fence_gpu, fetch_update, load, store};
use crate::cuda::kernel::real::Real;
use crate::cuda::kernel::row::Member;
use crate::cuda::kernel::team::{Combine, reduce};
use bytemuck::{Pod, Zeroable};
use cubecl_core as cubecl;
use cubecl_core::prelude::*;

/// A part's loss as an f64, and its finding as a u32.
pub const REPORT_BYTES: usize = 16;

#[derive(CubeType, CubeLaunch, Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Parts {
    /// In each row.
    pub count: u64,
    /// In each part.
    pub rounds: u64,
    /// u32 `[row][1 + capacity]`, which start at zero: the parts that are done, then the tallies.
    pub counters: u64,
    /// `[row][part]`.
    pub reports: u64,
}

/// Pools this part's tallies, finding and loss with the others'. Returns whether it was the last,
/// and if so this unit's share of the pooled finding and loss.
#[cube]
pub fn pool<F: Real>(
    job: &Job,
    memory: &Memory,
    member: &Member,
    ladder: &Ladder,
    row: u32,
    found: u32,
    loss: f64,
) -> (bool, u32, f64) {
    let counters = job.parts.counters + row as u64 * (job.tables.capacity + 1) * 4;
    let (found, loss) = (
        reduce::<u32>(found, Combine::Max, member.units, 1usize),
        reduce::<f64>(loss, Combine::Sum, member.units, 3usize),
    );
    for rank in range_stepped(member.unit + 1, ladder.count + 1, member.units) {
        atomic_add::<u32>(counters + rank as u64 * 4, memory.get::<u32>(ladder.tally_at::<F>(rank)), Space::Global);
    }
    if member.unit == 0 {
        let report = job.parts.reports + member.row as u64 * REPORT_BYTES as u64;
        store::<f64>(report, loss, Space::Global);
        store::<u32>(report + 8, found, Space::Global);
    }
    fence_gpu();
    sync_cube();
    let mut earlier = 0u32;
    if member.unit == 0 {
        earlier = fetch_update(counters, "add.u32", 1u32, Space::Global);
        fence_gpu();
    }
    let is_last = reduce::<u32>(earlier, Combine::Max, member.units, 4usize) + 1 == job.parts.count as u32;

    let (mut pooled_finding, mut pooled_loss) = (0u32.runtime(), 0.0f64.runtime());
    if is_last {
        for rank in range_stepped(member.unit + 1, ladder.count + 1, member.units) {
            memory.set::<u32>(ladder.tally_at::<F>(rank), load::<u32>(counters + rank as u64 * 4, Space::Volatile));
        }
        for part in range_stepped(member.unit, job.parts.count as u32, member.units) {
            let report = job.parts.reports + (row as u64 * job.parts.count + part as u64) * REPORT_BYTES as u64;
            pooled_loss += load::<f64>(report, Space::Volatile);
            pooled_finding = pooled_finding.max(load::<u32>(report + 8, Space::Volatile));
        }
    }
    (is_last, pooled_finding, pooled_loss)
}
