//! A row's thresholds in order, and a tally of the classes above each.

use super::labels::rounding;
use super::sorted::{first_step, sort};
use super::tables::{Memory, entry, index_of, skewed, unskewed};
use crate::DType;
use crate::cuda::kernel::memory::{read, write};
use crate::cuda::kernel::ptx::add_if_below;
use crate::cuda::kernel::real::{Real, constant};
use crate::cuda::kernel::row::{Member, Row};
use crate::cuda::kernel::team::{scan, sync_team};
use cubecl_core as cubecl;
use cubecl_core::prelude::*;

/// The last steps of a search, which are unrolled so that their strides are constants.
const FIXED_STEPS: u32 = 5;
/// Labels that a unit settles side by side when there are more labels than units.
const TOGETHER: usize = 4;

/// Both arrays are skewed. The thresholds start with a zero, and end with infinities.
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
        sort::<F>(memory, member, count);
        let (thresholds, tallies, padded) = (memory.ladder, memory.keys, 2 * first_step(count));
        // A unit clears only the keys that it has just read, so this needs no barrier.
        for index in range_stepped(member.unit, padded.max(skewed(count) + 1), member.units) {
            let mut threshold = select(index == 0, F::new(0.0f32), constant::<F>(f64::INFINITY));
            if index - 1 < count {
                threshold = memory.get::<F>(entry::<F>(memory.keys, index));
            }
            if index < padded {
                memory.set::<F>(entry::<F>(thresholds, skewed(index)), threshold);
            }
            if index <= skewed(count) {
                memory.set::<u32>(entry::<F>(tallies, index), 0u32);
            }
        }
        Ladder { count, thresholds, tallies }
    }

    /// For `count` keys from `first` on, the place of the last threshold below each, or of the zero.
    pub fn search<F: Real>(
        &self,
        memory: &Memory,
        keys: &Array<F>,
        #[comptime] first: usize,
        #[comptime] count: usize,
    ) -> Array<u32> {
        let (mut places, top) = (Array::<u32>::new(count), first_step(self.count));
        let middle = entry::<F>(self.thresholds, skewed(top));
        let pivot = memory.get::<F>(middle);
        #[unroll]
        for k in 0..count {
            places[k] = select(pivot < keys[comptime![first + k]], middle, self.thresholds);
        }
        let mut step = top / 2;
        while step >= comptime![1u32 << FIXED_STEPS] {
            climb::<F>(memory, &mut places, entry::<F>(0u32, skewed(step)), keys, first, count);
            step /= 2;
        }
        #[unroll]
        for done in 0..FIXED_STEPS {
            let step = comptime![1u32 << (FIXED_STEPS - 1 - done)].runtime();
            if top > step {
                climb::<F>(memory, &mut places, entry::<F>(0u32, step), keys, first, count);
            }
        }
        places
    }

    /// The ranks at `count` places.
    pub fn ranks<F: Real>(&self, places: &Array<u32>, #[comptime] count: usize) -> Array<u32> {
        let mut ranks = Array::<u32>::new(count);
        #[unroll]
        for k in 0..count {
            ranks[k] = index_of::<F>(self.thresholds, places[k]);
        }
        if skewed(self.count) != self.count {
            #[unroll]
            for k in 0..count {
                ranks[k] = unskewed(ranks[k]);
            }
        }
        ranks
    }

    pub fn tally_at<F: Real>(&self, rank: u32) -> u32 {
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
        if self.count <= member.units {
            self.settle_by::<F>(memory, member, input, output, factor, dtype, 1usize)
        } else {
            self.settle_by::<F>(memory, member, input, output, factor, dtype, TOGETHER)
        }
    }

    #[allow(clippy::too_many_arguments, reason = "CubeCL has no closures to capture them")]
    fn settle_by<F: Real>(
        &self,
        memory: &Memory,
        member: &Member,
        input: &Row,
        output: &Row,
        factor: F,
        #[comptime] dtype: DType,
        #[comptime] together: usize,
    ) -> f64 {
        let mut loss = 0.0f64;
        for first in range_stepped(member.unit, self.count, member.units * together as u32) {
            let (mut labels, mut scores) = (Array::<u32>::new(together), Array::<F>::new(together));
            let mut thresholds = Array::<F>::new(together);
            #[unroll]
            for k in 0..together {
                let position = first + k as u32 * member.units;
                labels[k] =
                    memory.get::<u32>(entry::<F>(memory.labels, select(position < self.count, position, first)));
                scores[k] = read::<F>(input.address + labels[k] as u64 * input.step, dtype);
            }
            #[unroll]
            for k in 0..together {
                thresholds[k] = scores[k] - F::new(1.0f32);
            }
            let ranks = self.ranks::<F>(&self.search::<F>(memory, &thresholds, 0usize, together), together);
            #[unroll]
            for k in 0..together {
                let position = first + k as u32 * member.units;
                // Only poison can be above every threshold, its own included.
                let above = memory.get::<u32>(self.tally_at::<F>(self.count.min(ranks[k] + 1)));
                if position < self.count {
                    memory.set::<u32>(entry::<F>(memory.labels, position), above);
                    loss += f64::cast_from(F::cast_from(above) * rounding::<F>(scores[k]));
                    if output.length > 0 {
                        write::<F>(
                            output.address + labels[k] as u64 * output.step,
                            F::cast_from(above) * -factor,
                            dtype,
                        );
                    }
                }
            }
        }
        loss
    }
}

/// One step of each search. The padding makes a bound needless.
#[cube]
fn climb<F: Real>(
    memory: &Memory,
    places: &mut Array<u32>,
    stride: u32,
    keys: &Array<F>,
    #[comptime] first: usize,
    #[comptime] count: usize,
) {
    let mut probed = Array::<F>::new(count);
    #[unroll]
    for k in 0..count {
        probed[k] = memory.get::<F>(places[k] + stride);
    }
    #[unroll]
    for k in 0..count {
        places[k] = add_if_below::<F>(places[k], stride, probed[k], keys[comptime![first + k]]);
    }
}
