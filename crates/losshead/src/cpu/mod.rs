//! The host: what it offers, and the parts that all CPU operations share.

mod fp8;
pub(crate) mod math;
pub(crate) mod pages;
pub(crate) mod row;
pub(crate) mod samples;
pub(crate) mod workers;

pub use workers::{Threads, use_threads};

use crate::{Error, Result};
use fearless_simd::{Level, Simd};
use std::fmt;

/// The vector instructions that a CPU plan uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum InstructionSet {
    /// AVX-512 as in Ice Lake, Zen 4 and later.
    Avx512,
    /// AVX2 with FMA.
    Avx2,
    /// What every processor of the build's target has: SSE2 on x86-64, NEON on AArch64.
    Baseline,
}

impl InstructionSet {
    /// Those that this processor has, the fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        [Self::Avx512, Self::Avx2, Self::Baseline].into_iter().filter(|set| set.level().is_some())
    }

    /// The one that plans use unless told otherwise.
    pub fn fastest() -> Self {
        Self::available().next().unwrap_or(Self::Baseline)
    }

    fn level(self) -> Option<Level> {
        match self {
            Self::Baseline => Some(Level::baseline()),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => Level::new().as_avx512().map(Simd::level),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => Level::new().as_avx2().map(Simd::level),
            #[cfg(not(target_arch = "x86_64"))]
            _ => None,
        }
    }

    pub(crate) fn require(self) -> Result<Level> {
        self.level().ok_or_else(|| Error::Unavailable(format!("this processor has no {self}")))
    }
}

impl fmt::Display for InstructionSet {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}
