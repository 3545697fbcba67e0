//! What must be known of a target's labels before its posteriors. It runs beside the sweep.

use super::job::{Job, NO_POSITION, Sample};
use crate::cuda::kernel::ptx::{Lane, PLANE, Space, shuffle, store};
use crate::cuda::kernel::row::{Combine, reduce_lanes};
use cubecl_core as cubecl;
use cubecl_core::prelude::*;

/// One plane's part.
#[cube]
pub fn survey(job: &Job, sample: &Sample, tile: u32) {
    if tile == 0 {
        find_bad_label(job, sample);
    }
    if tile <= sample.seams() && job.gradient.is_present() && !job.by_class() {
        find_first_positions(job, sample, tile);
    }
}

#[cube]
fn find_bad_label(job: &Job, sample: &Sample) {
    // The complement of the first bad position, so that the maximum finds it.
    let mut complement = 0u32;
    for position in range_stepped(UNIT_POS_X % PLANE, sample.target_length, PLANE) {
        let label = job.raw_label(sample, position) as u64;
        if label >= job.sizes.classes || label == job.sizes.blank {
            complement = complement.max(NO_POSITION - position);
        }
    }
    let first = NO_POSITION - reduce_lanes::<u32>(complement, Combine::Max, PLANE);
    if UNIT_POS_X == 0 {
        store::<u32>(job.scratch.bad_positions + sample.index as u64 * 4, first, Space::Global);
    }
}

/// Positions with the same label pool their posteriors at the first of them.
#[cube]
fn find_first_positions(job: &Job, sample: &Sample, tile: u32) {
    let lane = UNIT_POS_X % PLANE;
    let position = tile * PLANE + lane;
    let class = job.class(sample, position);
    let mut first = position;
    for earlier in 0..tile + 1 {
        let theirs = job.class(sample, earlier * PLANE + lane);
        #[unroll]
        for other in 0..PLANE {
            let same = shuffle::<u32>(theirs, Lane::At, other) == class;
            first = select(same, first.min(earlier * PLANE + other), first);
        }
    }
    if position <= sample.labels {
        store::<u32>(job.first_position_at(sample, position), first, Space::Global);
    }
}
