//! NVIDIA GPUs: what the machine has, and the parts that all CUDA operations share.

mod cache;
pub(crate) mod compile;
pub(crate) mod cublaslt;
pub(crate) mod cudnn;
mod driver;
mod gpu;
#[cfg(feature = "cudarc")]
pub(crate) mod interop;
pub(crate) mod kernel;
mod library;
pub(crate) mod nvrtc;
mod queue;
mod staging;
mod status;
mod track;

pub use cache::kernel_cache_dir;
pub use gpu::{GpuInfo, gpus};
pub use library::{LibraryInfo, add_package_folder};

pub(crate) use cache::write_whole;
pub(crate) use gpu::{FP8_ARCHITECTURE, Function, Gpu, lock};
pub(crate) use queue::{Launch, Queue};
pub(crate) use track::{Graph, Track};

use crate::Result;

/// Loads the NVIDIA driver. Its version is the newest CUDA that it supports.
pub fn driver_info() -> Result<LibraryInfo> {
    Ok(driver::driver()?.info.clone())
}

/// Loads NVRTC, which compiles the kernels.
pub fn nvrtc_info() -> Result<LibraryInfo> {
    Ok(nvrtc::nvrtc()?.info.clone())
}

/// Loads cuBLASLt, which only products need.
pub fn cublaslt_info() -> Result<LibraryInfo> {
    Ok(cublaslt::cublaslt()?.info.clone())
}

/// Loads cuDNN, which only its own CTC back end needs.
pub fn cudnn_info() -> Result<LibraryInfo> {
    Ok(cudnn::cudnn()?.info.clone())
}
