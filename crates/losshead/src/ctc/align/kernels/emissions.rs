//! The one pass over the input.

use super::{CHUNK, Job};
use crate::ctc::InputKind;
use crate::ctc::align::problem::{EXTREME, WILDCARD_PENALTY};
use crate::cuda::kernel::memory::read;
use crate::cuda::kernel::ptx::{Space, store};
use crate::cuda::kernel::real::{Real, constant, is_poison};
use crate::cuda::kernel::row::{Member, Row, RowVariant};
use crate::cuda::kernel::softmax::{absorb, pool};
use cubecl_core as cubecl;
use cubecl_core::prelude::*;

/// The frames that fill a sample's last chunk have only the blank, which gathers both ends of the lattice in the last.
#[cube]
pub fn emissions<F: Real>(job: &Job, #[comptime] variant: RowVariant) {
    let member = Member::new(&job.lattice.teams, variant);
    let (frame, classes) = (member.row / job.lattice.sizes.batch as u32, job.lattice.sizes.classes as u32);
    let sample = job.lattice.sample_at(member.row);
    let is_real = frame < sample.frames;
    let input = Row {
        address: job.lattice.input.at(frame, sample.index),
        step: job.lattice.input.stride2,
        length: select(is_real, classes, 0u32),
    };

    let mut values = Array::<F>::new(comptime![variant.slots()]);
    let (mut own_top, mut own_sum) = (F::min_value(), F::new(0.0f32));
    for round in 0..member.rounds {
        member.load::<F>(&input, round, constant::<F>(f64::NEG_INFINITY), &mut values);
        let (top, sum) = absorb::<F>(&mut values, own_top, own_sum, variant);
        own_top = top;
        own_sum = sum;
    }
    let (top, sum) = pool::<F>(own_top, own_sum, member.units);
    if frame / CHUNK as u32 > sample.frames / CHUNK as u32 {
        terminate!();
    }

    let by_class = job.lattice.by_class();
    for column in range_stepped(member.unit, select(by_class, classes, sample.labels) + 1, member.units) {
        let mut class = column;
        if !by_class {
            class = job.class(&sample, column);
        }
        let mut emission = select(class == job.lattice.sizes.blank as u32, 0.0f64, constant::<f64>(f64::NEG_INFINITY));
        if is_real {
            emission = f64::cast_from(top) - constant::<f64>(WILDCARD_PENALTY);
            if class < classes {
                emission =
                    f64::cast_from(read::<F>(input.address + class as u64 * input.step, comptime![variant.dtype]));
            }
            emission = emission.max(constant::<f64>(comptime![-EXTREME])).min(constant::<f64>(EXTREME));
        }
        store::<f64>(job.emission_at(&sample, frame, column), emission, Space::Global);
    }
    if is_real && member.unit == 0 {
        let of_logits = f64::cast_from(top) + f64::cast_from(sum.max(F::new(1.0f32)).ln());
        let normalizer = select(job.lattice.input_is(InputKind::Logits), of_logits, 0.0f64);
        let address = job.normalizers + job.frame_number(&sample, frame) * 8;
        store::<f64>(address, select(is_poison::<F>(sum), constant::<f64>(f64::NAN), normalizer), Space::Global);
    }
}
