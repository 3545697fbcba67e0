//! Products that other operations make of their own bound tensors.

use super::product::{Role, Values};
use super::{Addend, Plan, Problem, Storage, shared_plan};
use crate::tensor::Tensor;
use crate::{DType, Device, Preference, Result, Stream, ViewMut};

/// `D = A B + bias`, or `D += A B`. Each tensor is one matrix, in its last two dimensions.
#[derive(Clone, Copy)]
pub struct Terms {
    /// `m`, `n` and `k`.
    pub sizes: [usize; 3],
    pub a: Tensor,
    pub b: Tensor,
    pub d: Tensor,
    pub bias: Option<Tensor>,
    pub adds: bool,
}

impl Terms {
    fn problem(&self) -> Problem {
        let ([m, n, k], [a, b, d]) = (self.sizes, [self.a, self.b, self.d].map(Storage::of));
        let (c, bias) = (self.adds.then_some(Addend::InPlace), self.bias.map(Storage::of));
        Problem { a, b, c, d, bias, ..Problem::linear(a.dtype, m, n, k) }
    }

    /// The workspace of the plan within the preference's limit, or else of the smallest. Addresses count
    /// only for their alignment.
    pub fn workspace_size(&self, device: Device, preference: Preference) -> Result<usize> {
        let (problem, preference) = (self.problem(), preference.with_tuning(false));
        let within = shared_plan(problem, preference, device, None).map(|plan| plan.workspace_size());
        within.or_else(|_| Ok(Plan::nearest(problem, device, preference)?.workspace_size()))
    }

    /// # Safety
    ///
    /// The tensors must be bound to these sizes and the stream. The workspace must have as many bytes as the
    /// preference's limit.
    pub unsafe fn run(&self, preference: Preference, workspace: usize, stream: &Stream) -> Result {
        let plan = shared_plan(self.problem(), preference, stream.device(), Some(stream))?;
        let mut values = Values { addresses: [0; Role::COUNT], alpha: 1.0, beta: self.adds.into() };
        for (role, tensor) in
            [(Role::A, Some(self.a)), (Role::B, Some(self.b)), (Role::D, Some(self.d)), (Role::Bias, self.bias)]
        {
            values.addresses[role as usize] = tensor.map_or(0, |tensor| tensor.address);
        }
        // SAFETY: the caller vouches for the tensors, and a plan keeps to its limit.
        unsafe {
            plan.run_at(values, ViewMut::from_raw(stream.device(), DType::U8, workspace, plan.workspace_size()), stream)
        }
    }
}
