//! With many labels, the thresholds are sorted into buckets of equal width. Few buckets hold more
//! than two, so one lookup ranks nearly every score. The rest cost a binary search in their bucket.

use crate::cpu::math::{Real, Vector};
use fearless_simd::Simd;
use fearless_simd::prelude::*;
use num_traits::Float;

/// Scores that are ranked at a time.
const RUN: usize = 128;

pub fn buckets_for(labels: usize, classes: usize) -> usize {
    (3 * labels + 2 + (classes / 16).min(512)).min(1 << 22)
}

/// The number of thresholds in earlier buckets, the last of those, and the next two. The number
/// is a [`Real::tag`], and negative if the bucket holds more than two.
type Bucket<F> = [F; 4];

pub struct Ladder<'a, F> {
    /// Zero, the thresholds in order, and +infinity twice.
    pub sorted: &'a mut [F],
    /// By rank: the classes that have it, and later those that have it or more.
    pub tallies: &'a mut [u32],
    /// The thresholds before each bucket, then all of them.
    pub firsts: &'a mut [u32],
    pub buckets: &'a mut [Bucket<F>],
}

/// For each of some scores: its bucket, its rank, and the threshold just below it.
struct Run<F> {
    buckets: [Bucket<F>; RUN],
    /// Tags.
    ranks: [F; RUN],
    nearest: [F; RUN],
}

#[inline(always)]
fn in_order<F: Real>(a: &F, b: &F) -> std::cmp::Ordering {
    a.widened().total_cmp(&b.widened())
}

/// A map from scores to buckets that never decreases.
#[derive(Clone, Copy)]
struct Scale<F> {
    origin: F,
    slope: F,
    last: F,
}

impl<F: Real> Scale<F> {
    /// Thresholds far from a sample's quartiles share the end buckets, or they would squeeze the rest into one.
    #[inline(always)]
    fn new(thresholds: &[F], buckets: usize) -> Self {
        const SAMPLE: usize = 16;
        let mut sample: [F; SAMPLE] = std::array::from_fn(|k| thresholds[k * thresholds.len() / SAMPLE]);
        sample.sort_unstable_by(in_order);
        let (lower, upper) = (sample[SAMPLE / 4 - 1], sample[SAMPLE - SAMPLE / 4]);
        let reach = (upper - lower) * F::of(1.5);
        // These `max` and `min` also drop the NaN that masks can give.
        let least = Float::max(lower - reach, F::min_value());
        let greatest = Float::min(upper + reach, F::max_value());
        let last = F::of((buckets - 1) as f64);
        let slope = last / (greatest - least);
        Self { origin: least, slope: if slope > F::of(0.0) && slope.is_finite() { slope } else { F::of(1.0) }, last }
    }

    /// It has no branch or conversion, so loops over it become vector code.
    #[inline(always)]
    fn bucket(self, score: F) -> u32 {
        let place = (score - self.origin) * self.slope;
        let place = if place > F::of(0.0) { place } else { F::of(0.0) };
        (if place < self.last { place } else { self.last }).small_whole()
    }
}

impl<F: Real> Ladder<'_, F> {
    /// Turns each score into its rank, counts the classes above each threshold, and returns the
    /// sum of the terms. No score may be NaN or +infinity, and there must be a threshold.
    #[inline(always)]
    pub fn rank_classes<S: Simd, V: Vector<S, Element = F>>(
        &mut self,
        simd: S,
        scores: &mut [F],
        thresholds: &[F],
        above: &mut [u32],
    ) -> f64 {
        let scale = Scale::new(thresholds, self.buckets.len());
        self.sort(scale, thresholds, above);
        self.tallies.fill(0);
        let mut run = Run { buckets: [self.buckets[0]; RUN], ranks: [F::of(0.0); RUN], nearest: [F::of(0.0); RUN] };
        let mut total = 0.0;
        for scores in scores.chunks_mut(RUN) {
            self.rank::<S, V>(simd, scale, scores, &mut run);
            for &rank in &run.ranks[..scores.len()] {
                self.tallies[rank.untagged() as usize] += 1;
            }
            for ((score, nearest), &rank) in scores.iter_mut().zip(&mut run.nearest).zip(&run.ranks) {
                (*nearest, *score) = (*score - *nearest, F::of_count(rank.untagged()));
            }
            let (zero, mut sum) = (V::of(simd, 0.0), V::of(simd, 0.0));
            for index in 0..scores.len() / V::LEN {
                sum += V::load(simd, scores, index) * V::load(simd, &run.nearest, index).max(zero);
            }
            total += sum.reduce_sum().widened();
        }
        total += self.accumulate();
        for (above, thresholds) in above.chunks_mut(RUN).zip(thresholds.chunks(RUN)) {
            let mut whole = [F::of(0.0); RUN];
            whole[..thresholds.len()].copy_from_slice(thresholds);
            self.rank::<S, V>(simd, scale, &whole[..thresholds.len().next_multiple_of(V::LEN)], &mut run);
            for (above, rank) in above.iter_mut().zip(&run.ranks) {
                *above = self.tallies[rank.untagged() as usize + 1];
            }
        }
        total
    }

    /// A counting sort, then a real one within each bucket. `homes` is scratch.
    #[inline(always)]
    fn sort(&mut self, scale: Scale<F>, thresholds: &[F], homes: &mut [u32]) {
        for (home, &threshold) in homes.iter_mut().zip(thresholds) {
            *home = scale.bucket(threshold);
        }
        let Self { sorted, firsts, buckets, .. } = self;
        firsts.fill(0);
        homes.iter().for_each(|&home| firsts[home as usize] += 1);
        let mut through_here = 0;
        for first in &mut **firsts {
            through_here += *first;
            *first = through_here;
        }
        for (&home, &threshold) in homes.iter().zip(thresholds) {
            sorted[firsts[home as usize] as usize] = threshold;
            firsts[home as usize] -= 1;
        }
        sorted[0] = F::of(0.0);
        sorted[thresholds.len() + 1..].fill(Float::infinity());
        // One pass of exchanges orders every pair with no branch. Only fuller buckets need more.
        let mut carried = sorted[1];
        for index in 1..=thresholds.len() {
            let next = sorted[index + 1];
            sorted[index] = if next < carried { next } else { carried };
            carried = if next > carried { next } else { carried };
        }
        for (bucket, range) in buckets.iter_mut().zip(firsts.windows(2)) {
            let (first, is_full) = (range[0] as usize, range[1] - range[0] > 2);
            if is_full {
                sorted[first + 1..=range[1] as usize].sort_unstable_by(in_order);
            }
            bucket[0] = if is_full { -F::tag(range[0]) } else { F::tag(range[0]) };
            bucket[1..].copy_from_slice(&sorted[first..first + 3]);
        }
    }

    /// Ranks whole vectors of scores, up to [`RUN`] in all. Copying whole buckets and transposing
    /// them is several times faster than gathers are.
    #[inline(always)]
    fn rank<S: Simd, V: Vector<S, Element = F>>(&self, simd: S, scale: Scale<F>, scores: &[F], run: &mut Run<F>) {
        let mut homes = [0; RUN];
        for (home, &score) in homes.iter_mut().zip(scores) {
            *home = scale.bucket(score);
        }
        for (copy, &home) in run.buckets.iter_mut().zip(&homes[..scores.len()]) {
            // SAFETY: the scale gives only buckets that exist.
            *copy = unsafe { *self.buckets.get_unchecked(home as usize) };
        }
        // The least subnormal has the bits of the integer 1.
        let (zero, one) = (V::of(simd, 0.0), V::splat(simd, F::min_positive_value() * F::epsilon()));
        for index in 0..scores.len() / V::LEN {
            let four = &run.buckets.as_flattened()[4 * index * V::LEN..][..4 * V::LEN];
            let (even, odd) = V::load(simd, four, 0).deinterleave(V::load(simd, four, 1));
            let (later_even, later_odd) = V::load(simd, four, 2).deinterleave(V::load(simd, four, 3));
            let ((first, lower), (below, upper)) = (even.deinterleave(later_even), odd.deinterleave(later_odd));
            let score = V::load(simd, scores, index);
            let (past_lower, past_upper) = (score.simd_gt(lower), score.simd_gt(upper));
            let steps = past_lower.select(one, zero).to_bits() + past_upper.select(one, zero).to_bits();
            V::from_bits(first.to_bits() + steps).store(&mut run.ranks, index);
            past_upper.select(upper, past_lower.select(lower, below)).store(&mut run.nearest, index);

            let mut open = (past_upper & first.simd_lt(zero)).to_bitmask();
            while open != 0 {
                let at = index * V::LEN + open.trailing_zeros() as usize;
                let (from, end) = (run.ranks[at].untagged() as usize, self.firsts[homes[at] as usize + 1] as usize);
                let rank = from + self.sorted[1..][from..end].partition_point(|&entry| entry < scores[at]);
                (run.ranks[at], run.nearest[at]) = (F::tag(rank as u32), self.sorted[rank]);
                open &= open - 1;
            }
        }
    }

    /// Makes the tallies cumulative, and returns the part of the terms that lies between
    /// thresholds: each class above threshold r has r - 1 terms that span the gap below it.
    #[inline(always)]
    fn accumulate(&mut self) -> f64 {
        let (mut above, mut sum) = (0, 0.0);
        for rank in (1..self.tallies.len()).rev() {
            above += self.tallies[rank];
            self.tallies[rank] = above;
            let part =
                f64::from(above) * (rank - 1) as f64 * (self.sorted[rank].widened() - self.sorted[rank - 1].widened());
            // An infinite gap with no terms, or one between two infinities, adds nothing.
            sum += if part > 0.0 { part } else { 0.0 };
        }
        sum
    }
}
