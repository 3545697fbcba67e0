//! The parallel part: each cube redoes one chunk from its checkpoints, and completes its gradient.
//!
//! The posteriors of equal labels are added in fixed point, where their order cannot matter.

use super::finish::{FINISH_REDUCTIONS, Outcome, finish};
use super::job::{Job, Sample};
use super::recurrence::Recurrence;
use super::tile::{CHUNK, Direction, Place, mailbox, mailbox_bytes};
use super::wide::{Half, Pair, Wide, Wides, wide_bytes};
use crate::DType;
use crate::ctc::InputKind;
use crate::cuda::kernel::memory::write;
use crate::cuda::kernel::ptx::{PLANE, Space, atomic_add, await_previous_kernel, load, shared_memory, store};
use crate::cuda::kernel::real::{Real, constant, power_of_two};
use crate::cuda::kernel::team::{Combine, REDUCTION_BYTES, reduce_lanes};
use cubecl_core as cubecl;
use cubecl_core::prelude::*;

/// The most units in a cube.
pub const POSTERIOR_UNITS: u32 = 128;
/// For each plane: the blank's emissions, and what comes in from below and from above.
const MAILBOXES: u32 = 3;
/// Frames whose gradient a plane writes together, so that their loads overlap.
const GROUP: usize = 4;

/// Shared memory holds the mailboxes, the mass, and the sums of `columns` columns.
pub const fn posterior_shared_bytes(math: DType, columns: usize) -> usize {
    assert!(mass_offset(math) >= FINISH_REDUCTIONS * REDUCTION_BYTES);
    mass_offset(math) + (1 + CHUNK * columns) * math.size()
}

const fn mass_offset(math: DType) -> usize {
    (POSTERIOR_UNITS / PLANE * MAILBOXES) as usize * mailbox_bytes(math)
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
        if job.part.is_last != 0 {
            finish::<F>(job, units);
        }
        terminate!();
    }
    let chunk = (CUBE_POS_X - 1) / job.part.count as u32;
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
    sync_cube();

    await_previous_kernel();
    let outcome = Outcome::<F>::of(job, &sample);
    if !outcome.has_posteriors() {
        fill::<F>(job, &sample, chunk, select(outcome.is_poisoned, constant::<F>(f64::NAN), F::new(0.0f32)), dtype);
        terminate!();
    }
    // Probability one is a quarter of the integer's range, which leaves room for the drift.
    let fixed_one = constant::<F>(comptime![2f64.powi(size as i32 * 8 - 2)]);
    let to_fixed = Wide::<F>::new(fixed_one / outcome.total.mantissa, -outcome.total.exponent);
    for tile in range_stepped(UNIT_POS_X / PLANE, sample.seams() + 1, units / PLANE) {
        add_tile::<F>(job, &sample, chunk, tile, to_fixed, &sums);
    }
    sync_cube();
    for group in range_stepped(UNIT_POS_X / PLANE, comptime![(CHUNK / GROUP) as u32].runtime(), units / PLANE) {
        subtract::<F>(job, &sample, chunk, group * GROUP as u32, &sums, dtype);
    }
}

/// `alpha * beta * to_fixed`, rounded.
#[cube]
fn share<F: Real>(alpha: Wide<F>, beta: Wide<F>, to_fixed: Wide<F>) -> F::Bits {
    let share = alpha.times(beta).times(to_fixed);
    F::Bits::cast_from(fma(share.mantissa, power_of_two::<F>(share.exponent), F::new(0.5f32)))
}

#[cube]
fn mass_of<F: Real>(alpha: Pair<F>, beta: Pair<F>, to_fixed: Wide<F>) -> F::Bits {
    share::<F>(alpha.blank, beta.blank, to_fixed) + share::<F>(alpha.label, beta.label, to_fixed)
}

#[cube]
fn add_tile<F: Real>(job: &Job, sample: &Sample, chunk: u32, tile: u32, to_fixed: Wide<F>, sums: &Sums) {
    let place = Place::new(job, sample, tile);
    let alphas = place.checkpoints::<F>(job, sample, Direction::Forward);
    let betas = place.checkpoints::<F>(job, sample, Direction::Backward);
    let (alpha_before, alpha_after) = (alphas.state::<F>(chunk), alphas.state::<F>(chunk + 1));
    let (beta_before, beta_after) = (betas.state::<F>(chunk), betas.state::<F>(chunk + 1));
    let mass = mass_of::<F>(alpha_before, beta_before, to_fixed);

    // No path crosses a whole tile in one chunk, so all that visit it are in it at one end.
    // Most tiles of a long target hold none that count.
    let nothing = F::Bits::new(0);
    if plane_any(mass + mass_of::<F>(alpha_after, beta_after, to_fixed) != nothing) {
        let mut emissions = Wides::<F>::new(CHUNK);
        place.label_emissions::<F>(job, sample).read_steps::<F>(chunk, &mut emissions);
        let blank = Wide::<F>::read(place.blank_emissions::<F>(job, sample).at(chunk), Space::Global);
        let from_below = place.seam::<F>(job, sample, Direction::Forward, true).crossing::<F>(chunk);
        let from_above = place.seam::<F>(job, sample, Direction::Backward, true).crossing::<F>(chunk);
        let mut column = place.column;
        if !job.by_class() {
            column = load::<u32>(job.first_position_at(sample, column), Space::Global);
        }
        if mass != nothing {
            atomic_add::<F::Bits>(sums.mass, mass, Space::Shared);
        }

        let first = UNIT_POS_X / PLANE * MAILBOXES;
        let (blanks, below, above) = (mailbox::<F>(first), mailbox::<F>(first + 1), mailbox::<F>(first + 2));
        sync_plane();
        place.deliver::<F>(blank, blanks);
        place.deliver::<F>(from_below, below);
        place.deliver::<F>(from_above, above);
        sync_plane();

        let mut alpha = Recurrence::<F>::new(&place, alpha_before, blanks, below, Direction::Forward);
        let mut beta = Recurrence::<F>::new(&place, beta_after, blanks, above, Direction::Backward);
        let mut posteriors = Array::<F::Bits>::new(CHUNK);
        #[unroll]
        for turn in 0..CHUNK {
            if comptime![turn % 2 == 0] {
                alpha.collect(turn);
                beta.collect(turn);
            }
            alpha.advance(&emissions, turn, Half::Exponent);
            beta.advance(&emissions, turn, Half::Exponent);
            alpha.advance(&emissions, turn, Half::Mantissa);
            beta.advance(&emissions, turn, Half::Mantissa);
            // Once the two have crossed, each turn completes two steps and frees their registers.
            if comptime![turn >= CHUNK / 2] {
                let mirror = comptime![CHUNK - 1 - turn];
                posteriors[turn] = share::<F>(alpha.label_at(turn), beta.label_at(turn), to_fixed);
                posteriors[mirror] = share::<F>(alpha.label_at(mirror), beta.label_at(mirror), to_fixed);
            }
        }
        #[unroll]
        for step in 0..CHUNK {
            if posteriors[step] != nothing {
                atomic_add::<F::Bits>(sums.at::<F>(step as u32, column), posteriors[step], comptime![sums.space]);
            }
        }
    }
}

/// For a group of frames, one plane writes the gradient of every class that has a posterior.
/// The blank's is what the labels leave.
#[cube]
fn subtract<F: Real>(job: &Job, sample: &Sample, chunk: u32, first_step: u32, sums: &Sums, #[comptime] dtype: DType) {
    let (lane, first_frame) = (UNIT_POS_X % PLANE, chunk * CHUNK as u32 + first_step);
    let (nothing, mass) = (F::Bits::new(0), load::<F::Bits>(sums.mass, Space::Shared));
    let entry =
        Entry::<F> { inverse_mass: F::new(1.0f32) / F::cast_from(mass), scale: job.gradient_scale::<F>(sample) };
    let (slot, _) = job.slot(sample);
    let blank_frame = first_frame + lane % GROUP as u32;
    let blank = emission::<F>(job, sample, blank_frame, job.blank_column(sample));

    let mut of_labels = Array::<F::Bits>::new(GROUP);
    #[unroll]
    for k in 0..GROUP {
        of_labels[k] = nothing;
    }
    for column in range_stepped(lane, sums.columns, PLANE) {
        let mut emissions = Wides::<F>::new(GROUP);
        #[unroll]
        for k in 0..GROUP {
            emissions.set(k, emission::<F>(job, sample, first_frame + k as u32, column));
        }
        let class = job.class_of_column(sample, column);
        #[unroll]
        for k in 0..GROUP {
            let sum = load::<F::Bits>(sums.at::<F>(first_step + k as u32, column), comptime![sums.space]);
            of_labels[k] += sum;
            let (frame, value) = (first_frame + k as u32, entry.value(job, emissions.get(k), sum));
            if frame < sample.frames && column != job.blank_column(sample) && (sum != nothing || job.by_class()) {
                write::<F>(job.gradient.at(frame, slot) + class as u64 * job.gradient.stride2, value, dtype);
            }
        }
    }
    let mut of_blank = mass;
    #[unroll]
    for k in 0..GROUP {
        let total = reduce_lanes::<F::Bits>(of_labels[k], Combine::Sum, PLANE);
        of_blank -= select(lane == k as u32, total, nothing);
    }
    if lane < GROUP as u32 && blank_frame < sample.frames {
        let address = job.gradient.at(blank_frame, slot) + job.sizes.blank * job.gradient.stride2;
        write::<F>(address, entry.value(job, blank, of_blank.max(nothing)), dtype);
    }
}

#[cube]
fn emission<F: Real>(job: &Job, sample: &Sample, frame: u32, column: u32) -> Wide<F> {
    Wide::<F>::read(job.emissions_at::<F>(sample, frame) + column as u64 * wide_bytes::<F>(), Space::Global)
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
