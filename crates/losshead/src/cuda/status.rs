//! The host's side of the record in which kernels report bad labels and lengths.

use super::Gpu;
use super::gpu::lock;
use super::kernel::status::{RECORD_WORDS, Status};
use crate::{Error, Fault, Operation, Result};
use bytemuck::Contiguous;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

const RECORD_BYTES: usize = RECORD_WORDS * size_of::<u64>();
const RECORDS_PER_ALLOCATION: usize = 64;

/// Addresses of records that no stream owns. They are never freed, since a captured graph may
/// still write to one.
#[derive(Default)]
pub struct Records(Mutex<Vec<usize>>);

/// One stream's record. A report carries its owner, so a late one from an earlier owner is ignored.
#[derive(Debug)]
pub struct Record {
    gpu: &'static Gpu,
    pub status: Status,
}

impl Record {
    /// Needs the GPU's context to be current.
    pub fn new(gpu: &'static Gpu) -> Result<Self> {
        static NEXT_OWNER: AtomicU64 = AtomicU64::new(1);
        let mut free = lock(&gpu.records.0);
        if free.is_empty() {
            let bytes = RECORDS_PER_ALLOCATION * RECORD_BYTES;
            let first = gpu.driver.leak_pinned(bytes)?;
            // SAFETY: that many bytes were just allocated.
            unsafe { (first as *mut u8).write_bytes(0, bytes) };
            free.extend((first..first + bytes).step_by(RECORD_BYTES));
        }
        let address = free.pop().expect("it was just refilled") as u64;
        Ok(Self { gpu, status: Status { address, owner: NEXT_OWNER.fetch_add(1, Ordering::Relaxed) } })
    }

    /// Takes the report, if there is one.
    pub fn take(&self) -> Result {
        // SAFETY: the record is aligned, initialised and never freed, and the host reads and
        // writes it only through atomics.
        let [owner, fields @ ..] = unsafe { &*(self.status.address as *const [AtomicU64; RECORD_WORDS]) };
        if owner.load(Ordering::Acquire) != self.status.owner {
            return Ok(());
        }
        let [operation, fault, sample, value, limit] = fields.each_ref().map(|field| field.load(Ordering::Relaxed));
        owner.store(0, Ordering::Release);
        Err(Error::InvalidSample {
            operation: Operation::from_integer(operation as u32).expect("kernels write an operation"),
            fault: Fault::from_integer(fault as u32).expect("kernels write a fault"),
            sample: sample as usize,
            value: value as i64,
            limit: limit as i64,
        })
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        lock(&self.gpu.records.0).push(self.status.address as usize);
    }
}
