//! Page-locked buffers through which host labels reach the GPU.
//!
//! A copy from ordinary memory may wait for the stream. One from these buffers never does, and
//! the caller's memory is free again as soon as the call returns.

use super::driver::{Driver, Handle, NOT_READY, call};
use super::gpu::lock;
use crate::Result;
use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::sync::Mutex;

const SMALLEST: usize = 16 << 10;
/// A host that is this many bytes of one buffer size ahead of the GPU waits for it.
const IN_FLIGHT: usize = 4 << 20;

struct Buffer {
    address: usize,
    bytes: usize,
    /// Recorded after the last copy from the buffer.
    copied: Handle,
}

/// The buffers that are not being filled, the longest unused first. Sizes are powers of two.
#[derive(Default)]
pub struct Staging(Mutex<VecDeque<Buffer>>);

impl Staging {
    /// Queues a copy of `count` values to the device.
    ///
    /// # Safety
    ///
    /// The stream's context must be current, and `destination` must have room for the values.
    pub unsafe fn upload(
        &self,
        driver: &Driver,
        stream: Handle,
        destination: usize,
        count: usize,
        fill: impl FnOnce(&mut [MaybeUninit<i64>]),
    ) -> Result {
        let bytes = count * size_of::<i64>();
        let buffer = driver.outside_capture(|| self.idle_buffer(driver, bytes.max(SMALLEST).next_power_of_two()))?;
        // SAFETY: the buffer is ours alone, idle, aligned and large enough.
        let queued = unsafe {
            fill(std::slice::from_raw_parts_mut(buffer.address as *mut _, count));
            call!(driver, cuMemcpyHtoDAsync_v2(destination, buffer.address, bytes, stream))
                .and_then(|()| call!(driver, cuEventRecord(buffer.copied, stream)))
        };
        lock(&self.0).push_back(buffer);
        queued
    }

    fn idle_buffer(&self, driver: &Driver, bytes: usize) -> Result<Buffer> {
        const DISABLE_TIMING: u32 = 2;
        let mut buffers = lock(&self.0);
        if let Some(oldest) = buffers.iter().position(|buffer| buffer.bytes == bytes) {
            // SAFETY: the event is live.
            let busy = unsafe { (driver.api.cuEventQuery)(buffers[oldest].copied) } == NOT_READY;
            if !busy || buffers.iter().filter(|buffer| buffer.bytes == bytes).count() * bytes >= IN_FLIGHT {
                let buffer = buffers.remove(oldest).expect("it was just found");
                drop(buffers);
                if busy {
                    // SAFETY: the event is live.
                    unsafe { call!(driver, cuEventSynchronize(buffer.copied)) }?;
                }
                return Ok(buffer);
            }
        }
        drop(buffers);
        let mut copied = Handle::default();
        // SAFETY: the pointer is to a live handle.
        unsafe { call!(driver, cuEventCreate(&mut copied, DISABLE_TIMING)) }?;
        Ok(Buffer { address: driver.leak_pinned(bytes)?, bytes, copied })
    }
}
