//! Launches the small steps.

use super::kernels::{GAIN_UNITS, GainJob, GainKernel, MoveJob, MoveKernel};
use super::steps::{Gain, Move};
use crate::cuda::kernel::patch::{ITEMS, Patches};
use crate::cuda::kernel::team::REDUCTION_BYTES;
use crate::cuda::{Gpu, Launch, Queue};
use crate::{DType, Result};

fn kernels(dtype: DType) -> [MoveKernel; 3] {
    let math = dtype.math();
    [(dtype, dtype), (math, dtype), (math, math)].map(|(from, to)| MoveKernel { from, to })
}

/// Compiles what a run on this type can need.
pub fn prepare(dtype: DType, gpu: &Gpu) -> Result {
    if dtype == DType::F16 {
        gpu.load([GainKernel])?;
    }
    if dtype == dtype.math() { gpu.load([kernels(dtype)[0]]).map(drop) } else { gpu.load(kernels(dtype)).map(drop) }
}

/// # Safety
///
/// The queue's context must be current, and the step's tensors and tables on its GPU must hold what it names.
pub unsafe fn move_rows(step: &Move, queue: &Queue) -> Result {
    let [function] = queue.gpu.load([MoveKernel { from: step.from.dtype, to: step.to.dtype }])?;
    let (patches, launch) = Patches::new([1, step.size[0], step.size[1]], ITEMS, false)?;
    let ignored = step.mask.and_then(|mask| mask.ignored);
    let job = MoveJob {
        patches,
        sourced: step.sourced as u64,
        filler: step.filler.to_bits().into(),
        first: step.first as u64,
        table: step.table as u64,
        inner: step.inner as u64,
        gathers: step.gathers.into(),
        from: step.from.into(),
        to: step.to.into(),
        mask: step.mask.map(|mask| mask.tensor).into(),
        has_labels: ignored.is_some().into(),
        ignored: ignored.unwrap_or(0) as u64,
        factor_at: step.factor_at as u64,
        only_scales: step.only_scales().into(),
    };
    // SAFETY: the caller's duty is the same.
    unsafe { queue.launch(function, launch, &job) }
}

/// # Safety
///
/// As for [`move_rows`].
pub unsafe fn find_gain(step: &Gain, queue: &Queue) -> Result {
    let job = GainJob {
        upstream: step.upstream.0.into(),
        upstreams: step.upstream.1 as u64,
        labels: step.labels.map(|(labels, ..)| labels).into(),
        inner: step.labels.map_or(1, |(_, inner, _)| inner as u64),
        ignored: step.labels.map_or(0, |(.., ignored)| ignored as u64),
        weights: step.weights.0.into(),
        classes: step.weights.1 as u64,
        divisor_at: step.divisor_at as u64,
        headroom: step.headroom.to_bits().into(),
        to: step.to as u64,
    };
    // SAFETY: the caller's duty is the same.
    unsafe {
        queue.launch(queue.gpu.load([GainKernel])?[0], Launch::new(1, GAIN_UNITS as usize, 2 * REDUCTION_BYTES)?, &job)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cuda::compile::tests::assert_compile;
    use std::collections::HashSet;

    #[test]
    #[ignore = "needs NVRTC; scripts/check runs it"]
    fn every_variant_compiles_for_every_architecture() {
        assert_compile(DType::FLOATS.iter().flat_map(|&dtype| kernels(dtype)).collect::<HashSet<_>>());
        assert_compile([GainKernel]);
    }
}
