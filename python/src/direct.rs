//! Whether a call may go round torch's dispatcher. Asked in Python, this takes longer than a small loss does.

use crate::dlpack;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyTuple, PyType};

/// Whether nothing but the compiler can be tracing or transforming the call, and each tensor's values are what its
/// memory holds.
#[pyfunction]
pub fn is_direct(arguments: &Bound<PyTuple>) -> PyResult<bool> {
    static WATCHERS: PyOnceLock<[Py<PyAny>; 3]> = PyOnceLock::new();
    static TYPES: [PyOnceLock<Py<PyType>>; 2] = [const { PyOnceLock::new() }; 2];
    let py = arguments.py();
    let watchers = WATCHERS.get_or_try_init(py, || {
        let find = |name| PyResult::Ok(py.import("torch._C")?.getattr(name)?.unbind());
        PyResult::Ok([
            find("_len_torch_dispatch_stack")?,
            find("_are_functorch_transforms_active")?,
            find("_is_tracing")?,
        ])
    })?;
    for is_watching in watchers {
        if is_watching.bind(py).call0()?.is_truthy()? {
            return Ok(false);
        }
    }
    let (tensor, parameter) = (TYPES[0].import(py, "torch", "Tensor")?, TYPES[1].import(py, "torch.nn", "Parameter")?);
    for argument in arguments.iter_borrowed() {
        let kind = argument.get_type();
        let is_fit =
            if kind.is(tensor) || kind.is(parameter) { is_plain(&argument)? } else { !is_subtype(&kind, tensor) };
        if !is_fit {
            return Ok(false);
        }
    }
    Ok(true)
}

/// `issubclass` would ask torch's metaclass.
fn is_subtype(kind: &Bound<PyType>, base: &Bound<PyType>) -> bool {
    // SAFETY: we are attached, and both are types.
    unsafe { pyo3::ffi::PyType_IsSubtype(kind.as_type_ptr(), base.as_type_ptr()) != 0 }
}

/// Sparse, meta and wrapped tensors have no description, and torch's lazy zeros no address.
fn is_plain(tensor: &Bound<PyAny>) -> PyResult<bool> {
    // SAFETY: the description was just made.
    let has_memory = dlpack::torch().describe(tensor).is_ok_and(|it| unsafe { it.is_in_memory() });
    Ok(has_memory && !tensor.call_method0(intern!(tensor.py(), "is_neg"))?.is_truthy()?)
}
