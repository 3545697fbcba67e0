//! How every loss races: loss and gradient, fused, on dense tensors.

use super::{Contest, Slot, Stock, Tunable};
use crate::cuda::nvrtc_info;
use crate::loss::Definition;
use crate::{
    Backend, DType, Device, Loss, LossPlan, Precision, PrecisionGuarantee, Preference, Reduction, Result, Sku, Stream,
    View, ViewMut,
};
use rand::prelude::*;

/// What a loss's GPU engine adds to that.
pub(crate) trait Rehearsal<L: Loss> {
    /// Its part of [`Contest::key`].
    fn bucket(problem: &L, preference: Preference) -> String;
    fn candidates(problem: &L) -> Vec<String>;
    /// Typical values for the batch's tensors other than the input. They must be whole if a candidate reads them on the host.
    fn labels(problem: &L, rng: &mut SmallRng) -> Vec<Stock>;
    /// The batch, from the input and flat views of those.
    fn batch<'a>(problem: &L, input: View<'a>, labels: &[View<'a>]) -> L::Batch<'a>;
}

#[allow(private_bounds, reason = "only this crate defines losses")]
impl<L: Definition> Tunable for L {
    type Plan = LossPlan<L>;
}

impl<L: Definition> Contest for L {
    fn key(&self, preference: Preference) -> Result<String> {
        let (major, minor) = nvrtc_info()?.version;
        Ok(format!("{} {} {} nvrtc {major}.{minor}", L::OPERATION, self.dtype(), L::Cuda::bucket(self, preference)))
    }

    fn candidates(&self, _default: &LossPlan<L>) -> Result<Vec<String>> {
        Ok(L::Cuda::candidates(self))
    }

    fn plan(&self, device: Device, preference: Preference, candidate: Option<&str>) -> Result<LossPlan<L>> {
        LossPlan::with_candidate(*self, device, preference, candidate)
    }

    fn describe(plan: &LossPlan<L>) -> (Sku, PrecisionGuarantee, usize) {
        (plan.sku(), plan.precision_guarantee(), plan.workspace_size())
    }

    fn stock(&self) -> Vec<Stock> {
        let (dtype, elements) = (self.dtype(), self.input_shape().as_ref().iter().product());
        let losses = if self.reduction() == Reduction::None { self.samples() } else { 1 };
        let floats =
            [Stock::Input(dtype, elements), Stock::Output(dtype.math(), losses), Stock::Output(dtype, elements)];
        floats.into_iter().chain(L::Cuda::labels(self, &mut SmallRng::seed_from_u64(0))).collect()
    }

    /// Twice the loosest bound that the manual gives, since both may be off.
    fn tolerance(&self, guarantee: PrecisionGuarantee) -> f64 {
        match (guarantee.precision, guarantee.math) {
            (Precision::Reduced, _) => 2e-2,
            (_, DType::F64) => 2e-10,
            _ => 2e-4,
        }
    }

    unsafe fn run(&self, plan: &LossPlan<L>, slots: &[Slot], workspace: ViewMut, stream: &Stream) -> Result {
        let (device, reads_host) = (stream.device(), plan.engine().backend() == Backend::Cudnn);
        // SAFETY: the caller vouches for the slots.
        let (input, loss, gradient) =
            unsafe { (slots[0].view(device), slots[1].view_mut(device), slots[2].view_mut(device)) };
        let labels = slots[3..].iter().map(|slot| match slot.stock {
            Stock::Integers(values, _) if reads_host => View::from(values),
            // SAFETY: as above.
            _ => unsafe { slot.view(device) },
        });
        let (input, gradient) = match *self.input_shape().as_ref() {
            [outer, inner, last] => (input.shaped([outer, inner, last]), gradient.shaped([outer, inner, last])),
            [rows, last] => (input.shaped([rows, last]), gradient.shaped([rows, last])),
            _ => (input, gradient),
        };
        plan.fused(&L::Cuda::batch(self, input, &labels.collect::<Vec<_>>()), None, loss, gradient, workspace, stream)
    }
}
