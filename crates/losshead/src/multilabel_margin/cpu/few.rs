//! With few labels, every vector of scores meets every threshold.

use crate::cpu::math::{Real, Vector};
use fearless_simd::Simd;
use fearless_simd::prelude::*;

/// Vectors that stay in registers while the thresholds pass.
const BLOCK: usize = 4;
/// Vectors after which a lane's sums move to wider types.
const RUN: usize = 16 * BLOCK;
/// The most labels.
const MOST: usize = 64;

/// Whether this beats sorting the thresholds. The costs are in cycles.
#[inline(always)]
pub fn is_faster(labels: usize, classes: usize, lanes: usize) -> bool {
    labels <= MOST && labels * classes.div_ceil(lanes) * 5 / 4 <= 3 * classes + 16 * labels + 100
}

/// Turns each score into its rank, counts the classes above each threshold, and returns the sum of the terms.
#[inline(always)]
pub fn rank_classes<S: Simd, V: Vector<S>>(
    simd: S,
    scores: &mut [V::Element],
    thresholds: &[V::Element],
    above: &mut [u32],
) -> f64 {
    let mut total = 0.0;
    above.fill(0);
    for run in scores.chunks_mut(RUN * V::LEN) {
        let mut tallies = [const { std::mem::MaybeUninit::<V>::uninit() }; MOST];
        let tallies = &mut tallies[..thresholds.len()];
        tallies.fill(std::mem::MaybeUninit::new(V::of(simd, 0.0)));
        // SAFETY: they were just filled.
        let tallies = unsafe { tallies.assume_init_mut() };
        let mut sum = V::of(simd, 0.0);
        let mut blocks = run.chunks_exact_mut(BLOCK * V::LEN);
        for block in &mut blocks {
            sum += rank_block::<S, V, BLOCK>(simd, block, thresholds, tallies);
        }
        for vector in blocks.into_remainder().chunks_exact_mut(V::LEN) {
            sum += rank_block::<S, V, 1>(simd, vector, thresholds, tallies);
        }
        total += sum.reduce_sum().widened();
        for (above, tally) in above.iter_mut().zip(tallies) {
            *above += tally.reduce_sum().widened() as u32;
        }
    }
    total
}

#[inline(always)]
fn rank_block<S: Simd, V: Vector<S>, const VECTORS: usize>(
    simd: S,
    block: &mut [V::Element],
    thresholds: &[V::Element],
    tallies: &mut [V],
) -> V {
    let (zero, one) = (V::of(simd, 0.0), V::of(simd, 1.0));
    let (mut ranks, mut sums) = ([zero; VECTORS], [zero; VECTORS]);
    for (&threshold, tally) in thresholds.iter().zip(tallies) {
        let (threshold, mut count) = (V::splat(simd, threshold), *tally);
        for k in 0..VECTORS {
            let score = V::load(simd, block, k);
            let is_above = score.simd_gt(threshold);
            let step = is_above.select(one, zero);
            sums[k] += is_above.select(score - threshold, zero);
            ranks[k] += step;
            count += step;
        }
        *tally = count;
    }
    let mut sum = zero;
    for k in 0..VECTORS {
        ranks[k].store(block, k);
        sum += sums[k];
    }
    sum
}
