//! A private stream with its own memory, on which the tuner checks and times candidates.

use super::Gpu;
use super::driver::{Driver, Handle, Owned, call};
use super::library::functions;
use crate::device::Queue;
use crate::{Result, Stream};
use std::ffi::{c_int, c_uint};
use std::ptr::with_exposed_provenance_mut;

functions!(Api in "the NVIDIA driver" {
    cuStreamCreate(*mut Handle, c_uint);
    cuStreamDestroy_v2(Handle);
    cuStreamBeginCapture_v2(Handle, c_int);
    cuStreamEndCapture(Handle, *mut Handle);
    cuGraphInstantiateWithFlags(*mut Handle, Handle, u64);
    cuGraphLaunch(Handle, Handle);
    cuGraphDestroy(Handle);
    cuGraphExecDestroy(Handle);
    cuEventDestroy_v2(Handle);
    cuEventElapsedTime(*mut f32, Handle, Handle);
    cuMemcpyDtoDAsync_v2(usize, usize, usize, Handle);
});

/// The driver's functions that only a track needs.
struct Functions {
    api: Api,
    driver: &'static Driver,
}

impl Functions {
    fn check(&self, call: &'static str, status: c_int) -> Result {
        self.driver.check(call, status)
    }
}

/// Captured work, ready to be launched.
pub struct Graph(Owned);

/// The GPU's context must be current while it lives.
pub struct Track {
    gpu: &'static Gpu,
    own: Functions,
    pub stream: Stream,
    events: [Owned; 2],
    allocations: Vec<usize>,
    handle: Owned,
}

impl Track {
    /// Lends `work` a track, with the context current.
    pub fn with<T>(gpu: &'static Gpu, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        const NON_BLOCKING: u32 = 1;
        let (driver, mut handle) = (gpu.driver, Handle::default());
        let own = Functions { api: Api::load(driver.library)?, driver };
        // SAFETY: the pointers are to live handles, and the stream outlives the `Stream` that borrows it.
        gpu.set_up(|| unsafe {
            let mut event =
                || call!(driver, cuEventCreate(&mut handle, 0)).map(|()| Owned(handle, own.api.cuEventDestroy_v2));
            let events = [event()?, event()?];
            call!(own, cuStreamCreate(&mut handle, NON_BLOCKING))?;
            let handle = Owned(handle, own.api.cuStreamDestroy_v2);
            let stream = Stream::from_raw(gpu.ordinal, with_exposed_provenance_mut(handle.0.0))?;
            work(&mut Self { gpu, own, stream, events, allocations: Vec::new(), handle })
        })
    }

    /// The memory is the track's until it ends.
    pub fn allocate(&mut self, bytes: usize) -> Result<usize> {
        let address = self.queue().allocate(bytes.max(1))?;
        self.allocations.push(address);
        Ok(address)
    }

    /// Fills `bytes` bytes with the pattern, over and over.
    ///
    /// # Safety
    ///
    /// They must be the track's.
    pub unsafe fn fill(&self, address: usize, bytes: usize, pattern: &[u8]) -> Result {
        let (driver, stream, mut filled) = (self.gpu.driver, self.handle.0, pattern.len().min(bytes));
        if filled == 0 {
            return Ok(());
        }
        // SAFETY: each copy is within the memory, and the driver is done with the pattern when the first returns.
        unsafe {
            call!(driver, cuMemcpyHtoDAsync_v2(address, pattern.as_ptr().expose_provenance(), filled, stream))?;
            while filled < bytes {
                call!(self.own, cuMemcpyDtoDAsync_v2(address + filled, address, filled.min(bytes - filled), stream))?;
                filled *= 2;
            }
        }
        Ok(())
    }

    /// # Safety
    ///
    /// The track must own as many bytes at the address.
    pub unsafe fn read(&self, address: usize, bytes: &mut [u8]) -> Result {
        // SAFETY: the caller's duty is the same.
        unsafe { self.queue().read(address, bytes) }.and_then(|()| self.stream.check())
    }

    fn queue(&self) -> &super::Queue {
        let Queue::Cuda(queue) = &self.stream.0 else { unreachable!("a track is on a GPU") };
        queue
    }

    pub fn capture(&self, work: impl FnOnce() -> Result) -> Result<Graph> {
        const RELAXED: c_int = 2;
        let (own, mut handle) = (&self.own, Handle::default());
        // SAFETY: the stream is ours, and the pointers are to a live handle.
        unsafe {
            call!(own, cuStreamBeginCapture_v2(self.handle.0, RELAXED))?;
            let (queued, ended) = (work(), call!(own, cuStreamEndCapture(self.handle.0, &mut handle)));
            let graph = ended.map(|()| Owned(handle, own.api.cuGraphDestroy));
            let graph = queued.and(graph)?;
            call!(own, cuGraphInstantiateWithFlags(&mut handle, graph.0, 0))?;
        }
        Ok(Graph(Owned(handle, own.api.cuGraphExecDestroy)))
    }

    pub fn launch(&self, graph: &Graph) -> Result {
        // SAFETY: it was captured from safe runs, on memory that the track still owns.
        unsafe { call!(self.own, cuGraphLaunch(graph.0.0, self.handle.0)) }
    }

    /// The microseconds that the GPU takes for what `work` queues. It runs twice, so that the GPU is busy at the start.
    pub fn time(&self, work: impl Fn() -> Result) -> Result<f64> {
        let (driver, [start, end], mut milliseconds) = (self.gpu.driver, self.events.each_ref().map(|it| it.0), 0.0);
        // SAFETY: the events and the stream are ours.
        unsafe {
            for event in [start, end] {
                work()?;
                call!(driver, cuEventRecord(event, self.handle.0))?;
            }
            self.stream.check()?;
            call!(self.own, cuEventElapsedTime(&mut milliseconds, start, end))?;
        }
        Ok(f64::from(milliseconds) * 1e3)
    }
}

impl Drop for Track {
    fn drop(&mut self) {
        for &address in &self.allocations {
            // SAFETY: the memory is ours, and is freed in the order of the only stream that used it.
            unsafe { (self.gpu.driver.api.cuMemFreeAsync)(address, self.handle.0) };
        }
        let _ = self.stream.check();
    }
}
