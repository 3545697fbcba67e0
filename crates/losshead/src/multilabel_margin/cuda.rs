//! Chooses the CUDA kernels, lays out their workspace and launches them.

use super::kernels::{Job, MarginKernel, Parts, REDUCTIONS, REPORT_BYTES, Tables};
use super::{Batch, Problem, Run};
use crate::cuda::kernel::ptx::Space;
use crate::cuda::kernel::row::{MAX_CUBE, RowPlan};
use crate::cuda::kernel::total::{Divisor, Total, TotalKernel};
use crate::cuda::{Function, Gpu, Launch, Queue};
use crate::loss::{CudaEngine, Definition, Engine};
use crate::tune::{Rehearsal, Stock, bucket};
use crate::workspace::{Region, Regions};
use crate::{Preference, Reduction, Result, View};
use rand::prelude::*;

/// Units that fill a large GPU.
const FULL_GPU: usize = 128 << 10;
/// What the tuner tries in place of that.
const FILLS: [usize; 6] = [16 << 10, 32 << 10, 64 << 10, 256 << 10, 512 << 10, 2048 << 10];
/// Labels that a unit's share of shared memory holds in f32, and still leaves the loads some cache.
const UNIT_LABELS: usize = 12;
/// The workspace for crowded rows, unless four bytes for each score are more.
const CROWDED_BYTES: usize = 32 << 20;
/// Their launch mostly finds nothing to do. Few, small cubes can start while the first launch ends.
const CROWDED_CUBES: usize = 256;
const CROWDED_TEAM: usize = 256;

/// One launch over the rows.
#[derive(Clone, Copy, Debug)]
struct Tier {
    kernel: MarginKernel,
    rows: RowPlan,
    tables: Tables,
    /// Cubes for each row.
    parts: usize,
    launch: Launch,
}

impl Tier {
    /// Every row, with its tables in shared memory.
    fn first(problem: &Problem, shared_limit: usize, fill: usize) -> Result<Self> {
        let &Problem { dtype, classes, width, .. } = problem;
        let unit_labels = UNIT_LABELS * size_of::<f32>() / dtype.math().size();
        // Each unit pays for the row's labels whatever its share of the classes, so a team is only
        // as large as it takes to fill the GPU and to hold an eighth of the classes.
        let share_of_gpu = fill / problem.rows.max(1);
        let rows = RowPlan::streaming(dtype, classes, share_of_gpu.max(width.min(classes / 8) / unit_labels));
        let parts =
            if share_of_gpu > MAX_CUBE { (2 * share_of_gpu / MAX_CUBE).min(rows.rounds() / 2).max(1) } else { 1 };
        let mut launch = rows.launch(problem.rows * parts, REDUCTIONS)?;

        // The largest team has a multiprocessor to itself. The marks take at most 16 KiB.
        let labels = if rows.team == MAX_CUBE { 2 * rows.team } else { rows.team } * unit_labels;
        let window = rows.rounds().min((4096 / rows.team).clamp(4, 16));
        let mut tables = Tables::new(&rows, width.min(labels), window);
        let all_bytes = |tables: Tables| launch.shared_bytes as usize + rows.teams_in_cube() * tables.bytes as usize;
        while all_bytes(tables) > shared_limit {
            tables = Tables::new(&rows, tables.capacity as usize * 15 / 16, window);
        }
        launch.shared_bytes = all_bytes(tables) as u32;
        Ok(Self { kernel: MarginKernel { rows: rows.variant, space: Space::Shared }, rows, tables, parts, launch })
    }

    /// The rows that had too many labels for that, with their tables in the workspace.
    fn crowded(problem: &Problem) -> Result<Self> {
        let bytes = CROWDED_BYTES.max(4 * problem.rows * problem.classes);
        let with_team = |team| {
            let rows = RowPlan::streaming_by_cube(problem.dtype, problem.classes, team);
            let tables = Tables::new(&rows, problem.width, rows.rounds());
            (rows, tables, (bytes / tables.bytes as usize).clamp(1, CROWDED_CUBES))
        };
        let is_huge = with_team(CROWDED_TEAM).2 < CROWDED_CUBES / 8;
        let (rows, tables, cubes) = with_team(if is_huge { MAX_CUBE } else { CROWDED_TEAM });
        let launch = rows.launch(cubes.min(problem.rows), REDUCTIONS)?.starting_early(true);
        Ok(Self { kernel: MarginKernel { rows: rows.variant, space: Space::Global }, rows, tables, parts: 1, launch })
    }

    fn all(problem: &Problem, shared_limit: usize, fill: usize) -> Result<(Self, Option<Self>)> {
        let shared = Self::first(problem, shared_limit, fill)?;
        let may_overflow = problem.width > shared.tables.capacity as usize;
        Ok((shared, may_overflow.then(|| Self::crowded(problem)).transpose()?))
    }
}

#[derive(Clone, Debug)]
pub struct CudaPlan {
    tiers: [Option<(Tier, Function<MarginKernel>)>; 2],
    total: Total,
    crowded_tables: Region,
    counters: Region,
    reports: Region,
    workspace_size: usize,
}

impl Engine for CudaPlan {
    fn workspace_size(&self, _gradient: bool) -> usize {
        self.workspace_size
    }

    fn variant(&self) -> String {
        let tiers = self.tiers.iter().flatten();
        tiers
            .map(|(tier, _)| format!("{}.parts-{}.labels-{}", tier.rows, tier.parts, tier.tables.capacity))
            .collect::<Vec<_>>()
            .join(".")
    }
}

impl CudaEngine<Problem> for CudaPlan {
    fn new(problem: &Problem, gpu: &Gpu, preference: Preference, candidate: Option<&str>) -> Result<Self> {
        let named = candidate.and_then(|name| FILLS.into_iter().find(|&fill| fill_name(fill) == name));
        let (fill, limit) = (named.unwrap_or(FULL_GPU), preference.workspace_room());
        let (shared, mut crowded) = Tier::all(problem, gpu.shared_limit, fill)?;
        let mut regions = Regions::default();
        let parted_rows = if shared.parts > 1 { problem.rows } else { 0 };
        let counters = regions.add(&[parted_rows, shared.tables.capacity as usize + 1, size_of::<u32>()])?;
        let reports = regions.add(&[parted_rows, shared.parts, REPORT_BYTES])?;
        let adder = TotalKernel { operation: Problem::OPERATION, math: problem.dtype.math() };
        let total = Total::new(gpu, adder, problem.rows, &mut regions)?;
        let table_bytes = crowded.map_or(0, |tier| tier.tables.bytes as usize);
        let cubes = crowded.as_mut().map_or(0, |Tier { launch, .. }| {
            launch.blocks = (launch.blocks as usize).min((regions.room(limit) / table_bytes).max(1)) as u32;
            launch.blocks as usize
        });
        let crowded_tables = regions.add(&[cubes, table_bytes])?;
        let tiers = match crowded {
            Some(crowded) => {
                let [first, second] = gpu.load([shared.kernel, crowded.kernel])?;
                [Some((shared, first)), Some((crowded, second))]
            }
            None => [Some((shared, gpu.load([shared.kernel])?[0])), None],
        };
        Ok(Self { tiers, total, crowded_tables, counters, reports, workspace_size: regions.size() })
    }

    unsafe fn run(&self, problem: &Problem, run: &Run, queue: &Queue) -> Result {
        let (row_losses, total_loss) = run.losses(problem.reduction);
        let divisor = if problem.reduction == Reduction::Mean { problem.rows.max(1) } else { 1 };
        // SAFETY: the region is within the workspace.
        unsafe { queue.clear(self.counters.within(run.workspace), self.counters.bytes()) }?;
        for (tier, function) in self.tiers.iter().flatten() {
            let job = Job {
                rows: problem.rows as u64,
                classes: problem.classes as u64,
                width: problem.width as u64,
                loss_factor: (1.0 / problem.classes as f64).to_bits(),
                gradient_factor: (1.0 / (problem.classes as f64 * divisor as f64)).to_bits(),
                cubes: tier.launch.blocks.into(),
                crowded_tables: self.crowded_tables.within(run.workspace) as u64,
                tables: tier.tables,
                parts: Parts {
                    count: tier.parts as u64,
                    rounds: tier.rows.rounds().div_ceil(tier.parts) as u64,
                    counters: self.counters.within(run.workspace) as u64,
                    reports: self.reports.within(run.workspace) as u64,
                },
                teams: tier.rows.teams(run.input, run.gradient),
                ledger: self.total.ledger(run.workspace),
                input: run.input.into(),
                targets: run.labels.into(),
                upstream: run.upstream.into(),
                row_losses: row_losses.into(),
                gradient: run.gradient.into(),
            };
            // SAFETY: the tensors are bound to these sizes, and the kernel checks the labels.
            unsafe { queue.launch(*function, tier.launch, &job) }?;
        }
        // SAFETY: the tiers fill the ledger, and a reduced loss is one element.
        unsafe { self.total.launch(queue, run.workspace, total_loss, Divisor::Count(divisor), problem.classes) }
    }
}

fn fill_name(units: usize) -> String {
    format!("fill-{}k", units >> 10)
}

impl Rehearsal<Problem> for CudaPlan {
    fn bucket(problem: &Problem, _preference: Preference) -> String {
        let [rows, classes, width] = [problem.rows, problem.classes, problem.width].map(bucket);
        format!("N={rows} C={classes} P={width}")
    }

    fn candidates(_problem: &Problem) -> Vec<String> {
        FILLS.map(fill_name).into()
    }

    /// Narrow targets are full. Those as wide as the classes say nothing of their labels, and get a few.
    fn labels(problem: &Problem, rng: &mut SmallRng) -> Vec<Stock> {
        let &Problem { rows, classes, width, .. } = problem;
        let count = if width < classes { width } else { classes.div_ceil(16).min(16) };
        let label = |at| if at % width < count { rng.random_range(0..classes as i32) } else { -1 };
        let distinct_rows = rows.min((64usize << 10).div_ceil(width.max(1)));
        vec![Stock::Integers((0..distinct_rows * width).map(label).collect(), rows * width)]
    }

    fn batch<'a>(problem: &Problem, input: View<'a>, labels: &[View<'a>]) -> Batch<'a> {
        Batch { input, targets: labels[0].shaped([problem.rows, problem.width]) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DType;
    use crate::cuda::compile::tests::assert_compile;
    use crate::multilabel_margin::MAX_CLASSES;
    use std::collections::HashSet;

    fn tiers(shared_limit: usize) -> impl Iterator<Item = Tier> {
        let sizes = || (0..=MAX_CLASSES.ilog2()).flat_map(|power| [1 << power, (1 << power) / 3 + 1]);
        let shapes = move || sizes().flat_map(move |classes| sizes().map(move |width| (classes, width)));
        DType::FLOATS.iter().flat_map(|&dtype| [1, 300, 1 << 20].map(|rows| (dtype, rows))).flat_map(
            move |(dtype, rows)| {
                shapes().flat_map(move |(classes, width)| {
                    let problem = Problem { dtype, rows, classes, width, reduction: Reduction::Mean };
                    let (shared, crowded) = Tier::all(&problem, shared_limit, FULL_GPU).unwrap();
                    [shared].into_iter().chain(crowded)
                })
            },
        )
    }

    #[test]
    fn tables_fit_shared_memory_and_their_offsets() {
        for limit in [64 << 10, 99 << 10, 227 << 10] {
            assert!(tiers(limit).all(|tier| tier.launch.shared_bytes as usize <= limit && tier.tables.bytes < 1 << 32));
        }
    }

    #[test]
    #[ignore = "needs NVRTC; scripts/check runs it"]
    fn every_variant_compiles_for_every_architecture() {
        let kernels: HashSet<_> = tiers(64 << 10).map(|tier| tier.kernel).collect();
        // For each type: short rows, long rows and crowded ones.
        assert_eq!(kernels.len(), 4 * 3);
        assert_compile(kernels);
        assert_compile([DType::F32, DType::F64].map(|math| TotalKernel { operation: Problem::OPERATION, math }));
    }
}
