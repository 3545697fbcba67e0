//! `losshead ctc`.

use crate::array_file::{Array, Format};
use crate::elements::Float;
use crate::files;
use crate::processor::{Processor, parse_device};
use crate::vocabulary::Vocabulary;
use anyhow::{Context, Result, bail, ensure};
use losshead::ctc::{self, Batch, InputKind, Options};
use losshead::{DType, Device, Reduction, View};
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Arguments {
    /// The model's output, frames by classes (.npy or .safetensors)
    emissions: PathBuf,
    /// The model's tokens (a Hugging Face vocab.json)
    vocabulary: PathBuf,
    /// What was said (a text file)
    transcript: PathBuf,
    /// Write the gradient here (.npy or .safetensors)
    #[arg(long, value_name = "FILE")]
    gradient: Option<PathBuf>,
    /// cpu, cuda or cuda:N [default: the GPU if there is one]
    #[arg(long, value_parser = parse_device)]
    device: Option<Device>,
    /// What the emissions hold
    #[arg(long, value_enum, default_value = "logits")]
    input_kind: Kind,
    /// Convert the emissions to this type first
    #[arg(long, value_enum)]
    dtype: Option<Float>,
    /// The tensor to read, if the file has several
    #[arg(long, value_name = "NAME")]
    tensor: Option<String>,
    /// The blank [default: <blank>, <blk>, <pad> or [PAD]]
    #[arg(long, value_name = "TOKEN")]
    blank: Option<String>,
    /// What comes between words [default: | or a space, if the vocabulary has one]
    #[arg(long, value_name = "TOKEN")]
    delimiter: Option<String>,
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

impl Arguments {
    fn check_output(&self) -> Result<()> {
        let Some(output) = &self.gradient else { return Ok(()) };
        Format::of(output)?;
        let is_input =
            output.canonicalize().is_ok_and(|output| self.emissions.canonicalize().is_ok_and(|input| input == output));
        ensure!(!is_input, "--gradient would overwrite the emissions, {}", output.display());
        Ok(())
    }
}

pub fn run(arguments: &Arguments) -> Result<String> {
    arguments.check_output()?;
    let vocabulary =
        Vocabulary::read(&arguments.vocabulary, arguments.blank.as_deref(), arguments.delimiter.as_deref())?;
    let target = vocabulary
        .spell(&files::read_text(&arguments.transcript)?)
        .with_context(|| format!("cannot use {}", arguments.transcript.display()))?;
    let Array { shape: file_shape, mut elements } = Array::read(&arguments.emissions, arguments.tensor.as_deref())?;
    let ([frames, classes] | [1, frames, classes] | [frames, 1, classes]) = file_shape[..] else {
        bail!("the emissions have shape {file_shape:?}, expected [frames, classes] for one recording");
    };
    // A tokenizer may keep a few special tokens outside its vocab.json.
    ensure!(
        (vocabulary.classes..=vocabulary.classes + 4).contains(&classes),
        "the emissions have {classes} classes (shape {file_shape:?}, classes last), but the vocabulary has {}",
        vocabulary.classes
    );
    let needed = target.len() + target.windows(2).filter(|pair| pair[0] == pair[1]).count();
    ensure!(needed <= frames, "the transcript needs at least {needed} frames, but the emissions have {frames}");
    if let Some(dtype) = arguments.dtype {
        elements = elements.converted(dtype.into());
    }

    let processor = Processor::open(arguments.device)?;
    let (input, mut loss) = (processor.upload(&elements)?, processor.zeros(elements.dtype.math(), 1)?);
    let (shape, lengths) = ([frames, 1, classes], [frames as i64, target.len() as i64]);
    let batch = Batch {
        input: input.view().shaped(shape),
        targets: View::from(&target),
        input_lengths: View::from(&lengths[..1]),
        target_lengths: View::from(&lengths[1..]),
    };
    let input_kind = match arguments.input_kind {
        Kind::Logits => InputKind::Logits,
        Kind::LogProbs => InputKind::LogProbs,
        Kind::Scores => InputKind::Scores,
    };
    let options =
        Options { input_kind, blank: vocabulary.blank as usize, reduction: Reduction::Sum, zero_infinity: false };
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
    ensure!(!loss.is_nan(), "the emissions hold NaN or +infinity");
    ensure!(
        loss.is_finite(),
        "the emissions give the transcript a probability of zero: a class that it needs is masked"
    );
    ensure!(
        loss < ctc::MAX_F32_LOSS || elements.dtype == DType::F64,
        "the loss is about {loss:.3e}, which is beyond the range of f32 arithmetic: use --dtype f64"
    );
    if let (Some(gradient), Some(path)) = (gradient, &arguments.gradient) {
        Array { shape: file_shape, elements: gradient.download()? }.write(path, "gradient")?;
    }

    let (device, labels) = (processor.name, target.len());
    let per_label = loss / labels.max(1) as f64;
    Ok(if arguments.json {
        serde_json::json!({"device": device, "frames": frames, "labels": labels, "loss": loss, "loss_per_label": per_label}).to_string()
    } else {
        format!(
            "device  {device}\ninput   {frames} frames, {labels} labels\nloss    {loss:.5} ({per_label:.5} per label)"
        )
    })
}
