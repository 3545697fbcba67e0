//! One worker's part of the workspace.

use super::lattice::{FLOW_FLOATS, STATE_FLOATS};
use crate::Result;
use crate::cpu::math::{Real, WIDEST_VECTOR};
use crate::ctc::Problem;
use crate::workspace::{Region, Regions};

/// The shares of a segment fit in a core's own cache, where the target is short enough.
const SEGMENT_BYTES: usize = 256 << 10;

/// With at most this many classes, each has a column among the emissions, and none is gathered.
pub fn most_columns(labels: usize) -> usize {
    (labels + 1).max(64)
}

pub struct Scratch<'a, F> {
    /// For each thread that works on rows: room for a row, and for its gathered columns.
    pub buffers: &'a mut [F],
    pub buffer_length: usize,
    pub classes: &'a mut [u32],
    pub offsets: &'a mut [u32],
    pub may_skip: &'a mut [F],
    pub emissions: &'a mut [F],
    pub divisors: &'a mut [f64],
    pub state: &'a mut [F],
    /// Frames between checkpoints. The slices from here on are empty without a gradient.
    pub segment: usize,
    pub checkpoints: &'a mut [F],
    pub shares: &'a mut [F],
    pub posteriors: &'a mut [F],
    pub pooled: &'a mut [F],
}

/// The regions of a [`Scratch`].
#[derive(Clone, Debug)]
pub struct Layout {
    buffers: Region,
    buffer_length: usize,
    classes: Region,
    offsets: Region,
    may_skip: Region,
    emissions: Region,
    divisors: Region,
    state: Region,
    segment: usize,
    checkpoints: Region,
    shares: Region,
    posteriors: Region,
    pooled: Region,
    pub size: usize,
}

impl Layout {
    pub fn new(problem: &Problem, row_threads: usize, gradient: bool) -> Result<Self> {
        let (float, steps, labels) = (problem.dtype.math().size(), problem.frames + 1, problem.lattice_labels());
        let padded = |count: usize| count.next_multiple_of(WIDEST_VECTOR / float);
        let (positions, columns) = (padded(labels + 1), padded(problem.classes.min(most_columns(labels))));
        let buffer_length = padded(problem.classes) + columns;
        // The square root balances checkpoints against shares.
        let segment = (SEGMENT_BYTES / (FLOW_FLOATS * positions * float)).max((2 * steps).isqrt()).min(steps);
        let (mut regions, if_gradient) = (Regions::default(), usize::from(gradient));
        Ok(Self {
            buffers: regions.add(&[row_threads, buffer_length, float])?,
            buffer_length,
            classes: regions.add(&[positions, size_of::<u32>()])?,
            offsets: regions.add(&[positions, size_of::<u32>()])?,
            may_skip: regions.add(&[positions, float])?,
            emissions: regions.add(&[steps, columns, 2, float])?,
            divisors: regions.add(&[steps, size_of::<f64>()])?,
            state: regions.add(&[positions, STATE_FLOATS, float])?,
            segment,
            checkpoints: regions.add(&[if_gradient, (steps - 1) / segment, positions, STATE_FLOATS, float])?,
            shares: regions.add(&[if_gradient, segment, positions, FLOW_FLOATS, float])?,
            posteriors: regions.add(&[if_gradient, positions, FLOW_FLOATS, float])?,
            pooled: regions.add(&[if_gradient, columns, 2, float])?,
            size: regions.size(),
        })
    }

    /// # Safety
    ///
    /// `self.size` bytes at `address` must be the caller's alone while the result lives.
    pub unsafe fn scratch<'a, F: Real>(&self, address: usize) -> Scratch<'a, F> {
        // SAFETY: the regions are disjoint, and within those bytes.
        unsafe {
            Scratch {
                buffers: self.buffers.slice(address),
                buffer_length: self.buffer_length,
                classes: self.classes.slice(address),
                offsets: self.offsets.slice(address),
                may_skip: self.may_skip.slice(address),
                emissions: self.emissions.slice(address),
                divisors: self.divisors.slice(address),
                state: self.state.slice(address),
                segment: self.segment,
                checkpoints: self.checkpoints.slice(address),
                shares: self.shares.slice(address),
                posteriors: self.posteriors.slice(address),
                pooled: self.pooled.slice(address),
            }
        }
    }
}
