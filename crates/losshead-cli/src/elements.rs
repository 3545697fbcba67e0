//! Host data whose element type is known only at run time.

use bytemuck::{cast_slice, pod_collect_to_vec};
use losshead::{DType, Element, F8E4M3, bf16, f16};
use rand::{Rng, RngExt};
use rand_distr::StandardNormal;

/// The float types that a flag can name.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Float {
    F16,
    Bf16,
    F32,
    F64,
}

impl From<Float> for DType {
    fn from(float: Float) -> Self {
        match float {
            Float::F16 => Self::F16,
            Float::Bf16 => Self::Bf16,
            Float::F32 => Self::F32,
            Float::F64 => Self::F64,
        }
    }
}

#[derive(Clone)]
pub struct Elements {
    pub dtype: DType,
    pub len: usize,
    /// Aligned for any type.
    pub words: Vec<u64>,
}

impl Elements {
    pub fn new<T: Element>(values: &[T]) -> Self {
        Self::from_bytes(T::DTYPE, cast_slice(values))
    }

    pub fn from_bytes(dtype: DType, bytes: &[u8]) -> Self {
        Self { dtype, len: bytes.len() / dtype.size(), words: pod_collect_to_vec(bytes) }
    }

    /// Rounds to a float type.
    pub fn rounded(dtype: DType, values: impl Iterator<Item = f64>) -> Self {
        match dtype {
            DType::F8E4M3 => Self::new(&values.map(F8E4M3::from_f64).collect::<Vec<_>>()),
            DType::F16 => Self::new(&values.map(f16::from_f64).collect::<Vec<_>>()),
            DType::Bf16 => Self::new(&values.map(bf16::from_f64).collect::<Vec<_>>()),
            DType::F32 => Self::new(&values.map(|value| value as f32).collect::<Vec<_>>()),
            _ => Self::new(&values.collect::<Vec<_>>()),
        }
    }

    /// Normal values with this standard deviation.
    pub fn normal(dtype: DType, len: usize, spread: f64, rng: &mut impl Rng) -> Self {
        Self::rounded(dtype, (0..len).map(|_| spread * rng.sample::<f64, _>(StandardNormal)))
    }

    pub fn as_slice<T: Element>(&self) -> &[T] {
        cast_slice(&cast_slice::<_, u8>(&self.words)[..self.len * self.dtype.size()])
    }

    /// Widens a float.
    pub fn get(&self, index: usize) -> f64 {
        match self.dtype {
            DType::F16 => self.as_slice::<f16>()[index].into(),
            DType::Bf16 => self.as_slice::<bf16>()[index].into(),
            DType::F32 => self.as_slice::<f32>()[index].into(),
            _ => self.as_slice::<f64>()[index],
        }
    }

    pub fn converted(&self, dtype: DType) -> Self {
        Self::rounded(dtype, (0..self.len).map(|index| self.get(index)))
    }
}
