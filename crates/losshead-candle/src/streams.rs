//! The library's stream for each of candle's devices.

use candle_core::{Device, Error, Result};
use losshead::Stream;

/// Which of a device's two status records its kernels report to. Backward would only repeat forward's report.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Faults {
    Reported,
    Ignored,
}

/// Lends `work` the device's stream.
pub fn with_stream(device: &Device, _faults: Faults, work: impl FnOnce(&Stream) -> Result<()>) -> Result<()> {
    match device {
        Device::Cpu => work(&Stream::cpu()),
        #[cfg(feature = "cuda")]
        Device::Cuda(gpu) => work(&*cuda::stream(gpu, _faults)?),
        _ => Err(unserved(device.location())),
    }
}

pub fn unserved(place: candle_core::DeviceLocation) -> Error {
    Error::wrap(format!("losshead serves the CPU, and CUDA with its `cuda` feature, but got a tensor on {place:?}"))
}

/// Waits for the device, and returns the first bad label or length that a loss has met on it.
///
/// Without this call, a later loss returns it. Either way it is returned once.
pub fn check(device: &Device) -> Result<()> {
    with_stream(device, Faults::Reported, |stream| stream.check().map_err(Error::wrap))
}

#[cfg(feature = "cuda")]
mod cuda {
    use super::Faults;
    use candle_core::cuda::cudarc::driver::CudaStream;
    use candle_core::{CudaDevice, Error, Result};
    use losshead::Stream;
    use std::sync::{Arc, Mutex, PoisonError, Weak};

    type Known = (Weak<CudaStream>, [Arc<Stream>; 2]);

    pub fn stream(gpu: &CudaDevice, faults: Faults) -> Result<Arc<Stream>> {
        static KNOWN: Mutex<Vec<Known>> = Mutex::new(Vec::new());
        let (theirs, mut known) = (gpu.cuda_stream(), KNOWN.lock().unwrap_or_else(PoisonError::into_inner));
        // A stream that only our two hold has lost its device.
        known.retain(|(stream, ours)| stream.strong_count() > ours.len());
        if !known.iter().any(|(stream, _)| stream.as_ptr() == Arc::as_ptr(&theirs)) {
            let ours = || Stream::from_cudarc(&theirs).map(Arc::new).map_err(Error::wrap);
            known.push((Arc::downgrade(&theirs), [ours()?, ours()?]));
        }
        let (_, ours) = known.iter().find(|(stream, _)| stream.as_ptr() == Arc::as_ptr(&theirs)).expect("it was added");
        Ok(ours[faults as usize].clone())
    }
}
