//! The cross-entropy workloads.

use super::loss::Workload;
use super::timing::microseconds;
use super::{Arguments, Benchmark, Row, parse_sizes};
use crate::elements::Elements;
use crate::processor::{Buffer, Processor};
use anyhow::{Result, bail};
use losshead::DType;
use losshead::cross_entropy::{Batch, Options, Plan, Problem, loss_and_gradient};
use rand::prelude::*;
use std::fmt;
use std::str::FromStr;

/// Rows and classes.
#[derive(Clone, Copy)]
pub struct Shape([usize; 2]);

/// Image classes, and three language models' vocabularies.
pub const FOR_GPU: [Shape; 4] =
    [Shape([256, 1000]), Shape([16384, 50257]), Shape([8192, 32768]), Shape([8192, 128256])];
pub const FOR_CPU: [Shape; 4] = [Shape([256, 1000]), Shape([1024, 50257]), Shape([1024, 32768]), Shape([512, 128256])];

impl FromStr for Shape {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        match parse_sizes(text)?[..] {
            [rows @ (1..), classes @ (1..)] => Ok(Self([rows, classes])),
            _ => bail!("expected two sizes, with at least one row and one class"),
        }
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "cross-entropy N={} C={}", self.0[0], self.0[1])
    }
}

impl Shape {
    pub fn problem(self, dtype: DType) -> Problem {
        Problem { dtype, rows: [1, self.0[0]], classes: self.0[1], options: Options::default() }
    }
}

/// Random labels, and the share of them that is not ignored. A ragged batch ignores half.
pub fn targets([rows, classes]: [usize; 2], arguments: &Arguments, processor: &Processor) -> Result<(Buffer, f64)> {
    let (mut rng, ignored) = (SmallRng::seed_from_u64(0), Options::default().ignore_index);
    let label = |row| if arguments.ragged && row % 2 == 1 { ignored } else { rng.random_range(0..classes as i64) };
    let labels: Vec<_> = (0..rows).map(label).collect();
    let kept = labels.iter().filter(|&&label| label != ignored).count();
    Ok((processor.upload(&Elements::new(&labels))?, kept as f64 / rows as f64))
}

impl Benchmark for Shape {
    fn measure(&self, arguments: &Arguments, processor: &Processor) -> Result<Row> {
        let (problem, stream) = (self.problem(arguments.product_dtype(processor)), &processor.stream);
        let (plan, planning) = microseconds(|| Plan::new(problem, stream.device(), arguments.preference()));
        let (plan, (targets, read)) = (plan?, targets(self.0, arguments, processor)?);
        let (name, sku, workspace_bytes) = (self.to_string(), plan.sku(), plan.workspace_size());
        let workload =
            Workload { name, sku, planning, workspace_bytes, elements: self.0[0] * self.0[1], read, latency: 0.0 };
        workload.measure(arguments, processor, |input, loss, gradient, workspace| {
            let batch = Batch { input: input.shaped(self.0), targets: targets.view(), weights: None };
            let gradient = gradient.shaped(self.0);
            match workspace {
                Some(workspace) => plan.fused(&batch, None, loss, gradient, workspace, stream),
                None => loss_and_gradient(&batch, problem.options, loss, gradient, stream),
            }
        })
    }
}
