//! With many labels, the thresholds are sorted into buckets of equal width. Most buckets hold one
//! or none, so a score's bucket all but gives its rank. A crowded bucket costs a binary search.

use crate::cpu::math::{Real, Vector};
use fearless_simd::Simd;
use num_traits::Float;

/// Scores that are ranked at a time.
const RUN: usize = 256;

pub fn buckets_for(labels: usize, classes: usize) -> usize {
    (8 * labels + 1024).min(classes / 4 + 2 * labels + 2).min(1 << 22)
}

pub struct Ladder<'a, F> {
    /// Zero, the thresholds in order, and +infinity.
    pub sorted: &'a mut [F],
    /// By rank: the classes that have it, and later those that have it or more.
    pub tallies: &'a mut [u32],
    /// The thresholds in earlier buckets, then all of them.
    pub buckets: &'a mut [u32],
}

/// A map from scores to buckets that never decreases.
#[derive(Clone, Copy)]
struct Scale<F> {
    origin: F,
    slope: F,
    last: F,
}

impl<F: Real> Scale<F> {
    /// Masks are left out of the range, so that they do not squeeze the rest into one bucket.
    #[inline(always)]
    fn new(thresholds: &[F], buckets: usize) -> Self {
        let (mut least, mut greatest) = (F::max_value(), F::min_value());
        for &threshold in thresholds {
            least = if threshold < least && threshold > F::of(-1e9) { threshold } else { least };
            greatest = if threshold > greatest { threshold } else { greatest };
        }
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
    /// sum of the terms. No score may be NaN or +infinity.
    #[inline(always)]
    pub fn rank_classes<S: Simd, V: Vector<S, Element = F>>(
        &mut self,
        simd: S,
        scores: &mut [F],
        thresholds: &[F],
        above: &mut [u32],
    ) -> f64 {
        let scale = Scale::new(thresholds, self.buckets.len() - 1);
        self.sort(scale, thresholds, above);
        self.tallies.fill(0);
        let (mut ranks, mut nearest, mut total) = ([0u32; RUN], [F::of(0.0); RUN], 0.0);
        for run in scores.chunks_mut(RUN) {
            for (bucket, &score) in ranks.iter_mut().zip(&*run) {
                *bucket = scale.bucket(score);
            }
            for ((rank, nearest), &score) in ranks.iter_mut().zip(&mut nearest).zip(&*run) {
                // SAFETY: the bucket is the scale's, and a rank is at most the number of thresholds.
                unsafe {
                    let found = self.rank(*rank as usize, score);
                    *self.tallies.get_unchecked_mut(found) += 1;
                    (*rank, *nearest) = (found as u32, *self.sorted.get_unchecked(found));
                }
            }
            for ((score, nearest), &rank) in run.iter_mut().zip(&mut nearest).zip(&ranks) {
                (*nearest, *score) = (*score - *nearest, F::of_count(rank));
            }
            let (zero, mut sum) = (V::of(simd, 0.0), V::of(simd, 0.0));
            for index in 0..run.len() / V::LEN {
                sum += V::load(simd, run, index) * V::load(simd, &nearest, index).max(zero);
            }
            total += sum.reduce_sum().widened();
        }
        total += self.accumulate();
        for (above, &threshold) in above.iter_mut().zip(thresholds) {
            // SAFETY: `sort` left the threshold's bucket there.
            *above = self.tallies[unsafe { self.rank(*above as usize, threshold) } + 1];
        }
        total
    }

    /// A counting sort, then a real one within each bucket. It leaves each threshold's bucket in `homes`.
    #[inline(always)]
    fn sort(&mut self, scale: Scale<F>, thresholds: &[F], homes: &mut [u32]) {
        for (home, &threshold) in homes.iter_mut().zip(thresholds) {
            *home = scale.bucket(threshold);
        }
        self.buckets.fill(0);
        homes.iter().for_each(|&home| self.buckets[home as usize] += 1);
        let mut through_here = 0;
        for bucket in &mut *self.buckets {
            through_here += *bucket;
            *bucket = through_here;
        }
        for (&home, &threshold) in homes.iter().zip(thresholds) {
            self.sorted[self.buckets[home as usize] as usize] = threshold;
            self.buckets[home as usize] -= 1;
        }
        (self.sorted[0], self.sorted[thresholds.len() + 1]) = (F::of(0.0), Float::infinity());
        for index in 1..thresholds.len() {
            if self.sorted[index] > self.sorted[index + 1] {
                let home = scale.bucket(self.sorted[index]) as usize;
                let bucket = &mut self.sorted[1..][self.buckets[home] as usize..self.buckets[home + 1] as usize];
                bucket.sort_unstable_by(|a, b| a.widened().total_cmp(&b.widened()));
            }
        }
    }

    /// # Safety
    ///
    /// The thresholds must be sorted, and `bucket` must be the score's.
    #[inline(always)]
    unsafe fn rank(&self, bucket: usize, score: F) -> usize {
        // SAFETY: no score is above the last entry, so the rank stays before it.
        let is_above_next = |rank: usize| score > unsafe { *self.sorted.get_unchecked(rank + 1) };
        // SAFETY: the scale gives only buckets that exist.
        let mut rank = unsafe { *self.buckets.get_unchecked(bucket) } as usize;
        rank += usize::from(is_above_next(rank));
        if is_above_next(rank) { self.search(rank, bucket, score) } else { rank }
    }

    #[cold]
    #[inline(always)]
    fn search(&self, from: usize, bucket: usize, score: F) -> usize {
        from + self.sorted[1..][from..self.buckets[bucket + 1] as usize].partition_point(|&entry| entry < score)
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
