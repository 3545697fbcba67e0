//! Chooses the CUDA kernels, lays out their workspace and launches them.

use super::Run;
use super::kernels::{self, CHUNK, CtcKernel, Job, Part, Scratch, Sizes};
use super::lattice::{label_room, lattice_job, lattice_sizes, starts_launch, upload_bytes};
use super::{InputKind, Problem};
use crate::Result;
use crate::cuda::kernel::ptx::{PLANE, Space};
use crate::cuda::kernel::row::RowPlan;
use crate::cuda::kernel::softmax;
use crate::cuda::{Function, Gpu, Launch, Queue};
use crate::loss::Window;
use crate::workspace::{Region, Regions};
use std::fmt;

/// The most shared memory that a block gets without asking.
const SHARED_LIMIT: usize = 48 << 10;

/// Tiles that a large GPU can sweep in both directions with two on each multiprocessor.
const FEW_TILES: usize = 128;
/// Units that leave a large GPU about half empty.
const ROOMY_UNITS: usize = 160 << 10;
/// Planes of the posteriors that a large GPU holds at once, and the shared memory that it has for each.
const RESIDENT_PLANES: usize = 132 * 12;
const SHARED_PER_PLANE: usize = 16 << 10;
/// With more classes than this, a column for each is slow to fetch, and must be the much smaller table.
const FEW_CLASSES: usize = 128;

/// The choices that the tuner may make in place of the rule.
#[derive(Clone, Copy, Debug)]
pub struct Knobs {
    /// A frame's emissions have a column for each class, not for each position.
    by_class: bool,
    /// The most tiles in a cube of the sweep.
    most_tiles: usize,
    /// The sweep starts while the rows' kernel ends.
    sweeps_early: bool,
}

impl Knobs {
    pub fn by_rule(problem: &Problem) -> Self {
        let &Problem { dtype, frames, batch, classes, .. } = problem;
        let (tiles, positions) = (problem.lattice_labels() / PLANE as usize + 1, label_room(problem) + batch);
        Self {
            // Characters repeat, so a column for each class is the smaller table and needs no gather.
            by_class: classes * batch <= if classes <= FEW_CLASSES { 2 * positions } else { positions / 2 },
            // Tiles that share a multiprocessor slow each other, so a small batch spreads out.
            most_tiles: if batch * tiles <= FEW_TILES { 2 } else { kernels::sweep_tiles(dtype.math()) },
            // Cubes that start on a full GPU crowd onto the first multiprocessors to fall free.
            sweeps_early: frames * batch * RowPlan::new(dtype, classes).team <= ROOMY_UNITS,
        }
    }

    /// Those whose table of emissions is not many times larger than it need be.
    pub fn all(problem: &Problem) -> impl Iterator<Item = Self> {
        let columns = [label_room(problem) + problem.batch, problem.classes * problem.batch];
        let tables =
            [false, true].into_iter().filter(move |&it| columns[usize::from(it)] / 8 <= columns[usize::from(!it)]);
        let tiles = 1..=kernels::sweep_tiles(problem.dtype.math());
        let pairs = tables.flat_map(move |by_class| tiles.clone().map(move |most_tiles| (by_class, most_tiles)));
        pairs.flat_map(|(by_class, most_tiles)| {
            [false, true].map(|sweeps_early| Self { by_class, most_tiles, sweeps_early })
        })
    }
}

impl fmt::Display for Knobs {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (columns, start) =
            (if self.by_class { "class" } else { "position" }, if self.sweeps_early { "early" } else { "late" });
        write!(f, "by-{columns}.tiles-{}.{start}", self.most_tiles)
    }
}

/// Each plane repeats some of a chunk's work, so a chunk gets several only if the GPU has room for all at once.
fn posterior_planes(problem: &Problem, columns: usize, by_class: bool) -> usize {
    let plane = PLANE as usize;
    let for_speed = RESIDENT_PLANES / (problem.frames.div_ceil(CHUNK) * problem.batch).max(1);
    let for_shared_memory = kernels::posterior_shared_bytes(problem.dtype.math(), columns).div_ceil(SHARED_PER_PLANE);
    // The loss must not be the last thing done.
    let for_loss = problem.batch.div_ceil(4 * plane);
    // A column for each position means scattered stores, and one plane alone would wait on each.
    let for_stores = if by_class { 1 } else { 2 };
    for_speed.max(for_stores).max(for_shared_memory).max(for_loss).min(kernels::POSTERIOR_UNITS as usize / plane)
}

/// All that planning decides. It needs no GPU.
#[derive(Clone, Debug)]
struct Recipe {
    knobs: Knobs,
    sizes: Sizes,
    rows: RowPlan,
    sums: Space,
    /// The most emissions in one frame of one sample.
    widest: usize,
}

impl Recipe {
    fn new(problem: &Problem, knobs: Knobs) -> Self {
        let &Problem { dtype, frames, classes, .. } = problem;
        let (longest, by_class) = (problem.lattice_labels(), knobs.by_class);
        let widest = if by_class { classes } else { longest + 1 };
        let sums_fit = kernels::posterior_shared_bytes(dtype.math(), widest) <= SHARED_LIMIT;
        let plane = PLANE as usize;
        let tiles = longest / plane + 1;
        let sweep_tiles = tiles.min(knobs.most_tiles);
        let sizes = Sizes {
            chunks: frames.div_ceil(CHUNK) as u64,
            by_class: by_class.into(),
            sweep_tiles: sweep_tiles as u64,
            sweep_cubes: tiles.div_ceil(sweep_tiles) as u64,
            posterior_units: (posterior_planes(problem, widest, by_class) * plane) as u64,
            ..lattice_sizes(problem)
        };
        let sums = if sums_fit { Space::Shared } else { Space::Volatile };
        Self {
            knobs: Knobs { most_tiles: sweep_tiles, ..knobs },
            sizes,
            rows: RowPlan::new(dtype, classes),
            sums,
            widest,
        }
    }

    fn kernels(&self) -> [CtcKernel; 4] {
        let dtype = self.rows.variant.dtype;
        [
            CtcKernel::Starts,
            CtcKernel::Rows(self.rows.variant),
            CtcKernel::Sweep { math: dtype.math() },
            CtcKernel::Posteriors { dtype, sums: self.sums },
        ]
    }

    /// The launches of [`Recipe::kernels`], for this many of the batch's samples.
    fn launches(&self, samples: usize, gradient: bool) -> Result<[Launch; 4]> {
        let Sizes { frames, chunks, sweep_tiles, sweep_cubes, .. } = self.sizes;
        let [rows, chunks, tiles, cubes] =
            [frames * samples as u64, chunks, sweep_tiles, sweep_cubes].map(|size| size as usize);
        let (math, plane) = (self.rows.variant.dtype.math(), PLANE as usize);
        let shared_columns = if gradient && self.sums == Space::Shared { self.widest } else { 0 };
        // The last two may start early only because `rows` waits for all earlier work before it admits them.
        let follows_rows = rows > 0;
        let sweeps_early = follows_rows && self.knobs.sweeps_early;
        let mut of_rows = self.rows.launch(rows, softmax::REDUCTIONS)?.starting_early(true);
        if sweeps_early {
            // A busy multiprocessor keeps its split between cache and shared memory, so ask for the sweep's.
            of_rows.shared_bytes = of_rows.shared_bytes.max(of_rows.threads * 48);
        }
        Ok([
            starts_launch(&self.sizes)?,
            of_rows,
            Launch::new(
                samples * cubes * (2 + usize::from(gradient)),
                2 * tiles * plane,
                kernels::sweep_shared_bytes(math, tiles),
            )?
            .starting_early(sweeps_early),
            Launch::new(
                1 + usize::from(gradient) * chunks * samples,
                self.sizes.posterior_units as usize,
                kernels::posterior_shared_bytes(math, shared_columns),
            )?
            .starting_early(follows_rows),
        ])
    }
}

/// The regions of [`Scratch`], and one for labels and lengths that come from the host.
#[derive(Clone, Debug)]
struct Layout {
    uploads: Region,
    starts: Region,
    ticket: Region,
    totals: Region,
    bad_positions: Region,
    tops: Region,
    offsets: Region,
    emissions: Region,
    seams: Region,
    checkpoints: Region,
    first_positions: Region,
    sums: Region,
    forward_size: usize,
    size: usize,
}

impl Layout {
    fn new(problem: &Problem, recipe: &Recipe) -> Result<Self> {
        let (batch, chunks, float) = (problem.batch, recipe.sizes.chunks as usize, problem.dtype.math().size());
        let (wide, positions) = (2 * float, label_room(problem) + batch);
        let columns = if recipe.sizes.by_class != 0 { batch * problem.classes } else { positions };
        let mut regions = Regions::default();
        Ok(Self {
            uploads: regions.add(&[upload_bytes(problem)])?,
            starts: regions.add(&[batch + 1, size_of::<u64>()])?,
            ticket: regions.add(&[size_of::<u32>()])?,
            totals: regions.add(&[batch, wide])?,
            bad_positions: regions.add(&[batch, size_of::<u64>()])?,
            tops: regions.add(&[
                usize::from(problem.options.input_kind == InputKind::Scores),
                problem.frames,
                batch,
                float,
            ])?,
            offsets: regions.add(&[batch, size_of::<f64>()])?,
            emissions: regions.add(&[chunks, CHUNK, columns, wide])?,
            seams: regions.add(&[chunks, CHUNK, 2, label_room(problem) / PLANE as usize, wide])?,
            forward_size: regions.size(),
            checkpoints: regions.add(&[chunks + 1, 2, positions, 2, wide])?,
            first_positions: regions.add(&[positions, size_of::<u32>()])?,
            sums: regions.add(&[usize::from(recipe.sums != Space::Shared), chunks, CHUNK, columns, float])?,
            size: regions.size(),
        })
    }

    fn scratch(&self, workspace: usize) -> Scratch {
        let address = |region: Region| region.within(workspace) as u64;
        Scratch {
            starts: address(self.starts),
            ticket: address(self.ticket),
            totals: address(self.totals),
            bad_positions: address(self.bad_positions),
            tops: address(self.tops),
            offsets: address(self.offsets),
            emissions: address(self.emissions),
            seams: address(self.seams),
            checkpoints: address(self.checkpoints),
            first_positions: address(self.first_positions),
            sums: address(self.sums),
        }
    }
}

#[derive(Clone, Debug)]
pub struct CudaPlan {
    recipe: Recipe,
    layout: Layout,
    functions: [Function<CtcKernel>; 4],
}

impl CudaPlan {
    pub fn workspace_size(&self, gradient: bool) -> usize {
        if gradient { self.layout.size } else { self.layout.forward_size }
    }

    pub fn variant(&self) -> String {
        let Recipe { rows, knobs, sums, .. } = &self.recipe;
        format!("{rows}.{knobs}.{}-sums", if *sums == Space::Shared { "shared" } else { "global" })
    }

    pub fn new(problem: &Problem, gpu: &Gpu, knobs: Knobs) -> Result<Self> {
        let recipe = Recipe::new(problem, knobs);
        let layout = Layout::new(problem, &recipe)?;
        recipe.launches(problem.batch, true)?;
        Ok(Self { functions: gpu.load(recipe.kernels())?, recipe, layout })
    }

    /// # Safety
    ///
    /// As for any engine's run.
    pub unsafe fn run(&self, problem: &Problem, run: &Run, queue: &Queue) -> Result {
        let Window { first, count, table, is_last, .. } = run.part(problem.batch);
        if count == 0 && !is_last {
            return Ok(());
        }
        // SAFETY: the caller's duty is the same, and the region is for those uploads.
        let lattice =
            unsafe { lattice_job(problem, run.input, run.labels, self.layout.uploads.within(run.workspace), queue) }?;
        let job = Job {
            sizes: self.recipe.sizes,
            part: Part { first: first as u64, count: count as u64, places: table as u64, is_last: is_last.into() },
            scratch: self.layout.scratch(run.workspace),
            teams: self.recipe.rows.teams(run.input, run.gradient),
            upstream: run.upstream.into(),
            loss: run.loss.into(),
            gradient: run.gradient.into(),
            ..lattice
        };
        let launches = self.recipe.launches(count, job.gradient.address != 0)?;
        // SAFETY: the tensors are bound to these sizes, and the kernels check what they hold.
        let launch = |(function, size)| unsafe { queue.launch(function, size, &job) };
        self.functions.into_iter().zip(launches).try_for_each(launch)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DType;
    use crate::ctc::{Options, Targets};
    use crate::cuda::compile;
    use std::collections::HashSet;

    fn recipe(dtype: DType, [frames, batch, classes, width]: [usize; 4]) -> Recipe {
        let problem =
            Problem { dtype, frames, batch, classes, targets: Targets::Padded { width }, options: Options::default() };
        Recipe::new(&problem, Knobs::by_rule(&problem))
    }

    #[test]
    fn changing_batch_shapes_share_their_kernels() {
        let shapes = (0..1000).map(|n| [1 + n * 37 % 4000, 1 + n * 13 % 256, 5000, n * 7 % 1200]);
        let kernels: HashSet<_> = shapes.flat_map(|shape| recipe(DType::F32, shape).kernels()).collect();
        assert_eq!(kernels.len(), 5);
    }

    #[test]
    fn the_sweep_asks_for_its_registers() {
        let source = compile::source(CtcKernel::Sweep { math: DType::F32 }, 90).unwrap();
        assert!(source.contains("__launch_bounds__(256, 2)"));
    }

    #[test]
    #[ignore = "needs NVRTC; scripts/check runs it"]
    fn every_variant_compiles_for_every_architecture() {
        let mut kernels = HashSet::new();
        for &dtype in DType::FLOATS {
            for classes in (0..=20).map(|power| 1 << power) {
                kernels.extend(recipe(dtype, [5000, 1, classes, 5000]).kernels());
            }
        }
        // Starts, two sweeps, and for each type four kinds of rows and two of posteriors.
        assert_eq!(kernels.len(), 3 + 4 * 6);
        compile::tests::assert_compile(kernels);
    }
}
