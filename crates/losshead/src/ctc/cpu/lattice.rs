//! One sample's lattice. A *position* is a label with the blank before it, one to a lane.
//!
//! The forward recurrence notes what share of each state's probability came from the state before
//! it. Posteriors then flow back along those shares as plain floats, and only where they are not
//! zero. That needs no second recurrence.

use super::wide::{FRAMES_IN_RANGE, Wide};
use crate::cpu::math::{Real, Vector};
use fearless_simd::Simd;
use fearless_simd::prelude::*;
use std::ops::Range;

/// Floats at each position of a state: a [`Wide`] for the blank, and one for the label.
pub const STATE_FLOATS: usize = 4;
/// Floats at each position of a frame's shares or posteriors: the blank's and the label's.
pub const FLOW_FLOATS: usize = 2;

/// A target and its emissions. Slices by position hold whole vectors.
pub struct Lattice<'a, F> {
    /// [`Wide`]s, `pitch` floats to a frame.
    pub emissions: &'a [F],
    pub pitch: usize,
    /// Where the blank's emission is within a frame.
    pub blank: usize,
    /// Where each position's emission is within a frame.
    pub offsets: &'a [u32],
    /// One where a path may come straight from the label before, else zero.
    pub may_skip: &'a [F],
}

impl<F: Real> Lattice<'_, F> {
    /// The state before the first frame.
    #[inline(always)]
    pub fn start<S: Simd, V: Vector<S, Element = F>>(simd: S, state: &mut [F]) {
        for index in 0..state.len() / (2 * V::LEN) {
            Wide::<S, V>::zero(simd).store(state, index);
        }
        state[V::LEN] = F::of(0.0);
    }

    /// Takes `state` through `frames`, but only as far as positions `wanted` need after the last.
    /// With `NOTES`, it writes each frame's shares.
    #[inline(always)]
    pub fn advance<S: Simd, V: Vector<S, Element = F>, const NOTES: bool>(
        &self,
        simd: S,
        frames: Range<usize>,
        wanted: Range<usize>,
        state: &mut [F],
        shares: &mut [F],
    ) {
        assert!(self.offsets.iter().all(|&offset| offset as usize + V::LEN < self.pitch));
        for frame in frames.clone() {
            // A path moves at most one position in a frame.
            let first = wanted.start.saturating_sub(frames.end - 1 - frame).saturating_sub(1) / V::LEN;
            let end = wanted.end.min(frame + 1).div_ceil(V::LEN).max(first);
            let emissions = &self.emissions[frame * self.pitch..][..self.pitch];
            let blank_emission =
                Wide::new(V::splat(simd, emissions[self.blank]), V::splat(simd, emissions[self.blank + V::LEN]));
            let shares =
                if NOTES { &mut shares[(frame - frames.start) * FLOW_FLOATS * self.offsets.len()..] } else { &mut [] };
            let lanes = first * V::LEN..end * V::LEN;
            let vectors = state[STATE_FLOATS * lanes.start..STATE_FLOATS * lanes.end]
                .chunks_exact_mut(STATE_FLOATS * V::LEN)
                .zip(self.offsets[lanes.clone()].chunks_exact(V::LEN))
                .zip(self.may_skip[lanes].chunks_exact(V::LEN));

            let mut below = Wide::<S, V>::zero(simd);
            for (index, ((state, offsets), may_skip)) in (first..).zip(vectors) {
                let (blank, label) = (Wide::<S, V>::load(simd, state, 0), Wide::<S, V>::load(simd, state, 1));
                let before = Wide::new(
                    label.mantissa.lower_neighbors(below.mantissa),
                    label.exponent.lower_neighbors(below.exponent),
                );
                below = label;
                let may_skip = V::from_slice(simd, may_skip).simd_gt(V::of(simd, 0.0));
                let (into_blank, blank_share) = blank.plus(before);
                let (into_label, label_share) = label.plus(Wide::choose(may_skip, into_blank, blank));
                // SAFETY: the offsets were checked against the pitch above.
                let label_emission = unsafe {
                    Wide::new(
                        V::from_fn(simd, |lane| *emissions.get_unchecked(offsets[lane] as usize)),
                        V::from_fn(simd, |lane| *emissions.get_unchecked(offsets[lane] as usize + V::LEN)),
                    )
                };
                let (mut blank, mut label) = (into_blank.times(blank_emission), into_label.times(label_emission));
                if frame.is_multiple_of(FRAMES_IN_RANGE) {
                    (blank, label) = (blank.normalized(), label.normalized());
                }
                blank.store(state, 0);
                label.store(state, 1);
                if NOTES {
                    blank_share.store(shares, 2 * index);
                    label_share.store(shares, 2 * index + 1);
                }
            }
        }
    }

    /// Turns the posteriors of a frame into those of the frame before, given the later frame's
    /// shares. `live` holds every position whose posterior is not zero, before and after.
    /// Returns the sums over blanks and over labels.
    #[inline(always)]
    pub fn flow_back<S: Simd, V: Vector<S, Element = F>>(
        &self,
        simd: S,
        shares: &[F],
        posteriors: &mut [F],
        live: &mut Range<usize>,
    ) -> (F, F) {
        let (zero, negligible) = (V::of(simd, 0.0), V::of(simd, Wide::<S, V>::NEGLIGIBLE).power_of_two());
        let vectors = live.start.saturating_sub(1) / V::LEN..live.end.div_ceil(V::LEN);
        let (mut from_above, mut blanks, mut labels) = (zero, zero, zero);
        *live = 0..0;
        for index in vectors.rev() {
            let may_skip = V::load(simd, self.may_skip, index);
            let label = V::load(simd, posteriors, 2 * index + 1);
            let left_label = label * V::load(simd, shares, 2 * index + 1);
            let left_label = left_label.simd_lt(negligible).select(zero, left_label);
            let skipped = left_label * may_skip;
            let into_blank = V::load(simd, posteriors, 2 * index) + skipped;
            let sent = into_blank * V::load(simd, shares, 2 * index);
            let blank = (into_blank - sent) + (left_label - skipped);
            let label = (label - left_label) + sent.slide::<1>(from_above);
            from_above = sent;

            let (has_blank, has_label) = (blank.simd_ge(negligible), label.simd_ge(negligible));
            let (blank, label) = (has_blank.select(blank, zero), has_label.select(label, zero));
            blank.store(posteriors, 2 * index);
            label.store(posteriors, 2 * index + 1);
            blanks += blank;
            labels += label;
            let lanes = (has_blank | has_label).to_bitmask();
            if lanes != 0 {
                live.start = index * V::LEN + lanes.trailing_zeros() as usize;
                live.end = live.end.max(index * V::LEN + lanes.ilog2() as usize + 1);
            }
        }
        (blanks.reduce_sum(), labels.reduce_sum())
    }
}
