//! The one pass over the whole input, and what follows from it for each class.

use super::{CHUNK, Job, JobExpand, Source};
use crate::DType;
use crate::ctc::InputKind;
use crate::ctc::align::problem::{MASKED, WILDCARD_PENALTY};
use crate::ctc::kernels::Sample;
use crate::cuda::kernel::memory::read;
use crate::cuda::kernel::ptx::{Space, load, store};
use crate::cuda::kernel::real::{Real, constant, is_poison};
use crate::cuda::kernel::row::{Member, Row, RowVariant};
use crate::cuda::kernel::softmax::{absorb_row, pool};
use cubecl_core as cubecl;
use cubecl_core::prelude::*;

/// Stores each frame's top and its log-sum, and any table of emissions.
#[cube]
pub fn emissions<F: Real>(job: &Job, #[comptime] variant: RowVariant) {
    let member = Member::new(&job.lattice.teams, variant);
    let (frame, classes) = (member.row / job.lattice.sizes.batch as u32, job.lattice.sizes.classes as u32);
    let sample = job.lattice.sample_at(member.row);
    let is_real = frame < sample.frames;
    let input = Row {
        address: job.lattice.input.at(frame, sample.index),
        step: job.lattice.input.stride2,
        length: select(is_real && job.reads_every_class != 0, classes, 0u32),
    };

    let mut values = Array::<F>::new(comptime![variant.slots()]);
    let (row_top, row_sum) = absorb_row::<F>(&member, &input, &mut values, variant);
    let (mut own_top, mut own_sum) = (row_top, row_sum);
    if is_real && job.reads_every_class == 0 {
        for position in range_stepped(member.unit, sample.labels + 1, member.units) {
            let x =
                read::<F>(input.address + job.class(&sample, position) as u64 * input.step, comptime![variant.dtype]);
            own_top = own_top.max(x);
            own_sum = select(is_poison::<F>(x), constant::<F>(f64::NAN), own_sum);
        }
    }
    let (top, sum) = pool::<F>(own_top, own_sum, member.units);
    if frame / CHUNK as u32 > sample.frames / CHUNK as u32 {
        terminate!();
    }

    let top = select(top > F::min_value(), f64::cast_from(top), constant::<f64>(f64::INFINITY));
    for class in range_stepped(member.unit, job.columns as u32, member.units) {
        let emission = job.emission_below::<F>(&sample, frame, class, top, comptime![variant.dtype]);
        store::<f64>(job.row(&sample, frame).tabled_at + class as u64 * 8, emission, Space::Global);
    }
    if member.unit == 0 {
        let of_logits = f64::cast_from(sum.max(F::new(1.0f32)).ln());
        let log_sum = select(job.lattice.input_is(InputKind::Logits), of_logits, 0.0f64);
        store::<f64>(job.top_at(&sample, frame), top, Space::Global);
        store::<f64>(
            job.top_at(&sample, frame) + 8,
            select(is_poison::<F>(sum), constant::<f64>(f64::NAN), log_sum),
            Space::Global,
        );
    }
}

/// A frame, and where the table has its emissions.
#[derive(CubeType)]
pub struct FrameRow {
    frame: u32,
    tabled_at: u64,
}

#[cube]
impl Job {
    fn frame_number(&self, sample: &Sample, frame: u32) -> u64 {
        sample.index as u64 * self.chunks * CHUNK as u64 + frame as u64
    }

    fn top_at(&self, sample: &Sample, frame: u32) -> u64 {
        self.tops + self.frame_number(sample, frame) * 16
    }

    pub fn row(&self, sample: &Sample, frame: u32) -> FrameRow {
        let row_bytes = self.columns as u32 * 8;
        let first = self.table + self.frame_number(sample, 0u32) * row_bytes as u64;
        FrameRow { frame, tabled_at: first + frame as u64 * row_bytes as u64 }
    }

    /// The input's, but -infinity for the wildcard and past the last frame.
    fn value<F: Real>(&self, sample: &Sample, frame: u32, class: u32, #[comptime] dtype: DType) -> f64 {
        let mut value = constant::<F>(f64::NEG_INFINITY);
        if frame < sample.frames && class < self.lattice.sizes.classes as u32 {
            value = read::<F>(
                self.lattice.input.at(frame, sample.index) + class as u64 * self.lattice.input.stride2,
                dtype,
            );
        }
        f64::cast_from(value)
    }

    /// The frames that fill a sample's last chunk have only the blank, which gathers both ends of the lattice in the last.
    fn emission_below<F: Real>(
        &self,
        sample: &Sample,
        frame: u32,
        class: u32,
        top: f64,
        #[comptime] dtype: DType,
    ) -> f64 {
        let least = select(is_poison::<f64>(top), 0.0f64, constant::<f64>(MASKED));
        let of_class = (self.value::<F>(sample, frame, class, dtype) - top).max(least);
        let real =
            select(class == self.lattice.sizes.classes as u32, constant::<f64>(comptime![-WILDCARD_PENALTY]), of_class);
        let closing = select(class == self.lattice.sizes.blank as u32, 0.0f64, constant::<f64>(f64::NEG_INFINITY));
        select(frame < sample.frames, real, closing)
    }

    pub fn emission<F: Real>(&self, sample: &Sample, row: &FrameRow, class: u32, #[comptime] source: Source) -> f64 {
        if comptime![source.is_tabled] {
            load::<f64>(row.tabled_at + (class * 8) as u64, Space::Global)
        } else {
            let top = load::<f64>(self.top_at(sample, row.frame), Space::Global);
            self.emission_below::<F>(sample, row.frame, class, top, comptime![source.dtype])
        }
    }

    /// What the caller is told of a class in a real frame.
    pub fn score<F: Real>(&self, sample: &Sample, frame: u32, class: u32, #[comptime] dtype: DType) -> f64 {
        let top = load::<f64>(self.top_at(sample, frame), Space::Global);
        let has_top = class == self.lattice.sizes.classes as u32 && !is_poison::<f64>(top);
        let value = select(has_top, top, self.value::<F>(sample, frame, class, dtype));
        select(self.lattice.input_is(InputKind::Logits), value - top, value)
            - load::<f64>(self.top_at(sample, frame) + 8, Space::Global)
    }
}
