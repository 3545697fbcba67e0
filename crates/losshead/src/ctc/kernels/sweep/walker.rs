//! The plane that runs a tile's recurrence.

use super::Crew;
use super::desk::seam_mailbox;
use crate::ctc::kernels::job::{Job, Sample};
use crate::ctc::kernels::recurrence::{LEAD, Powers, Recurrence};
use crate::ctc::kernels::tile::{CHUNK, Direction, Place};
use crate::ctc::kernels::wide::{Pair, Wide, Wides, wide_bytes};
use crate::cuda::kernel::ptx::{Lane, Space, shuffle};
use crate::cuda::kernel::real::Real;
use cubecl_core as cubecl;
use cubecl_core::prelude::*;

/// Turns by which loads from the desk go ahead of their use.
const AHEAD: usize = 2;

/// Takes a tile through a chunk in each tick, and keeps a checkpoint for each.
#[cube]
pub fn walk<F: Real>(crew: &Crew, job: &Job, sample: &Sample, place: &Place, #[comptime] direction: Direction) {
    let is_forward = comptime![direction == Direction::Forward];
    let start = if is_forward { 0u32.runtime() } else { sample.labels };
    let mut state = Pair::<F>::new(Wide::<F>::indicator(place.position == start), Wide::<F>::zero());
    let checkpoints = place.checkpoints::<F>(job, sample, direction);
    let mut checkpoint = checkpoints.cursor(crew.chunks + 1, direction);
    // Going backward, a lane has the label of the position before. Position 0 has none, and clears the last's.
    let is_first = place.position == 0;
    let to_label = (select(is_first, 2 * sample.labels as i32 + 1, -1i32) as i64) as u64 * wide_bytes::<F>();
    let column = select(crew.shares_desks, place.column, place.lane);
    let mut desk = crew.desk::<F>(0u32, column);
    crew.end_ticks(crew.seat + 1);
    for done in 0..crew.chunks {
        let before = state.normalized();
        if comptime![is_forward].runtime() && checkpoints.exists {
            before.write(checkpoint.address, Space::Global);
        }
        let mut recurrence = Recurrence::<F>::new(place, before, direction, Powers::FromBits);
        let mut labels = Wides::<F>::new(CHUNK);
        #[unroll]
        for turn in 0..CHUNK + LEAD {
            #[unroll]
            for ahead in comptime![if turn == 0 { 0 } else { turn + AHEAD }]..comptime![CHUNK.min(turn + AHEAD + 1)] {
                if comptime![ahead % 2 == 0] {
                    recurrence.collect(desk.blanks, seam_mailbox::<F>(crew.seat, done), ahead);
                }
                let step = comptime![direction.step(ahead)];
                labels.set(step, Wide::<F>::read(desk.label_at::<F>(step), Space::Shared));
            }
            recurrence.advance(&labels, turn);
            if comptime![turn >= LEAD] {
                recurrence.post(place, seam_mailbox::<F>(crew.seat + 1, done), comptime![turn - LEAD]);
            }
        }
        if comptime![!is_forward] {
            let mut beta = recurrence.first_sums();
            beta.label.exponent = select(is_first, Wide::<F>::zero().exponent, beta.label.exponent);
            if checkpoints.exists {
                beta.blank.write(checkpoint.address, Space::Global);
                beta.label.write(checkpoint.address + to_label, Space::Global);
            }
        }
        state = recurrence.end();
        checkpoint.advance();
        desk = crew.desk::<F>(done + 1, column);
        crew.end_tick();
    }
    let end = state.normalized();
    if is_forward {
        if checkpoints.exists {
            end.write(checkpoint.address, Space::Global);
        }
    } else {
        // A path starts at the first blank or the first label.
        let mantissa = shuffle::<F>(end.label.mantissa, Lane::Above, 1u32);
        let label = Wide::<F>::new(mantissa, shuffle::<F>(end.label.exponent, Lane::Above, 1u32));
        if is_first {
            end.blank.plus(label).normalized().write(job.total_at::<F>(sample), Space::Global);
        }
    }
}
