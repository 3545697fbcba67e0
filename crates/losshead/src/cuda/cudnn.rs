//! The cuDNN functions that we call: its CTC loss, with labels on the host.

use super::driver::{Handle, Owned, call};
use super::library::{self, LibraryInfo, functions};
use super::{Gpu, Queue};
use crate::{DType, Error, Result};
use std::ffi::{c_char, c_int, c_void};
use std::sync::LazyLock;

functions!(Api in "cuDNN" {
    cudnnGetVersion() -> usize;
    cudnnGetErrorString(c_int) -> *const c_char;
    cudnnCreate(*mut Handle);
    cudnnSetStream(Handle, Handle);
    cudnnCreateTensorDescriptor(*mut Handle);
    cudnnSetTensorNdDescriptor(Handle, c_int, c_int, *const c_int, *const c_int);
    cudnnDestroyTensorDescriptor(Handle);
    cudnnCreateCTCLossDescriptor(*mut Handle);
    cudnnSetCTCLossDescriptor_v9(Handle, c_int, c_int, c_int, c_int);
    cudnnDestroyCTCLossDescriptor(Handle);
    cudnnGetCTCLossWorkspaceSize(Handle, Handle, Handle, *const c_int, *const c_int, *const c_int, c_int, Handle, *mut usize);
    cudnnCTCLoss(
        Handle, Handle, usize, *const c_int, *const c_int, *const c_int, usize, Handle, usize, c_int, Handle, usize, usize
    );
});

pub struct Cudnn {
    api: Api,
    pub info: LibraryInfo,
}

pub fn cudnn() -> Result<&'static Cudnn> {
    static LIBRARY: LazyLock<Result<Cudnn>> = LazyLock::new(Cudnn::load);
    LIBRARY.as_ref().map_err(Error::clone)
}

impl Cudnn {
    fn load() -> Result<Self> {
        let missing = |name| {
            let remedy = "install cuDNN 9, or run `pip install nvidia-cudnn-cu13` (or `-cu12`)";
            Error::Unavailable(format!("{name} was not found: {remedy} in the active Python environment"))
        };
        let (front, ctc) = ("libcudnn.so.9", "libcudnn_adv.so.9");
        let (library, path) = library::find(&[front.into()]).ok_or_else(|| missing(front))?;
        let api = Api::load(library)?;
        // The front would look for this only at the first call, with no way to report its absence.
        // It must be the one beside the front: another cuDNN's may come first on the library path.
        let beside = library::file_of(api.cudnnGetVersion as *const c_void).map(|front| front.with_file_name(ctc));
        beside.and_then(library::open).ok_or_else(|| missing(ctc))?;
        // SAFETY: it takes nothing.
        let version = unsafe { (api.cudnnGetVersion)() } as u32;
        Ok(Self { api, info: LibraryInfo { path, version: (version / 10000, version / 100 % 100) } })
    }

    fn check(&self, call: &'static str, status: c_int) -> Result {
        const NOT_SUPPORTED: std::ops::Range<c_int> = 3000..4000;
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it returns a static string for any status.
        Err(unsafe { library::failure(call, (self.api.cudnnGetErrorString)(status), NOT_SUPPORTED.contains(&status)) })
    }
}

/// A batch as cuDNN takes it. Every target must have a label and fit its input.
#[derive(Default)]
pub struct Transcripts {
    pub labels: Vec<c_int>,
    pub label_lengths: Vec<c_int>,
    pub input_lengths: Vec<c_int>,
}

/// A call's descriptors. The input and the gradient have one layout.
pub struct CtcCall<'a> {
    library: &'static Cudnn,
    tensor: Owned,
    loss: Owned,
    algorithm: c_int,
    transcripts: &'a Transcripts,
}

impl<'a> CtcCall<'a> {
    /// Sizes and strides must be under 2^31.
    pub fn new(
        dtype: DType,
        [shape, strides]: [[usize; 3]; 2],
        transcripts: &'a Transcripts,
        deterministic: bool,
    ) -> Result<Self> {
        const SOFTMAX: c_int = 1;
        const ZERO_OUT_OF_BOUNDS_GRADIENTS: c_int = 0;
        let (library, dtype, mut handle) = (cudnn()?, c_int::from(dtype == DType::F64), Handle::default());
        let [shape, strides] = [shape, strides].map(|sizes| sizes.map(|size| size as c_int));
        let longest = transcripts.label_lengths.iter().copied().max().unwrap_or(1);
        // SAFETY: the pointers are to live values, and each handle goes to functions of its kind.
        unsafe {
            call!(library, cudnnCreateTensorDescriptor(&mut handle))?;
            let tensor = Owned(handle, library.api.cudnnDestroyTensorDescriptor);
            call!(library, cudnnSetTensorNdDescriptor(tensor.0, dtype, 3, shape.as_ptr(), strides.as_ptr()))?;
            call!(library, cudnnCreateCTCLossDescriptor(&mut handle))?;
            let loss = Owned(handle, library.api.cudnnDestroyCTCLossDescriptor);
            call!(
                library,
                cudnnSetCTCLossDescriptor_v9(loss.0, dtype, SOFTMAX, ZERO_OUT_OF_BOUNDS_GRADIENTS, longest)
            )?;
            Ok(Self { library, tensor, loss, algorithm: c_int::from(!deterministic), transcripts })
        }
    }

    /// The GPU's handle holds one stream at a time, so calls take turns. It is kept for the life of the process.
    fn with_handle<T>(&self, gpu: &Gpu, work: impl FnOnce(Handle) -> Result<T>) -> Result<T> {
        // SAFETY: the pointer is to a live handle.
        let handle = gpu.lasting(&gpu.cudnn, |handle| unsafe { call!(self.library, cudnnCreate(handle)) })?;
        gpu.enter(|| work(*handle))
    }

    fn integers(&self) -> [*const c_int; 3] {
        let Transcripts { labels, label_lengths, input_lengths } = self.transcripts;
        [labels, label_lengths, input_lengths].map(|integers| integers.as_ptr())
    }

    fn gradient_descriptor(&self, has_gradient: bool) -> Handle {
        if has_gradient { self.tensor.0 } else { Handle::default() }
    }

    /// # Safety
    ///
    /// The transcripts must have a length of each kind for each sample, and as many labels as those say.
    pub unsafe fn workspace_size(&self, gpu: &Gpu, has_gradient: bool) -> Result<usize> {
        let ([labels, lengths, frames], gradient, mut bytes) =
            (self.integers(), self.gradient_descriptor(has_gradient), 0);
        let (input, algorithm, loss) = (self.tensor.0, self.algorithm, self.loss.0);
        // SAFETY: the caller vouches for the transcripts.
        self.with_handle(gpu, |handle| unsafe {
            call!(
                self.library,
                cudnnGetCTCLossWorkspaceSize(
                    handle, input, gradient, labels, lengths, frames, algorithm, loss, &mut bytes
                )
            )
        })?;
        Ok(bytes)
    }

    /// Queues the costs and, unless its address is zero, the gradient of the frames in use.
    ///
    /// # Safety
    ///
    /// As for [`Self::workspace_size`], which gives `bytes`. The addresses must be on the queue's GPU and fit the call.
    pub unsafe fn run(&self, [input, costs, gradient, workspace]: [usize; 4], bytes: usize, queue: &Queue) -> Result {
        let ([labels, lengths, frames], descriptor) = (self.integers(), self.gradient_descriptor(gradient != 0));
        // SAFETY: the caller's duty is the same.
        self.with_handle(queue.gpu, |handle| unsafe {
            call!(self.library, cudnnSetStream(handle, queue.stream))?;
            #[rustfmt::skip]
            let status = (self.library.api.cudnnCTCLoss)(
                handle, self.tensor.0, input, labels, lengths, frames, costs, descriptor, gradient, self.algorithm,
                self.loss.0, workspace, bytes,
            );
            // The handle outlives the stream.
            let released = call!(self.library, cudnnSetStream(handle, Handle::default()));
            self.library.check("cudnnCTCLoss", status).and(released)
        })
    }
}
