//! What can go wrong.

use crate::Operation;
use std::fmt::Display;

/// The result of any call that can fail.
pub type Result<T = ()> = std::result::Result<T, Error>;

/// Why a call failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument does not fit the problem, the plan or a stated limit.
    #[error("`{argument}`: got {found}, expected {expected}")]
    InvalidArgument {
        /// The argument's name.
        argument: &'static str,
        /// What came.
        found: String,
        /// What would have worked.
        expected: String,
    },
    /// One sample has a bad label or length.
    #[error("{operation}: sample {sample} {}", fault.describe(*value, *limit))]
    InvalidSample {
        /// The operation that met it.
        operation: Operation,
        /// The sample's place in the batch.
        sample: usize,
        /// What is wrong.
        fault: Fault,
        /// The label or length.
        value: i64,
        /// The bound that it broke; see [`Fault`].
        limit: i64,
    },
    /// The GPU or its libraries cannot do this. The message gives the rule.
    #[error("{0}")]
    Unsupported(String),
    /// A driver, library or device is missing. The message says what to install.
    #[error("{0}")]
    Unavailable(String),
    /// Memory for a workspace could not be had.
    #[error("out of memory on {device} for a workspace of {bytes} bytes")]
    OutOfMemory {
        /// Where it was wanted.
        device: crate::Device,
        /// How much was wanted.
        bytes: usize,
    },
    /// A call into an NVIDIA library failed.
    #[error("{call} failed: {message}")]
    Cuda {
        /// The function that failed.
        call: &'static str,
        /// The library's own account.
        message: String,
    },
}

impl Error {
    /// An [`Error::InvalidArgument`].
    #[cold]
    pub fn invalid(argument: &'static str, found: impl Display, expected: impl Display) -> Self {
        Self::InvalidArgument { argument, found: found.to_string(), expected: expected.to_string() }
    }
}

/// What is wrong with a sample.
#[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::Contiguous)]
#[non_exhaustive]
#[repr(u32)]
pub enum Fault {
    /// Its input length is negative or above the limit.
    InputLength = 1,
    /// Its target length is negative or above the limit.
    TargetLength,
    /// A label is negative or above the limit, which is the last class.
    Label,
    /// A label is the blank.
    BlankLabel,
    /// It is the last sample, and the concatenated targets do not end where it does.
    LengthSum,
    /// Its target needs more frames than the limit, which it has.
    TooLong,
}

impl Fault {
    fn describe(self, value: i64, limit: i64) -> String {
        match self {
            Self::InputLength => format!("has input length {value}, expected 0 to {limit}"),
            Self::TargetLength => format!("has target length {value}, expected 0 to {limit}"),
            Self::Label => format!("has label {value}, expected a class from 0 to {limit}"),
            Self::BlankLabel => format!("has the blank ({value}) in its target"),
            Self::TooLong => format!("has a target that needs {value} frames, but only {limit} frames"),
            Self::LengthSum => {
                format!("brings the sum of the target lengths to {value}, but `targets` has {limit} labels")
            }
        }
    }
}
