//! Sorting and searching a team's keys. Entries count from 1, and no key is NaN, -0 or +infinity.

use super::tables::{Memory, entry, index_of, skewed};
use crate::cuda::kernel::real::Real;
use crate::cuda::kernel::row::Member;
use crate::cuda::kernel::team::{in_step, sync_team};
use cubecl_core as cubecl;
use cubecl_core::prelude::*;

/// Searches that a unit runs side by side while sorting.
const TOGETHER: usize = 4;

/// One step of a binary search: moves `place` on by `stride`, though not past `last`, if the entry
/// there is below `key`.
#[cube]
pub fn climb<F: Real>(memory: &Memory, place: u32, stride: u32, last: u32, key: F) -> u32 {
    let probe = (place + stride).min(last);
    select(memory.get::<F>(probe) < key, probe, place)
}

/// The first step of a search among `count` entries: the greatest power of two up to it, or zero.
#[cube]
pub fn first_step(count: u32) -> u32 {
    select(count == 0, 0u32, (1u32 << 31) >> u32::leading_zeros(count | 1))
}

/// The place of the last entry below `key`, or of entry 0.
#[cube]
pub fn search<F: Real>(memory: &Memory, array: u32, count: u32, key: F, #[comptime] is_skewed: bool) -> u32 {
    let last = entry::<F>(array, if is_skewed { skewed(count) } else { count });
    let (mut place, mut step) = (array, first_step(count));
    while step > 0 {
        place = climb::<F>(memory, place, entry::<F>(0u32, if is_skewed { skewed(step) } else { step }), last, key);
        step /= 2;
    }
    place
}

#[cube]
pub fn next_up<F: Real>(key: F) -> F {
    let bits = F::Bits::reinterpret(key);
    F::reinterpret(bits + select(bits < F::Bits::new(0), F::Bits::new(-1), F::Bits::new(1)))
}

/// Sorts the first `count` of `memory.keys`, and returns the array that then holds them.
/// It starts and ends with a barrier.
#[cube]
pub fn sort<F: Real>(memory: &Memory, member: &Member, count: u32) -> u32 {
    let most = in_step(count, member.units);
    let (mut array, mut run) = (memory.keys, 1u32);
    sync_team(member.units);
    while run < most {
        if most <= member.units {
            merge::<F>(memory, member, array, count, run, 1usize);
        } else {
            merge::<F>(memory, member, array, count, run, TOGETHER);
        }
        sync_team(member.units);
        array = memory.other(array);
        run *= 2;
    }
    array
}

/// Merges pairs of sorted runs into the other array. Each key finds its own place: after its
/// run's earlier keys and the other run's smaller ones, the first run winning ties.
#[cube]
fn merge<F: Real>(memory: &Memory, member: &Member, array: u32, count: u32, run: u32, #[comptime] together: usize) {
    for first in range_stepped(member.unit, count, member.units * together as u32) {
        let (mut keys, mut sought) = (Array::<F>::new(together), Array::<F>::new(together));
        let (mut places, mut lasts) = (Array::<u32>::new(together), Array::<u32>::new(together));
        let mut shifts = Array::<u32>::new(together);
        #[unroll]
        for k in 0..together {
            let index = (first + k as u32 * member.units).min(count - 1);
            let other_run = ((index ^ run) & !(run - 1)).min(count);
            keys[k] = memory.get::<F>(entry::<F>(array, index + 1));
            sought[k] = select(index & run == 0, keys[k], next_up::<F>(keys[k]));
            places[k] = entry::<F>(array, other_run);
            lasts[k] = entry::<F>(array, (other_run + run).min(count));
            shifts[k] = (index & !run) + 1 - other_run;
        }
        let mut stride = entry::<F>(0u32, run);
        while stride >= entry::<F>(0u32, 1u32) {
            #[unroll]
            for k in 0..together {
                places[k] = climb::<F>(memory, places[k], stride, lasts[k], sought[k]);
            }
            stride /= 2;
        }
        #[unroll]
        for k in 0..together {
            if first + k as u32 * member.units < count {
                memory.set::<F>(entry::<F>(memory.other(array), index_of::<F>(array, places[k]) + shifts[k]), keys[k]);
            }
        }
    }
}
