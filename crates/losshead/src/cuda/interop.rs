//! Views and streams from cudarc's types.

use super::Queue;
use crate::{Device, Element, Error, Result, Stream, View, ViewMut, device};
use cudarc::driver::{CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice, SyncOnDrop};
use std::sync::Arc;

/// A buffer whose address comes with a guard that orders its use across streams.
pub trait Readable: Sync {
    fn acquire<'a>(&'a self, stream: &'a CudaStream) -> (usize, Option<SyncOnDrop<'a>>);
}

/// Like [`Readable`], for writing.
pub trait Writable: Send {
    fn acquire<'a>(&'a mut self, stream: &'a CudaStream) -> (usize, Option<SyncOnDrop<'a>>);
}

fn device_of<T>(buffer: &impl DeviceSlice<T>) -> Device {
    Device::Cuda(buffer.stream().context().ordinal())
}

macro_rules! views {
    ($access:ident, $pointer:ident, $view:ident, $buffer:ty $(, $mutable:tt)?) => {
        impl<T: Element> $access for $buffer {
            fn acquire<'a>(&'a $($mutable)? self, stream: &'a CudaStream) -> (usize, Option<SyncOnDrop<'a>>) {
                let (address, guard) = self.$pointer(stream);
                (address as usize, Some(guard))
            }
        }

        impl<'a, T: Element> From<&'a $($mutable)? $buffer> for $view<'a> {
            fn from(buffer: &'a $($mutable)? $buffer) -> Self {
                let (device, len) = (device_of(buffer), buffer.len());
                Self::cudarc(buffer, device, T::DTYPE, len)
            }
        }
    };
}
views!(Readable, device_ptr, View, CudaSlice<T>);
views!(Readable, device_ptr, View, CudaView<'_, T>);
views!(Writable, device_ptr_mut, ViewMut, CudaSlice<T>, mut);
views!(Writable, device_ptr_mut, ViewMut, CudaViewMut<'_, T>, mut);

impl Stream {
    /// Shares a cudarc stream. Runs on it order their buffers' other uses as cudarc does.
    pub fn from_cudarc(stream: &Arc<CudaStream>) -> Result<Self> {
        // SAFETY: the queue keeps the stream alive.
        let mut queue = unsafe { Queue::new(stream.context().ordinal(), stream.cu_stream().cast()) }?;
        queue.cudarc = Some(stream.clone());
        Ok(Self(device::Queue::Cuda(queue), None))
    }

    pub(crate) fn cudarc(&self, argument: &'static str) -> Result<&CudaStream> {
        match &self.0 {
            device::Queue::Cuda(Queue { cudarc: Some(stream), .. }) => Ok(stream),
            _ => Err(Error::invalid(
                argument,
                "a cudarc buffer with a raw stream",
                "a stream from `Stream::from_cudarc`, or a raw view",
            )),
        }
    }
}
