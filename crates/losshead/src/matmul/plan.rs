//! A problem made ready for one device.

use super::cpu::CpuPlan;
#[cfg(feature = "cuda")]
use super::cuda::CudaPlan;
use super::operands::{Call, Operands};
use super::problem::Problem;
use super::product::{Product, Role, Values};
use crate::device::Queue;
use crate::target::Target;
use crate::{Backend, Device, Error, Operation, PrecisionGuarantee, Preference, Result, Sku, Stream, ViewMut};

/// A [`Problem`] made ready for one device. It is immutable, and any number of threads and
/// streams may run it at once, each with its own workspace.
///
/// ```
/// use losshead::matmul::{Operands, Plan, Problem};
/// use losshead::{DType, Device, Preference, Stream, View, ViewMut};
///
/// let plan = Plan::new(Problem::linear(DType::F32, 1, 2, 2), Device::Cpu, Preference::default())?;
/// let (mut workspace, mut output) = (vec![0u8; plan.workspace_size()], [0.0f32; 2]);
/// let weight = View::from(&[1.0f32, 2.0, 3.0, 4.0]).shaped([2, 2]);
/// let mut layer = Operands::new(View::from(&[1.0f32, 10.0]), weight.transposed(), ViewMut::from(&mut output));
/// plan.run(&mut layer, ViewMut::from(&mut workspace), &Stream::cpu())?;
/// assert_eq!(output, [21.0, 43.0]);
/// # Ok::<(), losshead::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Plan {
    problem: Problem,
    target: Target,
    engine: Engine,
}

#[derive(Clone, Debug)]
enum Engine {
    Cpu(Box<CpuPlan>),
    #[cfg(feature = "cuda")]
    Cuda(CudaPlan),
}

impl Plan {
    /// Checks the problem, and on a GPU makes cuBLASLt's descriptors and takes its first choice of
    /// algorithm, or the autotuner's.
    pub fn new(problem: Problem, device: Device, preference: Preference) -> Result<Self> {
        #[cfg(feature = "cuda")]
        if preference.tuned {
            return crate::tune::stored_plan(problem, device, preference);
        }
        Self::by_rule(problem, device, preference)
    }

    pub(super) fn by_rule(problem: Problem, device: Device, preference: Preference) -> Result<Self> {
        let plan = Self::nearest(problem, device, preference)?;
        preference.admit_workspace(plan.workspace_size())?;
        Ok(plan)
    }

    /// The plan within the workspace limit, or else the smallest.
    pub(super) fn nearest(problem: Problem, device: Device, preference: Preference) -> Result<Self> {
        preference
            .admit_backend(Operation::Matmul, if device == Device::Cpu { Backend::Gemm } else { Backend::CublasLt })?;
        let (problem, target) = (problem.checked()?, Target::new(device, preference)?);
        let product = Product::of(&problem);
        let engine = match target {
            Target::Cpu(_, level) => Engine::Cpu(Box::new(CpuPlan::new(product, level, preference.workspace_room())?)),
            #[cfg(feature = "cuda")]
            Target::Cuda(gpu) => Engine::Cuda(CudaPlan::new(&product, gpu, preference)?),
        };
        Ok(Self { problem, target, engine })
    }

    /// The names of cuBLASLt's algorithms for this plan, its favourite first. They hold for one
    /// version of that library. There are none on the CPU, or with nothing to multiply.
    pub fn algorithms(&self) -> Result<Vec<String>> {
        match &self.engine {
            Engine::Cpu(_) => Ok(Vec::new()),
            #[cfg(feature = "cuda")]
            Engine::Cuda(engine) => engine.algorithms(),
        }
    }

    /// This plan with one of its [`Self::algorithms`]. Its workspace size may differ.
    pub fn with_algorithm(&self, name: &str) -> Result<Self> {
        let engine = match &self.engine {
            Engine::Cpu(_) => None,
            #[cfg(feature = "cuda")]
            Engine::Cuda(engine) => engine.with_algorithm(name)?.map(Engine::Cuda),
        };
        let unknown = || Error::invalid("algorithm", format_args!("{name:?}"), "one that `algorithms` lists");
        Ok(Self { engine: engine.ok_or_else(unknown)?, ..*self })
    }

    /// The problem that was planned.
    pub fn problem(&self) -> &Problem {
        &self.problem
    }

    /// Where it runs.
    pub fn device(&self) -> Device {
        self.target.device()
    }

    /// Bytes of workspace that a run needs, often none. Its contents and alignment do not matter.
    pub fn workspace_size(&self) -> usize {
        match &self.engine {
            Engine::Cpu(engine) => engine.workspace_size(),
            #[cfg(feature = "cuda")]
            Engine::Cuda(engine) => engine.workspace_size(),
        }
    }

    /// Names the code that runs. On a GPU the variant counts the steps, and names each call's algorithm, the main one last.
    pub fn sku(&self) -> Sku {
        let (backend, variant) = match &self.engine {
            Engine::Cpu(engine) => (Backend::Gemm, engine.variant()),
            #[cfg(feature = "cuda")]
            Engine::Cuda(engine) => (Backend::CublasLt, engine.variant()),
        };
        self.target.sku(Operation::Matmul, self.problem.a.dtype, backend, variant)
    }

    /// What the arithmetic promises.
    pub fn precision_guarantee(&self) -> PrecisionGuarantee {
        let math = self.problem.a.dtype.math();
        let full = PrecisionGuarantee::repeatable(math, math);
        match &self.engine {
            Engine::Cpu(_) => full,
            #[cfg(feature = "cuda")]
            Engine::Cuda(engine) => PrecisionGuarantee { precision: engine.precision(), ..full },
        }
    }

    /// Computes D. Only addresses, `alpha` and `beta` may differ from one run to the next.
    pub fn run(&self, operands: &mut Operands, workspace: ViewMut, stream: &Stream) -> Result {
        self.target.admit(stream)?;
        self.run_bound(&operands.bind(stream)?, workspace, stream)
    }

    pub(super) fn run_bound(&self, call: &Call, workspace: ViewMut, stream: &Stream) -> Result {
        self.problem.admit(&call.problem)?;
        // SAFETY: the tensors were bound to this problem and device, and their guards outlive the call.
        unsafe { self.run_at(call.values, workspace, stream) }
    }

    /// # Safety
    ///
    /// The addresses must be those of tensors that fit the problem, on the plan's and the stream's device.
    pub(super) unsafe fn run_at(&self, mut values: Values, workspace: ViewMut, stream: &Stream) -> Result {
        let workspace = workspace.bind_workspace(self.workspace_size(), stream)?;
        values.addresses[Role::Workspace as usize] = workspace.tensor.address;
        // SAFETY: the caller's duty is the same.
        unsafe {
            match (&self.engine, &stream.0) {
                (Engine::Cpu(engine), Queue::Cpu) => engine.run(&values),
                #[cfg(feature = "cuda")]
                (Engine::Cuda(engine), Queue::Cuda(queue)) => queue.gpu.enter(|| engine.run(values, queue))?,
                #[cfg(feature = "cuda")]
                _ => unreachable!("the plan is for the stream's device"),
            }
        }
        Ok(())
    }
}
