//! What a team of units does together. A team is a power of two up to a plane, or a whole cube.
//!
//! Every lane of a plane must take part, whatever its team.

use super::ptx::{Lane, PLANE, Space, by_value, load, shared_memory, shuffle, store};
use cubecl_core as cubecl;
use cubecl_core::prelude::*;

/// Shared memory for one reduction or scan across planes.
pub const REDUCTION_BYTES: usize = PLANE as usize * size_of::<f64>();

/// How a team combines its values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Combine {
    /// Ignores NaN.
    Max,
    Min,
    Sum,
}

#[cube]
fn combine<T: Numeric>(a: T, b: T, #[comptime] how: Combine) -> T {
    match how {
        Combine::Max => max(a, b),
        Combine::Min => min(a, b),
        Combine::Sum => a + b,
    }
}

/// Combines `x` over each aligned group of `lanes` lanes, a power of two.
#[cube]
pub fn reduce_lanes<T: Numeric>(x: T, #[comptime] how: Combine, lanes: u32) -> T {
    let mut result = x;
    #[unroll]
    for bit in 0..comptime![PLANE.ilog2()] {
        let distance = comptime![1u32 << bit].runtime();
        let combined = combine::<T>(result, shuffle::<T>(result, Lane::Xor, distance), how);
        result = select(distance < lanes, combined, result);
    }
    result
}

/// Combines `x` over a team of `units`, in a fixed order. Each reduction of a kernel needs its
/// own `index`, which picks its shared memory, or a barrier before it uses one again.
#[cube]
pub fn reduce<T: Numeric>(x: T, #[comptime] how: Combine, units: u32, #[comptime] index: usize) -> T {
    let mut result = reduce_lanes::<T>(x, how, units);
    if units > PLANE {
        // A lane with no plane of its own adds nothing, or repeats a value for an extreme.
        let absent = if comptime![how == Combine::Sum] { T::from_int(0) } else { by_value::<T>(result) };
        result = reduce_lanes::<T>(exchange::<T>(result, absent, units, index), how, PLANE);
    }
    result
}

/// The sum of `x` over the team's earlier units, and over all of them. `index` is as in [`reduce`].
#[cube]
pub fn scan<T: Int>(x: T, units: u32, #[comptime] index: usize) -> (T, T) {
    let (lanes, nothing) = (units.min(PLANE), T::from_int(0));
    let mut through_here = x;
    #[unroll]
    for bit in 0..comptime![PLANE.ilog2()] {
        let distance = comptime![1u32 << bit].runtime();
        let below = shuffle::<T>(through_here, Lane::Below, distance);
        through_here += select(UNIT_POS_X & (lanes - 1) >= distance, below, nothing);
    }
    let mut before = through_here - x;
    let mut total = shuffle::<T>(through_here, Lane::At, (UNIT_POS_X % PLANE) | (lanes - 1));
    if units > PLANE {
        let partial = exchange::<T>(total, nothing, units, index);
        let (plane, lane) = (UNIT_POS_X / PLANE, UNIT_POS_X % PLANE);
        before += reduce_lanes::<T>(select(lane < plane, partial, nothing), Combine::Sum, PLANE);
        total = reduce_lanes::<T>(partial, Combine::Sum, PLANE);
    }
    (before, total)
}

/// Gives lane `n` the value of plane `n`, or `absent` if there is no such plane.
#[cube]
fn exchange<T: Numeric>(of_plane: T, absent: T, units: u32, #[comptime] index: usize) -> T {
    let partials = shared_memory() + comptime![(index * REDUCTION_BYTES) as u64];
    let (plane, lane) = (UNIT_POS_X / PLANE, UNIT_POS_X % PLANE);
    if lane == 0 {
        store::<T>(partials + plane as u64 * 8, of_plane, Space::Shared);
    }
    sync_cube();
    let mut value = absent;
    if lane < units / PLANE {
        value = load::<T>(partials + lane as u64 * 8, Space::Shared);
    }
    value
}

/// Orders the team's accesses to memory.
#[cube]
pub fn sync_team(units: u32) {
    if units > PLANE {
        sync_cube();
    } else {
        sync_plane();
    }
}

/// The greatest `x` among the teams that share this plane, which must loop and branch alike.
#[cube]
pub fn in_step(x: u32, units: u32) -> u32 {
    let mut greatest = x;
    if units < PLANE {
        greatest = reduce_lanes::<u32>(x, Combine::Max, PLANE);
    }
    greatest
}
