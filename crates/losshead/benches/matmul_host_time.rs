//! The host's time to queue a small linear layer, beside cudarc's safe wrapper of cuBLASLt.
//! It needs a GPU, and a `libcublasLt.so` on the library path for cudarc.

use cudarc::cublaslt::{CudaBlasLT, Matmul, MatmulConfig};
use cudarc::driver::{CudaContext, CudaSlice};
use losshead::matmul::{Operands, Plan, Problem, multiply};
use losshead::{Preference, Stream, View, ViewMut, bf16};
use std::time::Instant;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const N: usize = 256;
const K: usize = 256;
/// Few enough calls to fit in the driver's queue.
const BURST: usize = 200;
const TRIALS: usize = 31;

fn main() -> Result {
    // Without a driver this is an error, where cudarc would panic.
    losshead::cuda::cublaslt_info().and(losshead::cuda::driver_info())?;
    let context = CudaContext::new(0)?;
    // SAFETY: there is one stream.
    unsafe { context.disable_event_tracking() };
    let gpu = context.new_stream()?;
    let (stream, peer) = (Stream::from_cudarc(&gpu)?, CudaBlasLT::new(gpu.clone())?);
    let [input, weight, bias] = [BURST * K, N * K, N].map(|len| gpu.alloc_zeros::<bf16>(len));
    let (input, weight, bias, mut output) = (input?, weight?, bias?, gpu.alloc_zeros::<bf16>(BURST * N)?);

    let report = |name: &str, call: &mut dyn FnMut(usize) -> Result| -> Result {
        let mut times = Vec::new();
        for _ in 0..TRIALS {
            let start = Instant::now();
            (1..=BURST).try_for_each(&mut *call)?;
            times.push(start.elapsed() / BURST as u32);
            gpu.synchronize()?;
        }
        let first = times[0];
        times.sort();
        println!("{name:<28}{:>10.2?}, in the first burst {first:.2?}", times[TRIALS / 2]);
        Ok(())
    };
    let with_layer =
        |m: usize, output: &mut CudaSlice<bf16>, run: &mut dyn FnMut(&mut Operands) -> losshead::Result| {
            let (input, weight) = (View::from(&input).shaped([m, K]), View::from(&weight).shaped([N, K]));
            let mut operands = Operands::new(input, weight.transposed(), ViewMut::from(output).shaped([m, N]));
            operands.bias = Some(View::from(&bias));
            Ok(run(&mut operands)?)
        };

    let mut problem = Problem::linear(losshead::DType::Bf16, 16, N, K);
    problem.bias = Some(losshead::matmul::Storage::new(losshead::DType::Bf16, [0, 0, 1]));
    let plan = Plan::new(problem, stream.device(), Preference::default())?;
    let mut workspace = gpu.alloc_zeros::<u8>(plan.workspace_size().max(1))?;
    report("plan", &mut |_| with_layer(16, &mut output, &mut |it| plan.run(it, (&mut workspace).into(), &stream)))?;

    for (name, changes) in [("", false), (", M changes", true)] {
        let rows = |turn| if changes { turn } else { 16 };
        report(&format!("easy call{name}"), &mut |turn| {
            with_layer(rows(turn), &mut output, &mut |it| multiply(it, Preference::default(), &stream))
        })?;
        report(&format!("cudarc{name}"), &mut |turn| {
            let config = MatmulConfig {
                transa: true,
                transb: false,
                transc: false,
                m: N as u64,
                n: rows(turn) as u64,
                k: K as u64,
                alpha: 1.0,
                lda: K as i64,
                ldb: K as i64,
                beta: 0.0,
                ldc: N as i64,
                stride_a: None,
                stride_b: None,
                stride_c: None,
                stride_bias: None,
                batch_size: None,
            };
            // SAFETY: the buffers have room for the most rows.
            Ok(unsafe { peer.matmul(config, &weight, &input, &mut output, Some(&bias), None) }?)
        })?;
    }
    Ok(())
}
