//! One sample's rows: emissions from the input, and the gradient from posteriors.

use super::wide::Wide;
use crate::cpu::math::{Real, Vector};
use crate::cpu::row::{Row, exponentiate, maximum};
use crate::ctc::InputKind;
use crate::ctc::Run;
use fearless_simd::Simd;
use fearless_simd::prelude::*;
use std::ops::Range;

/// Which classes have a column among a frame's emissions.
#[derive(Clone, Copy)]
pub enum Columns<'a> {
    /// All of this many.
    All(usize),
    /// These, in increasing order.
    Only(&'a [u32]),
}

impl Columns<'_> {
    pub fn count(self) -> usize {
        match self {
            Self::All(classes) => classes,
            Self::Only(classes) => classes.len(),
        }
    }

    pub fn of_class(self, class: u32) -> usize {
        match self {
            Self::All(_) => class as usize,
            Self::Only(classes) => classes.partition_point(|&other| other < class),
        }
    }
}

/// Making one vouches that `run` is bound to a problem with these `classes`, that `sample` and
/// the columns' classes are in range, and that no other thread writes this sample's gradient.
pub struct Rows<'a, F> {
    pub run: &'a Run,
    pub input_kind: InputKind,
    pub classes: usize,
    pub sample: usize,
    pub columns: Columns<'a>,
    /// The derivative of the caller's result by this sample's loss.
    pub scale: F,
}

impl<F: Real> Rows<'_, F> {
    /// Stores one frame's emissions, and returns what they have to be divided by (for scores, its
    /// logarithm): NaN if the frame has a NaN or +infinity. Classes without a column get their gradient here.
    ///
    /// # Safety
    ///
    /// The frame must be one of the problem's.
    #[inline(always)]
    pub unsafe fn emit<S: Simd, V: Vector<S, Element = F>>(
        &self,
        simd: S,
        frame: usize,
        emissions: &mut [F],
        buffer: &mut [F],
    ) -> f64 {
        let input = Row::of(&self.run.input, frame, self.sample);
        let (row, gathered) = buffer.split_at_mut(self.classes.next_multiple_of(V::LEN));
        let gradient = match self.columns {
            Columns::All(_) => None,
            Columns::Only(_) => self.run.gradient.as_ref().map(|gradient| Row::of(gradient, frame, self.sample)),
        };
        let masked = V::of(simd, f64::NEG_INFINITY);
        masked.store(row, row.len() / V::LEN - 1);
        // SAFETY: the row has `classes` elements.
        unsafe { input.read(&mut row[..self.classes]) };
        let row_top = maximum::<S, V>(simd, row);
        let top = if self.input_kind == InputKind::LogProbs { F::of(0.0) } else { row_top };

        let vectors = emissions.len() / (2 * V::LEN);
        let inputs = match self.columns {
            Columns::All(_) => &*row,
            Columns::Only(classes) => {
                masked.store(gathered, vectors - 1);
                // SAFETY: the columns' classes are in range.
                unsafe { input.gather(classes.iter().map(|&class| class as usize), gathered) };
                &*gathered
            }
        };
        let (mut is_clean, mut of_columns) = (V::Mask::splat(simd, true), V::of(simd, 0.0));
        for index in 0..vectors {
            let x = V::load(simd, inputs, index);
            let emission = Wide::exp_of_difference(x, V::splat(simd, top));
            emission.store(emissions, index);
            is_clean &= x.simd_lt(-masked);
            of_columns += emission.value();
        }

        let sum = match self.columns {
            Columns::All(_) if vectors <= 8 => of_columns.reduce_sum().widened(),
            _ => exponentiate::<S, V>(simd, row, row_top),
        };
        // The sum is at least one, unless every class is masked and any divisor will do.
        let divisor = match self.input_kind {
            InputKind::Logits => sum.max(1.0),
            InputKind::LogProbs => 1.0,
            InputKind::Scores => -top.widened(),
        };
        if let Some(gradient) = gradient {
            let factor = match self.input_kind {
                InputKind::Logits => F::of(self.scale.widened() / divisor),
                InputKind::LogProbs => self.scale * row_top.exp(),
                InputKind::Scores => {
                    row.fill(F::of(0.0));
                    self.scale
                }
            };
            // SAFETY: the row has `classes` elements, and is ours.
            unsafe { gradient.write(&mut row[..self.classes], factor) };
        }
        if is_clean.all_true() && !sum.is_nan() { divisor } else { f64::NAN }
    }

    /// Writes the gradient of the classes that have a column, and zeroes `pooled` again.
    /// `pooled` is laid out as `emissions` are, with posteriors that sum to `mass` for mantissas.
    ///
    /// # Safety
    ///
    /// The frame must be one of the problem's.
    #[inline(always)]
    #[expect(clippy::too_many_arguments)]
    pub unsafe fn complete<S: Simd, V: Vector<S, Element = F>>(
        &self,
        simd: S,
        frame: usize,
        emissions: &[F],
        divisor: f64,
        pooled: &mut [F],
        mass: F,
        buffer: &mut [F],
    ) {
        let Some(gradient) = &self.run.gradient else { return };
        let (inverse_divisor, inverse_mass) = (F::of(1.0 / divisor), F::of(1.0) / mass);
        for index in 0..emissions.len() / (2 * V::LEN) {
            let probability = match self.input_kind {
                InputKind::Scores => V::of(simd, 0.0),
                _ => Wide::<S, V>::load(simd, emissions, index).value() * inverse_divisor,
            };
            (probability - V::load(simd, pooled, 2 * index) * inverse_mass).store(buffer, index);
            V::of(simd, 0.0).store(pooled, 2 * index);
        }
        let row = Row::of(gradient, frame, self.sample);
        // SAFETY: the row is ours, and the columns' classes are in range.
        unsafe {
            match self.columns {
                Columns::All(classes) => row.write(&mut buffer[..classes], self.scale),
                Columns::Only(classes) => row.scatter(classes.iter().map(|&class| class as usize), buffer, self.scale),
            }
        }
    }

    /// Sets the gradient of some frames to `value`.
    ///
    /// # Safety
    ///
    /// The frames must be the problem's.
    #[inline(always)]
    pub unsafe fn fill(&self, frames: Range<usize>, value: F, buffer: &mut [F]) {
        let Some(gradient) = self.run.gradient.as_ref().filter(|_| !frames.is_empty()) else { return };
        let values = &mut buffer[..self.classes];
        values.fill(value);
        for frame in frames {
            // SAFETY: the row has `classes` elements, and is ours.
            unsafe { Row::of(gradient, frame, self.sample).write(values, F::of(1.0)) };
        }
    }
}
