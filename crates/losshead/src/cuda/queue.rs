//! A caller's CUDA stream, and what is queued on it.

use super::compile::Kernel;
use super::driver::{Handle, LaunchAttribute, LaunchConfig, OUT_OF_MEMORY, call};
use super::kernel::status::Status;
use super::status::Record;
use super::{Function, Gpu};
use crate::tensor::Tensor;
use crate::{DType, Device, Error, Result, ViewMut};
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;

/// The size of a one-dimensional launch.
#[derive(Clone, Copy, Debug)]
pub struct Launch {
    pub blocks: u32,
    pub threads: u32,
    pub shared_bytes: u32,
    /// It may start while the kernel before it runs, and calls `await_previous_kernel` itself.
    pub starts_early: bool,
}

impl Launch {
    pub fn new(blocks: usize, threads: usize, shared_bytes: usize) -> Result<Self> {
        crate::plan::check_limit("blocks that the problem needs", blocks, i32::MAX as usize)?;
        Ok(Self {
            blocks: blocks as u32,
            threads: threads as u32,
            shared_bytes: shared_bytes as u32,
            starts_early: false,
        })
    }

    pub fn starting_early(self, starts_early: bool) -> Self {
        Self { starts_early, ..self }
    }
}

#[derive(Debug)]
pub struct Queue {
    pub gpu: &'static Gpu,
    pub(super) stream: Handle,
    record: Record,
    #[cfg(feature = "cudarc")]
    pub(super) cudarc: Option<std::sync::Arc<cudarc::driver::CudaStream>>,
}

impl Queue {
    /// # Safety
    ///
    /// `stream` must be null or valid while the queue is in use.
    pub unsafe fn new(ordinal: usize, stream: *mut c_void) -> Result<Self> {
        let (gpu, stream) = (Gpu::get(ordinal)?, Handle(stream.expose_provenance()));
        let record = gpu.enter(|| {
            let mut context = Handle::default();
            // SAFETY: the caller vouches for the stream.
            unsafe { call!(gpu.driver, cuStreamGetCtx(stream, &mut context)) }?;
            if context != gpu.context {
                let expected = format!("one in the primary context of cuda:{ordinal}");
                return Err(Error::invalid("stream", "a stream of another context", expected));
            }
            Record::new(gpu)
        })?;
        Ok(Self {
            gpu,
            stream,
            record,
            #[cfg(feature = "cudarc")]
            cudarc: None,
        })
    }

    pub fn status(&self) -> Status {
        self.record.status
    }

    pub fn wait(&self) -> Result {
        // SAFETY: the stream is valid.
        self.gpu.enter(|| unsafe { call!(self.gpu.driver, cuStreamSynchronize(self.stream)) })
    }

    pub fn check(&self) -> Result {
        self.wait().and_then(|()| self.poll())
    }

    pub fn poll(&self) -> Result {
        self.record.take()
    }

    pub fn is_capturing(&self) -> Result<bool> {
        let mut status = 0;
        // SAFETY: the stream is valid.
        self.gpu.enter(|| unsafe { call!(self.gpu.driver, cuStreamIsCapturing(self.stream, &mut status)) })?;
        Ok(status != 0)
    }

    /// In stream order. The context must be current.
    pub(super) fn allocate(&self, bytes: usize) -> Result<usize> {
        let (driver, pool, mut address) = (self.gpu.driver, self.gpu.pool()?, 0);
        // SAFETY: the stream is valid, and the pointer is to a live integer.
        match unsafe { (driver.api.cuMemAllocFromPoolAsync)(&mut address, bytes, pool, self.stream) } {
            OUT_OF_MEMORY => Err(Error::OutOfMemory { device: Device::Cuda(self.gpu.ordinal), bytes }),
            status => driver.check("cuMemAllocFromPoolAsync", status).map(|()| address),
        }
    }

    pub fn with_workspace(&self, bytes: usize, run: impl FnOnce(ViewMut) -> Result) -> Result {
        self.gpu.enter(|| {
            let address = self.allocate(bytes)?;
            // SAFETY: the memory is ours from its allocation to its release, both in stream order.
            unsafe {
                let result = run(ViewMut::from_raw(Device::Cuda(self.gpu.ordinal), DType::U8, address, bytes));
                result.and(call!(self.gpu.driver, cuMemFreeAsync(address, self.stream)))
            }
        })
    }

    /// # Safety
    ///
    /// The context must be current, and the arguments must meet the kernel's needs.
    pub unsafe fn launch<K: Kernel>(&self, function: Function<K>, size: Launch, arguments: &K::Arguments) -> Result {
        const PROGRAMMATIC_STREAM_SERIALIZATION: c_int = 6;
        let Launch { blocks, threads, shared_bytes, starts_early } = size;
        if blocks == 0 {
            return Ok(());
        }
        let mut early = LaunchAttribute { id: PROGRAMMATIC_STREAM_SERIALIZATION, padding: 0, value: [0; 16] };
        early.value[0] = 1;
        let config = LaunchConfig {
            grid: [blocks, 1, 1],
            block: [threads, 1, 1],
            shared_bytes,
            stream: self.stream,
            attributes: &early,
            attribute_count: (starts_early && self.gpu.overlaps_launches()).into(),
        };
        let mut list = [ptr::from_ref(arguments).cast_mut().cast()];
        // SAFETY: the kernel takes one argument of this layout, which the driver copies at once.
        unsafe {
            call!(self.gpu.driver, cuLaunchKernelEx(&config, function.handle, list.as_mut_ptr(), ptr::null_mut()))
        }
    }

    /// Sets device memory to zero.
    ///
    /// # Safety
    ///
    /// The context must be current, and the memory ours.
    pub unsafe fn clear(&self, address: usize, bytes: usize) -> Result {
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: the caller's duty is the same.
        unsafe { call!(self.gpu.driver, cuMemsetD8Async(address, 0, bytes, self.stream)) }
    }

    /// Waits for the stream, and copies device memory to the host.
    ///
    /// # Safety
    ///
    /// The context must be current, and that many bytes readable.
    pub unsafe fn read(&self, address: usize, bytes: &mut [u8]) -> Result {
        // SAFETY: the caller vouches for the memory, and the copy has ended before the borrow does.
        unsafe { call!(self.gpu.driver, cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr(), address, bytes.len(), self.stream)) }?;
        self.wait()
    }

    /// Copies those integer tensors that are on the host to `destination`, in one transfer, and
    /// points them at their copies. Each comes with its name and its rows and columns.
    ///
    /// # Safety
    ///
    /// The context must be current, the shapes must be the ones that the tensors were bound to,
    /// and `destination` must have room for all their elements as i64.
    pub unsafe fn move_to_device(
        &self,
        tensors: &mut [(&'static str, &mut Tensor, [usize; 2])],
        destination: usize,
    ) -> Result {
        let on_host = || tensors.iter().filter(|(_, tensor, shape)| tensor.on_host && !shape.contains(&0));
        let Some((name, ..)) = on_host().next() else { return Ok(()) };
        if self.is_capturing()? {
            return Err(Error::invalid(name, "host memory", "device memory while a graph is being captured"));
        }
        let fill = |staged: &mut [MaybeUninit<i64>]| {
            let mut staged = staged.iter_mut();
            for (_, tensor, [rows, columns]) in on_host() {
                for row in 0..*rows {
                    for (column, slot) in (0..*columns).zip(&mut staged) {
                        // SAFETY: the index is within the shape that the tensor was bound to.
                        slot.write(unsafe { tensor.integer(row, column) });
                    }
                }
            }
        };
        let count = on_host().map(|(.., [rows, columns])| rows * columns).sum();
        // SAFETY: the caller gives the context and the room.
        unsafe { self.gpu.staging.upload(self.gpu.driver, self.stream, destination, count, fill) }?;
        let mut address = destination;
        for (_, tensor, [rows, columns]) in tensors.iter_mut().filter(|(_, tensor, _)| tensor.on_host) {
            **tensor = Tensor { address, dtype: DType::I64, on_host: false, strides: [*columns, 1, 0] };
            address += *rows * *columns * size_of::<i64>();
        }
        Ok(())
    }
}
