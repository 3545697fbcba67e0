//! DLPack's C exchange API (version 1), through which torch shows its tensors, streams and allocator.

use losshead::{Allocator, DType, Device, Error, ViewMut};
use pyo3::exceptions::PyImportError;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::OnceLock;

const CPU: i32 = 1;
const CUDA: i32 = 2;
const PINNED: i32 = 3;
/// Host memory that is quicker to clear than to ask torch for.
const SMALL_BYTES: usize = 32 << 10;

#[repr(C)]
pub struct Description {
    data: *mut c_void,
    device_type: i32,
    ordinal: i32,
    rank: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

#[repr(C)]
struct Managed {
    version: [u32; 2],
    owner: *mut c_void,
    delete: unsafe extern "C" fn(*mut Managed),
    flags: u64,
    tensor: Description,
}

type SetError = unsafe extern "C" fn(*mut c_void, *const c_char, *const c_char);

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Exchange {
    version: [u32; 2],
    older: usize,
    allocate: unsafe extern "C" fn(*mut Description, *mut *mut Managed, *mut c_void, SetError) -> c_int,
    unused: [usize; 2],
    describe: Option<unsafe extern "C" fn(*mut pyo3::ffi::PyObject, *mut Description) -> c_int>,
    current_stream: unsafe extern "C" fn(i32, i32, *mut *mut c_void) -> c_int,
}

static TORCH: OnceLock<Exchange> = OnceLock::new();

/// Reads the table from `torch.Tensor`.
pub fn load(tensor_type: &Bound<PyAny>) -> PyResult<()> {
    let capsule = tensor_type.getattr("__dlpack_c_exchange_api__")?.cast_into::<PyCapsule>()?;
    let table = capsule.pointer_checked(Some(c"dlpack_exchange_api"))?;
    // SAFETY: every version of the table starts with its number, and version 1 has this layout.
    let table = unsafe { (table.cast::<u32>().read() == 1).then(|| table.cast::<Exchange>().read()) };
    let usable = table.filter(|table| table.describe.is_some());
    let table = usable.ok_or_else(|| PyImportError::new_err("this torch has no DLPack 1: upgrade losshead"))?;
    TORCH.get_or_init(|| table);
    Ok(())
}

pub fn torch() -> &'static Exchange {
    TORCH.get().expect("the module loads it on import")
}

impl Exchange {
    /// The result's shape and strides last until Python code next runs.
    pub fn describe(&self, tensor: &Bound<PyAny>) -> PyResult<Description> {
        let (describe, mut description) = (self.describe.expect("loading checked it"), MaybeUninit::uninit());
        // SAFETY: we are attached, the package passes only tensors, and success fills the description.
        unsafe {
            match describe(tensor.as_ptr(), description.as_mut_ptr()) {
                0 => Ok(description.assume_init()),
                _ => Err(PyErr::fetch(tensor.py())),
            }
        }
    }

    /// This thread's current `CUstream` on a GPU.
    pub fn current_stream(&self, py: Python, ordinal: usize) -> PyResult<*mut c_void> {
        let mut stream = ptr::null_mut();
        // SAFETY: we are attached, and the pointer is to a live handle.
        match unsafe { (self.current_stream)(CUDA, ordinal as i32, &mut stream) } {
            0 => Ok(stream),
            _ => Err(PyErr::fetch(py)),
        }
    }
}

/// torch's caching allocator reuses freed memory in the order of the current stream.
impl Allocator for Exchange {
    fn lend(&self, device: Device, bytes: usize, run: &mut dyn FnMut(ViewMut) -> losshead::Result) -> losshead::Result {
        unsafe extern "C" fn keep_message(slot: *mut c_void, _kind: *const c_char, message: *const c_char) {
            // SAFETY: the slot is the string below, and the message is a C string.
            unsafe { *slot.cast::<String>() = CStr::from_ptr(message).to_string_lossy().into() };
        }
        if device == Device::Cpu && bytes <= SMALL_BYTES {
            return run((&mut vec![0u8; bytes]).into());
        }
        let (device_type, ordinal) = if let Device::Cuda(ordinal) = device { (CUDA, ordinal as i32) } else { (CPU, 0) };
        let mut wanted = Description {
            data: ptr::null_mut(),
            device_type,
            ordinal,
            rank: 1,
            code: 1,
            bits: 8,
            lanes: 1,
            shape: &(bytes as i64),
            strides: &1,
            byte_offset: 0,
        };
        let (mut memory, mut message) = (ptr::null_mut(), String::new());
        // SAFETY: the pointers are to live values. On success the bytes are ours until they are deleted.
        unsafe {
            if (self.allocate)(&mut wanted, &mut memory, (&raw mut message).cast(), keep_message) != 0 {
                let is_full = message.contains("out of memory") || message.contains("can't allocate memory");
                return Err(if is_full {
                    Error::OutOfMemory { device, bytes }
                } else {
                    Error::Cuda { call: "torch.empty", message }
                });
            }
            let result = run(ViewMut::from_raw(device, DType::U8, (*memory).tensor.address(), bytes));
            ((*memory).delete)(memory);
            result
        }
    }
}

impl Description {
    pub fn address(&self) -> usize {
        self.data.expose_provenance() + self.byte_offset as usize
    }

    /// Whether it is at an address that the library can read. One that is mapped from a file can start at any byte.
    ///
    /// # Safety
    ///
    /// As for [`Self::layout`].
    pub unsafe fn is_in_memory(&self) -> bool {
        let is_placed = self.address() != 0 && self.address().is_multiple_of(usize::from(self.bits / 8));
        // SAFETY: the caller's duty is the same.
        self.device().is_some() && (is_placed || unsafe { self.layout() }[0].contains(&0))
    }

    pub fn device(&self) -> Option<Device> {
        match self.device_type {
            CPU | PINNED => Some(Device::Cpu),
            CUDA => Some(Device::Cuda(self.ordinal as usize)),
            _ => None,
        }
    }

    pub fn dtype(&self) -> Option<DType> {
        Some(match (self.code, self.bits, self.lanes) {
            (0, 32, 1) => DType::I32,
            (0, 64, 1) => DType::I64,
            (2, 16, 1) => DType::F16,
            (2, 32, 1) => DType::F32,
            (2, 64, 1) => DType::F64,
            (4, 16, 1) => DType::Bf16,
            (10, 8, 1) => DType::F8E4M3,
            (12, 8, 1) => DType::F8E5M2,
            _ => return None,
        })
    }

    /// The shape and the strides, neither of which torch lets be negative.
    ///
    /// # Safety
    ///
    /// No Python code may have run since the description was made, or run while they are borrowed.
    pub unsafe fn layout(&self) -> [&[usize]; 2] {
        [self.shape, self.strides].map(|sizes| match self.rank {
            0 => &[][..],
            // SAFETY: each has an entry for each dimension, and `usize` has 64 bits wherever torch runs.
            rank => unsafe { std::slice::from_raw_parts(sizes.cast(), rank as usize) },
        })
    }
}
