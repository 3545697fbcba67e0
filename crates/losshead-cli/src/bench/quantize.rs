//! The quantising workloads, to E4M3 with a scale for each row.

use super::timing::{self, microseconds};
use super::{Arguments, Benchmark, Row, parse_sizes};
use crate::processor::Processor;
use anyhow::{Result, bail};
use losshead::DType;
use losshead::matmul::Scaling;
use losshead::quantize::{Plan, Problem, quantize};
use rand::prelude::*;
use std::fmt;
use std::str::FromStr;

/// Rows and columns.
#[derive(Clone, Copy)]
pub struct Shape([usize; 2]);

/// Decoding, a long prompt, blocks of 128, and one scale for a whole tensor.
pub const STANDARD: [Shape; 4] = [Shape([16, 4096]), Shape([8192, 4096]), Shape([262144, 128]), Shape([1, 1 << 25])];

impl FromStr for Shape {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        match parse_sizes(text)?[..] {
            [rows @ (1..), columns @ (1..)] => Ok(Self([rows, columns])),
            _ => bail!("expected two sizes, each at least one"),
        }
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "quantize M={} K={}", self.0[0], self.0[1])
    }
}

impl Benchmark for Shape {
    fn measure(&self, arguments: &Arguments, processor: &Processor) -> Result<Row> {
        let (Self(shape @ [rows, columns]), stream) = (*self, &processor.stream);
        let (input, output) = (arguments.product_dtype(processor), DType::F8E4M3);
        let problem = Problem { input, output, shape: [1, rows, columns], scaling: Scaling::Row };
        let (plan, planning) = microseconds(|| Plan::new(problem, stream.device(), arguments.preference()));
        let (plan, elements) = (plan?, rows * columns);

        let bytes = elements * (input.size() + output.size());
        let (copies, rng) = (timing::copies(bytes), &mut SmallRng::seed_from_u64(0));
        let mut outputs = (0..copies).map(|_| processor.zeros(output, elements)).collect::<Result<Vec<_>>>()?;
        let inputs = processor.normal(input, elements, arguments.spread, copies, rng)?;
        let mut scales = processor.zeros(DType::F32, rows)?;
        let mut workspace = processor.zeros(DType::U8, plan.workspace_size())?;
        let mut run = |copy: usize, is_planned: bool| {
            let (input, output) = (inputs[copy].view().shaped(shape), outputs[copy].view_mut().shaped(shape));
            Ok(match is_planned {
                true => plan.run(input, output, scales.view_mut(), workspace.view_mut(), stream),
                false => quantize(input, problem.scaling, output, scales.view_mut(), stream),
            }?)
        };
        let first_run = timing::first_run(processor, || run(0, true))?;
        let times = timing::steady(processor, copies, &mut |copy| run(copy, true))?;
        Ok(Row {
            workload: format!("{self} {input}"),
            sku: plan.sku().to_string(),
            time: times.processor,
            floor: timing::traffic_time(processor, bytes)?,
            bound: "memory",
            workspace_bytes: plan.workspace_size(),
            first_call: planning + first_run,
            host: times.host,
            easy: timing::wall(processor, copies, |copy| run(copy, false))?,
            cudnn: None,
        })
    }
}
