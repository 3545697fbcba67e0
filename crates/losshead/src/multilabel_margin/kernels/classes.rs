//! The one pass over a row's scores.

use super::Job;
use super::labels::Ladder;
use super::sorted::{climb, first_step};
use super::tables::{Memory, entry, skewed};
use crate::cuda::kernel::ptx::{atomic_add, fetch_update};
use crate::cuda::kernel::real::{Real, constant, is_poison};
use crate::cuda::kernel::row::{Member, Row, RowVariant};
use crate::cuda::kernel::team::sync_team;
use cubecl_core as cubecl;
use cubecl_core::prelude::*;

/// What a unit found, the gravest last.
pub const CLEAN: u32 = 0;
pub const REPEATS: u32 = 1;
pub const POISON: u32 = 2;

/// Tallies the rank of each class that is not a label, and writes its gradient. `scores` holds
/// the first round. Returns what this unit found, and its share of the loss that lies between
/// each score and the threshold just below it.
#[cube]
#[allow(clippy::too_many_arguments, reason = "CubeCL has no closures to capture them")]
pub fn rank_classes<F: Real>(
    job: &Job,
    memory: &Memory,
    member: &Member,
    ladder: &Ladder,
    input: &Row,
    output: &Row,
    factor: F,
    scores: &mut Array<F>,
    #[comptime] variant: RowVariant,
) -> (u32, f64) {
    let (masked, slots) = (constant::<F>(f64::NEG_INFINITY), comptime![variant.slots()]);
    let last = entry::<F>(ladder.thresholds, skewed(ladder.count));
    let (mut has_repeats, mut has_poison, mut loss) = (false.runtime(), false.runtime(), 0.0f64.runtime());
    let (mut window_start, mut window_end) = (0u32.runtime(), 0u32.runtime());
    for round in 0..member.rounds {
        if round == window_end {
            window_start = round;
            window_end = round + job.tables.window as u32;
            has_repeats |= mark::<F>(memory, member, ladder, input, window_start, job.tables.window as u32);
        }
        let marks = memory.get::<u32>(memory.marks + ((round - window_start) * member.units + member.unit) * 4);
        let mut places = Array::<u32>::new(slots);
        #[unroll]
        for k in 0..slots {
            has_poison |= is_poison::<F>(scores[k]);
            scores[k] = select(marks & comptime![1u32 << k] == 0, scores[k], masked);
            places[k] = ladder.thresholds;
        }
        let mut step = first_step(ladder.count);
        while step > 0 {
            let stride = entry::<F>(0u32, skewed(step));
            #[unroll]
            for k in 0..slots {
                places[k] = climb::<F>(memory, places[k], stride, last, scores[k]);
            }
            step /= 2;
        }
        let mut sum = F::new(0.0);
        #[unroll]
        for k in 0..slots {
            let rank = F::cast_from(ladder.rank::<F>(places[k]));
            // Rank 0 has a threshold of 0, so that a masked score adds no NaN.
            sum = fma(rank, (scores[k] - memory.get::<F>(places[k])).max(F::new(0.0)), sum);
            scores[k] = rank * factor;
        }
        #[unroll]
        for k in 0..slots {
            if places[k] != ladder.thresholds {
                let tally = memory.address(places[k] + (ladder.tallies - ladder.thresholds));
                atomic_add::<u32>(tally, 1u32, comptime![memory.space]);
            }
        }
        loss += f64::cast_from(sum);
        member.store::<F>(output, round, &*scores);
        if round + 1 < member.rounds {
            member.load::<F>(input, round + 1, masked, scores);
        }
    }
    (select(has_poison, POISON, select(has_repeats, REPEATS, CLEAN)), loss)
}

/// For a window of rounds, sets a bit for each slot that holds a label. Returns whether this
/// unit found one set already.
#[cube]
fn mark<F: Real>(memory: &Memory, member: &Member, ladder: &Ladder, input: &Row, start: u32, window: u32) -> bool {
    for round in 0..window {
        memory.set::<u32>(memory.marks + (round * member.units + member.unit) * 4, 0u32);
    }
    sync_team(member.units);
    let mut has_repeats = false.runtime();
    for position in range_stepped(member.unit, ladder.count, member.units) {
        let (round, unit, slot) = member.locate(input, memory.get::<u32>(entry::<F>(memory.labels, position)));
        if round - start < window {
            let word = memory.address(memory.marks + ((round - start) * member.units + unit) * 4);
            has_repeats |= (fetch_update(word, "or.b32", 1u32 << slot, comptime![memory.space]) >> slot) & 1 != 0;
        }
    }
    sync_team(member.units);
    has_repeats
}
