//! The losses. Each takes a call, then the arguments of its torch operator.

use crate::arguments::{Tensor, Wishes, choice, lengths, optional, view, view_mut};
use crate::error::Result;
use crate::streams::{self, Faults};
use losshead::ctc::InputKind;
use losshead::{Backend, Error, Preference, Reduction, Request, ctc, multilabel_margin};
use pyo3::prelude::*;

/// The loss, the gradient, the upstream gradient, and whether autograd's backward pass is running.
#[derive(FromPyObject)]
pub struct Call<'py>(Option<Tensor<'py>>, Option<Tensor<'py>>, Option<Tensor<'py>>, bool);

impl Call<'_> {
    fn request(&self) -> Result<(Request<'_>, Faults)> {
        let Self(loss, gradient, upstream, is_backward) = self;
        let request = Request {
            loss: optional(view_mut, "loss", loss)?,
            gradient: optional(view_mut, "gradient", gradient)?,
            upstream: optional(view, "upstream", upstream)?,
        };
        Ok((request, if *is_backward { Faults::Ignored } else { Faults::Reported }))
    }
}

fn reduction(name: &str) -> losshead::Result<Reduction> {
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
    let kinds = [("log_probs", InputKind::LogProbs), ("logits", InputKind::Logits), ("scores", InputKind::Scores)];
    let options = ctc::Options {
        input_kind: choice("input_kind", kind, &kinds)?,
        blank: blank.try_into().map_err(|_| Error::invalid("blank", blank, "a class, from 0 on"))?,
        reduction: reduction(reduction_name)?,
        zero_infinity,
    };
    let (mut preference, backends) =
        (Preference::from(wishes), [("native", Backend::Native), ("cudnn", Backend::Cudnn)]);
    preference.backend = backend.map(|name| choice("ctc_backend", name, &backends)).transpose()?;
    let (problem, (request, faults)) = (ctc::Problem::of(&batch, options)?, call.request()?);
    streams::run(input.py(), batch.input.device(), faults, |stream| {
        ctc::Plan::once(problem, &batch, request, preference, stream)
    })
}

#[pyfunction]
pub fn multilabel_margin_loss(call: Call, wishes: Wishes, arguments: (Tensor, &str, Tensor)) -> Result {
    let (input, reduction_name, targets) = arguments;
    let batch = multilabel_margin::Batch { input: view("input", &input)?, targets: view("targets", &targets)? };
    let (problem, (request, faults)) =
        (multilabel_margin::Problem::of(&batch, reduction(reduction_name)?)?, call.request()?);
    streams::run(input.py(), batch.input.device(), faults, |stream| {
        multilabel_margin::Plan::once(problem, &batch, request, wishes.into(), stream)
    })
}
