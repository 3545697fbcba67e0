//! The CPU back end: each worker solves whole rows.

mod row;
mod terms;
mod tile;

use super::{Problem, Run};
use crate::cpu::math::{Real, WIDEST_VECTOR};
use crate::cpu::samples::{Book, Samples};
use crate::cpu::workers::threads_for;
use crate::loss::{CpuEngine, Definition, Engine, table_entry};
use crate::workspace::{Region, Regions};
use crate::{DType, Error, Fault, Reduction, Result};
use fearless_simd::{Level, Simd, dispatch};
use std::ops::Range;
use terms::weight_of;
use tile::TILE;

/// A row costs about as much as this many classes, however short it is.
const ROW_COST: usize = 64;

#[derive(Clone, Debug)]
pub struct CpuPlan {
    samples: Samples,
    /// In each worker's part: the logits of a row or a tile, the soft cap's slopes, and the classes' weights.
    buffers: [Region; 3],
    part_bytes: usize,
}

impl Engine for CpuPlan {
    fn workspace_size(&self, _gradient: bool) -> usize {
        self.samples.workspace_size(self.part_bytes)
    }

    fn variant(&self) -> String {
        "rows".into()
    }

    fn divisor_at(&self, workspace: usize) -> Option<usize> {
        Some(self.samples.divisor.within(workspace))
    }
}

impl CpuEngine<Problem> for CpuPlan {
    fn new(problem: &Problem, limit: usize) -> Result<Self> {
        let (mut regions, options) = (Regions::default(), problem.options);
        let rows = if tile::fits(problem) { TILE } else { 1 };
        let bytes = (rows * problem.classes * problem.dtype.math().size()).next_multiple_of(WIDEST_VECTOR);
        let mut buffer = |is_needed: bool| regions.add(&[usize::from(is_needed), bytes]);
        let buffers = [buffer(true)?, buffer(options.softcap.is_some())?, buffer(options.label_smoothing > 0.0)?];
        let threads = threads_for(problem.samples() * (problem.classes + ROW_COST));
        let samples = Samples::new(problem.samples(), threads)?.fitted(regions.size(), limit)?;
        Ok(Self { samples, buffers, part_bytes: regions.size() })
    }

    unsafe fn run(&self, problem: &Problem, run: &Run, level: Level) -> Result {
        // SAFETY: the caller's duty is the same.
        unsafe {
            match problem.dtype {
                DType::F64 => dispatch!(level, simd => self.run_in::<_, f64>(simd, problem, run)),
                _ => dispatch!(level, simd => self.run_in::<_, f32>(simd, problem, run)),
            }
        }
    }
}

/// Checks every label before anything is written, and adds up their weights.
///
/// # Safety
///
/// The run must be bound to the problem, in `F`.
unsafe fn tally<F: Real>(problem: &Problem, run: &Run) -> Result<f64> {
    let (&Problem { rows: [outer, inner], classes, options, .. }, mut sum) = (problem, 0.0);
    for (sample, (outer, inner)) in (0..outer).flat_map(|outer| (0..inner).map(move |inner| (outer, inner))).enumerate()
    {
        // SAFETY: the targets were bound to this shape.
        match unsafe { run.labels.targets.integer(outer, inner) } {
            label if label == options.ignore_index => {}
            // SAFETY: the label is a class.
            label if (label as u64) < classes as u64 => sum += unsafe { weight_of::<F>(run, label as usize) },
            value => {
                let limit = classes as i64 - 1;
                return Err(Error::InvalidSample {
                    operation: Problem::OPERATION,
                    sample,
                    fault: Fault::Label,
                    value,
                    limit,
                });
            }
        }
    }
    Ok(sum)
}

impl CpuPlan {
    unsafe fn run_in<S: Simd, F: Real>(&self, simd: S, problem: &Problem, run: &Run) -> Result {
        let (window, inner, options) = (run.part(problem.samples()), problem.rows[1], problem.options);
        // SAFETY: the workspace is ours, and the run is bound.
        let divisor = unsafe {
            let stored = &mut self.samples.divisor.slice::<f64>(run.workspace)[0];
            if window.is_first {
                let weight = tally::<F>(problem, run)?;
                *stored = if options.reduction == Reduction::Mean { weight } else { 1.0 };
            }
            *stored
        };
        // SAFETY: a table has an entry for each turn.
        let sample_of = |turn| unsafe { table_entry(window.table, turn) };
        // Most batches have one dimension, and need no division.
        let on_grid = |sample| if sample < inner { (0, sample) } else { (sample / inner, sample % inner) };
        let place_of = |turn| if run.window.is_some() { (0, turn - window.first) } else { on_grid(turn) };
        let labelled = |turn| {
            let sample = sample_of(turn);
            let (outer, within) = on_grid(sample);
            // SAFETY: the targets were bound to this grid.
            (sample, unsafe { run.labels.targets.integer(outer, within) })
        };
        let solve = |part, turn: usize, scale| {
            let (place, (_, label)) = (place_of(turn), labelled(turn));
            simd.vectorize(
                // SAFETY: the run is bound, its labels were checked, and each row and part has one worker.
                #[inline(always)]
                || unsafe {
                    let buffers = self.buffers.map(|it| it.slice(part));
                    row::solve::<S, F::Native<S>>(simd, problem, run, place, label, scale, buffers)
                },
            )
        };
        let solve_tiles = |part, mut turns: Range<usize>, book: &Book| {
            while !turns.is_empty() {
                let start = turns.start;
                let (outer, first) = place_of(start);
                let rows =
                    first..if run.window.is_some() { first + turns.len() } else { inner.min(first + turns.len()) };
                turns.start += rows.len();
                simd.vectorize(
                    // SAFETY: as for a row, and at most a tile's samples come at once.
                    #[inline(always)]
                    || unsafe {
                        let (buffers, in_lane) = (self.buffers.map(|it| it.slice(part)), |lane| labelled(start + lane));
                        tile::solve::<S, F::Native<S>>(simd, problem, run, (outer, rows), in_lane, book, buffers)
                    },
                );
            }
        };
        // SAFETY: the run is bound, with the workspace for these parts.
        unsafe {
            if tile::suits(problem, run) {
                self.samples.solve_runs::<_, F>(problem, run, self.part_bytes, TILE, |_| divisor, solve_tiles);
            } else {
                self.samples.solve::<_, F>(problem, run, self.part_bytes, sample_of, |_| divisor, solve);
            }
            if let (Some(loss), Reduction::Mean, 0) = (run.loss, options.reduction, problem.samples()) {
                loss.element::<F>(0).write(F::nan());
            }
        }
        Ok(())
    }
}
