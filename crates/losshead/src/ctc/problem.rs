//! What a CTC call computes.

use super::Batch;
use super::labels::Labels;
use crate::head::{Projected, Samples};
use crate::loss::Definition;
use crate::moves::Keep;
use crate::plan::check_limit;
use crate::tensor::Wanted;
use crate::{DType, Error, Loss, Operation, Reduction, Result, Stream, View};

/// The most frames in a problem.
pub const MAX_FRAMES: usize = 1 << 24;
/// The most samples in a batch.
pub const MAX_BATCH: usize = 1 << 24;
/// The most classes, the most labels in a batch, and the most frames times samples.
pub const MAX_COUNT: usize = 1 << 30;

/// The greatest loss for which f32 arithmetic gives a gradient. Beyond it a target counts as
/// masked: its loss is approximate and its gradient zero. For scores, the loss meant is the one
/// with each frame's greatest score taken as 0. In f64 the limit is 5e15.
pub const MAX_F32_LOSS: f64 = 1e7;

/// What the input holds, which also decides what the gradient is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum InputKind {
    /// Log-softmax is applied first. The gradient is `softmax(x) - posterior`.
    #[default]
    Logits,
    /// Normalised log-probabilities. The gradient is PyTorch's, `exp(x) - posterior`: a
    /// log-softmax passes it back unchanged, without the cancellation that `-posterior` suffers.
    LogProbs,
    /// Log-scores that need not be normalised. The gradient is the true one, `-posterior`.
    Scores,
}

/// The choices that are not sizes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Options {
    /// What the input holds.
    pub input_kind: InputKind,
    /// The blank's class.
    pub blank: usize,
    /// [`Reduction::Mean`] divides each loss by its target length (at least 1), then by the batch size.
    pub reduction: Reduction,
    /// Makes a sample that has no path cost 0 instead of infinity.
    pub zero_infinity: bool,
}

/// How the targets are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Targets {
    /// `[batch, width]`. Entries past a target's length are ignored.
    Padded {
        /// Entries in each row.
        width: usize,
    },
    /// `[total]`: one target after another.
    Concatenated {
        /// The sum of the target lengths.
        total: usize,
        /// A bound on any one length. `total` will do; a tighter one saves time and workspace.
        longest: usize,
    },
}

impl Targets {
    /// The greatest target length allowed.
    pub(super) fn longest(self) -> usize {
        match self {
            Self::Padded { width } => width,
            Self::Concatenated { total, longest } => total.min(longest),
        }
    }
}

/// Sizes and options: all that planning needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Problem {
    /// The type of the input and its gradient.
    pub dtype: DType,
    /// Frames in the input, padding included.
    pub frames: usize,
    /// Samples.
    pub batch: usize,
    /// Classes, the blank included.
    pub classes: usize,
    /// How the targets are stored.
    pub targets: Targets,
    /// Everything else.
    pub options: Options,
}

impl Problem {
    /// The problem that fits these tensors.
    pub fn of(batch: &Batch, options: Options) -> Result<Self> {
        let wrong_rank = |name, shape, expected| Error::invalid(name, format_args!("shape {shape:?}"), expected);
        let &[frames, samples, classes] = batch.input.shape() else {
            return Err(wrong_rank("input", batch.input.shape(), "[frames, batch, classes]"));
        };
        check_limit("batch", samples, MAX_BATCH)?;
        let targets = match *batch.targets.shape() {
            [_, width] => Targets::Padded { width },
            [total] => {
                let longest = super::labels::longest_on_host(batch.target_lengths, samples)?;
                Targets::Concatenated { total, longest: longest.unwrap_or(total) }
            }
            _ => return Err(wrong_rank("targets", batch.targets.shape(), "[batch, width] or [labels]")),
        };
        Ok(Self { dtype: batch.input.dtype(), frames, batch: samples, classes, targets, options })
    }

    /// Binds the labels and lengths. They are valid while `run` runs.
    pub(super) fn with_bound_labels(
        &self,
        batch: &Batch,
        stream: &Stream,
        run: impl FnOnce(Labels) -> Result,
    ) -> Result {
        let targets_shape: &[usize] = match self.targets {
            Targets::Padded { width } => &[self.batch, width],
            Targets::Concatenated { total, .. } => &[total],
        };
        let targets = batch.targets.bind(Wanted::integers("targets", targets_shape), stream)?;
        let input_lengths = batch.input_lengths.bind(Wanted::integers("input_lengths", &[self.batch]), stream)?;
        let target_lengths = batch.target_lengths.bind(Wanted::integers("target_lengths", &[self.batch]), stream)?;
        let labels = Labels {
            targets: targets.tensor,
            input_lengths: input_lengths.tensor,
            target_lengths: target_lengths.tensor,
        };
        run(labels)
    }

    /// Entries in the targets, padding included.
    pub(super) fn stored_labels(&self) -> usize {
        match self.targets {
            Targets::Padded { width } => width.saturating_mul(self.batch.max(1)),
            Targets::Concatenated { total, .. } => total,
        }
    }

    /// The longest target that can have a path. With one class besides the blank, every label repeats.
    #[cfg(feature = "cuda")]
    pub(super) fn longest_with_path(&self) -> usize {
        match self.classes {
            1 => 0,
            2 => self.lattice_labels().min(self.frames.div_ceil(2)),
            _ => self.lattice_labels(),
        }
    }

    /// The most labels in one lattice. A target longer than its input has no path, and gets none.
    pub(super) fn lattice_labels(&self) -> usize {
        self.targets.longest().min(self.frames)
    }
}

impl Loss for Problem {
    type Batch<'a> = Batch<'a>;
}

/// Its window's table has the frames that were kept before each sample, then their total.
impl Projected for Problem {
    const HEAD: Operation = Operation::LinearCtc;
    /// The pass over a row writes its gradient before it gathers the labels' logits.
    const OVERWRITES: bool = false;
    const SAMPLES: Samples = Samples::Sequences;

    fn with_classes(self, classes: usize) -> Self {
        Self { classes, ..self }
    }

    fn keep(&self, labels: &Labels) -> Keep {
        Keep { tensor: labels.input_lengths, ignored: None }
    }

    fn gradient_bound(&self) -> f64 {
        if self.options.reduction == Reduction::Mean { 1.0 / self.batch.max(1) as f64 } else { 1.0 }
    }

    fn check_head(&self) -> Result {
        match self.options.input_kind {
            InputKind::LogProbs => {
                Err(Error::invalid("input_kind", "LogProbs", "Logits or Scores: a projection is not normalised"))
            }
            _ => Ok(()),
        }
    }
}

impl Definition for Problem {
    const OPERATION: Operation = Operation::Ctc;
    type Labels = Labels;
    type Cpu = super::cpu::CpuPlan;
    #[cfg(feature = "cuda")]
    type Cuda = super::backends::GpuPlan;

    fn check(&self) -> Result {
        self.dtype.check("input", DType::FLOATS)?;
        check_limit("frames", self.frames, MAX_FRAMES)?;
        check_limit("batch", self.batch, MAX_BATCH)?;
        check_limit("classes", self.classes, MAX_COUNT)?;
        check_limit("frames x batch", self.frames.saturating_mul(self.batch), MAX_COUNT)?;
        check_limit("labels in targets", self.stored_labels(), MAX_COUNT)?;
        if self.options.blank >= self.classes {
            let expected = format!("less than the number of classes, {}", self.classes);
            return Err(Error::invalid("blank", self.options.blank, expected));
        }
        Ok(())
    }

    fn dtype(&self) -> DType {
        self.dtype
    }

    fn input_shape(&self) -> impl AsRef<[usize]> {
        [self.frames, self.batch, self.classes]
    }

    fn samples(&self) -> usize {
        self.batch
    }

    fn reduction(&self) -> Reduction {
        self.options.reduction
    }

    fn input<'a>(batch: &Self::Batch<'a>) -> View<'a> {
        batch.input
    }

    fn with_labels(&self, batch: &Batch, stream: &Stream, run: impl FnOnce(Labels) -> Result) -> Result {
        self.with_bound_labels(batch, stream, |labels| {
            labels.check(self, Operation::Ctc, None).and_then(|()| run(labels))
        })
    }
}
