//! The argument that all the kernels take, and where each sample's data is.

use super::tile::{CHUNK, Direction};
use super::wide::{Wide, wide_bytes};
use crate::Reduction;
use crate::ctc::InputKind;
use crate::cuda::kernel::memory::Strided;
use crate::cuda::kernel::ptx::{PLANE, Space, load};
use crate::cuda::kernel::real::Real;
use crate::cuda::kernel::row::Teams;
use crate::cuda::kernel::status::Status;
use bytemuck::{Pod, Zeroable};
use cubecl_core as cubecl;
use cubecl_core::prelude::*;

/// What planning fixes. Flags are 0 or 1, and enums are their discriminants.
#[derive(CubeType, CubeLaunch, Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Sizes {
    pub frames: u64,
    pub batch: u64,
    pub classes: u64,
    pub blank: u64,
    pub input_kind: u64,
    pub reduction: u64,
    pub zero_infinity: u64,
    /// The greatest target length allowed.
    pub longest: u64,
    pub concatenated: u64,
    /// Labels in concatenated targets.
    pub total_labels: u64,
    /// The most labels in one lattice.
    pub lattice_labels: u64,
    /// `frames` in whole chunks.
    pub chunks: u64,
    /// A frame's emissions have a column for each class, not for each position.
    pub by_class: u64,
    /// Tiles in a cube of the sweep.
    pub sweep_tiles: u64,
    /// Cubes that the longest lattice needs for one direction.
    pub sweep_cubes: u64,
    /// Units in a cube of the posteriors.
    pub posterior_units: u64,
}

/// Addresses in the workspace. `[..]` is the layout of one sample's part.
#[derive(CubeType, CubeLaunch, Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Scratch {
    /// u64: the labels before each concatenated target, then their total.
    pub starts: u64,
    /// u32: the next cube of the sweep.
    pub ticket: u64,
    /// Wide: each target's probability.
    pub totals: u64,
    /// u64: the position of each target's first bad label, or [`NO_POSITION`].
    pub bad_positions: u64,
    /// For scores, a float `[frame]`: the greatest score, which the frame's emissions are relative to.
    pub tops: u64,
    /// For scores, an f64: the sum of those.
    pub offsets: u64,
    /// Wide `[frame][column]`.
    pub emissions: u64,
    /// Wide `[chunk][direction][seam][step]`: what crosses each seam between two tiles.
    pub seams: u64,
    /// Wide `[chunk boundary][direction][position][blank, label]`: alpha and beta in the frame before the boundary.
    /// Alpha includes that frame's emission and beta does not, so their dot product is the target's probability.
    /// The first boundary has no beta.
    pub checkpoints: u64,
    /// u32 `[position]`: the first position with the same label. Unused with `by_class`.
    pub first_positions: u64,
    /// Fixed point `[frame][column]`, when a chunk's sums do not fit in shared memory.
    pub sums: u64,
}

/// The samples that these launches work on, which for a head are not the whole batch.
#[derive(CubeType, CubeLaunch, Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Part {
    pub first: u64,
    pub count: u64,
    /// If samples are packed without their padding, the address of a u64 for each: the frames before it.
    pub places: u64,
    pub is_last: u64,
}

#[derive(CubeType, CubeLaunch, Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Job {
    pub sizes: Sizes,
    pub part: Part,
    pub scratch: Scratch,
    pub teams: Teams,
    pub status: Status,
    pub input: Strided,
    pub targets: Strided,
    pub input_lengths: Strided,
    pub target_lengths: Strided,
    pub upstream: Strided,
    pub loss: Strided,
    pub gradient: Strided,
}

/// Not all ones, so that a workspace full of those cannot pass for a checked target.
pub const NO_POSITION: u32 = 1 << 31;

/// One sample. With a bad length it has no frames and no labels, so kernels stay in bounds.
#[derive(CubeType)]
pub struct Sample {
    pub index: u32,
    pub has_good_lengths: bool,
    pub frames: u32,
    pub target_length: u32,
    /// Labels in the lattice: the target's, or none if they outnumber the frames.
    pub labels: u32,
    /// Labels that the lattices of earlier samples have room for.
    pub labels_before: u32,
}

#[cube]
impl Job {
    pub fn input_is(&self, #[comptime] kind: InputKind) -> bool {
        self.sizes.input_kind == comptime![kind as u64]
    }

    pub fn reduces_by(&self, #[comptime] reduction: Reduction) -> bool {
        self.sizes.reduction == comptime![reduction as u64]
    }

    pub fn by_class(&self) -> bool {
        self.sizes.by_class != 0
    }

    /// Labels in the concatenated targets before sample `index`, which may be the batch size.
    pub fn start(&self, index: u32) -> u64 {
        load::<u64>(self.scratch.starts + index as u64 * 8, Space::Global)
    }

    pub fn sample(&self, index: u32) -> Sample {
        // A negative length becomes a huge one.
        let frames = self.input_lengths.integer(index, 0u32) as u64;
        let length = self.target_lengths.integer(index, 0u32) as u64;
        let mut good = frames <= self.sizes.frames && length <= self.sizes.longest;
        let mut before = index * self.sizes.lattice_labels as u32;
        if self.sizes.concatenated != 0 {
            // If the lengths do not add up, no target can be found.
            let (start, end) = (self.start(index), self.start(self.sizes.batch as u32));
            good = good && end == self.sizes.total_labels;
            before = select(end == self.sizes.total_labels, start as u32, 0u32);
        }
        Sample {
            index,
            has_good_lengths: good,
            frames: select(good, frames as u32, 0u32),
            target_length: select(good, length as u32, 0u32),
            labels: select(good && length <= frames, length as u32, 0u32),
            labels_before: before,
        }
    }

    /// The part's samples take turns.
    pub fn sample_at(&self, turn: u32) -> Sample {
        self.sample(self.part.first as u32 + turn % self.part.count as u32)
    }

    /// A sample's index in the input and the gradient, and the frames that they have for it.
    pub fn slot(&self, sample: &Sample) -> (u32, u32) {
        let (mut slot, mut room) = (sample.index - self.part.first as u32, self.sizes.frames as u32);
        if self.part.places != 0 {
            let own = self.part.places + sample.index as u64 * 8;
            let start = load::<u64>(own, Space::Global);
            slot = (start - load::<u64>(self.part.places + self.part.first * 8, Space::Global)) as u32;
            room = (load::<u64>(own + 8, Space::Global) - start) as u32;
        }
        (slot, room)
    }

    /// A label as the caller gave it.
    pub fn raw_label(&self, sample: &Sample, position: u32) -> i64 {
        let concatenated = self.sizes.concatenated != 0;
        let row = select(concatenated, sample.labels_before + position, sample.index);
        self.targets.integer(row, select(concatenated, 0u32, position))
    }

    /// Whether a label is no class, or the blank.
    pub fn is_bad(&self, label: i64) -> bool {
        label as u64 >= self.sizes.classes || label as u64 == self.sizes.blank
    }

    /// The class at a position: the blank past the last label, and in place of a label out of range.
    pub fn class(&self, sample: &Sample, position: u32) -> u32 {
        let mut class = self.sizes.blank as u32;
        if position < sample.labels {
            let label = self.raw_label(sample, position) as u64;
            class = select(label < self.sizes.classes, label as u32, class);
        }
        class
    }

    /// Emissions in each frame.
    pub fn columns(&self, sample: &Sample) -> u32 {
        select(self.by_class(), self.sizes.classes as u32, sample.labels + 1)
    }

    pub fn blank_column(&self, sample: &Sample) -> u32 {
        select(self.by_class(), self.sizes.blank as u32, sample.labels)
    }

    pub fn class_of_column(&self, sample: &Sample, column: u32) -> u32 {
        let mut class = column;
        if !self.by_class() {
            class = self.class(sample, column);
        }
        class
    }

    /// The index of a frame's first column, in `emissions` or `sums`.
    pub fn first_cell(&self, sample: &Sample, frame: u32) -> u64 {
        let by_class = sample.index as u64 * self.sizes.classes;
        let columns_before = select(self.by_class(), by_class, sample.positions_before());
        columns_before * self.sizes.chunks * CHUNK as u64 + frame as u64 * self.columns(sample) as u64
    }

    pub fn emissions_at<F: Real>(&self, sample: &Sample, frame: u32) -> u64 {
        self.scratch.emissions + self.first_cell(sample, frame) * wide_bytes::<F>()
    }

    /// Where the values that cross a seam in one chunk are. Seam `n` is above tile `n`.
    pub fn seam_at<F: Real>(&self, sample: &Sample, chunk: u32, #[comptime] direction: Direction, seam: u32) -> u64 {
        let before = (sample.labels_before / PLANE) as u64 * self.sizes.chunks * 2;
        let within = (2 * chunk + comptime![direction as u32]) as u64 * sample.seams() as u64 + seam as u64;
        self.scratch.seams + (before + within) * CHUNK as u64 * wide_bytes::<F>()
    }

    /// Where a position's state before chunk `boundary` is.
    pub fn checkpoint_at<F: Real>(
        &self,
        sample: &Sample,
        boundary: u32,
        #[comptime] direction: Direction,
        position: u32,
    ) -> u64 {
        let before = sample.positions_before() * (self.sizes.chunks + 1) * 2;
        let within = (2 * boundary + comptime![direction as u32]) as u64 * (sample.labels + 1) as u64;
        self.scratch.checkpoints + (before + within + position as u64) * 2 * wide_bytes::<F>()
    }

    pub fn total_at<F: Real>(&self, sample: &Sample) -> u64 {
        self.scratch.totals + sample.index as u64 * wide_bytes::<F>()
    }

    /// The target's probability.
    pub fn total<F: Real>(&self, sample: &Sample) -> Wide<F> {
        Wide::<F>::read(self.total_at::<F>(sample), Space::Global)
    }

    pub fn top_at<F: Real>(&self, sample: &Sample, frame: u32) -> u64 {
        self.scratch.tops + (sample.index as u64 * self.sizes.frames + frame as u64) * comptime![size_of::<F>() as u64]
    }

    pub fn first_position_at(&self, sample: &Sample, position: u32) -> u64 {
        self.scratch.first_positions + (sample.positions_before() + position as u64) * 4
    }

    /// What a sample's loss is divided by on its way to the result.
    pub fn divisor<F: Real>(&self, sample: &Sample) -> F {
        let mean = F::cast_from(sample.target_length.max(1)) * F::cast_from(self.sizes.batch as u32);
        select(self.reduces_by(Reduction::Mean), mean, F::new(1.0f32))
    }

    /// The derivative of the caller's result by a sample's loss.
    pub fn gradient_scale<F: Real>(&self, sample: &Sample) -> F {
        self.upstream.upstream::<F>(sample.index) / self.divisor::<F>(sample)
    }
}

#[cube]
impl Sample {
    /// Chunks that hold a frame. Frames that fill the last one emit a blank for certain.
    pub fn chunks(&self) -> u32 {
        self.frames.div_ceil(CHUNK as u32)
    }

    /// One fewer than the tiles.
    pub fn seams(&self) -> u32 {
        self.labels / PLANE
    }

    fn positions_before(&self) -> u64 {
        self.labels_before as u64 + self.index as u64
    }
}
