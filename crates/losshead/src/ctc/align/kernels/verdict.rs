//! Checks each sample's labels, and reports the first that cannot be aligned.

use super::Job;
use crate::ctc::kernels::{Finding, NO_POSITION, Sample};
use crate::cuda::kernel::ptx::{Space, load, store};
use crate::cuda::kernel::team::{Combine, reduce};
use crate::{Fault, Operation};
use cubecl_core as cubecl;
use cubecl_core::prelude::*;

pub const SURVEY_REDUCTIONS: usize = 2;
pub const VERDICT_UNITS: u32 = 256;

/// For a whole cube: whether the labels and lengths are good, and whether the target also fits its frames.
#[cube]
pub fn survey(job: &Job, sample: &Sample) -> (bool, bool) {
    let (mut bad_position, mut repeats, units) = (NO_POSITION.runtime(), 0u32, job.units as u32);
    for position in range_stepped(UNIT_POS_X, sample.target_length, units) {
        let label = job.lattice.raw_label(sample, position);
        if job.lattice.is_bad(label) && !job.is_wildcard(label) {
            bad_position = bad_position.min(position);
        }
        repeats += u32::cast_from(position > 0 && label == job.lattice.raw_label(sample, position.max(1) - 1));
    }
    let bad_position = reduce::<u32>(bad_position, Combine::Min, units, 0usize);
    let needed = sample.target_length + reduce::<u32>(repeats, Combine::Sum, units, 1usize);
    if UNIT_POS_X == 0 {
        store::<u32>(job.verdicts + sample.index as u64 * 8, bad_position, Space::Global);
        store::<u32>(job.verdicts + sample.index as u64 * 8 + 4, needed, Space::Global);
    }
    let is_valid = sample.has_good_lengths && bad_position == NO_POSITION;
    (is_valid, is_valid && needed <= sample.frames)
}

/// One cube, with shared memory for one reduction.
#[cube]
pub fn verdict(job: &Job) {
    let batch = job.lattice.sizes.batch as u32;
    let mut first = batch;
    for index in range_stepped(UNIT_POS_X, batch, VERDICT_UNITS) {
        let (sample, at) = (job.lattice.sample(index), job.verdicts + index as u64 * 8);
        let bad_position = load::<u32>(at, Space::Global);
        if !sample.has_good_lengths || bad_position != NO_POSITION {
            first = first.min(Finding::blamed(&job.lattice, index, bad_position));
        } else if job.skip_too_long == 0 && load::<u32>(at + 4, Space::Global) > sample.frames {
            first = first.min(index);
        }
    }
    let first = reduce::<u32>(first, Combine::Min, VERDICT_UNITS, 0usize);
    if UNIT_POS_X == 0 && first < batch {
        let (sample, at) = (job.lattice.sample(first), job.verdicts + first as u64 * 8);
        let bad_position = load::<u32>(at, Space::Global);
        if sample.has_good_lengths && bad_position == NO_POSITION {
            let (fault, needed) = (comptime![Fault::TooLong as u32].runtime(), load::<u32>(at + 4, Space::Global));
            job.lattice.status.report(Operation::Align, fault, first, needed as i64, sample.frames as u64);
        } else {
            Finding::of(&job.lattice, first, bad_position).report(&job.lattice, first, Operation::Align);
        }
    }
}
