//! The labels' side of a row: reading them, laying out their thresholds, and their gradient.

use super::Job;
use super::sorted::{next_up, search, sort};
use super::tables::{Memory, entry, index_of, skewed, unskewed};
use crate::DType;
use crate::cuda::kernel::memory::{read, write};
use crate::cuda::kernel::real::{Real, is_poison};
use crate::cuda::kernel::row::{Member, Row};
use crate::cuda::kernel::team::{Combine, reduce, scan, sync_team};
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
    let mut end = gather_some::<F>(job, memory, member, row, input, member.unit, limit, 1usize, dtype);
    let mut next = member.unit + member.units;
    while next < end {
        end = gather_some::<F>(job, memory, member, row, input, next, end, TOGETHER, dtype);
        next += member.units * TOGETHER as u32;
    }
    reduce::<u32>(end, Combine::Min, member.units, 0usize)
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
        scores[k] = F::new(0.0);
        if labels[k] < job.classes {
            scores[k] = read::<F>(input.address + labels[k] * input.step, dtype);
        }
    }
    #[unroll]
    for k in 0..count {
        let position = first + k as u32 * member.units;
        if labels[k] < job.classes {
            // The pass over the classes reports poison. Here it must only not upset the sort.
            let threshold = select(is_poison::<F>(scores[k]), F::new(0.0), scores[k] - F::new(1.0));
            memory.set::<F>(entry::<F>(memory.keys, position + 1), threshold);
            memory.set::<u32>(entry::<F>(memory.labels, position), labels[k] as u32);
        } else {
            end = end.min(position);
        }
    }
    end
}

/// A row's thresholds in order, and a tally for each. Both arrays are skewed.
#[derive(CubeType)]
pub struct Ladder {
    pub count: u32,
    pub thresholds: u32,
    /// First the classes of each rank, and later those of that rank or more.
    pub tallies: u32,
}

#[cube]
impl Ladder {
    /// Needs a barrier before it is used.
    pub fn new<F: Real>(memory: &Memory, member: &Member, count: u32) -> Ladder {
        let tallies = sort::<F>(memory, member, count);
        let thresholds = memory.other(tallies);
        for rank in range_stepped(member.unit, count + 1, member.units) {
            let mut threshold = F::new(0.0);
            if rank > 0 {
                threshold = memory.get::<F>(entry::<F>(tallies, rank));
            }
            memory.set::<F>(entry::<F>(thresholds, skewed(rank)), threshold);
        }
        sync_team(member.units);
        for rank in range_stepped(member.unit, count + 1, member.units) {
            memory.set::<u32>(entry::<F>(tallies, skewed(rank)), 0u32);
        }
        Ladder { count, thresholds, tallies }
    }

    fn tally_at<F: Real>(&self, rank: u32) -> u32 {
        entry::<F>(self.tallies, skewed(rank))
    }

    /// Makes the tallies cumulative, and returns this unit's share of the loss that lies between
    /// thresholds: each class above threshold r has r - 1 terms that span the gap below it.
    pub fn accumulate<F: Real>(&self, memory: &Memory, member: &Member) -> f64 {
        let share = (self.count + member.units - 1) >> u32::trailing_zeros(member.units);
        let (first, end) = (1 + member.unit * share, 1 + self.count.min((member.unit + 1) * share));
        let mut own = 0u32;
        for rank in first..end {
            own += memory.get::<u32>(self.tally_at::<F>(rank));
        }
        let (before, total) = scan::<u32>(own, member.units, 2usize);
        let (mut above, mut loss) = (total - before, 0.0f64);
        for rank in first..end {
            let tally = memory.get::<u32>(self.tally_at::<F>(rank));
            memory.set::<u32>(self.tally_at::<F>(rank), above);
            let upper = memory.get::<F>(entry::<F>(self.thresholds, skewed(rank)));
            let lower = memory.get::<F>(entry::<F>(self.thresholds, skewed(rank - 1)));
            let terms = f64::cast_from(above as u64 * (rank - 1) as u64);
            // An infinite gap with no terms, or one between two infinities, adds nothing.
            loss +=
                select(terms > 0.0 && upper > lower, terms * (f64::cast_from(upper) - f64::cast_from(lower)), 0.0f64);
            above -= tally;
        }
        sync_team(member.units);
        loss
    }

    /// Finds how many classes are above each label's threshold, and leaves that in place of the
    /// label. It writes each label's gradient as if none were repeated, if `output` has a length.
    /// Returns this unit's share of what rounding the thresholds took from the loss.
    pub fn settle<F: Real>(
        &self,
        memory: &Memory,
        member: &Member,
        input: &Row,
        output: &Row,
        factor: F,
        #[comptime] dtype: DType,
    ) -> f64 {
        let mut loss = 0.0f64;
        for position in range_stepped(member.unit, self.count, member.units) {
            let label = memory.get::<u32>(entry::<F>(memory.labels, position));
            let score = read::<F>(input.address + label as u64 * input.step, dtype);
            let threshold = score - F::new(1.0);
            let below = unskewed(index_of::<F>(
                self.thresholds,
                search::<F>(memory, self.thresholds, self.count, threshold, true),
            ));
            // Only poison can be above every threshold, its own included.
            let above = memory.get::<u32>(self.tally_at::<F>(self.count.min(below + 1)));
            memory.set::<u32>(entry::<F>(memory.labels, position), above);
            let rounding = f64::cast_from(threshold) - f64::cast_from(score) + 1.0;
            loss += select(threshold >= F::min_value(), f64::cast_from(above) * rounding, 0.0f64);
            if output.length > 0 {
                write::<F>(output.address + label as u64 * output.step, F::cast_from(above) * -factor, dtype);
            }
        }
        loss
    }
}

/// After [`Ladder::settle`], rewrites each label's gradient for the number of times that it appears.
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
    let sorted = sort::<F>(memory, member, count);
    for position in range_stepped(member.unit, count, member.units) {
        let label = job.targets.integer(row, position);
        let key = as_key::<F>(label);
        let first = search::<F>(memory, sorted, count, key, false);
        let times = index_of::<F>(first, search::<F>(memory, sorted, count, next_up::<F>(key), false));
        let above = memory.get::<u32>(entry::<F>(memory.labels, position));
        let gradient = F::cast_from(above as u64 * times as u64) * -factor;
        write::<F>(output.address + label as u64 * output.step, gradient, dtype);
    }
}

/// Positive floats are ordered as their bits are.
#[cube]
fn as_key<F: Real>(label: i64) -> F {
    F::reinterpret(F::Bits::reinterpret(F::new(1.0)) + F::Bits::cast_from(label))
}
