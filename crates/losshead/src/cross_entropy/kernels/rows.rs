//! A team for each row: one pass for its sums, and one for its gradient.
//!
//! A row that fits stays in registers between them. Of a longer one, the first rounds wait in shared memory
//! and the last are still in L2. Each unit writes only what it read, so the gradient may overwrite the input.

#![expect(clippy::collapsible_if, reason = "an outer condition is decided when the kernel is compiled")]

use super::Job;
use crate::cuda::kernel::memory::{read, write};
use crate::cuda::kernel::ptx::{Space, admit_next_kernel, await_previous_kernel, load, shared_memory};
use crate::cuda::kernel::real::{Real, constant, exp, is_poison};
use crate::cuda::kernel::row::{Member, Row, RowVariant};
use crate::cuda::kernel::softmax::{self, absorb, exponentiate, pool};
use crate::cuda::kernel::team::{Combine, REDUCTION_BYTES, reduce, sync_team};
use cubecl_core as cubecl;
use cubecl_core::prelude::*;

pub const REDUCTIONS: usize = softmax::REDUCTIONS + 2;

/// More would push rows that are in use out of L2.
const PREFETCHED_ROUNDS: u32 = 2;

#[cube]
fn option<F: Real>(bits: u64) -> F {
    F::cast_from(f64::reinterpret(bits))
}

/// A logit after any soft cap, and the cap's slope there.
#[cube]
fn capped<F: Real>(x: F, cap: F, inverse_cap: F, #[comptime] is_plain: bool) -> (F, F) {
    let (mut value, mut slope) = (x, F::new(1.0f32));
    if comptime![!is_plain] {
        if cap > F::new(0.0f32) {
            let squashed = (x * inverse_cap).tanh();
            value = select(is_poison::<F>(x), x, squashed * cap);
            slope = fma(-squashed, squashed, F::new(1.0f32));
        }
    }
    (value, slope)
}

/// `weight * amount`, and zero for no weight even if the amount is infinite.
#[cube]
fn weighted<F: Real>(weight: F, amount: F) -> F {
    select(weight == F::new(0.0f32), F::new(0.0f32), weight * amount)
}

#[cube]
pub fn rows<F: Real>(job: &Job, #[comptime] variant: RowVariant, #[comptime] is_plain: bool) {
    admit_next_kernel();
    let member = Member::new(&job.teams, variant);
    let (exists, classes) = (member.row < job.count as u32, job.classes as u32);
    let (mut sample, mut label) = (job.first as u32 + member.row, job.ignore_index);
    if exists {
        if job.origins != 0 {
            sample = load::<u64>(job.origins + sample as u64 * 8, Space::Global) as u32;
        }
        label = job.label(sample);
    }
    let is_real = job.counts(label);
    let (outer, inner) = (member.row / job.inner as u32, member.row % job.inner as u32);
    let input =
        Row { address: job.input.at(outer, inner), step: job.input.stride2, length: select(is_real, classes, 0u32) };
    let (zero, one, masked) = (F::new(0.0f32), F::new(1.0f32), constant::<F>(f64::NEG_INFINITY));
    let (mut raw_target, mut weight) = (zero, zero);
    if is_real {
        raw_target = read::<F>(input.address + label * input.step, comptime![variant.dtype]);
        weight = job.weight::<F>(label as u32);
    }
    let (smoothing, cap) = (option::<F>(job.smoothing), option::<F>(job.softcap));
    let (inverse_cap, smooths) = (one / cap, smoothing > zero);
    let shelf = shared_memory() + comptime![(REDUCTIONS * REDUCTION_BYTES) as u64];
    let shelved_rounds = select(is_real, job.shelved_rounds as u32, 0u32);
    let shelves = comptime![variant.streamed && variant.has_vectors()];

    let mut values = Array::<F>::new(comptime![variant.slots()]);
    let (mut own_top, mut own_sum, mut end) = (F::min_value(), zero, masked);
    // The sums of w and of w (own_top - x). Their terms have one sign, so nothing cancels.
    let (mut own_weights, mut own_spread) = (zero, zero);
    for round in 0..member.rounds_in(&input) {
        member.load::<F>(&input, round, masked, &mut values);
        if shelves {
            if round < shelved_rounds {
                member.shelve::<F>(shelf, round, &values);
                end = select(round == 0, values[comptime![variant.items]], end);
            }
        }
        if comptime![!is_plain] {
            let mut top = own_top;
            #[unroll]
            for k in 0..comptime![variant.slots()] {
                let (x, _) = capped::<F>(values[k], cap, inverse_cap, is_plain);
                values[k] = select(member.index(&input, round, k) < input.length, x, masked);
                top = top.max(values[k]);
            }
            if smooths {
                own_spread += weighted::<F>(own_weights, top - own_top);
                #[unroll]
                for k in 0..comptime![variant.slots()] {
                    let class = member.index(&input, round, k);
                    if class < input.length {
                        let weight = job.weight::<F>(class);
                        own_weights += weight;
                        own_spread += weighted::<F>(weight, top - values[k]);
                    }
                }
            }
        }
        let (top, sum) = absorb::<F>(&mut values, own_top, own_sum, variant);
        own_top = top;
        own_sum = sum;
    }
    if comptime![shelves && is_plain] {
        // The row that takes this one's place then starts from L2, and memory has work during the second pass.
        let next = member.row + job.wave as u32;
        let address = job.input.at(next / job.inner as u32, next % job.inner as u32);
        let row = Row { address, step: input.step, length: select(next < job.count as u32, input.length, 0u32) };
        #[unroll]
        for round in 0..PREFETCHED_ROUNDS {
            member.prefetch(&row, round);
        }
    }
    let (top, sum) = pool::<F>(own_top, own_sum, member.units);
    // The sum is at least one, unless every class is masked and any divisor will do.
    let sum = select(sum < one, one, sum);
    let log_sum = sum.ln();
    let (of_label, of_each) = ((one - smoothing) * weight, smoothing / F::cast_from(classes));
    let (target, target_slope) = capped::<F>(raw_target, cap, inverse_cap, is_plain);
    let z = log_sum + top;
    let z_weight = option::<F>(job.z_loss) * weight * z;
    let mut loss = fma(of_label, log_sum + (top - target), z_weight * z);
    let mut of_probability = of_label + z_weight + z_weight;
    if comptime![!is_plain] {
        let spread = own_spread + weighted::<F>(own_weights, top - own_top);
        let spread = reduce::<F>(spread, Combine::Sum, member.units, softmax::REDUCTIONS);
        let all_weights = reduce::<F>(own_weights, Combine::Sum, member.units, comptime![softmax::REDUCTIONS + 1]);
        loss += of_each * fma(all_weights, log_sum, spread);
        of_probability += of_each * all_weights;
    }

    await_previous_kernel();
    if exists && member.unit == 0 {
        if is_real || label == job.ignore_index {
            let loss = select(is_real, loss, zero);
            job.ledger.enter_loss(sample, f64::cast_from(loss));
            job.show_loss::<F>(sample, loss);
        } else {
            job.ledger.enter_fault(sample, label as i64);
            job.show_loss::<F>(sample, constant::<F>(f64::NAN));
        }
    }
    if !job.gradient.is_present() {
        terminate!();
    }

    // The label's logit has been read before any unit overwrites it.
    sync_plane();
    let mut scale = zero;
    if is_real {
        scale = job.upstream.upstream::<F>(sample);
        if job.divisor_at != 0 {
            scale /= F::cast_from(load::<f64>(job.divisor_at, Space::Global));
        }
    }
    let output = Row {
        address: job.gradient.at(outer, inner),
        step: job.gradient.stride2,
        length: select(exists, classes, 0u32),
    };
    let of_exponential = select(is_real, of_probability / sum * scale, zero);
    let factor = exp::<F>(own_top - top) * of_exponential;
    let rounds = member.rounds_in(&output);
    // The last rounds are the likeliest to be in cache still.
    for later_rounds in 0..rounds {
        let round = rounds - 1 - later_rounds;
        if comptime![variant.streamed] {
            if shelves.runtime() && round < shelved_rounds {
                if shelves {
                    member.unshelve::<F>(shelf, round, &mut values);
                    values[comptime![variant.items]] = select(round == 0, end, masked);
                }
            } else {
                member.load::<F>(&input, round, masked, &mut values);
            }
            if is_plain {
                exponentiate::<F>(&mut values, own_top, variant);
            }
        }
        #[unroll]
        for k in 0..comptime![variant.slots()] {
            if is_plain {
                values[k] *= factor;
            } else {
                let (class, mut entry) = (member.index(&input, round, k), zero);
                if class < input.length {
                    let (x, slope) = capped::<F>(values[k], cap, inverse_cap, is_plain);
                    entry = exp::<F>(x - own_top) * factor;
                    if smooths {
                        entry -= of_each * scale * job.weight::<F>(class);
                    }
                    entry *= slope;
                }
                values[k] = entry;
            }
        }
        member.store::<F>(&output, round, &values);
    }
    sync_team(member.units);
    if is_real && member.unit == 0 {
        let entry = exp::<F>(target - top) * of_exponential - (of_label + of_each * weight) * scale;
        write::<F>(output.address + label * output.step, entry * target_slope, comptime![variant.dtype]);
    }
}
