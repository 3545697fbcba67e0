//! What the plans of all operations take and tell.

use crate::cpu::InstructionSet;
use crate::{DType, Error, Result};
use std::fmt;

/// How per-sample losses are combined.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Reduction {
    /// One loss for each sample.
    None,
    /// Their sum.
    Sum,
    /// Their mean, with the divisor that PyTorch uses for the operation. For an empty batch it is zero,
    /// but NaN for cross-entropy.
    #[default]
    Mean,
}

/// How much accuracy a plan may trade for speed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Precision {
    /// None that the hardware can avoid: f32 means f32.
    #[default]
    Full,
    /// A product on a GPU may cut f32 factors to TF32, and accumulate FP8 ones in fewer bits. CTC may
    /// use cuDNN, which can underflow.
    Reduced,
}

/// What the caller asks of a plan.
///
/// ```
/// use losshead::matmul::{Plan, Problem};
/// use losshead::{DType, Device, Preference};
///
/// let frugal = Preference::default().with_workspace_limit(1 << 20);
/// let plan = Plan::new(Problem::linear(DType::Bf16, 64, 4096, 256), Device::Cpu, frugal)?;
/// assert!(plan.workspace_size() <= 1 << 20 && plan.precision_guarantee().deterministic);
/// assert!(plan.sku().to_string().starts_with("matmul/bf16/"));
/// # Ok::<(), losshead::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Preference {
    /// The most workspace, in bytes, that the plan may ask for.
    pub workspace_limit: Option<usize>,
    /// The instructions that our CPU kernels must use, in place of the fastest. The GEMM crate picks its own.
    pub instruction_set: Option<InstructionSet>,
    /// What the arithmetic may give up.
    pub precision: Precision,
    /// Whether a plan must give the same bits on every run. True at first.
    pub deterministic: bool,
    /// The back end that the plan must use.
    pub backend: Option<Backend>,
    /// Whether a GPU plan takes the autotuner's stored winner, in place of the fixed rule's choice.
    pub tuned: bool,
}

impl Default for Preference {
    fn default() -> Self {
        Self {
            workspace_limit: None,
            instruction_set: None,
            precision: Precision::Full,
            deterministic: true,
            backend: None,
            tuned: false,
        }
    }
}

impl Preference {
    /// Caps the workspace. A plan that cannot keep to the cap is refused.
    pub fn with_workspace_limit(mut self, bytes: usize) -> Self {
        self.workspace_limit = Some(bytes);
        self
    }

    /// Pins the CPU's instructions. Planning fails on a processor that lacks them.
    pub fn with_instruction_set(mut self, instruction_set: InstructionSet) -> Self {
        self.instruction_set = Some(instruction_set);
        self
    }

    /// Sets what the arithmetic may give up.
    pub fn with_precision(mut self, precision: Precision) -> Self {
        self.precision = precision;
        self
    }

    /// With `false`, a plan's bits may change from run to run.
    pub fn with_determinism(mut self, deterministic: bool) -> Self {
        self.deterministic = deterministic;
        self
    }

    /// Pins the back end. Planning fails if it cannot do the problem.
    pub fn with_backend(mut self, backend: Backend) -> Self {
        self.backend = Some(backend);
        self
    }

    /// With `true`, a plan takes the autotuner's stored winner. Its bits then depend on what is stored.
    pub fn with_tuning(mut self, tuned: bool) -> Self {
        self.tuned = tuned;
        self
    }

    pub(crate) fn admit_backend(&self, operation: Operation, backend: Backend) -> Result {
        match self.backend {
            Some(pinned) if pinned != backend => {
                Err(Error::invalid("backend", pinned, format_args!("{backend} for this plan of {operation}")))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn workspace_room(&self) -> usize {
        self.workspace_limit.unwrap_or(usize::MAX)
    }

    pub(crate) fn admit_workspace(&self, bytes: usize) -> Result {
        match self.workspace_limit {
            Some(limit) if limit < bytes => Err(Error::invalid(
                "workspace_limit",
                format_args!("{limit} bytes"),
                format_args!("at least {bytes} for this problem"),
            )),
            _ => Ok(()),
        }
    }
}

/// An operation that the library offers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, bytemuck::Contiguous)]
#[non_exhaustive]
#[repr(u32)]
pub enum Operation {
    /// [`crate::ctc`].
    Ctc = 1,
    /// [`crate::multilabel_margin`].
    MultilabelMargin,
    /// [`crate::matmul`].
    Matmul,
    /// [`crate::quantize`].
    Quantize,
    /// [`crate::cross_entropy`].
    CrossEntropy,
    /// CTC in a [`crate::head`].
    LinearCtc,
    /// Cross-entropy in a [`crate::head`].
    LinearCrossEntropy,
    /// [`crate::align`].
    Align,
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            Self::Ctc => "ctc",
            Self::MultilabelMargin => "multilabel_margin",
            Self::Matmul => "matmul",
            Self::Quantize => "quantize",
            Self::CrossEntropy => "cross_entropy",
            Self::LinearCtc => "linear_ctc",
            Self::LinearCrossEntropy => "linear_cross_entropy",
            Self::Align => "align",
        })
    }
}

/// Whose code does the work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// This library's own kernels.
    Native,
    /// NVIDIA's cuBLASLt.
    CublasLt,
    /// NVIDIA's cuDNN.
    Cudnn,
    /// The `gemm` crate.
    Gemm,
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// Names the code that a plan runs.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Sku {
    /// The operation.
    pub operation: Operation,
    /// The type of the input.
    pub dtype: DType,
    /// The GPU architecture or CPU instruction set, such as `sm_90` or `avx2`.
    pub architecture: String,
    /// Whose code it is.
    pub backend: Backend,
    /// The launch variant.
    pub variant: String,
}

impl fmt::Display for Sku {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { operation, dtype, architecture, backend, variant } = self;
        write!(f, "{operation}/{dtype}/{architecture}/{backend}/{variant}")
    }
}

/// What a plan promises about its arithmetic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct PrecisionGuarantee {
    /// The narrowest type that arithmetic is done in.
    pub math: DType,
    /// The type in which a batch's losses, or a product's terms, are summed. A GPU's tensor cores add
    /// short runs of FP8 terms in about 14 bits before they reach it.
    pub accumulator: DType,
    /// Reduced if this plan falls short of those two types, as its [`Preference`] let it.
    pub precision: Precision,
    /// One plan gives the same bits on every run.
    pub deterministic: bool,
    /// So does every plan for this problem with this [`Sku`], in any process and with any number
    /// of CPU threads, given views of the same strides, alignment and device. Another's back end also
    /// needs the same model of processor and version of its library.
    pub bit_stable: bool,
}

impl PrecisionGuarantee {
    pub(crate) fn repeatable(math: DType, accumulator: DType) -> Self {
        Self { math, accumulator, precision: Precision::Full, deterministic: true, bit_stable: true }
    }
}

/// Refuses a size above its stated limit.
pub(crate) fn check_limit(argument: &'static str, size: usize, limit: usize) -> Result {
    if size > limit {
        return Err(Error::invalid(argument, size, format_args!("at most {limit}")));
    }
    Ok(())
}
