//! The CTC workloads.

use super::timing::{self, microseconds};
use super::{Arguments, Row};
use crate::elements::Elements;
use crate::processor::Processor;
use anyhow::{Result, bail};
use losshead::ctc::{Batch, Options, Plan, Problem, Targets};
use losshead::{DType, Device, Preference};
use rand::prelude::*;
use std::fmt;
use std::str::FromStr;

/// Frames, batch, classes and labels.
#[derive(Clone, Copy)]
pub struct Shape([usize; 4]);

/// Speech in characters and in word pieces, text recognition, a long recording, and one utterance.
pub const STANDARD: [Shape; 8] = [
    Shape([150, 64, 28, 40]),
    Shape([800, 32, 32, 200]),
    Shape([400, 64, 1024, 80]),
    Shape([250, 64, 5000, 30]),
    Shape([32, 256, 37, 10]),
    Shape([40, 256, 6625, 12]),
    Shape([4000, 8, 32, 1000]),
    Shape([500, 1, 32, 100]),
];

/// Microseconds for the least that a frame can take on a GPU: one shuffle and two dependent
/// operations, which are 32 cycles at 2 GHz.
const FRAME_LATENCY: f64 = 0.016;

impl FromStr for Shape {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.split(',').map(|size| size.trim().parse()).collect::<Result<Vec<_>, _>>()?[..] {
            [frames @ (1..), batch @ (1..), classes @ (2..), labels] => Ok(Self([frames, batch, classes, labels])),
            _ => bail!("expected four sizes, with at least one frame, one sample and two classes"),
        }
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [frames, batch, classes, labels] = self.0;
        write!(f, "ctc T={frames} B={batch} C={classes} L={labels}")
    }
}

pub fn measure(shape: Shape, arguments: &Arguments, preference: Preference, processor: &Processor) -> Result<Row> {
    let (Shape([frames, batch, classes, labels]), dtype) = (shape, DType::from(arguments.dtype));
    let (stream, targets) = (&processor.stream, Targets::Padded { width: labels });
    let problem = Problem { dtype, frames, batch, classes, targets, options: Options::default() };
    let (plan, planning) = microseconds(|| Plan::new(problem, stream.device(), preference));
    let (plan, elements) = (plan?, frames * batch * classes);
    let (mut workspace, mut loss) =
        (processor.zeros(DType::U8, plan.workspace_size())?, processor.zeros(dtype.math(), 1)?);
    let gradients: Result<Vec<_>> =
        (0..timing::copies(2 * elements * dtype.size())).map(|_| processor.zeros(dtype, elements)).collect();
    let mut gradients = gradients?;

    let mut rng = SmallRng::seed_from_u64(0);
    let logits = Elements::normal(dtype, elements, arguments.spread, &mut rng);
    let inputs = gradients.iter().map(|_| processor.upload(&logits)).collect::<Result<Vec<_>>>()?;
    let targets: Vec<_> = (0..batch * labels).map(|_| rng.random_range(1..classes as i64)).collect();
    let shares: Vec<_> = (0..batch)
        .map(|sample| if arguments.ragged && sample > 0 { rng.random_range(0.5..1.0) } else { 1.0 })
        .collect();
    let lengths =
        |full: usize| Elements::new(&shares.iter().map(|share| (full as f64 * share) as i64).collect::<Vec<_>>());
    let targets = processor.upload(&Elements::new(&targets))?;
    let (input_lengths, target_lengths) = (processor.upload(&lengths(frames))?, processor.upload(&lengths(labels))?);

    let sizes = [frames, batch, classes];
    let strides = if arguments.batch_major { [classes, frames * classes, 1] } else { [batch * classes, classes, 1] };
    let mut run = |copy: usize| {
        let tensors = Batch {
            input: inputs[copy].view().strided(sizes, strides),
            targets: targets.view().shaped([batch, labels]),
            input_lengths: input_lengths.view(),
            target_lengths: target_lengths.view(),
        };
        let gradient = gradients[copy].view_mut().strided(sizes, strides);
        Ok(plan.fused(&tensors, None, loss.view_mut(), gradient, workspace.view_mut(), stream)?)
    };
    stream.check()?;
    let (first, first_run) = microseconds(|| run(0).and_then(|()| Ok(stream.check()?)));
    first?;
    let times = timing::steady(processor, inputs.len(), &mut run)?;

    // Padding is written but not read.
    let moved = (1.0 + shares.iter().sum::<f64>() / batch as f64) / 2.0;
    let memory = moved * timing::copy_time(processor, &inputs, &mut gradients)?;
    let latency = if stream.device() == Device::Cpu { 0.0 } else { frames as f64 * FRAME_LATENCY };
    Ok(Row {
        workload: format!("{shape} {dtype}"),
        sku: plan.sku().to_string(),
        time: times.processor,
        floor: memory.max(latency),
        bound: if memory >= latency { "memory" } else { "latency" },
        workspace_bytes: plan.workspace_size(),
        first_call: planning + first_run,
        host: times.host,
    })
}
