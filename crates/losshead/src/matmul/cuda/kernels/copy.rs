//! Copies a tensor to other strides, and pads it with zeros.

use crate::cuda::compile::Kernel;
use crate::cuda::kernel::memory::{Strided, Words};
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
    pub from: Strided,
    pub to: Strided,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CopyKernel {
    pub element_bytes: usize,
    /// Bytes go from dense columns to dense rows, which are aligned and of whole vectors.
    pub transposes: bool,
}

impl Kernel for CopyKernel {
    type Arguments = CopyJob;

    fn name(&self) -> &'static str {
        if self.transposes { "losshead_transpose" } else { "losshead_copy" }
    }

    fn max_block(&self) -> u32 {
        UNITS as u32
    }

    fn expand(&self, scope: &Scope, job: &CopyJobExpand) {
        match self.element_bytes {
            8 => copy::expand::<u64>(scope, job, *self),
            2 => copy::expand::<u16>(scope, job, *self),
            _ => copy::expand::<u32>(scope, job, *self),
        }
    }
}

#[cube]
fn copy<T: Int>(job: &CopyJob, #[comptime] kernel: CopyKernel) {
    let share = job.patches.share(kernel.transposes);
    let filled = select(share.row < job.rows as u32, job.columns as u32, 0);
    let mut values = Array::<T>::new(ITEMS);
    #[unroll]
    for item in 0..ITEMS {
        values[item] = T::from_int(0);
        if share.column(item) < filled {
            let address = share.address(&job.from, item);
            if comptime![kernel.element_bytes == 1] {
                values[item] = T::cast_from(load_byte(address));
            } else {
                values[item] = load::<T>(address, Space::Global);
            }
        }
    }

    if kernel.transposes {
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
                if comptime![kernel.element_bytes == 1] {
                    store_byte(address, u32::cast_from(values[item]));
                } else {
                    store::<T>(address, values[item], Space::Global);
                }
            }
        }
    }
}
