//! The last kernel of a row-wise loss: adds up the rows' losses in a fixed order, and reports
//! the first row with a bad label.

use super::memory::Strided;
use super::ptx::{PLANE, Space, admit_next_kernel, await_previous_kernel, load, store};
use super::real::{Real, constant};
use super::row::MAX_CUBE;
use super::status::Status;
use super::team::{Combine, REDUCTION_BYTES, reduce};
use crate::cuda::compile::Kernel;
use crate::cuda::{Function, Gpu, Launch, Queue};
use crate::tensor::Tensor;
use crate::workspace::{Region, Regions};
use crate::{DType, Fault, Operation, Result};
use bytemuck::{Pod, Zeroable};
use cubecl_core as cubecl;
use cubecl_core::ir::Scope;
use cubecl_core::prelude::*;

/// Loads that a unit has in flight.
const UNROLL: usize = 8;
/// Rows that one cube adds up. More go through a first pass.
const CUBE_ROWS: usize = UNROLL * MAX_CUBE;
pub const NO_FAULT: u32 = u32::MAX;

/// What each row came to, in the workspace.
#[derive(CubeType, CubeLaunch, Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Ledger {
    /// The f64 loss of a good row, or the i64 label that spoiled a bad one.
    values: u64,
    /// u32: the row's own number if it is bad, else [`NO_FAULT`].
    faults: u64,
}

#[cube]
impl Ledger {
    pub fn enter_loss(&self, row: u32, loss: f64) {
        store::<f64>(self.values + row as u64 * 8, loss, Space::Global);
        store::<u32>(self.fault_at(row), NO_FAULT, Space::Global);
    }

    pub fn enter_fault(&self, row: u32, label: i64) {
        store::<i64>(self.values + row as u64 * 8, label, Space::Global);
        store::<u32>(self.fault_at(row), row, Space::Global);
    }

    pub fn fault_at(&self, row: u32) -> u64 {
        self.faults + row as u64 * 4
    }
}

#[derive(CubeType, CubeLaunch, Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Pass {
    rows: Ledger,
    /// The rows, or the sums of a first pass.
    from: Ledger,
    count: u64,
    /// Where a first pass puts each cube's sum.
    to: Ledger,
    cubes: u64,
    units: u64,
    divisor: u64,
    /// The address of an f64 that takes its place, or zero.
    divisor_at: u64,
    last_class: u64,
    loss: Strided,
    status: Status,
}

#[cube]
fn total<F: Real>(pass: &Pass, #[comptime] operation: Operation) {
    let (count, units) = (pass.count as u32, pass.units as u32);
    let stride = pass.cubes as u32 * units;
    let (mut sum, mut first_fault) = (0.0f64, NO_FAULT.runtime());
    admit_next_kernel();
    await_previous_kernel();
    for first in range_stepped(CUBE_POS_X * units + UNIT_POS_X, count, stride * UNROLL as u32) {
        let (mut values, mut faults) = (Array::<f64>::new(UNROLL), Array::<u32>::new(UNROLL));
        #[unroll]
        for k in 0..UNROLL {
            let row = (first + k as u32 * stride).min(count - 1);
            values[k] = load::<f64>(pass.from.values + row as u64 * 8, Space::Global);
            faults[k] = load::<u32>(pass.from.fault_at(row), Space::Global);
        }
        #[unroll]
        for k in 0..UNROLL {
            sum += select(first + k as u32 * stride < count, values[k], 0.0f64);
            first_fault = first_fault.min(faults[k]);
        }
    }
    let sum = reduce::<f64>(sum, Combine::Sum, units, 0usize);
    let first_fault = reduce::<u32>(first_fault, Combine::Min, units, 1usize);
    if UNIT_POS_X == 0 {
        if pass.cubes > 1 {
            store::<f64>(pass.to.values + CUBE_POS_X as u64 * 8, sum, Space::Global);
            store::<u32>(pass.to.fault_at(CUBE_POS_X), first_fault, Space::Global);
        } else {
            if pass.loss.is_present() {
                let mut divisor = f64::cast_from(pass.divisor);
                if pass.divisor_at != 0 {
                    divisor = load::<f64>(pass.divisor_at, Space::Global);
                }
                let loss = select(first_fault == NO_FAULT, sum / divisor, constant::<f64>(f64::NAN));
                store::<F>(pass.loss.address, F::cast_from(loss), Space::Global);
            }
            if first_fault != NO_FAULT {
                let label = load::<i64>(pass.rows.values + first_fault as u64 * 8, Space::Global);
                let fault = comptime![Fault::Label as u32].runtime();
                pass.status.report(operation, fault, first_fault, label, pass.last_class);
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TotalKernel {
    pub operation: Operation,
    pub math: DType,
}

impl Kernel for TotalKernel {
    type Arguments = Pass;

    fn name(&self) -> &'static str {
        "losshead_total"
    }

    fn max_block(&self) -> u32 {
        MAX_CUBE as u32
    }

    fn expand(&self, scope: &Scope, pass: &PassExpand) {
        match self.math {
            DType::F64 => total::expand::<f64>(scope, pass, self.operation),
            _ => total::expand::<f32>(scope, pass, self.operation),
        }
    }
}

/// What the sum is divided by.
#[derive(Clone, Copy)]
pub enum Divisor {
    Count(usize),
    /// The f64 at this address.
    At(usize),
}

/// The host's side.
#[derive(Clone, Debug)]
pub struct Total {
    function: Function<TotalKernel>,
    /// For the rows, then for a first pass: how many, their values and their faults.
    ledgers: [(usize, Region, Region); 2],
}

impl Total {
    pub fn new(gpu: &Gpu, kernel: TotalKernel, rows: usize, regions: &mut Regions) -> Result<Self> {
        let mut ledger = |count: usize| -> Result<_> {
            Ok((count, regions.add(&[count, size_of::<f64>()])?, regions.add(&[count, size_of::<u32>()])?))
        };
        let ledgers = [ledger(rows)?, ledger(rows.div_ceil(CUBE_ROWS))?];
        Ok(Self { function: gpu.load([kernel])?[0], ledgers })
    }

    /// Where the rows' kernel enters its results.
    pub fn ledger(&self, workspace: usize) -> Ledger {
        self.addresses(0, workspace)
    }

    fn addresses(&self, level: usize, workspace: usize) -> Ledger {
        let (_, values, faults) = self.ledgers[level];
        Ledger { values: values.within(workspace) as u64, faults: faults.within(workspace) as u64 }
    }

    /// Writes the sum over `divisor` to `loss`, if there is one.
    ///
    /// # Safety
    ///
    /// The queue's context must be current, the kernel before must fill the ledger, and `loss`
    /// must be one element of the kernel's type.
    pub unsafe fn launch(
        &self,
        queue: &Queue,
        workspace: usize,
        loss: Option<Tensor>,
        divisor: Divisor,
        classes: usize,
    ) -> Result {
        let [(rows, ..), (sums, ..)] = self.ledgers;
        let (divisor, divisor_at) = match divisor {
            Divisor::Count(count) => (count as u64, 0),
            Divisor::At(address) => (1, address as u64),
        };
        let passes: &[_] = if sums > 1 { &[(0, rows, sums), (1, sums, 1)] } else { &[(0, rows, 1)] };
        passes.iter().try_for_each(|&(level, count, cubes)| {
            let units = count.div_ceil(UNROLL).next_multiple_of(PLANE as usize).clamp(PLANE as usize, MAX_CUBE);
            let pass = Pass {
                rows: self.ledger(workspace),
                from: self.addresses(level, workspace),
                count: count as u64,
                to: self.addresses(1, workspace),
                cubes: cubes as u64,
                units: units as u64,
                divisor,
                divisor_at,
                last_class: classes as u64 - 1,
                loss: loss.into(),
                status: queue.status(),
            };
            let launch = Launch::new(cubes, units, 2 * REDUCTION_BYTES)?.starting_early(true);
            // SAFETY: the ledgers are this long, and the kernel waits before it touches memory.
            unsafe { queue.launch(self.function, launch, &pass) }
        })
    }
}
