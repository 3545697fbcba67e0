//! The running sum of the target lengths.

use super::job::Job;
use crate::cuda::kernel::ptx::{Lane, PLANE, Space, shuffle, store};
use crate::cuda::kernel::ptx::{load, shared_memory};
use cubecl_core as cubecl;
use cubecl_core::prelude::*;

pub const STARTS_UNITS: u32 = 256;

/// One cube, with a u64 of shared memory for each plane. A bad length counts as zero.
#[cube]
pub fn starts(job: &Job) {
    let (plane, lane) = (UNIT_POS_X / PLANE, UNIT_POS_X % PLANE);
    let batch = job.sizes.batch as u32;
    let mut carried = 0u64;
    for first in range_stepped(0u32, batch + 1, STARTS_UNITS) {
        let index = first + UNIT_POS_X;
        let mut length = 0u64;
        if index < batch {
            let given = job.target_lengths.integer(index, 0u32) as u64;
            length = select(given <= job.sizes.longest, given, 0u64);
        }
        let mut through_here = length;
        #[unroll]
        for bit in 0..comptime![PLANE.ilog2()] {
            let distance = comptime![1u32 << bit].runtime();
            let below = shuffle::<u64>(through_here, Lane::Below, distance);
            through_here += select(lane >= distance, below, 0u64);
        }
        sync_cube();
        if lane == PLANE - 1 {
            store::<u64>(shared_memory() + plane as u64 * 8, through_here, Space::Shared);
        }
        sync_cube();
        let mut start = carried + through_here - length;
        #[unroll]
        for other in 0..STARTS_UNITS / PLANE {
            let sum = load::<u64>(shared_memory() + other as u64 * 8, Space::Shared);
            start += select(other < plane, sum, 0u64);
            carried += sum;
        }
        if index <= batch {
            store::<u64>(job.scratch.starts + index as u64 * 8, start, Space::Global);
        }
    }
}
