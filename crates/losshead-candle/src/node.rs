//! Puts a finished result in candle's graph.
//!
//! candle holds its inputs' locks while an operation runs, and taking one again could deadlock with a writer.
//! So results are computed first, and the operation only hands them over.

use crate::tensors::Output;
use candle_core::{CpuStorage, CudaStorage, CustomOp3, Error, Layout, Result, Shape, Storage, Tensor};
use std::sync::{Mutex, PoisonError};

/// The tensors that can have a gradient: the input, and a head's weight and bias.
pub type Sources = [Option<Tensor>; 3];
/// From the sources and the upstream gradient, to their gradients.
type Backward = Box<dyn Fn([&Tensor; 3], &Tensor) -> Result<Sources> + Send + Sync>;

struct Node {
    result: Mutex<Option<Output>>,
    backward: Backward,
}

/// A source that is absent is stood in for by a detached input.
pub fn attach(
    result: Output,
    input: &Tensor,
    [weight, bias]: [Option<&Tensor>; 2],
    backward: impl Fn([&Tensor; 3], &Tensor) -> Result<Sources> + Send + Sync + 'static,
) -> Result<Tensor> {
    let (node, absent) = (Node { result: Mutex::new(Some(result)), backward: Box::new(backward) }, input.detach());
    input.apply_op3(weight.unwrap_or(&absent), bias.unwrap_or(&absent), node)
}

/// A gradient, which has none of its own.
pub fn last(gradient: Output, [input, weight, bias]: [&Tensor; 3]) -> Result<Tensor> {
    attach(gradient, input, [Some(weight), Some(bias)], |_, _| {
        Err(Error::BackwardNotSupported { op: "losshead's gradient" })
    })
}

impl Node {
    fn take(&self) -> (Storage, Shape) {
        self.result.lock().unwrap_or_else(PoisonError::into_inner).take().expect("a node is applied once").into_parts()
    }
}

impl CustomOp3 for Node {
    fn name(&self) -> &'static str {
        "losshead"
    }

    fn cpu_fwd(
        &self,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        let (Storage::Cpu(storage), shape) = self.take() else { unreachable!("it is beside the input") };
        Ok((storage, shape))
    }

    fn cuda_fwd(
        &self,
        _: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
    ) -> Result<(CudaStorage, Shape)> {
        let (Storage::Cuda(storage), shape) = self.take() else { unreachable!("it is beside the input") };
        Ok((storage, shape))
    }

    fn bwd(
        &self,
        input: &Tensor,
        weight: &Tensor,
        bias: &Tensor,
        _: &Tensor,
        upstream: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        (self.backward)([input, weight, bias], upstream).map(Into::into)
    }
}
