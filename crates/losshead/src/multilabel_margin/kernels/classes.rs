//! The one pass over a row's scores.

use super::Job;
use super::ladder::Ladder;
use super::tables::{Memory, entry};
use crate::cuda::kernel::ptx::{Space, atomic_add, fetch_update};
use crate::cuda::kernel::real::{Real, constant, is_poison};
use crate::cuda::kernel::row::{Member, Row, RowVariant};
use crate::cuda::kernel::team::sync_team;
use cubecl_core as cubecl;
use cubecl_core::prelude::*;

/// What a unit found, the gravest last.
pub const CLEAN: u32 = 0;
pub const REPEATS: u32 = 1;
pub const POISON: u32 = 2;
/// Searches that a unit runs side by side. More would spill registers.
const TOGETHER: usize = 8;

/// Tallies the rank of each class in a part that is not a label, and writes its gradient. Returns what this
/// unit found, and its share of the loss that lies between each score and the threshold just below it.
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
    part: u32,
    #[comptime] variant: RowVariant,
) -> (u32, f64) {
    let (masked, slots) = (constant::<F>(f64::NEG_INFINITY), comptime![variant.slots()]);
    let (mut found, mut loss) = (CLEAN.runtime(), 0.0f64.runtime());
    let window = job.tables.window as u32;
    let (first, end) = (part * job.parts.rounds as u32, member.rounds.min((part + 1) * job.parts.rounds as u32));
    for start in range_stepped(first, end, window) {
        found = found.max(mark::<F>(memory, member, ladder, input, start, window));
        for round in start..end.min(start + window) {
            let mut values = Array::<F>::new(slots);
            member.load::<F>(input, round, masked, &mut values);
            let marks = memory.get::<u32>(memory.marks + ((round - start) * member.units + member.unit) * 4);
            let mut has_poison = false.runtime();
            #[unroll]
            for k in 0..slots {
                has_poison |= is_poison::<F>(values[k]);
                values[k] = select(marks & comptime![1u32 << k] == 0, values[k], masked);
            }
            found = select(has_poison, POISON, found);
            let (items, together) = comptime![(variant.items, variant.items.min(TOGETHER))];
            let mut sum = F::new(0.0f32);
            #[unroll]
            for group in 0..comptime![items / together] {
                let first = comptime![group * together];
                if (round * items as u32 + first as u32) * member.units < input.length {
                    sum += rank_some::<F>(memory, ladder, &mut values, factor, first, together);
                }
            }
            #[allow(clippy::collapsible_if, reason = "the outer condition is settled at compile time")]
            if comptime![slots > items] {
                if round == 0 {
                    sum += rank_some::<F>(memory, ladder, &mut values, factor, items, 1usize);
                }
            }
            loss += f64::cast_from(sum);
            member.store::<F>(output, round, &values);
        }
    }
    (found, loss)
}

/// Turns `count` scores from `first` on into their gradients, and returns their part of the loss.
#[cube]
fn rank_some<F: Real>(
    memory: &Memory,
    ladder: &Ladder,
    values: &mut Array<F>,
    factor: F,
    #[comptime] first: usize,
    #[comptime] count: usize,
) -> F {
    let places = ladder.search::<F>(memory, &*values, first, count);
    #[unroll]
    for k in 0..count {
        // In shared memory, lanes that add 1 to the same word do it as one.
        if comptime![memory.space == Space::Shared].runtime() || places[k] != ladder.thresholds {
            let tally = memory.address(places[k] + (ladder.tallies - ladder.thresholds));
            atomic_add::<u32>(tally, 1u32, comptime![memory.space]);
        }
        // Rank 0 has a threshold of 0, so that a masked score adds no NaN.
        let at = comptime![first + k];
        values[at] = (values[at] - memory.get::<F>(places[k])).max(F::new(0.0f32));
    }
    let ranks = ladder.ranks::<F>(&places, count);
    let mut sum = F::new(0.0f32);
    #[unroll]
    for k in 0..count {
        let (at, rank) = (comptime![first + k], F::cast_from(ranks[k]));
        sum = fma(rank, values[at], sum);
        values[at] = rank * factor;
    }
    sum
}

/// For a window of rounds, sets a bit for each slot that holds a label. One that is set
/// already is a repeat.
#[cube]
fn mark<F: Real>(memory: &Memory, member: &Member, ladder: &Ladder, input: &Row, start: u32, window: u32) -> u32 {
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
    select(has_repeats, REPEATS, CLEAN)
}
