//! The labels' side of a row: reading them, and counting their repeats.

use super::Job;
use super::sorted::{count_below, next_up, sort};
use super::tables::{Memory, entry};
use crate::DType;
use crate::cuda::kernel::memory::{read, write};
use crate::cuda::kernel::real::{Real, is_poison};
use crate::cuda::kernel::row::{Member, Row};
use crate::cuda::kernel::team::{Combine, in_step, reduce, sync_team};
use cubecl_core as cubecl;
use cubecl_core::prelude::*;

/// Labels that a unit fetches at once, after its first.
const TOGETHER: usize = 4;

/// Copies a row's labels and their thresholds to the tables, and returns the position of the first
/// entry that is not a class. It looks at no more than `limit` entries.
#[cube]
pub fn gather<F: Real>(
    job: &Job,
    memory: &Memory,
    member: &Member,
    row: u32,
    input: &Row,
    limit: u32,
    #[comptime] dtype: DType,
) -> u32 {
    let own_end = gather_some::<F>(job, memory, member, row, input, member.unit, limit, 1usize, dtype);
    let mut end = reduce::<u32>(own_end, Combine::Min, member.units, 0usize);
    if in_step(end, member.units) > member.units {
        let mut next = member.unit + member.units;
        while next < end {
            end = gather_some::<F>(job, memory, member, row, input, next, end, TOGETHER, dtype);
            next += member.units * TOGETHER as u32;
        }
        end = reduce::<u32>(end, Combine::Min, member.units, 5usize);
    }
    end
}

#[cube]
#[allow(clippy::too_many_arguments, reason = "CubeCL has no closures to capture them")]
fn gather_some<F: Real>(
    job: &Job,
    memory: &Memory,
    member: &Member,
    row: u32,
    input: &Row,
    first: u32,
    limit: u32,
    #[comptime] count: usize,
    #[comptime] dtype: DType,
) -> u32 {
    let (mut labels, mut scores, mut end) = (Array::<u64>::new(count), Array::<F>::new(count), limit);
    #[unroll]
    for k in 0..count {
        labels[k] = job.classes;
        if first + k as u32 * member.units < limit {
            labels[k] = job.targets.integer(row, first + k as u32 * member.units) as u64;
        }
    }
    #[unroll]
    for k in 0..count {
        scores[k] = F::new(0.0f32);
        if labels[k] < job.classes {
            scores[k] = read::<F>(input.address + labels[k] * input.step, dtype);
        }
    }
    #[unroll]
    for k in 0..count {
        let position = first + k as u32 * member.units;
        if labels[k] < job.classes {
            // The pass over the classes reports poison. Here it must only not upset the sort.
            let threshold = select(is_poison::<F>(scores[k]), F::new(0.0f32), scores[k] - F::new(1.0f32));
            memory.set::<F>(entry::<F>(memory.keys, position + 1), threshold);
            memory.set::<u32>(entry::<F>(memory.labels, position), labels[k] as u32);
        } else {
            end = end.min(position);
        }
    }
    end
}

/// What rounding a score's threshold takes from each of its terms. It is exact, and zero for a mask.
#[cube]
pub fn rounding<F: Real>(score: F) -> F {
    // Knuth's two-sum.
    let threshold = score - F::new(1.0f32);
    let from_one = threshold - score;
    let error = ((threshold - from_one) - score) + (from_one + F::new(1.0f32));
    select(error.abs() <= F::new(1.0f32), error, F::new(0.0f32))
}

/// After the ladder has settled them, rewrites each label's gradient for the number of times that it appears.
#[cube]
#[allow(clippy::too_many_arguments, reason = "CubeCL has no closures to capture them")]
pub fn count_repeats<F: Real>(
    job: &Job,
    memory: &Memory,
    member: &Member,
    row: u32,
    count: u32,
    output: &Row,
    factor: F,
    #[comptime] dtype: DType,
) {
    sync_team(member.units);
    for position in range_stepped(member.unit, count, member.units) {
        memory.set::<F>(entry::<F>(memory.keys, position + 1), as_key::<F>(job.targets.integer(row, position)));
    }
    sort::<F>(memory, member, count);
    for position in range_stepped(member.unit, count, member.units) {
        let label = job.targets.integer(row, position);
        let key = as_key::<F>(label);
        let times = count_below::<F>(memory, count, next_up::<F>(key)) - count_below::<F>(memory, count, key);
        let above = memory.get::<u32>(entry::<F>(memory.labels, position));
        let gradient = F::cast_from(above as u64 * times as u64) * -factor;
        write::<F>(output.address + label as u64 * output.step, gradient, dtype);
    }
}

/// Positive floats are ordered as their bits are.
#[cube]
fn as_key<F: Real>(label: i64) -> F {
    F::reinterpret(F::Bits::reinterpret(F::new(1.0f32)) + F::Bits::cast_from(label))
}
