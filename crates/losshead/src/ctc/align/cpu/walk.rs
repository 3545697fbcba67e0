//! The recurrence, with a position in each vector lane.

use crate::cpu::math::Real;
use crate::cpu::row::Row;
use crate::ctc::align::problem::{MASKED, WILDCARD_PENALTY};
use crate::tensor::Tensor;
use bytemuck::{Pod, Zeroable};
use std::ops::Range;

/// Bits of a position's note: its blank came from the label before, and its label from somewhere else.
pub const LEFT_LABEL: u8 = 1;
pub const ENTERED: u8 = 2;
/// Bits of a position's flags: its label may follow the one before directly, and is the wildcard.
pub const MAY_SKIP: u8 = 1;
pub const IS_WILD: u8 = 2;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Frame {
    pub top: f64,
    /// What normalises logits besides the top, else zero. NaN if the frame has NaN or +infinity.
    pub log_sum: f64,
}

/// The best score of a path into each state. A state holds the blanks and a spare, then -infinity and the labels.
pub struct Walk<'a, F> {
    pub input: &'a Tensor,
    pub sample: usize,
    pub frames: &'a [Frame],
    /// By position. The last is the blank's.
    pub classes: &'a [u32],
    pub flags: &'a [u8],
    pub state: &'a mut [f64],
    pub spare: &'a mut [f64],
    /// One frame's values, by class and by position.
    pub row: &'a mut [F],
    pub values: &'a mut [F],
}

/// # Safety
///
/// For each method, the input must have the sample, its frames and its classes, and `row` exactly the input's classes.
impl<F: Real> Walk<'_, F> {
    #[inline(always)]
    pub unsafe fn value(&self, frame: usize, position: usize) -> F {
        let mut value = [F::of(0.0)];
        // SAFETY: the caller vouches for the element.
        unsafe {
            Row::of(self.input, frame, self.sample).gather([self.classes[position] as usize].into_iter(), &mut value)
        };
        value[0]
    }

    /// Fills `values` for some positions. Widening a whole row is quicker than as many single values.
    #[inline(always)]
    unsafe fn gather(&mut self, frame: usize, positions: Range<usize>) {
        let (input, values) = (Row::of(self.input, frame, self.sample), &mut self.values[..positions.len()]);
        let classes = self.classes[positions].iter().map(|&class| class as usize);
        // SAFETY: the caller vouches for the elements.
        unsafe {
            if self.row.len() > values.len() {
                return input.gather(classes, values);
            }
            input.read(self.row);
            values.iter_mut().zip(classes).for_each(|(value, class)| *value = *self.row.get_unchecked(class));
        }
    }

    /// Takes the state through `steps`, but only where it can reach position `goal` by step `end`.
    /// The step after the last frame only gathers both ends of the lattice in the last blank.
    #[inline(always)]
    pub unsafe fn advance<const NOTES: bool>(
        &mut self,
        steps: Range<usize>,
        goal: usize,
        end: usize,
        notes: &mut [u8],
    ) {
        let (half, origin) = (self.classes.len() + 1, goal.saturating_sub(steps.len()));
        self.spare.fill(f64::NEG_INFINITY);
        for step in steps.clone() {
            // A path moves at most one position in a frame.
            let first = goal.saturating_sub(end - step);
            let count = (goal.min(step) + 1).saturating_sub(first);
            let top = self.frames.get(step).map_or(f64::INFINITY, |frame| frame.top);
            let least = if top == f64::INFINITY { 0.0 } else { MASKED };
            let emission = |value: F| if value.widened() - top > least { value.widened() - top } else { least };
            let mut of_blank = 0.0;
            if step < self.frames.len() {
                // SAFETY: the caller's duty is the same.
                unsafe {
                    self.gather(step, first..first + count);
                    of_blank = emission(self.value(step, half - 2));
                }
            }
            let (blanks, befores, labels) = (
                &self.state[first..][..count],
                &self.state[half + first..][..count],
                &self.state[half + first + 1..][..count],
            );
            let (new_blanks, new_labels) = self.spare.split_at_mut(half);
            let (new_blanks, new_labels) = (&mut new_blanks[first..][..count], &mut new_labels[first + 1..][..count]);
            let (flags, values) = (&self.flags[first..][..count], &self.values[..count]);
            let notes = if NOTES {
                &mut notes[(step - steps.start) * (goal + 1 - origin) + first - origin..][..count]
            } else {
                &mut []
            };
            for at in 0..count {
                let left_label = befores[at] > blanks[at];
                let into_blank = if left_label { befores[at] } else { blanks[at] };
                let coming = if flags[at] & MAY_SKIP != 0 { into_blank } else { blanks[at] };
                let (entered, of_class) = (coming > labels[at], emission(values[at]));
                let of_label = if flags[at] & IS_WILD != 0 { -WILDCARD_PENALTY } else { of_class };
                new_blanks[at] = into_blank + of_blank;
                new_labels[at] = if entered { coming } else { labels[at] } + of_label;
                if NOTES {
                    notes[at] = u8::from(left_label) * LEFT_LABEL + u8::from(entered) * ENTERED;
                }
            }
            std::mem::swap(&mut self.state, &mut self.spare);
        }
    }
}
