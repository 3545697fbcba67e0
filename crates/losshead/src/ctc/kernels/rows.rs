//! The one pass over the input.

use super::job::{Job, Sample};
use super::tile::{CHUNK, Direction};
use super::wide::{Wide, wide_bytes};
use crate::ctc::InputKind;
use crate::cuda::kernel::memory::read;
use crate::cuda::kernel::ptx::{Space, admit_next_kernel, await_previous_kernel, store};
use crate::cuda::kernel::real::{Real, constant, exp, is_poison};
use crate::cuda::kernel::row::{Member, Row, RowVariant};
use crate::cuda::kernel::softmax::{absorb_row, exponentiate, pool};
use cubecl_core as cubecl;
use cubecl_core::prelude::*;

/// For each frame of each sample: stores the emissions, marks the seams as pending,
/// and writes the gradient as if every posterior were zero.
///
/// With a column for each class, `posteriors` writes the whole gradient of real frames instead.
/// A NaN or +infinity makes the blank's emission NaN, and so the target's probability.
#[cube]
pub fn rows<F: Real>(job: &Job, #[comptime] variant: RowVariant) {
    let member = Member::new(&job.teams, variant);
    let (frame, classes) = (member.row / job.part.count as u32, job.sizes.classes as u32);
    // In this order: before their own waits, the next two kernels read labels and write the workspace.
    await_previous_kernel();
    admit_next_kernel();
    let sample = job.sample_at(member.row);
    let (slot, room) = job.slot(&sample);
    if CUBE_POS_X == 0 && UNIT_POS_X == 0 {
        store::<u32>(job.scratch.ticket, 0u32, Space::Global);
    }

    let is_real = frame < sample.frames;
    let normalizes = job.input_is(InputKind::Logits);
    let has_gradient = job.gradient.is_present();
    let writes = has_gradient && frame < room && !(is_real && job.by_class());
    let input =
        Row { address: job.input.at(frame, slot), step: job.input.stride2, length: select(is_real, classes, 0u32) };
    let output = Row {
        address: job.gradient.at(frame, slot),
        step: job.gradient.stride2,
        length: select(writes, classes, 0u32),
    };

    let masked = constant::<F>(f64::NEG_INFINITY);
    let mut values = Array::<F>::new(comptime![variant.slots()]);
    let (own_top, own_sum) = absorb_row::<F>(&member, &input, &mut values, variant);
    let (row_top, row_sum) = pool::<F>(own_top, own_sum, member.units);
    let top = select(job.input_is(InputKind::LogProbs), F::new(0.0f32), row_top);
    // The sum is at least one, unless every class is masked and any divisor will do.
    let inverse_sum = select(normalizes, F::new(1.0f32) / row_sum.max(F::new(1.0f32)), F::new(1.0f32));

    if writes {
        let factor = exp::<F>(own_top - top) * inverse_sum * job.gradient_scale::<F>(&sample);
        let factor = select(is_real && !job.input_is(InputKind::Scores), factor, F::new(0.0f32));
        // The last rounds are the likeliest to be in cache still.
        for later_rounds in 0..member.rounds {
            let round = member.rounds - 1 - later_rounds;
            if comptime![variant.streamed] {
                member.load::<F>(&input, round, masked, &mut values);
                exponentiate::<F>(&mut values, own_top, variant);
            }
            #[unroll]
            for k in 0..comptime![variant.slots()] {
                values[k] *= factor;
            }
            member.store::<F>(&output, round, &values);
        }
    }

    if is_real {
        let emitter = Emitter::<F> {
            address: job.emissions_at::<F>(&sample, frame),
            top,
            normalizer: Wide::<F>::new(inverse_sum, F::new(0.0f32)).normalized(),
            row_sum,
            blank_column: job.blank_column(&sample),
        };
        if comptime![!variant.has_vectors()].runtime() && job.by_class() {
            // A short row's loads all go at once.
            member.load::<F>(&input, 0u32, masked, &mut values);
            #[unroll]
            for slot in 0..comptime![variant.slots()] {
                let class = member.index(&input, 0u32, slot);
                if class < classes {
                    emitter.emit(class, values[slot]);
                }
            }
        } else {
            for column in range_stepped(member.unit, job.columns(&sample), member.units) {
                let class = job.class_of_column(&sample, column);
                emitter.emit(column, read::<F>(input.address + class as u64 * input.step, comptime![variant.dtype]));
            }
        }
        if job.input_is(InputKind::Scores) && member.unit == 0 {
            store::<F>(job.top_at::<F>(&sample, frame), top, Space::Global);
        }
        if frame + 1 == sample.frames {
            fill_last_chunk::<F>(job, &sample, &member);
        }
        // A cube of the sweep may wait at any seam.
        if job.sizes.sweep_cubes > 1 && frame & (CHUNK as u32 - 1) == 0 {
            let seams = job.seam_at::<F>(&sample, frame / CHUNK as u32, Direction::Forward, 0u32);
            for cell in range_stepped(member.unit, 2 * sample.seams() * CHUNK as u32, member.units) {
                Wide::<F>::pending().write(seams + cell as u64 * wide_bytes::<F>(), Space::Global);
            }
        }
    }
}

/// What turns one frame's inputs into its emissions.
#[derive(CubeType)]
struct Emitter<F: Real> {
    address: u64,
    top: F,
    normalizer: Wide<F>,
    row_sum: F,
    blank_column: u32,
}

#[cube]
impl<F: Real> Emitter<F> {
    fn emit(&self, column: u32, x: F) {
        let mut emission = Wide::<F>::exp_of_difference(x, self.top).times(self.normalizer);
        let is_spoiled = column == self.blank_column && is_poison::<F>(self.row_sum);
        emission.mantissa = select(is_spoiled, self.row_sum, emission.mantissa);
        emission.write(self.address + column as u64 * wide_bytes::<F>(), Space::Global);
    }
}

/// The frames that fill the last chunk emit a blank for certain.
#[cube]
fn fill_last_chunk<F: Real>(job: &Job, sample: &Sample, member: &Member) {
    for column in range_stepped(member.unit, job.columns(sample), member.units) {
        let emission = Wide::<F>::indicator(column == job.blank_column(sample));
        for frame in sample.frames..sample.chunks() * CHUNK as u32 {
            emission.write(job.emissions_at::<F>(sample, frame) + column as u64 * wide_bytes::<F>(), Space::Global);
        }
    }
}
