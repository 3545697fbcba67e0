//! Deals a batch's samples to workers, and combines their losses in a fixed order.

use super::math::Real;
use super::workers::share;
use crate::loss::{Definition, Run};
use crate::workspace::{Region, Regions};
use crate::{Reduction, Result};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

/// Neighbouring samples share cache lines, so a worker takes this many bytes of them at once.
const RUN_BYTES: usize = 1024;
/// Of many samples it takes more, so that it asks only this often and its reads are prefetched.
const MOST_RUNS: usize = 32;

/// The head of a workspace. Each worker's own part follows it.
#[derive(Clone, Debug)]
pub struct Samples {
    /// A `usize` for each sample, which is the loss's to use.
    pub notes: Region,
    /// An f64, likewise.
    pub divisor: Region,
    losses: Region,
    head: Regions,
    pub workers: usize,
}

/// Where workers find each sample's scale, and enter its loss.
pub struct Book<'a> {
    losses: &'a [AtomicU64],
    scale: &'a (dyn Fn(usize) -> f64 + Sync),
}

impl Book<'_> {
    /// The derivative of the caller's result by the sample's loss.
    #[inline]
    pub fn scale(&self, sample: usize) -> f64 {
        assert!(sample < self.losses.len());
        (self.scale)(sample)
    }

    #[inline]
    pub fn enter(&self, sample: usize, loss: f64) {
        self.losses[sample].store(loss.to_bits(), Ordering::Relaxed);
    }
}

impl Samples {
    pub fn new(samples: usize, threads: usize) -> Result<Self> {
        let mut head = Regions::default();
        let (notes, losses) = (head.add(&[samples, size_of::<usize>()])?, head.add(&[samples, size_of::<f64>()])?);
        let divisor = head.add(&[size_of::<f64>()])?;
        Ok(Self { notes, divisor, losses, head, workers: threads.min(samples).max(1) })
    }

    /// Keeps as many workers, each with a part of `bytes`, as fit within `limit`, and at least one.
    pub fn fitted(mut self, bytes: usize, limit: usize) -> Result<Self> {
        self.workers = (limit.saturating_sub(self.head.size()) / bytes).clamp(1, self.workers);
        let mut whole = self.head;
        whole.add(&[self.workers, bytes])?;
        Ok(self)
    }

    pub fn workspace_size(&self, bytes: usize) -> usize {
        self.head.size().saturating_add(self.workers.saturating_mul(bytes))
    }

    /// Calls `solve(part, turn, scale)` for each turn of the run's window, and after the last window writes
    /// the loss. `sample_of` gives a turn's sample; one that has no turn costs nothing. `part` is the
    /// address of the worker's `bytes`, `scale` is the derivative of the caller's result by the
    /// sample's loss, and `mean_divisor` is what a mean divides that loss by.
    ///
    /// # Safety
    ///
    /// `run` must be bound on the host to `problem`, in `F`, with a workspace for parts of `bytes`.
    pub unsafe fn solve<L: Definition, F: Real>(
        &self,
        problem: &L,
        run: &Run<L>,
        bytes: usize,
        sample_of: impl Fn(usize) -> usize + Sync,
        mean_divisor: impl Fn(usize) -> f64 + Sync,
        solve: impl Fn(usize, usize, f64) -> f64 + Sync,
    ) {
        let classes = problem.input_shape().as_ref().last().copied().unwrap_or(1);
        let neighbors = RUN_BYTES.div_ceil(classes * problem.dtype().size());
        let neighbors = neighbors.max(run.part(problem.samples()).count / (MOST_RUNS * self.workers));
        let each = |part, turns: Range<usize>, book: &Book| {
            for turn in turns {
                let sample = sample_of(turn);
                book.enter(sample, solve(part, turn, book.scale(sample)));
            }
        };
        // SAFETY: the caller's duty is the same.
        unsafe { self.solve_runs::<L, F>(problem, run, bytes, neighbors, mean_divisor, each) }
    }

    /// The same, for a `solve` that takes up to `most` turns at once and keeps the book itself.
    ///
    /// # Safety
    ///
    /// As for [`Self::solve`].
    pub unsafe fn solve_runs<L: Definition, F: Real>(
        &self,
        problem: &L,
        run: &Run<L>,
        bytes: usize,
        most: usize,
        mean_divisor: impl Fn(usize) -> f64 + Sync,
        solve: impl Fn(usize, Range<usize>, &Book) + Sync,
    ) {
        let &Run { upstream, workspace, .. } = run;
        // SAFETY: the workspace is ours.
        let losses = unsafe { self.losses.slice::<AtomicU64>(workspace) };
        let window = run.part(losses.len());
        if window.is_first && window.table != 0 {
            losses.fill_with(AtomicU64::default);
        }
        let divisor = |sample| if problem.reduction() == Reduction::Mean { mean_divisor(sample) } else { 1.0 };
        // SAFETY: it was bound as one element for each sample, or one in all.
        let upstream = |sample| upstream.map_or(1.0, |tensor| unsafe { tensor.element::<F>(sample).read() }.widened());
        let book = Book { losses, scale: &|sample| upstream(sample) / divisor(sample) };
        share(window.count, self.workers.min(window.count).max(1), most, |worker, turns| {
            solve(
                workspace + self.head.size() + worker * bytes,
                window.first + turns.start..window.first + turns.end,
                &book,
            );
        });

        let Some(output) = run.loss.filter(|_| window.is_last) else { return };
        let losses = losses.iter_mut().map(|bits| f64::from_bits(*bits.get_mut())).enumerate();
        // SAFETY: the loss was bound as one element for each sample, or one in all.
        let write = |(index, loss): (usize, f64)| unsafe { output.element::<F>(index).write(F::of(loss)) };
        if problem.reduction() == Reduction::None {
            losses.for_each(write);
        } else {
            write((0, losses.fold(0.0, |sum, (sample, loss)| sum + loss / divisor(sample))));
        }
    }
}
