//! `losshead bench`. `docs/performance.md` describes the method.

mod align;
pub mod ctc;
pub mod entropy;
#[cfg(feature = "cuda")]
mod gpu_timing;
mod head;
mod loss;
pub mod margin;
pub mod matmul;
mod quantize;
mod timing;

use crate::elements::Float;
use crate::processor::{Processor, parse_device};
use crate::progress::Progress;
use anyhow::{Context, Result};
use losshead::cpu::InstructionSet;
use losshead::{DType, Device, Preference};
use rand::{Rng, RngExt};
use serde::Serialize;

#[derive(clap::Args)]
pub struct Arguments {
    /// Time these operations at their standard sizes [default: all, unless sizes are given]
    #[arg(value_enum)]
    operations: Vec<Operation>,
    /// cpu, cuda or cuda:N [default: the GPU if there is one]
    #[arg(long, value_parser = parse_device)]
    device: Option<Device>,
    /// Time CTC at this size; may be repeated
    #[arg(long, value_name = "FRAMES,BATCH,CLASSES,LABELS")]
    ctc: Vec<ctc::Shape>,
    /// Time multilabel margin at this size; may be repeated
    #[arg(long, value_name = "ROWS,CLASSES,LABELS")]
    margin: Vec<margin::Shape>,
    /// Time cross-entropy at this size; may be repeated
    #[arg(long, value_name = "ROWS,CLASSES")]
    cross_entropy: Vec<entropy::Shape>,
    /// Time the CTC head at this size; may be repeated
    #[arg(long, value_name = "FRAMES,BATCH,HIDDEN,CLASSES,LABELS")]
    linear_ctc: Vec<head::CtcShape>,
    /// Time the cross-entropy head at this size; may be repeated
    #[arg(long, value_name = "ROWS,HIDDEN,CLASSES")]
    linear_cross_entropy: Vec<head::EntropyShape>,
    /// Time alignment at this size; may be repeated
    #[arg(long, value_name = "FRAMES,BATCH,CLASSES,LABELS")]
    align: Vec<align::Shape>,
    /// Time a linear layer with a bias at this size; may be repeated
    #[arg(long, value_name = "M,N,K")]
    matmul: Vec<matmul::Shape>,
    /// Time quantising at this size; may be repeated
    #[arg(long, value_name = "ROWS,COLUMNS")]
    quantize: Vec<quantize::Shape>,
    /// The type of the input [default: f32, but on a GPU bf16 for all except CTC, margin and alignment]
    #[arg(long, value_enum)]
    dtype: Option<Float>,
    /// Give matmul E4M3 factors; --dtype is then its output's
    #[arg(long)]
    fp8: bool,
    /// Give samples random lengths, from half of the full ones up, or ignore half the rows
    #[arg(long)]
    ragged: bool,
    /// Lay CTC's input out as [batch, frames, classes]
    #[arg(long)]
    batch_major: bool,
    /// Make margin's targets as wide as their labels, not as the classes
    #[arg(long)]
    narrow: bool,
    /// The standard deviation of the inputs
    #[arg(long, default_value_t = 1.0)]
    spread: f64,
    /// The CPU's instructions, from those that `losshead info` lists [default: the fastest]
    #[arg(long, value_parser = parse_instructions)]
    instructions: Option<InstructionSet>,
    /// Take the winners that `losshead tune` stored
    #[arg(long)]
    tuned: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Operation {
    Ctc,
    Margin,
    CrossEntropy,
    LinearCtc,
    LinearCrossEntropy,
    Align,
    Matmul,
    Quantize,
}

/// An operation at one size.
trait Benchmark: std::fmt::Display {
    fn measure(&self, arguments: &Arguments, processor: &Processor) -> Result<Row>;
}

impl Arguments {
    fn benchmarks(&self, device: Device) -> Vec<&dyn Benchmark> {
        fn listed<B: Benchmark>(shapes: &[B]) -> Vec<&dyn Benchmark> {
            shapes.iter().map(|shape| shape as _).collect()
        }
        let given = [
            listed(&self.ctc),
            listed(&self.margin),
            listed(&self.cross_entropy),
            listed(&self.linear_ctc),
            listed(&self.linear_cross_entropy),
            listed(&self.align),
            listed(&self.matmul),
            listed(&self.quantize),
        ]
        .concat();
        let takes_all = given.is_empty() && self.operations.is_empty();
        let on_cpu = device == Device::Cpu;
        let standard = [
            (Operation::Ctc, listed(&ctc::STANDARD)),
            (Operation::Margin, listed(&margin::STANDARD)),
            (Operation::CrossEntropy, listed(if on_cpu { &entropy::FOR_CPU } else { &entropy::FOR_GPU })),
            (Operation::LinearCtc, listed(if on_cpu { &head::CTC_FOR_CPU } else { &head::CTC_FOR_GPU })),
            (
                Operation::LinearCrossEntropy,
                listed(if on_cpu { &head::ENTROPY_FOR_CPU } else { &head::ENTROPY_FOR_GPU }),
            ),
            (Operation::Align, listed(&align::STANDARD)),
            (Operation::Matmul, listed(if on_cpu { &matmul::FOR_CPU } else { &matmul::FOR_GPU })),
            (Operation::Quantize, listed(&quantize::STANDARD)),
        ];
        let chosen = standard.into_iter().filter(|(operation, _)| takes_all || self.operations.contains(operation));
        chosen.flat_map(|(_, shapes)| shapes).chain(given).collect()
    }

    fn loss_dtype(&self) -> DType {
        self.dtype.map_or(DType::F32, DType::from)
    }

    fn product_dtype(&self, processor: &Processor) -> DType {
        self.dtype.map_or(if processor.stream.device() == Device::Cpu { DType::F32 } else { DType::Bf16 }, DType::from)
    }

    fn preference(&self) -> Preference {
        let mut preference = Preference::default().with_tuning(self.tuned);
        preference.instruction_set = self.instructions;
        preference
    }

    /// How much of the full lengths each sample has.
    fn shares(&self, samples: usize, rng: &mut impl Rng) -> Vec<f64> {
        (0..samples).map(|sample| if self.ragged && sample > 0 { rng.random_range(0.5..1.0) } else { 1.0 }).collect()
    }
}

fn parse_sizes(text: &str) -> Result<Vec<usize>> {
    Ok(text.split(',').map(|size| size.trim().parse()).collect::<Result<_, _>>()?)
}

fn parse_instructions(text: &str) -> Result<InstructionSet> {
    InstructionSet::available().find(|set| set.to_string() == text).context("`losshead info` does not list it")
}

/// One workload's figures. Times are in microseconds.
#[derive(Serialize)]
struct Row {
    workload: String,
    sku: String,
    /// The processor's time; for a loss, with its gradient.
    time: f64,
    floor: f64,
    /// What sets the floor.
    bound: &'static str,
    workspace_bytes: usize,
    /// Planning, with any compiling, and one run.
    first_call: f64,
    /// The host's time to queue a GPU run.
    host: Option<f64>,
    /// The wall time of the easy call, with the default preference.
    easy: f64,
    /// The time of cuDNN's faster CTC algorithm, where it takes the problem.
    cudnn: Option<f64>,
}

#[derive(Serialize)]
struct Report {
    device: String,
    /// The host's time to launch an empty kernel.
    launch: Option<f64>,
    rows: Vec<Row>,
}

pub fn run(arguments: &Arguments) -> Result<String> {
    let processor = Processor::open(arguments.device)?;
    let shapes = arguments.benchmarks(processor.stream.device());
    let progress = Progress::new(shapes.len())?;
    let row = |(index, shape): (usize, &&dyn Benchmark)| {
        progress.start(index, shape);
        shape.measure(arguments, &processor).with_context(|| shape.to_string())
    };
    let rows = shapes.iter().enumerate().map(row).collect::<Result<_>>()?;
    let report = Report { launch: timing::launch_cost(&processor)?, device: processor.name, rows };
    Ok(if arguments.json { serde_json::to_string_pretty(&report)? } else { report.table() })
}

impl Report {
    fn table(&self) -> String {
        let optional = |time: Option<f64>| time.map_or("-".into(), |time| format!("{time:.1}"));
        let width = self.rows.iter().map(|row| row.workload.len()).fold("workload".len(), usize::max);
        let mut lines = vec![
            format!("{}: microseconds, with the gradient for a loss", self.device),
            format!(
                "{:<width$}{:>10}{:>10}  {:<8}{:>8}{:>12}{:>12}{:>15}{:>10}",
                "workload", "time", "floor", "bound", "host", "easy call", "first call", "workspace MiB", "cuDNN"
            ),
        ];
        for Row { workload, time, floor, bound, workspace_bytes, first_call, host, easy, cudnn, .. } in &self.rows {
            let (host, cudnn) = (optional(*host), optional(*cudnn));
            let workspace = *workspace_bytes as f64 / f64::from(1 << 20);
            lines.push(format!(
                "{workload:<width$}{time:>10.1}{floor:>10.1}  {bound:<8}{host:>8}\
                 {easy:>12.1}{first_call:>12.0}{workspace:>15.1}{cudnn:>10}"
            ));
        }
        lines.extend(self.launch.map(|launch| format!("An empty launch costs the host {launch:.1}.")));
        lines.join("\n")
    }
}
