//! One row from start to finish.

use super::classes::{POISON, REPEATS, rank_classes};
use super::few::{FEW, meet_all};
use super::labels::{count_repeats, gather};
use super::ladder::Ladder;
use super::parts::pool;
use super::tables::Memory;
use super::{Job, JobExpand};
use crate::cuda::kernel::memory::write;
use crate::cuda::kernel::ptx::{Space, admit_next_kernel, await_previous_kernel, load, store};
use crate::cuda::kernel::real::{Real, constant};
use crate::cuda::kernel::row::{Member, Row, RowVariant};
use crate::cuda::kernel::team::{Combine, in_step, reduce};
use crate::cuda::kernel::total::NO_FAULT;
use cubecl_core as cubecl;
use cubecl_core::prelude::*;

/// In the ledger, in place of a row's fault, until the second launch.
const CROWDED: u32 = NO_FAULT - 1;
/// What ends a row of labels.
const END: i64 = -1;

#[cube]
pub fn rows<F: Real>(job: &Job, #[comptime] variant: RowVariant, #[comptime] space: Space) {
    let member = Member::new(&job.teams, variant);
    admit_next_kernel();
    if comptime![space == Space::Shared] {
        let (mut row, mut part) = (member.row, 0u32.runtime());
        if job.parts.count > 1 {
            part = row % job.parts.count as u32;
            row /= job.parts.count as u32;
        }
        solve::<F>(job, &member, row, part, variant, space);
    } else {
        let (rows, cubes) = (job.rows as u32, job.cubes as u32);
        let mut crowded = 0u32;
        await_previous_kernel();
        for row in range_stepped(CUBE_POS_X + UNIT_POS_X * cubes, rows, member.units * cubes) {
            crowded += u32::cast_from(is_crowded(job, row));
        }
        if reduce::<u32>(crowded, Combine::Max, member.units, 4usize) > 0 {
            for row in range_stepped(CUBE_POS_X, rows, cubes) {
                if is_crowded(job, row) {
                    solve::<F>(job, &member, row, 0u32, variant, space);
                    sync_cube();
                }
            }
        }
    }
}

#[cube]
fn is_crowded(job: &Job, row: u32) -> bool {
    load::<u32>(job.ledger.fault_at(row), Space::Global) == CROWDED
}

/// A row that is past the end, crowded or bad goes through every step with no labels, since its
/// team may share a plane with others.
#[cube]
fn solve<F: Real>(
    job: &Job,
    member: &Member,
    row: u32,
    part: u32,
    #[comptime] variant: RowVariant,
    #[comptime] space: Space,
) {
    let dtype = comptime![variant.dtype];
    let (is_real, classes, width) = (row < job.rows as u32, job.classes as u32, job.width as u32);
    let memory = Memory::new(job, member, space);
    let input =
        Row { address: job.input.at(0u32, row), step: job.input.stride2, length: select(is_real, classes, 0u32) };
    let (is_short, slots) = comptime![(!variant.has_vectors(), variant.slots())];
    let mut short_row = Array::<F>::new(slots);
    if is_short {
        member.load::<F>(&input, 0u32, constant::<F>(f64::NEG_INFINITY), &mut short_row);
    }
    let mut upstream = F::new(0.0f32);
    if is_real {
        upstream = job.upstream.upstream::<F>(row);
    }

    let capacity = job.tables.capacity as u32;
    let end = gather::<F>(job, &memory, member, row, &input, select(is_real, width.min(capacity + 1), 0u32), dtype);
    let is_crowded = end > capacity;
    let mut terminator = END.runtime();
    if is_real && !is_crowded && end < width {
        terminator = job.targets.integer(row, end);
    }
    let is_bad = terminator != END;
    let count = select(is_crowded || is_bad, 0u32, end);
    // These are entered now, so that fewer registers live through the rest.
    let owes_loss = is_real && member.unit == 0 && !is_crowded && !is_bad;
    if is_crowded && member.unit == 0 {
        store::<u32>(job.ledger.fault_at(row), CROWDED, Space::Global);
    } else if is_bad && member.unit == 0 {
        job.ledger.enter_fault(row, terminator);
        job.enter_row_loss::<F>(row, constant::<f64>(f64::NAN));
    }
    let factor =
        select(is_bad, F::new(0.0f32), F::cast_from(f64::cast_from(upstream) * f64::reinterpret(job.gradient_factor)));
    let writes = is_real && !is_crowded && job.gradient.is_present();
    let output =
        Row { address: job.gradient.at(0u32, row), step: job.gradient.stride2, length: select(writes, classes, 0u32) };

    let most = in_step(count, member.units);
    let (found, own) = if comptime![is_short].runtime() && member.rounds == 1 && most <= FEW {
        let (found, own) = meet_all::<F>(&memory, member, &short_row, count, most, &output, factor, slots);
        (reduce::<u32>(found, Combine::Max, member.units, 1usize), own)
    } else {
        let ladder = Ladder::new::<F>(&memory, member, count);
        let (found, near) = rank_classes::<F>(job, &memory, member, &ladder, &input, &output, factor, part, variant);
        let (mut found, mut own) = (found, near);
        if comptime![!is_short].runtime() && job.parts.count > 1 {
            let (is_last, pooled_finding, pooled_loss) = pool::<F>(job, &memory, member, &ladder, row, found, own);
            if !is_last {
                terminate!();
            }
            found = pooled_finding;
            own = pooled_loss;
        }
        let found = reduce::<u32>(found, Combine::Max, member.units, 1usize);
        sync_plane();
        own += ladder.accumulate::<F>(&memory, member);
        own += ladder.settle::<F>(&memory, member, &input, &output, factor, dtype);
        let repeated = select(found == REPEATS && writes, count, 0u32);
        if in_step(repeated, member.units) > 0 {
            count_repeats::<F>(job, &memory, member, row, repeated, &output, factor, dtype);
        }
        (found, own)
    };
    let sum = reduce::<f64>(own, Combine::Sum, member.units, 3usize);
    sync_plane();

    if found == POISON && !is_bad {
        for class in range_stepped(member.unit, output.length, member.units) {
            write::<F>(output.address + class as u64 * output.step, constant::<F>(f64::NAN), dtype);
        }
    }
    if owes_loss {
        let loss = select(found == POISON, constant::<f64>(f64::NAN), sum * f64::reinterpret(job.loss_factor));
        job.ledger.enter_loss(row, loss);
        job.enter_row_loss::<F>(row, loss);
    }
}

#[cube]
impl Job {
    fn enter_row_loss<F: Real>(&self, row: u32, loss: f64) {
        if self.row_losses.is_present() {
            store::<F>(self.row_losses.at(row, 0u32), F::cast_from(loss), Space::Global);
        }
    }
}
