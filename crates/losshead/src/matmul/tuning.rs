//! How a product races: cuBLASLt's algorithms for its main call.

use super::product::{Role, Values};
use super::{Addend, Plan, Problem, Storage};
use crate::cuda::cublaslt_info;
use crate::tensor::Layout;
use crate::tune::{Contest, Slot, Stock, Tunable, bucket};
use crate::{DType, Device, Precision, PrecisionGuarantee, Preference, Result, Sku, Stream, ViewMut};

/// The library ranks them, and those further down seldom win.
const RACED_ALGORITHMS: usize = 16;

impl Tunable for Problem {
    type Plan = Plan;
}

/// What an algorithm depends on: the type, which dimension is dense, and whether its lines are aligned.
fn outline(storage: &Storage) -> String {
    let order = ["batch", "column", "row"].into_iter().zip(storage.strides).rfind(|&(_, stride)| stride == 1);
    let is_even =
        |stride: usize| stride <= 1 || (stride * storage.dtype.size()).is_multiple_of(super::problem::ALIGNMENT);
    let alignment = if storage.aligned && storage.strides.into_iter().all(is_even) { "" } else { "-unaligned" };
    format!("{}-{}{alignment}", storage.dtype, order.map_or("strided", |(name, _)| name))
}

impl Contest for Problem {
    /// A layer keeps its `n` and `k`, and only `m` and the batch are bucketed.
    fn key(&self, _preference: Preference) -> Result<String> {
        let ((major, minor), mut problem) = (cublaslt_info()?.version, self.checked()?);
        let Self { batch, m, n, k, activation, .. } = problem;
        let mut parts = vec![format!("matmul batch={} M={} N={n} K={k} {activation:?}", bucket(batch), bucket(m))];
        parts.extend(
            [problem.a_scale, problem.b_scale].into_iter().flatten().map(|(scaling, _)| format!("{scaling:?}")),
        );
        parts.extend((problem.c == Some(Addend::InPlace)).then(|| "c=d".into()));
        parts.extend(
            problem
                .storages()
                .into_iter()
                .filter_map(|(name, storage, _)| Some(format!("{name}={}", outline(storage?)))),
        );
        Ok(format!("{} cublaslt {major}.{minor}", parts.join(" ")))
    }

    fn candidates(&self, default: &Plan) -> Result<Vec<String>> {
        Ok(default.algorithms()?.into_iter().take(RACED_ALGORITHMS).collect())
    }

    fn plan(&self, device: Device, preference: Preference, candidate: Option<&str>) -> Result<Plan> {
        let default = Plan::by_rule(*self, device, preference)?;
        match candidate {
            Some(name) => default.with_algorithm(name),
            None => Ok(default),
        }
    }

    fn describe(plan: &Plan) -> (Sku, PrecisionGuarantee, usize) {
        (plan.sku(), plan.precision_guarantee(), plan.workspace_size())
    }

    /// One for each role but the workspace, with an element to spare in front of those that are not aligned.
    fn stock(&self) -> Vec<Stock> {
        let stock = |(name, storage, shape): (_, Option<&mut Storage>, _)| {
            let (dtype, len) = storage.map_or((DType::F32, 0), |storage| {
                (storage.dtype, Layout::strided(shape, storage.strides).span() + usize::from(!storage.aligned))
            });
            if matches!(name, "d" | "amax") { Stock::Output(dtype, len) } else { Stock::Input(dtype, len) }
        };
        { *self }.storages().map(stock).into()
    }

    /// The manual's bounds are shares of a sum of magnitudes, which for random terms is about `sqrt(k) / 4` times the greatest output.
    fn tolerance(&self, guarantee: PrecisionGuarantee) -> f64 {
        let root = (self.k as f64).sqrt();
        let bound = match (self.a.dtype.is_fp8(), guarantee.precision) {
            (true, Precision::Reduced) => 2f64.powi(-7),
            (true, Precision::Full) => 2f64.powi(-10),
            (false, Precision::Reduced) => 2f64.powi(-9),
            (false, Precision::Full) => guarantee.accumulator.epsilon() * (8.0 + root),
        };
        (2.0 * bound * (1.0 + root / 4.0)).min(0.1)
    }

    unsafe fn run(&self, plan: &Plan, slots: &[Slot], workspace: ViewMut, stream: &Stream) -> Result {
        // A C in place would grow without bound over the runs if `beta` were one.
        let mut values =
            Values { addresses: [0; Role::COUNT], alpha: 1.0, beta: if self.c.is_some() { 0.5 } else { 0.0 } };
        for ((address, slot), (_, storage, _)) in values.addresses.iter_mut().zip(slots).zip({ *self }.storages()) {
            *address =
                slot.address + storage.filter(|storage| !storage.aligned).map_or(0, |storage| storage.dtype.size());
        }
        // SAFETY: each slot covers its operand's span.
        unsafe { plan.run_at(values, workspace, stream) }
    }
}
