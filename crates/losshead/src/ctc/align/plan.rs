//! An alignment's problem made ready for one device.

use super::Problem;
use super::cpu::CpuPlan;
#[cfg(feature = "cuda")]
use super::cuda::CudaPlan;
use crate::ctc::Batch;
use crate::ctc::labels::Labels;
use crate::device::Queue;
use crate::target::Target;
use crate::tensor::{Tensor, Wanted};
use crate::{Backend, DType, Device, Operation, PrecisionGuarantee, Preference, Result, Sku, Stream, ViewMut};

/// A [`Problem`] made ready for one device. It is immutable, and any number of threads and
/// streams may run it at once, each with its own workspace.
#[derive(Clone, Debug)]
pub struct Plan {
    problem: Problem,
    target: Target,
    engine: Engine,
}

#[derive(Clone, Debug)]
enum Engine {
    Cpu(CpuPlan),
    #[cfg(feature = "cuda")]
    Cuda(CudaPlan),
}

/// The arguments of one run, checked against its problem.
pub struct Run {
    pub input: Tensor,
    pub labels: Labels,
    pub path: Tensor,
    pub scores: Tensor,
    pub workspace: usize,
}

impl Plan {
    /// Checks the problem. The first plan that needs a kernel compiles it.
    pub fn new(problem: Problem, device: Device, preference: Preference) -> Result<Self> {
        problem.check()?;
        preference.admit_backend(Operation::Align, Backend::Native)?;
        let (target, limit) = (Target::new(device, preference)?, preference.workspace_room());
        let engine = match target {
            Target::Cpu(_, level) => Engine::Cpu(CpuPlan::new(&problem, level, limit)?),
            #[cfg(feature = "cuda")]
            Target::Cuda(gpu) => Engine::Cuda(CudaPlan::new(&problem, gpu, limit)?),
        };
        let plan = Self { problem, target, engine };
        preference.admit_workspace(plan.workspace_size())?;
        Ok(plan)
    }

    /// The problem that was planned.
    pub fn problem(&self) -> &Problem {
        &self.problem
    }

    /// Where it runs.
    pub fn device(&self) -> Device {
        self.target.device()
    }

    /// Bytes of workspace that a run needs. Its contents and alignment do not matter.
    pub fn workspace_size(&self) -> usize {
        match &self.engine {
            Engine::Cpu(engine) => engine.workspace_size(),
            #[cfg(feature = "cuda")]
            Engine::Cuda(engine) => engine.layout.size,
        }
    }

    /// Names the code that runs, and the frames between its checkpoints.
    pub fn sku(&self) -> Sku {
        let segment = match &self.engine {
            Engine::Cpu(_) => self.problem.segment(),
            #[cfg(feature = "cuda")]
            Engine::Cuda(engine) => engine.segment_frames(),
        };
        self.target.sku(Operation::Align, self.problem.dtype, Backend::Native, format!("checkpoints-{segment}"))
    }

    /// What the arithmetic promises. The path is also the same on every device.
    pub fn precision_guarantee(&self) -> PrecisionGuarantee {
        PrecisionGuarantee::repeatable(self.problem.dtype.math(), DType::F64)
    }

    /// Fills `path` and `scores`. A sample whose labels or lengths a GPU finds bad gets a blank path and NaN scores.
    pub fn run(&self, batch: &Batch, path: ViewMut, scores: ViewMut, workspace: ViewMut, stream: &Stream) -> Result {
        self.target.admit(stream)?;
        let problem @ &Problem { dtype, frames, batch: samples, classes, options, .. } = &self.problem;
        let input = batch.input.bind(Wanted::new("input", &[dtype], &[frames, samples, classes]), stream)?;
        let path = path.bind(Wanted::new("path", DType::INTEGERS, &[samples, frames]), stream)?;
        let scores = scores.bind(Wanted::new("scores", &[dtype.math()], &[samples, frames]), stream)?;
        let workspace = workspace.bind_workspace(self.workspace_size(), stream)?;
        let lattice = problem.lattice();
        lattice.with_bound_labels(batch, stream, |labels| {
            labels.check(&lattice, Operation::Align, options.wildcard.map(i64::from))?;
            if !options.skip_too_long {
                labels.check_fit(&lattice, Operation::Align)?;
            }
            let run = Run {
                input: input.tensor,
                labels,
                path: path.tensor,
                scores: scores.tensor,
                workspace: workspace.tensor.address,
            };
            // SAFETY: `run` was bound to this problem and device, and its guards outlive the call.
            unsafe {
                match (&self.engine, &stream.0) {
                    (Engine::Cpu(engine), Queue::Cpu) => engine.run(problem, &run),
                    #[cfg(feature = "cuda")]
                    (Engine::Cuda(engine), Queue::Cuda(queue)) => {
                        queue.gpu.enter(|| engine.run(problem, &run, queue))?
                    }
                    #[cfg(feature = "cuda")]
                    _ => unreachable!("the plan is for the stream's device"),
                }
            }
            Ok(())
        })
    }
}
