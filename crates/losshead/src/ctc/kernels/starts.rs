//! The running sum of the target lengths.

use super::job::Job;
use crate::cuda::kernel::ptx::{Space, store};
use crate::cuda::kernel::team::scan;
use cubecl_core as cubecl;
use cubecl_core::prelude::*;

pub const STARTS_UNITS: u32 = 256;

/// One cube, with shared memory for one scan. A bad length counts as zero.
#[cube]
pub fn starts(job: &Job) {
    let batch = job.sizes.batch as u32;
    let mut carried = 0u64;
    for first in range_stepped(0u32, batch + 1, STARTS_UNITS) {
        let index = first + UNIT_POS_X;
        let mut length = 0u64;
        if index < batch {
            let given = job.target_lengths.integer(index, 0u32) as u64;
            length = select(given <= job.sizes.longest, given, 0u64);
        }
        let (before, total) = scan::<u64>(length, STARTS_UNITS, 0usize);
        if index <= batch {
            store::<u64>(job.scratch.starts + index as u64 * 8, carried + before, Space::Global);
        }
        carried += total;
        sync_cube();
    }
}
