//! Element types.

use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};
use std::fmt;

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// FP8 with four exponent bits, up to 448. For products.
    F8E4M3,
    /// FP8 with five exponent bits, up to 57,344. For products.
    F8E5M2,
    /// IEEE half precision. A storage type: arithmetic is in f32.
    F16,
    /// bfloat16. A storage type: arithmetic is in f32.
    Bf16,
    /// IEEE single precision.
    F32,
    /// IEEE double precision.
    F64,
    /// For labels and lengths.
    I32,
    /// For labels and lengths.
    I64,
    /// For workspaces.
    U8,
}

impl DType {
    pub(crate) const FLOATS: &[Self] = &[Self::F16, Self::Bf16, Self::F32, Self::F64];
    pub(crate) const FP8: &[Self] = &[Self::F8E4M3, Self::F8E5M2];
    pub(crate) const INTEGERS: &[Self] = &[Self::I32, Self::I64];

    /// Bytes in one element.
    pub const fn size(self) -> usize {
        match self {
            Self::U8 | Self::F8E4M3 | Self::F8E5M2 => 1,
            Self::F16 | Self::Bf16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::F64 | Self::I64 => 8,
        }
    }

    /// The type that inputs of this type are computed in. Losses and upstream gradients have it.
    pub const fn math(self) -> Self {
        match self {
            Self::F8E4M3 | Self::F8E5M2 | Self::F16 | Self::Bf16 => Self::F32,
            other => other,
        }
    }

    /// For a float, the distance from one to the next number.
    #[cfg(feature = "cuda")]
    pub(crate) fn epsilon(self) -> f64 {
        0.5f64.powi(match self {
            Self::F8E5M2 => 2,
            Self::F8E4M3 => 3,
            Self::Bf16 => 7,
            Self::F16 => 10,
            Self::F32 => 23,
            _ => 52,
        })
    }

    /// For a float, the least number that has all its digits.
    #[cfg(feature = "cuda")]
    pub(crate) fn least_normal(self) -> f64 {
        match self {
            Self::F8E4M3 => 0.5f64.powi(6),
            Self::F8E5M2 | Self::F16 => 0.5f64.powi(14),
            Self::Bf16 | Self::F32 => f32::MIN_POSITIVE.into(),
            _ => f64::MIN_POSITIVE,
        }
    }

    pub(crate) const fn is_fp8(self) -> bool {
        matches!(self, Self::F8E4M3 | Self::F8E5M2)
    }

    #[inline]
    pub(crate) fn check(self, argument: &'static str, allowed: &[Self]) -> crate::Result {
        if allowed.contains(&self) { Ok(()) } else { self.refuse(argument, allowed) }
    }

    #[cold]
    fn refuse(self, argument: &'static str, allowed: &[Self]) -> crate::Result {
        let names: Vec<_> = allowed.iter().map(Self::to_string).collect();
        Err(crate::Error::invalid(argument, format_args!("type {self}"), names.join(" or ")))
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// A Rust type that a view can hold.
pub trait Element: bytemuck::Pod + Send + Sync + Sealed {
    /// Its run-time name.
    const DTYPE: DType;
}

/// Views trust `Element::DTYPE` for sizes, so only this crate may state it.
pub trait Sealed {}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => {$(
        impl Sealed for $rust {}
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}
elements!(F8E4M3 => F8E4M3, F8E5M2 => F8E5M2);
elements!(f16 => F16, bf16 => Bf16, f32 => F32, f64 => F64, i32 => I32, i64 => I64, u8 => U8);
