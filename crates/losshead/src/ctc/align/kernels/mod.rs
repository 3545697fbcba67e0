//! The CUDA kernels, in launch order, after CTC's for the targets' starts. `docs/align.md` explains the method.
//!
//! | Kernel | Work | One for each |
//! |---|---|---|
//! | [`emissions`] | the top, and with few classes a table of emissions | frame of a sample |
//! | [`path`] | checks the labels, sweeps forward, and traces the path back | sample |
//! | [`verdict`] | reports the first bad sample | launch |

mod emissions;
mod path;
mod tile;
mod verdict;

pub use path::{MOST_UNITS, SHARED_BYTES};
pub use tile::{CHUNK, LEAST_HELD, MOST_HELD, fresh};
pub use verdict::VERDICT_UNITS;

use crate::DType;
use crate::ctc::kernels::{Job as Lattice, Sample};
use crate::cuda::compile::Kernel;
use crate::cuda::kernel::memory::Strided;
use crate::cuda::kernel::real::Real;
use crate::cuda::kernel::row::{MAX_CUBE, RowVariant};
use bytemuck::{Pod, Zeroable};
use cubecl_core as cubecl;
use cubecl_core::ir::Scope;
use cubecl_core::prelude::*;

/// `[..]` is the layout of one sample's part of a region. A *state* is two f64s: a position's blank and its label.
#[derive(CubeType, CubeLaunch, Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Job {
    pub lattice: Lattice,
    pub has_wildcard: u64,
    pub wildcard: u64,
    pub skip_too_long: u64,
    pub reads_every_class: u64,
    /// In the table: the classes and the wildcard, or none.
    pub columns: u64,
    /// Chunks that hold every frame and one more.
    pub chunks: u64,
    /// Chunks between checkpoints, and the positions that a path can visit in them.
    pub segment: u64,
    pub reach: u64,
    /// Units in a cube of the path.
    pub units: u64,
    /// f64 `[frame][column]`.
    pub table: u64,
    /// Two f64 `[frame]`: the top, and what normalises logits besides. That is NaN with NaN or +infinity in the frame.
    pub tops: u64,
    /// States `[row][position]`: two rows to work in, then one after each segment.
    pub checkpoints: u64,
    pub checkpoint_rows: u64,
    /// States `[chunk][position]`, for the segment that is being traced.
    pub replays: u64,
    /// Two u32: the position of the first bad label, and the frames that the target needs.
    pub verdicts: u64,
    pub path: Strided,
    pub scores: Strided,
}

#[cube]
impl Job {
    fn is_wildcard(&self, label: i64) -> bool {
        self.has_wildcard != 0 && label as u64 == self.wildcard
    }

    /// CTC's, but the number of classes for the wildcard.
    fn class(&self, sample: &Sample, position: u32) -> u32 {
        let mut class = self.lattice.class(sample, position);
        if position < sample.labels && self.has_wildcard != 0 {
            class = select(
                self.is_wildcard(self.lattice.raw_label(sample, position)),
                self.lattice.sizes.classes as u32,
                class,
            );
        }
        class
    }
}

/// Where the path's emissions come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Source {
    pub dtype: DType,
    pub is_tabled: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum AlignKernel {
    Emissions(RowVariant),
    /// With the positions in each lane.
    Path(Source, usize),
    Verdict,
}

impl AlignKernel {
    fn expand_in<F: Real>(&self, scope: &Scope, job: &JobExpand) {
        match *self {
            Self::Emissions(variant) => emissions::emissions::expand::<F>(scope, job, variant),
            Self::Path(source, held) => path::path::expand::<F>(scope, job, source, held),
            Self::Verdict => verdict::verdict::expand(scope, job),
        }
    }
}

impl Kernel for AlignKernel {
    type Arguments = Job;

    fn name(&self) -> &'static str {
        match self {
            Self::Emissions(_) => "losshead_align_emissions",
            Self::Path(..) => "losshead_align_path",
            Self::Verdict => "losshead_align_verdict",
        }
    }

    fn max_block(&self) -> u32 {
        match self {
            Self::Emissions(_) => MAX_CUBE as u32,
            Self::Path(..) => MOST_UNITS as u32,
            Self::Verdict => VERDICT_UNITS,
        }
    }

    fn expand(&self, scope: &Scope, job: &JobExpand) {
        match *self {
            Self::Emissions(RowVariant { dtype: DType::F64, .. }) | Self::Path(Source { dtype: DType::F64, .. }, _) => {
                self.expand_in::<f64>(scope, job)
            }
            _ => self.expand_in::<f32>(scope, job),
        }
    }
}
