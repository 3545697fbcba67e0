//! A lane's place in the lattice, and what it fetches for a chunk.

use super::job::{Job, Sample};
use super::wide::{Pair, Wide, wide_bytes};
use crate::DType;
use crate::cuda::kernel::ptx::{PLANE, Space, shared_memory};
use crate::cuda::kernel::real::Real;
use cubecl_core as cubecl;
use cubecl_core::prelude::*;

/// Frames between checkpoints. A mantissa grows at most 24-fold in a frame, so it needs
/// normalising no more often.
pub const CHUNK: usize = 16;

/// A mailbox is shared memory with a [`Wide`] for each step of a chunk, which a whole plane reads.
pub const fn mailbox_bytes(math: DType) -> usize {
    CHUNK * 2 * math.size()
}

/// Mailboxes come first in shared memory.
#[cube]
pub fn mailbox<F: Real>(index: u32) -> u64 {
    shared_memory() + (index * comptime![mailbox_bytes(F::DTYPE) as u32]) as u64
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Direction {
    Forward,
    Backward,
}

impl Direction {
    /// The step of a chunk that is met at this turn.
    pub fn step(self, turn: usize) -> usize {
        if self == Self::Forward { turn } else { CHUNK - 1 - turn }
    }

    /// The lane at which paths enter a tile.
    pub fn first_lane(self) -> u32 {
        if self == Self::Forward { 0 } else { PLANE - 1 }
    }
}

/// Where one lane's value is for each chunk.
#[derive(CubeType)]
pub struct Track {
    first: u64,
    /// Bytes from one step's value to the next's, or a [`CHUNK`]th of those between chunks. It is far below 4 GiB,
    /// and 32 bits halve the arithmetic.
    pub pitch: u32,
    pub exists: bool,
}

#[cube]
impl Track {
    pub fn at(&self, chunk: u32) -> u64 {
        self.first + (chunk * CHUNK as u32) as u64 * self.pitch as u64
    }

    /// At the first of `count` chunks that a direction meets.
    pub fn cursor(&self, count: u32, #[comptime] direction: Direction) -> Cursor {
        let stride = self.pitch as u64 * CHUNK as u64;
        if comptime![direction == Direction::Forward] {
            Cursor { address: self.first, stride }
        } else {
            Cursor { address: self.at(count - 1), stride: (-(stride as i64)) as u64 }
        }
    }

    /// What crosses a seam: zero if there is none. The sweep must have ended.
    pub fn crossing<F: Real>(&self, chunk: u32) -> Wide<F> {
        let mut value = Wide::<F>::zero();
        if self.exists {
            value = Wide::<F>::read(self.at(chunk), Space::Global);
        }
        value
    }

    /// A checkpoint: zero past the target's end.
    pub fn state<F: Real>(&self, boundary: u32) -> Pair<F> {
        let mut state = Pair::<F>::new(Wide::<F>::zero(), Wide::<F>::zero());
        if self.exists {
            state = Pair::<F>::read(self.at(boundary), Space::Global);
        }
        state
    }
}

/// A way along a [`Track`]. Its sums wrap round.
#[derive(CubeType, CubeTypeMut, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Cursor {
    pub address: u64,
    stride: u64,
}

#[cube]
impl Cursor {
    pub fn advance(&mut self) {
        self.address += self.stride;
    }

    pub fn advance_if(&mut self, condition: bool) {
        self.address += select(condition, self.stride, 0u64);
    }
}

/// One lane's position in a tile.
#[derive(CubeType, CubeTypeMut, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Place {
    pub tile: u32,
    pub lane: u32,
    pub position: u32,
    /// Where this lane's label is among a frame's emissions.
    pub column: u32,
    /// A path may pass over this position's blank, because the labels round it differ.
    pub may_skip: bool,
}

#[cube]
impl Place {
    pub fn new(job: &Job, sample: &Sample, tile: u32, #[comptime] direction: Direction) -> Place {
        let lane = UNIT_POS_X % PLANE;
        let position = tile * PLANE + lane;
        let before = position.max(1) - 1;
        let (class, class_before) = (job.class(sample, position), job.class(sample, before));
        let column = if comptime![direction == Direction::Forward] {
            select(job.by_class(), class, position.min(sample.labels))
        } else {
            select(job.by_class(), class_before, before.min(sample.labels))
        };
        Place { tile, lane, position, column, may_skip: class != class_before }
    }

    /// The step of a chunk for which this lane moves what the whole tile shares.
    pub fn step(&self) -> u32 {
        self.lane % CHUNK as u32
    }

    /// A column's emission at one step of each chunk.
    pub fn emissions<F: Real>(job: &Job, sample: &Sample, step: u32, column: u32) -> Track {
        let first = job.emissions_at::<F>(sample, step) + column as u64 * wide_bytes::<F>();
        Track { first, pitch: job.columns(sample) * wide_bytes::<F>() as u32, exists: true.runtime() }
    }

    pub fn blank_emissions<F: Real>(&self, job: &Job, sample: &Sample) -> Track {
        Place::emissions::<F>(job, sample, self.step(), job.blank_column(sample))
    }

    /// This lane's cell in the seam that paths enter the tile by, or leave it by.
    pub fn seam<F: Real>(
        &self,
        job: &Job,
        sample: &Sample,
        #[comptime] direction: Direction,
        #[comptime] entering: bool,
    ) -> Track {
        // Below tile 0 the seam wraps round, and so is out of range too.
        let seam = self.tile - comptime![u32::from(entering == (direction == Direction::Forward))];
        let first = job.seam_at::<F>(sample, 0u32, direction, seam);
        Track {
            first: first + self.step() as u64 * wide_bytes::<F>(),
            pitch: 2 * sample.seams() * wide_bytes::<F>() as u32,
            exists: seam < sample.seams(),
        }
    }

    /// This position's state before each chunk, and after the last.
    pub fn checkpoints<F: Real>(&self, job: &Job, sample: &Sample, #[comptime] direction: Direction) -> Track {
        let first = job.checkpoint_at::<F>(sample, 0u32, direction, self.position);
        let pitch = (sample.labels + 1) * comptime![(2 * 4 * size_of::<F>() / CHUNK) as u32];
        Track { first, pitch, exists: job.gradient.is_present() && self.position <= sample.labels }
    }

    /// Puts what each lane fetched for its step in a mailbox.
    pub fn deliver<F: Real>(&self, value: Wide<F>, mailbox: u64) {
        if self.lane < CHUNK as u32 {
            value.write(mailbox + self.lane as u64 * wide_bytes::<F>(), Space::Shared);
        }
    }
}
