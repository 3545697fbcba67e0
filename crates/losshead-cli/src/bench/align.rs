//! The alignment workloads.

use super::timing::{self, microseconds};
use super::{Arguments, Benchmark, Row, ctc};
use crate::processor::Processor;
use anyhow::Result;
use losshead::align::{Options, Plan, Problem, align};
use losshead::ctc::Batch;
use losshead::ctc::InputKind;
use losshead::{DType, Device};
use rand::prelude::*;
use std::fmt;
use std::str::FromStr;

/// CTC's sizes.
#[derive(Clone, Copy)]
pub struct Shape(ctc::Shape);

/// A sentence, a minute, ten minutes, an hour, and a batch of sentences.
pub const STANDARD: [Shape; 5] = [
    Shape(ctc::Shape([500, 1, 32, 100])),
    Shape(ctc::Shape([3000, 1, 32, 800])),
    Shape(ctc::Shape([30_000, 1, 32, 8000])),
    Shape(ctc::Shape([180_000, 1, 32, 50_000])),
    Shape(ctc::Shape([500, 64, 32, 100])),
];

impl FromStr for Shape {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        text.parse().map(Self)
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0.to_string().replace("ctc", "align"))
    }
}

impl Benchmark for Shape {
    fn measure(&self, arguments: &Arguments, processor: &Processor) -> Result<Row> {
        let (ctc::Shape([frames, batch, classes, labels]), dtype, stream) =
            (self.0, arguments.loss_dtype(), &processor.stream);
        let problem = Problem {
            dtype,
            frames,
            batch,
            classes,
            targets: self.0.problem(dtype).targets,
            options: Options { input_kind: InputKind::LogProbs, ..Options::default() },
        };
        let (plan, planning) = microseconds(|| Plan::new(problem, stream.device(), arguments.preference()));
        let (plan, elements) = (plan?, frames * batch * classes);
        let [targets, input_lengths, target_lengths] = ctc::upload(&self.0.integers(arguments).0, processor)?;
        let input = processor.normal(dtype, elements, arguments.spread, 1, &mut SmallRng::seed_from_u64(1))?.remove(0);
        let tensors = Batch {
            input: input.view().shaped([frames, batch, classes]),
            targets: targets.view().shaped([batch, labels]),
            input_lengths: input_lengths.view(),
            target_lengths: target_lengths.view(),
        };
        let (mut path, mut scores) =
            (processor.zeros(DType::I64, batch * frames)?, processor.zeros(dtype.math(), batch * frames)?);
        let mut workspace = processor.zeros(DType::U8, plan.workspace_size())?;
        // Its callers wait for each path.
        let mut run = |is_planned: bool| {
            let (path, scores) = (path.view_mut().shaped([batch, frames]), scores.view_mut().shaped([batch, frames]));
            timing::first_run(processor, || match is_planned {
                true => Ok(plan.run(&tensors, path, scores, workspace.view_mut(), stream)?),
                false => Ok(align(&tensors, problem.options, path, scores, Default::default(), stream)?),
            })
        };
        let first_run = run(true)?;
        let [time, easy] = [true, false].map(|is_planned| timing::wall(processor, 1, |_| run(is_planned).map(drop)));
        // Of log-probabilities, only the blank and the labels are read.
        let memory = timing::traffic_time(processor, frames * batch * classes.min(labels + 1) * dtype.size())?;
        let latency = if stream.device() == Device::Cpu { 0.0 } else { 2.0 * frames as f64 * ctc::FRAME_LATENCY };
        Ok(Row {
            workload: format!("{self} {dtype}"),
            sku: plan.sku().to_string(),
            time: time?,
            floor: memory.max(latency),
            bound: if memory >= latency { "memory" } else { "latency" },
            workspace_bytes: plan.workspace_size(),
            first_call: planning + first_run,
            host: None,
            easy: easy?,
            cudnn: None,
        })
    }
}
