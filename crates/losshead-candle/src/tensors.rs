//! From candle's tensors to the library's views.

use crate::streams::unserved;
use candle_core::backend::BackendDevice;
#[cfg(feature = "cuda")]
use candle_core::cuda::CudaStorageSlice;
use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, DType, Device, Error, Layout, Result, Shape, Storage, StorageRef, Tensor};
use losshead::{View, ViewMut};

/// Evaluates `$body` with `$elements` bound to a storage's buffer, for each type that the library has.
macro_rules! for_elements {
    ($name:expr, $dtype:expr, $storage:expr, $kind:ident, $elements:ident => $body:expr) => {
        match $storage {
            $kind::F8E4M3($elements) => $body,
            $kind::F16($elements) => $body,
            $kind::BF16($elements) => $body,
            $kind::F32($elements) => $body,
            $kind::F64($elements) => $body,
            $kind::I32($elements) => $body,
            $kind::I64($elements) => $body,
            _ => {
                let found = format!("type {}", $dtype.as_str());
                return Err(Error::wrap(losshead::Error::invalid($name, found, "a type that this argument can have")));
            }
        }
    };
}

/// A tensor whose storage is locked for reading.
pub struct Input<'a> {
    name: &'static str,
    storage: StorageRef<'a>,
    layout: &'a Layout,
}

impl<'a> Input<'a> {
    pub fn new(name: &'static str, tensor: &'a Tensor) -> Self {
        let (storage, layout) = tensor.storage_and_layout();
        Self { name, storage, layout }
    }

    pub fn view(&self) -> Result<View<'_>> {
        let Self { name, storage, layout } = self;
        let whole = match &**storage {
            Storage::Cpu(host) => for_elements!(name, storage.dtype(), host, CpuStorage, it => View::from(it)),
            #[cfg(feature = "cuda")]
            Storage::Cuda(gpu) => {
                for_elements!(name, storage.dtype(), &gpu.slice, CudaStorageSlice, it => View::from(it))
            }
            other => return Err(unserved(other.device().location())),
        };
        whole.skipping(layout.start_offset()).laid_out(name, layout.dims(), layout.stride()).map_err(Error::wrap)
    }
}

pub fn view_of<'a>(input: &'a Option<Input>) -> Result<Option<View<'a>>> {
    input.as_ref().map(Input::view).transpose()
}

/// A gradient that stopped here without a word would be a wrong one.
pub fn untracked<'a>(name: &'static str, tensor: &'a Tensor) -> Result<&'a Tensor> {
    if tensor.track_op() {
        let expected = "one that does not: it gets no gradient here, so `detach` it";
        return Err(Error::wrap(losshead::Error::invalid(name, "a tensor that tracks gradients", expected)));
    }
    Ok(tensor)
}

/// Memory that a run fills, and that then becomes a tensor.
pub struct Output {
    name: &'static str,
    storage: Storage,
    layout: Layout,
}

impl Output {
    pub fn new(name: &'static str, shape: impl Into<Shape>, dtype: DType, device: &Device) -> Result<Self> {
        let layout = Layout::contiguous(shape);
        let storage = match device {
            Device::Cpu => Storage::Cpu(candle_core::cpu_backend::CpuDevice.zeros_impl(layout.shape(), dtype)?),
            // SAFETY: a run overwrites all of it, or it is dropped unread.
            Device::Cuda(gpu) => Storage::Cuda(unsafe { gpu.alloc_uninit(layout.shape(), dtype) }?),
            other => return Err(unserved(other.location())),
        };
        Ok(Self { name, storage, layout })
    }

    pub fn view(&mut self) -> Result<ViewMut<'_>> {
        let Self { name, storage, layout } = self;
        let (dtype, place) = (storage.dtype(), storage.device().location());
        let whole = match storage {
            Storage::Cpu(host) => for_elements!(name, dtype, host, CpuStorage, it => ViewMut::from(it)),
            #[cfg(feature = "cuda")]
            Storage::Cuda(gpu) => for_elements!(name, dtype, &mut gpu.slice, CudaStorageSlice, it => ViewMut::from(it)),
            _ => return Err(unserved(place)),
        };
        whole.in_huge_pages().laid_out(name, layout.dims(), layout.stride()).map_err(Error::wrap)
    }

    pub fn into_parts(self) -> (Storage, Shape) {
        (self.storage, self.layout.shape().clone())
    }

    /// A tensor that tracks no gradient.
    pub fn into_tensor(self) -> Tensor {
        Tensor::from_storage(self.storage, self.layout.shape(), BackpropOp::none(), false)
    }
}
