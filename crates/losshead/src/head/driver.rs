//! One run of a head, on either device. For each chunk: gather its rows, project them, take the loss
//! and its gradient, and multiply that back.

use super::chunks::{Chunk, Selection};
use super::gain::Gain;
use super::places::Places;
use super::problem::Parameters;
use super::{Plan, Projected, Samples};
use crate::loss::{Run, Window};
use crate::matmul::Terms;
use crate::moves::{Keep, Move};
use crate::tensor::Tensor;
use crate::{DType, Device, Result, Stream};

/// Making one vouches that its tensors are bound to the plan's problem and to the stream.
pub struct Call<'a, L: Projected> {
    pub plan: &'a Plan<L>,
    pub stream: &'a Stream,
    /// These two are on the grid.
    pub input: Tensor,
    pub input_gradient: Option<Tensor>,
    pub layer: Parameters<Tensor>,
    pub labels: L::Labels,
    pub upstream: Option<Tensor>,
    pub loss: Option<Tensor>,
    pub workspace: usize,
}

/// What all the chunks of a run share.
struct Shared<L: Projected> {
    at: Places,
    /// The loss's run, but for its window.
    run: Run<L>,
    window: Window,
    /// A move between a chunk and the grid, but for its tensors and rows.
    route: Move,
    mask: Option<Keep>,
}

impl<L: Projected> Call<'_, L> {
    /// # Safety
    ///
    /// See the type.
    pub unsafe fn run(&self) -> Result {
        let Plan { problem, layout, preference, .. } = self.plan;
        let (grid, keep) = (problem.grid(), problem.loss.keep(&self.labels));
        let is_brief = layout.is_brief(problem, self.stream.device(), *preference);
        let mask = (!keep.tensor.on_host && (is_brief || self.stream.is_capturing()?)).then_some(keep);
        // SAFETY: the caller vouches for the tensors, and the layout has room for all that the steps name.
        unsafe {
            let selection = match mask {
                Some(_) => Selection::everything(L::SAMPLES, grid),
                None => Selection::new(L::SAMPLES, grid, keep, self.stream)?,
            };
            let shared = self.prepare(&selection, mask)?;
            let (chunks, mut has_sums) = (selection.chunks(layout.capacity), false);
            for (index, chunk) in chunks.iter().enumerate() {
                self.solve(&shared, chunk, index + 1 == chunks.len(), has_sums)?;
                has_sums |= !chunk.rows.is_empty();
            }
            self.finish(&shared, has_sums)
        }
    }

    /// The loss checks host labels here, before anything is written.
    unsafe fn prepare(&self, selection: &Selection, mask: Option<Keep>) -> Result<Shared<L>> {
        let (Plan { problem, layout, .. }, [outer, inner]) = (self.plan, self.plan.problem.grid());
        let at = layout.places(problem, self.layer, self.workspace, self.stream.device() == Device::Cpu);
        // SAFETY: the region has room for the table, and the selection outlives the run.
        let table = unsafe { self.stream.place_integers(&selection.table, layout.table.within(self.workspace)) }?;
        // With no row kept there is no entry to read, but the loss must still know that rows were dropped.
        let table = if selection.drops_rows() { table } else { 0 };
        let of_loss = if table == 0 { 0 } else { table + selection.loss_offset() * size_of::<i64>() };
        let window = Window { first: 0, count: 0, table: of_loss, is_first: false, is_last: false };

        let wants_gradient = self.input_gradient.is_some() || self.layer.gradients.iter().any(Option::is_some);
        let as_input = |tensor: Tensor| {
            let (pitch, rows_between) = (tensor.strides[1], if table == 0 { inner } else { 1 });
            if L::SAMPLES == Samples::Rows {
                tensor
            } else {
                Tensor { strides: [pitch, rows_between * pitch, 1], ..tensor }
            }
        };
        let run = Run {
            input: as_input(at.logits),
            labels: self.labels,
            upstream: self.upstream,
            loss: self.loss,
            gradient: wants_gradient.then(|| as_input(at.logit_gradient)),
            workspace: layout.loss.within(self.workspace),
            window: Some(Window { is_first: true, ..window }),
        };
        let route = Move { table, inner: inner.max(1), ..Move::copy(at.features, at.features, [0, problem.hidden]) };
        let mut shared = Shared { at, run, window, route, mask };
        // SAFETY: the caller's duty is the same.
        unsafe {
            self.plan.loss.run_bound(&shared.run, self.stream)?;
            if wants_gradient && problem.loss.dtype() == DType::F16 {
                self.amplify(&mut shared)?;
            }
            if let Some(gradient) = self.input_gradient.filter(|_| selection.drops_rows()) {
                self.move_rows(Move { inner, ..Move::fill(gradient, [outer * inner, problem.hidden], 0.0) })?;
            }
            if self.layer.gradients[1].is_some() {
                self.move_rows(Move::fill(shared.at.ones, [1, layout.capacity], 1.0))?;
            }
            shared.at.paddings(layout.capacity, wants_gradient).try_for_each(|step| self.move_rows(step))?;
        }
        Ok(shared)
    }

    /// Finds the [`Gain`], and has the loss apply it and the moves undo it.
    unsafe fn amplify(&self, shared: &mut Shared<L>) -> Result {
        let Plan { problem, loss, layout, .. } = self.plan;
        let (per_sample, to) = (self.upstream.is_some_and(|it| it.strides[0] != 0), layout.gain.within(self.workspace));
        let weights = L::class_weights(&self.labels).map(|row| row.swapping(0, 2));
        let (samples, keep) = (problem.loss.samples(), problem.loss.keep(&self.labels));
        let step = Gain {
            upstream: (self.upstream, if per_sample { samples } else { samples.min(1) }),
            labels: keep.ignored.filter(|_| per_sample).map(|ignored| (keep.tensor, problem.grid()[1], ignored)),
            weights: (weights, weights.map_or(1, |_| problem.classes())),
            divisor_at: loss.engine().divisor_at(shared.run.workspace).unwrap_or(0),
            headroom: (Gain::CEILING / problem.loss.gradient_bound()) as f32,
            to,
        };
        let (address, strides) = (to + size_of::<f32>(), [per_sample.into(), 0, 0]);
        shared.run.upstream = Some(Tensor { address, dtype: DType::F32, strides, ..shared.at.logits });
        shared.route.factor_at = to;
        // SAFETY: the caller's duty is the same.
        unsafe { step.find(self.stream) }
    }

    unsafe fn solve(&self, shared: &Shared<L>, chunk: &Chunk, is_last: bool, has_sums: bool) -> Result {
        let (Plan { problem, layout, .. }, &Shared { ref at, run, window, route, mask }) = (self.plan, shared);
        let (rows, padded) = (chunk.rows.len(), layout.padded(chunk.rows.len()));
        let size = [rows, problem.hidden];
        let route = Move { size, sourced: size, first: chunk.rows.start, ..route };
        let window = Some(Window { first: chunk.samples.start, count: chunk.samples.len(), is_last, ..window });
        // SAFETY: the caller's duty is the same, and a chunk's rows are within the capacity.
        unsafe {
            if rows > 0 {
                self.move_rows(Move {
                    size: [padded, at.depth],
                    gathers: true,
                    from: self.input,
                    to: at.features,
                    mask,
                    factor_at: 0,
                    ..route
                })?;
                self.multiply(at.forward(padded))?;
            }
            self.plan.loss.run_bound(&Run { window, ..run }, self.stream)?;
            if rows == 0 || run.gradient.is_none() {
                return Ok(());
            }
            let padding = at.logit_gradient.starting_at([0, rows, 0]);
            self.move_rows(Move::fill(padding, [padded - rows, problem.classes()], 0.0))?;
            self.multiply(at.backward(padded, self.input_gradient.is_some(), has_sums))?;
            self.input_gradient.map_or(Ok(()), |to| self.move_rows(Move { from: at.feature_gradient, to, ..route }))
        }
    }

    /// Rounds the layer's gradients, once.
    unsafe fn finish(&self, shared: &Shared<L>, has_sums: bool) -> Result {
        let mut steps = shared.at.deliveries(has_sums, shared.route.factor_at);
        // SAFETY: the caller's duty is the same.
        steps.try_for_each(|step| unsafe { self.move_rows(step) })
    }

    unsafe fn multiply(&self, mut products: impl Iterator<Item = Terms>) -> Result {
        let workspace = self.plan.layout.products.within(self.workspace);
        // SAFETY: the caller's duty is the same, and the preference's limit is the region's size.
        products.try_for_each(|terms| unsafe { terms.run(self.plan.preference, workspace, self.stream) })
    }

    unsafe fn move_rows(&self, step: Move) -> Result {
        // SAFETY: the caller's duty is the same.
        unsafe { step.run(self.plan.loss.target, self.stream) }
    }
}
