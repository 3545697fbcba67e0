//! A loss with its labels, and its way through candle's autograd, alone or behind a linear layer.

use crate::node::{attach, last};
use crate::streams::{Faults, with_stream};
use crate::tensors::{Input, Output, view_of};
use candle_core::{DType, Error, Result, Shape, Tensor};
use losshead::head::{self, Layer};
use losshead::{Preference, Reduction, Request, Stream, View, cross_entropy, ctc, multilabel_margin};

/// The layer of a head.
#[derive(Clone, Copy, Debug)]
pub struct Linear<'a> {
    /// `[classes, hidden]`.
    pub weight: &'a Tensor,
    /// `[classes]`.
    pub bias: Option<&'a Tensor>,
    /// The workspace limit, and the products' precision and tuning.
    pub preference: Preference,
}

impl<'a> Linear<'a> {
    /// With the default preference.
    pub fn new(weight: &'a Tensor, bias: Option<&'a Tensor>) -> Self {
        Self { weight, bias, preference: Preference::default() }
    }
}

#[derive(Clone, Copy)]
pub enum Kind {
    Ctc(ctc::Options),
    Margin(Reduction),
    Entropy(cross_entropy::Options),
}

impl Kind {
    /// The shape of the loss, if it is not reduced.
    fn samples(self, input: &[usize]) -> Option<&[usize]> {
        let (reduction, samples) = match self {
            Self::Ctc(options) => (options.reduction, input.get(1..2).unwrap_or_default()),
            Self::Margin(reduction) | Self::Entropy(cross_entropy::Options { reduction, .. }) => {
                (reduction, &input[..input.len().saturating_sub(1)])
            }
        };
        (reduction == Reduction::None).then_some(samples)
    }

    fn run(
        self,
        input: View,
        labels: &[View],
        head: Option<(Layer, Preference)>,
        request: head::Request,
        stream: &Stream,
    ) -> losshead::Result {
        let (targets, usual) = (labels[0], Preference::default());
        match self {
            Self::Ctc(options) => {
                let batch = ctc::Batch { input, targets, input_lengths: labels[1], target_lengths: labels[2] };
                match head {
                    Some((layer, preference)) => {
                        head::linear_ctc_loss(&batch, options, layer, request, preference, stream)
                    }
                    None => ctc::Plan::once(ctc::Problem::of(&batch, options)?, &batch, alone(request), usual, stream),
                }
            }
            Self::Margin(reduction) => {
                let batch = multilabel_margin::Batch { input, targets };
                multilabel_margin::Plan::once(
                    multilabel_margin::Problem::of(&batch, reduction)?,
                    &batch,
                    alone(request),
                    usual,
                    stream,
                )
            }
            Self::Entropy(options) => {
                let batch = cross_entropy::Batch { input, targets, weights: labels.get(1).copied() };
                match head {
                    Some((layer, preference)) => {
                        head::linear_cross_entropy(&batch, options, layer, request, preference, stream)
                    }
                    None => cross_entropy::Plan::once(
                        cross_entropy::Problem::of(&batch, options)?,
                        &batch,
                        alone(request),
                        usual,
                        stream,
                    ),
                }
            }
        }
    }
}

fn alone(request: head::Request) -> Request {
    Request { loss: request.loss, gradient: request.input_gradient, upstream: request.upstream }
}

/// A gradient that forward computed, times the upstream one.
fn scaled(gradient: &Tensor, upstream: &Tensor, dtype: DType) -> Result<Output> {
    let mut result = Output::new("gradient", gradient.shape(), dtype, gradient.device())?;
    let (source, factor) = (Input::new("gradient", gradient), Input::new("upstream", upstream));
    let (source, factor, flat) = (source.view()?.skipping(0), factor.view()?, result.view()?.skipping(0));
    with_stream(gradient.device(), Faults::Ignored, |stream| {
        losshead::scale_gradient(Some(source), factor, flat, stream).map_err(Error::wrap)
    })?;
    Ok(result)
}

pub fn math_of(input: &Tensor) -> DType {
    if input.dtype() == DType::F64 { DType::F64 } else { DType::F32 }
}

pub struct Criterion {
    kind: Kind,
    labels: Vec<(&'static str, Tensor)>,
}

/// One run's tensors besides the labels.
struct Pass<'a> {
    input: &'a Tensor,
    linear: Option<Linear<'a>>,
    /// The run is backward's if there is one.
    upstream: Option<&'a Tensor>,
    /// The type of the gradients, if those that candle tracks are wanted.
    gradients: Option<DType>,
}

impl Criterion {
    pub fn new<'a>(kind: Kind, labels: impl IntoIterator<Item = (&'static str, &'a Tensor)>) -> Result<Self> {
        let signed = |(name, tensor): (&'static str, &Tensor)| match tensor.dtype() {
            // candle launches no empty kernel.
            DType::U8 | DType::U32 if tensor.elem_count() == 0 => {
                Ok((name, Tensor::zeros(tensor.shape(), DType::I64, tensor.device())?))
            }
            DType::U8 | DType::U32 => Ok((name, tensor.to_dtype(DType::I64)?)),
            _ => Ok((name, tensor.clone())),
        };
        Ok(Self { kind, labels: labels.into_iter().map(signed).collect::<Result<_>>()? })
    }

    /// A reduced head gets its gradients now, unrounded, and backward only scales them. The rest run again.
    pub fn apply(self, input: &Tensor, linear: Option<Linear>) -> Result<Tensor> {
        let is_early = linear.is_some() && self.kind.samples(input.dims()).is_none();
        let (loss, early) =
            self.run(Pass { input, linear, upstream: None, gradients: is_early.then(|| math_of(input)) })?;
        let (early, layer) =
            (early.map(|it| it.map(Output::into_tensor)), linear.map(|it| (it.bias.is_some(), it.preference)));
        let parameters = [linear.map(|it| it.weight), linear.and_then(|it| it.bias)];
        attach(loss, input, parameters, move |sources @ [input, weight, bias], upstream| {
            let gradients = if is_early {
                let scaled = |it: &Tensor| last(scaled(it, upstream, input.dtype())?, sources);
                early.each_ref().map(|it| it.as_ref().map(scaled))
            } else {
                let linear =
                    layer.map(|(has_bias, preference)| Linear { weight, bias: has_bias.then_some(bias), preference });
                let pass =
                    Pass { input, linear, upstream: Some(&upstream.flatten_all()?), gradients: Some(input.dtype()) };
                self.run(pass)?.1.map(|it| it.map(|it| last(it, sources)))
            };
            let [of_input, of_weight, of_bias] = gradients.map(Option::transpose);
            Ok([of_input?, of_weight?, of_bias?])
        })
    }

    fn run(&self, Pass { input, linear, upstream, gradients }: Pass) -> Result<(Output, [Option<Output>; 3])> {
        let (device, samples) = (input.device(), Shape::from(self.kind.samples(input.dims()).unwrap_or_default()));
        let mut loss = Output::new("loss", &samples, math_of(input), device)?;
        let sources =
            [("input", Some(input)), ("weight", linear.map(|it| it.weight)), ("bias", linear.and_then(|it| it.bias))];
        let [of_input, of_weight, of_bias] = sources.map(|(name, source)| {
            let wanted = source.filter(|it| it.track_op()).zip(gradients);
            wanted.map(|(source, dtype)| Output::new(name, source.shape(), dtype, device)).transpose()
        });
        let mut outputs = [of_input?, of_weight?, of_bias?];

        let [input, weight, bias] = sources.map(|(name, source)| source.map(|it| Input::new(name, it)));
        let upstream = upstream.map(|it| Input::new("upstream", it));
        let labels: Vec<_> = self.labels.iter().map(|(name, tensor)| Input::new(name, tensor)).collect();
        let labels = labels.iter().map(Input::view).collect::<Result<Vec<_>>>()?;
        let (input, weight, bias) = (view_of(&input)?.expect("it was given"), view_of(&weight)?, view_of(&bias)?);
        let head = weight.zip(linear).map(|(weight, linear)| (Layer { weight, bias }, linear.preference));
        let [of_input, of_weight, of_bias] = outputs.each_mut().map(|it| it.as_mut().map(Output::view).transpose());
        let request = head::Request {
            loss: Some(loss.view()?.shaped([samples.elem_count()])),
            upstream: view_of(&upstream)?,
            input_gradient: of_input?,
            weight_gradient: of_weight?,
            bias_gradient: of_bias?,
        };
        let faults = if upstream.is_some() { Faults::Ignored } else { Faults::Reported };
        with_stream(device, faults, |stream| {
            if faults == Faults::Reported && !stream.is_capturing().map_err(Error::wrap)? {
                stream.poll().map_err(|error| Error::wrap(format!("in an earlier call, {error}")))?;
            }
            self.kind.run(input, &labels, head, request, stream).map_err(Error::wrap)
        })?;
        Ok((loss, outputs))
    }
}
