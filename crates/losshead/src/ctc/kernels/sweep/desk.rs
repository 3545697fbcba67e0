//! The shared memory through which the sweep's porters feed its walkers.

use crate::DType;
use crate::ctc::kernels::tile::{mailbox, mailbox_bytes};
use crate::ctc::kernels::wide::wide_bytes;
use crate::cuda::kernel::ptx::PLANE;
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
    /// One column of `[step][column]`.
    column: u64,
}

#[cube]
impl Desk {
    pub fn new<F: Real>(index: u32, column: u32) -> Desk {
        let blanks = mailbox::<F>(comptime![seam_mailboxes(F::DTYPE)] + index * DESK_MAILBOXES);
        let columns = blanks + comptime![mailbox_bytes(F::DTYPE) as u64];
        Desk { blanks, column: columns + column as u64 * wide_bytes::<F>() }
    }

    pub fn label_at<F: Real>(&self, #[comptime] step: usize) -> u64 {
        self.column + comptime![step as u64 * PLANE as u64] * wide_bytes::<F>()
    }
}
