//! The parallel part: each cube redoes one chunk from its checkpoints, and completes its gradient.
//!
//! The posteriors of equal labels are added in fixed point, where their order cannot matter.

use super::finish::{FINISH_REDUCTIONS, Outcome, finish};
use super::job::{Job, Sample};
use super::replay::{REPLAY_MAILBOXES, replay};
use super::tile::{CHUNK, Direction, Place, mailbox_bytes};
use super::wide::{Pair, Wide, Wides, wide_bytes};
use crate::DType;
use crate::ctc::InputKind;
use crate::cuda::kernel::memory::write;
use crate::cuda::kernel::ptx::{PLANE, Space, admit_next_kernel, atomic_add, await_previous_kernel};
use crate::cuda::kernel::ptx::{load, shared_memory, store};
use crate::cuda::kernel::real::{Real, constant};
use crate::cuda::kernel::team::{Combine, REDUCTION_BYTES, reduce, reduce_lanes};
use cubecl_core as cubecl;
use cubecl_core::prelude::*;

/// The most units in a cube.
pub const POSTERIOR_UNITS: u32 = 128;
/// Positions whose checkpoints a unit looks at together, so that their loads overlap.
const SCANNED: usize = 8;
/// Frames whose gradient a plane writes together, so that their loads overlap.
const GROUP: usize = 4;

/// Shared memory holds the mailboxes, the mass, and the sums of `columns` columns.
pub const fn posterior_shared_bytes(math: DType, columns: usize) -> usize {
    assert!(mass_offset(math) >= FINISH_REDUCTIONS * REDUCTION_BYTES);
    mass_offset(math) + (1 + CHUNK * columns) * math.size()
}

const fn mass_offset(math: DType) -> usize {
    (POSTERIOR_UNITS / PLANE * REPLAY_MAILBOXES) as usize * mailbox_bytes(math)
}

/// A chunk's sums of fixed-point posteriors, `[step][column]`.
#[derive(CubeType)]
struct Sums {
    address: u64,
    columns: u32,
    /// Where the sum over all states of one frame is. Rounding in the recurrences makes it drift
    /// from one over thousands of frames, and dividing by it cancels that.
    mass: u64,
    #[cube(comptime)]
    space: Space,
}

#[cube]
impl Sums {
    fn at<F: Real>(&self, step: u32, column: u32) -> u64 {
        self.address + (step as u64 * self.columns as u64 + column as u64) * comptime![size_of::<F>() as u64]
    }
}

#[cube]
pub fn posteriors<F: Real>(job: &Job, #[comptime] dtype: DType, #[comptime] space: Space) {
    let units = job.sizes.posterior_units as u32;
    if CUBE_POS_X == 0 {
        await_previous_kernel();
        admit_next_kernel();
        if job.part.is_last != 0 {
            finish::<F>(job, units);
        }
        terminate!();
    }
    // The last frames' gradient is the likeliest to be in cache still.
    let chunk = job.sizes.chunks as u32 - 1 - (CUBE_POS_X - 1) / job.part.count as u32;
    let sample = job.sample_at(CUBE_POS_X - 1);
    if chunk >= sample.chunks() {
        terminate!();
    }

    let size = comptime![size_of::<F>() as u64];
    let mass = shared_memory() + comptime![mass_offset(F::DTYPE) as u64];
    let address = if comptime![space == Space::Shared] {
        mass + size
    } else {
        job.scratch.sums + job.first_cell(&sample, chunk * CHUNK as u32) * size
    };
    let sums = Sums { address, columns: job.columns(&sample), mass, space };
    let nothing = F::Bits::new(0);
    for column in range_stepped(UNIT_POS_X, sums.columns, units) {
        #[unroll]
        for step in 0..CHUNK as u32 {
            store::<F::Bits>(sums.at::<F>(step, column), nothing, space);
        }
    }
    if UNIT_POS_X == 0 {
        store::<F::Bits>(mass, nothing, Space::Shared);
    }
    let (plane, planes) = (UNIT_POS_X / PLANE, units / PLANE);
    let mut place = Place::new(job, &sample, plane, Direction::Forward);
    sync_cube();

    await_previous_kernel();
    admit_next_kernel();
    // A sample without posteriors is replayed all the same, so that no load waits for this one.
    let outcome = Outcome::<F>::of(job, &sample);
    let (mut first_tile, mut end_tile) = (0u32, sample.seams() + 1);
    if end_tile > planes {
        let (first, last) = visited_positions::<F>(job, &sample, chunk, units);
        first_tile = first / PLANE;
        end_tile = last / PLANE + 1;
    }
    for tile in range_stepped(first_tile + plane, end_tile, planes) {
        if tile != place.tile {
            place = Place::new(job, &sample, tile, Direction::Forward);
        }
        add_tile::<F>(job, &sample, &place, chunk, &sums);
    }
    sync_cube();
    if outcome.has_posteriors() {
        subtract::<F>(job, &sample, chunk, &sums, dtype);
    } else {
        fill::<F>(job, &sample, chunk, select(outcome.is_poisoned, constant::<F>(f64::NAN), F::new(0.0f32)), dtype);
    }
}

/// Bounds on the positions of the paths that count. In a long target they are a small part of it.
#[cube]
fn visited_positions<F: Real>(job: &Job, sample: &Sample, chunk: u32, units: u32) -> (u32, u32) {
    let alphas = job.checkpoint_at::<F>(sample, chunk + 1, Direction::Forward, 0u32);
    let betas = job.checkpoint_at::<F>(sample, chunk + 1, Direction::Backward, 0u32);
    let total = job.total::<F>(sample);
    let (mut first, mut last) = (sample.labels, 0u32);
    for start in range_stepped(UNIT_POS_X, sample.labels + 1, units * SCANNED as u32) {
        let mut exponents = Array::<F>::new(SCANNED);
        #[unroll]
        for k in 0..SCANNED {
            let offset = (start + k as u32 * units).min(sample.labels) as u64 * 2 * wide_bytes::<F>();
            let (alpha, beta) =
                (Pair::<F>::read(alphas + offset, Space::Global), Pair::<F>::read(betas + offset, Space::Global));
            exponents[k] = (alpha.blank.exponent + beta.blank.exponent).max(alpha.label.exponent + beta.label.exponent);
        }
        #[unroll]
        for k in 0..SCANNED {
            // Alpha's mantissa is below 2 and beta's below 6, so these round to nothing in fixed point.
            let is_nothing =
                exponents[k] - total.exponent < constant::<F>(comptime![-8.0 * size_of::<F>() as f64 - 2.0]);
            let position = (start + k as u32 * units).min(sample.labels);
            first = select(is_nothing, first, first.min(position));
            last = select(is_nothing, last, position);
        }
    }
    let first = reduce::<u32>(first, Combine::Min, units, 0usize);
    let last = reduce::<u32>(last, Combine::Max, units, 1usize);
    // The mailboxes take the reductions' place.
    sync_cube();
    // That was the chunk's last frame, and a path passes at most a position in each.
    (first.max(CHUNK as u32 - 1) - (CHUNK as u32 - 1), last)
}

#[cube]
fn add_tile<F: Real>(job: &Job, sample: &Sample, place: &Place, chunk: u32, sums: &Sums) {
    let mut column = place.column;
    if !job.by_class() {
        column = load::<u32>(job.first_position_at(sample, column), Space::Global);
    }
    let (shares, nothing) = (replay::<F>(job, sample, place, chunk), F::Bits::new(0));
    let mut any = shares.mass;
    #[unroll]
    for step in 0..CHUNK {
        any |= shares.of_label[step];
    }
    // A branch round each addition would take longer than it does.
    if any != nothing {
        atomic_add::<F::Bits>(sums.mass, shares.mass, Space::Shared);
        #[unroll]
        for step in 0..CHUNK {
            atomic_add::<F::Bits>(sums.at::<F>(step as u32, column), shares.of_label[step], comptime![sums.space]);
        }
    }
}

/// Writes the gradient of every class that has a posterior, a plane for each group of frames.
/// The blank's posterior is what the labels leave.
#[cube]
fn subtract<F: Real>(job: &Job, sample: &Sample, chunk: u32, sums: &Sums, #[comptime] dtype: DType) {
    let (lane, nothing, mass) = (UNIT_POS_X % PLANE, F::Bits::new(0), load::<F::Bits>(sums.mass, Space::Shared));
    let entry =
        Entry::<F> { inverse_mass: F::new(1.0f32) / F::cast_from(mass), scale: job.gradient_scale::<F>(sample) };
    let ((slot, _), blank_column) = (job.slot(sample), job.blank_column(sample));
    let first_frame = chunk * CHUNK as u32;
    let (emissions, gradient) = (job.emissions_at::<F>(sample, first_frame), job.gradient.at(first_frame, slot));
    let (steps, pitch) = ((sample.frames - first_frame).min(CHUNK as u32), sums.columns as u64 * wide_bytes::<F>());
    let planes = job.sizes.posterior_units as u32 / PLANE;

    for first_step in range_stepped(UNIT_POS_X / PLANE * GROUP as u32, steps, planes * GROUP as u32) {
        let (emissions, gradient) =
            (emissions + first_step as u64 * pitch, gradient + first_step as u64 * job.gradient.stride0);
        let own = (lane % GROUP as u32) as u64;
        let blank = Wide::<F>::read(emissions + own * pitch + blank_column as u64 * wide_bytes::<F>(), Space::Global);
        let mut of_labels = Array::<F::Bits>::new(GROUP);
        #[unroll]
        for k in 0..GROUP {
            of_labels[k] = nothing;
        }
        for column in range_stepped(lane, sums.columns, PLANE) {
            let (mut of_column, mut any) = (Array::<F::Bits>::new(GROUP), nothing);
            #[unroll]
            for k in 0..GROUP {
                of_column[k] = load::<F::Bits>(sums.at::<F>(first_step + k as u32, column), comptime![sums.space]);
                of_labels[k] += of_column[k];
                any |= of_column[k];
            }
            if column != blank_column && (any != nothing || job.by_class()) {
                let mut own_emissions = Wides::<F>::new(GROUP);
                #[unroll]
                for k in 0..GROUP {
                    let address = emissions + column as u64 * wide_bytes::<F>() + k as u64 * pitch;
                    own_emissions.set(k, Wide::<F>::read(address, Space::Global));
                }
                let of_class = gradient + job.class_of_column(sample, column) as u64 * job.gradient.stride2;
                #[unroll]
                for k in 0..GROUP {
                    let value = entry.value(job, own_emissions.get(k), of_column[k]);
                    if (first_step + k as u32) < steps && (of_column[k] != nothing || job.by_class()) {
                        write::<F>(of_class + k as u64 * job.gradient.stride0, value, dtype);
                    }
                }
            }
        }
        let mut of_blank = mass;
        #[unroll]
        for k in 0..GROUP {
            let total = reduce_lanes::<F::Bits>(of_labels[k], Combine::Sum, PLANE);
            of_blank -= select(lane == k as u32, total, nothing);
        }
        if lane < GROUP as u32 && first_step + lane < steps {
            let address = gradient + own * job.gradient.stride0 + job.sizes.blank * job.gradient.stride2;
            write::<F>(address, entry.value(job, blank, of_blank.max(nothing)), dtype);
        }
    }
}

/// What turns a sum into an entry of the gradient.
#[derive(CubeType)]
struct Entry<F: Real> {
    inverse_mass: F,
    scale: F,
}

#[cube]
impl<F: Real> Entry<F> {
    fn value(&self, job: &Job, emission: Wide<F>, sum: F::Bits) -> F {
        let probability = select(job.input_is(InputKind::Scores), F::new(0.0f32), emission.value());
        (probability - F::cast_from(sum) * self.inverse_mass) * self.scale
    }
}

/// Sets the gradient of a chunk's real frames to `value`.
#[cube]
fn fill<F: Real>(job: &Job, sample: &Sample, chunk: u32, value: F, #[comptime] dtype: DType) {
    let (slot, _) = job.slot(sample);
    let end = sample.frames.min((chunk + 1) * CHUNK as u32);
    for frame in range_stepped(chunk * CHUNK as u32 + UNIT_POS_X / PLANE, end, job.sizes.posterior_units as u32 / PLANE)
    {
        let row = job.gradient.at(frame, slot);
        for class in range_stepped(UNIT_POS_X % PLANE, job.sizes.classes as u32, PLANE) {
            write::<F>(row + class as u64 * job.gradient.stride2, value, dtype);
        }
    }
}
