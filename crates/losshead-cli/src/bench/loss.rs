//! What the benchmarks of all losses share.

use super::{Arguments, Row, timing};
use crate::processor::Processor;
use anyhow::Result;
use losshead::{DType, Sku, View, ViewMut};
use rand::prelude::*;

/// A planned loss.
pub struct Workload {
    pub name: String,
    pub sku: Sku,
    /// Microseconds that planning took.
    pub planning: f64,
    pub workspace_bytes: usize,
    /// Elements in the input.
    pub elements: usize,
    /// The share of them that is read.
    pub read: f64,
    /// Microseconds that the longest chain of dependent steps must take.
    pub latency: f64,
}

impl Workload {
    /// Times `fused(input, loss, gradient, workspace)`, whose views are flat, on normal inputs. Without a
    /// workspace it makes the easy call.
    pub fn measure(
        self,
        arguments: &Arguments,
        processor: &Processor,
        fused: impl Fn(View, ViewMut, ViewMut, Option<ViewMut>) -> losshead::Result,
    ) -> Result<Row> {
        let Self { name, sku, planning, workspace_bytes, elements, read, latency } = self;
        let dtype = sku.dtype;
        let (mut workspace, mut loss) =
            (processor.zeros(DType::U8, workspace_bytes)?, processor.zeros(dtype.math(), 1)?);
        let copies = timing::copies(2 * elements * dtype.size());
        let mut gradients = (0..copies).map(|_| processor.zeros(dtype, elements)).collect::<Result<Vec<_>>>()?;
        let inputs = processor.normal(dtype, elements, arguments.spread, copies, &mut SmallRng::seed_from_u64(1))?;

        let mut run = |copy: usize, is_planned: bool| {
            let workspace = is_planned.then(|| workspace.view_mut());
            Ok(fused(inputs[copy].view(), loss.view_mut(), gradients[copy].view_mut(), workspace)?)
        };
        let first_run = timing::first_run(processor, || run(0, true))?;
        let times = timing::steady(processor, copies, &mut |copy| run(copy, true))?;
        let easy = timing::wall(processor, copies, |copy| run(copy, false))?;
        let memory = (1.0 + read) / 2.0 * timing::traffic_time(processor, 2 * elements * dtype.size())?;
        Ok(Row {
            workload: format!("{name} {dtype}"),
            sku: sku.to_string(),
            time: times.processor,
            floor: memory.max(latency),
            bound: if memory >= latency { "memory" } else { "latency" },
            workspace_bytes,
            first_call: planning + first_run,
            host: times.host,
            easy,
            cudnn: None,
        })
    }
}
