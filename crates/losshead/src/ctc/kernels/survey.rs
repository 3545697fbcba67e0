//! What the loss and the posteriors need besides the lattice. It runs beside the sweep.

use super::job::{Job, NO_POSITION, Sample};
use crate::ctc::InputKind;
use crate::cuda::kernel::ptx::{Lane, PLANE, Space, await_previous_kernel, load, shuffle, store};
use crate::cuda::kernel::real::Real;
use crate::cuda::kernel::team::{Combine, reduce_lanes};
use cubecl_core as cubecl;
use cubecl_core::prelude::*;

/// One plane's part.
#[cube]
pub fn survey<F: Real>(job: &Job, sample: &Sample, tile: u32) {
    if tile == 0 {
        find_bad_label(job, sample);
        if job.input_is(InputKind::Scores) {
            add_tops::<F>(job, sample);
        }
    }
    if tile <= sample.seams() && job.gradient.is_present() && !job.by_class() {
        find_first_positions(job, sample, tile);
    }
}

#[cube]
fn add_tops<F: Real>(job: &Job, sample: &Sample) {
    let mut sum = 0.0f64;
    await_previous_kernel();
    for frame in range_stepped(UNIT_POS_X % PLANE, sample.frames, PLANE) {
        sum += f64::cast_from(load::<F>(job.top_at::<F>(sample, frame), Space::Global));
    }
    let sum = reduce_lanes::<f64>(sum, Combine::Sum, PLANE);
    if UNIT_POS_X == 0 {
        store::<f64>(job.scratch.offsets + sample.index as u64 * 8, sum, Space::Global);
    }
}

#[cube]
fn find_bad_label(job: &Job, sample: &Sample) {
    let mut first = NO_POSITION.runtime();
    for position in range_stepped(UNIT_POS_X % PLANE, sample.target_length, PLANE) {
        if job.is_bad(job.raw_label(sample, position)) {
            first = first.min(position);
        }
    }
    let first = reduce_lanes::<u32>(first, Combine::Min, PLANE);
    if UNIT_POS_X == 0 {
        store::<u64>(job.scratch.bad_positions + sample.index as u64 * 8, first as u64, Space::Global);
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
