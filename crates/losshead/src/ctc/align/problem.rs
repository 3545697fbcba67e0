//! What an alignment computes, and the rules that both devices follow to the bit.
//!
//! A path's score is the sum, in f64, of its *emissions*: how far each value is below its frame's greatest, the *top*.
//! A frame that is all masked, or has +infinity, is *void*: its top is +infinity and its emissions are zero.

use crate::ctc::{self, Batch, InputKind, Targets};
use crate::loss::Definition;
use crate::{DType, Error, Result};

/// The least emission, also that of NaN. A mask that a path must cross so leaves the other terms their digits.
pub const MASKED: f64 = -1e9;
/// The wildcard scores this much below a frame's best class, so that it takes no frame that a neighbour fits as well.
pub const WILDCARD_PENALTY: f64 = 1.0 / 64.0;

/// Up to this many, a whole frame is as quick to read as a target's part, and a GPU tables its emissions.
pub const FEW_CLASSES: usize = 256;

/// The choices that are not sizes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Options {
    /// What the input holds. Logits are normalised for the scores.
    pub input_kind: InputKind,
    /// The blank's class.
    pub blank: usize,
    /// A label that is no class, such as -1, and stands for any speech. It takes at least one frame.
    pub wildcard: Option<i32>,
    /// A target too long for its frames is then no error: it gets a blank path, with scores of -infinity throughout.
    pub skip_too_long: bool,
}

/// Sizes and options: all that planning needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Problem {
    /// The type of the input.
    pub dtype: DType,
    /// Frames in the input, padding included.
    pub frames: usize,
    /// Samples.
    pub batch: usize,
    /// Classes, the blank included.
    pub classes: usize,
    /// How the targets are stored.
    pub targets: Targets,
    /// Everything else.
    pub options: Options,
}

impl Problem {
    /// The problem that fits these tensors.
    pub fn of(batch: &Batch, options: Options) -> Result<Self> {
        let ctc::Problem { dtype, frames, batch, classes, targets, .. } =
            ctc::Problem::of(batch, ctc::Options::default())?;
        Ok(Self { dtype, frames, batch, classes, targets, options })
    }

    /// The loss on the same lattice.
    pub(super) fn lattice(&self) -> ctc::Problem {
        let &Self { dtype, frames, batch, classes, targets, options: Options { input_kind, blank, .. } } = self;
        ctc::Problem {
            dtype,
            frames,
            batch,
            classes,
            targets,
            options: ctc::Options { input_kind, blank, ..Default::default() },
        }
    }

    pub(super) fn check(&self) -> Result {
        self.lattice().check()?;
        match self.options.wildcard {
            Some(label) if usize::try_from(label).is_ok_and(|label| label < self.classes) => Err(Error::invalid(
                "wildcard",
                label,
                format_args!("a label outside the classes, 0 to {}", self.classes - 1),
            )),
            _ => Ok(()),
        }
    }

    /// Labels, each with the blank before it, and the last blank.
    pub(super) fn positions(&self) -> usize {
        self.lattice().lattice_labels() + 1
    }

    /// Whether a frame's top is that of all its classes. Otherwise only the blank and the target's labels are read.
    pub(super) fn reads_every_class(&self) -> bool {
        self.classes <= FEW_CLASSES || self.options.input_kind == InputKind::Logits || self.options.wildcard.is_some()
    }

    /// Frames between checkpoints. A path crosses at most as many positions in them, so tracing it back takes
    /// their square in bytes. The cube root balances that against the checkpoints.
    pub(super) fn segment(&self) -> usize {
        ((8.0 * self.frames as f64 * self.positions() as f64).cbrt() as usize).max(1)
    }
}
