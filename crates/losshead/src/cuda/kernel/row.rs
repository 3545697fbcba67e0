//! The skeleton of every row-wise kernel: a team of units holds a row in registers, so that
//! each element is read once and written once.
//!
//! A team is part of a plane, a plane, or a whole cube. Rows that are dense in memory move as
//! 16-byte vectors whatever their length and alignment: the few elements before the first
//! vector and after the last go to one extra register each.

use super::memory::{VECTOR_BYTES, Words, pack, read, unpack, write};
use super::ptx::{PLANE, Space, load, prefetch, store};
use super::real::Real;
use super::team::REDUCTION_BYTES;
use crate::cuda::Launch;
use crate::tensor::Tensor;
use crate::{DType, Result};
use bytemuck::{Pod, Zeroable};
use cubecl_core as cubecl;
use cubecl_core::prelude::*;

/// The most units in a cube.
pub const MAX_CUBE: usize = 1024;
/// Units in a cube that holds several teams.
const SHARED_CUBE: usize = 256;
/// Items in each unit for rows so short that vectors would gain nothing.
const SHORT_ITEMS: usize = 4;
/// A sector of f32.
const LEAST_TEAM: usize = 8;
/// The ends of a row of 16-bit elements need 14 units.
const LEAST_VECTOR_TEAM: usize = 16;

/// Four vectors of f32, which keep enough loads in flight and leave registers for other work.
const fn streamed_items(dtype: DType) -> usize {
    64 / dtype.math().size()
}

/// The comptime part of a row kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RowVariant {
    pub dtype: DType,
    /// Elements that each unit holds at a time.
    pub items: usize,
    /// The row is too long for registers, and passes through them in rounds.
    pub streamed: bool,
}

impl RowVariant {
    /// Registers, in elements: the items, and one for an end of the row.
    pub fn slots(&self) -> usize {
        self.items + usize::from(self.has_vectors())
    }

    pub fn has_vectors(&self) -> bool {
        self.items > SHORT_ITEMS
    }

    /// A row that passes through in rounds would only push everything else out of L1.
    fn space(&self) -> Space {
        if self.streamed { Space::Passing } else { Space::Global }
    }

    fn vector_width(&self) -> usize {
        VECTOR_BYTES / self.dtype.size()
    }
}

/// How rows of one length are dealt to units.
#[derive(Clone, Copy, Debug)]
pub struct RowPlan {
    pub variant: RowVariant,
    pub team: usize,
    length: usize,
}

impl RowPlan {
    pub fn new(dtype: DType, length: usize) -> Self {
        let plane = PLANE as usize;
        // A cube of 1024 has 64 registers for each unit.
        let most_items = 128 / dtype.math().size();
        let items = match length {
            _ if length <= SHORT_ITEMS * plane => SHORT_ITEMS,
            _ if length <= 4096 => streamed_items(dtype),
            _ => most_items,
        };
        let team = match length.div_ceil(items) {
            few if few <= plane => {
                few.next_power_of_two().max(if items == SHORT_ITEMS { LEAST_TEAM } else { LEAST_VECTOR_TEAM })
            }
            many => many.next_multiple_of(plane),
        };
        Self { variant: RowVariant { dtype, items, streamed: team > MAX_CUBE }, team: team.min(MAX_CUBE), length }
    }

    /// For a kernel that never needs a whole row at once. The team is a power of two: `wanted`
    /// units or more, if the row is long enough for them.
    pub fn streaming(dtype: DType, length: usize, wanted: usize) -> Self {
        let whole = Self::new(dtype, length);
        let (items, least) = if whole.variant.has_vectors() {
            (streamed_items(dtype), LEAST_VECTOR_TEAM)
        } else {
            (SHORT_ITEMS, LEAST_TEAM)
        };
        let team = wanted.min(length.div_ceil(items)).next_power_of_two().clamp(least, MAX_CUBE);
        Self { variant: RowVariant { dtype, items, streamed: true }, team, length }
    }

    /// The same with a whole cube of `wanted` units or more, however short the row is.
    pub fn streaming_by_cube(dtype: DType, length: usize, wanted: usize) -> Self {
        let team = wanted.next_power_of_two().clamp(2 * PLANE as usize, MAX_CUBE);
        Self { variant: RowVariant { dtype, items: streamed_items(dtype), streamed: true }, team, length }
    }

    /// For a long row that a cube of `team` units reads twice. Each unit has four vectors in flight.
    pub fn in_rounds(dtype: DType, length: usize, team: usize) -> Self {
        Self { variant: RowVariant { dtype, items: 4 * VECTOR_BYTES / dtype.size(), streamed: true }, team, length }
    }

    /// Bytes of a row that a team holds in one round.
    pub fn round_bytes(&self) -> usize {
        self.team * self.variant.items * self.variant.dtype.size()
    }

    pub fn rounds(&self) -> usize {
        self.length.div_ceil(self.team * self.variant.items)
    }

    /// The launch for a kernel that does `reductions` reductions.
    pub fn launch(&self, rows: usize, reductions: usize) -> Result<Launch> {
        let teams = self.teams_in_cube();
        Launch::new(rows.div_ceil(teams), teams * self.team, reductions * REDUCTION_BYTES)
    }

    pub fn teams_in_cube(&self) -> usize {
        if self.team <= PLANE as usize { SHARED_CUBE / self.team } else { 1 }
    }

    /// The run-time part, for tensors whose last dimension holds the rows.
    pub fn teams(&self, input: Tensor, output: Option<Tensor>) -> Teams {
        let phase = |tensor: Tensor| {
            let [outer, inner, _] = tensor.strides.map(|stride| stride % self.variant.vector_width());
            (tensor.address % VECTOR_BYTES, outer, inner, tensor.strides[2])
        };
        let vectorized = input.strides[2] == 1 && output.is_none_or(|output| phase(output) == phase(input));
        Teams {
            units: self.team as u64,
            in_cube: self.teams_in_cube() as u64,
            rounds: self.rounds() as u64,
            vectorized: vectorized.into(),
        }
    }
}

impl std::fmt::Display for RowPlan {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let streamed = if self.variant.streamed { "-streamed" } else { "" };
        write!(f, "rows-{}x{}{streamed}", self.team, self.variant.items)
    }
}

/// The run-time part of a row kernel.
#[derive(CubeType, CubeLaunch, Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Teams {
    /// A power of two up to a plane, or a whole cube.
    units: u64,
    in_cube: u64,
    rounds: u64,
    /// Rows are dense, and input and output rows start at the same place within a vector.
    vectorized: u64,
}

/// One unit's place in its team.
#[derive(CubeType)]
pub struct Member {
    /// The team's number in the launch.
    pub row: u32,
    pub unit: u32,
    pub units: u32,
    pub rounds: u32,
    vectorized: bool,
    #[cube(comptime)]
    variant: RowVariant,
}

/// A row in memory. One of length zero is never touched.
#[derive(CubeType)]
pub struct Row {
    pub address: u64,
    /// Bytes from one element to the next.
    pub step: u64,
    pub length: u32,
}

/// A dense row as whole vectors, and the one element outside them that a unit looks after.
#[derive(CubeType)]
struct Split {
    /// Elements before the first vector.
    head: u32,
    first_vector: u64,
    vectors: u32,
    end: u64,
    has_end: bool,
}

#[cube]
impl Member {
    pub fn new(teams: &Teams, #[comptime] variant: RowVariant) -> Member {
        let units = teams.units as u32;
        let team = select(teams.in_cube > 1, UNIT_POS_X >> u32::trailing_zeros(units), 0u32);
        Member {
            row: CUBE_POS_X * teams.in_cube as u32 + team,
            unit: UNIT_POS_X - team * units,
            units,
            rounds: if comptime![variant.streamed] { teams.rounds as u32 } else { 1u32.runtime() },
            vectorized: if comptime![variant.has_vectors()] { teams.vectorized != 0 } else { false.runtime() },
            variant,
        }
    }

    fn split(&self, row: &Row, round: u32) -> Split {
        let (size, width) = comptime![(self.variant.dtype.size() as u32, self.variant.vector_width() as u32)];
        let head = ((width - (row.address as u32 / size) % width) % width).min(row.length);
        let vectors = (row.length - head) / width;
        let end = select(self.unit < head, self.unit, self.unit + vectors * width);
        Split {
            head,
            first_vector: row.address + (head * size) as u64,
            vectors,
            end: row.address + end as u64 * size as u64,
            has_end: end < row.length && round == 0,
        }
    }

    /// This unit's `k`th of `count` turns in a round.
    fn turn(&self, round: u32, #[comptime] k: usize, #[comptime] count: usize) -> u32 {
        (round * count as u32 + k as u32) * self.units + self.unit
    }

    /// The round, the unit and the slot in which [`Member::load`] puts a row's element.
    /// The team must be a power of two.
    pub fn locate(&self, row: &Row, index: u32) -> (u32, u32, u32) {
        let (items, width) = comptime![(self.variant.items as u32, self.variant.vector_width() as u32)];
        let (shift, mask) = (u32::trailing_zeros(self.units), self.units - 1);
        let (mut round, mut unit, mut slot) = ((index >> shift) / items, index & mask, (index >> shift) % items);
        if self.vectorized {
            let split = self.split(row, 0u32);
            // In the head this wraps round, and so is out of range too.
            let (vector, within) = ((index - split.head) / width, (index - split.head) % width);
            let (turn, is_end) = ((vector >> shift) * width, vector >= split.vectors);
            round = select(is_end, 0u32, turn / items);
            unit = select(is_end, select(index < split.head, index, index - split.vectors * width), vector & mask);
            slot = select(is_end, items, turn % items + within);
        }
        (round, unit, slot)
    }

    /// The rounds in which this unit has a share of the row, and at least one.
    pub fn rounds_in(&self, row: &Row) -> u32 {
        let (items, width) = comptime![(self.variant.items as u32, self.variant.vector_width() as u32)];
        let mut rounds = 1u32;
        if comptime![self.variant.streamed] {
            let turns = select(self.vectorized, self.split(row, 0u32).vectors, row.length);
            let in_round = select(self.vectorized, comptime![(items / width).max(1)].runtime(), items) * self.units;
            rounds = (turns.max(self.unit + 1) - self.unit).div_ceil(in_round);
        }
        rounds
    }

    /// The element that [`Member::load`] puts in a slot, or the row's length or more for a filler.
    pub fn index(&self, row: &Row, round: u32, #[comptime] slot: usize) -> u32 {
        let (items, width) = comptime![(self.variant.items, self.variant.vector_width())];
        let mut index = row.length;
        if comptime![slot < items] {
            index = self.turn(round, slot, items);
        }
        if comptime![self.variant.has_vectors()] {
            let split = self.split(row, round);
            let (within, is_there) = if comptime![slot < items] {
                let vector = self.turn(round, comptime![slot / width], comptime![items / width]);
                (split.head + vector * width as u32 + comptime![(slot % width) as u32], vector < split.vectors)
            } else {
                (select(self.unit < split.head, self.unit, self.unit + split.vectors * width as u32), split.has_end)
            };
            index = select(self.vectorized, select(is_there, within, row.length), index);
        }
        index
    }

    fn shelf_at(&self, shelf: u64, round: u32, #[comptime] k: usize) -> u64 {
        shelf + self.turn(round, k, comptime![self.variant.items / self.variant.vector_width()]) as u64 * 16
    }

    /// Keeps a round's items, as they were loaded, in the team's shared memory. Only this unit reads them back.
    pub fn shelve<F: Real>(&self, shelf: u64, round: u32, values: &Array<F>) {
        let (RowVariant { dtype, items, .. }, width) = comptime![(self.variant, self.variant.vector_width())];
        #[unroll]
        for k in 0..comptime![items / width] {
            store::<Words>(
                self.shelf_at(shelf, round, k),
                pack::<F>(values, comptime![k * width], dtype),
                Space::Shared,
            );
        }
    }

    /// The inverse of [`Member::shelve`].
    pub fn unshelve<F: Real>(&self, shelf: u64, round: u32, values: &mut Array<F>) {
        let (RowVariant { dtype, items, .. }, width) = comptime![(self.variant, self.variant.vector_width())];
        #[unroll]
        for k in 0..comptime![items / width] {
            let words = load::<Words>(self.shelf_at(shelf, round, k), Space::Shared);
            #[unroll]
            for index in 0..width {
                values[comptime![k * width + index]] = unpack::<F>(words, index, dtype);
            }
        }
    }

    /// Starts to fetch the team's round of a dense row into L2, with one request for each unit.
    pub fn prefetch(&self, row: &Row, round: u32) {
        let index = (round * self.units + self.unit) * comptime![self.variant.items as u32];
        if self.vectorized && index < row.length {
            prefetch(row.address + index as u64 * row.step);
        }
    }

    /// Reads this unit's share of a round into `values`, with `filler` where the row has nothing.
    pub fn load<F: Real>(&self, row: &Row, round: u32, filler: F, values: &mut Array<F>) {
        let RowVariant { dtype, items, .. } = comptime![self.variant];
        if comptime![self.variant.has_vectors()] {
            values[items] = filler;
        }
        if self.vectorized {
            if comptime![self.variant.has_vectors()] {
                let width = comptime![self.variant.vector_width()];
                let split = self.split(row, round);
                let mut fillers = Array::<F>::new(width);
                #[unroll]
                for k in 0..width {
                    fillers[k] = filler;
                }
                // All loads are issued before any is unpacked.
                let mut words = Array::<Words>::new(comptime![items / width]);
                #[unroll]
                for k in 0..comptime![items / width] {
                    let vector = self.turn(round, k, comptime![items / width]);
                    words[k] = pack::<F>(&fillers, 0usize, dtype);
                    if vector < split.vectors {
                        words[k] =
                            load::<Words>(split.first_vector + vector as u64 * 16, comptime![self.variant.space()]);
                    }
                }
                if split.has_end {
                    values[items] = read::<F>(split.end, dtype);
                }
                #[unroll]
                for k in 0..items {
                    values[k] = unpack::<F>(words[comptime![k / width]], comptime![k % width], dtype);
                }
            }
        } else {
            #[unroll]
            for k in 0..items {
                let index = self.turn(round, k, items);
                values[k] = filler;
                if index < row.length {
                    values[k] = read::<F>(row.address + index as u64 * row.step, dtype);
                }
            }
        }
    }

    /// Writes `values` to the places that [`Member::load`] reads.
    pub fn store<F: Real>(&self, row: &Row, round: u32, values: &Array<F>) {
        let RowVariant { dtype, items, .. } = comptime![self.variant];
        if self.vectorized {
            if comptime![self.variant.has_vectors()] {
                let width = comptime![self.variant.vector_width()];
                let split = self.split(row, round);
                #[unroll]
                for k in 0..comptime![items / width] {
                    let vector = self.turn(round, k, comptime![items / width]);
                    let words = pack::<F>(values, comptime![k * width], dtype);
                    if vector < split.vectors {
                        store::<Words>(split.first_vector + vector as u64 * 16, words, comptime![self.variant.space()]);
                    }
                }
                if split.has_end {
                    write::<F>(split.end, values[items], dtype);
                }
            }
        } else {
            #[unroll]
            for k in 0..items {
                let index = self.turn(round, k, items);
                if index < row.length {
                    write::<F>(row.address + index as u64 * row.step, values[k], dtype);
                }
            }
        }
    }
}
