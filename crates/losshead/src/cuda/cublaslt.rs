//! The cuBLASLt functions that we call, and an owner for its descriptors.

use super::driver::{Handle, Owned, call};

use super::library::{self, LibraryInfo, functions};
use super::{Gpu, Queue};
use crate::{Error, Result};
use std::ffi::{c_char, c_int, c_void};
use std::ptr::{from_mut, from_ref};
use std::sync::LazyLock;

/// Bytes that a workspace's address must be a multiple of.
pub const WORKSPACE_ALIGNMENT: usize = 256;

/// `cublasLtMatmulHeuristicResult_t`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Algorithm {
    opaque: [u64; 8],
    pub workspace_size: usize,
    status: c_int,
    waves: f32,
    reserved: [c_int; 4],
}

functions!(Api in "cuBLASLt" {
    cublasLtGetVersion() -> usize;
    cublasLtGetStatusString(c_int) -> *const c_char;
    cublasLtCreate(*mut Handle);
    cublasLtMatmulDescCreate(*mut Handle, c_int, c_int);
    cublasLtMatmulDescSetAttribute(Handle, c_int, *const c_void, usize);
    cublasLtMatmulDescDestroy(Handle);
    cublasLtMatrixLayoutCreate(*mut Handle, c_int, u64, u64, i64);
    cublasLtMatrixLayoutSetAttribute(Handle, c_int, *const c_void, usize);
    cublasLtMatrixLayoutDestroy(Handle);
    cublasLtMatmulPreferenceCreate(*mut Handle);
    cublasLtMatmulPreferenceSetAttribute(Handle, c_int, *const c_void, usize);
    cublasLtMatmulPreferenceDestroy(Handle);
    cublasLtMatmulAlgoGetHeuristic(Handle, Handle, Handle, Handle, Handle, Handle, Handle, c_int, *mut Algorithm, *mut c_int);
    cublasLtMatmulAlgoConfigGetAttribute(*const Algorithm, c_int, *mut c_void, usize, *mut usize);
    cublasLtMatmul(
        Handle, Handle, *const c_void, usize, Handle, usize, Handle, *const c_void, usize, Handle, usize, Handle,
        *const Algorithm, usize, usize, Handle
    );
});

pub struct CublasLt {
    api: Api,
    pub info: LibraryInfo,
}

pub fn cublaslt() -> Result<&'static CublasLt> {
    static LIBRARY: LazyLock<Result<CublasLt>> = LazyLock::new(|| {
        let (library, path) = library::find_for_driver("cublasLt", "nvidia-cublas")?;
        let api = Api::load(library)?;
        // SAFETY: it takes nothing.
        let version = unsafe { (api.cublasLtGetVersion)() } as u32;
        Ok(CublasLt { api, info: LibraryInfo { path, version: (version / 10000, version / 100 % 100) } })
    });
    LIBRARY.as_ref().map_err(Error::clone)
}

impl CublasLt {
    /// The statuses by which it turns a problem or an attribute down become [`Error::Unsupported`].
    #[inline]
    fn check(&self, call: &'static str, status: c_int) -> Result {
        const INVALID_VALUE: c_int = 7;
        const NOT_SUPPORTED: c_int = 15;
        if status == 0 {
            return Ok(());
        }
        let is_refusal = matches!(status, INVALID_VALUE | NOT_SUPPORTED);
        // SAFETY: it returns a static string for any status.
        Err(unsafe { library::failure(call, (self.api.cublasLtGetStatusString)(status), is_refusal) })
    }
}

/// A descriptor of any kind, destroyed on drop.
pub struct Descriptor {
    handle: Owned,
    library: &'static CublasLt,
    set: unsafe extern "C" fn(Handle, c_int, *const c_void, usize) -> c_int,
}

impl Descriptor {
    /// It copies the value, and refuses one of the wrong size.
    pub fn set<T: bytemuck::Pod>(&mut self, attribute: c_int, value: T) -> Result {
        // SAFETY: the function is for this kind of descriptor, and is told the value's size.
        let status = unsafe { (self.set)(self.handle.0, attribute, from_ref(&value).cast(), size_of::<T>()) };
        self.library.check("setting a cuBLASLt attribute", status)
    }
}

/// The library, with its handle for one GPU. That handle is kept for the life of the process.
#[derive(Clone, Copy)]
pub struct Session {
    library: &'static CublasLt,
    handle: Handle,
}

/// The descriptors of A, B, C and D.
pub type Layouts<'a> = [&'a Descriptor; 4];

impl Session {
    pub fn of(gpu: &Gpu) -> Result<Self> {
        let library = cublaslt()?;
        // SAFETY: the pointer is to a live handle.
        let handle = gpu.lasting(&gpu.cublaslt, |handle| unsafe { call!(library, cublasLtCreate(handle)) })?;
        Ok(Self { library, handle: *handle })
    }

    pub fn operation(&self, compute_type: c_int, scale_type: c_int) -> Result<Descriptor> {
        let (library, api, mut handle) = (self.library, &self.library.api, Handle::default());
        // SAFETY: the pointer is to a live handle.
        unsafe { call!(library, cublasLtMatmulDescCreate(&mut handle, compute_type, scale_type)) }?;
        let (set, destroy) = (api.cublasLtMatmulDescSetAttribute, api.cublasLtMatmulDescDestroy);
        Ok(Descriptor { handle: Owned(handle, destroy), library, set })
    }

    pub fn layout(&self, data_type: c_int, [rows, columns]: [usize; 2], leading: usize) -> Result<Descriptor> {
        let (library, api, mut handle) = (self.library, &self.library.api, Handle::default());
        let (rows, columns, leading) = (rows as u64, columns as u64, leading as i64);
        // SAFETY: the pointer is to a live handle.
        unsafe { call!(library, cublasLtMatrixLayoutCreate(&mut handle, data_type, rows, columns, leading)) }?;
        let (set, destroy) = (api.cublasLtMatrixLayoutSetAttribute, api.cublasLtMatrixLayoutDestroy);
        Ok(Descriptor { handle: Owned(handle, destroy), library, set })
    }

    pub fn preference(&self) -> Result<Descriptor> {
        let (library, api, mut handle) = (self.library, &self.library.api, Handle::default());
        // SAFETY: the pointer is to a live handle.
        unsafe { call!(library, cublasLtMatmulPreferenceCreate(&mut handle)) }?;
        let (set, destroy) = (api.cublasLtMatmulPreferenceSetAttribute, api.cublasLtMatmulPreferenceDestroy);
        Ok(Descriptor { handle: Owned(handle, destroy), library, set })
    }

    /// At most `count` algorithms, the library's favourite first.
    ///
    /// # Safety
    ///
    /// Each descriptor must be of the kind that its name says, and the GPU's context current.
    pub unsafe fn algorithms(
        &self,
        operation: &Descriptor,
        layouts: Layouts,
        preference: &Descriptor,
        count: usize,
    ) -> Result<Vec<Algorithm>> {
        let [operation, preference] = [operation.handle.0, preference.handle.0];
        let ([a, b, c, d], mut found) = (layouts.map(|layout| layout.handle.0), 0);
        let mut algorithms = vec![Algorithm::default(); count];
        let (count, first) = (count as c_int, algorithms.as_mut_ptr());
        // SAFETY: the caller vouches for the descriptors, and there is room for `count` results.
        unsafe {
            call!(
                self.library,
                cublasLtMatmulAlgoGetHeuristic(
                    self.handle,
                    operation,
                    a,
                    b,
                    c,
                    d,
                    preference,
                    count,
                    first,
                    &mut found
                )
            )
        }?;
        algorithms.truncate(found as usize);
        algorithms.retain(|algorithm| algorithm.status == 0);
        Ok(algorithms)
    }

    /// All that tells one algorithm from another.
    pub fn name(&self, algorithm: &Algorithm) -> String {
        let names = ["id", "tile", "split", "reduction", "swizzle", "option", "stages", "inner", "cluster"];
        let field = |(attribute, name)| {
            let (size, mut value, mut written) = (if attribute < 7 { 4 } else { 2 }, 0u32, 0);
            let read = self.library.api.cublasLtMatmulAlgoConfigGetAttribute;
            // SAFETY: the value has room for that size, and its low bytes come first.
            unsafe { read(algorithm, attribute, from_mut(&mut value).cast(), size, &mut written) };
            (attribute == 0 || value > u32::from(name == "split")).then(|| format!("{name}{value}"))
        };
        (0..).zip(names).filter_map(field).collect::<Vec<_>>().join("-")
    }

    /// Queues `D = alpha A B + beta C`, with the operation's epilogue.
    ///
    /// # Safety
    ///
    /// As for [`Self::algorithms`], which must have given the algorithm. `F` must be the operation's
    /// scale type, the addresses must fit the descriptors, and the workspace must be aligned.
    pub unsafe fn multiply<F>(
        &self,
        (operation, layouts, algorithm): (&Descriptor, Layouts, &Algorithm),
        [alpha, beta]: [F; 2],
        [a, b, c, d, workspace]: [usize; 5],
        queue: &Queue,
    ) -> Result {
        let [a_layout, b_layout, c_layout, d_layout] = layouts.map(|layout| layout.handle.0);
        let [alpha, beta] = [&alpha, &beta].map(|factor| from_ref(factor).cast());
        // SAFETY: the caller's duty is the same.
        #[rustfmt::skip]
        let status = unsafe {
            (self.library.api.cublasLtMatmul)(
                self.handle, operation.handle.0, alpha, a, a_layout, b, b_layout, beta, c, c_layout, d, d_layout,
                algorithm, workspace, algorithm.workspace_size, queue.stream,
            )
        };
        self.library.check("cublasLtMatmul", status)
    }
}
