//! Launches a move.

use super::Move;
use super::kernel::{MoveJob, MoveKernel};
use crate::cuda::kernel::patch::{ITEMS, Patches};
use crate::cuda::{Gpu, Queue};
use crate::{DType, Result};

/// Cubes for each multiprocessor where they may find nothing to do: starting one for each patch takes a fifth of
/// the time of the copy.
const IDLE_CUBES: u32 = 24;

fn kernels(dtype: DType) -> [MoveKernel; 3] {
    let math = dtype.math();
    [(dtype, dtype), (math, dtype), (math, math)].map(|(from, to)| MoveKernel { from, to })
}

/// Compiles what a run on this type can need.
pub fn prepare(dtype: DType, gpu: &Gpu) -> Result {
    if dtype == dtype.math() { gpu.load([kernels(dtype)[0]]).map(drop) } else { gpu.load(kernels(dtype)).map(drop) }
}

/// # Safety
///
/// The queue's context must be current, and the step's tensors and tables on its GPU must hold what it names.
pub unsafe fn move_rows(step: &Move, queue: &Queue) -> Result {
    let [function] = queue.gpu.load([MoveKernel { from: step.from.dtype, to: step.to.dtype }])?;
    let (patches, mut launch) = Patches::new([1, step.size[0], step.size[1]], ITEMS, false)?;
    let count = launch.blocks;
    if step.only_scales() {
        launch.blocks = count.min(IDLE_CUBES * queue.gpu.multiprocessors as u32);
    }
    let ignored = step.mask.and_then(|mask| mask.ignored);
    let job = MoveJob {
        patches,
        count: count.into(),
        cubes: launch.blocks.into(),
        sourced_rows: step.sourced[0] as u64,
        sourced_columns: step.sourced[1] as u64,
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cuda::compile::tests::assert_compile;
    use std::collections::HashSet;

    #[test]
    #[ignore = "needs NVRTC; scripts/check runs it"]
    fn every_variant_compiles_for_every_architecture() {
        assert_compile(DType::FLOATS.iter().flat_map(|&dtype| kernels(dtype)).collect::<HashSet<_>>());
    }
}
