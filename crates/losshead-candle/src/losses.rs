//! The losses, as one differentiable operation.

use crate::streams::{Faults, with_stream};
use crate::tensors::{Input, Output};
use candle_core::{CpuStorage, CudaStorage, CustomOp1, DType, Error, Layout, Result, Shape, Storage, Tensor};
use losshead::{Preference, Reduction, Request, Stream, View, ctc, multilabel_margin};

/// CTC loss. It is in f64 for an f64 input, and otherwise in f32.
///
/// `input` is `[frames, batch, classes]` with any strides, and by default holds logits. `targets` is
/// `[batch, width]`, or one target after another. It and the lengths may stay on the CPU.
pub fn ctc_loss(
    input: &Tensor,
    targets: &Tensor,
    input_lengths: &Tensor,
    target_lengths: &Tensor,
    options: ctc::Options,
) -> Result<Tensor> {
    let labels = [("targets", targets), ("input_lengths", input_lengths), ("target_lengths", target_lengths)];
    Operation::apply(Kind::Ctc(options), input, &labels)
}

/// Multilabel margin loss. It is in f64 for an f64 input, and otherwise in f32.
///
/// `input` is `[rows, classes]` or `[classes]`. Each row of `targets` lists classes up to the first -1.
pub fn multilabel_margin_loss(input: &Tensor, targets: &Tensor, reduction: Reduction) -> Result<Tensor> {
    Operation::apply(Kind::Margin(reduction), input, &[("targets", targets)])
}

#[derive(Clone, Copy)]
enum Kind {
    Ctc(ctc::Options),
    Margin(Reduction),
}

impl Kind {
    fn loss_shape(self, input: &[usize]) -> &[usize] {
        match self {
            Self::Ctc(ctc::Options { reduction: Reduction::None, .. }) => input.get(1..2).unwrap_or_default(),
            Self::Margin(Reduction::None) => &input[..input.len().saturating_sub(1)],
            _ => &[],
        }
    }

    fn run(self, input: View, labels: &[View], request: Request, stream: &Stream) -> losshead::Result {
        let (targets, preference) = (labels[0], Preference::default());
        match self {
            Self::Ctc(options) => {
                let batch = ctc::Batch { input, targets, input_lengths: labels[1], target_lengths: labels[2] };
                ctc::Plan::once(ctc::Problem::of(&batch, options)?, &batch, request, preference, stream)
            }
            Self::Margin(reduction) => {
                let batch = multilabel_margin::Batch { input, targets };
                let problem = multilabel_margin::Problem::of(&batch, reduction)?;
                multilabel_margin::Plan::once(problem, &batch, request, preference, stream)
            }
        }
    }
}

/// A loss, or with an upstream gradient its gradient.
#[derive(Clone)]
struct Operation {
    kind: Kind,
    input: Tensor,
    labels: Vec<(&'static str, Tensor)>,
    upstream: Option<Tensor>,
}

impl Operation {
    fn apply(kind: Kind, input: &Tensor, labels: &[(&'static str, &Tensor)]) -> Result<Tensor> {
        let signed = |&(name, tensor): &(&'static str, &Tensor)| match tensor.dtype() {
            // candle launches no empty kernel.
            DType::U8 | DType::U32 if tensor.elem_count() == 0 => {
                Ok((name, Tensor::zeros(tensor.shape(), DType::I64, tensor.device())?))
            }
            DType::U8 | DType::U32 => Ok((name, tensor.to_dtype(DType::I64)?)),
            _ => Ok((name, tensor.clone())),
        };
        let labels = labels.iter().map(signed).collect::<Result<_>>()?;
        input.apply_op1(Self { kind, input: input.detach(), labels, upstream: None })
    }

    fn compute(&self) -> Result<(Storage, Shape)> {
        let (dtype, device) = (self.input.dtype(), self.input.device());
        let (mut output, faults) = if self.upstream.is_some() {
            (Output::new("gradient", self.input.shape(), dtype, device)?, Faults::Ignored)
        } else {
            let math = if dtype == DType::F64 { dtype } else { DType::F32 };
            (Output::new("loss", self.kind.loss_shape(self.input.dims()), math, device)?, Faults::Reported)
        };
        let (input, upstream) =
            (Input::new("input", &self.input), self.upstream.as_ref().map(|it| Input::new("upstream", it)));
        let labels: Vec<_> = self.labels.iter().map(|(name, tensor)| Input::new(name, tensor)).collect();
        let (input, labels) = (input.view()?, labels.iter().map(Input::view).collect::<Result<Vec<_>>>()?);
        let request = match &upstream {
            Some(upstream) => Request { loss: None, gradient: Some(output.view()?), upstream: Some(upstream.view()?) },
            None => Request { loss: Some(output.view()?), ..Request::default() },
        };
        with_stream(device, faults, |stream| {
            if faults == Faults::Reported && !stream.is_capturing().map_err(Error::wrap)? {
                stream.poll().map_err(|error| Error::wrap(format!("in an earlier call, {error}")))?;
            }
            self.kind.run(input, &labels, request, stream).map_err(Error::wrap)
        })?;
        Ok(output.into_parts())
    }
}

/// Both passes read `self.input`, which shares the storage that candle offers.
impl CustomOp1 for Operation {
    fn name(&self) -> &'static str {
        if self.upstream.is_some() { "losshead's gradient" } else { "losshead's loss" }
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        let (Storage::Cpu(storage), shape) = self.compute()? else { unreachable!("it is beside the input") };
        Ok((storage, shape))
    }

    fn cuda_fwd(&self, _: &CudaStorage, _: &Layout) -> Result<(CudaStorage, Shape)> {
        let (Storage::Cuda(storage), shape) = self.compute()? else { unreachable!("it is beside the input") };
        Ok((storage, shape))
    }

    fn bwd(&self, input: &Tensor, _loss: &Tensor, upstream: &Tensor) -> Result<Option<Tensor>> {
        if self.upstream.is_some() {
            return Err(Error::BackwardNotSupported { op: self.name() });
        }
        input.apply_op1(Self { upstream: Some(upstream.clone()), ..self.clone() }).map(Some)
    }
}
