//! The kernels' side of the record in which they report bad labels and lengths.

use super::ptx::{Space, fence_system, load, store};
use crate::Operation;
use bytemuck::{Pod, Zeroable};
use cubecl_core as cubecl;
use cubecl_core::prelude::*;

/// A record is: owner, operation, fault, sample, value, limit.
pub const RECORD_WORDS: usize = 6;

/// A record in host memory. It holds a report when its first word is `owner`.
#[derive(CubeType, CubeLaunch, Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Status {
    pub address: u64,
    pub owner: u64,
}

#[cube]
impl Status {
    /// Writes a report, unless an earlier one is still unread. One unit of a launch may call it.
    pub fn report(&self, #[comptime] operation: Operation, fault: u32, sample: u32, value: i64, limit: u64) {
        if load::<u64>(self.address, Space::Volatile) != self.owner {
            store::<u64>(self.address + 8, comptime![operation as u64].runtime(), Space::Volatile);
            store::<u64>(self.address + 16, fault as u64, Space::Volatile);
            store::<u64>(self.address + 24, sample as u64, Space::Volatile);
            store::<i64>(self.address + 32, value, Space::Volatile);
            store::<u64>(self.address + 40, limit, Space::Volatile);
            fence_system();
            store::<u64>(self.address, self.owner, Space::Volatile);
        }
    }
}
