//! Sorting and searching a team's keys. Entries count from 1, and no key is NaN, -0 or +infinity.

use super::tables::{Memory, entry, index_of};
use crate::cuda::kernel::ptx::{Lane, PLANE, shuffle};
use crate::cuda::kernel::real::{Real, constant};
use crate::cuda::kernel::row::Member;
use crate::cuda::kernel::team::{in_step, sync_team};
use cubecl_core as cubecl;
use cubecl_core::prelude::*;

/// Keys that a unit holds when there are more keys than units.
const HELD: usize = 8;
/// Searches that a unit then runs side by side.
const TOGETHER: usize = 4;

/// One step of a binary search: moves `place` on by `stride`, though not past `last`, if the entry
/// there is below `key`.
#[cube]
fn climb<F: Real>(memory: &Memory, place: u32, stride: u32, last: u32, key: F) -> u32 {
    let probe = (place + stride).min(last);
    select(memory.get::<F>(probe) < key, probe, place)
}

/// The first step of a search among `count` entries: the greatest power of two up to it, or one.
#[cube]
pub fn first_step(count: u32) -> u32 {
    (1u32 << 31) >> u32::leading_zeros(count | 1)
}

/// How many of the first `count` sorted keys are below `key`.
#[cube]
pub fn count_below<F: Real>(memory: &Memory, count: u32, key: F) -> u32 {
    let (mut place, mut step) = (memory.keys, first_step(count));
    while step > 0 {
        place = climb::<F>(memory, place, entry::<F>(0u32, step), entry::<F>(memory.keys, count), key);
        step /= 2;
    }
    index_of::<F>(memory.keys, place)
}

#[cube]
pub fn next_up<F: Real>(key: F) -> F {
    let bits = F::Bits::reinterpret(key);
    F::reinterpret(bits + select(bits < F::Bits::new(0), F::Bits::new(-1), F::Bits::new(1)))
}

/// Sorts the first `count` of `memory.keys`. It starts and ends with a barrier.
#[cube]
pub fn sort<F: Real>(memory: &Memory, member: &Member, count: u32) {
    let most = in_step(count, member.units);
    sync_team(member.units);
    if most <= member.units {
        sort_by::<F>(memory, member, count, most, 1usize, 1usize);
    } else {
        sort_by::<F>(memory, member, count, most, HELD, TOGETHER);
    }
}

/// Each plane sorts a run in its registers, and then the runs are merged.
#[cube]
fn sort_by<F: Real>(
    memory: &Memory,
    member: &Member,
    count: u32,
    most: u32,
    #[comptime] held: usize,
    #[comptime] together: usize,
) {
    let lanes = member.units.min(PLANE);
    let mut run = lanes * held as u32;
    // Each merge changes arrays, and the last must end in `keys`.
    let merges = u32::leading_zeros(run - 1) - u32::leading_zeros(most.max(run) - 1);
    let mut array = select(merges & 1 == 0, memory.keys, memory.ladder);
    let first_lane = member.unit - member.unit % PLANE;
    for block in range_stepped(first_lane * held as u32, most, member.units * held as u32) {
        let (first, mut keys) = (block + member.unit % PLANE * held as u32, Array::<F>::new(held));
        #[unroll]
        for k in 0..held {
            keys[k] = constant::<F>(f64::INFINITY);
            if first + (k as u32) < count {
                keys[k] = memory.get::<F>(entry::<F>(memory.keys, first + k as u32 + 1));
            }
        }
        bitonic::<F>(&mut keys, lanes.min(most.div_ceil(held as u32)), held);
        #[unroll]
        for k in 0..held {
            if first + (k as u32) < count {
                memory.set::<F>(entry::<F>(array, first + k as u32 + 1), keys[k]);
            }
        }
    }
    sync_team(member.units);
    for _ in 0..merges {
        merge::<F>(memory, member, array, count, run, together);
        sync_team(member.units);
        array = memory.other(array);
        run *= 2;
    }
}

/// Sorts the keys of each aligned group of at least `lanes` lanes, with a lane's own adjacent.
/// Two sorted halves are joined by comparing mirror images, then keys half as far apart each time.
#[cube]
fn bitonic<F: Real>(keys: &mut Array<F>, lanes: u32, #[comptime] held: usize) {
    #[unroll]
    for bits in 0..comptime![held.ilog2() as usize] {
        order_own::<F>(keys, comptime![(2usize << bits) - 1], held);
        finish_own::<F>(keys, bits, held);
    }
    let mut half = 1u32.runtime();
    while half < lanes {
        order_across::<F>(keys, 2 * half - 1, half, comptime![held - 1], held);
        let mut distance = half / 2;
        while distance > 0 {
            order_across::<F>(keys, distance, distance, 0usize, held);
            distance /= 2;
        }
        finish_own::<F>(keys, comptime![held.ilog2() as usize], held);
        half *= 2;
    }
}

#[cube]
fn finish_own<F: Real>(keys: &mut Array<F>, #[comptime] bits: usize, #[comptime] held: usize) {
    #[unroll]
    for done in 0..bits {
        order_own::<F>(keys, comptime![1usize << (bits - 1 - done)], held);
    }
}

/// Orders each two of a lane's keys whose indices differ in the bits `apart`.
#[cube]
fn order_own<F: Real>(keys: &mut Array<F>, #[comptime] apart: usize, #[comptime] held: usize) {
    #[unroll]
    for low in 0..held {
        let high = comptime![low ^ apart];
        if comptime![low < high] {
            let (least, greatest) = (keys[low].min(keys[high]), keys[low].max(keys[high]));
            keys[low] = least;
            keys[high] = greatest;
        }
    }
}

/// The same between lanes that differ in `lanes_apart`, of which `top` is the highest bit.
#[cube]
fn order_across<F: Real>(
    keys: &mut Array<F>,
    lanes_apart: u32,
    top: u32,
    #[comptime] apart: usize,
    #[comptime] held: usize,
) {
    let mut theirs = Array::<F>::new(held);
    #[unroll]
    for k in 0..held {
        theirs[k] = shuffle::<F>(keys[comptime![k ^ apart]], Lane::Xor, lanes_apart);
    }
    #[unroll]
    for k in 0..held {
        keys[k] = select(UNIT_POS_X & top == 0, keys[k].min(theirs[k]), keys[k].max(theirs[k]));
    }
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
