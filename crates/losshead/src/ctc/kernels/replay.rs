//! One tile's posteriors in one chunk, from its checkpoints.
//!
//! The forward recurrence runs again and keeps its scales. Beta then flows back through the same scales, held
//! at the inverse of alpha's exponent. So it is a plain float, and a posterior is its product with a mantissa.

use super::job::{Job, Sample};
use super::recurrence::{LEAD, Powers, Recurrence, Term};
use super::tile::{CHUNK, Direction, Place, mailbox};
use super::wide::{Half, Wide, Wides, wide_bytes};
use crate::cuda::kernel::ptx::{Lane, PLANE, Space, load, shuffle, store};
use crate::cuda::kernel::real::{Real, constant};
use cubecl_core as cubecl;
use cubecl_core::prelude::*;

/// For each plane: the blank's emissions, what comes in from below, and what from above.
pub const REPLAY_MAILBOXES: u32 = 3;

/// In fixed point, a lane's label at each step, and both its states at the last.
#[derive(CubeType)]
pub struct Shares<F: Real> {
    pub of_label: Array<F::Bits>,
    pub mass: F::Bits,
}

#[cube]
pub fn replay<F: Real>(job: &Job, sample: &Sample, place: &Place, chunk: u32) -> Shares<F> {
    let blank = Wide::<F>::read(place.blank_emissions::<F>(job, sample).at(chunk), Space::Global);
    let from_below = place.seam::<F>(job, sample, Direction::Forward, true).crossing::<F>(chunk);
    let alpha = place.checkpoints::<F>(job, sample, Direction::Forward).state::<F>(chunk);
    let mut emissions = Wides::<F>::new(CHUNK);
    let track = Place::emissions::<F>(job, sample, 0u32, place.column);
    emissions.read_steps(track.at(chunk), track.pitch);
    let beta = place.checkpoints::<F>(job, sample, Direction::Backward).state::<F>(chunk + 1);
    let last_label = last_label::<F>(job, sample, place, chunk);
    let total = job.total::<F>(sample);

    let first = UNIT_POS_X / PLANE * REPLAY_MAILBOXES;
    let (blanks, below, above) = (mailbox::<F>(first), mailbox::<F>(first + 1), mailbox::<F>(first + 2));
    let (is_last_lane, size) = (place.lane == PLANE - 1, comptime![size_of::<F>() as u64]);
    sync_plane();
    place.deliver::<F>(blank, blanks);
    place.deliver::<F>(from_below, below);
    sync_plane();

    let mut forward = Recurrence::<F>::new(place, alpha, Direction::Forward, Powers::ByExponential);
    #[unroll]
    for turn in 0..CHUNK + LEAD {
        if comptime![turn % 2 == 0 && turn < CHUNK] {
            forward.collect(blanks, below, turn);
        }
        forward.advance(&emissions, turn);
        if comptime![turn >= LEAD].runtime() && is_last_lane {
            let step = comptime![turn.saturating_sub(LEAD)];
            store::<F>(above + step as u64 * size, forward.into_label.half(step, Half::Exponent), Space::Shared);
        }
    }

    // Probability one is a quarter of the integer's range, which leaves room for the drift.
    let fixed_one = constant::<F>(comptime![2f64.powi(size_of::<F>() as i32 * 8 - 2)]);
    let to_fixed = Wide::<F>::new(fixed_one / total.mantissa, -total.exponent);
    // The last lane's flow comes from the next tile. A lane for each step puts it in place of its exponent.
    sync_plane();
    if place.lane < CHUNK as u32 {
        let cell = above + place.lane as u64 * size;
        store::<F>(cell, flow::<F>(last_label, load::<F>(cell, Space::Shared), to_fixed), Space::Shared);
    }
    sync_plane();

    let end = forward.end();
    let mut of_blank = flow::<F>(beta.blank, end.blank.exponent, to_fixed);
    let mut of_label = flow::<F>(beta.label, end.label.exponent, to_fixed);
    let mass = rounded::<F>(end.blank.mantissa, of_blank) + rounded::<F>(end.label.mantissa, of_label);
    let mut shares = Array::<F::Bits>::new(CHUNK);
    #[unroll]
    for later_steps in 0..CHUNK {
        let step = comptime![CHUNK - 1 - later_steps];
        let into_blank = of_blank * load::<F>(blanks + step as u64 * wide_bytes::<F>(), Space::Shared);
        let from_above = load::<F>(above + step as u64 * size, Space::Shared);
        let into_label = select(is_last_lane, from_above, of_label * emissions.half(step, Half::Mantissa));
        shares[step] = rounded::<F>(forward.into_label.half(step, Half::Mantissa), into_label);
        if comptime![step > 0] {
            let to_neighbour = fma(
                into_label,
                forward.scale(Term::LabelFromNeighbour, step),
                into_blank * forward.scale(Term::BlankFromNeighbour, step),
            );
            let stays = into_blank * forward.scale(Term::BlankStays, step);
            of_blank = fma(into_label, forward.scale(Term::LabelFromBlank, step), stays);
            let returned = shuffle::<F>(to_neighbour, Lane::Above, 1u32);
            of_label = fma(into_label, forward.scale(Term::LabelStays, step), returned);
        }
    }
    Shares::<F> { of_label: shares, mass }
}

/// Beta of the tile's last label at this lane's step, with its emission. It crossed the seam a step earlier.
/// No path is at that label in the first frame.
#[cube]
fn last_label<F: Real>(job: &Job, sample: &Sample, place: &Place, chunk: u32) -> Wide<F> {
    let seam = place.seam::<F>(job, sample, Direction::Backward, true);
    let is_first_step = place.step() == 0;
    let at_end_of_chunk = seam.at(chunk - 1) + comptime![CHUNK as u64 - 1] * wide_bytes::<F>();
    let mut beta = Wide::<F>::zero();
    if seam.exists && !(is_first_step && chunk == 0) {
        let address = select(is_first_step, at_end_of_chunk, seam.at(chunk) - wide_bytes::<F>());
        beta = Wide::<F>::read(address, Space::Global);
    }
    beta
}

/// What a mantissa of alpha with this exponent is multiplied by, to give a posterior in fixed point.
#[cube]
fn flow<F: Real>(beta: Wide<F>, alpha_exponent: F, to_fixed: Wide<F>) -> F {
    Wide::<F>::new(beta.mantissa, beta.exponent + alpha_exponent).times(to_fixed).value()
}

#[cube]
fn rounded<F: Real>(mantissa: F, flow: F) -> F::Bits {
    F::Bits::cast_from(fma(mantissa, flow, F::new(0.5f32)))
}
