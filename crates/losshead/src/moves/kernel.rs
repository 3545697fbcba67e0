//! The small steps on a GPU. `steps.rs` describes them.

use super::steps::Gain;
use crate::DType;
use crate::cuda::compile::Kernel;
use crate::cuda::kernel::memory::{Strided, read, write};
use crate::cuda::kernel::patch::{ITEMS, Patches, UNITS};
use crate::cuda::kernel::ptx::{Space, load, store};
use crate::cuda::kernel::real::{Real, constant, is_poison};
use crate::cuda::kernel::team::{Combine, reduce};
use bytemuck::{Pod, Zeroable};
use cubecl_core as cubecl;
use cubecl_core::ir::Scope;
use cubecl_core::prelude::*;

pub const GAIN_UNITS: u32 = 1024;

#[derive(CubeType, CubeLaunch, Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct MoveJob {
    pub patches: Patches,
    pub sourced: u64,
    /// The bits of an f32.
    pub filler: u64,
    pub first: u64,
    pub table: u64,
    pub inner: u64,
    pub gathers: u64,
    pub from: Strided,
    pub to: Strided,
    pub mask: Strided,
    /// The mask holds labels, of which this one is dropped, and not lengths.
    pub has_labels: u64,
    pub ignored: u64,
    pub factor_at: u64,
    pub only_scales: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MoveKernel {
    pub from: DType,
    pub to: DType,
}

impl Kernel for MoveKernel {
    type Arguments = MoveJob;

    fn name(&self) -> &'static str {
        "losshead_head_move"
    }

    fn max_block(&self) -> u32 {
        UNITS as u32
    }

    fn expand(&self, scope: &Scope, job: &MoveJobExpand) {
        match self.to {
            DType::F64 => move_rows::expand::<f64>(scope, job, self.from, self.to),
            _ => move_rows::expand::<f32>(scope, job, self.from, self.to),
        }
    }
}

#[cube]
fn move_rows<F: Real>(job: &MoveJob, #[comptime] from: DType, #[comptime] to: DType) {
    let share = job.patches.share(ITEMS, false);
    let (mut is_sourced, mut number) = (share.row < job.sourced as u32, job.first as u32 + share.row);
    if is_sourced && job.table != 0 {
        number = load::<u64>(job.table + number as u64 * 8, Space::Global) as u32;
    }
    let (outer, inner, gathers) = (number / job.inner as u32, number % job.inner as u32, job.gathers != 0);
    if is_sourced && job.mask.is_present() {
        let has_labels = job.has_labels != 0;
        let integer = job.mask.integer(outer, select(has_labels, inner, 0u32));
        is_sourced = select(has_labels, integer as u64 != job.ignored, (inner as i64) < integer);
    }
    let source = select(gathers, job.from.at(outer, inner), job.from.at(0u32, share.row));
    let destination = select(gathers, job.to.at(0u32, share.row), job.to.at(outer, inner));
    let mut factor = F::new(1.0f32);
    if job.factor_at != 0 {
        factor = load::<F>(job.factor_at, Space::Global);
    }
    if job.only_scales != 0 && factor == F::new(1.0f32) {
        terminate!();
    }

    let mut values = Array::<F>::new(ITEMS);
    #[unroll]
    for item in 0..ITEMS {
        values[item] = F::cast_from(f32::reinterpret(job.filler as u32));
        if is_sourced && share.has(item) {
            values[item] = read::<F>(source + share.column(item) as u64 * job.from.stride2, from);
        }
    }
    #[unroll]
    for item in 0..ITEMS {
        if share.has(item) {
            write::<F>(destination + share.column(item) as u64 * job.to.stride2, values[item] * factor, to);
        }
    }
}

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
