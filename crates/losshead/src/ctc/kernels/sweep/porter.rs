//! The plane that fetches and carries for a tile.

use super::Crew;
use super::desk::seam_mailbox;
use crate::ctc::kernels::job::{Job, Sample};
use crate::ctc::kernels::tile::{CHUNK, Cursor, Direction, Place};
use crate::ctc::kernels::wide::{Wide, Wides, wide_bytes};
use crate::cuda::kernel::ptx::{PLANE, Space, await_previous_kernel, prefetch};
use crate::cuda::kernel::real::Real;
use cubecl_core as cubecl;
use cubecl_core::prelude::*;

/// In the tick before a chunk runs, it sets out that chunk's inputs and starts to fetch the next's.
#[cube]
pub fn carry<F: Real>(crew: &Crew, job: &Job, sample: &Sample, place: &Place, #[comptime] direction: Direction) {
    let (chunks, is_first_seat) = (crew.chunks, crew.seat == 0);
    let column = select(crew.shares_desks, place.lane.min(job.columns(sample) - 1), place.column);
    let labels = Place::emissions::<F>(job, sample, 0u32, column);
    let mut source = Source {
        labels: labels.cursor(chunks, direction),
        blank: place.blank_emissions::<F>(job, sample).cursor(chunks, direction),
        pitch: labels.pitch,
        chunks_left: chunks,
    };
    let fetches = is_first_seat || !crew.shares_desks;
    let scouts = select(crew.shares_desks, is_first_seat, !job.by_class());
    let first_column = select(crew.shares_desks, 0u32, place.tile * PLANE);
    let mut scout = Scout::new::<F>(job, sample, place, first_column, direction);
    let (entry, exit) = (place.seam::<F>(job, sample, direction, true), place.seam::<F>(job, sample, direction, false));
    let (mut next_entry, mut next_exit) = (entry.cursor(chunks, direction), exit.cursor(chunks, direction));
    let (waits, sends) = (is_first_seat && entry.exists, exit.exists && place.lane < CHUNK as u32);
    if is_first_seat {
        place.deliver::<F>(Wide::<F>::zero(), seam_mailbox::<F>(0u32, 0u32));
        place.deliver::<F>(Wide::<F>::zero(), seam_mailbox::<F>(0u32, 1u32));
    }

    let (mut blank, mut labels) = (Wide::<F>::zero(), Wides::<F>::new(CHUNK));
    await_previous_kernel();
    if fetches && chunks > 0 {
        blank = source.fetch::<F>(&mut labels);
    }
    if scouts {
        scout.visit(chunks > 0);
        scout.visit(chunks > 1);
    }
    crew.end_ticks(crew.seat);
    for coming in 0..chunks {
        let mut incoming = Wide::<F>::zero();
        if waits {
            incoming = Wide::<F>::read(next_entry.address, Space::Volatile);
        }
        if fetches {
            let desk = crew.desk::<F>(coming, place.lane);
            place.deliver::<F>(blank, desk.blanks);
            #[unroll]
            for step in 0..CHUNK {
                labels.get(step).write(desk.label_at::<F>(step), Space::Shared);
            }
            blank = source.fetch::<F>(&mut labels);
        }
        if scouts {
            scout.visit(coming + 2 < chunks);
        }
        send::<F>(crew, sends && coming >= 2, coming, &mut next_exit);
        if waits {
            while plane_any(incoming.is_pending()) {
                incoming = Wide::<F>::read(next_entry.address, Space::Volatile);
            }
            place.deliver::<F>(incoming, seam_mailbox::<F>(0u32, coming));
            next_entry.advance();
        }
        crew.end_tick();
    }
    send::<F>(crew, sends && chunks >= 2, chunks, &mut next_exit);
    crew.end_tick();
    send::<F>(crew, sends && chunks >= 1, chunks + 1, &mut next_exit);
}

/// Copies to the seam what left the tile two chunks before the coming one.
#[cube]
fn send<F: Real>(crew: &Crew, is_there: bool, coming: u32, seam: &mut Cursor) {
    if is_there {
        let sent = seam_mailbox::<F>(crew.seat + 1, coming) + (UNIT_POS_X % PLANE) as u64 * wide_bytes::<F>();
        Wide::<F>::read(sent, Space::Shared).write(seam.address, Space::Volatile);
    }
    seam.advance_if(is_there);
}

/// Where a porter's next emissions are. They pass through registers: `cp.async` is slower with many cubes.
#[derive(CubeType, CubeTypeMut, Clone, Copy)]
#[expand(derive(Clone, Copy))]
struct Source {
    labels: Cursor,
    blank: Cursor,
    pitch: u32,
    chunks_left: u32,
}

#[cube]
impl Source {
    /// Starts to read a column's emissions, and returns the blank's at this lane's step.
    /// It stays at the last chunk, as reading that again costs less than a branch.
    fn fetch<F: Real>(&mut self, labels: &mut Wides<F>) -> Wide<F> {
        let blank = Wide::<F>::read(self.blank.address, Space::Global);
        labels.read_steps(self.labels.address, self.pitch);
        self.labels.advance_if(self.chunks_left > 1);
        self.blank.advance_if(self.chunks_left > 1);
        self.chunks_left = self.chunks_left.max(1) - 1;
        blank
    }
}

/// Brings 32 neighbouring columns into L2 ahead of their fetch, since memory takes longer than a tick.
/// Each lane has a step, and two places 8 columns apart.
#[derive(CubeType, CubeTypeMut, Clone, Copy)]
#[expand(derive(Clone, Copy))]
struct Scout {
    cursor: Cursor,
    to_second: u64,
}

#[cube]
impl Scout {
    fn new<F: Real>(
        job: &Job,
        sample: &Sample,
        place: &Place,
        first_column: u32,
        #[comptime] direction: Direction,
    ) -> Scout {
        let last = job.columns(sample) - 1;
        let column = (first_column + place.lane - place.step()).min(last);
        Scout {
            cursor: Place::emissions::<F>(job, sample, place.step(), column).cursor(sample.chunks(), direction),
            to_second: (last - column).min(8) as u64 * wide_bytes::<F>(),
        }
    }

    fn visit(&mut self, is_there: bool) {
        if is_there {
            prefetch(self.cursor.address);
            prefetch(self.cursor.address + self.to_second);
        }
        self.cursor.advance();
    }
}
