//! The CPU back end. The `gemm` crate multiplies f32 or f64; we widen what goes in and finish what comes out.
//!
//! D is cut into *tiles*, whatever the number of threads. A tile's sums go straight to D, if they
//! can, or else to a worker's scratch.

mod finish;
mod panel;

use super::product::{Product, Role, Values};
use crate::cpu::math::Real;
use crate::cpu::workers::{in_rayon, share, threads_for};
use crate::tensor::Tensor;
use crate::workspace::{Region, Regions};
use crate::{DType, Result};
use fearless_simd::{Level, dispatch};
use gemm::Parallelism;
use std::ops::Range;
use std::ptr::with_exposed_provenance_mut;
use std::sync::atomic::{AtomicU32, Ordering};

/// The side of a tile in scratch, and the depth of a widened panel. Both are whole blocks of scales.
const TILE: usize = 512;
const DEPTH: usize = 512;
/// With this few rows, packing W costs more than multiplying by it. Sums that are stored by
/// column make the crate pack A instead, and narrow tiles spread the work over threads.
const FEW_ROWS: usize = 64;
const NARROW_TILE: usize = 128;
/// Terms that take as long as one element of a row-wise pass.
const TERMS_PER_ELEMENT: usize = 16;
/// Threads that share a tile need a pool and meet often, so each needs this many times the work.
const HELPER_COST: usize = 8;

#[derive(Clone, Debug)]
pub struct CpuPlan {
    product: Product,
    level: Level,
    /// Rows and columns.
    tile: [usize; 2],
    by_column: bool,
    /// Within each worker's part of the workspace.
    sums: Option<Region>,
    panels: Option<[Region; 2]>,
    worker_bytes: usize,
    workers: usize,
    /// Threads that are left to help with each tile.
    helpers: usize,
}

impl CpuPlan {
    pub fn new(product: Product, level: Level, limit: usize) -> Result<Self> {
        let ([batch, m, n], k, math) = (product.shape, product.k, product.math());
        let terms = (batch * m * n).saturating_mul(k.max(1));
        let widens = product.a.elements.dtype() != math;
        let is_wide = n >= 2 * NARROW_TILE || (n >= 2 * m && k >= DEPTH / 2);
        let by_column = m <= FEW_ROWS && is_wide && product.w.elements.storage.strides[2] == 1;
        let is_direct = !widens && !by_column && product.d.dtype() == math;
        let [rows, columns] = if is_direct { [m, n] } else { [TILE, if by_column { NARROW_TILE } else { TILE }] };
        let tile = [rows.min(m).max(1), columns.min(n).max(1)];

        let mut regions = Regions::default();
        let sums = (!is_direct).then(|| regions.add(&[tile[0], tile[1], math.size()])).transpose()?;
        let mut panel = |rows| regions.add(&[rows, k.min(DEPTH), math.size()]);
        let panels = if widens { Some([panel(tile[0])?, panel(tile[1])?]) } else { None };
        let worker_bytes = if is_direct { 0 } else { regions.size() };

        let elements = terms / m.clamp(1, TERMS_PER_ELEMENT);
        let threads = threads_for(elements);
        let tiles = batch * m.div_ceil(tile[0]) * n.div_ceil(tile[1]);
        let workers = threads.min(tiles).min(limit / worker_bytes.max(1)).max(1);
        let helpers = threads_for(elements / HELPER_COST).div_ceil(workers);
        Ok(Self { product, level, tile, by_column, sums, panels, worker_bytes, workers, helpers })
    }

    pub fn workspace_size(&self) -> usize {
        self.workers * self.worker_bytes
    }

    pub fn variant(&self) -> String {
        let [rows, columns] = self.tile;
        self.sums.map_or("direct".into(), |_| format!("tiles-{rows}x{columns}"))
    }

    /// # Safety
    ///
    /// The addresses must be those of host tensors that were bound to this plan's problem.
    pub unsafe fn run(&self, values: &Values) {
        let ([batch, m, n], [rows, columns]) = (self.product.shape, self.tile);
        let (down, across, amax) = (m.div_ceil(rows), n.div_ceil(columns), AtomicU32::new(0));
        let solve_tiles = |worker: usize, tiles: Range<usize>| {
            let scratch = values.addresses[Role::Workspace as usize] + worker * self.worker_bytes;
            for tile in tiles {
                let (matrix, row, column) =
                    (tile / across / down, tile / across % down * rows, tile % across * columns);
                let part =
                    self.product.part([matrix..matrix + 1, row..m.min(row + rows), column..n.min(column + columns)]);
                // SAFETY: tiles do not overlap, and the scratch is this worker's.
                unsafe {
                    match part.math() {
                        DType::F64 => self.solve::<f64>(&part, *values, scratch, &amax),
                        _ => self.solve::<f32>(&part, *values, scratch, &amax),
                    }
                }
            }
        };
        in_rayon(self.helpers > 1, || share(batch * down * across, self.workers, 1, solve_tiles));
        if let Some(operand) = self.product.amax {
            // SAFETY: it was bound as one f32.
            unsafe { operand.tensor(values).element::<u32>(0).write(amax.into_inner()) };
        }
    }

    /// # Safety
    ///
    /// As for [`Self::run`]; the tile and the scratch must be the caller's alone.
    unsafe fn solve<F: Real>(&self, tile: &Product, mut values: Values, scratch: usize, amax: &AtomicU32) {
        let ([_, m, n], d) = (tile.shape, tile.d.tensor(&values));
        let sums = self.sums.map_or(d, |region| {
            let strides = if self.by_column { [0, 1, m] } else { [0, n, 1] };
            Tensor { address: region.within(scratch), dtype: tile.math(), on_host: true, strides }
        });
        // Sums that go straight to D would overwrite a C in place, so the crate adds that itself.
        let is_in_place = self.sums.is_none() && tile.c.is_some_and(|c| c.role == Role::D);
        let kept = if is_in_place { std::mem::take(&mut values.beta) } else { 0.0 };
        // Scales come before `alpha`, which might make the unscaled sums overflow.
        let alpha = if self.panels.is_none() { std::mem::replace(&mut values.alpha, 1.0) } else { 1.0 };

        // SAFETY: the tile lies within the bound tensors, and the regions were sized for it.
        unsafe {
            match self.panels {
                Some(panels) if tile.k > 0 => {
                    for first in (0..tile.k).step_by(DEPTH) {
                        let terms = first..tile.k.min(first + DEPTH);
                        let [a, w] = [(tile.a, m, panels[0]), (tile.w, n, panels[1])].map(|(factor, rows, region)| {
                            let (terms, panel) = (terms.clone(), region.slice(scratch));
                            dispatch!(self.level, _ => panel::widen(factor, tile.has_blocks(), rows, terms, &values, panel))
                        });
                        self.multiply::<F>([m, n, terms.len()], [a, w, sums], 1.0, f64::from(first > 0));
                    }
                }
                _ => {
                    let [a, w] = [tile.a, tile.w].map(|factor| factor.elements.tensor(&values));
                    self.multiply::<F>([m, n, tile.k], [a, w, sums], alpha, kept);
                }
            }
        }

        if self.sums.is_some() || finish::has_work(tile, &values) {
            share(m, self.helpers.min(threads_for(m * n)), (m / (8 * self.helpers)).max(16), |_, rows| {
                let greatest = dispatch!(self.level, simd => {
                    // SAFETY: each row of the tile goes to one thread.
                    unsafe { finish::rows::<_, F>(simd, tile, rows, sums, &values) }
                });
                if tile.amax.is_some() {
                    amax.fetch_max(greatest, Ordering::Relaxed);
                }
            });
        }
    }

    /// `sums = kept * sums + alpha * a w^T`. Its bits do not depend on the number of threads.
    ///
    /// # Safety
    ///
    /// The tensors must hold `F`s at these sizes, and the sums must be ours to write.
    unsafe fn multiply<F: Real>(&self, [m, n, k]: [usize; 3], tensors: [Tensor; 3], alpha: f64, kept: f64) {
        // The crate picks its kernels by unit strides, and a dimension of one element may have any.
        let [[_, a_row, a_term], [_, w_row, w_term], [_, row, column]] =
            tensors.map(|it| it.strides.map(|it| it as isize));
        let any = |stride, size| if size == 1 { 1 } else { stride };
        let threads = if self.helpers > 1 { Parallelism::Rayon(self.helpers) } else { Parallelism::None };
        // SAFETY: the caller vouches for the tensors.
        #[rustfmt::skip]
        unsafe {
            let [a, w, sums] = tensors.map(|tensor| with_exposed_provenance_mut::<F>(tensor.address));
            gemm::gemm(
                m, n, k,
                sums, any(column, n), any(row, m), kept != 0.0,
                a, a_term, any(a_row, m),
                w, any(w_row, n), w_term,
                F::of(kept), F::of(alpha), false, false, false, threads,
            );
        };
    }
}
