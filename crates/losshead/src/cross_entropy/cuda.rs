//! Chooses the CUDA kernels, lays out their workspace and launches them.

use super::kernels::{EntropyKernel, Job, LONG_ROW_UNITS, Pass, REDUCTIONS};
use super::{Batch, Problem, Run};
use crate::cuda::kernel::ptx::PLANE;
use crate::cuda::kernel::row::{MAX_CUBE, RowPlan};
use crate::cuda::kernel::team::REDUCTION_BYTES;
use crate::cuda::kernel::total::{Divisor, Total, TotalKernel};
use crate::cuda::{Function, Gpu, Launch, Queue};
use crate::loss::{CudaEngine, Definition, Engine, Window};
use crate::tune::{Rehearsal, Stock, bucket};
use crate::workspace::{Region, Regions};
use crate::{Preference, Reduction, Result, View};
use rand::prelude::*;
use std::fmt;

/// Rows that one cube of the tally takes. More go through a first pass.
const TALLY_ROWS: usize = 8 * MAX_CUBE;
/// Rows up to this length are short: their teams follow from their length alone.
const SHORT: usize = 4096;
/// Registers hold two such rows on a multiprocessor.
const HELD_WELL: usize = 16384;
/// Shared memory that rows may take on one multiprocessor, and still leave the loads some cache.
const SHELF_BYTES: usize = 192 << 10;

/// How a row is dealt to units. The tuner may choose in place of the rule.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Knobs {
    /// It stays in registers, if it is plain and they can hold it.
    Held,
    /// It is read in rounds, and this many bytes of it wait in shared memory.
    Rounds { team: usize, shelf: usize },
}

impl Knobs {
    /// Cubes that share a multiprocessor hide each other's waits, so a row gets the smallest that can keep most of it.
    fn by_rule(problem: &Problem) -> Self {
        let shared_by = |cubes: usize| Self::Rounds { team: LONG_ROW_UNITS / cubes, shelf: SHELF_BYTES / cubes };
        match problem.classes * problem.dtype.size() {
            _ if problem.classes <= SHORT => Self::Held,
            _ if problem.options.is_plain() && problem.classes <= HELD_WELL => Self::Held,
            bytes if bytes <= SHELF_BYTES / 3 => shared_by(3),
            bytes if bytes <= SHELF_BYTES => shared_by(2),
            _ => shared_by(1),
        }
    }

    fn all() -> impl Iterator<Item = Self> {
        let shelves = |team| [0, 48, 64, 96, 144, 192].map(|kib: usize| Self::Rounds { team, shelf: kib << 10 });
        [Self::Held].into_iter().chain([4, 3, 2, 1].map(|cubes| LONG_ROW_UNITS / cubes).into_iter().flat_map(shelves))
    }

    /// With the rounds that are shelved.
    fn rows(self, problem: &Problem, shared_limit: usize) -> (RowPlan, usize) {
        let (&Problem { dtype, classes, .. }, is_plain) = (problem, problem.options.is_plain());
        let (team, shelf) = match self {
            Self::Rounds { team, shelf } if classes > SHORT => (team, shelf),
            _ if is_plain && !RowPlan::new(dtype, classes).variant.streamed => {
                return (RowPlan::new(dtype, classes), 0);
            }
            _ if classes <= SHORT => return (RowPlan::streaming(dtype, classes, MAX_CUBE), 0),
            _ => (LONG_ROW_UNITS, 0),
        };
        // Smoothing and the soft cap need registers of their own.
        let rows = if is_plain {
            RowPlan::in_rounds(dtype, classes, team)
        } else {
            RowPlan::streaming_by_cube(dtype, classes, team)
        };
        let room = shelf.min(shared_limit - REDUCTIONS * REDUCTION_BYTES);
        (rows, rows.rounds().min(room / rows.round_bytes()))
    }
}

impl fmt::Display for Knobs {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Held => f.write_str("held"),
            Self::Rounds { team, shelf } => write!(f, "team-{team}.shelf-{}k", shelf >> 10),
        }
    }
}

#[derive(Clone, Debug)]
pub struct CudaPlan {
    rows: RowPlan,
    shelved_rounds: usize,
    /// Long rows that the GPU works on at once.
    wave: usize,
    /// The tally and the rows.
    functions: [Function<EntropyKernel>; 2],
    total: Total,
    divisor: Region,
    partial_sums: Region,
    workspace_size: usize,
}

impl Engine for CudaPlan {
    fn workspace_size(&self, _gradient: bool) -> usize {
        self.workspace_size
    }

    fn variant(&self) -> String {
        format!("{}.shelved-{}", self.rows, self.shelved_rounds)
    }

    fn divisor_at(&self, workspace: usize) -> Option<usize> {
        Some(self.divisor.within(workspace))
    }
}

fn kernels(problem: &Problem, rows: &RowPlan) -> [EntropyKernel; 2] {
    [
        EntropyKernel::Tally { math: problem.dtype.math() },
        EntropyKernel::Rows { variant: rows.variant, is_plain: problem.options.is_plain() },
    ]
}

impl CudaEngine<Problem> for CudaPlan {
    fn new(problem: &Problem, gpu: &Gpu, _preference: Preference, candidate: Option<&str>) -> Result<Self> {
        let named = candidate.and_then(|name| Knobs::all().find(|knobs| knobs.to_string() == name));
        let (rows, shelved_rounds) = named.unwrap_or_else(|| Knobs::by_rule(problem)).rows(problem, gpu.shared_limit);
        let (mut regions, adder) =
            (Regions::default(), TotalKernel { operation: Problem::OPERATION, math: problem.dtype.math() });
        let total = Total::new(gpu, adder, problem.samples(), &mut regions)?;
        let (divisor, partial_sums) =
            (regions.add(&[size_of::<f64>()])?, regions.add(&[tally_cubes(problem.samples()), size_of::<f64>()])?);
        let functions = gpu.load(kernels(problem, &rows))?;
        let wave = gpu.multiprocessors * (LONG_ROW_UNITS / rows.team).max(1);
        Ok(Self { rows, shelved_rounds, wave, functions, total, divisor, partial_sums, workspace_size: regions.size() })
    }

    unsafe fn run(&self, problem: &Problem, run: &Run, queue: &Queue) -> Result {
        let (options, Window { first, count, table, is_first, is_last }) =
            (problem.options, run.part(problem.samples()));
        let ((row_losses, total_loss), divisor) = (run.losses(options.reduction), self.divisor.within(run.workspace));
        let is_mean = options.reduction == Reduction::Mean;
        let shelved_rounds = if run.gradient.is_some() { self.shelved_rounds } else { 0 };
        let job = Job {
            count: count as u64,
            first: first as u64,
            origins: table as u64,
            inner: run.window.map_or(problem.rows[1], |_| count) as u64,
            inner_targets: problem.rows[1] as u64,
            classes: problem.classes as u64,
            ignore_index: options.ignore_index as u64,
            smoothing: options.label_smoothing.to_bits(),
            z_loss: options.z_loss.to_bits(),
            softcap: options.softcap.map_or(0, f64::to_bits),
            divisor_at: if is_mean { divisor as u64 } else { 0 },
            shelved_rounds: shelved_rounds as u64,
            wave: self.wave as u64,
            pass: Pass { settles_ignored: (table != 0).into(), is_unused: (!is_mean).into(), ..Pass::default() },
            teams: self.rows.teams(run.input, run.gradient),
            ledger: self.total.ledger(run.workspace),
            input: run.input.into(),
            targets: run.labels.targets.into(),
            weights: run.labels.weights.into(),
            upstream: run.upstream.into(),
            row_losses: row_losses.into(),
            gradient: run.gradient.into(),
        };
        let tallies = is_first && (is_mean || run.window.is_some());
        // Only the tally may still be running when the rows start: they read all else at once.
        let mut launch = self.rows.launch(count, REDUCTIONS)?.starting_early(tallies);
        launch.shared_bytes += (shelved_rounds * self.rows.round_bytes()) as u32;
        // SAFETY: the tensors are bound to these sizes, the kernels check the labels, and between them they fill the ledger.
        unsafe {
            if tallies {
                self.tally(job, problem.samples(), run.workspace, queue)?;
            }
            queue.launch(self.functions[1], launch, &job)?;
            if !is_last {
                return Ok(());
            }
            let divisor = if is_mean { Divisor::At(divisor) } else { Divisor::Count(1) };
            self.total.launch(queue, run.workspace, total_loss, divisor, problem.classes)
        }
    }
}

fn tally_cubes(rows: usize) -> usize {
    if rows <= TALLY_ROWS { 1 } else { rows.div_ceil(MAX_CUBE).min(MAX_CUBE) }
}

impl CudaPlan {
    /// # Safety
    ///
    /// As for a run, whose job this is.
    unsafe fn tally(&self, job: Job, rows: usize, workspace: usize, queue: &Queue) -> Result {
        let (cubes, [sums, divisor]) =
            (tally_cubes(rows), [self.partial_sums, self.divisor].map(|it| it.within(workspace)));
        let passes: &[_] =
            if cubes > 1 { &[(0, rows, sums, cubes), (sums, cubes, divisor, 1)] } else { &[(0, rows, divisor, 1)] };
        passes.iter().try_for_each(|&(from, count, to, cubes)| {
            let units = count.next_multiple_of(PLANE as usize).clamp(PLANE as usize, MAX_CUBE);
            let launch = Launch::new(cubes, units, REDUCTION_BYTES)?;
            let [from, count, to, cubes, units] = [from, count, to, cubes, units].map(|number| number as u64);
            // SAFETY: the regions have room for each cube's sum.
            unsafe {
                queue.launch(
                    self.functions[0],
                    launch,
                    &Job { pass: Pass { from, count, to, cubes, units, ..job.pass }, ..job },
                )
            }
        })
    }
}

impl Rehearsal<Problem> for CudaPlan {
    fn bucket(problem: &Problem, _preference: Preference) -> String {
        let kind = if problem.options.is_plain() { "plain" } else { "smoothed or capped" };
        format!("N={} C={} {kind}", bucket(problem.samples()), bucket(problem.classes))
    }

    fn candidates(_problem: &Problem) -> Vec<String> {
        Knobs::all().map(|knobs| knobs.to_string()).collect()
    }

    fn labels(problem: &Problem, rng: &mut SmallRng) -> Vec<Stock> {
        let labels = (0..problem.samples().min(64 << 10)).map(|_| rng.random_range(0..problem.classes as i32));
        vec![Stock::Integers(labels.collect(), problem.samples())]
    }

    fn batch<'a>(problem: &Problem, input: View<'a>, labels: &[View<'a>]) -> Batch<'a> {
        Batch { input, targets: labels[0].shaped(problem.rows), weights: None }
    }
}

#[cfg(test)]
mod tests {
    use super::super::Options;
    use super::*;
    use crate::DType;
    use std::collections::HashSet;

    #[test]
    #[ignore = "needs NVRTC; scripts/check runs it"]
    fn every_variant_compiles_for_every_architecture() {
        let mut all = HashSet::new();
        for (&dtype, softcap) in DType::FLOATS.iter().flat_map(|dtype| [(dtype, None), (dtype, Some(1.0))]) {
            for (power, knobs) in (0..=20).flat_map(|power| Knobs::all().map(move |knobs| (power, knobs))) {
                let problem = Problem {
                    dtype,
                    rows: [1, 1],
                    classes: 1 << power,
                    options: Options { softcap, ..Options::default() },
                };
                all.extend(kernels(&problem, &knobs.rows(&problem, 64 << 10).0));
            }
        }
        // Two tallies, and for each type four kinds of plain rows and two of the others.
        assert_eq!(all.len(), 2 + 4 * 6);
        crate::cuda::compile::tests::assert_compile(all);
    }
}
