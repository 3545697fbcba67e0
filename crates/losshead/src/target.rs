//! The processor that a plan is made for.

use crate::cpu::InstructionSet;
#[cfg(feature = "cuda")]
use crate::cuda::Gpu;
use crate::{Backend, DType, Device, Error, Operation, Preference, Result, Sku, Stream};
use fearless_simd::Level;

#[derive(Clone, Copy, Debug)]
pub enum Target {
    Cpu(InstructionSet, Level),
    #[cfg(feature = "cuda")]
    Cuda(&'static Gpu),
}

impl Target {
    pub fn new(device: Device, preference: Preference) -> Result<Self> {
        match device {
            Device::Cpu => {
                let instructions = preference.instruction_set.unwrap_or_else(InstructionSet::fastest);
                Ok(Self::Cpu(instructions, instructions.require()?))
            }
            #[cfg(feature = "cuda")]
            Device::Cuda(ordinal) => Gpu::get(ordinal).map(Self::Cuda),
            #[cfg(not(feature = "cuda"))]
            Device::Cuda(_) => {
                Err(Error::Unavailable("this build has no CUDA back end: turn on losshead's `cuda` feature".into()))
            }
        }
    }

    pub fn device(&self) -> Device {
        match self {
            Self::Cpu(..) => Device::Cpu,
            #[cfg(feature = "cuda")]
            Self::Cuda(gpu) => Device::Cuda(gpu.ordinal),
        }
    }

    pub fn sku(&self, operation: Operation, dtype: DType, backend: Backend, variant: String) -> Sku {
        let architecture = match self {
            Self::Cpu(instructions, _) => instructions.to_string(),
            #[cfg(feature = "cuda")]
            Self::Cuda(gpu) => format!("sm_{}", gpu.architecture),
        };
        Sku { operation, dtype, architecture, backend, variant }
    }

    /// Refuses a stream of another device.
    pub fn admit(&self, stream: &Stream) -> Result {
        let (found, planned) = (stream.device(), self.device());
        if found == planned {
            return Ok(());
        }
        Err(Error::invalid("stream", format_args!("a stream on {found}"), format_args!("the plan's device, {planned}")))
    }
}
