//! The multilabel margin workloads.

use super::loss::Workload;
use super::timing::microseconds;
use super::{Arguments, Benchmark, Row, parse_sizes};
use crate::elements::Elements;
use crate::processor::Processor;
use anyhow::{Context, Result, bail};
use losshead::multilabel_margin::{Batch, Plan, Problem, loss_and_gradient};
use losshead::{DType, Reduction};
use rand::prelude::*;
use std::fmt;
use std::str::FromStr;

/// Rows, classes and labels.
#[derive(Clone, Copy)]
pub struct Shape([usize; 3]);

/// Image tags at two sizes, medical codes, an extreme label space, and a quarter of all classes.
pub const STANDARD: [Shape; 5] = [
    Shape([256, 80, 3]),
    Shape([4096, 1000, 10]),
    Shape([1024, 8921, 16]),
    Shape([256, 32768, 64]),
    Shape([1024, 4096, 1024]),
];

impl FromStr for Shape {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        match parse_sizes(text)?[..] {
            [rows @ (1..), classes @ (1..), labels] if labels <= classes => Ok(Self([rows, classes, labels])),
            _ => bail!("expected three sizes, with at least one row and one class, and no more labels than classes"),
        }
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [rows, classes, labels] = self.0;
        write!(f, "margin N={rows} C={classes} P={labels}")
    }
}

impl Shape {
    pub fn problem(self, dtype: DType, narrow: bool) -> Problem {
        let Self([rows, classes, labels]) = self;
        Problem { dtype, rows, classes, width: if narrow { labels } else { classes }, reduction: Reduction::Mean }
    }
}

impl Benchmark for Shape {
    fn measure(&self, arguments: &Arguments, processor: &Processor) -> Result<Row> {
        let (Self([rows, classes, labels]), stream) = (*self, &processor.stream);
        let problem @ Problem { width, .. } = self.problem(arguments.loss_dtype(), arguments.narrow);
        let (plan, planning) = microseconds(|| Plan::new(problem, stream.device(), arguments.preference()));
        let plan = plan?;

        let mut rng = SmallRng::seed_from_u64(0);
        let mut targets: Vec<i64> = bytemuck::try_zeroed_vec(rows * width).ok().context("no room for the targets")?;
        targets.fill(-1);
        for (row, share) in arguments.shares(rows, &mut rng).into_iter().enumerate() {
            let chosen = rand::seq::index::sample(&mut rng, classes, (labels as f64 * share) as usize);
            targets[row * width..].iter_mut().zip(chosen).for_each(|(entry, class)| *entry = class as i64);
        }
        let targets = processor.upload(&Elements::new(&targets))?;

        let (name, sku, workspace_bytes) = (self.to_string(), plan.sku(), plan.workspace_size());
        let workload =
            Workload { name, sku, planning, workspace_bytes, elements: rows * classes, read: 1.0, latency: 0.0 };
        workload.measure(arguments, processor, |input, loss, gradient, workspace| {
            let batch = Batch { input: input.shaped([rows, classes]), targets: targets.view().shaped([rows, width]) };
            let gradient = gradient.shaped([rows, classes]);
            match workspace {
                Some(workspace) => plan.fused(&batch, None, loss, gradient, workspace, stream),
                None => loss_and_gradient(&batch, problem.reduction, loss, gradient, stream),
            }
        })
    }
}
