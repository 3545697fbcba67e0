//! Copies a tensor to other strides, and pads it with zeros.

use crate::Result;
use crate::cuda::Launch;
use crate::cuda::compile::Kernel;
use crate::cuda::kernel::memory::{Strided, VECTOR_BYTES, Words};
use crate::cuda::kernel::patch::{ITEMS, Patches, UNITS};
use crate::cuda::kernel::ptx::{Space, load, load_byte, store, store_byte};
use bytemuck::{Pod, Zeroable};
use cubecl_core as cubecl;
use cubecl_core::ir::Scope;
use cubecl_core::prelude::*;

#[derive(CubeType, CubeLaunch, Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct CopyJob {
    /// They cover the destination.
    pub patches: Patches,
    /// The source's size.
    pub rows: u64,
    pub columns: u64,
    /// The destination's columns.
    pub padded_columns: u64,
    pub from: Strided,
    pub to: Strided,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CopyKernel {
    /// Elements of this many bytes, with any strides.
    Elements(usize),
    /// Bytes go from dense columns to dense rows, which are aligned and of whole vectors.
    Transpose,
    /// Long, dense rows at any address. The items are the destination's aligned vectors.
    Vectors,
}

/// Vectors that a unit moves.
const VECTORS: usize = 4;

impl CopyKernel {
    pub fn patches(
        self,
        shape @ [batch, rows, columns]: [usize; 3],
        element_bytes: usize,
    ) -> Result<(Patches, Launch)> {
        match self {
            Self::Vectors => {
                Patches::new([batch, rows, (columns * element_bytes).div_ceil(VECTOR_BYTES) + 1], VECTORS, false)
            }
            _ => Patches::new(shape, ITEMS, self == Self::Transpose),
        }
    }
}

impl Kernel for CopyKernel {
    type Arguments = CopyJob;

    fn name(&self) -> &'static str {
        "losshead_copy"
    }

    fn max_block(&self) -> u32 {
        UNITS as u32
    }

    fn expand(&self, scope: &Scope, job: &CopyJobExpand) {
        match *self {
            Self::Vectors => copy_vectors::expand(scope, job),
            Self::Transpose => copy::expand::<u32>(scope, job, 1, true),
            Self::Elements(8) => copy::expand::<u64>(scope, job, 8, false),
            Self::Elements(2) => copy::expand::<u16>(scope, job, 2, false),
            Self::Elements(bytes) => copy::expand::<u32>(scope, job, bytes, false),
        }
    }
}

#[cube]
fn copy<T: Int>(job: &CopyJob, #[comptime] element_bytes: usize, #[comptime] transposes: bool) {
    let share = job.patches.share(ITEMS, transposes);
    let filled = select(share.row < job.rows as u32, job.columns as u32, 0);
    let mut values = Array::<T>::new(ITEMS);
    #[unroll]
    for item in 0..ITEMS {
        values[item] = T::from_int(0);
        if share.column(item) < filled {
            let address = share.address(&job.from, item);
            if comptime![element_bytes == 1] {
                values[item] = T::cast_from(load_byte(address));
            } else {
                values[item] = load::<T>(address, Space::Global);
            }
        }
    }

    if transposes {
        let mut words = Words::new(0u32);
        #[unroll]
        for item in 0..ITEMS {
            let byte = (u32::cast_from(values[item]) & 0xff) << comptime![item as u32 % 4 * 8];
            words.insert(comptime![item / 4], words.extract(comptime![item / 4]) | byte);
        }
        if share.has(0usize) {
            store::<Words>(share.address(&job.to, 0usize), words, Space::Global);
        }
    } else {
        #[unroll]
        for item in 0..ITEMS {
            if share.has(item) {
                let address = share.address(&job.to, item);
                if comptime![element_bytes == 1] {
                    store_byte(address, u32::cast_from(values[item]));
                } else {
                    store::<T>(address, values[item], Space::Global);
                }
            }
        }
    }
}

/// Each aligned vector of the destination is cut from two of the source. Near the ends of a row it goes byte by byte.
#[cube]
fn copy_vectors(job: &CopyJob) {
    let (share, bytes) = (job.patches.share(VECTORS, false), comptime![VECTOR_BYTES as u64]);
    let (from, to) = (job.from.at(share.matrix, share.row), job.to.at(share.matrix, share.row));
    let from_end = from + select(share.row < job.rows as u32, job.columns, 0) * job.to.element_bytes;
    let to_end = to + job.padded_columns * job.to.element_bytes;
    // Addresses in the two rows that belong together.
    let (source, destination) = (from - to % bytes, to - to % bytes);
    let skew = (source % bytes) as u32;

    let (mut low, mut high) = (Array::<Words>::new(VECTORS), Array::<Words>::new(VECTORS));
    let mut is_inner = Array::<bool>::new(VECTORS);
    #[unroll]
    for item in 0..VECTORS {
        let first = source - skew as u64 + share.column(item) as u64 * bytes;
        is_inner[item] = first >= from && first + 2 * bytes <= from_end;
        low[item] = Words::new(0u32);
        high[item] = Words::new(0u32);
        if is_inner[item] {
            low[item] = load::<Words>(first, Space::Global);
            high[item] = load::<Words>(first + bytes, Space::Global);
        }
    }
    #[unroll]
    for item in 0..VECTORS {
        let offset = share.column(item) as u64 * bytes;
        if is_inner[item] {
            store::<Words>(destination + offset, cut(low[item], high[item], skew), Space::Global);
        } else if share.has(item) {
            let mut values = Array::<u32>::new(VECTOR_BYTES);
            #[unroll]
            for byte in 0..VECTOR_BYTES {
                let address = source + offset + comptime![byte as u64];
                values[byte] = 0;
                if address >= from && address < from_end {
                    values[byte] = load_byte(address);
                }
            }
            #[unroll]
            for byte in 0..VECTOR_BYTES {
                let address = destination + offset + comptime![byte as u64];
                if address >= to && address < to_end {
                    store_byte(address, values[byte]);
                }
            }
        }
    }
}

/// The vector that starts `skew` bytes into `low`. Registers cannot be indexed, so it moves by halves.
#[cube]
fn cut(low: Words, high: Words, skew: u32) -> Words {
    let mut words = Array::<u32>::new(8usize);
    #[unroll]
    for k in 0..4usize {
        words[k] = low.extract(k);
        words[k + 4] = high.extract(k);
    }
    #[unroll]
    for k in 0..6usize {
        words[k] = select(skew & 8 != 0, words[k + 2], words[k]);
    }
    #[unroll]
    for k in 0..5usize {
        words[k] = select(skew & 4 != 0, words[k + 1], words[k]);
    }
    let mut result = Words::new(0u32);
    #[unroll]
    for k in 0..4usize {
        result.insert(k, ((((words[k + 1] as u64) << 32) | words[k] as u64) >> (skew % 4 * 8) as u64) as u32);
    }
    result
}
