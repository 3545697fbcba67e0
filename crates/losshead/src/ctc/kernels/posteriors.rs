//! The parallel part: each cube redoes one chunk from its checkpoints, and completes its gradient.
//!
//! The posteriors of equal labels are added in fixed point, where their order cannot matter.

use super::finish::{FINISH_REDUCTIONS, Outcome, finish};
use super::job::{Job, Sample};
use super::lattice::{CHUNK, Direction, Place, inbox_bytes};
use super::wide::{Pair, Wide, Wides, wide_bytes};
use crate::DType;
use crate::ctc::InputKind;
use crate::cuda::kernel::memory::write;
use crate::cuda::kernel::ptx::{PLANE, Space, atomic_add, await_previous_kernel, load, shared_memory, store};
use crate::cuda::kernel::real::{Real, constant};
use crate::cuda::kernel::row::{Combine, REDUCTION_BYTES, reduce_lanes};
use cubecl_core as cubecl;
use cubecl_core::prelude::*;

pub const POSTERIOR_UNITS: u32 = 128;
const PLANES: u32 = POSTERIOR_UNITS / PLANE;
/// Units that write one frame's gradient.
const FRAME_UNITS: u32 = POSTERIOR_UNITS / CHUNK as u32;

/// Shared memory holds the inboxes, the mass, and the sums of `columns` columns.
pub const fn posterior_shared_bytes(math: DType, columns: usize) -> usize {
    assert!(mass_offset(math) >= FINISH_REDUCTIONS * REDUCTION_BYTES);
    mass_offset(math) + (1 + CHUNK * columns) * math.size()
}

const fn mass_offset(math: DType) -> usize {
    PLANES as usize * inbox_bytes(math)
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
    if CUBE_POS_X == 0 {
        await_previous_kernel();
        finish::<F>(job, POSTERIOR_UNITS);
        terminate!();
    }
    let batch = job.sizes.batch as u32;
    let chunk = (CUBE_POS_X - 1) / batch;
    let sample = job.sample((CUBE_POS_X - 1) % batch);
    await_previous_kernel();
    let outcome = Outcome::<F>::of(job, &sample);
    if chunk >= sample.chunks() {
        terminate!();
    }
    if !outcome.has_posteriors() {
        fill::<F>(job, &sample, chunk, select(outcome.is_poisoned, constant::<F>(f64::NAN), F::new(0.0)), dtype);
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
    for column in range_stepped(UNIT_POS_X % FRAME_UNITS, sums.columns, FRAME_UNITS) {
        store::<F::Bits>(sums.at::<F>(UNIT_POS_X / FRAME_UNITS, column), nothing, space);
    }
    if UNIT_POS_X == 0 {
        store::<F::Bits>(mass, nothing, Space::Shared);
    }
    sync_cube();

    // Probability one is a quarter of the integer's range, which leaves room for the drift.
    let fixed_one = constant::<F>(comptime![2f64.powi(size as i32 * 8 - 2)]);
    let to_fixed = Wide::<F>::new(fixed_one / outcome.total.mantissa, -outcome.total.exponent);
    for tile in range_stepped(UNIT_POS_X / PLANE, sample.seams() + 1, PLANES) {
        add_tile::<F>(job, &sample, chunk, tile, to_fixed, &sums);
    }
    sync_cube();
    subtract::<F>(job, &sample, chunk, &sums, dtype);
}

/// `alpha * beta * to_fixed`, rounded.
#[cube]
fn share<F: Real>(alpha: Wide<F>, beta: Wide<F>, to_fixed: Wide<F>) -> F::Bits {
    F::Bits::cast_from(alpha.times(beta).times(to_fixed).value().round())
}

#[cube]
fn mass_of<F: Real>(alpha: Pair<F>, beta: Pair<F>, to_fixed: Wide<F>) -> F::Bits {
    share::<F>(alpha.blank, beta.blank, to_fixed) + share::<F>(alpha.label, beta.label, to_fixed)
}

#[cube]
fn checkpoint<F: Real>(
    job: &Job,
    sample: &Sample,
    boundary: u32,
    #[comptime] direction: Direction,
    position: u32,
) -> Pair<F> {
    let mut state = Pair::<F>::new(Wide::<F>::zero(), Wide::<F>::zero());
    if position <= sample.labels {
        state = Pair::<F>::read(job.checkpoint_at::<F>(sample, boundary, direction, position), Space::Global);
    }
    state
}

#[cube]
fn add_tile<F: Real>(job: &Job, sample: &Sample, chunk: u32, tile: u32, to_fixed: Wide<F>, sums: &Sums) {
    let position = tile * PLANE + UNIT_POS_X % PLANE;
    let alpha_before = checkpoint::<F>(job, sample, chunk, Direction::Forward, position);
    let beta_before = checkpoint::<F>(job, sample, chunk, Direction::Backward, position);
    let alpha_after = checkpoint::<F>(job, sample, chunk + 1, Direction::Forward, position);
    let beta_after = checkpoint::<F>(job, sample, chunk + 1, Direction::Backward, position);
    let place = Place::new::<F>(job, sample, tile);
    let mass = mass_of::<F>(alpha_before, beta_before, to_fixed);

    // No path crosses a whole tile in one chunk, so all that visit it are in it at one end.
    // Most tiles of a long target hold none that count.
    let nothing = F::Bits::new(0);
    if plane_any(mass + mass_of::<F>(alpha_after, beta_after, to_fixed) != nothing) {
        let mut emissions = Wides::<F>::new(CHUNK);
        place.label_emissions::<F>(job, sample, chunk, &mut emissions);
        let blank = place.blank_emission::<F>(job, sample, chunk);
        let from_below = place.incoming::<F>(job, sample, chunk, Direction::Forward);
        let from_above = place.incoming::<F>(job, sample, chunk, Direction::Backward);
        let mut column = place.column;
        if !job.by_class() {
            column = load::<u32>(job.first_position_at(sample, column), Space::Global);
        }
        if mass != nothing {
            atomic_add::<F::Bits>(sums.mass, mass, Space::Shared);
        }

        let alpha = place.advance::<F>(alpha_before, &emissions, blank, from_below, Direction::Forward);
        let beta = place.advance::<F>(beta_after, &emissions, blank, from_above, Direction::Backward);
        #[unroll]
        for step in 0..CHUNK {
            let posterior = share::<F>(alpha.labels.get(step), beta.labels.get(step), to_fixed);
            if posterior != nothing {
                atomic_add::<F::Bits>(sums.at::<F>(step as u32, column), posterior, comptime![sums.space]);
            }
        }
    }
}

/// Writes the gradient of every class that has a posterior. The blank's is what the labels leave.
#[cube]
fn subtract<F: Real>(job: &Job, sample: &Sample, chunk: u32, sums: &Sums, #[comptime] dtype: DType) {
    let (step, unit) = (UNIT_POS_X / FRAME_UNITS, UNIT_POS_X % FRAME_UNITS);
    let frame = chunk * CHUNK as u32 + step;
    let is_real = frame < sample.frames;
    let mass = load::<F::Bits>(sums.mass, Space::Shared);
    let entry = Entry::<F> {
        emissions: job.emissions_at::<F>(sample, frame),
        gradient: job.gradient.at(frame, sample.index),
        inverse_mass: F::new(1.0) / F::cast_from(mass),
        scale: job.gradient_scale::<F>(sample),
    };

    let nothing = F::Bits::new(0);
    let mut of_labels = nothing;
    for column in range_stepped(unit, sums.columns, FRAME_UNITS) {
        let sum = load::<F::Bits>(sums.at::<F>(step, column), comptime![sums.space]);
        of_labels += sum;
        if is_real && column != job.blank_column(sample) && (sum != nothing || job.by_class()) {
            entry.write(job, column, job.class_of_column(sample, column), sum, dtype);
        }
    }
    let of_blank = (mass - reduce_lanes::<F::Bits>(of_labels, Combine::Sum, FRAME_UNITS)).max(nothing);
    if is_real && unit == 0 {
        entry.write(job, job.blank_column(sample), job.sizes.blank as u32, of_blank, dtype);
    }
}

/// What writing an entry of one frame's gradient takes.
#[derive(CubeType)]
struct Entry<F: Real> {
    emissions: u64,
    gradient: u64,
    inverse_mass: F,
    scale: F,
}

#[cube]
impl<F: Real> Entry<F> {
    fn write(&self, job: &Job, column: u32, class: u32, sum: F::Bits, #[comptime] dtype: DType) {
        let emission = Wide::<F>::read(self.emissions + column as u64 * wide_bytes::<F>(), Space::Global);
        let probability = select(job.input_is(InputKind::Scores), F::new(0.0), emission.value());
        let value = (probability - F::cast_from(sum) * self.inverse_mass) * self.scale;
        write::<F>(self.gradient + class as u64 * job.gradient.stride2, value, dtype);
    }
}

/// Sets the gradient of a chunk's real frames to `value`.
#[cube]
fn fill<F: Real>(job: &Job, sample: &Sample, chunk: u32, value: F, #[comptime] dtype: DType) {
    let end = sample.frames.min((chunk + 1) * CHUNK as u32);
    for frame in range_stepped(chunk * CHUNK as u32 + UNIT_POS_X / PLANE, end, PLANES) {
        let row = job.gradient.at(frame, sample.index);
        for class in range_stepped(UNIT_POS_X % PLANE, job.sizes.classes as u32, PLANE) {
            write::<F>(row + class as u64 * job.gradient.stride2, value, dtype);
        }
    }
}
