//! Forced alignment and its spans.

use crate::arguments::{Tensor, Wishes, blank_of, input_kind, lengths, view, view_mut};
use crate::error::{Result, renamed};
use crate::streams::{self, Faults};
use losshead::align::{self, Options, TokenSpan};
use losshead::ctc::Batch;
use pyo3::prelude::*;

/// The path and the scores, then the arguments of the torch operator.
#[pyfunction]
pub fn forced_align(
    outputs: (Tensor, Tensor),
    wishes: Wishes,
    tensors: [Tensor; 4],
    options: (i64, &str, Option<i32>, bool),
) -> Result {
    let ([input, targets, input_lengths, target_lengths], (blank, kind, wildcard, skip_too_long)) = (tensors, options);
    let (mut frames, mut labels) = (Vec::new(), Vec::new());
    let batch = Batch {
        input: view("log_probs", &input)?,
        targets: view("targets", &targets)?,
        input_lengths: lengths("input_lengths", &input_lengths, &mut frames)?,
        target_lengths: lengths("target_lengths", &target_lengths, &mut labels)?,
    };
    let options = Options { input_kind: input_kind(kind)?, blank: blank_of(blank)?, wildcard, skip_too_long };
    let (path, scores) = (view_mut("path", &outputs.0)?, view_mut("scores", &outputs.1)?);
    streams::run(input.py(), batch.input.device(), Faults::Reported, |stream| {
        align::align(&batch, options, path, scores, wishes.into(), stream)
            .map_err(renamed(&[("input", "log_probs")]))?;
        if stream.is_capturing()? { Ok(()) } else { stream.check() }
    })
}

/// A label, its first frame and its end, its score and its confidence.
type Token = (i64, usize, usize, f64, f64);

#[pyfunction]
pub fn token_spans(path: Vec<i64>, scores: Vec<f64>, blank: i64) -> Result<Vec<Token>> {
    let spans = align::token_spans(&path, &scores, blank_of(blank)?)?;
    Ok(spans.into_iter().map(|it| (it.label, it.frames.start, it.frames.end, it.score, it.confidence)).collect())
}

/// Each word's first frame, its end and its confidence.
#[pyfunction]
pub fn word_spans(tokens: Vec<Token>, lengths: Vec<usize>, delimiter: Option<i64>) -> Result<Vec<(usize, usize, f64)>> {
    let span = |(label, start, end, score, confidence)| TokenSpan { label, frames: start..end, score, confidence };
    let words = align::word_spans(&tokens.into_iter().map(span).collect::<Vec<_>>(), &lengths, delimiter)?;
    Ok(words.into_iter().map(|it| (it.frames.start, it.frames.end, it.confidence)).collect())
}
