//! The CUDA back end: takes the first route that cuBLASLt has algorithms for, and runs its steps.

mod choice;
mod gemm;
mod kernels;
mod parameters;
mod route;

use super::product::{Operand, Product, Role, Values};
use crate::cuda::cublaslt::{WORKSPACE_ALIGNMENT, cublaslt};
use crate::cuda::kernel::memory::Strided;
use crate::cuda::kernel::patch::{ITEMS, Patches};
use crate::cuda::{Function, Gpu, Launch, Queue};
use crate::{DType, Error, Precision, Preference, Result};
use gemm::Gemm;
use kernels::{Addend, CopyJob, CopyKernel, FinishJob, FinishKernel};
use parameters::Parameters;
use route::{Route, Step, Transfer, transposed};

/// What aligning our part of the workspace, and then the library's, can cost.
const SLACK: usize = 2 * WORKSPACE_ALIGNMENT;

/// A [`Step`] that is ready to run.
#[derive(Clone, Debug)]
enum Ready {
    ClearAmax(Operand),
    Copy(Transfer, Function<CopyKernel>, (Patches, Launch)),
    /// With its place among the plan's calls.
    Multiply(Product, usize),
    Finish(Product, Option<Operand>, Function<FinishKernel>, (Patches, Launch)),
}

#[derive(Clone, Debug)]
pub struct CudaPlan {
    steps: Vec<Ready>,
    /// One for each distinct shape of call. The first does the most work.
    gemms: Vec<Gemm>,
    fuses: bool,
    staged_bytes: usize,
}

impl CudaPlan {
    pub fn new(product: &Product, gpu: &'static Gpu, preference: Preference) -> Result<Self> {
        choice::check_support(product, gpu)?;
        let mut refusal = String::new();
        for route in choice::routes(product, preference)? {
            match Self::along(&route, gpu, preference) {
                Err(Error::Unsupported(reason)) => refusal = reason,
                planned => return planned,
            }
        }
        let ((major, minor), dtype) = (cublaslt()?.info.version, product.a.elements.dtype());
        let blocks = match product.has_blocks() {
            true if (major, minor) < (12, 9) => " with blocks of scales, which need 12.9 or later,",
            true => " with blocks of scales",
            false => "",
        };
        Err(Error::Unsupported(format!(
            "cuBLASLt {major}.{minor} cannot do this product of {dtype}{blocks} on sm_{}: {refusal}",
            gpu.architecture
        )))
    }

    fn along(route: &Route, gpu: &'static Gpu, preference: Preference) -> Result<Self> {
        let &Route { fuses, staged_bytes, .. } = route;
        let (room, mut gemms) = (preference.workspace_room().saturating_sub(staged_bytes + SLACK), Vec::<Gemm>::new());
        let prepare = |step: &Step| match *step {
            Step::ClearAmax(amax) => Ok(Ready::ClearAmax(amax)),
            Step::Copy(mut copy) => {
                // Writes go along the destination's dense dimension.
                if copy.to.storage.strides[1] == 1 {
                    let (size, padded) = (transposed(copy.size), transposed(copy.padded));
                    copy = Transfer { from: copy.from.transposed(), size, to: copy.to.transposed(), padded };
                }
                let kernel = copy_kernel(&copy);
                Ok(Ready::Copy(copy, gpu.load([kernel])?[0], kernel.patches(copy.padded, copy.to.dtype().size())?))
            }
            Step::Multiply(call) => {
                let parameters = Parameters::of(&call, preference.precision).expect("a route's calls can be described");
                let index = gemms.iter().position(|gemm| gemm.parameters == parameters).unwrap_or(gemms.len());
                if index == gemms.len() {
                    gemms.push(Gemm::new(parameters, gpu, room)?);
                }
                Ok(Ready::Multiply(call, index))
            }
            Step::Finish(part, sums) => {
                let [function] = gpu.load([FinishKernel { dtype: part.d.dtype() }])?;
                Ok(Ready::Finish(part, sums, function, Patches::new(part.shape, ITEMS, false)?))
            }
        };
        let steps = route.steps.iter().map(prepare).collect::<Result<_>>()?;
        Ok(Self { steps, gemms, fuses, staged_bytes })
    }

    fn alternatives(&self) -> Result<Vec<Gemm>> {
        self.gemms.first().map_or(Ok(Vec::new()), Gemm::alternatives)
    }

    pub fn algorithms(&self) -> Result<Vec<String>> {
        Ok(self.alternatives()?.iter().map(Gemm::name).collect())
    }

    pub fn with_algorithm(&self, name: &str) -> Result<Option<Self>> {
        Ok(self.alternatives()?.into_iter().find(|gemm| gemm.name() == name).map(|gemm| {
            let mut plan = self.clone();
            plan.gemms[0] = gemm;
            plan
        }))
    }

    pub fn workspace_size(&self) -> usize {
        match self.staged_bytes + self.gemms.iter().map(Gemm::workspace_size).max().unwrap_or(0) {
            0 => 0,
            bytes => bytes + SLACK,
        }
    }

    pub fn variant(&self) -> String {
        let count = |kind: fn(&Ready) -> bool| self.steps.iter().filter(|step| kind(step)).count();
        let (calls, copies) =
            (count(|it| matches!(it, Ready::Multiply(..))), count(|it| matches!(it, Ready::Copy(..))));
        let epilogue = if self.fuses { "fused" } else { "finished" };
        let precision = if self.precision() == Precision::Reduced { ".reduced" } else { "" };
        let named = |gemm: &Gemm| format!(".n{}-{}", gemm.parameters.matrices[3].size[0], gemm.name());
        format!(
            "calls-{calls}.copies-{copies}.{epilogue}{precision}{}",
            self.gemms.iter().rev().map(named).collect::<String>()
        )
    }

    pub fn precision(&self) -> Precision {
        self.gemms.first().map_or(Precision::Full, |gemm| gemm.parameters.precision())
    }

    /// # Safety
    ///
    /// The addresses must be those of tensors that were bound to this plan's problem and the queue,
    /// whose context must be current.
    pub unsafe fn run(&self, mut values: Values, queue: &Queue) -> Result {
        let workspace = &mut values.addresses[Role::Workspace as usize];
        *workspace = workspace.next_multiple_of(WORKSPACE_ALIGNMENT);
        let library_workspace = *workspace + self.staged_bytes.next_multiple_of(WORKSPACE_ALIGNMENT);
        let for_library = if self.fuses { values } else { Values { alpha: 1.0, beta: 0.0, ..values } };
        for step in &self.steps {
            // SAFETY: the route keeps each step within the bound tensors and the workspace.
            unsafe {
                match step {
                    Ready::ClearAmax(amax) => queue.clear(amax.address(&values), size_of::<f32>()),
                    Ready::Copy(copy, function, (patches, launch)) => {
                        let [from, to] = [copy.from, copy.to].map(|operand| operand.tensor(&values).into());
                        let [rows, columns, padded_columns] =
                            [copy.size[1], copy.size[2], copy.padded[2]].map(|size| size as u64);
                        queue.launch(
                            *function,
                            *launch,
                            &CopyJob { patches: *patches, rows, columns, padded_columns, from, to },
                        )
                    }
                    Ready::Multiply(call, index) => {
                        self.gemms[*index].run(call, &for_library, library_workspace, queue)
                    }
                    Ready::Finish(part, sums, function, (patches, launch)) => {
                        queue.launch(*function, *launch, &finish_job(part, *sums, *patches, &values))
                    }
                }
            }?;
        }
        Ok(())
    }
}

fn copy_kernel(copy: &Transfer) -> CopyKernel {
    /// Bytes in a row that make its two ends a small part of it.
    const LONG_ROW: usize = 512;
    let element_bytes = copy.to.dtype().size();
    match [copy.from, copy.to].map(|operand| operand.storage.strides) {
        [[_, _, 1], [_, _, 1]] if copy.size[2] * element_bytes >= LONG_ROW => CopyKernel::Vectors,
        [[_, 1, _], _] if element_bytes == 1 && copy.to.role == Role::Workspace => CopyKernel::Transpose,
        _ => CopyKernel::Elements(element_bytes),
    }
}

fn finish_job(part: &Product, sums: Option<Operand>, patches: Patches, values: &Values) -> FinishJob {
    let strided = |operand: Option<Operand>| Strided::from(operand.map(|operand| operand.tensor(values)));
    let addend = |operand: Option<Operand>, weight: f64| Addend {
        tensor: strided(operand.filter(|_| weight != 0.0)),
        is_bf16: operand.is_some_and(|operand| operand.dtype() == DType::Bf16).into(),
        weight: weight.to_bits(),
    };
    let [a_scale, w_scale] = part.outer_scales().map(strided);
    FinishJob {
        patches,
        sums: strided(sums),
        a_scale,
        w_scale,
        alpha: values.alpha.to_bits(),
        c: addend(part.c, values.beta),
        bias: addend(part.bias, 1.0),
        activation: part.activation as u64,
        d: strided(Some(part.d)),
        d_scale: strided(part.d_scale).address,
        amax: strided(part.amax).address,
    }
}
