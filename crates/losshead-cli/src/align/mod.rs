//! `losshead align`.

mod formats;
mod plot;

use crate::files;
use crate::processor::Processor;
use crate::progress::Progress;
use crate::recording::{Recording, Sources, check_cost};
use crate::vocabulary::{WILDCARD, Word};
use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use formats::Format;
use losshead::DType;
use losshead::align::{Options, align, token_spans, word_spans};
use std::path::PathBuf;

/// Frames times labels from which a run shows its progress: about a tenth of a second on one core.
const LONG_RUN: usize = 200_000_000;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    sources: Sources,
    /// Write the timings here, and not to standard output
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// [default: the output's extension, or json without an output]
    #[arg(long, value_enum)]
    format: Option<Format>,
    /// Draw the path over the emissions here (.svg)
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
    /// Seconds from one frame to the next
    #[arg(long, default_value_t = 0.02, value_name = "SECONDS")]
    frame_duration: f64,
}

/// A word with its start and end in seconds.
struct Timed<'a> {
    word: &'a Word<'a>,
    start: f64,
    end: f64,
    confidence: f64,
}

impl Arguments {
    fn checked_format(&self) -> Result<Format> {
        ensure!(
            (1e-6..=60.0).contains(&self.frame_duration),
            "--frame-duration is {}, expected 0.000001 to 60 seconds",
            self.frame_duration
        );
        for (option, path) in [("--output", &self.output), ("--plot", &self.plot)] {
            path.as_deref().map_or(Ok(()), |path| self.sources.protect_from(option, path))?;
        }
        let is_svg = |path: &PathBuf| path.extension().is_some_and(|it| it.eq_ignore_ascii_case("svg"));
        ensure!(self.plot.iter().all(is_svg), "--plot writes SVG: name a .svg file");
        ensure!(
            self.plot.is_none() || !self.output.iter().any(is_svg),
            "--output is for timings: give the .svg file to --plot alone"
        );
        let (None, Some(path)) = (self.format, &self.output) else { return Ok(self.format.unwrap_or(Format::Json)) };
        let named = path.extension().and_then(|it| Format::from_str(it.to_str()?, true).ok());
        named.with_context(|| format!("{} does not end in .json, .srt or .ctm: choose with --format", path.display()))
    }
}

pub fn run(arguments: &Arguments) -> Result<String> {
    let (format, sources) = (arguments.checked_format()?, &arguments.sources);
    let (vocabulary, transcript) = sources.read_texts()?;
    let words = vocabulary.words(&transcript);
    ensure!(!words.is_empty(), "{} has no words", sources.transcript.display());
    let recording = sources.read_recording(&vocabulary, vocabulary.labels(&words))?;
    let processor = Processor::open(sources.device)?;
    // Normalising changes no path, and makes confidences of any kind of input.
    let options = Options { blank: vocabulary.blank as usize, wildcard: Some(WILDCARD), ..Options::default() };
    let (path, scores) = find_path(&recording, options, &processor)?;
    check_cost(-scores.iter().sum::<f64>())?;

    let lengths: Vec<_> = words.iter().map(|word| word.letters.as_ref().map_or(1, Vec::len)).collect();
    let spans =
        word_spans(&token_spans(&path, &scores, options.blank)?, &lengths, vocabulary.delimiter.map(i64::from))?;
    let seconds = |frame: usize| (frame as f64 * arguments.frame_duration * 1e6).round() / 1e6;
    let timed = words.iter().zip(spans).map(|(word, span)| Timed {
        word,
        start: seconds(span.frames.start),
        end: seconds(span.frames.end),
        confidence: span.confidence,
    });
    let timed: Vec<_> = timed.collect();

    if let Some(file) = &arguments.plot {
        files::write(file, plot::draw(&recording, &vocabulary, &path, &timed, seconds(path.len())).as_bytes())?;
    }
    let name = sources.emissions.file_stem().unwrap_or_default().to_string_lossy();
    let text = format.write(&timed, &transcript, &name, &processor.name);
    let wildcards = words.iter().filter(|word| word.letters.is_none()).count();
    let summary = format!("{} aligned {} words, {wildcards} of them as wildcards", processor.name, words.len());
    let Some(file) = &arguments.output else {
        eprintln!("{summary}");
        return Ok(text);
    };
    files::write(file, format!("{text}\n").as_bytes()).map(|()| summary)
}

fn find_path(recording: &Recording, options: Options, processor: &Processor) -> Result<(Vec<i64>, Vec<f64>)> {
    let (frames, labels, elements) = (recording.frames, recording.target.len(), &recording.emissions.elements);
    let _progress = (frames * labels >= LONG_RUN)
        .then(|| Progress::of_one(format!("aligning {labels} labels to {frames} frames")))
        .transpose()?;
    let input = processor.upload(elements)?;
    let (mut path, mut scores) =
        (processor.zeros(DType::I64, frames)?, processor.zeros(elements.dtype.math(), frames)?);
    align(
        &recording.batch(input.view()),
        options,
        path.view_mut(),
        scores.view_mut(),
        Default::default(),
        &processor.stream,
    )?;
    processor.stream.check()?;
    let scores = scores.download()?;
    Ok((path.download()?.as_slice().to_vec(), (0..frames).map(|frame| scores.get(frame)).collect()))
}
