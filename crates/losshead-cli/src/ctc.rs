//! `losshead ctc`.

use crate::array_file::{Array, Format};
use crate::elements::Float;
use crate::processor::Processor;
use crate::recording::{Sources, check_cost};
use anyhow::{Context, Result, ensure};
use losshead::ctc::{self, InputKind, Options};
use losshead::{DType, Reduction};
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    sources: Sources,
    /// What the emissions hold
    #[arg(long, value_enum, default_value = "logits")]
    input_kind: Kind,
    /// Write the gradient here (.npy or .safetensors)
    #[arg(long, value_name = "FILE")]
    gradient: Option<PathBuf>,
    /// Convert the emissions to this type first
    #[arg(long, value_enum)]
    dtype: Option<Float>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Kind {
    Logits,
    LogProbs,
    Scores,
}

pub fn run(arguments: &Arguments) -> Result<String> {
    let sources = &arguments.sources;
    if let Some(output) = &arguments.gradient {
        Format::of(output)?;
        sources.protect_from("--gradient", output)?;
    }
    let (vocabulary, transcript) = sources.read_texts()?;
    let target =
        vocabulary.spell(&transcript).with_context(|| format!("cannot use {}", sources.transcript.display()))?;
    let mut recording = sources.read_recording(&vocabulary, target)?;
    if let Some(dtype) = arguments.dtype {
        recording.emissions.elements = recording.emissions.elements.converted(dtype.into());
    }

    let (processor, elements) = (Processor::open(sources.device)?, &recording.emissions.elements);
    let (input, mut loss) = (processor.upload(elements)?, processor.zeros(elements.dtype.math(), 1)?);
    let (batch, shape, frames) = (recording.batch(input.view()), recording.shape(), recording.frames);
    let input_kind = match arguments.input_kind {
        Kind::Logits => InputKind::Logits,
        Kind::LogProbs => InputKind::LogProbs,
        Kind::Scores => InputKind::Scores,
    };
    let blank = vocabulary.blank as usize;
    let options = Options { input_kind, blank, reduction: Reduction::Sum, zero_infinity: false };
    let mut gradient =
        arguments.gradient.as_ref().map(|_| processor.zeros(elements.dtype, elements.len)).transpose()?;
    match &mut gradient {
        Some(gradient) => ctc::loss_and_gradient(
            &batch,
            options,
            loss.view_mut(),
            gradient.view_mut().shaped(shape),
            &processor.stream,
        )?,
        None => ctc::loss(&batch, options, loss.view_mut(), &processor.stream)?,
    }
    processor.stream.check()?;
    let loss = loss.download()?.get(0);
    check_cost(loss)?;
    ensure!(
        loss < ctc::MAX_F32_LOSS || elements.dtype == DType::F64,
        "the loss is about {loss:.3e}, which is beyond the range of f32 arithmetic: use --dtype f64"
    );
    if let (Some(gradient), Some(path)) = (gradient, &arguments.gradient) {
        Array { shape: recording.emissions.shape.clone(), elements: gradient.download()? }.write(path, "gradient")?;
    }

    let (device, labels) = (processor.name, recording.target.len());
    let per_label = loss / labels.max(1) as f64;
    Ok(if arguments.json {
        serde_json::json!({"device": device, "frames": frames, "labels": labels, "loss": loss, "loss_per_label": per_label}).to_string()
    } else {
        format!(
            "device  {device}\ninput   {frames} frames, {labels} labels\nloss    {loss:.5} ({per_label:.5} per label)"
        )
    })
}
