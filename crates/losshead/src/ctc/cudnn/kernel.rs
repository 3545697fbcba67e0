//! Brings cuDNN's results in line with ours. It runs with a plane for each frame of each sample,
//! and then with a plane for each sample.

use crate::DType;
use crate::cuda::compile::Kernel;
use crate::cuda::kernel::memory::Strided;
use crate::cuda::kernel::ptx::{PLANE, Space, load, store};
use crate::cuda::kernel::real::{Real, constant, exp};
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

#[derive(CubeType, CubeLaunch, Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Job {
    pub frames: u64,
    pub batch: u64,
    pub classes: u64,
    /// It is the second launch.
    pub adds_up: u64,
    pub is_mean: u64,
    pub zero_infinity: u64,
    pub costs: u64,
    /// `[sample][frame]`, for empty targets.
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
    if plane >= select(job.adds_up != 0, batch, batch * job.frames as u32) {
        terminate!();
    }
    let (frame, sample, size) = (plane / batch, plane % batch, comptime![size_of::<F>() as u64]);
    let (frames, labels) = (job.lengths.integer(sample, 0u32) as u32, job.lengths.integer(sample, 1u32));
    let (lane, infinity) = (UNIT_POS_X % PLANE, constant::<F>(f64::INFINITY));
    let mut cost = select(labels == 0, F::new(0.0f32), infinity);
    if labels > 0 {
        cost = load::<F>(job.costs + sample as u64 * size, Space::Global);
    }
    let label_divisor = select(job.is_mean != 0 && labels > 0, labels as u32, 1);
    let frame_losses = job.frame_losses + sample as u64 * job.frames * size;

    if job.adds_up != 0 {
        let mut sum = 0.0f64;
        for each in range_stepped(lane, select(labels == 0, frames, 0), PLANE) {
            sum += f64::cast_from(load::<F>(frame_losses + each as u64 * size, Space::Global));
        }
        let loss = f64::cast_from(cost) + reduce_lanes::<f64>(sum, Combine::Sum, PLANE);
        let is_zero = loss < 0.0 || (job.zero_infinity != 0 && loss == constant::<f64>(f64::INFINITY));
        let loss = select(is_zero, 0.0f64, loss);
        if lane == 0 {
            job.ledger.enter_loss(sample, loss / f64::cast_from(label_divisor));
            if job.sample_losses.is_present() {
                store::<F>(job.sample_losses.at(sample, 0u32), F::cast_from(loss), Space::Global);
            }
        }
        terminate!();
    }

    let divisor = F::cast_from(label_divisor) * F::cast_from(select(job.is_mean != 0, batch, 1));
    let scale = job.upstream.upstream::<F>(sample) / divisor;
    let (row, is_used) = (job.gradient.at(frame, sample), frame < frames && cost != infinity);
    if is_used && labels == 0 {
        let loss = all_blank::<F>(job, job.input.at(frame, sample), row, scale);
        if lane == 0 {
            store::<F>(frame_losses + frame as u64 * size, loss, Space::Global);
        }
    } else if job.gradient.is_present() && (!is_used || scale != F::new(1.0f32)) {
        for class in range_stepped(lane, job.classes as u32, PLANE) {
            let (address, mut value) = (row + class as u64 * size, F::new(0.0f32));
            if is_used {
                value = load::<F>(address, Space::Global) * scale;
            }
            store::<F>(address, value, Space::Global);
        }
    }
}

/// A frame of an empty target: writes its gradient, if there is one, and returns its loss.
#[cube]
fn all_blank<F: Real>(job: &Job, input: u64, gradient: u64, scale: F) -> F {
    let (lane, classes, size) = (UNIT_POS_X % PLANE, job.classes as u32, comptime![size_of::<F>() as u64]);
    let blank = load::<F>(input, Space::Global);
    let mut top = constant::<F>(f64::NEG_INFINITY);
    for class in range_stepped(lane, classes, PLANE) {
        top = max(top, load::<F>(input + class as u64 * size, Space::Global));
    }
    let top = reduce_lanes::<F>(top, Combine::Max, PLANE);
    let mut total = F::new(0.0f32);
    for class in range_stepped(lane, classes, PLANE) {
        total += exp::<F>(load::<F>(input + class as u64 * size, Space::Global) - top);
    }
    let total = reduce_lanes::<F>(total, Combine::Sum, PLANE);
    if job.gradient.is_present() {
        for class in range_stepped(lane, classes, PLANE) {
            let probability = exp::<F>(load::<F>(input + class as u64 * size, Space::Global) - top) / total;
            let posterior = select(class == 0, F::new(1.0f32), F::new(0.0f32));
            store::<F>(gradient + class as u64 * size, (probability - posterior) * scale, Space::Global);
        }
    }
    top - blank + total.ln()
}
