//! The two recurrences, over one tile and one chunk.
//!
//! With transition matrix A and emissions e, alpha' = e * (A alpha) and beta' = A^T (e * beta).
//! So alpha includes its frame's emission, beta does not, and their dot product at any frame is
//! the target's probability.

use super::job::{Job, Sample};
use super::wide::{Pair, Wide, Wides, wide_bytes};
use crate::DType;
use crate::cuda::kernel::ptx::{Lane, PLANE, Space, shared_memory};
use crate::cuda::kernel::real::Real;
use cubecl_core as cubecl;
use cubecl_core::prelude::*;

/// Frames between checkpoints. A mantissa grows at most 24-fold in a frame, so it needs
/// normalising no more often.
pub const CHUNK: usize = 16;

/// Shared memory for each plane: a [`Pair`] for each step of a chunk.
pub const fn inbox_bytes(math: DType) -> usize {
    CHUNK * 4 * math.size()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Direction {
    Forward,
    Backward,
}

/// One lane's position in a tile.
#[derive(CubeType)]
pub struct Place {
    pub tile: u32,
    pub lane: u32,
    pub position: u32,
    /// Where this position's label is among a frame's emissions.
    pub column: u32,
    /// A path may come straight from the label before, because it is a different one.
    may_skip: bool,
    /// This plane's shared memory.
    inbox: u64,
}

/// What a chunk did at one position, by frame.
#[derive(CubeType)]
pub struct Trace<F: Real> {
    /// The state after the chunk, normalised.
    pub state: Pair<F>,
    /// The label's alpha or beta.
    pub labels: Wides<F>,
    /// What was handed to the next position.
    pub sent: Wides<F>,
}

#[cube]
impl Place {
    pub fn new<F: Real>(job: &Job, sample: &Sample, tile: u32) -> Place {
        let lane = UNIT_POS_X % PLANE;
        let position = tile * PLANE + lane;
        let class = job.class(sample, position);
        Place {
            tile,
            lane,
            position,
            column: select(job.by_class(), class, position.min(sample.labels)),
            may_skip: class != job.class(sample, position.max(1) - 1),
            inbox: shared_memory() + (UNIT_POS_X / PLANE * comptime![inbox_bytes(F::DTYPE) as u32]) as u64,
        }
    }

    /// This position's label emissions in a chunk.
    pub fn label_emissions<F: Real>(&self, job: &Job, sample: &Sample, chunk: u32, into: &mut Wides<F>) {
        let first = job.emissions_at::<F>(sample, chunk * CHUNK as u32) + self.column as u64 * wide_bytes::<F>();
        let pitch = job.columns(sample) as u64 * wide_bytes::<F>();
        #[unroll]
        for step in 0..CHUNK {
            into.set(step, Wide::<F>::read(first + step as u64 * pitch, Space::Global));
        }
    }

    /// The step of a chunk for which this lane fetches what the whole tile shares.
    fn step(&self) -> u32 {
        self.lane % CHUNK as u32
    }

    pub fn blank_emission<F: Real>(&self, job: &Job, sample: &Sample, chunk: u32) -> Wide<F> {
        let frame = job.emissions_at::<F>(sample, chunk * CHUNK as u32 + self.step());
        Wide::<F>::read(frame + job.blank_column(sample) as u64 * wide_bytes::<F>(), Space::Global)
    }

    /// What the neighbouring tile hands in at this lane's step. It may be pending.
    pub fn incoming<F: Real>(
        &self,
        job: &Job,
        sample: &Sample,
        chunk: u32,
        #[comptime] direction: Direction,
    ) -> Wide<F> {
        // Below tile 0 the seam wraps round, and so is out of range too.
        let seam = self.tile - comptime![u32::from(direction == Direction::Forward)];
        let mut value = Wide::<F>::zero();
        if seam < sample.seams() {
            let first = job.seam_at::<F>(sample, chunk, direction, seam);
            value = Wide::<F>::read(first + self.step() as u64 * wide_bytes::<F>(), Space::Volatile);
        }
        value
    }

    /// Hands the tile's last values to the neighbouring tile.
    pub fn send<F: Real>(
        &self,
        job: &Job,
        sample: &Sample,
        chunk: u32,
        #[comptime] direction: Direction,
        sent: &Wides<F>,
    ) {
        let seam = self.tile - comptime![u32::from(direction == Direction::Backward)];
        let last_lane = comptime![if direction == Direction::Forward { PLANE - 1 } else { 0 }];
        if seam < sample.seams() && self.lane == last_lane {
            let first = job.seam_at::<F>(sample, chunk, direction, seam);
            #[unroll]
            for pair in 0..CHUNK / 2 {
                let both = Pair::<F>::new(sent.get(comptime![2 * pair]), sent.get(comptime![2 * pair + 1]));
                both.write(first + pair as u64 * 2 * wide_bytes::<F>(), Space::Volatile);
            }
        }
    }

    /// Runs a chunk. Each lane brings the blank's emission and the incoming value for its step.
    pub fn advance<F: Real>(
        &self,
        state: Pair<F>,
        label_emissions: &Wides<F>,
        blank_emission: Wide<F>,
        incoming: Wide<F>,
        #[comptime] direction: Direction,
    ) -> Trace<F> {
        sync_plane();
        if self.lane < CHUNK as u32 {
            let mine = self.inbox + self.lane as u64 * 2 * wide_bytes::<F>();
            Pair::<F>::new(blank_emission, incoming).write(mine, Space::Shared);
        }
        sync_plane();

        let (mut blank, mut label) = (state.blank, state.label);
        let (mut labels, mut sent) = (Wides::<F>::new(CHUNK), Wides::<F>::new(CHUNK));
        #[unroll]
        for turn in 0..CHUNK {
            let step = comptime![if direction == Direction::Forward { turn } else { CHUNK - 1 - turn }];
            let shared = Pair::<F>::read(self.inbox + step as u64 * 2 * wide_bytes::<F>(), Space::Shared);
            if comptime![direction == Direction::Forward] {
                sent.set(step, label);
                let before = Wide::<F>::choose(self.lane == 0, shared.label, label.in_neighbor(Lane::Below));
                let into_blank = blank.plus(before);
                let into_label = label.plus(Wide::<F>::choose(self.may_skip, into_blank, blank));
                blank = into_blank.times(shared.blank);
                label = into_label.times(label_emissions.get(step));
                labels.set(step, label);
            } else {
                labels.set(step, label);
                let from_blank = blank.times(shared.blank);
                let from_label = label.times(label_emissions.get(step));
                blank = from_blank.plus(from_label);
                let for_before = Wide::<F>::choose(self.may_skip, blank, from_blank);
                sent.set(step, for_before);
                let after =
                    Wide::<F>::choose(self.lane == PLANE - 1, shared.label, for_before.in_neighbor(Lane::Above));
                label = from_label.plus(after);
            }
        }
        Trace::<F> { state: Pair::<F>::new(blank.normalized(), label.normalized()), labels, sent }
    }
}
