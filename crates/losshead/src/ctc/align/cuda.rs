//! Lays out the CUDA kernels' workspace and launches them.

use super::Problem;
use super::kernels::{
    AlignKernel, CHUNK, Job, LEAST_HELD, MOST_HELD, MOST_UNITS, SHARED_BYTES, Source, VERDICT_UNITS, fresh,
};
use super::plan::Run;
use super::problem::FEW_CLASSES;
use crate::Result;
use crate::ctc::kernels::{CtcKernel, Scratch};
use crate::ctc::lattice::{lattice_job, lattice_sizes, starts_launch, upload_bytes};
use crate::cuda::kernel::ptx::PLANE;
use crate::cuda::kernel::row::RowPlan;
use crate::cuda::kernel::softmax;
use crate::cuda::kernel::team::REDUCTION_BYTES;
use crate::cuda::{Function, Gpu, Launch, Queue};
use crate::workspace::{Region, Regions};

/// Up to this many bytes of states are kept after every chunk, which spares sweeping again.
const EVERY_CHUNK_BYTES: usize = 128 << 20;
/// Up to two planes for each scheduler mostly wait for their own instructions.
const QUICK_UNITS: usize = 8 * PLANE as usize;
const STATE_BYTES: usize = 2 * size_of::<f64>();

/// The regions of [`Job`], and those that CTC's part of it needs.
#[derive(Clone, Debug)]
pub struct Layout {
    columns: usize,
    chunks: usize,
    segment: usize,
    reach: usize,
    checkpoint_rows: usize,
    uploads: Region,
    starts: Region,
    table: Region,
    tops: Region,
    checkpoints: Region,
    replays: Region,
    verdicts: Region,
    pub size: usize,
}

impl Layout {
    fn new(problem: &Problem, segment: usize) -> Result<Self> {
        let (batch, chunks, positions) = (problem.batch, problem.frames / CHUNK + 1, problem.positions());
        let (reach, checkpoint_rows, mut regions) =
            (positions.min(segment * CHUNK + 1), 2 + (chunks - 1) / segment, Regions::default());
        let columns = if problem.classes <= FEW_CLASSES { problem.classes + 1 } else { 0 };
        Ok(Self {
            columns,
            chunks,
            segment,
            reach,
            checkpoint_rows,
            uploads: regions.add(&[upload_bytes(&problem.lattice())])?,
            starts: regions.add(&[batch + 1, size_of::<u64>()])?,
            table: regions.add(&[batch, chunks, CHUNK, columns, size_of::<f64>()])?,
            tops: regions.add(&[batch, chunks, CHUNK, 2, size_of::<f64>()])?,
            checkpoints: regions.add(&[batch, checkpoint_rows, positions, STATE_BYTES])?,
            replays: regions.add(&[batch, segment - 1, reach, STATE_BYTES])?,
            verdicts: regions.add(&[batch, 2, size_of::<u32>()])?,
            size: regions.size(),
        })
    }
}

#[derive(Clone, Debug)]
pub struct CudaPlan {
    pub layout: Layout,
    rows: RowPlan,
    starts: Function<CtcKernel>,
    functions: [Function<AlignKernel>; 3],
    launches: [Launch; 3],
}

fn kernels(rows: &RowPlan, is_tabled: bool, held: usize) -> [AlignKernel; 3] {
    let source = Source { dtype: rows.variant.dtype, is_tabled };
    [AlignKernel::Emissions(rows.variant), AlignKernel::Path(source, held), AlignKernel::Verdict]
}

impl CudaPlan {
    pub fn new(problem: &Problem, gpu: &Gpu, limit: usize) -> Result<Self> {
        let sparse = Layout::new(problem, problem.segment().div_ceil(CHUNK))?;
        let dense = Layout::new(problem, 1)
            .ok()
            .filter(|it| it.checkpoints.bytes() <= EVERY_CHUNK_BYTES && it.size <= limit.max(sparse.size));
        let (layout, rows) = (dense.unwrap_or(sparse), RowPlan::new(problem.dtype, problem.classes));
        let units = |held| problem.positions().div_ceil(fresh(held)) * PLANE as usize;
        let held = if units(LEAST_HELD) <= QUICK_UNITS { LEAST_HELD } else { MOST_HELD };
        let launches = [
            rows.launch(layout.chunks * CHUNK * problem.batch, softmax::REDUCTIONS)?,
            Launch::new(problem.batch, units(held).min(MOST_UNITS), SHARED_BYTES)?,
            Launch::new(problem.batch.min(1), VERDICT_UNITS as usize, REDUCTION_BYTES)?,
        ];
        Ok(Self {
            rows,
            starts: gpu.load([CtcKernel::Starts])?[0],
            functions: gpu.load(kernels(&rows, layout.columns > 0, held))?,
            layout,
            launches,
        })
    }

    pub fn segment_frames(&self) -> usize {
        self.layout.segment * CHUNK
    }

    /// # Safety
    ///
    /// `run` must be bound to `problem` and the queue, whose context must be current.
    pub unsafe fn run(&self, problem: &Problem, run: &Run, queue: &Queue) -> Result {
        let (layout, ctc, address) =
            (&self.layout, problem.lattice(), |region: Region| region.within(run.workspace) as u64);
        // SAFETY: the caller's duty is the same, and the region is for those uploads.
        let mut lattice =
            unsafe { lattice_job(&ctc, run.input, run.labels, layout.uploads.within(run.workspace), queue) }?;
        lattice.sizes = lattice_sizes(&ctc);
        lattice.scratch = Scratch { starts: address(layout.starts), ..Scratch::default() };
        lattice.teams = self.rows.teams(run.input, None);
        let job = Job {
            lattice,
            has_wildcard: problem.options.wildcard.is_some().into(),
            wildcard: problem.options.wildcard.map_or(0, i64::from) as u64,
            skip_too_long: problem.options.skip_too_long.into(),
            reads_every_class: problem.reads_every_class().into(),
            columns: layout.columns as u64,
            chunks: layout.chunks as u64,
            segment: layout.segment as u64,
            reach: layout.reach as u64,
            units: self.launches[1].threads.into(),
            table: address(layout.table),
            tops: address(layout.tops),
            checkpoints: address(layout.checkpoints),
            checkpoint_rows: layout.checkpoint_rows as u64,
            replays: address(layout.replays),
            verdicts: address(layout.verdicts),
            path: run.path.into(),
            scores: run.scores.into(),
        };
        // SAFETY: the tensors are bound to these sizes, and the kernels check what they hold.
        unsafe {
            queue.launch(self.starts, starts_launch(&lattice.sizes)?, &lattice)?;
            self.functions
                .into_iter()
                .zip(self.launches)
                .try_for_each(|(function, launch)| queue.launch(function, launch, &job))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DType;
    use crate::ctc::Targets;
    use std::collections::HashSet;

    #[test]
    fn an_hour_takes_far_less_than_a_hundred_times_a_tenth_of_it() {
        let size = |frames, classes, width| {
            let problem = Problem {
                dtype: DType::F32,
                frames,
                batch: 1,
                classes,
                targets: Targets::Padded { width },
                options: Default::default(),
            };
            Layout::new(&problem, problem.segment().div_ceil(CHUNK)).unwrap().size
        };
        for (classes, mib) in [(32, 100), (FEW_CLASSES, 400), (5000, 50)] {
            assert!(size(180_000, classes, 50_000) < (mib << 20).min(20 * size(18_000, classes, 5000)));
        }
    }

    #[test]
    #[ignore = "needs NVRTC; scripts/check runs it"]
    fn every_variant_compiles_for_every_architecture() {
        let rows = DType::FLOATS.iter().flat_map(|&dtype| (0..=20).map(move |power| RowPlan::new(dtype, 1 << power)));
        let paths = [(false, LEAST_HELD), (false, MOST_HELD), (true, LEAST_HELD), (true, MOST_HELD)];
        let all = rows.flat_map(|rows| paths.map(|(is_tabled, held)| kernels(&rows, is_tabled, held)));
        crate::cuda::compile::tests::assert_compile(all.flatten().collect::<HashSet<_>>());
    }
}
