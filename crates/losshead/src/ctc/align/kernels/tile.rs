//! One plane takes a *tile* of positions through a chunk of frames, in registers.
//!
//! A path moves at most one position in a frame. So the tile's lowest [`CHUNK`] positions stand in for all that lies
//! below, and planes need not meet within a chunk.

use super::{Job, Source};
use crate::ctc::kernels::Sample;
use crate::cuda::kernel::ptx::{Lane, PLANE, Space, load, shuffle, store};
use crate::cuda::kernel::real::{Real, constant};
use cubecl_core as cubecl;
use cubecl_core::prelude::*;

/// One frame for each lane, when the path is written.
pub const CHUNK: usize = PLANE as usize;
/// Neighbouring positions in each lane: the fewest, which make a plane quickest, or the most, which waste least.
pub const LEAST_HELD: usize = 2;
pub const MOST_HELD: usize = 4;

/// Positions whose states are right at the end of a chunk.
pub const fn fresh(held: usize) -> usize {
    held * PLANE as usize - CHUNK
}

/// Bits of a position's note: its blank came from the label before; its label came from somewhere else; it may skip.
pub const LEFT_LABEL: u32 = 1;
pub const ENTERED: u32 = 2;
pub const MAY_SKIP: u32 = 4;
pub const NOTE_BITS: u32 = 4;

/// The states of positions `first` to `last`, at `address` plus 16 bytes for each position.
#[derive(CubeType)]
pub struct States {
    pub address: u64,
    pub first: u32,
    pub last: u32,
}

/// The lowest position of the tile that ends at `top`. It wraps round below zero.
#[cube]
pub fn tile_start(top: u32, #[comptime] held: usize) -> u32 {
    top + 1 - comptime![held as u32 * PLANE]
}

/// Writes the fresh states that `to` has room for. With `notes`, it instead writes a word for each step and lane to
/// that shared memory.
#[cube]
pub fn advance<F: Real>(
    job: &Job,
    sample: &Sample,
    chunk: u32,
    top: u32,
    from: &States,
    to: &States,
    notes: u64,
    #[comptime] takes_notes: bool,
    #[comptime] source: Source,
    #[comptime] held: usize,
) {
    // Frames whose emissions are fetched together.
    let together = comptime![16 / held];
    let (lane, none) = (UNIT_POS_X % PLANE, constant::<f64>(f64::NEG_INFINITY));
    let own = tile_start(top, held) + lane * held as u32;
    let (mut blanks, mut labels) = (Array::<f64>::new(held), Array::<f64>::new(held));
    let (mut classes, mut may_skip) = (Array::<u32>::new(held), Array::<bool>::new(held));
    let mut class_before = job.class(sample, own - 1);
    #[unroll]
    for k in 0..held {
        let position = own + k as u32;
        let class = job.class(sample, position);
        may_skip[k] = class != class_before;
        class_before = class;
        classes[k] = class;
        blanks[k] = select(chunk == 0 && position == 0, 0.0f64, none);
        labels[k] = none;
        if chunk > 0 && position >= from.first && position <= from.last {
            let state = load::<Vector<f64, Const<2>>>(from.address + position as u64 * 16, Space::Global);
            blanks[k] = state.extract(0usize);
            labels[k] = state.extract(1usize);
        }
    }

    for group in 0..comptime![(CHUNK / together) as u32].runtime() {
        let (mut of_blank, mut of_labels) =
            (Array::<f64>::new(together), Array::<f64>::new(comptime![together * held]));
        #[unroll]
        for step in 0..together {
            let frame = chunk * CHUNK as u32 + group * together as u32 + step as u32;
            let row = job.row(sample, frame);
            of_blank[step] = job.emission::<F>(sample, &row, job.lattice.sizes.blank as u32, source);
            #[unroll]
            for k in 0..held {
                of_labels[comptime![step * held + k]] = job.emission::<F>(sample, &row, classes[k], source);
            }
        }
        #[unroll]
        for step in 0..together {
            let mut before = select(lane == 0, none, shuffle::<f64>(labels[comptime![held - 1]], Lane::Below, 1u32));
            let mut note = 0u32;
            #[unroll]
            for k in 0..held {
                let (blank, label) = (blanks[k], labels[k]);
                let left_label = before > blank;
                let into_blank = select(left_label, before, blank);
                let coming = select(may_skip[k], into_blank, blank);
                let entered = coming > label;
                blanks[k] = into_blank + of_blank[step];
                labels[k] = select(entered, coming, label) + of_labels[comptime![step * held + k]];
                before = label;
                if takes_notes {
                    let bits = u32::cast_from(left_label) * LEFT_LABEL
                        + u32::cast_from(entered) * ENTERED
                        + u32::cast_from(may_skip[k]) * MAY_SKIP;
                    note |= bits << comptime![k as u32 * NOTE_BITS];
                }
            }
            if takes_notes {
                store::<u32>(
                    notes + ((group * together as u32 + step as u32) * PLANE + lane) as u64 * 4,
                    note,
                    Space::Shared,
                );
            }
        }
    }

    if comptime![!takes_notes] {
        #[unroll]
        for k in 0..held {
            let position = own + k as u32;
            if lane >= comptime![(CHUNK / held) as u32] && position >= to.first && position <= to.last {
                let mut state = Vector::<f64, Const<2>>::new(blanks[k]);
                state.insert(1usize, labels[k]);
                store::<Vector<f64, Const<2>>>(to.address + position as u64 * 16, state, Space::Global);
            }
        }
    }
}
