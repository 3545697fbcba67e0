//! The CPU back end: each worker solves whole rows. `docs/multilabel-margin.md` explains the method.
//!
//! A label's *threshold* is its score less one, and a class's *rank* is the number of thresholds
//! below its score.

mod few;
mod many;
mod row;
mod scratch;

use super::{Problem, Run};
use crate::cpu::math::Real;
use crate::cpu::samples::Samples;
use crate::cpu::workers::{share, threads_for};
use crate::loss::{CpuEngine, Definition, Engine};
use crate::{DType, Error, Fault, Result};
use fearless_simd::{Level, Simd, dispatch};
use scratch::Layout;
use std::sync::atomic::{AtomicUsize, Ordering};

/// A row costs about as much as this many classes, however short it is.
const ROW_COST: usize = 128;
/// Rows whose labels a worker counts at a time.
const COUNTED_TOGETHER: usize = 16;

#[derive(Clone, Debug)]
pub struct CpuPlan {
    /// Its notes are where each row's labels end.
    samples: Samples,
    layout: Layout,
}

impl Engine for CpuPlan {
    fn workspace_size(&self, _gradient: bool) -> usize {
        self.samples.workspace_size(self.layout.size)
    }

    fn variant(&self) -> String {
        "ranks".into()
    }
}

impl CpuEngine<Problem> for CpuPlan {
    fn new(problem: &Problem, limit: usize) -> Result<Self> {
        let layout = Layout::new(problem)?;
        let threads = threads_for(problem.rows * (problem.classes + ROW_COST));
        Ok(Self { samples: Samples::new(problem.rows, threads)?.fitted(layout.size, limit)?, layout })
    }

    unsafe fn run(&self, problem: &Problem, run: &Run, level: Level) -> Result {
        // SAFETY: the caller's duty is the same.
        unsafe {
            let counts = self.count_labels(problem, run)?;
            match problem.dtype {
                DType::F64 => dispatch!(level, simd => self.run_in::<_, f64>(simd, problem, run, counts)),
                _ => dispatch!(level, simd => self.run_in::<_, f32>(simd, problem, run, counts)),
            }
        }
        Ok(())
    }
}

impl CpuPlan {
    /// Checks every label before anything is written.
    unsafe fn count_labels<'a>(&self, problem: &Problem, run: &'a Run) -> Result<&'a [AtomicUsize]> {
        // SAFETY: the workspace is ours.
        let counts = &*unsafe { self.samples.notes.slice::<AtomicUsize>(run.workspace) };
        // SAFETY: the targets were bound on the host, and callers stay within their shape.
        let label = |row, position| unsafe { run.labels.integer(row, position) };
        let first_bad = AtomicUsize::new(usize::MAX);
        share(problem.rows, self.samples.workers, COUNTED_TOGETHER, |_, rows| {
            for row in rows {
                let end = (0..problem.width).find(|&position| label(row, position) as u64 >= problem.classes as u64);
                counts[row].store(end.unwrap_or(problem.width), Ordering::Relaxed);
                if end.is_some_and(|end| label(row, end) != -1) {
                    first_bad.fetch_min(row, Ordering::Relaxed);
                }
            }
        });
        let sample = first_bad.into_inner();
        let Some(end) = counts.get(sample) else { return Ok(counts) };
        let (value, limit) = (label(sample, end.load(Ordering::Relaxed)), problem.classes as i64 - 1);
        Err(Error::InvalidSample { operation: Problem::OPERATION, sample, fault: Fault::Label, value, limit })
    }

    unsafe fn run_in<S: Simd, F: Real>(&self, simd: S, problem: &Problem, run: &Run, counts: &[AtomicUsize]) {
        let solve = |part, row: usize, scale: f64| {
            let (labels, per_class) = (counts[row].load(Ordering::Relaxed), 1.0 / problem.classes as f64);
            let sum = simd.vectorize(
                // SAFETY: the run is bound, that many labels were checked, and each row and part has one worker.
                #[inline(always)]
                || unsafe {
                    let scratch = self.layout.scratch::<F>(part, labels);
                    row::solve::<S, F::Native<S>>(simd, run, row, problem.classes, F::of(scale * per_class), scratch)
                },
            );
            sum * per_class
        };
        // SAFETY: the run is bound, with the workspace for this layout.
        unsafe {
            self.samples.solve::<_, F>(problem, run, self.layout.size, |row| row, |_| problem.rows as f64, solve)
        };
    }
}
