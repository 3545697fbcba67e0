//! Plans, and the checks that every run passes.

#[cfg(feature = "cuda")]
use super::cuda::CudaPlan;
use super::labels::Labels;
use super::{Batch, Problem, Targets, cpu::CpuPlan};
use crate::device::Queue;
use crate::tensor::{Bound, Tensor, Wanted};
use crate::{
    Backend, DType, Device, Operation, PrecisionGuarantee, Preference, Reduction, Result, Sku, Stream, View, ViewMut,
};

/// A [`Problem`] made ready for one device. It is immutable, and any number of threads and
/// streams may run it at once, each with its own workspace.
#[derive(Clone, Debug)]
pub struct Plan {
    problem: Problem,
    device: Device,
    engine: Engine,
}

#[derive(Clone, Debug)]
enum Engine {
    Cpu(CpuPlan),
    #[cfg(feature = "cuda")]
    Cuda(CudaPlan),
}

/// The arguments of one run, checked against its problem.
pub(super) struct Run {
    pub input: Tensor,
    pub labels: Labels,
    /// One when absent.
    pub upstream: Option<Tensor>,
    pub loss: Option<Tensor>,
    pub gradient: Option<Tensor>,
    pub workspace: usize,
}

impl Plan {
    /// Checks the problem and chooses its kernels. The first plan that needs a kernel compiles it.
    ///
    /// A CPU plan uses at most as many threads as the current rayon pool has.
    pub fn new(problem: Problem, device: Device, preference: Preference) -> Result<Self> {
        problem.check()?;
        let engine = match device {
            Device::Cpu => Engine::Cpu(CpuPlan::new(&problem, &preference)?),
            #[cfg(feature = "cuda")]
            Device::Cuda(ordinal) => Engine::Cuda(CudaPlan::new(&problem, ordinal)?),
            #[cfg(not(feature = "cuda"))]
            Device::Cuda(_) => return Err(crate::Error::built_without_cuda()),
        };
        let plan = Self { problem, device, engine };
        preference.admit_workspace(plan.workspace_size())?;
        Ok(plan)
    }

    /// The problem that was planned.
    pub fn problem(&self) -> &Problem {
        &self.problem
    }

    /// Bytes of workspace that are enough for any run. Its contents and alignment do not matter.
    pub fn workspace_size(&self) -> usize {
        self.workspace_for(true)
    }

    /// Bytes of workspace that are enough for [`Plan::forward`].
    pub fn forward_workspace_size(&self) -> usize {
        self.workspace_for(false)
    }

    fn workspace_for(&self, gradient: bool) -> usize {
        match &self.engine {
            Engine::Cpu(plan) => plan.workspace_size(gradient),
            #[cfg(feature = "cuda")]
            Engine::Cuda(plan) => plan.workspace_size(gradient),
        }
    }

    /// Names the code that runs.
    pub fn sku(&self) -> Sku {
        let (architecture, variant) = match &self.engine {
            Engine::Cpu(plan) => plan.describe(),
            #[cfg(feature = "cuda")]
            Engine::Cuda(plan) => plan.describe(),
        };
        Sku { operation: Operation::Ctc, dtype: self.problem.dtype, architecture, backend: Backend::Native, variant }
    }

    /// What the arithmetic promises.
    pub fn precision_guarantee(&self) -> PrecisionGuarantee {
        PrecisionGuarantee {
            math: self.problem.dtype.math(),
            accumulator: DType::F64,
            deterministic: true,
            bit_stable: true,
        }
    }

    /// Computes the loss alone, and stores no lattice.
    pub fn forward(&self, batch: &Batch, loss: ViewMut, workspace: ViewMut, stream: &Stream) -> Result {
        self.run(batch, None, Some(loss), None, workspace, stream)
    }

    /// Computes the gradient alone, times `upstream`. It needs nothing from a forward run.
    pub fn backward(
        &self,
        batch: &Batch,
        upstream: View,
        gradient: ViewMut,
        workspace: ViewMut,
        stream: &Stream,
    ) -> Result {
        self.run(batch, Some(upstream), None, Some(gradient), workspace, stream)
    }

    /// Computes both for the price of [`Plan::backward`]. `upstream` is one if absent.
    pub fn fused(
        &self,
        batch: &Batch,
        upstream: Option<View>,
        loss: ViewMut,
        gradient: ViewMut,
        workspace: ViewMut,
        stream: &Stream,
    ) -> Result {
        self.run(batch, upstream, Some(loss), Some(gradient), workspace, stream)
    }

    fn run(
        &self,
        batch: &Batch,
        upstream: Option<View>,
        loss: Option<ViewMut>,
        gradient: Option<ViewMut>,
        workspace: ViewMut,
        stream: &Stream,
    ) -> Result {
        if stream.device() != self.device {
            return Err(stream.mismatch(self.device));
        }
        let problem = &self.problem;
        let (storage, math) = (&[problem.dtype], &[problem.dtype.math()]);
        let input_shape = &[problem.frames, problem.batch, problem.classes];
        let per_sample = &[problem.batch];
        let loss_shape: &[usize] = if problem.options.reduction == Reduction::None { per_sample } else { &[] };
        let targets_shape: &[usize] = match problem.targets {
            Targets::Padded { width } => &[problem.batch, width],
            Targets::Concatenated { total, .. } => &[total],
        };

        let input = batch.input.bind(Wanted::new("input", storage, input_shape), stream)?;
        let targets = batch.targets.bind(Wanted::integers("targets", targets_shape), stream)?;
        let input_lengths = batch.input_lengths.bind(Wanted::integers("input_lengths", per_sample), stream)?;
        let target_lengths = batch.target_lengths.bind(Wanted::integers("target_lengths", per_sample), stream)?;
        let upstream = upstream
            .map(|view| {
                let shape = if matches!(view.shape(), [] | [1]) { &[] } else { loss_shape };
                view.bind(Wanted::new("upstream", math, shape), stream)
            })
            .transpose()?;
        let loss = loss.map(|view| view.bind(Wanted::new("loss", math, loss_shape), stream)).transpose()?;
        let gradient =
            gradient.map(|view| view.bind(Wanted::new("gradient", storage, input_shape), stream)).transpose()?;
        let workspace = workspace.bind_workspace(self.workspace_for(gradient.is_some()), stream)?;

        let tensor = |bound: &Option<Bound>| bound.as_ref().map(|bound| bound.tensor);
        let run = Run {
            input: input.tensor,
            labels: Labels {
                targets: targets.tensor,
                input_lengths: input_lengths.tensor,
                target_lengths: target_lengths.tensor,
            },
            upstream: tensor(&upstream),
            loss: tensor(&loss),
            gradient: tensor(&gradient),
            workspace: workspace.tensor.address,
        };
        run.labels.check(problem)?;
        // SAFETY: `run` was bound to this problem and device, and its guards outlive the call.
        unsafe {
            match (&self.engine, &stream.0) {
                (Engine::Cpu(plan), Queue::Cpu) => plan.run(problem, &run),
                #[cfg(feature = "cuda")]
                (Engine::Cuda(plan), Queue::Cuda(queue)) => plan.run(problem, &run, queue)?,
                #[cfg(feature = "cuda")]
                _ => unreachable!("the devices were compared above"),
            }
        }
        Ok(())
    }
}
