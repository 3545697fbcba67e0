//! The CPU back end. Each worker solves whole samples; with fewer samples than threads, the rest
//! help with the rows. `docs/ctc.md` explains the method.

mod lattice;
mod rows;
mod sample;
mod scratch;
mod wide;

use super::labels::Target;
use super::{Problem, Run};
use crate::cpu::math::Real;
use crate::cpu::samples::Samples;
use crate::cpu::workers::{in_rayon, threads_for};
use crate::loss::{CpuEngine, Engine, table_entry};
use crate::tensor::Tensor;
use crate::{DType, Result};
use fearless_simd::{Level, Simd, dispatch};
use sample::Sample;
use scratch::Layout;

/// A position of the lattice costs about as much as this many classes of a row.
const POSITION_COST: usize = 4;

#[derive(Clone, Debug)]
pub struct CpuPlan {
    /// Its notes are where each target starts.
    samples: Samples,
    /// Without a gradient, and with one.
    layouts: [Layout; 2],
    /// Whether several workers each have helpers for their rows.
    is_nested: bool,
}

impl Engine for CpuPlan {
    fn workspace_size(&self, gradient: bool) -> usize {
        self.samples.workspace_size(self.layouts[usize::from(gradient)].size)
    }

    fn variant(&self) -> String {
        "flow-back".into()
    }
}

impl CpuEngine<Problem> for CpuPlan {
    fn new(problem: &Problem, limit: usize) -> Result<Self> {
        let frame_cost = problem.classes + POSITION_COST * (problem.lattice_labels() + 1);
        let threads = threads_for(problem.frames * problem.batch * frame_cost);
        let samples = Samples::new(problem.batch, threads)?;
        let mut row_threads = threads_for(problem.frames * problem.classes).min(threads / samples.workers);
        if samples.workspace_size(Layout::new(problem, row_threads, true)?.size) > limit {
            row_threads = 1;
        }
        let layouts = [Layout::new(problem, row_threads, false)?, Layout::new(problem, row_threads, true)?];
        let samples = samples.fitted(layouts[1].size, limit)?;
        Ok(Self { is_nested: samples.workers > 1 && row_threads > 1, samples, layouts })
    }

    unsafe fn run(&self, problem: &Problem, run: &Run, level: Level) -> Result {
        // SAFETY: the caller's duty is the same.
        in_rayon(self.is_nested, || unsafe {
            match problem.dtype {
                DType::F64 => dispatch!(level, simd => self.run_in::<_, f64>(simd, problem, run)),
                _ => dispatch!(level, simd => self.run_in::<_, f32>(simd, problem, run)),
            }
        });
        Ok(())
    }
}

impl CpuPlan {
    unsafe fn run_in<S: Simd, F: Real>(&self, simd: S, problem: &Problem, run: &Run) {
        // SAFETY: the workspace is ours.
        let starts = unsafe { self.samples.notes.slice::<usize>(run.workspace) };
        for (start, target) in starts.iter_mut().zip(run.labels.each_target(problem)) {
            *start = target.start;
        }
        let window = run.part(problem.batch);
        let layout = &self.layouts[usize::from(run.gradient.is_some())];
        // SAFETY: the lengths were bound on the host, one for each sample.
        let length_in = |lengths: Tensor, sample| unsafe { lengths.integer(sample, 0) } as usize;
        let mean_divisor = |sample| (length_in(run.labels.target_lengths, sample).max(1) * problem.batch) as f64;
        let solve = |part, sample: usize, scale| {
            let target = Target { sample, start: starts[sample], length: length_in(run.labels.target_lengths, sample) };
            let frames = length_in(run.labels.input_lengths, sample);
            // SAFETY: a table has an entry for each sample, and one more.
            let [origin, start, end] =
                [window.first, sample, sample + 1].map(|index| unsafe { table_entry(window.table, index) });
            let (slot, room) = (start - origin, if window.table == 0 { problem.frames } else { end - start });
            let sample = Sample { problem, run, target, frames, slot, room, scale: F::of(scale) };
            let loss = simd.vectorize(
                // SAFETY: the run is bound and checked, and each sample and part has one worker.
                #[inline(always)]
                || unsafe { sample.solve::<S, F::Native<S>>(simd, &mut layout.scratch(part)) },
            );
            if loss == f64::INFINITY && problem.options.zero_infinity { 0.0 } else { loss }
        };
        // SAFETY: the run is bound, with the workspace for this layout.
        unsafe { self.samples.solve::<_, F>(problem, run, layout.size, |sample| sample, mean_divisor, solve) };
    }
}
