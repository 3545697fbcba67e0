//! Cuts rows into segments, and launches the kernel once or twice.

use super::kernel::{ITEMS, Job, MAX_UNITS, QuantizeKernel};
use super::{Problem, Run};
use crate::Result;
use crate::cuda::kernel::memory::VECTOR_BYTES;
use crate::cuda::kernel::ptx::PLANE;
use crate::cuda::kernel::team::REDUCTION_BYTES;
use crate::cuda::{FP8_ARCHITECTURE, Function, Gpu, Launch, Queue};
use crate::matmul::Scaling;
use crate::tensor::Tensor;
use crate::workspace::{Region, Regions};

const USUAL_UNITS: usize = 256;
/// Teams that keep a large GPU busy.
const MANY_ROWS: usize = 256;
const SEGMENT: usize = 2 * USUAL_UNITS * ITEMS;

#[derive(Clone, Debug)]
pub struct CudaPlan {
    function: Function<QuantizeKernel>,
    amaxes: Region,
    pub workspace_size: usize,
}

/// Whether one team for each row is quicker than a launch more.
fn takes_whole_rows(rows: usize, length: usize) -> bool {
    rows >= MANY_ROWS || length <= 2 * MAX_UNITS * ITEMS
}

impl CudaPlan {
    pub fn new(problem: &Problem, gpu: &Gpu) -> Result<Self> {
        gpu.require("FP8", FP8_ARCHITECTURE)?;
        let ([batch, inner, length], mut regions) = (problem.shape, Regions::default());
        let count = match problem.scaling {
            Scaling::Tensor => 1,
            _ if takes_whole_rows(batch * inner, length) => 0,
            _ => batch * inner,
        };
        let amaxes = regions.add(&[count, size_of::<u32>()])?;
        let [function] = gpu.load([QuantizeKernel { input: problem.input, output: problem.output }])?;
        Ok(Self { function, amaxes, workspace_size: if count == 0 { 0 } else { regions.size() } })
    }

    /// # Safety
    ///
    /// The tensors and the workspace must be bound to the plan's problem and the queue, whose context is current.
    pub unsafe fn run(&self, run: &Run, workspace: usize, queue: &Queue) -> Result {
        let ([_, inner, length], rows) = (run.shape, run.shape[0] * run.shape[1]);
        let is_whole = !run.is_shared && takes_whole_rows(rows, length);
        let segment = if is_whole { length.max(1) } else { SEGMENT };
        let (segments, most) =
            (length.div_ceil(segment).max(1), if is_whole && rows < MANY_ROWS { MAX_UNITS } else { USUAL_UNITS });
        let units = length.div_ceil(ITEMS).next_power_of_two().min(most);
        let in_cube = if units <= PLANE as usize { USUAL_UNITS / units } else { 1 };
        let launch = Launch::new((rows * segments).div_ceil(in_cube), in_cube * units, REDUCTION_BYTES)?;
        let has_vectors = |tensor: Tensor| {
            let [outer, inner, column] = tensor.strides;
            column == 1 && (tensor.address | ((outer | inner) * tensor.dtype.size())).is_multiple_of(VECTOR_BYTES)
        };
        let job = |measures: bool, converts: bool| Job {
            input: run.input.into(),
            output: run.output.into(),
            scales: run.scales.into(),
            rows: rows as u64,
            inner: inner as u64,
            length: length as u64,
            segment: segment as u64,
            segments: segments as u64,
            units: units as u64,
            in_cube: in_cube as u64,
            reads_vectors: has_vectors(run.input).into(),
            writes_vectors: has_vectors(run.output).into(),
            is_shared: run.is_shared.into(),
            amaxes: self.amaxes.within(workspace) as u64,
            limit: run.limit().to_bits().into(),
            measures: measures.into(),
            converts: converts.into(),
        };
        // SAFETY: the caller vouches for the tensors, and the plan made room for each amax that is shared.
        unsafe {
            if is_whole {
                return queue.launch(self.function, launch, &job(true, true));
            }
            queue.clear(self.amaxes.within(workspace), self.amaxes.bytes())?;
            queue.launch(self.function, launch, &job(true, false))?;
            queue.launch(self.function, launch, &job(false, true))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DType::{self, Bf16, F16, F32};
    use crate::cuda::compile::tests::assert_compile_from;

    #[test]
    #[ignore = "needs NVRTC; scripts/check runs it"]
    fn every_variant_compiles_for_every_architecture() {
        let kernels =
            DType::FP8.iter().flat_map(|&output| [F16, Bf16, F32].map(|input| QuantizeKernel { input, output }));
        assert_compile_from(FP8_ARCHITECTURE, kernels.collect::<Vec<_>>());
    }
}
