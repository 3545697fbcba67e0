//! The workloads of the fused heads: the loss, and the gradients of the input and the weight.

use super::timing::{self, microseconds};
use super::{Arguments, Benchmark, Row, ctc, entropy, matmul, parse_sizes};
use crate::processor::{Buffer, Processor};
use anyhow::{Result, bail};
use losshead::head::{HeadLoss, Layer, Plan, Problem, Request, linear_cross_entropy, linear_ctc_loss};
use losshead::{DType, Device, View, cross_entropy};
use rand::prelude::*;
use std::fmt;
use std::str::FromStr;

/// Frames, batch, hidden, classes and labels.
#[derive(Clone, Copy)]
pub struct CtcShape([usize; 5]);

/// Rows, hidden and classes.
#[derive(Clone, Copy)]
pub struct EntropyShape([usize; 3]);

/// Word pieces, text recognition, and a multilingual vocabulary.
pub const CTC_FOR_GPU: [CtcShape; 3] =
    [CtcShape([250, 64, 512, 5000, 30]), CtcShape([40, 256, 128, 6625, 12]), CtcShape([750, 32, 1024, 32768, 100])];
pub const CTC_FOR_CPU: [CtcShape; 2] = [CtcShape([250, 16, 512, 5000, 30]), CTC_FOR_GPU[1]];
/// The last layers of three language models.
pub const ENTROPY_FOR_GPU: [EntropyShape; 3] =
    [EntropyShape([16384, 768, 50257]), EntropyShape([16384, 1024, 151936]), EntropyShape([8192, 4096, 128256])];
pub const ENTROPY_FOR_CPU: [EntropyShape; 1] = [EntropyShape([1024, 768, 50257])];
/// The floor is timed on up to this many rows, and scaled.
const FLOOR_ROWS: usize = 8192;

impl FromStr for CtcShape {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        match parse_sizes(text)?[..] {
            [frames @ (1..), batch @ (1..), hidden @ (1..), classes @ (2..), labels] => {
                Ok(Self([frames, batch, hidden, classes, labels]))
            }
            _ => bail!("expected five sizes, with at least one frame, one sample, one feature and two classes"),
        }
    }
}

impl FromStr for EntropyShape {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        text.parse::<matmul::Shape>().map(|shape| Self(shape.0))
    }
}

impl fmt::Display for CtcShape {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [frames, batch, hidden, classes, labels] = self.0;
        write!(f, "linear-ctc T={frames} B={batch} H={hidden} C={classes} L={labels}")
    }
}

impl fmt::Display for EntropyShape {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [rows, hidden, classes] = self.0;
        write!(f, "linear-cross-entropy N={rows} H={hidden} C={classes}")
    }
}

/// A head's tensors, but for the labels.
struct Head {
    name: String,
    shape: [usize; 3],
    classes: usize,
    features: Buffer,
    weight: Buffer,
}

impl Head {
    fn new(
        name: String,
        shape: [usize; 3],
        classes: usize,
        arguments: &Arguments,
        processor: &Processor,
    ) -> Result<Self> {
        let (dtype, rng, hidden) = (arguments.product_dtype(processor), &mut SmallRng::seed_from_u64(1), shape[2]);
        let features = processor
            .normal(dtype, shape.into_iter().fold(1, usize::saturating_mul), arguments.spread, 1, rng)?
            .remove(0);
        let weight =
            processor.normal(dtype, classes.saturating_mul(hidden), (hidden as f64).sqrt().recip(), 1, rng)?.remove(0);
        Ok(Self { name, shape, classes, features, weight })
    }

    fn input(&self) -> View<'_> {
        self.features.view().shaped(self.shape)
    }

    fn request<'a>(&self, [loss, of_input, of_weight]: &'a mut [Buffer; 3]) -> Request<'a> {
        Request {
            loss: Some(loss.view_mut()),
            input_gradient: Some(of_input.view_mut().shaped(self.shape)),
            weight_gradient: Some(of_weight.view_mut().shaped([self.classes, self.shape[2]])),
            ..Request::default()
        }
    }

    /// `kept` is the share of the rows that is projected.
    fn measure<L: HeadLoss>(
        &self,
        loss: L,
        batch: &L::Batch<'_>,
        easy: impl Fn(Layer, Request) -> losshead::Result,
        kept: f64,
        arguments: &Arguments,
        processor: &Processor,
    ) -> Result<Row> {
        let (&Self { shape: [first, second, hidden], classes, .. }, dtype, stream) =
            (self, self.input().dtype(), &processor.stream);
        let mut outputs = [
            processor.zeros(dtype.math(), 1)?,
            processor.zeros(dtype, first * second * hidden)?,
            processor.zeros(dtype, classes * hidden)?,
        ];
        let layer = Layer { weight: self.weight.view().shaped([classes, hidden]), bias: None };
        let problem = Problem::of(loss, layer, &mut self.request(&mut outputs), stream)?;
        let (plan, planning) = microseconds(|| Plan::new(problem, stream.device(), arguments.preference()));
        let plan = plan?;
        let mut workspace = processor.zeros(DType::U8, plan.workspace_size())?;
        let mut run = || Ok(plan.run(batch, layer, self.request(&mut outputs), workspace.view_mut(), stream)?);
        let first_run = timing::first_run(processor, &mut run)?;
        // A graph would keep the rows that do not count.
        let time = timing::wall(processor, 1, |_| run())?;
        Ok(Row {
            workload: format!("{} {dtype}", self.name),
            sku: plan.sku().to_string(),
            time,
            floor: floor([((first * second) as f64 * kept).ceil() as usize, hidden, classes], arguments, processor)?,
            bound: "gemm",
            workspace_bytes: plan.workspace_size(),
            first_call: planning + first_run,
            host: None,
            easy: timing::wall(processor, 1, |_| Ok(easy(layer, self.request(&mut outputs))?))?,
            cudnn: None,
        })
    }
}

/// Three bare, aligned products, and on a GPU one read and one write of the logits.
fn floor([rows, hidden, classes]: [usize; 3], arguments: &Arguments, processor: &Processor) -> Result<f64> {
    let [m, k, n] = [rows.clamp(1, FLOOR_ROWS), hidden, classes].map(|size| size.next_multiple_of(64));
    let products = [[m, n, k], [m, k, n], [n, k, m]].map(|sizes| matmul::Shape(sizes).bare_time(arguments, processor));
    let mut time = products.into_iter().sum::<Result<f64>>()?;
    if processor.stream.device() != Device::Cpu {
        time += timing::traffic_time(processor, 2 * m * n * arguments.product_dtype(processor).size())?;
    }
    Ok(time * rows as f64 / m as f64)
}

impl Benchmark for CtcShape {
    fn measure(&self, arguments: &Arguments, processor: &Processor) -> Result<Row> {
        let Self([frames, batch, hidden, classes, labels]) = *self;
        let head = Head::new(self.to_string(), [frames, batch, hidden], classes, arguments, processor)?;
        let (integers, kept) = ctc::Shape([frames, batch, classes, labels]).integers(arguments);
        let buffers = ctc::upload(&integers, processor)?;
        let (targets, input_lengths, target_lengths) =
            (buffers[0].view().shaped([batch, labels]), buffers[1].view(), buffers[2].view());
        let batch = losshead::ctc::Batch { input: head.input(), targets, input_lengths, target_lengths };
        let easy = |layer: Layer, request: Request| {
            linear_ctc_loss(&batch, Default::default(), layer, request, Default::default(), &processor.stream)
        };
        head.measure(losshead::ctc::Problem::of(&batch, Default::default())?, &batch, easy, kept, arguments, processor)
    }
}

impl Benchmark for EntropyShape {
    fn measure(&self, arguments: &Arguments, processor: &Processor) -> Result<Row> {
        let Self([rows, hidden, classes]) = *self;
        let head = Head::new(self.to_string(), [1, rows, hidden], classes, arguments, processor)?;
        let (targets, kept) = entropy::targets([rows, classes], arguments, processor)?;
        let batch = cross_entropy::Batch { input: head.input(), targets: targets.view(), weights: None };
        let easy = |layer: Layer, request: Request| {
            linear_cross_entropy(&batch, Default::default(), layer, request, Default::default(), &processor.stream)
        };
        head.measure(cross_entropy::Problem::of(&batch, Default::default())?, &batch, easy, kept, arguments, processor)
    }
}
