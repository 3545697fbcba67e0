//! From f16, bf16 or f32 to FP8, with the scales that [`crate::matmul`] takes.
//!
//! A scale is the greatest magnitude of its tensor or row, divided by the format's greatest number,
//! and at least 2^-126. An element is its value times the reciprocal of that, rounded to nearest.
//! A NaN or an infinity becomes the scale. Both devices give the same bits.
//! Row scales are those of the view's rows, so a product's B is quantised as `[n, k]`.
//!
//! ```
//! use losshead::matmul::Scaling;
//! use losshead::quantize::quantize;
//! use losshead::{F8E4M3, Stream, View, ViewMut};
//!
//! let (mut elements, mut scales) = ([F8E4M3::ZERO; 4], [0.0f32; 2]);
//! let input = View::from(&[896.0f32, 2.0, -1.0, 7.0]).shaped([2, 2]);
//! let output = ViewMut::from(&mut elements).shaped([2, 2]);
//! quantize(input, Scaling::Row, output, ViewMut::from(&mut scales), &Stream::cpu())?;
//! assert_eq!(scales, [2.0, 1.0 / 64.0]);
//! assert_eq!(elements.map(f32::from), [448.0, 1.0, -64.0, 448.0]);
//! # Ok::<(), losshead::Error>(())
//! ```

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
#[cfg(feature = "cuda")]
mod kernel;

use crate::device::Queue;
use crate::matmul::{MAX_SIZE, Scaling};
use crate::plan::check_limit;
use crate::target::Target;
use crate::tensor::{Layout, Tensor, Wanted};
use crate::{
    Backend, DType, Device, Error, Operation, PrecisionGuarantee, Preference, Result, Sku, Stream, View, ViewMut,
};

/// The most elements in a tensor. It may have [`MAX_SIZE`] rows.
pub const MAX_ELEMENTS: usize = 1 << 40;

/// All that planning needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Problem {
    /// F16, bf16 or f32.
    pub input: DType,
    /// E4M3 or E5M2.
    pub output: DType,
    /// `[batch, rows, columns]`. Views may lack leading dimensions of size 1.
    pub shape: [usize; 3],
    /// [`Scaling::Tensor`] for one scale, or [`Scaling::Row`] for `[batch, rows]` of them.
    pub scaling: Scaling,
}

/// A [`Problem`] made ready for one device. Any number of threads and streams may run it at once.
#[derive(Clone, Debug)]
pub struct Plan {
    problem: Problem,
    target: Target,
    #[cfg(feature = "cuda")]
    cuda: Option<cuda::CudaPlan>,
}

/// The tensors of one run. With one scale, that has zero strides.
#[derive(Clone, Copy)]
struct Run {
    shape: [usize; 3],
    input: Tensor,
    output: Tensor,
    scales: Tensor,
    /// Whether rows share their scale.
    is_shared: bool,
}

impl Run {
    /// The greatest finite element.
    fn limit(&self) -> f32 {
        if self.output.dtype == DType::F8E4M3 { 448.0 } else { 57344.0 }
    }
}

/// Fills `output` and `scales`, with a plan and a workspace of its own.
pub fn quantize(input: View, scaling: Scaling, output: ViewMut, scales: ViewMut, stream: &Stream) -> Result {
    let mut shape = [1; 3];
    shape[3 - input.shape().len()..].copy_from_slice(input.shape());
    let problem = Problem { input: input.dtype(), output: output.dtype(), shape, scaling };
    let plan = Plan::new(problem, stream.device(), Preference::default())?;
    stream.with_workspace(plan.workspace_size(), |workspace| plan.run(input, output, scales, workspace, stream))
}

impl Plan {
    /// Checks the problem. The first plan that needs a kernel compiles it.
    pub fn new(problem: Problem, device: Device, preference: Preference) -> Result<Self> {
        problem.input.check("input", &[DType::F16, DType::Bf16, DType::F32])?;
        problem.output.check("output", DType::FP8)?;
        let [batch, rows, columns] = problem.shape.map(|size| size.max(1));
        check_limit("batch x rows", batch.saturating_mul(rows), MAX_SIZE)?;
        check_limit("elements", columns.saturating_mul(batch * rows), MAX_ELEMENTS)?;
        if !matches!(problem.scaling, Scaling::Tensor | Scaling::Row) {
            let expected = "Tensor or Row: for blocks of 128, shape the views as [rows, k / 128, 128]";
            return Err(Error::invalid("scaling", format_args!("{:?}", problem.scaling), expected));
        }
        preference.admit_backend(Operation::Quantize, Backend::Native)?;
        let target = Target::new(device, preference)?;
        let plan = Self {
            problem,
            target,
            #[cfg(feature = "cuda")]
            cuda: if let Target::Cuda(gpu) = target { Some(cuda::CudaPlan::new(&problem, gpu)?) } else { None },
        };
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
        #[cfg(feature = "cuda")]
        if let Some(engine) = &self.cuda {
            return engine.workspace_size;
        }
        0
    }

    /// Names the code that runs.
    pub fn sku(&self) -> Sku {
        let Problem { input, output, scaling, .. } = self.problem;
        self.target.sku(Operation::Quantize, input, Backend::Native, format!("{output}.{scaling:?}").to_lowercase())
    }

    /// What the arithmetic promises.
    pub fn precision_guarantee(&self) -> PrecisionGuarantee {
        PrecisionGuarantee::repeatable(DType::F32, DType::F32)
    }

    /// Fills `output`, which has the input's shape, and the f32 `scales`.
    pub fn run(&self, input: View, output: ViewMut, scales: ViewMut, workspace: ViewMut, stream: &Stream) -> Result {
        self.target.admit(stream)?;
        let (Problem { shape, .. }, is_shared) = (self.problem, self.problem.scaling == Scaling::Tensor);
        let input = input.bind(Wanted::new("input", &[self.problem.input], &shape), stream)?;
        let output = output.bind(Wanted::new("output", &[self.problem.output], &shape), stream)?;
        let scales =
            scales.bind(Wanted::new("scales", &[DType::F32], if is_shared { &[] } else { &shape[..2] }), stream)?;
        let _workspace = workspace.bind_workspace(self.workspace_size(), stream)?;

        let mut run = Run { shape, input: input.tensor, output: output.tensor, scales: scales.tensor, is_shared };
        // With one scale, tensors that are dense in the same order are one long row.
        let (elements, strides) = (shape.iter().product(), run.output.strides);
        if is_shared && run.input.strides == strides && Layout::strided(shape, strides).span() == elements {
            (run.input.strides, run.output.strides) = ([0, 0, 1], [0, 0, 1]);
            (run.shape, run.is_shared) = ([1, 1, elements], false);
        }
        // SAFETY: the tensors were bound to this problem and device, and their guards outlive the call.
        unsafe {
            match (self.target, &stream.0) {
                (Target::Cpu(_, level), Queue::Cpu) => cpu::run(&run, level),
                #[cfg(feature = "cuda")]
                (_, Queue::Cuda(queue)) if let Some(engine) = &self.cuda => {
                    queue.gpu.enter(|| engine.run(&run, _workspace.tensor.address, queue))?
                }
                #[cfg(feature = "cuda")]
                _ => unreachable!("the plan is for the stream's device"),
            }
        }
        Ok(())
    }
}
