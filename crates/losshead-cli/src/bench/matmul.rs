//! The matmul workloads: linear layers with a bias.

use super::timing::{self, microseconds};
use super::{Arguments, Benchmark, Row, parse_sizes};
use crate::elements::Elements;
use crate::processor::{Buffer, Processor};
use anyhow::{Result, bail};
use losshead::matmul::{Operands, Plan, Problem, Scaling, Storage, multiply};
use losshead::{DType, Device, Element, Preference};
use rand::prelude::*;
use std::fmt;
use std::str::FromStr;

/// M, N and K.
#[derive(Clone, Copy)]
pub struct Shape(pub [usize; 3]);

/// Decoding, a small layer, a large one, a cube, and GPT-2's odd vocabulary.
pub const FOR_GPU: [Shape; 5] = [
    Shape([16, 4096, 4096]),
    Shape([512, 1024, 1024]),
    Shape([4096, 12288, 3072]),
    Shape([8192, 8192, 8192]),
    Shape([4096, 50257, 768]),
];
/// The same, with the large ones cut to take under a second.
pub const FOR_CPU: [Shape; 5] =
    [FOR_GPU[0], FOR_GPU[1], Shape([256, 12288, 3072]), Shape([2048, 2048, 2048]), Shape([256, 50257, 768])];
/// A product that runs at a GPU's full rate.
const AT_FULL_RATE: Shape = Shape([4096, 8192, 4096]);

impl FromStr for Shape {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        match parse_sizes(text)?[..] {
            [m @ (1..), n @ (1..), k @ (1..)] => Ok(Self([m, n, k])),
            _ => bail!("expected three sizes, each at least one"),
        }
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [m, n, k] = self.0;
        write!(f, "matmul M={m} N={n} K={k}")
    }
}

impl Shape {
    pub fn problem(self, output: DType, fp8: bool) -> Problem {
        let Self([m, n, k]) = self;
        let mut problem = Problem::linear(if fp8 { DType::F8E4M3 } else { output }, m, n, k);
        (problem.d.dtype, problem.bias) = (output, Some(Storage::new(output, [0, 0, 1])));
        let scale = fp8.then_some((Scaling::Tensor, Storage::new(DType::F32, [0; 3])));
        (problem.a_scale, problem.b_scale) = (scale, scale);
        problem
    }

    /// The time of the back end's library.
    pub fn bare_time(self, arguments: &Arguments, processor: &Processor) -> Result<f64> {
        match (processor.stream.device(), arguments.product_dtype(processor)) {
            (Device::Cpu, DType::F64) => crate_time::<f64>(self, processor),
            (Device::Cpu, _) => crate_time::<f32>(self, processor),
            _ => Ok(Layer::new(self, arguments, processor)?.time(processor)?.processor),
        }
    }
}

/// A planned layer, with sets of tensors to rotate.
struct Layer {
    plan: Plan,
    planning: f64,
    inputs: Vec<Buffer>,
    weights: Vec<Buffer>,
    outputs: Vec<Buffer>,
    bias: Buffer,
    scale: Buffer,
    workspace: Buffer,
    /// In one set.
    bytes: usize,
}

impl Layer {
    fn new(shape @ Shape([m, n, k]): Shape, arguments: &Arguments, processor: &Processor) -> Result<Self> {
        let problem = shape.problem(arguments.product_dtype(processor), arguments.fp8);
        let (input, output) = (problem.a.dtype, problem.d.dtype);
        let (plan, planning) = microseconds(|| Plan::new(problem, processor.stream.device(), arguments.preference()));
        let plan = plan?;

        let (bytes, rng) = ((m + n) * k * input.size() + m * n * output.size(), &mut SmallRng::seed_from_u64(0));
        let copies = timing::copies(bytes);
        let outputs = (0..copies).map(|_| processor.zeros(output, m * n)).collect::<Result<_>>()?;
        let mut normal = |dtype, len, copies| processor.normal(dtype, len, arguments.spread, copies, rng);
        Ok(Self {
            inputs: normal(input, m * k, copies)?,
            weights: normal(input, n * k, copies)?,
            outputs,
            bias: normal(output, n, 1)?.remove(0),
            scale: processor.upload(&Elements::new(&[1.0f32]))?,
            workspace: processor.zeros(DType::U8, plan.workspace_size())?,
            plan,
            planning,
            bytes,
        })
    }

    fn run(&mut self, copy: usize, is_planned: bool, processor: &Processor) -> Result<()> {
        let &Problem { m, n, k, a_scale, .. } = self.plan.problem();
        let (input, weight) = (self.inputs[copy].view().shaped([m, k]), self.weights[copy].view().shaped([n, k]));
        let mut operands = Operands::new(input, weight.transposed(), self.outputs[copy].view_mut().shaped([m, n]));
        let scale = a_scale.map(|(scaling, _)| (scaling, self.scale.view()));
        (operands.bias, operands.a_scale, operands.b_scale) = (Some(self.bias.view()), scale, scale);
        Ok(match is_planned {
            true => self.plan.run(&mut operands, self.workspace.view_mut(), &processor.stream),
            false => multiply(&mut operands, Preference::default(), &processor.stream),
        }?)
    }

    fn time(&mut self, processor: &Processor) -> Result<timing::Times> {
        timing::steady(processor, self.outputs.len(), &mut |copy| self.run(copy, true, processor))
    }
}

/// The `gemm` crate's time for the product alone, on all threads.
fn crate_time<F: Element + From<f32>>(shape: Shape, processor: &Processor) -> Result<f64> {
    let (Shape([m, n, k]), rng) = (shape, &mut SmallRng::seed_from_u64(0));
    let copies = timing::copies(((m + n) * k + m * n) * size_of::<F>());
    let mut normal = |len| vec![Elements::normal(F::DTYPE, len, 1.0, rng).as_slice::<F>().to_vec(); copies];
    let ([a, w, mut d], [n_stride, k_stride]) = ([m * k, n * k, m * n].map(&mut normal), [n, k].map(|it| it as isize));
    let mut multiply = |copy: usize| {
        // SAFETY: the matrices are dense, with these sizes.
        #[rustfmt::skip]
        unsafe {
            gemm::gemm(
                m, n, k,
                d[copy].as_mut_ptr(), 1, n_stride, false,
                a[copy].as_ptr(), 1, k_stride,
                w[copy].as_ptr(), k_stride, 1,
                F::from(0.0), F::from(1.0), false, false, false, gemm::Parallelism::Rayon(0),
            );
        };
        Ok(())
    };
    Ok(timing::steady(processor, copies, &mut multiply)?.processor)
}

impl Benchmark for Shape {
    fn measure(&self, arguments: &Arguments, processor: &Processor) -> Result<Row> {
        let mut layer = Layer::new(*self, arguments, processor)?;
        let first_run = timing::first_run(processor, || layer.run(0, true, processor))?;
        let (times, sku) = (layer.time(processor)?, layer.plan.sku());
        let (floor, bound) = match processor.stream.device() {
            Device::Cpu => (self.bare_time(arguments, processor)?, "gemm"),
            _ => {
                let terms = |shape: Shape| shape.0.iter().map(|&size| size as f64).product::<f64>();
                let reference = AT_FULL_RATE.bare_time(arguments, processor)?;
                let arithmetic = reference * terms(*self) / terms(AT_FULL_RATE);
                let memory = timing::traffic_time(processor, layer.bytes)?;
                if memory > arithmetic { (memory, "memory") } else { (arithmetic, "rate") }
            }
        };
        Ok(Row {
            workload: format!("{self} {}", sku.dtype),
            sku: sku.to_string(),
            time: times.processor,
            floor,
            bound,
            workspace_bytes: layer.plan.workspace_size(),
            first_call: layer.planning + first_run,
            host: times.host,
            easy: timing::wall(processor, layer.outputs.len(), |copy| layer.run(copy, false, processor))?,
            cudnn: None,
        })
    }
}
