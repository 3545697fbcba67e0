//! The serial part: one plane takes one tile through every frame.
//!
//! A lone plane mostly waits for its own last instruction, so each tile has two. The *walker* runs
//! the recurrence on shared memory and nothing else; the *porter* does its fetching and carrying.
//! They meet at a barrier once in each chunk, a *tick*. Each tile of a cube is one tick behind its
//! neighbour. A long target spreads over many cubes, whose first porters wait at a seam.

mod desk;
mod porter;
mod walker;

pub use desk::{sweep_shared_bytes, sweep_tiles};

use super::job::{Job, Sample};
use super::survey::survey;
use super::tile::{Direction, Place};
use crate::cuda::kernel::ptx::{PLANE, Space, admit_next_kernel, await_previous_kernel};
use crate::cuda::kernel::ptx::{fetch_update, load, shared_memory, store, sync_units};
use crate::cuda::kernel::real::Real;
use cubecl_core as cubecl;
use cubecl_core::prelude::*;
use desk::Desk;
use porter::carry;
use walker::walk;

/// For each group of tiles there is a cube that goes backward and, for a gradient, one that goes
/// forward. The cubes that survey come last, so that the others each find a multiprocessor free.
#[cube]
pub fn sweep<F: Real>(job: &Job) {
    admit_next_kernel();
    let (batch, tiles) = (job.part.count as u32, job.sizes.sweep_tiles as u32);
    let (plane, directions) = (UNIT_POS_X / PLANE, select(job.gradient.is_present(), 2u32, 1u32));
    let sweeping_cubes = batch * directions * job.sizes.sweep_cubes as u32;
    if CUBE_POS_X >= sweeping_cubes {
        let cube = CUBE_POS_X - sweeping_cubes;
        if plane < tiles {
            survey::<F>(job, &job.sample_at(cube), cube / batch * tiles + plane);
        }
        terminate!();
    }
    let cube = cube_in_start_order(job);
    let sample = job.sample_at(cube);
    // Tiles are ranked in the order that paths reach them.
    let (first_rank, seat) = (cube / batch / directions * tiles, select(plane < tiles, plane, plane - tiles));
    let rank = first_rank + seat;
    if rank <= sample.seams() {
        let crew = Crew {
            seat,
            tiles: tiles.min(sample.seams() + 1 - first_rank),
            chunks: sample.chunks(),
            shares_desks: job.by_class() && job.sizes.classes <= PLANE as u64,
        };
        if (cube / batch) & (directions - 1) == 0 {
            work::<F>(&crew, job, &sample, sample.seams() - rank, plane < tiles, Direction::Backward);
        } else {
            work::<F>(&crew, job, &sample, rank, plane < tiles, Direction::Forward);
        }
    }
}

/// CUDA may start cubes in any order. Numbering them as they start means that a cube waits only
/// for cubes that are already running, and so cannot deadlock.
#[cube]
fn cube_in_start_order(job: &Job) -> u32 {
    let mut cube = CUBE_POS_X;
    if job.sizes.sweep_cubes > 1 {
        await_previous_kernel();
        if UNIT_POS_X == 0 {
            store::<u32>(
                shared_memory(),
                fetch_update(job.scratch.ticket, "add.u32", 1u32, Space::Global),
                Space::Shared,
            );
        }
        sync_cube();
        cube = load::<u32>(shared_memory(), Space::Shared);
        sync_cube();
    }
    cube
}

#[cube]
fn work<F: Real>(crew: &Crew, job: &Job, sample: &Sample, tile: u32, walks: bool, #[comptime] direction: Direction) {
    let place = Place::new(job, sample, tile, direction);
    if walks {
        walk::<F>(crew, job, sample, &place, direction);
    } else {
        carry::<F>(crew, job, sample, &place, direction);
    }
    crew.end_ticks(crew.tiles - 1 - crew.seat);
}

/// A tile's place among those that its cube sweeps. Its chunk `n` runs in tick `seat + n + 1`.
#[derive(CubeType)]
pub struct Crew {
    pub seat: u32,
    pub tiles: u32,
    pub chunks: u32,
    /// Every class fits on a desk, so one porter fetches for all. Each load from a porter holds up the shuffles.
    pub shares_desks: bool,
}

#[cube]
impl Crew {
    /// A tile's own two desks take turns. Shared ones number a power of two above the tiles, so each lasts until
    /// the last tile is done with it.
    pub fn desk<F: Real>(&self, chunks_done: u32, column: u32) -> Desk {
        let shared = chunks_done & (self.tiles | (self.tiles >> 1) | (self.tiles >> 2));
        Desk::new::<F>(select(self.shares_desks, shared, 2 * self.seat + chunks_done % 2), column)
    }

    pub fn end_tick(&self) {
        sync_units(self.tiles * 2 * PLANE);
    }

    pub fn end_ticks(&self, count: u32) {
        for _ in 0..count {
            self.end_tick();
        }
    }
}
