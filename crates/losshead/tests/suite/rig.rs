//! A device to test on.

use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaGraph, CudaStream};
use losshead::cpu::InstructionSet;
use losshead::{Device, Preference, Stream};
use std::sync::Arc;

pub struct Rig {
    pub stream: Stream,
    pub preference: Preference,
    pub cudarc: Option<Arc<CudaStream>>,
}

impl Rig {
    pub fn cpu(instructions: InstructionSet) -> Self {
        Self {
            stream: Stream::cpu(),
            preference: Preference::default().with_instruction_set(instructions),
            cudarc: None,
        }
    }

    pub fn cuda(ordinal: usize) -> Self {
        let context = CudaContext::new(ordinal).unwrap();
        // SAFETY: each buffer is used on one stream only.
        unsafe { context.disable_event_tracking() };
        let stream = context.new_stream().unwrap();
        Self { stream: Stream::from_cudarc(&stream).unwrap(), preference: Preference::default(), cudarc: Some(stream) }
    }

    /// The same device, with a stream of its own.
    pub fn sibling(&self) -> Self {
        match self.stream.device() {
            Device::Cpu => Self::cpu(self.preference.instruction_set.unwrap()),
            Device::Cuda(ordinal) => Self::cuda(ordinal),
        }
    }
}

pub fn capture(rig: &Rig, work: impl FnOnce()) -> CudaGraph {
    let stream = rig.cudarc.as_ref().unwrap();
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).unwrap();
    work();
    stream.end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH).unwrap().unwrap()
}
