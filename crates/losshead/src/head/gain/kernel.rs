//! Finds the gain on a GPU.

use super::Gain;
use crate::cuda::compile::Kernel;
use crate::cuda::kernel::memory::Strided;
use crate::cuda::kernel::ptx::{Space, load, store};
use crate::cuda::kernel::real::{constant, is_poison};
use crate::cuda::kernel::team::{Combine, reduce};
use bytemuck::{Pod, Zeroable};
use cubecl_core as cubecl;
use cubecl_core::ir::Scope;
use cubecl_core::prelude::*;

pub const GAIN_UNITS: u32 = 1024;

#[derive(CubeType, CubeLaunch, Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct GainJob {
    pub upstream: Strided,
    pub upstreams: u64,
    pub labels: Strided,
    pub inner: u64,
    pub ignored: u64,
    pub weights: Strided,
    pub classes: u64,
    pub divisor_at: u64,
    /// The bits of an f32.
    pub headroom: u64,
    pub to: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct GainKernel;

impl Kernel for GainKernel {
    type Arguments = GainJob;

    fn name(&self) -> &'static str {
        "losshead_head_gain"
    }

    fn max_block(&self) -> u32 {
        GAIN_UNITS
    }

    fn expand(&self, scope: &Scope, job: &GainJobExpand) {
        find_gain::expand(scope, job);
    }
}

#[cube]
fn greatest(job: &GainJob, tensor: &Strided, count: u64, #[comptime] is_upstream: bool) -> f32 {
    let mut greatest = 0.0f32;
    for index in range_stepped(UNIT_POS_X, count as u32, GAIN_UNITS) {
        let magnitude = tensor.upstream::<f32>(index).abs();
        let mut counts = !is_poison::<f32>(magnitude);
        if is_upstream.runtime() && job.labels.is_present() {
            let label = job.labels.integer(index / job.inner as u32, index % job.inner as u32);
            counts = counts && label as u64 != job.ignored;
        }
        greatest = select(counts, greatest.max(magnitude), greatest);
    }
    reduce::<f32>(greatest, Combine::Max, GAIN_UNITS, comptime![usize::from(is_upstream)])
}

/// One cube, with shared memory for two reductions.
#[cube]
fn find_gain(job: &GainJob) {
    let mut room = f32::reinterpret(job.headroom as u32);
    if job.divisor_at != 0 {
        room *= f32::cast_from(load::<f64>(job.divisor_at, Space::Global)).abs();
    }
    room = room / greatest(job, &job.upstream, job.upstreams, true) / greatest(job, &job.weights, job.classes, false);
    let room = room
        .max(constant::<f32>(comptime![Gain::LEAST as f64]))
        .min(constant::<f32>(comptime![1.0 / Gain::LEAST as f64]));
    let gain = f32::reinterpret(u32::reinterpret(room) & comptime![Gain::EXPONENT]);
    if UNIT_POS_X == 0 {
        store::<f32>(job.to, 1.0 / gain, Space::Global);
    }
    for index in range_stepped(UNIT_POS_X, job.upstreams as u32, GAIN_UNITS) {
        store::<f32>(job.to + 4 + index as u64 * 4, job.upstream.upstream::<f32>(index) * gain, Space::Global);
    }
}
