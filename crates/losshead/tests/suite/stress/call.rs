//! A small call of any operation, as plain data that a test can spoil.

use super::{Buffer, Rig};
use losshead::matmul::{Operands, Scaling};
use losshead::{
    DType, Operation, Reduction, Result, Stream, View, ViewMut, align, cross_entropy, ctc, head, matmul,
    multilabel_margin, quantize,
};

pub const OPERATIONS: [Operation; 8] = [
    Operation::Ctc,
    Operation::Align,
    Operation::MultilabelMargin,
    Operation::CrossEntropy,
    Operation::LinearCtc,
    Operation::LinearCrossEntropy,
    Operation::Matmul,
    Operation::Quantize,
];

#[derive(Clone, Debug)]
pub struct Argument {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub strides: Vec<usize>,
    /// The whole buffer.
    pub values: Vec<i64>,
}

impl Argument {
    pub fn dense(dtype: DType, shape: &[usize], value: impl Fn(usize) -> usize) -> Self {
        let strides = (1..=shape.len()).map(|next| shape[next..].iter().product()).collect();
        let values = (0..shape.iter().product()).map(|at| value(at) as i64).collect();
        Self { dtype, shape: shape.into(), strides, values }
    }

    pub fn is_integer(&self) -> bool {
        matches!(self.dtype, DType::I32 | DType::I64)
    }

    fn load(&self, rig: &Rig) -> Buffer {
        let gpu = rig.cudarc.as_ref();
        match self.dtype {
            DType::U8 => Buffer::workspace(gpu, self.values.len()),
            _ if self.is_integer() => Buffer::integers(gpu, self.dtype == DType::I32, &self.values),
            _ => Buffer::floats(gpu, self.dtype, &self.values.iter().map(|&x| x as f64 / 8.0).collect::<Vec<_>>()),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Call {
    pub operation: Operation,
    pub inputs: Vec<Argument>,
    pub outputs: Vec<Argument>,
    /// Bytes that the workspace lacks, if it needs any.
    pub shortfall: usize,
}

type Run = Box<dyn Fn(&[View], &mut [ViewMut], ViewMut, &Stream) -> Result + Sync>;

/// A plan of any operation.
pub struct Plan {
    pub workspace_size: usize,
    run: Run,
}

impl Call {
    /// Every label and length is in use.
    pub fn new(operation: Operation, dtype: DType, [rows, classes, labels, hidden]: [usize; 4]) -> Self {
        use Operation::*;
        let dtype = if operation == Quantize && dtype == DType::F64 { DType::F32 } else { dtype };
        let of_type = |dtype, shape: &[usize]| Argument::dense(dtype, shape, |at| at * at % 23);
        let (floats, maths) = (|shape: &[usize]| of_type(dtype, shape), |shape: &[usize]| of_type(dtype.math(), shape));
        let targets = |shape: &[usize]| Argument::dense(DType::I64, shape, |at| 1 + at % (classes - 1));
        let (frames, is_head) = (2 * labels, matches!(operation, LinearCtc | LinearCrossEntropy));
        let [input_lengths, target_lengths] = [frames, labels].map(|it| Argument::dense(DType::I32, &[rows], |_| it));
        let width = if is_head { hidden } else { classes };
        let mut inputs = match operation {
            Ctc | Align | LinearCtc => {
                vec![floats(&[frames, rows, width]), targets(&[rows, labels]), input_lengths, target_lengths]
            }
            CrossEntropy | LinearCrossEntropy => vec![floats(&[rows, width]), targets(&[rows]), maths(&[classes])],
            MultilabelMargin => vec![floats(&[rows, classes]), targets(&[rows, labels])],
            Matmul => vec![floats(&[rows, hidden]), floats(&[hidden, classes]), floats(&[classes])],
            _ => vec![floats(&[rows, classes])],
        };
        let mut outputs = match operation {
            Align => vec![targets(&[rows, frames]), maths(&[rows, frames])],
            Matmul => vec![floats(&[rows, classes])],
            Quantize => vec![of_type(DType::F8E4M3, &[rows, classes]), maths(&[rows])],
            _ => vec![maths(&[rows]), inputs[0].clone()],
        };
        for arguments in [&mut inputs, &mut outputs].into_iter().filter(|_| is_head) {
            arguments.extend([floats(&[classes, hidden]), floats(&[classes])]);
        }
        Self { operation, inputs, outputs, shortfall: 0 }
    }

    /// What `work` returns, and the outputs after it.
    fn with_views<T>(
        &self,
        rig: &Rig,
        work: impl FnOnce(&[View], &mut [ViewMut]) -> Result<T>,
    ) -> Result<(T, Vec<Buffer>)> {
        let [inputs, mut outputs] =
            [&self.inputs, &self.outputs].map(|all| all.iter().map(|it| it.load(rig)).collect::<Vec<_>>());
        let read = inputs
            .iter()
            .zip(&self.inputs)
            .map(|(buffer, it)| buffer.view(0).laid_out("input", &it.shape, &it.strides));
        let written = outputs
            .iter_mut()
            .zip(&self.outputs)
            .map(|(buffer, it)| buffer.view_mut(0).laid_out("output", &it.shape, &it.strides));
        let result = work(&read.collect::<Result<Vec<_>>>()?, &mut written.collect::<Result<Vec<_>>>()?)?;
        Ok((result, outputs))
    }

    pub fn plan(&self, rig: &Rig) -> Result<Plan> {
        Ok(self.with_views(rig, |inputs, outputs| plan(self.operation, inputs, outputs, rig))?.0)
    }

    /// The bits of the outputs. A fault that a GPU finds is an error too.
    pub fn run(&self, plan: &Plan, rig: &Rig) -> Result<Vec<u64>> {
        let mut workspace = Buffer::workspace(rig.cudarc.as_ref(), plan.workspace_size.saturating_sub(self.shortfall));
        let ((), outputs) =
            self.with_views(rig, |inputs, outputs| (plan.run)(inputs, outputs, workspace.view_mut(1), &rig.stream))?;
        rig.stream.check()?;
        Ok(outputs.iter().flat_map(Buffer::values).map(f64::to_bits).collect())
    }
}

fn sequences<'a>(inputs: &[View<'a>]) -> ctc::Batch<'a> {
    ctc::Batch { input: inputs[0], targets: inputs[1], input_lengths: inputs[2], target_lengths: inputs[3] }
}

fn classified<'a>(inputs: &[View<'a>]) -> cross_entropy::Batch<'a> {
    cross_entropy::Batch { input: inputs[0], targets: inputs[1], weights: Some(inputs[2]) }
}

fn tagged<'a>(inputs: &[View<'a>]) -> multilabel_margin::Batch<'a> {
    multilabel_margin::Batch { input: inputs[0], targets: inputs[1] }
}

fn layer<'a>(inputs: &[View<'a>]) -> head::Layer<'a> {
    head::Layer { weight: inputs[inputs.len() - 2], bias: inputs.last().copied() }
}

fn each<'a, const N: usize>(outputs: &'a mut [ViewMut]) -> [ViewMut<'a>; N] {
    outputs.as_mut_array().unwrap().each_mut().map(ViewMut::reborrow)
}

fn request<'a>(outputs: &'a mut [ViewMut]) -> head::Request<'a> {
    let [loss, input_gradient, weight_gradient, bias_gradient] = each(outputs).map(Some);
    head::Request { loss, upstream: None, input_gradient, weight_gradient, bias_gradient }
}

fn operands<'a>(inputs: &[View<'a>], outputs: &'a mut [ViewMut]) -> Operands<'a> {
    let mut operands = Operands::new(inputs[0], inputs[1], outputs[0].reborrow());
    operands.bias = Some(inputs[2]);
    operands
}

fn plan(operation: Operation, inputs: &[View], outputs: &mut [ViewMut], rig: &Rig) -> Result<Plan> {
    macro_rules! planned {
        ($module:ident, $problem:expr, |$plan:ident, $inputs:ident, $outputs:ident, $workspace:ident, $stream:ident| $run:expr) => {{
            let $plan = $module::Plan::new($problem, rig.stream.device(), rig.preference)?;
            Plan {
                workspace_size: $plan.workspace_size(),
                run: Box::new(move |$inputs, $outputs, $workspace, $stream| $run),
            }
        }};
        (loss $module:ident, $problem:expr, $batch:ident) => {
            planned!($module, $problem, |plan, inputs, outputs, workspace, stream| {
                let [loss, gradient] = each(outputs);
                plan.fused(&$batch(inputs), None, loss, gradient, workspace, stream)
            })
        };
        (head $loss:expr, $batch:ident) => {{
            let problem = head::Problem::of($loss, layer(inputs), &mut request(outputs), &rig.stream)?;
            planned!(head, problem, |plan, inputs, outputs, workspace, stream| {
                plan.run(&$batch(inputs), layer(inputs), request(outputs), workspace, stream)
            })
        }};
    }
    let reduction = Reduction::None;
    let ctc = || ctc::Problem::of(&sequences(inputs), ctc::Options { reduction, ..Default::default() });
    let entropy =
        || cross_entropy::Problem::of(&classified(inputs), cross_entropy::Options { reduction, ..Default::default() });
    Ok(match operation {
        Operation::Ctc => planned!(loss ctc, ctc()?, sequences),
        Operation::CrossEntropy => planned!(loss cross_entropy, entropy()?, classified),
        Operation::MultilabelMargin => {
            planned!(loss multilabel_margin, multilabel_margin::Problem::of(&tagged(inputs), reduction)?, tagged)
        }
        Operation::LinearCtc => planned!(head ctc()?, sequences),
        Operation::LinearCrossEntropy => planned!(head entropy()?, classified),
        Operation::Align => {
            let problem = align::Problem::of(&sequences(inputs), Default::default())?;
            planned!(align, problem, |plan, inputs, outputs, workspace, stream| {
                let [path, scores] = each(outputs);
                plan.run(&sequences(inputs), path, scores, workspace, stream)
            })
        }
        Operation::Matmul => {
            let problem = matmul::Problem::of(&mut operands(inputs, outputs), &rig.stream)?;
            planned!(matmul, problem, |plan, inputs, outputs, workspace, stream| {
                plan.run(&mut operands(inputs, outputs), workspace, stream)
            })
        }
        _ => {
            let shape = std::array::from_fn(|axis| inputs[0].shape().iter().nth_back(2 - axis).copied().unwrap_or(1));
            let problem =
                quantize::Problem { input: inputs[0].dtype(), output: DType::F8E4M3, shape, scaling: Scaling::Row };
            planned!(quantize, problem, |plan, inputs, outputs, workspace, stream| {
                let [output, scales] = each(outputs);
                plan.run(inputs[0], output, scales, workspace, stream)
            })
        }
    })
}
