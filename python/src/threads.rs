//! CPU work runs on torch's own threads, through two functions of its stable C interface.

use libloading::{Library, library_filename};
use losshead::cpu::{Threads, use_threads};
use pyo3::exceptions::PyImportError;
use pyo3::prelude::*;
use std::ffi::c_void;

type Body = unsafe extern "C" fn(i64, i64, *mut c_void);

struct Torch {
    get_num_threads: unsafe extern "C" fn(*mut u32) -> i32,
    parallel_for: unsafe extern "C" fn(i64, i64, i64, Body, *mut c_void) -> i32,
    /// A fork of this process may lack threads that OpenMP has started, and would wait for them for ever.
    owner: u32,
}

/// torch must have been imported.
pub fn load() -> PyResult<()> {
    // SAFETY: the library is already in the process, and the declarations follow its `shim.h`.
    let find = || unsafe {
        let library = Box::leak(Box::new(Library::new(library_filename("torch_cpu"))?));
        let (get_num_threads, parallel_for) =
            (*library.get("torch_get_num_threads")?, *library.get("torch_parallel_for")?);
        Ok(Torch { get_num_threads, parallel_for, owner: std::process::id() })
    };
    let torch = find().map_err(|error: libloading::Error| {
        PyImportError::new_err(format!("losshead needs torch 2.11 or later: {error}"))
    })?;
    use_threads(Box::leak(Box::new(torch)));
    Ok(())
}

impl Threads for Torch {
    fn count(&self) -> usize {
        if self.owner != std::process::id() {
            return 1;
        }
        let mut count = 1;
        // SAFETY: the pointer is to a live integer.
        unsafe { (self.get_num_threads)(&mut count) };
        count as usize
    }

    fn repeat(&self, times: usize, mut work: &(dyn Fn() + Sync)) {
        unsafe extern "C" fn body(begin: i64, end: i64, work: *mut c_void) {
            // SAFETY: it points at the argument, which outlives the loop.
            (begin..end).for_each(|_| unsafe { work.cast::<&(dyn Fn() + Sync)>().read() }());
        }
        // SAFETY: `body` reads the pointer as what it is.
        unsafe { (self.parallel_for)(0, times as i64, 1, body, (&raw mut work).cast()) };
    }
}
