//! The losses. Each takes a call, then the arguments of its torch operator.

use crate::arguments::{Tensor, Wishes, blank_of, choice, input_kind, lengths, optional, view, view_mut};
use crate::error::{Result, renamed};
use crate::streams::{self, Faults};
use losshead::head::{self, Layer};
use losshead::{Backend, Preference, Reduction, Request, cross_entropy, ctc, multilabel_margin};
use pyo3::prelude::*;

/// A head's weight and bias, and their gradients.
type Head<'py> = (Tensor<'py>, Option<Tensor<'py>>, Option<Tensor<'py>>, Option<Tensor<'py>>);

/// The loss, the input's gradient, the upstream gradient, whether autograd's backward pass is running, and any head.
#[derive(FromPyObject)]
pub struct Call<'py>(Option<Tensor<'py>>, Option<Tensor<'py>>, Option<Tensor<'py>>, bool, Option<Head<'py>>);

enum Work<'a> {
    Loss(Request<'a>),
    Head(Layer<'a>, Box<head::Request<'a>>),
}

impl Call<'_> {
    fn work(&self) -> Result<(Work<'_>, Faults)> {
        let Self(loss, gradient, upstream, is_backward, head) = self;
        let (loss, gradient) = (optional(view_mut, "loss", loss)?, optional(view_mut, "gradient", gradient)?);
        let upstream = optional(view, "upstream", upstream)?;
        let work = match head {
            None => Work::Loss(Request { loss, gradient, upstream }),
            Some((weight, bias, of_weight, of_bias)) => {
                let layer =
                    Layer { weight: view("linear_weight", weight)?, bias: optional(view, "linear_bias", bias)? };
                let weight_gradient = optional(view_mut, "linear_weight", of_weight)?;
                let bias_gradient = optional(view_mut, "linear_bias", of_bias)?;
                Work::Head(
                    layer,
                    Box::new(head::Request {
                        loss,
                        upstream,
                        input_gradient: gradient,
                        weight_gradient,
                        bias_gradient,
                    }),
                )
            }
        };
        Ok((work, if *is_backward { Faults::Ignored } else { Faults::Reported }))
    }
}

const HEAD_NAMES: &[(&str, &str)] = &[("weight", "linear_weight"), ("bias", "linear_bias")];

fn reduction(name: &str) -> losshead::Result<Reduction> {
    let name = if name == "elementwise_mean" { "mean" } else { name };
    choice("reduction", name, &[("none", Reduction::None), ("sum", Reduction::Sum), ("mean", Reduction::Mean)])
}

#[pyfunction]
pub fn ctc_loss(
    call: Call,
    wishes: Wishes,
    backend: Option<&str>,
    arguments: (Tensor, &str, Tensor, Tensor, Tensor, i64, bool, &str),
) -> Result {
    let (input, reduction_name, targets, input_lengths, target_lengths, blank, zero_infinity, kind) = arguments;
    let (mut frames, mut labels) = (Vec::new(), Vec::new());
    let (input_lengths, target_lengths) = (
        lengths("input_lengths", &input_lengths, &mut frames)?,
        lengths("target_lengths", &target_lengths, &mut labels)?,
    );
    let batch = ctc::Batch {
        input: view("input", &input)?,
        targets: view("targets", &targets)?,
        input_lengths,
        target_lengths,
    };
    let options = ctc::Options {
        input_kind: input_kind(kind)?,
        blank: blank_of(blank)?,
        reduction: reduction(reduction_name)?,
        zero_infinity,
    };
    let backends = [("native", Backend::Native), ("cudnn", Backend::Cudnn)];
    let backend = backend.map(|name| choice("ctc_backend", name, &backends)).transpose()?;
    let (mut preference, (work, faults)) = (Preference::from(wishes), call.work()?);
    streams::run(input.py(), batch.input.device(), faults, |stream| match work {
        Work::Loss(request) => {
            preference.backend = backend;
            ctc::Plan::once(ctc::Problem::of(&batch, options)?, &batch, request, preference, stream)
        }
        Work::Head(layer, request) => {
            head::linear_ctc_loss(&batch, options, layer, *request, preference, stream).map_err(renamed(HEAD_NAMES))
        }
    })
}

#[pyfunction]
pub fn cross_entropy_loss(call: Call, wishes: Wishes, arguments: EntropyArguments) -> Result {
    let (input, reduction_name, targets, weights, ignore_index, label_smoothing, z_loss, softcap) = arguments;
    let (targets, weights) = (view("target", &targets)?, optional(view, "weight", &weights)?);
    let batch = cross_entropy::Batch { input: view("input", &input)?, targets, weights };
    let options = cross_entropy::Options {
        reduction: reduction(reduction_name)?,
        ignore_index,
        label_smoothing,
        z_loss,
        softcap,
    };
    let (work, faults) = call.work()?;
    streams::run(input.py(), batch.input.device(), faults, |stream| {
        let result = match work {
            Work::Loss(request) => cross_entropy::Plan::once(
                cross_entropy::Problem::of(&batch, options)?,
                &batch,
                request,
                wishes.into(),
                stream,
            ),
            Work::Head(layer, request) => {
                head::linear_cross_entropy(&batch, options, layer, *request, wishes.into(), stream)
                    .map_err(renamed(HEAD_NAMES))
            }
        };
        result.map_err(renamed(&[("weights", "weight"), ("targets", "target")]))
    })
}

type EntropyArguments<'a, 'py> = (Tensor<'py>, &'a str, Tensor<'py>, Option<Tensor<'py>>, i64, f64, f64, Option<f64>);

#[pyfunction]
pub fn multilabel_margin_loss(call: Call, wishes: Wishes, arguments: (Tensor, &str, Tensor)) -> Result {
    let (input, reduction_name, targets) = arguments;
    let batch = multilabel_margin::Batch { input: view("input", &input)?, targets: view("targets", &targets)? };
    let problem = multilabel_margin::Problem::of(&batch, reduction(reduction_name)?)?;
    let (Work::Loss(request), faults) = call.work()? else { unreachable!("the package has no head for this loss") };
    streams::run(input.py(), batch.input.device(), faults, |stream| {
        multilabel_margin::Plan::once(problem, &batch, request, wishes.into(), stream)
    })
}

/// `gradient = upstream * source`, or in place. The two have the same strides. It returns false, with nothing done, if
/// a saved-tensor hook has left gaps or changed the type.
#[pyfunction]
pub fn scale_gradient(source: Option<Tensor>, upstream: Tensor, gradient: Tensor) -> Result<bool> {
    let (source, factor) = (optional(view, "source", &source)?, view("upstream", &upstream)?);
    let saved = source.map_or_else(|| view("gradient", &gradient), Ok)?;
    if saved.dtype() != factor.dtype() || saved.skipping(0).shape() != [saved.shape().iter().product::<usize>()] {
        return Ok(false);
    }
    let flat = view_mut("gradient", &gradient)?.skipping(0);
    streams::run(upstream.py(), flat.device(), Faults::Ignored, |stream| {
        losshead::scale_gradient(source.map(|it| it.skipping(0)), factor, flat, stream)
    })?;
    Ok(true)
}
