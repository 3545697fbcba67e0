//! Launches the gain's kernel.

use super::Gain;
use super::kernel::{GAIN_UNITS, GainJob, GainKernel};
use crate::Result;
use crate::cuda::kernel::team::REDUCTION_BYTES;
use crate::cuda::{Gpu, Launch, Queue};

/// Compiles it ahead of a run.
pub fn prepare(gpu: &Gpu) -> Result {
    gpu.load([GainKernel]).map(drop)
}

/// # Safety
///
/// The queue's context must be current, and the step's tensors on its GPU must hold what it names.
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
    #[test]
    #[ignore = "needs NVRTC; scripts/check runs it"]
    fn every_variant_compiles_for_every_architecture() {
        crate::cuda::compile::tests::assert_compile([super::GainKernel]);
    }
}
