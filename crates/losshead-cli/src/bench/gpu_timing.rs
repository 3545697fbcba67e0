//! GPU time without the host's, and the host's without the GPU's.

use super::timing::{Times, median, microseconds, per_round};
use anyhow::{Context, Result};
use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaStream, result};
use std::sync::Arc;

/// Few enough calls to fit in the driver's queue, so that the host never waits.
const BURST: usize = 40;
/// Enough calls in a graph to hide the cost of starting it.
const LEAST_IN_GRAPH: usize = 8;

/// A graph replays the calls back to back, so the gaps between kernels count and the host does not.
pub fn steady(gpu: &Arc<CudaStream>, copies: usize, call: &mut dyn FnMut(usize) -> Result<()>) -> Result<Times> {
    let calls = LEAST_IN_GRAPH.next_multiple_of(copies);
    gpu.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    (0..calls).try_for_each(|turn| call(turn % copies))?;
    let graph = gpu.end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH)?;
    let graph = graph.context("nothing was captured")?;
    let round = per_round(|rounds| {
        (0..rounds).try_for_each(|_| graph.launch())?;
        Ok(gpu.synchronize()?)
    })?;
    Ok(Times { processor: round / calls as f64, host: Some(host_time(gpu, || call(0))?) })
}

fn host_time(gpu: &CudaStream, mut call: impl FnMut() -> Result<()>) -> Result<f64> {
    median(|| {
        let (queued, time) = microseconds(|| (0..BURST).try_for_each(|_| call()));
        gpu.synchronize()?;
        queued.map(|()| time / BURST as f64)
    })
}

pub fn launch_cost(gpu: &CudaStream) -> Result<f64> {
    let empty = c".version 7.0\n.target sm_75\n.address_size 64\n.visible .entry empty() { ret; }";
    // SAFETY: the text is PTX, and its kernel takes nothing and does nothing.
    unsafe {
        let function =
            result::module::get_function(result::module::load_data(empty.as_ptr().cast())?, c"empty".into())?;
        host_time(gpu, || Ok(result::launch_kernel(function, (1, 1, 1), (32, 1, 1), 0, gpu.cu_stream(), &mut [])?))
    }
}
