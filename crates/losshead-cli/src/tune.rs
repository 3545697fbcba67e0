//! `losshead tune`.

use crate::bench::{ctc, entropy, margin, matmul};
use crate::elements::Float;
use crate::processor::{Processor, parse_device};
use crate::progress::Progress;
use anyhow::{Context, Result};
use losshead::tune::{self, Entry, Race, Standing};
use losshead::{DType, Device, Precision, Preference};
use serde_json::json;
use std::fmt::Display;
use std::time::Instant;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    operation: Operation,
    /// cuda or cuda:N
    #[arg(long, global = true, value_parser = parse_device, default_value = "cuda")]
    device: Device,
    /// The type of the input [default: f32, but bf16 for cross-entropy and matmul]
    #[arg(long, global = true, value_enum)]
    dtype: Option<Float>,
    /// Allow TF32, FP8's fast accumulation and cuDNN's CTC
    #[arg(long, global = true)]
    reduced_precision: bool,
    /// Allow results that change from run to run
    #[arg(long, global = true)]
    nondeterministic: bool,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Operation {
    /// CTC loss from logits
    Ctc {
        #[arg(required = true, value_name = "FRAMES,BATCH,CLASSES,LABELS")]
        shapes: Vec<ctc::Shape>,
    },
    /// Multilabel margin loss
    Margin {
        #[arg(required = true, value_name = "ROWS,CLASSES,LABELS")]
        shapes: Vec<margin::Shape>,
        /// Targets are as wide as their labels, not as the classes; without it they get up to 16 labels
        #[arg(long)]
        narrow: bool,
    },
    /// Cross-entropy
    CrossEntropy {
        #[arg(required = true, value_name = "ROWS,CLASSES")]
        shapes: Vec<entropy::Shape>,
    },
    /// A linear layer with a bias
    Matmul {
        #[arg(required = true, value_name = "M,N,K")]
        shapes: Vec<matmul::Shape>,
        /// The factors are E4M3; --dtype is then the output's
        #[arg(long)]
        fp8: bool,
    },
}

struct Outcome {
    workload: String,
    seconds: f64,
    race: Race,
}

pub fn run(arguments: &Arguments) -> Result<String> {
    let processor = Processor::open(Some(arguments.device))?;
    let precision = if arguments.reduced_precision { Precision::Reduced } else { Precision::Full };
    let preference = Preference::default().with_precision(precision).with_determinism(!arguments.nondeterministic);
    let (stream, dtype) = (&processor.stream, |usual| arguments.dtype.map_or(usual, DType::from));
    let outcomes = match &arguments.operation {
        Operation::Ctc { shapes } => {
            each(shapes, |shape, step| tune::race(shape.problem(dtype(DType::F32)), preference, stream, step))
        }
        Operation::Margin { shapes, narrow } => {
            each(shapes, |shape, step| tune::race(shape.problem(dtype(DType::F32), *narrow), preference, stream, step))
        }
        Operation::CrossEntropy { shapes } => {
            each(shapes, |shape, step| tune::race(shape.problem(dtype(DType::Bf16)), preference, stream, step))
        }
        Operation::Matmul { shapes, fp8 } => {
            each(shapes, |shape, step| tune::race(shape.problem(dtype(DType::Bf16), *fp8), preference, stream, step))
        }
    }?;
    let file = tune::file().filter(|_| outcomes.iter().all(|outcome| outcome.race.is_saved));
    if arguments.json {
        let races: Vec<_> = outcomes.iter().map(Outcome::json).collect();
        let file = file.map(|path| path.display().to_string());
        return Ok(serde_json::to_string_pretty(&json!({ "device": processor.name, "file": file, "races": races }))?);
    }
    let ending = file.map_or(
        "The winners could not be saved: set LOSSHEAD_CACHE_DIR to a folder that can be written.".into(),
        |path| format!("The winners are in {}.", path.display()),
    );
    let tables = outcomes.iter().map(Outcome::table);
    Ok([processor.name].into_iter().chain(tables).chain([ending]).collect::<Vec<_>>().join("\n\n"))
}

fn each<Shape: Display>(
    shapes: &[Shape],
    race: impl Fn(&Shape, &mut dyn FnMut(usize, usize)) -> losshead::Result<Race>,
) -> Result<Vec<Outcome>> {
    let progress = Progress::new(shapes.len())?;
    let outcome = |(index, shape): (usize, &Shape)| {
        progress.start(index, shape);
        let start = Instant::now();
        let race = race(shape, &mut |done, all| progress.detail(format!("{shape}: {done} of {all} candidates")));
        Ok(Outcome {
            race: race.with_context(|| shape.to_string())?,
            workload: shape.to_string(),
            seconds: start.elapsed().as_secs_f64(),
        })
    };
    shapes.iter().enumerate().map(outcome).collect()
}

impl Outcome {
    fn verdict(&self, index: usize) -> String {
        match &self.race.entries[index].standing {
            _ if index == self.race.winner => "winner".into(),
            Standing::RuledOut(reason) => format!("ruled out: {reason}"),
            Standing::Dropped(reason) => format!("dropped: {reason}"),
            _ => String::new(),
        }
    }

    fn table(&self) -> String {
        let width = self.race.entries.iter().map(|entry| entry.name.len()).fold("candidate".len(), usize::max);
        let line = |name: &str, time: &str, error: &str, verdict: &str| {
            format!("{name:<width$}{time:>14}{error:>10}  {verdict}").trim_end().to_owned()
        };
        let row = |(index, Entry { name, microseconds, error, .. }): (usize, &Entry)| {
            let time = microseconds.map_or("-".into(), |time| format!("{time:.1}"));
            line(name, &time, &error.map_or("-".into(), |error| format!("{error:.1e}")), &self.verdict(index))
        };
        let head = [
            format!("{}, raced in {:.2} s", self.workload, self.seconds),
            line("candidate", "microseconds", "error", ""),
        ];
        head.into_iter().chain(self.race.entries.iter().enumerate().map(row)).collect::<Vec<_>>().join("\n")
    }

    fn json(&self) -> serde_json::Value {
        let entry = |(index, Entry { name, sku, microseconds, error, .. }): (usize, &Entry)| {
            let sku = sku.as_ref().map(ToString::to_string);
            json!({ "name": name, "sku": sku, "time": microseconds, "error": error, "verdict": self.verdict(index) })
        };
        let candidates: Vec<_> = self.race.entries.iter().enumerate().map(entry).collect();
        json!({ "workload": self.workload, "seconds": self.seconds, "winner": self.race.winner, "candidates": candidates })
    }
}
