//! One worker's part of the workspace.

use super::many::{Ladder, buckets_for};
use crate::Result;
use crate::cpu::math::{Real, WIDEST_VECTOR};
use crate::multilabel_margin::Problem;
use crate::workspace::{Region, Regions};

#[derive(Clone, Debug)]
pub struct Layout {
    scores: Region,
    repeats: Region,
    labels: Region,
    label_scores: Region,
    thresholds: Region,
    above: Region,
    sorted: Region,
    tallies: Region,
    firsts: Region,
    buckets: Region,
    pub size: usize,
}

/// For one row. Slices with an entry for each label have just that many.
pub struct Scratch<'a, F> {
    /// Whole vectors.
    pub scores: &'a mut [F],
    /// By class: how often a label appears. Other entries are not kept.
    pub repeats: &'a mut [u32],
    pub labels: &'a mut [u32],
    pub label_scores: &'a mut [F],
    pub thresholds: &'a mut [F],
    /// Classes above each threshold.
    pub above: &'a mut [u32],
    pub ladder: Ladder<'a, F>,
}

impl Layout {
    pub fn new(problem: &Problem) -> Result<Self> {
        let (&Problem { classes, width, .. }, float, word) = (problem, problem.dtype.math().size(), size_of::<u32>());
        let mut regions = Regions::default();
        Ok(Self {
            scores: regions.add(&[(classes * float).next_multiple_of(WIDEST_VECTOR)])?,
            repeats: regions.add(&[classes, word])?,
            labels: regions.add(&[width, word])?,
            label_scores: regions.add(&[width, float])?,
            thresholds: regions.add(&[width, float])?,
            above: regions.add(&[width, word])?,
            sorted: regions.add(&[width + 3, float])?,
            tallies: regions.add(&[width + 1, word])?,
            firsts: regions.add(&[buckets_for(width, classes) + 1, word])?,
            buckets: regions.add(&[buckets_for(width, classes), 4, float])?,
            size: regions.size(),
        })
    }

    /// # Safety
    ///
    /// `size` bytes at `part` must be the caller's alone, and `F` the problem's type for arithmetic.
    #[inline(always)]
    pub unsafe fn scratch<'a, F: Real>(&self, part: usize, labels: usize) -> Scratch<'a, F> {
        // SAFETY: the regions are disjoint, and any bits are a valid number.
        unsafe {
            let repeats = self.repeats.slice::<u32>(part);
            let buckets = buckets_for(labels, repeats.len());
            Scratch {
                scores: self.scores.slice(part),
                labels: &mut self.labels.slice(part)[..labels],
                label_scores: &mut self.label_scores.slice(part)[..labels],
                thresholds: &mut self.thresholds.slice(part)[..labels],
                above: &mut self.above.slice(part)[..labels],
                ladder: Ladder {
                    sorted: &mut self.sorted.slice(part)[..labels + 3],
                    tallies: &mut self.tallies.slice(part)[..labels + 1],
                    firsts: &mut self.firsts.slice(part)[..buckets + 1],
                    buckets: &mut self.buckets.slice(part)[..buckets],
                },
                repeats,
            }
        }
    }
}
