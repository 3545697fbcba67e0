//! Where work runs.

#[cfg(feature = "cuda")]
use crate::cuda;
use crate::{DType, Error, Result, ViewMut};
use std::fmt;

/// A processor and its memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Device {
    /// The host.
    Cpu,
    /// The primary context of the NVIDIA GPU with this ordinal.
    Cuda(usize),
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
        }
    }
}

/// The queue that a run joins.
///
/// A CPU run is finished when it returns, and uses the current rayon pool. A CUDA run is only
/// queued; the stream owns the record in which its kernels report bad labels and lengths.
#[derive(Debug)]
pub struct Stream(pub(crate) Queue, pub(crate) Option<&'static dyn Allocator>);

/// Where easy calls get their workspace, for a framework that accounts for all memory.
pub trait Allocator: fmt::Debug + Sync {
    /// Calls `run` with `bytes` bytes on `device`. On a GPU they must stay valid for the work that
    /// `run` queues on the stream.
    fn lend(&self, device: Device, bytes: usize, run: &mut dyn FnMut(ViewMut) -> Result) -> Result;
}

#[derive(Debug)]
pub(crate) enum Queue {
    Cpu,
    #[cfg(feature = "cuda")]
    Cuda(cuda::Queue),
}

impl Stream {
    /// The calling thread, helped by the current rayon pool.
    pub const fn cpu() -> Self {
        Self(Queue::Cpu, None)
    }

    /// Borrows a `CUstream` of GPU `ordinal`. Null means the default stream.
    ///
    /// # Safety
    ///
    /// `stream` must be null or a valid stream, and stay so while the result is in use.
    #[cfg(feature = "cuda")]
    pub unsafe fn from_raw(ordinal: usize, stream: *mut std::ffi::c_void) -> Result<Self> {
        // SAFETY: the caller's duty is the same.
        Ok(Self(Queue::Cuda(unsafe { cuda::Queue::new(ordinal, stream) }?), None))
    }

    /// Makes easy calls on this stream take their workspace from `allocator`.
    pub fn with_allocator(self, allocator: &'static dyn Allocator) -> Self {
        Self(self.0, Some(allocator))
    }

    /// The device that the stream belongs to.
    pub fn device(&self) -> Device {
        match &self.0 {
            Queue::Cpu => Device::Cpu,
            #[cfg(feature = "cuda")]
            Queue::Cuda(queue) => Device::Cuda(queue.gpu.ordinal),
        }
    }

    /// Waits for queued work, and returns the first bad label or length that a kernel has met
    /// since the last check. The stream stays usable.
    pub fn check(&self) -> Result {
        match &self.0 {
            Queue::Cpu => Ok(()),
            #[cfg(feature = "cuda")]
            Queue::Cuda(queue) => queue.check(),
        }
    }

    /// [`Self::check`] without the wait: it knows only of kernels that have already run.
    pub fn poll(&self) -> Result {
        match &self.0 {
            Queue::Cpu => Ok(()),
            #[cfg(feature = "cuda")]
            Queue::Cuda(queue) => queue.poll(),
        }
    }

    /// Whether a CUDA graph is capturing the stream.
    pub fn is_capturing(&self) -> Result<bool> {
        match &self.0 {
            Queue::Cpu => Ok(false),
            #[cfg(feature = "cuda")]
            Queue::Cuda(queue) => queue.is_capturing(),
        }
    }

    /// Lends `run` a workspace for the work that it queues on this stream.
    pub(crate) fn with_workspace(&self, bytes: usize, run: impl FnOnce(ViewMut) -> Result) -> Result {
        match &self.0 {
            // SAFETY: it has no elements.
            _ if bytes == 0 => run(unsafe { ViewMut::from_raw(self.device(), DType::U8, 0, 0) }),
            _ if let Some(allocator) = self.1 => {
                let (mut run, twice) = (Some(run), || Error::invalid("allocator", "two loans", "one"));
                allocator.lend(self.device(), bytes, &mut |workspace| run.take().ok_or_else(twice)?(workspace))
            }
            Queue::Cpu => {
                let mut memory = bytemuck::try_zeroed_slice_box::<u8>(bytes)
                    .map_err(|()| Error::OutOfMemory { device: Device::Cpu, bytes })?;
                run(ViewMut::from(&mut *memory))
            }
            #[cfg(feature = "cuda")]
            Queue::Cuda(queue) => queue.with_workspace(bytes, run),
        }
    }
}
