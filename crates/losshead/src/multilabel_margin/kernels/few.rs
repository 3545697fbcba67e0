//! A short row with few labels: every score meets every threshold, in registers.

use super::classes::{CLEAN, POISON};
use super::labels::rounding;
use super::tables::{Memory, entry};
use crate::cuda::kernel::real::{Real, constant, is_poison};
use crate::cuda::kernel::row::{Member, Row};
use crate::cuda::kernel::team::{Combine, reduce_lanes};
use cubecl_core as cubecl;
use cubecl_core::prelude::*;

/// Beyond this many labels, sorting them is quicker.
pub const FEW: u32 = 8;

/// Writes the gradient of a row that is all in `scores`, with a team of at most a plane. `most` is
/// the greatest `count` in the plane. Returns what this unit found, and its share of the loss.
#[cube]
#[allow(clippy::too_many_arguments, reason = "CubeCL has no closures to capture them")]
pub fn meet_all<F: Real>(
    memory: &Memory,
    member: &Member,
    scores: &Array<F>,
    count: u32,
    most: u32,
    output: &Row,
    factor: F,
    #[comptime] slots: usize,
) -> (u32, f64) {
    let (mut others, mut terms) = (Array::<F>::new(slots), Array::<F>::new(slots));
    let mut found = CLEAN.runtime();
    #[unroll]
    for k in 0..slots {
        found = select(is_poison::<F>(scores[k]), POISON, found);
        others[k] = scores[k];
        terms[k] = F::new(0.0f32);
    }
    sync_plane();
    for position in 0..count {
        let label = memory.get::<u32>(entry::<F>(memory.labels, position));
        #[unroll]
        for k in 0..slots {
            others[k] =
                select(label == k as u32 * member.units + member.unit, constant::<F>(f64::NEG_INFINITY), others[k]);
        }
    }
    let mut sum = F::new(0.0f32);
    for position in 0..most {
        let (mut label, mut threshold) = (0u32.runtime(), constant::<F>(f64::INFINITY));
        if position < count {
            label = memory.get::<u32>(entry::<F>(memory.labels, position));
            threshold = memory.get::<F>(entry::<F>(memory.keys, position + 1));
        }
        let mut own = F::new(0.0f32);
        #[unroll]
        for k in 0..slots {
            let is_above = others[k] > threshold;
            sum += select(is_above, others[k] - threshold, F::new(0.0f32));
            terms[k] += F::cast_from(is_above);
            own += F::cast_from(is_above);
        }
        let above = reduce_lanes::<F>(own, Combine::Sum, member.units);
        #[unroll]
        for k in 0..slots {
            terms[k] -= select(label == k as u32 * member.units + member.unit, above, F::new(0.0f32));
        }
    }
    #[unroll]
    for k in 0..slots {
        sum += (-terms[k]).max(F::new(0.0f32)) * rounding::<F>(scores[k]);
        terms[k] *= factor;
    }
    member.store::<F>(output, 0u32, &terms);
    (found, f64::cast_from(sum))
}
