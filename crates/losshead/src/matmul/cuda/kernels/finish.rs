//! From sums to D, where cuBLASLt's epilogues do not reach.

use crate::DType;
use crate::cuda::compile::Kernel;
use crate::cuda::kernel::memory::{Strided, magnitude_bits, read, write};
use crate::cuda::kernel::patch::{ITEMS, Patches, Share, UNITS};
use crate::cuda::kernel::ptx::{Space, fetch_update, load};
use crate::cuda::kernel::real::{Real, constant, exp};
use crate::cuda::kernel::team::{Combine, reduce};
use crate::matmul::Activation;
use bytemuck::{Pod, Zeroable};
use cubecl_core as cubecl;
use cubecl_core::ir::Scope;
use cubecl_core::prelude::*;

/// C or the bias.
#[derive(CubeType, CubeLaunch, Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Addend {
    pub tensor: Strided,
    pub is_bf16: u64,
    /// The bits of an f64.
    pub weight: u64,
}

/// Any tensor but D may be absent. All have D's shape.
#[derive(CubeType, CubeLaunch, Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct FinishJob {
    pub patches: Patches,
    pub sums: Strided,
    pub a_scale: Strided,
    pub w_scale: Strided,
    /// The bits of an f64.
    pub alpha: u64,
    pub c: Addend,
    pub bias: Addend,
    pub activation: u64,
    pub d: Strided,
    pub d_scale: u64,
    /// It is raised to the greatest magnitude.
    pub amax: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FinishKernel {
    /// D's.
    pub dtype: DType,
}

impl Kernel for FinishKernel {
    type Arguments = FinishJob;

    fn name(&self) -> &'static str {
        "losshead_matmul_finish"
    }

    fn max_block(&self) -> u32 {
        UNITS as u32
    }

    fn expand(&self, scope: &Scope, job: &FinishJobExpand) {
        match self.dtype {
            DType::F64 => finish::expand::<f64>(scope, job, self.dtype),
            _ => finish::expand::<f32>(scope, job, self.dtype),
        }
    }
}

#[cube]
fn finish<F: Real>(job: &FinishJob, #[comptime] dtype: DType) {
    let share = job.patches.share(ITEMS, false);
    let mut values = Array::<F>::new(ITEMS);
    #[unroll]
    for item in 0..ITEMS {
        values[item] = F::new(0.0f32);
    }
    if job.sums.is_present() {
        add::<F>(&mut values, &share, &job.sums, F::new(1.0f32), comptime![F::DTYPE]);
        scale::<F>(&mut values, &share, &job.a_scale);
        scale::<F>(&mut values, &share, &job.w_scale);
        let alpha = F::cast_from(f64::reinterpret(job.alpha));
        #[unroll]
        for item in 0..ITEMS {
            values[item] *= alpha;
        }
    }
    add_any::<F>(&mut values, &share, &job.c);
    add_any::<F>(&mut values, &share, &job.bias);
    activate::<F>(&mut values, job.activation);

    let mut d_scale = F::new(1.0f32);
    if job.d_scale != 0 {
        d_scale = F::cast_from(load::<f32>(job.d_scale, Space::Global));
    }
    let mut amax = 0u32;
    #[unroll]
    for item in 0..ITEMS {
        if share.has(item) {
            amax = max(amax, magnitude_bits(f32::cast_from(values[item])));
            write::<F>(share.address(&job.d, item), values[item] * d_scale, dtype);
        }
    }
    if job.amax != 0 {
        let greatest = reduce::<u32>(amax, Combine::Max, comptime![UNITS as u32].runtime(), 0usize);
        if UNIT_POS_X == 0 {
            fetch_update(job.amax, "max.u32", greatest, Space::Global);
        }
    }
}

/// All loads are issued before the first is used.
#[cube]
fn gather<F: Real>(share: &Share, tensor: &Strided, #[comptime] dtype: DType) -> Array<F> {
    let mut elements = Array::<F>::new(ITEMS);
    #[unroll]
    for item in 0..ITEMS {
        elements[item] = F::new(0.0f32);
        if share.has(item) {
            elements[item] = read::<F>(share.address(tensor, item), dtype);
        }
    }
    elements
}

#[cube]
fn add<F: Real>(values: &mut Array<F>, share: &Share, tensor: &Strided, weight: F, #[comptime] dtype: DType) {
    let elements = gather::<F>(share, tensor, dtype);
    #[unroll]
    for item in 0..ITEMS {
        values[item] += weight * elements[item];
    }
}

#[cube]
fn add_any<F: Real>(values: &mut Array<F>, share: &Share, addend: &Addend) {
    if addend.tensor.is_present() {
        let weight = F::cast_from(f64::reinterpret(addend.weight));
        if addend.tensor.element_bytes > 2 {
            add::<F>(values, share, &addend.tensor, weight, comptime![F::DTYPE]);
        } else if addend.is_bf16 != 0 {
            add::<F>(values, share, &addend.tensor, weight, DType::Bf16);
        } else {
            add::<F>(values, share, &addend.tensor, weight, DType::F16);
        }
    }
}

/// Only FP8 factors have scales, so `F` is their type.
#[cube]
fn scale<F: Real>(values: &mut Array<F>, share: &Share, scales: &Strided) {
    if scales.is_present() {
        let elements = gather::<F>(share, scales, comptime![F::DTYPE]);
        #[unroll]
        for item in 0..ITEMS {
            values[item] *= elements[item];
        }
    }
}

#[cube]
fn activate<F: Real>(values: &mut Array<F>, activation: u64) {
    let (zero, one) = (F::new(0.0f32), F::new(1.0f32));
    if activation == comptime![Activation::Relu as u64] {
        #[unroll]
        for item in 0..ITEMS {
            values[item] = select(values[item] < zero, zero, values[item]);
        }
    } else if activation == comptime![Activation::GeluTanh as u64] {
        #[unroll]
        for item in 0..ITEMS {
            let x = values[item];
            let cubic = x * x * constant::<F>(comptime![Activation::GELU_CUBIC]);
            let odds = exp::<F>(-(x * (cubic + constant::<F>(comptime![Activation::GELU_LINEAR]))).abs());
            values[item] = x * select(x < zero, odds, one) / (one + odds);
        }
    }
}
