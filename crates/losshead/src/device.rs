//! Where work runs.

#[cfg(feature = "cuda")]
use crate::cuda;
use crate::tensor::Tensor;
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
    /// since the last check. The stream stays usable. On the CPU the call itself fails, so this covers both:
    ///
    /// ```
    /// use losshead::cross_entropy::{Batch, Options, loss};
    /// use losshead::{Error, Stream, View};
    ///
    /// let batch = Batch { input: View::from(&[0.0f32; 2]), targets: View::from(&[7]), weights: None };
    /// let stream = Stream::cpu();
    /// let result = loss(&batch, Options::default(), (&mut [0.0f32]).into(), &stream).and_then(|()| stream.check());
    /// assert!(matches!(result, Err(Error::InvalidSample { sample: 0, value: 7, .. })));
    /// ```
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

    /// The elements of a matrix of integers, row by row. For one on a GPU it waits for the stream.
    ///
    /// # Safety
    ///
    /// The tensor must be bound to the stream, with this shape.
    pub(crate) unsafe fn read_integers(&self, tensor: Tensor, [rows, columns]: [usize; 2]) -> Result<Vec<i64>> {
        let read = |host: Tensor| {
            // SAFETY: each index is within the shape, of the tensor or of its copy.
            let of_row = move |row| (0..columns).map(move |column| unsafe { host.integer(row, column) });
            (0..rows).flat_map(of_row).collect()
        };
        match &self.0 {
            #[cfg(feature = "cuda")]
            Queue::Cuda(queue) if !tensor.on_host && rows * columns > 0 => {
                let bytes = tensor.address_of([rows - 1, columns - 1, 0]) + tensor.dtype.size() - tensor.address;
                let mut copy = bytemuck::try_zeroed_vec::<i64>(bytes.div_ceil(size_of::<i64>()))
                    .map_err(|()| Error::OutOfMemory { device: Device::Cpu, bytes })?;
                // SAFETY: these bytes run from the tensor's first element to its last.
                queue.gpu.enter(|| unsafe {
                    queue.read(tensor.address, &mut bytemuck::cast_slice_mut(&mut copy)[..bytes])
                })?;
                Ok(read(Tensor { address: copy.as_ptr().expose_provenance(), ..tensor }))
            }
            _ => Ok(read(tensor)),
        }
    }

    /// The address at which the stream's device finds these values. On a GPU they are copied to `_room`.
    ///
    /// # Safety
    ///
    /// On a GPU, `_room` must be the address of enough of its memory.
    pub(crate) unsafe fn place_integers(&self, values: &[i64], _room: usize) -> Result<usize> {
        let address = values.as_ptr().expose_provenance();
        match &self.0 {
            Queue::Cpu => Ok(address),
            #[cfg(feature = "cuda")]
            Queue::Cuda(queue) => {
                let mut tensor = Tensor { address, dtype: DType::I64, on_host: true, strides: [0, 1, 0] };
                // SAFETY: the tensor is the slice, and the caller vouches for the room.
                queue.gpu.enter(|| unsafe {
                    queue.move_to_device(&mut [("lengths", &mut tensor, [1, values.len()])], _room)
                })?;
                Ok(_room)
            }
        }
    }

    /// Lends `run` a workspace for the work that it queues on this stream.
    pub(crate) fn with_workspace(&self, bytes: usize, run: impl FnOnce(ViewMut) -> Result) -> Result {
        match &self.0 {
            // SAFETY: it has no elements.
            _ if bytes == 0 => run(unsafe { ViewMut::from_raw(self.device(), DType::U8, 0, 0) }),
            _ if let Some(allocator) = self.1 => {
                let (mut run, twice) = (Some(run), || Error::invalid("allocator", "two loans", "one"));
                allocator.lend(self.device(), bytes, &mut |workspace| {
                    run.take().ok_or_else(twice)?(workspace.in_huge_pages())
                })
            }
            Queue::Cpu => {
                let mut memory = bytemuck::try_zeroed_slice_box::<u8>(bytes)
                    .map_err(|()| Error::OutOfMemory { device: Device::Cpu, bytes })?;
                run(ViewMut::from(&mut *memory).in_huge_pages())
            }
            #[cfg(feature = "cuda")]
            Queue::Cuda(queue) => queue.with_workspace(bytes, run),
        }
    }
}
