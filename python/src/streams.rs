//! Runs work where torch would: on the CPU or on its current stream.

use crate::dlpack;
use crate::error::{Raised, Result};
use losshead::{Device, Stream};
use pyo3::prelude::*;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Whether what the kernels find wrong is raised later. Backward would only repeat forward's report.
#[derive(Clone, Copy, PartialEq)]
pub enum Faults {
    Reported,
    Ignored,
}

/// A GPU's ordinal and the address of a `CUstream`.
type Key = (usize, usize, Faults);

/// Every stream that has been used. torch takes its own from a small pool, and graphs keep writing to their records.
/// The lock is held only while attached to the interpreter, so a fork cannot copy it locked.
fn streams() -> MutexGuard<'static, Vec<(Key, &'static Stream)>> {
    static STREAMS: Mutex<Vec<(Key, &Stream)>> = Mutex::new(Vec::new());
    STREAMS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn current_stream(py: Python, ordinal: usize, faults: Faults) -> Result<&'static Stream> {
    let handle = dlpack::torch().current_stream(py, ordinal)?;
    let (key, mut streams) = ((ordinal, handle.addr(), faults), streams());
    if let Some(&(_, stream)) = streams.iter().find(|(known, _)| *known == key) {
        return Ok(stream);
    }
    // SAFETY: work is queued on it only while torch names it as current.
    let stream = unsafe { Stream::from_raw(ordinal, handle) }?.with_allocator(dlpack::torch());
    let stream = &*Box::leak(Box::new(stream));
    streams.push((key, stream));
    Ok(stream)
}

/// Does `work` without the GIL.
pub fn run(
    py: Python,
    device: Device,
    faults: Faults,
    work: impl FnOnce(&Stream) -> losshead::Result + Send,
) -> Result {
    let Device::Cuda(ordinal) = device else {
        return Ok(py.detach(|| work(&Stream::cpu().with_allocator(dlpack::torch())))?);
    };
    let stream = current_stream(py, ordinal, faults)?;
    if faults == Faults::Reported && !stream.is_capturing()? {
        raise_report()?;
    }
    Ok(py.detach(|| work(stream))?)
}

/// Raises the first bad label or length that a finished kernel has reported.
#[pyfunction]
pub fn raise_report() -> Result {
    let streams = streams();
    let mut reporting = streams.iter().filter(|((.., faults), _)| *faults == Faults::Reported);
    reporting.try_for_each(|(_, stream)| stream.poll()).map_err(Raised::earlier)
}

/// The ordinals of the GPUs that have been used, with repeats.
#[pyfunction]
pub fn used_gpus() -> Vec<usize> {
    streams().iter().map(|&((ordinal, ..), _)| ordinal).collect()
}
