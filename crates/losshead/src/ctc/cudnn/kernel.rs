//! Brings cuDNN's results in line with ours, in three launches of one kernel.

use crate::DType;
use crate::ctc::range::exact_exponent_limit;
use crate::cuda::compile::Kernel;
use crate::cuda::kernel::memory::Strided;
use crate::cuda::kernel::ptx::{PLANE, Space, load, store};
use crate::cuda::kernel::real::{Real, constant, exp, is_poison};
use crate::cuda::kernel::team::{Combine, reduce_lanes};
use crate::cuda::kernel::total::Ledger;
use bytemuck::{Pod, Zeroable};
use cubecl_core as cubecl;
use cubecl_core::ir::Scope;
use cubecl_core::prelude::*;

pub const UNITS: usize = 256;
pub const PLANES: usize = UNITS / PLANE as usize;
/// In place of the length of a target that does not fit its input.
pub const NO_PATH: i64 = -1;

#[derive(Clone, Copy)]
pub enum Phase {
    /// A plane for each frame finds its loss, if the sample was not cuDNN's.
    Frames,
    /// A plane for each sample settles its cost, and enters it in the ledger.
    Samples,
    /// A plane for each frame writes or scales its gradient.
    Gradient,
}

#[derive(CubeType, CubeLaunch, Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Job {
    pub frames: u64,
    pub batch: u64,
    pub classes: u64,
    pub phase: u64,
    pub is_mean: u64,
    pub zero_infinity: u64,
    pub costs: u64,
    /// `[sample][frame]`, for the samples that were not cuDNN's.
    pub frame_losses: u64,
    pub ledger: Ledger,
    /// `[sample][frames, labels]`.
    pub lengths: Strided,
    pub input: Strided,
    pub upstream: Strided,
    /// Absent with a reduction.
    pub sample_losses: Strided,
    pub gradient: Strided,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SettleKernel {
    pub dtype: DType,
}

impl Kernel for SettleKernel {
    type Arguments = Job;

    fn name(&self) -> &'static str {
        "losshead_ctc_after_cudnn"
    }

    fn max_block(&self) -> u32 {
        UNITS as u32
    }

    fn expand(&self, scope: &Scope, job: &JobExpand) {
        match self.dtype {
            DType::F64 => settle::expand::<f64>(scope, job),
            _ => settle::expand::<f32>(scope, job),
        }
    }
}

#[cube]
fn settle<F: Real>(job: &Job) {
    let (plane, batch) = (CUBE_POS_X * comptime![PLANES as u32] + UNIT_POS_X / PLANE, job.batch as u32);
    let (frame, sample) = (plane / batch, plane % batch);
    let (frames, labels) = (job.lengths.integer(sample, 0u32) as u32, job.lengths.integer(sample, 1u32));
    if job.phase == comptime![Phase::Samples as u64] {
        if frame == 0 {
            settle_cost::<F>(job, sample, frames, labels);
        }
    } else if job.phase == comptime![Phase::Frames as u64] {
        if frame < frames && labels <= 0 {
            let input = job.input.at(frame, sample);
            let (top, total) = softmax_terms::<F>(job, input);
            if lane() == 0 {
                let loss = top - load::<F>(input, Space::Global) + total.ln();
                store::<F>(frame_loss_at::<F>(job, sample, frame), loss, Space::Global);
            }
        }
    } else if frame < job.frames as u32 {
        settle_gradient::<F>(job, sample, frame, frame < frames, labels);
    }
}

#[cube]
fn lane() -> u32 {
    UNIT_POS_X % PLANE
}

#[cube]
fn element<F: Real>(first: u64, index: u32) -> u64 {
    first + index as u64 * comptime![size_of::<F>() as u64]
}

#[cube]
fn frame_loss_at<F: Real>(job: &Job, sample: u32, frame: u32) -> u64 {
    element::<F>(job.frame_losses, sample * job.frames as u32 + frame)
}

#[cube]
fn label_divisor(job: &Job, labels: i64) -> u32 {
    select(job.is_mean != 0 && labels > 0, labels as u32, 1)
}

/// A row's greatest value, and its sum of exponentials relative to that, which is NaN if the row is poisoned.
#[cube]
fn softmax_terms<F: Real>(job: &Job, input: u64) -> (F, F) {
    let (mut top, mut has_poison) = (F::min_value(), false.runtime());
    for class in range_stepped(lane(), job.classes as u32, PLANE) {
        let value = load::<F>(element::<F>(input, class), Space::Global);
        has_poison |= is_poison::<F>(value);
        top = max(top, value);
    }
    let top = reduce_lanes::<F>(top, Combine::Max, PLANE);
    let mut total = F::new(0.0f32);
    for class in range_stepped(lane(), job.classes as u32, PLANE) {
        total += exp::<F>(load::<F>(element::<F>(input, class), Space::Global) - top);
    }
    let total = reduce_lanes::<F>(total, Combine::Sum, PLANE).max(F::new(1.0f32));
    (top, select(plane_any(has_poison), constant::<F>(f64::NAN), total))
}

#[cube]
fn settle_cost<F: Real>(job: &Job, sample: u32, frames: u32, labels: i64) {
    let (address, infinity) = (element::<F>(job.costs, sample), constant::<f64>(f64::INFINITY));
    let mut sum = 0.0f64;
    for frame in range_stepped(lane(), select(labels <= 0, frames, 0), PLANE) {
        sum += f64::cast_from(load::<F>(frame_loss_at::<F>(job, sample, frame), Space::Global));
    }
    // Without a path the frames' losses only pass a NaN on.
    let mut cost = reduce_lanes::<f64>(sum, Combine::Sum, PLANE) + select(labels < 0, infinity, 0.0f64);
    if lane() == 0 {
        if labels > 0 {
            cost = f64::cast_from(load::<F>(address, Space::Global));
        }
        store::<F>(address, F::cast_from(cost), Space::Global);
        let loss = select(cost < 0.0 || (job.zero_infinity != 0 && cost == infinity), 0.0f64, cost);
        job.ledger.enter_loss(sample, loss / f64::cast_from(label_divisor(job, labels)));
        if job.sample_losses.is_present() {
            store::<F>(job.sample_losses.at(sample, 0u32), F::cast_from(loss), Space::Global);
        }
    }
}

#[cube]
fn settle_gradient<F: Real>(job: &Job, sample: u32, frame: u32, is_real: bool, labels: i64) {
    let cost = load::<F>(element::<F>(job.costs, sample), Space::Global);
    // As in our own kernels, a loss beyond this means that the target is masked.
    let limit = constant::<F>(comptime![exact_exponent_limit(F::PRECISION) * core::f64::consts::LN_2]);
    let samples = select(job.is_mean != 0, job.batch as u32, 1);
    let scale = job.upstream.upstream::<F>(sample) / (F::cast_from(label_divisor(job, labels)) * F::cast_from(samples));
    let (input, row) = (job.input.at(frame, sample), job.gradient.at(frame, sample));

    if is_real && cost < limit {
        if labels == 0 {
            let (top, total) = softmax_terms::<F>(job, input);
            for class in range_stepped(lane(), job.classes as u32, PLANE) {
                let probability = exp::<F>(load::<F>(element::<F>(input, class), Space::Global) - top) / total;
                let posterior = select(class == 0, F::new(1.0f32), F::new(0.0f32));
                store::<F>(element::<F>(row, class), (probability - posterior) * scale, Space::Global);
            }
        } else if scale != F::new(1.0f32) {
            for class in range_stepped(lane(), job.classes as u32, PLANE) {
                let address = element::<F>(row, class);
                store::<F>(address, load::<F>(address, Space::Global) * scale, Space::Global);
            }
        }
    } else {
        let value = select(!is_real || cost >= limit, F::new(0.0f32), constant::<F>(f64::NAN));
        for class in range_stepped(lane(), job.classes as u32, PLANE) {
            store::<F>(element::<F>(row, class), value, Space::Global);
        }
    }
}
