//! `losshead._native`: turns torch's tensors into views. The package allocates every output.

mod align;
mod arguments;
mod direct;
mod dlpack;
mod error;
mod losses;
mod products;
mod streams;
mod threads;

use pyo3::prelude::*;

#[pymodule(gil_used = true)]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::align::{forced_align, token_spans, word_spans};
    #[pymodule_export]
    use crate::direct::is_direct;
    #[pymodule_export]
    use crate::losses::{cross_entropy_loss, ctc_loss, multilabel_margin_loss, scale_gradient};
    #[pymodule_export]
    use crate::products::{matmul, quantize};
    #[pymodule_export]
    use crate::streams::{raise_report, used_gpus};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pyfunction]
    fn add_package_folder(folder: std::path::PathBuf) {
        losshead::cuda::add_package_folder(folder);
    }

    #[pymodule_init]
    fn init(module: &Bound<PyModule>) -> PyResult<()> {
        crate::dlpack::load(&module.py().import("torch")?.getattr("Tensor")?)?;
        crate::threads::load()
    }
}
