//! The two recurrences, over one tile and one chunk.
//!
//! With transition matrix A and emissions e, alpha' = e * (A alpha) and beta' = A^T (e * beta).
//! So alpha includes its frame's emission, beta does not, and their dot product at any frame is
//! the target's probability.
//!
//! Within a chunk the exponents do not depend on the mantissas: they follow the same recurrence
//! with max for plus and plus for times. Run a little ahead, they leave the mantissas only
//! multiplications by known powers of two, and each chain fills the other's waits.

use super::tile::{CHUNK, Direction, Place};
use super::wide::{Half, Pair, Wide, Wides, wide_bytes};
use crate::cuda::kernel::ptx::{Lane, PLANE, Space, shuffle};
use crate::cuda::kernel::real::{Real, power_of_two};
use cubecl_core as cubecl;
use cubecl_core::prelude::*;

/// One lane's way through a chunk. A *turn* counts frames in the order that they are met, and a
/// *step* in the order of time. All of it is in registers, and most only briefly.
#[derive(CubeType)]
pub struct Recurrence<F: Real> {
    /// The state before each turn, and after the last.
    blank: Wides<F>,
    label: Wides<F>,
    /// By step, what is handed to the next position.
    sent: Wides<F>,
    /// By step, copies of the two mailboxes.
    blank_emissions: Wides<F>,
    incoming: Wides<F>,
    /// For each addition, the powers of two that bring its terms to the sum's exponent.
    scales: Array<F>,
    blanks_mailbox: u64,
    incoming_mailbox: u64,
    may_skip: bool,
    /// This lane's neighbour is in another tile.
    is_first: bool,
    #[cube(comptime)]
    direction: Direction,
}

#[cube]
fn times<F: Real>(a: F, b: F, #[comptime] half: Half) -> F {
    if comptime![half == Half::Exponent] { a + b } else { a * b }
}

#[cube]
impl<F: Real> Recurrence<F> {
    /// The mailboxes hold the blank's emissions, and what the neighbouring tile hands in.
    pub fn new(
        place: &Place,
        state: Pair<F>,
        blanks_mailbox: u64,
        incoming_mailbox: u64,
        #[comptime] direction: Direction,
    ) -> Recurrence<F> {
        let (mut blank, mut label) = (Wides::<F>::new(comptime![CHUNK + 1]), Wides::<F>::new(comptime![CHUNK + 1]));
        blank.set(0usize, state.blank);
        label.set(0usize, state.label);
        Recurrence::<F> {
            blank,
            label,
            sent: Wides::<F>::new(CHUNK),
            blank_emissions: Wides::<F>::new(CHUNK),
            incoming: Wides::<F>::new(CHUNK),
            scales: Array::<F>::new(comptime![4 * CHUNK]),
            blanks_mailbox,
            incoming_mailbox,
            may_skip: place.may_skip,
            is_first: place.lane == comptime![direction.first_lane()],
            direction,
        }
    }

    /// Reads the mailboxes for an even turn and the one after it.
    pub fn collect(&mut self, #[comptime] turn: usize) {
        let step = comptime![self.direction.step(turn) & !1];
        let offset = step as u64 * wide_bytes::<F>();
        self.blank_emissions.read_two(self.blanks_mailbox + offset, step);
        self.incoming.read_two(self.incoming_mailbox + offset, step);
    }

    /// Takes one half of the state through a turn. A turn's exponents go before its mantissas.
    pub fn advance(&mut self, label_emissions: &Wides<F>, #[comptime] turn: usize, #[comptime] half: Half) {
        let step = comptime![self.direction.step(turn)];
        let (blank, label) = (self.blank.half(turn, half), self.label.half(turn, half));
        let (blank_emission, label_emission) =
            (self.blank_emissions.half(step, half), label_emissions.half(step, half));
        let (next, first_sum, second_sum) = comptime![(turn + 1, 2 * turn, 2 * turn + 1)];
        if comptime![self.direction == Direction::Forward] {
            let before = self.pass_on(label, step, half);
            let into_blank = self.plus(blank, before, first_sum, half);
            let into_label = self.plus(label, select(self.may_skip, into_blank, blank), second_sum, half);
            self.blank.set_half(next, half, times::<F>(into_blank, blank_emission, half));
            self.label.set_half(next, half, times::<F>(into_label, label_emission, half));
        } else {
            let from_blank = times::<F>(blank, blank_emission, half);
            let from_label = times::<F>(label, label_emission, half);
            let blank = self.plus(from_blank, from_label, first_sum, half);
            let after = self.pass_on(select(self.may_skip, blank, from_blank), step, half);
            let label = self.plus(from_label, after, second_sum, half);
            self.blank.set_half(next, half, blank);
            self.label.set_half(next, half, label);
        }
    }

    /// Hands a value to the next position, and returns the one from the position before.
    fn pass_on(&mut self, value: F, #[comptime] step: usize, #[comptime] half: Half) -> F {
        self.sent.set_half(step, half, value);
        let source = comptime![if self.direction == Direction::Forward { Lane::Below } else { Lane::Above }];
        select(self.is_first, self.incoming.half(step, half), shuffle::<F>(value, source, 1u32))
    }

    /// The term that is ready last should be `late`.
    fn plus(&mut self, early: F, late: F, #[comptime] sum: usize, #[comptime] half: Half) -> F {
        let (of_early, of_late) = comptime![(2 * sum, 2 * sum + 1)];
        if comptime![half == Half::Exponent] {
            let exponent = early.max(late);
            self.scales[of_early] = power_of_two::<F>(early - exponent);
            self.scales[of_late] = power_of_two::<F>(late - exponent);
            exponent
        } else {
            fma(late, self.scales[of_late], early * self.scales[of_early])
        }
    }

    /// After each second turn, the last lane puts what it sent in the next tile's mailbox.
    pub fn post(&self, place: &Place, mailbox: u64, #[comptime] turn: usize) {
        if comptime![turn % 2 == 1].runtime() && place.lane == comptime![PLANE - 1 - self.direction.first_lane()] {
            let step = comptime![self.direction.step(turn) & !1];
            let both = Pair::<F>::new(self.sent.get(step), self.sent.get(comptime![step + 1]));
            both.write(mailbox + step as u64 * wide_bytes::<F>(), Space::Shared);
        }
    }

    /// The label's alpha or beta at a step that has been passed.
    pub fn label_at(&self, #[comptime] step: usize) -> Wide<F> {
        self.label.get(comptime![if self.direction == Direction::Forward { step + 1 } else { CHUNK - 1 - step }])
    }

    /// The state after the last turn, normalised.
    pub fn end(&self) -> Pair<F> {
        Pair::<F>::new(self.blank.get(CHUNK).normalized(), self.label.get(CHUNK).normalized())
    }
}
