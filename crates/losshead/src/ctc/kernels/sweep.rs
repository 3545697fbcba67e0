//! The serial part: one plane takes one tile through every frame.
//!
//! Planes never meet at a barrier. Each waits for its neighbour's values at the seam, and so
//! runs a little behind it; a long target spreads over many multiprocessors.

use super::job::{Job, NO_POSITION, Sample};
use super::lattice::{CHUNK, Direction, Place};
use super::wide::{Pair, Wide, Wides, wide_bytes};
use crate::cuda::kernel::ptx::{
    Lane, PLANE, Space, admit_next_kernel, await_previous_kernel, load, shared_memory, shuffle, store, take_ticket,
};
use crate::cuda::kernel::real::Real;
use crate::cuda::kernel::row::{Combine, reduce_lanes};
use cubecl_core as cubecl;
use cubecl_core::prelude::*;

/// The most planes in a cube: one for each scheduler of a multiprocessor.
pub const SWEEP_PLANES: u32 = 4;

/// Cubes for each group of tiles: backward, labels and, for a gradient, forward.
pub const fn sweep_roles(gradient: bool) -> u32 {
    2 + gradient as u32
}

#[cube]
pub fn sweep<F: Real>(job: &Job) {
    if job.sizes.lh & 2 != 0 {
        admit_next_kernel();
    }
    let cube = cube_in_start_order(job);
    let batch = job.sizes.batch as u32;
    let roles = select(
        job.gradient.is_present(),
        comptime![sweep_roles(true)].runtime(),
        comptime![sweep_roles(false)].runtime(),
    );
    let sample = job.sample(cube % batch);
    let role = cube / batch % roles;
    // A plane waits only for the one ranked just before it.
    let rank = cube / batch / roles * job.sizes.sweep_planes as u32 + UNIT_POS_X / PLANE;
    if rank <= sample.seams() {
        if role == 0 {
            let place = Place::new::<F>(job, &sample, sample.seams() - rank);
            let (at, last) = (place.position, sample.labels);
            let end = Pair::<F>::new(Wide::<F>::indicator(at == last), Wide::<F>::indicator(at + 1 == last));
            let start = run::<F>(job, &sample, &place, end, Direction::Backward);
            if at == 0 {
                start.blank.write(job.scratch.totals + sample.index as u64 * wide_bytes::<F>(), Space::Global);
            }
        } else if role == 1 {
            if rank == 0 {
                find_bad_label(job, &sample);
            }
            if job.gradient.is_present() && !job.by_class() {
                find_first_positions(job, &sample, rank);
            }
        } else {
            let place = Place::new::<F>(job, &sample, rank);
            let start = Pair::<F>::new(Wide::<F>::indicator(place.position == 0), Wide::<F>::zero());
            run::<F>(job, &sample, &place, start, Direction::Forward);
        }
    }
}

/// CUDA may start cubes in any order. Numbering them as they start means that a cube waits only
/// for cubes that are already running, and so cannot deadlock.
#[cube]
fn cube_in_start_order(job: &Job) -> u32 {
    let mut cube = CUBE_POS_X;
    if job.sizes.sweep_cubes > 1 {
        await_previous_kernel();
        if UNIT_POS_X == 0 {
            store::<u32>(shared_memory(), take_ticket(job.scratch.ticket), Space::Shared);
        }
        sync_cube();
        cube = load::<u32>(shared_memory(), Space::Shared);
        sync_cube();
    }
    cube
}

/// Takes a tile from `first` through every chunk. Inputs are fetched one chunk ahead.
#[cube]
fn run<F: Real>(
    job: &Job,
    sample: &Sample,
    place: &Place,
    first: Pair<F>,
    #[comptime] direction: Direction,
) -> Pair<F> {
    let chunks = sample.chunks();
    let keeps_checkpoints = job.gradient.is_present() && place.position <= sample.labels;
    let mut state = first;
    await_previous_kernel();
    if chunks > 0 {
        let mut chunk = nth(0u32, chunks - 1, direction);
        let mut next_labels = Wides::<F>::new(CHUNK);
        place.label_emissions::<F>(job, sample, chunk, &mut next_labels);
        let mut next_blank = place.blank_emission::<F>(job, sample, chunk);
        let mut next_incoming = place.incoming::<F>(job, sample, chunk, direction);
        if keeps_checkpoints {
            state.write(
                job.checkpoint_at::<F>(sample, nth(0u32, chunks, direction), direction, place.position),
                Space::Global,
            );
        }

        for done in 1..chunks + 1 {
            while plane_any(next_incoming.is_pending()) {
                next_incoming = place.incoming::<F>(job, sample, chunk, direction);
            }
            let mut labels = Wides::<F>::new(CHUNK);
            #[unroll]
            for step in 0..CHUNK {
                labels.set(step, next_labels.get(step));
            }
            let (blank, incoming) = (next_blank.copied(), next_incoming.copied());
            let next = nth(done.min(chunks - 1), chunks - 1, direction);
            next_incoming = place.incoming::<F>(job, sample, next, direction);
            next_blank = place.blank_emission::<F>(job, sample, next);
            place.label_emissions::<F>(job, sample, next, &mut next_labels);

            let trace = place.advance::<F>(state, &labels, blank, incoming, direction);
            place.send::<F>(job, sample, chunk, direction, &trace.sent);
            state = trace.state;
            if keeps_checkpoints {
                let boundary = nth(done, chunks, direction);
                state.write(job.checkpoint_at::<F>(sample, boundary, direction, place.position), Space::Global);
            }
            chunk = next;
        }
    }
    state
}

/// The `n`th of `0..=last` that a direction meets.
#[cube]
fn nth(n: u32, last: u32, #[comptime] direction: Direction) -> u32 {
    if comptime![direction == Direction::Forward] { n } else { last - n }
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
