//! The serial part: one plane takes one tile through every frame.
//!
//! A lone plane mostly waits for its own last instruction, so each tile has two. The *walker* runs
//! the recurrence on shared memory and nothing else; the *porter* does its fetching and carrying.
//! They meet at a barrier once in each chunk, a *tick*. Each tile of a cube is one tick behind its
//! neighbour. A long target spreads over many cubes, whose first porters wait at a seam.

use super::job::{Job, Sample};
use super::recurrence::Recurrence;
use super::survey::survey;
use super::tile::{CHUNK, Direction, Place, mailbox, mailbox_bytes};
use super::wide::{Half, Pair, Wide, Wides, wide_bytes};
use crate::DType;
use crate::cuda::kernel::ptx::{PLANE, Space, admit_next_kernel, await_previous_kernel};
use crate::cuda::kernel::ptx::{fetch_update, load, shared_memory, store, sync_units};
use crate::cuda::kernel::real::Real;
use cubecl_core as cubecl;
use cubecl_core::prelude::*;

/// Turns by which the exponents lead.
const LEAD: usize = 2;
/// A tile's incoming values, blank emissions and label emissions, for even and for odd chunks.
const TILE_MAILBOXES: u32 = 2 * (2 + PLANE);

/// The most tiles in a cube: in f32, one for each scheduler of a multiprocessor.
pub const fn sweep_tiles(math: DType) -> usize {
    16 / math.size()
}

pub const fn sweep_shared_bytes(math: DType, tiles: usize) -> usize {
    (tiles * TILE_MAILBOXES as usize + 2) * mailbox_bytes(math)
}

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
        let crew = Crew { seat, tiles: tiles.min(sample.seams() + 1 - first_rank), chunks: sample.chunks() };
        if (cube / batch) & (directions - 1) == 0 {
            crew.work::<F>(job, &sample, sample.seams() - rank, plane < tiles, Direction::Backward);
        } else {
            crew.work::<F>(job, &sample, rank, plane < tiles, Direction::Forward);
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

/// A tile's shared memory for one chunk.
#[derive(CubeType)]
struct Desk {
    incoming: u64,
    blanks: u64,
    /// This lane's part of `[step / 2][lane][step % 2]`.
    labels: u64,
    /// The next tile's `incoming`.
    outgoing: u64,
}

#[cube]
impl Desk {
    fn labels_at<F: Real>(&self, #[comptime] step: usize) -> u64 {
        self.labels + comptime![(step & !1) as u64 * PLANE as u64] * wide_bytes::<F>()
    }
}

/// A tile's place among those that its cube sweeps. Its chunk `n` runs in tick `seat + n + 1`.
#[derive(CubeType)]
struct Crew {
    seat: u32,
    tiles: u32,
    chunks: u32,
}

#[cube]
impl Crew {
    fn desk<F: Real>(&self, chunks_done: u32) -> Desk {
        let (first, parity) = (self.seat * TILE_MAILBOXES, chunks_done % 2);
        let labels = mailbox::<F>(first + 4 + parity * PLANE) + (UNIT_POS_X % PLANE * 2) as u64 * wide_bytes::<F>();
        Desk {
            incoming: mailbox::<F>(first + parity),
            blanks: mailbox::<F>(first + 2 + parity),
            labels,
            outgoing: mailbox::<F>(first + TILE_MAILBOXES + parity),
        }
    }

    fn end_ticks(&self, count: u32) {
        for _ in 0..count {
            sync_units(self.tiles * 2 * PLANE);
        }
    }

    fn work<F: Real>(&self, job: &Job, sample: &Sample, tile: u32, walks: bool, #[comptime] direction: Direction) {
        let place = Place::new(job, sample, tile);
        if walks {
            self.walk::<F>(job, sample, &place, direction);
        } else {
            self.carry::<F>(job, sample, &place, direction);
        }
        self.end_ticks(self.tiles - 1 - self.seat);
    }

    fn walk<F: Real>(&self, job: &Job, sample: &Sample, place: &Place, #[comptime] direction: Direction) {
        let (at, last) = (place.position, sample.labels);
        let mut state = if comptime![direction == Direction::Forward] {
            Pair::<F>::new(Wide::<F>::indicator(at == 0), Wide::<F>::zero())
        } else {
            Pair::<F>::new(Wide::<F>::indicator(at == last), Wide::<F>::indicator(at + 1 == last))
        };
        let checkpoints = place.checkpoints::<F>(job, sample, direction);
        self.end_ticks(self.seat + 1);
        for done in 0..self.chunks {
            let desk = self.desk::<F>(done);
            let mut recurrence = Recurrence::<F>::new(place, state, desk.blanks, desk.incoming, direction);
            let mut labels = Wides::<F>::new(CHUNK);
            #[unroll]
            for turn in 0..CHUNK + LEAD {
                // Loads go two turns ahead of their use.
                #[unroll]
                for ahead in comptime![if turn == 0 { 0 } else { turn + 2 }]..comptime![CHUNK.min(turn + 3)] {
                    if comptime![ahead % 2 == 0] {
                        let step = comptime![direction.step(ahead)];
                        labels.read_two(desk.labels_at::<F>(step), step);
                        recurrence.collect(ahead);
                    }
                }
                if comptime![turn < CHUNK] {
                    recurrence.advance(&labels, turn, Half::Exponent);
                }
                if comptime![turn >= LEAD] {
                    recurrence.advance(&labels, comptime![turn - LEAD], Half::Mantissa);
                    recurrence.post(place, desk.outgoing, comptime![turn - LEAD]);
                }
                if comptime![turn == 0] {
                    checkpoints.keep::<F>(nth(done, self.chunks, direction), state);
                }
            }
            state = recurrence.end();
            self.end_ticks(1u32);
        }
        checkpoints.keep::<F>(nth(self.chunks, self.chunks, direction), state);
        if comptime![direction == Direction::Backward].runtime() && at == 0 {
            state.blank.write(job.scratch.totals + sample.index as u64 * wide_bytes::<F>(), Space::Global);
        }
    }

    /// In the tick before a chunk runs, it sets out that chunk's inputs and starts to fetch the next's.
    fn carry<F: Real>(&self, job: &Job, sample: &Sample, place: &Place, #[comptime] direction: Direction) {
        let (label_track, blank_track) =
            (place.label_emissions::<F>(job, sample), place.blank_emissions::<F>(job, sample));
        let (entry, exit) =
            (place.seam::<F>(job, sample, direction, true), place.seam::<F>(job, sample, direction, false));
        let (mut labels, mut blank) = (Wides::<F>::new(CHUNK), Wide::<F>::zero());
        await_previous_kernel();
        for next in 0..self.chunks + 3 {
            // These wrap round at first, and so are out of range.
            let (coming, finished) = (next - 1, next - 3);
            if finished < self.chunks && exit.exists && place.lane < CHUNK as u32 {
                let sent = self.desk::<F>(finished).outgoing + place.lane as u64 * wide_bytes::<F>();
                let chunk = nth(finished, self.chunks - 1, direction);
                Wide::<F>::read(sent, Space::Shared).write(exit.at(chunk), Space::Volatile);
            }
            let desk = self.desk::<F>(coming);
            if coming < self.chunks {
                place.deliver::<F>(blank, desk.blanks);
                #[unroll]
                for pair in 0..CHUNK / 2 {
                    let step = comptime![2 * pair];
                    let both = Pair::<F>::new(labels.get(step), labels.get(comptime![step + 1]));
                    both.write(desk.labels_at::<F>(step), Space::Shared);
                }
            }
            if next < self.chunks {
                let chunk = nth(next, self.chunks - 1, direction);
                blank = Wide::<F>::read(blank_track.at(chunk), Space::Global);
                label_track.read_steps::<F>(chunk, &mut labels);
            }
            if coming < self.chunks && self.seat == 0 {
                let mut incoming = Wide::<F>::pending();
                while plane_any(incoming.is_pending()) {
                    incoming = entry.crossing::<F>(nth(coming, self.chunks - 1, direction));
                }
                place.deliver::<F>(incoming, desk.incoming);
            }
            self.end_ticks(select(next == 0, self.seat, u32::cast_from(next < self.chunks + 2)));
        }
    }
}

/// The `n`th of `0..=last` that a direction meets.
#[cube]
fn nth(n: u32, last: u32, #[comptime] direction: Direction) -> u32 {
    if comptime![direction == Direction::Forward] { n } else { last - n }
}
