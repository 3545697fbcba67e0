//! A linear layer in FP8 on a GPU, checked against the same layer in bf16 on the CPU.
//!
//! The weight is quantised once and the input at each call, both with a scale for each row.
//! With `Vec`s for buffers and `Stream::cpu()`, the same calls run on the CPU.

use cudarc::driver::{CudaContext, CudaSlice, CudaStream};
use losshead::matmul::{Activation, Operands, Scaling, multiply};
use losshead::quantize::quantize;
use losshead::{F8E4M3, Preference, Stream, View, ViewMut, bf16};
use rand::prelude::*;
use rand_distr::StandardNormal;
use std::sync::Arc;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const TOKENS: usize = 64;
const INPUTS: usize = 768;
/// Any width works. An odd one is padded in the workspace.
const OUTPUTS: usize = 1001;

/// Rows of `INPUTS` elements, and their scales.
struct Quantized {
    elements: CudaSlice<F8E4M3>,
    scales: CudaSlice<f32>,
}

impl Quantized {
    fn new(values: &[bf16], gpu: &Arc<CudaStream>, stream: &Stream) -> Result<Self> {
        let (values, shape) = (gpu.clone_htod(values)?, [values.len() / INPUTS, INPUTS]);
        let (mut elements, mut scales) = (gpu.alloc_zeros(values.len())?, gpu.alloc_zeros(shape[0])?);
        let output = ViewMut::from(&mut elements).shaped(shape);
        quantize(View::from(&values).shaped(shape), Scaling::Row, output, ViewMut::from(&mut scales), stream)?;
        Ok(Self { elements, scales })
    }
}

/// `gelu(input weight^T + bias)`.
fn layer<'a>(input: View<'a>, weight: View<'a>, bias: View<'a>, output: ViewMut<'a>) -> Operands<'a> {
    let weight = weight.shaped([OUTPUTS, INPUTS]).transposed();
    let mut operands = Operands::new(input.shaped([TOKENS, INPUTS]), weight, output.shaped([TOKENS, OUTPUTS]));
    (operands.bias, operands.activation) = (Some(bias), Activation::GeluTanh);
    operands
}

fn main() -> Result {
    let mut rng = SmallRng::seed_from_u64(0);
    let mut normal = |len, spread: f32| -> Vec<_> {
        (0..len).map(|_| bf16::from_f32(spread * rng.sample::<f32, _>(StandardNormal))).collect()
    };
    let (input, weight, bias) = (normal(TOKENS * INPUTS, 1.0), normal(OUTPUTS * INPUTS, 0.04), normal(OUTPUTS, 0.1));
    let mut expected = vec![0.0f32; TOKENS * OUTPUTS];
    let mut in_bf16 = layer((&input).into(), (&weight).into(), (&bias).into(), (&mut expected).into());
    multiply(&mut in_bf16, Preference::default(), &Stream::cpu())?;

    // Without a driver this is an error, where cudarc would panic.
    losshead::cuda::driver_info()?;
    let gpu = CudaContext::new(0)?.default_stream();
    let stream = Stream::from_cudarc(&gpu)?;
    let (weight, bias) = (Quantized::new(&weight, &gpu, &stream)?, gpu.clone_htod(&bias)?);

    let (input, mut output) = (Quantized::new(&input, &gpu, &stream)?, gpu.alloc_zeros::<bf16>(TOKENS * OUTPUTS)?);
    let mut in_fp8 = layer((&input.elements).into(), (&weight.elements).into(), (&bias).into(), (&mut output).into());
    in_fp8.a_scale = Some((Scaling::Row, View::from(&input.scales)));
    in_fp8.b_scale = Some((Scaling::Row, View::from(&weight.scales)));
    multiply(&mut in_fp8, Preference::default(), &stream)?;

    let errors = gpu.clone_dtoh(&output)?.into_iter().zip(&expected).map(|(found, expected)| found.to_f32() - expected);
    let ratio =
        errors.map(|error| error * error).sum::<f32>() / expected.iter().map(|value| value * value).sum::<f32>();
    println!("FP8 is {:.1}% from bf16", 100.0 * ratio.sqrt());
    Ok(())
}
