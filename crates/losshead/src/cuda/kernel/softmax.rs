//! A row's greatest value and its sum of exponentials, in one pass.
//!
//! Each unit works relative to its own greatest value, its *top*, so it need not wait for the team's.

use super::real::{Real, constant, exp};
use super::row::{Member, Row, RowVariant};
use super::team::{Combine, reduce};
use cubecl_core as cubecl;
use cubecl_core::prelude::*;

/// What [`pool`] takes, from index 0.
pub const REDUCTIONS: usize = 2;

/// Adds a round to a unit's top and sum, and leaves e^(x - top) in place of each value x.
#[cube]
pub fn absorb<F: Real>(values: &mut Array<F>, earlier_top: F, sum: F, #[comptime] variant: RowVariant) -> (F, F) {
    let mut top = earlier_top;
    #[unroll]
    for k in 0..comptime![variant.slots()] {
        top = top.max(values[k]);
    }
    let added = exponentiate::<F>(values, top, variant);
    (top, fma(sum, exp::<F>(earlier_top - top), added))
}

/// A unit's top and sum over all its rounds. `values` is left as [`absorb`] leaves the last.
#[cube]
pub fn absorb_row<F: Real>(
    member: &Member,
    row: &Row,
    values: &mut Array<F>,
    #[comptime] variant: RowVariant,
) -> (F, F) {
    let (mut own_top, mut own_sum) = (F::min_value(), F::new(0.0f32));
    for round in 0..member.rounds {
        member.load::<F>(row, round, constant::<F>(f64::NEG_INFINITY), values);
        let (top, sum) = absorb::<F>(values, own_top, own_sum, variant);
        own_top = top;
        own_sum = sum;
    }
    (own_top, own_sum)
}

/// The team's top and sum. The sum is NaN if a value was NaN or +infinity.
#[cube]
pub fn pool<F: Real>(own_top: F, own_sum: F, units: u32) -> (F, F) {
    let top = reduce::<F>(own_top, Combine::Max, units, 0usize);
    (top, reduce::<F>(own_sum * exp::<F>(own_top - top), Combine::Sum, units, 1usize))
}

/// Turns each value x into e^(x - top), and returns their sum.
#[cube]
pub fn exponentiate<F: Real>(values: &mut Array<F>, top: F, #[comptime] variant: RowVariant) -> F {
    let mut sum = F::new(0.0f32);
    #[unroll]
    for k in 0..comptime![variant.slots()] {
        values[k] = exp::<F>(values[k] - top);
        sum += values[k];
    }
    sum
}
