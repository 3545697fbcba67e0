//! The divisor of a mean.

use super::Job;
use crate::cuda::kernel::ptx::{Space, admit_next_kernel, load, store};
use crate::cuda::kernel::real::Real;
use crate::cuda::kernel::team::{Combine, reduce};
use cubecl_core as cubecl;
use cubecl_core::prelude::*;

#[cube]
pub fn tally<F: Real>(job: &Job) {
    admit_next_kernel();
    let (units, mut sum) = (job.pass.units as u32, 0.0f64);
    for index in range_stepped(CUBE_POS_X * units + UNIT_POS_X, job.pass.count as u32, job.pass.cubes as u32 * units) {
        if job.pass.from != 0 {
            sum += load::<f64>(job.pass.from + index as u64 * 8, Space::Global);
        } else {
            let label = job.label(index);
            if job.counts(label) {
                sum += f64::cast_from(job.weight::<F>(label as u32));
            } else if job.pass.settles_ignored != 0 {
                job.ledger.enter_loss(index, 0.0f64);
                job.show_loss::<F>(index, F::new(0.0f32));
            }
        }
    }
    let sum = reduce::<f64>(sum, Combine::Sum, units, 0usize);
    if UNIT_POS_X == 0 {
        store::<f64>(job.pass.to + CUBE_POS_X as u64 * 8, select(job.pass.is_unused != 0, 1.0f64, sum), Space::Global);
    }
}
