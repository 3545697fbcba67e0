//! The shared memory through which the sweep's porters feed its walkers.

use crate::DType;
use crate::ctc::kernels::recurrence::temp;
use crate::ctc::kernels::tile::{CHUNK, mailbox, mailbox_bytes};
use crate::ctc::kernels::wide::{Half, Pair, Wide, Wides};
use crate::cuda::kernel::ptx::{PLANE, Space, load, start_copy, store};
use crate::cuda::kernel::real::Real;
use cubecl_core as cubecl;
use cubecl_core::prelude::*;

/// The most tiles in a cube: in f32, one for each scheduler of a multiprocessor.
pub const fn sweep_tiles(math: DType) -> usize {
    16 / math.size()
}

/// Mailboxes for what enters each tile of a cube and what leaves the last, for even and for odd chunks.
const fn seam_mailboxes(math: DType) -> u32 {
    2 * (sweep_tiles(math) as u32 + 1)
}

/// The blank's, and one for each column.
const DESK_MAILBOXES: u32 = 1 + PLANE;

/// The seams' mailboxes come first, and then two desks for each tile.
pub const fn sweep_shared_bytes(math: DType, tiles: usize) -> usize {
    (seam_mailboxes(math) as usize + 2 * tiles * DESK_MAILBOXES as usize) * mailbox_bytes(math)
}

/// Where what enters the tile in a seat is.
#[cube]
pub fn seam_mailbox<F: Real>(seat: u32, chunks_done: u32) -> u64 {
    mailbox::<F>(2 * seat + chunks_done % 2)
}

/// One chunk's emissions of the blank, and of a column for each lane.
#[derive(CubeType, CubeTypeMut, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Desk {
    pub blanks: u64,
    /// One column of `[step][mantissa, exponent][column]`. In f32 no two columns share a bank.
    column: u64,
}

#[cube]
impl Desk {
    pub fn new<F: Real>(index: u32, column: u32) -> Desk {
        let blanks = mailbox::<F>(comptime![seam_mailboxes(F::DTYPE)] + index * DESK_MAILBOXES);
        let columns = blanks + comptime![mailbox_bytes(F::DTYPE) as u64];
        Desk { blanks, column: columns + column as u64 * comptime![(size_of::<F>() * temp("LH_WIDTH", 1)) as u64] }
    }

    fn at<F: Real>(&self, #[comptime] step: usize, #[comptime] half: Half) -> u64 {
        self.column + comptime![((2 * step + half as usize) * PLANE as usize * size_of::<F>()) as u64]
    }

    /// Starts to copy a column's emissions here, given the first step's address and the bytes to each next.
    pub fn fetch<F: Real>(&self, first: u64, pitch: u32) {
        #[unroll]
        for step in 0..CHUNK {
            let from = first + step as u64 * pitch as u64;
            if comptime![temp("LH_WIDTH", 1) == 1] {
                start_copy::<F>(from, self.at::<F>(step, Half::Mantissa));
                start_copy::<F>(from + comptime![size_of::<F>() as u64], self.at::<F>(step, Half::Exponent));
            } else {
                start_copy::<Vector<F, Const<2>>>(from, self.at::<F>(step, Half::Mantissa));
            }
        }
    }

    pub fn set_out<F: Real>(&self, labels: &Wides<F>) {
        #[unroll]
        for step in 0..CHUNK {
            if comptime![temp("LH_WIDTH", 1) == 1] {
                store::<F>(self.at::<F>(step, Half::Mantissa), labels.get(step).mantissa, Space::Shared);
                store::<F>(self.at::<F>(step, Half::Exponent), labels.get(step).exponent, Space::Shared);
            } else if comptime![temp("LH_WIDTH", 1) == 2] {
                labels.get(step).write(self.at::<F>(step, Half::Mantissa), Space::Shared);
            } else if comptime![step % 2 == 0] {
                Pair::<F>::new(labels.get(step), labels.get(comptime![step + 1]))
                    .write(self.at::<F>(step, Half::Mantissa), Space::Shared);
            }
        }
    }

    pub fn take<F: Real>(&self, #[comptime] step: usize, #[comptime] turn: usize, labels: &mut Wides<F>) {
        if comptime![temp("LH_WIDTH", 1) == 1] {
            let exponent = load::<F>(self.at::<F>(step, Half::Exponent), Space::Shared);
            labels.set(step, Wide::<F>::new(load::<F>(self.at::<F>(step, Half::Mantissa), Space::Shared), exponent));
        } else if comptime![temp("LH_WIDTH", 1) == 2] {
            labels.set(step, Wide::<F>::read(self.at::<F>(step, Half::Mantissa), Space::Shared));
        } else if comptime![turn % 2 == 0] {
            labels.read_two(self.at::<F>(comptime![step & !1], Half::Mantissa), step);
        }
    }
}
