//! What `losshead ctc` and `losshead align` both read: emissions, a vocabulary and a transcript.

use crate::array_file::Array;
use crate::files;
use crate::processor::parse_device;
use crate::vocabulary::Vocabulary;
use anyhow::{Result, bail, ensure};
use losshead::ctc::Batch;
use losshead::{Device, View};
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
pub struct Sources {
    /// The model's output, frames by classes (.npy or .safetensors)
    pub emissions: PathBuf,
    /// The model's tokens (a Hugging Face vocab.json)
    vocabulary: PathBuf,
    /// What was said (a text file)
    pub transcript: PathBuf,
    /// cpu, cuda or cuda:N [default: the GPU if there is one]
    #[arg(long, value_parser = parse_device)]
    pub device: Option<Device>,
    /// The tensor to read, if the file has several
    #[arg(long, value_name = "NAME")]
    tensor: Option<String>,
    /// The blank [default: <blank>, <blk>, <pad> or [PAD]]
    #[arg(long, value_name = "TOKEN")]
    blank: Option<String>,
    /// What comes between words [default: | or a space, if the vocabulary has one]
    #[arg(long, value_name = "TOKEN")]
    delimiter: Option<String>,
}

/// Emissions that have room for a target.
pub struct Recording {
    pub emissions: Array,
    pub frames: usize,
    pub classes: usize,
    pub target: Vec<i64>,
    lengths: [i64; 2],
}

impl Sources {
    /// Refuses an output that is one of the inputs.
    pub fn protect_from(&self, option: &str, output: &Path) -> Result<()> {
        for (name, input) in
            [("emissions", &self.emissions), ("vocabulary", &self.vocabulary), ("transcript", &self.transcript)]
        {
            let is_input =
                output.canonicalize().is_ok_and(|output| input.canonicalize().is_ok_and(|input| input == output));
            ensure!(!is_input, "{option} would overwrite the {name}, {}", output.display());
        }
        Ok(())
    }

    /// The vocabulary and the transcript.
    pub fn read_texts(&self) -> Result<(Vocabulary, String)> {
        let vocabulary = Vocabulary::read(&self.vocabulary, self.blank.as_deref(), self.delimiter.as_deref())?;
        Ok((vocabulary, files::read_text(&self.transcript)?))
    }

    pub fn read_recording(&self, vocabulary: &Vocabulary, target: Vec<i64>) -> Result<Recording> {
        let emissions = Array::read(&self.emissions, self.tensor.as_deref())?;
        let shape = &emissions.shape;
        let ([frames, classes] | [1, frames, classes] | [frames, 1, classes]) = shape[..] else {
            bail!("the emissions have shape {shape:?}, expected [frames, classes] for one recording");
        };
        // A tokenizer may keep a few special tokens outside its vocab.json.
        ensure!(
            (vocabulary.classes..=vocabulary.classes + 4).contains(&classes),
            "the emissions have {classes} classes (shape {shape:?}, classes last), but the vocabulary has {}",
            vocabulary.classes
        );
        let needed = target.len() + target.windows(2).filter(|pair| pair[0] == pair[1]).count();
        ensure!(needed <= frames, "the transcript needs at least {needed} frames, but the emissions have {frames}");
        Ok(Recording { emissions, frames, classes, lengths: [frames as i64, target.len() as i64], target })
    }
}

impl Recording {
    pub fn shape(&self) -> [usize; 3] {
        [self.frames, 1, self.classes]
    }

    /// `input` holds the emissions.
    pub fn batch<'a>(&'a self, input: View<'a>) -> Batch<'a> {
        let (input_lengths, target_lengths) = (View::from(&self.lengths[..1]), View::from(&self.lengths[1..]));
        Batch { input: input.shaped(self.shape()), targets: View::from(&self.target), input_lengths, target_lengths }
    }
}

/// Refuses emissions that give a transcript no finite cost.
pub fn check_cost(cost: f64) -> Result<()> {
    ensure!(!cost.is_nan(), "the emissions hold NaN or +infinity");
    ensure!(
        cost.is_finite(),
        "the emissions give the transcript a probability of zero: a class that it needs is masked"
    );
    Ok(())
}
