//! The recurrence, over one tile and one chunk.
//!
//! A lane has a blank and a label. In each frame a state *gathers* from itself and from the states that lead
//! to it, and is then multiplied by its emission. Going backward is the same in a mirror, so there a lane has
//! the label before its blank.
//!
//! Within a chunk the exponents do not depend on the mantissas: they follow the same recurrence
//! with max for plus and plus for times. Run a little ahead, they leave the mantissas only
//! multiplications by known powers of two, and each chain fills the other's waits.

use super::tile::{CHUNK, Direction, Place};
use super::wide::{Half, Pair, Wides, wide_bytes};
use crate::cuda::kernel::ptx::{Lane, PLANE, Space, max_if, shuffle};
use crate::cuda::kernel::real::{Real, constant, power_of_two, power_of_two_from_bits};
use cubecl_core as cubecl;
use cubecl_core::prelude::*;

/// Turns by which the exponents lead.
pub const LEAD: usize = 2;

/// The terms of a turn's two sums. The label's takes all three at once, since waiting for the blank's is slower.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Term {
    BlankStays,
    BlankFromNeighbour,
    LabelStays,
    LabelFromBlank,
    LabelFromNeighbour,
}

impl Term {
    const COUNT: usize = 5;

    fn index(self, turn: usize) -> usize {
        turn * Self::COUNT + self as usize
    }
}

/// How a scale is made from an exponent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Powers {
    /// Quickest for a plane that is alone on its scheduler.
    FromBits,
    /// Fewest instructions.
    ByExponential,
}

/// One lane's way through a chunk. A *turn* counts frames in the order that they are met, and a
/// *step* in the order of time. All of it is in registers, and most only briefly.
#[derive(CubeType)]
pub struct Recurrence<F: Real> {
    /// The state before each turn, and after the last.
    blank: Wides<F>,
    label: Wides<F>,
    /// What each turn gathers.
    into_blank: Wides<F>,
    pub into_label: Wides<F>,
    /// By step, copies of the two mailboxes.
    blank_emissions: Wides<F>,
    incoming: Wides<F>,
    /// For each [`Term`], the power of two that brings it to its sum's exponent.
    scales: Array<F>,
    may_skip: bool,
    /// Zero if the label may follow its neighbour's, and otherwise -infinity.
    skip_exponent: F,
    /// This lane's neighbour is in another tile.
    is_first: bool,
    #[cube(comptime)]
    direction: Direction,
    #[cube(comptime)]
    powers: Powers,
}

#[cube]
impl<F: Real> Recurrence<F> {
    pub fn new(
        place: &Place,
        state: Pair<F>,
        #[comptime] direction: Direction,
        #[comptime] powers: Powers,
    ) -> Recurrence<F> {
        let (mut blank, mut label) = (Wides::<F>::new(comptime![CHUNK + 1]), Wides::<F>::new(comptime![CHUNK + 1]));
        blank.set(0usize, state.blank);
        label.set(0usize, state.label);
        Recurrence::<F> {
            blank,
            label,
            into_blank: Wides::<F>::new(CHUNK),
            into_label: Wides::<F>::new(CHUNK),
            blank_emissions: Wides::<F>::new(CHUNK),
            incoming: Wides::<F>::new(CHUNK),
            scales: Array::<F>::new(comptime![Term::COUNT * CHUNK]),
            may_skip: place.may_skip,
            skip_exponent: select(place.may_skip, F::new(0.0f32), constant::<F>(f64::NEG_INFINITY)),
            is_first: place.lane == comptime![direction.first_lane()],
            direction,
            powers,
        }
    }

    /// For an even turn and the one after it, reads the blank's emissions and what the neighbouring tile hands in.
    pub fn collect(&mut self, blanks_mailbox: u64, incoming_mailbox: u64, #[comptime] turn: usize) {
        let step = comptime![self.direction.step(turn) & !1];
        let offset = step as u64 * wide_bytes::<F>();
        self.blank_emissions.read_two(blanks_mailbox + offset, step);
        self.incoming.read_two(incoming_mailbox + offset, step);
    }

    /// Takes the exponents through a turn, and the mantissas through the one [`LEAD`] before it.
    pub fn advance(&mut self, label_emissions: &Wides<F>, #[comptime] turn: usize) {
        if comptime![turn < CHUNK] {
            self.advance_exponents(label_emissions, turn);
        }
        if comptime![turn >= LEAD] {
            self.advance_mantissas(label_emissions, comptime![turn - LEAD]);
        }
    }

    fn advance_exponents(&mut self, label_emissions: &Wides<F>, #[comptime] turn: usize) {
        let (step, next, half) = comptime![(self.direction.step(turn), turn + 1, Half::Exponent)];
        let (blank, label) = (self.blank.half(turn, half), self.label.half(turn, half));
        let neighbour = self.neighbour(turn, half);
        let into_blank = blank.max(neighbour);
        let into_label = max_if::<F>(label.max(blank), neighbour, self.may_skip);
        self.set_scale(Term::BlankStays, turn, blank - into_blank);
        self.set_scale(Term::BlankFromNeighbour, turn, neighbour - into_blank);
        self.set_scale(Term::LabelStays, turn, label - into_label);
        self.set_scale(Term::LabelFromBlank, turn, blank - into_label);
        self.set_scale(Term::LabelFromNeighbour, turn, neighbour + self.skip_exponent - into_label);
        self.into_blank.set_half(turn, half, into_blank);
        self.into_label.set_half(turn, half, into_label);
        self.blank.set_half(next, half, into_blank + self.blank_emissions.half(step, half));
        self.label.set_half(next, half, into_label + label_emissions.half(step, half));
    }

    fn advance_mantissas(&mut self, label_emissions: &Wides<F>, #[comptime] turn: usize) {
        let (step, next, half) = comptime![(self.direction.step(turn), turn + 1, Half::Mantissa)];
        let (blank, label) = (self.blank.half(turn, half), self.label.half(turn, half));
        let neighbour = self.neighbour(turn, half);
        // The neighbour's term is ready last.
        let within_lane =
            fma(blank, self.scale(Term::LabelFromBlank, turn), label * self.scale(Term::LabelStays, turn));
        let into_label = fma(neighbour, self.scale(Term::LabelFromNeighbour, turn), within_lane);
        let into_blank =
            fma(neighbour, self.scale(Term::BlankFromNeighbour, turn), blank * self.scale(Term::BlankStays, turn));
        self.into_blank.set_half(turn, half, into_blank);
        self.into_label.set_half(turn, half, into_label);
        self.blank.set_half(next, half, into_blank * self.blank_emissions.half(step, half));
        self.label.set_half(next, half, into_label * label_emissions.half(step, half));
    }

    /// The label that paths reach before this lane's blank.
    fn neighbour(&self, #[comptime] turn: usize, #[comptime] half: Half) -> F {
        let source = comptime![if self.direction == Direction::Forward { Lane::Below } else { Lane::Above }];
        let incoming = self.incoming.half(comptime![self.direction.step(turn)], half);
        select(self.is_first, incoming, shuffle::<F>(self.label.half(turn, half), source, 1u32))
    }

    fn set_scale(&mut self, #[comptime] term: Term, #[comptime] turn: usize, exponent: F) {
        self.scales[comptime![term.index(turn)]] = if comptime![self.powers == Powers::FromBits] {
            power_of_two_from_bits::<F>(exponent)
        } else {
            power_of_two::<F>(exponent)
        };
    }

    pub fn scale(&self, #[comptime] term: Term, #[comptime] turn: usize) -> F {
        self.scales[comptime![term.index(turn)]]
    }

    /// After each second turn, the last lane puts its labels from before the two in the next tile's mailbox.
    pub fn post(&self, place: &Place, mailbox: u64, #[comptime] turn: usize) {
        if comptime![turn % 2 == 1].runtime() && place.lane == comptime![PLANE - 1 - self.direction.first_lane()] {
            let step = comptime![self.direction.step(turn) & !1];
            let (first, second) = comptime![(self.direction.step(step), self.direction.step(step + 1))];
            let both = Pair::<F>::new(self.label.get(first), self.label.get(second));
            both.write(mailbox + step as u64 * wide_bytes::<F>(), Space::Shared);
        }
    }

    /// What the first turn gathered.
    pub fn first_sums(&self) -> Pair<F> {
        Pair::<F>::new(self.into_blank.get(0usize), self.into_label.get(0usize))
    }

    /// The state after the last turn.
    pub fn end(&self) -> Pair<F> {
        Pair::<F>::new(self.blank.get(CHUNK), self.label.get(CHUNK))
    }
}
