//! The CTC workloads.

use super::loss::Workload;
use super::timing::{microseconds, wall};
use super::{Arguments, Benchmark, Row, parse_sizes};
use crate::elements::Elements;
use crate::processor::{Buffer, Processor};
use anyhow::{Result, bail};
use losshead::ctc::{Batch, Options, Plan, Problem, Targets, loss_and_gradient};
use losshead::{Backend, DType, Device, Precision, Preference, Reduction, View};
use rand::prelude::*;
use std::fmt;
use std::str::FromStr;

/// Frames, batch, classes and labels.
#[derive(Clone, Copy)]
pub struct Shape(pub [usize; 4]);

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
pub const FRAME_LATENCY: f64 = 0.016;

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

impl Shape {
    pub fn problem(self, dtype: DType) -> Problem {
        let Self([frames, batch, classes, width]) = self;
        Problem { dtype, frames, batch, classes, targets: Targets::Padded { width }, options: Options::default() }
    }

    /// Padded targets and both lengths, with the share of the frames that is used.
    pub fn integers(self, arguments: &Arguments) -> ([Vec<i64>; 3], f64) {
        let (Self([frames, batch, classes, labels]), mut rng) = (self, SmallRng::seed_from_u64(0));
        let targets = (0..batch * labels).map(|_| rng.random_range(1..classes as i64)).collect();
        let shares = arguments.shares(batch, &mut rng);
        let lengths = |full: usize| shares.iter().map(|share| (full as f64 * share) as i64).collect();
        ([targets, lengths(frames), lengths(labels)], shares.iter().sum::<f64>() / batch as f64)
    }
}

/// What [`Shape::integers`] gives, on the processor.
pub fn upload(integers: &[Vec<i64>; 3], processor: &Processor) -> Result<[Buffer; 3]> {
    let [targets, input_lengths, target_lengths] = integers.each_ref().map(|it| processor.upload(&Elements::new(it)));
    Ok([targets?, input_lengths?, target_lengths?])
}

/// cuDNN's wall time on one time-major buffer, if it is there and takes the problem. With a sum for
/// the reduction, our kernels after it find only padding to clear.
fn cudnn_time(
    mut problem: Problem,
    deterministic: bool,
    integers: &[Vec<i64>; 3],
    processor: &Processor,
) -> Result<Option<f64>> {
    problem.options.reduction = Reduction::Sum;
    let (Problem { dtype, frames, batch, classes, .. }, stream) = (problem, &processor.stream);
    let preference = Preference::default().with_backend(Backend::Cudnn).with_precision(Precision::Reduced);
    let Ok(plan) = Plan::new(problem, stream.device(), preference.with_determinism(deterministic)) else {
        return Ok(None);
    };
    let (shape, elements) = ([frames, batch, classes], frames * batch * classes);
    let input = processor.normal(dtype, elements, 1.0, 1, &mut SmallRng::seed_from_u64(1))?.remove(0);
    let (mut loss, mut gradient) = (processor.zeros(dtype, 1)?, processor.zeros(dtype, elements)?);
    let mut workspace = processor.zeros(DType::U8, plan.workspace_size())?;
    let [targets, input_lengths, target_lengths] = integers.each_ref().map(View::from);
    let targets = targets.shaped([batch, integers[0].len() / batch]);
    let tensors = Batch { input: input.view().shaped(shape), targets, input_lengths, target_lengths };
    let time = wall(processor, 1, |_| {
        let gradient = gradient.view_mut().shaped(shape);
        Ok(plan.fused(&tensors, None, loss.view_mut(), gradient, workspace.view_mut(), stream)?)
    });
    time.map(Some)
}

impl Benchmark for Shape {
    fn measure(&self, arguments: &Arguments, processor: &Processor) -> Result<Row> {
        let (Self([frames, batch, classes, labels]), stream) = (*self, &processor.stream);
        let problem = self.problem(arguments.loss_dtype());
        let (plan, planning) = microseconds(|| Plan::new(problem, stream.device(), arguments.preference()));
        let plan = plan?;

        let (integers, read) = self.integers(arguments);
        let [targets, input_lengths, target_lengths] = upload(&integers, processor)?;

        let workload = Workload {
            name: self.to_string(),
            sku: plan.sku(),
            planning,
            workspace_bytes: plan.workspace_size(),
            elements: frames * batch * classes,
            read,
            latency: if stream.device() == Device::Cpu { 0.0 } else { frames as f64 * FRAME_LATENCY },
        };
        let sizes = [frames, batch, classes];
        let strides =
            if arguments.batch_major { [classes, frames * classes, 1] } else { [batch * classes, classes, 1] };
        let row = workload.measure(arguments, processor, |input, loss, gradient, workspace| {
            let tensors = Batch {
                input: input.strided(sizes, strides),
                targets: targets.view().shaped([batch, labels]),
                input_lengths: input_lengths.view(),
                target_lengths: target_lengths.view(),
            };
            let gradient = gradient.strided(sizes, strides);
            match workspace {
                Some(workspace) => plan.fused(&tensors, None, loss, gradient, workspace, stream),
                None => loss_and_gradient(&tensors, problem.options, loss, gradient, stream),
            }
        })?;
        let peer = |deterministic| {
            let time = cudnn_time(problem, deterministic, &integers, processor);
            time.inspect_err(|error| eprintln!("note: cuDNN was not timed: {error:#}")).ok().flatten()
        };
        Ok(Row { cudnn: [true, false].into_iter().filter_map(peer).reduce(f64::min), ..row })
    }
}
