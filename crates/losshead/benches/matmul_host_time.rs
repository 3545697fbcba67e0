//! The host's time to queue a small linear layer, beside cudarc's safe wrapper of cuBLASLt and two floors.
//! It needs a GPU, and a `libcublasLt.so` on the library path for cudarc.

use cudarc::cublaslt::{CudaBlasLT, Matmul, MatmulConfig, MatmulShared, result as lt, sys};
use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr};
use losshead::matmul::{Operands, Plan, Problem, multiply};
use losshead::{Preference, Stream, View, ViewMut, bf16};
use std::cell::RefCell;
use std::ffi::c_void;
use std::ptr::{from_ref, null_mut};
use std::time::Instant;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;
/// Takes the rows.
type Call<'a> = Box<dyn FnMut(usize) -> Result + 'a>;

const M: usize = 16;
const N: usize = 256;
const K: usize = 256;
/// Few enough calls to fit in the driver's queue.
const BURST: usize = 200;
const TRIALS: usize = 31;

struct Layer {
    input: CudaSlice<bf16>,
    weight: CudaSlice<bf16>,
    bias: CudaSlice<bf16>,
    output: CudaSlice<bf16>,
}

impl Layer {
    fn operands(&mut self, m: usize) -> Operands<'_> {
        let (input, weight) = (View::from(&self.input).shaped([m, K]), View::from(&self.weight).shaped([N, K]));
        let mut operands = Operands::new(input, weight.transposed(), ViewMut::from(&mut self.output).shaped([m, N]));
        operands.bias = Some(View::from(&self.bias));
        operands
    }

    fn through_cudarc(&mut self, library: &CudaBlasLT, m: usize) -> Result {
        let config = MatmulConfig {
            transa: true,
            transb: false,
            transc: false,
            m: N as u64,
            n: m as u64,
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
        Ok(unsafe { library.matmul(config, &self.weight, &self.input, &mut self.output, Some(&self.bias), None) }?)
    }

    /// `cublasLtMatmul` with everything made beforehand. The layer and the library must outlive the call.
    fn bare<'a>(&self, library: &CudaBlasLT, gpu: &CudaStream) -> Result<Call<'a>> {
        use sys::cublasLtMatmulDescAttributes_t::*;
        use sys::cudaDataType::{CUDA_R_16BF, CUDA_R_32F};
        let buffers = [&self.weight, &self.input, &self.output, &self.bias];
        let [w, a, d, bias] = buffers.map(|buffer| buffer.device_ptr(gpu).0 as *mut c_void);
        let layout = |rows, columns| lt::create_matrix_layout(CUDA_R_16BF, rows as u64, columns as u64, rows as i64);
        let (w_layout, a_layout, d_layout) = (layout(K, N)?, layout(K, M)?, layout(N, M)?);
        let operation = lt::create_matmul_desc(sys::cublasComputeType_t::CUBLAS_COMPUTE_32F, CUDA_R_32F)?;
        let (handle, stream, preference) = (*library.handle(), gpu.cu_stream().cast(), lt::create_matmul_pref()?);
        // SAFETY: each attribute has its documented size, and the descriptors are never destroyed.
        let algorithm = unsafe {
            lt::set_matmul_desc_attribute(operation, CUBLASLT_MATMUL_DESC_TRANSA, from_ref(&1i32).cast(), 4)?;
            lt::set_matmul_desc_attribute(operation, CUBLASLT_MATMUL_DESC_EPILOGUE, from_ref(&4u32).cast(), 4)?;
            lt::set_matmul_desc_attribute(operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, from_ref(&bias).cast(), 8)?;
            lt::get_matmul_algo_heuristic(handle, operation, w_layout, a_layout, d_layout, d_layout, preference)?.algo
        };
        let [alpha, beta] = [&1.0f32, &0.0].map(|factor| from_ref(factor).cast());
        Ok(Box::new(move |_| {
            // SAFETY: the buffers fit the descriptors, and the algorithm needs no workspace.
            #[rustfmt::skip]
            unsafe {
                lt::matmul(
                    handle, operation, alpha, beta, w, w_layout, a, a_layout, d, d_layout, d, d_layout, &algorithm,
                    null_mut(), 0, stream,
                )?;
            };
            Ok(())
        }))
    }
}

fn main() -> Result {
    // Without a driver this is an error, where cudarc would panic.
    losshead::cuda::driver_info().and(losshead::cuda::cublaslt_info())?;
    let context = CudaContext::new(0)?;
    // SAFETY: there is one stream.
    unsafe { context.disable_event_tracking() };
    let gpu = context.new_stream()?;
    let (stream, library) = (Stream::from_cudarc(&gpu)?, CudaBlasLT::new(gpu.clone())?);
    let [input, weight, bias, output] = [BURST * K, N * K, N, BURST * N].map(|len| gpu.alloc_zeros(len));
    let mut layer = Layer { input: input?, weight: weight?, bias: bias?, output: output? };
    let plan = Plan::new(Problem::of(&mut layer.operands(M), &stream)?, stream.device(), Preference::default())?;
    let mut workspace = gpu.alloc_zeros::<u8>(plan.workspace_size().max(1))?;

    let (bare, layer) = (layer.bare(&library, &gpu)?, RefCell::new(layer));
    let mut planned = |_| Ok(plan.run(&mut layer.borrow_mut().operands(M), (&mut workspace).into(), &stream)?);
    let easy = |m| Ok(multiply(&mut layer.borrow_mut().operands(m), Preference::default(), &stream)?);
    let peer = |m| layer.borrow_mut().through_cudarc(&library, m);
    gpu.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    planned(M)?;
    let graph = gpu.end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH)?;
    let graph = graph.ok_or("nothing was captured")?;

    let mut calls: [(&str, Call); _] = [
        ("plan", Box::new(planned)),
        ("easy call", Box::new(|_| easy(M))),
        ("easy call, M changing", Box::new(easy)),
        ("cudarc", Box::new(|_| peer(M))),
        ("cudarc, M changing", Box::new(peer)),
        ("cublasLtMatmul alone", bare),
        ("a graph of the plan", Box::new(|_| Ok(graph.launch()?))),
    ];
    // They take turns, so that a change in the processor's clock meets them all.
    let mut times = vec![Vec::new(); calls.len()];
    for _ in 0..TRIALS {
        for ((_, call), times) in calls.iter_mut().zip(&mut times) {
            let start = Instant::now();
            (1..=BURST).try_for_each(call)?;
            times.push(start.elapsed() / BURST as u32);
            gpu.synchronize()?;
        }
    }
    println!("{}", plan.sku());
    for ((name, _), mut times) in calls.into_iter().zip(times) {
        times.sort();
        println!("{name:<24}{:>10.2?}", times[TRIALS / 2]);
    }
    Ok(())
}
