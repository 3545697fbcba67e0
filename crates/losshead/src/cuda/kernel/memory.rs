//! Typed access to plain addresses.

use super::ptx::{Space, load, narrow_pair, narrow_pair_to_fp8, store, store_byte, widen_f16};
use super::real::Real;
use crate::DType;
use crate::tensor::Tensor;
use bytemuck::{Pod, Zeroable};
use cubecl_core as cubecl;
use cubecl_core::prelude::*;

/// The widest access.
pub type Words = Vector<u32, Const<4>>;
pub const VECTOR_BYTES: usize = 16;

/// A tensor as a kernel argument. Strides are in bytes. An absent tensor has address zero.
#[derive(CubeType, CubeLaunch, Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Strided {
    pub address: u64,
    pub stride0: u64,
    pub stride1: u64,
    pub stride2: u64,
    pub element_bytes: u64,
}

impl From<Tensor> for Strided {
    fn from(tensor: Tensor) -> Self {
        let element_bytes = tensor.dtype.size() as u64;
        let [stride0, stride1, stride2] = tensor.strides.map(|stride| stride as u64 * element_bytes);
        Self { address: tensor.address as u64, stride0, stride1, stride2, element_bytes }
    }
}

impl From<Option<Tensor>> for Strided {
    fn from(tensor: Option<Tensor>) -> Self {
        tensor.map(Self::from).unwrap_or_default()
    }
}

#[cube]
impl Strided {
    pub fn is_present(&self) -> bool {
        self.address != 0
    }

    /// The address of element `[first, second, 0]`.
    pub fn at(&self, first: u32, second: u32) -> u64 {
        self.address + first as u64 * self.stride0 + second as u64 * self.stride1
    }

    /// Reads a sample's upstream gradient, which is one if absent.
    pub fn upstream<F: Real>(&self, sample: u32) -> F {
        let mut upstream = F::new(1.0f32);
        if self.is_present() {
            upstream = load::<F>(self.at(sample, 0u32), Space::Global);
        }
        upstream
    }

    /// Reads an i32 or i64.
    pub fn integer(&self, first: u32, second: u32) -> i64 {
        let address = self.at(first, second);
        if self.element_bytes == 8 {
            load::<i64>(address, Space::Global)
        } else {
            load::<i32>(address, Space::Global) as i64
        }
    }
}

/// Reads one stored float, of 16 bits or more.
#[cube]
pub fn read<F: Real>(address: u64, #[comptime] dtype: DType) -> F {
    if comptime![dtype.size() == 2] {
        widen::<F>(load::<u16>(address, Space::Global) as u32, dtype)
    } else {
        load::<F>(address, Space::Global)
    }
}

/// Rounds and stores one float.
#[cube]
pub fn write<F: Real>(address: u64, value: F, #[comptime] dtype: DType) {
    if comptime![dtype.is_fp8()] {
        store_byte(address, narrow_pair_to_fp8(f32::cast_from(value), 0.0, comptime![dtype == DType::F8E5M2]));
    } else if comptime![dtype.size() == 2] {
        let pair = narrow_pair(f32::cast_from(value), 0.0, comptime![dtype == DType::Bf16]);
        store::<u16>(address, pair as u16, Space::Global);
    } else {
        store::<F>(address, value, Space::Global);
    }
}

/// The bits of a magnitude. As integers they are in order, with NaN above infinity.
#[cube]
pub fn magnitude_bits(value: f32) -> u32 {
    u32::reinterpret(value) & 0x7fff_ffff
}

/// The 16-bit float in the low half of `word`.
#[cube]
fn widen<F: Real>(word: u32, #[comptime] dtype: DType) -> F {
    if comptime![dtype == DType::Bf16] {
        F::cast_from(f32::reinterpret(word << 16))
    } else {
        F::cast_from(widen_f16(word as u16))
    }
}

/// The float at `index` among those that `words` holds.
#[cube]
pub fn unpack<F: Real>(words: Words, #[comptime] index: usize, #[comptime] dtype: DType) -> F {
    if comptime![dtype.size() == 2] {
        widen::<F>(words.extract(comptime![index / 2]) >> comptime![index as u32 % 2 * 16], dtype)
    } else if comptime![dtype.size() == 4] {
        F::reinterpret(words.extract(index))
    } else {
        let (low, high) = (words.extract(comptime![2 * index]), words.extract(comptime![2 * index + 1]));
        F::reinterpret(((high as u64) << 32) | low as u64)
    }
}

/// Rounds as many of `values`, from `first` on, as fill one access.
#[cube]
pub fn pack<F: Real>(values: &Array<F>, #[comptime] first: usize, #[comptime] dtype: DType) -> Words {
    let mut words = Words::new(0u32);
    #[unroll]
    for k in 0..4usize {
        let word = if comptime![dtype.is_fp8()] {
            let (at, e5m2) = (first + 4 * k, comptime![dtype == DType::F8E5M2]);
            let low = narrow_pair_to_fp8(f32::cast_from(values[at]), f32::cast_from(values[at + 1]), e5m2);
            low | (narrow_pair_to_fp8(f32::cast_from(values[at + 2]), f32::cast_from(values[at + 3]), e5m2) << 16)
        } else if comptime![dtype.size() == 2] {
            let (low, high) = (values[first + 2 * k], values[first + 2 * k + 1]);
            narrow_pair(f32::cast_from(low), f32::cast_from(high), comptime![dtype == DType::Bf16])
        } else if comptime![dtype.size() == 4] {
            u32::reinterpret(values[first + k])
        } else {
            (u64::reinterpret(values[first + k / 2]) >> comptime![k as u64 % 2 * 32]) as u32
        };
        words.insert(k, word);
    }
    words
}
