//! The CTC workloads.

use super::loss::Workload;
use super::timing::microseconds;
use super::{Arguments, Benchmark, Row, parse_sizes};
use crate::elements::Elements;
use crate::processor::Processor;
use anyhow::{Result, bail};
use losshead::Device;
use losshead::ctc::{Batch, Options, Plan, Problem, Targets};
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
        match parse_sizes(text)?[..] {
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

impl Benchmark for Shape {
    fn measure(&self, arguments: &Arguments, processor: &Processor) -> Result<Row> {
        let (Self([frames, batch, classes, labels]), stream) = (*self, &processor.stream);
        let (dtype, targets) = (arguments.loss_dtype(), Targets::Padded { width: labels });
        let problem = Problem { dtype, frames, batch, classes, targets, options: Options::default() };
        let (plan, planning) = microseconds(|| Plan::new(problem, stream.device(), arguments.preference()));
        let plan = plan?;

        let mut rng = SmallRng::seed_from_u64(0);
        let targets: Vec<_> = (0..batch * labels).map(|_| rng.random_range(1..classes as i64)).collect();
        let shares = arguments.shares(batch, &mut rng);
        let lengths =
            |full: usize| Elements::new(&shares.iter().map(|share| (full as f64 * share) as i64).collect::<Vec<_>>());
        let targets = processor.upload(&Elements::new(&targets))?;
        let (input_lengths, target_lengths) =
            (processor.upload(&lengths(frames))?, processor.upload(&lengths(labels))?);

        let workload = Workload {
            name: self.to_string(),
            sku: plan.sku(),
            planning,
            workspace_bytes: plan.workspace_size(),
            elements: frames * batch * classes,
            read: shares.iter().sum::<f64>() / batch as f64,
            latency: if stream.device() == Device::Cpu { 0.0 } else { frames as f64 * FRAME_LATENCY },
        };
        let sizes = [frames, batch, classes];
        let strides =
            if arguments.batch_major { [classes, frames * classes, 1] } else { [batch * classes, classes, 1] };
        workload.measure(arguments, processor, |input, loss, gradient, workspace| {
            let tensors = Batch {
                input: input.strided(sizes, strides),
                targets: targets.view().shaped([batch, labels]),
                input_lengths: input_lengths.view(),
                target_lengths: target_lengths.view(),
            };
            plan.fused(&tensors, None, loss, gradient.strided(sizes, strides), workspace, stream)
        })
    }
}
