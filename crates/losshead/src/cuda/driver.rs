//! The CUDA driver functions that we call. All are in every driver for CUDA 12 and later.
//!
//! They are declared here, not taken from cudarc, so that no toolkit on the build machine and
//! no other crate's cudarc features can break the build, and a missing symbol is an error.

use super::library::{self, LibraryInfo, functions};
use crate::{Error, Result};
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::LazyLock;

/// An opaque driver object: a context, stream, event, module, function or pool.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Handle(pub usize);

/// An object of the driver or of a library, with the function that destroys it. The destroyer must
/// be of the handle's kind, and must not mind work that is still queued.
pub struct Owned(pub Handle, pub unsafe extern "C" fn(Handle) -> c_int);

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and is destroyed only here.
        unsafe { (self.1)(self.0) };
    }
}

pub const OUT_OF_MEMORY: c_int = 2;
pub const NOT_READY: c_int = 600;

/// `CUmemPoolProps`.
#[repr(C)]
pub struct PoolProperties {
    pub allocation_type: c_int,
    pub handle_types: c_int,
    pub location_type: c_int,
    pub location_id: c_int,
    pub reserved: [u64; 9],
}

/// `CUlaunchAttribute`, for an attribute whose value is an integer.
#[repr(C, align(8))]
pub struct LaunchAttribute {
    pub id: c_int,
    pub padding: c_int,
    pub value: [c_int; 16],
}

/// `CUlaunchConfig`.
#[repr(C)]
pub struct LaunchConfig {
    pub grid: [c_uint; 3],
    pub block: [c_uint; 3],
    pub shared_bytes: c_uint,
    pub stream: Handle,
    pub attributes: *const LaunchAttribute,
    pub attribute_count: c_uint,
}

functions!(Api in "the NVIDIA driver" {
    cuInit(c_uint);
    cuDriverGetVersion(*mut c_int);
    cuGetErrorString(c_int, *mut *const c_char);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGet(*mut c_int, c_int);
    cuDeviceGetName(*mut c_char, c_int, c_int);
    cuDeviceGetAttribute(*mut c_int, c_int, c_int);
    cuDeviceTotalMem_v2(*mut usize, c_int);
    cuDevicePrimaryCtxRetain(*mut Handle, c_int);
    cuCtxGetCurrent(*mut Handle);
    cuCtxPushCurrent_v2(Handle);
    cuCtxPopCurrent_v2(*mut Handle);
    cuThreadExchangeStreamCaptureMode(*mut c_int);
    cuModuleLoadData(*mut Handle, *const c_void);
    cuModuleGetFunction(*mut Handle, Handle, *const c_char);
    cuFuncSetAttribute(Handle, c_int, c_int);
    cuLaunchKernelEx(*const LaunchConfig, Handle, *mut *mut c_void, *mut *mut c_void);
    cuStreamGetCtx(Handle, *mut Handle);
    cuStreamIsCapturing(Handle, *mut c_int);
    cuStreamSynchronize(Handle);
    cuEventCreate(*mut Handle, c_uint);
    cuEventRecord(Handle, Handle);
    cuEventQuery(Handle);
    cuEventSynchronize(Handle);
    cuMemHostAlloc(*mut usize, usize, c_uint);
    cuMemcpyDtoHAsync_v2(*mut u8, usize, usize, Handle);
    cuMemcpyHtoDAsync_v2(usize, usize, usize, Handle);
    cuMemsetD8Async(usize, u8, usize, Handle);
    cuMemPoolCreate(*mut Handle, *const PoolProperties);
    cuMemPoolSetAttribute(Handle, c_int, *mut u64);
    cuMemAllocFromPoolAsync(*mut usize, usize, Handle, Handle);
    cuMemFreeAsync(usize, Handle);
});

pub struct Driver {
    pub api: Api,
    pub library: &'static libloading::Library,
    pub info: LibraryInfo,
}

/// Calls a function of the [`Driver`] or another library, and turns its status into a `Result`.
macro_rules! call {
    ($library:expr, $name:ident($($argument:expr),*)) => {
        $library.check(stringify!($name), ($library.api.$name)($($argument),*))
    };
}
pub(super) use call;

pub fn driver() -> Result<&'static Driver> {
    static DRIVER: LazyLock<Result<Driver>> = LazyLock::new(Driver::load);
    DRIVER.as_ref().map_err(Error::clone)
}

impl Driver {
    fn load() -> Result<Self> {
        const NAME: &str = "libcuda.so.1";
        const REMEDY: &str = "install an NVIDIA driver for CUDA 12 or later (release 525 or newer)";
        let library =
            library::open(NAME).ok_or_else(|| Error::Unavailable(format!("{NAME} was not found: {REMEDY}")))?;
        let info = LibraryInfo { path: NAME.into(), version: (0, 0) };
        let mut driver = Self { api: Api::load(library)?, library, info };
        let mut version = 0;
        // SAFETY: the pointer is to a live integer.
        unsafe { call!(driver, cuDriverGetVersion(&mut version)) }?;
        let (major, minor) = (version as u32 / 1000, version as u32 % 1000 / 10);
        driver.info.version = (major, minor);
        if major < 12 {
            return Err(Error::Unavailable(format!("the driver is for CUDA {major}.{minor}: {REMEDY}")));
        }
        // SAFETY: zero is the only valid argument.
        unsafe { call!(driver, cuInit(0)) }
            .map_err(|error| Error::Unavailable(format!("no NVIDIA GPU can be used: {error}")))?;
        Ok(driver)
    }

    #[inline]
    pub fn check(&self, call: &'static str, status: c_int) -> Result {
        if status == 0 { Ok(()) } else { Err(self.error(call, status)) }
    }

    #[cold]
    fn error(&self, call: &'static str, status: c_int) -> Error {
        let mut text = c"unknown error".as_ptr();
        // SAFETY: the driver sets `text` to a static string, or to null for a code it does not know.
        let text = unsafe {
            (self.api.cuGetErrorString)(status, &mut text);
            if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
        };
        Error::Cuda { call, message: format!("{} (code {status})", text.to_string_lossy()) }
    }

    /// Runs set-up calls that touch no stream, even while some stream is being captured.
    pub fn outside_capture<T>(&self, set_up: impl FnOnce() -> Result<T>) -> Result<T> {
        const RELAXED: c_int = 2;
        let mut mode = RELAXED;
        // SAFETY: the pointer is to a valid mode.
        unsafe { call!(self, cuThreadExchangeStreamCaptureMode(&mut mode)) }?;
        let result = set_up();
        // SAFETY: `mode` now holds the thread's earlier mode.
        unsafe { call!(self, cuThreadExchangeStreamCaptureMode(&mut mode)) }?;
        result
    }

    /// Page-locked host memory that is never freed. With unified addressing, which every
    /// supported GPU has, kernels reach it at the same address.
    pub fn leak_pinned(&self, bytes: usize) -> Result<usize> {
        const PORTABLE_AND_MAPPED: c_uint = 1 | 2;
        let mut address = 0;
        // SAFETY: the pointer is to a live integer of pointer size.
        self.outside_capture(|| unsafe { call!(self, cuMemHostAlloc(&mut address, bytes, PORTABLE_AND_MAPPED)) })?;
        Ok(address)
    }
}
