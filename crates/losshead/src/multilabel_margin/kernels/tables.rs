//! A team's working memory: three arrays with an entry for each label, and the marks.

use super::{Job, REDUCTIONS};
use crate::cuda::kernel::ptx::{Space, load, shared_memory, store};
use crate::cuda::kernel::real::Real;
use crate::cuda::kernel::row::{Member, RowPlan};
use crate::cuda::kernel::team::REDUCTION_BYTES;
use bytemuck::{Pod, Zeroable};
use cubecl_core as cubecl;
use cubecl_core::prelude::*;

/// Sizes, for one team.
#[derive(CubeType, CubeLaunch, Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Tables {
    /// The most labels.
    pub capacity: u64,
    /// Rounds whose labels are marked at a time, in a word for each unit and round.
    pub window: u64,
    array_bytes: u64,
    ladder_bytes: u64,
    pub bytes: u64,
}

impl Tables {
    pub fn new(rows: &RowPlan, capacity: usize, window: usize) -> Self {
        // Entries count from 1, and gathering may write one more than fit.
        let bytes_through = |last: usize| (skewed(last as u32) as usize + 1) * rows.variant.dtype.math().size();
        let (array_bytes, ladder_bytes) =
            (bytes_through(capacity + 1), bytes_through((capacity + 1).next_power_of_two()));
        let bytes = 2 * array_bytes + ladder_bytes + window * rows.team * size_of::<u32>();
        let [capacity, window, array_bytes, ladder_bytes, bytes] =
            [capacity, window, array_bytes, ladder_bytes, bytes].map(|size| size as u64);
        Self { capacity, window, array_bytes, ladder_bytes, bytes }
    }
}

/// A binary search probes at multiples of a power of two, which would all be in one bank. This
/// spreads them out, and for numbers with no bit in common it is additive.
#[cube]
pub fn skewed(index: u32) -> u32 {
    index + (index >> 5) + (index >> 10)
}

/// The inverse: 1024 is skewed to 1057, and 32 to 33.
#[cube]
pub fn unskewed(place: u32) -> u32 {
    let once = place - place / 1057;
    once - once / 33
}

/// A team's tables. A *place* in them is a 32-bit number of bytes.
#[derive(CubeType)]
pub struct Memory {
    base: u64,
    /// Keys to sort, and later the tallies.
    pub keys: u32,
    /// The sort's other array, and later the thresholds, padded to a power of two.
    pub ladder: u32,
    /// The labels, in the caller's order.
    pub labels: u32,
    pub marks: u32,
    #[cube(comptime)]
    pub space: Space,
}

/// The place of an array's entry.
#[cube]
pub fn entry<F: Real>(array: u32, index: u32) -> u32 {
    array + index * comptime![size_of::<F>() as u32]
}

/// The inverse of [`entry`].
#[cube]
pub fn index_of<F: Real>(array: u32, place: u32) -> u32 {
    (place - array) / comptime![size_of::<F>() as u32]
}

#[cube]
impl Memory {
    pub fn new(job: &Job, member: &Member, #[comptime] space: Space) -> Memory {
        let keys = if comptime![space == Space::Shared] {
            let team = UNIT_POS_X >> u32::trailing_zeros(member.units);
            shared_memory() as u32 + comptime![(REDUCTIONS * REDUCTION_BYTES) as u32] + team * job.tables.bytes as u32
        } else {
            0u32.runtime()
        };
        let (base, array) = (job.crowded_tables + CUBE_POS_X as u64 * job.tables.bytes, job.tables.array_bytes as u32);
        let ladder = keys + 2 * array;
        Memory { base, keys, labels: keys + array, ladder, marks: ladder + job.tables.ladder_bytes as u32, space }
    }

    pub fn address(&self, place: u32) -> u64 {
        if comptime![self.space == Space::Shared] { place as u64 } else { self.base + place as u64 }
    }

    pub fn get<T: CubePrimitive>(&self, place: u32) -> T {
        load::<T>(self.address(place), comptime![self.space])
    }

    pub fn set<T: CubePrimitive>(&self, place: u32, value: T) {
        store::<T>(self.address(place), value, comptime![self.space]);
    }

    /// Of `keys` and `ladder`, the one that is not `array`.
    pub fn other(&self, array: u32) -> u32 {
        self.keys + self.ladder - array
    }
}
