//! The CPU back end. Each worker solves whole samples; with fewer samples than threads, the rest
//! help with the rows. `docs/ctc.md` explains the method.

mod lattice;
mod rows;
mod sample;
mod scratch;
mod wide;

use super::Problem;
use super::labels::Target;
use super::plan::Run;
use crate::cpu::InstructionSet;
use crate::cpu::math::Real;
use crate::cpu::workers::{share, threads_for};
use crate::workspace::{Region, Regions};
use crate::{DType, Preference, Reduction, Result};
use fearless_simd::{Level, Simd, dispatch};
use sample::Sample;
use scratch::Layout;
use std::sync::atomic::{AtomicU64, Ordering};

/// Neighbouring samples share cache lines, so a worker takes this many bytes of each frame at once.
const RUN_BYTES: usize = 1024;
/// A position of the lattice costs about as much as this many classes of a row.
const POSITION_COST: usize = 4;

#[derive(Clone, Debug)]
pub struct CpuPlan {
    instructions: InstructionSet,
    level: Level,
    workers: usize,
    /// Without a gradient, and with one.
    layouts: [Layout; 2],
    starts: Region,
    losses: Region,
    /// Where the workers' parts of the workspace begin.
    shared_size: usize,
}

impl CpuPlan {
    pub fn new(problem: &Problem, preference: &Preference) -> Result<Self> {
        let instructions = preference.instruction_set.unwrap_or_else(InstructionSet::fastest);
        let mut regions = Regions::default();
        let starts = regions.add(&[problem.batch, size_of::<usize>()])?;
        let losses = regions.add(&[problem.batch, size_of::<f64>()])?;
        let shared_size = regions.size();

        let frame_cost = problem.classes + POSITION_COST * (problem.lattice_labels() + 1);
        let threads = threads_for(problem.frames * problem.batch * frame_cost);
        let mut workers = threads.min(problem.batch).max(1);
        let mut row_threads = threads_for(problem.frames * problem.classes).min(threads / workers);
        let room = preference.workspace_limit.map_or(usize::MAX, |limit| limit.saturating_sub(shared_size));
        if Layout::new(problem, row_threads, true)?.size > room / workers {
            row_threads = 1;
            workers = (room / Layout::new(problem, 1, true)?.size).clamp(1, workers);
        }
        let layouts = [Layout::new(problem, row_threads, false)?, Layout::new(problem, row_threads, true)?];
        regions.add(&[workers, layouts[1].size])?;
        Ok(Self { instructions, level: instructions.require()?, workers, layouts, starts, losses, shared_size })
    }

    pub fn workspace_size(&self, gradient: bool) -> usize {
        self.shared_size + self.workers * self.layouts[usize::from(gradient)].size
    }

    /// The instruction set and the variant.
    pub fn describe(&self) -> (String, String) {
        (self.instructions.to_string(), "flow-back".into())
    }

    /// # Safety
    ///
    /// `run` must be bound on the host to `problem`, which this plan is for, with its labels checked.
    pub unsafe fn run(&self, problem: &Problem, run: &Run) {
        // SAFETY: the caller's duty is the same.
        unsafe {
            match problem.dtype {
                DType::F64 => dispatch!(self.level, simd => self.run_in::<_, f64>(simd, problem, run)),
                _ => dispatch!(self.level, simd => self.run_in::<_, f32>(simd, problem, run)),
            }
        }
    }

    unsafe fn run_in<S: Simd, F: Real>(&self, simd: S, problem: &Problem, run: &Run) {
        // SAFETY: the workspace is ours, and these regions of it are disjoint.
        let (starts, losses) =
            unsafe { (self.starts.slice::<usize>(run.workspace), self.losses.slice::<AtomicU64>(run.workspace)) };
        for (start, target) in starts.iter_mut().zip(run.labels.each_target(problem)) {
            *start = target.start;
        }
        let options = problem.options;
        let divisor = |length: usize| {
            if options.reduction == Reduction::Mean { (length.max(1) * problem.batch) as f64 } else { 1.0 }
        };
        let layout = &self.layouts[usize::from(run.gradient.is_some())];
        let neighbors = RUN_BYTES.div_ceil(problem.classes * problem.dtype.size());

        share(problem.batch, self.workers, neighbors, |worker, samples| {
            // SAFETY: each worker has its own part of the workspace.
            let mut scratch = unsafe { layout.scratch::<F>(run.workspace + self.shared_size + worker * layout.size) };
            for sample in samples {
                // SAFETY: the run is bound and checked, and each sample goes to one worker.
                let loss = unsafe {
                    let length = run.labels.target_lengths.integer(sample, 0) as usize;
                    let upstream = run.upstream.map_or(1.0, |upstream| upstream.element::<F>(sample).read().widened());
                    let sample = Sample {
                        problem,
                        run,
                        target: Target { sample, start: starts[sample], length },
                        frames: run.labels.input_lengths.integer(sample, 0) as usize,
                        scale: F::of(upstream / divisor(length)),
                    };
                    simd.vectorize(
                        #[inline(always)]
                        || sample.solve::<S, F::Native<S>>(simd, &mut scratch),
                    )
                };
                let loss = if loss == f64::INFINITY && options.zero_infinity { 0.0 } else { loss };
                losses[sample].store(loss.to_bits(), Ordering::Relaxed);
            }
        });

        let Some(output) = run.loss else { return };
        let losses = losses.iter_mut().map(|bits| f64::from_bits(*bits.get_mut()));
        // SAFETY: the loss was bound as one element for each sample, or one in all.
        let write = |(index, loss): (usize, f64)| unsafe { output.element::<F>(index).write(F::of(loss)) };
        if options.reduction == Reduction::None {
            losses.enumerate().for_each(write);
        } else {
            write((
                0,
                losses
                    .zip(run.labels.each_target(problem))
                    .fold(0.0, |sum, (loss, target)| sum + loss / divisor(target.length)),
            ));
        }
    }
}
