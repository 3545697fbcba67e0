//! One cube finds one sample's path.

use super::tile::{CHUNK, ENTERED, LEAST_HELD, LEFT_LABEL, MAY_SKIP, NOTE_BITS, States, advance, fresh, tile_start};
use super::verdict::{SURVEY_REDUCTIONS, survey};
use super::{Job, JobExpand, Source};
use crate::ctc::kernels::Sample;
use crate::cuda::kernel::ptx::{PLANE, Space, by_value, load, shared_memory, store};
use crate::cuda::kernel::real::{Real, constant};
use crate::cuda::kernel::team::REDUCTION_BYTES;
use cubecl_core as cubecl;
use cubecl_core::prelude::*;

/// Each then has 128 registers.
pub const MOST_UNITS: usize = 512;
/// Shared memory holds the survey's reductions, the position that has been traced back to, and a chunk's notes.
const POSITION_OFFSET: usize = SURVEY_REDUCTIONS * REDUCTION_BYTES;
const NOTES_OFFSET: usize = POSITION_OFFSET + 16;
pub const SHARED_BYTES: usize = NOTES_OFFSET + CHUNK * PLANE as usize * size_of::<u32>();

/// A position that a path must be at when a chunk ends.
#[derive(CubeType)]
struct Goal {
    position: u32,
    chunks: u32,
}

#[cube]
impl Goal {
    /// The states after `done` chunks that a path can reach, and that can reach the goal.
    fn band(&self, done: u32, address: u64) -> States {
        let left = (self.chunks - done) * CHUNK as u32;
        States { address, first: self.position.max(left) - left, last: self.position.min(done * CHUNK as u32) }
    }

    /// The whole cube takes the states at one address through a chunk, to another.
    fn sweep<F: Real>(
        &self,
        job: &Job,
        sample: &Sample,
        chunk: u32,
        addresses: (u64, u64),
        #[comptime] source: Source,
        #[comptime] held: usize,
    ) {
        let (from, to) = addresses;
        let (from, to) = (self.band(chunk, from), self.band(chunk + 1, to));
        let fresh = comptime![fresh(held) as u32];
        let below_top =
            range_stepped(UNIT_POS_X / PLANE * fresh, to.last + 1 - to.first, job.units as u32 / PLANE * fresh);
        for distance in below_top {
            advance::<F>(job, sample, chunk, to.last - distance, &from, &to, 0u64, false, source, held);
        }
        sync_cube();
    }
}

#[cube]
impl Job {
    /// Where the first sweep has the states after `done` chunks.
    fn swept_at(&self, sample: &Sample, done: u32) -> u64 {
        let (segments, within) = (done / self.segment as u32, done % self.segment as u32);
        let row = select(within == 0, 1 + segments, done % 2);
        self.checkpoints
            + (sample.index as u64 * self.checkpoint_rows + row as u64) * (self.lattice.sizes.lattice_labels + 1) * 16
    }

    /// Where they are while their segment, which ends at `goal`, is traced.
    fn replayed_at(&self, sample: &Sample, done: u32, goal: &Goal) -> u64 {
        let within = done % self.segment as u32;
        let lowest = goal.position.max(self.reach as u32 - 1) - (self.reach as u32 - 1);
        let row = sample.index as u64 * (self.segment - 1) + within as u64 - 1;
        select(within == 0, self.swept_at(sample, done), self.replays + (row * self.reach - lowest as u64) * 16)
    }

    fn write<F: Real>(&self, sample: &Sample, frame: u32, label: i64, score: f64) {
        let address = self.path.at(sample.index, frame);
        if self.path.element_bytes == 8 {
            store::<i64>(address, label, Space::Global);
        } else {
            store::<i32>(address, label as i32, Space::Global);
        }
        store::<F>(self.scores.at(sample.index, frame), F::cast_from(score), Space::Global);
    }
}

#[cube]
pub fn path<F: Real>(job: &Job, #[comptime] source: Source, #[comptime] held: usize) {
    let (sample, segment) = (job.lattice.sample(CUBE_POS_X), job.segment as u32);
    let (is_valid, fits) = survey(job, &sample);
    let failure = select(is_valid, constant::<f64>(f64::NEG_INFINITY), constant::<f64>(f64::NAN));
    let (first_blank, score) = (select(fits, sample.frames, 0u32), select(fits, 0.0f64, failure));
    for frame in range_stepped(first_blank + UNIT_POS_X, job.lattice.sizes.frames as u32, job.units as u32) {
        job.write::<F>(&sample, frame, job.lattice.sizes.blank as i64, score);
    }
    if !fits {
        terminate!();
    }

    let end = Goal { position: sample.labels, chunks: sample.frames / CHUNK as u32 + 1 };
    let last_segment = (end.chunks - 1) / segment;
    for chunk in 0..last_segment * segment {
        end.sweep::<F>(
            job,
            &sample,
            chunk,
            (job.swept_at(&sample, chunk), job.swept_at(&sample, chunk + 1)),
            source,
            held,
        );
    }

    let (mut position, mut is_label) = (sample.labels, false.runtime());
    let traced_at = shared_memory() + POSITION_OFFSET as u64;
    for later in 0..last_segment + 1 {
        let first = (last_segment - later) * segment;
        let goal = Goal { position: by_value::<u32>(position), chunks: end.chunks.min(first + segment) };
        for chunk in first..goal.chunks - 1 {
            goal.sweep::<F>(
                job,
                &sample,
                chunk,
                (job.replayed_at(&sample, chunk, &goal), job.replayed_at(&sample, chunk + 1, &goal)),
                source,
                held,
            );
        }
        if UNIT_POS_X < PLANE {
            for later in 0..goal.chunks - first {
                let chunk = goal.chunks - 1 - later;
                let (earlier, was_label) =
                    trace::<F>(job, &sample, chunk, job.replayed_at(&sample, chunk, &goal), position, is_label, source);
                position = earlier;
                is_label = was_label;
            }
        }
        // Without a replay, the other planes have nothing more to do.
        if segment > 1 {
            if UNIT_POS_X == 0 {
                store::<u32>(traced_at, position, Space::Shared);
            }
            sync_cube();
            position = load::<u32>(traced_at, Space::Shared);
            sync_cube();
        }
    }
}

/// One plane writes a chunk's frames, given the state of its last. It returns the state before its first.
#[cube]
fn trace<F: Real>(
    job: &Job,
    sample: &Sample,
    chunk: u32,
    states: u64,
    top: u32,
    ends_on_label: bool,
    #[comptime] source: Source,
) -> (u32, bool) {
    let notes = shared_memory() + NOTES_OFFSET as u64;
    let from = Goal { position: top, chunks: chunk + 1 }.band(chunk, states);
    advance::<F>(job, sample, chunk, top, &from, &from, notes, true, source, LEAST_HELD);
    sync_plane();
    let (mut position, mut is_label, mut own) = (top, ends_on_label, sample.labels);
    for later in 0..CHUNK as u32 {
        let (step, place) = (CHUNK as u32 - 1 - later, position - tile_start(top, LEAST_HELD));
        own = select(step == UNIT_POS_X && is_label, position, own);
        let note = load::<u32>(notes + (step * PLANE + place / LEAST_HELD as u32) as u64 * 4, Space::Shared)
            >> (place % LEAST_HELD as u32 * NOTE_BITS);
        let leaves = !is_label || note & ENTERED != 0;
        let moves = leaves && note & LEFT_LABEL != 0 && (!is_label || note & MAY_SKIP != 0);
        is_label = select(leaves, moves, is_label);
        position -= u32::cast_from(moves);
    }
    sync_plane();

    let frame = chunk * CHUNK as u32 + UNIT_POS_X;
    if frame < sample.frames {
        let class = job.class(sample, own);
        let label = select(class == job.lattice.sizes.classes as u32, job.wildcard as i64, class as i64);
        job.write::<F>(sample, frame, label, job.score::<F>(sample, frame, class, comptime![source.dtype]));
    }
    (position, is_label)
}
