//! From the library's errors to Python's.

use losshead::Error;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

pyo3::import_exception!(losshead._errors, InputError);
pyo3::import_exception!(torch, OutOfMemoryError);

pub type Result<T = ()> = std::result::Result<T, Raised>;

/// Gives an argument the name that it has in Python.
pub fn renamed(names: &'static [(&str, &str)]) -> impl Fn(Error) -> Error {
    move |mut error| {
        if let Error::InvalidArgument { argument, .. } = &mut error {
            *argument = names.iter().find(|(ours, _)| ours == argument).map_or(*argument, |(_, theirs)| theirs);
        }
        error
    }
}

pub struct Raised(PyErr);

impl Raised {
    /// For what a kernel found after its call had returned.
    pub fn earlier(error: Error) -> Self {
        Self(InputError::new_err(format!("in an earlier call, {error}")))
    }
}

impl From<Error> for Raised {
    fn from(error: Error) -> Self {
        let message = error.to_string();
        Self(match error {
            Error::InvalidArgument { .. } | Error::InvalidSample { .. } | Error::Unsupported(_) => {
                InputError::new_err(message)
            }
            Error::OutOfMemory { .. } => OutOfMemoryError::new_err(message),
            _ => PyRuntimeError::new_err(message),
        })
    }
}

impl From<PyErr> for Raised {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<Raised> for PyErr {
    fn from(Raised(error): Raised) -> Self {
        error
    }
}
