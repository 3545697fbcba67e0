//! The losses. Each is in f64 for an f64 input, and otherwise in f32.

use crate::criterion::{Criterion, Kind, Linear, math_of};
use crate::tensors::untracked;
use candle_core::{Result, Tensor};
use losshead::{Reduction, cross_entropy, ctc};

fn ctc_of([targets, input_lengths, target_lengths]: [&Tensor; 3], options: ctc::Options) -> Result<Criterion> {
    Criterion::new(
        Kind::Ctc(options),
        [("targets", targets), ("input_lengths", input_lengths), ("target_lengths", target_lengths)],
    )
}

fn entropy_of(
    input: &Tensor,
    targets: &Tensor,
    weights: Option<&Tensor>,
    options: cross_entropy::Options,
) -> Result<Criterion> {
    let weights = weights.map(|it| untracked("weights", it)?.to_dtype(math_of(input))).transpose()?;
    Criterion::new(
        Kind::Entropy(options),
        [("targets", targets)].into_iter().chain(weights.as_ref().map(|it| ("weights", it))),
    )
}

/// CTC loss.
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
    ctc_of([targets, input_lengths, target_lengths], options)?.apply(input, None)
}

/// [`ctc_loss`] of a linear layer on `[frames, batch, hidden]` features. The logits never exist whole.
pub fn linear_ctc_loss(
    input: &Tensor,
    linear: Linear,
    targets: &Tensor,
    input_lengths: &Tensor,
    target_lengths: &Tensor,
    options: ctc::Options,
) -> Result<Tensor> {
    ctc_of([targets, input_lengths, target_lengths], options)?.apply(input, Some(linear))
}

/// Multilabel margin loss.
///
/// `input` is `[rows, classes]` or `[classes]`. Each row of `targets` lists classes up to the first -1.
pub fn multilabel_margin_loss(input: &Tensor, targets: &Tensor, reduction: Reduction) -> Result<Tensor> {
    Criterion::new(Kind::Margin(reduction), [("targets", targets)])?.apply(input, None)
}

/// Cross-entropy from logits.
///
/// `input` has up to three dimensions, the classes last, and `targets` the others. `weights` is `[classes]`.
pub fn cross_entropy(
    input: &Tensor,
    targets: &Tensor,
    weights: Option<&Tensor>,
    options: cross_entropy::Options,
) -> Result<Tensor> {
    entropy_of(input, targets, weights, options)?.apply(input, None)
}

/// [`cross_entropy()`] of a linear layer on features. The logits never exist whole.
pub fn linear_cross_entropy(
    input: &Tensor,
    linear: Linear,
    targets: &Tensor,
    weights: Option<&Tensor>,
    options: cross_entropy::Options,
) -> Result<Tensor> {
    entropy_of(input, targets, weights, options)?.apply(input, Some(linear))
}
