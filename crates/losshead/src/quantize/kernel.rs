//! The CUDA kernel: a team for each *segment* of a row.
//!
//! A team that has a whole row measures it and converts it. Otherwise one launch measures, with
//! an atomic maximum of integers, and the next converts.

use crate::DType;
use crate::cuda::compile::Kernel;
use crate::cuda::kernel::memory::{Strided, VECTOR_BYTES, Words, magnitude_bits, pack, read, unpack, write};
use crate::cuda::kernel::ptx::{Space, fetch_update, load, store};
use crate::cuda::kernel::team::{Combine, reduce};
use bytemuck::{Pod, Zeroable};
use cubecl_core as cubecl;
use cubecl_core::ir::Scope;
use cubecl_core::prelude::*;

/// Neighbours that a unit takes at a time: one vector of FP8.
pub const ITEMS: usize = VECTOR_BYTES;
pub const MAX_UNITS: usize = 1024;

#[derive(CubeType, CubeLaunch, Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Job {
    pub input: Strided,
    pub output: Strided,
    pub scales: Strided,
    pub rows: u64,
    /// Rows in each matrix.
    pub inner: u64,
    pub length: u64,
    pub segment: u64,
    pub segments: u64,
    pub units: u64,
    pub in_cube: u64,
    pub reads_vectors: u64,
    pub writes_vectors: u64,
    pub is_shared: u64,
    pub amaxes: u64,
    /// The bits of the format's greatest number, as an f32.
    pub limit: u64,
    pub measures: u64,
    pub converts: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct QuantizeKernel {
    pub input: DType,
    pub output: DType,
}

impl Kernel for QuantizeKernel {
    type Arguments = Job;

    fn name(&self) -> &'static str {
        "losshead_quantize"
    }

    fn max_block(&self) -> u32 {
        MAX_UNITS as u32
    }

    fn expand(&self, scope: &Scope, job: &JobExpand) {
        quantize::expand(scope, job, self.input, self.output);
    }
}

#[cube]
fn quantize(job: &Job, #[comptime] input: DType, #[comptime] output: DType) {
    let (units, items) = (job.units as u32, comptime![ITEMS as u64]);
    let (team, member) = (CUBE_POS_X * job.in_cube as u32 + UNIT_POS_X / units, UNIT_POS_X % units);
    let (row, segment) = (team / job.segments as u32, team % job.segments as u32);
    let (matrix, inner, is_real) = (row / job.inner as u32, row % job.inner as u32, row < job.rows as u32);
    let (start, step) = (segment as u64 * job.segment + member as u64 * items, job.units * items);
    let end = select(is_real, min(job.length, (segment as u64 + 1) * job.segment), 0);
    let (source, destination) = (job.input.at(matrix, inner), job.output.at(matrix, inner));
    let (owner, leads) = (select(job.is_shared != 0, 0, row), is_real && member == 0);
    let shared_amax = job.amaxes + owner as u64 * 4;

    let mut amax = 0u32;
    if job.measures != 0 {
        let mut first = start;
        while first < end {
            let values = gather(job, source, first, end, input);
            #[unroll]
            for item in 0..ITEMS {
                amax = max(amax, magnitude_bits(values[item]));
            }
            first += step;
        }
        amax = reduce::<u32>(amax, Combine::Max, units, 0usize);
    } else if is_real {
        amax = load::<u32>(shared_amax, Space::Global);
    }

    if job.converts != 0 {
        // As integers, so that a NaN wins.
        let quotient = u32::reinterpret(f32::reinterpret(amax) / f32::reinterpret(job.limit as u32));
        let scale = f32::reinterpret(max(quotient, comptime![f32::MIN_POSITIVE.to_bits()].runtime()));
        if leads && segment == 0 && row == owner {
            store::<f32>(job.scales.at(matrix, inner), scale, Space::Global);
        }
        let factor = 1.0 / scale;
        let mut first = start;
        while first < end {
            let mut values = gather(job, source, first, end, input);
            #[unroll]
            for item in 0..ITEMS {
                values[item] *= factor;
            }
            if job.writes_vectors != 0 && first + items <= end {
                store::<Words>(destination + first, pack::<f32>(&values, 0usize, output), Space::Global);
            } else {
                #[unroll]
                for item in 0..ITEMS {
                    let column = first + comptime![item as u64];
                    if column < end {
                        write::<f32>(destination + column * job.output.stride2, values[item], output);
                    }
                }
            }
            first += step;
        }
    } else if leads {
        fetch_update(shared_amax, "max.u32", amax, Space::Global);
    }
}

/// The row's elements from `first` on, with zeros from `end` on.
#[cube]
fn gather(job: &Job, row: u64, first: u64, end: u64, #[comptime] dtype: DType) -> Array<f32> {
    let (address, width) = (row + first * job.input.stride2, comptime![VECTOR_BYTES / dtype.size()]);
    let mut values = Array::<f32>::new(ITEMS);
    if job.reads_vectors != 0 && first + comptime![ITEMS as u64] <= end {
        #[unroll]
        for vector in 0..comptime![ITEMS / width] {
            let words = load::<Words>(address + comptime![(vector * VECTOR_BYTES) as u64], Space::Global);
            #[unroll]
            for index in 0..width {
                values[comptime![vector * width + index]] = unpack::<f32>(words, index, dtype);
            }
        }
    } else {
        #[unroll]
        for item in 0..ITEMS {
            values[item] = 0.0;
            if first + comptime![item as u64] < end {
                values[item] = read::<f32>(address + comptime![item as u64] * job.input.stride2, dtype);
            }
        }
    }
    values
}
