//! The plane that fetches and carries for a tile.

use super::Crew;
use super::desk::seam_mailbox;
use crate::ctc::kernels::job::{Job, Sample};
use crate::ctc::kernels::recurrence::temp;
use crate::ctc::kernels::tile::{CHUNK, Cursor, Direction, Place, read_steps};
use crate::ctc::kernels::wide::{Wide, Wides, wide_bytes};
use crate::cuda::kernel::ptx::{PLANE, Space, await_copies, await_previous_kernel, prefetch, start_copy};
use crate::cuda::kernel::real::Real;
use cubecl_core as cubecl;
use cubecl_core::prelude::*;

/// In the tick before a chunk runs, it sets out that chunk's inputs and starts to fetch a later one's.
#[cube]
pub fn carry<F: Real>(crew: &Crew, job: &Job, sample: &Sample, place: &Place, #[comptime] direction: Direction) {
    let (chunks, is_first_seat) = (crew.chunks, crew.seat == 0);
    let fetches = is_first_seat || !crew.shares_desks;
    let column = select(crew.shares_desks, place.lane.min(job.columns(sample) - 1), place.column);
    let label_track = Place::emissions::<F>(job, sample, 0u32, column);
    let mut source = Source {
        labels: label_track.cursor(chunks, direction),
        blank: place.blank_emissions::<F>(job, sample).cursor(chunks, direction),
        pitch: label_track.pitch,
        chunks_left: chunks,
    };
    // Columns by position, and shared ones, are neighbours. A quarter of a plane covers each of four stretches.
    let first_column = select(crew.shares_desks, 0u32, place.tile * PLANE);
    let far_column = (first_column + place.lane / CHUNK as u32 * 16).min(job.columns(sample) - 1);
    let mut far = Far {
        cursor: Place::emissions::<F>(job, sample, place.step(), far_column).cursor(chunks, direction),
        second: (job.columns(sample) - 1 - far_column).min(8) as u64 * wide_bytes::<F>(),
    };
    let prefetches = (!job.by_class() && comptime![temp("LH_FLAGS", 0) & 2 == 0].runtime())
        || (crew.shares_desks && is_first_seat && comptime![temp("LH_FLAGS", 0) & 128 != 0].runtime());
    let (entry, exit) = (place.seam::<F>(job, sample, direction, true), place.seam::<F>(job, sample, direction, false));
    let (mut next_entry, mut next_exit) = (entry.cursor(chunks, direction), exit.cursor(chunks, direction));
    let (waits, sends) = (is_first_seat && entry.exists, exit.exists && place.lane < CHUNK as u32);
    if is_first_seat {
        place.deliver::<F>(Wide::<F>::zero(), seam_mailbox::<F>(0u32, 0u32));
        place.deliver::<F>(Wide::<F>::zero(), seam_mailbox::<F>(0u32, 1u32));
    }

    let mut emissions = Wides::<F>::new(comptime![CHUNK + 1]);
    await_previous_kernel();
    if comptime![temp("LH_DEPTH", 0) == 1].runtime() && fetches && chunks > 0 {
        source.fetch::<F>(&mut emissions);
    }
    if prefetches {
        far.reach(chunks > 0);
        far.reach(chunks > 1);
    }
    crew.end_ticks(crew.seat);
    for coming in 0..chunks {
        let mut incoming = Wide::<F>::zero();
        if waits {
            incoming = Wide::<F>::read(next_entry.address, Space::Volatile);
        }
        if fetches {
            let desk = crew.desk::<F>(coming, place.lane);
            if comptime![temp("LH_DEPTH", 0) == 1] {
                place.deliver::<F>(emissions.get(CHUNK), desk.blanks);
                desk.set_out::<F>(&emissions);
                source.fetch::<F>(&mut emissions);
            } else {
                if place.lane < CHUNK as u32 {
                    start_copy::<Vector<F, Const<2>>>(
                        source.blank.address,
                        desk.blanks + place.lane as u64 * wide_bytes::<F>(),
                    );
                }
                desk.fetch::<F>(source.labels.address, source.pitch);
                source.blank.advance();
                source.labels.advance();
            }
        }
        if prefetches {
            far.reach(coming + 2 < chunks);
        }
        send::<F>(crew, sends && coming >= 2, coming, &mut next_exit);
        if waits {
            while plane_any(incoming.is_pending()) {
                incoming = Wide::<F>::read(next_entry.address, Space::Volatile);
            }
            place.deliver::<F>(incoming, seam_mailbox::<F>(0u32, coming));
            next_entry.advance();
        }
        if comptime![temp("LH_DEPTH", 0) == 0] {
            await_copies();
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

/// Where a porter's next emissions are.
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
    /// Starts to read a column's emissions, and after them the blank's at this lane's step.
    /// It stays at the last chunk, as reading that again costs less than a branch.
    fn fetch<F: Real>(&mut self, emissions: &mut Wides<F>) {
        emissions.set(CHUNK, Wide::<F>::read(self.blank.address, Space::Global));
        read_steps::<F>(self.labels.address, self.pitch, emissions);
        self.labels.advance_if(self.chunks_left > 1);
        self.blank.advance_if(self.chunks_left > 1);
        self.chunks_left = self.chunks_left.max(1) - 1;
    }
}

/// Where the emissions of a later chunk are, which a pass over a large input will have pushed out of L2.
#[derive(CubeType, CubeTypeMut, Clone, Copy)]
#[expand(derive(Clone, Copy))]
struct Far {
    cursor: Cursor,
    second: u64,
}

#[cube]
impl Far {
    fn reach(&mut self, is_there: bool) {
        if is_there {
            prefetch(self.cursor.address);
            if comptime![temp("LH_FLAGS", 0) & 4 == 0] {
                prefetch(self.cursor.address + self.second);
            }
        }
        self.cursor.advance();
    }
}
