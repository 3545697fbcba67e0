//! CubeCL as a compiler only: `#[cube]` Rust in, CUDA C++ out, then a cubin.

use super::{cache, kernel::ptx::PREAMBLE, nvrtc::nvrtc};
use crate::{Error, Result};
use cubecl_core::ir::{DeviceIdentity, HardwareProperties, MemoryDeviceProperties, Scope, features};
use cubecl_core::prelude::*;
use cubecl_core::profile::TimingMethod;
use cubecl_cpp::shared::{CompilationOptions, CppCompiler};
use cubecl_cpp::target::Cuda;
use cubecl_runtime::compiler::Compiler;
use std::fmt::Debug;
use std::hash::Hash;

/// One variant of a kernel: the values of its comptime parameters.
pub trait Kernel: Copy + Debug + Eq + Hash + Send + Sync + 'static {
    /// The kernel's one argument: a `repr(C)` struct of `u64`s, nested or not. CubeCL lays such
    /// scalars out in declaration order, so the host passes the struct's own bytes.
    type Arguments: LaunchArg + bytemuck::Pod;

    /// The entry point's name, which profilers show.
    fn name(&self) -> &'static str;

    /// The most threads that a block is launched with.
    fn max_block(&self) -> u32;

    /// The largest blocks that a multiprocessor must hold at once, which sets their registers. Left to choose,
    /// the compiler may spill to fit more.
    fn blocks_at_once(&self) -> Option<u32> {
        None
    }

    /// Emits the body.
    fn expand(&self, scope: &Scope, arguments: &<Self::Arguments as CubeType>::ExpandType);
}

/// The kernel's machine code for `sm_{architecture}`, from the disk cache if it is there.
pub fn cubin<K: Kernel>(kernel: K, architecture: u32) -> Result<Vec<u8>> {
    const OUR_VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), "+", env!("LOSSHEAD_SOURCE_HASH"));
    let nvrtc = nvrtc()?;
    let (name, nvrtc_version) = (kernel.name(), nvrtc.info.version);
    let key = format!("{name} {kernel:?} sm_{architecture} losshead {OUR_VERSION} nvrtc {nvrtc_version:?}");
    cache::get_or_build(cache::kernel_cache_dir().as_deref(), &key, || {
        nvrtc.compile(&source(kernel, architecture)?, architecture)
    })
}

/// The kernel as CUDA C++ that needs no headers.
pub fn source<K: Kernel>(kernel: K, architecture: u32) -> Result<String> {
    let block = CubeDim::new_1d(kernel.max_block());
    let settings = KernelSettings::new(*block, ExecutionMode::Unchecked, AddressType::U64);
    let mut builder = KernelBuilder::new(settings.kernel_name(kernel.name()));
    builder.runtime_properties(Default::default());
    builder.device_properties(&device(architecture));

    const { assert!(size_of::<<K::Arguments as LaunchArg>::CompilationArg>() == 0) };
    // SAFETY: a scalar's placeholder is `()`, and a struct of those has one value, of no bytes.
    let placeholder = unsafe { std::mem::zeroed() };
    let arguments = K::Arguments::expand(&placeholder, &mut builder);
    kernel.expand(&builder.scope, &arguments);

    let mut options = CompilationOptions::default();
    // The scalars go by value, not in a buffer.
    options.supports_features.grid_constants = true;
    let bounds = format!("__launch_bounds__({}", kernel.max_block());
    let tighter = kernel.blocks_at_once().map_or(bounds.clone(), |blocks| format!("{bounds}, {blocks}"));
    CppCompiler::<Cuda>::default()
        .compile(builder.build(), &options)
        .map(|compiled| format!("{PREAMBLE}{}", compiled.source.replace(&bounds, &tighter)))
        .map_err(|error| Error::Cuda { call: "CubeCL's compiler", message: error.to_string() })
}

/// The device that kernels are expanded for. Its fingerprint carries the architecture.
fn device(architecture: u32) -> DeviceProperties {
    let hardware = HardwareProperties {
        load_width: 128,
        vector_register_count: None,
        plane_size_min: 32,
        plane_size_max: 32,
        max_bindings: 32,
        max_shared_memory_size: 48 << 10,
        max_cube_count: (i32::MAX as u32, 65535, 65535),
        max_units_per_cube: 1024,
        max_cube_dim: (1024, 1024, 64),
        num_streaming_multiprocessors: None,
        num_tensor_cores: None,
        min_tensor_cores_dim: None,
        num_cpu_cores: None,
        last_level_cache_size: None,
        max_vector_size: VectorSize::MAX,
        cube_mma_reserved_shared_memory: 0,
    };
    let identity = DeviceIdentity { fingerprint: architecture.to_string(), ..Default::default() };
    let memory = MemoryDeviceProperties::new(u64::MAX, 256);
    let mut device = DeviceProperties::new(Default::default(), memory, hardware, TimingMethod::Device, identity);
    cubecl_cpp::register_supported_types(&mut device);
    device.features.plane.insert(features::Plane::Ops);
    device
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use rayon::prelude::*;

    pub fn assert_compile<K: Kernel>(kernels: impl IntoParallelIterator<Item = K>) {
        assert_compile_from(0, kernels);
    }

    pub fn assert_compile_from<K: Kernel>(oldest: u32, kernels: impl IntoParallelIterator<Item = K>) {
        kernels.into_par_iter().for_each(|kernel| {
            for architecture in [75, 80, 86, 89, 90, 100, 120].into_iter().filter(|&it| it >= oldest) {
                let cubin = nvrtc().unwrap().compile(&source(kernel, architecture).unwrap(), architecture);
                let cubin = cubin.unwrap_or_else(|error| panic!("{kernel:?}: {error}"));
                assert!(cubin.starts_with(b"\x7fELF"), "{kernel:?} on sm_{architecture}");
            }
        });
    }
}
